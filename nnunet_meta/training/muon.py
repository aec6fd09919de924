"""Muon (Jordan et al. 2024) for convolution kernels, and AdamW for the other parameters.

`torch.optim.Muon` accepts only matrices. `timm.optim.Muon` accepts kernels, but cannot skip an overflowed step on the
device, as a CUDA graph requires. Both default to bfloat16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def is_kernel(shape: Sequence[int]) -> bool:
    """False for biases, normalization parameters and the narrow output layers."""
    return len(shape) > 1 and min(shape[0], torch.Size(shape[1:]).numel()) >= 8


def orthogonalize_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Move the singular values of each matrix close to 1. Their shorter sides must be equal."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_wide = [len(matrix) <= matrix.shape[1] for matrix in matrices]
    # Each step multiplies by a polynomial of the Gram matrix. Kernels are wide, so accumulating these small
    # factors and applying their product once needs under half the operations.
    gram = torch.stack([m @ m.T if wide else m.T @ m for m, wide in zip(matrices, is_wide, strict=True)])
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_min(1e-14)[:, None, None]
    gram /= squared_norms
    product = None
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor * squared_norms.rsqrt() if product is None else factor @ product
        if step < NEWTON_SCHULZ_STEPS - 1:
            gram = factor @ gram @ factor
    assert product is not None
    return [left @ m if wide else m @ left.T for left, m, wide in zip(product, matrices, is_wide, strict=True)]


class Muon(torch.optim.AdamW):
    """A single optimizer, so that nnU-Net's gradient scaler, schedule and checkpoints need no special case.

    Like a fused optimizer, it skips the step on the device if the scaler sets `found_inf`. Gradients must be unscaled.
    """

    def __init__(self, parameters: Iterable[Tensor], *, lr: float, momentum: float, weight_decay: float) -> None:
        tensors = list(parameters)
        groups: list[dict[str, Any]] = [
            {"params": [tensor for tensor in tensors if is_kernel(tensor.shape)], "momentum": momentum},
            {"params": [tensor for tensor in tensors if not is_kernel(tensor.shape)]},
        ]
        super().__init__(groups, lr=lr, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        if kernels := [kernel for kernel in group["params"] if kernel.grad is not None]:
            self._step_kernels(kernels, group)
        return super().step(closure)

    def _step_kernels(self, kernels: list[Tensor], group: dict[str, Any]) -> None:
        found_inf = getattr(self, "found_inf", None)
        is_finite = 1.0 if found_inf is None else 1 - found_inf.clamp_max(1).view(())
        gradients = [_pop_gradient(kernel, may_overflow=found_inf is not None) for kernel in kernels]
        velocities = [self._get_velocity(kernel) for kernel in kernels]
        differences = torch._foreach_sub(gradients, velocities)
        torch._foreach_mul_(differences, is_finite * (1 - group["momentum"]))
        torch._foreach_add_(velocities, differences)
        # Nesterov momentum.
        torch._foreach_lerp_(gradients, velocities, group["momentum"])

        indices_by_size: dict[int, list[int]] = defaultdict(list)
        matrices = [_view_as_matrix(direction) for direction in gradients]
        for index, matrix in enumerate(matrices):
            indices_by_size[min(matrix.shape)].append(index)
        for indices in indices_by_size.values():
            for index, update in zip(
                indices, orthogonalize_matrices([matrices[index] for index in indices]), strict=True
            ):
                matrices[index] = update
        weights = [_view_as_matrix(kernel) for kernel in kernels]
        torch._foreach_mul_(matrices, [max(1.0, len(matrix) / matrix.shape[1]) ** 0.5 for matrix in matrices])
        torch._foreach_add_(matrices, weights, alpha=group["weight_decay"])
        torch._foreach_mul_(matrices, is_finite * group["lr"])
        torch._foreach_sub_(weights, matrices)

    def _get_velocity(self, kernel: Tensor) -> Tensor:
        state = self.state[kernel]
        if not state:
            # AdamW expects a step count in every state that it loads.
            state.update(velocity=torch.zeros_like(kernel), step=torch.zeros(()))
        return state["velocity"]


def _pop_gradient(kernel: Tensor, *, may_overflow: bool) -> Tensor:
    """Clear `kernel.grad`, so that AdamW skips `kernel`."""
    gradient, kernel.grad = kernel.grad, None
    assert gradient is not None
    return gradient.nan_to_num_(0, 0, 0) if may_overflow else gradient


def _view_as_matrix(kernel: Tensor) -> Tensor:
    """Also for channels-last kernels: the update does not depend on the column order."""
    return (kernel if kernel.is_contiguous() else kernel.movedim(1, -1)).view(len(kernel), -1)
