"""`fuse` on trained models: a search's best recipes."""

import shutil

import pytest

from nnunet_meta import UserError
from nnunet_meta.commands import fuse
from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.recipe.resolver import get_recipe
from tests.helpers.nnunet_commands import run_nnunet_predict
from tests.helpers.support import SHORT_TRAINING, TRAINER, hash_directory, run_search_in_process


def test_learn_trains_and_fuses_the_best_recipes_of_a_search(dataset, tmp_path):
    (space := tmp_path / "space.toml").write_text("lr = { low = 0.001, high = 0.1 }")
    trials = run_search_in_process(space=space, set={**SHORT_TRAINING, "filters": 4, "max_filters": 16})["trials"]
    options = {"dataset": 1, "best": 3, "folds": [0, 1], "trials": 5, "output": tmp_path / "fusion.json"}
    for changes, message in (
        ({"best": 9}, "too few recipes"),
        ({"folds": [0]}, "needs 5 validation patients"),
        ({"folds": [7]}, "no fold 7"),
    ):
        with pytest.raises(UserError, match=message):
            fuse.learn(**options | changes)
    assert len(list(dataset.results.glob(f"{TRAINER}__*"))) == 1

    result = fuse.learn(**options)
    names = ["MetaPlans", "MetaPlans-2", "MetaPlans-3"]
    models = [dataset.get_model_directory(TRAINER, name, "2d") for name in names]
    assert [member["name"] for member in result["members"]] == [model.name for model in models]
    recipes = [get_recipe(read_model_configuration(model)) for model in models]
    assert len({recipe.lr for recipe in recipes}) == 3
    assert {recipe.lr for recipe in recipes} <= {trial["recipe"]["lr"] for trial in trials if trial["recipe"]}
    assert {recipe.step_count for recipe in recipes} == {4}
    assert (result["evidence"]["held_out"]["patients"], result["evidence"]["held_out"]["cases"]) == (6, 12)
    assert result["commands"][1].endswith("-p MetaPlans-2 -c 2d -f 0 1 --save_probabilities")

    before = hash_directory(dataset.results)
    assert fuse.learn(**options, overwrite=True) == result
    assert hash_directory(dataset.results) == before

    directories = [
        run_nnunet_predict(dataset, tmp_path / name, TRAINER, name, "2d", "--save_probabilities") for name in names
    ]
    assert fuse.apply(directories, tmp_path / "fused", result["file"])["cases"] == dataset.list_test_cases()
    with pytest.raises(UserError, match="not predicted by"):
        fuse.apply(directories[::-1], tmp_path / "swapped", result["file"])
    with pytest.raises(UserError, match="are test cases"):
        fuse.learn(directories, output=tmp_path / "leaked.json")
    with pytest.raises(UserError, match="its own training cases"):
        fuse.learn([shutil.move(models[0] / "fold_0", models[0] / "fold_all") / "validation"], output=tmp_path / "x")
