"""Synthetic scans of noisy balls, and model directories trained on them for a few steps."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch.nn.functional import cross_entropy

from nnunet_meta.inference.case_summary import TABLE_FILE
from nnunet_meta.inference.mask_resampling import DEFAULT_RESAMPLING_ARGUMENTS
from nnunet_meta.io.scan import Scan
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.resolver import apply_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.topology import compute_total_strides
from nnunet_meta.testing.plans import build_synthetic_plans
from nnunet_meta.utils.filesystem import JsonDict, read_json, write_json

CLASSES, DATASET = 3, "Dataset999_None"
SMALL_RECIPE = {"filters": 8, "max_filters": 16}


def generate_ball(
    shape: Sequence[int], channels: int, seed: int, head: Sequence[int] | None = None, classes: int = CLASSES
) -> tuple[np.ndarray, ...]:
    """An image and its mask. `head` is the extent of an ellipsoid outside which the image is zero."""
    rng = np.random.default_rng(seed)
    axes = np.meshgrid(
        *(np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in shape), indexing="ij", sparse=True
    )
    axes = [2 * axis / side for axis, side in zip(axes, head or shape, strict=True)]
    radius = np.sqrt(sum((axis - rng.uniform(-0.2, 0.2)) ** 2 for axis in axes))
    mask = classes - 1 - np.digitize(radius, np.linspace(0.4, 0.65, classes - 1))
    image = 300 + 100 * mask.astype(np.float32) + 20 * rng.standard_normal((channels, *shape), np.float32)
    return (image * (sum(axis**2 for axis in axes) < 1) if head else image).astype(np.int16), mask


def make_image(voxels, orientation):
    """The same physical volume for every `orientation`."""
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((0.75, 1.25, 1.0))
    image.SetOrigin((3, -7, 11))
    return sitk.DICOMOrient(image, orientation)


def make_channels(*orientations):
    channels = generate_ball((9, 14, 16), 3, 0, head=(8, 13, 15))[0]
    return [make_image(voxels, orientation) for voxels, orientation in zip(channels, orientations, strict=False)]


def write_case(directory, case, channels):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(channels):
        sitk.WriteImage(image, directory / f"{case}_{index:04}.nii.gz")


def write_scans(
    directory: Path,
    cases: int,
    shape: Sequence[int],
    channels: int,
    head: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    classes: int = CLASSES,
) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for case in range(cases):
        for channel, voxels in enumerate(generate_ball(shape, channels, 1000 + case, head, classes)[0]):
            Scan.spaced(voxels, spacing or [1] * len(shape)).save(directory / f"case{case:03}_{channel:04}.nii.gz")
    return directory


def write_model(
    results: Path,
    patch: Sequence[int],
    channels: int,
    keys: JsonDict | None,
    *,
    steps: int,
    folds: int = 1,
    device: str = "cpu",
    spacing: Sequence[float] | None = None,
    classes: int = CLASSES,
) -> Path:
    """`keys` is a recipe. Without one, the network and the trainer are nnU-Net's own."""
    base = build_synthetic_plans(patch, spacing, channels=channels, classes=classes)
    configuration = base.configuration | {
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [channels > 1] * channels,
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": DEFAULT_RESAMPLING_ARGUMENTS,
    }
    trainer = "nnUNetTrainer" if keys is None else "nnUNetTrainerMeta"
    if keys is not None:
        configuration = apply_recipe(configuration, Recipe.parse(keys, "recipe"))
    directory = results / DATASET / f"{trainer}__nnUNetPlans__{base.configuration_name}"
    plans = base.build_plans(configuration, "nnUNetPlans") | {
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(channels)},
    }
    write_json(directory / "plans.json", plans)
    write_json(directory / "dataset.json", base.dataset_json | {"file_ending": ".nii.gz"})
    for fold in range(folds):
        torch.manual_seed(fold)
        if keys is None:
            network = get_network_from_plans(*configuration["architecture"].values(), channels, classes, True, False)
        else:
            network = build_network(configuration, channels, classes, deep_supervision=False)
        # The smallest crops that leave the coarsest stage more than one voxel.
        strides = compute_total_strides(configuration["architecture"]["arch_kwargs"]["strides"])
        crop = [min(side, max(2 * step, 32)) for side, step in zip(patch, strides, strict=True)]
        _train_network(network.to(device), crop, channels, classes, steps, device)
        (directory / f"fold_{fold}").mkdir()
        checkpoint = {
            "network_weights": network.cpu().state_dict(),
            "trainer_name": trainer,
            "init_args": {"configuration": base.configuration_name},
            "inference_allowed_mirroring_axes": tuple(range(len(patch))),
        }
        torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")
    return directory


def edit_model(model: Path, plans=(), configuration=(), dataset_json=()) -> None:
    """Updates keys of the plans, of their only configuration, and of `dataset.json`."""
    stored = read_json(model / "plans.json") | dict(plans)
    next(iter(stored["configurations"].values())).update(configuration)
    write_json(model / "plans.json", stored)
    write_json(model / "dataset.json", read_json(model / "dataset.json") | dict(dataset_json))


def read_summary_table(output_directory: Path) -> list[dict[str, str]]:
    with (output_directory / TABLE_FILE).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def _train_network(
    network: torch.nn.Module, crop: Sequence[int], channels: int, classes: int, steps: int, device: str
) -> None:
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for step in range(steps):
        image, mask = (
            torch.from_numpy(part)[None].to(device) for part in generate_ball(crop, channels, step, classes=classes)
        )
        optimizer.zero_grad()
        cross_entropy(network((image - image.float().mean()) / image.float().std()), mask).backward()
        optimizer.step()
