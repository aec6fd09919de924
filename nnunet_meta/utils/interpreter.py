"""Times and shortens the interpreter's start and exit, which dominate a short command once torch is imported."""

import atexit
import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nnunet_meta.utils.environment import override_environment

HUGE_PAGES_VARIABLE = "THP_MEM_ALLOC_ENABLE"

_command_start_time: ContextVar[float | None] = ContextVar("command_start_time", default=None)


@contextmanager
def record_command_start() -> Iterator[None]:
    """Lets a budget include the imports within the block. Of nested blocks, the outermost counts."""
    with _command_start_time.set(_command_start_time.get() or time.monotonic()):
        yield


def pop_command_start() -> float:
    """Return the monotonic time at which the command started. A second budget of the same command starts now."""
    start_time = _command_start_time.get() or time.monotonic()
    _command_start_time.set(None)
    return start_time


@contextmanager
def accelerate_torch_import() -> Iterator[None]:
    """Does nothing if torch is already imported, or garbage collection is disabled."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    # The imports create many long-lived objects, which each collection would traverse again.
    gc.disable()
    try:
        # torch reads this once. Without it, each large tensor is faulted in by pages of 4 kB.
        with override_environment(**{HUGE_PAGES_VARIABLE: os.environ.get(HUGE_PAGES_VARIABLE, 1)}):
            yield
    finally:
        gc.freeze()
        gc.enable()


def skip_gc_at_exit() -> None:
    """The final garbage collections would traverse all of torch's objects, which takes seconds."""
    atexit.register(_freeze_heap)


def _freeze_heap() -> None:
    gc.freeze()
    # Some libraries would then report the uncollected objects as leaks.
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
