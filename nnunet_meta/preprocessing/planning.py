"""Runs nnU-Net's planning and preprocessing where their output is missing."""

import math
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset, plan_experiments
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from tqdm import tqdm

from nnunet_meta.data.dataset import DEFAULT_PLANS, Dataset
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.exceptions import UserError, build_unknown_name_error, format_truncated_list
from nnunet_meta.nnunet_compat import (
    FINGERPRINT_FILE,
    check_fingerprint_release,
    check_preprocessed_release,
    find_properties,
    has_sampling_locations,
    patch_default_reader,
    patch_planner_threads,
    patch_process_pools,
    record_fingerprint_reader,
    write_sampling_locations,
)
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.brain_check import check_brain_mask
from nnunet_meta.preprocessing.cache_manifest import check_preprocessed_orientation, find_stale_cases, record_sources
from nnunet_meta.preprocessing.fingerprint import CappedFingerprintExtractor, SampledFingerprintExtractor
from nnunet_meta.preprocessing.orientation import select_planning_reader, warn_of_mixed_orientations
from nnunet_meta.preprocessing.staging import (
    create_preprocessing_root,
    require_raw_dataset,
    stage_preprocessing,
    wrap_nnunet_errors,
)
from nnunet_meta.preprocessing.staleness import check_raw_dataset_is_unchanged, check_raw_files_are_unchanged
from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.recipe.stored import ENTRY_KEY
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import JsonDict, read_json, write_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.parallel import count_usable_cores, map_in_threads

NNUNET_PLANNERS = {DEFAULT_PLANS: "ExperimentPlanner"} | {
    f"nnUNetResEncUNet{size}Plans": f"nnUNetPlannerResEnc{size}" for size in ("M", "L", "XL")
}
NNUNET_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
# nnU-Net's default for 3D, which is limited by memory.
MAX_PROCESS_COUNT = 4
PROCESS_START_SECONDS = 5
# Rough costs of preprocessing, which decide whether starting processes saves time.
SECONDS_PER_CASE, SECONDS_PER_VOXEL = 0.02, 2e-7


class PreprocessingCost(NamedTuple):
    """The estimated time and disk space of the remaining preprocessing."""

    seconds: float = 0
    bytes: float = 0


def get_process_count() -> int:
    return min(MAX_PROCESS_COUNT, count_usable_cores())


def load_base_plans(
    dataset: Dataset, options: PlanOptions, configuration: str | None, *, keep: bool = True
) -> tuple[BasePlans, JsonDict]:
    """The base plans and the fingerprint. nnU-Net's own are created if missing.

    Without `keep` they are not stored, and those of a large dataset are estimated from a sample of its cases.
    """
    check_raw_dataset_is_unchanged(dataset)
    name = options.base_plans
    if dataset.get_plans_path(name).is_file():
        plans, fingerprint = _read_plans_and_fingerprint(dataset, name)
    elif name not in NNUNET_PLANNERS:
        existing_names = [path.stem for path in dataset.preprocessed.glob("*Plans*.json")]
        raise build_unknown_name_error("base plans", name, {*NNUNET_PLANNERS, *existing_names})
    elif configuration not in (None, *NNUNET_CONFIGURATIONS):
        raise build_unknown_name_error("configuration", str(configuration), NNUNET_CONFIGURATIONS)
    else:
        plans, fingerprint = _run_planner(dataset, name, keep=keep)
    if not isinstance(plans, dict) or "configurations" not in plans:
        raise UserError(f"{dataset.get_plans_path(name)} contains no nnU-Net plans. Check --base-plans.")
    if any(ENTRY_KEY in entry for entry in plans["configurations"].values()):
        raise UserError(f"The plans '{name}' already hold a recipe. Pass nnU-Net's own as --base-plans.")
    warn_of_mixed_orientations(dataset, plans["image_reader_writer"])
    configuration = configuration or ("3d_fullres" if "3d_fullres" in plans["configurations"] else "2d")
    return BasePlans(plans, configuration, dataset.read_dataset_json(), options.gpu_memory_target), fingerprint


