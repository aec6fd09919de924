import pytest

from nnunet_meta import UserError
from nnunet_meta.recipe.schema import Recipe
from tests.helpers.support import SHORT_TRAINING, open_search, read_base_plans, run_search_in_process


def test_no_candidate_over_parameter_limit_is_trained_or_exported(dataset):
    result, base = run_search_in_process(max_parameters=2e5, trials=5, set=SHORT_TRAINING), read_base_plans(dataset)

    def count_parameters(trial):
        return base.measure_network(base.resolve_recipe(Recipe(**trial["recipe"]))).parameter_count

    trained = [trial for trial in result["trials"] if trial["state"] == "COMPLETE"]
    assert {(trial["is_baseline"], count_parameters(trial) > 2e5) for trial in trained} == {
        (True, True),
        (False, False),
    }
    assert len({trial["candidate"] for trial in trained}) == 5
    assert "over the limit of --max-parameters" in {trial["failure"] for trial in result["trials"]}
    assert not result["best"]["is_baseline"]


def test_infeasible_limit_is_rejected_before_search_is_stored(dataset, tmp_path):
    (tmp_path / "space.toml").write_text("pooling = ['max', 'average']")
    with pytest.raises(UserError, match="is within --max-prediction-time"):
        open_search(max_prediction_time="0.000001s", space=tmp_path / "space.toml")
    assert not dataset.get_search_directory("MetaPlans", "2d").exists()
