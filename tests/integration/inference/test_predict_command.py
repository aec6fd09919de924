"""Invalid inputs, interruptions and existing outputs of `predict` and `export`."""

import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from nnunet_meta.cli import main
from nnunet_meta.commands.export import export
from nnunet_meta.commands.predict import SomeCasesFailed, predict
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.case_summary import TABLE_FILE
from nnunet_meta.inference.model import Model
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.support import hash_directory, run_command
from tests.helpers.synthetic_models import read_summary_table, write_model, write_scans


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    results = tmp_path_factory.mktemp("results")
    return write_model(results, (32, 32), 2, {"filters": 4, "max_filters": 8}, steps=2, folds=2)


@pytest.fixture
def model(trained_model, nnunet_root):
    return shutil.copytree(
        trained_model, nnunet_root / "nnUNet_results" / trained_model.parent.name / trained_model.name
    )


@pytest.fixture
def images(tmp_path):
    return write_scans(tmp_path / "images", 3, (40, 40), 2)


def list_predicted_cases(directory):
    return sorted(path.name.removesuffix(".nii.gz") for path in directory.glob("*.nii.gz"))


def test_predict_reports_each_invalid_case_and_predicts_the_rest(model, tmp_path):
    images, output = write_scans(tmp_path / "images", 9, (3, 40, 40), 2), tmp_path / "masks"

    def get_path(case, channel=1):
        return images / f"case{case:03}_{channel:04}.nii.gz"

    get_path(0).write_bytes(get_path(0).read_bytes()[:2000])
    get_path(1).write_bytes(b"")
    get_path(2).unlink()
    get_path(3, 0).unlink()
    sitk.WriteImage(sitk.ReadImage(get_path(4))[:20], get_path(4))
    sitk.WriteImage(sitk.GetImageFromArray(np.full((3, 40, 40), np.nan)), get_path(5), imageIO="NrrdImageIO")
    shutil.copy(get_path(6), get_path(6, 2))
    for name in ("scan.nii.gz", "other_0000.NII", "._case007_0000.nii.gz", "notes_2024.txt", "case007_0000.json"):
        (images / name).touch()
    with pytest.raises(SomeCasesFailed, match="Predicted 2 of 11") as raised:
        predict(images, output, model=model)
    causes = {
        "case000": "case000_0001.nii.gz: damaged",
        "case001": "case001_0001.nii.gz: damaged",
        "case002": "has 1 channel(s); the model needs 2",
        "case003": "case003_0000.nii.gz is missing",
        "case004": "case004_0001.nii.gz has size (3, 40, 20)",
        "case005": "case005_0001.nii.gz: damaged",
        "case006": "has 3 channel(s)",
        "scan.nii.gz": "not named like",
        "other": "not named like",
    }
    assert raised.value.failed.keys() == causes.keys()
    for case, cause in causes.items():
        assert cause in raised.value.failed[case]
    assert list_predicted_cases(output) == ["case007", "case008"]


def test_model_rejects_nan(model):
    with pytest.raises(UserError, match="NaN"):
        Model(model).predict(np.where(np.eye(32), np.nan, np.ones((2, 32, 32))), (1, 1))


