import shutil

import numpy as np
import SimpleITK as sitk

from nnunet_meta.data.label_coverage import LabelCoverage
from nnunet_meta.training import runner, validation
from nnunet_meta.training.callbacks.early_stopping import EarlyStopping, split_for_early_stopping
from nnunet_meta.training.progress import ProgressLog
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.support import open_search, run_search_in_process


def build_coverage(values_by_case):
    return LabelCoverage({"whole": (1, 2), "core": (2,)}, lambda case: np.array([-1, 0, values_by_case[case]]))


def test_early_stopping_scores_foreground_and_discards_scores_of_version_0_1():
    progress, cases = ProgressLog(), list("abcdefgh")
    progress.get_series("stopping_score").extend([0.9, 0.8, 0.7])
    for labeled in ("ab", "cd", "ef", "gh"):
        coverage = build_coverage({case: 2 * (case in labeled) for case in cases})
        assert split_for_early_stopping(cases, None, coverage).val[0] in labeled
    stopping = EarlyStopping(1, progress)
    assert not stopping.is_patience_exhausted
    assert [stopping.record_score(score) for score in (0.3, 0.2)] == [True, False]
    assert (stopping.best_epoch, stopping.is_patience_exhausted) == (3, True)


def test_new_search_names_the_splits_that_lack_a_label(dataset):
    shutil.rmtree(dataset.preprocessed)
    for path in dataset.raw.glob("labelsTr/*"):
        mask = sitk.ReadImage(path)
        sitk.WriteImage(sitk.Minimum(mask, 1), path)
    config = open_search().search.config
    label = next(name for name, value in dataset.read_dataset_json()["labels"].items() if value == 2)
    assert list(config.missing_labels.values()) == [[label]] * 4
    assert f"Labels absent from fold 0's validation cases: {label}" in config.describe_scoring()


def test_resumed_search_of_version_0_1_scores_every_trial_by_its_own_rule(dataset, monkeypatch):
    search = open_search(trials=2).search
    stored = read_json(search.config_file)
    assert stored.pop("true_negative_dice") is None
    write_json(search.config_file, stored)
    rules, compute_score, read_case_dice = [], validation.compute_validation_score, runner.read_case_dice
    monkeypatch.setattr(
        validation,
        "compute_validation_score",
        lambda *arguments: rules.append(arguments[5]) or compute_score(*arguments),
    )
    monkeypatch.setattr(
        runner, "read_case_dice", lambda *arguments: rules.append(arguments[2]) or read_case_dice(*arguments)
    )
    run_search_in_process(trials=2)
    assert rules == [1] * sum(record.is_complete for record in search.trial_log.read_records()) != []
