"""Generates batches with nnU-Net's patch sampling.

A batch is a function of the seed and its index, so it is the same after resuming and for any thread count. Small
batches are generated in blocks, which amortizes the overhead of each tensor operation.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from nnunet_meta.evaluation.dice import build_region_mask
from nnunet_meta.nnunet_compat import sample_patch_corner
from nnunet_meta.training.augmentation.intensity import IntensityParameters
from nnunet_meta.training.augmentation.pipeline import AugmentationPipeline
from nnunet_meta.training.cuda import is_feature_enabled
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.data.patches import CropStack, DeviceCases, PatchExtractor
from nnunet_meta.utils.filesystem import JsonDict

# On a CPU, a block should fit in the processor's cache.
MAX_VALUES_PER_BLOCK = {"cpu": 2**19, "cuda": 2**23}
MAX_BATCHES_PER_BLOCK = 32
# The device memory that the training step needs is known only after these.
MIN_BATCHES_BEFORE_UPLOAD = 8
MAX_FREE_MEMORY_FRACTION = 0.25
MAX_CASES_FOR_SIZE_ESTIMATE = 16


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def seed_host_generators(seed: int) -> None:
    """Seed the global generators that nnU-Net's sampling and transforms use."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def get_free_device_bytes(device: torch.device) -> int:
    """Return 0 if the cases must stay on the host."""
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" and is_feature_enabled("device_cases") else 0


class BlockParameters(NamedTuple):
    """All random parameters of one block of batches."""

    seed: int
    case_names: list[str]
    extractor: PatchExtractor
    intensity: list[IntensityParameters]


@dataclass(frozen=True)
class TargetEncoder:
    """Converts label maps to nnU-Net's deep supervision targets."""

    label_manager: LabelManager
    scales: Sequence[Sequence[float]]

    def __call__(self, masks: Tensor) -> list[Tensor]:
        labels, target = self.label_manager, masks[:, :1].clamp_min(0)
        if labels.has_regions:
            regions = [*labels.foreground_regions, *[labels.ignore_label] * labels.has_ignore_label]
            target = torch.cat([build_region_mask(target, region) for region in regions], 1)
        return [_downsample_target(target, scale) for scale in self.scales]


