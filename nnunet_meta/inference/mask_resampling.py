"""Computes the mask on the input's grid from slabs of logits, without resampling every class at every voxel.

Linear interpolation is a convex combination. So where all the neighbors of an output voxel have the same class, that
class wins there too, and only the voxels at boundaries need interpolated logits.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import bounding_box_to_slice
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from numpy.typing import NDArray
from torch import Tensor

from nnunet_meta.inference.sliding_window import split_slab
from nnunet_meta.utils.filesystem import JsonDict

DEFAULT_RESAMPLING = "resample_data_or_seg_to_shape"
DEFAULT_RESAMPLING_ARGUMENTS = {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None}
BOUNDARY = -1


class AxisSamples(NamedTuple):
    """For each output index, the two source indices around it and the weight of the upper one."""

    lower: Tensor
    upper: Tensor
    weight: Tensor


class SourceSlice(NamedTuple):
    logits: Tensor
    classes: Tensor


def has_default_resampling(configuration: ConfigurationManager, labels: LabelManager) -> bool:
    """Whether `resample_mask` computes what nnU-Net would."""
    name, arguments = (configuration.configuration[f"resampling_fn_probabilities{end}"] for end in ("", "_kwargs"))
    return type(labels) is LabelManager and (name, arguments) == (DEFAULT_RESAMPLING, DEFAULT_RESAMPLING_ARGUMENTS)


@torch.inference_mode()
def resample_mask(
    slabs: Iterable[Tensor],
    source_shape: Sequence[int],
    properties: JsonDict,
    plans: PlansManager,
    configuration: ConfigurationManager,
    labels: LabelManager,
) -> NDArray[Any]:
    """`slabs` are consecutive along the first axis of `source_shape`. `properties` is the preprocessor's output."""
    mask = np.zeros(properties["shape_before_cropping"], np.uint8 if len(labels.foreground_labels) < 255 else np.uint16)
    cropped = mask[bounding_box_to_slice(properties["bbox_used_for_cropping"])]
    if cropped.shape == tuple(source_shape):
        sections: Iterable[Tensor] = (
            _select_classes(chunk.float(), labels.has_regions) for slab in slabs for chunk in split_slab(slab)
        )
    else:
        nearest_axis = _find_nearest_axis(properties, plans, configuration)
        sizes = enumerate(zip(source_shape, cropped.shape, strict=True))
        axes = [_sample_axis(*pair, is_nearest=axis == nearest_axis) for axis, pair in sizes]
        sections = _iterate_resampled_slices(slabs, axes, labels.has_regions)
    values, start = np.array([0, *(labels.regions_class_order or ())], mask.dtype), 0
    for section in sections:
        classes = section.cpu().numpy()
        cropped[start : (start := start + len(classes))] = values[classes] if labels.has_regions else classes
    return mask.transpose(plans.transpose_backward)


def _find_nearest_axis(properties: JsonDict, plans: PlansManager, configuration: ConfigurationManager) -> int | None:
    """nnU-Net does not interpolate between thick slices."""
    spacing = [properties["spacing"][axis] for axis in plans.transpose_forward]
    planned = [None, *configuration.spacing][-3:]
    source_spacing = [step or default for step, default in zip(planned, spacing, strict=True)]
    return determine_do_sep_z_and_axis(None, source_spacing, spacing)[1]


def _sample_axis(source_size: int, size: int, *, is_nearest: bool) -> AxisSamples:
    positions = (source_size / size * (torch.arange(size, dtype=torch.float64) + 0.5) - 0.5).clamp(0, source_size - 1)
    positions = (positions + 0.5).floor() if is_nearest else positions
    return AxisSamples(positions.floor().long(), positions.ceil().long(), positions.frac().float())


def _select_classes(logits: Tensor, has_regions: bool) -> Tensor:
    """The index of the first maximum. For regions, 1 plus the index of the last positive logit, or else 0."""
    # Unlike `argmax`, `amax` is vectorized along the first axis.
    count = len(logits)
    ranks = torch.arange(1, count + 1, dtype=torch.int16, device=logits.device).view(-1, *[1] * (logits.ndim - 1))
    if has_regions:
        return ((logits > 0) * ranks).amax(0)
    # NaN equals no maximum. The modulo makes it background.
    return (count - ((logits == logits.amax(0)) * ranks.flip(0)).amax(0)) % count


def _iterate_resampled_slices(
    slabs: Iterable[Tensor], axes: Sequence[AxisSamples], has_regions: bool
) -> Iterator[Tensor]:
    lower_indices, upper_indices, weights = (values.tolist() for values in axes[0])
    sources: dict[int, SourceSlice] = {}
    index, required_indices = 0, {*lower_indices, *upper_indices}
    for source_index, logits in enumerate(plane for slab in slabs for plane in slab.unbind(1)):
        if source_index not in required_indices:
            continue
        # A copy, as the next slab overwrites this one.
        logits = logits.to(torch.float32, copy=True)
        sources[source_index] = SourceSlice(logits, _select_classes(logits, has_regions))
        rows, columns = (AxisSamples(*(values.to(logits.device) for values in axis)) for axis in axes[1:])
        while index < len(weights) and upper_indices[index] == source_index:
            lower = SourceSlice(*(values.to(logits.device) for values in sources[lower_indices[index]]))
            yield _resample_slice(lower, sources[source_index], weights[index], rows, columns, has_regions)[None]
            index += 1
        sources = {source_index: sources[source_index]}


def _resample_slice(
    lower: SourceSlice, upper: SourceSlice, weight: float, rows: AxisSamples, columns: AxisSamples, has_regions: bool
) -> Tensor:
    cells = lower.classes.masked_fill(lower.classes != upper.classes, BOUNDARY)
    for view in (cells, cells.T):
        view[:-1].masked_fill_(view[:-1] != view[1:], BOUNDARY)
    classes = cells.index_select(0, rows.lower).index_select(1, columns.lower)
    y, x = (classes == BOUNDARY).nonzero(as_tuple=True)
    plane = lower.logits.lerp(upper.logits, weight).flatten(1)
    left, right, column_weights = (values[x] for values in columns)
    top, bottom = (
        plane.index_select(1, offsets + left).lerp_(plane.index_select(1, offsets + right), column_weights)
        for offsets in (indices[y] * cells.shape[1] for indices in (rows.lower, rows.upper))
    )
    # nnU-Net rounds the resampled logits to half precision, which decides ties.
    classes[y, x] = _select_classes(top.lerp_(bottom, rows.weight[y]).half().float(), has_regions)
    return classes
