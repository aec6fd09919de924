"""Detects changes of a raw dataset since it was planned and preprocessed.

Those outputs may be the user's own, and models depend on them, so a change is refused and nothing is deleted.
"""

import filecmp
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.raw_files import list_available_training_files
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.nnunet_compat import (
    FINGERPRINT_FILE,
    find_properties,
    load_preprocessed_case,
    open_preprocessed_dataset,
)
from nnunet_meta.preprocessing.cache_manifest import SOURCES_DIRECTORY, find_cases_with_changed_files
from nnunet_meta.preprocessing.staging import wrap_nnunet_errors
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.utils.filesystem import JsonDict, read_json, read_optional_json

DATASET_JSON_KEYS = ("labels", "regions_class_order", "channel_names", "file_ending")
RECOMPUTED_CASE_COUNT = 2
# nnU-Net's releases resample slightly differently. As fractions of the intensity range and of the foreground.
IMAGE_TOLERANCE, RESAMPLED_MASK_TOLERANCE = 0.01, 0.05


def check_raw_dataset_is_unchanged(dataset: Dataset) -> None:
    """Compares `dataset.json`, the list of cases and the masks with nnU-Net's copies."""
    if not dataset.has_raw:
        return
    raw_dataset_json, dataset_json = read_json(dataset.raw / "dataset.json"), dataset.read_dataset_json()
    if keys := [key for key in DATASET_JSON_KEYS if raw_dataset_json.get(key) != dataset_json.get(key)]:
        raise _build_stale_error(dataset, f"{format_truncated_list(keys)} in dataset.json changed")
    if not (files := list_available_training_files(dataset)):
        return
    if dataset.reference_directory.is_dir():
        cases, suffix = set(dataset.list_training_cases()), dataset_json["file_ending"]
        masks = {case: Path(paths["label"]) for case, paths in files.items()}
        changes = {
            "cases {} were added": files.keys() - cases,
            "cases {} were removed": cases - files.keys(),
            "the raw labels of {} have changed": [
                case
                for case in cases & files.keys()
                if masks[case].is_file() and not filecmp.cmp(masks[case], dataset.reference_directory / (case + suffix))
            ],
        }
        if causes := [template.format(format_truncated_list(names)) for template, names in changes.items() if names]:
            raise _build_stale_error(dataset, ", and ".join(causes))
    fingerprint = read_optional_json(dataset.preprocessed / FINGERPRINT_FILE)
    if (case_count := len(fingerprint.get("spacings", files))) != len(files):
        raise _build_stale_error(dataset, f"the case count went from {case_count} to {len(files)}")


def check_raw_files_are_unchanged(dataset: Dataset, plans: BasePlans) -> None:
    """For a data directory with nnU-Net's preprocessing."""
    directory = dataset.preprocessed / plans.configuration["data_identifier"]
    if not (files := list_available_training_files(dataset)):
        return
    if (directory / SOURCES_DIRECTORY).is_dir():
        changed = find_cases_with_changed_files(directory, files, dataset)
    else:
        with wrap_nnunet_errors(dataset, "preprocess"):
            candidates = _select_newest_cases(directory, files)
            changed = [case for case in candidates if not _matches_recomputation(directory, case, files[case], plans)]
    if changed:
        raise _build_stale_error(dataset, f"the raw files of {format_truncated_list(changed)} have changed")


def check_splits_are_current(dataset: Dataset, splits_path: Path, omitted_cases: set[str]) -> None:
    """A splits file may omit a case on purpose, but not one that was added after it."""
    files = list_available_training_files(dataset) if omitted_cases else {}
    written_at = splits_path.stat().st_ctime_ns
    masks = {case: Path(files[case]["label"]) for case in omitted_cases & files.keys()}
    if added := [case for case, path in masks.items() if path.is_file() and path.stat().st_ctime_ns > written_at]:
        raise UserError(
            f"{splits_path} lacks {format_truncated_list(added)}, added after it was written. Add --new-splits to "
            "create folds of all cases, or save that file again if it omits them on purpose."
        )


def _select_newest_cases(directory: Path, files: dict[str, JsonDict]) -> set[str]:
    """nnU-Net records no digests, and copying makes every file newer. An edit is among the newest files."""

    def select_cases(get_time: Callable[[Path], float]) -> Iterable[str]:
        times = {}
        for case, paths in files.items():
            sources = list(map(Path, [*paths["images"], paths["label"]]))
            if (properties := find_properties(directory, case)) and all(map(Path.is_file, sources)):
                time = max(map(get_time, sources))
                if time > properties.stat().st_mtime:
                    times[case] = time
        return sorted(times, key=times.__getitem__)[-RECOMPUTED_CASE_COUNT:]

    # Moving an older file into place changes only its ctime.
    return {*select_cases(lambda path: path.stat().st_mtime), *select_cases(lambda path: path.stat().st_ctime)}


def _matches_recomputation(directory: Path, case: str, paths: JsonDict, plans: BasePlans) -> bool:
    manager = PlansManager(plans.plans)
    configuration = manager.get_configuration(plans.configuration_name)
    image, mask, properties = configuration.preprocessor_class(verbose=False).run_case(
        paths["images"], paths["label"], manager, configuration, plans.dataset_json
    )
    stored_image, stored_mask, *_ = load_preprocessed_case(open_preprocessed_dataset(directory, None), case)
    if image.shape != tuple(stored_image.shape):
        return False
    is_resampled = image.shape[1:] != tuple(properties["shape_after_cropping_and_before_resampling"])
    differing_count = np.count_nonzero(mask.clip(0) != stored_mask[:].clip(0))
    return bool(
        np.allclose(image, stored_image[:], rtol=0, atol=IMAGE_TOLERANCE * np.ptp(image))
        and differing_count <= is_resampled * RESAMPLED_MASK_TOLERANCE * np.count_nonzero(mask > 0)
    )


def _build_stale_error(dataset: Dataset, cause: str) -> UserError:
    return UserError(
        f"In {dataset.raw}, {cause} since nnU-Net planned and preprocessed it. Delete {dataset.reference_directory}, "
        f"run nnUNetv2_plan_and_preprocess -d {dataset.id} --clean, and repeat this command."
    )
