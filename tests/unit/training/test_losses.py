from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy.ndimage import distance_transform_edt

from nnunet_meta.training.data.batch_generator import TargetEncoder
from nnunet_meta.training.losses import LOSSES, build_loss, compute_distance_transform

LABELS = {"background": 0, "edge": 1, "core": 2}
REGIONS = {"background": 0, "whole": [1, 2], "core": 2}
IGNORE = {"ignore": 3}
# The patch size and the labels of each kind of dataset.
KINDS = {
    "2d": ((32, 32), LABELS),
    "3d": ((12, 12, 12), LABELS),
    "2d-regions-ignore": ((32, 32), REGIONS | IGNORE),
    "3d-regions": ((12, 12, 12), REGIONS),
    "3d-ignore": ((12, 12, 12), LABELS | IGNORE),
}
KINDS_WITH_IGNORE = [kind for kind in KINDS if "ignore" in kind]


def build_label_manager(kind):
    return LabelManager(KINDS[kind][1], regions_class_order=[1, 2] if "regions" in kind else None)


def build_test_loss(kind, name):
    patch_size, label_manager = KINDS[kind][0], build_label_manager(kind)
    configuration = SimpleNamespace(patch_size=patch_size, spacing=[1] * len(patch_size), batch_dice=kind[0] == "2")
    trainer = object.__new__(nnUNetTrainer)
    trainer.label_manager, trainer.configuration_manager = label_manager, configuration
    trainer.is_ddp, trainer.enable_deep_supervision, trainer._do_i_compile = False, False, lambda: False
    return build_loss(name, trainer._build_loss(), label_manager, configuration)


def build_target(kind):
    """Two nested boxes, partly covered by the ignore label if the kind has one."""
    ndim, label_manager = len(KINDS[kind][0]), build_label_manager(kind)
    masks = torch.zeros(2, 1, *KINDS[kind][0], dtype=torch.int16)
    masks[:, :, *[slice(2, 10)] * ndim] = 1
    masks[:, :, *[slice(4, 8)] * ndim] = 2
    if label_manager.has_ignore_label:
        masks[..., :5] = label_manager.ignore_label
    return TargetEncoder(label_manager, [[1] * ndim])(masks)[0]


def decode_target(target, label_manager):
    """Return the one-hot reference and the mask of the ignore label."""
    class_count = label_manager.num_segmentation_heads
    if label_manager.has_regions:
        return target[:, :class_count].bool(), target[:, class_count:].bool().any(1, keepdim=True)
    return torch.cat([target == label for label in range(class_count)], dim=1), target == class_count


@pytest.mark.parametrize("seed", range(6))
def test_distance_transform_matches_scipy_up_to_max_distance(seed):
    rng = np.random.default_rng(seed)
    spacing = rng.uniform(1, 4, size=2 + seed % 2)
    mask = rng.random(rng.integers(3, 30, size=len(spacing))) < 0.01
    mask.flat[0] = True
    expected = np.minimum(distance_transform_edt(~mask, sampling=spacing), 10)
    np.testing.assert_allclose(compute_distance_transform(torch.tensor(mask), spacing, 10), expected, rtol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_loss_descent_converges_to_reference_and_skips_ignored_voxels(kind, name):
    loss, target, label_manager = build_test_loss(kind, name), build_target(kind), build_label_manager(kind)
    expected, is_ignored = decode_target(target, label_manager)
    logits = torch.zeros(expected.shape, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.5)
    for _ in range(20):
        optimizer.zero_grad()
        loss(logits, target).backward()
        optimizer.step()
    prediction = logits > 0 if label_manager.has_regions else logits == logits.amax(1, keepdim=True)
    assert is_ignored.any() == (kind in KINDS_WITH_IGNORE)
    assert torch.equal(prediction & ~is_ignored, expected & ~is_ignored)
    assert not (logits * is_ignored).any()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("kind", KINDS_WITH_IGNORE)
def test_loss_has_zero_gradient_if_all_voxels_are_ignored(kind, name):
    target, label_manager = build_target(kind), build_label_manager(kind)
    logits = torch.randn(decode_target(target, label_manager)[0].shape, requires_grad=True)
    target.fill_(1 if label_manager.has_regions else label_manager.ignore_label)
    build_test_loss(kind, name)(logits, target).backward()
    assert not logits.grad.any()


def test_distance_losses_weight_false_voxels_by_distance():
    target = torch.zeros(1, 1, 32, 32)
    target[..., 0, 0] = 1

    def compute_gradients(name):
        logits = torch.zeros(1, 3, 32, 32, requires_grad=True)
        build_test_loss("2d", name)(logits, target).backward()
        return logits.grad[0, 1, 0, [1, 5, 10, 20]]

    at_1, at_5, at_10, at_20 = compute_gradients("boundary")
    assert at_1 < at_5 < at_10 == at_20
    gradients = compute_gradients("weighted_dice")
    assert (gradients / gradients[-1]).tolist() == pytest.approx([1.9, 1.5, 1, 1], abs=1e-3)
