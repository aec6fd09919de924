"""A prediction's confidence and voxel uncertainty, from the mean logits of its folds and mirror images."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from numpy.typing import NDArray
from torch import Tensor

from nnunet_meta.inference.sliding_window import split_slab


class ConfidenceMeter:
    """The Dice between a mask and its own probabilities, averaged over the predicted labels."""

    def __init__(self, labels: LabelManager, device: torch.device) -> None:
        self._labels = labels
        self._sums = torch.zeros(3, labels.num_segmentation_heads, device=device)

    @torch.inference_mode()
    def add_logits(self, slab: Tensor) -> None:
        for chunk in split_slab(slab):
            probabilities = self._labels.apply_inference_nonlin(chunk.to(self._sums.device)).flatten(1)
            # Compared in place, which avoids a Boolean mask and its conversions.
            mask = probabilities.clone()
            mask = mask.gt_(0.5) if self._labels.has_regions else mask.eq_(probabilities.amax(0))
            self._sums += torch.stack([mask.sum(1), probabilities.sum(1), mask.mul_(probabilities).sum(1)])

    def compute_confidence(self) -> float:
        """0 for an empty mask."""
        predicted, expected, overlap = self._sums if self._labels.has_regions else self._sums[:, 1:]
        dice = (2 * overlap / (predicted + expected))[predicted > 0]
        return float(dice.mean()) if len(dice) else 0.0


def compute_uncertainty(probabilities: NDArray[Any], labels: LabelManager) -> NDArray[np.uint8]:
    """In percent, the probability that a voxel's label, or its least certain region, is wrong."""
    if labels.has_regions:
        error = reduce(np.maximum, (np.minimum(region, 1 - region) for region in probabilities))
    else:
        error = 1 - probabilities.max(0)
    return np.rint(100 * error).astype(np.uint8)
