"""The layout of an nnU-Net model directory, `TRAINER__PLANS__CONFIG/fold_N/`. Importing it does not load torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from nnunet_meta.nnunet_compat import CHECKPOINT_SUFFIXES, FINAL_CHECKPOINT, SUMMARY_FILE, find_checkpoint
from nnunet_meta.utils.filesystem import JsonDict, read_json

PLANS_FILE, DATASET_FILE = "plans.json", "dataset.json"
_SEPARATOR, _FOLD_PREFIX, _VALIDATION_DIRECTORY = "__", "fold_", "validation"
_MODEL_FILE_PATTERN = re.compile(
    r"(plans|dataset|dataset_fingerprint)\.json|\..*\.tmp|crossval_results_folds_.*"
    r"|fold_\w+(/[^/]+|/(validation|wandb|\.[^/]+)/.*)?|predicted_next_stage(/.*)?"
)


class ModelName(NamedTuple):
    trainer: str
    plans: str
    configuration: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        parts = text.rsplit(_SEPARATOR, 2)
        return cls(*parts) if len(parts) == 3 else None

    def __str__(self) -> str:
        return _SEPARATOR.join(self)


class SearchName(NamedTuple):
    """The directory name `PLANS__CONFIG` of a search, a nested cross-validation or a contest."""

    plans: str
    configuration: str

    @classmethod
    def parse(cls, text: str) -> Self:
        plans, _, configuration = text.partition(_SEPARATOR)
        return cls(plans, configuration)

    def __str__(self) -> str:
        return _SEPARATOR.join(self)


@dataclass(frozen=True)
class FoldDirectory:
    path: Path

    @classmethod
    def from_validation_directory(cls, directory: Path) -> Self | None:
        """None unless `directory` holds the validation predictions of a model's fold."""
        directory = directory.resolve()
        fold = cls(directory.parent)
        return fold if directory == fold.validation_directory and fold.model.has_plans() else None

    @property
    def fold(self) -> str:
        """An index, or `all`."""
        return self.path.name.removeprefix(_FOLD_PREFIX)

    @property
    def model(self) -> ModelDirectory:
        return ModelDirectory(self.path.parent)

    @property
    def validation_directory(self) -> Path:
        return self.path / _VALIDATION_DIRECTORY

    @property
    def summary_path(self) -> Path:
        return self.validation_directory / SUMMARY_FILE

    def find_checkpoint(self, name: str = FINAL_CHECKPOINT) -> Path | None:
        return find_checkpoint(self.path, name)

    def has_final_checkpoint(self) -> bool:
        """Whether the training has ended. Its validation may not have."""
        return self.find_checkpoint() is not None

    def has_validation_summary(self) -> bool:
        """Whether the validation has ended: nnU-Net writes the summary last."""
        return self.summary_path.is_file()


@dataclass(frozen=True)
class ModelDirectory:
    path: Path

    @property
    def name(self) -> ModelName | None:
        """None for a directory that was renamed."""
        return ModelName.parse(self.path.name)

    @property
    def configuration_name(self) -> str:
        return self.path.name.rpartition(_SEPARATOR)[2]

    @property
    def plans_path(self) -> Path:
        return self.path / PLANS_FILE

    @property
    def dataset_json_path(self) -> Path:
        return self.path / DATASET_FILE

    def has_plans(self) -> bool:
        return self.plans_path.is_file()

    def read_plans(self) -> JsonDict:
        return read_json(self.plans_path)

    def get_fold(self, fold: int | str) -> FoldDirectory:
        return FoldDirectory(self.path / f"{_FOLD_PREFIX}{fold}")

    def list_folds(self) -> list[FoldDirectory]:
        return [FoldDirectory(path) for path in sorted(self.path.glob(f"{_FOLD_PREFIX}*/"))]

    def list_fold_indices(self) -> list[int]:
        """The numbered folds that exist, in any state."""
        return sorted(int(directory.fold) for directory in self.list_folds() if directory.fold.isdecimal())

    def find_checkpoints(self, name: str = FINAL_CHECKPOINT) -> dict[str, Path]:
        """By fold, for the folds that have the checkpoint `name`."""
        return {directory.fold: path for directory in self.list_folds() if (path := directory.find_checkpoint(name))}

    def list_checkpoints(self) -> list[Path]:
        paths = (path for fold in self.list_folds() for path in fold.path.glob("[!.]*"))
        return [path for path in paths if path.suffix in CHECKPOINT_SUFFIXES]

    def has_any_checkpoint(self) -> bool:
        """Whether any fold has saved weights, also of an unfinished training."""
        return bool(self.list_checkpoints())

    def get_cross_validation_directory(self, folds: Iterable[int]) -> Path:
        """Where `nnUNetv2_find_best_configuration` collects the validation predictions of `folds`."""
        return self.path / f"crossval_results_folds_{'_'.join(map(str, folds))}"


def list_model_directories(
    dataset_results: Path, *, trainer: str | None = None, plans: str | None = None, configuration: str | None = None
) -> list[ModelDirectory]:
    """The models in a dataset's results directory whose names match. None matches any value."""
    return [
        model
        for model in map(ModelDirectory, sorted(dataset_results.glob("*/")))
        if (name := model.name)
        and name == (trainer or name.trainer, plans or name.plans, configuration or name.configuration)
    ]


def format_seed_name(plans: str, repeat: int | str) -> str:
    """The plans identifier of the seed with the index `repeat`, which may be a glob pattern."""
    return f"{plans}-seed{repeat + 1 if isinstance(repeat, int) else repeat}" if repeat else plans


def select_default_folds(folds: Iterable[str]) -> list[str]:
    """The numbered `folds`, or `all` if there is no other."""
    folds = list(folds)
    return [fold for fold in folds if fold.isdecimal()] or folds


def is_model_file(relative_path: Path) -> bool:
    """Whether training, validation or the selection of postprocessing writes this path in a model directory."""
    return _MODEL_FILE_PATTERN.fullmatch(relative_path.as_posix()) is not None
