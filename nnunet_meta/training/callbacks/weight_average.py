"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nnunet_meta.training.callbacks.base import Callback


class WeightAverage(Callback):
    """Averaging acts like a cool-down. Without it, a comparison in mid-training would favor low learning rates."""

    def __init__(self, network: nn.Module, time_constant_steps: float) -> None:
        tensors = (*network.parameters(), *network.buffers())
        self._weights: list[Tensor] = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        self._averages = [tensor.clone() for tensor in self._weights]
        self._rate = 1 / max(1, time_constant_steps)

    def on_progress(self) -> None:
        torch._foreach_lerp_(self._averages, self._weights, self._rate)

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Give the network the averaged weights, and restore its own afterwards."""
        originals = [tensor.clone() for tensor in self._weights]
        torch._foreach_copy_(self._weights, self._averages)
        try:
            yield
        finally:
            torch._foreach_copy_(self._weights, originals)
