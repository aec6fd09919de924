import numpy as np
import pytest
from scipy import ndimage

from nnunet_meta.preprocessing import filters
from nnunet_meta.preprocessing.intensity import apply_steps
from nnunet_meta.recipe.schema import Recipe, parse_assignments

VOLUME = np.random.default_rng(0).gamma(4, 50, (3, 21, 30)).astype(np.float32)
INSIDE = np.pad(np.ones((3, 15, 20), bool), [(0, 0), (3, 3), (5, 5)])


def parse_recipe(text):
    return Recipe.parse(parse_assignments(text.split()), "--set")


@pytest.mark.parametrize("shape", [(3, 21, 30), (1, 1, 5), (2, 2, 1)])
def test_median_filter_matches_scipy(shape):
    volume = np.random.default_rng(0).integers(5, size=shape).astype(np.float32)
    assert np.array_equal(filters.apply_median_filter(volume, 3), ndimage.median_filter(volume, (1, 3, 3)))


def test_edge_filter_matches_published_formula():
    rows, columns = np.mgrid[-2:3, -2:3].reshape(2, -1)
    spatial_weights = np.exp(-(rows**2 + columns**2) / 2) * (np.hypot(rows, columns) <= 2)

    def average_bilateral(window, variance):
        return np.average(window, weights=spatial_weights * np.exp(-((window - window[12]) ** 2) / (2 * variance)))

    for plane, actual in zip(VOLUME, filters.apply_edge_filter(VOLUME, 1.5), strict=True):
        denoised = ndimage.generic_filter(plane, average_bilateral, 5, extra_arguments=(plane.var(),))
        assert actual == pytest.approx(denoised + plane - ndimage.gaussian_filter(plane, 1.5), abs=1e-3)


def test_percentile_zscore_is_robust_to_bright_lesions():
    brighter = np.where(np.percentile(VOLUME[INSIDE], 96) < VOLUME, 10 * VOLUME, VOLUME)
    before, after = (apply_steps(image, INSIDE, parse_recipe("zscore=2,95")) for image in (VOLUME, brighter))
    assert np.array_equal(before[brighter == VOLUME], after[brighter == VOLUME])
    inliers = np.sort(before[INSIDE])[18:855]
    assert (inliers.mean(), inliers.std()) == pytest.approx((0, 1), abs=0.01)


def test_stretch_clips_at_its_bounds():
    scores = apply_steps(VOLUME, INSIDE, parse_recipe("zscore=2,95"))[INSIDE]
    stretched = apply_steps(VOLUME, INSIDE, parse_recipe("zscore=2,95 stretch=-1,2"))[INSIDE]
    assert stretched == pytest.approx(np.interp(scores, [-1, 2], [0, 1]), abs=1e-6)


@pytest.mark.parametrize(("scaling", "full_slices"), [("slice", 3), ("case", 1)])
def test_scaling_spans_0_to_1_inside_region(scaling, full_slices):
    scaled = apply_steps(VOLUME, INSIDE, Recipe(scaling=scaling))
    assert (scaled[INSIDE].min(), (scaled.max(axis=(1, 2)) == 1).sum()) == (0, full_slices)


@pytest.mark.parametrize("image", [VOLUME, 0 * VOLUME, 0 * VOLUME + 7])
@pytest.mark.parametrize("region", [INSIDE, INSIDE & (np.arange(3) == 1)[:, None, None], INSIDE & False])
def test_apply_steps_gives_finite_values_and_0_outside_region(image, region):
    steps = parse_recipe("zscore=2,95 stretch=-3,5 median=5 gaussian=1 scaling=slice edge_filter=1")
    result = apply_steps(image, region, steps)
    assert (result.dtype, np.isfinite(result).all(), result[~region].any()) == (np.float32, True, False)
