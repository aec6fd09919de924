"""A contact sheet of a few cases with their mask contours, to check that images and masks align."""

import colorsys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nnunet_meta.data.source import Case, Source
from nnunet_meta.io.geometry import Voxels

PREVIEW_FILE = "nnunet_meta_preview.png"
MAX_TILE_COUNT = 6
_MIN_COLUMN_COUNT, _MAX_COLUMN_COUNT, _TILE_PIXELS, _CAPTION_PIXELS = 3, 8, 256, 20
_AIR_HU = -1024
_LABEL_COLORS = ((230, 159, 0), (86, 180, 233), (0, 200, 130), (240, 228, 66), (204, 121, 167))


class PreviewTile(NamedTuple):
    name: str
    images: list[tuple[str, Image.Image]]  # with their channel's name
    has_foreground: bool


def draw_tile(case: Case, channel_names: Sequence[str]) -> PreviewTile:
    """Each channel, or RGB triple, on the slice with the most foreground."""
    first = case.channels[0]
    mask = case.mask.voxels if case.mask else np.broadcast_to(np.uint8(0), first.voxels.shape)
    planes = [channel.voxels for channel in case.channels]
    if mask.ndim == 3:
        areas = [np.count_nonzero(plane) for plane in mask]
        index = int(np.argmax(areas)) if any(areas) else len(areas) // 2
        mask, planes = mask[index], [plane[index] for plane in planes]

    extent = np.multiply(mask.shape, first.geometry.spacing[1::-1])
    sizes = np.maximum(extent * _TILE_PIXELS / extent.max(), 1).astype(int)
    indices = [(2 * np.arange(size) + 1) * length // (2 * size) for size, length in zip(sizes, mask.shape, strict=True)]
    grid = np.ix_(*indices)
    labels = mask[grid].astype(int)
    padded = np.pad(labels, 1)
    neighbors = np.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
    is_edge = (labels > 0) & (neighbors != labels).any(axis=0)
    edge_labels, edge_indices = np.unique(labels[is_edge], return_inverse=True)
    edge_colors = np.reshape([get_label_color(label) for label in edge_labels], (-1, 3))[edge_indices]
    images, start = [], 0
    while start < len(planes):
        count = 3 if [name[-1:] for name in channel_names[start : start + 3]] == ["R", "G", "B"] else 1
        values = np.stack([plane[grid] for plane in planes[start : start + count]], axis=-1)
        pixels = _apply_window(values).repeat(3 // count, axis=-1)
        pixels[is_edge] = edge_colors
        images.append((channel_names[start] + "GB" * (count == 3), Image.fromarray(pixels)))
        start += count
    return PreviewTile(case.name, images, bool(is_edge.any()))


def save_preview(tiles: Sequence[PreviewTile], source: Source, path: Path) -> None:
    """A case with several channels starts a row. The legend is below the cases."""
    selected = sorted(tiles, key=lambda tile: not tile.has_foreground)[:MAX_TILE_COUNT]
    image_count = len(selected[0].images)
    column_count = _MIN_COLUMN_COUNT if image_count == 1 else min(image_count, _MAX_COLUMN_COUNT)
    stride = 1 if image_count == 1 else -(-image_count // column_count) * column_count
    height = _TILE_PIXELS + _CAPTION_PIXELS
    legend_top = -(-len(selected) * stride // column_count) * height
    legend = _list_label_names(source) if selected[0].has_foreground else {}
    size = column_count * _TILE_PIXELS, legend_top + -(-len(legend) // column_count) * _CAPTION_PIXELS
    sheet = Image.new("RGB", size)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for case_index, tile in enumerate(selected):
        for index, (channel_name, image) in enumerate(tile.images, case_index * stride):
            left, top = index % column_count * _TILE_PIXELS, index // column_count * height
            sheet.paste(image, (left, top + _CAPTION_PIXELS))
            draw.text((left + 4, top + 3), f"{tile.name[-22:]}: {channel_name[-12:]}", font=font)
    for index, (label, name) in enumerate(legend.items()):
        left, top = index % column_count * _TILE_PIXELS, legend_top + index // column_count * _CAPTION_PIXELS
        draw.rectangle((left + 4, top + 4, left + 16, top + 16), fill=get_label_color(label))
        draw.text((left + 22, top + 3), f"{label}: {name[:28]}", font=font)
    sheet.save(path, compress_level=1)


def get_label_color(label: int) -> tuple[int, ...]:
    if label <= len(_LABEL_COLORS):
        return _LABEL_COLORS[label - 1]
    # Steps of the golden ratio keep successive hues apart.
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.8, 1))


def _list_label_names(source: Source) -> dict[int, str]:
    """The n-th region is written as n."""
    foreground = [(name, value) for name, value in source.labels.items() if value != 0]
    return {value if isinstance(value, int) else index: name for index, (name, value) in enumerate(foreground, 1)}


def _apply_window(values: Voxels) -> Voxels:
    # A CT's padding value is far below air, and would take most of the display range.
    levels = np.maximum(values.astype(np.float32), _AIR_HU)
    ordered = np.sort(levels, axis=None)
    low, high = ordered[ordered.size // 200], ordered[-1 - ordered.size // 200]
    return (np.clip((levels - low) / ((high - low) or 1), 0, 1) * 255).astype(np.uint8)
