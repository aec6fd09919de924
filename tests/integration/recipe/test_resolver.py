import random
from dataclasses import replace

import optuna
import pytest
import torch

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.resolver import apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.plugins import load_plugin
from tests.helpers.support import RESENC, TINY_RECIPE, TRAINER, build_trainer, hash_directory, read_base_plans

DEFAULT_SPACE = SearchSpace.from_table(load_method("auto").space, "auto")


@pytest.mark.parametrize("plans", ["nnUNetPlans", RESENC])
@pytest.mark.parametrize("kind", ["2d", "3d"])
def test_sampled_recipes_build_networks_that_match_their_plans(copy_dataset, kind, plans):
    base, rng = replace(read_base_plans(copy_dataset(kind), plans), fits_to_memory=False), random.Random(0)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    for _ in range(8):
        fixed = Recipe(depth=rng.choice([3, 4]), upsampling=rng.choice(["transposed", "interpolation"]))
        configuration = resolve_candidate(base, BaseRecipe(keys=fixed), DEFAULT_SPACE.suggest(study.ask(), fixed))
        assert apply_recipe(configuration, get_recipe(configuration)) == configuration
        patch = configuration["patch_size"]
        with torch.device("meta"):
            outputs = build_network(configuration, 1, 3, deep_supervision=True)(torch.empty(2, 1, *patch))
        expected = [[size >> stage for size in patch] for stage in range(fixed.depth - 1)]
        assert [list(output.shape[2:]) for output in outputs] == expected


def test_resolve_recipe_shrinks_batch_then_patch_unless_set(dataset):
    base = read_base_plans(dataset)
    recipe = Recipe(depth=3)
    large, medium, small = (
        replace(base, memory_gb=gb).resolve_recipe(recipe, suggested_batch=64) for gb in (8, 0.02, 0.001)
    )
    assert large["batch_size"] == 64 > medium["batch_size"] > small["batch_size"] == 2
    assert large["patch_size"] == medium["patch_size"] > small["patch_size"]
    fixed = replace(base, memory_gb=0.001).resolve_recipe(Recipe(batch_size=9, patch_size=(32, 32)))
    assert (fixed["batch_size"], fixed["patch_size"]) == (9, [32, 32])


def test_plan_rejects_key_unsupported_by_architecture(dataset, monkeypatch):
    monkeypatch.setattr(load_plugin("architecture", "unet"), "recipe_keys", frozenset({"filters"}))
    with pytest.raises(UserError, match="'unet' has no pooling"):
        plan(1, set={"pooling": "max"})


def test_plans_names_train_into_separate_directories(dataset):
    before = hash_directory(dataset.preprocessed)
    for name, rate in (("Slow", 0.001), ("Fast", 0.1)):
        build_trainer(plan(1, name=name, set={**TINY_RECIPE, "lr": rate})).run_training()
    for name, rate in (("Slow", 0.001), ("Fast", 0.1)):
        plans = read_json(dataset.get_model_directory(TRAINER, name, "2d") / "plans.json")
        stored = plans["configurations"]["2d"]["nnunet_meta"]
        assert (stored["format"], stored["recipe"]["lr"], stored["recipe"]["momentum"]) == (1, rate, 0.99)
    assert before.items() <= hash_directory(dataset.preprocessed).items()


def test_plan_overwrite_deletes_model_only_for_changed_recipe(dataset):
    build_trainer(plan(1, set=TINY_RECIPE)).run_training()
    model = dataset.get_model_directory(TRAINER, "MetaPlans", "2d")
    plan(1, set=TINY_RECIPE, overwrite=True)
    assert model.is_dir()
    plan(1, set={**TINY_RECIPE, "lr": 0.1}, overwrite=True)
    assert not model.exists()
