import random

import pytest
from optuna.trial import TrialState

from nnunet_meta import UserError
from nnunet_meta.recipe.method import load_method
from nnunet_meta.search.budget.allocation import (
    TRAINING_OVERHEAD,
    TRIAL_OVERHEAD,
    Schedule,
    Workload,
    allocate_by_protocol,
    allocate_by_time,
)
from nnunet_meta.search.ranking import get_incumbent
from nnunet_meta.search.retries import list_retries
from nnunet_meta.search.scheduler import SuccessiveHalvingScheduler
from nnunet_meta.search.trial_log import FailureCause, TrialKey, TrialRecord
from nnunet_meta.utils.duration import parse_duration

FULL_TRAINING_STEPS = 250_000


def build_workload(step_seconds=0.05, fold_count=1):
    return Workload(1, fold_count, 30, 40, step_seconds * 10 * FULL_TRAINING_STEPS, step_seconds / 2, step_seconds)


@pytest.mark.parametrize("seed", range(30))
def test_simulated_search_ends_within_budget_with_finalist_on_top_rung(seed):
    rng = random.Random(seed)
    workload, budget = build_workload(rng.uniform(0.01, 0.1), rng.choice([1, 5])), rng.uniform(1200, 20000)
    schedule = allocate_by_time(workload, budget, None)
    scheduler, records, elapsed_seconds = SuccessiveHalvingScheduler(schedule, 4), [], workload.startup_seconds
    while key := scheduler.select_next_trial(records, elapsed_seconds):
        seconds = schedule.get_rung_increment(key.rung) * TRIAL_OVERHEAD
        records.append(TrialRecord(len(records), key, TrialState.COMPLETE, rng.random(), seconds=seconds))
        elapsed_seconds += seconds
    final_seconds = workload.round_count * schedule.final_length * TRAINING_OVERHEAD
    assert elapsed_seconds + final_seconds + workload.finalization_seconds <= budget
    assert get_incumbent(records).key.rung == len(schedule.rungs) - 1


@pytest.mark.parametrize(("improving_generations", "expected_candidate_count"), [(1, 30), (3, 40), (10, 50)])
def test_pso_ga_protocol_stops_after_five_generations_without_gain(improving_generations, expected_candidate_count):
    schedule, records = allocate_by_protocol(load_method("pso-ga-unet").protocol, None, 1, 1), []
    while key := SuccessiveHalvingScheduler(schedule, 1).select_next_trial(records, 0):
        score = 0.01 * min((key.candidate - 1) // 5, improving_generations - 1) + 1e-5 * key.candidate
        records.append(TrialRecord(len(records), key, TrialState.COMPLETE, score, seconds=1))
    assert len(records) == 1 + expected_candidate_count


def test_scheduler_retains_states_of_promotable_running_and_retried_trials():
    records = [TrialRecord(index, TrialKey(index, 0), TrialState.COMPLETE, 1 / index) for index in range(1, 10)]
    records += [
        TrialRecord(10, TrialKey(1, 1), TrialState.COMPLETE, 1),
        TrialRecord(11, TrialKey(2, 1), TrialState.FAIL, failure=FailureCause.INTERRUPTED),
        TrialRecord(12, TrialKey(3, 1), TrialState.RUNNING),
    ]
    schedule = Schedule(counts_steps=True, rungs=[1, 3], final_length=9, candidates=9, budget=None, search_ends=None)
    expected = {TrialKey(2, 1), TrialKey(3, 1), *(TrialKey(candidate, 0) for candidate in range(2, 8))}
    assert SuccessiveHalvingScheduler(schedule, 1).select_retained_states(records) == expected


@pytest.mark.parametrize(
    ("key", "failure", "attempt_count", "has_checkpoint", "is_retried"),
    [
        (TrialKey(1, 0), FailureCause.INTERRUPTED, 5, False, True),
        (TrialKey(1, 0), FailureCause.DIVERGED, 1, False, False),
        (TrialKey(1, 0), FailureCause.WORKER_DIED, 1, False, True),
        (TrialKey(1, 0), FailureCause.WORKER_DIED, 2, False, False),
        (TrialKey(1, 0), FailureCause.WORKER_DIED, 9, True, True),
        (TrialKey(1, fold=0), FailureCause.WORKER_DIED, 9, False, True),
    ],
)
def test_list_retries_depends_on_cause_and_progress(key, failure, attempt_count, has_checkpoint, is_retried):
    records = [
        TrialRecord(number, key, TrialState.FAIL, failure=failure, has_checkpoint=has_checkpoint)
        for number in range(attempt_count)
    ]
    assert list_retries(records) == [key] * is_retried


def test_allocation_accepts_the_budget_that_its_error_suggests():
    with pytest.raises(UserError, match="too small") as error:
        allocate_by_time(build_workload(), 60, None)
    suggested_budget = parse_duration(str(error.value).split("--budget ")[1].split()[0])
    assert allocate_by_time(build_workload(), suggested_budget, None).rungs


def test_budget_too_small_to_rank_candidates_trains_the_first():
    schedule = allocate_by_time(Workload(1, 1, 30, 30, 1e6, 1, 1, "none"), 170, 9)
    assert (schedule.candidates, schedule.rungs) == (1, [25])


def test_default_budget_is_five_full_trainings_within_three_days():
    workload = build_workload(0.01)
    schedule = allocate_by_time(workload, None, None)
    assert schedule.final_length == pytest.approx(workload.full_training_seconds)
    assert 5 < schedule.budget / workload.full_training_seconds < 6
    with pytest.raises(UserError, match="--budget 8h"):
        allocate_by_time(build_workload(0.1), None, None)
