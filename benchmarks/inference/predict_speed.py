"""Times `nnunet-meta predict` against `nnUNetv2_predict`, as whole commands on the same model and cores.

    python -m benchmarks inference.predict_speed                    # synthetic models and scans
    python -m benchmarks inference.predict_speed volume --device cuda --networks planned --cases 4
    python -m benchmarks inference.predict_speed --model DIRECTORY --images DIRECTORY --flags=--disable_tta

nnU-Net's command runs with its defaults (`stock`), and without worker processes (`serial`: -npp 0 -nps 0), which is
faster for few cases or cores. `streaming` is `nnUNetv2_predict_streaming`, which starts no workers for one case.
A row's memory is that of the largest process, which excludes the workers. The task `ct` has 30 labels, and is
resampled from 0.8x0.8x1 mm to 1.5 mm and back.
"""

import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from functools import cache, partial
from itertools import count, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from benchmarks.common.harness import Harness, Row, Usage, measure_command
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.utils.parallel import count_usable_cores
from tests.helpers.synthetic_models import write_model, write_scans


class PredictionTask(NamedTuple):
    patch_size: tuple[int, ...]
    shape: tuple[int, ...]
    channel_count: int
    case_counts: tuple[int, ...]
    head_shape: tuple[int, ...] | None = None
    class_count: int = 3
    scan_spacing: tuple[float, ...] | None = None
    planned_spacing: tuple[float, ...] | None = None


TASKS = {
    "crops-2d": PredictionTask((56, 40), (36, 50, 35), 1, (1, 8)),
    "crops-3d": PredictionTask((40, 56, 40), (36, 50, 35), 1, (1, 8)),
    "images-2d": PredictionTask((512, 512), (512, 512), 1, (1, 8)),
    "volume-2d": PredictionTask((192, 160), (155, 240, 240), 4, (1,), (140, 170, 137)),
    "volume": PredictionTask((128, 128, 128), (155, 240, 240), 4, (1,), (140, 170, 137)),
    "ct": PredictionTask((128, 128, 128), (400, 512, 512), 1, (1,), None, 31, (1, 0.8, 0.8), (1.5, 1.5, 1.5)),
}
NETWORKS = {
    "narrow": {"filters": 8, "max_filters": 64},
    "tuned": {"filters": 16, "max_filters": 64, "norm": "batch"},
    "planned": None,
}
PEERS = {
    "stock": ["nnUNetv2_predict"],
    "serial": ["nnUNetv2_predict", "-npp", "0", "-nps", "0"],
    "streaming": ["nnUNetv2_predict_streaming"],
}


def compare_commands(model_directory: Path, images: Path, options: Namespace) -> Row:
    model = ModelFiles.open(model_directory)
    trainer, plans, configuration = model.path.name.split("__")
    arguments = ["-i", images, "-d", model.path.parent.name, "-tr", trainer, "-p", plans, "-c", configuration]
    arguments += ["-f", *model.checkpoints, "-device", options.device, *options.flags]
    commands = {"nnunet-meta": [sys.executable, "-m", "nnunet_meta", "predict"]}
    commands |= {peer: PEERS[peer] for peer in options.peers}
    # nnU-Net would start a thread for each of the machine's cores, and not for those that it may use.
    environment = {
        "nnUNet_results": str(model.path.parents[1]),
        "nnUNet_def_n_proc": str(min(8, count_usable_cores())),
        "PYTHON_CPU_COUNT": str(count_usable_cores()),
    }
    with TemporaryDirectory() as root:
        output_directories = (Path(root, str(index)) for index in count())

        def measure_side(side: str) -> Usage:
            return measure_command(*commands[side], *arguments, "-o", next(output_directories), environment=environment)

        # The rounds are stored together, with the comparison of their outputs.
        runs = Harness().measure_interleaved(
            {}, {side: partial(measure_side, side) for side in commands}, options.rounds
        )
        return {"runs": runs, "agreement": compare_masks(Path(root, "0"), Path(root, "1"), model.file_ending)}


def compare_masks(directory: Path, expected_directory: Path, suffix: str) -> Row:
    paths, differing, foreground, labels = list(expected_directory.glob(f"*{suffix}")), 0, 0, set()
    for path in paths:
        mask, expected = (sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in (directory / path.name, path))
        differing, foreground = differing + np.sum(mask != expected), foreground + np.count_nonzero(expected)
        labels.update(np.unique(expected))
    return {"cases": len(paths), "differing_voxels": differing, "foreground_voxels": foreground, "classes": len(labels)}


def print_summary(labels: Row, row: Row) -> None:
    seconds = {side: round(median(run[0] for run in runs), 1) for side, runs in row["runs"].items()}
    ratios = {peer: round(seconds[peer] / seconds["nnunet-meta"], 2) for peer in row["peers"]}
    megabytes = {side: max(run[1] for run in runs) for side, runs in row["runs"].items()}
    print(
        json.dumps(labels | {"seconds": seconds, "ratio": ratios, "megabytes": megabytes} | row["agreement"]),
        flush=True,
    )


def measure_synthetic_task(name: str, network: str, key: Row, options: Namespace, harness: Harness) -> None:
    task, labels = TASKS[name], {"task": name, "network": network}
    steps = (10 if options.device == "cpu" else 150) if options.steps is None else options.steps
    with TemporaryDirectory() as directory:
        root = Path(directory)

        @cache
        def get_model() -> Path:
            return write_model(
                root,
                task.patch_size,
                task.channel_count,
                NETWORKS[network],
                steps=steps,
                device=options.device,
                spacing=task.planned_spacing,
                classes=task.class_count,
            )

        def measure_cases(case_count: int) -> Row:
            images = write_scans(
                root / str(case_count),
                case_count,
                task.shape,
                task.channel_count,
                task.head_shape,
                task.scan_spacing,
                task.class_count,
            )
            return compare_commands(get_model(), images, options)

        for case_count in options.cases or task.case_counts:
            task_key = key | labels | {"steps": steps, "cases": case_count}
            print_summary(labels, harness.measure(task_key, partial(measure_cases, case_count)))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="*", choices=TASKS)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cases", nargs="+", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="training steps (default: 10 on a CPU, and 150 on a GPU)")
    parser.add_argument("--flags", type=shlex.split, default=[], help="further arguments for all commands")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--images", type=Path)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    key = {name: getattr(options, name) for name in ("peers", "device", "rounds", "flags", "model", "images")}
    if options.model:
        print_summary({}, harness.measure(key, partial(compare_commands, options.model, options.images, options)))
        return
    for name, network in product(options.tasks or TASKS, options.networks):
        measure_synthetic_task(name, network, key, options, harness)
