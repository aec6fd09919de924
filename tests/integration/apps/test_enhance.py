"""`enhance` on files and directories."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.ndimage import gaussian_filter

from nnunet_meta import UserError
from nnunet_meta.apps.enhancement.super_resolution import KERNEL_SIZE, SuperResolutionNetwork
from nnunet_meta.cli import main
from nnunet_meta.commands.enhance import equalise, fuse, train, upscale
from tests.helpers.downloads import OBLIQUE, generate_noise, read_geometry, read_voxels, write_raster, write_volume
from tests.helpers.paths import require_real_data
from tests.helpers.support import hash_directory
from tests.helpers.synthetic_images import blur_halves

GEOMETRY = {"spacing": (0.9, 0.9, 3), "origin": (10, -20, 5), "direction": OBLIQUE}


@pytest.fixture(autouse=True)
def _enter_root_with_model(nnunet_root, monkeypatch):
    monkeypatch.chdir(nnunet_root)
    SuperResolutionNetwork(3, [(np.zeros((KERNEL_SIZE**2, 9), np.float32), np.zeros(9, np.float32))]).save(
        nnunet_root / "plain.json"
    )


def test_equalise_preserves_format_dtype_and_geometry(nnunet_root):
    volumes = ["a.nii.gz", "b.nii", "c.nrrd", "d.mha"]
    for name in volumes:
        write_volume(nnunet_root / "in" / name, generate_noise(name) ** 2 // 200, **GEOMETRY)
    write_raster(nnunet_root / "in/e.png", generate_noise("e", (20, 30), np.uint16) ** 2)
    write_raster(nnunet_root / "in/f.JPG", generate_noise("f", (20, 30), np.uint8), "RGB")
    write_raster(nnunet_root / "in/g.tif", generate_noise("g", (20, 30), np.float32))
    (nnunet_root / "in/notes.txt").write_text("no image")
    (nnunet_root / "out").mkdir()
    (nnunet_root / "out/mine.txt").write_text("kept")
    assert equalise("in", "out")["mean"] is None
    assert sorted(path.name for path in (nnunet_root / "out").glob("[!.]*")) == [
        *volumes,
        "e.png",
        "f.png",
        "g.tif",
        "mine.txt",
    ]
    for name in volumes:
        assert read_geometry(f"out/{name}") == pytest.approx(read_geometry(f"in/{name}"), abs=1e-5)
        assert read_voxels(f"out/{name}").dtype == np.int16
        assert (read_voxels(f"out/{name}") != read_voxels(f"in/{name}")).any()
    assert [Image.open(f"out/{name}").mode for name in ("e.png", "f.png", "g.tif")] == ["I;16", "L", "F"]


@pytest.mark.parametrize("spacing", [(0.9, 0.9, 3), (3, 0.9, 0.9)])
def test_upscale_preserves_physical_positions(nnunet_root, spacing):
    spot = np.zeros((24, 26, 28), np.float32)
    spot[10, 12, 15] = 1000
    write_volume(nnunet_root / "in.nii.gz", gaussian_filter(spot, 2), **(GEOMETRY | {"spacing": spacing}))
    upscale("in.nii.gz", "out.nrrd", model="plain.json")
    before, after = sitk.ReadImage("in.nii.gz"), sitk.ReadImage("out.nrrd")
    assert after.GetSpacing() == pytest.approx([size if size == 3 else 0.3 for size in spacing])
    weights = read_voxels("out.nrrd").T
    centroid = [np.average(index, weights=weights) for index in np.indices(weights.shape)]
    expected = before.TransformIndexToPhysicalPoint((15, 12, 10))
    assert after.TransformContinuousIndexToPhysicalPoint(centroid) == pytest.approx(expected, abs=1e-3)


def test_fuse_matches_directories_by_name_and_scores_them(nnunet_root, capsys):
    for name in ("a.nii.gz", "b.nii.gz"):
        sharp = generate_noise(name, (3, 36, 48))
        for directory, voxels in zip(("sharp", "left", "right"), (sharp, *blur_halves(sharp)), strict=True):
            write_volume(nnunet_root / directory / name, voxels, **GEOMETRY)
    main(["enhance", "fuse", "-i", "left", "right", "-o", "deep/out", "-r", "sharp", "--json"])
    mean = json.loads(capsys.readouterr().out)["mean"]
    assert mean["result"]["mse"] < mean["average"]["mse"] / 2
    assert read_geometry("deep/out/b.nii.gz") == read_geometry("sharp/b.nii.gz")
    main(["enhance", "fuse", "-i", "sharp", "sharp", "-o", "deep/out", "-r", "sharp", "--overwrite"])
    assert capsys.readouterr().out.splitlines()[3].split() == ["result", "inf", "1.0000", "1.0000", "0"]


def test_upscale_and_fuse_beat_baselines_on_held_out_real_patient(nnunet_root):
    root = require_real_data("ms-lesions")
    train(root / "19/pre/T1.nii.gz", "model.json", epochs=1)
    scan = sitk.ReadImage(root / "7/pre/T1.nii.gz")[:, :, 80:90]
    sitk.WriteImage(scan, "sharp.nii.gz")
    sitk.WriteImage(sitk.BinShrink(scan, (2, 2, 1)), "coarse.nii.gz")
    mean = upscale("coarse.nii.gz", "fine.nii.gz", model="model.json", reference="sharp.nii.gz")["mean"]
    assert mean["result"]["psnr"] > mean["bicubic"]["psnr"] + 0.5
    for name, voxels in zip("ab", blur_halves(read_voxels("sharp.nii.gz")), strict=True):
        write_volume(nnunet_root / f"{name}.nii", voxels)
    write_volume(nnunet_root / "sharp.nii", read_voxels("sharp.nii.gz"))
    mean = fuse(["a.nii", "b.nii"], "fused.nii", reference="sharp.nii")["mean"]
    assert mean["result"]["psnr"] > mean["average"]["psnr"] + 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fuse -i a.nii moved.nii -o o.nii", "moved.nii is not on the grid of a.nii: it has origin"),
        ("fuse -i a.nii small.nii -o o.nii", "small.nii is not on the grid of a.nii: it has size"),
        ("fuse -i one two -o out", "two/b.nii is not on the grid of one/b.nii: it has spacing"),
        ("fuse -i one . -o out", "one lacks colour, moved"),
        ("fuse -i a.nii -o o.nii", "two or more"),
        ("fuse -i a.nii one -o o.nii", "mixes files and directories"),
        ("equalise -i a.nii -o moved.nii", "moved.nii, which .* did not write"),
        ("equalise -i one -o one --overwrite", "is the input"),
        ("equalise -i one -o o.nii", "must be directories too"),
        ("equalise -i a.nii -o o.png", "cannot hold a.nii"),
        ("equalise -i none.nii -o o.nii", "does not exist"),
        ("equalise -i plain.json -o o.nii", "no image"),
        ("equalise -i truncated.nii -o o.nii", "truncated.nii: damaged"),
        ("equalise -i nan.nii -o o.nii", "NaN"),
        ("equalise -i colour.png -o o.png", "3 colours"),
        ("upscale -i a.nii -o o.nii -m plain.json -r a.nii", "not on the grid of the result for a.nii"),
        ("upscale -i a.nii -o o.nii -m other.json", "not a model of 'enhance train'"),
        ("upscale -i a.nii -o o.nii -m plain.json --threshold nan", "--threshold"),
        ("train -i small.nii -o m.json", "Add scans"),
        ("train -i a.nii -o m.json --scale 5", "Choose from: 2, 3, 4"),
    ],
)
def test_enhance_rejects_invalid_input_without_writing(nnunet_root, line, message):
    for name in ("a", "one/a", "one/b", "two/a"):
        write_volume(nnunet_root / f"{name}.nii", generate_noise(name))
    write_volume(nnunet_root / "two/b.nii", generate_noise(0), spacing=(1, 1, 2))
    write_volume(nnunet_root / "moved.nii", generate_noise(0), origin=(0, 0, 1))
    write_volume(nnunet_root / "small.nii", generate_noise(0, (9, 9, 9)))
    write_volume(nnunet_root / "nan.nii", generate_noise(0) * np.nan)
    write_raster(nnunet_root / "colour.png", generate_noise(0, (9, 9, 3), np.uint8))
    (nnunet_root / "truncated.nii").write_bytes((nnunet_root / "a.nii").read_bytes()[:500])
    (nnunet_root / "other.json").write_text('{"format": 1}')
    before = hash_directory(nnunet_root), set(nnunet_root.iterdir())
    with pytest.raises(UserError, match=message):
        main(["enhance", *line.split()])
    assert (hash_directory(nnunet_root), set(nnunet_root.iterdir())) == before
