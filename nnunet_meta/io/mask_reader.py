"""Reads the files that store named segments: 3D Slicer's `.seg.nrrd`, DICOM SEG and RTSTRUCT."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.formats import ImageFormat, get_format
from nnunet_meta.io.itk import open_itk_reader, read_itk_channels
from nnunet_meta.io.reader import may_be_dicom
from nnunet_meta.io.resampling import build_enclosing_grid
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.segments import Segment
from nnunet_meta.io.source_tree import SourceFile


def read_segments(file: SourceFile) -> list[Segment] | None:
    """Decodes no voxels. Returns None for a plain label map."""
    if may_be_dicom(file):
        # pydicom is slow to import, and most sources have no DICOM.
        from nnunet_meta.io.dicom import read_identity
        from nnunet_meta.io.dicom_segments import read_dicom_segments

        with suppress(UserError):
            if read_identity(file).modality not in ("SEG", "RTSTRUCT"):
                return None
        return read_dicom_segments(file)
    return _read_slicer_segments(file) if get_format(file.name) is ImageFormat.NRRD else None


def infer_common_grid(files: Sequence[SourceFile]) -> Scan:
    """An empty volume that contains the segments of all `files`, for use without their image."""
    grids = [read_itk_channels(file)[0] for file in files if not may_be_dicom(file)]
    if dicom_files := list(filter(may_be_dicom, files)):
        from nnunet_meta.io.dicom_segments import infer_source_grid

        grids[:0] = filter(None, [infer_source_grid(dicom_files)])
    if not grids:
        raise UserError("an RTSTRUCT stores no voxel grid. Pass one of the masks in another format")
    return build_enclosing_grid([grid for grid in grids if grid.voxels.size > 1] or grids[:1])


def _read_slicer_segments(file: SourceFile) -> list[Segment] | None:
    with open_itk_reader(file, ImageFormat.NRRD) as reader:
        fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    indices = sorted({int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_(?:ID|Name)", key))})
    read_layers = cache(partial(read_itk_channels, file))

    def read_mask(layer_index: int, value: int | None, image: Scan) -> Scan:
        layers = read_layers()
        # An empty segmentation is stored as one voxel with an arbitrary geometry.
        if layers[0].voxels.size == 1:
            return Scan(np.zeros(image.voxels.shape, np.uint8), image.grid)
        if not 0 <= layer_index < len(layers):
            raise UserError(f"{file}: a segment is in layer {layer_index}, but there are {len(layers)} layers")
        voxels = layers[layer_index].voxels
        return Scan((voxels > 0 if value is None else voxels == value).view(np.uint8), layers[0].grid)

    segments = []
    with wrap_decode_errors(file, "a segmentation of 3D Slicer"):
        for index in indices:
            keys = ("ID", "Name", "Layer", "LabelValue")
            identifier, name, layer, text = (fields.get(f"Segment{index}_{key}", "") for key in keys)
            # Older versions store neither field, and give each segment its own layer.
            value = int(text) if text else None
            layer_index = int(layer or (0 if text else index))
            segments.append(Segment(name or identifier, partial(read_mask, layer_index, value), value or index + 1))
    return segments or None
