"""Predicts the holdout cases, and caches the masks by the digests of their inputs."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import FoldDirectory, ModelDirectory
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.inference.model import Model
from nnunet_meta.inference.prediction_export import export_predictions, read_case_dice
from nnunet_meta.inference.predictor import BatchedPredictor
from nnunet_meta.inference.provenance import hash_checkpoints
from nnunet_meta.nnunet_compat import get_inference_arguments, restrict_checkpoint_loading
from nnunet_meta.outputs.manifest import hash_file
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.utils.environment import suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict, read_optional_json, write_json

SOURCES_FILE = "nnunet_meta_sources.json"


def get_reference_masks(dataset: Dataset, cases: Sequence[str]) -> dict[str, Path]:
    suffix, test_cases = dataset.read_dataset_json()["file_ending"], set(dataset.list_test_cases())
    return {
        case: (dataset.raw / "labelsTs" if case in test_cases else dataset.reference_directory) / (case + suffix)
        for case in cases
    }


def load_predictor(model_directory: Path, folds: Sequence[int | str], device: str) -> BatchedPredictor:
    """Unlike a `Model`, the predictor keeps the network's original layers, so it can compute gradients."""
    predictor = BatchedPredictor(torch.device(device))
    with suppress_stdout(), restrict_checkpoint_loading(model_directory):
        predictor.initialize_from_trained_model_folder(str(model_directory), tuple(folds))
    return predictor


def hash_weights(model_directory: Path, folds: Sequence[int | str]) -> dict[str, str]:
    checkpoints = ModelDirectory(model_directory).find_checkpoints()
    return hash_checkpoints(checkpoints[str(fold)] for fold in folds)


def predict_and_score(
    dataset: Dataset,
    model_directory: Path,
    folds: Sequence[int | str],
    cases: Sequence[str],
    output_directory: Path,
    device: str,
) -> dict[str, float]:
    """Return each case's Dice with `nnUNetv2_predict`'s defaults. Masks of the same weights and files are reused."""
    suffix, test_cases = dataset.read_dataset_json()["file_ending"], set(dataset.list_test_cases())
    references = get_reference_masks(dataset, cases)
    sources = {
        "weights": hash_weights(model_directory, folds),
        "images": {case: list(map(hash_file, dataset.list_test_images(case))) for case in cases if case in test_cases},
        "references": {case: hash_file(path) for case, path in references.items()},
    }
    has_all_masks = all((output_directory / (case + suffix)).is_file() for case in cases)
    if not has_all_masks or read_optional_json(output_directory / SOURCES_FILE) != sources:
        shutil.rmtree(output_directory, ignore_errors=True)
        model = Model(model_directory, folds, device=device)
        export_predictions(model, _predict_logits(dataset, model, cases), references, output_directory)
        write_json(output_directory / SOURCES_FILE, sources)
    return read_case_dice(output_directory, suffix)


def copy_validation_masks(dataset: Dataset, directories: Sequence[Path], output_directory: Path) -> None:
    """Pool the masks of several folds, and record their references for `check_scores_are_current`."""
    suffix = dataset.read_dataset_json()["file_ending"]
    masks = {case: path / (case + suffix) for path in directories for case in read_case_dice(path, suffix)}
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    for path in masks.values():
        shutil.copyfile(path, output_directory / path.name)
    digests = {case: hash_file(path) for case, path in get_reference_masks(dataset, list(masks)).items()}
    write_json(output_directory / SOURCES_FILE, {"references": digests})


def save_validation_probabilities(dataset: Dataset, fold: FoldDirectory, cases: Sequence[str], device: str) -> None:
    """Repeat the validation of a fold that has not stored its probabilities."""
    if not all((fold.validation_directory / f"{case}.npz").is_file() for case in cases):
        model, references = Model(fold.model.path, [fold.fold], device=device), get_reference_masks(dataset, cases)
        predictions = _predict_logits(dataset, model, cases)
        export_predictions(model, predictions, references, fold.validation_directory, save_probabilities=True)


def _predict_logits(
    dataset: Dataset, model: Model, cases: Sequence[str]
) -> Iterator[tuple[str, torch.Tensor, JsonDict]]:
    for case, image, properties in iterate_network_inputs(dataset, model, cases):
        yield case, model.predict_logits(image), properties


def check_scores_are_current(dataset: Dataset, directory: Path) -> None:
    """Raise if a reference mask or an image changed after `predict_and_score` wrote `directory`."""
    sources = read_optional_json(directory / SOURCES_FILE)
    references = get_reference_masks(dataset, list(sources.get("references", ())))
    expected = [(case, path, sources["references"][case]) for case, path in references.items()]
    for case, digests in sources.get("images", {}).items() if dataset.has_raw else ():
        expected += [(case, *pair) for pair in zip(dataset.list_test_images(case), digests, strict=False)]
    if changed := {case for case, path, digest in expected if path.is_file() and hash_file(path) != digest}:
        raise UserError(
            f"The masks or images of {format_truncated_list(changed)} changed after they were scored. "
            "Repeat the 'nnunet-meta run' command, which scores them again."
        )


def iterate_network_inputs(
    dataset: Dataset, predictor: BatchedPredictor | Model, cases: Sequence[str]
) -> Iterator[tuple[str, torch.Tensor, JsonDict]]:
    configuration, test_cases = predictor.configuration_manager, set(dataset.list_test_cases())
    preprocess = configuration.preprocessor_class(verbose=False).run_case
    for case in sorted(test_cases.intersection(cases)):
        files = [str(path) for path in dataset.list_test_images(case)]
        image, _, properties = preprocess(
            files,
            None,
            predictor.plans_manager,
            configuration,
            predictor.dataset_json,
            **get_inference_arguments(preprocess),
        )
        yield case, torch.from_numpy(image), properties
    if preprocessed_cases := [case for case in cases if case not in test_cases]:
        cache = CaseCache(dataset.preprocessed / configuration.data_identifier)
        for case in preprocessed_cases:
            stored = cache[case]
            yield case, stored.build_network_input(predictor.label_manager), stored.properties