def _read_plans_and_fingerprint(dataset: Dataset, name: str) -> tuple[JsonDict, JsonDict]:
    return read_json(dataset.get_plans_path(name)), read_json(dataset.preprocessed / FINGERPRINT_FILE)


def _run_planner(dataset: Dataset, name: str, *, keep: bool) -> tuple[JsonDict, JsonDict]:
    logger.info("Planning %s with nnU-Net (%s)", dataset.name, name)
    check_fingerprint_release(dataset.preprocessed / FINGERPRINT_FILE)
    require_raw_dataset(dataset, "plan")
    reader, thread_count = select_planning_reader(dataset), get_process_count()
    extractor = CappedFingerprintExtractor if keep else SampledFingerprintExtractor
    with (
        stage_preprocessing(dataset, "plan", keep=keep),
        patch_planner_threads(count_usable_cores()),
        patch_process_pools(),
        patch_default_reader(reader),
    ):
        extract_fingerprint_dataset(
            dataset.id, extractor, thread_count, clean=False, verbose=False, show_progress_bar=sys.stderr.isatty()
        )
        if reader:
            record_fingerprint_reader(dataset.preprocessed / FINGERPRINT_FILE, reader)
        plan_experiments([dataset.id], NNUNET_PLANNERS[name])
        return _read_plans_and_fingerprint(dataset, name)


def get_data_directory(dataset: Dataset, base: BasePlans) -> Path:
    return dataset.preprocessed / base.configuration["data_identifier"]


def is_preprocessed(dataset: Dataset, base: BasePlans, *configurations: JsonDict) -> bool:
    """For `configurations`, or else for the base plans. Raises if any of them cannot be preprocessed."""
    states = [_is_up_to_date(dataset, plans) for plans in _list_distinct_plans(base, configurations)]
    return all(states)


def ensure_preprocessed(dataset: Dataset, base: BasePlans, *configurations: JsonDict) -> None:
    for plans in _list_distinct_plans(base, configurations):
        if not _is_up_to_date(dataset, plans):
            _preprocess_dataset(dataset, plans)


@contextmanager
def preprocess_sample(
    dataset: Dataset, base: BasePlans, cases: list[str], *configurations: JsonDict
) -> Iterator[PreprocessingCost]:
    """Within the block, `cases` are preprocessed, so that training steps can be timed before the whole dataset is."""
    states = [(plans, _is_up_to_date(dataset, plans)) for plans in _list_distinct_plans(base, configurations)]
    if all(is_current for _, is_current in states):
        yield PreprocessingCost()
        return
    files, seconds, byte_count = list_training_files(dataset), 0.0, 0.0
    scale = len(files) / len(cases)
    with create_preprocessing_root(dataset, "sample") as root, override_environment(nnUNet_preprocessed=root):
        for plans, is_current in states:
            with wrap_nnunet_errors(dataset, "preprocess"):
                if not is_current:
                    check_brain_mask(plans, files)
                start = time.perf_counter()
                _preprocess_serially(dataset, plans, {case: files[case] for case in cases})
            if not is_current:
                seconds += PROCESS_START_SECONDS + (time.perf_counter() - start) * scale / get_process_count()
                byte_count += sum(path.stat().st_size for path in get_data_directory(dataset, plans).iterdir()) * scale
        yield PreprocessingCost(seconds, byte_count)


def _list_distinct_plans(base: BasePlans, configurations: Sequence[JsonDict]) -> list[BasePlans]:
    by_identifier = {configuration["data_identifier"]: configuration for configuration in configurations}
    return [base.replace_configuration(configuration) for configuration in by_identifier.values()] or [base]


