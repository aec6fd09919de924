import numpy as np
import pytest
from skimage.measure import grid_points_in_poly

from nnunet_meta.io.contours import fill_polygons, trace_polygons


@pytest.mark.parametrize("density", [0.2, 0.6, 0.9])
def test_traced_polygons_fill_to_the_mask_by_xor_and_by_union(density):
    mask = np.random.default_rng(0).random((30, 40)) < density
    polygons = list(trace_polygons(mask))
    assert np.array_equal(fill_polygons(polygons, mask.shape), mask)
    assert np.array_equal(sum(fill_polygons([polygon], mask.shape) for polygon in polygons), mask)


def test_fill_polygons_matches_scikit_image_beyond_the_borders():
    for polygon in np.random.default_rng(0).uniform(-10, 40, (20, 7, 2)):
        assert np.array_equal(fill_polygons([polygon], (25, 30)), grid_points_in_poly((25, 30), polygon))


def test_nested_polygon_is_a_hole():
    square = np.array([[-1, -1], [-1, 1], [1, 1], [1, -1]])
    assert fill_polygons([5 + 3.5 * square, 5 + 1.5 * square], (11, 11)).sum() == 7**2 - 3**2
