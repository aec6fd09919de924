"""The loss for each value of the recipe key `loss`. Every Dice term is nnU-Net's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid

FOCAL_GAMMA = 2
# In voxels of the axis with the finest spacing.
MAX_DISTANCE_VOXELS = 10


def compute_distance_transform(mask: Tensor, spacing: Sequence[float], max_distance: float) -> Tensor:
    """Return the Euclidean distance to `mask` over the last `len(spacing)` axes, clipped at `max_distance`."""
    squared = torch.where(mask, 0.0, float(max_distance) ** 2)
    for axis, step in enumerate(spacing, start=mask.ndim - len(spacing)):
        previous, size = squared.clone(), mask.shape[axis]
        for shift in range(1, min(size, math.ceil(max_distance / step))):
            candidates, length = previous + (shift * step) ** 2, size - shift
            for destination, source in ((0, shift), (shift, 0)):
                squared.narrow(axis, destination, length).clamp_max_(candidates.narrow(axis, source, length))
    return squared.sqrt_()


class LossTargets(NamedTuple):
    one_hot: Tensor
    """One channel per label or region. All are false on the ignore label."""
    is_annotated: Tensor

    def compute_masked_mean(self, values: Tensor) -> Tensor:
        return (values * self.is_annotated).sum() / (self.is_annotated.sum() * values.shape[1]).clamp_min(1)


class _MaskedLoss(nn.Module):
    """Skips the ignore label. As in nnU-Net, labels share a softmax, and each region has a sigmoid."""

    def __init__(self, dice: nn.Module, label_manager: LabelManager, configuration: ConfigurationManager) -> None:
        super().__init__()
        self.dice, self.has_regions = dice, label_manager.has_regions
        self.foreground = slice(0 if self.has_regions else 1, None)
        patch_size, spacing = configuration.patch_size, configuration.spacing
        self.extent = [size * step / min(spacing) for size, step in zip(patch_size, spacing, strict=True)]

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        class_count = logits.shape[1]
        if self.has_regions:
            # An extra last channel marks the ignore label, if there is one.
            is_annotated = ~target[:, class_count:].bool().any(1, keepdim=True)
            one_hot = target[:, :class_count].bool() & is_annotated
        else:
            one_hot = target == torch.arange(class_count, device=target.device).view(-1, *[1] * len(self.extent))
            is_annotated = one_hot.any(1, keepdim=True)
        return self.compute_loss(logits.float(), LossTargets(one_hot, is_annotated))

    def compute_loss(self, logits: Tensor, targets: LossTargets) -> Tensor:
        raise NotImplementedError

    def compute_log_likelihoods(self, logits: Tensor, targets: LossTargets) -> Tensor:
        """Treat each output channel as a binary classifier."""
        if self.has_regions:
            return logsigmoid(torch.where(targets.one_hot, logits, -logits))
        positive = logits.log_softmax(1)
        return torch.where(targets.one_hot, positive, torch.log1p(-positive.exp().clamp_max(1 - 1e-6)))

    def compute_distance(self, mask: Tensor) -> Tensor:
        """0 on `mask`, and 1 from `MAX_DISTANCE_VOXELS` on, at any deep supervision scale."""
        spacing = [extent / size for extent, size in zip(self.extent, mask.shape[2:], strict=True)]
        return compute_distance_transform(mask[:, self.foreground], spacing, MAX_DISTANCE_VOXELS) / MAX_DISTANCE_VOXELS


class BinaryCrossEntropyLoss(_MaskedLoss):
    def compute_loss(self, logits: Tensor, targets: LossTargets) -> Tensor:
        return -targets.compute_masked_mean(self.compute_log_likelihoods(logits, targets))


class FocalLoss(_MaskedLoss):
    """Lin et al. 2017."""

    def compute_loss(self, logits: Tensor, targets: LossTargets) -> Tensor:
        if self.has_regions:
            log_likelihoods = self.compute_log_likelihoods(logits, targets)
        else:
            log_likelihoods = (logits.log_softmax(1) * targets.one_hot).sum(1, keepdim=True)
        return -targets.compute_masked_mean((1 - log_likelihoods.exp()) ** FOCAL_GAMMA * log_likelihoods)


class BoundaryLoss(_MaskedLoss):
    """Kervadec et al. 2019. As there, it includes Dice, because the boundary term alone converges to empty masks."""

    def compute_loss(self, logits: Tensor, targets: LossTargets) -> Tensor:
        one_hot, is_annotated = targets
        signed_distance = self.compute_distance(one_hot) - self.compute_distance(is_annotated & ~one_hot)
        probabilities = logits.sigmoid() if self.has_regions else logits.softmax(1)
        dice = self.dice(logits, one_hot, loss_mask=is_annotated)
        return dice + targets.compute_masked_mean(probabilities[:, self.foreground] * signed_distance)


class WeightedDiceLoss(_MaskedLoss):
    """The voxel weight is 2 on the structure, and falls to 1 with the distance from it."""

    def compute_loss(self, logits: Tensor, targets: LossTargets) -> Tensor:
        weights = (2 - self.compute_distance(targets.one_hot)) * targets.is_annotated
        return self.dice(logits, targets.one_hot, loss_mask=weights)


class _IgnoreLabelLoss(nn.Module):
    """nnU-Net's `DC_and_CE_loss` without its host synchronization, which tests whether any voxel is annotated."""

    def __init__(self, compound: Any) -> None:
        super().__init__()
        self.compound = compound

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        compound, is_annotated = self.compound, target != self.compound.ignore_label
        dice = compound.dc(logits, target * is_annotated, loss_mask=is_annotated)
        total = cross_entropy(logits, target[:, 0].long(), ignore_index=compound.ignore_label, reduction="sum")
        return compound.weight_ce * total / is_annotated.sum().clamp_min(1) + compound.weight_dice * dice


LOSSES: dict[str, type[_MaskedLoss]] = {
    "bce": BinaryCrossEntropyLoss,
    "focal": FocalLoss,
    "boundary": BoundaryLoss,
    "weighted_dice": WeightedDiceLoss,
}


def build_loss(name: str, compound: Any, label_manager: LabelManager, configuration: ConfigurationManager) -> nn.Module:
    """`compound` is nnU-Net's sum of Dice and cross-entropy."""
    if name in LOSSES:
        return LOSSES[name](compound.dc, label_manager, configuration)
    if name == "dice":
        compound.weight_ce = 0
    if name == "ce":
        compound.weight_dice = 0
    return _IgnoreLabelLoss(compound) if label_manager.has_ignore_label and not label_manager.has_regions else compound
