"""Quality of super-resolution and fusion on real scans of held-out patients, and the docs' figure.

    python -m benchmarks apps.enhancement_quality DATASET MS_LESIONS [--figure docs/enhance.png]

DATASET is the raw directory that `convert fbts` wrote. The network trains on its imagesTr.
"""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.ndimage import zoom

from benchmarks.common.harness import Harness, time_call
from nnunet_meta.apps.enhancement.equalization import equalize_histogram
from nnunet_meta.apps.enhancement.fusion import fuse_stacks
from nnunet_meta.apps.enhancement.images import read_image
from nnunet_meta.apps.enhancement.metrics import compute_quality_metrics
from nnunet_meta.apps.enhancement.slices import to_slices
from nnunet_meta.apps.enhancement.super_resolution import SuperResolutionNetwork, upscale_slices
from nnunet_meta.apps.enhancement.training import downsample_by_averaging, downsample_by_truncation
from nnunet_meta.commands.enhance import train
from nnunet_meta.data.patients import PATIENTS_FILE
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.synthetic_images import blur_halves


def restore_slices(slices, network):
    """Return each method's result, by degradation. The first method is this package's."""
    results = {}
    for name, downsample in (("averaged", downsample_by_averaging), ("band-limited", downsample_by_truncation)):
        coarse = np.array([downsample(plane, 2) for plane in slices]).clip(slices.min())
        spline = np.array([zoom(plane, 2, order=3, mode="reflect", grid_mode=True) for plane in coarse])
        methods = {"network": upscale_slices(coarse, 2, network), "bicubic": upscale_slices(coarse, 2)}
        results[name] = methods | {"spline": spline.clip(slices.min())}
    halves = blur_halves(slices)
    return results | {"blurred": {"fusion": fuse_stacks(halves), "average": np.mean(halves, axis=0)}}


def score_scan(path, network):
    slices = to_slices(read_image(path)).astype(np.float32)
    # Every fourth slice of a volume's middle half.
    slices = slices[len(slices) // 4 : len(slices) - len(slices) // 4 : 4]
    scores = {
        degradation: {name: list(compute_quality_metrics(result, slices).values()) for name, result in methods.items()}
        for degradation, methods in restore_slices(slices, network).items()
    }
    return {"scores": scores}


def print_scores(title, rows):
    rows_by_patient = defaultdict(list)
    for row in rows:
        rows_by_patient[row["patient"]].append(row["scores"])
    print(f"{title}: {len(rows)} scans of {len(rows_by_patient)} patients. PSNR, SSIM, UQI, MSE, minimum PSNR deficit")
    for degradation, methods in rows[0]["scores"].items():
        psnr = {name: np.array([row["scores"][degradation][name][0] for row in rows]) for name in methods}
        for name in methods:
            by_patient = [np.mean([scan[degradation][name] for scan in scans], 0) for scans in rows_by_patient.values()]
            deficit = (next(iter(psnr.values())) - psnr[name]).min()
            print(
                f"  {degradation:13}{name:8}", *(f"{mean:10.4f}" for mean in np.mean(by_patient, 0)), f"{deficit:6.2f}"
            )


def write_figure(path, scan_path, network):
    slices = to_slices(read_image(scan_path)).astype(np.float32)
    results = restore_slices(slices, network)
    upscaling = {
        "half the resolution": downsample_by_averaging(slices[0], 2).repeat(2, 0).repeat(2, 1)[None],
        "bicubic": results["averaged"]["bicubic"],
        "enhance upscale": results["averaged"]["network"],
    }
    fusion = {
        "one of two blurred copies": blur_halves(slices)[0],
        "their average": results["blurred"]["average"],
        "enhance fuse": results["blurred"]["fusion"],
    }
    figure = Figure(figsize=(12.5, 5.6), layout="constrained")
    grid = figure.subplots(2, 5)

    def plot_panel(axes, title, pixels, white_level):
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=white_level, interpolation="nearest")
        axes.set_title(title, fontsize=10)
        axes.axis("off")

    crops = np.s_[0, 90:190, 130:230], np.s_[0, 130:370, 136:376]
    for row, crop, panels in zip(grid, crops, (upscaling, fusion), strict=True):
        for axes, (title, image) in zip(row, [*panels.items(), ("the scan", slices)], strict=False):
            psnr = compute_quality_metrics(image, slices)["psnr"]
            plot_panel(
                axes, f"{title}, {psnr:.1f} dB" if psnr else title, image[crop], np.percentile(slices[crop], 99.5)
            )
    plot_panel(grid[0, 4], "the whole scan", slices[0], slices.max())
    plot_panel(grid[1, 4], "enhance equalise", equalize_histogram(slices)[0][0], slices.max())
    figure.savefig(path, dpi=100)
    Image.open(path).convert("L").save(path, optimize=True)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path)
    parser.add_argument("ms_lesions", type=Path)
    parser.add_argument("--figure", type=Path)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    with TemporaryDirectory() as directory:
        model = Path(directory, "model.json")
        print(f"Training took {time_call(partial(train, options.dataset / 'imagesTr', model)):.0f} s")
        network = SuperResolutionNetwork.load(model)
    patients, test_paths = read_json(options.dataset / PATIENTS_FILE), sorted(options.dataset.glob("imagesTs/*"))
    cohorts = {
        "FBTS": {path: patients[path.name.rpartition("_")[0]] for path in test_paths},
        "MS": {path: path.parts[-3] for path in sorted(options.ms_lesions.glob("*/pre/*"))},
    }
    for title, scans in cohorts.items():
        keys = [{"trained_on": options.dataset, "scan": path, "patient": patient} for path, patient in scans.items()]
        print_scores(title, [harness.measure(key, partial(score_scan, key["scan"], network)) for key in keys])
    if options.figure:
        write_figure(options.figure, test_paths[0], network)
