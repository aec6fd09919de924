"""Reads a case as `convert` does and stores it for nnU-Net's reader, and writes its mask as a DICOM object."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk
import tifffile

from nnunet_meta.data.dataset import format_channel_name
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.image_checks import check_is_finite
from nnunet_meta.inference.input_directory import InputCase
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.inference.model_input import RASTER_READER, TIFF_READER, list_sources, select_color_mode
from nnunet_meta.inference.orientation import VOLUME_READERS
from nnunet_meta.inference.output_directory import NATIVE_FORMAT, RTSTRUCT_FORMAT, OutputDirectory
from nnunet_meta.io.channel_alignment import align_channels
from nnunet_meta.io.nifti import NiftiGrid
from nnunet_meta.io.reader import read_image, read_single_channel
from nnunet_meta.io.scan import Scan, align_scan
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.utils.filesystem import write_json
from nnunet_meta.utils.logging import logger

if TYPE_CHECKING:
    from nnunet_meta.io.dicom_output import SourceSeries


@dataclass(frozen=True)
class DicomTarget:
    """The series that a case's DICOM output references, and the grid that it was read on."""

    series: SourceSeries
    grid: NiftiGrid | None
    is_structure_set: bool

    def write_mask(self, native_mask: Path, path: Path, model: ModelFiles) -> None:
        from nnunet_meta.io.dicom_output import write_segmentation, write_structure_set

        mask = Scan(read_single_channel(SourceFile.from_path(native_mask)).voxels, self.grid)
        write = write_structure_set if self.is_structure_set else write_segmentation
        write(path, mask, model.foreground_regions, self.series, f"{model.plans['dataset_name']} {model.path.name}")


def convert_case(case: InputCase, output: OutputDirectory, directory: Path) -> tuple[InputCase, DicomTarget | None]:
    """Writes the channels to `directory`, and returns the case of those files."""
    names, options = output.model.channel_names, output.model.input_options
    sources = list_sources(case.files, output.settings.get("series", options.series))
    color, log_note = select_color_mode(len(sources), names), partial(logger.warning, "%s: %s", case.name)
    read = partial(read_image, color=color, fill_gaps=options.fill_gaps, on_note=log_note)
    scans = [scan for files in sources for scan in read(files)]
    if output.model.is_in_pixels:
        scans = [replace(scan, raster_spacing=None) for scan in scans]
    if len(scans) != len(names):
        hint = " Select one series for each with --series." if case.is_dicom else ""
        raise UserError(
            f"The case has {len(scans)} channel(s); the model needs {len(names)}: {', '.join(names)}.{hint}"
        )
    for index, scan in enumerate(scans):
        check_is_finite(scan.voxels, f"Channel {index}")
    if case.needs_conversion or options.resample:
        scans = align_channels(scans, log_note, register=options.register)
    else:
        scans = [align_scan(scans[0], scan, f"Channel {index}", "channel 0") for index, scan in enumerate(scans)]
    target = None
    if output.format != NATIVE_FORMAT:
        from nnunet_meta.io.dicom_output import SourceSeries

        is_structure_set = output.format == RTSTRUCT_FORMAT
        target = DicomTarget(
            SourceSeries(sources[0], requires_positions=is_structure_set), scans[0].grid, is_structure_set
        )
    return replace(case, files=_write_channels(scans, directory, output.model.plans["image_reader_writer"])), target


def needs_resampling(case: InputCase, model: ModelFiles) -> bool:
    """nnU-Net's readers accept channels that differ in origin or direction, which `convert` has resampled."""
    if not model.input_options.resample:
        return False
    reader, geometries = sitk.ImageFileReader(), set()
    for path in case.files:
        # An unreadable file is reported when its case is read.
        with suppress(RuntimeError):
            reader.SetFileName(str(path))
            reader.ReadImageInformation()
            geometries.add((reader.GetOrigin(), reader.GetDirection()))
    return len(geometries) > 1


def _write_channels(scans: Sequence[Scan], directory: Path, reader_name: str) -> list[Path]:
    stems = [directory / format_channel_name("case", index) for index in range(len(scans))]
    if reader_name in VOLUME_READERS:
        for stem, scan in zip(stems, scans, strict=True):
            scan.save(stem.with_suffix(".nii.gz"))
        return [stem.with_suffix(".nii.gz") for stem in stems]
    if reader_name not in (RASTER_READER, TIFF_READER):
        raise UserError(f"This model reads files with {reader_name}. Name them like CASE_0000, with its file ending.")
    dimension_count = 2 if reader_name == RASTER_READER else 3
    for stem, scan in zip(stems, scans, strict=True):
        voxels = scan.voxels[0] if dimension_count == 2 and scan.voxels.shape[:-2] == (1,) else scan.voxels
        if voxels.ndim != dimension_count:
            raise UserError(f"The image is {voxels.ndim}D; the model reads {dimension_count}D images.")
        tifffile.imwrite(stem.with_suffix(".tif"), voxels, photometric="minisblack")
    write_json(directory / "case.json", {"spacing": scans[0].geometry.spacing[::-1]})
    return [stem.with_suffix(".tif") for stem in stems]
