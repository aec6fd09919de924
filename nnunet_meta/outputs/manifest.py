"""Records which command wrote each file of a directory. Images have no field of their own for that."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

MANIFEST_PATTERN = ".nnunet_meta_manifest.*.jsonl"


class ManifestEntry(NamedTuple):
    name: str
    """The path relative to the manifest's directory."""
    digest: str
    command: str
    provenance: dict[str, str]
    """Digests of what the file was computed from."""
    details: dict[str, Any] | None = None
    """Results that the file does not contain."""


class Manifest:
    """Append-only, and written before a file is moved into place, so a kill leaves every file with an entry."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entries: defaultdict[str, list[ManifestEntry]] = defaultdict(list)
        for path in directory.glob(MANIFEST_PATTERN):
            for line in path.read_bytes().splitlines():
                # A full disk can truncate a line. Its file was then never moved into place.
                with suppress(ValueError, TypeError):
                    entry = ManifestEntry(**json.loads(line))
                    self._entries[entry.name].append(entry)

    def has_name(self, path: Path) -> bool:
        return path.relative_to(self.directory).as_posix() in self._entries

    def find_entries(self, path: Path) -> list[ManifestEntry]:
        """The entries that match the current content of `path`."""
        if not self.has_name(path) or not path.exists():
            return []
        digest = hash_file(path)
        return [entry for entry in self._entries[path.relative_to(self.directory).as_posix()] if entry.digest == digest]


def record_outputs(
    command: str,
    source_directory: Path,
    output_directory: Path,
    *,
    paths: Iterable[Path] | None = None,
    provenance: dict[str, str] | None = None,
    details: dict[str, Any] | None = None,
    shard: int = 0,
) -> None:
    """Add `paths` (default: all below `source_directory`) to the manifest of `output_directory`.

    Appends are not atomic over NFS, so processes on different machines each need their own `shard`.
    """
    entries = [
        ManifestEntry(
            path.relative_to(source_directory).as_posix(), hash_file(path), command, provenance or {}, details
        )
        for path in sorted(source_directory.rglob("*") if paths is None else paths)
    ]
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / MANIFEST_PATTERN.replace("*", str(shard))).open("ab") as manifest:
        # The leading newline terminates a truncated line.
        manifest.write("".join(f"\n{json.dumps(entry._asdict())}" for entry in entries).encode())


def hash_file(path: Path) -> str:
    """The digest of a file's content. A directory has none."""
    if path.is_dir():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def hash_json(content: object) -> str:
    return xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
