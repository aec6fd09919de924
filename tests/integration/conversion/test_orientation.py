from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.dataset import RECORD_FILE
from nnunet_meta.data.source import Case, Source
from nnunet_meta.io.scan import Scan, reorient_scan
from nnunet_meta.utils.filesystem import read_json


def build_scan(shape=(4, 5, 6), spacing=(0.8, 0.9, 3.0)):
    return Scan.spaced(np.arange(np.prod(shape), dtype=np.int16).reshape(shape), spacing)


def convert_scans(scans, max_label=1):
    def load_case(index, scan):
        mask = Scan(((scan.voxels % 3 == 0) * max_label).astype(np.uint16), scan.grid)
        return Case(f"c{index}", None, [scan], mask)

    labels = {"background": 0} | {f"label{value}": value for value in range(1, max_label + 1)}
    loaders = [partial(load_case, index, scan) for index, scan in enumerate(scans)]
    dataset = write_dataset(Source("Scans", ["MRI"], labels, loaders), 1, test_fraction=0)
    return dataset, determine_reader_writer_from_dataset_json(dataset.read_dataset_json(), verbose=False)()


def read_images(dataset, reader):
    return [reader.read_images([str(path)]) for path in sorted(dataset.raw.glob("imagesTr/*"))]


@pytest.mark.parametrize(
    ("shape", "spacing", "max_label"),
    [
        ((4, 5, 6), (0.8, 0.9, 3.0), 1),
        ((4, 5, 6), (0.8, 0.9, 3.0), 300),
        ((1, 5, 6), (1, 1, 1), 1),
        ((4, 1, 6), (1, 5, 1), 1),
        ((4, 5, 1), (1, 1, 1), 1),
    ],
)
def test_converted_cases_are_read_in_one_orientation(tmp_path, shape, spacing, max_label):
    scans = [reorient_scan(build_scan(shape, spacing), code) for code in ("RAS", "LPI", "ASL")]
    dataset, reader = convert_scans(scans, max_label)
    (expected, expected_properties), *others = read_images(dataset, reader)
    assert len(others) == 2
    for voxels, properties in others:
        assert np.array_equal(voxels, expected)
        assert np.allclose(properties["spacing"], expected_properties["spacing"])
    if 1 in shape:
        assert expected.shape[1 + np.argmax(expected_properties["spacing"])] == 1
    assert read_json(dataset.raw / RECORD_FILE)["equal_images"] == [["c0", "c1", "c2"]]

    reference = str(dataset.raw / "labelsTr/c2.nii.gz")
    mask, properties = reader.read_seg(reference)
    assert np.array_equal(mask, (expected % 3 == 0) * max_label)
    reader.write_seg(mask[0], output := str(tmp_path / "mask.nii.gz"), properties)
    assert np.array_equal(*(sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in (output, reference)))


def test_single_slices_of_several_planes_share_the_slice_axis():
    scans = [build_scan(shape, (1, 1, 1)) for shape in ((1, 5, 5), (5, 1, 5), (5, 5, 1))]
    assert [voxels.shape for voxels, _ in read_images(*convert_scans(scans))] == [(1, 1, 5, 5)] * 3


def test_2d_images_are_read_as_stored():
    scan = build_scan((5, 6), (1, 1))
    [(voxels, _)] = read_images(*convert_scans([scan]))
    assert np.array_equal(voxels[0, 0], scan.voxels)
