"""The Triton kernels run in Triton's interpreter, so no GPU is needed."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import nn

from nnunet_meta.architectures.blocks import move_dropout_after_activation
from nnunet_meta.training.cuda.fused_blocks import FusedBlock, can_fuse_blocks, fuse_blocks

interpreter = pytest.importorskip("triton.runtime.interpreter")
norm_kernels = pytest.importorskip("nnunet_meta.training.cuda.norm_kernels")
DROPOUT = {"dropout_op": nn.Dropout2d, "dropout_op_kwargs": {"p": 0.3}}


def build_block(axis_count=2, channel_count=8, **style):
    conv, norm = (getattr(nn, f"{name}{axis_count}d") for name in ("Conv", "InstanceNorm"))
    defaults = {"conv_bias": True, "norm_op": norm, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    return ConvDropoutNormReLU(conv, 2, channel_count, 3, 1, **defaults | style)


@pytest.fixture
def _interpreted_kernels(monkeypatch):
    for name in ("_run_pass", "_load_pair"):
        monkeypatch.setattr(norm_kernels, name, interpreter.InterpretedFunction(getattr(norm_kernels, name).fn))
    for name in ("zeros", "sum"):
        monkeypatch.setattr(norm_kernels.tl, name, interpreter.InterpretedFunction(getattr(norm_kernels.tl, name).fn))
    # Several chunks of several tiles, with the last one incomplete.
    monkeypatch.setattr(norm_kernels, "TARGET_PROGRAM_COUNT", 4)


@pytest.mark.usefixtures("_interpreted_kernels")
@pytest.mark.parametrize(
    ("spatial_size", "channel_count", "style"),
    [
        ((7, 9, 7), 24, {}),
        ((9, 5), 40, {"nonlin": nn.ReLU, "conv_bias": False}),
        ((6, 6), 3, {"nonlin": nn.ELU, "nonlin_kwargs": {"inplace": True}}),
        ((6, 6), 8, {"nonlin": None, **DROPOUT}),
    ],
)
def test_fused_block_matches_torch(spatial_size, channel_count, style):
    torch.manual_seed(0)
    reference = build_block(len(spatial_size), channel_count, **style)
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    fuse_blocks(fused := deepcopy(reference))
    image, gradient = (torch.randn(2, channels, *spatial_size) + 1 for channels in (2, channel_count))

    def compute_results(block):
        torch.manual_seed(1)
        output = block(image.requires_grad_())
        return output, *torch.autograd.grad(output, [image, *block.parameters()], gradient)

    results = compute_results(fused)
    torch.testing.assert_close(results, compute_results(reference), atol=1e-3, rtol=1e-4)
    assert results[0].movedim(1, -1).is_contiguous()
    torch.testing.assert_close(fused.state_dict(), reference.state_dict(), atol=0, rtol=0, check_stride=True)


def test_fuse_blocks_skips_other_layers_and_orders():
    move_dropout_after_activation(late_dropout := build_block(**DROPOUT))
    styles = [
        {"norm_op": nn.BatchNorm2d},
        {"norm_op": None},
        {"nonlin_first": True},
        {"norm_op_kwargs": {}},
        {"norm_op_kwargs": {"affine": True, "track_running_stats": True}},
        DROPOUT | {"dropout_op": nn.Dropout},
    ]
    fuse_blocks(network := nn.Sequential(build_block(), late_dropout, *(build_block(**style) for style in styles)))
    assert [isinstance(block, FusedBlock) for block in network] == [True] + [False] * 7


def test_can_fuse_blocks_is_false_where_triton_fails(monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda *sizes, **_: torch.zeros(sizes))
    with patch.object(norm_kernels, "_launch_pass", side_effect=RuntimeError("Failed to find C compiler")) as launch:
        assert not can_fuse_blocks.__wrapped__(torch.device("cuda"), torch.half)
    assert launch.called
