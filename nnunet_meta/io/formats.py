"""The table of image file suffixes, which every command uses."""

from enum import Enum, auto


class ImageFormat(Enum):
    NIFTI, NRRD, METAIMAGE, GIPL, DICOM = auto(), auto(), auto(), auto(), auto()
    PNG, BMP, JPEG, TIFF = auto(), auto(), auto(), auto()

    @property
    def is_raster(self) -> bool:
        """Raster formats store no geometry."""
        return self in (ImageFormat.PNG, ImageFormat.BMP, ImageFormat.JPEG, ImageFormat.TIFF)


FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".nii.gz", ".nii"), ImageFormat.NIFTI),
    **dict.fromkeys((".nrrd", ".nhdr"), ImageFormat.NRRD),
    **dict.fromkeys((".mha", ".mhd"), ImageFormat.METAIMAGE),
    ".gipl": ImageFormat.GIPL,
    **dict.fromkeys((".dcm", ".dicom", ".ima"), ImageFormat.DICOM),
    ".png": ImageFormat.PNG,
    **dict.fromkeys((".tif", ".tiff"), ImageFormat.TIFF),
    ".bmp": ImageFormat.BMP,
    **dict.fromkeys((".jpg", ".jpeg"), ImageFormat.JPEG),
}
# JPEG alters label values, and a DICOM file is a slice rather than a case.
MASK_SUFFIXES = tuple(
    suffix for suffix, value in FORMATS_BY_SUFFIX.items() if value not in (ImageFormat.JPEG, ImageFormat.DICOM)
)
# Written in place of the formats that are lossy, need a second file or store no direction.
SUBSTITUTE_SUFFIXES = {".jpg": ".png", ".jpeg": ".png", ".nhdr": ".nrrd", ".mhd": ".mha", ".gipl": ".mha"}
WRITABLE_SUFFIXES = tuple(suffix for suffix in MASK_SUFFIXES if suffix not in SUBSTITUTE_SUFFIXES)


def get_suffix(name: str) -> str:
    """The image suffix of a file name in lower case, or an empty string."""
    return next(filter(name.lower().endswith, FORMATS_BY_SUFFIX), "")


def get_format(name: str) -> ImageFormat | None:
    return FORMATS_BY_SUFFIX.get(get_suffix(name))


def split_format(name: str) -> tuple[str, ImageFormat | None]:
    """The file name without its image suffix, and the format of that suffix."""
    suffix = get_suffix(name)
    return name[: len(name) - len(suffix)], FORMATS_BY_SUFFIX.get(suffix)


def is_raster(name: str) -> bool:
    return (image_format := get_format(name)) is not None and image_format.is_raster
