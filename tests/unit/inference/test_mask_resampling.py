from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch.nn.functional import interpolate

from nnunet_meta.inference.mask_resampling import (
    DEFAULT_RESAMPLING,
    DEFAULT_RESAMPLING_ARGUMENTS,
    has_default_resampling,
    resample_mask,
)

LABELS = LabelManager({"background": 0, "a": 1, "b": 2, "c": 3}, None)
REGIONS = LabelManager({"background": 0, "a": [1, 2, 3], "b": [2, 3], "c": 3}, [2, 1, 3])
PLANS = SimpleNamespace(transpose_forward=[2, 0, 1], transpose_backward=[1, 2, 0])
SOURCE_SHAPE = (11, 14, 17)


def create_configuration(spacing, name=DEFAULT_RESAMPLING, **arguments):
    return ConfigurationManager(
        {
            "architecture": {},
            "spacing": spacing,
            "resampling_fn_probabilities": name,
            "resampling_fn_probabilities_kwargs": DEFAULT_RESAMPLING_ARGUMENTS | arguments,
        }
    )


def iterate_overwritten_slabs(logits, depth):
    for slab in logits.split(depth, 1):
        yield (copy := slab.clone())
        copy.zero_()


@pytest.mark.parametrize("labels", [LABELS, REGIONS], ids=["labels", "regions"])
@pytest.mark.parametrize(
    ("shape", "spacing", "planned_spacing"),
    [
        (SOURCE_SHAPE, [1, 1, 1], [1, 1, 1]),
        ((25, 28, 23), [1, 1, 1], [2, 2, 1.4]),
        ((4, 9, 8), [1.5, 2, 2.5], [1, 1, 1]),
        ((22, 20, 30), [1, 1, 5], [10, 1.5, 2]),
        ((7, 31, 9), [4, 1, 1], [1, 2, 1]),
        ((11, 30, 12), [0.5, 1.4, 1], [1, 1]),
    ],
    ids=["same grid", "finer", "coarser", "thick first axis", "thick second axis", "2d"],
)
def test_mask_equals_that_of_nnunet(labels, shape, spacing, planned_spacing):
    noise = torch.randn(1, labels.num_segmentation_heads, 4, 5, 6, generator=torch.Generator().manual_seed(0))
    logits = interpolate(noise, SOURCE_SHAPE, mode="trilinear")[0].half()
    properties = {
        "spacing": spacing,
        "shape_before_cropping": [side + 3 for side in shape],
        "shape_after_cropping_and_before_resampling": shape,
        "bbox_used_for_cropping": [[1, side + 1] for side in shape],
    }
    managers = PLANS, create_configuration(planned_spacing), labels
    expected = convert_predicted_logits_to_segmentation_with_correct_shape(logits, *managers, properties, False, 1)
    assert len(np.unique(expected)) == 4
    for depth in (1, 4, 11):
        mask = resample_mask(iterate_overwritten_slabs(logits, depth), SOURCE_SHAPE, properties, *managers)
        np.testing.assert_array_equal(mask, expected, strict=True)


def test_nan_logits_give_background():
    properties = {"shape_before_cropping": [2, 2, 2], "bbox_used_for_cropping": [[0, 2]] * 3}
    logits = torch.full((4, 2, 2, 2), torch.nan)
    assert not resample_mask([logits], (2, 2, 2), properties, PLANS, create_configuration([1, 1, 1]), LABELS).any()


def test_other_resampling_is_left_to_nnunet():
    assert has_default_resampling(create_configuration([1, 1]), LABELS)
    assert not has_default_resampling(create_configuration([1, 1], order=3), LABELS)
    assert not has_default_resampling(create_configuration([1, 1], "resample_torch_fornnunet"), LABELS)
