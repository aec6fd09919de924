"""`Model.predict` on a path gives the mask that `convert` and then `predict` give for the same file."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.predict import predict
from nnunet_meta.inference.model import Model
from nnunet_meta.inference.model_files import ModelFiles
from tests.helpers.downloads import write_dicom
from tests.helpers.synthetic_models import DATASET, SMALL_RECIPE, edit_model, generate_ball, write_model

VOLUME, MASK = generate_ball((4, 20, 24), 3, 0)
RGB = np.moveaxis(VOLUME[:, 2] // 3, 0, -1).astype(np.uint8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By channel count."""
    models = {
        count: write_model(tmp_path_factory.mktemp("model"), (16, 16), count, SMALL_RECIPE, steps=5) for count in (1, 3)
    }
    edit_model(models[3], dataset_json={"channel_names": dict(enumerate("RGB"))})
    return models


def load_model(directory):
    return Model(directory, mirroring=False, training_orientation="RAS")


def write_volume(path, voxels=VOLUME[0]):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((0.75, 1.25, 1.0))
    image.SetOrigin((3, -7, 11))
    sitk.WriteImage(image, path)
    return path


def write_4d_volume(path):
    nibabel.save(nibabel.Nifti1Image(VOLUME.T, np.diag([0.75, 1.25, 1, 1])), path)


def write_dicom_series(directory):
    for index, pixels in enumerate(VOLUME[0]):
        write_dicom(directory / f"{9 - index}.dcm", pixels, index)


def write_rgb(path):
    Image.fromarray(RGB).save(path)


def write_rotated_photograph(path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(RGB).save(path, exif=exif)


@pytest.mark.parametrize(
    ("suffix", "write_image", "channel_count"),
    [
        *((suffix, write_volume, 1) for suffix in (".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".gipl")),
        (".nii.gz", write_4d_volume, 3),
        ("", write_dicom_series, 1),
        (".dcm", lambda path: write_dicom(path, VOLUME[0, 2], 0), 1),
        *((suffix, write_rgb, 3) for suffix in (".png", ".bmp", ".jpg", ".tif")),
        (".png", write_rgb, 1),
        (".png", lambda path: Image.fromarray(RGB[..., 0]).save(path), 3),
        (".jpg", write_rotated_photograph, 3),
        (".tif", lambda path: tifffile.imwrite(path, VOLUME[0], photometric="minisblack"), 1),
    ],
)
def test_path_prediction_equals_convert_then_predict(models, tmp_path, suffix, write_image, channel_count):
    (tmp_path / "source").mkdir()
    write_image(path := tmp_path / f"source/a{suffix}")
    pattern, color = "{case}" + (suffix or "/*.dcm"), "rgb" if channel_count == 3 else "grey"
    model = shutil.copytree(models[channel_count], tmp_path / "nnUNet_results" / DATASET / "model")
    options = {"images": [pattern], "colour": [color], "channels": ModelFiles.open(model).channel_names}
    convert("pairs", tmp_path / "source", 999, output=tmp_path / "images", **options)
    predict(tmp_path / "images", tmp_path / "masks", model=model, mirroring=False, training_orientation="RAS")
    actual, expected = load_model(model).predict(path), sitk.ReadImage(tmp_path / "masks/a.nii.gz")
    assert actual.IsSameImageGeometryAs(expected, 1e-4)
    assert len(np.unique(sitk.GetArrayFromImage(expected))) > 1
    assert np.array_equal(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected))


def test_channels_and_previous_stage_accept_paths(models, tmp_path):
    paths = [write_volume(tmp_path / f"{index}.nrrd", voxels) for index, voxels in enumerate(VOLUME)]
    images, model = list(map(sitk.ReadImage, paths)), load_model(models[3])
    assert sitk.Hash(model.probabilities([str(paths[0]), paths[1], images[2]])) == sitk.Hash(
        model.probabilities(images)
    )

    directory = shutil.copytree(models[3], tmp_path / "cascade")
    edit_model(directory, configuration={"previous_stage": "3d_lowres"}, dataset_json={"channel_names": {"0": "MR"}})
    cascade, mask = load_model(directory), write_volume(tmp_path / "mask.nrrd", MASK.astype(np.uint8))
    expected = cascade.predict(images[0], previous_stage=sitk.ReadImage(mask))
    assert sitk.Hash(cascade.predict(paths[0], previous_stage=mask)) == sitk.Hash(expected)


def test_model_rejects_invalid_paths(models, tmp_path):
    model, path = load_model(models[1]), write_volume(tmp_path / "scan.nii.gz")
    (tmp_path / "truncated.nii.gz").write_bytes(path.read_bytes()[:500])
    write_volume(tmp_path / "nan.nii.gz", np.where(MASK == 2, np.nan, VOLUME[0]))
    for arguments, message in (
        ([tmp_path / "missing.nii.gz"], "missing.nii.gz"),
        ([tmp_path / "truncated.nii.gz"], "truncated.nii.gz"),
        ([tmp_path / "nan.nii.gz"], "contains NaN"),
        ([[path, path]], "needs 1 channel.*got 2"),
        ([path, (1, 1, 1)], "apply only to arrays"),
    ):
        with pytest.raises(UserError, match=message):
            model.predict(*arguments)


def test_model_rejects_a_path_whose_spacing_only_its_reader_finds(models, tmp_path):
    edit_model(directory := shutil.copytree(models[1], tmp_path / "model"), plans={"image_reader_writer": "Tiff3DIO"})
    tifffile.imwrite(tmp_path / "stack.tif", VOLUME[0], photometric="minisblack")
    with pytest.raises(UserError, match=r"Tiff3DIO.*array and spacing"):
        Model(directory).predict(tmp_path / "stack.tif")


def test_model_trained_in_pixels_ignores_tiff_spacing(models, tmp_path):
    directory = shutil.copytree(models[1], tmp_path / "model")
    edit_model(directory, plans={"original_median_spacing_after_transp": [999, 1, 1]})
    tifffile.imwrite(tmp_path / "a.tif", VOLUME[0, 2], resolution=(20, 20), resolutionunit="centimeter")
    tifffile.imwrite(tmp_path / "b.tif", VOLUME[0, 2])
    model = load_model(directory)
    actual, expected = (model.predict(tmp_path / name) for name in ("a.tif", "b.tif"))
    assert actual.GetSpacing() == (1, 1)
    assert np.array_equal(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected))
