import json
import shlex
import shutil
from statistics import fmean
from unittest.mock import patch

import pytest
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_meta import UserError
from nnunet_meta.commands.demo import demo
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.run import run
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.patients import PATIENTS_FILE
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.holdout.result import RunReport
from nnunet_meta.search.budget.allocation import Workload, allocate_by_time
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.logging import logger
from tests.helpers.support import TINY_RECIPE, TRAINER, build_trainer, format_assignments, hash_directory, run_command

RECIPE = {**TINY_RECIPE, "iterations_per_epoch": 20}


def test_run_reports_dice_of_printed_predict_command(dataset):
    inputs = hash_directory(dataset.raw) | hash_directory(dataset.preprocessed)
    command = [*shlex.split("nnunet-meta run -d 1 --trials 3 --workers 2 -f 1 --set"), *format_assignments(RECIPE)]
    output = run_command(*command, cold=True)
    for expected in ("Selected recipe", "6 cases of 3 patients", "95% paired interval", "Verdict: ", "report.html"):
        assert expected in output
    assert inputs.items() <= (hash_directory(dataset.raw) | hash_directory(dataset.preprocessed)).items()

    words = shlex.split(next(line for line in output.splitlines() if "nnunet-meta predict" in line))
    run_command("nnUNetv2_predict", *words[2:], "-npp", 1, "-nps", 1)
    prediction_directory = words[words.index("-o") + 1]
    cases = [
        compute_metrics(str(mask), f"{prediction_directory}/{mask.name}", SimpleITKIO(), [1, 2])
        for mask in (dataset.raw / "labelsTs").iterdir()
    ]
    expected_dice = fmean(metrics["Dice"] for case in cases for metrics in case["metrics"].values())
    search_directory = dataset.get_search_directory("MetaPlans", "2d")
    report = read_json(search_directory / "report.json")
    assert report["model"].startswith("folds 0 1")
    assert report["comparison"]["model_dice"] == pytest.approx(expected_dice, abs=1e-3)

    model_directory = dataset.get_model_directory(TRAINER, "MetaPlans", "2d")
    model_files = hash_directory(model_directory)
    # A copy of the results changes modification times, which must not cause new predictions.
    for checkpoint in dataset.results.rglob("checkpoint_final.*"):
        checkpoint.touch()
    mask_times = {path: path.stat().st_mtime_ns for path in search_directory.glob("predictions/test/*/*.nii.gz")}
    assert f"Verdict: {report['comparison']['verdict']}" in run_command(*command)
    assert hash_directory(model_directory) == model_files
    assert {
        path: path.stat().st_mtime_ns for path in search_directory.glob("predictions/test/*/*.nii.gz")
    } == mask_times
    assert json.loads(run_command("nnunet-meta", "status", "-d", 1, "--json"))["stage"] == "finished"


@pytest.mark.usefixtures("without_html_page")
def test_run_uses_finished_model_as_baseline(dataset):
    build_trainer(plan(1, name="Earlier", set=TINY_RECIPE)).run_training()
    earlier = dataset.get_model_directory(TRAINER, "Earlier", "2d")
    with pytest.raises(UserError, match="trained on"):
        run(1, baseline=earlier, test_fraction=0.1, trials=2, set=RECIPE)
    with pytest.raises(UserError, match="is not a finished model"):
        run(1, baseline=dataset.results, trials=2, set=RECIPE)

    report = run(1, baseline=earlier, trials=2, set=RECIPE)
    assert report.baseline == f"fold 0, 2 epochs: {earlier.name}"
    assert report.comparison.patients == 3


def test_run_reports_missing_test_cases_and_patients(copy_dataset):
    dataset = copy_dataset("2d-regions-ignore")
    shutil.rmtree(dataset.raw)
    (dataset.preprocessed / PATIENTS_FILE).unlink(missing_ok=True)
    report = run(1, trials=2, set=RECIPE)
    for text in (str(report), report.page.read_text()):
        assert "by case; patients unknown" in text
        assert "This estimate is biased" in text
    assert "Worst: " in report.page.read_text()


@pytest.mark.usefixtures("without_html_page")
def test_run_excludes_holdout_patients_from_folds_and_keeps_splits_file(dataset):
    shutil.rmtree(dataset.raw / "labelsTs")
    splits = (dataset.preprocessed / "splits_final.json").read_bytes()
    report = run(1, trials=2, set=RECIPE, test_fraction=0.17)

    assert (report.judged_on, report.comparison.patients) == ("test", 2)
    folds = read_json(report.model_folder / "plans.json")["configurations"]["2d"]["nnunet_meta"]["splits"]
    scored = {path.name.removesuffix(".nii.gz") for path in dataset.results.rglob("predictions/test/*/*.nii.gz")}
    assert len(scored) == 4
    assert not scored & {case for fold in folds for case in fold["train"] + fold["val"]}
    assert (dataset.preprocessed / "splits_final.json").read_bytes() == splits


def test_dry_run_returns_plan_and_stores_nothing(nnunet_root, caplog):
    write_dataset(generate_phantoms(15, 1), 1)
    with patch.object(logger, "propagate", True):
        search_plan = run(1, budget="2h", folds=[0, 1], dry_run=True)
    assert (search_plan.seconds, list(search_plan.folds)) == (7200, [0, 1])
    for expected in ("2.00 hours", "% of nnU-Net's", "patch ", "folds     0 1", " GB"):
        assert expected in caplog.text
    written = [path for name in ("preprocessed", "results") for path in hash_directory(nnunet_root / f"nnUNet_{name}")]
    assert [path for path in written if path.suffix != ".lock"] == []


def test_demo_raises_budget_on_slow_machine(tmp_path, monkeypatch):
    budgets = []

    def run_slowly(_, options):
        budgets.append(options.budget)
        allocate_by_time(Workload(1, 1, 30, 30, 1e6, 2, 2), options.budget, None)
        return RunReport.model_construct()

    monkeypatch.setattr("nnunet_meta.workflows.demo.start_run", run_slowly)
    demo(tmp_path / "demo")
    assert len(budgets) == 2
    assert budgets[0] == 170 < budgets[1]
