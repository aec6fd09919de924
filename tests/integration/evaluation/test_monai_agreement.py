import numpy as np
import pytest
import SimpleITK as sitk
import torch

from tests.helpers.mask_files import (
    make_random_pair,
    score_masks,
)
from tests.helpers.monai_metrics import metrics as monai
from tests.helpers.paths import require_real_data

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def compute_monai_metrics(reference, prediction, spacing, tolerance):
    masks = [torch.from_numpy(mask)[None, None].float() for mask in (prediction, reference)]
    counts, shared = monai.get_confusion_matrix(*masks).double(), {"include_background": True, "spacing": spacing}
    result = {
        **{
            name: monai.compute_confusion_matrix_metric(name, counts)
            for name in ("precision", "recall", "specificity", "accuracy", "mcc")
        },
        "dice": monai.compute_dice(*masks),
        "iou": monai.compute_iou(*masks),
        "hd": monai.compute_hausdorff_distance(*masks, **shared),
        "hd95": monai.compute_hausdorff_distance(*masks, percentile=95, **shared),
        "assd": monai.compute_average_surface_distance(*masks, symmetric=True, **shared),
        "nsd": monai.compute_surface_dice(*masks, [tolerance], **shared),
    }
    return {name: value.item() for name, value in result.items()}


def assert_agrees_with_monai(reference, prediction, spacing):
    expected, result = (
        compute_monai_metrics(reference, prediction, spacing, 2),
        score_masks(reference, prediction, spacing, tolerance=2),
    )
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_overlap_and_distances_match_monai(seed):
    assert_agrees_with_monai(*make_random_pair(seed))


def test_overlap_and_distances_match_monai_on_real_lesions():
    masks = [sitk.ReadImage(path) for path in sorted(require_real_data("ms-lesions").glob("*/wmh.nii.gz"))]
    assert_agrees_with_monai(*(sitk.GetArrayFromImage(mask).astype(np.uint8) for mask in masks), (1.0, 1.0, 1.0))
