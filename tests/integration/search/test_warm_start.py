from dataclasses import replace

import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.support import RESENC, SHORT_TRAINING, TINY_RECIPE, open_search, run_search_in_process
from tests.helpers.workers import SHALLOW_RECIPE


def test_start_from_transfers_recipes_to_search_and_plan(dataset):
    # No baseline is within this limit, so the finalist wins.
    result = run_search_in_process(trials=3, set={**SHORT_TRAINING, "mirror_axes": [0]}, max_parameters=2e5)
    winner = result["best"]["recipe"]
    tuned = {key: winner[key] for key in ("optimizer", "lr", "filters", "max_filters", "norm", "loss")}

    first = run_search_in_process(name="Next", start_from=1, base_plans=RESENC, trials=2, set=SHORT_TRAINING)["trials"][
        1
    ]
    assert (tuned | {"architecture": "resenc"}).items() <= first["recipe"].items()

    write_dataset(generate_phantoms(3, 1, (16, 16, 16)), 2)
    plans = read_json(plan(2, "3d_fullres", start_from="1/MetaPlans/2d", set={"loss": "focal"}))
    recipe = get_recipe(plans["configurations"]["3d_fullres"])
    assert (tuned | {"loss": "focal"}).items() <= recipe.get_settings().items()
    assert (recipe.epochs, recipe.mirror_axes) == (1000, (0, 1, 2))

    with pytest.raises(UserError, match="Add --method auto"):
        plan(1, name="Other", start_from="1/MetaPlans", method="ftra-unet")


def test_start_from_rejects_search_that_saw_test_patients(dataset):
    run_search_in_process(trials=2, set=SHALLOW_RECIPE)
    with pytest.raises(UserError, match="chose its recipes on the patients of the test cases phantom"):
        open_search(name="Next", start_from=1, test_fraction=0.1)

    # The same images under other names, with other test patients.
    source = generate_phantoms(15, 1)
    loaders = [lambda load=load: replace(case := load(), name=f"x{case.name}") for load in source.loaders]
    write_dataset(replace(source, loaders=loaders), 2, test_fraction=0.5)
    with pytest.raises(UserError, match="the test cases xphantom"):
        plan(2, start_from=1)


def test_start_from_rejects_missing_or_unfinished_search(dataset):
    with pytest.raises(UserError, match=r"--start-from.*no search named 'Absent'"):
        plan(1, start_from="1/Absent")
    open_search(set=TINY_RECIPE)
    with pytest.raises(UserError, match="has not finished"):
        plan(1, name="Other", start_from=1)
