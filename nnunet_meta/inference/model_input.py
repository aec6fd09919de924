"""Converts arrays, SimpleITK images and paths to what nnU-Net's readers return."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_meta.data.input_options import InputOptions
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.model_files import RASTER_THICKNESS_RATIO
from nnunet_meta.inference.orientation import VOLUME_READERS, OrientationRule, Volume, have_same_grid
from nnunet_meta.io.channel_alignment import align_channels
from nnunet_meta.io.geometry import Geometry
from nnunet_meta.io.orientation import check_orientation, reorient_array
from nnunet_meta.io.raster import ColorMode
from nnunet_meta.io.reader import is_dicom_file, list_image_files, read_image
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.utils.logging import logger

type ImageSource = sitk.Image | Path | str
type Image = NDArray[Any] | ImageSource | Sequence[ImageSource]
type Prediction = NDArray[Any] | sitk.Image

RASTER_READER, TIFF_READER = "NaturalImage2DIO", "Tiff3DIO"


class ModelInput(NamedTuple):
    voxels: NDArray[Any]
    """(channel, slice, y, x)"""
    spacing: list[float]
    restore_result: Callable[[NDArray[Any]], Prediction]
    """Converts a mask or probabilities to the input's type and axis order."""
    first_channel: Volume
    """Before reorientation."""


def build_model_input(
    rule: OrientationRule,
    image: Image,
    spacing: Sequence[float] | None,
    orientation: str | None,
    channel_names: Sequence[str],
    first_channel: Volume | None = None,
    options: InputOptions | None = None,
    is_in_pixels: bool = False,
) -> ModelInput:
    """For a previous stage's mask, `first_channel` is that of the image that it belongs to."""
    if isinstance(image, np.ndarray):
        spacing = (1, 1) if rule.reader_name == RASTER_READER else spacing
        volumes = [_convert_array(image, spacing, orientation, len(channel_names))]
        return _align_volumes(rule, volumes, first_channel, len(spacing or ()), lambda result: result)
    sources = list(image) if isinstance(image, Sequence) and not isinstance(image, str) else [image]
    if not sources or not all(isinstance(source, sitk.Image | Path | str) for source in sources):
        raise UserError("image must be a NumPy array, a SimpleITK image, a path, or a list of images or paths.")
    if spacing is not None or orientation is not None:
        raise UserError("spacing and orientation apply only to arrays. Omit them for a SimpleITK image or a path.")
    has_paths = not all(isinstance(source, sitk.Image) for source in sources)
    # The spacing of a TIFF stack is in a JSON file that only nnU-Net's reader finds.
    if rule.reader_name not in (*VOLUME_READERS, RASTER_READER) and (has_paths or rule.reader_name != TIFF_READER):
        raise UserError(f"This model reads files with {rule.reader_name}. Pass the array and spacing that it returns.")
    images = _read_sources(sources, channel_names, options or InputOptions(), is_in_pixels)
    if (count := sum(part.GetNumberOfComponentsPerPixel() for part in images)) != len(channel_names):
        raise UserError(f"The model needs {len(channel_names)} channel(s), {', '.join(channel_names)}; got {count}.")
    dimension_count = images[0].GetDimension()

    def convert_to_image(result: NDArray[Any]) -> sitk.Image:
        is_vector = result.ndim > dimension_count
        image = sitk.GetImageFromArray(np.moveaxis(result, 0, -1) if is_vector else result, isVector=is_vector)
        image.CopyInformation(images[0])
        return image

    volumes = [_convert_image(part, rule.reader_name) for part in images]
    return _align_volumes(rule, volumes, first_channel, dimension_count, convert_to_image)


def select_color_mode(file_count: int, channel_names: Sequence[str]) -> ColorMode | None:
    """The color mode that the model's channels imply."""
    is_rgb = [name[-1:] for name in channel_names] == ["R", "G", "B"]
    return "grey" if file_count == len(channel_names) else "rgb" if is_rgb else None


