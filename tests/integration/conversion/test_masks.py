"""Masks as annotation tools save them, through `convert` and `evaluate`."""

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.commands.submission import submission
from nnunet_meta.data.dataset import RECORD_FILE
from nnunet_meta.io.dicom_output import write_segmentation, write_structure_set
from nnunet_meta.utils.filesystem import write_json
from tests.helpers import dicom_masks
from tests.helpers.downloads import (
    create_parent,
    find_image,
    find_mask,
    generate_mask,
    generate_noise,
    read_geometry,
    read_record,
    read_voxels,
    write_brats_case,
    write_raster,
    write_volume,
)

SHAPE = (8, 20, 24)
GEOMETRY = {"spacing": (0.5, 1, 3), "origin": (-10, 20, 30)}
LIVER, SPLEEN, TUMOR = np.zeros((3, *SHAPE), np.uint8)
LIVER[2:5, 3:8, 4:10] = SPLEEN[4:7, 12:16, 14:20] = TUMOR[3, 4:6, 5:7] = 1
ORGANS = LIVER + 2 * SPLEEN


def write_slicer_file(path, layers, segments, start=(2, 3, 4)):
    """Cropped from `start`, as (z, y, x). `segments` maps each name to its layer and value, or to () as in Slicer 4."""
    voxels = np.stack(layers, axis=-1)[start[0] :, start[1] :, start[2] :]
    image = sitk.GetImageFromArray(voxels if layers[1:] else voxels[..., 0], isVector=len(layers) > 1)
    image.SetSpacing(GEOMETRY["spacing"])
    image.SetOrigin((np.multiply(start[::-1], GEOMETRY["spacing"]) + GEOMETRY["origin"]).tolist())
    for index, (name, location) in enumerate(segments.items()):
        for key, value in zip(("Name", "Layer", "LabelValue"), (name, *location), strict=False):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, create_parent(path))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "scans"


@pytest.fixture
def convert_masks(source):
    def convert_masks(pattern="{case}/mask.seg.nrrd", **options):
        cases = sorted(path.name for path in source.iterdir())
        for case in cases:
            write_volume(source / case / "ct.nii.gz", generate_noise(case, SHAPE), **GEOMETRY)
        dataset = convert("pairs", source, 1, images="{case}/ct.nii.gz", masks=pattern, overwrite=True, **options)
        return list(dataset.read_dataset_json()["labels"])[1:], [read_voxels(find_mask(dataset, it)) for it in cases]

    return convert_masks


@pytest.mark.parametrize("labels", [["liver", "spleen"], None])
@pytest.mark.parametrize(
    ("pattern", "template"),
    [
        ("{case}/masks/*.nii.gz", "{case}/masks/{name}.nii.gz"),
        ("{case}/masks/*", "{case}/masks/{case}_{name}_mask.nrrd"),
        ("{case}/{label}/seg.nii.gz", "{case}/{name}/seg.nii.gz"),
    ],
)
def test_one_file_per_structure(source, convert_masks, pattern, template, labels):
    for case, name, mask in [("a", "Spleen", SPLEEN * 7), ("a", "liver", LIVER * 255), ("b", "spleen", SPLEEN)]:
        write_volume(source / template.format(case=case, name=name), mask, **GEOMETRY)
    names, masks = convert_masks(pattern, labels=labels)
    assert names == ["liver", "spleen"]
    assert np.array_equal(masks, [ORGANS, 2 * SPLEEN])


def test_numbered_files_are_one_structure(source, convert_masks):
    for name, mask in {"mask": LIVER, "mask_1": SPLEEN}.items():
        write_volume(source / f"a/masks/{name}.nii.gz", mask, **GEOMETRY)
    names, masks = convert_masks("{case}/masks/*")
    assert names == ["foreground"]
    assert np.array_equal(masks, [LIVER | SPLEEN])


def test_structure_files_that_match_no_label(source, convert_masks):
    for name, mask in {"Leber": LIVER, "Milz": SPLEEN}.items():
        write_volume(source / f"a/masks/{name}.nii.gz", mask, **GEOMETRY)
    pattern = "{case}/masks/*"
    with pytest.raises(UserError, match="no label is named like its masks"):
        convert_masks(pattern, labels=["liver", "spleen"])
    with pytest.raises(UserError, match="segments that match none: 'milz'"):
        convert_masks(pattern, labels=["liver=Leber", "spleen"])
    assert np.array_equal(convert_masks(pattern, labels=["liver=Leber", "spleen=M*"])[1], [ORGANS])
    assert np.array_equal(convert_masks(pattern, labels=["leber", "spleen", "background=*"])[1], [LIVER])
    assert np.array_equal(convert_masks(pattern, labels=["leber"])[1], [LIVER])
    assert np.array_equal(convert_masks(pattern, labels=["organ"])[1], [LIVER | SPLEEN])


