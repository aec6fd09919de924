"""A scan's stored axis order changes neither the plans nor a prediction."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.commands.predict import predict
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.exceptions import UserError
from nnunet_meta.holdout.prediction import predict_and_score
from nnunet_meta.inference.model import Model
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.inference.orientation import VOLUME_READERS
from nnunet_meta.inference.training_orientation import find_training_orientations
from nnunet_meta.nnunet_compat import write_properties
from nnunet_meta.utils.filesystem import read_json, write_json
from nnunet_meta.utils.logging import logger
from tests.helpers.support import RESENC, read_base_plans
from tests.helpers.synthetic_models import (
    DATASET,
    SMALL_RECIPE,
    edit_model,
    generate_ball,
    make_channels,
    make_image,
    write_case,
    write_model,
)

TRAINING_ORIENTATION = "PIL"


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "warning", lambda text, *values: messages.append(text % values))
    return messages


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("results"), (16, 16), 3, SMALL_RECIPE, steps=5)


@pytest.fixture
def model(trained_model, tmp_path):
    return shutil.copytree(trained_model, tmp_path / "model")


def write_raw_dataset(model, orientations=(TRAINING_ORIENTATION,)):
    dataset = Dataset(DATASET)
    for index, orientation in enumerate(orientations):
        write_case(dataset.raw / "imagesTr", f"c{index}", make_channels(orientation))
    write_json(dataset.raw / "dataset.json", read_json(model / "dataset.json"))
    return dataset


def convert_to_array(image, orientation="LPS"):
    return sitk.GetArrayFromImage(sitk.DICOMOrient(image, orientation))


@pytest.mark.parametrize("reader", VOLUME_READERS)
def test_predictions_do_not_depend_on_any_channels_orientation(model, tmp_path, reader, warnings):
    edit_model(model, plans={"image_reader_writer": reader})
    write_raw_dataset(model)
    network_orientation = "RAS" if "Reorient" in reader else TRAINING_ORIENTATION
    cases = {
        "trained": make_channels(*[network_orientation] * 3),
        "flipped": make_channels(*["RPI"] * 3),
        "mixed": make_channels("ASL", "LPS", "IRA"),
    }
    for case, channels in cases.items():
        write_case(tmp_path / "images", case, channels)
    output = tmp_path / "masks"
    predict(tmp_path / "images", output, model=model, mirroring=False, save_probabilities=True)

    predictor = Model(model, mirroring=False)
    # An array without an orientation reaches the network as it is.
    array = np.stack([sitk.GetArrayFromImage(channel) for channel in cases["trained"]])
    expected = predictor.predict(array, cases["trained"][0].GetSpacing()[::-1])
    assert len(np.unique(expected)) > 1
    plans = PlansManager(read_json(model / "plans.json"))
    for case, channels in cases.items():
        ensembled = tmp_path / f"ensembled_{case}"
        stock_parts = plans.image_reader_writer_class(), predictor.label_manager
        merge_files([str(output / f"{case}.npz")], str(ensembled), ".nii.gz", *stock_parts)
        masks = [sitk.ReadImage(path) for path in (output / f"{case}.nii.gz", f"{ensembled}.nii.gz")]
        for mask in (*masks, predictor.predict(channels)):
            assert mask.IsSameImageGeometryAs(channels[0], 1e-4)
            assert np.array_equal(convert_to_array(mask, network_orientation), expected)
    probabilities = predictor.probabilities(cases["mixed"])
    assert np.array_equal(convert_to_array(probabilities, network_orientation).argmax(-1), expected)
    array = np.stack([convert_to_array(channel, "ASL") for channel in cases["mixed"]])
    mask = predictor.predict(array, cases["mixed"][0].GetSpacing()[::-1], orientation="ASL")
    assert np.array_equal(mask, sitk.GetArrayFromImage(predictor.predict(cases["mixed"])))
    assert not warnings


def test_previous_stage_is_reoriented(model, tmp_path):
    edit_model(model, configuration={"previous_stage": "3d_lowres"}, dataset_json={"channel_names": {"0": "MR"}})
    predictor, coarse = Model(model, training_orientation="LPS"), generate_ball((9, 14, 16), 1, 0)[1].astype(np.uint8)
    expected = convert_to_array(predictor.predict(make_channels("LPS"), previous_stage=make_image(coarse, "LPS")))
    channels, previous_stage = make_channels("ASL"), make_image(coarse, "RPI")
    assert np.array_equal(convert_to_array(predictor.predict(channels, previous_stage=previous_stage)), expected)
    write_case(tmp_path / "images", "a", channels)
    (tmp_path / "coarse").mkdir()
    sitk.WriteImage(previous_stage, tmp_path / "coarse/a.nii.gz")
    options = {"previous_stage": tmp_path / "coarse", "training_orientation": "lps"}
    predict(tmp_path / "images", tmp_path / "masks", model=model, **options)
    assert np.array_equal(convert_to_array(sitk.ReadImage(tmp_path / "masks/a.nii.gz")), expected)


def test_test_case_scores_do_not_depend_on_orientation(model, tmp_path):
    dataset, reference = write_raw_dataset(model), generate_ball((9, 14, 16), 1, 0)[1].astype(np.uint8)
    (dataset.raw / "labelsTs").mkdir()
    cases = [TRAINING_ORIENTATION, "RAS", "SLA"]
    for orientation in cases:
        write_case(dataset.raw / "imagesTs", orientation, make_channels(*[orientation] * 3))
        sitk.WriteImage(make_image(reference, orientation), dataset.raw / f"labelsTs/{orientation}.nii.gz")
    [score] = set(predict_and_score(dataset, model, [0], cases, tmp_path / "test", "cpu").values())
    assert score > 0
    assert sitk.ReadImage(tmp_path / "test/SLA.nii.gz").IsSameImageGeometryAs(make_image(reference, "SLA"), 1e-4)


def test_unknown_orientation_warns_once_and_still_aligns_channels(model, warnings):
    predictor = Model(model, mirroring=False)
    expected = convert_to_array(predictor.predict(make_channels("ASL", "ASL", "ASL")))
    assert np.array_equal(convert_to_array(predictor.predict(make_channels("ASL", "LPS", "RAS"))), expected)
    [message] = warnings
    assert "--training-orientation" in message
    with pytest.raises(UserError, match=r"--training-orientation.*'LRS'"):
        Model(model, training_orientation="LRS")


def test_channel_with_placeholder_header_is_paired_by_index(model):
    predictor, channels = Model(model, training_orientation="LPS"), make_channels("RAS", "RAS", "RAS")
    expected = convert_to_array(predictor.predict(channels))
    channels[1].SetDirection(np.eye(3).ravel())
    channels[1].SetOrigin((0, 0, 0))
    assert np.array_equal(convert_to_array(predictor.predict(channels)), expected)


def test_training_orientation_comes_from_the_best_available_source(model):
    def find_orientations():
        return find_training_orientations(ModelFiles.open(model), "2d")

    assert find_orientations() == []
    (model / "fold_0/validation").mkdir()
    sitk.WriteImage(make_channels("RPI")[0], model / "fold_0/validation/a.nii.gz")
    assert find_orientations() == ["RPI"]

    dataset = Dataset(DATASET)
    data_directory = dataset.preprocessed / read_json(model / "plans.json")["configurations"]["2d"]["data_identifier"]
    for directory in (dataset.reference_directory, data_directory):
        directory.mkdir(parents=True)
    shutil.copy(model / "dataset.json", dataset.preprocessed)
    (dataset.reference_directory / "a.nii.gz").touch()
    write_properties(data_directory, "a", {"sitk_stuff": {"direction": make_channels("ASL")[0].GetDirection()}})
    assert find_orientations() == ["ASL"]

    write_raw_dataset(model, ["LPS", "SAR", "SAR"])
    (dataset.raw / "imagesTr/damaged_0000.nii.gz").touch()
    assert find_orientations() == ["SAR", "LPS"]
    write_json(dataset.raw / "dataset.json", dataset.read_dataset_json() | {"channel_names": {"0": "another dataset"}})
    assert find_orientations() == ["ASL"]


def write_mixed_dataset(file_ending, reader=None):
    dataset = write_dataset(generate_phantoms(3, 1, (10, 12, 16)), 1, test_fraction=0)
    for path in list(dataset.raw.glob("*Tr/*")):
        image = sitk.DICOMOrient(sitk.ReadImage(path), ["RAS", "PIL", "SLA"][int(path.name.split("_")[1])])
        path.unlink()
        sitk.WriteImage(image, path.with_name(path.name.replace(".nii.gz", file_ending)))
    dataset_json = dataset.read_dataset_json() | {"file_ending": file_ending, "overwrite_image_reader_writer": reader}
    write_json(dataset.raw / "dataset.json", {key: value for key, value in dataset_json.items() if value is not None})
    return dataset


@pytest.mark.parametrize(("file_ending", "reader"), [(".nrrd", "SimpleITKIO"), (".nii", "NibabelIO")])
def test_mixed_raw_dataset_is_planned_with_reorientation(file_ending, reader, warnings):
    dataset = write_mixed_dataset(file_ending)
    # The second plans reuse the fingerprint.
    for name in ("nnUNetPlans", RESENC):
        plans = read_base_plans(dataset, name).plans
        assert plans["image_reader_writer"] == f"{reader}WithReorient"
        assert plans["original_median_shape_after_transp"] == [10, 12, 16]
    assert not warnings


def test_mixed_dataset_that_names_a_plain_reader_gets_a_warning(warnings):
    assert read_base_plans(write_mixed_dataset(".nii.gz", "SimpleITKIO")).plans["image_reader_writer"] == "SimpleITKIO"
    [message] = warnings
    assert "PIL, RAS, SLA" in message
    assert '"SimpleITKIOWithReorient"' in message
