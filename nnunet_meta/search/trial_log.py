"""Typed access to the trials of a search, which Optuna stores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, TypedDict

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from nnunet_meta.search.storage.base import SearchStore, TrialRow
from nnunet_meta.utils.filesystem import JsonDict

BASELINE = 0
"""The candidate index of nnU-Net's own recipe."""


class FailureCause(StrEnum):
    """Why a trial ended without a score. The values are stored, and must not change."""

    INTERRUPTED = "interrupted"
    SHARED_DEVICE_OOM = "out of memory beside other trainings"
    WORKER_DIED = "its worker died"
    HUNG = "it made no progress"
    OUT_OF_MEMORY = "out of memory"
    DIVERGED = "diverged"
    PARAMETER_LIMIT = "over the limit of --max-parameters"
    PREDICTION_TIME_LIMIT = "over the limit of --max-prediction-time"
    MEMORY_LIMIT = "over the limit of --gpu-memory-target"


# A trial is always retried after a transient failure, and a limited number of times after a worker failure.
TRANSIENT_FAILURES = {FailureCause.INTERRUPTED, FailureCause.SHARED_DEVICE_OOM}
WORKER_FAILURES = {FailureCause.WORKER_DIED, FailureCause.HUNG}
LIMIT_FAILURES = {
    "--max-parameters": FailureCause.PARAMETER_LIMIT,
    "--max-prediction-time": FailureCause.PREDICTION_TIME_LIMIT,
    "--gpu-memory-target": FailureCause.MEMORY_LIMIT,
}
_FAILURE_MESSAGES: dict[str, str] = {
    FailureCause.SHARED_DEVICE_OOM: "out of memory on a shared device",
    FailureCause.WORKER_DIED: "worker process died",
    FailureCause.HUNG: "heartbeat timeout",
}
# The keys of stored attributes that differ from the names of `TrialRecord`'s fields.
_STORED_KEYS = {
    "parameter_count": "parameters",
    "training_hash": "trains",
    "modeled_seconds": "modelled_seconds",
    "heartbeat_timeout_seconds": "patience",
    "heartbeat_count": "pulse",
    "has_checkpoint": "has_saved",
}


def format_failure(failure: str | None) -> str:
    return _FAILURE_MESSAGES.get(failure or "", failure or "unknown cause")


class TrialKey(NamedTuple):
    """A candidate, either on a rung or at full length on a fold. Each attempt at it is one trial."""

    candidate: int
    rung: int | None = None
    fold: int | None = None
    repeat: int = 0
    """The index of a final training's seed."""

    @property
    def is_confirmation(self) -> bool:
        return self.fold == 0 and self.repeat == 0


class TrialAttributes(TypedDict, total=False):
    """The fields of `TrialRecord` that a worker writes."""

    values: JsonDict
    params: JsonDict
    recipe: JsonDict
    parameter_count: int
    training_hash: str
    modeled_seconds: float
    heartbeat_timeout_seconds: float
    heartbeat_count: int
    has_checkpoint: bool
    dice: float
    patient_dice: dict[str, float]
    seconds: float
    setup_seconds: float
    pace: float
    skipped_steps: int


@dataclass(frozen=True)
class TrialRecord:
    """A snapshot of one trial. Fields that have not been written yet have their defaults."""

    number: int
    key: TrialKey
    state: TrialState
    value: float | None = None
    worker: str = ""
    """HOST-SUPERVISOR.INDEX"""
    failure: FailureCause | str | None = None
    """A plain string is the message of an unexpected error, or the reason for skipping a candidate."""

    values: JsonDict = field(default_factory=dict)
    """The recipe keys that the search chose. `params` has them in Optuna's encoding."""
    params: JsonDict = field(default_factory=dict)
    recipe: JsonDict | None = None
    parameter_count: int | None = None
    training_hash: str | None = None
    modeled_seconds: float | None = None

    heartbeat_timeout_seconds: float | None = None
    heartbeat_count: int = 0
    has_checkpoint: bool = False

    dice: float | None = None
    patient_dice: dict[str, float] = field(default_factory=dict)
    """Only for a member of a population."""
    seconds: float | None = None
    setup_seconds: float | None = None
    pace: float = 1
    """The ratio of measured to modeled training time."""
    skipped_steps: int = 0

    @classmethod
    def from_row(cls, row: TrialRow) -> TrialRecord:
        stored = {**row.attributes, **row.attributes.get("plan", {}), **row.attributes.get("result", {})}
        fields = {name: stored[key] for name, key in _KEYS_BY_FIELD.items() if key in stored}
        failure = None if row.state is TrialState.COMPLETE else stored.get("failure")
        failure = FailureCause(failure) if failure and failure in FailureCause else failure
        key = TrialKey(stored["candidate"], stored["rung"], stored["fold"], stored.get("repeat", 0))
        return cls(row.number, key, row.state, row.value, stored["worker"], failure, **fields)

    @property
    def is_complete(self) -> bool:
        return self.state is TrialState.COMPLETE

    @property
    def is_running(self) -> bool:
        return self.state is TrialState.RUNNING

    @property
    def supervisor_id(self) -> str:
        return self.worker.partition(".")[0]

    @property
    def host(self) -> str:
        return self.supervisor_id.rpartition("-")[0]

    @property
    def crashed_without_checkpoint(self) -> bool:
        """Whether the worker died or timed out before it wrote a checkpoint."""
        return self.failure in WORKER_FAILURES and not self.has_checkpoint

    @property
    def is_over_limit(self) -> bool:
        return self.failure in LIMIT_FAILURES.values()

    @property
    def score(self) -> float:
        assert self.value is not None
        return self.value


