from dataclasses import replace

from nnunet_meta.recipe.paper_recipe import describe_departures, resolve_request
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.stored import RecipeRequest
from nnunet_meta.testing.plans import build_synthetic_plans


def resolve_method(method, base, memory_gb=None, **keys):
    return resolve_request(base, RecipeRequest(method=method, set=Recipe(**keys), memory_gb=memory_gb))


def test_paper_epoch_is_one_pass_in_2d_and_nnunet_default_in_3d():
    recipe_2d, recipe_3d = (
        get_recipe(resolve_method("ga-unet3plus", build_synthetic_plans([64] * axes))) for axes in (2, 3)
    )
    assert (recipe_2d.epochs, recipe_2d.batch_size, recipe_2d.iterations_per_epoch) == (200, 16, 80 / 16)
    assert (recipe_3d.epochs, recipe_3d.batch_size, recipe_3d.iterations_per_epoch) == (1000, 2, 250)


def test_departures_list_changes_by_patch_size_and_overrides():
    configuration = resolve_method("ga-unet3plus", build_synthetic_plans((32, 32)), lr=0.001, max_filters=48)
    assert get_recipe(configuration).filters == (32, 32, 48, 48)
    printed = " ".join(describe_departures(configuration))
    assert "has 5 stages, and this one 4" in printed
    assert "has lr=1e-05, and this recipe 0.001" in printed
    narrow = resolve_method("doghnn", replace(build_synthetic_plans((32, 32)), fits_to_memory=False), filters=4)
    assert "has pretrained=imagenet, and this recipe none" in " ".join(describe_departures(narrow))


def test_paper_batch_then_patch_shrink_to_memory_target():
    base = build_synthetic_plans((256, 256))
    for gigabytes, batches, patch in ((40, [32], 256), (4, range(3, 32), 256), (0.5, [2], 192)):
        configuration = resolve_method("pso-ga-unet", base, gigabytes)
        assert configuration["batch_size"] in batches
        assert (min(configuration["patch_size"]) == 256) == (patch == 256)
        assert base.measure_network(configuration).estimate_bytes(configuration["batch_size"]) < gigabytes * 2**30
