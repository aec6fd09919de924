"""`nnunet-meta fuse`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

from nnunet_meta.ensemble.members import EnsembleMembers
from nnunet_meta.ensemble.options import FitEvidence, LearningOptions, LearningResult
from nnunet_meta.ensemble.prediction import write_masks
from nnunet_meta.ensemble.serialization import StoredEnsemble
from nnunet_meta.evaluation.tables import format_cohort_size, format_table
from nnunet_meta.exceptions import get_choice
from nnunet_meta.options import DEFAULT_PLANS_NAME

__all__ = ["apply", "fuse", "learn"]


class ApplicationResult(TypedDict):
    output: str
    cases: list[str]
    weights: dict[str, float]


def fuse(action: str, **options: Any) -> LearningResult | ApplicationResult:
    """Call `learn` or `apply` by name.

    Args:
        action: `learn` or `apply`.
        **options: That function's arguments.

    Returns:
        That function's result.

    Raises:
        UserError: If `action` is unknown, or that function raises it.
    """
    actions: dict[str, Callable[..., LearningResult | ApplicationResult]] = {"learn": learn, "apply": apply}
    return get_choice("action", action, actions)(**options)


def learn(
    inputs: Sequence[Path | str] = (),
    *,
    output: Path | str = "fusion.json",
    folds: Sequence[int] | None = None,
    dataset: int | str | None = None,
    reference: Path | str | None = None,
    groups: Path | str | None = None,
    best: int | None = None,
    name: str = DEFAULT_PLANS_NAME,
    configuration: str | None = None,
    device: str | None = None,
    sampler: str = "pso",
    trials: int = 100,
    seed: int = 0,
    overwrite: bool = False,
) -> LearningResult:
    """Fit an ensemble's weights, thresholds and minimum lesion size, and write them as JSON.

    Args:
        inputs: The members: model directories validated with `--npz`, or predictions of held-out cases.
        output: The JSON file to write.
        folds: The validation folds to use. None selects those that all members have.
        dataset: The dataset's ID or name. None selects the members' training dataset.
        reference: The directory of reference masks. None selects the dataset's.
        groups: Each case's patient, as a table's path or a regular expression over case names.
        best: In place of `inputs`, the number of a search's best recipes to train as members.
        name: With `best`, the search's name.
        configuration: With `best`, the search's configuration.
        device: With `best`, `cpu`, `cuda` or `mps`. None selects the fastest available.
        sampler: The name of the sampler that optimizes each fit.
        trials: The number of trials per fit.
        seed: The seed of the sampler and of the voxel sample.
        overwrite: Whether to replace `output`, and members that an earlier search left.

    Returns:
        The file's content, its path as `file`, and the `commands` that apply the ensemble.

    Raises:
        UserError: If the members disagree in cases, labels or geometry, or have fewer than five patients.
    """
    options = LearningOptions.from_arguments(locals(), "fuse learn")
    # Importing Optuna and SciPy takes longer than `apply` needs for many cases.
    from nnunet_meta.ensemble.workflow import learn_ensemble

    return learn_ensemble(options)


def apply(
    inputs: Sequence[Path | str], output: Path | str, fusion: Path | str | None = None, *, overwrite: bool = False
) -> ApplicationResult:
    """Write an ensemble's masks.

    Args:
        inputs: Each member's predictions with probabilities, in the members' order.
        output: The directory for the masks.
        fusion: The file that `learn` wrote. None gives the masks of `nnUNetv2_ensemble`.
        overwrite: Whether to replace the masks that `apply` wrote to `output`.

    Returns:
        The `output` directory, the names of the `cases`, and the `weights` by input.

    Raises:
        UserError: If the members disagree with each other or with `fusion`, or `output` must not be replaced.
    """
    stored = None if fusion is None else StoredEnsemble.from_file(Path(fusion).expanduser())
    members = EnsembleMembers.from_directories(list(map(Path, inputs)))
    rule = stored.build_rule(members, fusion) if stored else members.build_equal_rule()
    write_masks(members, rule, Path(output).expanduser(), overwrite=overwrite, fusion=fusion)
    weights = dict(zip(map(str, inputs), rule.weights, strict=True))
    return ApplicationResult(output=str(output), cases=members.cases, weights=weights)


def format_application(result: ApplicationResult) -> str:
    weights = ", ".join(f"{directory} {weight:.3g}" for directory, weight in result["weights"].items())
    return f"Weights: {weights}\nWrote {len(result['cases'])} mask(s) to {result['output']}."


def format_learning(result: LearningResult) -> str:
    evidence, thresholds = result["evidence"], result["thresholds"]
    rows = [
        [member["name"], f"{100 * dice:.2f}", f"{member['weight']:.3f}"]
        for member, dice in zip(result["members"], evidence["member_dice"], strict=True)
    ]
    return "\n".join(
        [
            format_table([["member", "Dice alone", "weight"], *rows]),
            f"Thresholds: {', '.join(f'{name} {threshold:g}' for name, threshold in thresholds.items())}",
            f"Minimum lesion size: {result['smallest_lesion']:g}",
            _format_gain(evidence),
            f"The ensemble is in {result['file']}",
            *(f"Next: {command}" for command in result["commands"]),
        ]
    )


def _format_gain(evidence: FitEvidence) -> str:
    gain = evidence["held_out"]
    patient_count = gain["patients"] + gain["unscored_patients"] if evidence["knows_patients"] else None
    cohort = format_cohort_size(gain["cases"], patient_count)
    ends = " to ".join(f"{100 * end:+.2f}" for end in gain["interval"] or ())
    interval = ends and f" (95% interval {ends})"
    note = ". That is no reliable gain, so equal weights are kept" if evidence["keeps_equal_weights"] else ""
    return (
        f"Held-out Dice ({cohort}): {100 * gain['model_dice']:.2f} fitted, {100 * gain['baseline_dice']:.2f} with "
        f"equal weights\nGain: {100 * gain['difference']:+.2f}{interval}{note}"
    )
