"""Signals to the processes of the `search` command."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.status import status
from tests.helpers.forkserver import start_command
from tests.helpers.support import format_assignments, run_command, run_search_in_process
from tests.helpers.workers import SHALLOW_RECIPE, list_outcomes

# Long enough for a signal to arrive during a trial.
RECIPE = {**SHALLOW_RECIPE, "epochs": 3, "iterations_per_epoch": 10}
COMMAND = ["nnunet-meta", "search", "-d", "1", "--trials", "5", "--tensorboard", "--set", *format_assignments(RECIPE)]


@pytest.fixture(autouse=True)
def single_core():
    """A command's worker then has one thread, like this process. Another thread count would round differently."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


def start_search(log_file, *, cold=False):
    if not cold:
        return start_command(COMMAND, log_file)
    with log_file.open("a") as output:
        return subprocess.Popen(COMMAND, stdout=output, stderr=output)


def wait_for_running_trial(process, log_file, min_number):
    while process.poll() is None:
        with suppress(UserError):
            if any(trial["state"] == "RUNNING" and trial["recipe"] for trial in status(1)["trials"][min_number:]):
                return
        time.sleep(0.05)
    pytest.fail(log_file.read_text())


def test_search_resumes_after_sigint_and_sigkill_with_identical_results(dataset, tmp_path):
    expected = list_outcomes(run_search_in_process(name="Uninterrupted", trials=5, set=RECIPE))
    for number, signal_number, cold in (
        (2, signal.SIGINT, False),
        (4, signal.SIGKILL, True),
        (7, signal.SIGKILL, False),
    ):
        process = start_search(log_file := tmp_path / f"{number}.log", cold=cold)
        wait_for_running_trial(process, log_file, number)
        os.kill(process.pid, signal_number)
        process.communicate()
        assert "Traceback" not in log_file.read_text()
        assert ("The same command resumes" in log_file.read_text()) == (signal_number == signal.SIGINT)
        assert status(1)["stage"] != "finished"

    assert "Resuming" in run_command(*COMMAND)
    result = status(1)
    assert result["stage"] == "finished"
    assert {trial["state"] for trial in result["trials"]} == {"COMPLETE", "FAIL"}
    assert list_outcomes(result) == expected
    event_files = dataset.get_search_directory("MetaPlans", "2d").glob("tensorboard/*/events.out.tfevents.*")
    assert len(list(event_files)) == sum(trial["state"] == "COMPLETE" for trial in result["trials"])


def test_supervisor_restarts_killed_worker_and_retries_its_trial(dataset, tmp_path):
    process = start_search(log_file := tmp_path / "search.log")
    wait_for_running_trial(process, log_file, 1)
    os.kill(int(next(dataset.searches_directory.glob("*/logs/*.pid")).read_text()), signal.SIGKILL)
    process.communicate()
    assert "failed (worker process died)" in log_file.read_text()
    assert process.poll() == 0
    assert len(list_outcomes(status(1))) >= 5
