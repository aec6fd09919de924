"""Times each step of `enhance` against its standard implementation in memory, and then as a whole command.

taskset -c 0 python -m benchmarks apps.enhancement_speed SCAN...
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.fft import dctn, idctn
from scipy.ndimage import uniform_filter
from skimage.exposure import equalize_adapthist, equalize_hist
from skimage.metrics import mean_squared_error, structural_similarity
from torch.nn import Conv2d, ReLU, Sequential, Upsample

from benchmarks.common.harness import Harness, print_timings, run_command
from nnunet_meta.apps.enhancement.equalization import equalize_histogram
from nnunet_meta.apps.enhancement.fusion import fuse_stacks
from nnunet_meta.apps.enhancement.images import read_image
from nnunet_meta.apps.enhancement.metrics import compute_quality_metrics
from nnunet_meta.apps.enhancement.slices import to_slices
from nnunet_meta.apps.enhancement.super_resolution import SuperResolutionNetwork, upscale_slices
from nnunet_meta.commands.enhance import train
from tests.helpers.synthetic_images import blur_halves

ROUND_COUNT = 3
SRCNN = Sequential(
    Upsample(scale_factor=2, mode="bicubic"),
    *(Conv2d(1, 64, 9, padding=4), ReLU(True), Conv2d(64, 32, 1), ReLU(True), Conv2d(32, 1, 5, padding=2)),
).to(memory_format=torch.channels_last)


def fuse_with_dct(stacks):
    result = []
    for pair in zip(*stacks, strict=True):
        pair = np.pad(np.float32(pair), [(0, 0), *((0, -size % 8) for size in pair[0].shape)], "edge")
        blocks = dctn(pair.reshape(2, -1, 8, pair.shape[2] // 8, 8), axes=(2, 4), norm="ortho")
        energy = np.einsum("nyaxb,nyaxb->nyx", blocks, blocks) - blocks[:, :, 0, :, 0] ** 2
        is_first = uniform_filter(np.sign(energy[0] - energy[1]), 3) > 0
        result.append(idctn(np.where(is_first[:, None, :, None], *blocks), axes=(1, 3), norm="ortho"))
    return result


@torch.inference_mode()
def upscale_with_srcnn(slices):
    return [SRCNN(torch.from_numpy(plane.astype(np.float32))[None, None]) for plane in slices]


def score_with_skimage(slices, reference):
    options = {"data_range": np.ptp(reference), "channel_axis": 0}
    ssim, uqi = (structural_similarity(slices, reference, K1=k, K2=3 * k, **options) for k in (0.01, 1e-6))
    return ssim, uqi, mean_squared_error(slices, reference)


def time_scan(path, model, harness):
    slices, network = to_slices(read_image(path)), SuperResolutionNetwork.load(model)
    halves, coarse = blur_halves(slices), np.ascontiguousarray(slices[:, ::2, ::2])
    print(path.name, slices.shape, slices.dtype)
    steps = {
        "equalise": {
            "nnunet-meta": lambda: equalize_histogram(slices),
            "equalize_hist": lambda: equalize_hist(slices),
            "equalize_adapthist": lambda: equalize_adapthist(np.squeeze(slices / np.abs(slices).max())),
        },
        "fuse": {"nnunet-meta": lambda: fuse_stacks(halves), "SciPy's DCT": lambda: fuse_with_dct(halves)},
        "upscale": {
            "nnunet-meta": lambda: upscale_slices(coarse, 2, network),
            "SRCNN": lambda: upscale_with_srcnn(coarse),
        },
        "metrics": {
            "nnunet-meta": lambda: compute_quality_metrics(*halves),
            "scikit-image": lambda: score_with_skimage(*halves),
        },
    }
    for step, sides in steps.items():
        print_timings(step, harness.time_interleaved({"scan": path, "step": step}, sides, ROUND_COUNT))
    files = ("-o", model.with_name("out.nii.gz"), "--overwrite", "-i", path)
    commands = {
        action: partial(run_command, "nnunet-meta", "enhance", action, *files, *arguments)
        for action, arguments in {"equalise": (), "fuse": (path,), "upscale": ("-m", model)}.items()
    }
    print_timings("commands", harness.time_interleaved({"scan": path, "step": "commands"}, commands, 1))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scans", type=Path, nargs="+")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    with TemporaryDirectory() as directory:
        train(options.scans[0], model := Path(directory, "model.json"), epochs=1)
        for path in options.scans:
            time_scan(path, model, harness)
