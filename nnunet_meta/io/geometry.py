"""An image's voxel array and geometry, in SimpleITK's conventions."""

from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

type Voxels = NDArray[Any]

# The largest cosine between two axes that counts as a rounding error: about 0.6 degrees.
MAX_SKEW = 0.01


class Geometry(NamedTuple):
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def from_image(cls, image: sitk.Image) -> Geometry:
        return cls(image.GetSpacing(), image.GetOrigin(), image.GetDirection())

    def apply_to_image(self, image: sitk.Image) -> sitk.Image:
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image


def has_orthogonal_axes(direction: Voxels) -> bool:
    return np.allclose(direction.T @ direction, np.eye(len(direction)), rtol=0, atol=MAX_SKEW)
