"""Generated near copies of an image, as an export or a second download makes them."""

import io

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter, zoom


def to_uint8(image):
    low, high = float(image.min()), float(image.max())
    return np.rint((image - low) / (high - low) * 255).astype(np.uint8)


def map_slices(transform, image):
    image = to_uint8(image)
    slices = [np.asarray(transform(Image.fromarray(plane))) for plane in image.reshape(-1, *image.shape[-2:])]
    return np.reshape(slices, image.shape)


def crop_image(image, rng, max_fraction=0.1):
    margins = [np.rint(rng.uniform(0, max_fraction, 2) * length).astype(int) for length in image.shape]
    return image[tuple(slice(start, -end or None) for start, end in margins)]


def resize_image(image, rng):
    return zoom(image.astype(np.float32), rng.uniform(0.6, 1.5), order=1, grid_mode=True, mode="nearest")


def rescale_intensity(image, rng):
    return (to_uint8(image) / 255) ** rng.uniform(0.7, 1.4) * rng.uniform(10, 4000) - 100


def compress_jpeg(image, rng):
    quality = int(rng.integers(50, 90))

    def compress_slice(plane):
        plane.save(buffer := io.BytesIO(), "jpeg", quality=quality)
        return Image.open(buffer)

    return map_slices(compress_slice, image)


def annotate_image(image, rng):
    """A line of text, and two calipers with a dotted line between them."""
    size = np.array(image.shape[:-3:-1])
    text_position, ends = rng.uniform(0, (0.5, 0.9)) * size, rng.uniform(0.2, 0.8, (2, 2)) * size

    def annotate_slice(plane):
        draw = ImageDraw.Draw(plane)
        draw.text(tuple(text_position), "LT 2.41 cm", fill=255, font_size=max(4, size[1] // 14))
        draw.point([tuple(point) for point in np.linspace(*ends, 12)], fill=255)
        for end in ends:
            for arm in np.eye(2) * size[1] / 40:
                draw.line([tuple(end - arm), tuple(end + arm)], fill=255)
        return plane

    return map_slices(annotate_slice, image)


def reorder_axes(image, rng):
    return np.flip(image.transpose(rng.permutation(image.ndim)), rng.integers(image.ndim))


def add_speckle(image, rng):
    return to_uint8(image) * rng.normal(1, 0.1, image.shape).clip(0)


def combine_edits(image, rng):
    for edit in (crop_image, resize_image, annotate_image, compress_jpeg):
        image = edit(image, rng)
    return image


EDITS = {
    "crop 10%": crop_image,
    "crop 20%": lambda image, rng: crop_image(image, rng, 0.2),
    "size": resize_image,
    "intensity": rescale_intensity,
    "JPEG": compress_jpeg,
    "annotation": annotate_image,
    "axis order": reorder_axes,
    "noise": add_speckle,
    "combined": combine_edits,
}


def generate_image(seed, shape=(96, 80)):
    noise = np.random.default_rng(seed).normal(size=shape)
    image = sum(sigma ** (len(shape) / 2) * gaussian_filter(noise, sigma) for sigma in (1, 2, 4))
    return (100 + 20 * image / image.std()).astype(np.float32)
