import csv
import json
from pathlib import Path

import pytest

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.compare import compare
from nnunet_meta.commands.contest import contest
from nnunet_meta.utils.filesystem import read_json, write_json
from nnunet_meta.workflows.method_spec import MethodSpec
from tests.helpers.support import SHORT_TRAINING, TRAINER, format_assignments, hash_directory

pytestmark = pytest.mark.usefixtures("without_html_page")

PAPER_METHOD = "ga-unet3plus:preprocessing=stock:filters=4:scale_filters=4"


def link_reference_masks(dataset):
    directory = dataset.results / "references"
    directory.mkdir()
    for path in dataset.raw.glob("labelsT?/*"):
        (directory / path.name).symlink_to(path)
    return directory


def test_contest_rejects_invalid_method_before_any_search(dataset):
    with pytest.raises(UserError, match=r"auto:sampler=annealing: .*annealing"):
        contest(1, ["auto", "auto:sampler=annealing"], budget="1h")
    assert not list(dataset.results.rglob("search.json"))


def test_contest_dry_run_returns_plan_of_each_method(dataset):
    comparison_plan = contest(1, ["auto:filters=4"], budget="1h", trials=2, set=SHORT_TRAINING, dry_run=True)
    assert comparison_plan.seconds == 7200
    assert comparison_plan.searches["auto:filters=4"].name == "MetaPlans-auto-filters-4"
    assert not list(dataset.results.rglob("search.json"))


def test_contest_scores_all_methods_on_same_patients(dataset, capsys):
    options = {"budget": "1h", "trials": 2, "set": SHORT_TRAINING, "test_fraction": 0.1}
    methods = ["auto:filters=4", f"{PAPER_METHOD}:sampler=ga"]
    table = contest(1, methods, **options)
    assert [row["name"] for row in table["rows"]] == ["baseline", *methods]
    searches = [read_json(path) for path in sorted(dataset.results.rglob("search.json"))]
    assert [search["sampler"] for search in searches] == ["auto", "ga"]
    baseline = dataset.get_model_directory(TRAINER, "MetaPlans-baseline", "2d")
    splits = read_json(baseline / "plans.json")["configurations"]["2d"]["nnunet_meta"]["splits"]
    assert splits == searches[0]["folds"] == searches[1]["folds"]

    directories = [row["predictions"] for row in table["rows"]]
    tests = compare(directories, dataset=1, only_predicted=True, reference=link_reference_masks(dataset))["comparisons"]
    for row, test in zip(table["rows"][1:], tests, strict=True):
        assert row["dice"]["mean"] == pytest.approx(test["model_mean"])
        assert row["dice"]["against_baseline"]["interval"] == pytest.approx(test["interval"])
        assert min(row["parameters"], row["search_seconds"], row["training_seconds"], row["hd95"]["mean"]) > 0
        assert [row[metric]["against_baseline"]["verdict"] for metric in ("dice", "hd95")] == ["none"] * 2
    page = Path(table["page"])
    assert f"The baseline trained for {table['baseline_steps']} steps" in page.read_text()
    assert "8 cases of 4 patients" in page.read_text()
    assert len(list(csv.DictReader(page.with_suffix(".csv").read_text().splitlines()))) == 3

    trained = hash_directory(baseline)
    flags = ["--budget", "1h", "--trials", "2", "--test-fraction", "0.1", "--set", *format_assignments(SHORT_TRAINING)]
    main(["contest", *reversed(methods), "-d", "1", *flags])
    assert str(page) in capsys.readouterr().out
    assert read_json(page.with_suffix(".json"))["rows"][0] == json.loads(json.dumps(table["rows"][0]))
    assert hash_directory(baseline) == trained


def test_contest_keeps_stored_decision_not_to_search(dataset):
    options = {"budget": "2s", "test_fraction": 0.1, "workers": 1, "set": {"mirror_axes": []}}
    spec = MethodSpec.parse(PAPER_METHOD)
    decision = {
        "budget": 2.0,
        "workers": 1,
        "trials": None,
        "device": None,
        "set": options["set"] | spec.recipe_overrides,
    }
    directory = dataset.results / "nnunet_meta_contests" / "MetaPlans__2d"
    write_json(directory / f"MetaPlans-{spec.slug}-no-search.json", decision)
    baseline, paper = contest(1, [PAPER_METHOD], **options)["rows"]
    assert (paper["candidates"], paper["search_seconds"]) == (0, 0)
    assert "architecture=unet3plus" in paper["recipe"]
    assert "architecture=unet " in baseline["recipe"]
    trained = hash_directory(dataset.results, "checkpoint_*")
    assert contest(1, [PAPER_METHOD], **options)["rows"][1]["recipe"] == paper["recipe"]
    assert hash_directory(dataset.results, "checkpoint_*") == trained
    with pytest.raises(UserError, match="A budget of 2s is too small for a search"):
        contest(1, [f"{PAPER_METHOD}:sampler=ga"], **options)
