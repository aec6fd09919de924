"""UNet3+ as it is usually written, with the weights of one of ours. It is the peer, and the tests' oracle."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from nnunet_meta.architectures.unet3plus import InterpolatedSkip, UNet3Plus
from nnunet_meta.recipe.topology import compute_total_strides


class PlainUNet3Plus(nn.Module):
    """Every skip pools or upsamples its source in one go, and then convolves it."""

    def __init__(self, network: UNet3Plus, *, channels_last: bool = False) -> None:
        super().__init__()
        copy = deepcopy(network) if channels_last else deepcopy(network).to(memory_format=torch.contiguous_format)
        self.encoder, self.decoder = copy.encoder, copy.decoder

    def forward(self, image: Tensor) -> list[Tensor]:
        decoder, features = self.decoder, self.encoder(image)
        for level in reversed(range(len(features) - 1)):
            scales = []
            for source, (skip, incoming) in enumerate(zip(decoder.skips[level], features, strict=True)):
                if source < level:
                    incoming = type(decoder.pools[0])(
                        compute_total_strides(self.encoder.strides[source + 1 : level + 1])
                    )(incoming)
                if isinstance(skip, InterpolatedSkip):
                    mode = "bilinear" if image.ndim == 4 else "trilinear"
                    scales.append(skip.finish(skip.conv(interpolate(incoming, features[level].shape[2:], mode=mode))))
                else:
                    scales.append(skip(incoming))
            features[level] = decoder.fusions[level](torch.cat(scales, dim=1))
        return [head(decoded) for head, decoded in zip(decoder.heads, features, strict=False)]
