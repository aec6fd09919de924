"""The optimizer and the learning-rate schedule for each value of the recipe keys `optimizer` and `schedule`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.optim import SGD, Adam, Adamax, AdamW, Optimizer, RMSprop

from nnunet_meta.training.muon import Muon
from nnunet_meta.utils.filesystem import JsonDict

# Each maps the completed fraction of the training to a factor of the initial learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "poly": lambda progress: (1 - progress) ** 0.9,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


def build_optimizer(parameters: Iterable[torch.Tensor], settings: JsonDict, *, fuse_sgd: bool = True) -> Optimizer:
    """Fused SGD rounds differently from nnU-Net's, so `fuse_sgd` must be false to reproduce its steps exactly."""
    name, momentum = settings["optimizer"], settings["momentum"]
    arguments = {"lr": settings["lr"], "weight_decay": settings["weight_decay"]}
    optimizer: Optimizer
    if name == "sgd":
        optimizer = SGD(parameters, momentum=momentum, nesterov=momentum > 0, fused=fuse_sgd, **arguments)
        # Fused SGD would leave these uninitialized if its first step overflowed.
        for parameter in optimizer.param_groups[0]["params"] if momentum else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    elif name in ("muon", "rmsprop"):
        optimizer = (Muon if name == "muon" else RMSprop)(parameters, momentum=momentum, **arguments)
    elif name == "adamax":
        optimizer = Adamax(parameters, betas=(momentum, 0.999), **arguments)
    else:
        optimizer = {"adam": Adam, "adamw": AdamW}[name](parameters, betas=(momentum, 0.999), fused=True, **arguments)
    optimizer.register_load_state_dict_post_hook(_match_parameter_layouts)
    return optimizer


def _match_parameter_layouts(optimizer: Optimizer) -> None:
    """A fused step pairs elements by memory order, and safetensors stores a channels-last state as contiguous."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.ndim and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter).copy_(value)


@dataclass(frozen=True)
class LearningRateSchedule:
    """A function of the position in the training, so there is no state to save."""

    optimizer: Optimizer
    settings: JsonDict

    @property
    def changes_every_step(self) -> bool:
        """Otherwise the rate changes once an epoch, as in nnU-Net."""
        return "warmup" in self.settings or "cooldown" in self.settings

    def step(self, epoch: float) -> None:
        """`epoch` may be fractional."""
        progress = epoch / self.settings["epochs"]
        factor = SCHEDULES[self.settings["schedule"]](progress)
        if warmup := self.settings.get("warmup"):
            step_fraction = 1 / (self.settings["epochs"] * self.settings["iterations_per_epoch"])
            factor *= min(1, (progress + step_fraction) / warmup)
        if cooldown := self.settings.get("cooldown"):
            factor *= min(1, (1 - progress) / cooldown)
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings["lr"] * factor
