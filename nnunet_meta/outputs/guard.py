"""The check that every command applies to its outputs before it starts work."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.outputs.manifest import MANIFEST_PATTERN, Manifest

REFERENCE_DIRECTORY_NAMES = ("labelsTr", "labelsTs", "gt_segmentations")


@dataclass(frozen=True)
class OutputGuard:
    """A command replaces only what that command wrote, only with `--overwrite`, and never one of its inputs.

    Args:
        command: The subcommand, as in `fuse apply`.
        inputs: The files and directories that it reads. Values that name no existing path are ignored.
        overwrite: Whether its own earlier outputs may be replaced.
        is_own: Recognizes an output that has no manifest entry.
        option: The option that selects the output, for error messages.
    """

    command: str
    inputs: Sequence[Path | str | None]
    overwrite: bool
    is_own: Callable[[Path], bool] = lambda _: False
    option: str = "-o"

    def check_file(self, path: Path) -> None:
        self._check_files(path.parent, [path])

    def check_directory(self, directory: Path, names: Iterable[str]) -> None:
        """For a directory in which the command writes the files `names`, and leaves all others."""
        self._check_is_directory(directory)
        self._check_files(directory, [directory / name for name in names])

    def check_replaced_directory(self, directory: Path) -> None:
        """For a directory that the command deletes with all of its content."""
        self._check_is_directory(directory)
        self._check_ownership(directory, [path for path in directory.rglob("*") if not path.match(MANIFEST_PATTERN)])

    def check_is_not_input(self, path: Path) -> None:
        if path.exists() and (source := self._inputs_by_inode.get(_get_inode(path))):
            relation = "is" if path.samefile(source) else "contains"
            raise UserError(f"The output {path} {relation} the input {source}. Choose another {self.option}.")

    @cached_property
    def _inputs_by_inode(self) -> dict[tuple[int, int], Path]:
        """Each input and its parents. Inodes also match through links and on case-insensitive file systems."""
        # `Path.expanduser` would raise on a `--groups` pattern that starts with a tilde.
        paths = [Path(os.path.expanduser(value)) for value in self.inputs if value]  # noqa: PTH111
        sources = {path.resolve(): path for path in paths if path.exists()}
        parents = {parent: source for resolved, source in sources.items() for parent in resolved.parents}
        return {_get_inode(path): source for path, source in (parents | sources).items()}

    def _check_is_directory(self, directory: Path) -> None:
        self.check_is_not_input(directory)
        if directory.exists() and not directory.is_dir():
            raise UserError(f"{directory} is a file. Pass a directory with {self.option}.")
        self._check_is_writable(directory)

    def _check_is_writable(self, directory: Path) -> None:
        existing = next(filter(Path.exists, [directory, *directory.absolute().parents]))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"Cannot write to {directory}: {existing} is not a writable directory.")
        # Even a new file there would be read as a reference mask.
        for path in (directory.absolute(), directory.resolve()):
            if path.name in REFERENCE_DIRECTORY_NAMES and (path.parent / "dataset.json").is_file():
                raise UserError(f"{directory} is for a dataset's reference masks. Choose another {self.option}.")

    def _check_files(self, directory: Path, paths: Sequence[Path]) -> None:
        existing = [path for path in paths if path.exists(follow_symlinks=False)]
        for path in existing:
            if path.is_dir():
                raise UserError(f"{path} is a directory. Pass a file name with {self.option}.")
            self.check_is_not_input(path)
        self._check_is_writable(directory)
        self._check_ownership(directory, existing)

    def _check_ownership(self, directory: Path, existing: Sequence[Path]) -> None:
        if not existing:
            return
        manifest = Manifest(directory)

        def is_replaceable(path: Path) -> bool:
            if path.is_symlink():
                return False
            if manifest.has_name(path):
                return any(entry.command == self.command for entry in manifest.find_entries(path))
            return self.is_own(path)

        def format_names(paths: Iterable[Path]) -> str:
            return format_truncated_list((str(path.relative_to(directory)) for path in paths), 3)

        if foreign := [path for path in existing if not is_replaceable(path)]:
            raise UserError(
                f"{directory.absolute()} contains {format_names(foreign)}, which 'nnunet-meta {self.command}' did not "
                "write, or cannot verify as unchanged. Such files are never replaced. "
                f"Move them, or choose another {self.option}."
            )
        if not self.overwrite:
            raise UserError(
                f"{directory.absolute()} already contains {format_names(existing)}. "
                f"Choose another {self.option}, or add --overwrite."
            )


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
