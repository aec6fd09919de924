"""Times the coordination of many workers, and `status`, when a search already has many trials.

    python -m benchmarks search.coordination --trials 10000 --workers 64

The search's own code writes the earlier trials in memory, and they are copied to each storage. Workers are forks that
sleep for a minute instead of training. Coordination is all of a worker's time between two trainings, which excludes
its startup. They sample at random. Proposals of `auto` are timed separately, as 64 at once would need 64 cores.
"""

import gc
import json
import random
import time
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from optuna.distributions import distribution_to_json
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from benchmarks.common.harness import Harness, Row, time_call, time_command
from nnunet_meta.options import RunOptions
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.budget.allocation import REDUCTION_FACTOR
from nnunet_meta.search.config import SearchConfig
from nnunet_meta.search.launcher import SearchSession, launch_search
from nnunet_meta.search.request import build_search_request
from nnunet_meta.search.sampling import suggest_values
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.storage.file import FileStore
from nnunet_meta.search.storage.postgresql import PostgresStore
from nnunet_meta.search.trial_log import TrialAttributes, TrialKey, TrialLog
from nnunet_meta.search.workers.heartbeat import DEFAULT_HEARTBEAT_TIMEOUT_SECONDS
from nnunet_meta.search.workers.process import WorkerArguments
from nnunet_meta.search.workers.supervisor import supervise_search
from nnunet_meta.search.workers.worker import TrialResult, TrialSpec, Worker
from nnunet_meta.utils.filesystem import JsonDict
from tests.helpers.forked import fork_workers, open_phantom_directories
from tests.helpers.servers import run_postgres


def build_plan_attributes(values: JsonDict) -> TrialAttributes:
    recipe = Recipe().get_complete_settings() | values
    return TrialAttributes(recipe=recipe, parameter_count=1, modeled_seconds=60, training_hash="0" * 16)


def sample_result(rng: random.Random) -> TrialResult:
    value = rng.random()
    return TrialResult(value, TrialAttributes(dice=value, pace=value, modeled_seconds=value, setup_seconds=value))


class SleepingRunner:
    """A `TrialRunner` that times the gaps between its trials. The first has a random length, to stagger the workers."""

    def __init__(self, search: SearchState, arguments: WorkerArguments, options: Namespace) -> None:
        self.worker = Worker(search, arguments.execution, arguments.name, self)
        self.options, self.rng = options, random.Random(arguments.name)
        self.gaps, self.last_end = [], None

    def prepare_trial(self, key: TrialKey, values: JsonDict) -> TrialSpec:
        return TrialSpec({}, DEFAULT_HEARTBEAT_TIMEOUT_SECONDS, build_plan_attributes(values))

    def run_trial(self, *_: object) -> TrialResult:
        is_first = self.last_end is None
        self.gaps += [] if is_first else [time.monotonic() - self.last_end]
        if len(self.gaps) == self.options.rounds:
            self.worker.request_stop()
        else:
            time.sleep(self.options.seconds * (self.rng.uniform(0.25, 1.25) if is_first else 1))
        self.last_end = time.monotonic()
        return sample_result(self.rng)


class MemoryJournal(list, BaseJournalBackend):
    append_logs = list.extend

    def read_logs(self, log_number_from: int) -> list[JsonDict]:
        return self[log_number_from:]


def generate_trials(config: SearchConfig, directory: Path, trial_count: int) -> tuple[MemoryJournal, list]:
    store, journal, rng = FileStore(directory), MemoryJournal(), random.Random(0)
    store.storage = JournalStorage(journal)
    trial_log, candidate, number = TrialLog(store), 0, 0
    while number < trial_count - 1:
        params, result = {}, sample_result(rng)
        for rung in range(len(config.schedule.rungs)):
            if result.value >= 1 - REDUCTION_FACTOR**-rung and (candidate or not rung):
                trial = trial_log.start_trial(TrialKey(candidate, rung), params, "earlier")
                values, params, number = suggest_values(config, candidate, trial), trial.params, trial.number
                trial_log.record_plan(number, {"values": values, "params": params, **build_plan_attributes(values)})
                trial_log.complete_trial(number, result.value, {"seconds": 60, **result.attributes})
        candidate += 1
    return journal, trial_log.study.get_trials(deepcopy=False)


