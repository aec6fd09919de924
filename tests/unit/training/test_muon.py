import pytest
import torch

from nnunet_meta.training.muon import NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS, Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(8, 72), (64, 16), (32, 32)])
def test_orthogonalize_matches_iteration_on_singular_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        values = a * values + b * values**3 + c * values**5
    assert torch.allclose(
        torch.stack(orthogonalize_matrices(matrices)).double(), left @ values.diag_embed() @ right, atol=5e-3
    )


def test_orthogonalize_bounds_rank_one_gradient():
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(20, 64, 1, generator=generator) @ torch.randn(20, 1, 576, generator=generator)
    assert torch.linalg.matrix_norm(torch.stack(orthogonalize_matrices(matrices)), ord=2).max() < 1.3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_steps_match_torch_muon_and_adamw(layout):
    generator = torch.Generator().manual_seed(0)
    kernel, bias = torch.zeros(16, 8, 3, 3).to(memory_format=layout), torch.zeros(16)
    matrix, expected_bias = torch.zeros(16, 72), torch.zeros(16)
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([kernel, bias], momentum=0.95, **settings),
        torch.optim.Muon([matrix], momentum=0.95, **settings),
        torch.optim.AdamW([expected_bias], **settings),
    ]
    for _ in range(4):
        for parameter, reference in ((kernel, matrix), (bias, expected_bias)):
            reference.grad = torch.randn(reference.shape, generator=generator)
            parameter.grad = torch.empty_like(parameter).copy_(reference.grad.view(parameter.shape))
        for optimizer in optimizers:
            optimizer.step()
    # torch computes in bfloat16.
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * matrix.norm()
    assert torch.allclose(bias, expected_bias)
