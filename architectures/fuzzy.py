"""The fuzzy stages of FTra-UNet. Equations are numbered as in its paper."""

import torch
from torch import Tensor, nn

RULE_COUNT = 8
FEATURES_PER_RULE = 4
# Far above the logits that a loss needs, so that a misclassified voxel does not saturate with zero gradient.
MAX_OUTPUT_LOGIT = 12.0


def compute_membership(values: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """Eq. 4."""
    return torch.exp(-0.5 * ((values - centres) / widths).square())


class FuzzyRules(nn.Module):
    """Returns one value for each group of input channels."""

    def __init__(self, groups: int, rules: int = RULE_COUNT, features: int = FEATURES_PER_RULE) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(groups, rules, features))
        self.log_widths = nn.Parameter(torch.full_like(self.centres, 0.5))
        self.rule_weights = nn.Parameter(torch.full((rules,), 1 / rules))

    def forward(self, features: Tensor) -> Tensor:
        groups, _, feature_count = self.centres.shape
        values = features.movedim(1, -1).unflatten(-1, (groups, 1, feature_count))
        strengths = compute_membership(values, self.centres, self.log_widths.exp()).amin(-1)  # Eq. 5
        return (strengths * self.rule_weights).sum(-1).movedim(-1, 1)  # Eq. 6


class FuzzyBlock(nn.Module):
    def __init__(self, conv_op: type[nn.Module], channels: int) -> None:
        super().__init__()
        groups = max(1, channels // FEATURES_PER_RULE)
        self.premises = conv_op(channels, groups * FEATURES_PER_RULE, 1)
        self.rules = FuzzyRules(groups)
        self.projection = conv_op(groups, channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.projection(self.rules(self.premises(features)).to(features.dtype))


class FuzzyOutput(nn.Module):
    """Eq. 11 over the sets low, middle and high. It starts close to the identity.

    The outer sets have shoulders: a logit beyond their centers belongs to them in full.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        centres = torch.tensor([-MAX_OUTPUT_LOGIT, 0, MAX_OUTPUT_LOGIT])
        # Buffers, because learned sets narrow until gaps open between them, in which all classes tie.
        self.centres = nn.Buffer(centres)
        self.log_widths = nn.Buffer(torch.full_like(centres, 2 * MAX_OUTPUT_LOGIT / 3).log())
        self.output_weights = nn.Parameter(0.7 * centres.repeat(classes, 1))

    def forward(self, logits: Tensor) -> Tensor:
        values = logits.float().clamp(self.centres.min(), self.centres.max())
        weights = self.output_weights.T.reshape(len(self.centres), -1, *[1] * (logits.ndim - 2))
        sets = zip(weights.unbind(), self.centres.unbind(), self.log_widths.exp().unbind(), strict=True)
        low, middle, high = [weight * compute_membership(values, centre, width) for weight, centre, width in sets]
        return low + middle + high
