"""The header fields that decoding needs. Without NiBabel's imports, a small `evaluate` is 1.2 times as fast."""

from typing import Any, cast

import numpy as np

# The format and byte offset of each field in NIfTI-1, and in NIfTI-2.
_FIELDS: dict[str, tuple[tuple[str, int], ...]] = {
    "magic": (("S4", 344), ("S4", 4)),
    "dim": (("8i2", 40), ("8i8", 16)),
    "datatype": (("i2", 70), ("i2", 12)),
    "pixdim": (("8f4", 76), ("8f8", 104)),
    "vox_offset": (("f4", 108), ("i8", 168)),
    "scl_slope": (("f4", 112), ("f8", 176)),
    "scl_inter": (("f4", 116), ("f8", 184)),
    "xyzt_units": (("u1", 123), ("i4", 500)),
    "qform_code": (("i2", 252), ("i4", 344)),
    "sform_code": (("i2", 254), ("i4", 348)),
    "qform": (("6f4", 256), ("6f8", 352)),
    "sform": (("12f4", 280), ("12f8", 400)),
}
_LAYOUTS = [np.dtype(cast(Any, {name: versions[index] for name, versions in _FIELDS.items()})) for index in (0, 1)]
_REAL_DATATYPES = {
    2: "u1",
    4: "i2",
    8: "i4",
    16: "f4",
    64: "f8",
    256: "i1",
    512: "u2",
    768: "u4",
    1024: "i8",
    1280: "u8",
}


def parse_header(content: bytes, *, is_nifti2: bool) -> Any:
    """A structured scalar in the file's byte order, which is the one that gives a valid dimension count."""
    layout = _LAYOUTS[is_nifti2]
    content = content.ljust(layout.itemsize)
    header = np.frombuffer(content, layout, 1)[0]
    return header if 1 <= header["dim"][0] <= 7 else np.frombuffer(content, layout.newbyteorder(), 1)[0]


def get_voxel_dtype(header: Any) -> np.dtype[Any] | None:
    """None unless the voxels are real numbers of up to 64 bits."""
    code = _REAL_DATATYPES.get(int(header["datatype"]))
    return np.dtype(code).newbyteorder(header.dtype["datatype"].byteorder) if code else None
