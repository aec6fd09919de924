"""The transforms against batchgeneratorsv2's: their outputs for equal parameters, and their parameter distributions."""

import math

import numpy as np
import pytest
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgeneratorsv2.transforms.spatial import spatial as nnunet_spatial
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy.stats import binomtest, ks_2samp

from nnunet_meta.training.augmentation.pipeline import AugmentationPipeline, build_pipeline
from nnunet_meta.training.augmentation.spatial import SpatialTransform, compute_displacement_fields
from nnunet_meta.training.data.batch_generator import seed_host_generators
from nnunet_meta.training.data.case_cache import PreprocessedCase
from nnunet_meta.training.data.patches import PatchExtractor

CPU = torch.device("cpu")
CHANNEL_COUNT, MAX_ANGLE = 2, 0.5
INTENSITY_TRANSFORMS = ["noise", "blur", "brightness", "contrast", "low resolution", "inverted gamma", "gamma"]
MAGNITUDE_KEYS = ("sigmas", "multipliers", "scales", "gamma")
PATCH_SIZES = {"2d": (12, 20), "3d": (8, 12, 20), "dummy 2d": (4, 12, 20)}
SIGNIFICANCE_LEVEL = 1e-3


def build_pipelines(kind):
    """Return the `standard` pipeline and nnU-Net's list of transforms."""
    is_dummy_2d = kind == "dummy 2d"
    reference = nnUNetTrainer.get_training_transforms(PATCH_SIZES[kind], (-MAX_ANGLE, MAX_ANGLE), None, (), is_dummy_2d)
    return build_pipeline("standard", AugmentationPipeline(is_dummy_2d=is_dummy_2d), MAX_ANGLE), reference.transforms


def build_spatial_transforms(kind):
    pipeline, references = build_pipelines(kind)
    return pipeline.spatial, references[pipeline.is_dummy_2d]


def build_intensity_transforms(kind, name):
    pipeline, references = build_pipelines(kind)
    references = [transform for transform in references if hasattr(transform, "apply_probability")]
    references[INTENSITY_TRANSFORMS.index("blur")].transform.benchmark = False
    index = INTENSITY_TRANSFORMS.index(name)
    return pipeline.intensity[index], references[index]


def convert_parameters(parameters):
    """From nnU-Net's parameters to row indices and magnitudes."""
    rows = parameters.get("apply_idx", parameters.get("apply_to_channel"))
    rows = np.flatnonzero(rows) if rows.dtype == torch.bool else rows.numpy()
    if not len(rows):
        return rows, None
    magnitudes = next(parameters[key] for key in MAGNITUDE_KEYS if key in parameters)
    magnitudes = np.array(torch.as_tensor(magnitudes).tolist())
    if magnitudes.ndim < 2:
        return rows, np.broadcast_to(magnitudes, len(rows))[:, None].copy()
    return rows, magnitudes[:, -1:] if "scales" in parameters else magnitudes


@pytest.mark.parametrize("kind", PATCH_SIZES)
@pytest.mark.parametrize("name", INTENSITY_TRANSFORMS)
def test_intensity_transform_output_matches_nnunet(kind, name):
    transform, reference = build_intensity_transforms(kind, name)
    for seed in range(5):
        seed_host_generators(seed)
        image = 3 * torch.randn(8, *PATCH_SIZES[kind]) + 1
        parameters = reference.transform.get_parameters(image=image)
        rows, magnitudes = convert_parameters(parameters)
        torch.manual_seed(seed)
        expected = reference.transform.apply({"image": image.clone()}, **parameters)["image"]
        torch.manual_seed(seed)
        assert not torch.equal(expected, image)
        assert torch.allclose(transform.apply(image[rows], magnitudes), expected[rows], atol=1e-4)


