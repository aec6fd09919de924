import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from nnunet_meta.dataset_conversion.lidc import annotations, converter
from nnunet_meta.io.source_tree import SourceFile
from tests.helpers import downloads
from tests.helpers.downloads import (
    PLANE_SHAPE,
    check_splits,
    find_image,
    find_mask,
    format_square_contour,
    generate_mask,
    generate_noise,
    list_labeled_cases,
    read_details,
    read_geometry,
    read_record,
    read_voxels,
    write_dicom,
    write_series,
    write_xml,
)
from tests.helpers.paths import require_real_data

CASE = "LIDC-IDRI-0001"
ODD_FILES = {157: (158, 159, 160, 164), 185: (69, 92, 115, 199, 203), 187: (44, 64, 139), 188: (11,), 189: (110,)}
ONE_NODULE = [[format_square_contour(-10, 12, 5, 4)]]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "lidc"


def convert_series(source, readers=ONE_NODULE, **options):
    if not source.exists():
        write_series(source)
    write_xml(source / "1.xml", readers)
    return convert("lidc", source, 1, **options)


def read_notes(dataset):
    return "\n".join(read_record(dataset)["notes"])


def write_blank_series(xml, directory):
    """A series that covers all contours of a real XML file, at their spacing."""
    root = ElementTree.parse(xml)
    contours = [roi for roi in root.iterfind(".//{*}roi") if len(roi.findall("{*}edgeMap")) > 1]
    positions = np.unique([float(roi.findtext("{*}imageZposition")) for roi in contours] or [0])
    steps = np.diff(positions)
    step = steps[steps < 1.2 * steps.min()].mean() if steps.size else 1
    series = root.findtext(".//{*}SeriesInstanceUid")
    for index in range(round(np.ptp(positions) / step) + 1):
        z = round(positions[0] + index * step, 3)
        write_dicom(
            directory / f"{index}.dcm", np.zeros((512, 512), np.int16), z, series, SliceThickness=round(step, 3)
        )
    shutil.copyfile(xml, directory / xml.name)
    return directory


def test_lidc_real_series_match_simpleitk_and_pylidc():
    dataset = convert("lidc", require_real_data("lidc"), 1)
    for directory in require_real_data("lidc").glob("*/*/*/*"):
        expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
        path = find_image(dataset, directory.parts[-3])
        assert np.array_equal(read_voxels(path), sitk.GetArrayViewFromImage(expected))
        assert read_geometry(path) == pytest.approx(
            [*expected.GetSpacing(), *expected.GetOrigin(), *expected.GetDirection()]
        )
    assert read_details(dataset)[CASE]["nodules"] == [{"voxels": 5428, "voxels_per_reader": [5905, 4613, 4955, 5498]}]
    assert [read_voxels(find_mask(dataset, case)).sum() for case in (CASE, "LIDC-IDRI-0003")] == [5428, 3241]
    # Soft tissue, where a transposed or shifted mask would lie on air.
    assert np.median(read_voxels(find_image(dataset, CASE))[read_voxels(find_mask(dataset, CASE)) > 0]) > -300
    assert re.findall(r"(\d{4}): (\d+) of \d+ contours fall outside", read_notes(dataset)) == [
        ("0002", "39"),
        ("0003", "45"),
    ]


def test_lidc_real_nodules_match_pylidc_voxel_counts(source):
    (xml,) = require_real_data("lidc").glob("*/*0003/*/*/*.xml")
    dataset = convert("lidc", write_blank_series(xml, source), 1)
    assert sorted(
        (nodule["voxels"], nodule["voxels_per_reader"]) for nodule in read_details(dataset)[CASE]["nodules"]
    ) == [
        (261, [211, 155, 275, 284]),
        (704, [658, 571, 728, 764]),
        (2542, [2542]),
        (3241, [2821, 2513, 3111, 5834]),
    ]
    assert read_voxels(find_mask(convert("lidc", source, 2, min_readers=2), CASE)).sum() == 261 + 704 + 3241


