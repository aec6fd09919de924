"""Each update rule on a worked example."""

import numpy as np
import pytest
from numpy import array
from optuna.distributions import CategoricalDistribution, FloatDistribution
from optuna.study import StudyDirection
from optuna.trial import TrialState, create_trial

from nnunet_meta.samplers import aging_ga, create_sampler, cso, ga, pso, pso_ga, sca, sma, ssho
from nnunet_meta.samplers.encoding import Encoding
from nnunet_meta.samplers.history import PROPOSAL_ATTRIBUTE, SamplerHistory, collect_individuals
from nnunet_meta.samplers.population import Population

SPACE = {"x": FloatDistribution(0, 1)}


class ScriptedGenerator:
    """Returns these numbers as its random samples."""

    def __init__(self, *numbers):
        self.numbers = list(numbers)

    def random(self, shape=()):
        return np.reshape([self.numbers.pop(0) for _ in range(int(np.prod(shape)))], shape)


def build_trial(x, value=None, **fields):
    return create_trial(params={"x": x}, distributions=SPACE, value=value, **fields)


def build_history(*trials):
    return SamplerHistory(Encoding(SPACE), collect_individuals(trials, StudyDirection.MINIMIZE))


def test_pso_follows_equations_6_and_7():
    position = array([0.2, 0.9])
    velocity = pso.update_velocity(
        array([0.1, 0.3]), position, array([0.4, 0.9]), array([0.6, 1.0]), ScriptedGenerator(0.5, 0.1, 0.25, 0.2)
    )
    assert velocity == pytest.approx([0.07 + 0.15 + 0.15, 0.21 + 0 + 0.03])
    assert pso.update_position(position, velocity, array([False, False])) == pytest.approx([0.57, 1])


def test_pso_samples_category_by_equation_8():
    encoding, rng = Encoding({"choice": CategoricalDistribution(["a", "b", "c"])}), np.random.default_rng(0)
    position = pso.update_position(array([1.0, 0, 0]), np.log([1, 2, 5]), encoding.is_one_hot)
    samples = [int(encoding.decode(encoding.sample_point(position, rng))["choice"]) for _ in range(2000)]
    assert np.bincount(samples) / 2000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.03)


def test_update_particle_uses_stored_velocity_and_personal_best():
    updated = build_trial(0.3, 5, system_attrs={PROPOSAL_ATTRIBUTE: {"memory": {"x": [0.1]}}})
    history = build_history(build_trial(0.2, 3), build_trial(0.7, 1), updated, build_trial(0.9, 4))
    point, state = pso.update_particle(Population(history, size=2, generations=5), ScriptedGenerator(1, 0.5))
    assert state["x"] == pytest.approx([0.07 - 0.15 + 0.3])
    assert point == pytest.approx([0.52])


def test_ga_follows_equation_9_and_resamples_mutated_genes():
    child = ga.apply_crossover(array([0.1, 0.2, 0.3]), array([0.7, 0.8, 0.9]), ScriptedGenerator(0.4, 0.6, 0.5))
    assert child.tolist() == [0.1, 0.8, 0.9]
    assert ga.apply_mutation(
        child, ga.MUTATION_PROBABILITY, ScriptedGenerator(0.11, 0.09, 0.9, 0.4, 0.5, 0.6)
    ).tolist() == [
        0.1,
        0.5,
        0.9,
    ]


def test_pso_ga_replaces_the_worse_half_by_offspring_of_the_better(monkeypatch):
    monkeypatch.setattr(pso_ga, "update_particle", lambda *_: "particle")
    monkeypatch.setattr(pso_ga, "create_offspring", lambda parents, _: parents.ravel().tolist())
    trials = [
        build_trial(x, loss) for x, loss in [(0.1, 4), (0.2, 1), (0.3, 3), (0.4, 2), (0.5, 0), (0.6, 0), (0.7, 0)]
    ]
    proposals = [
        create_sampler("pso-ga").propose_update(Population(build_history(*trials[:individual_count]), 4, 5), None)
        for individual_count in range(4, 8)
    ]
    assert [getattr(proposal, "point", proposal) for proposal in proposals] == [
        [0.2, 0.4],
        "particle",
        [0.2, 0.4],
        "particle",
    ]


