"""Brain extraction and the lesion detector, on a synthetic head."""

import numpy as np
import pytest
from scipy import ndimage

from nnunet_meta.apps.lesions.detector import FACTORS, compute_dice_curve, compute_prominence, tune_factor
from nnunet_meta.io.scan import Scan
from nnunet_meta.preprocessing.brain_extraction import extract_brain
from tests.helpers.synthetic_images import HEAD_SPACING, generate_head


def test_extract_brain_keeps_brain_and_removes_scalp():
    image, radius, _ = generate_head()
    brain = extract_brain(image, HEAD_SPACING[::-1])
    assert brain[radius < 64].all()
    assert not brain[radius > 71].any()


@pytest.mark.parametrize("shape", [(30, 40, 30), (1, 64, 64), (1, 600, 600), (1, 1, 300)])
def test_extract_brain_keeps_all_of_an_image_without_a_head(shape):
    assert extract_brain(np.random.default_rng(0).random(shape, np.float32), (1, 1, 1)).all()


def test_thresholded_prominence_equals_opened_mask():
    image, radius, reference = generate_head()
    scan = Scan.spaced(image, HEAD_SPACING)
    unopened, opened = (compute_prominence(scan, radius < 64, opening_radius) for opening_radius in (0, 1))
    cross, curve = ndimage.generate_binary_structure(2, 1)[None], compute_dice_curve(opened, reference > 0)
    for index in (20, 60, 300):
        mask = ndimage.binary_opening(unopened > np.float32(FACTORS[index]), cross)
        assert np.array_equal(mask, opened > np.float32(FACTORS[index]))
        assert curve[index] == pytest.approx(2 * reference[mask].sum() / (mask.sum() + reference.sum()))


def test_tune_factor_maximizes_dice_by_patient():
    curves = {name: 1 - abs(FACTORS - peak) / 6 for name, peak in zip("abcde", (1, 1, 1, 4, 4), strict=True)}
    assert tune_factor(curves, None)[0] == pytest.approx(1, abs=0.1)
    assert tune_factor(curves, dict(zip("abcde", "xxxyz", strict=True)))[0] == pytest.approx(4, abs=0.1)
