import json
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from nnunet_meta import UserError
from nnunet_meta.data.source import read_scan
from nnunet_meta.io import errors
from nnunet_meta.io.masks import COLOR_OFFSET, remove_antialiasing
from nnunet_meta.io.reader import read_image
from nnunet_meta.io.scan import Scan, align_scan
from nnunet_meta.io.source_tree import SourceTree
from tests.helpers.downloads import generate_noise, write_raster

STACK = generate_noise(0, (6, 20, 24), np.uint8)
BOX = np.pad(np.ones((8, 10), np.uint8), [(4, 8), (5, 9)])
RED, BLUE = COLOR_OFFSET + 0xFF0000, COLOR_OFFSET + 0x0000FF


def read_channels(path, **options):
    return np.stack([scan.voxels for scan in read_image(path, **options)])


def read_with_exif(path, pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    write_raster(path, pixels, exif=exif)
    return read_scan(path)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("outside", "inside", "expected"),
    [
        ((255, 255, 255, 0), (255, 255, 255, 255), 255),
        ((0, 0, 0, 0), (0, 0, 0, 2), 2),
        ((255, 255, 255, 0), (0, 0, 0, 255), 255),
        ((255, 255, 255, 0), (255, 0, 0, 100), RED),
        ((0, 0, 0, 255), (255, 255, 255, 0), 255),
        ((0, 0, 0, 255), (3, 3, 3, 255), 3),
        ((0, 0, 0, 0), (3, 3, 3, 0), 3),
        ((255, 255, 255, 0), (255, 255, 255, 0), 0),
        ((255, 0), (255, 255), 255),
    ],
)
def test_mask_with_alpha_channel(tmp_path, suffix, outside, inside, expected):
    write_raster(path := tmp_path / f"mask{suffix}", np.array([outside, inside], np.uint8)[BOX])
    assert np.array_equal(read_scan(path).voxels, BOX.astype(int) * expected)


def test_mask_with_transparent_palette_entry(tmp_path):
    image = Image.fromarray(BOX)
    image.putpalette([255, 255, 255, 255, 0, 0])
    image.save(tmp_path / "mask.png", transparency=0)
    assert np.array_equal(read_scan(tmp_path / "mask.png").voxels, BOX.astype(int) * RED)


@pytest.mark.parametrize("method", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS, Image.Resampling.BOX])
def test_antialiased_edges_are_thresholded(method):
    pixels = np.asarray(Image.fromarray(BOX.repeat(7, 0).repeat(7, 1) * 255).resize((53, 47), method))
    assert np.array_equal(remove_antialiasing(Scan(pixels), [255]).voxels, (pixels >= 128) * 255)


def test_antialiased_colors_become_the_adjacent_label(tmp_path):
    labels = np.hstack([BOX, 2 * BOX]).repeat(7, 0).repeat(7, 1)
    image = Image.fromarray(np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255)], np.uint8)[labels])
    (resized := image.resize((101, 47), Image.Resampling.BILINEAR)).save(tmp_path / "mask.png")
    expected = (np.asarray(resized) >= 128) @ [RED, 0, BLUE]
    assert np.array_equal(remove_antialiasing(read_scan(tmp_path / "mask.png"), [RED, BLUE]).voxels, expected)


@pytest.mark.parametrize(
    "pixels",
    [
        np.hstack([BOX * 255, BOX * 128, BOX * 64]),
        np.maximum(BOX * 255, np.roll(BOX, 1, 0) * 128),
        np.append(STACK[0], np.full((1, 24), 255, np.uint8), 0),
    ],
    ids=["gray labels", "thin gray label", "image"],
)
def test_gray_labels_are_not_taken_for_antialiasing(pixels):
    assert np.array_equal(remove_antialiasing(Scan(pixels), [255]).voxels, pixels)


@pytest.mark.parametrize(("sample_count", "channel_count"), [(2, 1), (3, 3), (4, 3)])
def test_png_keeps_16_bit_color(tmp_path, sample_count, channel_count):
    samples = np.random.default_rng(0).integers(2**16, size=(20, 24, sample_count), dtype=np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    assert np.array_equal(read_channels(tmp_path / "a.png"), np.moveaxis(samples, -1, 0)[:channel_count])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation):
    scan = read_with_exif(tmp_path / "a.png", STACK[0], orientation)
    assert np.array_equal(scan.voxels, ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))


