"""Speed of `fuse apply` against `nnUNetv2_ensemble`, and the memory of `fuse` by the number of cases.

`speed` takes directories of predictions with probabilities, or generates volumes of 240x240x155 with three regions.

    taskset -c 0 python -m benchmarks inference.ensemble_speed speed [DIRECTORY ...]
    taskset -c 0 python -m benchmarks inference.ensemble_speed memory
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from scipy import ndimage, special

from benchmarks.common.harness import Harness, Row, measure_command
from nnunet_meta.evaluation.masks import list_masks, read_mask
from nnunet_meta.io.scan import Scan
from nnunet_meta.nnunet_compat import write_properties
from nnunet_meta.utils.filesystem import write_json
from nnunet_meta.utils.parallel import count_usable_cores

MEMBER_COUNT = 3
DATASET_JSON = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3},
    "regions_class_order": [1, 2, 3],
    "file_ending": ".nii.gz",
}


def write_predictions(root: Path, shape: tuple[int, ...], case_count: int) -> list[Path]:
    """As nnU-Net writes them: half-precision logits inside a crop, and zeros around it. All cases link to the first."""
    crop = tuple(slice(side // 8, -side // 8) for side in shape)
    radius = np.linalg.norm(np.indices(shape, np.float32).T - np.float32(shape) / 2, axis=-1).T / min(shape)
    depths = np.stack([size - radius for size in (0.2, 0.12, 0.08)])
    (references := root / "references").mkdir(parents=True)
    Scan((depths > 0).sum(axis=0, dtype=np.uint8)).save(reference := references / "0.nii.gz")
    directories, cropped = [root / f"member_{index}" for index in range(MEMBER_COUNT)], depths[:, *crop]
    for index, directory in enumerate(directories):
        write_json(directory / "dataset.json", DATASET_JSON)
        write_json(directory / "plans.json", {"plans_name": directory.name, "image_reader_writer": "SimpleITKIO"})
        noise = ndimage.uniform_filter(np.random.default_rng(index).standard_normal(cropped.shape, np.float32), 3)
        probabilities = np.zeros_like(depths)
        probabilities[:, *crop] = special.expit(np.float32(np.float16(10 * np.tanh(20 * cropped) + 6 * noise)))
        np.savez_compressed(directory / "0.npz", probabilities=probabilities)
        write_properties(directory, "0", SimpleITKIO().read_seg(str(reference))[1])
        (directory / reference.name).hardlink_to(reference)
    for path in list(root.glob("*/0[._]*")):
        for case in range(1, case_count):
            path.with_name(f"{case}{path.name[1:]}").hardlink_to(path)
    return directories


def measure_speed(options: Namespace, root: Path, harness: Harness) -> None:
    members = options.directories or write_predictions(root, (155, 240, 240), options.cases)
    commands = {
        "nnU-Net": ("nnUNetv2_ensemble", "-np", count_usable_cores()),
        "nnunet-meta": ("nnunet-meta", "fuse", "apply", "--overwrite"),
    }
    sides = {side: partial(measure_command, *commands[side], "-i", *members, "-o", root / side) for side in commands}
    runs = harness.measure_interleaved({"members": options.directories or options.cases}, sides, options.rounds)
    # Empty if every round was stored.
    for path in list_masks(root / "nnU-Net").values() if (root / "nnU-Net").is_dir() else ():
        assert np.array_equal(read_mask(path).voxels, read_mask(root / "nnunet-meta" / path.name).voxels)
    for side, usages in runs.items():
        seconds, megabytes = zip(*usages, strict=True)
        print(f"{side}: {median(seconds):.2f} s, {max(megabytes)} MB")
    ratio = median(peer[0] / own[0] for peer, own in zip(*runs.values(), strict=True))
    print(f"{len(list_masks(members[0]))} cases, {ratio:.1f} times as fast")


def measure_memory(directory: Path, case_count: int) -> Row:
    inputs, fusion = ("-i", *write_predictions(directory, (64, 96, 96), case_count)), directory / "fusion.json"
    return {
        "learn": measure_command("nnunet-meta", "fuse", "learn", *inputs, "-r", directory / "references", "-o", fusion),
        "apply": measure_command("nnunet-meta", "fuse", "apply", *inputs, "--fusion", fusion, "-o", directory / "out"),
    }


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("task", choices=["speed", "memory"])
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--cases", type=int, default=8, help="the number of generated volumes")
    parser.add_argument("--rounds", type=int, default=3)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    with TemporaryDirectory() as root:
        if options.task == "speed":
            measure_speed(options, Path(root), harness)
            return
        for count in (30, 300):
            row = harness.measure({"cases": count}, partial(measure_memory, Path(root, str(count)), count))
            print("{} cases: learn {:.1f} s, {} MB; apply {:.1f} s, {} MB".format(count, *row["learn"], *row["apply"]))
