"""The features of one case: size, shape, position and intensity of each tumor region, with age and resection."""

import re
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.apps.survival.shape import measure_shape
from nnunet_meta.data.brats_editions import CORE, EDEMA, REGIONS
from nnunet_meta.data.clinical import RESECTIONS
from nnunet_meta.evaluation.labels import LabelSchema, LabelValues, collect_label_values
from nnunet_meta.evaluation.regions import compute_crop, find_bounding_boxes
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.masks import remap_labels
from nnunet_meta.io.scan import Scan
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import StrictModel

type Features = dict[str, float]

POSITION_FEATURES = ("left_mm", "back_mm", "up_mm", "off_centre_mm")
INTENSITY_FEATURES = ("mean", "sd", "p10", "p90")
AGE = "age"


class FeatureSchema(StrictModel):
    """The names of a dataset's channels and regions, which prefix the feature names."""

    channels: list[str]
    regions: dict[str, LabelValues]
    ignore: int | None = None

    @classmethod
    def from_dataset_json(cls, dataset_json: JsonDict, source: object) -> Self:
        """The regions are the dataset's own, each label value, and the union of all values."""
        labels = LabelSchema.from_dataset_json(dataset_json, source)
        channel_names = dataset_json.get("channel_names") or dataset_json.get("modality")
        if not channel_names or not labels.regions:
            raise UserError(f"{source} must have channel_names and at least one foreground label.")
        values = tuple(sorted(collect_label_values(labels.regions)))
        is_brats = list(labels.regions.values()) == list(REGIONS.values())
        value_names = {EDEMA: "oedema", CORE: "necrotic core"} if is_brats else {}
        derived = {value_names.get(value, f"label {value}"): (value,) for value in values} | {"all labels": values}
        derived = {name: region for name, region in derived.items() if region not in labels.regions.values()}
        regions = {**labels.regions, **derived}
        return cls(
            channels=_to_identifiers([channel_names[index] for index in sorted(channel_names, key=int)]),
            regions=dict(zip(_to_identifiers(list(regions)), regions.values(), strict=True)),
            ignore=labels.ignore,
        )


def _to_identifiers(names: list[str]) -> list[str]:
    """Duplicates get their index as a suffix, as nnU-Net lets two channels share a name."""
    words = [re.sub(r"\W+", "_", name.lower()) for name in names]
    return [f"{word}_{index}" if words.count(word) > 1 else word for index, word in enumerate(words)]


def extract_clinical_features(metadata: JsonDict) -> Features:
    resections = {f"resection_{name.lower()}": int(metadata.get("resection") == name) for name in RESECTIONS}
    return {AGE: metadata.get("age", np.nan), **resections}


def extract_image_features(mask: Scan, channels: Sequence[Scan], schema: FeatureSchema, source: object) -> Features:
    """`mask` and `channels` share one grid. Features that are undefined for an absent region are NaN."""
    if mask.grid is None or mask.voxels.ndim != 3:
        raise UserError(f"{source} is not a 3D volume with a spacing, which features in ml and mm require.")
    values = {value: value for value in sorted(collect_label_values(schema.regions))}
    ignored = {} if schema.ignore is None else {schema.ignore: 0}
    voxels = remap_labels(mask, values | ignored, source, ". Use masks with the dataset's label values.").voxels
    voxels = voxels.astype(np.min_scalar_type(max(values)), copy=False)
    crop = compute_crop([*find_bounding_boxes(voxels).values()] or [np.zeros((2, 3), int)])
    tumor, geometry = np.ascontiguousarray(voxels[crop]), mask.geometry
    corner = np.array([axis.start for axis in crop]) - _compute_nonzero_centroid(channels[0].voxels)
    index_to_patient = (np.reshape(geometry.direction, (3, 3)) * geometry.spacing)[:, ::-1]
    is_foreground = tumor != 0
    intensities = {
        name: _standardize_intensities(scan.voxels[crop][is_foreground], scan.voxels, name, source)
        for name, scan in zip(schema.channels, channels, strict=True)
    }

    features: Features = {}
    for name, region_values in schema.regions.items():
        region = np.logical_or.reduce([tumor == value for value in region_values])
        shape, centroid = measure_shape(region, geometry.spacing[::-1])
        position, is_in_region = index_to_patient @ (corner + centroid), region[is_foreground]
        row = shape._asdict() | {"share": int(is_in_region.sum()) / max(1, is_in_region.size)}
        row |= zip(POSITION_FEATURES, [*position.tolist(), float(np.linalg.norm(position))], strict=True)
        for channel, foreground in intensities.items():
            statistics = _summarize_intensities(foreground[is_in_region])
            row |= zip((f"{channel}_{feature}" for feature in INTENSITY_FEATURES), statistics, strict=True)
        features |= {f"{name}_{feature}": value for feature, value in row.items()}
    return features


def _compute_nonzero_centroid(voxels: Voxels) -> NDArray[np.float64]:
    """In a skull-stripped scan this is the brain's centroid, which unlike the origin is comparable across sources."""
    is_nonzero = (voxels != 0).view(np.uint8)
    plane = is_nonzero.sum(axis=0, dtype=np.uint16)
    profiles = [np.array(list(map(np.count_nonzero, is_nonzero))), plane.sum(axis=1), plane.sum(axis=0)]
    return np.array([profile @ np.arange(len(profile)) / max(1, profile.sum()) for profile in profiles])


def _standardize_intensities(values: Voxels, volume: Voxels, channel: str, source: object) -> NDArray[np.float64]:
    """MRI has no unit, so it becomes a z-score among the nonzero voxels of `volume`. CT keeps its Hounsfield units."""
    count, total, squares = 0, 0.0, 0.0
    # Slice by slice, so that the copies stay in the CPU cache.
    for plane in volume:
        nonzero = plane[plane != 0].astype(float)
        count, total, squares = count + nonzero.size, total + nonzero.sum(), squares + nonzero @ nonzero
    if not np.isfinite(squares):
        raise UserError(f"{source}: channel {channel} of its scan contains NaN or infinite values. Replace them.")
    if re.fullmatch(r"ct(_\d+)?", channel) or not count:
        return values.astype(float)
    mean = total / count
    return (values.astype(float) - mean) / (np.sqrt(max(0, squares / count - mean**2)) or 1)


def _summarize_intensities(values: NDArray[np.float64]) -> list[float]:
    if not values.size:
        return [np.nan] * len(INTENSITY_FEATURES)
    return [float(values.mean()), float(values.std()), *np.percentile(values, [10, 90]).tolist()]
