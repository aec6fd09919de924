import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from PIL import ExifTags, Image

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.convert import convert
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.patients import read_patients
from nnunet_meta.utils.filesystem import write_json
from tests.helpers import downloads
from tests.helpers.downloads import (
    PAIRS_OPTIONS,
    PLANE_SHAPE,
    VOLUME_SHAPE,
    check_splits,
    create_parent,
    find_image,
    find_mask,
    generate_mask,
    generate_noise,
    list_labeled_cases,
    read_geometry,
    read_record,
    read_splits,
    read_voxels,
    write_raster,
    write_series,
    write_volume,
)

SIDE_BY_SIDE = {"images": "{case}", "masks": "{case}_mask"}
GRAY = generate_noise(0, PLANE_SHAPE, np.uint8)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "scans"


def convert_pair(source, **options):
    dataset = convert("pairs", source, 1, **SIDE_BY_SIDE | options)
    return read_voxels(find_image(dataset, "a")), read_voxels(find_mask(dataset, "a"))


def test_lungs2d_keeps_signed_values_and_patients(source):
    downloads.write_lungs2d(source)
    shutil.make_archive(source / "2d_images", "zip", source / "2d_images")
    shutil.rmtree(source / "2d_images")
    dataset = convert("lungs2d", source, 1)
    assert check_splits(dataset) == (5, 1)
    assert np.array_equal(read_voxels(find_image(dataset, "ID_0001_Z_0142")), generate_noise(2, PLANE_SHAPE) - 1024)
    assert np.array_equal(read_voxels(find_mask(dataset, "ID_0001_Z_0142")), generate_mask(PLANE_SHAPE))


def test_busi_merges_masks_and_keeps_empty_and_duplicate_cases(source):
    dataset = convert("busi", downloads.write_busi(source), 1, test_fraction=0)
    assert len(list_labeled_cases(dataset)) == 15
    assert np.array_equal(read_voxels(find_image(dataset, "normal_2")), generate_noise(("normal", 2), PLANE_SHAPE))
    assert np.array_equal(
        read_voxels(find_mask(dataset, "benign_1")),
        generate_mask(PLANE_SHAPE) | np.roll(generate_mask(PLANE_SHAPE), 3, axis=1),
    )
    for number in range(1, 6):
        assert np.array_equal(read_voxels(find_mask(dataset, f"malignant_{number}")), generate_mask(PLANE_SHAPE))
        assert not read_voxels(find_mask(dataset, f"normal_{number}")).any()
    assert read_record(dataset)["equal_images"] == [["benign_1", "malignant_4"]]
    for fold in read_splits(dataset):
        assert ("benign_1" in fold.val) == ("malignant_4" in fold.val)
        assert {case.partition("_")[0] for case in fold.val} == {"benign", "malignant", "normal"}
    assert read_patients(dataset) == dict.fromkeys(["benign_1", "malignant_4"], "copies of benign_1")


def test_ph2_reads_one_bit_masks_and_ignores_roi(source):
    dataset = convert("ph2", downloads.write_ph2(source), 1)
    assert np.array_equal(read_voxels(find_mask(dataset, "IMD003")), generate_mask(PLANE_SHAPE))
    colors = np.stack([read_voxels(find_image(dataset, "IMD003", channel)) for channel in range(3)], axis=-1)
    assert np.array_equal(colors, generate_noise("IMD003", (*PLANE_SHAPE, 3)))


def test_isic_keeps_image_sizes_and_official_test_set(source):
    dataset = convert("isic", downloads.write_isic(source), 1)
    assert (len(dataset.list_training_cases()), dataset.list_test_cases()) == (6, ["ISIC_0000006"])
    expected = np.asarray(Image.open(next(source.rglob("ISIC_0000002.jpg"))))
    assert np.array_equal(read_voxels(find_image(dataset, "ISIC_0000002", 2)), expected[..., 2])

    shutil.rmtree(source / "ISIC2018_Task1_Test_GroundTruth")
    assert find_image(convert("isic", source, 2), "ISIC_0000006").parent.name == "imagesTs"
    shutil.rmtree(source / "ISIC2018_Task1_Training_GroundTruth")
    with pytest.raises(UserError, match="ISIC_0000000: the mask is missing"):
        convert("isic", source, 3)


