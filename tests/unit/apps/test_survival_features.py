"""Features of shapes with known values."""

import math

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.distance import pdist

from nnunet_meta import UserError
from nnunet_meta.apps.survival.features import FeatureSchema, extract_image_features
from nnunet_meta.apps.survival.shape import measure_shape
from nnunet_meta.data.brats_editions import REGIONS
from nnunet_meta.data.source import read_scan
from nnunet_meta.io.geometry import Geometry
from nnunet_meta.io.scan import Scan
from tests.helpers.downloads import OBLIQUE
from tests.helpers.paths import require_real_data

SINGLE_REGION = FeatureSchema(channels=["t1"], regions={"tumour": (1,)})
BRATS = FeatureSchema.from_dataset_json({"channel_names": {"0": "T1"}, "labels": {"background": 0, **REGIONS}}, "test")


def generate_ellipsoid(radii, spacing):
    axes = [np.arange(-24.1, 24, step) / radius for radius, step in zip(radii, spacing, strict=True)]
    return sum(axis**2 for axis in np.meshgrid(*axes, indexing="ij")) <= 1


def extract_features(mask, image=None, schema=SINGLE_REGION, spacing=(1, 1, 1)):
    image = np.ones(mask.shape, np.int16) if image is None else image
    return extract_image_features(Scan.spaced(mask, spacing), [Scan.spaced(image, spacing)], schema, "mask")


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 0.5, 0.5), (0.7, 2, 1)])
def test_measure_shape_of_sphere_is_independent_of_spacing(spacing):
    shape, _ = measure_shape(generate_ellipsoid((20, 20, 20), spacing), spacing)
    assert shape.volume_ml == pytest.approx(4 / 3 * math.pi * 8, rel=0.01)
    assert shape.surface_mm2 == pytest.approx(4 * math.pi * 400, rel=0.01)
    assert (shape.diameter_mm, shape.long_axis_mm, shape.short_axis_mm) == pytest.approx((40, 40, 40), rel=0.015)
    assert (shape.parts, shape.sphericity, shape.elongation, shape.flatness) == pytest.approx((1, 1, 1, 1), abs=0.015)


def test_measure_shape_recovers_ellipsoid_axes_and_area():
    shape, _ = measure_shape(generate_ellipsoid((8, 22, 14), (0.5, 1, 0.8)), (0.5, 1, 0.8))
    assert (shape.long_axis_mm, shape.middle_axis_mm, shape.short_axis_mm) == pytest.approx((44, 28, 16), rel=0.01)
    assert (shape.elongation, shape.flatness) == pytest.approx((14 / 22, 8 / 22), rel=0.01)
    thomsen = 4 * math.pi * (sum(pair**1.6075 for pair in (8 * 22, 8 * 14, 22 * 14)) / 3) ** (1 / 1.6075)
    assert shape.surface_mm2 == pytest.approx(thomsen, rel=0.03)


@pytest.mark.parametrize("size", [(1, 1, 1), (1, 1, 9), (1, 6, 7), (5, 6, 7)])
def test_measure_shape_handles_degenerate_boxes(size):
    shape, centroid = measure_shape(np.ones(size, bool), (2, 1, 1))
    assert shape.volume_ml == pytest.approx(math.prod(size) / 500)
    assert shape.diameter_mm == pytest.approx(np.linalg.norm(np.subtract(size, 1) * (2, 1, 1)))
    assert centroid == pytest.approx(np.subtract(size, 1) / 2)
    assert np.isfinite(shape).all()


def test_diameter_equals_maximum_pairwise_distance():
    rng = np.random.default_rng(0)
    for density in (0.01, 0.1, 0.9):
        region = rng.random((7, 9, 8)) < density
        assert measure_shape(region, (3, 1, 2))[0].diameter_mm == pytest.approx(
            pdist(np.argwhere(region) * (3, 1, 2)).max()
        )


