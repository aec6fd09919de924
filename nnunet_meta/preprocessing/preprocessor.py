"""The preprocessor and the resampling function that the plans of a recipe with preprocessing steps name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from nnunet_meta.exceptions import UserError
from nnunet_meta.nnunet_compat import get_inference_arguments
from nnunet_meta.preprocessing.brain_extraction import find_mask_channel, get_brain_mask
from nnunet_meta.preprocessing.cache_manifest import record_sources
from nnunet_meta.preprocessing.filters import Image
from nnunet_meta.preprocessing.intensity import apply_steps, replaces_normalization
from nnunet_meta.recipe.preprocessing import INTENSITY_KEYS, PreprocessingSteps
from nnunet_meta.recipe.stored import PlansEntry
from nnunet_meta.utils.filesystem import JsonDict


class MetaPreprocessor(DefaultPreprocessor):
    """Training and every way to predict pass through `run_case_npy`, and no step reads the labels."""

    def run_case_npy(
        self,
        data: NDArray[Any],
        seg: NDArray[Any] | None,
        properties: JsonDict,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: JsonDict,
        return_seg: bool = True,
    ) -> tuple[Image, NDArray[Any] | None, JsonDict]:
        entry = PlansEntry.from_configuration(configuration_manager.configuration)
        steps, mask_channel = entry.recipe if entry else PreprocessingSteps(), find_mask_channel(dataset_json)
        if len(data) != (channel_count := len(configuration_manager.normalization_schemes)):
            reason = "" if mask_channel is None else f" The file that ends in _{mask_channel:04} is the brain mask."
            raise UserError(f"The plans need {channel_count} channels, and a case has {len(data)}.{reason}")
        spacing = [properties["spacing"][axis] for axis in plans_manager.transpose_forward]
        if steps.image_size:
            # `image_size` covers the whole slice. nnU-Net then crops the empty margin, and pads to fill a patch.
            extent = [properties["spacing"][axis] * data.shape[1 + axis] for axis in plans_manager.transpose_forward]
            target = [side / count for side, count in zip(extent[1:], steps.image_size, strict=True)]
            configuration_manager = _SpacingOverride(configuration_manager, target)
        delegate = DefaultPreprocessor(self.verbose)
        if steps.active_steps.keys() & INTENSITY_KEYS:
            delegate = _CasePreprocessor(steps, spacing, mask_channel, self.verbose)
        arguments = {} if return_seg else get_inference_arguments(delegate.run_case_npy)
        return delegate.run_case_npy(
            data, seg, properties, plans_manager, configuration_manager, dataset_json, **arguments
        )

    def run_case_save(
        self,
        output_filename_truncated: str,
        image_files: list[str],
        seg_file: str,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: JsonDict,
    ) -> None:
        super().run_case_save(
            output_filename_truncated, image_files, seg_file, plans_manager, configuration_manager, dataset_json
        )
        record_sources(Path(output_filename_truncated), [*image_files, seg_file], plans_manager.plans, dataset_json)


@dataclass(frozen=True)
class _SpacingOverride:
    configuration_manager: ConfigurationManager
    spacing: list[float]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.configuration_manager, name)


@dataclass
class _CasePreprocessor(DefaultPreprocessor):
    """`_normalize` receives no case properties. One instance for each case holds them, so threads share no state."""

    steps: PreprocessingSteps
    spacing: list[float]
    mask_channel: int | None
    verbose: bool

    def _normalize(
        self, data: Image, _: NDArray[Any], configuration: ConfigurationManager, intensities: JsonDict
    ) -> Image:
        data, steps = np.ascontiguousarray(data), self.steps
        user_mask = None if self.mask_channel is None else data[self.mask_channel] > 0
        if steps.brain_mask == "auto":
            region = get_brain_mask(data, self.spacing, self.mask_channel)
        else:
            region = data.any(axis=0) if any(configuration.use_mask_for_norm) else np.ones(data.shape[1:], bool)
        if not replaces_normalization(steps):
            # nnU-Net reads a negative label as 'outside'.
            data = super()._normalize(data, region[None].astype(np.int8) - 1, configuration, intensities)
        for channel, image in enumerate(data):
            data[channel] = user_mask if channel == self.mask_channel else apply_steps(image, region, steps)
        return data


def resize_slices(data: NDArray[Any], new_shape: Sequence[int], *_: Any, is_seg: bool) -> NDArray[Any]:
    """Bilinear for images, with smoothing where they shrink. Nearest neighbor for labels."""
    size = [int(side) for side in new_shape[1:]]
    if size == list(data.shape[2:]):
        return data
    if is_seg:
        for axis, side in enumerate(size, start=2):
            data = data.take(((np.arange(side) + 0.5) * data.shape[axis] / side).astype(int), axis)
        return data
    shrinks = any(np.less(size, data.shape[2:]))
    return interpolate(torch.from_numpy(data), size, mode="bilinear", antialias=shrinks).numpy()
