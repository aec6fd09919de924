"""Predicates that recognize an output by its content, for `OutputGuard.is_own`."""

import json
from pathlib import Path

MAX_HEADER_BYTES = 2**16


def read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(MAX_HEADER_BYTES)


def has_csv_header(path: Path, *first_columns: str) -> bool:
    """Whether `path` starts with these columns and has further ones."""
    return read_header(path).startswith(f"{','.join(first_columns)},".encode())


def has_json_keys(path: Path, *keys: str) -> bool:
    if not read_header(path).startswith(b"{"):
        return False
    try:
        return json.loads(path.read_bytes()).keys() >= set(keys)
    except ValueError:
        return False


def is_written_before(path: Path, last_path: Path) -> bool:
    """`last_path` is the file that a command writes last, so a newer `path` was added or modified afterwards."""
    return path.stat().st_mtime_ns <= last_path.stat().st_mtime_ns
