"""Writes a model as a plain nnU-Net model directory, which loads without this package."""

import shutil
from pathlib import Path

from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.loading import TrainedModel
from nnunet_meta.inference.model_files import NNUNET_TRAINER
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE, SUMMARY_FILE, write_portable_checkpoint
from nnunet_meta.recipe.fine_tuning import SOURCE_KEY
from nnunet_meta.recipe.preprocessing import NNUNET_PREPROCESSOR
from nnunet_meta.recipe.resolver import NNUNET_ARCHITECTURES
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.stored import ENTRY_KEY, PlansEntry
from nnunet_meta.utils.filesystem import JsonDict, write_json

NNUNET_NETWORK_CLASSES = {
    key: f"dynamic_network_architectures.architectures.unet.{name}" for name, key in NNUNET_ARCHITECTURES.items()
}
# The values that nnU-Net's own networks can express. They have no arguments for pooling and upsampling.
NNUNET_RECIPE_VALUES = {"pooling": {"strided"}, "upsampling": {"transposed"}, "norm": {"instance", "batch"}}


def list_custom_keys(recipe: Recipe, dimension_count: int) -> list[str]:
    """The settings, as `key=value`, that need this package at prediction time."""
    settings, steps = recipe.model_dump(mode="json", exclude_none=True), recipe.active_steps
    if dimension_count == 3:
        # In 3D this step only changes nnU-Net's own `spacing` field.
        steps.pop("spacing", None)
    custom = {}
    for key, allowed in {"architecture": set(NNUNET_NETWORK_CLASSES), **NNUNET_RECIPE_VALUES}.items():
        if (value := settings.get(key)) and not allowed.issuperset(value if isinstance(value, list) else [value]):
            custom[key] = value
    return [
        f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in (custom | steps).items()
    ]


def build_nnunet_plans(model: TrainedModel) -> JsonDict:
    """The model's configuration alone, with nnU-Net's network class and without the recipe."""
    configuration = dict(model.configuration_manager.configuration)
    if model.has_custom_trainer:
        raise UserError(
            f"--format nnunet requires a model of {NNUNET_TRAINER} or of a trainer of nnunet-meta; "
            f"{model.files.path} was trained with {model.trainer_name}. Use --format onnx."
        )
    if entry := PlansEntry.from_configuration(configuration):
        if keys := list_custom_keys(entry.recipe, len(configuration["patch_size"])):
            raise UserError(
                f"{model.files.path} cannot be exported with --format nnunet: plain nnU-Net has no equivalent of "
                f"{' '.join(keys)}. Use --format onnx, or train without these settings; for a search, add "
                "--set pooling=strided."
            )
        architecture = configuration["architecture"]
        configuration["architecture"] = architecture | {
            "network_class_name": NNUNET_NETWORK_CLASSES[str(entry.recipe.architecture)],
            "arch_kwargs": {
                key: value for key, value in architecture["arch_kwargs"].items() if key not in NNUNET_RECIPE_VALUES
            },
        }
        if entry.recipe.active_steps:
            configuration["preprocessor_name"] = NNUNET_PREPROCESSOR
    # The entry may hold the case names of custom splits.
    for key in (ENTRY_KEY, SOURCE_KEY, "inherits_from"):
        configuration.pop(key, None)
    plans = {key: value for key, value in model.files.plans.items() if not key.startswith(ENTRY_KEY)}
    return plans | {"configurations": {model.configuration_name: configuration}}


def write_nnunet_model(model: TrainedModel, plans: JsonDict, directory: Path, *, with_validation: bool) -> None:
    output, architecture = ModelDirectory(directory), plans["configurations"][model.configuration_name]["architecture"]
    write_json(output.plans_path, plans)
    write_json(output.dataset_json_path, model.dataset_json)
    if (fingerprint := model.files.path / FINGERPRINT_FILE).is_file():
        shutil.copyfile(fingerprint, directory / FINGERPRINT_FILE)
    network = get_network_from_plans(
        *(architecture[key] for key in ("network_class_name", "arch_kwargs", "_kw_requires_import")),
        model.input_channel_count,
        model.output_channel_count,
        allow_init=False,
        deep_supervision=False,
    )
    for fold in model.files.checkpoints:
        # Strict loading proves that the layers match, and restores the default memory layout.
        network.load_state_dict(model.load_network(fold).state_dict())
        init_args = {"plans": plans, "configuration": model.configuration_name, "dataset_json": model.dataset_json}
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": NNUNET_TRAINER,
            "init_args": init_args | {"fold": int(fold) if fold.isdecimal() else fold},
            "inference_allowed_mirroring_axes": model.mirror_axes or None,
        }
        write_portable_checkpoint(checkpoint, output.get_fold(fold).path)
        source, target = model.files.get_fold(fold).validation_directory, output.get_fold(fold).validation_directory
        if with_validation and source.is_dir():
            target.mkdir()
            for path in source.iterdir():
                if path.name.endswith((model.files.file_ending, SUMMARY_FILE)):
                    shutil.copyfile(path, target / path.name)
