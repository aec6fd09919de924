"""Finds the orientations of a model's training scans, for a model whose reader does not reorient."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.data.dataset import PREPROCESSED_VARIABLE, RAW_VARIABLE, get_root_directory
from nnunet_meta.data.reader_selection import PLAIN_VOLUME_READERS, get_file_orientation, read_layout, sample_evenly
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.io.orientation import RAS
from nnunet_meta.nnunet_compat import is_reorienting_reader, read_properties
from nnunet_meta.utils.filesystem import read_json


def find_training_orientations(model: ModelFiles, configuration_name: str) -> list[str]:
    """The most frequent first, from the raw images, else the preprocessed cases, else the validation masks."""
    if model.plans["image_reader_writer"] not in PLAIN_VOLUME_READERS:
        return []
    data_identifier = PlansManager(model.plans).get_configuration(configuration_name).data_identifier
    counts = next(filter(None, _count_by_source(model, data_identifier)), Counter[str]())
    return sorted(counts, key=lambda orientation: (-counts[orientation], orientation))


def find_input_orientation(model: ModelFiles, configuration_name: str) -> str | None:
    """The orientation that volumes need before `transpose_forward`, or None if it is unknown."""
    if is_reorienting_reader(model.plans["image_reader_writer"]):
        return RAS
    return next(iter(find_training_orientations(model, configuration_name)), None)


def _count_by_source(model: ModelFiles, data_identifier: str) -> Iterator[Counter[str]]:
    read_header = partial(_read_file_orientation, reader_name=model.plans["image_reader_writer"])
    mask_pattern = f"[!.]*{model.file_ending}"
    if raw := _find_dataset_directory(model, RAW_VARIABLE):
        yield _count_orientations(read_header, raw.glob(f"imagesTr/[!.]*_0000{model.file_ending}"))
    if preprocessed := _find_dataset_directory(model, PREPROCESSED_VARIABLE):
        references = preprocessed.glob(f"gt_segmentations/{mask_pattern}")
        cases = (preprocessed / data_identifier / path.name.removesuffix(model.file_ending) for path in references)
        yield _count_orientations(_read_case_orientation, cases)
    masks = (path for fold in model.list_folds() for path in fold.validation_directory.glob(mask_pattern))
    yield _count_orientations(read_header, masks)


def _find_dataset_directory(model: ModelFiles, variable: str) -> Path | None:
    """A model from elsewhere may share its dataset's name with a local one, so the channels must match too."""
    if not os.environ.get(variable) or "dataset_name" not in model.plans:
        return None
    directory = get_root_directory(variable) / model.plans["dataset_name"]
    with suppress(UserError):
        dataset_json = read_json(directory / "dataset.json")
        if all(dataset_json.get(key) == model.dataset_json.get(key) for key in ("channel_names", "file_ending")):
            return directory
    return None


def _count_orientations(read_orientation: Callable[[Path], str | None], paths: Iterable[Path]) -> Counter[str]:
    counts = Counter[str]()
    for path in sample_evenly(sorted(paths)):
        # A damaged training file must not stop a prediction.
        with suppress(UserError, OSError):
            counts.update(filter(None, [read_orientation(path)]))
    return counts


def _read_file_orientation(path: Path, reader_name: str) -> str | None:
    return read_layout(path, use_nibabel=reader_name.startswith("Nibabel")).orientation


def _read_case_orientation(case: Path) -> str | None:
    return get_file_orientation(read_properties(case.parent, case.name))
