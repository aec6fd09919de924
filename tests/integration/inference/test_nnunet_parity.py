"""`predict` and `Model` against nnU-Net's own predictor."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_meta.commands.predict import predict
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.case_summary import TABLE_FILE
from nnunet_meta.inference.model import Model
from nnunet_meta.nnunet_compat import read_properties
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.support import CPU
from tests.helpers.synthetic_models import SMALL_RECIPE, edit_model, generate_ball, write_model, write_scans


def make_permuted_image(voxels):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((0.8, 1.25, 1.0))
    image.SetOrigin((3, -7, 11))
    image.SetDirection((0, 1, 0, 1, 0, 0, 0, 0, -1))
    return image


def write_permuted_case(directory, channels):
    directory.mkdir()
    for channel, voxels in enumerate(generate_ball((21, 20, 32), channels, 0, head=(19, 18, 30))[0]):
        sitk.WriteImage(make_permuted_image(voxels), directory / f"a.1_{channel:04}.nii.gz")
    return directory


def assert_matches_nnunet(model, images, tmp_path, *, nnunet_options=(), previous_stage=None, **options):
    actual_directory, expected_directory = tmp_path / "actual", tmp_path / "expected"
    options |= {"model": model, "device": "cpu", "previous_stage": previous_stage}
    predict(images, actual_directory, save_probabilities=True, **options)
    predict(images, streamed_directory := tmp_path / "streamed", **options)
    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False, **dict(nnunet_options))
    predictor.initialize_from_trained_model_folder(str(model), None)
    expected_directory.mkdir()
    files = [sorted(map(str, images.iterdir()))]
    predictor.predict_from_files_sequential(
        files, str(expected_directory), True, True, previous_stage and str(previous_stage)
    )
    expected_names = {path.name for path in expected_directory.iterdir()}
    assert {path.name for path in actual_directory.glob("[!.]*")} == expected_names | {TABLE_FILE}
    for name in ("plans.json", "dataset.json"):
        assert read_json(actual_directory / name) == read_json(expected_directory / name)
    stored = next(expected_directory.glob("*.npz"))
    np.testing.assert_allclose(
        np.load(actual_directory / stored.name)["probabilities"], np.load(stored)["probabilities"], atol=0.13
    )
    assert (
        np.abs(np.load(actual_directory / stored.name)["probabilities"] - np.load(stored)["probabilities"]).mean()
        < 1e-5
    )
    np.testing.assert_equal(
        read_properties(actual_directory, stored.stem), read_properties(expected_directory, stored.stem)
    )
    name = stored.stem + predictor.dataset_json["file_ending"]
    voxels = sitk.GetArrayFromImage(expected := sitk.ReadImage(expected_directory / name))
    assert len(np.unique(voxels)) > 1
    for directory in (actual_directory, streamed_directory):
        actual = sitk.ReadImage(directory / name)
        assert actual.IsSameImageGeometryAs(expected)
        assert actual.GetPixelID() == expected.GetPixelID()
        assert np.sum(sitk.GetArrayFromImage(actual) != voxels) < 1e-3 * np.count_nonzero(voxels)
    return expected


def test_predict_matches_nnunet_for_two_folds_of_a_transposed_2d_model(tmp_path):
    model = write_model(tmp_path, (16, 16), 2, None, steps=5, folds=2)
    edit_model(model, plans={"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]})
    assert_matches_nnunet(model, write_permuted_case(tmp_path / "images", 2), tmp_path)


def test_predict_matches_nnunet_for_regions_step_size_and_no_mirroring(tmp_path):
    model = write_model(tmp_path, (16, 16, 16), 1, {**SMALL_RECIPE, "norm": "batch", "dropout": 0.1}, steps=10)
    regions = {"labels": {"background": 0, "a": [1, 2, 3], "b": [2, 3], "c": 3}, "regions_class_order": [1, 2, 3]}
    edit_model(model, dataset_json=regions)
    nnunet_options = {"tile_step_size": 0.8, "use_mirroring": False}
    images = write_permuted_case(tmp_path / "images", 1)
    assert_matches_nnunet(model, images, tmp_path, nnunet_options=nnunet_options, step_size=0.8, mirroring=False)


def test_predict_matches_nnunet_for_a_cascade(tmp_path):
    model = write_model(tmp_path, (16, 16, 16), 3, SMALL_RECIPE, steps=10)
    edit_model(model, configuration={"previous_stage": "3d_lowres"}, dataset_json={"channel_names": {"0": "MR"}})
    images, previous_stage = write_permuted_case(tmp_path / "images", 1), tmp_path / "coarse"
    with pytest.raises(UserError, match=r"3d_lowres.*-prev_stage_predictions"):
        predict(images, tmp_path / "actual", model=model)
    previous_stage.mkdir()
    mask = make_permuted_image(generate_ball((21, 20, 32), 1, 0)[1].astype(np.uint8))
    sitk.WriteImage(mask, previous_stage / "a.1.nii.gz")
    expected = assert_matches_nnunet(model, images, tmp_path, previous_stage=previous_stage)
    actual = Model(model).predict(sitk.ReadImage(images / "a.1_0000.nii.gz"), previous_stage=mask)
    assert np.mean(sitk.GetArrayFromImage(actual != expected)) < 1e-3


def test_predict_uses_the_network_of_a_third_party_trainer(tmp_path, monkeypatch):
    model = write_model(tmp_path, (16, 16), 1, None, steps=5)
    file = model / "fold_0" / "checkpoint_final.pth"
    torch.save(torch.load(file) | {"trainer_name": "Elsewhere"}, file)

    class Trainer:
        @staticmethod
        def build_network_architecture(plans_manager, configuration, *sizes, enable_deep_supervision):
            network = nnUNetTrainer.build_network_architecture(plans_manager, configuration, *sizes, False)
            network.register_forward_hook(lambda *passed: -passed[-1])
            return network

    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    lookup = "nnunetv2.inference.predict_from_raw_data.recursive_find_trainer_class_by_name"
    monkeypatch.setattr(lookup, lambda name: Trainer)
    assert_matches_nnunet(model, write_scans(tmp_path / "images", 1, (40, 30), 1), tmp_path)


def test_predict_matches_nnunet_for_rgb_images(tmp_path):
    model = write_model(tmp_path, (32, 32), 3, SMALL_RECIPE, steps=10)
    edit_model(model, plans={"image_reader_writer": "NaturalImage2DIO"}, dataset_json={"file_ending": ".png"})
    voxels = (generate_ball((50, 40), 3, 0)[0] // 3).astype(np.uint8)
    rgb_image = sitk.GetImageFromArray(np.moveaxis(voxels, 0, -1), isVector=True)
    (tmp_path / "images").mkdir()
    sitk.WriteImage(rgb_image, tmp_path / "images" / "a_0000.png")
    expected = sitk.GetArrayFromImage(assert_matches_nnunet(model, tmp_path / "images", tmp_path))
    predictor = Model(model)
    assert np.mean(predictor.predict(voxels) != expected) < 1e-3
    assert np.array_equal(sitk.GetArrayFromImage(predictor.predict(rgb_image)), predictor.predict(voxels))


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient"])
def test_model_matches_the_predict_command(tmp_path, reader):
    model = write_model(tmp_path / "results", (16, 16), 2, SMALL_RECIPE, steps=5)
    edit_model(model, plans={"image_reader_writer": reader})
    images = write_permuted_case(tmp_path / "images", 2)
    predict(images, tmp_path / "masks", model=model, mirroring=False)
    expected = sitk.ReadImage(tmp_path / "masks" / "a.1.nii.gz")
    predictor = Model(model, mirroring=False)
    shutil.rmtree(tmp_path / "results")
    channels = [sitk.ReadImage(path) for path in sorted(images.iterdir())]
    mask, probabilities = predictor.predict(channels), predictor.probabilities(channels)
    assert mask.IsSameImageGeometryAs(expected, 1e-4)
    assert np.array_equal(sitk.GetArrayFromImage(mask), sitk.GetArrayFromImage(expected))
    assert np.array_equal(sitk.GetArrayFromImage(probabilities).argmax(-1), sitk.GetArrayFromImage(mask))
    if reader == "SimpleITKIO":
        array = np.stack([sitk.GetArrayFromImage(channel) for channel in channels])
        assert np.array_equal(predictor.predict(array, (1.0, 1.25, 0.8)), sitk.GetArrayFromImage(mask))
        for arguments, cause in (([array], "spacing"), ([array[0], (1, 1, 1)], "2 channel"), ([[1, 2]], "NumPy")):
            with pytest.raises(UserError, match=cause):
                predictor.predict(*arguments)
