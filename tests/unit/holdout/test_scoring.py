import pytest

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.holdout.scoring import score_holdout
from nnunet_meta.utils.filesystem import write_json


def write_summary(directory, overlaps):
    """24 cases. Each has 100 voxels of 'whole' if its entry in `overlaps` is not None, and none has 'core'."""
    empty = {"TP": 0, "n_ref": 0, "n_pred": 0}
    cases = [
        {
            "prediction_file": f"case{index}.nii.gz",
            "metrics": {
                "(1, 2)": empty if overlap is None else {"TP": overlap, "n_ref": 100, "n_pred": overlap},
                "2": empty,
            },
        }
        for index, overlap in enumerate(overlaps)
    ]
    write_json(directory / "summary.json", {"metric_per_case": cases, "mean": {}})
    return directory


@pytest.mark.parametrize(
    ("baseline_steps", "verdict"), [(2, "none"), (64, "none"), (62_499, "none"), (62_500, "worse")]
)
def test_score_holdout_excludes_true_negatives_and_requires_converged_baseline(tmp_path, baseline_steps, verdict):
    dataset, labels = Dataset("Dataset001_Sparse"), {"background": 0, "whole": [1, 2], "core": 2}
    write_json(dataset.preprocessed / "dataset.json", {"labels": labels, "file_ending": ".nii.gz"})
    predictions = {
        "model": write_summary(tmp_path / "model", [0] * 8 + [None] * 16),
        "baseline": write_summary(tmp_path / "baseline", [25] * 8 + [None] * 16),
    }
    scores = score_holdout(dataset, [predictions], None, baseline_steps)
    assert (scores.model_dice, scores.comparison.baseline_dice) == pytest.approx((0, 0.4))
    assert (scores.comparison.verdict, scores.comparison.patients) == (verdict, 8)
    assert scores.describe_labels() == [
        "True negatives (a label absent from both masks of a case): 40 for the model, 40 for the baseline",
        "Patients left out because both models have only true negatives: 16",
        "Labels in no reference mask, so only their false positives are scored: core",
        "Labels that the model never predicts: whole",
    ]
