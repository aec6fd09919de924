"""Turns a LIDC series into one volume, or into crops or slices of its nodules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnunet_meta.data.conversion.defaults import DEFAULT_AGREEMENT, DEFAULT_MIN_READERS
from nnunet_meta.data.source import Case, Note, Scan
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.dicom import DicomSeries
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.nifti import encode_grid

from .annotations import Annotation
from .nodules import READER_COUNT, Box, Nodule, NoduleRasterizer


@dataclass(frozen=True)
class NoduleOptions:
    agreement: float = DEFAULT_AGREEMENT
    min_readers: int = DEFAULT_MIN_READERS
    crops: float | None = None
    slices: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.agreement <= 1:
            raise UserError(f"--agreement must be in [0, 1], from any reader to all readers; got {self.agreement}.")
        if not 1 <= self.min_readers <= READER_COUNT:
            raise UserError(f"--min-readers must be in [1, {READER_COUNT}]; got {self.min_readers}.")
        if self.crops is not None and not 0 < self.crops <= 1000:
            raise UserError(f"--crops must be a side length in (0, 1000] mm; got {self.crops}.")


def extract_cases(
    name: str, patient: str, series: DicomSeries, annotations: Sequence[Annotation] | None, options: NoduleOptions
) -> Iterator[Case | Note]:
    volume, shape = Case(name, patient, [series.scan], None), series.scan.voxels.shape
    if annotations is None:
        yield from _extract_slices(volume, range(len(series.slices))) if options.slices else [volume]
        return

    rasterizer = NoduleRasterizer(series)
    contours = [contour for annotation in annotations for contour in annotation.contours]
    points = np.array([point for contour in contours for point in contour.points]).reshape(-1, 2)
    if ((points < 0) | (points >= shape[1:])).any():
        raise UserError(f"{name}: its XML has contours beyond the image bounds")
    if outside := [contour.z for contour in contours if not rasterizer.find_planes(contour).size]:
        extent = f"z = {min(outside):g} to {max(outside):g} mm"
        yield f"{name}: {len(outside)} of {len(contours)} contours fall outside its slices, at {extent}"

    mask, nodules = np.zeros(shape, np.uint8), []
    for nodule in rasterizer.build_nodules(annotations):
        consensus = nodule.compute_consensus(options.agreement)
        if len(nodule.reader_masks) >= options.min_readers and consensus.any():
            mask[nodule.box] |= consensus
            nodules.append((nodule, consensus))
    details = [_describe_nodule(*pair) for pair in nodules]
    volume = replace(volume, mask=Scan(mask, series.scan.grid))

    if options.crops is None and not options.slices:
        yield replace(volume, stratum="with a nodule" if nodules else "without a nodule", details={"nodules": details})
    elif not nodules:
        yield f"{name}: yields no case, as it has no nodule"
    elif options.crops is None:
        yield from _extract_slices(volume, np.flatnonzero(mask.any(axis=(1, 2))).tolist())
    else:
        for index, (nodule, consensus) in enumerate(nodules):
            box = _compute_crop_box(nodule.box, options.crops, series.scan)
            crop = replace(_crop_case(volume, box), name=f"{name}_nodule{index}", details={"nodules": [details[index]]})
            planes = np.flatnonzero(consensus.any(axis=(1, 2))) + nodule.box[0].start - box[0].start
            yield from _extract_slices(crop, planes.tolist()) if options.slices else [crop]


def _describe_nodule(nodule: Nodule, consensus: Voxels) -> dict[str, object]:
    return {"voxels": int(consensus.sum()), "voxels_per_reader": nodule.reader_masks.sum(axis=(1, 2, 3)).tolist()}


def _compute_crop_box(nodule: Box, side_mm: float, scan: Scan) -> Box:
    """A cube that is enlarged to contain the nodule, and shifted to lie within the scan."""
    box = []
    for extent, spacing, length in zip(nodule, scan.geometry.spacing[::-1], scan.voxels.shape, strict=True):
        size = min(max(round(side_mm / spacing), extent.stop - extent.start), length)
        start = min(max((extent.start + extent.stop - size) // 2, 0), length - size)
        box.append(slice(start, start + size))
    return tuple(box)


def _crop_case(case: Case, box: Box) -> Case:
    image, geometry = case.channels[0], case.channels[0].geometry
    offset = np.reshape(geometry.direction, (3, 3)) @ np.multiply([side.start for side in box[::-1]], geometry.spacing)
    grid = encode_grid(geometry._replace(origin=tuple((geometry.origin + offset).tolist())))
    return replace(case, channels=[Scan(image.voxels[box], grid)], mask=case.mask and Scan(case.mask.voxels[box], grid))


def _extract_slices(case: Case, planes: Sequence[int]) -> Iterator[Case]:
    image = case.channels[0]
    for plane in planes:
        channel = Scan.spaced(image.voxels[plane], image.geometry.spacing[:2])
        mask = case.mask and Scan(case.mask.voxels[plane])
        yield replace(case, name=f"{case.name}_z{plane:03}", channels=[channel], mask=mask)