@pytest.mark.parametrize("name", [f"{directory}/{n:03}" for directory, numbers in ODD_FILES.items() for n in numbers])
def test_lidc_rasterizes_every_contour_of_irregular_real_xml(source, name):
    xml = require_real_data("lidc-xml") / f"{name}.xml"
    dataset = convert("lidc", write_blank_series(xml, source), 1, agreement=0)
    assert "outside" not in read_notes(dataset)
    mask = read_voxels(find_mask(dataset, CASE))
    contoured = [
        nodule
        for nodule in ElementTree.parse(xml).iterfind(".//{*}unblindedReadNodule")
        if any(len(roi.findall("{*}edgeMap")) > 8 for roi in nodule.iterfind("{*}roi"))
    ]
    assert mask.any() == bool(contoured)
    for nodule in contoured:
        x, y = ([int(point.text) for point in nodule.iterfind(f".//{{*}}{axis}Coord")] for axis in "xy")
        assert mask[:, min(y) : max(y), min(x) : max(x)].any()


def test_read_annotations_handles_duplicate_corrected_and_empty_real_xml():
    def open_xml(name):
        return SourceFile.from_path(require_real_data("lidc-xml") / name)

    def read_annotations(*names):
        return annotations.read_annotations([*map(open_xml, names)])

    assert [annotations.read_series_uid(open_xml(name)) for name in ("185/068.xml", "185/213.xml")] == [None, None]
    assert read_annotations("185/121.xml") == []
    assert read_annotations("188/082.xml", "188/083.xml") == read_annotations("188/082.xml") != []
    correction = "161-resubmitted-correction-3-9-12.xml"
    assert (
        read_annotations("157/161.xml", correction) == read_annotations(correction) != read_annotations("157/161.xml")
    )
    with pytest.raises(UserError, match="two files for one series"):
        read_annotations("157/161.xml", "157/160.xml")


def test_lidc_reports_real_truncated_slice(source):
    (directory,) = require_real_data("lidc").glob("*/*0001/*/*")
    source.mkdir()
    for path in [*directory.iterdir(), require_real_data("lidc-truncated") / "1-084.dcm"]:
        shutil.copyfile(path, source / path.name)
    with pytest.raises(UserError, match=r"1-084\.dcm: damaged"):
        convert("lidc", source, 1)
    with pytest.raises(UserError, match=r"1-084\.dcm: damaged.*truncated"):
        convert("lidc", require_real_data("lidc-truncated"), 1)


def test_lidc_reads_hounsfield_units_and_geometry(source):
    expected = write_series(source)
    dataset = convert_series(source)
    assert np.array_equal(read_voxels(find_image(dataset, CASE)), expected)
    assert expected.min() == -3024
    assert read_geometry(find_image(dataset, CASE)) == (0.5, 0.75, 2, -160, -170, -30, *np.eye(3).flat)
    assert np.argwhere(read_voxels(find_mask(dataset, CASE))).tolist() == [
        [10, 5 + y, 12 + x] for y, x in np.ndindex(4, 4)
    ]


def test_lidc_aligns_contours_with_mirrored_series(source):
    expected = write_series(source, ImageOrientationPatient=[-1, 0, 0, 0, 1, 0])
    dataset = convert_series(source)
    assert np.array_equal(read_voxels(find_image(dataset, CASE)), expected[::-1])
    mask = sitk.ReadImage(find_mask(dataset, CASE))
    assert mask[mask.TransformPhysicalPointToIndex((-160 - 12 * 0.5, -170 + 5 * 0.75, -10))] == 1


@pytest.mark.parametrize(
    ("options", "voxels"),
    [({}, 36 + 4), ({"agreement": 1}, 16 + 4), ({"agreement": 0}, 64 + 4), ({"min_readers": 2}, 36)],
)
def test_lidc_consensus_counts_only_readers_of_the_nodule(source, options, voxels):
    readers = [
        [format_square_contour(-10, 3, 3, 4), format_square_contour(-20, 25, 25, 2)],
        [format_square_contour(-10, 3, 3, 6)],
        [format_square_contour(-10, 3, 3, 8)],
        [],
    ]
    assert read_voxels(find_mask(convert_series(source, readers, **options), CASE)).sum() == voxels


