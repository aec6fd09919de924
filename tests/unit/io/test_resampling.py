import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.data.source import read_scan
from nnunet_meta.io.masks import check_labels
from nnunet_meta.io.resampling import resample_mask, resample_scan
from nnunet_meta.io.scan import Scan
from tests.helpers.downloads import read_voxels

LABELS = np.zeros((24, 20, 8), np.uint8)  # (x, y, z), as NiBabel indexes it
LABELS[4:10, 2:8, 2:4], LABELS[14:20, 12:16, 4:6] = 1, 2
ROTATION = nibabel.eulerangles.euler2mat(0.2, 0.1)
AFFINE = nibabel.affines.from_matvec(ROTATION * (0.8, 0.9, 3), (-100.3, 20.7, -830.1))


def transform_indices(scale=1, shift=0):
    return AFFINE @ nibabel.affines.from_matvec(np.eye(3) * scale, np.ones(3) * shift)


@pytest.fixture
def build_scan(tmp_path):
    def build_scan(voxels=LABELS, sform=AFFINE, qform=None, image_class=nibabel.Nifti1Image):
        image = image_class(voxels, sform)
        image.set_qform(qform)
        image.set_sform(sform, "aligned")
        nibabel.save(image, tmp_path / "scan.nii.gz")
        return read_scan(tmp_path / "scan.nii.gz")

    return build_scan


def resample_labels(mask, image):
    result = resample_mask(mask, image, "the mask", lambda note: None)
    assert result.geometry == image.geometry
    return result.voxels.T


@pytest.mark.parametrize(
    ("voxels", "affine"),
    [
        (LABELS, transform_indices(shift=0.06)),
        (LABELS, transform_indices(scale=1.003)),
        (LABELS[4:20, 2:16, 2:6], transform_indices(shift=(4, 2, 2))),
        (LABELS[19:3:-1], transform_indices((-1, 1, 1), (19, 0, 0))),
        (np.pad(LABELS, 3), transform_indices(shift=-3)),
        (LABELS.repeat(2, 0), transform_indices((0.5, 1, 1), (-0.25, 0, 0))),
        (LABELS[::2, ::2, ::2], transform_indices(2, 0.5)),
    ],
    ids=["rounded origin", "rounded spacing", "cropped", "cropped and flipped", "padded", "finer", "coarser"],
)
def test_mask_on_another_grid_is_resampled(build_scan, voxels, affine):
    assert np.array_equal(resample_labels(build_scan(voxels, affine), build_scan()), LABELS)


@pytest.mark.parametrize(
    ("voxels", "affine", "message"),
    [
        (LABELS, transform_indices(shift=1), "header may be wrong"),
        (LABELS[1:], AFFINE, "header may be wrong"),
        (LABELS[1:], np.eye(4), "header may be wrong"),
        (LABELS[1:], transform_indices(shift=(8, 0, 0)), "outside the image"),
        (np.pad([[[np.uint8(3)]]], 1), transform_indices(0.3), "remove its label 3"),
    ],
)
def test_mask_with_suspect_header_or_lost_foreground_is_rejected(build_scan, voxels, affine, message):
    with pytest.raises(UserError, match=message):
        resample_labels(build_scan(voxels, affine), build_scan())


@pytest.mark.parametrize("qform", [transform_indices(shift=2.3), transform_indices((-1, 1, 1), (23.3, 0, 0))])
def test_mask_may_share_either_transform_of_its_image(build_scan, qform):
    image = build_scan(qform=qform)
    cropped = build_scan(LABELS[4:], transform_indices(shift=(4, 0, 0)))
    for mask in (build_scan(), build_scan(sform=qform), cropped):
        assert np.array_equal(resample_labels(mask, image), LABELS)


def test_resample_scan_rounds_interpolated_integers():
    scan, reference = Scan.spaced(np.array([[0, 5]], np.int16), (3, 1)), Scan.spaced(np.zeros((1, 6)), (1, 1))
    assert resample_scan(scan, reference, fill_value=-1).voxels.tolist() == [[0, 2, 3, 5, 5, -1]]


@pytest.mark.parametrize(("skew", "image_class"), [(2e-4, nibabel.Nifti1Image), (0, nibabel.Nifti2Image)])
def test_skewed_sform_and_nifti2_are_saved_for_simpleitk(build_scan, tmp_path, skew, image_class):
    affine = AFFINE + skew * np.eye(4, k=1) * [0, 1, 0, 0]
    build_scan(sform=affine, image_class=image_class).save(path := tmp_path / "saved.nii.gz")
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), LABELS.T)
    assert np.abs((nibabel.Nifti1Image.from_filename(path).affine - affine) @ [23, 19, 7, 1]).max() < 0.01


@pytest.mark.parametrize("slope", [1, 2])
def test_nan_intercept_is_zero(tmp_path, slope):
    content = bytearray(nibabel.Nifti1Image(LABELS, AFFINE).to_bytes())
    content[112:120] = np.array([slope, np.nan], np.float32).tobytes()
    (path := tmp_path / "scan.nii.gz").write_bytes(gzip.compress(content))
    read_scan(path).save(path)
    assert np.array_equal(read_voxels(path), slope * LABELS.T)
    assert np.array_equal(nibabel.Nifti1Image.from_filename(path).get_fdata(), slope * LABELS)


def test_labels_near_integers_are_rounded():
    assert np.array_equal(check_labels(Scan(LABELS * np.float32(0.998) + 1e-4), 2, "a").voxels, LABELS)
    with pytest.raises(UserError, match=r"contains 0\.5,"):
        check_labels(Scan(LABELS / 2), 2, "a")
