"""Plans a user's raw dataset of mixed orientations with a reader that reorients."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.data.reader_selection import (
    NIBABEL_READER,
    PLAIN_READER,
    PLAIN_VOLUME_READERS,
    ImageLayout,
    read_layout,
    sample_evenly,
    select_reader,
)
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE, FINGERPRINT_READER_KEY, has_plain_default_reader
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.logging import logger


def select_planning_reader(dataset: Dataset) -> str | None:
    """The reader that must replace nnU-Net's default, if any. An existing fingerprint has fixed the choice."""
    if (fingerprint := dataset.preprocessed / FINGERPRINT_FILE).is_file():
        return read_json(fingerprint).get(FINGERPRINT_READER_KEY)
    dataset_json = dataset.read_dataset_json()
    if dataset_json.get("overwrite_image_reader_writer", "None") != "None":
        return None
    if not has_plain_default_reader(dataset_json["file_ending"]):
        return None
    first_channels = [Path(paths["images"][0]) for paths in list_training_files(dataset).values()]
    return _select_required_reader(dataset, _read_layouts(first_channels))


def warn_of_mixed_orientations(dataset: Dataset, reader_name: str) -> None:
    """Existing plans, and a reader that `dataset.json` names, are the user's and stay as they are."""
    if reader_name not in PLAIN_VOLUME_READERS or not dataset.has_raw:
        return
    pattern = f"imagesTr/[!.]*_0000{dataset.read_dataset_json()['file_ending']}"
    layouts = _read_layouts(sample_evenly(sorted(dataset.raw.glob(pattern))))
    if required := _select_required_reader(dataset, layouts):
        orientations = format_truncated_list({str(layout.orientation) for layout in layouts})
        _warn_once(
            f"{dataset.name} has scans in several orientations ({orientations}), "
            f"and the reader of its plans, {reader_name}, does not reorient them. That lowers the Dice. "
            f'Set "overwrite_image_reader_writer": "{required}" in {dataset.raw / "dataset.json"}, and run '
            f"nnUNetv2_plan_and_preprocess -d {dataset.id} --clean"
        )


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _select_required_reader(dataset: Dataset, layouts: Sequence[ImageLayout]) -> str | None:
    if len({layout.orientation for layout in layouts}) < 2:
        return None
    dataset_json = dataset.read_dataset_json()
    reader = select_reader(layouts, max(int(np.max(value)) for value in dataset_json["labels"].values()))
    if reader == PLAIN_READER:
        return None
    # SimpleITK's readers do not list this suffix.
    return NIBABEL_READER if dataset_json["file_ending"] == ".nii" else reader


def _read_layouts(paths: Sequence[Path]) -> list[ImageLayout]:
    layouts = []
    for path in paths:
        # Fingerprinting and preprocessing report damaged files.
        with suppress(UserError):
            layouts.append(read_layout(path, use_nibabel=path.suffix == ".nii"))
    return layouts
