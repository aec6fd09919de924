"""`nnunet-meta survival`. It never imports torch, and only `fit` imports scikit-learn and Optuna."""

from collections.abc import Callable, Sequence
from math import isnan
from pathlib import Path
from typing import Any

from nnunet_meta.apps.survival.cases import load_cases
from nnunet_meta.apps.survival.features import extract_clinical_features
from nnunet_meta.apps.survival.model import DEFAULT_MODEL_FILE, PROBABILITY_COLUMNS, SurvivalModel
from nnunet_meta.apps.survival.results import RESEARCH_ONLY, FitResult, TableResult, TuningConfig
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.evaluation.tables import write_csv
from nnunet_meta.exceptions import UserError, get_choice
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.signatures import has_csv_header, has_json_keys

__all__ = ["features", "fit", "predict", "survival"]

MAX_TRIALS = 1000


def survival(action: str, **options: Any) -> TableResult[Any]:
    """Call an action of this module by its name.

    Args:
        action: `features`, `fit` or `predict`.
        **options: That function's arguments.

    Returns:
        That function's result.

    Raises:
        UserError: If `action` is unknown, or that function raises it.
    """
    actions: dict[str, Callable[..., TableResult[Any]]] = {"features": features, "fit": fit, "predict": predict}
    return get_choice("action", action, actions)(**options)


def features(
    dataset: int | str,
    output: Path | str,
    *,
    images: Path | str | None = None,
    masks: Path | str | Sequence[Path | str] = (),
    table: Path | str | None = None,
    overwrite: bool = False,
) -> TableResult[float | None]:
    """Write each case's clinical features, and the size, shape, position and intensity of its tumor regions.

    Args:
        dataset: The ID or name of the dataset that defines the channels and regions.
        output: The CSV file to write.
        images: A directory of scans. Defaults to all of the dataset's cases.
        masks: Prediction or model directories. Defaults to the dataset's reference masks.
        table: A table of age and resection status. Defaults to what `convert` stored with the scans.
        overwrite: Replace this action's earlier output.

    Returns:
        Each case's features, with None where one is undefined, and the unmatched names.

    Raises:
        UserError: If an input is invalid, no scan has a mask, or `output` would replace a file.
    """
    columns = ("case", *extract_clinical_features({}))
    guard = OutputGuard("survival features", [table], overwrite, lambda path: has_csv_header(path, *columns))
    guard.check_file(output := Path(output))
    cases = load_cases(Dataset.find(dataset), image_directory=images, mask_directories=masks, table=table)
    rows = {
        case: {name: None if isnan(value) else value for name, value in row.items()}
        for case, row in cases.extract_features(cases.masks).items()
    }
    write_csv(output, [{"case": case, **row} for case, row in rows.items()])
    return {"output": str(output), "cases": rows, "listed": cases.unmatched}


def fit(
    dataset: int | str,
    output: Path | str | None = None,
    *,
    masks: Path | str | Sequence[Path | str] = (),
    table: Path | str | None = None,
    groups: Path | str | None = None,
    sampler: str = "auto",
    trials: int = 12,
    seed: int = 0,
    overwrite: bool = False,
) -> FitResult:
    """Score the classifiers by nested cross-validation, and store them as fitted on all training patients.

    Args:
        dataset: The dataset's ID or name.
        output: The model's JSON file. Defaults to `nnunet_meta_survival.json` in the dataset's results directory.
        masks: Prediction or model directories. Defaults to the dataset's reference masks.
        table: A table of age, resection status and survival. Defaults to what `convert` stored with the scans.
        groups: Each case's patient, as a table or a pattern over case names.
        sampler: The sampler that tunes the classifiers.
        trials: The number of trials for each classifier in each fold.
        seed: Seeds the folds, the sampler and the classifiers.
        overwrite: Replace an earlier model.

    Returns:
        The cross-validation and test scores, the out-of-fold predictions, and the unmatched and excluded names.

    Raises:
        UserError: If an option or input is invalid, too few patients are usable, or `output` would replace a file.
    """
    from nnunet_meta.apps.survival.fitting import fit_model
    from nnunet_meta.samplers import create_sampler

    if not (1 <= trials <= MAX_TRIALS and 0 <= seed < 2**31):
        raise UserError(f"--trials must be in [1, {MAX_TRIALS}] and --seed in [0, 2^31); got {trials} and {seed}.")
    create_sampler(sampler)
    source, keys = Dataset.find(dataset), ("format", "layout", "classifiers")
    guard = OutputGuard("survival fit", [table, groups], overwrite, lambda path: has_json_keys(path, *keys))
    guard.check_file(output := Path(output or source.results / DEFAULT_MODEL_FILE))
    cases = load_cases(source, mask_directories=masks, table=table, with_outcomes=True)
    config = TuningConfig(sampler=sampler, trials=trials, seed=seed)
    return fit_model(source, cases, str(groups) if groups else None, config, output)


def predict(
    output: Path | str,
    *,
    dataset: int | str | None = None,
    model: Path | str | None = None,
    images: Path | str | None = None,
    masks: Path | str | Sequence[Path | str] = (),
    table: Path | str | None = None,
    overwrite: bool = False,
) -> TableResult[str | float]:
    """Write each scan's survival class and class probabilities.

    Args:
        output: The CSV file to write.
        dataset: The ID or name of the dataset that supplies the defaults.
        model: A file that `fit` wrote. Defaults to the dataset's model.
        images: A directory of scans. Defaults to the dataset's test cases.
        masks: Prediction or model directories. Defaults to the dataset's reference masks.
        table: A table of age and resection status. Defaults to what `convert` stored with the scans.
        overwrite: Replace this action's earlier output.

    Returns:
        Each case's row of the output, and the unmatched names.

    Raises:
        UserError: If the model or an input is missing or invalid, or `output` would replace a file.
    """
    columns = ("case", "class", *PROBABILITY_COLUMNS)
    guard = OutputGuard("survival predict", [table, model], overwrite, lambda path: has_csv_header(path, *columns))
    guard.check_file(output := Path(output))
    source = None if dataset is None else Dataset.find(dataset)
    if not (model_path := model or (source and source.results / DEFAULT_MODEL_FILE)):
        raise UserError("Specify the model: -d for that of a dataset, or -m for a file.")
    predictor = SurvivalModel.load(Path(model_path))
    cases = load_cases(
        source, predictor.schema, image_directory=images, mask_directories=masks, table=table, splits=["Ts"]
    )
    rows = predictor.predict_cases(cases)
    write_csv(output, [{"case": case, **row} for case, row in rows.items()])
    return {"output": str(output), "cases": rows, "listed": cases.unmatched, "caveat": RESEARCH_ONLY}
