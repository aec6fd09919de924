"""Times every command, its Python function, and the plug-in classes through nnU-Net's commands.

    make bench
    taskset -c 0 python -m benchmarks end_to_end --patients 200

Each task uses the outputs of the earlier ones, on a synthetic cohort in BraTS's layout. nnU-Net's commands get one
process per core, and none where that is faster. Submitting and `cancel` require Debian's SLURM packages.
"""

import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common.harness import SEARCH_PATH, Harness, Row, measure_command, print_row, use_temporary_directories
from benchmarks.common.training import to_nnunet_configuration
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.io.scan import Scan
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.planning import load_base_plans
from nnunet_meta.recipe.method import list_method_names, load_method
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import read_json, write_json
from nnunet_meta.utils.parallel import count_usable_cores
from tests.helpers.servers import get_slurm_skip_reason, run_slurm
from tests.helpers.synthetic_models import generate_ball

# The Decathlon's tasks have about 200 labeled cases.
DEFAULT_PATIENT_COUNTS = (60, 2000)
SHAPE, MODALITIES = (8, 32, 32), ("t1", "t1ce", "t2", "flair")
NARROW_NETWORK = "filters=8 max_filters=32 batch_size=2"
SHORT_TRAINING = f"{NARROW_NETWORK} epochs=2 iterations_per_epoch=10 val_iterations_per_epoch=1"
CORE_COUNT = count_usable_cores()
# Runs a command, and records the time after importing its module.
FUNCTION_TIMER_SCRIPT = """
import importlib, pathlib, sys, time
from nnunet_meta.cli import main
importlib.import_module(f"nnunet_meta.commands.{sys.argv[1]}")
start = time.monotonic()
main()
pathlib.Path("function_seconds").write_text(str(time.monotonic() - start))
"""


class TimedTask(NamedTuple):
    title: str
    command: str
    peer_command: str | None = None


def write_sources(patient_count: int) -> None:
    """Write a cohort in BraTS 2020's layout, and its FLAIR scans in the Decathlon's."""
    rng, rows = np.random.default_rng(0), ["Brats20ID,Age,Survival_days,Extent_of_Resection"]
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        Path("Task03_Balls", name).mkdir(parents=True)
    for number in range(1, patient_count + 1):
        (directory := Path("brats", name := f"BraTS20_Training_{number:04}")).mkdir(parents=True)
        images, mask = generate_ball(SHAPE, len(MODALITIES), number)
        for suffix, voxels in zip((*MODALITIES, "seg"), (*images, np.uint8([0, 2, 4])[mask]), strict=True):
            Scan(voxels).save(directory / f"{name}_{suffix}.nii.gz")
        Path("Task03_Balls/imagesTr", f"{name}.nii.gz").hardlink_to(directory / f"{name}_flair.nii.gz")
        Scan(mask.astype(np.uint8)).save(Path("Task03_Balls/labelsTr", f"{name}.nii.gz"))
        rows.append(f"{name},{rng.uniform(40, 80):.1f},{(700, 380, 120)[number % 3]},GTR")
    Path("brats/survival_info.csv").write_text("\n".join(rows))
    labels = {"0": "background", "1": "shell", "2": "core"}
    dataset_json = {"training": [], "test": [], "modality": {"0": "MRI"}, "labels": labels}
    write_json(Path("Task03_Balls/dataset.json"), dataset_json)


def generate_conversion_tasks() -> Iterator[TimedTask]:
    yield TimedTask("convert brats", "convert brats brats -d 1")
    peer = f"nnUNetv2_convert_MSD_dataset -i Task03_Balls -overwrite_id 4 -np {CORE_COUNT}"
    yield TimedTask("convert msd", "convert msd Task03_Balls -d 3", peer)


def generate_planning_tasks(dataset: Dataset) -> Iterator[TimedTask]:
    shutil.copytree(dataset.raw, dataset.raw.with_name("Dataset002_Twin"), copy_function=os.link)
    peer = f"nnUNetv2_plan_and_preprocess -d 2 -c 2d -npfp {CORE_COUNT} -np {CORE_COUNT}"
    yield TimedTask("plan", f"plan -d 1 -c 2d -p One --set {NARROW_NETWORK} epochs=1", peer)
    yield TimedTask("plan, with a median filter", f"plan -d 1 -c 2d -p Steps --set {SHORT_TRAINING} median=3")
    preprocess = f"nnUNetv2_preprocess -d 1 -c 2d -np {CORE_COUNT} -plans_name"
    yield TimedTask("MetaPreprocessor, with that filter", f"{preprocess} Steps")


