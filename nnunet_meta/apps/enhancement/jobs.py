"""Matches input, reference and output files by name, applies an enhancement, and writes all results or none."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nnunet_meta.apps.enhancement.fusion import fuse_stacks
from nnunet_meta.apps.enhancement.images import (
    check_output_suffix,
    get_output_name,
    read_aligned_image,
    read_image,
    write_image,
)
from nnunet_meta.apps.enhancement.results import EnhancementResult, ImageResult, Metrics
from nnunet_meta.apps.enhancement.slices import from_slices, to_slices
from nnunet_meta.apps.enhancement.super_resolution import SuperResolutionNetwork, upscale_grid, upscale_slices
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.errors import check_voxel_count
from nnunet_meta.io.formats import ImageFormat, get_suffix, split_format
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceDirectory
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import record_outputs
from nnunet_meta.outputs.staging import stage_files
from nnunet_meta.utils.parallel import map_in_threads


class EnhancedScan(NamedTuple):
    scan: Scan
    baseline_name: str
    compute_baseline: Callable[[], Voxels]
    """Returns the slices of the baseline method, which only scoring needs."""
    parameters: dict[str, float] | None = None


class EnhancementJob(NamedTuple):
    inputs: list[Path]
    output: Path
    reference: Path | None


def equalize_scan(scan: Scan) -> EnhancedScan:
    # Deferred, as it imports Optuna.
    from nnunet_meta.apps.enhancement.equalization import equalize_histogram

    voxels, parameters = equalize_histogram(scan.voxels)
    return EnhancedScan(Scan(voxels, scan.grid), "input", lambda: to_slices(scan), parameters)


def fuse_scans(*scans: Scan) -> EnhancedScan:
    stacks = list(map(to_slices, scans))
    result = Scan(from_slices(fuse_stacks(stacks), scans[0]), scans[0].grid)
    return EnhancedScan(result, "average", lambda: np.mean(stacks, axis=0, dtype=np.float32))


def upscale_scan(scan: Scan, *, network: SuperResolutionNetwork, threshold: float, source: object) -> EnhancedScan:
    slices, scale = to_slices(scan), network.scale
    check_voxel_count(f"The result for {source}", [len(slices), *(scale * size for size in slices.shape[1:])])
    result = Scan(from_slices(upscale_slices(slices, scale, network, threshold), scan), upscale_grid(scan, scale))
    return EnhancedScan(result, "bicubic", lambda: upscale_slices(slices, scale))


def list_images(source: Path) -> dict[str, Path]:
    """Return the file `source`, or the images in that directory, by their names without the suffix."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Specify an image, or a directory of images.")
    images: dict[str, Path] = {}
    for path in [file.path for file in SourceDirectory(source, ()).list_files()] if source.is_dir() else [source]:
        name, image_format = split_format(path.name)
        if image_format is ImageFormat.DICOM:
            raise UserError(f"{path} is DICOM, which is not an output format. Convert its series to NIfTI first.")
        if image_format and images.setdefault(name, path) != path:
            raise UserError(f"{source} contains {name} twice: as {images[name].name} and as {path.name}. Keep one.")
    if not images:
        raise UserError(f"Found no image at {source}. Use NIfTI, NRRD, MetaImage, PNG, TIFF, BMP or JPEG files.")
    return images


def _plan_jobs(
    command: str, inputs: Sequence[Path], output: Path, reference: Path | None, overwrite: bool
) -> dict[str, EnhancementJob]:
    sources = [*inputs, *filter(None, [reference])]
    listings = list(map(list_images, sources))
    if len({source.is_dir() for source in inputs}) > 1:
        raise UserError(f"-i mixes files and directories: {', '.join(map(str, inputs))}. Specify only one kind.")
    is_batch = inputs[0].is_dir()
    if is_batch and (output.is_file() or get_suffix(output.name) or (reference and reference.is_file())):
        raise UserError(f"{inputs[0]} is a directory, so -o and --reference must be directories too.")
    names = {name for listing in listings[: len(inputs) if is_batch else 1] for name in listing}
    for source, listing in zip(sources, listings, strict=True):
        if source.is_dir() and (missing := names - listing.keys()):
            raise UserError(
                f"{source} lacks {format_truncated_list(missing)}. Corresponding images must have the same name."
            )

    jobs = {}
    for name in sorted(names):
        paths = [listing[name] if path.is_dir() else path for path, listing in zip(sources, listings, strict=True)]
        output_path = output / get_output_name(paths[0]) if is_batch or output.is_dir() else output
        check_output_suffix(paths[0], output_path)
        jobs[name] = EnhancementJob(paths[: len(inputs)], output_path, paths[-1] if reference else None)
    guard = OutputGuard(command, [*sources, *(path for listing in listings for path in listing.values())], overwrite)
    if is_batch:
        guard.check_directory(output, [job.output.name for job in jobs.values()])
    else:
        guard.check_file(output_path)
    return jobs


def enhance_images(
    command: str,
    enhance_scans: Callable[..., EnhancedScan],
    inputs: Sequence[Path | str],
    output: Path | str,
    reference: Path | str | None,
    overwrite: bool,
) -> EnhancementResult:
    """`enhance_scans` receives one scan for each of `inputs`, all on the same grid."""
    jobs = _plan_jobs(command, [*map(Path, inputs)], Path(output), Path(reference) if reference else None, overwrite)
    first_output = next(iter(jobs.values())).output
    with stage_files(first_output) as staging_directory:

        def run_job(job: EnhancementJob) -> ImageResult:
            first = read_image(job.inputs[0])
            enhanced = enhance_scans(
                first, *(read_aligned_image(path, first, job.inputs[0]) for path in job.inputs[1:])
            )
            # SimpleITK does not recognize an uppercase suffix.
            write_image(staged_path := staging_directory / get_output_name(job.output), enhanced.scan, job.output)
            staged_path.replace(staging_directory / job.output.name)
            result = ImageResult(output=str(job.output))
            if enhanced.parameters:
                result["settings"] = enhanced.parameters
            if job.reference:
                # Deferred, as importing SciPy's filters takes longer than enhancing a slice.
                from nnunet_meta.apps.enhancement.metrics import compute_quality_metrics

                expected = to_slices(
                    read_aligned_image(job.reference, enhanced.scan, f"the result for {job.inputs[0]}")
                )
                result["scores"] = {
                    "result": compute_quality_metrics(to_slices(enhanced.scan), expected),
                    enhanced.baseline_name: compute_quality_metrics(enhanced.compute_baseline(), expected),
                }
            return result

        images = dict(zip(jobs, map_in_threads(run_job, jobs.values(), "image"), strict=True))
        record_outputs(command, staging_directory, first_output.parent)
    scores = [image["scores"] for image in images.values() if "scores" in image]
    means = {method: _average_metrics([row[method] for row in scores]) for method in scores[0]} if scores else None
    return {"images": images, "mean": means}


def _average_metrics(rows: list[Metrics]) -> Metrics:
    columns = {name: [value for row in rows if (value := row[name]) is not None] for name in rows[0]}
    return {name: fmean(values) if len(values) == len(rows) else None for name, values in columns.items()}
