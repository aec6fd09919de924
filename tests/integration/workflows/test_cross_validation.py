import shutil
from statistics import fmean

import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.compare import compare
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.run import run
from nnunet_meta.commands.status import status
from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.search.state import find_search
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.nnunet_commands import read_image_signatures, run_nnunet_predict
from tests.helpers.support import TRAINER
from tests.helpers.workers import SHALLOW_RECIPE, complete_search

OPTIONS = {"folds": [1], "seeds": 2, "trials": 2, "workers": 1, "set": SHALLOW_RECIPE}


@pytest.fixture(autouse=True)
def search_in_process(monkeypatch):
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    monkeypatch.setattr("nnunet_meta.search.ranking.select_winner", lambda *_, **__: 1)


def evaluate_dice(dataset, model, folds):
    return evaluate(dataset.raw / "labelsTr", model, folds=folds, metrics="dice")["foreground"]["mean"]["dice"]


def test_run_reports_folds_and_seeds_of_model_and_baseline(dataset, tmp_path, monkeypatch):
    report, search = run(1, **OPTIONS), find_search(dataset, "MetaPlans", None)
    models = [report.model_folder, *report.seed_folders]
    baselines = [search.get_confirmed_model_directory(0, repeat) for repeat in range(2)]
    assert [path.name for path in models] == [f"{TRAINER}__MetaPlans{suffix}__2d" for suffix in ("", "-seed2")]
    assert len({get_recipe(read_model_configuration(path)).seed for path in models}) == 2
    assert len(set(report.dice_by_seed["model"])) == 2
    assert all(text.startswith("folds 0 1") for text in (report.model, report.baseline))
    assert str(report.predictions["model"]) == f"predictions/test/{models[0].name}"

    directories = [sorted(search.directory.glob(f"predictions/test/*2d{suffix}")) for suffix in (".baseline", "")]
    [row] = compare(directories[0], dataset=1, versus=directories[1:])["comparisons"]
    assert (row["model_mean"], *row["interval"]) == pytest.approx((report.model_dice, *report.comparison.interval))
    assert read_image_signatures(run_nnunet_predict(dataset, tmp_path / "stock", TRAINER, "MetaPlans-seed2", "2d"))

    pooled = report.cross_validation
    for folds, model_dice, baseline_dice in [
        ([0, 1], pooled.model_dice, pooled.comparison.baseline_dice),
        ([1], pooled.folds[1].model_dice, pooled.folds[1].baseline_dice),
    ]:
        expected = [fmean(evaluate_dice(dataset, path, folds) for path in paths) for paths in (models, baselines)]
        assert [model_dice, baseline_dice] == pytest.approx(expected)
    assert "chose between the finalist and the baseline" in pooled.folds[0].selection
    assert "the candidates" in pooled.folds[1].selection
    for text in (str(report), report.page.read_text()):
        assert all(part in text for part in ("folds 0 1 took part in selection", "pooled", "Seeds of the baseline"))

    # Without test cases, and with a baseline that has one seed.
    monkeypatch.setattr("nnunet_meta.workflows.run.write_page", lambda *_, **__: None)
    shutil.rmtree(dataset.raw / "labelsTs")
    trials, external = status(1)["trials"], shutil.copytree(baselines[0], tmp_path / baselines[0].name)
    report = run(1, **OPTIONS, npz=True, baseline=external)
    assert status(1)["trials"] == trials
    assert (report.validation_folds, report.is_biased) == ([0, 1], True)
    assert report.model_dice == pytest.approx(pooled.model_dice, abs=1e-3)
    assert report.comparison.baseline_dice == pytest.approx(pooled.dice_by_seed["baseline"][0])
    cases = {case for fold in search.config.folds[:2] for case in fold.val}
    assert {path.stem for path in models[1].glob("fold_*/validation/*.npz")} == cases
    assert len(list((search.directory / report.predictions["baseline"]).glob("*.nii.gz"))) == len(cases)

    plan(1, set=SHALLOW_RECIPE, overwrite=True)
    assert not any(path.exists() for path in models)
    assert "nnunet_meta" not in read_json(dataset.get_plans_path("MetaPlans-seed2"))["configurations"]["2d"]


def test_run_rejects_seeds_whose_name_is_taken_or_nested(dataset):
    plan(1, name="MetaPlans-seed2", set=SHALLOW_RECIPE)
    with pytest.raises(UserError, match="--seeds needs the name 'MetaPlans-seed2'"):
        run(1, **OPTIONS, overwrite=True)
    with pytest.raises(UserError, match="Drop --seeds or --nested"):
        run(1, **OPTIONS, nested=True)
