"""The time that each step adds to nnU-Net's preprocessing of a case of BraTS's size, on one core.

    python -m benchmarks data.preprocessing_speed DATA/ms-lesions/19

The case has four channels of 240x240x155: a real FLAIR and T1, enlarged to a brain of 1.5 liters.
"""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy.ndimage import zoom

from benchmarks.common.harness import Harness, use_temporary_directories
from benchmarks.data.preprocessing_dice import BASELINE_VARIANT, VARIANTS
from nnunet_meta.data.source import read_scan
from nnunet_meta.evaluation.tables import format_table
from nnunet_meta.io.scan import Scan
from nnunet_meta.recipe.resolver import apply_recipe
from nnunet_meta.recipe.schema import Recipe, parse_assignments
from nnunet_meta.testing.plans import build_synthetic_plans

SHAPE, ZOOM_FACTOR = (155, 240, 240), 1.11
FILE_STEMS = ("pre/FLAIR", "pre/T1", "pre/FLAIR", "pre/T1", "wmh")


def write_case(source: Path, directory: Path) -> list[str]:
    paths = [directory / f"{index}.nii.gz" for index in range(len(FILE_STEMS))]
    for stem, path in zip(FILE_STEMS, paths, strict=True):
        voxels = zoom(read_scan(source / f"{stem}.nii.gz").voxels, ZOOM_FACTOR, order=0)[10:165, :240]
        Scan.spaced(pad_nd_image(voxels, SHAPE).astype(np.int16), (1, 1, 1)).save(path)
    return list(map(str, paths))


def time_variant(variant: str, images: list[str], mask: str) -> tuple[float, float]:
    """Return the CPU seconds for reading and processing, and those including the write."""
    base = build_synthetic_plans((192, 160), channels=4)
    base.plans.update(
        transpose_forward=[0, 1, 2], foreground_intensity_properties_per_channel={key: {} for key in "0123"}
    )
    normalization = {"normalization_schemes": ["ZScoreNormalization"] * 4, "use_mask_for_norm": [True] * 4}
    configuration = apply_recipe(base.configuration | normalization, Recipe(**parse_assignments(variant.split())))
    plans = PlansManager(base.build_plans(configuration, "Timed"))
    arguments = plans, plans.get_configuration("2d"), base.dataset_json
    preprocessor = arguments[1].preprocessor_class(verbose=False)
    start = time.process_time()
    result = preprocessor.run_case(images, mask, *arguments)
    processing_seconds = time.process_time() - start
    preprocessor.run_case = lambda *_: result
    with TemporaryDirectory() as output_directory:
        preprocessor.run_case_save(f"{output_directory}/case", images, mask, *arguments)
        return processing_seconds, time.process_time() - start


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("case", type=Path, help="a directory in the WMH layout")
    parser.add_argument("--rounds", type=int, default=3)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(1)
    with use_temporary_directories() as root:
        *images, mask = write_case(options.case, root)
        sides = {variant: partial(time_variant, variant, images, mask) for variant in [*VARIANTS, "spacing=0.5,0.5"]}
        timings = harness.measure_interleaved({"case": options.case}, sides, options.rounds)
    baseline = np.min(timings[BASELINE_VARIANT], axis=0)
    rows = [["steps", "read and processed", "also stored"]]
    for variant, rounds in timings.items():
        pairs = zip(np.min(rounds, axis=0), baseline, strict=True)
        rows.append([variant, *(f"{seconds:.2f} s ({seconds / reference - 1:+.0%})" for seconds, reference in pairs)])
    print(format_table(rows))
