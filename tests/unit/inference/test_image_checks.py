import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_meta import UserError
from nnunet_meta.inference.image_checks import check_image_file


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha"])
def test_check_image_file_finds_a_non_finite_voxel_in_every_format(tmp_path, suffix, value):
    voxels, path = np.ones((32, 32), np.float32), tmp_path / f"scan{suffix}"
    sitk.WriteImage(sitk.GetImageFromArray(voxels), path)
    check_image_file(path, SimpleITKIO())
    voxels[-1, -1] = value
    sitk.WriteImage(sitk.GetImageFromArray(voxels), path)
    with pytest.raises(UserError, match=f"scan{suffix} contains NaN"):
        check_image_file(path, SimpleITKIO())
