"""What holds for every sampler of this package, in whole Optuna studies."""

import itertools
import pickle
from functools import cache

import numpy as np
import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from scipy import stats

from nnunet_meta import UserError
from nnunet_meta.samplers import SAMPLERS, create_sampler
from tests.helpers.quadratics import Quadratic, compute_log_best_losses

PROBLEM = Quadratic(0)


@pytest.fixture(params=[name for name in SAMPLERS if name not in ("tpe", "random")])
def name(request):
    return request.param


def run_study(name, trial_count, objective=PROBLEM, seed=0, **options):
    study = optuna.create_study(sampler=create_sampler(name, seed=seed), **options)
    study.optimize(objective, trial_count, catch=ArithmeticError)
    return study


def list_points(study):
    return [tuple(trial.params.items()) for trial in study.get_trials(deepcopy=False)]


@cache
def get_expected_points(name):
    return list_points(run_study(name, 30))


def assert_mean_below(compute_value, seeds, limit):
    """Check the mean over `seeds`, stopping early once its one-sided 99% confidence bound is below `limit`."""
    values = []
    for seed in seeds:
        values.append(compute_value(seed))
        if len(values) >= 4 and np.mean(values) + stats.t.ppf(0.99, len(values) - 1) * stats.sem(values) < limit:
            break
    assert np.mean(values) < limit


def test_seed_determines_proposals(name):
    assert (
        list_points(run_study(name, 20)) == get_expected_points(name)[:20] != list_points(run_study(name, 20, seed=1))
    )


def test_proposals_are_invariant_to_direction_and_scale(name):
    flipped = run_study(name, 25, lambda trial: 7 - 1000 * PROBLEM(trial), direction="maximize")
    assert list_points(flipped) == get_expected_points(name)[:25]


def test_relative_sampling_covers_every_distribution_type(name):
    def objective(trial):
        trial.suggest_categorical("mixed", [None, True, "text", 2.5])
        trial.suggest_categorical("sorted", [1, 2, 4])
        trial.suggest_int("single", 3, 3)
        stepped = trial.suggest_float("stepped", 0.1, 0.7, step=0.2) + trial.suggest_int("even", -4, 4, step=2)
        return PROBLEM(trial) + stepped + trial.suggest_int("log_whole", 1, 1000, log=True) / 1000

    study = run_study(name, 20, objective)
    assert any("conditional" in trial.params for trial in study.trials)
    study.sampler.sample_independent = lambda *_: pytest.fail("Optuna rejected a proposal")
    study.optimize(objective, 20)
    trials = study.get_trials(deepcopy=False)
    assert {type(trial.params["even"]) for trial in trials} == {int}
    assert all(("conditional" in trial.params) == (trial.params["choice"] == "a") for trial in trials)


