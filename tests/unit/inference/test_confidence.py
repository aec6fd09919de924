import numpy as np
import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_meta.inference import sliding_window
from nnunet_meta.inference.case_summary import measure_volumes
from nnunet_meta.inference.confidence import ConfidenceMeter, compute_uncertainty

CPU = torch.device("cpu")
LABELS = LabelManager({"background": 0, "organ": 1, "tumor": 2}, None)
REGIONS = LabelManager({"background": 0, "organ": [1, 2], "tumor": 2}, [1, 2])
# (channel, z, y, x), with three voxels.
LABEL_PROBABILITIES = torch.tensor([[0.1, 0.8, 0.1], [0.3, 0.6, 0.1], [0.7, 0.2, 0.1]]).T[..., None, None]
REGION_PROBABILITIES = torch.tensor([[0.9, 0.7], [0.8, 0.05], [0.1, 0.25]]).T[..., None, None]


def compute_confidence(logits, labels):
    meter = ConfidenceMeter(labels, CPU)
    for slab in logits.split(2, 1):
        meter.add_logits(slab)
    return meter.compute_confidence()


@pytest.mark.parametrize("chunk_size", [1, 100])
def test_confidence_is_the_soft_dice_of_the_predicted_labels(chunk_size, monkeypatch):
    monkeypatch.setattr(sliding_window, "MAX_CHUNK_ELEMENTS", chunk_size)
    assert compute_confidence(LABEL_PROBABILITIES.log(), LABELS) == pytest.approx(2 * 1.4 / (2 + 1.6))
    expected = np.mean([2 * 1.7 / (2 + 1.8), 2 * 0.7 / (1 + 1)])
    assert compute_confidence(REGION_PROBABILITIES.logit(), REGIONS) == pytest.approx(expected)


def test_empty_mask_has_zero_confidence():
    assert compute_confidence(LABEL_PROBABILITIES[:, 2:].log(), LABELS) == 0


def test_uncertainty_is_the_error_probability_in_percent():
    assert compute_uncertainty(LABEL_PROBABILITIES.numpy(), LABELS).ravel().tolist() == [20, 40, 30]
    assert compute_uncertainty(REGION_PROBABILITIES.numpy(), REGIONS).ravel().tolist() == [30, 20, 25]


@pytest.mark.parametrize(
    ("spacing", "expected"), [((5, 2, 0.5), {"ml": 0.015}), ((1998, 2, 1), {"mm2": 6}), ((999, 1, 1), {})]
)
def test_volume_unit_follows_the_spacing(spacing, expected):
    volumes = measure_volumes(np.array([[[0, 1], [2, 2]]]), spacing, {"organ": [1, 2]})
    assert volumes == {"organ": pytest.approx({"voxels": 3} | expected)}
