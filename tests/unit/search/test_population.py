import random
from itertools import pairwise

import pytest
from optuna.trial import TrialState

from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.population.leaders import find_parent, list_leaders
from nnunet_meta.search.population.members import start_phase
from nnunet_meta.search.population.rounds import (
    PopulationPlan,
    Round,
    compute_search_share,
    count_challengers,
    plan_rounds,
)
from nnunet_meta.search.population.scheduler import PopulationScheduler
from nnunet_meta.search.trial_log import FailureCause, TrialKey, TrialRecord


def build_member(candidate, round_index, scores=None, failure=None):
    key = TrialKey(candidate, rung=round_index)
    if scores is None:
        return TrialRecord(0, key, TrialState.FAIL if failure else TrialState.RUNNING, failure=failure)
    patient_dice = {str(index): score for index, score in enumerate(scores)}
    return TrialRecord(0, key, TrialState.COMPLETE, sum(scores) / len(scores), patient_dice=patient_dice)


def create_scheduler(*member_counts):
    rounds = [Round(end_epoch=index + 1, member_count=count) for index, count in enumerate(member_counts)]
    return PopulationScheduler(PopulationPlan(configuration={}, rounds=rounds, has_race=True, epoch_count=10), 100)


@pytest.mark.parametrize(
    ("scores", "expected_leader"),
    [
        pytest.param([0.8, 0.8, 0.8, 0.8], 2, id="consistent lead"),
        pytest.param([1.0, 0.5, 1.0, 0.7], 1, id="within the patients' noise"),
        pytest.param([0.71, 0.71, 0.71, 0.71], 1, id="within the seeds' noise"),
    ],
)
def test_challenger_needs_lead_beyond_noise(scores, expected_leader):
    assert find_parent([build_member(1, 0, [0.7] * 4), build_member(2, 0, scores)]).key.candidate == expected_leader


def test_equally_good_challengers_rarely_take_over():
    rng, takeover_count = random.Random(0), 0
    for _ in range(300):
        members = [build_member(index, 0, [rng.gauss(0.7, 0.05) for _ in range(12)]) for index in (1, 2, 3, 4)]
        takeover_count += find_parent(members).key.candidate != 1
    assert takeover_count <= 3


def test_best_challenger_replaces_diverged_leader():
    records = [build_member(1, 0, failure=FailureCause.DIVERGED), build_member(2, 0, [0.1]), build_member(3, 0, [0.2])]
    assert [leader.key for leader in list_leaders(records)] == [TrialKey(3, rung=0)]


def test_scheduler_starts_round_once_all_members_have_ended():
    scheduler, records = create_scheduler(2, 2), [build_member(1, 0, [0.5, 0.5])]
    assert scheduler.select_next_trial(records, 0) == TrialKey(2, rung=0)
    assert scheduler.select_next_trial([*records, build_member(2, 0)], 0) is None
    records.append(build_member(2, 0, [0.9, 0.9]))
    assert scheduler.select_next_trial(records, 0) == TrialKey(2, rung=1)
    assert scheduler.select_next_trial(records, 101) is None

    records.append(build_member(2, 1, failure=FailureCause.WORKER_DIED))
    assert scheduler.select_next_trial(records, 101) == TrialKey(2, rung=1)
    assert scheduler.select_retained_states(records) == {TrialKey(2, rung=0), TrialKey(2, rung=1)}


def test_search_share_grows_from_zero():
    shares = [compute_search_share(steps) for steps in (-5, 100, 8000, 10_000, 15_000, 1e7)]
    assert shares[:3] == [0, 0, 0] < shares[3:] == sorted(set(shares[3:]))
    assert [count_challengers(steps) for steps in (0, 599, 600, 1e9)] == [0, 0, 4, 48]


def test_rounds_hold_every_challenger_and_end_before_cooldown():
    rng = random.Random(0)
    for _ in range(300):
        round_epochs, race_count, count = rng.randint(1, 60), rng.randint(0, 16), rng.randint(1, 32)
        epoch_count = round_epochs * rng.randint(4, 200)
        rounds = plan_rounds(epoch_count, round_epochs, race_count, count, worker_count=1)
        assert sum(population_round.member_count - 1 for population_round in rounds) == race_count + count
        assert all(first.end_epoch < second.end_epoch for first, second in pairwise(rounds))
        assert rounds[-1].end_epoch <= epoch_count / 2


def test_start_phase_keeps_earlier_epochs_unchanged():
    recipe = start_phase(Recipe(epochs=4, lr=0.1), 0.25, {"lr": 0.2})
    recipe = Recipe.model_validate(start_phase(recipe, 0.5, {"lr": 0.3, "dropout": 0.1}).get_settings())
    settings = map(recipe.get_epoch_settings, range(4))
    assert [(epoch["lr"], epoch["dropout"]) for epoch in settings] == [(0.1, 0), (0.2, 0), (0.3, 0.1), (0.3, 0.1)]
