"""What `predict` reports about each case, and the table of an output directory's cases."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.evaluation.dice import build_region_mask
from nnunet_meta.inference.model_files import RASTER_THICKNESS_RATIO
from nnunet_meta.outputs.manifest import Manifest
from nnunet_meta.utils.filesystem import JsonDict

TABLE_FILE = "prediction_summary.csv"
NO_SUMMARY_FLAG = "not assessed: the mask was edited, or written by another program or version"


@dataclass(frozen=True)
class CaseSummary:
    confidence: float
    """From 0 to 1: the Dice that the model's own probabilities imply."""
    flags: list[str]
    """How the scan's spacing, size or intensities are far from the training data's."""
    volumes: dict[str, dict[str, float]]
    """By label name and unit: `voxels`, and `ml` for a volume or `mm2` for a 2D image with a spacing."""

    def to_manifest_details(self) -> JsonDict:
        return {"summary": asdict(self), "time_ns": time.time_ns()}


def measure_volumes(
    mask: NDArray[Any], spacing: Sequence[float], regions: Mapping[str, Sequence[int]]
) -> dict[str, dict[str, float]]:
    thickness, *pixel_size = map(float, spacing)
    if not math.isclose(thickness, RASTER_THICKNESS_RATIO * max(pixel_size), rel_tol=1e-3):
        scales = {"ml": thickness * math.prod(pixel_size) / 1000}
    else:
        scales = {} if pixel_size == [1, 1] else {"mm2": math.prod(pixel_size)}
    counts = {name: int(np.count_nonzero(build_region_mask(mask, values))) for name, values in regions.items()}
    return {
        name: {"voxels": count} | {unit: count * scale for unit, scale in scales.items()}
        for name, count in counts.items()
    }


def read_summary(manifest: Manifest, mask: Path) -> CaseSummary | None:
    """None unless `predict` wrote the mask as it is now."""
    details = [entry.details for entry in manifest.find_entries(mask) if entry.details]
    # Other images or weights may have given an identical mask before, in any shard of the manifest.
    return CaseSummary(**max(details, key=lambda detail: detail["time_ns"])["summary"]) if details else None


def build_table_row(case: str, summary: CaseSummary | None) -> JsonDict:
    if summary is None:
        return {"case": case, "confidence": None, "flags": NO_SUMMARY_FLAG}
    volumes = {
        f"{name}_{unit}": round(value, 6) for name, units in summary.volumes.items() for unit, value in units.items()
    }
    return {"case": case, "confidence": round(summary.confidence, 4), "flags": "; ".join(summary.flags), **volumes}
