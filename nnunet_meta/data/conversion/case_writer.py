"""Loads, validates and writes a source's cases. Each thread holds one case in memory."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash

from nnunet_meta.data.conversion.preview import MAX_TILE_COUNT, PreviewTile, draw_tile
from nnunet_meta.data.dataset import format_channel_name
from nnunet_meta.data.reader_selection import ImageLayout
from nnunet_meta.data.source import Case, Note, Source
from nnunet_meta.data.thumbnails import Thumbnail, compute_thumbnail
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import collect_errors
from nnunet_meta.io.masks import check_labels
from nnunet_meta.io.nifti import MAX_AXIS_LENGTH
from nnunet_meta.io.orientation import reorient_array
from nnunet_meta.io.scan import BLOCK_VOXELS, align_scan, get_scan_orientation
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.parallel import MAX_THREAD_COUNT, count_usable_cores

OUTPUT_SUFFIX = ".nii.gz"
MAX_REPORTED_ERRORS = 100
PROGRESS_INTERVAL_SECONDS = 10


@dataclass(frozen=True)
class WrittenCase:
    case: Case  # without its channels and mask
    image_paths: list[Path]
    mask_path: Path | None
    layout: ImageLayout
    digest: bytes | None  # None for a constant image, which identifies no patient
    has_foreground: bool
    thumbnail: Thumbnail | None  # of the first non-constant channel; None under `convert -o`
    has_spacing: bool
    has_raster_spacing: bool

    @property
    def paths(self) -> list[Path]:
        return [*self.image_paths, *filter(None, [self.mask_path])]


@dataclass
class ConversionResult:
    cases: list[WrittenCase] = field(default_factory=list)
    tiles: list[PreviewTile] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def discard_cases(self, cases: list[WrittenCase]) -> None:
        names = {written.case.name for written in cases}
        for path in (path for written in cases for path in written.paths):
            path.unlink(missing_ok=True)
        self.cases = [written for written in self.cases if written.case.name not in names]
        self.tiles = [tile for tile in self.tiles if tile.name not in names]


def write_cases(
    source: Source,
    image_directory: Path,
    mask_directory: Path | None,
    *,
    skip_bad: bool,
    keep_raster_spacing: bool = True,
) -> ConversionResult:
    """Without `mask_directory`, masks are neither validated nor written."""
    writer = _CaseWriter(source, image_directory, mask_directory, keep_raster_spacing)
    result = ConversionResult(notes=[*source.notes], errors=[*source.problems])
    thread_count, total, failed = min(MAX_THREAD_COUNT, count_usable_cores()), len(source.loaders), []
    start_time = log_time = time.monotonic()
    with ThreadPoolExecutor(thread_count) as pool:
        for count, part in enumerate(pool.map(writer.run_loader, range(total), buffersize=16 * thread_count), 1):
            result.cases += part.cases
            result.tiles += part.tiles
            result.notes += part.notes
            result.errors += part.errors
            failed += part.cases if part.errors else []
            if (now := time.monotonic()) > log_time + PROGRESS_INTERVAL_SECONDS:
                log_time, remaining = now, format_duration((now - start_time) * (total / count - 1))
                logger.info("  %d of %d, about %s left", count, total, remaining)

    conflicts = _find_conflicts(result.cases)
    result.errors += dict.fromkeys(error for _, error in conflicts)
    result.discard_cases(failed + [written for written, _ in conflicts])
    if result.errors and not (skip_bad and result.cases):
        hint = "Replace these files, or add --skip-bad to skip their cases" if result.cases else "No case is valid"
        heading = f"Nothing was converted. {hint}:"
        raise UserError("\n  ".join([heading, *truncate_lines(result.errors, MAX_REPORTED_ERRORS)]))
    if not result.cases:
        raise UserError("\n  ".join(["The source yields no case:", *truncate_lines(result.notes, MAX_REPORTED_ERRORS)]))
    return result


def truncate_lines(lines: list[str], limit: int) -> list[str]:
    return lines if len(lines) <= limit else [*lines[:limit], f"and {len(lines) - limit} more"]


def _find_conflicts(cases: list[WrittenCase]) -> list[tuple[WrittenCase, str]]:
    """The cases with a duplicate name, another number of dimensions than the majority, or a missing spacing."""
    # Some file systems are case-insensitive.
    name_counts = Counter(written.case.name.casefold() for written in cases)
    dimension_counts = Counter(len(written.layout.shape) for written in cases)
    has_raster_spacing = any(written.has_raster_spacing for written in cases)
    conflicts = []
    for written in cases:
        name, majority = written.case.name, dimension_counts.most_common(1)[0][0]
        if name_counts[name.casefold()] > 1:
            conflicts.append((written, f"{name}: {name_counts[name.casefold()]} cases have this name"))
        elif len(written.layout.shape) != majority:
            conflicts.append((written, f"{name}: is {len(written.layout.shape)}D among {majority}D cases"))
        elif has_raster_spacing and not written.has_spacing:
            # nnU-Net would resample pixels of 1 mm to the micrometers of the others.
            conflicts.append((written, f"{name}: states no spacing, unlike other cases. Add a JSON sidecar file"))
    return conflicts


class _CaseWriter:
    def __init__(
        self, source: Source, image_directory: Path, mask_directory: Path | None, keep_raster_spacing: bool
    ) -> None:
        self.source, self.image_directory, self.mask_directory = source, image_directory, mask_directory
        self.max_label, self.keep_raster_spacing = source.max_label, keep_raster_spacing
        # Two more than the preview shows, as some masks are empty.
        self.preview_indices = set(np.linspace(0, len(source.loaders) - 1, MAX_TILE_COUNT + 2).astype(int).tolist())

    def run_loader(self, index: int) -> ConversionResult:
        result = ConversionResult()
        tile_count = -(-MAX_TILE_COUNT // len(self.preview_indices)) if index in self.preview_indices else 0
        with collect_errors(result.errors):
            loaded = self.source.loaders[index]()
            for item in [loaded] if isinstance(loaded, Case) else loaded:
                if not isinstance(item, Case):
                    result.notes.append(item)
                    continue
                case = self._align_case(item)
                result.cases.append(self._write_case(case))
                if len(result.tiles) < tile_count:
                    result.tiles.append(draw_tile(case, self.source.channel_names))
        return result

    def _align_case(self, case: Case) -> Case:
        if len(case.channels) != len(self.source.channel_names):
            raise UserError(f"{case.name}: has {len(case.channels)} channels, not {len(self.source.channel_names)}")
        first = case.channels[0] if self.keep_raster_spacing else replace(case.channels[0], raster_spacing=None)
        if len(size := first.voxels.shape[::-1]) not in (2, 3) or max(size) > MAX_AXIS_LENGTH:
            raise UserError(f"{case.name}: has size {size}; expected 2 or 3 axes of up to {MAX_AXIS_LENGTH} voxels")
        channels = [align_scan(first, scan, f"{case.name}: channel {i}") for i, scan in enumerate(case.channels)]
        mask = align_scan(first, case.mask, f"{case.name}: the mask") if case.mask and self.mask_directory else None
        return replace(case, channels=channels, mask=mask and check_labels(mask, self.max_label, case.name))

    def _write_case(self, case: Case) -> WrittenCase:
        has_foreground = case.mask is not None and bool(case.mask.voxels.any())
        digest, image_paths, mask_path = _compute_digest(case), [], None
        for index, scan in enumerate(case.channels):
            image_paths.append(self.image_directory / (format_channel_name(case.name, index) + OUTPUT_SUFFIX))
            scan.save(image_paths[-1])
        if case.mask and self.mask_directory:
            case.mask.save(mask_path := self.mask_directory / f"{case.name}{OUTPUT_SUFFIX}")
        first = case.channels[0]
        layout = ImageLayout(first.voxels.shape, first.geometry.spacing[::-1], get_scan_orientation(first))
        thumbnails = (compute_thumbnail(scan.voxels) for scan in case.channels if self.mask_directory)
        thumbnail = next((it for it in thumbnails if it is not None), None)
        metadata = replace(case, channels=(), mask=None)
        spacing_flags = first.has_spacing, first.raster_spacing is not None
        return WrittenCase(metadata, image_paths, mask_path, layout, digest, has_foreground, thumbnail, *spacing_flags)


def _compute_digest(case: Case) -> bytes | None:
    """Hashes the first non-constant channel. Raises `UserError` for a non-finite value in any channel."""
    digest = None
    for channel in case.channels:
        voxels = channel.voxels
        # Reoriented copies get the same digest. LPS is DICOM's order, so most arrays are not copied.
        if digest is None and (orientation := get_scan_orientation(channel)):
            voxels = reorient_array(voxels, orientation, "LPS")
        values, is_float = voxels.ravel(), voxels.dtype.kind == "f"
        hasher, is_constant = xxhash.xxh3_128(repr(voxels.shape).encode()), True
        # All three passes run on one block while it is in the cache.
        for start in range(0, values.size, BLOCK_VOXELS):
            block = values[start : start + BLOCK_VOXELS]
            if is_float and not np.isfinite(block).all():
                raise UserError(f"{case.name}: the image contains NaN or infinite values")
            if digest is None:
                hasher.update(block.view(np.uint8).data)
                is_constant = is_constant and bool((block == values[0]).all())
        digest = digest if is_constant else hasher.digest()
    return digest
