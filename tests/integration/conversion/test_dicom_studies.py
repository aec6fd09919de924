"""`convert pairs` on DICOM exports, and the prediction of new studies with the same options."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.predict import predict
from nnunet_meta.data.input_options import DATASET_JSON_KEY
from nnunet_meta.inference.model import Model
from nnunet_meta.io.dicom_output import write_structure_set
from nnunet_meta.io.reader import read_image
from tests.helpers.dicom_masks import generate_labels, write_dicom_mask, write_source_series
from tests.helpers.downloads import find_image, find_mask, read_record, read_voxels, write_series
from tests.helpers.synthetic_models import SMALL_RECIPE, edit_model, generate_ball, write_model

T1, T2 = generate_ball((4, 20, 24), 2, 0)[0][:2]


def write_study(directory):
    """T2 has the size and spacing of T1, but starts one slice later."""
    for name, voxels, start in (("T1 axial", T1, 0), ("T2 axial", T2, 1), ("FLAIR", T1, 0)):
        offsets, series = 2.5 * np.arange(start, start + 4), f"1.2.{ord(name[1])}"
        write_source_series(
            directory / "DICOM" / series, voxels, offsets=offsets, series=series, SeriesDescription=name
        )
    return directory


def test_new_study_is_read_with_options_of_training(tmp_path):
    study = write_study(tmp_path / "scans/a")
    dataset = convert("pairs", tmp_path / "scans", 1, images="scans/{case}", series=["t1", "t2"])
    convert("pairs", tmp_path / "scans", 1, output=tmp_path / "new")
    converted = [tmp_path / f"new/a_000{index}.nii.gz" for index in range(2)]
    assert np.array_equal(read_voxels(converted[1])[1:], T2[:-1] - 1024)
    assert converted[1].read_bytes() == (dataset.raw / "imagesTs/a_0001.nii.gz").read_bytes()
    assert "a: channel 1 was resampled" in read_record(dataset)["notes"][0]

    directory = write_model(tmp_path / "model", (16, 16), 2, SMALL_RECIPE, steps=5)
    stored = {DATASET_JSON_KEY: dataset.read_dataset_json()[DATASET_JSON_KEY]}
    edit_model(directory, plans={"image_reader_writer": "NibabelIOWithReorient"}, dataset_json=stored)
    model = Model(directory, mirroring=False)
    assert np.array_equal(*(sitk.GetArrayFromImage(model.probabilities(image)) for image in (study, converted)))
    expected = sitk.GetArrayFromImage(model.predict(converted))
    assert len(np.unique(expected)) > 1

    (unaligned := tmp_path / "unaligned").mkdir()
    for index, selector in enumerate(["t1", "t2"]):
        read_image(study, series=selector)[0].save(unaligned / f"a_000{index}.nii.gz")
    for source in (study, unaligned):
        predict(source, output := tmp_path / f"masks_{source.name}", model=directory, mirroring=False)
        assert np.array_equal(read_voxels(output / "a.nii.gz"), expected)


def test_pattern_that_matches_two_directories_names_them(tmp_path):
    write_series(tmp_path / "scans/north/a/CT")
    write_series(tmp_path / "scans/south/a/CT", series="1.2.4")
    with pytest.raises(UserError, match=r"'\{case\}/CT' matches 2 directories \(.*north.*south"):
        convert("pairs", tmp_path / "scans", 1, images="{case}/CT")


def test_archive_beside_its_extracted_series_is_one_series(tmp_path):
    expected = write_series(tmp_path / "scans/a/CT")
    shutil.make_archive(tmp_path / "scans/a", "zip", tmp_path / "scans/a")
    dataset = convert("pairs", tmp_path / "scans", 1, images="{case}/CT")
    assert np.array_equal(read_voxels(dataset.raw / "imagesTs/a_0000.nii.gz"), expected)


@pytest.mark.parametrize("name", ["RS1.dcm", "RS1"])
def test_mask_pattern_takes_file_from_series_directory(tmp_path, name):
    series = write_source_series(tmp_path / "scans/a/CT")
    image = write_dicom_mask(write_structure_set, series / name, series)
    dataset = convert("pairs", tmp_path / "scans", 1, images="{case}/CT", masks="{case}/CT/RS*", labels="liver")
    assert np.array_equal(read_voxels(find_image(dataset, "a")), image.voxels)
    assert np.array_equal(read_voxels(find_mask(dataset, "a")), generate_labels() == 1)
