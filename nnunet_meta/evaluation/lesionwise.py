"""The lesion-wise Dice and HD95 of BraTS 2023. docs/evaluation.md defines them."""

import math
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nnunet_meta.evaluation.dice import compute_dice
from nnunet_meta.evaluation.mask_pair import MaskPair
from nnunet_meta.evaluation.regions import compute_crop, find_bounding_boxes, label_components
from nnunet_meta.evaluation.results import Scores
from nnunet_meta.evaluation.surface_elements import compute_element_metrics

PENALTY_MM = 374.0
_UNMATCHED_SCORES = (0.0, PENALTY_MM)
_PERFECT_SCORES = (1.0, 0.0)


class LesionCriteria(NamedTuple):
    dilation_voxels: int
    """Components of the reference whose dilations touch are one lesion, and a prediction in that zone matches it."""
    max_ignored_mm3: float
    """A lesion up to this volume is not scored, and nor are the predicted components that match only it."""


def compute_lesionwise_metrics(pair: MaskPair, criteria: LesionCriteria) -> Scores:
    """Either mask may be empty."""
    # Slow to import, and only this protocol needs it.
    from scipy import ndimage

    structure = ndimage.generate_binary_structure(3, 2)
    zones, _ = label_components(ndimage.binary_dilation(pair.reference, structure, criteria.dilation_voxels))
    components, _ = label_components(pair.prediction)
    component_boxes = find_bounding_boxes(components)
    false_positives, scores = set(component_boxes), []
    for zone, zone_box in find_bounding_boxes(zones).items():
        crop = compute_crop([zone_box])
        in_zone = zones[crop] == zone
        matches = np.flatnonzero(np.bincount(components[crop][in_zone & pair.prediction[crop]])).tolist()
        false_positives.difference_update(matches)
        if np.count_nonzero(in_zone & pair.reference[crop]) * math.prod(pair.spacing) > criteria.max_ignored_mm3:
            crop = compute_crop([zone_box, *(component_boxes[match] for match in matches)])
            masks = (zones[crop] == zone) & pair.reference[crop], np.isin(components[crop], matches)
            scores.append(_score_lesion(pair.crop_to(crop, *masks)) if matches else _UNMATCHED_SCORES)
    scores += [_UNMATCHED_SCORES] * len(false_positives)
    dice, hd95 = map(fmean, zip(*scores or [_PERFECT_SCORES], strict=True))
    return {"lesionwise_dice": dice, "lesionwise_hd95": hd95}


def _score_lesion(pair: MaskPair) -> tuple[float, float]:
    overlap, total = np.count_nonzero(pair.reference & pair.prediction), pair.reference.sum() + pair.prediction.sum()
    return compute_dice(int(overlap), int(total)), compute_element_metrics(pair, tolerance=0)["hd95"]