@pytest.mark.parametrize("labels", [["liver", "spleen"], None])
def test_slicer_segments_are_matched_by_name(source, convert_masks, labels):
    write_slicer_file(source / "a/mask.seg.nrrd", [2 * LIVER + SPLEEN], {"Spleen": (0, 1), "liver": (0, 2)})
    write_slicer_file(source / "b/mask.seg.nrrd", [LIVER, SPLEEN], {"liver": (0, 1), "spleen": (1, 1)})
    write_slicer_file(source / "c/mask.seg.nrrd", [SPLEEN, LIVER], {"spleen": (), "liver": ()}, (0, 0, 0))
    write_slicer_file(source / "d/mask.seg.nrrd", [LIVER], {"liver": (0, 1)}, (7, 19, 23))
    names, masks = convert_masks(labels=labels)
    assert names == ["liver", "spleen"]
    assert np.array_equal(masks, [ORGANS, ORGANS, ORGANS, 0 * ORGANS])


def test_slicer_header_with_list_axis_in_ras(source, convert_masks):
    header = """NRRD0004
type: unsigned char
dimension: 4
space: right-anterior-superior
sizes: 2 20 17 6
space directions: none (-0.5,0,0) (0,-1,0) (0,0,3)
kinds: list domain domain domain
encoding: raw
space origin: (8,-23,36)
Segment0_Name:=Läsion [1]
Segment0_Layer:=1
Segment0_LabelValue:=1
Segment1_Name:=Liver
Segment1_Layer:=0
Segment1_LabelValue:=1

"""
    voxels = np.stack([LIVER, TUMOR], axis=-1)[2:, 3:, 4:]
    create_parent(source / "a/mask.seg.nrrd").write_bytes(header.encode() + voxels.tobytes())
    assert np.array_equal(convert_masks(labels=["liver", "läsion"])[1], [LIVER + TUMOR])


def test_slicer_segments_with_other_names_are_read_by_consistent_values(source, convert_masks):
    write_slicer_file(source / "a/mask.seg.nrrd", [ORGANS], {"Leber": (0, 1), "Milz": (0, 2)})
    assert np.array_equal(convert_masks(labels=["liver", "spleen"])[1], [ORGANS])
    write_slicer_file(source / "b/mask.seg.nrrd", [SPLEEN], {"Milz": (0, 1)})
    with pytest.raises(UserError, match="segments that match none: 'Leber', 'Milz'"):
        convert_masks(labels=["liver", "spleen"])


def test_later_label_takes_precedence_in_overlap(source, convert_masks):
    write_slicer_file(source / "a/mask.seg.nrrd", [TUMOR, LIVER], {"tumor_1": (0, 1), "liver": (1, 1)})
    assert np.array_equal(convert_masks(labels=["liver", "tumor"])[1], [LIVER + TUMOR])
    with pytest.raises(UserError, match="'liver' covers 4 of 4 voxels of 'tumor_1'"):
        convert_masks(labels=["tumor", "liver"])


@pytest.mark.parametrize("writer", [write_segmentation, write_structure_set])
def test_dicom_segments_are_converted_and_evaluated(source, tmp_path, writer):
    series, expected = dicom_masks.write_source_series(source / "a/CT"), dicom_masks.generate_labels()
    dicom_masks.write_dicom_mask(writer, create_parent(source / "masks/a.dcm"), series)
    dataset = convert("pairs", source, 1, images="{case}/CT", masks="masks/{case}.dcm", labels=["liver", "läsion"])
    assert np.array_equal(read_voxels(find_mask(dataset, "a")), expected)
    scores = evaluate(source / "masks", dataset.raw / "labelsTr", labels=["liver=1", "läsion=2"], metrics=["dice"])
    assert scores["mean"] == {"liver": {"dice": 1}, "läsion": {"dice": 1}}


def test_mask_on_the_grid_of_a_later_channel(source):
    shifted = GEOMETRY | {"origin": (-9, 20, 30)}
    write_volume(source / "a/t1.nii.gz", noise := generate_noise(0, SHAPE), **GEOMETRY)
    write_volume(source / "a/flair.nii.gz", noise, **shifted)
    write_volume(source / "a/mask.nii.gz", LIVER, **shifted)
    options = {"images": ["{case}/t1", "{case}/flair"], "masks": "{case}/mask"}
    assert np.array_equal(read_voxels(find_mask(convert("pairs", source, 1, **options), "a")), np.roll(LIVER, 2, 2))
    with pytest.raises(UserError, match="on the grid of channel 1, which --register moves"):
        convert("pairs", source, 2, **options, register=True)


