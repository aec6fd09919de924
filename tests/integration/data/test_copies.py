"""Copies and near copies count as one patient in every split."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.patients import COPIES_FILE, PATIENTS_FILE, read_copies
from nnunet_meta.data.source import Case, Source
from nnunet_meta.evaluation.formatting import format_evaluation
from nnunet_meta.io.scan import Scan
from nnunet_meta.options import PlanOptions, RunOptions
from nnunet_meta.preprocessing import copy_detection
from nnunet_meta.preprocessing.cohort import build_cohort
from nnunet_meta.search.nested_cv import restrict_to_outer_fold
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.near_copies import generate_image
from tests.helpers.support import TINY_RECIPE, build_trainer, open_search, read_dataset_folds


def assert_undivided(groups, *sides):
    assert all(sum(not set(group).isdisjoint(side) for side in sides) <= 1 for group in groups)


def test_convert_keeps_near_copies_together_and_cohort_reuses_its_record(monkeypatch):
    def load_case(index):
        image = generate_image(index // 2)[4 * (index % 2) :]
        return Case(f"c{index:02}", None, [Scan(image)], Scan((image > 100).astype(np.uint8)))

    loaders = [lambda index=index: load_case(index) for index in range(30)]
    dataset = write_dataset(Source("Copies", ["US"], {"background": 0, "lesion": 1}, loaders), 1)
    groups = [[f"c{index:02}", f"c{index + 1:02}"] for index in range(0, 30, 2)]
    assert read_copies(dataset) == groups
    for fold in read_dataset_folds(dataset):
        assert_undivided(groups, fold.train, fold.val, dataset.list_test_cases())
    monkeypatch.delattr(copy_detection, "summarize_images")
    assert build_cohort(dataset, PlanOptions()).uses_default_splits


def replace_with_copy(dataset, original, case, directory="imagesTr"):
    image = sitk.ReadImage(dataset.raw / "imagesTr" / f"{original}_0000.nii.gz")
    sitk.WriteImage(2 * image + 5, dataset.raw / directory / f"{case}_0000.nii.gz")


@pytest.fixture
def user_dataset(dataset):
    """Raw data without patients. Fold 0 validates a copy of a training case, and a test case is a copy too."""
    shutil.rmtree(dataset.preprocessed)
    for name in (PATIENTS_FILE, COPIES_FILE):
        (dataset.raw / name).unlink()
    fold, test_case = read_dataset_folds(dataset)[0], dataset.list_test_cases()[0]
    replace_with_copy(dataset, fold.train[0], fold.val[0])
    replace_with_copy(dataset, fold.train[2], test_case, "imagesTs")
    return dataset, sorted([fold.train[0], fold.val[0]]), test_case


def test_every_split_of_user_dataset_keeps_copies_together(user_dataset):
    dataset, group, test_case = user_dataset
    expected_training = sorted({*read_dataset_folds(dataset)[0].train, *group})
    assert sorted(build_cohort(dataset, PlanOptions()).folds[0].train) == expected_training
    for new_splits, fraction in [(False, 0), (True, 0), (True, 0.2), (True, 0.4), (True, 0.6)]:
        cohort = build_cohort(dataset, PlanOptions(new_splits=new_splits), fraction)
        assert group in cohort.copies
        assert not cohort.uses_default_splits
        for index, fold in enumerate(cohort.folds):
            assert_undivided(cohort.copies, fold.train, fold.val, cohort.all_test_cases)
            inner = restrict_to_outer_fold(index, cohort, RunOptions())[0]
            assert_undivided(cohort.copies, inner.folds[0].train, inner.folds[0].val, inner.holdout_cases)

    session = open_search()
    config, cohort = session.search.config, session.request.cohort
    assert (cohort.leaked_cases, cohort.test_cases) == ([test_case], dataset.list_test_cases()[1:])
    assert_undivided([group], config.inner.train, config.inner.val, config.folds[0].val)
    assert not config.knows_patients

    scores = evaluate(dataset.raw / "labelsTs", dataset.raw / "labelsTs")
    assert (list(scores["cases"]), scores["left_out"]["a_copy_in_training"]) == (cohort.test_cases, [test_case])
    assert "patients unknown" in format_evaluation(scores)


def test_copies_are_found_without_raw_data_and_reach_the_trainer(user_dataset):
    dataset, group, _ = user_dataset
    plan(1, set=TINY_RECIPE)
    shutil.rmtree(dataset.raw)
    (dataset.preprocessed / COPIES_FILE).unlink()
    copy_detection._records_by_directory.clear()
    trainer = build_trainer(plan(1, name="NoRaw", new_splits=True, set={**TINY_RECIPE, "early_stopping": 2}))
    assert read_json(dataset.preprocessed / COPIES_FILE)["groups"] == [group]
    assert trainer.patients[group[0]] == trainer.patients[group[1]]
    assert_undivided([group], *trainer.do_split())


def test_cohort_compares_changed_image_again(dataset):
    assert build_cohort(dataset, PlanOptions()).copies == []
    fold = read_dataset_folds(dataset)[0]
    replace_with_copy(dataset, fold.train[0], fold.val[0])
    cohort = build_cohort(dataset, PlanOptions())
    # Both scans of the validation patient follow the copy.
    assert cohort.folds[0].val == fold.val[2:]


def test_search_stored_without_copies_resumes_on_its_own_splits(user_dataset, monkeypatch):
    dataset, _, test_case = user_dataset
    with monkeypatch.context() as patch:
        patch.setattr(copy_detection, "group_summaries", lambda _: [])
        config = open_search().search.config
    (dataset.preprocessed / COPIES_FILE).unlink()
    copy_detection._records_by_directory.clear()
    resumed = open_search()
    assert (resumed.search.config, resumed.request.cohort.folds) == (config, read_dataset_folds(dataset))
    assert resumed.request.cohort.leaked_cases == [test_case]
    with pytest.raises(UserError, match="another split of patients"):
        open_search(groups=r"phantom_(\d+)")
