from dataclasses import replace

import pytest

from nnunet_meta.recipe.fidelity import Fidelity
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.paper_scaling import iterate_resolutions, iterate_sizes
from nnunet_meta.recipe.resolver import count_stages, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.testing.plans import build_synthetic_plans

METHODS = ["pso-ga-unet", "ga-unet3plus", "cso-resnet-unet", "doghnn", "ftra-unet"]


def resolve(method, fidelity=None, values=None, patch=(512, 512), spacing=None, **keys):
    base = replace(build_synthetic_plans(patch, spacing), fits_to_memory=False)
    return resolve_candidate(base, BaseRecipe(method=method, keys=Recipe(**keys)), values or {}, fidelity)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("patch", "spacing"), [((512, 512), None), ((96, 96), None), ((20, 320, 256), (3.6, 0.6, 0.6))]
)
def test_fidelities_range_from_8_filters_to_published_recipe(method, patch, spacing):
    published = resolve(method, patch=patch, spacing=spacing)
    smallest, *_, largest = iterate_sizes(published, Recipe())
    assert resolve(method, largest, patch=patch, spacing=spacing) == published
    reduced = list(iterate_resolutions(published, Recipe(), smallest))
    assert reduced
    for fidelity in [*reduced, smallest]:
        configuration = resolve(method, fidelity, patch=patch, spacing=spacing)
        recipe = get_recipe(configuration)
        assert recipe.architecture == load_method(method).recipe.architecture
        assert (recipe.filters if isinstance(recipe.filters, int) else recipe.filters[0], recipe.batch_size) == (8, 2)
        assert configuration["spacing"][-1] == pytest.approx(published["spacing"][-1] / fidelity.resolution)
        assert configuration["patch_size"][-1] == published["patch_size"][-1] * fidelity.resolution
        assert count_stages(configuration) >= 5


def test_fidelity_scales_sampled_values_and_keeps_user_keys():
    fidelity = Fidelity(width=1 / 8, max_batch_size=8)
    values = {"filters": 128, "bottleneck": 1024, "dropout": 0.5, "batch_size": 64, "lr": 0.003}
    recipe = get_recipe(resolve("pso-ga-unet", fidelity, values))
    assert (recipe.filters, recipe.max_filters, recipe.bottleneck) == (16, 64, 128)
    assert (recipe.dropout, recipe.batch_size, recipe.lr) == (0.111, 8, 0.003)
    recipe = get_recipe(resolve("pso-ga-unet", fidelity, bottleneck=256, dropout=0.3, batch_size=20))
    assert (recipe.filters, recipe.bottleneck, recipe.dropout, recipe.batch_size) == (8, 256, 0.3, 20)
    assert get_recipe(resolve("ga-unet3plus", Fidelity(width=1 / 4), max_filters=64)).filters == (8, 8, 16, 16, 16)


def test_user_keys_fix_width_and_grid():
    overrides = Recipe(filters=32, patch_size=(128, 128))
    published = resolve("doghnn", **overrides.get_settings())
    sizes = list(iterate_sizes(published, overrides))
    assert {fidelity.width for fidelity in sizes} == {1}
    assert not list(iterate_resolutions(published, overrides, sizes[0]))


@pytest.mark.parametrize(("step_count", "expected_lr"), [(200, 1e-3), (10_000, 1e-4), (200_000, 1e-5)])
def test_short_training_raises_learning_rate_of_ga_unet3plus(step_count, expected_lr):
    recipe = get_recipe(resolve("ga-unet3plus", Fidelity(step_count=step_count)))
    assert (recipe.lr, recipe.cooldown) == (expected_lr, 0.5)


@pytest.mark.parametrize(
    ("step_count", "values", "keys", "expected_loss"),
    [
        (4999, {}, {}, "dice_ce"),
        (4999, {"loss": "focal"}, {}, "dice_ce"),
        (4999, {"loss": "boundary"}, {}, "boundary"),
        (4999, {}, {"loss": "bce"}, "bce"),
        (5000, {}, {}, "bce"),
    ],
)
def test_short_training_gets_a_dice_term_unless_the_user_set_the_loss(step_count, values, keys, expected_loss):
    assert get_recipe(resolve("ga-unet3plus", Fidelity(step_count=step_count), values, **keys)).loss == expected_loss
