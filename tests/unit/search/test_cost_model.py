from dataclasses import replace

import pytest

from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.budget.cost_model import CostModel, RuntimeEstimator, compute_cost_features
from nnunet_meta.search.budget.training_length import MIN_BASELINE_STEPS, fit_baseline, set_training_seconds
from nnunet_meta.search.config import ModelLimits
from nnunet_meta.testing.plans import build_synthetic_plans


@pytest.fixture(scope="module")
def cost_model():
    """A step of the planned network takes one millisecond per patch, plus one."""
    base = build_synthetic_plans((32, 32))
    base.plans["configurations"][base.configuration_name]["batch_size"] = 57
    base = BasePlans(base.plans, base.configuration_name, base.dataset_json)
    layer_count, _, _, multiplication_count, _, _ = compute_cost_features(
        base, base.resolve_recipe(Recipe(batch_size=1))
    )
    return CostModel(base, [0.001 / layer_count, 0, 0, 0.001 / multiplication_count, 0, 0])


def test_fit_baseline_selects_largest_batch_size_with_enough_steps(cost_model):
    base = cost_model.base
    for batch_size in (2, 8, 32):
        seconds = 1.01 * MIN_BASELINE_STEPS * 0.001 * (batch_size + 1)
        configuration = fit_baseline(base, seconds, cost_model, Recipe())
        assert configuration["batch_size"] == batch_size
        assert cost_model.estimate_training_seconds(configuration) == pytest.approx(seconds, rel=0.03)
    assert fit_baseline(base, 1e9, cost_model, Recipe()) == base.resolve_recipe(Recipe())


def test_set_training_seconds_gives_cheaper_network_more_steps(cost_model):
    configurations = (cost_model.base.resolve_recipe(Recipe(filters=filters)) for filters in (8, 32))
    small, large = (set_training_seconds(configuration, 100, cost_model, Recipe()) for configuration in configurations)
    assert get_recipe(small).step_count > 3 * get_recipe(large).step_count


def test_cost_model_generalizes_to_unseen_configuration(cost_model):
    base, estimate_seconds = cost_model.base, cost_model.estimate_step_seconds
    recipes = [Recipe(filters=filters, batch_size=batch_size) for filters in (4, 16, 32) for batch_size in (2, 16)]
    timings = [(configuration, estimate_seconds(configuration)) for configuration in map(base.resolve_recipe, recipes)]
    unseen = base.resolve_recipe(Recipe(filters=24, batch_size=6))
    assert CostModel.fit(base, timings).estimate_step_seconds(unseen) == pytest.approx(
        estimate_seconds(unseen), rel=0.1
    )


def test_fixed_batch_and_patch_size_can_violate_memory_target():
    base = replace(build_synthetic_plans((256, 256)), memory_gb=1)
    estimator = RuntimeEstimator(CostModel(base, []), {})
    fitted, fixed = map(base.resolve_recipe, (Recipe(), Recipe(batch_size=64, patch_size=(256, 256))))
    assert ModelLimits().find_violation(fitted, estimator) is None
    assert ModelLimits().find_violation(fixed, estimator) == "--gpu-memory-target"
