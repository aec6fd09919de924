from types import SimpleNamespace

import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import nn

from nnunet_meta.inference import sliding_window
from nnunet_meta.inference.model import Model
from nnunet_meta.inference.sliding_window import SlidingWindow, concatenate_slabs
from tests.helpers.support import CPU


def create_window(patch, step_size=0.5):
    return SlidingWindow(SimpleNamespace(patch_size=patch), 2, (0, 1), step_size, CPU)


def predict_with_nnunet(window, network, data):
    predictor = nnUNetPredictor(window.step_size, device=CPU, allow_tqdm=False)
    predictor.network, predictor.configuration_manager = network, window.configuration
    predictor.label_manager = SimpleNamespace(num_segmentation_heads=2)
    predictor.allowed_mirroring_axes = window.mirror_axes
    return predictor.predict_sliding_window_return_logits(data)


@pytest.mark.parametrize("patch", [(8, 8, 8), (24, 8, 16), (8, 8), (16, 8)])
@pytest.mark.parametrize("step_size", [0.3, 1])
@torch.inference_mode()
def test_slabs_equal_the_logits_of_nnunet(monkeypatch, patch, step_size):
    monkeypatch.setitem(sliding_window.MAX_BATCH_VOXELS, "cpu", 2**10)
    torch.manual_seed(0)
    network = (nn.Conv3d if len(patch) == 3 else nn.Conv2d)(1, 2, 3, padding=1)
    window, data = create_window(patch, step_size), torch.randn(1, 21, 13, 10)
    logits = concatenate_slabs(window.iterate_slabs([network, network], data, on_device=False), 21, CPU)
    torch.testing.assert_close(logits, predict_with_nnunet(window, network, data), atol=0.02, rtol=0)


def test_memory_does_not_grow_with_the_slice_count():
    slabs = create_window((8, 8, 8)).iterate_slabs(
        [lambda batch: batch.repeat(1, 2, 1, 1, 1)], torch.ones(1, 80, 8, 8), on_device=False
    )
    assert {slab.untyped_storage().nbytes() for slab in slabs} == {3 * 8**3 * 2}


def test_prediction_continues_on_the_host_after_running_out_of_gpu_memory():
    def iterate_slabs(_networks, _data, on_device):
        yield from [(0, on_device), (1, on_device)]
        if on_device:
            raise torch.OutOfMemoryError
        yield 2, on_device

    window = SimpleNamespace(iterate_slabs=iterate_slabs)
    model = SimpleNamespace(on_device=True, device=torch.device("cuda"), window=window)
    assert list(Model._iterate_slabs(model, [], None)) == [(0, True), (1, True), (2, False)]
