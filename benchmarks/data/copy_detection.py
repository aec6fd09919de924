"""False merges, recall and time of the detection of copies.

python -m benchmarks data.copy_detection DATA [accuracy] [speed]
"""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import Image

from benchmarks.common.harness import Harness, print_row, use_temporary_directories
from nnunet_meta.data.copies import find_copies
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.patients import PATIENTS_FILE
from nnunet_meta.data.source import read_scan
from nnunet_meta.data.thumbnails import compute_thumbnail
from nnunet_meta.preprocessing.copy_detection import get_copy_record
from nnunet_meta.utils.filesystem import read_json, write_json
from nnunet_meta.utils.plugins import load_plugin
from tests.helpers.near_copies import EDITS

MAX_COPIES_PER_EDIT = 40
LARGE_COUNT, LARGE_COPY_COUNT = 10_000, 200
REGISTERED_COUNT = 45


def load_suite_dataset(directory):
    paths = sorted(directory.glob("images*/*_0000.*"), key=lambda path: path.name)
    images = {path.name.rpartition("_0000")[0]: read_scan(path).voxels.squeeze() for path in paths}
    return images, read_json(directory / PATIENTS_FILE)


def load_download(kind, directory):
    cases = [load() for load in load_plugin("converter", kind)(directory).loaders]
    return {case.name: case.channels[0].voxels for case in cases}, {case.name: case.patient for case in cases}


def load_registered_brains(directory):
    """Register affinely to the first, and mask by its outline, like skull-stripped scans in a template space."""
    images, patients = load_suite_dataset(directory)
    names = list(images)[:REGISTERED_COUNT]
    padded = {name: sitk.GetImageFromArray(np.pad(images[name], 4).astype(np.float32)) for name in names}
    template, registered = padded[names[0]], {}
    for name, moving in padded.items():
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsCorrelation()
        method.SetMetricSamplingStrategy(method.REGULAR)
        method.SetMetricSamplingPercentage(0.02, seed=1)
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(2, 0.05, 40)
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetInitialTransform(sitk.CenteredTransformInitializer(template, moving, sitk.AffineTransform(3)))
        resampled = sitk.Resample(moving, template, method.Execute(template, moving))
        registered[name] = sitk.GetArrayFromImage(resampled) * (sitk.GetArrayViewFromImage(template) > 0)
    return registered, patients


def list_dataset_loaders(data):
    return {path.name: partial(load_suite_dataset, path) for path in sorted((data / "suite").iterdir())} | {
        "hippocampus": partial(load_download, "msd", data / "hippocampus"),
        "fbts-128": partial(load_download, "fbts", data / "fbts-128"),
        "Stroke, registered": partial(load_registered_brains, data / "suite" / "Dataset101_Stroke"),
    }


def measure_accuracy(load_dataset):
    (images, patients), start = load_dataset(), time.process_time()
    thumbnails = {name: compute_thumbnail(image) for name, image in images.items()}
    merged = [group for group in find_copies(thumbnails) if len({patients[name] for name in group}) > 1]
    seconds = time.process_time() - start

    rng, count = np.random.default_rng(1), min(MAX_COPIES_PER_EDIT, len(images) // len(EDITS))
    originals = rng.permutation(list(images))[: count * len(EDITS)].reshape(-1, count).tolist()
    for edit, names in zip(EDITS.values(), originals, strict=True):
        thumbnails |= {f"{name} copy": compute_thumbnail(edit(images[name], rng)) for name in names}
    groups = {name: group for group in find_copies(thumbnails) for name in group}
    return {
        "images": len(images),
        "patients": len({patients[name] for name in images}),
        "seconds": round(seconds, 1),
        "groups across patients": merged,
        "copies per edit": count,
        "detected": [sum(f"{name} copy" in groups.get(name, ()) for name in names) for names in originals],
    }


def measure_speed(data):
    """Each file blends two real ultrasound images, so that all are similar. Some get a copy with the combined edits."""
    images = list(load_suite_dataset(data / "suite" / "Dataset104_FetalHead")[0].values())
    rng, cases = np.random.default_rng(0), [f"case{index}" for index in range(LARGE_COUNT)]
    with use_temporary_directories():
        dataset = Dataset("Dataset001_Large")
        write_json(dataset.raw / "dataset.json", {"labels": {"background": 0}, "file_ending": ".png"})
        (dataset.raw / "imagesTr").mkdir()
        image, seconds = None, []
        for index, case in enumerate(cases):
            if index % 2 and index < 2 * LARGE_COPY_COUNT:
                image = EDITS["combined"](image, rng)
            else:
                pair = [
                    np.roll(images[source], rng.integers(-20, 20, 2), (0, 1)) for source in rng.choice(len(images), 2)
                ]
                image = pair[0] // 2 + pair[1] // 2
            Image.fromarray(image).save(dataset.raw / "imagesTr" / f"{case}_0000.png", compress_level=0)
        for _ in range(2):
            start = time.process_time()
            record = get_copy_record(dataset, cases)
            seconds.append(time.process_time() - start)
    groups = {case: group for group in record["groups"] for case in group}
    detected = sum(cases[2 * index] in groups.get(cases[2 * index + 1], ()) for index in range(LARGE_COPY_COUNT))
    return {"images": len(record["signatures"]), "seconds": seconds, "detected": detected}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", choices=["accuracy", "speed"])


def run_benchmark(options: Namespace, harness: Harness) -> None:
    if "accuracy" in options.tasks or not options.tasks:
        columns = ["dataset", "images", "patients", "seconds", "groups across patients", "copies per edit"]
        print_row(*columns, *EDITS)
        for name, load_dataset in list_dataset_loaders(options.data).items():
            row = harness.measure({"dataset": name}, partial(measure_accuracy, load_dataset))
            print_row(*map(row.get, columns), *row["detected"])
    if "speed" in options.tasks or not options.tasks:
        row = harness.measure({"task": "speed"}, partial(measure_speed, options.data))
        print("{} images: {:.1f} s in the first run, {:.1f} s in the second".format(row["images"], *row["seconds"]))
        print(f"Detected {row['detected']} of {LARGE_COPY_COUNT} copies")
