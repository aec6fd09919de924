"""Clusters the readers' contours into nodules and rasterizes them, by pylidc's rules (Hancock and Magnan, 2016)."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from matplotlib.path import Path as Polygon

from nnunet_meta.io.dicom import DicomSeries
from nnunet_meta.io.geometry import Voxels

from .annotations import Annotation, Contour

# In multiples of the slice spacing. The larger tolerance applies to the slice whose UID the contour names.
Z_TOLERANCE, Z_TOLERANCE_WITH_UID = 0.2, 0.51
READER_COUNT = 4
MIN_CLUSTER_DISTANCE, CLUSTER_DISTANCE_DECAY = 0.1, 0.9

type Box = tuple[slice, ...]


class Nodule(NamedTuple):
    box: Box
    reader_masks: Voxels  # indexed (reader, z, y, x) within the box

    def compute_consensus(self, agreement: float) -> Voxels:
        votes = self.reader_masks.sum(axis=0)
        return (votes > 0) & (votes >= agreement * len(self.reader_masks) - 1e-9)


class NoduleRasterizer:
    def __init__(self, series: DicomSeries) -> None:
        self.z = np.array([header.position[2] for header in series.slices])
        self.uids = np.array([header.uid for header in series.slices])
        self.step = series.scan.geometry.spacing[2]
        self.thickness = series.slices[0].thickness or self.step

    def find_planes(self, contour: Contour) -> Voxels:
        """Empty if the series lacks the contour's slice, and several planes if that slice fills a gap."""
        distances = np.abs(self.z - contour.z) / self.step
        is_named = (self.uids == contour.uid) & (distances <= Z_TOLERANCE_WITH_UID)
        return np.flatnonzero(is_named if is_named.any() else distances <= min(distances.min(), Z_TOLERANCE))

    def build_nodules(self, annotations: Sequence[Annotation]) -> list[Nodule]:
        """Those with a contour in the series. A reader whose contours are all outside it still counts."""
        nodules = map(self._rasterize_nodule, self._cluster_annotations(annotations))
        return sorted(filter(None, nodules), key=lambda nodule: [side.start for side in nodule.box])

    def _cluster_annotations(self, annotations: Sequence[Annotation]) -> list[list[Annotation]]:
        """Single linkage, with a threshold in voxels that decays until no cluster exceeds `READER_COUNT`."""
        points = [
            np.array([(round((it.z - self.z[0]) / self.step), *point) for it in contours for point in it.points])
            for _, contours in annotations
        ]
        threshold, indices = self.thickness, range(len(annotations))
        distances = {
            (i, j): _compute_min_distance(points[i], points[j], threshold) for i, j in combinations(indices, 2)
        }
        while True:
            labels = list(indices)
            for (i, j), distance in distances.items():
                if distance <= threshold:
                    labels = [labels[i] if label == labels[j] else label for label in labels]
            threshold *= CLUSTER_DISTANCE_DECAY
            if max(map(labels.count, labels), default=0) <= READER_COUNT or threshold < MIN_CLUSTER_DISTANCE:
                return [[annotations[i] for i in indices if labels[i] == label] for label in sorted(set(labels))]

    def _rasterize_nodule(self, cluster: list[Annotation]) -> Nodule | None:
        planes = {contour: self.find_planes(contour) for _, contours in cluster for contour in contours}
        vertices = [(plane, *point) for contour in planes for plane in planes[contour] for point in contour.points]
        if not vertices:
            return None
        start, stop = np.min(vertices, axis=0), np.max(vertices, axis=0) + 1
        readers = sorted({annotation.reader for annotation in cluster})
        masks = np.zeros((len(readers), *(stop - start)), bool)
        for reader, contours in cluster:
            mask = np.zeros(masks.shape[1:], bool)
            for contour in sorted(contours, key=lambda contour: not contour.is_inclusion):
                for plane in planes[contour]:
                    _fill_contour(mask[plane - start[0]], np.array(contour.points) - start[1:], contour.is_inclusion)
            masks[readers.index(reader)] |= mask
        return Nodule(tuple(map(slice, start.tolist(), stop.tolist(), strict=True)), masks)


def _compute_min_distance(first: Voxels, second: Voxels, threshold: float) -> float:
    """Between two point sets. Exact only up to `threshold`."""

    def select_near(points: Voxels, others: Voxels) -> Voxels:
        low, high = others.min(axis=0) - threshold, others.max(axis=0) + threshold
        return points[((points >= low) & (points <= high)).all(axis=1)]

    first, second = select_near(first, second), select_near(second, first)
    distance = np.inf
    for plane in set(first[:, 0].tolist()):
        offsets = first[first[:, 0] == plane, None] - second[np.abs(second[:, 0] - plane) <= threshold]
        distance = np.sqrt((offsets**2).sum(axis=-1)).min(initial=distance)
        if distance == 0:
            break
    return float(distance)


def _fill_contour(plane: Voxels, points: Voxels, is_inclusion: bool) -> None:
    """A contour passes through the first pixels outside the nodule, so its own pixels are background."""
    ring = points if (points[0] == points[-1]).all() else np.vstack([points, points[:1]])
    is_inside = Polygon(ring, closed=True).contains_points(np.indices(plane.shape).reshape(2, -1).T)
    plane[is_inside.reshape(plane.shape)] = is_inclusion
    plane[tuple(points.T)] = False
