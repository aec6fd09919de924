"""nnU-Net's sliding window, with several tiles and flips in each batch, and without the logits of a whole volume."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import batched, combinations, pairwise, product
from typing import Any

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor

type Tile = tuple[Any, ...]
type Network = Callable[[Tensor], Tensor]

# As a fraction of the patch size.
GAUSSIAN_SIGMA = 1 / 8
# A CPU is fastest while a batch fits in its cache. A GPU needs larger batches to be saturated.
MAX_BATCH_VOXELS = {"cpu": 2**15, "cuda": 2**21}
MAX_CHUNK_ELEMENTS = 2**20


def list_tiles(shape: Sequence[int], patch: Sequence[int], step_size: float) -> list[Tile]:
    """Indices into an array of shape `(channel, *shape)`. A 2D patch is applied to every slice."""
    starts = compute_steps_for_sliding_window(shape[-len(patch) :], patch, step_size)
    windows = [[slice(start, start + side) for start in axis] for axis, side in zip(starts, patch, strict=True)]
    return list(product([slice(None)], *map(range, shape[: -len(patch)]), *windows))


def split_slab(slab: Tensor) -> Sequence[Tensor]:
    """Into chunks of whole slices, which bounds the size of temporary tensors."""
    return slab.split(max(1, MAX_CHUNK_ELEMENTS // slab[:, 0].numel()), 1)


def concatenate_slabs(slabs: Iterable[Tensor], slice_count: int, device: torch.device) -> Tensor:
    """Copies each slab before it requests the next, which overwrites it."""
    volume, start = None, 0
    for slab in slabs:
        if volume is None:
            volume = slab.new_empty(len(slab), slice_count, *slab.shape[2:], device=device)
        volume[:, start : (start := start + slab.shape[1])] = slab
    assert volume is not None
    return volume


@dataclass(frozen=True)
class SlidingWindow:
    configuration: ConfigurationManager
    output_channel_count: int
    mirror_axes: Sequence[int]
    step_size: float
    device: torch.device

    @property
    def batch_size(self) -> int:
        max_voxels = MAX_BATCH_VOXELS.get(self.device.type, MAX_BATCH_VOXELS["cpu"])
        size = max(1, max_voxels // math.prod(self.configuration.patch_size))
        # Without gradients, twice the training batch always fits in GPU memory.
        return min(size, 2 * self.configuration.batch_size) if self.device.type == "cuda" else size

    def iterate_slabs(self, networks: Sequence[Network], data: Tensor, *, on_device: bool) -> Iterator[Tensor]:
        """Yield the networks' mean logits in slabs along the first spatial axis. Each overwrites the previous one."""
        accumulator_device = self.device if on_device else torch.device("cpu")
        patch = tuple(self.configuration.patch_size)
        weight = compute_gaussian(patch, sigma_scale=GAUSSIAN_SIGMA, value_scaling_factor=10, device=accumulator_device)
        data, crop = pad_nd_image(data, patch, "constant", {"value": 0}, return_slicer=True)
        slice_count, *slice_shape = data.shape[1:]
        if len(patch) == 3:
            depth, starts = patch[0], compute_steps_for_sliding_window([slice_count], patch[:1], self.step_size)[0]
        else:
            starts = range(0, slice_count, depth := min(self.batch_size, slice_count))
        # Half precision as in nnU-Net, so that both give the same masks.
        sums = torch.zeros(self.output_channel_count + 1, depth, *slice_shape, dtype=torch.half, device=weight.device)
        logits, weight_sum = sums[:-1], sums[-1]
        for start, stop in pairwise([*starts, slice_count]):
            section = data[:, start : start + depth].to(accumulator_device)
            for tiles in batched(list_tiles(section.shape[1:], patch, self.step_size), self.batch_size, strict=False):
                predictions = self._predict_batch(networks, torch.stack([section[tile] for tile in tiles]))
                for tile, prediction in zip(tiles, predictions.to(accumulator_device).mul_(weight), strict=True):
                    logits[tile].add_(prediction)
                    weight_sum[tile[1:]].add_(weight)
                del predictions, prediction
            # No later tile reaches these slices.
            final_count = stop - start
            yield logits[:, :final_count].div_(weight_sum[:final_count])[:, *crop[1:]]
            for channel in sums if stop < slice_count else ():
                channel[: depth - final_count] = channel[final_count:].clone()
                channel[depth - final_count :] = 0

    def _predict_batch(self, networks: Sequence[Network], batch: Tensor) -> Tensor:
        batch = batch.to(self.device)
        with torch.autocast("cuda", enabled=self.device.type == "cuda"):
            total = reduce(Tensor.add_, (self._predict_mirrored(network, batch) for network in networks))
        return total.div_(len(networks)) if len(networks) > 1 else total

    def _predict_mirrored(self, network: Network, batch: Tensor) -> Tensor:
        if not self.mirror_axes:
            return network(batch)
        axes = [2 + axis for axis in self.mirror_axes]
        flips = [flip for count in range(len(axes) + 1) for flip in combinations(axes, count)]
        total: Tensor | None = None
        for group in batched(flips, self.batch_size // len(batch), strict=False):
            outputs = network(torch.cat([batch.flip(flip) for flip in group]))
            for flip, output in zip(group, outputs.split(len(batch)), strict=True):
                total = output if total is None else total.add_(output.flip(flip))
        assert total is not None
        return total.div_(len(flips))
