"""The stored state of a search. This module does not import torch."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import SearchName, format_seed_name
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.search.config import SearchConfig, Stage
from nnunet_meta.search.population.leaders import DEFAULT_CANDIDATE, find_parent, select_leader
from nnunet_meta.search.ranking import get_confirmation_trials, get_incumbent, rank_rung
from nnunet_meta.search.retries import select_pending_trial
from nnunet_meta.search.storage.base import SearchStore
from nnunet_meta.search.storage.file import FileStore
from nnunet_meta.search.trial_log import BASELINE, TrialKey, TrialLog, TrialRecord
from nnunet_meta.utils.database_url import strip_password
from nnunet_meta.utils.filesystem import JsonDict, read_json
from nnunet_meta.utils.validation import StrictModel

if TYPE_CHECKING:
    from nnunet_meta.search.storage.postgresql import PostgresStore


class Confirmation(StrictModel):
    """The two final trainings on fold 0, planned once when the rungs end. Stored as `confirmation.json`."""

    finalist: int
    configurations: dict[int, JsonDict]
    """The baseline's and the finalist's, by candidate, at their final lengths."""
    modelled_seconds: dict[int, float]
    baseline_may_win: bool
    """False if a paper's network was requested, or if the baseline exceeds a limit."""
    folds: list[int] = [0]
    """The folds that share the budget. One that a later command adds trains for its planned length."""
    seed_count: int = 1
    """Likewise for the seeds."""
    predecessor: int | None = None
    """The winner under a smaller budget. The finalist's trainings continue from its checkpoints."""


