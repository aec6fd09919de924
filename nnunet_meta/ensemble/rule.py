"""The rule that turns the members' probabilities into a mask."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.evaluation.labels import LabelSchema, LabelValues
from nnunet_meta.evaluation.regions import label_components
from nnunet_meta.exceptions import UserError
from nnunet_meta.utils.filesystem import JsonDict

DEFAULT_THRESHOLD = 0.5

type Probabilities = NDArray[np.float32]


class OutputTargets(NamedTuple):
    """The labels or regions of a model's output channels."""

    regions: tuple[tuple[str, LabelValues], ...]
    """Each label or region by name, in the order of the channels."""
    class_order: LabelValues | None
    """`regions_class_order`. None for labels, which have a background channel instead."""
    ignore_label: int | None

    @classmethod
    def from_dataset_json(cls, dataset_json: JsonDict, source: object) -> OutputTargets:
        labels = LabelSchema.from_dataset_json(dataset_json, source)
        if not labels.channels:
            return cls(tuple(sorted(labels.regions.items(), key=lambda entry: entry[1])), None, labels.ignore)
        class_order = tuple(dataset_json.get("regions_class_order") or ())
        if len(class_order) != len(labels.regions):
            raise UserError(f"{source}: regions_class_order needs one value for each region.")
        return cls(tuple(labels.regions.items()), class_order, labels.ignore)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.regions]

    @property
    def channel_count(self) -> int:
        return len(self.regions) + (self.class_order is None)

    def __str__(self) -> str:
        """Stored as an ensemble's `labels`, so the wording is a file format."""
        text = " ".join(f"{name}={','.join(map(str, values))}" for name, values in self.regions)
        text += f" ignore={self.ignore_label}" if self.ignore_label else ""
        return f"{text} painted as {self.class_order}" if self.class_order else text


@dataclass(frozen=True)
class EnsembleRule:
    weights: tuple[float, ...]
    thresholds: tuple[float, ...]
    min_lesion_size: float = 0

    def average_probabilities(self, members: Iterable[Probabilities]) -> Probabilities:
        """Modifies the arrays in place. With equal weights, the result is bit-identical to `nnUNetv2_ensemble`."""
        factors = [weight / max(self.weights) for weight in self.weights]
        remaining = iter(members)
        total = _scale_in_place(next(remaining), factors[0])
        for factor in factors[1:]:
            total += _scale_in_place(next(remaining), factor)
        total /= sum(factors)
        return total

    def compute_mask(self, probabilities: Probabilities, targets: OutputTargets) -> NDArray[Any]:
        dtype = np.min_scalar_type(max(targets.class_order or [targets.channel_count]))
        mask = np.zeros(probabilities.shape[1:], dtype)
        if targets.class_order:
            for channel, value, threshold in zip(probabilities, targets.class_order, self.thresholds, strict=True):
                np.putmask(mask, channel > threshold, value)
            return mask
        # A label is selected where p / (p + p_background) > threshold. At 0.5, this is the argmax.
        best = probabilities[0].copy()
        for value, threshold in enumerate(self.thresholds, 1):
            score = probabilities[value] * ((1 - threshold) / threshold)
            np.putmask(mask, score > best, value)
            np.maximum(best, score, out=best)
        return mask

    def remove_small_lesions(self, mask: NDArray[Any], voxel_size: float) -> NDArray[Any]:
        if self.min_lesion_size:
            foreground = np.nonzero(mask)
            lesions = label_lesions(foreground)
            mask[foreground] *= (np.bincount(lesions) * voxel_size >= self.min_lesion_size)[lesions]
        return mask


def label_lesions(coordinates: tuple[NDArray[np.intp], ...]) -> NDArray[np.intp]:
    """Each voxel's connected component, numbered from 1. Voxels that share a corner are connected."""
    if not coordinates[0].size:
        return coordinates[0]
    cropped = tuple(indices - indices.min() for indices in coordinates)
    filled = np.zeros([indices.max() + 1 for indices in cropped], bool)
    filled[cropped] = True
    return label_components(filled)[0][cropped].astype(np.intp)


def _scale_in_place(probabilities: Probabilities, factor: float) -> Probabilities:
    if factor != 1:
        probabilities *= factor
    return probabilities