def list_sources(paths: Sequence[Path], selectors: Sequence[str]) -> list[list[SourceFile]]:
    """The files of each image. `selectors` apply to a single DICOM study; several paths are one image each."""
    sources = list(map(list_image_files, paths))
    if not all(is_dicom_file(files[0]) for files in sources):
        return sources
    # pydicom is slow to import, and most inputs have no DICOM.
    from nnunet_meta.io.dicom_selection import select_series

    selected = selectors if len(sources) == 1 and selectors else [None]
    return [[image.file for image in select_series(files, selector)] for files in sources for selector in selected]


def _read_sources(
    sources: Sequence[ImageSource], names: Sequence[str], options: InputOptions, is_in_pixels: bool
) -> list[sitk.Image]:
    """Reads paths and aligns channels as `convert` does."""
    images: list[sitk.Image] = []
    scans: list[Scan | None] = []
    selectors = options.series if len(sources) == 1 else ()
    for source in sources:
        if not isinstance(source, Path | str):
            images.append(source)
            scans.append(None)
            continue
        parts = list_sources([Path(source).expanduser()], selectors)
        color = select_color_mode(len(sources) * len(parts), names)
        read = [scan for files in parts for scan in read_image(files, color=color, fill_gaps=options.fill_gaps)]
        read = [replace(scan, raster_spacing=None) for scan in read] if is_in_pixels else read
        images += [scan.image for scan in read]
        scans += read
    are_volumes = all((image.GetDimension(), image.GetNumberOfComponentsPerPixel()) == (3, 1) for image in images)
    has_one_lattice = len({(image.GetSize(), image.GetSpacing()) for image in images}) == 1
    if len(images) == 1 or not are_volumes or (has_one_lattice and not (options.resample or options.register)):
        return images
    channels = [scan or Scan.from_image(image) for scan, image in zip(scans, images, strict=True)]
    aligned = align_channels(channels, partial(logger.warning, "%s"), register=options.register)
    return [images[0], *(Geometry.from_image(images[0]).apply_to_image(scan.image) for scan in aligned[1:])]


def _convert_array(
    array: NDArray[Any], spacing: Sequence[float] | None, orientation: str | None, channel_count: int
) -> Volume:
    if spacing is None or len(spacing) not in (2, 3) or not all(0 < step < np.inf for step in spacing):
        raise UserError(f"An array requires spacing, a positive number for each of its 2 or 3 axes; got {spacing}.")
    voxels = array[None] if array.ndim == len(spacing) else array
    if voxels.ndim != 1 + len(spacing) or len(voxels) != channel_count or not voxels.size:
        raise UserError(f"Expected {channel_count} channel(s), then {len(spacing)} axes; got shape {array.shape}.")
    if len(spacing) == 3:
        return Volume(voxels, spacing, orientation and check_orientation(orientation, "orientation"))
    if orientation is not None:
        raise UserError(f"orientation requires an array with 3 spatial axes; spacing is {spacing}.")
    return Volume(voxels[:, None], [RASTER_THICKNESS_RATIO * max(spacing), *spacing])


def _convert_image(image: sitk.Image, reader_name: str) -> Volume:
    voxels = np.moveaxis(sitk.GetArrayViewFromImage(image).reshape(*image.GetSize()[::-1], -1), -1, 0)
    spacing = (1, 1) if reader_name == RASTER_READER else image.GetSpacing()[::-1]
    volume = _convert_array(voxels, spacing, None, len(voxels))
    return Volume.from_geometry(volume.voxels, volume.spacing, Geometry.from_image(image))


def _align_volumes(
    rule: OrientationRule,
    stored: list[Volume],
    first_channel: Volume | None,
    dimension_count: int,
    convert_result: Callable[[NDArray[Any]], Prediction],
) -> ModelInput:
    first_channel = first_channel or stored[0]
    volumes = [rule.align_volume(volume, first_channel) for volume in stored]
    if not have_same_grid(volumes):
        raise UserError("The channels differ in size or spacing. Resample them to one grid.")
    source, target = stored[0].orientation, volumes[0].orientation

    def restore_result(result: NDArray[Any]) -> Prediction:
        if source and target:
            result = np.ascontiguousarray(reorient_array(result, target, source))
        return convert_result(result[..., 0, :, :] if dimension_count == 2 else result)

    voxels = np.concatenate([volume.voxels for volume in volumes])
    return ModelInput(voxels, list(volumes[0].spacing), restore_result, stored[0])
