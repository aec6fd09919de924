"""Flags a scan whose spacing, size or intensities are far from those of a model's training data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE
from nnunet_meta.utils.filesystem import JsonDict, read_optional_json

# Just beyond nnU-Net's scale augmentation, which is 0.7 to 1.4.
GEOMETRY_TOLERANCE = 1.5
# nnU-Net records only the foreground's intensities, and other tissue may be brighter.
INTENSITY_TOLERANCE = 3
MAX_SAMPLE_COUNT = 2**14


class ChannelIntensities(NamedTuple):
    minimum: float
    percentile_99_5: float
    maximum: float


def measure_intensities(voxels: NDArray[Any]) -> list[ChannelIntensities]:
    """`voxels` has the shape (channel, z, y, x), and is not normalized."""
    measured = []
    for channel in voxels:
        # An odd stride does not resonate with the usual even row lengths.
        samples = np.sort(channel.flat[:: channel.size // MAX_SAMPLE_COUNT | 1])
        values = channel.min(), samples[int(0.995 * len(samples))], channel.max()
        measured.append(ChannelIntensities(*map(float, values)))
    return measured


def record_intensities(preprocessor: Any) -> list[ChannelIntensities]:
    """Return a list that `preprocessor.run_case` fills, as that reads the files and returns only normalized voxels."""
    intensities: list[ChannelIntensities] = []

    @wraps(run_case_npy := preprocessor.run_case_npy)
    def measure_and_run(data: NDArray[Any], *args: Any, **kwargs: Any) -> Any:
        intensities.extend(measure_intensities(data))
        return run_case_npy(data, *args, **kwargs)

    preprocessor.run_case_npy = measure_and_run
    return intensities


@dataclass(frozen=True)
class TrainingRange:
    spacings: NDArray[np.float64]
    """(case, axis), in the reader's axis order. Empty if the model has no fingerprint."""
    shapes: NDArray[np.float64]
    """The same for the box of nonzero voxels."""
    foreground_intensities: JsonDict
    """nnU-Net's statistics, by channel index."""
    channel_names: Sequence[str]

    @classmethod
    def from_fingerprint(cls, fingerprint: JsonDict, channel_names: Sequence[str]) -> Self:
        spacings, shapes = (np.array(fingerprint.get(key, ()), float) for key in ("spacings", "shapes_after_crop"))
        return cls(spacings, shapes, fingerprint.get("foreground_intensity_properties_per_channel", {}), channel_names)

    @classmethod
    def from_model(cls, files: ModelFiles) -> Self:
        """The plans repeat the fingerprint's intensities, so those are checked without that file too."""
        return cls.from_fingerprint(
            files.plans | read_optional_json(files.path / FINGERPRINT_FILE), files.channel_names
        )

    @property
    def has_geometry(self) -> bool:
        return bool(self.spacings.size)

    def list_flags(
        self, spacing: Sequence[float], shape: Sequence[int], intensities: Sequence[ChannelIntensities]
    ) -> list[str]:
        """One message for each property that is out of range. `shape` is that of the box of nonzero voxels."""
        flags = list(self._compare_geometry(np.array(spacing), np.array(shape))) if self.has_geometry else []
        for index, (name, channel) in enumerate(zip(self.channel_names, intensities, strict=False)):
            foreground = self.foreground_intensities.get(str(index))
            if foreground and _is_intensity_out_of_range(channel, foreground, is_ct=name.casefold() == "ct"):
                flags.append(
                    f"intensities of {name} {channel.minimum:.6g} to {channel.maximum:.6g} "
                    f"(training foreground: {foreground['percentile_00_5']:.6g} to {foreground['percentile_99_5']:.6g})"
                )
        return flags

    def _compare_geometry(self, spacing: NDArray[Any], shape: NDArray[Any]) -> Iterator[str]:
        axes = slice(None)
        # The thickness of a 2D image is a placeholder.
        if shape[0] == 1 or self.shapes[:, 0].max() == 1:
            axes = slice(1, None)
            yield from _compare_axes("slice count", shape[:1], self.shapes[:, :1])
        yield from _compare_axes("spacing", spacing[axes], self.spacings[:, axes])
        yield from _compare_axes("size", (spacing * shape)[axes], (self.spacings * self.shapes)[:, axes])


def _compare_axes(name: str, values: NDArray[Any], training_values: NDArray[Any]) -> Iterator[str]:
    lowest, highest = training_values.min(0), training_values.max(0)
    if (values < lowest / GEOMETRY_TOLERANCE).any() or (values > highest * GEOMETRY_TOLERANCE).any():
        texts = ("x".join(f"{value:.4g}" for value in vector[::-1]) for vector in (values, lowest, highest))
        yield "{} {} (training: {} to {})".format(name, *texts)


def _is_intensity_out_of_range(channel: ChannelIntensities, foreground: JsonDict, *, is_ct: bool) -> bool:
    if channel.maximum < foreground["percentile_00_5"] or channel.minimum > foreground["percentile_99_5"]:
        return True
    if is_ct:
        # Bone is far brighter than most foregrounds. But air and fat are negative in Hounsfield units.
        return bool(foreground["min"] < 0 <= channel.minimum)
    return bool(channel.percentile_99_5 > INTENSITY_TOLERANCE * max(foreground["max"], -foreground["min"]))
