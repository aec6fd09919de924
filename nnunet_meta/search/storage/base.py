"""The interface of a storage backend, and retries during an outage."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from optuna.storages import BaseStorage
from optuna.trial import TrialState

from nnunet_meta.exceptions import UserError
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.logging import logger

# Locks are held briefly, so only a frozen holder causes this timeout.
LOCK_TIMEOUT_SECONDS = 600
MAX_OUTAGE_SECONDS = 600
RETRY_INTERVAL_SECONDS = 1


class StorageUnavailableError(UserError):
    """The storage is unreachable, possibly only temporarily."""


class TrialRow(NamedTuple):
    number: int
    state: TrialState
    value: float | None
    attributes: JsonDict


class SearchStore(ABC):
    """Optuna writes the trials. Reading bypasses `get_all_trials`, which also decodes every parameter.

    A lock is released when its holder's process or machine dies, so liveness does not depend on clocks.
    """

    study_name: str

    @property
    @abstractmethod
    def storage(self) -> BaseStorage: ...

    @abstractmethod
    def read_changed_trials(self) -> list[TrialRow]:
        """Return the trials that may have changed since the last call, ordered by number."""

    @abstractmethod
    def lock(self, name: str) -> AbstractContextManager[object]: ...

    @abstractmethod
    def is_locked(self, name: str) -> bool: ...

    @abstractmethod
    def read_clock(self) -> float: ...

    @abstractmethod
    def write_clock(self, seconds: float) -> None: ...

    def upload_state(self, path: Path) -> None:  # noqa: B027
        """Offer a trial's weights to machines that do not share its directory."""

    def download_state(self, path: Path) -> None:  # noqa: B027
        """Write the uploaded file of this name to `path`, if there is one."""

    def delete_states_except(self, stems: Collection[str]) -> None:  # noqa: B027
        """Delete the uploaded files with any other stem."""

    def translate_errors(self) -> AbstractContextManager[None]:
        """Return a context in which an outage raises `StorageUnavailableError`."""
        return nullcontext()


def retry_on_outage[Result](operation: Callable[[], Result]) -> Result:
    """Call `operation`, which must be idempotent, until the storage is available."""
    deadline = None
    while True:
        try:
            return operation()
        except StorageUnavailableError as error:
            if deadline is None:
                deadline = time.monotonic() + MAX_OUTAGE_SECONDS
                logger.warning("%s Retrying for %s.", error, format_duration(MAX_OUTAGE_SECONDS))
            if time.monotonic() > deadline:
                raise
            time.sleep(RETRY_INTERVAL_SECONDS)
