import csv

import pytest

from nnunet_meta.commands.report import report
from nnunet_meta.report.builder import get_assets_directory
from nnunet_meta.report.plots import hyperparameters
from nnunet_meta.report.search_history import SearchHistory
from nnunet_meta.search.trial_log import BASELINE, TrialKey
from tests.helpers.support import (
    TINY_RECIPE,
    open_search,
    run_search_in_process,
)


def read_table(page, name):
    return list(csv.DictReader((get_assets_directory(page) / f"table-{name}.csv").read_text().splitlines()))


def test_report_of_running_search_ranks_parameters(dataset):
    search = open_search(sampler="pso").search
    assert "No candidate has a score yet" in report(1).read_text()
    for candidate in range(1, 31):
        trial = search.trial_log.start_trial(
            TrialKey(candidate, rung=0), {"lr": 0.001 * (candidate * 7 % 30 + 1) * 0.99}, worker="test"
        )
        lr = trial.suggest_float("lr", 0.0005, 0.03, log=True)
        trial.suggest_categorical("norm", ["instance", "batch"])
        search.trial_log.record_plan(trial.number, {"params": trial.params, "recipe": TINY_RECIPE})
        search.trial_log.complete_trial(trial.number, 30 * lr, {"dice": 30 * lr, "seconds": 1})
    search.trial_log.fail_trial(search.trial_log.start_trial(TrialKey(31, rung=0), {}, "test").number, "diverged")
    search.trial_log.start_trial(TrialKey(BASELINE, rung=0), {}, "test")
    with search.store.lock("test"):
        page = report(1)
    for part in ("No verdict yet", "still running", "diverged", "Best recipe so far"):
        assert part in page.read_text()
    assert read_table(page, "importances")[0]["parameter"] == "lr"
    assert hyperparameters.compute_correlations(SearchHistory(search))["Dice"]["lr"] == pytest.approx(1)
    assert [row["candidates"] for row in read_table(page, "generations")] == ["5"] * 6


def test_report_of_3d_search_without_test_cases_uses_validation_cases(copy_dataset):
    copy_dataset("3d-regions")
    run_search_in_process(trials=2)
    page = report(1)
    assert "This estimate is biased" in page.read_text()
    assert {row["label"] for row in read_table(page, "metrics")} == {"whole", "core"}
    dice = float(read_table(page, "metrics")[0]["dice"])
    assert f"| whole | model | {dice:.4f} (" in (get_assets_directory(page) / "table-summary.md").read_text()
    assert f"whole & model & {dice:.4f} (" in (get_assets_directory(page) / "table-summary.tex").read_text()
    assert len(list(get_assets_directory(page).glob("figure-case-*.svg"))) == 3
