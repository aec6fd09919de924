"""Resamples the channels of a case onto the grid of the first, by physical coordinates or by rigid registration."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import SimpleITK as sitk

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.planes import compute_indices, compute_points
from nnunet_meta.io.resampling import resample_scan
from nnunet_meta.io.scan import Scan, align_scan

# Of the smaller field of view.
MIN_OVERLAP = 0.25
# In voxels. Below this a registration is within its own error, so registered channels are not interpolated again.
MIN_DISPLACEMENT = 0.25
REGISTRATION_SAMPLE_COUNT = 20_000
# The smoothing of each resolution level, in multiples of the reference's finest spacing.
REGISTRATION_SIGMAS = (4, 2, 0)
_LATTICE_SIDE = 24


def align_channels(scans: Sequence[Scan], on_note: Callable[[str], None], *, register: bool = False) -> list[Scan]:
    """Interpolates linearly. Outside its field of view, a channel has its minimum."""
    others = enumerate(scans[1:], 1)
    return [scans[0], *(_align_channel(scan, scans[0], f"channel {i}", on_note, register) for i, scan in others)]


def _align_channel(scan: Scan, reference: Scan, name: str, on_note: Callable[[str], None], register: bool) -> Scan:
    has_coordinates = scan.voxels.ndim == reference.voxels.ndim == 3 and scan.grid and reference.grid
    aligned, mismatch = None, ""
    try:
        aligned = align_scan(reference, scan, name, "channel 0")
    except UserError as error:
        if not (has_coordinates and scan.has_spacing and reference.has_spacing):
            raise
        mismatch = str(error)
    if aligned and not (register and has_coordinates):
        return aligned
    if not np.isfinite(scan.voxels).all():
        raise UserError(f"{name} contains NaN or infinite values")
    cause = None if aligned else _find_unrelated_coordinates(scan, reference)
    if cause and not register:
        raise UserError(f"{mismatch}, and {cause}. Correct its header, or convert with --register")
    transform, method = None, "by its physical coordinates"
    if register:
        transform = _register_rigidly(aligned or scan, reference, name, from_centers=cause is not None)
        points = _sample_points(reference, 2)
        distance = max(np.linalg.norm(transform.TransformPoint(point.tolist()) - point) for point in points)
        if aligned and distance < MIN_DISPLACEMENT * min(reference.geometry.spacing):
            return aligned
        method = f"by rigid registration, which moved it by about {distance:.1f} mm"
    elif (coverage := _measure_coverage(reference, scan)) < 0.9:
        method += f", and covers {coverage:.0%} of it"
    on_note(f"{name} was resampled onto the grid of channel 0 {method}")
    return resample_scan(aligned or scan, reference, fill_value=scan.voxels.min(), transform=transform)


def _find_unrelated_coordinates(scan: Scan, reference: Scan) -> str | None:
    """The evidence that the two scans' coordinates do not describe one space, if there is any."""
    if len({scan.frame_of_reference, reference.frame_of_reference} - {""}) > 1:
        return "their DICOM frames of reference differ"
    has_default = any(set(it.geometry.spacing) == {1} and not any(it.geometry.origin) for it in (scan, reference))
    if has_default and sorted(scan.voxels.shape) == sorted(reference.voxels.shape):
        return "one has the default geometry of an array that was saved without its header"
    if max(_measure_coverage(scan, reference), _measure_coverage(reference, scan)) < MIN_OVERLAP:
        return f"their fields of view overlap by less than {MIN_OVERLAP:.0%}"
    return None


def _sample_points(scan: Scan, count: int) -> Voxels:
    """The physical centers of `count` cells along each axis."""
    fractions = np.array(list(product((np.arange(count) + 0.5) / count, repeat=3)))
    return compute_points(fractions * scan.voxels.shape - 0.5, scan.geometry)


def _measure_coverage(scan: Scan, other: Scan) -> float:
    """The fraction of `scan` that is inside `other`."""
    indices = compute_indices(_sample_points(scan, _LATTICE_SIDE), other.geometry) + 0.5
    return float(((indices >= 0) & (indices <= other.voxels.shape)).all(axis=1).mean())


def _register_rigidly(scan: Scan, reference: Scan, name: str, *, from_centers: bool) -> sitk.Transform:
    """Maximizes mutual information. The result maps the points of `reference` to those of `scan`."""
    fixed, moving = (sitk.Cast(it.image, sitk.sitkFloat32) for it in (reference, scan))
    center, scan_center = _sample_points(reference, 1)[0], _sample_points(scan, 1)[0]
    transform = sitk.Euler3DTransform(center.tolist(), 0, 0, 0, ((scan_center - center) * from_centers).tolist())
    spacing = min(reference.geometry.spacing)
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    # A fixed seed and one work unit make the result the same in every run.
    method.SetMetricSamplingPercentage(min(1, REGISTRATION_SAMPLE_COUNT / reference.voxels.size), seed=1)
    method.SetNumberOfWorkUnits(1)
    method.MetricUseFixedImageGradientFilterOff()
    method.MetricUseMovingImageGradientFilterOff()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetShrinkFactorsPerLevel([1] * len(REGISTRATION_SIGMAS))
    method.SetSmoothingSigmasPerLevel([sigma * spacing for sigma in REGISTRATION_SIGMAS])
    # The default relaxation of 0.5 shrinks the step before a rotation has converged.
    method.SetOptimizerAsRegularStepGradientDescent(
        2 * spacing, spacing / 50, 200, relaxationFactor=0.8, gradientMagnitudeTolerance=1e-8
    )
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(transform)
    try:
        method.Execute(fixed, moving)
    except RuntimeError:
        raise UserError(f"{name} cannot be registered to channel 0: one is constant, or they barely overlap") from None
    return transform
