import numpy as np
import pytest
import tifffile
from PIL import Image

from nnunet_meta import UserError
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.data.patients import PATIENTS_FILE
from nnunet_meta.evaluation.formatting import format_evaluation
from nnunet_meta.io.scan import Scan
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.mask_files import (
    EMPTY,
    SHIFTED,
    TUMOR,
    make_blobs,
    make_box,
    write_masks,
)


def test_evaluate_omits_true_negatives_and_names_labels_never_predicted(evaluate_files):
    result = evaluate_files({"a": TUMOR, "b": 2 * TUMOR}, {"a": TUMOR, "b": EMPTY}, metrics="Dice, HD")
    assert result["cases"]["a"]["2"] == {"dice": None, "hd": None}
    assert result["mean"]["2"] == {"dice": 0, "hd": pytest.approx(np.linalg.norm(TUMOR.shape))}
    assert result["empty"]["2"] == {"both": 1, "prediction": 1, "reference": 0}
    assert (result["foreground"]["mean"]["dice"], result["never_predicted"]) == (0.5, ["2"])
    assert "Labels that the model never predicts: 2" in format_evaluation(result)


def test_evaluate_scores_empty_predictions_zero_on_100_labels(evaluate_files):
    references = {f"case{value}": value * TUMOR for value in range(1, 101)}
    result = evaluate_files(references, dict.fromkeys(references, EMPTY), metrics="dice")
    assert (result["foreground"]["mean"]["dice"], len(result["never_predicted"])) == (0, 100)


def test_evaluate_scores_false_positives_and_names_labels_without_reference(evaluate_files):
    references = {"a": TUMOR, "b": EMPTY, "c": EMPTY}
    result = evaluate_files(references, references | {"b": TUMOR}, labels=["1", "2"])
    assert (result["mean"]["1"]["dice"], result["mean"]["2"]["dice"]) == (0.5, None)
    assert (result["not_in_references"], result["never_predicted"]) == (["2"], [])
    assert "only their false positives are scored: 2" in format_evaluation(result)


def test_evaluate_weights_patients_equally(evaluate_files, tmp_path):
    write_json(tmp_path / "dataset.json", {"labels": {"background": 0, "tumor": 1}})
    write_json(tmp_path / PATIENTS_FILE, {"a1": "a", "a2": "a", "a3": "a", "b1": "b"})
    references = dict.fromkeys(("a1", "a2", "a3", "b1"), TUMOR)
    assert evaluate_files(references, references | {"b1": EMPTY})["mean"]["tumor"]["dice"] == 0.5
    assert evaluate_files(references, references | {"b1": EMPTY}, groups="..")["mean"]["tumor"]["dice"] == 0.75


@pytest.mark.parametrize(
    ("part", "spacing"), [(3, (0.5, 2)), (np.s_[3:4], (0.5, 2, 999)), (np.s_[3, :, None], (0.5, 999, 2))]
)
def test_evaluate_drops_axes_of_length_1(evaluate_files, part, spacing):
    references = {"a": TUMOR[part], "b": TUMOR[part]}
    result = evaluate_files(references, {"a": SHIFTED[part], "b": EMPTY[part]}, {"Spacing": spacing})["cases"]
    assert (result["a"]["1"]["hd"], result["a"]["1"]["assd"]) == pytest.approx((1, 11 / 24), abs=0.05)
    assert result["b"]["1"]["hd"] == pytest.approx(np.hypot(6, 24))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", ".png"), ("1", ".BMP"), ("P", ".png"), ("RGBA", ".png"), ("I;16", ".tif")]
)
def test_evaluate_measures_raster_images_in_pixels(tmp_path, mode, suffix):
    for name, mask in {"ref": TUMOR, "pred": SHIFTED}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(255 * mask[3]).convert(mode).save(tmp_path / name / f"a{suffix}", dpi=(300, 300))
        (tmp_path / name / f"._a{suffix}").write_text("AppleDouble metadata")
    result = evaluate(tmp_path / "ref", tmp_path / "pred")
    assert (result["foreground"]["mean"]["dice"], result["foreground"]["mean"]["hd"]) == (0.5, 2)
    assert result["distance_unit"] == "pixels"