_KEYS_BY_FIELD = {name: _STORED_KEYS.get(name, name) for name in TrialAttributes.__annotations__}


class LeaseExpiredError(Exception):
    """A supervisor has closed the trial, so another worker may own its files."""


class TrialLog:
    """Each user attribute costs one write, so most are grouped under `plan` and `result`."""

    def __init__(self, store: SearchStore) -> None:
        self._store = store
        self._records: dict[int, TrialRecord] = {}

    @cached_property
    def study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        name, storage = self._store.study_name, self._store.storage
        with self._store.translate_errors():
            if name in optuna.get_all_study_names(storage):
                return optuna.load_study(study_name=name, storage=storage)
            return optuna.create_study(study_name=name, storage=storage, direction="maximize", load_if_exists=True)

    def read_records(self) -> list[TrialRecord]:
        self._records |= {row.number: TrialRecord.from_row(row) for row in self._store.read_changed_trials()}
        return list(self._records.values())

    def find_live_supervisors(self, records: Iterable[TrialRecord]) -> set[str]:
        """Consider the supervisors of running trials. Each holds the lock of its ID for as long as it lives."""
        return set(filter(self._store.is_locked, {record.supervisor_id for record in records if record.is_running}))

    def synchronize_study(self) -> int:
        """Create the study or update Optuna's replica of the journal, and return the study's ID."""
        with self._store.translate_errors():
            return self._store.storage.get_study_id_from_name(self.study.study_name)

    def start_trial(self, key: TrialKey, fixed_params: JsonDict, worker: str) -> optuna.Trial:
        """Create a running trial in one write. A kill between `enqueue_trial` and `ask` would leave an orphan."""
        # Format 1 has no `repeat`, so a first seed's trial keeps its keys.
        attributes = {name: value for name, value in key._asdict().items() if name != "repeat" or value}
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            user_attrs={**attributes, "worker": worker},
            system_attrs={"fixed_params": fixed_params},
        )
        with self._store.translate_errors():
            return optuna.Trial(self.study, self._store.storage.create_new_trial(self.synchronize_study(), template))

    def record_plan(self, number: int, attributes: TrialAttributes) -> None:
        self._write(number, {"plan": _to_stored_keys(attributes)})

    def record_progress(self, number: int, attributes: TrialAttributes) -> None:
        self._write(number, _to_stored_keys(attributes))

    def complete_trial(self, number: int, value: float, attributes: TrialAttributes) -> None:
        self._write(number, {"result": _to_stored_keys(attributes)}, TrialState.COMPLETE, [value])

    def fail_trial(self, number: int, failure: FailureCause | str, state: TrialState = TrialState.FAIL) -> None:
        # Samplers ignore a `blameless` trial, as its failure says nothing about its recipe.
        is_duplicate_or_invalid = state is TrialState.PRUNED and failure not in LIMIT_FAILURES.values()
        blameless = failure in TRANSIENT_FAILURES or is_duplicate_or_invalid
        self._write(number, {"failure": str(failure), "blameless": blameless}, state)

    def _write(
        self, number: int, user_attrs: JsonDict, state: TrialState | None = None, values: list[float] | None = None
    ) -> None:
        """Raise `LeaseExpiredError` if the trial has finished, as Optuna rejects every later write."""
        storage = self._store.storage
        try:
            with self._store.translate_errors():
                trial_id = storage.get_trial_id_from_study_id_trial_number(self.synchronize_study(), number)
                for key, value in user_attrs.items():
                    storage.set_trial_user_attr(trial_id, key, value)
                if state is not None:
                    storage.set_trial_state_values(trial_id, state, values)
        except UpdateFinishedTrialError:
            raise LeaseExpiredError from None


def _to_stored_keys(attributes: Mapping[str, object]) -> JsonDict:
    return {_KEYS_BY_FIELD[name]: value for name, value in attributes.items()}
