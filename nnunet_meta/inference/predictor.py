"""nnU-Net's predictor with the batched sliding window. The network is not modified, so training can continue."""

from collections.abc import Sequence

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_meta.inference.sliding_window import SlidingWindow, Tile, concatenate_slabs
from nnunet_meta.nnunet_compat import preserve_cudnn_benchmark
from nnunet_meta.utils.environment import suppress_stdout


class BatchedPredictor(nnUNetPredictor):
    def __init__(self, device: torch.device, *, use_mirroring: bool = True) -> None:
        with suppress_stdout(), preserve_cudnn_benchmark():
            super().__init__(use_mirroring=use_mirroring, device=device, allow_tqdm=False)

    def _internal_predict_sliding_window_return_logits(
        self, data: torch.Tensor, slicers: Sequence[Tile], do_on_device: bool = True
    ) -> torch.Tensor:
        axes = (self.allowed_mirroring_axes or ()) if self.use_mirroring else ()
        channel_count = self.label_manager.num_segmentation_heads
        window = SlidingWindow(self.configuration_manager, channel_count, axes, self.tile_step_size, self.device)
        slabs = window.iterate_slabs([self.network], data, on_device=do_on_device)
        return concatenate_slabs(slabs, data.shape[1], self.device if do_on_device else torch.device("cpu"))
