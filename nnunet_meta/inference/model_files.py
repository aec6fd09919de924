"""Finds and validates a trained model's files. This does not import torch, so bad options fail fast."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from nnunet_meta.data.dataset import DEFAULT_PLANS, RESULTS_VARIABLE, get_root_directory, matches_dataset
from nnunet_meta.data.input_options import InputOptions
from nnunet_meta.data.model_directory import ModelDirectory, list_model_directories, select_default_folds
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT, check_checkpoint_release
from nnunet_meta.utils.filesystem import JsonDict, read_json

NNUNET_TRAINER = "nnUNetTrainer"
DEFAULT_STEP_SIZE = 0.5
# nnU-Net reads a 2D image as one slice, whose thickness is this multiple of the pixel size.
RASTER_THICKNESS_RATIO = 999


def find_model_directory(
    directory: Path | str | None,
    dataset: int | str | None,
    configuration: str | None,
    trainer: str | None,
    plans: str | None,
) -> Path:
    """The only model that matches the arguments. nnU-Net's default trainer and plans take precedence."""
    if (directory is None) == (dataset is None) or (directory and (configuration or trainer or plans)):
        raise UserError("Select the model either with -m DIRECTORY, or with -d and optionally -c, -tr and -p.")
    if directory is not None:
        return Path(directory)
    root = get_root_directory(RESULTS_VARIABLE)

    def list_models(**name_parts: str | None) -> list[Path]:
        return [
            model.path
            for results in root.glob("Dataset[0-9][0-9][0-9]_*")
            if matches_dataset(results.name, str(dataset))
            for model in list_model_directories(results, **name_parts)
            if model.has_plans()
        ]

    matches = list_models(trainer=trainer or NNUNET_TRAINER, plans=plans or DEFAULT_PLANS, configuration=configuration)
    matches = matches or list_models(trainer=trainer, plans=plans, configuration=configuration)
    if len(matches) == 1:
        return matches[0]
    if not (choices := [str(path.relative_to(root)) for path in matches or list_models()]):
        raise UserError(f"There is no trained model of dataset {dataset} in {root}. Check -d and {RESULTS_VARIABLE}.")
    raise UserError(
        f"{'More than one model' if matches else 'No model'} of dataset {dataset} in {root} matches. "
        f"Select one with -tr, -p and -c: {format_truncated_list(choices, 10)}."
    )


@dataclass(frozen=True)
class ModelFiles(ModelDirectory):
    """A model directory that has everything that prediction needs."""

    plans: JsonDict
    dataset_json: JsonDict
    checkpoints: dict[str, Path]
    """By fold, for the selected folds."""

    @classmethod
    def open(
        cls, directory: Path | str, folds: Sequence[int | str] | None = None, checkpoint: str = FINAL_CHECKPOINT
    ) -> Self:
        model = ModelDirectory(path := Path(directory).expanduser().absolute())
        if path.suffix == ".zip":
            raise UserError(f"{path} is a zip. Unpack it with nnUNetv2_install_pretrained_model_from_zip, and use -d.")
        if not model.has_plans():
            raise UserError(f"{path} has no plans.json. Pass a model directory, e.g. nnUNetTrainer__nnUNetPlans__2d.")
        plans = _read_document(model.plans_path, "configurations")
        dataset_json = _read_document(model.dataset_json_path, "labels", "file_ending")

        if not (available := model.find_checkpoints(checkpoint)):
            raise UserError(f"No fold in {path} has a {checkpoint}. Finish the training, or name a file with -chk.")
        selected = list(map(str, folds or select_default_folds(available)))
        if missing := format_truncated_list(set(selected).difference(available)):
            raise UserError(f"{path} has no {checkpoint} of fold {missing}. Use -f {' '.join(available)}.")
        for fold in selected:
            check_checkpoint_release(available[fold])
        return cls(path, plans, dataset_json, {fold: available[fold] for fold in selected})

    @property
    def file_ending(self) -> str:
        return self.dataset_json["file_ending"]

    @property
    def channel_names(self) -> list[str]:
        names = self.dataset_json.get("channel_names") or self.dataset_json["modality"]
        return [names[key] for key in sorted(names, key=int)]

    @property
    def foreground_regions(self) -> dict[str, list[int]]:
        """The mask values of each label or region, by name."""
        labels = {name: np.ravel(values).astype(int).tolist() for name, values in self.dataset_json["labels"].items()}
        return {name: values for name, values in labels.items() if name != "ignore" and any(values)}

    @property
    def input_options(self) -> InputOptions:
        return InputOptions.from_dataset_json(self.dataset_json)

    @property
    def is_in_pixels(self) -> bool:
        """Whether the training images had no spacing, so that a TIFF's own would resample it to another scale."""
        return set(self.plans.get("original_median_spacing_after_transp", ())) in ({1}, {1, RASTER_THICKNESS_RATIO})

    def __str__(self) -> str:
        return f"{self.path.name}, fold(s) {' '.join(self.checkpoints)}"


def _read_document(path: Path, *required_keys: str) -> JsonDict:
    content = read_json(path)
    if missing := [key for key in required_keys if not isinstance(content, dict) or key not in content]:
        raise UserError(f"{path} lacks {' and '.join(missing)}. Copy the model directory again.")
    return content
