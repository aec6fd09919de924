"""The host memory budget of a cache.

The limit follows the memory that is still available, so workers and unrelated processes share it without coordination.
"""

from nnunet_meta.utils.memory import read_memory_limits

# Caches leave half of the memory, and at least this much, to trainings and predictions.
MIN_RESERVE_BYTES = 12 * 2**30
# Regardless of the reserve, a cache may hold this much, or a quarter of the available memory if that is less.
BASE_CACHE_BYTES = 2 * 2**30
MEASUREMENT_INTERVAL_BYTES = 64 * 2**20


def get_spare_bytes(cached_bytes: int) -> int:
    """Return the number of bytes that a cache of `cached_bytes` may add."""
    spare_bytes = (
        max(
            available - max(total // 2, MIN_RESERVE_BYTES),
            min(BASE_CACHE_BYTES, (available + cached_bytes) // 4) - cached_bytes,
        )
        for total, available in read_memory_limits()
    )
    return min(spare_bytes, default=BASE_CACHE_BYTES - cached_bytes)


class MemoryBudget:
    """Counts the bytes of one cache, which never evicts."""

    def __init__(self) -> None:
        self._cached_bytes = self._granted_bytes = 0

    def try_reserve(self, byte_count: int) -> bool:
        if byte_count > self._granted_bytes:
            grant_limit = max(byte_count, MEASUREMENT_INTERVAL_BYTES)
            self._granted_bytes = min(get_spare_bytes(self._cached_bytes), grant_limit)
        if byte_count > self._granted_bytes:
            return False
        self._granted_bytes -= byte_count
        self._cached_bytes += byte_count
        return True
