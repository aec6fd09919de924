"""The number of cores available to this process, and a thread pool of that size."""

import math
import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from tqdm import tqdm

# nnU-Net's default process count. Each thread holds one case in memory.
MAX_THREAD_COUNT = 8


def count_usable_cores() -> int:
    """Respect a cluster's affinity mask and a container's CPU quota, which `os.cpu_count()` ignores."""
    return max(1, int(min(os.process_cpu_count() or 1, read_cpu_quota())))


@cache
def read_cpu_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    return min(_iterate_cpu_quotas(membership, root), default=math.inf)


def list_cgroup_directories(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    """Yield the directories of this process's control group and its ancestors. cgroup v2 names no controller."""
    for line in membership.read_text().splitlines() if membership.is_file() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group_path = Path(group.lstrip("/"))
            yield from (root / controllers / level for level in (group_path, *group_path.parents))


def _iterate_cpu_quotas(membership: Path, root: Path) -> Iterator[float]:
    for directory in list_cgroup_directories("cpu", membership, root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError):
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                if quota.isdecimal():
                    yield int(quota) / int(period)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Collection[Item], unit: str
) -> list[Result]:
    """The first exception cancels the remaining items. A progress bar is shown if stderr is a terminal."""
    with ThreadPoolExecutor(min(MAX_THREAD_COUNT, count_usable_cores())) as pool:
        return list(tqdm(pool.map(function, items), total=len(items), unit=unit, disable=None, leave=False))
