"""Runs a converter, writes its source and logs the summary."""

import inspect
import json
import shlex
from dataclasses import replace
from pathlib import Path

from nnunet_meta.data.conversion.adaptation import get_written_values
from nnunet_meta.data.conversion.case_writer import OUTPUT_SUFFIX, truncate_lines
from nnunet_meta.data.conversion.preview import PREVIEW_FILE
from nnunet_meta.data.conversion.writer import (
    RECORD_FORMAT,
    check_replaceable,
    list_replaced_directories,
    write_dataset,
    write_scans,
)
from nnunet_meta.data.dataset import (
    RAW_VARIABLE,
    RECORD_FILE,
    RESULTS_VARIABLE,
    Dataset,
    get_root_directory,
    list_dataset_directories,
)
from nnunet_meta.data.grouping import MIN_SEARCH_PATIENTS, check_test_fraction
from nnunet_meta.data.patients import is_table_path
from nnunet_meta.data.source import Source
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.outputs.staging import redirect_temporary_files
from nnunet_meta.utils.filesystem import JsonDict, check_format_version, read_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.plugins import load_plugin

MAX_LOGGED_LINES = 10
# These determine a case's channels and shape, so `convert -o` takes them from the dataset's record.
INHERITED_OPTIONS = (
    "modality",
    "crops",
    "slices",
    "images",
    "masks",
    "channels",
    "colour",
    "series",
    "register",
    "fill_gaps",
)
# These determine the meaning of a mask, so a test set takes them too.
INHERITED_MASK_OPTIONS = ("labels", "whole_tumour", "classes", "agreement", "min_readers")


class Conversion:
    def __init__(self, kind: str, path: Path, options: JsonDict, *, overwrite: bool, skip_bad: bool) -> None:
        self.kind, self.path, self.options, self.overwrite, self.skip_bad = kind, path, options, overwrite, skip_bad
        self.read_source = load_plugin("converter", kind)
        self.parameters = list(inspect.signature(self.read_source).parameters)[1:]
        supported = [name for name in self.parameters if name != "with_masks"]
        if unsupported := options.keys() - supported:
            invalid, valid = ([f"--{name.replace('_', '-')}" for name in names] for names in (unsupported, supported))
            listed = ", ".join(valid) or "none"
            raise UserError(f"'{kind}' does not take {format_truncated_list(invalid)}. Its options: {listed}.")
        if not path.exists():
            raise UserError(f"{path} does not exist. Pass the dataset's directory or archive.")
        self.inputs = [path, options.get("annotations"), options.get("groups")]

    def create_dataset(self, dataset_id: int, name: str | None, test_fraction: float | None) -> Dataset:
        (raw_root := get_root_directory(RAW_VARIABLE)).mkdir(parents=True, exist_ok=True)
        check_test_fraction(test_fraction or 0)
        for directory in list_replaced_directories(dataset_id, self.overwrite):
            check_replaceable(directory, self.inputs, is_dataset=True, overwrite=self.overwrite)
        # Some decoders need an archive's member extracted.
        with redirect_temporary_files(raw_root / f"{dataset_id}~extracted"):
            source: Source = self.read_source(self.path, **self.options)
            logger.info("Converting %d scans from %s", len(source.loaders), self.path)
            dataset = write_dataset(
                replace(source, name=name or source.name),
                dataset_id,
                test_fraction=test_fraction,
                overwrite=self.overwrite,
                skip_bad=self.skip_bad,
                provenance=self._build_provenance(self.options | source.settled),
            )
        if counts := log_summary(dataset.raw)["sets"].get("training"):
            can_search = (counts.get("patients") or counts["cases"]) >= MIN_SEARCH_PATIENTS
            logger.info("Next: nnunet-meta run -d %d --budget 8h%s", dataset.id, "" if can_search else " --no-search")
        else:
            _log_predict_command(dataset.raw / "imagesTs", "ID_OF_A_TRAINED_DATASET")
        return dataset

    def convert_scans(self, dataset_id: int, output_directory: Path) -> Dataset:
        check_replaceable(output_directory, self.inputs, is_dataset=False, overwrite=self.overwrite)
        dataset = find_existing_dataset(dataset_id, "With -o, -d names the one whose models will predict")
        if (suffix := _read_dataset_json(dataset)["file_ending"]) != OUTPUT_SUFFIX:
            raise UserError(f"The models of {dataset.name} read {suffix} files, but -o writes {OUTPUT_SUFFIX}.")
        with redirect_temporary_files(output_directory.with_name(f"{output_directory.name}~extracted")):
            source, provenance = self.read_for_dataset(dataset, with_masks=False)
            write_scans(
                source,
                output_directory,
                skip_bad=self.skip_bad,
                provenance=provenance,
                keep_raster_spacing=keeps_raster_spacing(dataset),
            )
        log_summary(output_directory)
        _log_predict_command(output_directory, dataset.id)
        return dataset

    def read_for_dataset(self, dataset: Dataset, *, with_masks: bool) -> tuple[Source, JsonDict]:
        """Reads the source with the options that created `dataset`. Returns it with its provenance."""
        record, dataset_json = _read_record(dataset), _read_dataset_json(dataset)
        stored = record["options"] if record.get("kind") == self.kind else {}
        channel_names = list(dataset_json.get("channel_names", {}).values())
        options = self._select_inherited_options(stored, channel_names)
        options |= (self._select_mask_options(stored, dataset_json) if with_masks else {}) | self.options
        mask_option = {"with_masks": with_masks} if "with_masks" in self.parameters else {}
        source: Source = self.read_source(self.path, **options, **mask_option)
        _check_channels(source, dataset, channel_names)
        logger.info("Converting %d scans from %s", len(source.loaders), self.path)
        return source, self._build_provenance(options)

    def _select_mask_options(self, stored: JsonDict, dataset_json: JsonDict) -> JsonDict:
        options = {name: value for name, value in stored.items() if name in INHERITED_MASK_OPTIONS}
        # A table, or a pattern for other file names, describes only the dataset's own cases.
        if "groups" in stored and not is_table_path(stored["groups"]) and "images" not in self.options:
            options["groups"] = stored["groups"]
        if self.kind == "pairs" and not options.get("labels"):
            values = get_written_values(dataset_json["labels"], dataset_json.get("regions_class_order", ()))
            # A single name without a value also accepts white masks.
            options["labels"] = [f"{name}={value}" if len(values) > 1 else name for name, value in values.items()]
        return options

    def _select_inherited_options(self, stored: JsonDict, channel_names: list[str]) -> JsonDict:
        options = {name: value for name, value in stored.items() if name in INHERITED_OPTIONS}
        if self.kind == "pairs" and "images" in self.options:
            # These describe the stored patterns, which the new ones replace.
            options.pop("masks", None)
            if isinstance(colors := options.get("colour"), list) and len(set(colors)) == 1:
                options["colour"] = colors[:1]
            options["channels"] = channel_names
        return options

    def _build_provenance(self, options: JsonDict) -> JsonDict:
        serializable = json.loads(json.dumps(options, default=str))
        return {"kind": self.kind, "source": str(self.path.absolute()), "options": serializable}


