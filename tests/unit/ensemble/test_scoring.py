from types import SimpleNamespace

import numpy as np
import pytest

from nnunet_meta.ensemble.fitting import RuleFitter
from nnunet_meta.ensemble.rule import label_lesions
from nnunet_meta.ensemble.sparse_scoring import compute_mean_dice


def test_fitter_averages_by_patient_without_true_negatives():
    # Predicted and overlapping voxels, by region and case. Case 0 lacks region 1, and cases 1 and 2 lack both.
    counts, expected = np.array([[[4, 0, 0, 2], [0] * 4], [[2, 0, 0, 0], [0] * 4]]), np.array([[4, 0, 0, 0], [0] * 4])
    scores, patients = compute_mean_dice(counts, expected), {"a1": "a", "a2": "a", "b1": "b", "c1": "c"}
    assert scores == pytest.approx([0.5, np.nan, np.nan, 0], nan_ok=True)
    fitter = RuleFitter(SimpleNamespace(cases=list(patients)), {}, patients, "random", 1, 0)
    means = [fitter._build_averager(cases)(scores) for cases in (list(patients), ["a1", "b1"], ["b1"])]
    assert means == [0.25, 0.5, 0]


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (1, 1, 3), (3, 1, 1)])
def test_label_lesions_separates_voxels_in_a_thin_crop(shape):
    assert label_lesions(np.nonzero(np.reshape([1, 0, 1], shape))).tolist() == [1, 2]
