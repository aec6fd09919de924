import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.data.source import read_scan
from nnunet_meta.io import nifti
from nnunet_meta.io.geometry import Geometry
from nnunet_meta.io.scan import Scan
from tests.helpers.downloads import generate_noise, read_geometry, read_voxels

# Each changes the sform or the header after both transforms were set to one affine.
IRREGULARITIES = {
    "none": lambda header: None,
    "shifted": lambda header: np.put(header["srow_x"], 3, 5),
    "flipped": lambda header: header.set_sform(header.get_sform() @ np.diag([-1, 1, 1, 1])),
    "sheared": lambda header: header.set_sform(header.get_sform() @ (np.eye(4) + 0.1 * np.eye(4, k=1))),
    "scaled": lambda header: header.set_sform(header.get_sform() @ np.diag([2, 2, 2, 1])),
    "negative spacing": lambda header: np.put(header["pixdim"], 1, -1),
    "zero spacing": lambda header: np.put(header["pixdim"], 2, 0),
}


def sample_direction(rng, dimension_count=3):
    """Oblique or axis-aligned, of either handedness."""
    oblique = np.linalg.qr(rng.normal(size=(dimension_count,) * 2))[0]
    matrix = oblique if rng.integers(2) else rng.permutation(np.eye(dimension_count))
    return matrix * rng.choice([-1, 1], dimension_count)


def sample_affine(rng):
    return nibabel.affines.from_matvec(sample_direction(rng) * rng.uniform(0.3, 4, 3), rng.normal(0, 90, 3))


@pytest.mark.parametrize("irregularity", IRREGULARITIES)
def test_read_geometry_matches_simpleitk(tmp_path, irregularity):
    rng, path = np.random.default_rng(0), tmp_path / "scan.nii"
    for _, qform_code, sform_code in np.ndindex(3, 2, 3):
        header = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.uint8), affine := sample_affine(rng)).header
        header.set_qform(affine)
        IRREGULARITIES[irregularity](header)
        header["qform_code"], header["sform_code"], header["xyzt_units"] = qform_code, sform_code, rng.integers(4)
        header["vox_offset"] = 352
        path.write_bytes(header.binaryblock + bytes(12))
        if irregularity == "sheared" and sform_code and not qform_code:
            with pytest.raises(UserError, match="cannot read its geometry"):
                read_scan(path)
        else:
            assert np.concatenate(read_scan(path).geometry) == pytest.approx(read_geometry(path), rel=1e-12, abs=1e-12)


@pytest.mark.parametrize("dimension_count", [2, 3])
def test_saved_geometry_matches_simpleitk_without_temporary_files(tmp_path, monkeypatch, dimension_count):
    monkeypatch.delattr(nifti, "TemporaryDirectory")
    rng, path, expected_path = np.random.default_rng(0), tmp_path / "scan.nii.gz", tmp_path / "expected.nii.gz"
    for _ in range(20):
        values = rng.uniform(0.3, 4, dimension_count), rng.normal(0, 90, dimension_count)
        geometry = Geometry(*map(tuple, values), tuple(sample_direction(rng, dimension_count).flat))
        image = geometry.apply_to_image(sitk.Image((2,) * dimension_count, sitk.sitkUInt8))
        sitk.WriteImage(image, expected_path)
        (scan := Scan.from_image(image)).save(path)
        assert read_geometry(path) == pytest.approx(read_geometry(expected_path), abs=1e-6)
        assert np.concatenate(scan.geometry) == pytest.approx(read_geometry(path), rel=1e-12, abs=1e-12)
        actual, expected = map(nibabel.Nifti1Image.from_filename, (path, expected_path))
        assert actual.get_qform() == pytest.approx(expected.get_qform(), abs=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_read_and_save_preserve_voxels_and_geometry(tmp_path, seed):
    rng = np.random.default_rng(seed)
    affine = sample_affine(rng)
    dtype = np.dtype(rng.choice(["<", ">"]) + rng.choice(["u1", "i1", "i2", "u2", "i4", "f4", "f8"]))
    header = nibabel.Nifti1Header(endianness=dtype.str[0].replace("|", "<"))
    image = nibabel.Nifti1Image(generate_noise(seed, rng.integers(2, 9, 3), dtype), affine, header, dtype=dtype)
    image.set_qform(affine, int(rng.integers(2)))
    image.header.set_xyzt_units(rng.choice(["mm", "micron", "unknown"]))
    image.header.set_slope_inter(*[(1, 0), (0.5, -3)][seed % 2])
    image.header.extensions += [nibabel.nifti1.Nifti1Extension(6, b"comment")] * (seed % 3)
    content = image.to_bytes()
    original, saved = tmp_path / "original.nii.gz", tmp_path / "saved.nii.gz"
    # Two gzip members, as parallel compressors write them.
    original.write_bytes(gzip.compress(content[:360]) + gzip.compress(content[360:]))
    replace(read_scan(original), file=None).save(saved)
    assert np.array_equal(read_voxels(saved), read_voxels(original))
    assert read_geometry(saved) == read_geometry(original)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_decode_nifti_reads_every_real_dtype_that_nibabel_writes(image_class, byte_order):
    affine = sample_affine(np.random.default_rng(0))
    for dtype in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"):
        voxels = np.arange(-12, 12).reshape(2, 3, 4).astype(dtype)
        image = image_class(voxels, affine, image_class.header_class(endianness=byte_order), dtype=dtype)
        image.set_qform(affine, 1)
        image.header.set_xyzt_units("micron")
        volumes, grid, _ = nifti.decode_nifti(image.to_bytes(), "image")
        np.testing.assert_array_equal(volumes[0], voxels.T, strict=True)
    header = image.header
    assert (grid.unit_code, grid.qform_code, grid.sform_code) == (3, 1, header["sform_code"])
    assert grid.pixdim == pytest.approx(header["pixdim"][:4])
    assert grid.qform == pytest.approx([*header.get_qform_quaternion()[1:], *affine[:3, 3]])
    assert grid.sform == pytest.approx(affine[:3].ravel())
    image.header.set_slope_inter(0.5, -3)
    assert np.array_equal(nifti.decode_nifti(image.to_bytes(), "image").volumes[0], voxels.T / 2 - 3)
