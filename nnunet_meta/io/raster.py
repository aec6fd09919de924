"""Reads PNG, BMP, JPEG and TIFF files. They have no origin and no direction."""

from contextlib import suppress
from io import BytesIO
from typing import IO, Literal, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.formats import ImageFormat, get_format
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.masks import COLOR_OFFSET
from nnunet_meta.io.orientation import transpose_exif
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceFile

# Conversion records store these values.
type ColorMode = Literal["grey", "rgb"]

# Pillow warns of a decompression bomb from 89 million pixels.
MAX_RASTER_PIXELS = 80_000_000
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_PNG_SIGNATURE, _PNG_BIT_DEPTH_OFFSET = b"\x89PNG", 24
_MAX_MASK_COLORS = 256


class _Raster(NamedTuple):
    samples: Voxels  # channels last, without alpha
    alpha: Voxels | None
    is_color: bool = True
    spacing: tuple[float, ...] | None = None
    exif_orientation: int = 1

    def build_scan(self, voxels: Voxels) -> Scan:
        displayed = transpose_exif(voxels, self.exif_orientation)
        return Scan(displayed, raster_spacing=self.spacing, exif_orientation=self.exif_orientation)


def read_raster(file: SourceFile, color: ColorMode | None, *, apply_exif: bool) -> list[Scan]:
    """One scan per channel. Transparency is ignored."""
    raster = _decode_raster(file, is_mask=False, apply_exif=apply_exif)
    samples = raster.samples
    if color == "grey" and raster.is_color and samples.shape[-1] == 3:
        luminance = samples @ _LUMINANCE_WEIGHTS
        samples = (luminance if samples.dtype.kind == "f" else luminance.round()).astype(samples.dtype)[..., None]
    channels = list(map(raster.build_scan, np.moveaxis(samples, -1, 0)))
    return channels * 3 if color == "rgb" and len(channels) == 1 else channels


def read_raster_mask(file: SourceFile, *, apply_exif: bool) -> Scan:
    raster = _decode_raster(file, is_mask=True, apply_exif=apply_exif)
    samples = raster.samples
    values = samples[..., 0]
    if samples.shape[-1] not in (1, 3):
        raise UserError(f"{file}: a mask must have one channel or RGB; got {samples.shape[-1]} channels")
    if samples.shape[-1] == 3 and not (is_gray := (values == samples[..., 1]) & (values == samples[..., 2])).all():
        if samples.dtype not in (np.uint8, np.uint16):
            raise UserError(f"{file}: a mask in color must have 8 or 16 bits per channel; got {samples.dtype}")
        colors = samples >> 8 * (samples.itemsize - 1)
        values = np.where(is_gray, colors[..., 0], COLOR_OFFSET + colors @ np.array([2**16, 2**8, 1], np.int32))
    return raster.build_scan(np.ascontiguousarray(_apply_alpha(values, raster.alpha)))


def _apply_alpha(values: Voxels, alpha: Voxels | None) -> Voxels:
    """Transparent pixels are background. The labels are the alpha values where the colors distinguish nothing."""
    if alpha is None or not alpha.any():
        # An empty mask has the color in which the others are drawn.
        return values if alpha is None or np.ptp(values) else alpha
    if not np.ptp(alpha):
        return values
    if not np.ptp(values):
        return alpha
    is_visible = alpha > alpha.max() // 2
    # Some overlays are transparent over the structure, or merely translucent, on an opaque black background.
    border = np.concatenate([is_visible[..., [0, -1], :].ravel(), is_visible[..., [0, -1]].ravel()])
    if alpha.min() > 0 or (border.mean() > 0.5 and not values[is_visible].any()):
        return values
    colors = np.unique(values[is_visible])
    if not colors.any() or len(colors) > _MAX_MASK_COLORS:
        return alpha
    # Blended pixels have a lower alpha than the maximum of their own color, which may be translucent.
    _, color_indices = np.unique(values, return_inverse=True)
    opacities = np.zeros(color_indices.max() + 1, alpha.dtype)
    np.maximum.at(opacities, color_indices, alpha)
    return np.where(alpha > opacities[color_indices] // 2, values, 0)


def is_color_raster(file: SourceFile) -> bool:
    """Reads only the header. False for a damaged file, which is reported when its case is loaded."""
    with suppress(UserError), wrap_decode_errors(file, "an image"), file.open() as stream:
        if get_format(file.name) is ImageFormat.TIFF:
            import tifffile

            return bool(tifffile.TiffFile(stream, name=file.name).pages.first.samplesperpixel >= 3)
        return not _is_grayscale(_open_image(file, stream))
    return False


def _decode_raster(file: SourceFile, *, is_mask: bool, apply_exif: bool) -> _Raster:
    content = file.read_bytes()
    with wrap_decode_errors(file, "an image"):
        if get_format(file.name) is ImageFormat.TIFF:
            # tifffile is slow to import, and most sources have no TIFF.
            from nnunet_meta.io.tiff import decode_tiff

            return _Raster(*decode_tiff(file, content, is_mask=is_mask))
        image = _open_image(file, BytesIO(content))
        # Pillow reads 16-bit color as 8 bits.
        if content.startswith(_PNG_SIGNATURE) and content[_PNG_BIT_DEPTH_OFFSET] == 16 and image.mode != "I;16":
            samples = imagecodecs.png_decode(content)
        else:
            samples = np.atleast_3d(np.asarray(_convert_mode(image, is_mask=is_mask)))
        orientation = image.getexif().get(ExifTags.Base.Orientation) if apply_exif else None
    samples, alpha = (samples[..., :-1], samples[..., -1]) if samples.shape[-1] in (2, 4) else (samples, None)
    return _Raster(samples, alpha, exif_orientation=int(orientation or 1) if orientation in range(1, 9) else 1)


def _convert_mode(image: Image.Image, *, is_mask: bool) -> Image.Image:
    """To gray levels or RGB, with any alpha of a mask, or to a mask's palette indices."""
    # Labeling tools store labels as indices into a palette whose first entry is black.
    if is_mask and image.mode == "P" and not _is_grayscale(image) and not _get_palette(image)[0].any():
        return image
    has_alpha = is_mask and image.has_transparency_data and image.mode != "I;16"
    if not has_alpha and image.mode in ("L", "I", "I;16", "F", "RGB"):
        return image
    if not has_alpha:
        image.info.pop("transparency", None)
    return image.convert(("L" if _is_grayscale(image) else "RGB") + "A" * has_alpha)


def _open_image(file: SourceFile, stream: IO[bytes]) -> Image.Image:
    with suppress(Image.DecompressionBombError):
        image = Image.open(stream, formats=("PNG", "BMP", "JPEG"))
        if image.width * image.height <= MAX_RASTER_PIXELS:
            return image
    raise UserError(f"{file}: size is over the limit of {MAX_RASTER_PIXELS:,} pixels")


def _get_palette(image: Image.Image) -> Voxels:
    return np.reshape(image.getpalette() or [0, 0, 0], (-1, 3))


def _is_grayscale(image: Image.Image) -> bool:
    return not np.ptp(_get_palette(image), axis=1).any() if image.mode == "P" else Image.getmodebase(image.mode) == "L"
