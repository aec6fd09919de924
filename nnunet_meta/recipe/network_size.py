"""Measures a planned network's memory and compute by a forward pass on the meta device."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.stored import ENTRY_KEY
from nnunet_meta.utils.filesystem import JsonDict

# A weight, its half-precision copy or gradient, and up to two optimizer states.
BYTES_PER_PARAMETER = 16
# The live gradients of the backward pass, as a multiple of the largest feature map.
LIVE_GRADIENT_MAPS = 2
# Single-precision copies of the logits that a loss holds.
BYTES_PER_LOGIT = 16


@dataclass(frozen=True)
class NetworkSize:
    weight_shapes: tuple[torch.Size, ...]
    activation_count: int
    """Values that one patch's forward pass keeps for the backward pass."""
    multiplication_count: int
    """In one patch's forward pass."""
    patch_bytes: int
    """The peak memory per patch of a training step in mixed precision."""

    @property
    def parameter_count(self) -> int:
        return sum(shape.numel() for shape in self.weight_shapes)

    def estimate_bytes(self, batch_size: int) -> int:
        return BYTES_PER_PARAMETER * self.parameter_count + batch_size * self.patch_bytes

    def compute_max_batch_size(self, max_bytes: float) -> int:
        return int((max_bytes - self.estimate_bytes(0)) // self.patch_bytes)


class _FusedAttention(TorchFunctionMode):
    """Selects flash attention, as real devices do. The meta device would materialize the attention matrix."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: JsonDict | None = None
    ) -> Any:
        if function is scaled_dot_product_attention:
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*arguments[:3])[0]
        return function(*arguments, **(options or {}))


def measure_network(configuration: JsonDict, input_channels: int, output_channels: int) -> NetworkSize:
    network = {
        "architecture": configuration["architecture"],
        "patch_size": configuration["patch_size"],
        ENTRY_KEY: {"recipe": {"architecture": configuration[ENTRY_KEY]["recipe"]["architecture"]}},
    }
    return _measure_serialized_network(json.dumps(network), input_channels, output_channels)


@lru_cache(maxsize=256)
def _measure_serialized_network(network_json: str, input_channels: int, output_channels: int) -> NetworkSize:
    configuration = json.loads(network_json)
    patch = configuration["patch_size"]
    # Views share a storage, so each is counted once.
    saved_tensors: dict[torch.UntypedStorage, Tensor] = {}

    def save_tensor(tensor: Tensor) -> None:
        saved_tensors[tensor.untyped_storage()] = tensor

    with torch.device("meta"), torch.enable_grad():
        network = build_network(configuration, input_channels, output_channels, deep_supervision=True)
        with (
            torch.autograd.graph.saved_tensors_hooks(save_tensor, lambda _: torch.empty(0)),
            _FusedAttention(),
            FlopCounterMode(display=False) as counter,
        ):
            network(torch.empty(1, input_channels, *patch))
    for weight in network.parameters():
        saved_tensors.pop(weight.untyped_storage(), None)
    value_counts = [storage.nbytes() // tensor.element_size() for storage, tensor in saved_tensors.items()]
    byte_counts = [
        count * (2 if tensor.is_floating_point() else tensor.element_size())
        for count, tensor in zip(value_counts, saved_tensors.values(), strict=True)
    ]
    return NetworkSize(
        weight_shapes=tuple(weight.shape for weight in network.parameters()),
        activation_count=sum(value_counts),
        multiplication_count=counter.get_total_flops() // 2,
        patch_bytes=sum(byte_counts)
        + LIVE_GRADIENT_MAPS * max(byte_counts)
        + BYTES_PER_LOGIT * output_channels * math.prod(patch),
    )
