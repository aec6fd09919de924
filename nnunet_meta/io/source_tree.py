"""A read-only directory tree in which archives appear as directories."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import IO

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.archive import ARCHIVE_SUFFIX, ArchiveMember, list_members
from nnunet_meta.io.errors import MAX_FILE_BYTES, collect_errors, wrap_decode_errors

MAX_ARCHIVE_DEPTH = 4


@dataclass(frozen=True, eq=False)
class SourceDirectory:
    path: Path
    parts: tuple[str, ...] = ()  # from the tree's root down, without archive suffixes
    members: dict[str, ArchiveMember] | None = None  # None outside an archive

    def list_files(self) -> list[SourceFile]:
        """Not cached, so that an index of directories does not hold every DICOM slice."""
        names = self.members if self.members is not None else _list_names(self.path, directories=False)
        return [SourceFile(self, name) for name in sorted(names)]


@dataclass(frozen=True, slots=True)
class SourceFile:
    directory: SourceDirectory
    name: str

    @classmethod
    def from_path(cls, path: Path) -> SourceFile:
        return cls(SourceDirectory(path.parent), path.name)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def path(self) -> Path:
        return self.directory.path / self.name

    @property
    def member(self) -> ArchiveMember | None:
        return None if self.directory.members is None else self.directory.members[self.name]

    @property
    def size(self) -> int:
        return self.member.size if self.member else self.path.stat().st_size

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return self.member.open() if self.member else self.path.open("rb")

    def check_size(self, max_bytes: int) -> None:
        if self.size > max_bytes:
            raise UserError(f"{self}: over the limit of {max_bytes // 10**6:,} MB for this file type")

    def read_bytes(self, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        with wrap_decode_errors(self, "complete"):
            self.check_size(max_bytes)
            with self.open() as stream:
                return stream.read()

    @contextmanager
    def open_as_path(self) -> Iterator[Path]:
        """Extracts an archive member with the files that share its stem, as `.mhd` needs its `.raw`."""
        if self.member is None:
            yield self.path
            return
        stem = self.name.rpartition(".")[0] or self.name
        with TemporaryDirectory() as scratch:
            for file in self.directory.list_files():
                if file == self or file.name.startswith(f"{stem}."):
                    file.check_size(MAX_FILE_BYTES)
                    with file.open() as stream, Path(scratch, file.name).open("wb") as copy:
                        shutil.copyfileobj(stream, copy)
            yield Path(scratch, self.name)


class SourceTree:
    def __init__(self, *roots: Path) -> None:
        self.roots = roots
        self.errors: list[str] = []  # unreadable directories and archives; converters append their own

    def iterate_directories(self) -> Iterator[SourceDirectory]:
        for root in self.roots:
            if root.is_dir():
                yield from self._walk_directory(SourceDirectory(root, (root.resolve().name,)), frozenset())
            elif ARCHIVE_SUFFIX.search(root.name):
                yield from self._walk_archive(SourceFile.from_path(root), depth=1)
            else:
                raise UserError(f"{root} is not a directory or a zip or tar archive. Extract it, or pass its parent.")

    def iterate_files(self) -> Iterator[SourceFile]:
        return (file for directory in self.iterate_directories() for file in directory.list_files())

    def build_not_found_error(self, expected: str, hint: str = "Pass the dataset's root directory.") -> UserError:
        return UserError("\n  ".join([f"{self.roots[0]} contains no {expected}. {hint}", *self.errors]))

    def _walk_directory(self, directory: SourceDirectory, ancestors: frozenset[Path]) -> Iterator[SourceDirectory]:
        # Symbolic links can form a cycle.
        if (real_path := directory.path.resolve()) in ancestors:
            return
        try:
            names = sorted(_list_names(directory.path, directories=True))
        except PermissionError as error:
            self.errors.append(f"{directory.path}: cannot be read ({error.strerror})")
            return
        yield from self._expand_archives(directory, depth=1)
        for name in names:
            child = SourceDirectory(directory.path / name, (*directory.parts, name))
            yield from self._walk_directory(child, ancestors | {real_path})

    def _expand_archives(self, directory: SourceDirectory, depth: int) -> Iterator[SourceDirectory]:
        yield directory
        for file in directory.list_files():
            if ARCHIVE_SUFFIX.search(file.name):
                yield from self._walk_archive(file, depth)

    def _walk_archive(self, archive: SourceFile, depth: int) -> Iterator[SourceDirectory]:
        contents = {}
        with collect_errors(self.errors):
            contents = _group_members(archive, depth)
        root_parts = (*archive.directory.parts, ARCHIVE_SUFFIX.sub("", archive.name))
        for parts, members in sorted(contents.items()):
            directory = SourceDirectory(archive.path.joinpath(*parts), root_parts + parts, members)
            yield from self._expand_archives(directory, depth + 1)


def get_unique_file(candidates: Sequence[SourceFile], description: object = "") -> SourceFile:
    """Accepts identical duplicates, as an archive is often kept beside its extracted directory."""
    if not candidates:
        raise UserError(f"{description}: the file is missing")
    for other in candidates[1:]:
        if other.read_bytes() != candidates[0].read_bytes():
            raise UserError(f"{candidates[0]} and {other}: two files for one case, with different content")
    return candidates[0]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _list_names(path: Path, *, directories: bool) -> list[str]:
    with os.scandir(path) as entries:
        return [entry.name for entry in entries if entry.is_dir() == directories and not _is_hidden(entry.name)]


def _group_members(archive: SourceFile, depth: int) -> dict[tuple[str, ...], dict[str, ArchiveMember]]:
    """The archive's files by directory."""
    if depth > MAX_ARCHIVE_DEPTH:
        raise UserError(f"{archive}: nested in more than {MAX_ARCHIVE_DEPTH} archives")
    with wrap_decode_errors(archive, "an archive"):
        members = list_members(archive.name, archive.open if archive.member else archive.path)
    contents: dict[tuple[str, ...], dict[str, ArchiveMember]] = {}
    for name, member in members.items():
        # A Windows path recognizes both separators, and drive letters.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise UserError(f"{archive}: member {name!r} points outside the archive")
        if any(map(_is_hidden, path.parts)):
            continue
        if member is None or name.endswith("\\"):
            contents.setdefault(path.parts, {})
        else:
            contents.setdefault(path.parts[:-1], {})[path.name] = member
    return contents
