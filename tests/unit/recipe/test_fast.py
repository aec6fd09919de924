import math

import pytest

from nnunet_meta import UserError
from nnunet_meta.recipe.fast import create_fraction_counter, resolve_fast_recipe
from nnunet_meta.recipe.patch_growth import compute_mean_batch_size, list_patch_stages
from nnunet_meta.recipe.resolver import apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.testing.plans import build_synthetic_plans

BASE = build_synthetic_plans([64, 64], batch=32)
BASE.dataset_json["numTraining"] = 100
BASE.plans["original_median_shape_after_transp"] = [10, 64, 64]


def resolve_fraction(fraction, **overrides):
    return resolve_fast_recipe(BASE, create_fraction_counter(BASE, fraction), Recipe(**overrides))


def get_filters(configuration):
    return configuration["architecture"]["arch_kwargs"]["features_per_stage"]


def test_fast_recipe_grows_to_planned_size_and_spends_its_compute():
    fractions = [1e-5, 1e-4, 1e-3, 1e-2, 0.2]
    configurations = list(map(resolve_fraction, fractions))
    sizes = [(get_filters(entry)[0], entry["batch_size"], math.prod(entry["patch_size"])) for entry in configurations]
    assert all(list(column) == sorted(column) for column in zip(*sizes, strict=True))
    assert sizes[0][:2] == (8, 4)
    assert sizes[-1] == (32, 32, 64 * 64)
    assert get_filters(configurations[-1]) == get_filters(BASE.configuration)
    for fraction, configuration in zip(fractions, configurations, strict=True):
        expected = create_fraction_counter(BASE, fraction)(configuration)
        assert get_recipe(configuration).step_count == pytest.approx(expected, rel=0.03)


def test_fast_recipe_scales_regularization_with_training_length():
    short, long = (get_recipe(resolve_fraction(fraction)) for fraction in (1e-6, 0.2))
    assert (short.lr, short.weight_decay, short.augmentation_strength) == (0.02, 0.02, 0.3)
    assert (long.lr, long.weight_decay, long.augmentation_strength) == (0.0083, 0.00241, 1)


def test_fast_recipe_shrinks_patch_for_tiny_compute():
    assert math.prod(resolve_fraction(1e-6)["patch_size"]) < 64 * 64


def test_fast_recipe_keeps_user_keys():
    overrides = {"filters": 16, "batch_size": 3, "optimizer": "sgd", "epochs": 7, "patch_size": (64, 64)}
    configuration = resolve_fraction(1e-6, **overrides)
    recipe = get_recipe(configuration)
    assert {key: getattr(recipe, key) for key in overrides} == overrides
    assert (recipe.lr, get_filters(configuration)[-1]) == (0.01, 256)


@pytest.mark.parametrize(("growth", "first_batch_factor"), [("fixed_batch", 1), ("fixed_voxels", 4)])
def test_patch_stages_are_divisible_by_strides_and_end_on_full_patch(growth, first_batch_factor):
    configuration = apply_recipe(BASE.configuration, Recipe(patch_growth=growth))
    stages = list_patch_stages(configuration)
    assert [stage.patch_size[0] for stage in stages] == [32, 32, 48, 48, 64]
    assert (stages[0].batch_factor, stages[-1].batch_factor) == (first_batch_factor, 1)
    assert compute_mean_batch_size(configuration) == pytest.approx(32 if growth == "fixed_voxels" else 16.8)


@pytest.mark.parametrize("keys", [{"patch_growth": "fixed_batch"}, {"augmentation_strength": 0.5}])
def test_loader_keys_are_rejected_with_nnunet_loader(keys):
    with pytest.raises(UserError, match="augmentation=stock"):
        apply_recipe(BASE.configuration, Recipe(augmentation="stock", **keys))
    with pytest.raises(UserError, match="cascade"):
        apply_recipe(BASE.configuration | {"previous_stage": "3d_lowres"}, Recipe(**keys))
