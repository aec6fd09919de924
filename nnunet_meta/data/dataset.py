"""The paths and cases of an nnU-Net dataset."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from nnunet_meta.data.model_directory import ModelName, SearchName
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.utils.filesystem import JsonDict, read_json

DIRECTORY_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
RAW_VARIABLE, PREPROCESSED_VARIABLE, RESULTS_VARIABLE = DIRECTORY_VARIABLES
DEFAULT_PLANS = "nnUNetPlans"
# What `convert` records. Separate from dataset.json, which is copied into every exported model.
RECORD_FILE, DETAILS_FILE = "nnunet_meta_conversion.json", "nnunet_meta_cases.json"
_DATA_ROOTS = f"{RAW_VARIABLE} or {PREPROCESSED_VARIABLE}"


def get_root_directory(variable: str) -> Path:
    if not os.environ.get(variable):
        raise UserError(f"The environment variable {variable} is not set. Run: export {variable}=/path/to/{variable}")
    return Path(os.environ[variable]).absolute()


def list_root_directories(*variables: str) -> list[Path]:
    return [get_root_directory(variable) for variable in variables if os.environ.get(variable)]


def list_dataset_directories(pattern: str) -> list[Path]:
    """The directories that match `pattern` under any of nnU-Net's three roots."""
    roots = list_root_directories(*DIRECTORY_VARIABLES)
    return sorted(path for root in roots for path in root.glob(pattern) if path.is_dir())


def matches_dataset(directory_name: str, id_or_name: int | str) -> bool:
    query = str(id_or_name)
    return directory_name == query or (query.isdecimal() and Dataset(directory_name).id == int(query))


def check_name(name: str) -> str:
    """Rejects a name that nnU-Net could not parse back out of a directory name."""
    if not re.fullmatch(r"[A-Za-z0-9]+(?:[-._][A-Za-z0-9]+)*", name) or len(name) > 100:
        raise UserError(f"Invalid name '{name}'. Use up to 100 letters and digits, with single '-', '.' or '_' inside.")
    return name


def format_channel_name(case: str, channel: int) -> str:
    """The stem of an image file: CASE_0000, CASE_0001 and so on."""
    return f"{case}_{channel:04}"


def group_files_by_case[File](files: Mapping[str, File]) -> dict[str, dict[int, File]]:
    """Groups `files`, keyed by stem, by case and channel, both sorted. Other stems are ignored."""
    cases: defaultdict[str, dict[int, File]] = defaultdict(dict)
    for name in sorted(files):
        if match := re.fullmatch(r"(.+)_([0-9]{4})", name):
            cases[match[1]][int(match[2])] = files[name]
    return dict(sorted(cases.items()))


@dataclass(frozen=True)
class Dataset:
    """Paths are resolved from nnU-Net's environment variables at each access."""

    name: str

    @classmethod
    def find(cls, id_or_name: int | str) -> Dataset:
        get_root_directory(PREPROCESSED_VARIABLE)
        get_root_directory(RESULTS_VARIABLE)
        existing = {path.name for path in list_dataset_directories("Dataset[0-9][0-9][0-9]_*")}
        names = [name for name in existing if matches_dataset(name, id_or_name)]
        if len(names) > 1:
            listed = format_truncated_list(names)
            raise UserError(f"Several datasets have the ID {id_or_name}: {listed}. Rename all but one.")
        if not names:
            get_root_directory(RAW_VARIABLE)
            raise UserError(
                f"There is no dataset {id_or_name} in {_DATA_ROOTS} (found: {format_truncated_list(existing) or 'none'}"
                "). Check -d, or create one with 'nnunet-meta convert'."
            )
        return cls(names[0])

    @property
    def id(self) -> int:
        return int(self.name[7:10])

    @property
    def raw(self) -> Path:
        return get_root_directory(RAW_VARIABLE) / self.name

    @property
    def has_raw(self) -> bool:
        return bool(os.environ.get(RAW_VARIABLE)) and (self.raw / "dataset.json").is_file()

    @property
    def preprocessed(self) -> Path:
        return get_root_directory(PREPROCESSED_VARIABLE) / self.name

    @property
    def results(self) -> Path:
        return get_root_directory(RESULTS_VARIABLE) / self.name

    @property
    def reference_directory(self) -> Path:
        return self.preprocessed / "gt_segmentations"

    @property
    def searches_directory(self) -> Path:
        return self.results / "nnunet_meta_searches"

    def get_plans_path(self, name: str) -> Path:
        return self.preprocessed / f"{name}.json"

    def get_model_directory(self, trainer: str, plans: str, configuration: str) -> Path:
        return self.results / str(ModelName(trainer, plans, configuration))

    def get_search_directory(self, name: str, configuration: str) -> Path:
        return self.searches_directory / str(SearchName(name, configuration))

    def find_file(self, file_name: str) -> Path | None:
        """The preprocessed copy, which training reads, takes precedence over the raw one."""
        roots = list_root_directories(PREPROCESSED_VARIABLE, RAW_VARIABLE)
        return next(filter(Path.is_file, (root / self.name / file_name for root in roots)), None)

    def read_dataset_json(self) -> JsonDict:
        if (path := self.find_file("dataset.json")) is None:
            raise UserError(f"{self.name} has no dataset.json in {_DATA_ROOTS}. Check both variables.")
        content = read_json(path)
        if missing := [key for key in ("labels", "file_ending") if key not in content]:
            raise UserError(f"{path} lacks {' and '.join(missing)}, which nnU-Net v2 requires.")
        return content

    def list_training_cases(self) -> list[str]:
        if self.reference_directory.is_dir():
            return self.list_cases(self.reference_directory)
        if not self.has_raw:
            raise UserError(f"{self.name} has no cases in {_DATA_ROOTS}. Check both variables.")
        return sorted(self.read_dataset_json().get("dataset", self.list_cases(self.raw / "labelsTr")))

    def list_test_cases(self) -> list[str]:
        return self.list_cases(self.raw / "labelsTs") if self.has_raw else []

    def list_test_images(self, case: str) -> list[Path]:
        suffix = self.read_dataset_json()["file_ending"]
        paths = (self.raw / "imagesTs" / (format_channel_name(case, channel) + suffix) for channel in count())
        # An RGB file holds several channels, so only the first file must exist.
        return [next(paths), *takewhile(Path.is_file, paths)]

    def list_cases(self, directory: Path) -> list[str]:
        suffix = self.read_dataset_json()["file_ending"]
        return sorted(path.name.removesuffix(suffix) for path in directory.glob(f"[!.]*{suffix}"))
