import multiprocessing
import threading
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy.stats import ks_2samp

from nnunet_meta.commands.plan import plan
from nnunet_meta.training.data import batch_generator, loader, memory_budget
from nnunet_meta.training.data.batch_generator import BatchGenerator, TargetEncoder, seed_host_generators
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.data.patches import CropWindows
from nnunet_meta.training.data.prefetch import iterate_batches
from tests.helpers.support import DATASETS, TINY_RECIPE, build_trainer, open_tiny_trainer, read_dataset_folds


def load_batches(dataset, batch_count, start_index=0, thread_count=0, case_cache=None, is_masked=False, **keys):
    with open_tiny_trainer(dataset, **keys) as trainer:
        trainer.case_cache = case_cache or trainer.case_cache
        trainer.configuration_manager.configuration["use_mask_for_norm"] = [is_masked]
        generator = trainer.create_batch_generator(read_dataset_folds(dataset)[0].train, training=True)
        return list(islice(iterate_batches(generator, start_index, thread_count), batch_count))


def flatten_batches(batches):
    return torch.cat([tensor.flatten() for batch in batches for tensor in (batch["data"], *batch["target"])])


def compute_statistics(batches):
    """Of the last sample of each batch, which is oversampled, and then of the first."""
    for index in (-1, 0):
        images = torch.stack([batch["data"][index, 0] for batch in batches])
        masks = torch.stack([batch["target"][0][index, 0] for batch in batches]) > 0
        for values in (images, images**2, images.diff().abs(), images == 0):
            yield values.flatten(1).float().mean(1)
        for axis in range(1, masks.ndim):
            yield masks.chunk(2, axis)[0].flatten(1).sum(1)


def describe_targets(batch):
    return [(target.shape, target.dtype) for target in batch["target"]]


@pytest.mark.parametrize(("kind", "patch_size"), [("2d", [16, 16]), ("3d-ignore", [16, 16, 16])])
def test_batch_distribution_matches_nnunet(copy_dataset, kind, patch_size, monkeypatch):
    dataset, batch_count = copy_dataset(kind), 300
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    with open_tiny_trainer(dataset, patch_size=patch_size) as trainer:
        trainer.configuration_manager.configuration["use_mask_for_norm"] = [True]
        seed_host_generators(0)
        nnunet_loader = nnUNetTrainer.get_dataloaders(trainer)[0]
        expected = [next(nnunet_loader) for _ in range(batch_count)]
    batches = load_batches(dataset, batch_count, is_masked=True, patch_size=patch_size)
    assert describe_targets(batches[0]) == describe_targets(expected[0])
    for pair in zip(compute_statistics(batches), compute_statistics(expected), strict=True):
        assert ks_2samp(*(values.numpy().round(4) for values in pair)).pvalue > 1e-3


@pytest.mark.parametrize("kind", DATASETS)
def test_target_encoder_matches_nnunet(copy_dataset, kind):
    with open_tiny_trainer(copy_dataset(kind)) as trainer:
        labels, patch_size = trainer.label_manager, trainer.configuration_manager.patch_size
    ndim = len(patch_size)
    scales = [[1] * ndim, [1] + [0.5] * (ndim - 1), [0.25] * ndim]
    regions = labels.foreground_regions if labels.has_regions else None
    transform = nnUNetTrainer.get_validation_transforms(scales, regions=regions, ignore_label=labels.ignore_label)
    masks = torch.from_numpy(np.random.default_rng(0).integers(-1, 4, (1, 1, *patch_size), np.int16))
    expected = transform(segmentation=masks[0].clone())["segmentation"]
    assert all(map(torch.equal, (target[0] for target in TargetEncoder(labels, scales)(masks)), expected, strict=True))


@pytest.mark.parametrize("is_masked", [True, False])
def test_masked_channel_stays_zero_outside_the_case(dataset, is_masked):
    # The patch is larger than the cases.
    batches = load_batches(dataset, 10, is_masked=is_masked, patch_size=[64, 64], augmentation="pso-ga-unet")
    assert (torch.cat([batch["data"][..., 0, 0] for batch in batches]) == 0).all() == is_masked


def test_batch_generator_mirrors_only_mirror_axes(dataset):
    with open_tiny_trainer(dataset, mirror_axes=[1], batch_size=16) as trainer:
        block = trainer.create_batch_generator(read_dataset_folds(dataset)[0].train, training=True).sample_block(0)
    assert block.extractor._direct_windows.flips.mean(0) == pytest.approx([0, 0, 0.5], abs=0.1)


def test_batches_are_independent_of_start_index_threads_and_caching(dataset, monkeypatch):
    expected = flatten_batches(load_batches(dataset, 70)[40:])
    assert torch.equal(flatten_batches(load_batches(dataset, 30, start_index=40, thread_count=3)), expected)
    monkeypatch.setattr(memory_budget, "get_spare_bytes", lambda _: 0)
    empty_cache = CaseCache(dataset.preprocessed / "nnUNetPlans_2d")
    assert torch.equal(flatten_batches(load_batches(dataset, 30, start_index=40, case_cache=empty_cache)), expected)
    assert not isinstance(empty_cache[read_dataset_folds(dataset)[0].train[0]].image, np.ndarray)


@pytest.mark.parametrize(("kind", "keys"), [("2d", {"augmentation": "pso-ga-unet"}), ("3d-ignore", {})])
def test_device_cases_give_same_batches_as_host_cases(copy_dataset, kind, keys, monkeypatch):
    dataset = copy_dataset(kind)
    monkeypatch.setattr(batch_generator, "MAX_BATCHES_PER_BLOCK", 4)
    monkeypatch.setattr(BatchGenerator, "count_blocks_before_upload", lambda _: 1)
    expected = flatten_batches(load_batches(dataset, 20, start_index=5, is_masked=True, **keys))
    free_bytes = iter([0, 2**40])
    monkeypatch.setattr(batch_generator, "get_free_device_bytes", lambda _: next(free_bytes))
    with mock.patch.object(CropWindows, "gather_crops", autospec=True, side_effect=CropWindows.gather_crops) as gather:
        batches = load_batches(dataset, 20, start_index=5, thread_count=2, is_masked=True, **keys)
    assert torch.equal(flatten_batches(batches), expected)
    assert gather.call_count > 4


def test_reader_error_propagates_and_leaves_no_thread(dataset, monkeypatch):
    def raise_read_error(*_, **__):
        assert threading.current_thread() is not threading.main_thread()
        assert multiprocessing.active_children() == children
        raise OSError("Stale file handle")

    trainer = build_trainer(plan(1, set=TINY_RECIPE))
    threads, children = set(threading.enumerate()), multiprocessing.active_children()
    monkeypatch.setattr(loader, "count_loader_threads", lambda _: 2)
    monkeypatch.setattr(CropWindows, "read_crops", raise_read_error)
    with pytest.raises(OSError, match="Stale file handle"):
        trainer.run_training()
    assert set(threading.enumerate()) <= threads
