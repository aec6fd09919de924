"""Injects faults into a search of real trainings, then checks that no trial was lost or counted twice.

    python -m tests.helpers.fault_injection --kills 50
    python -m tests.helpers.fault_injection --kills 50 --postgresql
    unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=64m tmpfs /mnt
        python -m tests.helpers.fault_injection --fill /mnt'

Two commands start concurrently, with two workers each. The second one's clocks are skewed by a day. They train tiny
networks on phantoms. Steps and writes are delayed, and checkpoints are frequent, so that kills interrupt both.
"""

import argparse
import gc
import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch

from nnunet_meta import cli
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.holdout.prediction import load_predictor
from nnunet_meta.inference.loading import read_weights
from nnunet_meta.search.budget import allocation
from nnunet_meta.search.population.leaders import list_leaders
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.trial_log import TRANSIENT_FAILURES, WORKER_FAILURES, FailureCause, TrialRecord
from nnunet_meta.training import checkpoint
from nnunet_meta.training.callbacks.heartbeat import Heartbeat
from nnunet_meta.training.checks import resolve_stored_configuration
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.utils.database_url import strip_password
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.forked import ForkedProcess, fork_workers, open_phantom_directories
from tests.helpers.forkserver import shorten_fixed_costs
from tests.helpers.servers import run_postgres, wait_until
from tests.helpers.workers import shorten_population_search

NETWORK = "batch_size=2 filters=4 max_filters=8 depth=3"
LENGTH = "epochs=9 iterations_per_epoch=4 val_iterations_per_epoch=1"
POPULATION = "--budget 1h --sampler auto"
POPULATION_STEPS = 80
STEP_DELAY_SECONDS = 0.15
FSYNC_DELAY_SECONDS = 0.03
# The fraction of kills that target the final trainings.
FINAL_STAGE_FRACTION = 0.3


