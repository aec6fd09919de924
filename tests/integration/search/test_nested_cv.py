import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.run import run
from nnunet_meta.commands.status import format_status, status
from nnunet_meta.data.grouping import find_shared_patients
from nnunet_meta.data.patients import read_patients
from nnunet_meta.data.splits import collect_cases
from nnunet_meta.search.state import find_search
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.support import read_dataset_folds
from tests.helpers.workers import SHALLOW_RECIPE, complete_search


def test_nested_run_scores_each_outer_fold_on_unseen_patients(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_meta.search.request.MIN_SEARCH_PATIENTS", 9)
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    monkeypatch.setattr("nnunet_meta.workflows.holdout_evaluation.select_postprocessing", lambda *_: None)
    report = run(1, nested=True, folds=[3], trials=2, set=SHALLOW_RECIPE)

    outer, patients = read_dataset_folds(dataset), read_patients(dataset)
    for fold in (0, 3):
        search = find_search(dataset, f"MetaPlans-outer{fold}", None)
        seen = collect_cases([*search.config.folds, search.config.inner])
        assert seen == set(outer[fold].train)
        assert not find_shared_patients(seen, outer[fold].val, patients)
        scored = {path.name.removesuffix(".nii.gz") for path in search.directory.glob("predictions/test/*/*.nii.gz")}
        assert scored == set(outer[fold].val)
    counts = [fold.comparison.patients for fold in report.folds]
    assert report.comparison.patients == sum(counts)
    pooled = sum(fold.model_dice * count for fold, count in zip(report.folds, counts, strict=True)) / sum(counts)
    assert report.model_dice == pytest.approx(pooled)
    assert "Nested cross-validation over the outer folds 0 3" in str(report)
    assert "This is a nested cross-validation" in report.page.read_text()
    assert report.comparison.verdict == "none"
    assert all("The baseline trained for" in text for text in (str(report), report.page.read_text()))
    assert "outer fold 3" in report.folds[1].page.read_text()
    assert format_status(status(1)).count("is finished") == 2


def test_nested_run_rejects_biased_setups_before_any_work(dataset):
    with pytest.raises(UserError, match="Drop --baseline, --test-fraction and --start-from"):
        run(1, nested=True, start_from=1)
    with pytest.raises(UserError, match="needs 10 patients"):
        run(1, nested=True)
    splits = read_json(path := dataset.preprocessed / "splits_final.json")
    write_json(path, [splits[0], splits[0]])
    with pytest.raises(UserError, match="twice"):
        run(1, nested=True)
    assert not dataset.results.exists()
