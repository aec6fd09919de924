"""Reads images and masks of every supported format."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.archive import ARCHIVE_SUFFIX
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.formats import ImageFormat, get_format, is_raster
from nnunet_meta.io.itk import read_itk_channels
from nnunet_meta.io.nifti import decode_nifti
from nnunet_meta.io.raster import ColorMode, read_raster, read_raster_mask
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceDirectory, SourceFile, SourceTree, get_unique_file
from nnunet_meta.utils.logging import logger


def read_image(
    source: Path | Sequence[SourceFile],
    *,
    color: ColorMode | None = None,
    apply_exif: bool = True,
    series: str | None = None,
    fill_gaps: bool = False,
    on_note: Callable[[str], None] | None = None,
) -> list[Scan]:
    """One scan per channel. Color components and the volumes of a 4D image are channels.

    `source` is an image file, a directory or archive of DICOM files, or the files of either in a `SourceTree`.
    `series` selects among DICOM series, as in `select_series`.
    `on_note` receives what is otherwise logged, such as that a series was resampled to even spacing.
    """
    files = list_image_files(source) if isinstance(source, Path) else source
    if not all(map(is_dicom_file if len(files) == 1 else may_be_dicom, files)):
        return _read_file(get_unique_file(files), color, apply_exif)
    # pydicom is slow to import, and most sources have no DICOM.
    from nnunet_meta.io.dicom import read_dicom_image

    return read_dicom_image(
        files, series, on_note or partial(logger.warning, "%s: %s", files[0].directory.path), fill_gaps
    )


def read_single_channel(file: SourceFile, *, apply_exif: bool = True) -> Scan:
    """Reads a mask or a single-channel image. A raster's colors are read as label values."""
    if is_raster(file.name):
        return read_raster_mask(file, apply_exif=apply_exif)
    scans = read_image([file])
    if len(scans) > 1:
        raise UserError(f"{file}: contains {len(scans)} volumes; expected one")
    return scans[0]


def may_be_dicom(file: SourceFile) -> bool:
    """Scanners also name DICOM files by number or UID, without a suffix."""
    return get_format(file.name) in (None, ImageFormat.DICOM)


def list_dicom_files(directory: SourceDirectory) -> list[SourceFile]:
    return list(filter(is_dicom_file, directory.list_files()))


def is_dicom_file(file: SourceFile) -> bool:
    if image_format := get_format(file.name):
        return image_format is ImageFormat.DICOM
    if file.name.upper() == "DICOMDIR" or (file.path.suffix[1:].isalpha() and len(file.path.suffix) <= 5):
        return False
    with wrap_decode_errors(file, "complete"), file.open() as stream:
        return stream.read(132)[128:] == b"DICM"


def list_dicom_input(path: Path) -> list[SourceFile]:
    """`path` itself, or the DICOM files at any depth of a directory or an archive."""
    if not (path.is_dir() or ARCHIVE_SUFFIX.search(path.name)):
        return [SourceFile.from_path(path)]
    tree = SourceTree(path)
    files = [file for directory in tree.iterate_directories() for file in list_dicom_files(directory)]
    if tree.errors:
        raise UserError("; ".join(tree.errors))
    return files


def list_image_files(path: Path) -> list[SourceFile]:
    """Like `list_dicom_input`, but raises `UserError` if there are none."""
    if not path.exists():
        raise UserError(f"{path}: the file is missing")
    if not (files := list_dicom_input(path)):
        raise UserError(
            f"{path} contains no DICOM files. Pass an image file, or convert with 'nnunet-meta convert -o'."
        )
    return files


def _read_file(file: SourceFile, color: ColorMode | None, apply_exif: bool) -> list[Scan]:
    if get_format(file.name) is ImageFormat.NIFTI:
        content = file.read_bytes()
        volumes, grid, is_copyable = decode_nifti(content, file)
        return [Scan(volume, grid, content if is_copyable else None) for volume in volumes]
    if is_raster(file.name):
        return read_raster(file, color, apply_exif=apply_exif)
    return read_itk_channels(file)
