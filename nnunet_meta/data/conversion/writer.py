"""Writes a source as an nnU-Net raw dataset with splits by patient, or as input for prediction."""

import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from nnunet_meta.data.conversion.case_writer import OUTPUT_SUFFIX, ConversionResult, WrittenCase, write_cases
from nnunet_meta.data.conversion.partition import DatasetPartition, partition_cases
from nnunet_meta.data.conversion.preview import PREVIEW_FILE, save_preview
from nnunet_meta.data.copies import build_copy_record, get_file_signature
from nnunet_meta.data.dataset import (
    DETAILS_FILE,
    RAW_VARIABLE,
    RECORD_FILE,
    Dataset,
    check_name,
    get_root_directory,
    list_dataset_directories,
)
from nnunet_meta.data.grouping import check_test_fraction
from nnunet_meta.data.patients import COPIES_FILE, PATIENTS_FILE
from nnunet_meta.data.reader_selection import PLAIN_READER, select_reader
from nnunet_meta.data.source import Source, read_scan
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.scan import reorient_scan
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import MANIFEST_PATTERN, record_outputs
from nnunet_meta.outputs.signatures import is_written_before
from nnunet_meta.outputs.staging import stage_directory
from nnunet_meta.utils.filesystem import JsonDict, write_json

RECORD_FORMAT = 1
_DATASET_COMMAND, _SCANS_COMMAND = "convert", "convert -o"
_SUBDIRECTORY_NAMES = ("imagesTr", "labelsTr", "imagesTs", "labelsTs")
_IMAGE_PATH = re.compile(r"((imagesT[rs]/)?[^/]+_\d{4}|labelsT[rs]/[^/]+)\.nii\.gz")


def write_dataset(
    source: Source,
    dataset_id: int,
    *,
    test_fraction: float | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
    provenance: JsonDict | None = None,
) -> Dataset:
    """Atomic. With `overwrite`, the caller must first apply `check_replaceable` to `list_replaced_directories`."""
    check_test_fraction(test_fraction or 0)
    replaced = list_replaced_directories(dataset_id, overwrite)
    dataset = Dataset(f"Dataset{dataset_id:03}_{check_name(source.name)}")
    with stage_directory(dataset.raw, replaced) as staged:
        for name in _SUBDIRECTORY_NAMES:
            (staged / name).mkdir()
        result = write_cases(source, staged / "imagesTr", staged / "labelsTr", skip_bad=skip_bad)
        reader = select_reader([written.layout for written in result.cases], source.max_label)
        if reader == PLAIN_READER:
            _reorient_single_slices(result.cases)
        partition = partition_cases(result.cases, test_fraction)
        signatures = {written.case.name: get_file_signature(written.image_paths) for written in result.cases}
        write_json(staged / COPIES_FILE, build_copy_record(partition.copies, signatures))
        subsets = _arrange_subsets(result.cases, partition, staged)
        write_json(staged / "dataset.json", _build_dataset_json(source, partition, reader))
        result.notes[:0] = partition.notes
        summary = {
            "test_fraction": partition.test_fraction,
            "caveat": partition.caveat,
            "equal_images": partition.equal_images,
            "copies": partition.copies,
            "has_raster_spacing": any(written.has_spacing for written in result.cases),
            "sets": {name: count_cases(cases) for name, cases in subsets.items() if cases},
        }
        write_record(source, result, staged, (provenance or {}) | summary)
        record_outputs(_DATASET_COMMAND, staged, staged)
    return dataset


def write_scans(
    source: Source, directory: Path, *, skip_bad: bool, provenance: JsonDict, keep_raster_spacing: bool = True
) -> None:
    """Writes only the images, for `predict -i`. The caller must first apply `check_replaceable` to `directory`."""
    with stage_directory(directory, [directory] if directory.is_dir() else []) as staged:
        result = write_cases(source, staged, None, skip_bad=skip_bad, keep_raster_spacing=keep_raster_spacing)
        write_record(source, result, staged, provenance | {"sets": {"to predict": {"cases": len(result.cases)}}})
        record_outputs(_SCANS_COMMAND, staged, staged)


