"""Runs the detector on files: tunes its factor on a dataset, and writes masks and tables."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.apps.enhancement.jobs import list_images
from nnunet_meta.apps.lesions.detector import compute_dice_curve, compute_prominence, list_lesions, tune_factor
from nnunet_meta.apps.lesions.interface import DEFAULT_FACTOR, LesionLoad, LesionOptions, LesionResult
from nnunet_meta.data.dataset import Dataset, format_channel_name, group_files_by_case
from nnunet_meta.data.patients import read_patients
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.data.source import read_scan
from nnunet_meta.evaluation.tables import write_csv
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.scan import Scan, align_scan
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import record_outputs
from nnunet_meta.outputs.signatures import is_written_before
from nnunet_meta.outputs.staging import stage_files
from nnunet_meta.preprocessing.brain_extraction import find_mask_channel
from nnunet_meta.preprocessing.filters import Image
from nnunet_meta.utils.parallel import map_in_threads

TABLE_FILES = VOLUMES_FILE, LESIONS_FILE = ("volumes.csv", "lesions.csv")


class _LesionInput(NamedTuple):
    image: Path
    brain_mask: Path | None

    def read_prominence(self, opening_radius: int) -> tuple[Scan, Image]:
        scan, brain = read_scan(self.image), None
        if scan.grid is None or scan.voxels.ndim != 3:
            raise UserError(f"{self.image} is not a 3D volume with a spacing, which volumes in ml require.")
        if self.brain_mask:
            brain = align_scan(scan, read_scan(self.brain_mask), str(self.brain_mask)).voxels > 0
            if not brain.any():
                raise UserError(f"Brain mask {self.brain_mask} is empty. It must be above 0 inside the brain.")
        return scan, compute_prominence(scan, brain, opening_radius)


def detect_lesions(options: LesionOptions) -> LesionResult:
    dataset = None if options.dataset is None else Dataset.find(options.dataset)
    dataset_json = dataset.read_dataset_json() if dataset else {}
    names = {int(key): name for key, name in dataset_json.get("channel_names", {}).items()}
    channel = options.channel
    if dataset and channel is None:
        channel = next((key for key, name in names.items() if "flair" in name.lower()), 0)
    if dataset and channel not in names:
        raise UserError(f"--channel must be in [0, {len(names) - 1}] for {dataset.name}; got {channel}.")

    cases = {}
    if options.input and options.output:
        cases = _list_cases(options.input, options.brain_masks, channel, find_mask_channel(dataset_json))
        _check_outputs(options.output, cases, options)
    factor, dice = DEFAULT_FACTOR if options.factor is None else options.factor, None
    if dataset:
        factor, dice = _tune_on_dataset(dataset, channel or 0, options.opening)
    loads = _write_outputs(options.output, cases, factor, options.opening) if options.output else {}
    return {"factor": factor, "training_dice": dice, "cases": loads}


def _list_cases(
    source: Path, brain_masks: Path | None, channel: int | None, brain_channel: int | None
) -> dict[str, _LesionInput]:
    """With a `channel`, a directory's files are named as in nnU-Net's `imagesTs`. Otherwise each file is a case."""
    images = list_images(source)
    if channel is None or not source.is_dir():
        cases = {name: _LesionInput(path, None) for name, path in images.items()}
    else:
        files = group_files_by_case(images)
        ungrouped = images.keys() - {format_channel_name(case, index) for case in files for index in files[case]}
        required = {channel} if brain_channel is None else {channel, brain_channel}
        if (
            missing := {format_channel_name(case, index) for case in (*files, *ungrouped) for index in required}
            - images.keys()
        ):
            raise UserError(
                f"{source} lacks {format_truncated_list(missing)}. With -d or --channel, use nnU-Net's file names."
            )
        cases = {
            case: _LesionInput(paths[channel], None if brain_channel is None else paths[brain_channel])
            for case, paths in files.items()
        }
    if not brain_masks:
        return cases
    masks = list_images(brain_masks)
    if len(cases) == 1 and brain_masks.is_file():
        masks = dict.fromkeys(cases, brain_masks)
    if missing := cases.keys() - masks.keys():
        raise UserError(
            f"{brain_masks} has no mask for {format_truncated_list(missing)}. Name each mask after its case."
        )
    return {name: case._replace(brain_mask=masks[name]) for name, case in cases.items()}


def _check_outputs(directory: Path, cases: Mapping[str, _LesionInput], options: LesionOptions) -> None:
    volumes, lesion_list = directory / VOLUMES_FILE, directory / LESIONS_FILE
    # Version 0.1.0 wrote no manifest, but its first table lists the masks and its second was written last.
    lines = volumes.read_text("utf-8", "replace").splitlines() if volumes.is_file() and lesion_list.is_file() else []
    has_tables = lines[:1] == ["case,lesions,ml,factor"]
    own_names = {*TABLE_FILES, *(f"{row[0]}.nii.gz" for row in csv.reader(lines[1:]) if row)} if has_tables else set()
    inputs = [options.input, options.brain_masks, *(path for case in cases.values() for path in case)]
    guard = OutputGuard(
        "lesions",
        inputs,
        options.overwrite,
        lambda path: path.name in own_names and is_written_before(path, lesion_list),
    )
    guard.check_directory(directory, [*(f"{case}.nii.gz" for case in cases), *TABLE_FILES])


def _tune_on_dataset(dataset: Dataset, channel: int, opening_radius: int) -> tuple[float, float]:
    """Use the training cases. Every label but the ignore label counts as lesion."""
    if not dataset.has_raw:
        raise UserError(
            f"Tuning requires the raw scans of {dataset.name}. Put them in nnUNet_raw, or specify --factor."
        )
    dataset_json, files = dataset.read_dataset_json(), list_training_files(dataset)
    brain_channel, channel_count = find_mask_channel(dataset_json), len(dataset_json["channel_names"])

    def compute_curve(name: str) -> NDArray[np.float64]:
        images, label = list(map(Path, files[name]["images"])), files[name]["label"]
        if len(images) != channel_count:
            raise UserError(f"{name} has {len(images)} files for {channel_count} channels.")
        case = _LesionInput(images[channel], None if brain_channel is None else images[brain_channel])
        scan, prominence = case.read_prominence(opening_radius)
        reference = align_scan(scan, read_scan(Path(label)), label).voxels
        is_scored = reference != dataset_json["labels"].get("ignore", -1)
        return compute_dice_curve(prominence * is_scored, (reference > 0) & is_scored)

    return tune_factor(
        dict(zip(files, map_in_threads(compute_curve, files, "scan"), strict=True)), read_patients(dataset)
    )


def _write_outputs(
    directory: Path, cases: Mapping[str, _LesionInput], factor: float, opening_radius: int
) -> dict[str, LesionLoad]:
    with stage_files(directory / LESIONS_FILE) as staging_directory:

        def segment_case(name: str) -> list[dict[str, float]]:
            scan, prominence = cases[name].read_prominence(opening_radius)
            mask = Scan((prominence > factor).view(np.uint8), scan.grid)
            mask.save(staging_directory / f"{name}.nii.gz")
            return list_lesions(mask)

        lesions = dict(zip(cases, map_in_threads(segment_case, cases, "scan"), strict=True))
        loads = {
            case: LesionLoad(lesions=len(rows), ml=round(sum(row["ml"] for row in rows), 6))
            for case, rows in lesions.items()
        }
        write_csv(staging_directory / VOLUMES_FILE, [{"case": case, **loads[case], "factor": factor} for case in cases])
        write_csv(staging_directory / LESIONS_FILE, [{"case": case, **row} for case in cases for row in lesions[case]])
        record_outputs("lesions", staging_directory, directory)
    return loads
