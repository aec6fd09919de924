import pytest
import torch
from torch.utils._pytree import tree_map_only

from nnunet_meta.training.optimizers import LearningRateSchedule, build_optimizer


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_contiguous_state_resumes_channels_last_weights(name):
    torch.manual_seed(0)
    settings = {"optimizer": name, "lr": 0.1, "momentum": 0.9, "weight_decay": 0}
    initial, *gradients = (torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last) for _ in range(3))

    def train_weight(*, resumes):
        weight = torch.nn.Parameter(initial.clone())
        optimizer = build_optimizer([weight], settings)
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
            if resumes:
                optimizer.load_state_dict(tree_map_only(torch.Tensor, torch.Tensor.contiguous, optimizer.state_dict()))
        return weight

    assert torch.equal(train_weight(resumes=True), train_weight(resumes=False))


def test_schedule_warms_up_and_cools_down_linearly():
    settings = {"lr": 1, "schedule": "constant", "warmup": 0.2, "cooldown": 0.4, "epochs": 2, "iterations_per_epoch": 5}
    optimizer = torch.optim.SGD([torch.zeros(1)])
    rates = []
    for step in range(10):
        LearningRateSchedule(optimizer, settings).step(step / 5)
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
