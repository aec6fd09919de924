import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.run import run
from nnunet_meta.commands.status import status
from nnunet_meta.search.budget.profiler import StepProfiler
from tests.helpers.workers import SHALLOW_RECIPE, complete_search

pytestmark = pytest.mark.usefixtures("dataset", "without_html_page")


@pytest.fixture(autouse=True)
def constant_step_time(monkeypatch):
    """nnU-Net's 250,000 steps take 42 minutes."""

    def profile_step(profiler, configuration):
        profiler.timings.append((configuration, 0.01))
        return 0.01

    monkeypatch.setattr(StepProfiler, "_profile_step", profile_step)
    monkeypatch.setattr("nnunet_meta.search.budget.cost_model.CostModel.estimate_step_seconds", lambda *_: 0.01)
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)


@pytest.mark.parametrize("search_options", [{"no_search": True}, {"trials": 9}])
def test_baseline_trains_by_default_only_within_quarter_of_budget(search_options):
    def plan_run(budget, baseline=None):
        return run(1, budget=budget, baseline=baseline, workers=1, dry_run=True, **search_options)

    assert (plan_run("166m").baseline_epochs, plan_run("167m").baseline_epochs) == (None, 1000)
    alone, compared = plan_run("30m"), plan_run("30m", "equal-time")
    assert alone.final_training_seconds == pytest.approx(2 * compared.final_training_seconds, rel=0.05)
    assert compared.baseline_epochs * 250 * 0.01 == pytest.approx(compared.final_training_seconds, rel=0.1)


def test_search_without_baseline_reports_interval_of_model():
    options = {"budget": "1h", "trials": 2, "set": SHALLOW_RECIPE}
    report = run(1, **options)
    assert report.comparison is None
    assert report.model_interval[0] <= report.model_dice <= report.model_interval[1]
    assert [trial["is_baseline"] for trial in status(1)["trials"]] == [False] * 3
    with pytest.raises(UserError, match="another --baseline"):
        run(1, baseline="equal-time", **options)


def test_no_search_compares_with_equal_time_baseline():
    report = run(1, no_search=True, baseline="equal-time", set=SHALLOW_RECIPE)
    assert (report.winner, report.recipe["optimizer"], report.comparison.patients) == ("finalist", "muon", 3)
    assert "nnU-Net's recipe, shortened" in report.baseline
