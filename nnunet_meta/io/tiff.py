"""Decodes TIFF images and stacks, with the spacing of ImageJ, OME or nnU-Net's sidecar file."""

import json
import math
import re
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import tifffile

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import check_voxel_count, wrap_decode_errors
from nnunet_meta.io.formats import split_format
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.io.table import MAX_TABLE_BYTES

_MILLIMETERS_BY_UNIT = {
    "nm": 1e-6,
    **dict.fromkeys(("um", "\u00b5m", "\u03bcm", r"\u00b5m", "micron", "microns", "micrometer"), 1e-3),
    "mm": 1,
    "cm": 10,
    "m": 1000,
}
# Image editors store a print resolution, which says nothing about the specimen.
_PRINT_DPI = (72, 96, 120, 144, 150, 200, 300, 600)
_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


class DecodedTiff(NamedTuple):
    samples: Voxels  # channels last, without alpha
    alpha: Voxels | None
    is_color: bool  # whether the channels are the samples of a pixel, as opposed to separate images
    spacing: tuple[float, ...] | None  # (x, y, z) or (x, y)


def decode_tiff(file: SourceFile, content: bytes, *, is_mask: bool) -> DecodedTiff:
    tiff = tifffile.TiffFile(BytesIO(content))
    stored, axes = _read_series(file, tiff)
    channel_axes = _select_channel_axes(axes, stored.shape)
    samples = np.moveaxis(stored, channel_axes, range(-len(channel_axes), 0))
    samples = samples.reshape(*samples.shape[: stored.ndim - len(channel_axes)], -1)
    samples = samples.astype({"b1": "u1", "f2": "f4"}.get(samples.dtype.str[1:], samples.dtype.str[1:]), copy=False)
    alpha, extra = None, tiff.pages.first.extrasamples
    is_color = [axes[axis] for axis in channel_axes] == ["S"]
    if is_color and len(extra) == 1 and extra[0] in _ALPHA_SAMPLES:
        # tifffile declares the last of four data channels as alpha by default.
        is_opaque = samples[..., -1].min() == samples.max()
        if is_mask or is_opaque or not tiff.is_shaped:
            samples, alpha = samples[..., :-1], samples[..., -1]
    count = samples.ndim - 1
    return DecodedTiff(samples, alpha, is_color, _read_sidecar_spacing(file, count) or _get_spacing(tiff, count))


def _read_series(file: SourceFile, tiff: tifffile.TiffFile) -> tuple[Voxels, str]:
    """A stack that was written page by page has one series per page. A thumbnail has one too."""
    widths = [series.keyframe.imagewidth for series in tiff.series]
    parts = [series for series, width in zip(tiff.series, widths, strict=True) if 2 * width > max(widths)]
    first = parts[0]
    check_voxel_count(file, (len(parts), *first.shape) if parts[1:] else first.shape)
    if len(parts) == 1:
        return first.asarray(), first.axes
    if tiff.is_ome or any((len(part), part.shape, part.dtype) != (1, first.shape, first.dtype) for part in parts):
        raise UserError(f"{file}: contains {len(parts)} images that are not slices of one stack. Save each separately")
    stack = np.stack([part.asarray().reshape(first.keyframe.shape) for part in parts])
    return stack, "Z" + first.keyframe.axes


def _select_channel_axes(axes: str, shape: tuple[int, ...]) -> list[int]:
    channel_axes = [index for index, axis in enumerate(axes) if axis in "CS"]
    others = sorted(set(range(len(axes))).difference(channel_axes), key=shape.__getitem__)
    if len(others) == 4 and "Z" in axes:
        return sorted([*channel_axes, *(index for index in others if axes[index] not in "ZYX")])
    # A plain array has no axis names, and fewer channels than voxels along any side.
    if len(others) == 4 and shape[others[0]] < shape[others[1]]:
        return sorted([*channel_axes, others[0]])
    return channel_axes


def _read_sidecar_spacing(file: SourceFile, dimension_count: int) -> tuple[float, ...] | None:
    """nnU-Net stores (z, y, x) in a JSON file that is named after the case, without the channel number."""
    stem = split_format(file.name)[0]
    for sidecar in (SourceFile(file.directory, f"{name}.json") for name in (stem, re.sub(r"_\d{4}$", "", stem))):
        members = file.directory.members
        if not (sidecar.path.is_file() if members is None else sidecar.name in members):
            continue
        with wrap_decode_errors(sidecar, "JSON"):
            content = json.loads(sidecar.read_bytes(MAX_TABLE_BYTES))
        # Annotation tools write JSON files of the same name.
        fields = {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
        if "spacing" not in fields:
            continue
        spacing = fields["spacing"]
        if not (isinstance(spacing, list) and len(spacing) in (3, dimension_count) and all(map(_is_length, spacing))):
            raise UserError(f"{sidecar} needs a 'spacing' of three positive numbers, in the order z, y, x")
        return tuple(map(float, spacing[::-1][:dimension_count]))
    return None


def _get_spacing(tiff: tifffile.TiffFile, dimension_count: int) -> tuple[float, ...] | None:
    """None unless the header gives every axis a size in a unit of length."""
    page = tiff.pages.first
    sizes, units = [1 / value if value else 0 for value in page.resolution], ["cm"] * 2
    if tiff.ome_metadata:
        image = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        sizes = [pixels.get(f"PhysicalSize{axis}", 0) for axis in "XYZ"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
    elif (fields := tiff.imagej_metadata) and "unit" in fields:
        # ImageJ omits a spacing of 1, and the units that equal that of x.
        sizes.append(abs(fields.get("spacing", 1)))
        units = [fields.get(key, fields["unit"]) for key in ("unit", "yunit", "zunit")]
    elif page.resolutionunit != tifffile.RESUNIT.CENTIMETER or round(page.resolution[0] * 2.54) in _PRINT_DPI:
        return None
    spacing = [size * _MILLIMETERS_BY_UNIT.get(str(unit).lower(), 0) for size, unit in zip(sizes, units, strict=True)]
    is_complete = len(spacing) >= dimension_count and all(map(_is_length, spacing[:dimension_count]))
    return tuple(map(float, spacing[:dimension_count])) if is_complete else None


def _is_length(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