def find_existing_dataset(dataset_id: int, hint: str) -> Dataset:
    """Unlike `Dataset.find`, it needs only one of nnU-Net's directory variables."""
    if not (directories := list_dataset_directories(f"Dataset{dataset_id:03}_*")):
        get_root_directory(RESULTS_VARIABLE)
        raise UserError(f"There is no dataset {dataset_id}. {hint}.")
    return Dataset(directories[0].name)


def keeps_raster_spacing(dataset: Dataset) -> bool:
    """New raster images are scaled as they were in training."""
    record = _read_record(dataset)
    return not record or record.get("has_raster_spacing", False)


def _read_record(dataset: Dataset) -> JsonDict:
    if (path := dataset.find_file(RECORD_FILE)) is None:
        return {}
    record: JsonDict = read_json(path)
    check_format_version(record.get("format"), RECORD_FORMAT, path)
    return record


def _read_dataset_json(dataset: Dataset) -> JsonDict:
    # The recipient of a model has only the dataset.json in its model directory.
    directories = [] if dataset.find_file("dataset.json") else list_dataset_directories(dataset.name)
    copies = sorted(path for directory in directories for path in directory.glob("*/dataset.json"))
    return read_json(copies[0]) if copies else dataset.read_dataset_json()


def _check_channels(source: Source, dataset: Dataset, expected: list[str]) -> None:
    if [name.casefold() for name in source.channel_names] != [name.casefold() for name in expected]:
        raise UserError(f"{dataset.name} has the channels {expected}, but these scans have {source.channel_names}.")


def log_summary(directory: Path) -> JsonDict:
    record = read_json(directory / RECORD_FILE)
    logger.info("Wrote %s", directory)
    for subset, counts in record["sets"].items():
        text = f"{counts['cases']} cases"
        if "patients" in counts:
            text += f" of {counts['patients']} patients" if counts["patients"] else ", patients unknown"
            text += "".join(f"; {stratum}: {count}" for stratum, count in counts["strata"].items())
            text += f"; empty masks: {counts['empty_masks']}" if counts["empty_masks"] else ""
        logger.info("  %s: %s", subset, text)
    groups = [format_truncated_list(names) for names in record.get("copies", [])]
    copies = ("Copies and near copies, each group counted as one patient", groups)
    for title, lines in (copies, ("Notes", record["notes"]), ("Skipped", record["skipped"])):
        if lines:
            logger.info("\n  ".join([f"{title}:", *truncate_lines(lines, MAX_LOGGED_LINES)]))
    if record.get("caveat"):
        logger.info(record["caveat"])
    logger.info("In that directory, %s has the full record and %s shows a few cases.", RECORD_FILE, PREVIEW_FILE)
    return record


def _log_predict_command(directory: Path, dataset_id: object) -> None:
    logger.info("Next: nnunet-meta predict -i %s -o OUTPUT -d %s", shlex.quote(str(directory)), dataset_id)