@pytest.mark.parametrize("exception", [ArithmeticError, optuna.TrialPruned])
def test_sampler_avoids_region_of_failed_or_pruned_trials(name, exception):
    def objective(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
        if x > 0.5:
            # A pruned trial's last value is the best of all, but is not comparable.
            trial.report(-1, step=0)
            raise exception
        return (x - 0.2) ** 2 + (y - 0.6) ** 2

    studies = [run_study(name, 40, objective, seed) for seed in range(4)]
    late_trials = [trial for study in studies for trial in study.get_trials(deepcopy=False)[20:]]
    assert np.mean([trial.state != TrialState.COMPLETE for trial in late_trials]) < 0.35


def test_proposals_stay_unique_when_every_trial_is_pruned_or_infinite(name):
    def objective(trial):
        trial.report(PROBLEM(trial), step=0)
        if trial.number % 2:
            raise optuna.TrialPruned
        return float("inf")

    assert len(set(list_points(run_study(name, 30, objective)))) == 30


@pytest.mark.parametrize("finished_count", [0, 15])
def test_proposals_stay_unique_with_more_workers_than_members(name, finished_count):
    study = run_study(name, finished_count)
    running = [study.ask() for _ in range(16)]
    for trial, loss in reversed([(trial, PROBLEM(trial)) for trial in running]):
        study.tell(trial, loss)
    study.optimize(PROBLEM, 16, n_jobs=4)
    assert len(set(list_points(study))) == finished_count + 32


def test_sampler_discards_point_proposed_concurrently_by_another_worker(name, monkeypatch):
    study = run_study(name, 15)
    propose_point, concurrent = study.sampler._propose_unique_point, []

    def propose_with_race(history, rng):
        proposal = propose_point(history, rng)
        if not concurrent:
            space, genes = history.encoding.space, history.encoding.decode(proposal.point)
            concurrent.append({key: space[key].to_external_repr(gene) for key, gene in genes.items()})
            study.add_trial(optuna.create_trial(params=concurrent[0], distributions=dict(space), value=1.0))
        return proposal

    monkeypatch.setattr(study.sampler, "_propose_unique_point", propose_with_race)
    PROBLEM(trial := study.ask())
    assert not trial.params.items() <= concurrent[0].items()


def test_sampler_exhausts_finite_space_before_repeating(name):
    def objective(trial):
        return trial.suggest_int("a", 0, 5) + len(trial.suggest_categorical("b", ["x", "yy", "zzz"]))

    points = [(trial.params["a"], trial.params["b"]) for trial in run_study(name, 20, objective).trials]
    assert sorted(points[:18]) == list(itertools.product(range(6), ["x", "yy", "zzz"]))


def test_resumed_study_equals_uninterrupted_study(name, tmp_path):
    for trial_count in (3, 14, 13):
        storage = JournalStorage(JournalFileBackend(str(tmp_path / "journal")))
        resumed = run_study(name, trial_count, storage=storage, study_name="study", load_if_exists=True)
    assert list_points(resumed) == get_expected_points(name)


def test_retry_changes_no_later_proposal(name):
    study = run_study(name, 1)
    for trial_count in (12, 6):
        interrupted = study.ask()
        interrupted.set_user_attr("blameless", True)
        PROBLEM(interrupted)
        study.tell(interrupted, state=TrialState.FAIL)
        study.enqueue_trial(interrupted.params)
        study.optimize(PROBLEM, trial_count)
    assert list(dict.fromkeys(list_points(study))) == get_expected_points(name)[:19]


def test_sampler_survives_pickling(name):
    study = run_study(name, 15)
    restored = pickle.loads(pickle.dumps(study))
    restored.optimize(PROBLEM, 3)
    assert list_points(restored) == get_expected_points(name)[:18]


def test_sampler_rejects_multiple_objectives(name):
    with pytest.raises(ValueError, match="multi-objective"):
        run_study(name, 2, lambda trial: (PROBLEM(trial), 0), directions=["minimize"] * 2)


def test_best_loss_is_20_percent_below_random_search(name):
    def compute_log_ratio(seed):
        return compute_log_best_losses(name, seed)[-1] - compute_log_best_losses("random", seed)[-1]

    assert_mean_below(compute_log_ratio, range(60), np.log(0.8))


def test_auto_beats_tpe_with_half_the_trials():
    def compute_log_ratio(seed):
        return compute_log_best_losses("auto", seed, 30)[-1] - compute_log_best_losses("tpe", seed)[-1]

    assert_mean_below(compute_log_ratio, range(2000, 2020), 0)


@pytest.mark.parametrize("name", ["sma", "sca", "ssho", "cso"])
def test_update_rule_has_no_bias_toward_a_corner(name):
    points = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        study = run_study(
            name, 30, lambda t, rng=rng: 0 * sum(t.suggest_float(x, 0, 1) for x in "abcd") + rng.random(), seed
        )
        points += [list(trial.params.values()) for trial in study.get_trials(deepcopy=False)[-10:]]
    assert np.mean(points) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("pso", {"population": 1}, "population"),
        ("tpe", {"generations": 3}, "Remove generations"),
        ("psoga", {}, "pso-ga"),
    ],
)
def test_create_sampler_rejects_invalid_arguments(name, arguments, message):
    with pytest.raises(UserError, match=message):
        create_sampler(name, **arguments)
