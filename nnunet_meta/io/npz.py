"""Reads one array of an `.npz` file with libdeflate.

`np.load` decompresses with zlib, and `fuse apply` on 240x240x155 volumes takes at least 1.5 times as long with it.
"""

import struct
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import imagecodecs
import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy
from numpy.typing import NDArray

from nnunet_meta.io.errors import MAX_FILE_BYTES

# A local file header ends with the lengths of its name and of its extra field.
_ENTRY_HEADER = struct.Struct("<26x2H")
_MAX_ARRAY_HEADER_BYTES = 2**12


def read_array(path: Path, key: str) -> NDArray[Any]:
    with path.open("rb") as file, ZipFile(file) as archive:
        entry = archive.getinfo(f"{key}.npy")
        if entry.compress_type != ZIP_DEFLATED or entry.file_size > MAX_FILE_BYTES:
            return npy.read_array(archive.open(entry))
        file.seek(entry.header_offset)
        file.seek(sum(_ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))), 1)
        content = np.empty(entry.file_size, np.uint8)
        imagecodecs.deflate_decode(np.fromfile(file, np.uint8, entry.compress_size), raw=True, out=content)
    if isal_zlib.crc32(content.data) != entry.CRC:
        raise ValueError("wrong checksum")
    header = BytesIO(content[:_MAX_ARRAY_HEADER_BYTES].tobytes())
    npy.read_magic(header)
    shape, is_fortran, dtype = npy.read_array_header_1_0(header)
    return content[header.tell() :].view(dtype).reshape(shape, order="F" if is_fortran else "C")
