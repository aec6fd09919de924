"""Times a loaded `Model` against nnU-Net's loaded predictor, or measures what its options cost in Dice.

python -m benchmarks inference.loaded_model MODEL IMAGES [--cases N] [--references DIRECTORY]
"""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from benchmarks.common.harness import Harness, Row
from nnunet_meta.evaluation.dice import compute_case_dice
from nnunet_meta.inference.input_directory import list_input_cases
from nnunet_meta.inference.model import Model
from nnunet_meta.utils.environment import suppress_stdout

VARIANTS = ({}, {"step_size": 1}, {"mirroring": False}, {"step_size": 1, "mirroring": False})


def compare_with_nnunet(model: Model, scans: list) -> Row:
    """The two predictors alternate case by case."""
    with suppress_stdout():
        peer = nnUNetPredictor(device=model.device, allow_tqdm=False)
        peer.initialize_from_trained_model_folder(str(model.files.path), list(model.files.checkpoints))
    seconds, differing, foreground = np.zeros(2), 0, 0
    for voxels, properties in scans:
        start = time.perf_counter()
        mask = model.predict(voxels, properties["spacing"])
        middle = time.perf_counter()
        expected = peer.predict_single_npy_array(voxels, properties)
        seconds += middle - start, time.perf_counter() - middle
        differing, foreground = differing + np.sum(mask != expected), foreground + np.count_nonzero(expected)
    return {"seconds": seconds / len(scans), "differing_voxels": differing, "foreground_voxels": foreground}


def score_variant(options: Namespace, variant: Row, scans: list, references: list) -> Row:
    model, start = Model(options.model, device=options.device, **variant), time.perf_counter()
    masks = [model.predict(voxels, properties["spacing"]) for voxels, properties in scans]
    seconds = (time.perf_counter() - start) / len(scans)
    dice = fmean(compute_case_dice(*pair, model.label_manager) for pair in zip(references, masks, strict=True))
    return {"seconds": seconds, "dice": dice}


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("model", "images", "--references"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", type=int, help="use this many, evenly spaced")
    parser.add_argument("--device")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    model = Model(options.model, device=options.device)
    print(f"{model.device}, {torch.get_num_threads()} thread(s)")
    reader, suffix = model.plans_manager.image_reader_writer_class(), model.files.file_ending
    cases = list_input_cases(options.images, suffix)
    cases = cases[:: len(cases) // (options.cases or len(cases))][: options.cases]
    scans = [reader.read_images(list(map(str, case.files))) for case in cases]
    key = {name: getattr(options, name) for name in ("model", "images", "references", "cases", "device")}
    if not options.references:
        row = harness.measure(key, partial(compare_with_nnunet, model, scans))
        seconds, peer_seconds = row["seconds"]
        print(f"Per case: nnunet-meta {seconds:.2f} s, nnU-Net {peer_seconds:.2f} s ({peer_seconds / seconds:.2f}x)")
        print(f"{row['differing_voxels']} voxels differ, and {row['foreground_voxels']} are foreground")
        return
    references = [reader.read_seg(str(options.references / (case.name + suffix)))[0][0] for case in cases]
    for variant in VARIANTS:
        row = harness.measure(key | {"variant": variant}, partial(score_variant, options, variant, scans, references))
        print(f"{variant or 'default'}: Dice {row['dice']:.4f}, {row['seconds']:.2f} s per case")
