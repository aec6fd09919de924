"""The members of an ensemble: directories of probabilities that agree in cases, labels and geometry."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from nnunet_meta.data.model_directory import DATASET_FILE, PLANS_FILE, ModelDirectory
from nnunet_meta.ensemble.rule import DEFAULT_THRESHOLD, EnsembleRule, OutputTargets, Probabilities
from nnunet_meta.evaluation.discovery import PredictionSet
from nnunet_meta.evaluation.masks import (
    LabelMap,
    get_probabilities_path,
    read_mask,
    read_mask_on_grid,
    read_probabilities,
)
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.inference.provenance import find_masks_of_other_models
from nnunet_meta.io.orientation import RAS
from nnunet_meta.nnunet_compat import is_reorienting_reader
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.parallel import map_in_threads


@dataclass(frozen=True)
class EnsembleMembers:
    """Geometry comes from the mask beside each `.npz` file, so nnU-Net's pickles are never loaded."""

    predictions: Sequence[PredictionSet]
    targets: OutputTargets
    _orientations: dict[str, list[str | None]] = field(default_factory=dict)
    """By case, the orientation of each member's probabilities."""

    @classmethod
    def from_directories(cls, directories: Sequence[Path], folds: Sequence[int] | None = None) -> Self:
        """By default, model directories contribute the folds that all of them have."""
        fold_sets = [set(ModelDirectory(directory.expanduser()).list_fold_indices()) for directory in directories]
        if folds is None and any(fold_sets):
            folds = sorted(set.intersection(*filter(None, fold_sets))) or None
        predictions = [PredictionSet.from_directory(directory, folds) for directory in directories]
        if len({member.directory.resolve() for member in predictions}) < len(predictions):
            raise UserError("-i names a directory twice. Pass each member once.")
        members = cls(predictions, _read_common_targets(predictions))
        for member in predictions:
            _check_files(member, members.cases)
        members.map_cases(members._check_geometry)
        return members

    @cached_property
    def cases(self) -> list[str]:
        return sorted({case for member in self.predictions for case in member.masks})

    @cached_property
    def is_reoriented(self) -> bool:
        """Whether all members are aligned to RAS. Otherwise they are aligned to the first member's files."""
        return _is_reoriented(self.predictions[0])

    @cached_property
    def reader_writer(self) -> Any:
        # Importing nnU-Net's readers takes a second, and `.nii.gz` files do not need them.
        from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name

        return recursive_find_reader_writer_by_name(self.predictions[0].plans["image_reader_writer"])()

    def build_equal_rule(self) -> EnsembleRule:
        """The rule of `nnUNetv2_ensemble`."""
        count = len(self.predictions)
        return EnsembleRule((1 / count,) * count, (DEFAULT_THRESHOLD,) * len(self.targets.regions))

    def map_cases[Result](self, function: Callable[[str], Result]) -> list[Result]:
        return map_in_threads(function, self.cases, "case")

    def read_first_mask(self, case: str) -> LabelMap:
        return read_mask(self.predictions[0].masks[case], RAS if self.is_reoriented else None)

    def iterate_probabilities(self, case: str, first: LabelMap) -> Iterator[Probabilities]:
        """Reads one member at a time, to bound memory."""
        for member, orientation in zip(self.predictions, self._orientations[case], strict=True):
            path, expected = get_probabilities_path(member.masks[case], case), self.targets.channel_count
            probabilities = read_probabilities(path, first, orientation)
            if len(probabilities) != expected:
                raise UserError(f"{path} has {len(probabilities)} channels; its labels require {expected}.")
            yield probabilities.astype(np.float32, copy=False)
            del probabilities

    def read_aligned_mask(self, path: Path, case: str, first: LabelMap) -> LabelMap:
        """Reads another mask of `case` on the grid of `first`."""
        try:
            return read_mask_on_grid(path, first, (str(path), str(self.predictions[0].masks[case])))
        except UserError as error:
            raise UserError(f"The geometry of {case} differs: {error}") from None

    def _check_geometry(self, case: str) -> None:
        first = self.read_first_mask(case)
        masks = [first, *(self.read_aligned_mask(member.masks[case], case, first) for member in self.predictions[1:])]
        self._orientations[case] = [
            RAS if _is_reoriented(member) else mask.file_orientation
            for member, mask in zip(self.predictions, masks, strict=True)
        ]


def _is_reoriented(member: PredictionSet) -> bool:
    return is_reorienting_reader(member.plans.get("image_reader_writer", ""))


def _check_files(member: PredictionSet, cases: Sequence[str]) -> None:
    directory, masks = member.directory, member.masks
    if missing := set(cases) - masks.keys():
        fix = "Select the same folds with -f" if member.is_validation else "Predict the same cases with each"
        raise UserError(f"The members' cases differ: {directory} lacks {format_truncated_list(missing)}. {fix}.")
    if missing := {case for case, mask in masks.items() if not get_probabilities_path(mask, case).is_file()}:
        fix = "nnUNetv2_train with --val --npz" if member.is_validation else "predict with --save_probabilities"
        raise UserError(f"{directory} has no probabilities for {format_truncated_list(missing, 3)}. Run {fix}.")
    if missing := {path.stem for path in directory.glob("[!.]*.npz")} - masks.keys():
        raise UserError(f"{directory} has no mask for {format_truncated_list(missing)}. Predict these cases again.")
    if stale := [mask.name for mask in find_masks_of_other_models(directory, masks.values())]:
        raise UserError(
            f"{directory} mixes models: {format_truncated_list(stale, 3)} came from other weights or options than "
            "the rest. Run predict for them with --continue_prediction."
        )


def _read_common_targets(members: Sequence[PredictionSet]) -> OutputTargets:
    first, *others = map(_read_targets, members)
    for member, targets in zip(members[1:], others, strict=True):
        if targets != first:
            raise UserError(
                f"The members' labels differ: {member.directory} has {targets}, and {members[0].directory} has "
                f"{first}. Pass models with the same labels."
            )
    return first


def _read_targets(member: PredictionSet) -> OutputTargets:
    for name in (DATASET_FILE, PLANS_FILE):
        if not (member.metadata_directory / name).is_file():
            raise UserError(f"{member.directory} lacks {name}. Copy it there from the model directory.")
    dataset_json = read_json(path := member.metadata_directory / DATASET_FILE)
    if not isinstance(dataset_json, dict) or not isinstance(dataset_json.get("labels"), dict):
        raise UserError(f"{path} has no 'labels' object. Copy it again from the model directory.")
    return OutputTargets.from_dataset_json(dataset_json, path)