def _is_up_to_date(dataset: Dataset, plans: BasePlans) -> bool:
    """A recipe's data directory is regenerated if it is stale. nnU-Net's belongs to the user, so that is an error."""
    directory, cases = get_data_directory(dataset, plans), dataset.list_training_cases()
    has_references = dataset.reference_directory.is_dir()
    if steps := get_recipe(plans.configuration).active_steps:
        if has_references and not find_stale_cases(directory, cases, plans.plans, plans.dataset_json):
            return True
        if not dataset.has_raw:
            raise UserError(
                f"{format_truncated_list(steps)}: these steps need the raw scans of {dataset.name}, which are not in "
                "nnUNet_raw. Put them there, or keep nnU-Net's preprocessing with --set preprocessing=stock."
            )
        return False
    if not directory.is_dir():
        require_raw_dataset(dataset, f"preprocess {plans.configuration_name}")
        return False
    check_preprocessed_release(directory)
    missing = [case for case in cases if not find_properties(directory, case)]
    if not missing and not has_sampling_locations(directory, cases[0]):
        missing = ["the foreground sampling locations"]
    if missing or not has_references:
        raise UserError(
            f"The preprocessing of {directory} is unfinished: it lacks "
            f"{format_truncated_list(missing) or 'gt_segmentations'}. Run "
            f"nnUNetv2_preprocess -d {dataset.id} -plans_name {plans.plans['plans_name']} -c {plans.configuration_name}"
        )
    check_preprocessed_orientation(directory, cases, plans.plans)
    check_raw_files_are_unchanged(dataset, plans)
    return True


def _preprocess_dataset(dataset: Dataset, plans: BasePlans) -> None:
    directory, recipe = get_data_directory(dataset, plans), get_recipe(plans.configuration)
    logger.info("Preprocessing %s (%s) into %s", dataset.name, plans.configuration_name, directory.name)
    files, has_references = list_training_files(dataset), dataset.reference_directory.is_dir()
    voxel_count = math.prod(plans.plans["original_median_shape_after_transp"]) * len(files[min(files)]["images"])
    is_quick = len(files) * (SECONDS_PER_CASE + SECONDS_PER_VOXEL * voxel_count) < PROCESS_START_SECONDS
    with stage_preprocessing(dataset, "preprocess", keep=True):
        check_brain_mask(plans, files)
        if not has_references:
            dataset.reference_directory.mkdir()
            for case, paths in files.items():
                shutil.copy2(paths["label"], dataset.reference_directory / (case + plans.dataset_json["file_ending"]))
        # Another command may have written it while this one waited for the lock.
        if directory.is_dir():
            if not recipe.active_steps or not find_stale_cases(directory, files, plans.plans, plans.dataset_json):
                return
            shutil.rmtree(directory)
        if is_quick or get_process_count() == 1:
            _preprocess_serially(dataset, plans, files)
        else:
            _preprocess_in_processes(dataset, plans)
        # `MetaPreprocessor` records the sources itself.
        if not recipe.active_steps:
            _record_all_sources(get_data_directory(dataset, plans), plans, files)


def _record_all_sources(directory: Path, plans: BasePlans, files: dict[str, JsonDict]) -> None:
    def record_case(case: str) -> None:
        paths = [*files[case]["images"], files[case]["label"]]
        record_sources(directory / case, paths, plans.plans, plans.dataset_json)

    map_in_threads(record_case, files, "case")


def _preprocess_in_processes(dataset: Dataset, plans: BasePlans) -> None:
    name = plans.plans["plans_name"]
    write_json(dataset.get_plans_path(name), plans.plans)
    preprocessor = PlansManager(plans.plans).get_configuration(plans.configuration_name).preprocessor_class(False)
    preprocessor.show_progress_bar = sys.stderr.isatty()
    preprocessor.run(dataset.name, plans.configuration_name, name, get_process_count())
    dataset.get_plans_path(name).unlink()
    write_sampling_locations(get_data_directory(dataset, plans), _get_label_manager(plans), get_process_count())


def _preprocess_serially(dataset: Dataset, plans: BasePlans, files: dict[str, JsonDict]) -> None:
    manager, directory = PlansManager(plans.plans), get_data_directory(dataset, plans)
    configuration = manager.get_configuration(plans.configuration_name)
    preprocessor = configuration.preprocessor_class(verbose=False)
    directory.mkdir(parents=True)
    for case, paths in tqdm(files.items(), unit="case", disable=None, leave=False):
        images, mask = paths["images"], paths["label"]
        preprocessor.run_case_save(str(directory / case), images, mask, manager, configuration, plans.dataset_json)
    write_sampling_locations(directory, _get_label_manager(plans), get_process_count())


def _get_label_manager(plans: BasePlans) -> LabelManager:
    return PlansManager(plans.plans).get_label_manager(plans.dataset_json)
