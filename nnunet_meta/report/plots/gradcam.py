"""Grad-CAM (Selvaraju et al. 2017) for any segmentation network."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate


def compute_grad_cam(network: nn.Module, patch: Tensor, *, has_background: bool) -> Tensor:
    """A heatmap in [0, 1] over `patch`: the maximum over the maps of the classes predicted there.

    The target layer is the input of the last convolution. In any earlier layer, the instance norm that
    follows would cancel the mean gradient, which is Grad-CAM's weight.
    """
    features: list[Tensor] = []

    def capture_features(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        features[:] = [inputs[0].detach().requires_grad_()]
        return (features[0], *inputs[1:])

    with ExitStack() as hooks, torch.enable_grad():
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):
                hooks.enter_context(module.register_forward_pre_hook(capture_features))
        logits = network(patch[None])[0]
        margins = logits[1:] - logits[0] if has_background else logits
        masks = (margins > 0) & (margins == margins.amax(0)) if has_background else margins > 0
        targets = [margin[mask].sum() for margin, mask in zip(margins, masks, strict=True) if mask.any()]
        maps = [_compute_activation_map(features[0], target) for target in targets or [margins.amax(0).sum()]]
    mode = "bilinear" if patch.ndim == 3 else "trilinear"
    return interpolate(torch.stack(maps).amax(0), patch.shape[1:], mode=mode)[0, 0]


def _compute_activation_map(features: Tensor, target: Tensor) -> Tensor:
    gradient = torch.autograd.grad(target, features, retain_graph=True)[0]
    weights = gradient.mean(tuple(range(2, gradient.ndim)), keepdim=True)
    heatmap = (weights * features.detach()).sum(1, keepdim=True).relu()
    return heatmap / heatmap.max().clamp(min=torch.finfo(heatmap.dtype).tiny)