def _downsample_target(target: Tensor, scale: Sequence[float]) -> Tensor:
    """Select the same voxels as nnU-Net's nearest-neighbor interpolation."""
    strides = (round(1 / factor) for factor in scale)
    return target[:, :, *(slice(stride // 2, None, stride) for stride in strides)].contiguous()


class BatchGenerator:
    def __init__(
        self,
        case_cache: CaseCache,
        case_names: Sequence[str],
        seed: int,
        pipeline: AugmentationPipeline,
        target_encoder: TargetEncoder,
        device: torch.device,
        **sampler_arguments: Any,
    ) -> None:
        """`sampler_arguments` go to `nnUNetDataLoader`, which samples the patch positions."""
        self._case_cache, self._case_names, self._seed = case_cache, sorted(case_names), seed
        self._pipeline, self._target_encoder = pipeline, target_encoder
        self._sampler = nnUNetDataLoader(
            case_cache.nnunet_dataset, label_manager=target_encoder.label_manager, **sampler_arguments
        )
        case_cache.preload_cases(case_names)
        # MPS lacks some of the operations.
        self.device = device if device.type == "cuda" else torch.device("cpu")
        self._patch_size, self._batch_size = tuple(self._sampler.final_patch_size), self._sampler.batch_size
        self._ndim = 2 if self._sampler.patch_size_was_2d else 3
        self._channel_count = case_cache[case_names[0]].image.shape[0]
        self._voxels_per_batch = self._batch_size * math.prod(self._patch_size)
        batch_count = MAX_VALUES_PER_BLOCK[self.device.type] // (self._channel_count * self._voxels_per_batch)
        self.batches_per_block: int = min(max(1, batch_count), MAX_BATCHES_PER_BLOCK)

    def count_blocks_before_upload(self) -> int:
        """These blocks have about as many voxels as the cases, so the upload at most doubles the bytes transferred."""
        subset = self._case_names[:: math.ceil(len(self._case_names) / MAX_CASES_FOR_SIZE_ESTIMATE)]
        voxel_count = len(self._case_names) * fmean(self._case_cache[name].voxel_count for name in subset)
        return math.ceil(max(voxel_count / self._voxels_per_batch, MIN_BATCHES_BEFORE_UPLOAD) / self.batches_per_block)

    def upload_cases(self) -> DeviceCases | None:
        """Return None unless all cases are cached and fit in `MAX_FREE_MEMORY_FRACTION` of the free device memory."""
        free_bytes = get_free_device_bytes(self.device)
        if not free_bytes or not all(map(self._case_cache.is_cached, self._case_names)):
            return None
        cases = {name: self._case_cache[name] for name in self._case_names}
        byte_count = sum(case.voxel_count * (4 * self._channel_count + 2 * case.mask_count) for case in cases.values())
        return DeviceCases(cases, self.device) if byte_count <= MAX_FREE_MEMORY_FRACTION * free_bytes else None

    def sample_block(self, block_index: int) -> BlockParameters:
        self._case_cache.continue_preloading()
        seed, sampler, pipeline, ndim = derive_seed(self._seed, block_index), self._sampler, self._pipeline, self._ndim
        rng, sample_count = np.random.default_rng(seed), self.batches_per_block * self._batch_size
        names = [self._case_names[index] for index in rng.integers(len(self._case_names), size=sample_count)]
        cases = [self._case_cache[name] for name in names]
        np.random.seed(seed)
        corners = [
            sample_patch_corner(
                sampler,
                name,
                case.image.shape[1:],
                case.properties,
                sampler.get_do_oversample(index % self._batch_size),
            )
            for index, (name, case) in enumerate(zip(names, cases, strict=True))
        ]
        warped_size = self._patch_size[-2 if pipeline.is_dummy_2d else -ndim :]
        warps = pipeline.spatial.sample_parameters(sample_count, warped_size, rng)
        flips = (rng.random((sample_count, 3)) < 0.5) & np.isin(np.arange(ndim - 3, ndim), pipeline.mirror_axes)
        return BlockParameters(
            seed,
            names,
            PatchExtractor(cases, np.array(corners), sampler.patch_size, self._patch_size, warps, flips),
            [
                transform.sample_parameters(sample_count, self._channel_count, ndim, rng)
                for transform in pipeline.intensity
            ],
        )

    def build_batches(self, block: BlockParameters, crops: list[CropStack]) -> list[JsonDict]:
        patches = block.extractor.assemble_patches(crops, self.device)
        images, masks = (tensor.flatten(1, -self._ndim - 1) for tensor in patches)
        self._augment_intensities(images.flatten(0, 1), block)
        if self._pipeline.masked_channels:
            is_outside = masks[:, 0] < 0
            for channel in self._pipeline.masked_channels:
                images[:, channel].masked_fill_(is_outside, 0)
        if masks.shape[1] > 1:
            previous_stage = (masks[:, 1:] == label for label in self._target_encoder.label_manager.foreground_labels)
            images = torch.cat([images, *previous_stage], 1)
        splits = (tensor.split(self._batch_size) for tensor in (images, *self._target_encoder(masks)))
        return [{"data": data, "target": targets} for data, *targets in zip(*splits, strict=True)]

    def _augment_intensities(self, rows: Tensor, block: BlockParameters) -> None:
        # Dropout uses torch's generator too, and must not depend on when a block is built.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(block.seed)
            for transform, (row_indices, magnitudes) in zip(self._pipeline.intensity, block.intensity, strict=True):
                if len(row_indices) == len(rows):
                    rows.copy_(transform.apply(rows, magnitudes))
                elif len(row_indices):
                    index = torch.from_numpy(row_indices).to(self.device)
                    rows.index_copy_(0, index, transform.apply(rows.index_select(0, index), magnitudes))
