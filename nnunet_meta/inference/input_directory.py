"""Lists the cases in the input of `predict`: nnU-Net's CASE_0000, CASE_0001, ... files, other images or DICOM."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

from nnunet_meta.data.dataset import format_channel_name
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.archive import ARCHIVE_SUFFIX
from nnunet_meta.io.errors import collect_errors, wrap_decode_errors
from nnunet_meta.io.formats import ImageFormat, get_format, is_raster, split_format
from nnunet_meta.io.reader import list_dicom_files, list_dicom_input
from nnunet_meta.io.source_tree import SourceDirectory, SourceFile

_CHANNEL_FILE = re.compile(r"(?P<case>.+)_(?P<channel>\d{4})(?P<suffix>(\.[A-Za-z]\w*)+)")


@dataclass(frozen=True)
class InputCase:
    name: str
    files: list[Path]
    error: str | None = None
    """Set if the file names alone show that the case is invalid."""
    needs_conversion: bool = False
    """Whether `files` are read as `convert` reads them, and not by the model's nnU-Net reader."""
    is_dicom: bool = False
    """If so, `files` is one DICOM file, or the directory or archive of one study."""


def list_input_cases(path: Path, suffix: str, output: Path | None = None) -> list[InputCase]:
    """`suffix` is the model's file ending. `output` is no case, even if it is inside `path`."""
    if not path.exists():
        raise UserError(f"-i {path} is not a directory or a file. Pass an image, or the directory that contains them.")
    if path.is_dir():
        entries = [entry for entry in sorted(path.glob("[!.]*")) if not output or entry.resolve() != output.resolve()]
        cases = _list_nnunet_cases(path, suffix) or _list_other_cases(path, entries)
    else:
        cases = _list_image_cases([path]) if _is_image_file(path) else [_build_dicom_case(path)]
    if not cases:
        raise UserError(f"{path} contains no images. Pass files named like CASE_0000{suffix}, other images or DICOM.")
    files_by_name: dict[str, Path] = {}
    for case in cases:
        if (other := files_by_name.setdefault(case.name, case.files[0])) != case.files[0]:
            raise UserError(f"{other} and {case.files[0]} are both the case {case.name}. Rename one.")
    return cases


def _list_nnunet_cases(directory: Path, suffix: str) -> list[InputCase]:
    """In nnU-Net's order. An image file that belongs to no case becomes a case with an `error`."""
    channels: defaultdict[str, list[Path]] = defaultdict(list)
    misnamed: dict[str, Path] = {}
    for path in sorted(path for path in directory.glob("[!.]*") if not path.is_dir()):
        match = _CHANNEL_FILE.fullmatch(path.name)
        if match and match["suffix"] == suffix:
            channels[match["case"]].append(path)
        elif (match and match["channel"] == "0000") or path.name.lower().endswith(suffix):
            misnamed.setdefault(match["case"] if match else path.name, path)
    if not channels:
        return []
    return [_build_case(name, channels[name], suffix) for name in sorted(channels)] + [
        InputCase(name, [path], f"{path} is not named like CASE_0000{suffix}. Rename or convert it.")
        for name, path in misnamed.items()
        if name not in channels
    ]


def _build_case(name: str, files: list[Path], suffix: str) -> InputCase:
    expected = (files[0].with_name(format_channel_name(name, channel) + suffix) for channel in range(len(files)))
    return InputCase(name, files, next((f"{path} is missing." for path in expected if path not in files), None))


def _list_other_cases(directory: Path, entries: list[Path]) -> list[InputCase]:
    """A directory that contains one DICOM study is one case. Otherwise each of its `entries` is."""
    images = list(filter(_is_image_file, entries))
    containers = list(filter(_is_container, entries))
    files = [file.path for file in list_dicom_files(SourceDirectory(directory))]
    # The pictures in an export are a viewer's icons and previews.
    if all(is_raster(path.name) for path in images) and _has_one_study([*files, *containers]):
        return [_build_dicom_case(directory.resolve())]
    series = [identity[1] for path in files if (identity := _read_uids(SourceFile.from_path(path)))]
    if len(set(series)) < len(series):
        raise UserError(f"{directory} mixes DICOM slices with other cases. Put each study in its own directory.")
    return [*_list_image_cases(images), *map(_build_dicom_case, sorted([*files, *containers]))]


def _list_image_cases(paths: list[Path]) -> list[InputCase]:
    """Numbered files are the channels of one case if the numbers start at 0000."""
    cases, channels = [], defaultdict(list)
    for path in paths:
        match = _CHANNEL_FILE.fullmatch(path.name)
        if match and (match["channel"] == "0000" or (match["case"], match["suffix"]) in channels):
            channels[match["case"], match["suffix"]].append(path)
        else:
            cases.append(InputCase(split_format(path.name)[0], [path]))
    cases += [_build_case(name, files, suffix) for (name, suffix), files in channels.items()]
    return [replace(case, needs_conversion=True) for case in cases]


def _build_dicom_case(path: Path) -> InputCase:
    """Named by its path, never by the patient's name or ID in the headers."""
    name = path.name if path.is_dir() else split_format(ARCHIVE_SUFFIX.sub("", path.name))[0]
    return InputCase(name, [path], needs_conversion=True, is_dicom=True)


def _has_one_study(paths: list[Path]) -> bool:
    """Reads one header for each directory. A directory that mixes series is refused when it is read."""
    studies: set[str] = set()
    for path in paths:
        with collect_errors([]):
            for _, files in groupby(list_dicom_input(path), lambda file: file.directory):
                studies.update(study for study, _ in islice(filter(None, map(_read_uids, files)), 1))
        if len(studies) > 1:
            return False
    return bool(studies)


def _read_uids(file: SourceFile) -> tuple[str, str] | None:
    """The study and the series. None for a damaged file, which fails when its case is read."""
    import pydicom

    with collect_errors([]), wrap_decode_errors(file, "DICOM"), file.open() as stream:
        header = pydicom.dcmread(stream, stop_before_pixels=True)
        return header.get("StudyInstanceUID") or header.SeriesInstanceUID, header.SeriesInstanceUID
    return None


def _is_image_file(path: Path) -> bool:
    return get_format(path.name) not in (None, ImageFormat.DICOM) and not path.is_dir()


def _is_container(path: Path) -> bool:
    return path.is_dir() or bool(ARCHIVE_SUFFIX.search(path.name))
