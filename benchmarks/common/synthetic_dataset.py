"""A preprocessed dataset of noisy spheres, for timings that need no scans."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor, comp_blosc2_params
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.nnunet_compat import is_release_28, write_sampling_locations
from nnunet_meta.preprocessing.planning import get_data_directory
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.testing.plans import build_synthetic_plans
from nnunet_meta.utils.filesystem import write_json

CASE_COUNT, CLASS_COUNT = 5, 4


def write_synthetic_dataset(name: str, patch: Sequence[int], channels: int, batch: int, **labels: object) -> BasePlans:
    """Cases are a quarter wider than the patch. `labels` replaces entries of `dataset.json`."""
    base = build_synthetic_plans(patch, channels=channels, classes=CLASS_COUNT, batch=batch)
    base.plans["configurations"][base.configuration_name]["use_mask_for_norm"] = [channels > 1] * channels
    base = replace(base, plans=base.plans | {"dataset_name": name}, dataset_json=base.dataset_json | labels)
    dataset, rng = Dataset(name), np.random.default_rng(0)
    directory = get_data_directory(dataset, base)
    directory.mkdir(parents=True)
    write_json(dataset.preprocessed / "dataset_fingerprint.json", {})
    names = [f"case_{case}" for case in range(CASE_COUNT)]
    write_json(dataset.preprocessed / "splits_final.json", [{"train": names[1:], "val": names[:1]}])
    shape = [7, *(side * 5 // 4 for side in patch)][-3:]
    blocks, chunks = comp_blosc2_params((channels, *shape), tuple(patch))
    mask_blocks, mask_chunks = comp_blosc2_params((1, *shape), tuple(patch), 2)
    for case in names:
        axes = np.meshgrid(*(np.linspace(-1, 1, side, dtype=np.float32) for side in shape), indexing="ij", sparse=True)
        radius = np.sqrt(sum((axis - rng.uniform(-0.2, 0.2)) ** 2 for axis in axes))
        mask = (CLASS_COUNT - 1 - np.digitize(radius, [0.2, 0.35, 0.5, 1.2]))[None].astype(np.int16)
        image = (rng.standard_normal((channels, *shape), np.float32) + mask) * (mask >= 0)
        locations = DefaultPreprocessor._sample_foreground_locations(mask, list(range(1, CLASS_COUNT)))
        if "ignore" in base.dataset_json["labels"]:
            locations[(-1, *range(CLASS_COUNT))] = locations[1]
            mask[..., :4] = CLASS_COUNT
        properties = {"class_locations": locations} if is_release_28() else {}
        nnUNetDatasetBlosc2.save_case(
            image, mask, properties, str(directory / case), chunks, blocks, mask_chunks, mask_blocks
        )
    write_sampling_locations(directory, PlansManager(base.plans).get_label_manager(base.dataset_json), thread_count=1)
    return base
