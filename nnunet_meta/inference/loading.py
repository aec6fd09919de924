"""Builds a model's networks, one per fold, as `nnUNetv2_predict` does."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.nnunet_compat import read_checkpoint, restrict_checkpoint_loading
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict

# These trainers build exactly what the plans describe, which saves importing them (as slow as importing torch).
NNUNET_TRAINER_PATTERN = re.compile(r"nnUNetTrainer(_\d+epochs)?(_?NoMirroring)?")


class _SkipWeightInitialization(TorchFunctionMode):
    """Random initialization takes longer than reading the checkpoint that replaces it."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (nn.init.kaiming_uniform_, nn.init.kaiming_normal_, Tensor.normal_):
            tensor = args[0] if args else (kwargs or {})["tensor"]
            if isinstance(tensor, nn.Parameter):
                return tensor
        return function(*args, **kwargs or {})


def read_weights(path: Path) -> JsonDict:
    with wrap_decode_errors(path, "a checkpoint of nnU-Net"):
        return read_checkpoint(path, "network_weights")["network_weights"]


class TrainedModel:
    """A model's metadata, under the attribute names of nnU-Net's predictor. Networks are loaded on demand."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.dataset_json = files, files.dataset_json
        with wrap_decode_errors(path := next(iter(files.checkpoints.values())), "a checkpoint of nnU-Net"):
            checkpoint = read_checkpoint(path, "trainer_name", "init_args", "inference_allowed_mirroring_axes")
            self.trainer_name: str = checkpoint["trainer_name"]
            self.configuration_name: str = checkpoint["init_args"]["configuration"]
            self.mirror_axes: tuple[int, ...] = tuple(checkpoint.get("inference_allowed_mirroring_axes") or ())
        with wrap_decode_errors(files.plans_path, "the plans of this model"):
            self.plans_manager = PlansManager(files.plans)
            self.configuration_manager = self.plans_manager.get_configuration(self.configuration_name)
            self.label_manager = self.plans_manager.get_label_manager(self.dataset_json)
        self.input_channel_count = determine_num_input_channels(*self.preprocessing_arguments)
        self.output_channel_count: int = self.label_manager.num_segmentation_heads
        trainers = entry_points(group="nnunet_meta.trainers", name=self.trainer_name)
        self.has_recipe = any(trainer.module.startswith("nnunet_meta.") for trainer in trainers)

    @property
    def preprocessing_arguments(self) -> tuple[PlansManager, ConfigurationManager, JsonDict]:
        return self.plans_manager, self.configuration_manager, self.dataset_json

    @property
    def has_custom_trainer(self) -> bool:
        """Whether the trainer may build another network than the plans describe."""
        return not self.has_recipe and not NNUNET_TRAINER_PATTERN.fullmatch(self.trainer_name)

    def load_network(self, fold: str) -> nn.Module:
        if self.has_custom_trainer:
            return self._load_network_with_trainer(fold).eval()
        with _SkipWeightInitialization():
            network = self._build_network_from_plans()
        path = self.files.checkpoints[fold]
        try:
            network.load_state_dict(read_weights(path))
        except RuntimeError:
            raise UserError(f"{path} does not match the network in plans.json. Copy both from one training.") from None
        return network.eval()

    def _build_network_from_plans(self) -> nn.Module:
        manager, channel_counts = self.configuration_manager, (self.input_channel_count, self.output_channel_count)
        if self.has_recipe:
            from nnunet_meta.recipe.network import build_network

            return build_network(manager.configuration, *channel_counts, deep_supervision=False)
        return get_network_from_plans(
            manager.network_arch_class_name,
            manager.network_arch_init_kwargs,
            manager.network_arch_init_kwargs_req_import,
            *channel_counts,
            deep_supervision=False,
        )

    def _load_network_with_trainer(self, fold: str) -> nn.Module:
        from nnunet_meta.inference.predictor import BatchedPredictor

        predictor, path = BatchedPredictor(torch.device("cpu")), self.files.checkpoints[fold]
        try:
            with suppress_stdout(), override_environment(nnUNet_compile=False), restrict_checkpoint_loading(path):
                predictor.initialize_from_trained_model_folder(str(self.files.path), [fold], path.name)
        except (RuntimeError, ImportError) as error:
            raise UserError(f"nnU-Net cannot load {path} with its trainer {self.trainer_name}: {error}") from None
        return predictor.network
