"""The six tasks of the training suite."""

import shutil
from dataclasses import dataclass
from functools import cache

from nnunet_meta.commands.convert import convert
from nnunet_meta.data.dataset import RAW_VARIABLE, Dataset, get_root_directory
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.cohort import Cohort, build_cohort
from nnunet_meta.preprocessing.planning import ensure_preprocessed, load_base_plans
from nnunet_meta.recipe.resolver import BasePlans
from tests.helpers.paths import REAL_DATA_DIRECTORY

TEST_FRACTION = 0.3
# Each has a dataset ID, a configuration, a source directory, and a converter unless it is a raw nnU-Net dataset.
TASKS = {
    "fbts-128": (105, "2d", "fbts-128", "fbts"),
    "nodules": (103, "2d", "suite/Dataset103_Nodules", None),
    "fetal-head": (104, "2d", "suite/Dataset104_FetalHead", None),
    "hippocampus": (106, "3d_fullres", "hippocampus", "msd"),
    "stroke": (101, "3d_fullres", "suite/Dataset101_Stroke", None),
    "prostate": (102, "3d_fullres", "suite/Dataset102_Prostate", None),
}
SUITE = list(TASKS)
# Its steps are cheap and its scores vary little, which suits ablations.
TASKS["hippocampus-2d"] = (106, "2d", "hippocampus", "msd")


@dataclass(frozen=True)
class SuiteTask:
    dataset: Dataset
    base: BasePlans
    cohort: Cohort


@cache
def open_task(name: str) -> SuiteTask:
    """Convert and preprocess the task in nnU-Net's directories, unless that is done."""
    dataset_id, configuration, source_name, converter = TASKS[name]
    source, raw_directory = REAL_DATA_DIRECTORY / source_name, get_root_directory(RAW_VARIABLE)
    if not any(raw_directory.glob(f"Dataset{dataset_id}_*")):
        if converter:
            convert(converter, source, dataset_id, test_fraction=TEST_FRACTION)
        else:
            shutil.copytree(source, raw_directory / source.name)
    dataset = Dataset.find(dataset_id)
    base = load_base_plans(dataset, PlanOptions(), configuration)[0]
    ensure_preprocessed(dataset, base)
    return SuiteTask(dataset, base, build_cohort(dataset, PlanOptions()))
