"""In-plane super-resolution: a three-layer network on high-variance patches, and bicubic interpolation elsewhere."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from nnunet_meta.apps.enhancement.slices import cast_values, compute_block_variances, expand_blocks, get_slice_axis
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.geometry import Geometry, Voxels
from nnunet_meta.io.nifti import NiftiGrid, encode_grid
from nnunet_meta.io.scan import Scan
from nnunet_meta.utils.filesystem import check_format_version, read_json, write_json

type Float32Array = NDArray[np.float32]

FORMAT_VERSION = 1
SCALES = (2, 3, 4)
PATCH_SIZE = 10
KERNEL_SIZE = 7
# Both are fractions of the scan's standard deviation.
DEFAULT_THRESHOLD = 0.05
MIN_CONTRAST = 0.1
# So that the activations stay in the CPU cache.
PIXELS_PER_BATCH = 2048


class SuperResolutionNetwork(NamedTuple):
    """Convolutions of 7x7, 1x1 and 1x1 on the coarse grid, which predict each subpixel's residual from bicubic."""

    scale: int
    layers: list[tuple[Float32Array, Float32Array]]

    def __call__(self, inputs: Float32Array) -> Float32Array:
        for index, (weights, bias) in enumerate(self.layers):
            inputs = (np.maximum(inputs, 0, out=inputs) if index else inputs) @ weights
            inputs += bias
        return inputs

    def save(self, path: Path) -> None:
        layers = [{"weights": weights.tolist(), "bias": bias.tolist()} for weights, bias in self.layers]
        write_json(path, {"format": FORMAT_VERSION, "scale": self.scale, "layers": layers})

    @classmethod
    def load(cls, path: Path) -> SuperResolutionNetwork:
        stored = read_json(path)
        with wrap_decode_errors(path, "a model of 'enhance train'"):
            check_format_version(stored["format"], FORMAT_VERSION, path)
            layers = [(np.array(row["weights"], "f4"), np.array(row["bias"], "f4")) for row in stored["layers"]]
            network = cls(SCALES[SCALES.index(stored["scale"])], layers)
            if not np.isfinite(network(np.ones((1, KERNEL_SIZE**2), np.float32)).reshape(network.scale**2)).all():
                raise ValueError("it contains NaN")
        return network


def resize_bicubic(plane: Voxels, scale: int) -> Float32Array:
    image = Image.fromarray(plane.astype(np.float32))
    return np.array(image.resize((image.width * scale, image.height * scale), Image.Resampling.BICUBIC))


def find_textured_pixels(plane: Voxels, min_std: float) -> tuple[NDArray[np.intp], ...]:
    """Zero pixels are excluded, so that a masked background stays empty."""
    is_textured = compute_block_variances(plane, PATCH_SIZE) > min_std**2
    return np.nonzero(expand_blocks(is_textured, PATCH_SIZE, plane.shape) & (plane != 0))


def get_window_view(plane: Voxels) -> Float32Array:
    return sliding_window_view(np.pad(plane.astype(np.float32), KERNEL_SIZE // 2, "symmetric"), (KERNEL_SIZE,) * 2)


def get_subpixel_view(fine: Float32Array, scale: int) -> Float32Array:
    """The shape is (coarse rows, coarse columns, scale, scale)."""
    return fine.reshape(-1, scale, fine.shape[1] // scale, scale).swapaxes(1, 2)


def normalize_windows(windows: Float32Array, scan_std: float) -> tuple[Float32Array, Float32Array]:
    """Remove brightness and contrast, so that a network applies to any intensity range. Also return the contrasts."""
    inputs = windows.reshape(-1, KERNEL_SIZE**2)
    inputs = inputs - inputs[:, KERNEL_SIZE**2 // 2, None]
    contrasts = (np.sqrt(np.vecdot(inputs, inputs)) / KERNEL_SIZE + MIN_CONTRAST * scan_std)[:, None]
    inputs /= contrasts
    return inputs, contrasts


def upscale_slices(
    slices: Voxels, scale: int, network: SuperResolutionNetwork | None = None, threshold: float = DEFAULT_THRESHOLD
) -> Voxels:
    """Without a network, this is bicubic interpolation. It preserves the dtype, and non-negativity."""
    result = np.empty((len(slices), *(scale * size for size in slices.shape[1:])), slices.dtype)
    scan_std, lower_bound = float(slices.std(dtype=np.float32)), 0 if slices.min() >= 0 else None
    for index, plane in enumerate(slices):
        fine = resize_bicubic(plane, scale)
        if network is not None:
            rows, columns = find_textured_pixels(plane, threshold * scan_std)
            windows, subpixels = get_window_view(plane), get_subpixel_view(fine, scale)
            for start in range(0, len(rows), PIXELS_PER_BATCH):
                batch = rows[start : start + PIXELS_PER_BATCH], columns[start : start + PIXELS_PER_BATCH]
                inputs, contrasts = normalize_windows(windows[batch], scan_std)
                subpixels[batch] += (network(inputs) * contrasts).reshape(-1, scale, scale)
        result[index] = cast_values(fine.clip(lower_bound, None), slices.dtype)
    return result


def upscale_grid(scan: Scan, scale: float) -> NiftiGrid | None:
    """The physical extent is unchanged, so the first pixel's center moves toward the corner."""
    if scan.grid is None:
        return None
    geometry, ndim = scan.geometry, scan.voxels.ndim
    scales = np.full(ndim, float(scale))
    if ndim == 3:
        scales[2 - get_slice_axis(scan)] = 1
    spacing = np.divide(geometry.spacing, scales)
    origin = geometry.origin + np.reshape(geometry.direction, (ndim, ndim)) @ (spacing - geometry.spacing) / 2
    return encode_grid(Geometry(tuple(spacing.tolist()), tuple(origin.tolist()), geometry.direction))