@pytest.mark.parametrize("part", [3, np.s_[:]], ids=["2d", "3d"])
def test_evaluate_measures_converted_raster_images_in_pixels(tmp_path, part):
    predictions = write_masks(tmp_path / "pred", {"a": SHIFTED[part]})
    (references := tmp_path / "ref").mkdir()
    Scan(TUMOR[part]).save(references / "a.nii.gz")
    result = evaluate(references, predictions)
    assert (result["distance_unit"], result["mean"]["1"]["hd"]) == ("pixels", 2)


@pytest.mark.parametrize(
    ("part", "geometry", "unit"), [(3, {}, "pixels"), (3, {"Spacing": (0.5, 0.5)}, "mm"), (np.s_[:], {}, "mm")]
)
def test_evaluate_takes_distance_unit_from_header(evaluate_files, part, geometry, unit):
    assert evaluate_files({"a": TUMOR[part]}, {"a": SHIFTED[part]}, geometry)["distance_unit"] == unit


def test_evaluate_reads_tiff_spacing_from_sidecar(tmp_path):
    for name, mask in {"ref": TUMOR, "pred": SHIFTED}.items():
        write_json(tmp_path / name / "a.json", {"spacing": [5, 1, 0.25]})
        tifffile.imwrite(tmp_path / name / "a.tif", mask, compression="zlib")
    assert evaluate(tmp_path / "ref", tmp_path / "pred")["mean"]["1"]["hd"] == 0.5


def test_evaluate_is_invariant_to_format_dtype_and_header_rounding(evaluate_files, tmp_path):
    expected = evaluate_files({"a": TUMOR}, {"a": SHIFTED})
    other = write_masks(tmp_path / "other", {"a": SHIFTED * np.float32(0.9999999)}, ".nrrd", Origin=(1e-4, 0, 0))
    assert evaluate(tmp_path / "ref", other) == expected
    assert evaluate(tmp_path / "ref", write_masks(tmp_path / "gipl", {"a": SHIFTED}, ".gipl")) == expected


