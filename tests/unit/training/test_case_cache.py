from types import SimpleNamespace

import numpy as np
import pytest

from nnunet_meta.training.data import case_cache, memory_budget
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.data.memory_budget import MemoryBudget
from nnunet_meta.utils.memory import MemoryLimit, read_memory_limits

GIB = 2**30
V2_FILES = {"job/memory.max": "800", "job/memory.current": "500", "job/memory.stat": "active_file 30\ninactive_file 70"}
V1_FILES = {
    "memory/job/memory.limit_in_bytes": "800",
    "memory/job/memory.usage_in_bytes": "500",
    "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", V2_FILES | {"job/step/memory.max": "max"}, [(800, 400)]),
        ("0::/job", V2_FILES | {"job/memory.high": "600"}, [(800, 400), (600, 200)]),
        ("3:cpu:/other\n2:memory:/job", V1_FILES, [(800, 400)]),
        ("0::/other", V2_FILES, []),
    ],
)
def test_read_memory_limits_includes_control_groups(tmp_path, membership, files, expected):
    meminfo = "MemTotal:   4 kB\nMemFree:  1 kB\nMemAvailable:   2 kB"
    for name, text in {"self/cgroup": membership, "meminfo": meminfo, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(read_memory_limits(tmp_path, tmp_path)) == [(4096, 2048), *expected]


@pytest.mark.parametrize(
    ("total_gib", "worker_count", "expected_gib"), [(128, 1, 63), (128, 4, 63), (20, 2, 7), (12, 1, 2), (5, 1, 1)]
)
def test_memory_budgets_share_spare_memory_of_cgroup(monkeypatch, total_gib, worker_count, expected_gib):
    budgets, case_bytes, cached_bytes = [MemoryBudget() for _ in range(worker_count)], GIB // 4, 0

    def read_limits():
        return [MemoryLimit(total * GIB, (total - 1) * GIB - cached_bytes) for total in (1024, total_gib)]

    monkeypatch.setattr(memory_budget, "read_memory_limits", read_limits)
    for budget in budgets * 1000:
        cached_bytes += case_bytes * budget.try_reserve(case_bytes)
    assert cached_bytes == expected_gib * GIB


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """A case's name is its size in bytes, and 1000 bytes fit."""
    monkeypatch.setattr(memory_budget, "get_spare_bytes", lambda cached_bytes: 1000 - cached_bytes)
    monkeypatch.setattr(case_cache, "open_preprocessed_dataset", lambda *_: None)
    monkeypatch.setattr(
        case_cache, "load_preprocessed_case", lambda _, name: (np.zeros(int(name), np.uint8), np.zeros(0), None, {})
    )
    return CaseCache(tmp_path / "first")


def test_oversized_case_does_not_end_caching(cache):
    cache.preload_cases(names := ["300", "5000", "400", "500", "200"])
    assert list(filter(cache.is_cached, names)) == ["300", "400", "200"]


def test_preprocessings_share_one_budget(cache):
    cache.preload_cases(["700"])
    (sibling := cache.get_cache_for_identifier("second")).preload_cases(names := ["600", "300"])
    assert list(filter(sibling.is_cached, names)) == ["300"]


def test_continue_preloading_takes_a_tenth_of_wall_time(cache, monkeypatch):
    clock, load_case = SimpleNamespace(seconds=0), case_cache.load_preprocessed_case

    def load_slowly(*arguments):
        clock.seconds += 1
        return load_case(*arguments)

    monkeypatch.setattr(case_cache, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(case_cache, "load_preprocessed_case", load_slowly)
    cache.preload_cases(names := list(map(str, range(23))))
    assert sum(map(cache.is_cached, names)) == clock.seconds == 3
    for _ in range(1000):
        clock.seconds += 1
        cache.continue_preloading()
        if cache.is_cached(names[-1]):
            break
    assert clock.seconds == 3 + 30 + 1 + 10 * 19
