"""Staged writes: an output is written under a hidden name on its own file system, and then renamed."""

import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest


@contextmanager
def stage_file(path: Path, *, durable: bool = False, keep_name: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Concurrent writers are safe.

    With `durable`, the file is synced first, so a power failure leaves either the old file or the new one.
    `keep_name` is for third-party writers: the path has the name of `path`, and the block may leave it unwritten.
    """
    # Not the process ID, which a process on another machine may have too.
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    staged = temporary / path.name if keep_name else temporary
    staged.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staged
        if keep_name and not staged.exists():
            return
        if durable:
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
        staged.replace(path)
    finally:
        _remove_entry(temporary)


def remove_staged_files(prefix: Path) -> None:
    """Delete the `.NAME*.tmp` entries that killed writers left for the paths that start with `prefix`."""
    for staged in prefix.parent.glob(f".{glob.escape(prefix.name)}*.tmp"):
        _remove_entry(staged)


def _remove_entry(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def commit_entries(staged: Iterable[Path], directory: Path, is_last: Callable[[str], bool] = lambda _: False) -> None:
    """Move `staged` to `directory`. The names for which `is_last` holds mark completion, so they move last."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in sorted(staged, key=lambda path: is_last(path.name)):
        path.replace(directory / path.name)


@contextmanager
def stage_files(last_path: Path) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, its files move to `last_path.parent`, `last_path` last.

    The parent is created only then.
    """
    with create_scratch_directory(last_path) as scratch:
        yield scratch
        commit_entries(scratch.iterdir(), last_path.parent, lambda name: name == last_path.name)


@contextmanager
def stage_directory(directory: Path, replaced: Sequence[Path]) -> Iterator[Path]:
    """Yield an empty directory. If the block succeeds, it becomes `directory` and `replaced` are deleted."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(directory) as scratch:
        staged = scratch / "new"
        staged.mkdir()
        yield staged
        for old in replaced:
            old.rename(scratch / f"old-{old.name}")
        staged.rename(directory)


@contextmanager
def create_scratch_directory(target: Path) -> Iterator[Path]:
    """Yield an empty hidden directory in the nearest existing parent of `target`, and delete it afterwards.

    Patient data goes here and never to the system's temporary directory, where a killed process would leave it.
    The next call with the same `target` deletes such leftovers, so concurrent callers need distinct targets or a lock.
    """
    root, *earlier_roots = _list_scratch_roots(target)
    for earlier_root in earlier_roots:
        shutil.rmtree(earlier_root, ignore_errors=True)
    # The name is unique, so a process that still runs cannot write into its successor's directory.
    scratch = root / uuid.uuid4().hex[:8]
    scratch.mkdir(parents=True)
    try:
        for abandoned in set(root.iterdir()) - {scratch}:
            # Renamed first, so that such a process fails and does not commit a partly deleted directory.
            shutil.rmtree(abandoned.rename(scratch / abandoned.name))
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            root.rmdir()


def remove_scratch_directories(target: Path) -> None:
    shutil.rmtree(_list_scratch_roots(target)[0], ignore_errors=True)


def _list_scratch_roots(target: Path) -> list[Path]:
    """One for each existing parent, the nearest first. An earlier call may have found fewer parents."""
    target = target.absolute()
    parents = filter(Path.exists, target.parents)
    return [parent / f".staging-{xxh3_64_hexdigest(bytes(target.relative_to(parent)))}" for parent in parents]


@contextmanager
def redirect_temporary_files(target: Path) -> Iterator[None]:
    """Within the block, `tempfile` uses `create_scratch_directory(target)` in all threads."""
    previous = tempfile.tempdir
    with create_scratch_directory(target) as scratch:
        tempfile.tempdir = str(scratch)
        try:
            yield
        finally:
            tempfile.tempdir = previous
