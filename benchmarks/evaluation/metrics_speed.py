"""Speed and memory of the metrics.

`arrays` times masks in memory against MONAI, surface-distance and MedPy. `command` times Dice for a directory
against `nnUNetv2_evaluate_folder`. `memory` measures the peak of `evaluate` for 100 and for 1,000 cases,
and `large` for one case of 512x512x900 voxels with stray voxels in the corners.

    taskset -c 0 python -m benchmarks evaluation.metrics_speed arrays --real DATA/ms-lesions
"""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from benchmarks.common.harness import Harness, Row, measure_command, run_command
from nnunet_meta.evaluation.scorer import CaseScorer
from nnunet_meta.io.geometry import Geometry
from nnunet_meta.io.nifti import encode_grid, write_nifti
from nnunet_meta.utils.filesystem import write_json
from nnunet_meta.utils.parallel import count_usable_cores

SHAPE = (155, 240, 240)
LARGE_SHAPE = (900, 512, 512)
SPACING = (1.0, 1.0, 1.0)
Mask = NDArray[Any]


def generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], width: int) -> Mask:
    coarse = rng.normal(size=[size // width + 2 for size in shape]).astype(np.float32)
    return ndimage.zoom(coarse, width, order=1)[tuple(map(slice, shape))]


def generate_tumor(seed: int, error: float = 4) -> tuple[Mask, Mask]:
    """An irregular mass of about 100 ml. The prediction has one false positive, and deviates by `error` voxels."""
    rng, shape = np.random.default_rng(seed), (100,) * 3
    offsets = np.indices(shape, np.float32) - 50
    depth = rng.uniform(26, 32) - np.linalg.norm(offsets, axis=0) + 5 * generate_smooth_noise(rng, shape, 12)
    reference, prediction = np.zeros((2, *SHAPE), np.uint8)
    box = tuple(slice(start, start + 100) for start in rng.integers(20, 50, 3))
    reference[box], prediction[box] = depth > 0, depth + error * generate_smooth_noise(rng, shape, 8) > 0
    prediction[tuple(slice(axis.stop - 12, axis.stop - 8) for axis in box)] = 1
    return reference, prediction


def generate_lesions(seed: int, count: int = 400) -> tuple[Mask, Mask]:
    """Small spheres throughout a brain's extent. A fifth are missed, as many are false, and the rest are perturbed."""
    rng, masks = np.random.default_rng(seed), np.zeros((2, *SHAPE), np.uint8)
    distance = np.linalg.norm(np.indices((13, 13, 13)) - 6, axis=0)
    for index in range(count * 6 // 5):
        corner, radius = rng.integers((10, 25, 40), (135, 205, 190)), rng.uniform(1, 4.5)
        for side in [(0,), (1,), (0, 1), (0, 1), (0, 1), (0, 1)][index % 6]:
            box = tuple(slice(start, start + 13) for start in corner + side * rng.integers(-1, 2, 3))
            masks[side][box] |= distance <= radius + side * rng.normal(0, 0.5)
    return masks[0], masks[1]


def load_real_lesions(directory: Path) -> Iterator[tuple[str, tuple[Mask, Mask]]]:
    """The raters' masks, against the brightest FLAIR voxels within 3 voxels of them."""
    for path in sorted(directory.glob("*/wmh.nii.gz")):
        mask, flair = (
            sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in (path, path.parent / "pre/FLAIR.nii.gz")
        )
        prediction = ndimage.binary_dilation(mask, iterations=3) & (flair > np.percentile(flair[mask > 0], 25))
        yield f"real lesions, patient {path.parent.name}", (mask.astype(np.uint8), prediction.astype(np.uint8))


def score_with_nnunet_meta(reference: Mask, prediction: Mask) -> dict[str, float]:
    return CaseScorer().score_arrays(reference, prediction, SPACING).scores["1"]


# Each peer computes the distances only once, and skips the metrics that it lacks or would recompute them for.
def score_with_monai(reference: Mask, prediction: Mask) -> float:
    import torch

    from tests.helpers.monai_metrics import metrics

    counts = metrics.get_confusion_matrix(*(torch.from_numpy(mask)[None, None] for mask in (prediction, reference)))
    for metric in ("f1 score", "threat score", "precision", "recall", "specificity", "accuracy", "mcc"):
        metrics.compute_confusion_matrix_metric(metric, counts)
    directed = compute_monai_distances(reference, prediction)
    pooled = torch.cat(directed)
    pooled.max(), pooled.mean(), (pooled <= 1).float().mean()
    return max(float(torch.quantile(distances, 0.95)) for distances in directed)


def compute_monai_distances(reference: Mask, prediction: Mask) -> Any:
    import torch

    from tests.helpers.monai_metrics import metrics

    tensors = (torch.from_numpy(mask.view(bool)) for mask in (prediction, reference))
    return metrics.utils.get_edge_surface_distance(*tensors, spacing=SPACING, symmetric=True)[1]


def score_with_surface_distance(reference: Mask, prediction: Mask) -> float:
    import surface_distance as peer

    masks = reference.view(bool), prediction.view(bool)
    distances = peer.compute_surface_distances(*masks, SPACING)
    peer.compute_dice_coefficient(*masks)
    peer.compute_average_surface_distance(distances)
    peer.compute_surface_dice_at_tolerance(distances, 1)
    peer.compute_robust_hausdorff(distances, 100)
    return peer.compute_robust_hausdorff(distances, 95)


def score_with_medpy(reference: Mask, prediction: Mask) -> float:
    from medpy.metric import binary

    for metric in (binary.dc, binary.jc, binary.precision, binary.recall, binary.specificity, binary.ravd):
        metric(prediction, reference)
    return binary.hd95(prediction, reference, SPACING)


SCORERS = {
    "nnunet-meta": score_with_nnunet_meta,
    "MONAI": score_with_monai,
    "surface-distance": score_with_surface_distance,
    "MedPy": score_with_medpy,
    "MONAI's distances alone": compute_monai_distances,
}


def time_arrays(options: Namespace, harness: Harness) -> None:
    warnings.simplefilter("ignore")
    pairs = {
        "tumor": generate_tumor(options.seed),
        "tumor, poor prediction": generate_tumor(options.seed, 12),
        "400 lesions": generate_lesions(options.seed),
    }
    for name, masks in (pairs | dict(load_real_lesions(options.real) if options.real else ())).items():
        scores = score_with_nnunet_meta(*masks)
        assert np.isclose(scores["hd95"], score_with_monai(*masks), atol=1e-3)
        sides = {side: partial(function, *masks) for side, function in SCORERS.items()}
        seconds = harness.time_interleaved({"masks": name, "seed": options.seed}, sides, options.rounds)
        ratio = min(list(seconds.values())[1:]) / seconds["nnunet-meta"]
        times = ", ".join(f"{side} {1000 * value:.0f} ms" for side, value in seconds.items())
        print(f"{name} {masks[0].shape}, Dice {scores['dice']:.2f}, HD95 {scores['hd95']:.1f}: {times}; {ratio:.1f}x")


def write_masks(root: Path, case_count: int, seed: int) -> tuple[Path, Path]:
    """Write four distinct tumors with two labels. The other cases are links to them."""
    directories = root / "reference", root / "prediction"
    for case in range(case_count):
        for directory, mask in zip(directories, generate_tumor(seed + case) if case < 4 else (None, None), strict=True):
            directory.mkdir(parents=True, exist_ok=True)
            if mask is None:
                (directory / f"{case}.nii.gz").hardlink_to(directory / f"{case % 4}.nii.gz")
            else:
                mask[:80] *= 2
                sitk.WriteImage(sitk.GetImageFromArray(mask), directory / f"{case}.nii.gz")
    return directories


def time_commands(options: Namespace, harness: Harness) -> None:
    with TemporaryDirectory() as directory:
        root = Path(directory)
        write_json(root / "plans.json", {})
        write_json(root / "labels.json", {"labels": {"background": 0, "a": 1, "b": 2}, "file_ending": ".nii.gz"})
        files = ("-djfile", root / "labels.json", "-pfile", root / "plans.json", "-o", root / "summary.json")
        inputs = {f"{count} tumors": write_masks(root / str(count), count, options.seed) for count in (5, 60)}
        for name, paths in (inputs | ({options.real.name: (options.real,) * 2} if options.real else {})).items():
            sides = {
                "Dice": partial(run_command, "nnunet-meta", "evaluate", *paths, "--metrics", "dice"),
                "all metrics": partial(run_command, "nnunet-meta", "evaluate", *paths),
                "nnU-Net": partial(
                    run_command, "nnUNetv2_evaluate_folder", *paths, *files, "-np", count_usable_cores()
                ),
            }
            seconds = harness.time_interleaved({"masks": name, "seed": options.seed}, sides, options.rounds)
            times = ", ".join(f"{side} {value:.2f} s" for side, value in seconds.items())
            print(f"{name}: {times}; {seconds['nnU-Net'] / seconds['Dice']:.1f}x")


def measure_memory(options: Namespace, harness: Harness) -> None:
    def measure_cases(count: int) -> Row:
        with TemporaryDirectory() as directory:
            paths = write_masks(Path(directory), count, options.seed)
            return measure_command("nnunet-meta", "evaluate", *paths, "--json")._asdict()

    for count in (100, 1000):
        row = harness.measure({"cases": count, "seed": options.seed}, partial(measure_cases, count))
        print(f"{count} cases: {row['peak_megabytes']} MB")


def measure_large_case(options: Namespace, harness: Harness) -> None:
    def measure_organ(radius: int) -> Row:
        reference = np.zeros(LARGE_SHAPE, np.uint8)
        y, x = np.ogrid[-256:256, -256:256]
        for z, plane in enumerate(reference, -len(reference) // 2):
            plane[x**2 + y**2 < radius**2 - z**2] = 1
        prediction = np.roll(reference, 2)
        prediction[0, 0, 0] = prediction[-1, -1, -1] = 1
        with TemporaryDirectory() as root:
            paths = Path(root, "reference"), Path(root, "prediction")
            for path, mask in zip(paths, (reference, prediction), strict=True):
                path.mkdir()
                write_nifti(
                    path / "case.nii.gz", mask, encode_grid(Geometry(SPACING, (0, 0, 0), tuple(np.eye(3).flat)))
                )
            return measure_command("nnunet-meta", "evaluate", *paths)._asdict()

    for radius in (100, 200):
        row = harness.measure({"radius": radius}, partial(measure_organ, radius))
        print(f"a sphere of radius {radius}: {row['peak_megabytes']} MB")


TASKS = {"arrays": time_arrays, "command": time_commands, "memory": measure_memory, "large": measure_large_case}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--real", type=Path, help="arrays: cases in the WMH layout; command: masks of labels 1 and 2")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    TASKS[options.task](options, harness)
