"""Records the inputs of each preprocessed case, so that stale data is detected.

A data directory's name covers the configuration. These records cover the raw files and the rest of the plans.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.reader_selection import get_file_orientation
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.orientation import RAS
from nnunet_meta.nnunet_compat import (
    check_preprocessed_release,
    find_properties,
    is_builtin_reader,
    is_read_with_reorientation,
    is_reorienting_reader,
    read_properties,
)
from nnunet_meta.outputs.manifest import hash_file, hash_json
from nnunet_meta.utils.filesystem import JsonDict, read_optional_json, write_json

# A change in what any step computes needs a new number.
SOURCES_FORMAT = 1
# nnU-Net takes any other file beside the cases for a second kind of storage.
SOURCES_DIRECTORY = "sources"


def record_sources(case: Path, files: Iterable[str], plans: JsonDict, dataset_json: JsonDict) -> None:
    raw = Dataset(plans["dataset_name"]).raw
    signatures = {os.path.relpath(path, raw): [_get_size_and_mtime(path), hash_file(path)] for path in map(Path, files)}
    record = {"format": SOURCES_FORMAT, "settings": _hash_settings(plans, dataset_json), "files": signatures}
    write_json(_get_record_path(case.parent, case.name), record)


def find_stale_cases(directory: Path, cases: Iterable[str], plans: JsonDict, dataset_json: JsonDict) -> list[str]:
    """The cases that are missing or whose inputs changed. A deleted raw file counts as unchanged."""
    check_preprocessed_release(directory)
    dataset, expected = Dataset(plans["dataset_name"]), (SOURCES_FORMAT, _hash_settings(plans, dataset_json))

    def is_current(case: str) -> bool:
        record = _read_record(directory, case)
        if (record.get("format"), record.get("settings")) != expected or not find_properties(directory, case):
            return False
        return not dataset.has_raw or not _has_changed_files(record, dataset)

    return [case for case in cases if not is_current(case)]


def find_cases_with_changed_files(directory: Path, cases: Iterable[str], dataset: Dataset) -> list[str]:
    return [case for case in cases if _has_changed_files(_read_record(directory, case), dataset)]


def check_preprocessed_orientation(directory: Path, cases: Sequence[str], plans: JsonDict) -> None:
    """Plans keep their own reader, while `nnUNetv2_plan_and_preprocess --clean` may redo their data with another."""
    reader = plans["image_reader_writer"]
    if is_read_with_reorientation(read_properties(directory, cases[0])) == is_reorienting_reader(reader):
        return
    # A reader of another package may record its reorientation differently.
    if is_builtin_reader(reader) and any(
        get_file_orientation(read_properties(directory, case)) not in (None, RAS) for case in cases
    ):
        raise UserError(
            f"The plans '{plans['plans_name']}' read images with {reader}, but {directory} was preprocessed in another "
            "orientation (nnU-Net 2.9 reorients to RAS by default). A model would train and predict on different "
            "axes. Make new plans with 'nnunet-meta plan' or 'run', under another --name or with --overwrite."
        )


def _read_record(directory: Path, case: str) -> JsonDict:
    return read_optional_json(_get_record_path(directory, case))


def _has_changed_files(record: JsonDict, dataset: Dataset) -> bool:
    return not all(_is_unchanged(dataset.raw / name, *entry) for name, entry in record.get("files", {}).items())


def _is_unchanged(path: Path, size_and_mtime: list[int], digest: str) -> bool:
    """The file is hashed only if its size or mtime differs, as after copying."""
    return not path.is_file() or _get_size_and_mtime(path) == size_and_mtime or hash_file(path) == digest


def _get_record_path(directory: Path, case: str) -> Path:
    return directory / SOURCES_DIRECTORY / f"{case}.json"


def _get_size_and_mtime(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _hash_settings(plans: JsonDict, dataset_json: JsonDict) -> str:
    plans_keys = ("transpose_forward", "image_reader_writer", "foreground_intensity_properties_per_channel")
    return hash_json([*map(plans.get, plans_keys), *map(dataset_json.get, ("labels", "channel_names"))])