def test_aging_ga_excludes_old_individuals_regardless_of_fitness():
    losses = array([0, 0.9, 0.3, np.nan, 0.6, 0.5])
    assert aging_ga.select_parents(np.arange(6), losses, population_size=4, parent_count=2).tolist() == [2, 5]
    first, second, mutation = array([0.1, 0.2]), array([0.8, 0.9]), (0.21, 0.19, 0.4, 0.5)
    assert aging_ga.create_offspring(first, second, ScriptedGenerator(0.69, 0.9, 0.1, *mutation)).tolist() == [0.8, 0.5]
    assert aging_ga.create_offspring(first, second, ScriptedGenerator(0.71, *mutation)).tolist() == [0.1, 0.5]


def test_cso_follows_equation_4():
    assert cso.update_position(array([0.2, 0.8]), array([0.6, 0.6]), ScriptedGenerator(1, 0.25)) == pytest.approx(
        [0.5, 0.65]
    )


def test_sma_follows_its_weight_and_position_equations():
    losses = array([0.0, 0.25, 0.75, 1.0])
    assert sma.compute_weight(0.25, losses, (1,), ScriptedGenerator(0.5)) == pytest.approx([1.04846], abs=1e-5)
    assert sma.compute_weight(1.0, losses, (1,), ScriptedGenerator(0.5)) == pytest.approx([0.84949], abs=1e-5)
    # tanh(0.5) = 0.462 lies between the first two samples, and artanh(0.5) = 0.5493.
    pair, rng = array([[0.4, 0.4], [0.1, 0.1]]), ScriptedGenerator(0.46, 0.47, 1, 0, 0, 0.25)
    step = sma.compute_step(array([0.2, 0.2]), pair, array([1.25, 1.25]), loss=0.5, progress=0.5, rng=rng)
    assert step == pytest.approx([0.5493 * 0.4, 0.5 * -0.5 * 0.2], abs=1e-4)


def test_sca_follows_its_position_equation():
    rng = ScriptedGenerator(1 / 12, 1 / 2, 0.5, 0.25, 0.4, 0.6)
    updated = sca.update_position(array([0.2, 0.9]), array([0.6, 0.5]), progress=0.75, rng=rng)
    assert updated == pytest.approx([0.6 + 0.5 * 0.5 * 0.4, 0.5 - 0.5 * 0.2])


@pytest.mark.parametrize(
    ("individual_count", "rule"),
    [
        (2, "propose_sma_update"),
        (5, "propose_sma_update"),
        (6, "propose_sca_update"),
        (9, "propose_sca_update"),
        (10, "propose_sma_update"),
    ],
)
def test_ssho_shifts_from_slime_mould_to_sine_cosine(individual_count, rule, monkeypatch):
    for function_name in ("propose_sma_update", "propose_sca_update"):
        monkeypatch.setattr(ssho, function_name, lambda *_, function_name=function_name: function_name)
    history = build_history(*(build_trial(index / 10, index) for index in range(individual_count)))
    assert (
        create_sampler("ssho").propose_update(Population(history, size=2, generations=5), ScriptedGenerator(0.5))
        == rule
    )


def test_history_ranks_by_outcome_then_fidelity():
    history = build_history(
        build_trial(0.0, state=TrialState.FAIL),
        build_trial(0.1, -9, state=TrialState.PRUNED, intermediate_values={1: -9}),
        build_trial(0.2, 9, state=TrialState.PRUNED, intermediate_values={2: 9}),
        build_trial(0.3, 1),
        build_trial(0.4, 2),
        build_trial(0.5, state=TrialState.RUNNING),
        build_trial(0.6, state=TrialState.FAIL, user_attrs={"blameless": True}),
        build_trial(0.4, 3, user_attrs={"rung": 1}),
    )
    np.testing.assert_array_equal(history.losses, [1, 0.75, 0.5, 0.25, 0, np.nan, np.nan])
