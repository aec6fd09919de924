import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnunet_meta import UserError
from nnunet_meta.io.formats import FORMATS_BY_SUFFIX, ImageFormat, split_format
from nnunet_meta.io.reader import read_image
from nnunet_meta.io.source_tree import SourceFile, SourceTree
from tests.helpers.downloads import PLANE_SHAPE, generate_noise, write_dicom, write_series, write_volume


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.b.NII.gz", ("a.b", ImageFormat.NIFTI)), ("a.Jpeg", ("a", ImageFormat.JPEG)), ("a.gz", ("a.gz", None))],
)
def test_split_format_ignores_letter_case(name, expected):
    assert split_format(name) == expected


@pytest.mark.parametrize("suffix", FORMATS_BY_SUFFIX)
def test_read_image_reads_every_suffix(tmp_path, suffix):
    path, pixels = tmp_path / f"scan{suffix}", np.full(PLANE_SHAPE, 7, np.uint8)
    if FORMATS_BY_SUFFIX[suffix] is ImageFormat.DICOM:
        write_dicom(path, pixels.astype(np.int16), 0, RescaleIntercept=0)
    else:
        write_volume(path, pixels)
    (scan,) = read_image(path)
    assert np.array_equal(scan.voxels.squeeze(), pixels)


def test_read_image_reads_dicom_directory_and_reports_resampling(tmp_path):
    expected = write_series(tmp_path, [0, 2, 4, 6.5, 8.5])
    (tmp_path / "notes.txt").touch()
    notes = []
    (scan,) = read_image(tmp_path, on_note=notes.append)
    assert np.array_equal(scan.voxels, expected)
    assert scan.geometry.spacing == (0.5, 0.75, 8.5 / 4)
    assert "uneven steps of 2 to 2.5 mm" in notes[0]


def test_read_image_rejects_missing_path_and_directory_without_dicom(tmp_path):
    with pytest.raises(UserError, match="absent: the file is missing"):
        read_image(tmp_path / "absent")
    with pytest.raises(UserError, match="contains no DICOM files"):
        read_image(tmp_path)


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "zip"])
def test_archive_members_are_read_concurrently(tmp_path, archive_format):
    contents = [generate_noise(index).tobytes() for index in range(20)]
    (source := tmp_path / "source").mkdir()
    for index, content in enumerate(contents):
        (source / f"{index:02}.bin").write_bytes(content)
    files = list(SourceTree(tmp_path / shutil.make_archive(source, archive_format, source)).iterate_files())
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(SourceFile.read_bytes, files * 20)) == contents * 20
