"""Checks, before any training, that the holdout evaluation can run and has no data leakage."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.grouping import find_leaked_cases, find_shared_patients
from nnunet_meta.data.model_directory import ModelDirectory, select_default_folds
from nnunet_meta.data.patients import Patients
from nnunet_meta.data.splits import collect_cases
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.inference.image_checks import check_image_file
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT, check_checkpoint_release
from nnunet_meta.preprocessing.cohort import Cohort, read_folds
from nnunet_meta.preprocessing.copy_detection import find_copied_cases, summarize_images
from nnunet_meta.recipe.fine_tuning import PretrainedSource
from nnunet_meta.recipe.stored import PlansEntry
from nnunet_meta.utils.filesystem import JsonDict, read_json
from nnunet_meta.utils.parallel import map_in_threads


def check_test_cases(dataset: Dataset, cohort: Cohort) -> None:
    images = [image for case in cohort.test_cases for image in dataset.list_test_images(case)]
    if missing := [image.name for image in images if not image.is_file()]:
        raise UserError(
            f"{dataset.raw / 'imagesTs'} lacks {format_truncated_list(missing)}. "
            "Add those images, or remove their masks from labelsTs."
        )
    if errors := list(filter(None, map_in_threads(partial(_find_test_case_error, dataset), cohort.test_cases, "case"))):
        raise UserError(f"{len(errors)} test case(s) cannot be scored. Fix them: {format_truncated_list(errors, 3)}")


def _find_test_case_error(dataset: Dataset, case: str) -> str | None:
    dataset_json, images = dataset.read_dataset_json(), list(map(str, dataset.list_test_images(case)))
    path = dataset.raw / "labelsTs" / (case + dataset_json["file_ending"])
    reader = determine_reader_writer_from_dataset_json(dataset_json, verbose=False)()
    try:
        for image in images:
            check_image_file(Path(image), reader)
        with wrap_decode_errors(images[0], "an image with channels on one grid"):
            image_shape = reader.read_images(images)[0].shape[1:]
        with wrap_decode_errors(path, "a mask"):
            mask = reader.read_seg(str(path))[0]
    except UserError as error:
        return str(error)
    if mask.shape != (1, *image_shape):
        return f"{path} has the shape {mask.shape}, but its image has {(1, *image_shape)}"
    labels = {0, *np.hstack(list(dataset_json["labels"].values())).astype(int).tolist()}
    if unknown_values := set(np.unique(mask).tolist()) - labels:
        return f"{path} holds {min(unknown_values):g}, which is not among the labels {sorted(labels)} of dataset.json"
    return None


def read_model_configuration(model_directory: Path) -> JsonDict:
    """Return the configuration that the model was trained with."""
    model = ModelDirectory(model_directory)
    plans = PlansManager(model.read_plans())
    if model.configuration_name not in plans.available_configurations:
        raise UserError(f"{model_directory} is not named TRAINER__PLANS__CONFIGURATION. Restore its original name.")
    return plans.get_configuration(model.configuration_name).configuration


def select_baseline_folds(model_directory: Path, cohort: Cohort) -> list[str]:
    """Return the folds that `nnUNetv2_predict` would use. Without test cases, only fold 0 can be compared."""
    checkpoints = ModelDirectory(model_directory).find_checkpoints()
    for path in checkpoints.values():
        check_checkpoint_release(path)
    return ["0"] if not cohort.all_test_cases and "0" in checkpoints else select_default_folds(checkpoints)


def check_baseline_model(dataset: Dataset, cohort: Cohort, model_directory: Path) -> list[str]:
    """Validate `--baseline`, and return its folds that will be used."""
    model, folds = ModelDirectory(model_directory), select_baseline_folds(model_directory, cohort)
    option = f"--baseline {model_directory}"
    if not folds or not model.has_plans():
        raise UserError(
            f"{option} is not a finished model. Expected a directory such as nnUNetTrainer__nnUNetPlans__2d, "
            f"with plans.json and a {FINAL_CHECKPOINT} in fold_0."
        )
    source_name = model.read_plans().get("dataset_name")
    labels = dataset.read_dataset_json()["labels"]
    if source_name != dataset.name or read_json(model.dataset_json_path)["labels"] != labels:
        raise UserError(f"{option} is a model of {source_name}, or has other labels. Use a model of {dataset.name}.")
    configuration = read_model_configuration(model_directory)
    if "previous_stage" in configuration:
        raise UserError(f"{option} is a cascade. Use a single-stage model.")

    training_cases = list_training_cases(dataset, configuration, folds)
    holdout_cases = cohort.all_test_cases or cohort.folds[0].val
    if leaked := find_shared_patients(training_cases, holdout_cases, cohort.patients):
        raise UserError(
            f"{option} trained on {format_truncated_list(leaked)}, which the models would be compared on. "
            "Drop --baseline or --test-fraction, or put new test cases in imagesTs and labelsTs."
        )
    data_directory = dataset.preprocessed / configuration["data_identifier"]
    if (not cohort.test_cases or cohort.holdout_cases) and not data_directory.is_dir():
        raise UserError(f"--baseline needs its preprocessed cases in {data_directory}. Run nnUNetv2_preprocess for it.")
    return folds


def list_training_cases(dataset: Dataset, configuration: JsonDict, folds: list[str]) -> set[str]:
    """A fold that the splits do not define, such as `all`, may have trained on every case. Pretraining counts too."""
    entry, splits_path = PlansEntry.from_configuration(configuration), dataset.find_file("splits_final.json")
    if entry and entry.splits:
        splits, all_cases = entry.splits, collect_cases(entry.splits)
    else:
        splits, all_cases = read_folds(splits_path) if splits_path else [], set(dataset.list_training_cases())
    cases_by_fold = {str(index): split.train for index, split in enumerate(splits)}
    source = PretrainedSource.from_configuration(configuration)
    pretraining_cases = source.seen_cases.get(dataset.name, []) if source else []
    return {case for fold in folds for case in cases_by_fold.get(fold, all_cases)}.union(pretraining_cases)


def find_seen_cases(
    source: Dataset, seen_cases: Collection[str], dataset: Dataset, cases: list[str], patients: Patients | None
) -> list[str]:
    """Return those of `dataset`'s `cases` that share a patient or an image with `source`'s `seen_cases`."""
    if source == dataset:
        return find_leaked_cases(cases, seen_cases, patients)
    # Case names and patient IDs repeat between unrelated datasets, so the images are compared.
    return sorted(find_copied_cases(source, seen_cases, summarize_images(dataset, cases))[0])
