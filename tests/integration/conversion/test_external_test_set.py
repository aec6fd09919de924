import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from skimage.io import imread

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.compare import compare
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.data.conversion.adaptation import match_labels
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.external_test_set import list_test_sets
from nnunet_meta.data.patients import read_patients
from nnunet_meta.utils.filesystem import write_json
from tests.helpers import downloads
from tests.helpers.downloads import generate_mask, generate_noise, read_record, read_voxels, write_raster, write_volume
from tests.helpers.support import hash_directory

PATTERNS = {"images": "{patient}/{case}_scan.nrrd", "masks": "{patient}/{case}_mask.nrrd"}
EXPECTED_MASK = generate_mask(values=(1, 2))


def write_cohort(root, seeds_by_stem, values=(10, 20)):
    for stem, seed in seeds_by_stem.items():
        write_volume(root / f"{stem}_scan.nrrd", generate_noise(seed))
        write_volume(root / f"{stem}_mask.nrrd", generate_mask(values=values))
    return root


@pytest.fixture
def parent(tmp_path):
    source = write_cohort(tmp_path / "own", {f"p{index}/a": index for index in range(3)})
    return convert("pairs", source, 1, labels=["liver=10", "tumour=20"], **PATTERNS)


def test_set_inherits_patterns_and_label_mapping_and_changes_no_file_of_its_dataset(parent, tmp_path):
    before = hash_directory(parent.raw)
    source = write_cohort(tmp_path / "other", {"q1/a": 10, "q1/b": 11, "q2/a": 12})
    main(["convert", "pairs", str(source), "-d", "1", "--test-set", "berlin"])

    (test_set,) = list_test_sets(parent)
    assert test_set.list_test_cases() == ["q1_a", "q1_b", "q2_a"]
    assert np.array_equal(read_voxels(test_set.raw / "labelsTs/q1_b.nii.gz"), EXPECTED_MASK)
    assert np.array_equal(read_voxels(test_set.list_test_images("q1_b")[0]), generate_noise(11))
    result = evaluate(test_set.raw / "labelsTs", test_set.raw / "labelsTs", dataset=1, metrics="dice")
    assert result["patients"] == {"q1": ["q1_a", "q1_b"], "q2": ["q2_a"]}
    assert list(result["mean"]) == ["liver", "tumour"]
    shutil.rmtree(test_set.raw)
    assert hash_directory(parent.raw) == before


def test_own_labels_are_matched_by_name_and_must_cover_those_of_the_dataset(parent, tmp_path):
    source = write_cohort(tmp_path / "other", {"q1/a": 10}, values=(2, 1))
    with pytest.raises(UserError, match="has the labels liver, tumour, but this source has liver"):
        convert("pairs", source, 1, test_set="berlin", labels=["liver=2", "background=1"])
    assert not list(parent.raw.glob("*berlin*"))
    test_set = convert("pairs", source, 1, test_set="berlin", labels=["Tumor=1", "Liver=2"])
    assert np.array_equal(read_voxels(test_set.raw / "labelsTs/q1_a.nii.gz"), EXPECTED_MASK)


def test_regions_are_matched_by_the_value_that_stands_for_them():
    regions = {"labels": {"background": 0, "whole": [1, 2], "core": 1, "ignore": 3}, "regions_class_order": [2, 1]}
    assert match_labels({"background": 0, "whole": (1, 2), "core": (2,)}, regions, "D") == {1: 2, 2: 1}
    assert match_labels({"background": 0, "core": 1, "whole": 2, "ignore": 3}, regions, "D") == {1: 1, 2: 2, 3: 3}