def test_wmh_protocol_matches_worked_example(evaluate_files):
    shape = (6, 20, 20)
    other = make_box((1, 3), (12, 15), (2, 5), shape=shape)
    reference = make_box((1, 3), (2, 8), (2, 8), shape=shape) + 2 * other
    prediction = make_box((1, 3), (3, 9), (3, 9), shape=shape) + other
    reference[4, 15, 15] = prediction[5, 1, 18] = 1
    masks = {"a": reference.astype(np.float32)}, {"a": prediction * np.float32(0.8)}
    result = evaluate_files(*masks, {"Spacing": (1, 1, 3)}, protocol="wmh")["cases"]["a"]
    expected = {"dice": 0.684932, "hd95": 1.414214, "avd": 0, "lesion_recall": 0.5, "lesion_f1": 0.5}
    assert list(result) == ["1"]
    assert {name: result["1"][name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_wmh_protocol_gives_empty_reference_full_recall(evaluate_files):
    result = evaluate_files({"a": EMPTY, "b": TUMOR}, {"a": TUMOR, "b": EMPTY}, protocol="WMH")
    assert [result["mean"]["1"][f"lesion_{name}"] for name in ("recall", "precision", "f1")] == [0.5, 0, 0]


def test_brats_protocol_scores_regions_and_empty_masks(evaluate_files):
    reference = 2 * TUMOR
    reference[3, 3, 3], reference[4, 4, 4] = 1, 4
    result = evaluate_files(
        {"a": reference, "b": 2 * TUMOR}, {"a": np.minimum(reference, 2), "b": 2 * TUMOR}, protocol="brats"
    )
    assert {name: scores["dice"] for name, scores in result["cases"]["a"].items()} == {
        "whole": 1,
        "core": 2 / 3,
        "enhancing": 0,
    }
    assert result["cases"]["a"]["enhancing"]["hd95"] == pytest.approx(np.linalg.norm(TUMOR.shape))
    assert (result["cases"]["b"]["core"]["dice"], result["cases"]["b"]["core"]["hd95"]) == (1, 0)


def test_brats_protocol_requires_numbering_for_value_3(evaluate_files, tmp_path):
    masks = {"a": 3 * TUMOR + make_box((7, 8), (0, 8), (0, 8))}, {"a": 3 * TUMOR}
    with pytest.raises(UserError, match="two numberings"):
        evaluate_files(*masks, protocol="brats")
    assert evaluate_files(*masks, protocol="brats", labels=["whole=1,2,3", "core=1,3"])["mean"]["core"]["dice"] == 2 / 3
    write_json(tmp_path / "dataset.json", {"labels": {"background": 0, "edema": 1, "non-enhancing": 2, "enhancing": 3}})
    assert evaluate_files(*masks, protocol="brats")["mean"]["core"]["dice"] == 1


def test_auc_uses_saved_probabilities(evaluate_files, tmp_path):
    masks = {"a": TUMOR, "b": EMPTY}, {"a": SHIFTED, "b": EMPTY}
    assert "auc" not in evaluate_files(*masks)["mean"]["1"]
    np.savez(tmp_path / "pred" / "a.npz", probabilities=np.stack([1.0 - SHIFTED, SHIFTED]))
    with pytest.raises(UserError, match=r"b\.npz"):
        evaluate_files(*masks)
    np.savez(tmp_path / "pred" / "b.npz", probabilities=np.stack([1.0 - EMPTY, EMPTY]))
    result = evaluate_files(*masks)
    assert result["cases"]["b"]["1"]["auc"] is None
    assert result["mean"]["1"]["auc"] == pytest.approx((result["cases"]["a"]["1"]["specificity"] + 0.5) / 2)


@pytest.mark.parametrize(
    ("prediction", "geometry", "cause"),
    [
        (None, {}, "no prediction"),
        (TUMOR[1:], {}, "shape"),
        (TUMOR, {"Spacing": (1, 1, 1.1)}, "spacing"),
        (TUMOR, {"Origin": (0, 0.5, 0)}, "origin"),
        (TUMOR, {"Direction": (-1, 0, 0, 0, -1, 0, 0, 0, 1)}, "direction"),
        (7 * TUMOR, {}, "value 7"),
        (-TUMOR.astype(np.int16), {}, "value -1"),
        (0.3 * TUMOR, {}, "0.3"),
        (np.stack([TUMOR] * 2), {}, "2 volumes"),
        (np.arange(TUMOR.size, dtype=np.int16).reshape(TUMOR.shape), {}, "over the limit"),
    ],
)
def test_evaluate_rejects_invalid_prediction_and_names_case(evaluate_files, tmp_path, prediction, geometry, cause):
    write_masks(tmp_path / "pred", {} if prediction is None else {"invalid": prediction}, **geometry)
    with pytest.raises(UserError, match=cause) as error:
        evaluate_files({"valid": TUMOR, "invalid": TUMOR}, {"valid": TUMOR}, csv=tmp_path / "m.csv")
    assert "invalid" in str(error.value)
    assert not (tmp_path / "m.csv").exists()


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".tif"])
def test_evaluate_rejects_truncated_file(tmp_path, suffix):
    mask = make_blobs(np.random.default_rng(0), (300, 300))
    directories = [write_masks(tmp_path / name, {"a": mask}, suffix) for name in ("ref", "pred")]
    content = (directories[1] / f"a{suffix}").read_bytes()
    (directories[1] / f"a{suffix}").write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(UserError, match=r"Case a .*damaged"):
        evaluate(*directories)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["hd96"]}, "Did you mean 'hd95'"),
        ({"protocol": "brat"}, "Did you mean 'brats'"),
        ({"labels": ["core=x"]}, "non-negative integers"),
        ({"tolerance": -1}, "tolerance"),
        ({"metrics": ["auc"]}, "--save_probabilities"),
    ],
)
def test_evaluate_rejects_invalid_option(evaluate_files, options, message):
    with pytest.raises(UserError, match=message):
        evaluate_files({"a": TUMOR}, {"a": TUMOR}, **options)


def test_evaluate_lists_excluded_cases(evaluate_files):
    result = evaluate_files({"a": TUMOR, "b": TUMOR}, {"a": TUMOR, "c": TUMOR}, only_predicted=True)
    assert result["left_out"] == {"no_prediction": ["b"], "no_reference": ["c"]}
    assert "Excluded, with no reference: c" in format_evaluation(result)
