"""`export --format nnunet`."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta.cli import main
from nnunet_meta.commands.export import export
from nnunet_meta.commands.predict import predict
from nnunet_meta.exceptions import UserError
from tests.helpers.support import hash_directory
from tests.helpers.synthetic_models import SMALL_RECIPE, write_model, write_scans

PREDICT_WITHOUT_PLUGIN = """
import pathlib, sys
sys.modules["nnunet_meta"] = None
sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != "_nnunet_meta_hook"]
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
for directory in map(pathlib.Path, sys.argv[1:]):
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory / "exported"), None, "checkpoint_final.pth")
    (directory / "expected").mkdir()
    predictor.predict_from_files_sequential(str(directory / "images"), str(directory / "expected"))
"""


def test_exported_models_predict_equal_masks_without_the_plugin(tmp_path):
    plain = {
        **SMALL_RECIPE,
        "norm": "batch",
        "dropout": 0.1,
        "activation": "relu",
        "pooling": "strided",
        "mirror_axes": [],
    }
    residual = {**SMALL_RECIPE, "architecture": "resenc", "spacing": [1.25, 1, 1], "mirror_axes": [1]}
    directories = [tmp_path / "plain", tmp_path / "residual"]
    for directory, patch, keys, folds in zip(
        directories, [(16, 16), (16,) * 3], [plain, residual], [2, 1], strict=True
    ):
        model = write_model(directory, patch, 1, keys, steps=5, folds=folds)
        assert not main(["export", "--format", "nnunet", "-m", str(model), "-o", str(directory / "exported")])
        predict(write_scans(directory / "images", 1, (20,) * len(patch), 1), directory / "actual", model=model)
        assert "nnunet_meta" not in (directory / "exported/plans.json").read_text()
    subprocess.run([sys.executable, "-c", PREDICT_WITHOUT_PLUGIN, *directories], check=True, cwd=tmp_path)
    for directory in directories:
        actual, expected = (sitk.ReadImage(directory / name / "case000.nii.gz") for name in ("actual", "expected"))
        assert len(np.unique(sitk.GetArrayFromImage(actual))) > 1
        assert np.mean(sitk.GetArrayFromImage(actual != expected)) < 1e-3


def test_export_error_names_every_custom_key_and_writes_nothing(tmp_path):
    model = write_model(
        tmp_path, (16, 16), 1, {**SMALL_RECIPE, "pooling": "max", "norm": "group", "median": 3}, steps=0
    )
    before = hash_directory(tmp_path)
    with pytest.raises(UserError, match="pooling=max norm=group median=3"):
        export(tmp_path / "exported", model=model, format="nnunet")
    with pytest.raises(UserError, match=r"format.*'torch'"):
        export(tmp_path / "exported", model=model, format="torch")
    assert hash_directory(tmp_path) == before


def test_export_replaces_only_its_own_output_and_keeps_validation_masks_local(tmp_path):
    model, output = write_model(tmp_path, (16, 16), 1, SMALL_RECIPE, steps=0), tmp_path / "exported"
    write_scans(model / "fold_0/validation", 1, (4, 4), 1)
    export(output, model=model, format="nnunet")
    assert not list(output.rglob("*.nii.gz"))
    with pytest.raises(UserError, match="--overwrite"):
        export(output, model=model, format="nnunet")
    export(output, model=model, format="nnunet", overwrite=True)

    sibling = model.with_name("nnUNetTrainer__Exported__2d")
    export(sibling, model=model, format="nnunet")
    assert list(sibling.glob("fold_0/validation/*.nii.gz"))
    for protected in (model, shutil.copytree(model, tmp_path / "trained")):
        before = hash_directory(protected)
        with pytest.raises(UserError, match="another -o"):
            export(protected, model=model, format="nnunet", overwrite=True)
        assert hash_directory(protected) == before