def test_lidc_applies_exclusion_contours_last(source):
    readers = [[format_square_contour(-10, 6, 6, 2, "FALSE") + format_square_contour(-10, 3, 3, 10)]]
    assert read_voxels(find_mask(convert_series(source, readers), CASE)).sum() == 100 - 16


def test_lidc_matches_contours_by_z_tolerance_and_uid(source):
    write_series(source)
    uid = pydicom.dcmread(source / "1-003.dcm").SOPInstanceUID
    dataset = convert_series(
        source,
        [
            [
                format_square_contour(-20.1, 3, 3, 2, uid=uid),
                format_square_contour(-5, 3, 3, 2, uid=uid),
                format_square_contour(-15, 3, 3, 2),
            ]
        ],
    )
    assert np.flatnonzero(read_voxels(find_mask(dataset, CASE)).any(axis=(1, 2))).tolist() == [5, 13]
    assert "1 of 3 contours fall outside" in read_notes(dataset)


def test_lidc_keeps_lower_instance_number_at_duplicate_position(source):
    expected = write_series(source)
    write_dicom(source / "0.dcm", generate_noise("late", PLANE_SHAPE), -10, InstanceNumber=99)
    write_dicom(source / "9.dcm", generate_noise("early", PLANE_SHAPE), -30, InstanceNumber=2)
    expected[0] = generate_noise("early", PLANE_SHAPE) - 1024
    dataset = convert_series(source)
    assert np.array_equal(read_voxels(find_image(dataset, CASE)), expected)
    assert "2 slices repeat a position" in read_notes(dataset)


def test_lidc_rejects_gap_or_fills_it(source):
    expected = write_series(source)
    (source / "1-009.dcm").unlink()
    with pytest.raises(UserError, match="a gap between z = -18 and -14 mm"):
        convert_series(source)
    dataset = convert_series(source, fill_gaps=True)
    expected[7] = expected[6]
    assert np.array_equal(read_voxels(find_image(dataset, CASE)), expected)
    assert read_voxels(find_mask(dataset, CASE))[10].sum() == 16
    assert "a gap between z = -18 and -14 mm" in read_notes(dataset)


def test_lidc_resamples_uneven_spacing_with_note(source):
    write_series(source, [-14, -12, -10, -7.5, -5.5, -3.5])
    dataset = convert_series(source)
    assert read_geometry(find_image(dataset, CASE))[2] == pytest.approx(10.5 / 5)
    assert "uneven steps of 2 to 2.5 mm" in read_notes(dataset)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"series": "1.2.9"}, "slices of 2 series"),
        ({"PixelSpacing": [1, 1]}, "differ in size, pixel spacing or orientation"),
        ({"ImagePositionPatient": [-160, -165, 2]}, "not stacked along their normal"),
        ({"Rows": 60000, "Columns": 60000}, "over the limit"),
    ],
)
def test_lidc_rejects_inconsistent_slice(source, tags, message):
    write_series(source)
    write_dicom(source / "2-001.dcm", generate_noise(0, PLANE_SHAPE), 2, **tags)
    with pytest.raises(UserError, match=message):
        convert_series(source)


def test_lidc_joins_separate_xml_archive_by_series_uid(source, tmp_path):
    downloads.write_lidc(source)
    write_series(source / "second", series="1.2.77", PatientID="LIDC-IDRI-0002")
    write_dicom(source / "radiograph/1-1.dcm", generate_noise(0, PLANE_SHAPE), 0, "1.2.88", Modality="DX")
    write_xml(tmp_path / "xml/185/000.xml", [[]], "1.2.77")
    for number, path in enumerate(source.rglob("*.xml"), 1):
        path.rename(tmp_path / f"xml/185/{number:03}.xml")
    with pytest.raises(UserError, match=r"no XML for its CT series.*--annotations"):
        convert("lidc", source, 1)

    dataset = convert("lidc", source, 1, annotations=shutil.make_archive(tmp_path / "xml", "zip", tmp_path / "xml"))
    assert check_splits(dataset) == (5, 1)
    assert sorted(read_voxels(find_mask(dataset, case)).sum() for case in list_labeled_cases(dataset)) == [0] + [72] * 6
    assert "1 series are not CT" in read_notes(dataset)


