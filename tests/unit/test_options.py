import pytest

from nnunet_meta import UserError
from nnunet_meta.options import RunOptions


def test_from_arguments_ignores_other_names_and_leaves_none_unset():
    options = RunOptions.from_arguments({"dataset": 4, "folds": None, "budget": "2m"}, "test")
    assert (options.model_fields_set, options.folds, options.budget) == ({"budget"}, [0], 120)


def test_dump_search_identity_has_keys_of_stored_searches():
    assert RunOptions().dump_search_identity().keys() == {
        *("method", "budget", "trials", "seed", "base_plans", "start_from", "paper_protocol"),
        *("gpu_memory_target", "max_parameters", "max_prediction_time"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"no_search": True, "trials": 4}, "--trials requires a search"),
        ({"no_search": True, "nested": True}, "--nested requires a search"),
        ({"no_search": True, "method": "doghnn"}, "--method requires a search"),
        ({"no_search": True, "recipe": "slow"}, "'fast' or 'stock'"),
        ({"recipe": "stock"}, "requires --no-search"),
    ],
)
def test_run_options_reject_conflicts_with_no_search(arguments, message):
    with pytest.raises(UserError, match=message):
        RunOptions.parse(arguments, "run")