class SearchState:
    """A search directory and its trial storage."""

    def __init__(self, dataset: Dataset, directory: Path, storage: str | None = None) -> None:
        """`storage` overrides the stored database URL, which may differ between machines."""
        self.dataset, self.directory, self.storage = dataset, directory, storage
        self.results_id_file = directory.with_name("id.json")
        self.config_file = directory / "search.json"
        self.confirmation_file = directory / "confirmation.json"
        self.winner_file = directory / "delivered.json"
        self.states_directory = directory / "states"

    @cached_property
    def config(self) -> SearchConfig:
        return SearchConfig.from_stored(read_json(self.config_file), self.config_file)

    @cached_property
    def store(self) -> SearchStore:
        return self.database if self.storage or self.config.storage else FileStore(self.directory)

    @cached_property
    def database(self) -> PostgresStore:
        from nnunet_meta.search.storage.postgresql import PostgresStore  # The driver is optional.

        return PostgresStore(self.storage or str(self.config.storage), f"{self.dataset.name}/{self.directory.name}")

    @cached_property
    def trial_log(self) -> TrialLog:
        return TrialLog(self.store)

    @property
    def confirmation(self) -> Confirmation | None:
        path = self.confirmation_file
        return Confirmation.parse(read_json(path), path) if path.is_file() else None

    @property
    def winner(self) -> int | None:
        """The selected candidate, once its plans and model are exported."""
        return read_json(self.winner_file)["winner"] if self.winner_file.is_file() else None

    @property
    def model_directory(self) -> Path:
        return self.dataset.get_model_directory(self.config.trainer, self.config.name, self.config.configuration)

    @property
    def elapsed_seconds(self) -> float:
        """The working time so far, which excludes the time during which no command ran."""
        return self.store.read_clock()

    def advance_clock(self, seconds: float) -> None:
        if seconds > self.elapsed_seconds:
            self.store.write_clock(seconds)

    def get_stage(
        self, records: Sequence[TrialRecord], folds: Sequence[int] | None = None, seed_count: int = 1
    ) -> Stage:
        """Derive the current stage. `folds` are those to train, by default all that have been started."""
        if self.winner is None:
            # A machine that shares only the database has no confirmation file.
            has_final_trial = bool(records) and records[-1].key.fold is not None
            return Stage.CONFIRMATION if has_final_trial or self.confirmation_file.is_file() else Stage.RUNGS
        started = (record.key for record in records if record.key.fold is not None)
        keys = started if folds is None else self.list_final_trials(records, folds, seed_count)
        pending = select_pending_trial(records, keys)
        return Stage.FOLDS if pending or any(record.is_running for record in records) else Stage.FINISHED

    def get_incumbent(self, records: Sequence[TrialRecord]) -> TrialRecord | None:
        """Return the trial whose candidate would be the finalist if the rungs ended now."""
        if self.config.has_short_trials and (trials := rank_rung(records, 0)):
            return select_leader(trials, DEFAULT_CANDIDATE)
        return find_parent(records) if self.config.population else get_incumbent(records)

    def list_final_trials(
        self, records: Sequence[TrialRecord], folds: Sequence[int], seed_count: int
    ) -> list[TrialKey]:
        """The baseline goes first: the later training absorbs any delay, which must not favor the finalist."""
        if (winner := self.winner) is not None:
            candidates = {winner} | ({BASELINE} & get_confirmation_trials(records).keys())
        else:
            candidates = set(confirmation.configurations if (confirmation := self.confirmation) else ())
        return [
            TrialKey(candidate, fold=fold, repeat=repeat)
            for repeat, fold, candidate in product(range(seed_count), folds, sorted(candidates))
        ]

    def read_database_config(self) -> SearchConfig | None:
        content = self.database.read_attribute("setup")
        return content and SearchConfig.from_stored(content, f"The search in {self.database.url}")

    def check_storage(self) -> None:
        """Check that the database holds this search, and not another of the same name."""
        if self.storage or self.config.storage:
            config = self.read_database_config()
            if config is None or config.model_copy(update={"storage": self.config.storage}) != self.config:
                raise UserError(
                    f"{self.database.url} does not hold the search in {self.directory}, which was created in "
                    f"{self.config.storage or 'that directory'}. Change or drop --storage, or choose another --name."
                )

    def is_primary_for(self, config: SearchConfig) -> bool:
        """Whether this `nnUNet_results` receives the models. Other machines can run only the rungs."""
        path = self.results_id_file
        return config.home is None or (path.is_file() and read_json(path) == config.home)

    def get_state_file(self, key: TrialKey) -> Path:
        """Return the file with a rung trial's weights and optimizer state."""
        return self.states_directory / f"candidate_{key.candidate}_rung_{key.rung}.pt"

    def delete_states_except(self, keys: Iterable[TrialKey]) -> None:
        retained = {self.get_state_file(key).stem for key in keys}
        if self.config.population:
            self.store.delete_states_except(retained)
        # The names of staged files start with a dot.
        for path in self.states_directory.glob("*"):
            if path.name.lstrip(".").partition(".")[0] not in retained:
                path.unlink(missing_ok=True)

    def get_confirmation_root(self, candidate: int) -> Path:
        """Return the `nnUNet_results` of a candidate's confirmation, and of all trainings of a baseline that lost."""
        return self.directory / "confirmation" / f"candidate_{candidate}"

    def get_confirmed_model_directory(self, candidate: int, repeat: int = 0) -> Path:
        config, is_winner = self.config, candidate == self.winner
        trainer = config.trainer if is_winner else config.get_trainer_name(candidate)
        model = self.dataset.get_model_directory(trainer, format_seed_name(config.name, repeat), config.configuration)
        return model if is_winner else self.get_confirmation_root(candidate) / self.dataset.name / model.name


def list_search_directories(dataset: Dataset, name_pattern: str, configuration: str | None) -> list[Path]:
    directories = sorted(path.parent for path in dataset.searches_directory.glob("*/search.json"))
    return [path for path in directories if fnmatchcase(path.name, str(SearchName(name_pattern, configuration or "*")))]


def find_search(dataset: Dataset, name: str, configuration: str | None, storage: str | None = None) -> SearchState:
    matches = list_search_directories(dataset, name, configuration)
    if len(matches) == 1:
        search = SearchState(dataset, matches[0], storage and strip_password(storage))
        search.check_storage()
        return search
    existing = [SearchName.parse(path.name) for path in list_search_directories(dataset, "*", None)]
    choices = [f"--name {other.plans} -c {other.configuration}" for other in existing]
    fix = f"Give one of: {format_truncated_list(choices)}." if choices else "Start one with 'nnunet-meta run'."
    raise UserError(f"{dataset.name} has {'several searches' if matches else 'no search'} named '{name}'. {fix}")