def generate_training_tasks(dataset: Dataset) -> Iterator[TimedTask]:
    base = load_base_plans(dataset, PlanOptions(), "2d")[0]
    configuration = to_nnunet_configuration(base, read_json(dataset.get_plans_path("One"))["configurations"]["2d"])
    write_json(dataset.get_plans_path("Stock"), base.build_plans(configuration, "Stock"))
    train = f"env nnUNet_n_proc_DA={CORE_COUNT - 1} nnUNetv2_train 1 2d 0 -device cpu"
    peer = f"{train} --npz -tr nnUNetTrainer_1epoch -p Stock"
    yield TimedTask("nnUNetTrainerMeta, 250 steps", f"{train} --npz -tr nnUNetTrainerMeta -p One", peer)
    for method in list_method_names()[1:]:
        measure_line(f"plan -d 1 -c 2d -p {method} --method {method} --set {SHORT_TRAINING} preprocessing=stock")
        trainer = load_method(method).trainer
        yield TimedTask(f"{trainer}, 20 steps", f"{train} -tr {trainer} -p {method}")


def generate_search_tasks(dataset: Dataset) -> Iterator[TimedTask]:
    arguments = f"-d 1 -c 2d --trials 4 --budget 9h --set {SHORT_TRAINING}"
    yield TimedTask("search, 4 trials", f"search -p MetaPlans-auto {arguments}")
    yield TimedTask("run, after that search", f"run -p MetaPlans-auto {arguments}")
    yield TimedTask("contest, after that run", f"contest auto {arguments}")
    for command in ("status", "report"):
        yield TimedTask(command, f"{command} -d 1 -p MetaPlans-auto")
    (dataset.raw / "nnunet_meta.toml").write_text(f"configuration = '2d'\ntrials = 4\nset = {SHORT_TRAINING.split()}")
    plan = f"nnUNetv2_plan_and_preprocess -d 1 -npfp {CORE_COUNT} --no_pp -pl"
    yield TimedTask("MetaPlanner, 4 trials", f"{plan} MetaPlanner")
    overrides = [*SHORT_TRAINING.split(), "preprocessing=stock"]
    (dataset.raw / "nnunet_meta.toml").write_text(f"configuration = '2d'\ntrials = 2\nset = {overrides}")
    for planner in sorted(entry_points(group="nnunet_meta.planners").names - {"MetaPlanner"}):
        yield TimedTask(f"{planner}, 2 trials", f"{plan} {planner}")


def generate_slurm_tasks() -> Iterator[TimedTask]:
    if not get_slurm_skip_reason():
        with run_slurm():
            arguments = "--partition usual --time-limit 1h --cores 1 --sbatch hold"
            yield TimedTask("run, submitted to SLURM", f"run -d 1 -c 2d -p Queued --budget 9h {arguments}")
            yield TimedTask("cancel", "cancel -d 1 -p Queued")


def generate_prediction_tasks(dataset: Dataset) -> Iterator[TimedTask]:
    shared = f"-i {dataset.raw}/imagesTs -d 1 -c 2d -f 0 -device cpu --save_probabilities"
    nnunet_predict, model = f"nnUNetv2_predict -npp 0 -nps 0 {shared}", "-tr nnUNetTrainerMeta -p One"
    peer = f"{nnunet_predict} -tr nnUNetTrainer_1epoch -p Stock -o two"
    yield TimedTask("predict", f"predict {shared} {model} -o one", peer)
    yield TimedTask("nnUNetTrainerMeta's prediction", f"{nnunet_predict} {model} -o three")
    yield TimedTask("export", f"export -d 1 {model} -o model.onnx")
    yield TimedTask("submission", "submission -i one -o submitted")

    models = "nnUNetTrainerMeta__One__2d", "nnUNetTrainer_1epoch__Stock__2d"
    yield TimedTask("fuse learn", f"fuse learn -i {dataset.results / models[0]} {dataset.results / models[1]}")
    peer = f"nnUNetv2_ensemble -i one two -o mean -np {CORE_COUNT}"
    yield TimedTask("fuse apply", "fuse apply -i one two -o fused", peer)
    references = dataset.raw / "labelsTs"
    peer = f"nnUNetv2_evaluate_folder {references} two -djfile two/dataset.json -pfile two/plans.json -np {CORE_COUNT}"
    yield TimedTask("evaluate, all metrics", f"evaluate {references} two", peer)
    yield TimedTask("compare", f"compare one two fused -r {references}")


