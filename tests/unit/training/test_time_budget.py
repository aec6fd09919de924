from types import SimpleNamespace

import pytest

from nnunet_meta.training.callbacks.time_budget import TimeBudget


def simulate_training(
    step_seconds, deadline, reserved_steps=200, epoch_length=100, epoch_count=20, overhead=0, **options
):
    """The steps of each epoch, and the time at which the reserved steps are done too."""
    now, steps, skipped_steps = 0.0, [], []
    budget = TimeBudget(deadline, reserved_steps, clock=lambda: now, **options)
    settings = {"iterations_per_epoch": epoch_length, "val_iterations_per_epoch": 5}
    progress = SimpleNamespace(get_series=lambda _: skipped_steps)
    trainer = SimpleNamespace(settings=settings, progress=progress, num_epochs=epoch_count, current_epoch=0)
    while trainer.current_epoch < epoch_count and not budget.should_stop_early(trainer):
        trainer.step_index = 0
        budget.on_train_epoch_start(trainer)
        while trainer.step_index < trainer.num_iterations_per_epoch:
            budget.on_progress()
            now += step_seconds(trainer.current_epoch)
            trainer.step_index += 1
        budget.on_train_epoch_end(trainer)
        now += overhead
        steps.append(trainer.step_index)
        trainer.current_epoch += 1
    assert sum(steps) + sum(skipped_steps) + budget.dropped_steps == epoch_count * epoch_length
    return steps, now + reserved_steps * step_seconds(19)


def test_time_budget_keeps_later_epochs_after_single_stall():
    assert simulate_training(lambda epoch: 2 if epoch == 0 else 1, deadline=2310)[0][1:] == [100] * 19


@pytest.mark.parametrize(("from_epoch", "slowdown"), [(0, 1.6), (5, 1.6), (10, 1.6), (2, 6)])
def test_time_budget_meets_deadline_after_slowdown(from_epoch, slowdown):
    steps, end = simulate_training(lambda epoch: slowdown if epoch >= from_epoch else 1, deadline=2310)
    assert len(steps) == 20
    assert 2290 < end <= 2310


@pytest.mark.parametrize("from_epoch", [17, 18, 19])
def test_time_budget_cuts_running_epoch_after_late_slowdown(from_epoch):
    _, end = simulate_training(lambda epoch: 5 if epoch >= from_epoch else 1, deadline=2000, reserved_steps=0)
    assert 1990 < end < 2040


@pytest.mark.parametrize(("deadline", "expected_epochs"), [(59, 30), (0, 25)])
def test_time_budget_drops_epochs_that_cannot_be_shortened(deadline, expected_epochs):
    steps, _ = simulate_training(lambda _: 2, deadline, reserved_steps=0, epoch_length=1, epoch_count=49)
    assert len(steps) == expected_epochs


def test_time_budget_does_not_take_epoch_overhead_for_slowdown():
    steps, end = simulate_training(lambda _: 1, deadline=350, epoch_length=7, overhead=2)
    assert (min(steps), end) == (5, 350)


def test_time_budget_keeps_quarter_of_time_if_reserved_work_exceeds_deadline():
    assert sum(simulate_training(lambda _: 1, deadline=2000, reserved_steps=9000)[0]) == pytest.approx(500, rel=0.01)


def test_time_budget_lengthens_epochs_up_to_max_epoch_factor():
    assert 2290 < simulate_training(lambda _: 0.6, deadline=2310, max_epoch_factor=2)[1] <= 2310
    assert max(simulate_training(lambda _: 0.1, deadline=2310, max_epoch_factor=2)[0]) == 200


def test_time_budget_keeps_min_reserved_seconds_at_fast_pace():
    steps, _ = simulate_training(lambda _: 0.6, deadline=2310, max_epoch_factor=2, min_reserved_seconds=200)
    assert 2100 < 0.6 * sum(steps) <= 2110