def test_evaluate_reads_cropped_and_named_masks(tmp_path):
    false_positive = np.zeros(SHAPE, np.uint8)
    false_positive[0, :2, :5] = 1
    write_volume(tmp_path / "full/a.nii.gz", ORGANS + false_positive, **GEOMETRY)
    write_slicer_file(tmp_path / "plain/a.nrrd", [ORGANS], {})
    write_slicer_file(tmp_path / "named/a.seg.nrrd", [SPLEEN, LIVER], {"spleen": (0, 1), "liver": (1, 1)})
    layers = [2 * (LIVER + false_positive) + SPLEEN]
    write_slicer_file(tmp_path / "swapped/a.seg.nrrd", layers, {"spleen": (0, 1), "liver": (0, 2)}, (0, 0, 0))
    for names in [("plain", "full"), ("full", "plain"), ("named", "full"), ("named", "swapped")]:
        scores = evaluate(*(tmp_path / name for name in names), labels=["liver=1", "spleen=2"], metrics=["dice"])
        assert scores["mean"] == {"liver": {"dice": pytest.approx(180 / 190)}, "spleen": {"dice": 1}}
    with pytest.raises(UserError, match=r"has the segments liver, spleen.*--labels"):
        evaluate(tmp_path / "named", tmp_path / "full")


def test_antialiased_alpha_mask_is_converted_and_evaluated(source, tmp_path):
    alpha = np.asarray(Image.fromarray(LIVER[3] * 255).resize((57, 53), Image.Resampling.BILINEAR))
    write_raster(source / "images/a.png", generate_noise(0, alpha.shape, np.uint8))
    write_raster(source / "masks/a.png", np.dstack([np.full((*alpha.shape, 3), 255, np.uint8), alpha]))
    dataset = convert("pairs", source, 1, images="images/{case}", masks="masks/{case}")
    assert np.array_equal(read_voxels(find_mask(dataset, "a")), alpha >= 128)
    write_raster(tmp_path / "predictions/a.png", (alpha >= 128) * np.uint8(255))
    assert evaluate(source / "masks", tmp_path / "predictions", metrics=["dice"])["mean"] == {"255": {"dice": 1}}


def test_tiff_spacing_reaches_image_and_mask(source, tmp_path):
    write_json(source / "a.json", {"spacing": [3, 1, 0.5]})
    tifffile.imwrite(source / "a.tif", generate_noise(0, SHAPE))
    tifffile.imwrite(source / "a_mask.tif", LIVER)
    dataset = convert("pairs", source, 1, images="{case}", masks="{case}_mask")
    assert read_geometry(find_image(dataset, "a"))[:3] == read_geometry(find_mask(dataset, "a"))[:3] == (0.5, 1, 3)

    # A dataset whose record lacks the key was converted with a spacing of 1, and so are its new scans.
    for name, expected in {"current": (0.5, 1, 3), "earlier": (1, 1, 1)}.items():
        convert("pairs", source, 1, output=tmp_path / name)
        assert read_geometry(tmp_path / name / "a_0000.nii.gz")[:3] == expected
        record = {key: value for key, value in read_record(dataset).items() if key != "has_raster_spacing"}
        write_json(dataset.raw / RECORD_FILE, record)

    tifffile.imwrite(source / "b.tif", generate_noise(1, SHAPE))
    with pytest.raises(UserError, match="b: states no spacing"):
        convert("pairs", source, 2, images="{case}", masks=None)


def test_output_option_takes_new_patterns(source, tmp_path):
    for name in ("t1", "t2"):
        write_volume(source / f"a/{name}.nii.gz", generate_noise(name, SHAPE))
    write_volume(source / "a/seg.nii.gz", LIVER)
    convert("pairs", source, 1, images=["{patient}/t1", "{patient}/t2"], masks="{patient}/seg")
    for index in range(2):
        write_volume(tmp_path / f"new/b_{index}.nii.gz", generate_noise(index, SHAPE))
    convert("pairs", tmp_path / "new", 1, output=tmp_path / "out", images=["{case}_0", "{case}_1"])
    assert np.array_equal(read_voxels(tmp_path / "out/b_0001.nii.gz"), generate_noise(1, SHAPE))


def test_brats_2024_has_resection_cavity(source, tmp_path):
    name = "BraTS-GLI-00005-100"
    write_brats_case(source, name)
    write_volume(
        source / name / f"{name}-seg.nii.gz", stored := generate_mask(values=(1, 2, 3, 4)), origin=(0, -239, 0)
    )
    dataset = convert("brats", source, 1)
    content = dataset.read_dataset_json()
    assert (content["name"], content["labels"]["resection cavity"]) == ("BraTS2024", [4])
    assert content["regions_class_order"] == [1, 2, 3, 4]
    assert np.array_equal(read_voxels(find_mask(dataset, name)), generate_mask(values=(2, 1, 3, 4)))
    submission(dataset.raw / "labelsTr", tmp_path / "upload")
    assert np.array_equal(read_voxels(tmp_path / f"upload/{name}.nii.gz"), stored)
    whole_tumour = convert("brats", source, 2, whole_tumour=True)
    assert np.array_equal(read_voxels(find_mask(whole_tumour, name)), generate_mask(values=(1, 1, 1, 0)))
