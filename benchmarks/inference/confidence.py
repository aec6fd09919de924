"""The confidence and the flags of `predict`: rank correlation with Dice, flag rates, and added processor time.

    python -m benchmarks training.suite --side fast --seconds 360
    taskset -c 0 python -m benchmarks inference.confidence $nnUNet_results/suite/*/Dataset*/*/ --split test

Each model's raw dataset must be in `$nnUNet_raw`. A fingerprint includes the validation cases, so only `--split test`
gives a fair flag rate on a model's own scans. Another task's scan with too few channels repeats its first one.
"""

import csv
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from nnunetv2.preprocessing.cropping.cropping import crop_to_nonzero
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy.stats import spearmanr

from benchmarks.common.harness import Harness, Row, print_row, time_call
from nnunet_meta.commands.predict import predict
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.evaluation.dice import compute_case_dice
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.inference.training_range import ChannelIntensities, TrainingRange, measure_intensities
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.logging import logger

# What the command does for the table and the flags, and a result to return instead.
ADDED_WORK = {
    "confidence.split_slab": [],
    "pipeline.record_intensities": [],
    "pipeline.measure_volumes": {},
    "model.Model.check_training_range": [],
    "model.TrainingRange.from_model": TrainingRange.from_fingerprint({}, []),
    "output_directory.OutputDirectory.write_table": {},
}


class Task:
    """A model and the cases of one split of its dataset."""

    def __init__(self, model_directory: Path, split: str) -> None:
        self.model = ModelFiles.open(model_directory)
        self.plans, dataset = PlansManager(self.model.plans), Dataset(self.model.plans["dataset_name"])
        self.name, is_test = dataset.raw.name, split == "test"
        self.cases = sorted(
            dataset.list_test_cases() if is_test else read_json(dataset.raw / "splits_final.json")[0]["val"]
        )
        self.images, self.labels = (dataset.raw / (kind + ("Ts" if is_test else "Tr")) for kind in ("images", "labels"))

    def list_images(self, case: str) -> list[Path]:
        names = (f"{case}_{index:04}{self.model.file_ending}" for index in range(len(self.model.channel_names)))
        return [self.images / name for name in names]

    @contextmanager
    def link_images(self, cases: Sequence[str]) -> Iterator[tuple[Path, Path]]:
        """Yield a directory with the images of `cases`, and a path for their masks."""
        with TemporaryDirectory() as root:
            (images := Path(root, "images")).mkdir()
            for path in (path for case in cases for path in self.list_images(case)):
                (images / path.name).symlink_to(path.resolve())
            yield images, Path(root, "masks")


def measure_confidence(task: Task, cases: Sequence[str]) -> Row:
    reader, labels = task.plans.image_reader_writer_class(), task.plans.get_label_manager(task.model.dataset_json)
    with task.link_images(cases) as (images, output):
        table = Path(predict(images, output, model=task.model.path, device="cpu")["table"])
        rows = list(csv.DictReader(table.read_text("utf-8").splitlines()))
        names = [row["case"] + task.model.file_ending for row in rows]
        pairs = ([reader.read_seg(str(directory / name))[0] for directory in (task.labels, output)] for name in names)
        dice = [round(compute_case_dice(*pair, labels), 4) for pair in pairs]
    return {"confidence": [float(row["confidence"]) for row in rows], "dice": dice}


@cache
def read_scan_properties(task: Task) -> list[tuple[Sequence[float], Sequence[int], list[ChannelIntensities]]]:
    reader = task.plans.image_reader_writer_class()
    scans = (reader.read_images(list(map(str, task.list_images(case)))) for case in task.cases)
    return [
        (properties["spacing"], crop_to_nonzero(voxels)[0].shape[1:], measure_intensities(voxels))
        for voxels, properties in scans
    ]


def count_flags(task: Task, source: Task) -> Row:
    training_range, channel_count = TrainingRange.from_model(task.model), len(task.model.channel_names)
    flags = [
        training_range.list_flags(spacing, shape, intensities + intensities[:1] * (channel_count - len(intensities)))
        for spacing, shape, intensities in read_scan_properties(source)
    ]
    return {"flagged_count": sum(map(bool, flags)), "scan_count": len(flags)}


def time_prediction(task: Task, case_count: int, has_added_work: bool) -> float:
    """Processor time with torch already imported, which raises the ratio."""
    with task.link_images(task.cases[:case_count]) as (images, output), ExitStack() as stack:
        for name, result in ({} if has_added_work else ADDED_WORK).items():
            stack.enter_context(patch(f"nnunet_meta.inference.{name}", lambda *_, result=result: result))
        return time_call(partial(predict, images, output, model=task.model.path, device="cpu"), time.process_time)


def measure_time_ratio(task: Task, case_count: int) -> float:
    """The two processes run at once, so that on one core any drift in its speed affects both equally."""
    import_module("nnunet_meta.inference.pipeline")
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        added, plain = pool.map(partial(time_prediction, task, case_count), [True, False])
    return added / plain


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, help="model directories, one for each task")
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument(
        "--figures", nargs="+", choices=["spearman", "flags", "time"], default=["spearman", "flags", "time"]
    )
    parser.add_argument("--max-3d-cases", type=int, help="predict only the first cases by name with a 3D model")
    parser.add_argument("--timed-cases", type=int, nargs=2, default=[20, 2], metavar=("2D", "3D"))
    parser.add_argument("--rounds", type=int, default=3)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(1)
    logger.setLevel("ERROR")
    tasks, correlations = [Task(directory, options.split) for directory in options.models], []
    for task in tasks:
        is_3d = task.model.configuration_name != "2d"
        key = {"task": task.name, "model": task.model.path.name, "split": options.split}
        if "spearman" in options.figures:
            cases = task.cases[: options.max_3d_cases if is_3d else None]
            row = harness.measure(key | {"case_count": len(cases)}, partial(measure_confidence, task, cases))
            correlations.append(spearmanr(row["confidence"], row["dice"], nan_policy="omit").statistic)
            means = (f"mean {name} {fmean(row[name]):.3f}" for name in ("confidence", "dice"))
            print_row(task.name, f"{len(cases)} cases", f"Spearman {correlations[-1]:.2f}", *means)
        for source in tasks if "flags" in options.figures else []:
            row = harness.measure(key | {"scans": source.name}, partial(count_flags, task, source))
            print_row(task.name, f"flags {row['flagged_count']} of {row['scan_count']} scans of {source.name}")
        if "time" in options.figures:
            count = options.timed_cases[is_3d]
            sides = {"ratio": partial(measure_time_ratio, task, count)}
            ratios = harness.measure_interleaved(key | {"timed_cases": count}, sides, options.rounds)["ratio"]
            print_row(task.name, f"time ratio {median(ratios):.3f}", f"{min(ratios):.3f} to {max(ratios):.3f}")
    if correlations:
        print_row("mean Spearman", f"{fmean(correlations):.2f}")
