"""Scores ensemble rules on the few voxels that any rule could predict as foreground."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.ensemble.members import EnsembleMembers
from nnunet_meta.ensemble.rule import EnsembleRule, OutputTargets, Probabilities, label_lesions
from nnunet_meta.evaluation.dice import build_region_mask
from nnunet_meta.evaluation.masks import convert_to_integers

THRESHOLD_BOUNDS = (0.1, 0.9)
# Slightly below the lowest threshold, to allow for rounding.
MIN_PROBABILITY = 0.999 * THRESHOLD_BOUNDS[0]

type Scores = NDArray[np.float64]


@dataclass(frozen=True)
class SparseVoxels:
    targets: OutputTargets
    probabilities: Probabilities
    """(member, channel, voxel)"""
    reference: NDArray[Any]

    def predict_labels(self, rule: EnsembleRule) -> NDArray[Any]:
        average = rule.average_probabilities(member.copy() for member in self.probabilities)
        return rule.compute_mask(average, self.targets)

    def count_voxels(self, mask: NDArray[Any], groups: NDArray[np.intp], count: int) -> NDArray[np.intp]:
        """Predicted and true-positive voxels, with shape (2, region, group). `groups` are indices below `count`."""
        if self.targets.ignore_label:
            mask = mask * (self.reference != self.targets.ignore_label)
        counts = np.empty((2, len(self.targets.regions), count), np.intp)
        for index, (_, values) in enumerate(self.targets.regions):
            predicted, actual = build_region_mask(mask, values), build_region_mask(self.reference, values)
            counts[:, index] = [np.bincount(groups[hits], minlength=count) for hits in (predicted, predicted & actual)]
        return counts

    def select_voxels(self, indices: NDArray[np.intp]) -> SparseVoxels:
        return SparseVoxels(self.targets, self.probabilities.take(indices, axis=-1), self.reference[indices])


@dataclass(frozen=True)
class SparseCase:
    voxels: SparseVoxels
    coordinates: tuple[NDArray[np.intp], ...]
    reference_sizes: NDArray[np.intp]
    """Each region's voxel count in the whole reference."""
    voxel_size: float

    @classmethod
    def from_members(cls, members: EnsembleMembers, name: str, reference_file: Path) -> SparseCase:
        first, targets = members.read_first_mask(name), members.targets
        reference = members.read_aligned_mask(reference_file, name, first).voxels
        reference = convert_to_integers(reference, str(reference_file))
        arrays = [member.reshape(len(member), -1) for member in members.iterate_probabilities(name, first)]
        is_candidate = np.zeros(reference.size, bool)
        for member in arrays:
            is_candidate |= member.max(0) > MIN_PROBABILITY if targets.class_order else member[0] < 1 - MIN_PROBABILITY
        indices = np.flatnonzero(is_candidate)
        coordinates = np.unravel_index(indices, reference.shape)
        probabilities = np.stack([member.take(indices, axis=1) for member in arrays])
        voxels = SparseVoxels(targets, probabilities, reference[coordinates])
        return cls(voxels, coordinates, count_region_voxels(reference, targets), math.prod(first.spacing))

    def compute_dice(self, rule: EnsembleRule, min_lesion_sizes: Sequence[float] = (0,)) -> Scores:
        """For each of `min_lesion_sizes`, exactly the Dice that `evaluate` would report."""
        mask = self.voxels.predict_labels(rule)
        lesions = np.zeros(len(mask), np.intp)
        if any(min_lesion_sizes):
            foreground = np.flatnonzero(mask)
            lesions[foreground] = label_lesions(tuple(indices[foreground] for indices in self.coordinates))
        sizes = np.bincount(lesions) * self.voxel_size
        is_kept = sizes[:, None] >= min_lesion_sizes
        counts = self.voxels.count_voxels(mask, lesions, len(sizes))
        return compute_mean_dice(counts @ is_kept, self.reference_sizes[:, None])


@dataclass(frozen=True)
class VoxelSample:
    """A bounded random sample of every case's voxels, which estimates each case's Dice."""

    voxels: SparseVoxels
    case_indices: NDArray[np.intp]
    case_weights: Scores
    """For each case, the inverse of the sampling rate."""
    reference_sizes: Scores

    @classmethod
    def from_case(cls, case: SparseCase, max_voxels: int, seed: int) -> VoxelSample:
        total, targets = len(case.voxels.reference), case.voxels.targets
        indices = np.random.default_rng(seed).choice(total, min(total, max_voxels), replace=False)
        sample = case.voxels.select_voxels(indices)
        weight = max(1.0, total / max_voxels)
        # Estimated from the same sample as the overlap, so that most of their errors cancel.
        estimated_sizes = weight * count_region_voxels(sample.reference, targets)
        sizes = case.reference_sizes - count_region_voxels(case.voxels.reference, targets) + estimated_sizes
        return cls(sample, np.zeros(len(sample.reference), np.intp), np.array([weight]), sizes[:, None])

    @classmethod
    def concatenate(cls, parts: Sequence[VoxelSample]) -> VoxelSample:
        probabilities = np.concatenate([part.voxels.probabilities for part in parts], axis=-1)
        reference = np.concatenate([part.voxels.reference for part in parts])
        return cls(
            SparseVoxels(parts[0].voxels.targets, probabilities, reference),
            np.concatenate([part.case_indices + index for index, part in enumerate(parts)]),
            np.concatenate([part.case_weights for part in parts]),
            np.hstack([part.reference_sizes for part in parts]),
        )

    def compute_dice(self, rule: EnsembleRule) -> Scores:
        counts = self.voxels.count_voxels(self.voxels.predict_labels(rule), self.case_indices, len(self.case_weights))
        return compute_mean_dice(counts * self.case_weights, self.reference_sizes)


def count_region_voxels(reference: NDArray[Any], targets: OutputTargets) -> NDArray[np.intp]:
    return np.array([np.count_nonzero(build_region_mask(reference, values)) for _, values in targets.regions])


def compute_mean_dice(counts: NDArray[Any], reference_sizes: NDArray[Any]) -> Scores:
    """The mean over the regions that are in either mask, or NaN if none is."""
    predicted, overlap = counts
    total = predicted + reference_sizes
    with np.errstate(invalid="ignore"):
        return np.nansum(2 * overlap / total, axis=0) / np.count_nonzero(total, axis=0)
