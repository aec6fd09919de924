"""`predict` on DICOM studies and other files, and its DICOM output."""

import logging
import shutil
import sys

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.commands.predict import SomeCasesFailed, predict
from nnunet_meta.inference.model import Model
from nnunet_meta.io.dicom_segments import read_dicom_segments
from nnunet_meta.io.reader import read_image
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.dicom_masks import PATIENT, write_source_series
from tests.helpers.synthetic_models import SMALL_RECIPE, edit_model, generate_ball, write_model

VOLUME = generate_ball((4, 20, 24), 1, 0)[0][0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = write_model(tmp_path_factory.mktemp("model"), (16, 16), 1, SMALL_RECIPE, steps=5)
    edit_model(directory, plans={"image_reader_writer": "NibabelIOWithReorient"})
    return directory


@pytest.fixture
def series(tmp_path):
    return write_source_series(tmp_path / "study/DOE_JOHN/ct", VOLUME)


def predict_array(model, path):
    mask = sitk.GetArrayFromImage(Model(model, mirroring=False).predict(path))
    assert len(np.unique(mask)) > 1
    return mask


@pytest.mark.parametrize("output_format", ["dicom-seg", "rtstruct"])
def test_dicom_output_has_the_models_mask_and_leaks_no_identity(model, series, output_format, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG, "nnunet_meta")
    study, output = tmp_path / "study", tmp_path / "study/masks"
    arguments = ["-i", study, "-o", output, "-m", model, "--format", output_format, "--disable_tta", "--verbose"]
    main(["predict", *map(str, arguments)])
    expected, [image] = predict_array(model, series), read_image(series)
    labels = read_json(model / "dataset.json")["labels"]
    segments = read_dicom_segments(SourceFile.from_path(output / "study.dcm"))
    assert [segment.name for segment in segments] == list(labels)[1:]
    for segment in segments:
        assert np.array_equal(segment.read_mask(image).voxels, expected == labels[segment.name])
    texts = [caplog.text, *capsys.readouterr(), *(it.read_text() for it in output.iterdir() if it.suffix != ".dcm")]
    for identity in ("DOE_JOHN", "ller^Zo", PATIENT["PatientID"]):
        assert not any(identity in text for text in texts)


def test_changed_study_is_predicted_again(model, series, tmp_path):
    options = {"model": model, "mirroring": False, "continue_prediction": True}
    study, output = tmp_path / "study", tmp_path / "study/masks"
    assert [predict(study, output, **options)["predicted"] for _ in range(2)] == [["study"], []]
    assert np.array_equal(read_image(output / "study.nii.gz")[0].voxels, predict_array(model, series))
    write_source_series(series, VOLUME[::-1].copy())
    assert predict(study, output, **options)["predicted"] == ["study"]


def test_file_of_another_format_is_predicted(model, series, tmp_path):
    sitk.WriteImage(read_image(series)[0].image, path := tmp_path / "scan.nrrd")
    predict(path, tmp_path / "masks", model=model, mirroring=False)
    assert np.array_equal(read_image(tmp_path / "masks/scan.nii.gz")[0].voxels, predict_array(model, path))
    with pytest.raises(UserError, match="rtstruct requires DICOM input"):
        predict(path, tmp_path / "other", model=model, format="rtstruct")


def test_model_of_pictures_predicts_a_jpeg_and_refuses_a_volume(model, series, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    edit_model(model, plans={"image_reader_writer": "NaturalImage2DIO"}, dataset_json={"file_ending": ".png"})
    Image.fromarray((VOLUME[2] // 3).astype(np.uint8)).convert("RGB").save(path := tmp_path / "photo.jpg")
    predict(path, tmp_path / "masks", model=model, mirroring=False)
    assert np.array_equal(Image.open(tmp_path / "masks/photo.png"), predict_array(model, path))
    with pytest.raises(SomeCasesFailed, match="is 3D; the model reads 2D"):
        predict(series, tmp_path / "masks", model=model, mirroring=False)


def test_dicom_output_without_highdicom_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(UserError, match=r"--format rtstruct requires .*nnunet-meta\[dicom-seg\]"):
        predict(tmp_path, tmp_path / "masks", format="rtstruct")


def test_nifti2_with_nnunets_name_is_predicted(model, series, tmp_path):
    edit_model(model := shutil.copytree(model, tmp_path / "model"), plans={"image_reader_writer": "SimpleITKIO"})
    nibabel.save(nibabel.Nifti2Image(VOLUME.T, np.eye(4)), path := series / "scan_0000.nii.gz")
    predict(series, tmp_path / "masks", model=model, mirroring=False)
    assert np.array_equal(read_image(tmp_path / "masks/scan.nii.gz")[0].voxels, predict_array(model, path))


def test_evaluate_scores_the_two_dicom_outputs_of_a_selected_series_as_equal(model, series, tmp_path):
    write_source_series(tmp_path / "study/mr", VOLUME[:3], series="1.2.4", Modality="MR")
    for name in ("dicom-seg", "rtstruct"):
        predict(tmp_path / "study", tmp_path / name, series="CT", format=name, model=model, mirroring=False)
    assert pydicom.dcmread(tmp_path / "dicom-seg/study.dcm").ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.3"
    result = evaluate(tmp_path / "rtstruct", tmp_path / "dicom-seg", metrics="dice")
    assert result["foreground"]["mean"]["dice"] == 1
