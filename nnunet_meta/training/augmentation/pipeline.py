"""The transforms for each value of the recipe key `augmentation`."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

from nnunet_meta.training.augmentation import intensity
from nnunet_meta.training.augmentation.intensity import IntensityTransform
from nnunet_meta.training.augmentation.spatial import SpatialTransform


@dataclass(frozen=True)
class AugmentationPipeline:
    spatial: SpatialTransform = field(default_factory=SpatialTransform)
    intensity: tuple[IntensityTransform, ...] = ()
    mirror_axes: tuple[int, ...] = ()
    is_dummy_2d: bool = False
    """As in nnU-Net: all slices of a volume share one in-plane warp."""
    masked_channels: tuple[int, ...] = ()
    """Channels that were normalized inside a mask, and stay 0 outside it."""


_PSO_GA_SPATIAL = SpatialTransform(
    1, math.radians(15), (0.9, 1.1), 10, elastic_probability=0.5, max_elastic_fraction=0.04
)
_PSO_GA_CONTRAST = IntensityTransform(intensity.scale_intensity, 1, (0.9, 1.1), varies_by="sample")
_PSO_GA_BRIGHTNESS = IntensityTransform(intensity.shift_intensity, 1, (-0.1, 0.1), varies_by="sample")
_PAPER_TRANSFORMS: dict[str, tuple[SpatialTransform, tuple[IntensityTransform, ...]]] = {
    "pso-ga-unet": (_PSO_GA_SPATIAL, (_PSO_GA_CONTRAST, _PSO_GA_BRIGHTNESS)),
    # This paper gives no magnitudes, so they are those of PSO-GA-U-Net.
    "ga-unet3plus": (replace(_PSO_GA_SPATIAL, max_shift=0), (_PSO_GA_CONTRAST,)),
}


def build_pipeline(
    name: str, base: AugmentationPipeline, max_angle: float, strength: float = 1
) -> AugmentationPipeline:
    """Add the transforms of `name` to `base`.

    For `standard`, `max_angle` is nnU-Net's rotation limit in radians, and `strength` scales every probability.
    """
    if name == "none":
        return AugmentationPipeline()
    if name in _PAPER_TRANSFORMS:
        spatial, intensity_transforms = _PAPER_TRANSFORMS[name]
        return replace(base, spatial=spatial, intensity=intensity_transforms)
    simulate_low_resolution = partial(intensity.simulate_low_resolution, axis_count=2 if base.is_dummy_2d else 3)
    intensity_transforms = (
        IntensityTransform(intensity.add_noise, 0.1, (0, 0.1), varies_by="sample"),
        IntensityTransform(intensity.apply_gaussian_blur, 0.2, (0.5, 1), channel_probability=0.5, varies_by="axis"),
        IntensityTransform(intensity.scale_intensity, 0.15, (0.75, 1.25), is_balanced=True),
        IntensityTransform(intensity.adjust_contrast, 0.15, (0.75, 1.25), is_balanced=True),
        IntensityTransform(simulate_low_resolution, 0.25, (0.5, 1), channel_probability=0.5),
        IntensityTransform(intensity.adjust_inverted_gamma, 0.1, (0.7, 1.5), is_balanced=True),
        IntensityTransform(intensity.adjust_gamma, 0.3, (0.7, 1.5), is_balanced=True),
    )
    scaled = tuple(
        replace(transform, probability=strength * transform.probability) for transform in intensity_transforms
    )
    return replace(base, spatial=SpatialTransform(strength * 0.2, max_angle, (0.7, 1.4)), intensity=scaled)