@pytest.mark.parametrize("name", INTENSITY_TRANSFORMS)
def test_intensity_parameter_distribution_matches_nnunet(name):
    (transform, reference), sample_count = build_intensity_transforms("3d", name), 20000
    seed_host_generators(0)
    image = torch.zeros(CHANNEL_COUNT, 1, 1, 1)
    samples = [convert_parameters(reference.transform.get_parameters(image=image)) for _ in range(1500)]
    rows, magnitudes = transform.sample_parameters(sample_count, CHANNEL_COUNT, 3, np.random.default_rng(0))

    channel_counts = np.bincount(rows // CHANNEL_COUNT, minlength=sample_count)
    for count in (1, 2):
        probability = reference.apply_probability * np.mean([len(indices) == count for indices, _ in samples])
        assert np.mean(channel_counts == count) == pytest.approx(probability, rel=0.12)
    expected = np.array([values[0] for _, values in samples if values is not None])
    first_rows = np.unique(rows // CHANNEL_COUNT, return_index=True)[1]
    assert expected.shape[1] == magnitudes.shape[1]
    assert ks_2samp(expected.ravel(), magnitudes[first_rows].ravel()).pvalue > SIGNIFICANCE_LEVEL
    shares_magnitude = any(len(indices) == 2 and (values[0] == values[1]).all() for indices, values in samples)
    assert (len(np.unique(magnitudes[:, 0])) < len(rows)) == shares_magnitude


@pytest.mark.parametrize("kind", PATCH_SIZES)
def test_spatial_parameter_distribution_matches_nnunet(kind):
    transform, reference = build_spatial_transforms(kind)
    seed_host_generators(0)
    samples = [reference.get_parameters(image=torch.zeros(1, *reference.patch_size))["affine"] for _ in range(2000)]
    expected = np.array([matrix for matrix in samples if matrix is not None])
    warps = transform.sample_parameters(20000, reference.patch_size, np.random.default_rng(0))

    assert binomtest(len(expected), len(samples), warps.is_warped.mean()).pvalue > SIGNIFICANCE_LEVEL
    assert not warps.shifts.any()
    assert not warps.max_displacements.any()
    entries = (stack.reshape(len(stack), -1).T.round(9) for stack in (expected, warps.matrices[warps.is_warped]))
    assert all(ks_2samp(*pair).pvalue > SIGNIFICANCE_LEVEL for pair in zip(*entries, strict=True))


def generate_case(rng, shape):
    blobs = rng.choice([-1, 0, 1, 2, 300], [math.ceil(size / 3) for size in shape])
    mask = np.kron(blobs, np.ones([3] * 3, int))[None, : shape[0], : shape[1], : shape[2]].astype(np.int16)
    return PreprocessedCase(rng.normal(size=(CHANNEL_COUNT, *shape)).astype(np.float32), mask, mask[0].clip(0, 2), {})


def extract_patch_with_nnunet(reference, case, corner, initial_size, warp, flips):
    box = [[start, start + size] for start, size in zip(corner.tolist(), initial_size, strict=True)]
    image = torch.from_numpy(crop_and_pad_nd(case.image, box, 0))
    mask = torch.from_numpy(crop_and_pad_nd(np.stack([case.mask[0], case.previous_stage]), box, -1))
    grid_size, grid = tuple(reference.patch_size), None
    source_size = initial_size[-len(grid_size) :]
    if warp.is_warped[0]:
        grid = nnunet_spatial._create_centered_identity_grid2(grid_size)
        if warp.max_displacements.any():
            grid += compute_displacement_fields(warp, grid_size, CPU)[0].movedim(0, -1)
        grid = grid @ torch.from_numpy(warp.matrices[0].T).float() + torch.from_numpy(warp.shifts[0]).float()
        grid = nnunet_spatial._convert_my_grid_to_grid_sample_grid(grid, source_size)
    sample = {"image": image.reshape(-1, *source_size), "segmentation": mask.reshape(-1, *source_size)}
    sample = reference.apply(sample, grid=grid, center_location_in_pixels=[size / 2 for size in source_size])
    patch_size, flip_axes = [*initial_size[: -len(grid_size)], *grid_size], (1 + np.flatnonzero(flips)).tolist()
    return [sample[key].view(-1, *patch_size).flip(flip_axes) for key in ("image", "segmentation")]


@pytest.mark.parametrize("kind", PATCH_SIZES)
@pytest.mark.parametrize(
    "transform", [SpatialTransform(0.4, 3, (0.7, 1.4)), SpatialTransform(0.8, 0.3, (0.9, 1.1), 4, 0.5, 0.2)]
)
def test_patch_extractor_matches_nnunet_for_equal_warps(kind, transform):
    reference, rng, sample_count = build_spatial_transforms(kind)[1], np.random.default_rng(0), 24
    patch_size = (1, *PATCH_SIZES[kind])[-3:]
    initial_size = (13 if kind == "3d" else patch_size[0], 19, 26)
    cases = [generate_case(rng, rng.integers([3, 8, 10], 30)) for _ in range(sample_count)]
    min_corner = -(np.array(initial_size) // 2)
    corners = np.array([rng.integers(min_corner, np.array(case.mask.shape[1:]) - 2) for case in cases])
    warps = transform.sample_parameters(sample_count, reference.patch_size, rng)
    # Mirroring before and after an elastic deformation gives equal distributions, but different patches.
    flips = (rng.random((sample_count, 3)) < 0.5) & (warps.max_displacements == 0)[:, None]

    extractor = PatchExtractor(cases, corners, initial_size, patch_size, warps, flips)
    images, masks = extractor.assemble_patches(extractor.read_crops(), CPU)
    for index, case in enumerate(cases):
        warp = warps.select_samples(np.arange(sample_count) == index)
        image, mask = extract_patch_with_nnunet(reference, case, corners[index], initial_size, warp, flips[index])
        assert torch.allclose(images[index], image, atol=1e-3)
        # nnU-Net interpolates labels in half precision, so a near tie can go to another label.
        assert (masks[index] != mask).float().mean() < 0.005


def test_paper_warps_stay_within_published_ranges():
    transform = build_pipeline("pso-ga-unet", AugmentationPipeline(), MAX_ANGLE).spatial
    warps = transform.sample_parameters(500, (64, 50), np.random.default_rng(0))
    degrees = np.degrees(np.arctan2(warps.matrices[:, 1, 0], warps.matrices[:, 0, 0]))
    scales = np.linalg.det(warps.matrices) ** 0.5
    for values, low, high in ((degrees, -15, 15), (scales, 0.9, 1.1), (warps.shifts, -10, 10)):
        assert (values.min(), values.max()) == pytest.approx((low, high), abs=0.02 * (high - low))
    fields = compute_displacement_fields(warps, (64, 50), CPU)
    assert fields.abs().amax((1, 2, 3)).numpy() == pytest.approx(warps.max_displacements, abs=1e-5)
    # Every field is invertible.
    assert max(fields.diff(dim=axis).abs().max() for axis in (2, 3)) < 0.5
