"""File reading with errors that name the file, and atomic writing."""

import json
import os
import tomllib
from collections.abc import Buffer, Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from nnunet_meta.exceptions import UserError
from nnunet_meta.outputs.staging import stage_file

JsonDict = dict[str, Any]

MIN_FREE_BYTES = 2**20


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_json(path: Path) -> Any:
    return _parse(path, json.loads, "JSON")


def read_optional_json(path: Path) -> Any:
    """Return an empty dictionary if `path` is not a file."""
    return read_json(path) if path.is_file() else {}


def read_toml(path: Path) -> JsonDict:
    return _parse(path, tomllib.loads, "TOML")


def _parse(path: Path, loads: Callable[[str], Any], format_name: str) -> Any:
    try:
        return loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid {format_name}: {error}.") from None


def write_durably(path: Path, content: Buffer) -> None:
    """Write atomically and sync, so that a power failure leaves either the old file or the new one."""
    with stage_file(path, durable=True) as staged:
        staged.write_bytes(content)


def write_json(path: Path, content: Any, *, durable: bool = False) -> None:
    with stage_file(path, durable=durable) as staged:
        staged.write_bytes((json.dumps(content, indent=2) + "\n").encode())


def check_disk_space(directory: Path) -> None:
    """Raise `OSError` if the disk is full or the quota is exceeded."""
    with TemporaryFile(dir=directory) as probe:
        probe.write(bytes(MIN_FREE_BYTES))
        probe.flush()
        os.fsync(probe.fileno())


def check_format_version(version: Any, max_version: int, source: object) -> None:
    if not isinstance(version, int) or version > max_version:
        raise UserError(
            f"{source} has format {version}, but this version reads up to {max_version}. Upgrade nnunet-meta."
        )
