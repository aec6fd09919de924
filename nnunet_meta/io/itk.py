"""The formats that SimpleITK decodes: NRRD, MetaImage, GIPL and single DICOM files."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import SimpleITK as sitk

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import check_voxel_count, wrap_decode_errors
from nnunet_meta.io.formats import ImageFormat, get_format
from nnunet_meta.io.geometry import Geometry, Voxels, has_orthogonal_axes
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.utils.memory import check_memory

# SimpleITK does not recognize these formats by an upper-case suffix.
_IMAGE_IO_NAMES: dict[ImageFormat | None, str] = {
    ImageFormat.NRRD: "NrrdImageIO",
    ImageFormat.METAIMAGE: "MetaImageIO",
    ImageFormat.DICOM: "GDCMImageIO",
}


@contextmanager
def open_itk_reader(file: SourceFile, image_format: ImageFormat | None) -> Iterator[sitk.ImageFileReader]:
    """A reader that has read the header."""
    with wrap_decode_errors(file, "an image"), file.open_as_path() as path:
        reader = sitk.ImageFileReader()
        reader.SetImageIO(_IMAGE_IO_NAMES.get(image_format, ""))
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        check_voxel_count(file, [*reader.GetSize(), reader.GetNumberOfComponents()])
        yield reader


def read_itk_channels(file: SourceFile, decode_voxels: Callable[[], Voxels] | None = None) -> list[Scan]:
    """With `decode_voxels`, SimpleITK reads only the geometry."""
    with open_itk_reader(file, image_format := get_format(file.name)) as reader:
        # At least one byte a voxel in the image, and one in its array.
        check_memory(2 * math.prod(reader.GetSize()))
        geometry = Geometry(reader.GetSpacing(), reader.GetOrigin(), reader.GetDirection())
        image = geometry.apply_to_image(sitk.GetImageFromArray(decode_voxels())) if decode_voxels else reader.Execute()
    if image_format is ImageFormat.DICOM and image.GetDepth() == 1:
        image = image[:, :, 0]
    if image.GetDimension() == 4:
        channels = [image[:, :, :, index] for index in range(image.GetSize()[3])]
    elif (component_count := image.GetNumberOfComponentsPerPixel()) > 1:
        channels = [sitk.VectorIndexSelectionCast(image, index) for index in range(component_count)]
    else:
        channels = [image]
    axes = np.reshape(channels[0].GetDirection(), (channels[0].GetDimension(), -1))
    if not has_orthogonal_axes(axes):
        raise UserError(f"{file}: the axes are sheared, which nnU-Net cannot read from NIfTI")
    return [Scan.from_image(channel) for channel in channels]