@pytest.mark.parametrize("orientations", [(5, 1), (6, 1), (7, 1), (8, 1), (1, 6), (3, 8)])
def test_mask_on_stored_pixels_follows_exif_orientation_of_image(tmp_path, orientations):
    image, mask = (read_with_exif(tmp_path / "a.png", STACK[0], orientation) for orientation in orientations)
    assert np.array_equal(align_scan(image, mask, "the mask").voxels, image.voxels)


def test_tiff_stack_written_page_by_page(tmp_path, monkeypatch):
    for page in STACK:
        tifffile.imwrite(path := tmp_path / "a.tif", page, append=True)
    tifffile.imwrite(path, STACK[0, ::4, ::4], append=True)
    assert np.array_equal(read_scan(path).voxels, STACK)
    monkeypatch.setattr(errors, "MAX_IMAGE_VOXELS", STACK.size - 1)
    with pytest.raises(UserError, match="over the limit"):
        read_scan(path)


def test_tiff_with_unrelated_images_is_rejected(tmp_path):
    for part in (STACK[0], STACK[1, 1:]):
        tifffile.imwrite(tmp_path / "a.tif", part, append=True)
    with pytest.raises(UserError, match="2 images that are not slices of one stack"):
        read_scan(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        ((20, 24, 2), 2, {"photometric": "minisblack", "planarconfig": "contig"}),
        ((20, 24, 4), 2, {"photometric": "rgb"}),
        ((7, 20, 24), 0, {"photometric": "minisblack", "planarconfig": "separate"}),
        ((6, 3, 20, 24), 1, {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        ((7, 6, 20, 24), 0, {"ome": True, "metadata": {"axes": "TZYX"}}),
        ((2, 6, 20, 24), 0, {}),
    ],
)
def test_tiff_keeps_every_data_channel(tmp_path, shape, axis, options):
    tifffile.imwrite(tmp_path / "a.tif", data := generate_noise(0, shape, np.uint16), **options)
    assert np.array_equal(read_channels(tmp_path / "a.tif", color="grey"), np.moveaxis(data, axis, 0))


OME_SIZES = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm", "PhysicalSizeZ": 2}


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (STACK, {"imagej": True, "resolution": (5, 4), "metadata": {"unit": "mm", "spacing": 2}}, (0.2, 0.25, 2)),
        (STACK, {"imagej": True, "resolution": (5, 4), "metadata": {"unit": r"\u00B5m"}}, (2e-4, 2.5e-4, 1e-3)),
        (STACK, {"ome": True, "metadata": OME_SIZES}, (5e-4, 2.5e-4, 2e-3)),
        (STACK, {"ome": True, "metadata": {}}, None),
        (STACK[0], {"resolution": (20, 40), "resolutionunit": "centimeter"}, (0.5, 0.25)),
        (STACK[0], {"resolution": (28.35, 28.35), "resolutionunit": "centimeter"}, None),
        (STACK[0], {"resolution": (300, 300)}, None),
    ],
)
def test_tiff_spacing_from_header(tmp_path, data, options, expected):
    if "metadata" in options:
        options["metadata"] = options["metadata"] | {"axes": "ZYX"}
    tifffile.imwrite(tmp_path / "a.tif", data, **options)
    assert read_scan(tmp_path / "a.tif").raster_spacing == pytest.approx(expected)


def test_tiff_spacing_from_sidecar_in_archive(tmp_path):
    (source := tmp_path / "source").mkdir()
    tifffile.imwrite(source / "a_0000.tif", STACK)
    (source / "a_0000.json").write_text(json.dumps({"shapes": []}))
    (source / "a.json").write_text(json.dumps({"spacing": [2, 0.25, 0.5]}), "utf-8-sig")
    *_, file = SourceTree(tmp_path / shutil.make_archive(source, "zip", source)).iterate_files()
    assert read_image([file])[0].geometry.spacing == (0.5, 0.25, 2)
    (source / "a.json").write_text(json.dumps({"spacing": [2, 0, 1]}))
    with pytest.raises(UserError, match=r"a\.json needs a 'spacing'"):
        read_scan(source / "a_0000.tif")
