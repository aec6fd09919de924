"""Search workers that run in the test's own process."""

from contextlib import contextmanager
from unittest.mock import patch

from nnunet_meta.search import final_deadline
from nnunet_meta.search.budget.cost_model import CostModel
from nnunet_meta.search.population import rounds
from nnunet_meta.search.workers.trial_runner import TrainingRunner
from nnunet_meta.search.workers.worker import Worker

SHALLOW_NETWORK = {"batch_size": 2, "filters": 4, "max_filters": 16, "depth": 3}
SHALLOW_RECIPE = {"epochs": 2, "iterations_per_epoch": 2, "val_iterations_per_epoch": 1, **SHALLOW_NETWORK}
POPULATION_OPTIONS = {"budget": "1h", "sampler": "auto", "trials": None, "set": SHALLOW_NETWORK}


@contextmanager
def shorten_population_search(step_count=45, challenger_count=4):
    """Make the budget of `POPULATION_OPTIONS` hold about `step_count` steps, whatever their real time."""
    with (
        patch.object(CostModel, "estimate_step_seconds", lambda *_: 3600 / step_count),
        patch.multiple(rounds, MIN_ROUND_STEPS=1, MIN_CHALLENGERS=challenger_count),
        patch.object(final_deadline, "create_time_budget", lambda *_: None),
    ):
        yield


def create_worker(session, name="test", device_slot=None, **execution_changes):
    execution = session.execution.model_copy(update=execution_changes)
    return Worker(session.search, execution, name, TrainingRunner(session.search, execution, device_slot))


def complete_search(session, name="test"):
    """A replacement for `supervise_search` that starts no process."""
    assert create_worker(session, name).run() == 0


def list_outcomes(search_status):
    fields = ("candidate", "rung", "fold", "recipe", "value")
    return [[trial[field] for field in fields] for trial in search_status["trials"] if trial["value"]]
