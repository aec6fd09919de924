import numpy as np
import pytest

from nnunet_meta.inference.training_range import ChannelIntensities, TrainingRange, measure_intensities

MRI = {"min": 0, "percentile_00_5": 40, "percentile_99_5": 900, "max": 1000}
LIVER = {"min": -900, "percentile_00_5": -20, "percentile_99_5": 200, "max": 300}
MRI_SCAN = ChannelIntensities(0, 800, 1200)
VOLUMES = {"spacings": [[3, 1, 1], [5, 0.8, 0.8]], "shapes_after_crop": [[20, 100, 120], [16, 150, 150]]}
PICTURES = {"spacings": [[999, 1, 1]] * 2, "shapes_after_crop": [[1, 400, 500], [1, 600, 700]]}


def create_range(geometry, foreground=MRI, channel_name="T2"):
    fingerprint = geometry | {"foreground_intensity_properties_per_channel": {"0": foreground}}
    return TrainingRange.from_fingerprint(fingerprint, [channel_name])


@pytest.mark.parametrize(
    ("geometry", "spacing", "shape", "expected"),
    [
        (VOLUMES, (4, 0.9, 0.9), (18, 120, 130), []),
        (VOLUMES, (7.4, 1.4, 0.55), (16, 120, 150), []),
        (VOLUMES, (1, 1, 1), (60, 100, 120), ["spacing 1x1x1 (training: 0.8x0.8x3 to 1x1x5)"]),
        (VOLUMES, (3, 1, 1), (90, 100, 120), ["size 120x100x270 (training: 120x100x60 to 120x120x80)"]),
        (VOLUMES, (999, 1, 1), (1, 100, 120), ["slice count 1 (training: 16 to 20)"]),
        (PICTURES, (2, 1, 1), (1, 500, 500), []),
        (PICTURES, (2, 1, 1), (155, 500, 500), ["slice count 155 (training: 1 to 1)"]),
        (PICTURES, (999, 1, 1), (1, 240, 240), ["size 240x240 (training: 500x400 to 700x600)"]),
        ({}, (9, 9, 9), (9, 9, 9), []),
    ],
)
def test_geometry_is_flagged_beyond_the_tolerance(geometry, spacing, shape, expected):
    assert create_range(geometry).list_flags(spacing, shape, [MRI_SCAN]) == expected


@pytest.mark.parametrize(
    ("channel_name", "foreground", "scan", "is_flagged"),
    [
        ("T2", MRI, (0, 2900, 30000), False),
        ("T2", MRI, (0, 3100, 4000), True),
        ("T2", MRI, (0, 0.9, 1), True),
        ("T2", MRI, (950, 990, 999), True),
        ("CT", LIVER, (-1024, 2800, 3071), False),
        ("CT", LIVER, (0, 250, 255), True),
        ("CT", MRI, (0, 250, 255), False),
    ],
)
def test_intensities_are_flagged(channel_name, foreground, scan, is_flagged):
    flags = create_range({}, foreground, channel_name).list_flags((1, 1, 1), (9, 9, 9), [ChannelIntensities(*scan)])
    assert [flag.startswith(f"intensities of {channel_name} ") for flag in flags] == [True] * is_flagged


def test_sampled_intensities_keep_the_exact_extremes():
    voxels = np.random.default_rng(0).uniform(0, 1000, (2, 20, 128, 128))
    voxels[1, 3, 5, 7:9] = -5, 9000
    measured = measure_intensities(voxels)[1]
    assert measured == (-5, pytest.approx(995, abs=3), 9000)