def check_replaceable(
    directory: Path, inputs: Sequence[Path | str | None], *, is_dataset: bool, overwrite: bool
) -> None:
    """Rejects a `directory` that contains anything that `convert` did not write."""
    record = directory / RECORD_FILE
    has_only_record = record.is_file() and not any(directory.glob(MANIFEST_PATTERN))

    def is_output_without_manifest(path: Path) -> bool:
        """Version 0.1.0 wrote no manifest, and wrote only the details and the preview after its record."""
        name = path.relative_to(directory).as_posix()
        if not has_only_record or name in (RECORD_FILE, DETAILS_FILE, PREVIEW_FILE):
            return has_only_record
        if not is_dataset and name == "dataset.json":
            return False
        is_known = name in ("dataset.json", "splits_final.json", PATIENTS_FILE) or _IMAGE_PATH.fullmatch(name)
        return name in _SUBDIRECTORY_NAMES or (bool(is_known) and is_written_before(path, record))

    command, option = (_DATASET_COMMAND, "-d") if is_dataset else (_SCANS_COMMAND, "-o")
    OutputGuard(command, inputs, overwrite, is_output_without_manifest, option).check_replaced_directory(directory)


def list_replaced_directories(dataset_id: int, overwrite: bool) -> list[Path]:
    """The raw directories with this ID. Raises `UserError` unless they may be replaced."""
    if not 1 <= dataset_id <= 999:
        raise UserError(f"-d must be in [1, 999]; got {dataset_id}.")
    raw_root = get_root_directory(RAW_VARIABLE)
    existing = list_dataset_directories(f"Dataset{dataset_id:03}_*")
    hint = "To convert new scans for that dataset's models, add -o DIRECTORY, or --test-set NAME with masks."
    if derived := [str(directory) for directory in existing if directory.parent != raw_root]:
        raise UserError(
            f"The ID {dataset_id} is used by {format_truncated_list(derived)}, which would not match new raw data. "
            f"Choose another -d, or move that directory. {hint}"
        )
    if existing and not overwrite:
        raise UserError(
            f"The ID {dataset_id} is used by {existing[0]}. "
            f"Choose another -d, or add --overwrite if convert wrote that dataset. {hint}"
        )
    return existing


def _reorient_single_slices(cases: list[WrittenCase]) -> None:
    """Their reader does not reorient, so all files of one anatomical plane are stored in one orientation."""
    for written in cases:
        if (orientation := written.layout.get_slice_orientation()) != written.layout.orientation:
            for path in written.paths:
                reorient_scan(read_scan(path), orientation).save(path)


def _arrange_subsets(cases: list[WrittenCase], partition: DatasetPartition, root: Path) -> dict[str, list[WrittenCase]]:
    """Moves the test cases to `imagesTs` and `labelsTs`, and writes the splits and the patients."""
    training = set(partition.training_cases)
    subsets: dict[str, list[WrittenCase]] = {"training": [], "test": [], "test, without a mask": []}
    for written in cases:
        if written.case.name in training:
            subsets["training"].append(written)
            continue
        subsets["test" if written.mask_path else "test, without a mask"].append(written)
        for path in written.paths:
            path.rename(root / path.parent.name.replace("Tr", "Ts") / path.name)

    if folds := [{"train": sorted(training.difference(val)), "val": val} for val in partition.validation_folds]:
        write_json(root / "splits_final.json", folds)
    # Without this file, results state that they are per case.
    if any(written.case.patient for written in cases):
        write_json(root / PATIENTS_FILE, partition.patients)
    return subsets


def count_cases(cases: list[WrittenCase]) -> JsonDict:
    return {
        "cases": len(cases),
        "patients": len({written.case.patient for written in cases if written.case.patient}) or None,
        "strata": dict(sorted(Counter(written.case.stratum for written in cases if written.case.stratum).items())),
        "empty_masks": sum(written.mask_path is not None and not written.has_foreground for written in cases),
    }


def _build_dataset_json(source: Source, partition: DatasetPartition, reader: str) -> JsonDict:
    content = {
        "name": source.name,
        "reference": source.reference,
        "licence": source.licence,
        "channel_names": {str(index): name for index, name in enumerate(source.channel_names)},
        "labels": dict(source.labels),
        "numTraining": len(partition.training_cases),
        "file_ending": OUTPUT_SUFFIX,
        "overwrite_image_reader_writer": reader,
    }
    content |= source.input_options.dump_entries()
    if region_count := sum(not isinstance(value, int) for value in source.labels.values()):
        content["regions_class_order"] = list(range(1, region_count + 1))
    return content | ({"caveat": partition.caveat} if partition.caveat else {})


def write_record(source: Source, result: ConversionResult, directory: Path, fields: JsonDict) -> None:
    record = {
        "format": RECORD_FORMAT,
        "version": version("nnunet-meta"),
        "reference": source.reference,
        "licence": source.licence,
        **fields,
        "notes": result.notes,
        "skipped": result.errors,
    }
    write_json(directory / RECORD_FILE, record)
    if details := {written.case.name: written.case.details for written in result.cases if written.case.details}:
        write_json(directory / DETAILS_FILE, details)
    if result.tiles:
        save_preview(result.tiles, source, directory / PREVIEW_FILE)
