"""The shell commands that a workflow prints as next steps."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.nnunet_compat import get_postprocessing_arguments


def _join_command(*words: object) -> str:
    return shlex.join(map(str, words))


def _build_device_arguments(device: str) -> list[str]:
    return [] if device == "cuda" else ["-device", device]


def format_train_command(
    dataset: Dataset, configuration: str, fold: int | str, trainer: str, plans: str, device: str
) -> str:
    return _join_command(
        "nnUNetv2_train", dataset.id, configuration, fold, "-tr", trainer, "-p", plans, *_build_device_arguments(device)
    )


def get_predictions_directory(dataset: Dataset, plans: str, configuration: str) -> Path:
    return dataset.results / f"predictions_{plans}_{configuration}"


def format_predict_command(
    dataset: Dataset, configuration: str, folds: Sequence[int], trainer: str, plans: str, device: str
) -> str:
    """The input is the dataset's `imagesTs`, if it has any images."""
    has_scans = dataset.has_raw and any(dataset.raw.glob("imagesTs/*"))
    return _join_command(
        *("nnunet-meta", "predict"),
        *("-i", dataset.raw / "imagesTs" if has_scans else "INPUT_FOLDER"),
        *("-o", get_predictions_directory(dataset, plans, configuration)),
        *("-d", dataset.id, "-c", configuration, "-tr", trainer, "-p", plans, "-f", *folds),
        *_build_device_arguments(device),
    )


def format_postprocess_command(directory: Path, postprocessing_path: Path) -> str:
    return _join_command(
        "nnUNetv2_apply_postprocessing",
        *("-i", directory, "-o", f"{directory}_postprocessed", *get_postprocessing_arguments(postprocessing_path)),
    )
