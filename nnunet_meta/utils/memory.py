"""The host memory that is available to this process."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nnunet_meta.utils.parallel import list_cgroup_directories

# Reading the limits takes as long as filling an array of a few megabytes.
MIN_CHECKED_BYTES = 2**26
# (limit file, usage file, prefix of the counters in memory.stat), for cgroup v2 and then v1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


class MemoryLimit(NamedTuple):
    total_bytes: int
    available_bytes: int


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+):? +(\d+)", path.read_text())}


def read_memory_limits(proc: Path = Path("/proc"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[MemoryLimit]:
    """Yield the limits of the machine and of each cgroup of this process. There are none outside Linux."""
    with suppress(OSError):
        counters = _read_counters(proc / "meminfo")
        yield MemoryLimit(1024 * counters["MemTotal"], 1024 * counters["MemAvailable"])
    for directory in list_cgroup_directories("memory", proc / "self" / "cgroup", root):
        for limit_name, usage_name, prefix in _CGROUP_FILES:
            # Without a limit, the file is missing or holds "max".
            with suppress(OSError, ValueError):
                limit, usage = (int((directory / name).read_text()) for name in (limit_name, usage_name))
                counters = _read_counters(directory / "memory.stat")
                page_cache = sum(counters.get(f"{prefix}{state}_file", 0) for state in ("active", "inactive"))
                yield MemoryLimit(limit, limit - usage + page_cache)


def check_memory(byte_count: int) -> None:
    """Raise `MemoryError` if `byte_count` is not available. Linux would grant it, and kill the process silently."""
    if byte_count >= MIN_CHECKED_BYTES:
        available_bytes = min((limit.available_bytes for limit in read_memory_limits()), default=byte_count)
        if byte_count > available_bytes:
            raise MemoryError(f"{byte_count / 1e6:.0f} MB are needed, and {available_bytes / 1e6:.0f} MB are available")
