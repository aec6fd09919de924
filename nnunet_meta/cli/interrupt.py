"""Bounds the time from Ctrl-C to the exit. Python raises `KeyboardInterrupt` only once a native call has returned."""

import atexit
import os
import signal
import sys
import threading
import time

INTERRUPTED_EXIT_CODE = 130
CLEANUP_TIMEOUT_SECONDS = 2

_has_printed_message = threading.Event()


def print_stop_message(advice: str = "") -> None:
    if not _has_printed_message.is_set():
        _has_printed_message.set()
        print(f"\nStopped. {advice or 'The same command resumes.'}", file=sys.stderr, flush=True)


def start_interrupt_watchdog() -> None:
    """Exit without cleanup if it takes too long. All outputs are staged, so that is as safe as a kill."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)
    threading.Thread(target=_exit_after_interrupt, args=[read_end], daemon=True).start()
    atexit.register(_skip_finalization_if_stopped)


def _skip_finalization_if_stopped() -> None:
    """Unloading torch takes seconds on a busy machine, and the watchdog thread no longer runs then."""
    if _has_printed_message.is_set():
        sys.stdout.flush()
        os._exit(INTERRUPTED_EXIT_CODE)


def _exit_after_interrupt(signal_pipe: int) -> None:
    while signal.SIGINT not in os.read(signal_pipe, 1):
        pass
    time.sleep(CLEANUP_TIMEOUT_SECONDS)
    try:
        print_stop_message()
        # Search workers exit with their supervisor, but nnU-Net's process pools do not.
        for child in sys.modules["multiprocessing"].active_children() if "multiprocessing" in sys.modules else ():
            child.kill()
    finally:
        os._exit(INTERRUPTED_EXIT_CODE)
