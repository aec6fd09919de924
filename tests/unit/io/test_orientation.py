from itertools import permutations, product

import numpy as np
import SimpleITK as sitk

from nnunet_meta.io.orientation import get_orientation, permute_axis_values, reorient_array
from nnunet_meta.io.scan import Scan, reorient_scan

ORIENTATIONS = ["".join(code) for axes in permutations(["RL", "AP", "SI"]) for code in product(*axes)]


def test_reorient_array_matches_simpleitk():
    source = reorient_scan(Scan.spaced(np.arange(120, dtype=np.int16).reshape(4, 5, 6), (0.8, 0.9, 3.0)), "PIL")
    for orientation in ORIENTATIONS:
        expected = sitk.DICOMOrient(source.image, orientation)
        assert get_orientation(expected.GetDirection()) == orientation
        assert np.array_equal(
            reorient_array(source.voxels[None], "PIL", orientation)[0], sitk.GetArrayFromImage(expected)
        )
        assert permute_axis_values(source.geometry.spacing[::-1], "PIL", orientation) == [*expected.GetSpacing()[::-1]]