def test_predict_requires_an_option_to_replace_or_extend_its_output(model, images, tmp_path):
    output = tmp_path / "masks"
    predict(images, output, dataset=999, save_probabilities=True, num_parts=2)
    assert list_predicted_cases(output) == ["case000", "case002"]
    before = hash_directory(output)
    with pytest.raises(UserError, match="--overwrite"):
        predict(images, output, dataset=999)
    with pytest.raises(UserError, match="predicted with folds"):
        predict(images, output, dataset=999, folds=[1], continue_prediction=True)
    assert hash_directory(output) == before
    assert predict(images, output, dataset=999, continue_prediction=True)["predicted"] == ["case001"]
    predict(images, output, dataset=999, folds=[1], overwrite=True)
    assert not list(output.glob("*.npz"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-d", 998], "no trained model of dataset 998"),
        (["-d", 999, "-c", "3d_fullres"], "No model.*nnUNetTrainerMeta__nnUNetPlans__2d"),
        (["-d", 999, "-f", 3], "Use -f 0 1"),
        (["-d", 999, "-chk", "best.pth"], "No fold.*best.pth"),
        (["-d", 999, "-step_size", 2], "step_size must be in"),
        (["-d", 999, "-part_id", 1], r"-part_id must be in \[0, 0\]"),
        (["-d", 999, "-device", "cuda"], "no such device"),
        (["-d", 999, "-i", "absent"], "not a directory"),
        (["-m", "."], "no plans.json"),
        ([], "-m"),
    ],
)
def test_predict_rejects_invalid_arguments_and_writes_nothing(model, images, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        main(["predict", "-i", str(images), "-o", str(tmp_path / "masks"), *map(str, arguments)])
    assert not (tmp_path / "masks").exists()


def test_predict_names_a_corrupt_checkpoint(model, images, tmp_path):
    (model / "fold_1" / "checkpoint_final.pth").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"fold_1.checkpoint_final.pth: damaged"):
        predict(images, tmp_path / "masks", model=model)


def test_killed_predict_leaves_complete_masks_and_resumes(model, tmp_path):
    images, output = write_scans(tmp_path / "images", 20, (4, 40, 40), 2), tmp_path / "masks"
    (images / "case019_0001.nii.gz").write_text("not an image")
    arguments = ["-m", "nnunet_meta", "predict", "-i", images, "-o", output, "-d", "999", "--save_probabilities"]
    with subprocess.Popen([sys.executable, *arguments]) as process:
        while len(list_predicted_cases(output)) < 2 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert 2 <= len(list_predicted_cases(output)) < 19
    for case in list_predicted_cases(output):
        mask = sitk.GetArrayFromImage(sitk.ReadImage(output / f"{case}.nii.gz"))
        assert np.array_equal(mask, np.load(output / f"{case}.npz")["probabilities"].argmax(0))
    output_text = run_command(sys.executable, "-X", "importtime", *arguments, "--continue_prediction", succeeds=False)
    assert "case019_0001.nii.gz: damaged" in output_text
    assert len(list_predicted_cases(output)) == 19
    assert [row["case"] for row in read_summary_table(output) if row["confidence"]] == list_predicted_cases(output)
    assert {path.name for path in output.glob(".*")} == {".nnunet_meta_manifest.0.jsonl", f".{TABLE_FILE}.lock"}
    # Each import would slow a short command by 50%.
    assert "torch._dynamo\n" not in output_text
    assert "seaborn" not in output_text


def test_onnx_export_averages_the_folds_and_writes_metadata(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    path = tmp_path / "out" / "model.onnx"
    main(["export", "-d", "999", "-o", str(path)])
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.json", "model.onnx"]
    metadata = read_json(path.with_suffix(".json"))
    assert (metadata["folds"], metadata["activation"], metadata["labels"]["label2"]) == (["0", "1"], "softmax", 2)
    assert metadata["preprocessing"]["normalization_schemes"] == ["ZScoreNormalization"] * 2
    image, predictor = torch.randn(5, *metadata["input"]["shape"][1:]), Model(model)
    actual = onnxruntime.InferenceSession(path).run(None, {metadata["input"]["name"]: image.numpy()})[0]
    with torch.inference_mode():
        np.testing.assert_allclose(actual, sum(network(image) for network in predictor.networks) / 2, atol=1e-3)
    with pytest.raises(UserError, match="--overwrite"):
        export(path, model=model)


def test_onnx_export_writes_nothing_if_verification_fails(model, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("onnxruntime.InferenceSession.run", lambda *_: [np.zeros((2, 3, 32, 32), np.float32)])
    with pytest.raises(UserError, match="differ from PyTorch"):
        export(tmp_path / "out" / "model.onnx", model=model, folds=[0])
    assert not (tmp_path / "out").exists()