def copy_to_database(search: SearchState, store: PostgresStore, trials: list) -> None:
    """Optuna's own writes would take minutes."""
    study_id, connection = search.trial_log.synchronize_study(), store._get_connection()

    def serialize_params(trial) -> list[tuple]:
        return [
            (name, distribution.to_internal_repr(trial.params[name]), distribution_to_json(distribution))
            for name, distribution in trial.distributions.items()
        ]

    def serialize_attributes(attributes: JsonDict) -> list[tuple]:
        return [(key, json.dumps(value)) for key, value in attributes.items()]

    tables = {
        "trials (trial_id, number, study_id, state)": lambda trial: [(trial.number, study_id, "COMPLETE")],
        "trial_values (trial_id, objective, value, value_type)": lambda trial: [(0, trial.value, "FINITE")],
        "trial_params (trial_id, param_name, param_value, distribution_json)": serialize_params,
        "trial_user_attributes (trial_id, key, value_json)": lambda trial: serialize_attributes(trial.user_attrs),
        "trial_system_attributes (trial_id, key, value_json)": lambda trial: serialize_attributes(trial.system_attrs),
    }
    for table, build_rows in tables.items():
        with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for trial in trials:
                for row in build_rows(trial):
                    copy.write_row((trial.number + 1, *row))
    connection.execute("SELECT setval('trials_trial_id_seq', %s)", (len(trials),))
    connection.execute("ANALYZE")
    connection.commit()


def time_coordination(session: SearchSession, options: Namespace, gaps_directory: Path) -> Row:
    search = session.search
    store, trial_log = search.store, search.trial_log
    seconds = {"first read": time_call(lambda: (trial_log.read_records(), trial_log.study.get_trials(deepcopy=False)))}
    auto_config = search.config.model_copy(update={"sampler": "auto"})
    for ordinal in ("first", "second", "third"):
        candidate = 1 + max(record.key.candidate for record in trial_log.read_records())
        trial = trial_log.start_trial(TrialKey(candidate, 0), {}, "timed")
        seconds[f"{ordinal} proposal of auto"] = time_call(partial(suggest_values, auto_config, candidate, trial))
        trial_log.fail_trial(trial.number, "only timed")

    def run_worker(arguments: WorkerArguments) -> int:
        """Keep the trials that the parent has read, but open separate connections and locks."""
        if isinstance(store, PostgresStore):
            store._connection, store._held_locks = None, set()
            store.storage._backend.engine.pool = store.storage._backend.engine.pool.recreate()
        else:
            del store._backend
            store.storage._backend = store._backend
            store._backend._log_number_offset = offsets
            store.storage._replay_result._worker_id_prefix = arguments.name
        runner = SleepingRunner(search, arguments, options)
        runner.worker.run()
        (gaps_directory / arguments.name).write_text(json.dumps(runner.gaps))
        return 0

    offsets = store._backend._log_number_offset if isinstance(store, FileStore) else None
    gaps_directory.mkdir()
    fork_workers(run_worker)
    gc.freeze()
    supervise_search(session)
    gc.unfreeze()
    gaps = [gap for path in gaps_directory.iterdir() for gap in json.loads(path.read_text())]
    seconds |= {"mean gap": fmean(gaps), "95th percentile": np.percentile(gaps, 95)}
    status_command = ("nnunet-meta", "status", "-d", 1, "--name", search.config.name)
    seconds["status"] = min(time_command(*status_command) for _ in range(2))
    return {"seconds": seconds, "gaps": len(gaps), "fraction of a trial": fmean(gaps) / options.seconds}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60, help="per trial")
    parser.add_argument("--rounds", type=int, default=1, help="gaps to time per worker")
    parser.add_argument("--storages", nargs="+", choices=["journal", "postgresql"], default=["journal", "postgresql"])
    parser.add_argument("--prepared", type=Path, help="contains nnU-Net's directories, with 2D phantoms as dataset 1")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    history = []

    def measure_storage(name: str, root: Path) -> Row:
        with run_postgres() if name == "postgresql" else nullcontext() as server:
            values = {"name": name, "trials": 100_000, "workers": options.workers, "sampler": "random"}
            values |= {"set": {"epochs": 1000}, "storage": server and server.url, "device": "cpu"}
            session = launch_search(build_search_request(1, RunOptions.parse(values, "benchmark"), with_report=False))
            # Both storages get the same trials, which are generated once.
            history[:] = history or generate_trials(session.search.config, root, options.trials)
            journal, trials = history
            if isinstance(store := session.search.store, PostgresStore):
                copy_to_database(session.search, store, trials)
            else:
                store._backend.append_logs(journal)
            return time_coordination(session, options, root / name)

    key = {
        "trials": options.trials,
        "workers": options.workers,
        "trial_seconds": options.seconds,
        "rounds": options.rounds,
    }
    with open_phantom_directories(options.prepared) as root:
        for name in options.storages:
            print(
                json.dumps(harness.measure(key | {"storage": name}, partial(measure_storage, name, root))), flush=True
            )
