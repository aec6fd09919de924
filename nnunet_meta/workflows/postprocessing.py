"""nnU-Net's selection of postprocessing, on the validation predictions."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing, determine_postprocessing
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.evaluation.dice import compute_case_dice
from nnunet_meta.nnunet_compat import POSTPROCESSING_FILE, SUMMARY_FILE, patch_process_pools, read_postprocessing
from nnunet_meta.preprocessing.planning import get_process_count
from nnunet_meta.utils.environment import suppress_stdout
from nnunet_meta.utils.filesystem import read_json


def select_postprocessing(dataset: Dataset, model: ModelDirectory, folds: Sequence[int]) -> Path | None:
    """Return the file for `nnUNetv2_apply_postprocessing`, or None if no step improves the Dice."""
    directory, fold_directories = model.get_cross_validation_directory(folds), list(map(model.get_fold, folds))
    path, dataset_json = directory / POSTPROCESSING_FILE, read_json(model.dataset_json_path)
    validated_at = max(fold.summary_path.stat().st_mtime_ns for fold in fold_directories)
    if not path.is_file() or path.stat().st_mtime_ns < validated_at:
        directory.mkdir(exist_ok=True)
        # nnU-Net would reuse a stale summary.
        (directory / SUMMARY_FILE).unlink(missing_ok=True)
        # A single fold's summary covers all cases, which saves nnU-Net an evaluation.
        suffixes = (dataset_json["file_ending"], SUMMARY_FILE) if len(folds) == 1 else dataset_json["file_ending"]
        for fold in fold_directories:
            for source in fold.validation_directory.iterdir():
                if source.name.endswith(suffixes):
                    shutil.copyfile(source, directory / source.name)
        paths = map(str, (directory, dataset.reference_directory, model.plans_path))
        with suppress_stdout(), patch_process_pools():
            determine_postprocessing(*paths, dataset_json, get_process_count(), keep_postprocessed_files=False)
    return path if read_postprocessing(path)[0] else None


def compute_postprocessed_dice(
    model: ModelDirectory, postprocessing_path: Path, prediction_directory: Path, references: Mapping[str, Path]
) -> dict[str, float]:
    plans = PlansManager(model.read_plans())
    reader, labels = plans.image_reader_writer_class(), plans.get_label_manager(read_json(model.dataset_json_path))
    steps = read_postprocessing(postprocessing_path)

    def score_case(reference_path: Path) -> float:
        prediction = reader.read_seg(str(prediction_directory / reference_path.name))[0][0]
        reference = reader.read_seg(str(reference_path))[0][0]
        return compute_case_dice(reference, apply_postprocessing(prediction, *steps), labels)

    return {case: score_case(path) for case, path in references.items()}