def test_patients_with_a_training_image_or_id_are_left_out(parent, tmp_path):
    seeds = {"q1/copy": 0, "q1/b": 11, "P01/later": 12, "q2/a": 13, "q3/a": 13}
    source = write_cohort(tmp_path / "other", seeds)
    test_set = convert("pairs", source, 1, test_set="berlin")
    assert read_record(test_set)["left_out"] == ["P01_later", "q1_b", "q1_copy"]
    assert read_patients(test_set) == {"q2_a": "q2", "q3_a": "q2"}
    assert sorted(path.name for path in test_set.raw.glob("imagesTs/*")) == ["q2_a_0000.nii.gz", "q3_a_0000.nii.gz"]

    with pytest.raises(UserError, match="add --overwrite"):
        convert("pairs", source, 1, test_set="berlin")
    convert("pairs", source, 1, test_set="berlin", new_patients=True, overwrite=True)
    assert test_set.list_test_cases() == ["P01_later", "q2_a", "q3_a"]
    with pytest.raises(UserError, match="Every case overlaps"):
        convert("pairs", tmp_path / "own", 1, test_set="again", new_patients=True)
    with pytest.raises(UserError, match="never replaced"):
        convert("pairs", source, 1, overwrite=True, labels=["liver=10", "tumour=20"], **PATTERNS)


def test_compare_does_not_take_the_references_of_equally_named_training_cases(parent, tmp_path):
    source = write_cohort(tmp_path / "other", {"p0/a": 10, "p1/a": 11})
    references = convert("pairs", source, 1, test_set="berlin", new_patients=True).raw / "labelsTs"
    directories = [shutil.copytree(references, tmp_path / name) for name in "ab"]
    with pytest.raises(UserError, match=r"Pass --reference, such as .*test_set_berlin"):
        compare(directories, dataset=1)


def test_later_brats_edition_gets_the_label_values_of_the_dataset(tmp_path):
    convert("brats", downloads.write_brats(tmp_path / "2021", cases=2), 1, modality="flair")
    source = downloads.write_brats(tmp_path / "2023", 2023, cases=1)
    downloads.write_brats_case(source / "validation", "BraTS-GLI-00099-000", has_mask=False)
    test_set = convert("brats", source, 1, test_set="2023")
    (mask,) = test_set.raw.glob("labelsTs/*")
    assert np.array_equal(read_voxels(mask), generate_mask(values=(1, 2, 3)))
    assert len(list(test_set.raw.glob("imagesTs/*"))) == 1


def write_stock_dataset(suffix, write, shape):
    dataset = Dataset("Dataset002_Stock")
    write(dataset.raw / f"imagesTr/a_0000{suffix}", generate_noise(0, shape, np.uint8))
    write(dataset.raw / f"labelsTr/a{suffix}", generate_mask(shape))
    content = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "lesion": 1}, "file_ending": suffix}
    write_json(dataset.raw / "dataset.json", content)


def test_volumes_get_the_format_and_orientation_of_a_stock_dataset(tmp_path):
    write_stock_dataset(".mha", write_volume, downloads.VOLUME_SHAPE)
    for name, voxels in {"scan": generate_noise(1), "mask": generate_mask()}.items():
        flipped = sitk.DICOMOrient(sitk.GetImageFromArray(voxels), "ASR")
        sitk.WriteImage(flipped, downloads.create_parent(tmp_path / f"other/q/a_{name}.nrrd"))
    test_set = convert("pairs", tmp_path / "other", 2, test_set="berlin", **PATTERNS)
    assert np.array_equal(read_voxels(test_set.raw / "imagesTs/q_a_0000.mha"), generate_noise(1))
    assert np.array_equal(read_voxels(test_set.raw / "labelsTs/q_a.mha"), generate_mask())


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_raster_dataset_takes_white_masks_and_refuses_volumes(tmp_path, suffix):
    shape = downloads.PLANE_SHAPE
    write_stock_dataset(suffix, write_raster, shape)
    for case, seed in {"new": 1, "copy": 0}.items():
        write_raster(tmp_path / f"other/scans/{case}.png", generate_noise(seed, shape, np.uint8))
        write_raster(tmp_path / f"other/masks/{case}.png", generate_mask(shape, (255,)))
    test_set = convert(
        "pairs", tmp_path / "other", 2, test_set="a", images="scans/{case}.png", masks="masks/{case}.png"
    )
    assert test_set.list_test_cases() == ["new"]
    assert np.array_equal(imread(test_set.raw / f"labelsTs/new{suffix}"), generate_mask(shape))
    with pytest.raises(UserError, match="q_a: is 3D, but test sets of Dataset002_Stock are 2D"):
        convert("pairs", write_cohort(tmp_path / "3d", {"q/a": 1}, (1,)), 2, test_set="b", **PATTERNS)