def test_pairs_takes_channels_labels_and_patients_from_command_line(source):
    arguments = [word for key, value in PAIRS_OPTIONS.items() for word in (f"--{key}", *np.atleast_1d(value).tolist())]
    main(["convert", "pairs", str(downloads.write_pairs(source)), "-d", "1", *arguments])
    dataset = Dataset.find(1)
    assert check_splits(dataset) == (5, 1)
    assert dataset.read_dataset_json()["labels"] == {"background": 0, "liver": 1, "tumour": 2}
    assert np.array_equal(read_voxels(find_image(dataset, "p3_v1", 1)), generate_noise((3, 1, "t2")))
    assert np.array_equal(read_voxels(find_mask(dataset, "p3_v1")), generate_mask(values=(1, 2)))
    assert read_geometry(find_image(dataset, "p3_v1"))[:3] == pytest.approx((0.9, 0.9, 1.1))


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha", ".mhd"])
@pytest.mark.parametrize("is_archived", [False, True])
def test_pairs_keeps_values_and_geometry_of_volume_formats(source, suffix, is_archived):
    geometry = {"spacing": (0.5, 0.75, 3), "origin": (1, -2, 3), "direction": downloads.OBLIQUE}
    for name, voxels in (("a", generate_noise(0)), ("a_mask", generate_mask())):
        write_volume(source / f"{name}{suffix}", voxels, **geometry)
        (source / f"{name}{suffix}").rename(source / f"{name}{suffix.upper()}")
    dataset = convert("pairs", shutil.make_archive(source, "zip", source) if is_archived else source, 1, **SIDE_BY_SIDE)
    assert np.array_equal(read_voxels(find_image(dataset, "a")), generate_noise(0))
    assert read_geometry(find_mask(dataset, "a")) == pytest.approx(np.concatenate([*geometry.values()]), abs=1e-6)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.tif", "a.png", "a.bmp", "a.jpg"])
@pytest.mark.parametrize("compress", [False, True])
def test_pairs_reports_truncated_file_of_any_format(source, name, compress):
    write_volume(source / name, GRAY, compress)
    write_raster(source / "a_mask.png", generate_mask(PLANE_SHAPE))
    (source / name).write_bytes((source / name).read_bytes()[:-200])
    with pytest.raises(UserError, match=f"{name}: damaged"):
        convert_pair(source)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", np.uint16), ("a.TIFF", np.float32), ("a.BMP", np.uint8)])
def test_pairs_keeps_values_of_raster_formats(source, name, dtype):
    pixels = GRAY.astype(dtype) * (1 if dtype == np.uint8 else 200)
    write_raster(source / name, pixels)
    write_raster(source / "a_mask.jpeg", generate_mask(PLANE_SHAPE, [255]))
    image, mask = convert_pair(source)
    assert np.array_equal(image, pixels)
    assert np.array_equal(mask, generate_mask(PLANE_SHAPE))


def test_pairs_rejects_jpeg_mask_with_gray_label(source):
    write_raster(source / "a.png", GRAY)
    write_raster(source / "a_mask.jpg", generate_mask(PLANE_SHAPE, [128, 128, 128, 255]))
    with pytest.raises(UserError, match="not one of the labels"):
        convert_pair(source)


def test_pairs_reads_tiff_stack_as_volume(source):
    tifffile.imwrite(create_parent(source / "a.tif"), generate_noise(0))
    tifffile.imwrite(source / "a_mask.tif", generate_mask().astype(bool))
    image, mask = convert_pair(source)
    assert np.array_equal(image, generate_noise(0))
    assert np.array_equal(mask, generate_mask())


