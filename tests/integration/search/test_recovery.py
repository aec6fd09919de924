"""Interruptions, out-of-memory errors and disk usage, in the test's own process."""

from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_meta.commands.plan import plan
from nnunet_meta.search.config import Stage
from nnunet_meta.search.scheduler import RETAINED_STATES_PER_RUNG
from nnunet_meta.search.trial_log import FailureCause
from nnunet_meta.search.workers.device_slot import DeviceSlot
from nnunet_meta.search.workers.worker import RESTART_EXIT_CODE
from nnunet_meta.training import checkpoint
from nnunet_meta.training.step import TrainingStepMixin
from tests.helpers.support import build_trainer, flatten_weights, open_search
from tests.helpers.workers import SHALLOW_RECIPE, complete_search, create_worker

LONG_EPOCHS = {**SHALLOW_RECIPE, "iterations_per_epoch": 6, "seed": 0}


@pytest.fixture
def add_step_hook(monkeypatch):
    """The hook is called before each training step, with a step number that starts at 1."""

    def add_hook(hook):
        train_step, step_numbers = TrainingStepMixin.train_step, count(1)

        def call_hook_and_train(trainer, batch):
            hook(next(step_numbers))
            return train_step(trainer, batch)

        monkeypatch.setattr(TrainingStepMixin, "train_step", call_hook_and_train)

    return add_hook


def test_training_killed_mid_epoch_loses_five_minutes_at_most(dataset, monkeypatch, add_step_hook):
    uninterrupted = build_trainer(plan(1, name="Uninterrupted", set=LONG_EPOCHS))
    uninterrupted.run_training()
    interrupted, steps = build_trainer(plan(1, name="Interrupted", set=LONG_EPOCHS)), []
    interrupted._last_save_time = 0
    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(monotonic=lambda: 100 * len(steps)))

    def advance_clock(step_number):
        steps.append(step_number)
        if step_number == 6:
            raise KeyboardInterrupt

    add_step_hook(advance_clock)
    with pytest.raises(KeyboardInterrupt):
        interrupted.run_training()
    resumed = build_trainer(dataset.get_plans_path("Interrupted"))
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    resumed.run_training()
    assert 100 * (len(steps) - 12) <= 300
    assert torch.equal(flatten_weights(resumed.network), flatten_weights(uninterrupted.network))
    assert len(resumed.progress.get_series("lrs")) == len(resumed.progress.get_series("train_losses")) == 2


def test_stop_request_during_rung_trial_loses_no_step(dataset, add_step_hook):
    uninterrupted, first, second = (
        create_worker(open_search(name=name, trials=2, set=LONG_EPOCHS), last_stage=Stage.RUNGS)
        for name in ("Uninterrupted", "Interrupted", "Interrupted")
    )
    uninterrupted.run()
    steps = []

    def stop_in_second_trial(step_number):
        steps.append(step_number)
        if step_number == 12 + 8:
            first.request_stop()

    add_step_hook(stop_in_second_trial)
    assert (first.run(), second.run()) == (RESTART_EXIT_CODE, 0)
    assert len(steps) == 2 * 12
    scores = [record.value for record in uninterrupted.trial_log.read_records()]
    assert [record.value for record in second.trial_log.read_records()] == [scores[0], None, scores[1]]


def test_out_of_memory_on_shared_device_is_retried_exclusively(dataset, tmp_path, add_step_hook):
    def fail_first_step(step_number):
        if step_number == 1:
            raise torch.OutOfMemoryError

    slot = DeviceSlot(lock_directory=tmp_path, count=2)
    worker = create_worker(open_search(trials=2, set=SHALLOW_RECIPE), device_slot=slot, last_stage=Stage.RUNGS)
    add_step_hook(fail_first_step)
    assert worker.run() == 0
    outcomes = [(record.key.candidate, record.failure) for record in worker.trial_log.read_records()]
    assert outcomes == [(0, FailureCause.SHARED_DEVICE_OOM), (0, None), (1, None)]
    assert (tmp_path / "1").exists()


def test_disk_usage_is_bounded_and_near_its_estimate(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_meta.search.budget.allocation.MIN_RUNG_STEPS", 1)
    recipe = {"epochs": 9, "iterations_per_epoch": 1, "val_iterations_per_epoch": 1, "batch_size": 2}
    session = open_search(trials=9, set=recipe | {"filters": 16, "max_filters": 64}, sampler="random", folds=[1])
    byte_counts, state_counts = [], []

    def write_and_measure(write, *arguments):
        write(*arguments)
        byte_counts.append(sum(path.stat().st_size for path in dataset.results.rglob("*") if path.is_file()))
        state_counts.append(len(list(session.search.states_directory.glob("*"))))

    for name in ("write_durably", "write_checkpoint_durably"):
        monkeypatch.setattr(checkpoint, name, partial(write_and_measure, getattr(checkpoint, name)))
    complete_search(session)
    assert 0.5 < session.plan.disk_bytes / max(byte_counts) < 2
    # Of eight candidates: the retained ones, one that was promoted, and the one that has just finished.
    assert 4 <= max(state_counts) <= RETAINED_STATES_PER_RUNG + 2
    assert state_counts[-1] == 0
