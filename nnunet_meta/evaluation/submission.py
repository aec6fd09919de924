"""Converts predictions back to the label values and file names of their BraTS edition."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nnunet_meta.data.brats_editions import (
    CASE_NAME,
    EDEMA,
    POST_TREATMENT_REGIONS,
    REGIONS,
    get_label_mapping,
    parse_year,
)
from nnunet_meta.data.conversion.case_writer import OUTPUT_SUFFIX
from nnunet_meta.data.model_directory import DATASET_FILE
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import map_collecting_errors
from nnunet_meta.io.formats import ImageFormat, get_format, split_format
from nnunet_meta.io.masks import remap_labels
from nnunet_meta.io.reader import read_single_channel
from nnunet_meta.io.source_tree import SourceDirectory, SourceFile
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.staging import stage_directory
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.parallel import MAX_THREAD_COUNT, count_usable_cores


def write_submission(predictions: Path, output: Path) -> Path:
    files = SourceDirectory(predictions, ()).list_files() if predictions.is_dir() else []
    if not (masks := [file for file in files if get_format(file.name) is ImageFormat.NIFTI]):
        raise UserError(f"{predictions} is not a directory with NIfTI files. Pass the predictions with -i.")
    # There is no --overwrite and no manifest, because the directory is uploaded as it is.
    OutputGuard("submission", [predictions], overwrite=False).check_replaced_directory(output)
    _check_labels(predictions / DATASET_FILE)
    names = map_collecting_errors(_parse_case_name, masks)
    with (
        stage_directory(output, [output] * output.is_dir()) as staged,
        ThreadPoolExecutor(min(MAX_THREAD_COUNT, count_usable_cores())) as pool,
    ):
        futures = [pool.submit(_convert_mask, mask, name, staged) for mask, name in zip(masks, names, strict=True)]
        map_collecting_errors(Future.result, futures)
    years = ", ".join(map(str, sorted({*map(parse_year, names)})))
    logger.info("Wrote %d masks with the labels of BraTS %s to %s", len(masks), years, output)
    return output


def _convert_mask(file: SourceFile, name: re.Match[str], output_directory: Path) -> None:
    values = {label: value for value, label in get_label_mapping(parse_year(name)).items()}
    remap_labels(read_single_channel(file), values, file).save(output_directory / f"{name[0]}{OUTPUT_SUFFIX}")


def _parse_case_name(file: SourceFile) -> re.Match[str]:
    if name := CASE_NAME.fullmatch(split_format(file.name)[0]):
        return name
    raise UserError(f"{file}: not named like a BraTS case, so its year is unknown")


def _check_labels(dataset_json_path: Path) -> None:
    """A mask's values do not identify its numbering, but nnU-Net writes this file beside its predictions."""
    if dataset_json_path.is_file():
        labels = read_json(dataset_json_path).get("labels", {})
        regions = [tuple(sorted(value)) if isinstance(value, list) else (value,) for value in labels.values()]
        if regions[1:] not in ([*REGIONS.values()], [*POST_TREATMENT_REGIONS.values()], [(EDEMA,)]):
            raise UserError(f"{dataset_json_path} has other labels than 'convert brats' writes: {labels}.")
