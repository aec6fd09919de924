from math import exp

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnunet_meta.architectures.attention import SelfAttention
from nnunet_meta.architectures.fuzzy import FuzzyOutput, FuzzyRules, compute_membership


def load_values(module, *, widths, **values):
    tensors = {name: torch.tensor(value, dtype=torch.float) for name, value in values.items()}
    module.load_state_dict(tensors | {"log_widths": torch.tensor(widths).log()})
    return module


def test_membership_is_gaussian_of_equation_4():
    degrees = compute_membership(torch.tensor([1.0, 3, -3]), torch.tensor(1.0), torch.tensor(2.0))
    assert degrees.tolist() == pytest.approx([1, exp(-0.5), exp(-2)])


def test_fuzzy_rules_weight_minimum_premise_as_in_equations_5_and_6():
    rules = FuzzyRules(groups=1, rules=2, features=2)
    load_values(rules, centres=[[[0, 2], [1, 0]]], widths=[[[1.0, 1], [1, 4]]], rule_weights=[3, -2])
    # On (1, 2), the first rule's premises hold to exp(-1/2) and 1, and the second's to 1 and exp(-1/8).
    assert rules(torch.tensor([1.0, 2]).view(1, 2, 1, 1)).item() == pytest.approx(3 * exp(-1 / 2) - 2 * exp(-1 / 8))


def test_fuzzy_output_weights_memberships_as_in_equation_11():
    output = load_values(FuzzyOutput(2), centres=[-2, 0, 2], widths=[1.0, 1, 2], output_weights=[[1, 2, 3], [-4, 0, 5]])
    expected = [exp(-9 / 2) + 2 * exp(-1 / 2) + 3 * exp(-1 / 8), -4 * exp(-2) + 5 * exp(-1 / 2)]
    assert output(torch.tensor([1.0, 0]).view(1, 2, 1, 1)).flatten().tolist() == pytest.approx(expected)


def test_fuzzy_output_initially_preserves_logit_order():
    logits = torch.linspace(-50, 50, 101).view(1, 1, 1, -1)
    steps = FuzzyOutput(1)(logits).flatten().diff()
    assert steps.min() > -0.1
    assert steps[46:54].tolist() == pytest.approx([1] * 8, abs=0.1)


def test_fuzzy_output_sets_cover_all_logits_after_training():
    torch.manual_seed(0)
    output, logits = FuzzyOutput(2), torch.randn(8, 2, 16, 16)
    optimizer = torch.optim.SGD(output.parameters(), 0.1, momentum=0.99)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(output(logits), (torch.rand(8, 16, 16) < 0.02).long()).backward()
        optimizer.step()
    for logit in range(-12, 13):
        assert compute_membership(torch.tensor(float(logit)), output.centres, output.log_widths.exp()).max() > 0.5


@pytest.mark.parametrize("channels", [6, 320])
def test_attention_saves_no_attention_matrix(channels):
    attention, saved_sizes = SelfAttention(nn.Conv3d, channels, 8, [3, 3, 3]), []
    with (
        sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_sizes.append(tensor.numel()), lambda _: None),
    ):
        attention(torch.randn(1, channels, 12, 12, 12))
    assert max(saved_sizes) < (12**3) ** 2 / 2


def test_attention_equals_multihead_attention_with_head_weights():
    torch.manual_seed(0)
    attention, reference = SelfAttention(nn.Conv2d, 16, 2, [3, 3]), nn.MultiheadAttention(16, 2, batch_first=True)
    norm, linear = attention.queries_keys_values
    attention.head_weights.data = torch.tensor([0.5, 2])
    reference.in_proj_weight, reference.in_proj_bias = linear.weight, linear.bias
    reference.out_proj.weight.data = attention.projection.weight * attention.head_weights.repeat_interleave(8)
    reference.out_proj.bias = attention.projection.bias
    features = torch.randn(2, 16, 3, 5)
    tokens = (features + attention.positions(features)).flatten(2).mT
    tokens = tokens + reference(*[norm(tokens)] * 3)[0]
    torch.testing.assert_close(attention(features).flatten(2).mT, tokens + attention.feed_forward(tokens))
