import csv

import numpy as np
import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.mask_files import (
    SHIFTED,
    TUMOR,
    make_blobs,
    make_box,
    write_masks,
)

SPACING = (3, 1, 0.5)


@pytest.mark.parametrize("options", [{}, {"protocol": "wmh"}, {"labels": {"whole": [1, 2], "core": 2}, "tolerance": 2}])
@pytest.mark.parametrize("shape", [(6, 12, 10), (1, 12, 10), (12, 10)], ids=str)
def test_evaluate_arrays_equals_files(tmp_path, shape, options):
    rng, spacing = np.random.default_rng(0), SPACING[-len(shape) :]
    sides = [{case: make_blobs(rng, shape) + make_blobs(rng, shape) for case in ("a1", "a2", "b1")} for _ in range(2)]
    directories = [write_masks(tmp_path / str(side), sides[side], Spacing=spacing[::-1]) for side in range(2)]
    expected = evaluate(*directories, groups="[ab]", **options)
    assert evaluate(*sides, spacing=spacing, groups="[ab]", **options) == expected
    assert (len(expected["patients"]), expected["distance_unit"]) == (2, "mm")


@pytest.mark.parametrize(("spacing", "distance", "unit"), [(None, 2, "pixels"), (np.float32(SPACING), 1, "mm")])
def test_evaluate_scores_single_array(spacing, distance, unit):
    result = evaluate(TUMOR, SHIFTED, spacing=spacing, metrics=["dice", "hd"])
    assert (result["cases"], result["distance_unit"]) == ({"case": {"1": {"dice": 0.5, "hd": distance}}}, unit)


def test_evaluate_takes_spacing_by_case():
    references, predictions = dict.fromkeys("ab", TUMOR), dict.fromkeys("ab", SHIFTED)
    cases = evaluate(references, predictions, spacing={"a": SPACING, "b": (1, 1, 4)})["cases"]
    assert (cases["a"]["1"]["hd"], cases["b"]["1"]["hd"]) == (1, 8)
    with pytest.raises(UserError, match="Case 'b': spacing needs one value for each axis"):
        evaluate(references, predictions, spacing={"a": SPACING})


@pytest.mark.parametrize(
    "convert", [np.bool_, np.float32, np.int64, np.asfortranarray, lambda mask: np.broadcast_to(mask, (1, *mask.shape))]
)
def test_evaluate_accepts_any_dtype_and_layout_without_changing_inputs(convert):
    prediction = convert(SHIFTED)
    assert evaluate(TUMOR, prediction, spacing=SPACING) == evaluate(TUMOR, SHIFTED, spacing=SPACING)
    assert np.array_equal(prediction.squeeze(), make_box((2, 6), (2, 6), (4, 8)))


def test_evaluate_arrays_uses_dataset_labels_and_writes_csv(nnunet_root):
    dataset_json = {"labels": {"background": 0, "tumor": 1}, "file_ending": ".nii.gz"}
    write_json(nnunet_root / "nnUNet_raw" / "Dataset001_Boxes" / "dataset.json", dataset_json)
    path = nnunet_root / "scores.csv"
    result = evaluate({"a": TUMOR, "b": TUMOR}, {"a": SHIFTED, "c": TUMOR}, dataset=1, only_predicted=True, csv=path)
    assert result["left_out"] == {"no_prediction": ["b"], "no_reference": ["c"]}
    rows = csv.DictReader(path.read_text().splitlines())
    assert [(row["case"], row["label"], row["dice"]) for row in rows] == [("a", "tumor", "0.5")]


@pytest.mark.parametrize(
    ("reference", "prediction", "options", "message"),
    [
        (TUMOR, "predictions", {}, "both be directories, or both be arrays"),
        ("references", "predictions", {"spacing": SPACING}, "spacing applies only to arrays"),
        ([TUMOR[3]] * 2, [TUMOR[3]] * 2, {}, "the reference is a list"),
        (TUMOR, TUMOR[1:], {}, r"the prediction has the shape \(7, 12, 12\)"),
        (TUMOR, np.stack([TUMOR] * 2), {}, "the prediction must be a 2D or 3D array"),
        (TUMOR[3, 3], TUMOR[3, 3], {}, "the reference must be a 2D or 3D array"),
        (TUMOR[:0], TUMOR[:0], {}, "the reference must be a 2D or 3D array"),
        (TUMOR.astype(str), TUMOR, {}, "array of labels; got <U"),
        (TUMOR, 0.3 * TUMOR, {}, "contains 0.3"),
        (TUMOR, TUMOR, {"spacing": (1, 1)}, "one value for each axis"),
        (TUMOR, TUMOR, {"spacing": (1, 1, 0)}, "spacing.*greater than 0"),
        (TUMOR, TUMOR, {"spacing": (1, 1, np.nan)}, "spacing"),
        (TUMOR, TUMOR, {"metrics": "auc"}, "only to directories"),
        (TUMOR, TUMOR, {"folds": [0]}, "only to directories"),
        ({"a": TUMOR, "b": TUMOR}, {"a": TUMOR}, {}, "no prediction for b"),
        ({}, {}, {}, "reference must map at least one case name"),
        ({"0": TUMOR}, {0: TUMOR}, {}, "prediction must map at least one case name"),
    ],
)
def test_evaluate_rejects_invalid_arrays(reference, prediction, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(reference, prediction, **options)