def test_lidc_rejects_series_without_xml(source):
    next(downloads.write_lidc(source, 2).rglob("*.xml")).unlink()
    with pytest.raises(UserError, match="no XML file describes this series"):
        convert("lidc", source, 1)


def test_lidc_index_reads_one_header_per_series(source, monkeypatch):
    calls, dcmread = [], pydicom.dcmread
    monkeypatch.setattr(pydicom, "dcmread", lambda file, **options: calls.append(options) or dcmread(file, **options))
    assert len(converter.read_source(downloads.write_lidc(source, 3)).loaders) == 3
    assert calls == [{"stop_before_pixels": True, "force": True}] * 3


def test_lidc_crops_keep_physical_position(source):
    whole = convert_series(source, [[format_square_contour(-10, 12, 5, 4), format_square_contour(-28, 28, 25, 3)]])
    crops = convert("lidc", source, 2, crops=6)
    assert list_labeled_cases(crops) == [f"{CASE}_nodule0", f"{CASE}_nodule1"]
    for case, voxels in zip(list_labeled_cases(crops), (9, 16), strict=True):
        crop = sitk.ReadImage(find_image(crops, case))
        assert crop.GetSize() == (12, 8, 3)
        expected = sitk.Resample(sitk.ReadImage(find_image(whole, CASE)), crop, interpolator=sitk.sitkNearestNeighbor)
        assert np.array_equal(sitk.GetArrayViewFromImage(crop), sitk.GetArrayViewFromImage(expected))
        assert read_voxels(find_mask(crops, case)).sum() == voxels


@pytest.mark.parametrize(("crops", "shape"), [(None, PLANE_SHAPE), (6, (8, 12))])
def test_lidc_slices_are_split_by_patient(source, crops, shape):
    dataset = convert("lidc", downloads.write_lidc(source), 1, slices=True, crops=crops)
    assert check_splits(dataset) == (5, 1)
    masks = [read_voxels(find_mask(dataset, case)) for case in list_labeled_cases(dataset)]
    assert [(mask.shape, mask.sum()) for mask in masks] == [(shape, 36)] * 12
    assert read_geometry(find_mask(dataset, list_labeled_cases(dataset)[0]))[:2] == (0.5, 0.75)


def test_lidc_output_option_needs_no_xml(source, tmp_path):
    convert_series(source, slices=True)
    (source / "1.xml").unlink()
    convert("lidc", source, 1, output=tmp_path / "new")
    assert [read_voxels(path).shape for path in (tmp_path / "new").glob("*.nii.gz")] == [PLANE_SHAPE] * 16


def test_lidc_rejects_external_xml_entity(source, tmp_path):
    convert_series(source)
    (tmp_path / "outline.txt").write_text(format_square_contour(-10, 3, 3, 4))
    write_xml(source / "1.xml", [["&outline;"]])
    entity = f'<!DOCTYPE x [<!ENTITY outline SYSTEM "{(tmp_path / "outline.txt").as_uri()}">]>'
    (source / "1.xml").write_text(entity + (source / "1.xml").read_text())
    with pytest.raises(UserError, match=r"1\.xml: damaged.*undefined entity"):
        convert("lidc", source, 2)


@pytest.mark.parametrize("kind", ["luna16", "lidc"])
def test_luna16_labels_lungs_without_airway(source, kind):
    downloads.write_luna16(source)
    shutil.make_archive(source / "seg-lungs-LUNA16", "zip", source, "seg-lungs-LUNA16")
    for directory in ("seg-lungs-LUNA16", "subset1"):
        shutil.rmtree(source / directory)
    dataset = convert(kind, source, 1)
    assert len(list_labeled_cases(dataset)) == 3
    assert np.array_equal(read_voxels(find_mask(dataset, "1.3.6.1.4.1.14519.2")), generate_mask(values=(1, 1, 0)))
    assert np.array_equal(read_voxels(find_image(dataset, "1.3.6.1.4.1.14519.2")), generate_noise(2) - 1000)
    assert "3 masks have no scan" in read_notes(dataset)
