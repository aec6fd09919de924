"""Timing, interleaving and resumable raw results for all benchmarks."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from nnunet_meta.data.dataset import DIRECTORY_VARIABLES
from nnunet_meta.utils.environment import override_environment

type Row = dict[str, Any]

SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
# A child's peak memory starts at its parent's, so a small process launches the command.
_PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def _serialize_row(row: Row) -> str:
    return json.dumps(row, default=lambda value: str(value) if isinstance(value, Path) else value.tolist())


class Harness:
    """Records each measurement as a row of JSON, and skips those that `path` already contains.

    A `key` identifies a measurement, so it must contain every option that affects the result.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.rows: list[Row] = []
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.rows = list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []

    def find_row(self, key: Row) -> Row | None:
        items = json.loads(_serialize_row(key)).items()
        return next((row for row in self.rows if items <= row.items()), None)

    def _append_row(self, key: Row, values: Row) -> Row:
        line = _serialize_row(values | key)
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
        self.rows.append(json.loads(line))
        return self.rows[-1]

    def measure(self, key: Row, function: Callable[[], Row]) -> Row:
        return self.find_row(key) or self._append_row(key, function())

    def measure_in_processes(
        self, jobs: Iterable[tuple[Row, Callable[[], Row]]], worker_count: int, **pool_options: Any
    ) -> list[Row]:
        """A job's exception is raised only after the other jobs' rows are stored."""
        jobs = list(jobs)
        with ProcessPoolExecutor(worker_count, get_context("spawn"), **pool_options) as pool:
            keys = {pool.submit(function): key for key, function in jobs if not self.find_row(key)}
            for future in as_completed(keys):
                if not future.exception():
                    self._append_row(keys[future], future.result())
        if errors := [error for future in keys if (error := future.exception())]:
            raise BaseExceptionGroup(f"{len(errors)} of {len(jobs)} measurements failed", errors)
        return [self.find_row(key) for key, _ in jobs]

    def measure_interleaved(
        self, key: Row, sides: Mapping[str, Callable[[], Any]], round_count: int
    ) -> dict[str, list[Any]]:
        """Each round calls every side once, so that drift in the machine's speed affects all sides equally."""

        def run_round() -> Row:
            return {"values": [function() for function in sides.values()]}

        rows = [self.measure(key | {"sides": list(sides), "round": index}, run_round) for index in range(round_count)]
        return {name: [row["values"][index] for row in rows] for index, name in enumerate(sides)}

    def time_interleaved(
        self, key: Row, sides: Mapping[str, Callable[[], object]], round_count: int
    ) -> dict[str, float]:
        """Return each side's median wall time in seconds."""
        timers = {name: partial(time_call, function) for name, function in sides.items()}
        return {name: median(seconds) for name, seconds in self.measure_interleaved(key, timers, round_count).items()}


class Usage(NamedTuple):
    seconds: float
    peak_megabytes: int
    """Of the command's largest process."""


def time_call(function: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    function()
    return clock() - start


def _resolve_program(program: object) -> str:
    return shutil.which(str(program), path=SEARCH_PATH) or str(program)


def run_command(program: object, *arguments: object, environment: Mapping[str, str] | None = None) -> str:
    """Return its standard output. `environment` is added to this process's."""
    command = [_resolve_program(program), *map(str, arguments)]
    process = subprocess.run(command, env={**os.environ, **(environment or {})}, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command} exited with code {process.returncode}:\n{process.stderr}")
    return process.stdout


def time_command(*arguments: object, environment: Mapping[str, str] | None = None) -> float:
    return time_call(partial(run_command, *arguments, environment=environment))


def measure_command(program: object, *arguments: object, environment: Mapping[str, str] | None = None) -> Usage:
    launcher, start = (sys.executable, "-c", _PEAK_MEMORY_SCRIPT), time.perf_counter()
    peak_kilobytes = int(run_command(*launcher, _resolve_program(program), *arguments, environment=environment))
    return Usage(time.perf_counter() - start, peak_kilobytes // 1024)


@contextmanager
def use_temporary_directories() -> Iterator[Path]:
    """Point nnU-Net's directory variables below a temporary directory, and yield it."""
    with TemporaryDirectory() as root, override_environment(**{name: Path(root, name) for name in DIRECTORY_VARIABLES}):
        yield Path(root)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_timings(title: str, seconds: Mapping[str, float]) -> None:
    """Print each side's time, and its ratio to the first side's."""
    first = next(iter(seconds.values()))
    cells = (f"{name} {value:.3g} s ({value / first:.1f}x)" for name, value in seconds.items())
    print(f"{title}:", ", ".join(cells), flush=True)
