"""Resampling and registration of the channels of a case."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.channel_alignment import align_channels
from nnunet_meta.io.geometry import Geometry
from nnunet_meta.io.nifti import encode_grid
from nnunet_meta.io.planes import compute_points
from nnunet_meta.io.scan import Scan

AXIAL = Geometry((2, 2, 3), (-30, -30, -28), (1, 0, 0, 0, 1, 0, 0, 0, 1))
CORONAL = Geometry((1.5, 1.5, 2), (-36, -37, 36), (1, 0, 0, 0, 0, 1, 0, -1, 0))
BLOBS = [((-10, -8, 5), 900), ((12, -5, -8), 600), ((0, 12, 6), 300)]


def generate_scan(geometry=AXIAL, shape=(20, 30, 30), *, motion=(0, 0, 0), angle=0):
    points = compute_points(np.moveaxis(np.indices(shape), 0, -1), geometry) - motion
    points = points @ np.reshape(sitk.Euler3DTransform((0, 0, 0), 0, 0, angle).GetMatrix(), (3, 3))
    voxels = sum(peak * np.exp(-((points - center) ** 2).sum(axis=-1) / 120) for center, peak in BLOBS)
    return Scan(voxels.astype(np.float32), encode_grid(geometry))


@pytest.mark.parametrize("arguments", [(CORONAL, (38, 50, 50)), (AXIAL._replace(origin=(-34, -28, -28)),)])
def test_channel_is_resampled_by_physical_coordinates(arguments):
    reference, notes = generate_scan(), []
    _, aligned = align_channels([reference, generate_scan(*arguments)], notes.append)
    assert aligned.grid == reference.grid
    assert np.abs(aligned.voxels - reference.voxels)[:, 2:-2, 2:-2].max() < 20
    assert "channel 1 was resampled" in notes[0]


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (replace(generate_scan(CORONAL), frame_of_reference="1.2"), "frames of reference differ"),
        (generate_scan(AXIAL._replace(origin=(200, 0, 0))), "overlap by less than 25%"),
        (Scan.spaced(generate_scan().voxels, (1, 1, 1)), "saved without its header"),
    ],
)
def test_channel_with_unrelated_coordinates_is_rejected(scan, message):
    with pytest.raises(UserError, match=f"{message}.*--register"):
        align_channels([replace(generate_scan(), frame_of_reference="1.1"), scan], [].append)


def test_registration_removes_motion_between_contrasts():
    reference, moved = generate_scan(), generate_scan(CORONAL, (38, 50, 50), motion=(4, -3, 2), angle=0.1)
    moved = Scan(1000 - moved.voxels, encode_grid(CORONAL._replace(origin=(264, -37, 36))))
    _, aligned = align_channels([reference, moved], [].append, register=True)
    assert np.abs(1000 - aligned.voxels - reference.voxels)[3:-3, 4:-4, 4:-4].max() < 40
    _, repeated = align_channels([reference, aligned], [].append, register=True)
    assert np.array_equal(repeated.voxels, aligned.voxels)
