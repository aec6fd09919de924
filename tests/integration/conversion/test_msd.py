import gzip
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from tests.helpers import downloads
from tests.helpers.downloads import check_splits, read_record, read_splits, read_voxels
from tests.helpers.support import hash_directory


@pytest.fixture
def msd(tmp_path):
    return downloads.write_msd(tmp_path / "Task05_Prostate")


def test_msd_splits_channels_and_keeps_unlabeled_scans(msd):
    dataset = convert("msd", msd, 5)
    assert check_splits(dataset) == (8, 2)
    assert dataset.read_dataset_json()["channel_names"] == {"0": "T2", "1": "ADC"}
    first, second = dataset.list_test_images("prostate_20")
    assert np.array_equal(read_voxels(first) + 10, read_voxels(second))
    assert sitk.ReadImage(second).GetSpacing() == (0.5, 0.5, 1)


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_msd_converts_archive_like_directory(msd, kind):
    plain = convert("msd", msd, 1)
    packed = convert("msd", shutil.make_archive(msd, kind, msd.parent, msd.name), 2)
    # Decompressed, as only the content is specified, and not the compressor's bytes.
    packed_images, plain_images = (
        {path.name: gzip.decompress(path.read_bytes()) for path in dataset.raw.glob("imagesTr/*")}
        for dataset in (packed, plain)
    )
    assert packed_images == plain_images != {}
    assert read_splits(packed) == read_splits(plain)
    assert not read_record(packed)["skipped"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "the file is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "damaged"),
        (lambda path: path.write_bytes(gzip.compress(b"text")), "damaged"),
        (lambda path: sitk.WriteImage(sitk.ReadImage(path) + 5, path), "not one of the labels"),
        (lambda path: sitk.WriteImage(sitk.ReadImage(path)[1:, :, :], path), "the mask has size"),
    ],
)
def test_msd_reports_bad_mask(msd, nnunet_root, corrupt, message):
    corrupt(msd / "labelsTr/prostate_03.nii.gz")
    with pytest.raises(UserError, match=f"prostate_03.*{message}"):
        convert("msd", msd, 5)
    assert not hash_directory(nnunet_root / "nnUNet_raw")
