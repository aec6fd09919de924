"""Connects a training to the process that supervises it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from nnunet_meta.training.callbacks.base import Callback


class TrainingInterruptedError(Exception):
    """The training stopped on request, and can be resumed."""


class TrainingMonitor(Protocol):
    """Its methods may raise to abort the training before it writes a checkpoint."""

    @property
    def should_stop(self) -> Callable[[], bool]: ...

    def send_heartbeat(self) -> None: ...

    def record_checkpoint(self) -> None: ...


@dataclass
class Heartbeat(Callback):
    monitor: TrainingMonitor

    def on_progress(self) -> None:
        self.monitor.send_heartbeat()

    def on_progress_saved(self) -> None:
        self.monitor.record_checkpoint()

    def should_interrupt(self) -> bool:
        return self.monitor.should_stop()
