"""Equalization, fusion and the quality metrics, against their definitions."""

import numpy as np
import pytest
from scipy.fft import dctn, idctn
from scipy.ndimage import gaussian_filter
from skimage.metrics import mean_squared_error, peak_signal_noise_ratio, structural_similarity

from nnunet_meta.apps.enhancement.equalization import Histogram, equalize_histogram, optimize_curve
from nnunet_meta.apps.enhancement.fusion import fuse_stacks
from nnunet_meta.apps.enhancement.metrics import compute_quality_metrics
from nnunet_meta.apps.enhancement.slices import get_slice_axis
from nnunet_meta.apps.enhancement.super_resolution import KERNEL_SIZE, SuperResolutionNetwork, upscale_slices
from nnunet_meta.io.scan import Scan


def generate_texture(shape, seed=0):
    return np.random.default_rng(seed).normal(500, 100, shape)


def test_quality_metrics_match_scikit_image():
    reference = gaussian_filter(generate_texture((2, 30, 40)), 1)
    noisy, data_range = reference + generate_texture(reference.shape, 1) / 20 - 20, np.ptp(reference)
    assert compute_quality_metrics(noisy, reference) == pytest.approx(
        {
            "psnr": peak_signal_noise_ratio(reference, noisy, data_range=data_range),
            "ssim": structural_similarity(reference, noisy, data_range=data_range, channel_axis=0),
            "uqi": structural_similarity(reference, noisy, data_range=data_range, channel_axis=0, K1=0, K2=0),
            "mse": mean_squared_error(reference, noisy),
        }
    )


def test_uqi_matches_known_values_and_handles_constant_background():
    image = generate_texture((1, 20, 20))
    # Twice the brightness and twice the contrast cost 4/5 each.
    assert compute_quality_metrics(2 * image, image)["uqi"] == pytest.approx(0.64)
    image[:, 5:] = 0
    assert compute_quality_metrics(image, image) == pytest.approx(
        {"psnr": None, "ssim": 1, "uqi": 1, "mse": 0}, abs=1e-3
    )


def test_fuse_stacks_matches_dct_fusion_with_majority_vote():
    images = generate_texture((3, 48, 56))
    coefficients = dctn(images.reshape(3, 6, 8, 7, 8).swapaxes(2, 3), axes=(3, 4), norm="ortho")
    local_best = ((coefficients**2).sum(axis=(3, 4)) - coefficients[..., 0, 0] ** 2).argmax(axis=0)
    expected, overruled_count = np.empty((6, 7, 8, 8)), 0
    for row, column in np.ndindex(6, 7):
        votes = np.bincount(local_best[max(0, row - 1) : row + 2, max(0, column - 1) : column + 2].ravel())
        selected = local_best[row, column] if votes[local_best[row, column]] == votes.max() else votes.argmax()
        expected[row, column] = idctn(coefficients[selected, row, column], norm="ortho")
        overruled_count += selected != local_best[row, column]
    assert overruled_count
    assert fuse_stacks(images[:, None])[0] == pytest.approx(expected.swapaxes(1, 2).reshape(48, 56))


@pytest.mark.parametrize("order", [1, -1])
def test_fuse_stacks_keeps_small_object_on_constant_background(order):
    sharp = np.zeros((1, 27, 29))
    sharp[0, 9:15, 9:15] = generate_texture((6, 6))
    assert (fuse_stacks([sharp, sharp / 2][::order]) == sharp).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "offset"), [("u1", 0), ("i2", -1000), ("i4", 0), ("f4", 0)])
def test_equalization_raises_contrast_and_preserves_order_dtype_and_background(dtype, offset):
    image = np.zeros((3, 60, 60))
    image[:, 20:50, 20:50] = generate_texture((3, 30, 30)) / 20 + 60
    image[0, 30, 30] = 250
    image = (image + offset).astype(dtype)
    result, parameters = equalize_histogram(image)
    assert (result.dtype, result.max(), parameters.keys()) == (image.dtype, image.max(), {"exponent", "clip", "gamma"})
    assert (result[:, :20] == offset).all()
    assert (np.diff(result.ravel()[np.argsort(image, axis=None)].astype(float)) >= 0).all()
    assert result[1, 20:50, 20:50].std() > 1.5 * image[1, 20:50, 20:50].std()


@pytest.mark.filterwarnings("error")
def test_equalization_preserves_constant_binary_and_uniform_images():
    for image in (np.zeros((9, 9), np.uint8), np.eye(9, dtype=np.uint8) * 255):
        assert (equalize_histogram(image)[0] == image).all()
    uniform = np.linspace(0, 1, 10_000).reshape(100, 100)
    assert equalize_histogram(uniform)[0] == pytest.approx(uniform, abs=0.01)


def test_optimize_curve_matches_grid_search():
    values = np.sort(np.random.default_rng(0).gamma(3, size=5000))
    histogram, grid = Histogram(values, 0, values[-1]), np.mgrid[0:1:20j, 0:1:20j, 0:1:20j].reshape(3, -1).T
    optimized, unchanged, plain = histogram.score_curves(
        histogram.compute_curves(np.array([optimize_curve(histogram), [0, 1, 0.5], [1, 1, 0.5]]))
    )
    assert optimized > 0.99 * histogram.score_curves(histogram.compute_curves(grid)).max()
    assert optimized > max(unchanged, plain)


def test_upscale_applies_network_only_to_textured_nonzero_pixels():
    image = np.full((1, 20, 30), 500, np.float32)
    image[0, 10:, 10:20] = generate_texture((10, 10))
    image[0, 19, 10] = 0
    brightener = SuperResolutionNetwork(2, [(np.zeros((KERNEL_SIZE**2, 4), np.float32), np.ones(4, np.float32))])
    expected = np.zeros((1, 40, 60), bool)
    expected[0, 20:, 20:40], expected[0, 38:, 20:22] = True, False
    assert ((upscale_slices(image, 2, brightener) != upscale_slices(image, 2)) == expected).all()


@pytest.mark.parametrize(("spacing", "axis"), [((1, 1, 1), 0), ((1, 1, 5), 0), ((2, 2, 1), 0), ((4, 0.9, 1), 2)])
def test_slice_axis_has_square_pixels(spacing, axis):
    assert get_slice_axis(Scan.spaced(np.zeros((9, 9, 9)), spacing)) == axis
