"""The table, flags and uncertainty maps of `predict` and `Model.assess`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta.cli import main
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.commands.predict import SomeCasesFailed, predict
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.case_summary import NO_SUMMARY_FLAG, TABLE_FILE
from nnunet_meta.inference.model import Model
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.synthetic_models import (
    edit_model,
    generate_ball,
    make_image,
    read_summary_table,
    write_case,
    write_model,
)

OUTPUT = Path("out")
CASES = ["007", "=1+1", "coarse"]
VOXELS = generate_ball((2, 32, 24), 1, 0)[0][0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """nnU-Net's own trainer. The plans swap two axes, which the fingerprint does not."""
    directory = write_model(tmp_path_factory.mktemp("results"), (32, 32), 1, None, steps=0)
    edit_model(directory, plans={"transpose_forward": [0, 2, 1], "transpose_backward": [0, 2, 1]})
    foreground = {"min": 250, "percentile_00_5": 350, "percentile_99_5": 550, "max": 600}
    fingerprint = {
        "spacings": [[1, 1.25, 0.75]],
        "shapes_after_crop": [[2, 40, 20]],
        "foreground_intensity_properties_per_channel": {"0": foreground},
    }
    write_json(directory / FINGERPRINT_FILE, fingerprint)
    return directory


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [make_image(VOXELS, "RAS"), make_image(VOXELS * 10, "LPS"), make_image(VOXELS[:, ::2, ::2], "LPS")]
    images[2].SetSpacing((1.5, 2.5, 1))
    for case, image in zip(CASES, images, strict=True):
        write_case(Path("images"), case, [image])


def run_predict(model, output=OUTPUT, **options):
    return predict("images", output, model=model, mirroring=False, training_orientation="LPS", **options)


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def test_command_and_model_report_the_same_case(model, capsys):
    options = ["--disable_tta", "--training-orientation", "LPS", "--save_uncertainty", "--save_probabilities"]
    main(["predict", "-i", "images", "-o", "out", "-m", str(model), *options])
    assert "2 scan(s) are far from the model's training data: =1+1, coarse" in capsys.readouterr().out
    rows = read_summary_table(OUTPUT)
    flag_kinds = {row["case"]: row["flags"].partition(" ")[0] for row in rows}
    assert flag_kinds == {"007": "", "'=1+1": "intensities", "coarse": "spacing"}
    predictor = Model(model, mirroring=False, training_orientation="LPS")
    for case, row in zip(CASES, rows, strict=True):
        assessment = predictor.assess(path := f"images/{case}_0000.nii.gz", with_uncertainty=True)
        mask, uncertainty = read_voxels(f"out/{case}.nii.gz"), read_voxels(f"out/uncertainty/{case}.nii.gz")
        assert np.array_equal(mask, sitk.GetArrayFromImage(predictor.predict(path)))
        assert np.array_equal(mask, sitk.GetArrayFromImage(assessment.mask))
        assert np.array_equal(uncertainty, sitk.GetArrayFromImage(assessment.uncertainty))
        np.testing.assert_allclose(
            uncertainty, 100 - 100 * np.load(f"out/{case}.npz")["probabilities"].max(0), atol=0.51
        )
        assert float(row["confidence"]) == round(assessment.confidence, 4) > 0
        assert row["flags"] == "; ".join(assessment.flags)
        assert int(row["label2_voxels"]) == assessment.volumes["label2"]["voxels"] == (mask == 2).sum() > 0
        assert float(row["label2_ml"]) == pytest.approx(
            (mask == 2).sum() * np.prod(assessment.mask.GetSpacing()) / 1e3, abs=1e-6
        )
    assert list(evaluate(OUTPUT, OUTPUT)["cases"]) == CASES


def test_parts_and_resuming_give_the_table_of_one_command(model):
    run_predict(model, "expected")
    run_predict(model, num_parts=3, part_id=2)
    run_predict(model, num_parts=3, part_id=0)
    assert [row["case"] for row in read_summary_table(OUTPUT)] == ["007", "coarse"]
    result = run_predict(model, continue_prediction=True)
    assert (result["predicted"], list(result["flagged"])) == (["=1+1"], ["=1+1", "coarse"])
    assert read_summary_table(OUTPUT) == read_summary_table(Path("expected"))


def test_table_follows_changed_failed_and_edited_cases(model):
    run_predict(model, num_parts=3, part_id=1)
    mask = read_voxels("out/=1+1.nii.gz")
    # After z-score normalization the scan is the same, so only its flag changes.
    write_case(Path("images"), "=1+1", [make_image(VOXELS, "LPS")])
    Path("images/coarse_0000.nii.gz").write_text("not an image")
    shutil.copy("images/007_0000.nii.gz", "out/mine.nii.gz")
    with pytest.raises(SomeCasesFailed):
        run_predict(model, continue_prediction=True)
    assert np.array_equal(mask, read_voxels("out/=1+1.nii.gz"))
    flags = {row["case"]: row["flags"] for row in read_summary_table(OUTPUT)}
    assert flags == {"007": "", "'=1+1": "", "mine": NO_SUMMARY_FLAG}


def test_uncertainty_maps_are_completed_and_never_outlive_their_masks(model):
    run_predict(model, num_parts=3, save_uncertainty=True)
    assert run_predict(model, continue_prediction=True, save_uncertainty=True)["kept"] == ["007"]
    assert len(list(OUTPUT.glob("uncertainty/*"))) == 3
    run_predict(model, overwrite=True)
    assert not list(OUTPUT.glob("uncertainty/*"))
    assert run_predict(model, num_parts=3, continue_prediction=True, save_uncertainty=True)["predicted"] == ["007"]


@pytest.mark.parametrize("name", [TABLE_FILE, "uncertainty/007.nii.gz"])
def test_edited_output_is_never_replaced(model, name):
    run_predict(model, num_parts=3, save_uncertainty=True)
    (OUTPUT / name).write_text("reviewed")
    with pytest.raises(UserError, match=f"{name}, which 'nnunet-meta predict' did not write"):
        run_predict(model, overwrite=True)
    assert (OUTPUT / name).read_text() == "reviewed"