def generate_app_tasks() -> Iterator[TimedTask]:
    scans = "Task03_Balls/imagesTr"
    yield TimedTask("lesions", f"lesions -i {scans} -o lesions")
    yield TimedTask("survival features", "survival features -d 1 -o features.csv")
    yield TimedTask("survival fit, 3 trials", "survival fit -d 1 --trials 3")
    yield TimedTask("survival predict", "survival predict -d 1 -o survival.csv")
    yield TimedTask("enhance equalise", f"enhance equalise -i {scans} -o equalized")
    yield TimedTask("enhance fuse", f"enhance fuse -i {scans} equalized -o sharp")
    yield TimedTask("enhance train, 1 epoch", f"enhance train -i {scans} -o upscaler.json --epochs 1")
    yield TimedTask("enhance upscale", f"enhance upscale -i {scans} -o fine -m upscaler.json")


def generate_tasks() -> Iterator[TimedTask]:
    yield from generate_conversion_tasks()
    for generate in (
        generate_planning_tasks,
        generate_training_tasks,
        generate_search_tasks,
        generate_prediction_tasks,
    ):
        yield from generate(Dataset.find(1))
    yield from generate_slurm_tasks()
    yield from generate_app_tasks()


def measure_line(line: str) -> Row:
    arguments = line.split()
    if arguments[0].startswith(("nnUNetv2", "env")):
        return measure_command(*arguments)._asdict()
    usage = measure_command(sys.executable, "-c", FUNCTION_TIMER_SCRIPT, *arguments)
    return usage._asdict() | {"function_seconds": float(Path("function_seconds").read_text())}


def measure_task(task: TimedTask) -> Row:
    row = {"title": task.title, **measure_line(task.command)}
    row |= {"peer": measure_line(task.peer_command)} if task.peer_command else {}
    print_task(row)
    return row


def print_task(row: Row) -> None:
    function_seconds = f"{row['function_seconds']:.2f}" if "function_seconds" in row else ""
    peer_cells = [""] * 3
    if peer := row.get("peer"):
        peer_cells = [f"{peer['seconds']:.1f}", peer["peak_megabytes"], f"{peer['seconds'] / row['seconds']:.1f}"]
    print_row(row["title"], f"{row['seconds']:.1f}", function_seconds, row["peak_megabytes"], *peer_cells)


def measure_cohort(patient_count: int, with_demo: bool) -> Row:
    # nnU-Net would size its thread pools by the machine's cores, and not by those that it may use.
    limits = {"PYTHON_CPU_COUNT": CORE_COUNT, "nnUNet_def_n_proc": CORE_COUNT, "CUDA_VISIBLE_DEVICES": ""}
    with use_temporary_directories() as root, chdir(root), override_environment(PATH=SEARCH_PATH, **limits):
        write_sources(patient_count)
        rows = list(map(measure_task, generate_tasks()))
        return {"tasks": [*rows, measure_task(TimedTask("demo", "demo"))] if with_demo else rows}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--patients", type=int, nargs="+", default=DEFAULT_PATIENT_COUNTS)
    parser.add_argument("--no-demo", action="store_true")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    for count in options.patients:
        print(f"\n| {count} patients | command (s) | function (s) | MB | nnU-Net's (s) | its MB | ratio |")
        print("|---" * 7 + "|")
        with_demo = count == options.patients[0] and not options.no_demo
        key = {"patients": count, "demo": with_demo, "cores": CORE_COUNT}
        for row in (harness.find_row(key) or {"tasks": []})["tasks"]:
            print_task(row)
        harness.measure(key, partial(measure_cohort, count, with_demo))