def test_pairs_applies_exif_rotation(source):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    write_raster(source / "a.png", GRAY, exif=exif)
    write_raster(source / "a_mask.png", generate_mask(PLANE_SHAPE))
    assert np.array_equal(convert_pair(source)[0], GRAY[::-1, ::-1])


@pytest.mark.parametrize(("mode", "labels"), [("RGB", ["a=#ff0000", "b=#0000FF"]), ("P", ["a", "b"])])
def test_pairs_reads_labels_as_colors_or_palette_indices(source, mode, labels):
    write_raster(source / "a.png", GRAY)
    mask = Image.fromarray(generate_mask(PLANE_SHAPE, (1, 2)))
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 255])
    mask.convert(mode).save(source / "a_mask.png")
    with pytest.raises(UserError, match=r"not one of the labels.*--labels"):
        convert_pair(source)
    assert np.array_equal(convert_pair(source, labels=labels)[1], generate_mask(PLANE_SHAPE, (1, 2)))


def test_pairs_numbers_ignore_label_last(source):
    write_raster(source / "a.png", GRAY)
    write_raster(source / "a_mask.png", generate_mask(PLANE_SHAPE, (255, 7, 9)))
    labels = ["Ignore=255", "vessel=7", "vessel=9"]
    assert np.array_equal(convert_pair(source, labels=labels)[1], generate_mask(PLANE_SHAPE, (2, 1, 1)))


@pytest.mark.parametrize("pattern", ["{case}/CT", "{case}/ct/*.dcm"])
def test_pairs_aligns_flipped_mask_with_dicom_series(source, pattern):
    expected = write_series(source / "a/CT", shape=VOLUME_SHAPE[1:])
    for number, path in enumerate(list(source.glob("a/CT/*"))):
        content = pydicom.dcmread(path)
        if number % 2:
            content.compress(pydicom.uid.RLELossless, generate_instance_uid=False)
        path.unlink()
        content.save_as(path if "*" in pattern else path.with_name(f"IM{number}"))
    flipped = {"origin": (-160, -170 + 17 * 0.75, -30), "direction": np.diag([1.0, -1, 1]).ravel()}
    write_volume(source / "a/mask.nii.gz", generate_mask()[:, ::-1], spacing=(0.5, 0.75, 2), **flipped)
    dataset = convert("pairs", source, 1, images=pattern, masks="{case}/mask.nii.gz")
    assert dataset.read_dataset_json()["channel_names"] == {"0": "CT"}
    assert np.array_equal(read_voxels(find_image(dataset, "a")), expected)
    assert np.array_equal(read_voxels(find_mask(dataset, "a")), generate_mask())


def test_pairs_combines_single_dicom_file_with_raster_mask(source):
    downloads.write_dicom(source / "a.dcm", generate_noise(0, PLANE_SHAPE), 0)
    write_raster(source / "a_mask.png", generate_mask(PLANE_SHAPE, [255]))
    dataset = convert("pairs", source, 1, images="{case}.dcm", masks="{case}_mask.*")
    assert np.array_equal(read_voxels(find_image(dataset, "a")), generate_noise(0, PLANE_SHAPE) - 1024)
    assert sitk.ReadImage(find_mask(dataset, "a")).GetSpacing() == (0.5, 0.75)


def test_pairs_groups_table_names_cases_by_file(source, tmp_path):
    for number in range(10):
        write_raster(source / f"Bild ü {number}.png", generate_noise(number, PLANE_SHAPE, np.uint8))
        write_raster(source / f"bild Ü {number}_mask.png", generate_mask(PLANE_SHAPE))
    rows = [f"BILD Ü {number}.PNG;P{number // 2}" for number in range(10)]
    (tmp_path / "patients.csv").write_text("\r\n".join(["Cohort;", "", "File;Patient", *rows]))
    dataset = convert("pairs", source, 1, **SIDE_BY_SIDE, groups=tmp_path / "patients.csv")
    assert check_splits(dataset) == (4, 1)
    assert read_patients(dataset)["Bild_ü_3"] == "P1"


