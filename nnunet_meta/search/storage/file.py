"""Storage in the search directory: Optuna's journal file, and file locks."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.storages.journal._storage import JournalOperation
from optuna.trial import TrialState

from nnunet_meta.exceptions import UserError
from nnunet_meta.search.storage.base import LOCK_TIMEOUT_SECONDS, SearchStore, TrialRow
from nnunet_meta.utils.filesystem import read_json, write_json

LOCK_POLL_SECONDS = 0.01
MOUNTS_FILE = Path("/proc/self/mounts")
# Lustre and NFS mount options under which a lock is invisible to other machines.
LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}


class FileStore(SearchStore):
    study_name = "search"

    def __init__(self, directory: Path) -> None:
        self._lock_directory, self._clock_file = directory / "locks", directory / "clock.json"
        self._journal_file = directory / "journal.log"
        self._rows: list[TrialRow] = []
        self._lines_read = 0

    @cached_property
    def _backend(self) -> JournalFileBackend:
        lock = _JournalRepairLock(self._create_lock("journal"), self._journal_file)
        return JournalFileBackend(str(self._journal_file), lock_obj=lock)  # type: ignore[arg-type]

    @cached_property
    def storage(self) -> BaseStorage:
        return JournalStorage(self._backend)

    def read_changed_trials(self) -> list[TrialRow]:
        rows, changed = self._rows, set()
        for line in self._backend.read_logs(self._lines_read):
            self._lines_read += 1
            # With one study in a journal, a trial's ID is its number.
            match line["op_code"], line.get("trial_id", len(rows)):
                case JournalOperation.CREATE_TRIAL, number:
                    rows.append(TrialRow(number, TrialState(line["state"]), line["value"], line["user_attrs"]))
                case JournalOperation.SET_TRIAL_USER_ATTR, number if not rows[number].state.is_finished():
                    rows[number].attributes.update(line["user_attr"])
                case JournalOperation.SET_TRIAL_STATE_VALUES, number if not rows[number].state.is_finished():
                    value = (line["values"] or [None])[0]
                    rows[number] = rows[number]._replace(state=TrialState(line["state"]), value=value)
                case _:
                    continue
            changed.add(number)
        return [rows[number] for number in sorted(changed)]

    def _create_lock(self, name: str) -> FileLock:
        return FileLock(self._lock_directory / name, timeout=LOCK_TIMEOUT_SECONDS, poll_interval=LOCK_POLL_SECONDS)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        with self._create_lock(name):
            yield

    def is_locked(self, name: str) -> bool:
        try:
            with self._create_lock(name).acquire(blocking=False):
                return False
        except Timeout:
            return True

    def read_clock(self) -> float:
        return read_json(self._clock_file)["seconds"] if self._clock_file.is_file() else 0.0

    def write_clock(self, seconds: float) -> None:
        write_json(self._clock_file, {"seconds": seconds})


class _JournalRepairLock:
    """Replaces Optuna's lock, which outlives a killed holder. It also truncates a partially written last line."""

    def __init__(self, lock: FileLock, journal_file: Path) -> None:
        self._lock, self._journal_file = lock, journal_file

    def acquire(self) -> bool:
        self._lock.acquire()
        with self._journal_file.open("r+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._lock.release()


def get_host_name() -> str:
    return re.sub(r"[^\w-]", "", socket.gethostname().partition(".")[0])


def check_locks_are_shared(directory: Path) -> None:
    mounts = map(str.split, MOUNTS_FILE.read_text(errors="replace").splitlines() if MOUNTS_FILE.is_file() else [])
    parents = {path: options for _, path, _, options, *_ in mounts if directory.resolve().is_relative_to(path)}
    if parents and (local_options := LOCAL_LOCK_OPTIONS.intersection(parents[max(parents, key=len)].split(","))):
        raise UserError(
            f"{directory} is mounted with {min(local_options)}, so its locks do not reach other machines. "
            "Keep the search on one machine, or start it with --storage postgresql://USER@HOST/DATABASE."
        )