class FaultInjector:
    """One search and the two commands that work on it. Each fault method returns whether its fault took effect."""

    def __init__(self, name: str, options: argparse.Namespace, scratch: Path, server, rng: random.Random) -> None:
        dataset, storage = Dataset.find(1), server and strip_password(server.url)
        self.search = SearchState(dataset, dataset.get_search_directory(name, "2d"), storage)
        self.options, self.server, self.rng = options, server, rng
        self.log_file, self.hang_file = scratch / "commands.log", scratch / "hang"
        self.arguments = [options.command, "-d", "1", "--name", name, "--workers", "2"]
        self.arguments += ["--hang-after", options.hang_after, "--set", *NETWORK.split()]
        self.arguments += (
            POPULATION.split() if options.population else [*LENGTH.split(), "--trials", str(options.trials)]
        )
        self.arguments += ["-f", "1"] * (options.command == "run") + (["--storage", server.url] if server else [])
        self.observed_scores: dict[int, float] = {}
        self.start_commands()
        wait_until(lambda: self.search.config_file.is_file() or self.has_exited)
        assert self.search.config_file.is_file(), self.log_file.read_text()

    def start_commands(self) -> None:
        def run_with_clock_skew() -> None:
            wall_clock, monotonic = time.time, time.monotonic
            with patch("time.time", lambda: wall_clock() - 86400), patch("time.monotonic", lambda: monotonic() + 86400):
                cli.main(self.arguments)

        functions = (lambda: cli.main(self.arguments), run_with_clock_skew)
        self.commands = [ForkedProcess(function, self.log_file) for function in functions]

    def kill_commands(self) -> None:
        send_signal(signal.SIGKILL, *(pid for command in self.commands for pid in list_process_tree(command)))
        wait_until(lambda: self.has_exited)

    @property
    def has_exited(self) -> bool:
        return all(command.poll() is not None for command in self.commands)

    def read_records(self) -> list[TrialRecord]:
        records = self.search.trial_log.read_records()
        self.observed_scores |= {record.number: record.score for record in records if record.is_complete}
        return records

    def read_worker_pid(self, record: TrialRecord) -> int:
        return int((self.search.directory / "logs" / f"{record.worker}.pid").read_text())

    def wait_for_running_trial(self) -> TrialRecord | None:
        """Return a trial that a live worker is training, or None once the commands have exited."""

        def list_running_trials() -> list[TrialRecord]:
            live_pids = {pid for command in self.commands for pid in list_process_tree(command)}
            running = [record for record in self.read_records() if record.is_running and record.recipe]
            return [record for record in running if self.read_worker_pid(record) in live_pids]

        running = wait_until(lambda: list_running_trials() or self.has_exited)
        return None if running is True else self.rng.choice(running)

    def wait_for_failure(self, target: TrialRecord) -> str | None:
        wait_until(lambda: not self.read_records()[target.number].is_running)
        return self.read_records()[target.number].failure

    def kill_worker(self, target: TrialRecord) -> bool:
        send_signal(signal.SIGKILL, self.read_worker_pid(target))
        return self.wait_for_failure(target) is FailureCause.WORKER_DIED

    def kill_all(self, _: TrialRecord) -> bool:
        self.kill_commands()
        self.start_commands()
        return True

    def kill_all_during_checkpoint(self, _: TrialRecord) -> bool:
        def list_staged_files() -> set[Path]:
            patterns = ("*/*/states", "*/*/confirmation/*/*/*/fold_0", "*/fold_1")
            return {path for pattern in patterns for path in self.search.dataset.results.glob(f"{pattern}/.c*.tmp")}

        old_files = list_staged_files()
        wait_until(lambda: list_staged_files() - old_files or self.has_exited, interval_seconds=FSYNC_DELAY_SECONDS / 2)
        self.kill_commands()
        has_interrupted_write = bool(list_staged_files() - old_files)
        self.start_commands()
        return has_interrupted_write

    def write_partial_journal_line(self, _: TrialRecord) -> bool:
        self.kill_commands()
        with (self.search.directory / "journal.log").open("a") as journal:
            journal.write('{"op_code":6,"worker_id":"')
        self.start_commands()
        return True

    def restart_database(self, _: TrialRecord) -> bool:
        self.server.stop()
        time.sleep(3)
        self.server.start()
        self.search = SearchState(self.search.dataset, self.search.directory)
        return all(command.poll() is None for command in self.commands)

    def hang_trial(self, _: TrialRecord) -> bool:
        def count_timeouts() -> int:
            return sum(record.failure is FailureCause.HUNG for record in self.read_records())

        self.hang_file.touch()
        old_count = count_timeouts()
        wait_until(lambda: count_timeouts() > old_count or self.has_exited)
        self.hang_file.unlink(missing_ok=True)
        return not self.has_exited

    def suspend_command(self, target: TrialRecord) -> bool:
        """Suspend a supervisor with its workers, and resume them after the other command has expired their lease."""
        worker_pid = self.read_worker_pid(target)
        pids = next((tree for tree in map(list_process_tree, self.commands) if worker_pid in tree), [])
        with self.search.store.lock("schedule"), self.search.store.lock("journal"):
            send_signal(signal.SIGSTOP, *pids)
        failure = self.wait_for_failure(target)
        send_signal(signal.SIGCONT, *pids)
        return failure is FailureCause.HUNG

    def fill_disk(self, _: TrialRecord) -> bool:
        """Leave up to a checkpoint's size free, so that any kind of write may be the one that fails."""
        filler = self.options.fill / "filler"
        with suppress(OSError), filler.open("wb") as file:
            file.write(bytes(shutil.disk_usage(self.options.fill).free - self.rng.randrange(2**15)))
        wait_until(lambda: self.has_exited)
        assert "same command" in self.log_file.read_text().splitlines()[-1]
        filler.unlink()
        self.start_commands()
        return True

    def verify_search(self) -> Counter:
        """Wait for the search to end, check its invariants, and count its trials by outcome."""
        with suppress(TimeoutError):
            wait_until(lambda: self.has_exited, 300)
        output = self.log_file.read_text()
        assert [command.poll() for command in self.commands] == [0, 0], output
        assert "Traceback" not in output, output
        search = SearchState(self.search.dataset, self.search.directory)
        records, trials = search.trial_log.read_records(), search.trial_log.study.trials
        assert [(trial.state, trial.value) for trial in trials] == [(record.state, record.value) for record in records]
        scores = {number: records[number].value for number in self.observed_scores}
        assert scores == self.observed_scores, "a completed trial is lost"
        assert max(Counter(record.key for record in records if record.is_complete).values()) == 1, "counted twice"
        assert not any(record.is_running for record in records), "a trial is still running"
        failures = Counter(record.failure for record in records if record.state.name == "FAIL")
        assert failures.keys() <= TRANSIENT_FAILURES | WORKER_FAILURES, failures
        confirmed = {record.key.candidate for record in records if record.is_complete and record.key.fold == 0}
        assert confirmed == search.confirmation.configurations.keys(), "a confirmation is lost"
        if plan := search.config.population:
            assert len(list_leaders(records)) == len(plan.rounds), "a round is lost"
            for record in (record for record in records if record.is_complete and record.key.rung):
                step_count = len(plan.get_epochs(record.key.rung)) * record.recipe["iterations_per_epoch"]
                assert round(record.modeled_seconds * POPULATION_STEPS / 3600) <= step_count, "a parent's state is lost"
        configuration = read_json(search.dataset.get_plans_path(search.config.name))["configurations"]["2d"]
        assert resolve_stored_configuration(configuration) == configuration
        load_predictor(search.model_directory, [0, 1] if self.options.command == "run" else [0], "cpu")
        for path in search.dataset.results.rglob("checkpoint_*"):
            read_weights(path)
        assert not [*search.states_directory.glob("*"), *search.dataset.results.rglob(".checkpoint*")], "stale files"
        return failures + Counter(complete=sum(record.is_complete for record in records))