def test_output_option_inherits_options_of_dataset(source, tmp_path):
    write_raster(source / "a.png", generate_noise(0, (*PLANE_SHAPE, 3), np.uint8))
    write_raster(source / "a_mask.png", generate_mask(PLANE_SHAPE))
    dataset = convert("pairs", source, 1, **SIDE_BY_SIDE, channels="skin")
    assert list(dataset.read_dataset_json()["channel_names"].values()) == ["skin_R", "skin_G", "skin_B"]
    write_raster(tmp_path / "more/b.png", GRAY)
    convert("pairs", tmp_path / "more", 1, output=tmp_path / "new")
    assert sorted(path.name for path in (tmp_path / "new").glob("*.gz")) == [f"b_000{i}.nii.gz" for i in range(3)]
    assert np.array_equal(read_voxels(tmp_path / "new/b_0002.nii.gz"), GRAY)

    convert("pairs", tmp_path / "more", 1, output=tmp_path / "new", overwrite=True)
    with pytest.raises(UserError, match="has the channels"):
        convert("pairs", tmp_path / "more", 1, output=tmp_path / "other", colour="grey")
    with pytest.raises(UserError, match="did not write"):
        convert("pairs", tmp_path / "more", 1, output=source, overwrite=True)


def test_output_option_needs_only_model_directory(source, tmp_path, monkeypatch):
    write_raster(source / "a.png", GRAY)
    write_raster(source / "a_mask.png", generate_mask(PLANE_SHAPE))
    dataset = convert("pairs", source, 1, **SIDE_BY_SIDE, channels="skin")
    write_json(dataset.get_model_directory("trainer", "plans", "2d") / "dataset.json", dataset.read_dataset_json())
    monkeypatch.delenv("nnUNet_raw")
    monkeypatch.delenv("nnUNet_preprocessed")
    write_raster(tmp_path / "more/b.png", GRAY)
    with pytest.raises(UserError, match="has the channels"):
        convert("pairs", tmp_path / "more", 1, output=tmp_path / "new", images="{case}.png", channels="bone")
    convert("pairs", tmp_path / "more", 1, output=tmp_path / "new", images="{case}.png", channels="skin")
    assert np.array_equal(read_voxels(tmp_path / "new/b_0000.nii.gz"), GRAY)


def test_pairs_rejects_ambiguous_patient_field(source):
    write_raster(source / "sub_01_3.png", GRAY)
    with pytest.raises(UserError, match="is 'sub_01' or 'sub'"):
        convert("pairs", source, 1, images="{patient}_{case}.png")
    assert read_patients(convert("pairs", source, 1, images="sub_{patient}_{case}.png")) == {"01_3": "01"}


def test_pairs_reports_unpaired_images_and_masks(source):
    for name in ("a", "a_mask", "b", "c_mask"):
        write_raster(source / f"{name}.png", generate_mask(PLANE_SHAPE))
    with pytest.raises(UserError, match=r"(?s)c_mask\.png: a mask without an image.*b: the mask is missing"):
        convert_pair(source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": ()}, "needs patterns"),
        ({"images": "*.png"}, "share no field"),
        ({"images": "{case.png"}, "Invalid pattern"),
        ({"masks": "{case}_seg.png"}, "no file that matches '{case}_seg.png'"),
        ({"masks": "{case}"}, "matches both"),
        ({"labels": ["a=1", "b=1"]}, "each value once"),
        ({"labels": ["a=red"]}, "invalid label"),
        ({"channels": ["T1", "T2"]}, "has 2 names"),
        ({"colour": "blue"}, "Unknown colour"),
        ({"grade": "HGG"}, "'pairs' does not take --grade"),
    ],
)
def test_pairs_rejects_invalid_option(source, options, message):
    write_raster(source / "a.png", GRAY)
    write_raster(source / "a_mask.png", generate_mask(PLANE_SHAPE))
    with pytest.raises(UserError, match=message):
        convert_pair(source, **options)
