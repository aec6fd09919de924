"""Captures a training step as a CUDA graph, and replays it.

The step of a small network is hundreds of short kernels, which take longer to launch from Python than to run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from nnunet_meta.utils.logging import logger

# These steps compile, autotune cuDNN and allocate the optimizer state, none of which can be captured.
WARMUP_STEP_COUNT = 3


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


class CudaGraphStep:
    """Calls `step`, and later replays it. The learning rate may change between calls, but the input shapes must not.

    If `step` cannot be captured, as when it synchronizes with the host, every call runs it eagerly.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler | None) -> None:
        self._optimizer, self._scaler, self._call_count = optimizer, scaler, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_inputs: list[Tensor] = []
        self._stream = _get_capture_stream(torch.cuda.current_device())

    def __call__(self, step: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        self._call_count += 1
        # The warm-up uses these tensors too. With others, a compiled loss could recompile during the capture.
        self._static_inputs = self._static_inputs or [tensor.clone() for tensor in inputs]
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        if self._call_count <= WARMUP_STEP_COUNT:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                output = step(*self._static_inputs)
            self._stream.synchronize()
            return output
        # A graph has a private memory pool, so validation needs free memory in addition to it.
        if self._call_count == WARMUP_STEP_COUNT + 1 and torch.cuda.memory_reserved() < torch.cuda.mem_get_info()[0]:
            self._capture_step(step)
        if self._graph is None:
            return step(*self._static_inputs)
        for learning_rate, group in zip(self._learning_rates, self._optimizer.param_groups, strict=True):
            learning_rate.fill_(group["lr"])
        self._graph.replay()
        return self._static_output.clone()

    def _capture_step(self, step: Callable[..., Tensor]) -> None:
        self._learning_rates = [torch.zeros((), device=self._stream.device) for _ in self._optimizer.param_groups]
        graph = torch.cuda.CUDAGraph()
        try:
            with self._use_device_learning_rates(), self._capture_graph(graph):
                self._static_output = step(*self._static_inputs)
            self._graph = graph
        except RuntimeError as error:
            logger.warning("The training step cannot be captured as a CUDA graph, so it runs without one: %s", error)
        if self._graph is None:
            self._reset_after_failure()

    @contextmanager
    def _capture_graph(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        # After a failure, `graph` does not restore the current stream. The loader's threads pin memory meanwhile.
        with torch.cuda.stream(self._stream), torch.cuda.graph(graph, None, self._stream, "thread_local"):
            yield

    def _reset_after_failure(self) -> None:
        """A capture runs no kernel, so only state on the host has changed."""
        self._optimizer.zero_grad()
        # Only a successful capture takes the random generator out of capture mode.
        with self._capture_graph(torch.cuda.CUDAGraph()):
            self._learning_rates[0].zero_()
        if self._scaler:
            self._scaler.update(self._scaler.get_scale())

    @contextmanager
    def _use_device_learning_rates(self) -> Iterator[None]:
        """Only during the capture, so that schedules, logs and checkpoints see float learning rates."""
        groups = self._optimizer.param_groups
        self._optimizer.param_groups = [
            group | {"lr": learning_rate, "capturable": True}
            for group, learning_rate in zip(groups, self._learning_rates, strict=True)
        ]
        try:
            yield
        finally:
            self._optimizer.param_groups = groups
