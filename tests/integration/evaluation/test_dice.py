from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_meta.evaluation.dice import average_by_patient, compute_case_dice
from nnunet_meta.training.validation import compute_validation_score


def test_case_dice_follows_regions_and_skips_ignore_label():
    labels = LabelManager({"background": 0, "whole": (1, 2), "core": 2, "ignore": 3}, [1, 2])
    reference, prediction = np.array([0, 1, 2, 2, 3, 3]), np.array([1, 1, 1, 2, 2, 0])
    assert compute_case_dice(reference, prediction, labels) == pytest.approx((6 / 7 + 2 / 3) / 2)


def test_case_dice_omits_true_negatives_and_scores_false_positives():
    labels = LabelManager({"background": 0, "tumor": 1, "cyst": 2}, None)
    assert np.isnan(compute_case_dice(np.zeros(3), np.zeros(3), labels))
    assert compute_case_dice(np.zeros(3), np.array([0, 0, 1]), labels) == 0
    assert compute_case_dice(np.array([0, 0, 1]), np.zeros(3), labels) == 0
    assert compute_case_dice(np.array([0, 0, 1]), np.zeros(3), labels, true_negative_dice=1) == 0.5


def test_average_by_patient_omits_patients_without_score():
    scores, patients = {"a1": 0.8, "a2": np.nan, "b1": np.nan, "c1": 0.2}, {"a1": "a", "a2": "a", "b1": "b", "c1": "c"}
    assert average_by_patient(scores, patients) == 0.5
    assert average_by_patient({"b1": np.nan}, patients) == 0


def test_validation_score_gives_empty_prediction_no_dice():
    labels = LabelManager({"background": 0, "tumor": 1}, None)
    masks = {"lesion": np.array([[[0, 1, 1, 0]]]), "empty1": np.zeros((1, 1, 4)), "empty2": np.zeros((1, 1, 4))}
    store = {case: SimpleNamespace(mask=mask) for case, mask in masks.items()}

    def score_prediction(foreground, **options):
        logits = torch.tensor([[[0.0] * 4], [[200.0 * (2 * value - 1) for value in foreground]]])
        return compute_validation_score(lambda _: logits, labels, store, list(masks), None, **options)

    assert score_prediction([0, 0, 0, 0]).rank_value == 0
    assert score_prediction([0, 1, 1, 0])[:2] == pytest.approx((1 / 3, 1))
    assert score_prediction([0, 0, 0, 0], true_negative_dice=1).dice == pytest.approx(2 / 3)
