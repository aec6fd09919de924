"""Multi-head self-attention over a feature map."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

# torch's fused kernels, which never materialize the attention matrix, need a head size divisible by this.
HEAD_MULTIPLE = 8
EXPANSION = 2


class SelfAttention(nn.Module):
    """One transformer layer. A depthwise convolution encodes positions, so it accepts any patch size."""

    def __init__(self, conv_op: type[nn.Module], channels: int, heads: int, kernel: list[int]) -> None:
        super().__init__()
        inner_channels = heads * HEAD_MULTIPLE * max(1, channels // (heads * HEAD_MULTIPLE))
        self.positions = conv_op(channels, channels, kernel, padding="same", groups=channels)
        self.queries_keys_values = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * inner_channels))
        self.head_weights = nn.Parameter(torch.ones(heads))
        self.projection = nn.Linear(inner_channels, channels)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, EXPANSION * channels),
            nn.GELU(),
            nn.Linear(EXPANSION * channels, channels),
        )

    def forward(self, features: Tensor) -> Tensor:
        tokens = (features + self.positions(features)).flatten(2).transpose(1, 2)
        split = self.queries_keys_values(tokens).unflatten(-1, (3, self.head_weights.shape[0], -1))
        attended = scaled_dot_product_attention(*split.permute(2, 0, 3, 1, 4).unbind())
        weighted = attended * self.head_weights.view(-1, 1, 1)
        tokens = tokens + self.projection(weighted.transpose(1, 2).flatten(2))
        return (tokens + self.feed_forward(tokens)).transpose(1, 2).contiguous().view_as(features)