def test_position_is_relative_to_brain_centroid_in_any_orientation():
    brain, mask = np.zeros((20, 30, 40), np.int16), np.zeros((20, 30, 40), np.uint8)
    brain[2:13, 4:21, 10:31], mask[9:12, 7:10, 25:28] = 5, 1
    images = [
        Geometry((1, 2, 3), (50, -9, 4), OBLIQUE).apply_to_image(sitk.GetImageFromArray(one)) for one in (mask, brain)
    ]
    features = []
    for orientation in ("LPS", "SAR"):
        reoriented, scan = (Scan.from_image(sitk.DICOMOrient(image, orientation)) for image in images)
        features.append(extract_image_features(reoriented, [scan], SINGLE_REGION, "mask"))
    # The tumor lies 6, -8 and 9 mm from the centroid along the image's x, y and z.
    position = [features[0][f"tumour_{direction}_mm"] for direction in ("left", "back", "up", "off_centre")]
    assert position == pytest.approx([0.8 * 6 + 0.6 * 8, 0.6 * 6 - 0.8 * 8, 9, math.hypot(6, 8, 9)], rel=1e-5)
    assert features[1] == pytest.approx(features[0], rel=1e-4)


def test_intensity_features_are_z_scores_for_mri_and_raw_for_ct():
    image, mask = np.zeros((4, 4, 6), np.int16), np.zeros((4, 4, 6), np.uint8)
    image[..., :2], image[..., 2:4], mask[..., 2:4] = 100, 300, 1
    assert (
        extract_features(mask, image)["tumour_t1_mean"]
        == extract_features(mask, image * 7)["tumour_t1_p90"]
        == pytest.approx(1)
    )
    assert (
        extract_features(mask, image, FeatureSchema(channels=["ct"], regions=SINGLE_REGION.regions))["tumour_ct_mean"]
        == 300
    )


@pytest.mark.filterwarnings("error")
def test_features_cover_every_brats_region_including_absent_ones():
    mask = np.zeros((12, 12, 12), np.float32)
    mask[1:11, 1:11, 1:11], mask[2:4, 2:7, 2:7], mask[7:9, 2:7, 2:7] = 1, 2, 2
    features = extract_features(mask, schema=BRATS)
    volumes = {region: features[f"{region}_volume_ml"] for region in BRATS.regions}
    expected = {"whole_tumour": 1, "tumour_core": 0.1, "enhancing_tumour": 0, "oedema": 0.9, "necrotic_core": 0.1}
    assert volumes == pytest.approx(expected)
    assert (features["tumour_core_parts"], features["oedema_share"], features["enhancing_tumour_share"]) == (2, 0.9, 0)
    assert np.isnan([features[f"enhancing_tumour_{key}"] for key in ("sphericity", "left_mm", "t1_mean")]).all()
    empty = extract_features(0 * mask, schema=BRATS)
    assert empty.keys() == features.keys()
    assert empty["whole_tumour_volume_ml"] == 0


def test_features_reject_unknown_labels_2d_masks_and_nan():
    mask = np.ones((4, 4, 4), np.uint8)
    with pytest.raises(UserError, match="contains 4, which is not one of the labels"):
        extract_features(4 * mask, schema=BRATS)
    with pytest.raises(UserError, match="not a 3D volume"):
        extract_features(mask[0], spacing=(1, 1))
    with pytest.raises(UserError, match="NaN"):
        extract_features(mask, mask * np.nan)


def test_features_of_real_lesions_match_simpleitk():
    case = require_real_data("ms-lesions") / "19"
    mask, flair = read_scan(case / "wmh.nii.gz"), read_scan(case / "pre/FLAIR.nii.gz")
    features, peer = (
        extract_image_features(mask, [flair], SINGLE_REGION, "mask"),
        sitk.LabelShapeStatisticsImageFilter(),
    )
    peer.Execute(sitk.Cast(mask.image, sitk.sitkUInt8))
    assert features["tumour_volume_ml"] == pytest.approx(peer.GetPhysicalSize(1) / 1000)
    assert features["tumour_surface_mm2"] == pytest.approx(peer.GetPerimeter(1), rel=0.01)
    assert features["tumour_elongation"] == pytest.approx(1 / peer.GetElongation(1), rel=1e-3)
    assert features["tumour_t1_mean"] > 0.5