def send_signal(signal_number: int, *pids: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def list_process_tree(command: ForkedProcess) -> list[int]:
    if command.poll() is not None:
        return []
    children = Path(f"/proc/{command.pid}/task/{command.pid}/children")
    return [command.pid, *map(int, children.read_text().split())]


def inject_delays(hang_file: Path) -> None:
    """Patch this process and its forks. The worker that finds `hang_file` deletes it, and hangs."""
    train_step, fsync = RecipeTrainer.train_step, os.fsync

    def delay_step(trainer: RecipeTrainer, batch: dict) -> dict:
        if any(isinstance(callback, Heartbeat) for callback in trainer.callbacks):
            with suppress(FileNotFoundError):
                hang_file.unlink()
                time.sleep(1e6)
            time.sleep(STEP_DELAY_SECONDS)
        return train_step(trainer, batch)

    def delay_fsync(descriptor: int) -> None:
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        time.sleep(FSYNC_DELAY_SECONDS * (".tmp" in (path.suffix, path.parent.suffix)))
        fsync(descriptor)

    RecipeTrainer.train_step, os.fsync = delay_step, delay_fsync
    checkpoint.CHECKPOINT_INTERVAL_SECONDS, checkpoint.MID_EPOCH_CHECKPOINT_INTERVAL_SECONDS = 0.5, 1
    allocation.MIN_RUNG_STEPS = 4


def schedule_faults(options: argparse.Namespace, rng: random.Random) -> list[tuple[str, bool]]:
    """Return pairs of a `FaultInjector` method, and whether it targets a final training."""
    if options.fill:
        return [("fill_disk", False), ("fill_disk", True)]
    kinds = ["kill_worker", "kill_all_during_checkpoint", "kill_worker", "kill_all"]
    rung_kill_count = round(options.kills * (1 - FINAL_STAGE_FRACTION))
    kills = [(kinds[index % len(kinds)], index >= rung_kill_count) for index in range(options.kills)]
    storage_fault = "restart_database" if options.postgresql else "write_partial_journal_line"
    return [*rng.sample(kills, len(kills)), (storage_fault, False), ("suspend_command", True), ("hang_trial", True)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--trials", type=int, default=40, help="per search; searches repeat until no fault is left")
    parser.add_argument("--command", choices=["run", "search"], default="run")
    parser.add_argument("--hang-after", default="20s")
    parser.add_argument("--population", action="store_true", help="instead of successive halving")
    parser.add_argument("--postgresql", action="store_true")
    parser.add_argument("--fill", type=Path, help="a file system under 1 GB for the results, which is then filled")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--prepared", type=Path, help="the parent of nnU-Net's directories, with 2D phantoms as dataset 1"
    )
    options = parser.parse_args(arguments)
    if options.fill and shutil.disk_usage(options.fill).total > 2**30:
        parser.error(f"{options.fill} is too large to fill")
    rng, fault_counts, outcomes = random.Random(options.seed), Counter(), Counter()
    with ExitStack() as stack:
        scratch = stack.enter_context(open_phantom_directories(options.prepared))
        os.environ["nnUNet_results"] = str((options.fill or scratch) / "results")  # noqa: SIM112
        server = stack.enter_context(run_postgres()) if options.postgresql else None
        torch.set_num_threads(1)
        # Otherwise every fork would import these.
        for module in (f"workflows.{options.command}", "trainers.meta", *["search.storage.postgresql"] * bool(server)):
            import_module(f"nnunet_meta.{module}")
        shorten_fixed_costs()
        # Triton would report the frozen objects as leaks at exit.
        stack.callback(gc.unfreeze)
        inject_delays(scratch / "hang")
        if options.population:
            stack.enter_context(shorten_population_search(POPULATION_STEPS, challenger_count=6))
        fork_workers()
        pending = schedule_faults(options, rng)
        while pending:
            outcomes["searches"] += 1
            injector = FaultInjector(f"Faults{outcomes['searches']}", options, scratch, server, rng)
            stack.callback(injector.kill_commands)
            while pending and injector.wait_for_running_trial():
                time.sleep(rng.uniform(0, 1))
                target = injector.wait_for_running_trial()
                is_final = target and target.key.rung is None
                fault = next((name for name, targets_final in pending if targets_final is is_final), None)
                if fault and getattr(injector, fault)(target):
                    fault_counts[f"{fault}, {'final trainings' if is_final else 'rungs'}"] += 1
                    pending.remove((fault, is_final))
            outcomes += injector.verify_search()
    print(json.dumps({"faults": fault_counts, "trials": outcomes}, indent=2))


if __name__ == "__main__":
    main()
