"""A readers-writer lock on a shared device. A trial that ran out of shared memory is retried exclusively."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_meta.utils.validation import StrictModel


class DeviceSlot(StrictModel):
    """Slot `index` of the `count` workers on one device."""

    lock_directory: Path = Path()
    index: int = 0
    count: int = 1

    @classmethod
    def for_worker(cls, worker_index: int, worker_count: int, device_count: int, lock_root: Path) -> DeviceSlot:
        """Workers are assigned to devices round-robin."""
        index, device = divmod(worker_index, device_count)
        count = len(range(device, worker_count, device_count))
        return cls(lock_directory=lock_root / str(device), index=index, count=count)

    @contextmanager
    def acquire(self, *, exclusive: bool, on_wait: Callable[[], None]) -> Iterator[None]:
        def acquire_lock(name: object) -> FileLock:
            lock = FileLock(self.lock_directory / str(name))
            while not lock.is_locked:
                on_wait()
                with suppress(Timeout):
                    lock.acquire(timeout=1)
            return lock

        with ExitStack() as stack:
            if self.count > 1:
                # An exclusive request holds this lock while it waits, so that no released slot is acquired again.
                queue_lock = acquire_lock("queue")
                try:
                    for index in range(self.count) if exclusive else [self.index]:
                        stack.callback(acquire_lock(index).release)
                finally:
                    queue_lock.release()
            yield
