"""MONAI's metrics, which the tests and a benchmark compare ours with."""

import torch

# MONAI 1.6 decorates two unrelated classes with this on import, and torch 2.16 no longer has it.
torch.jit.interface = lambda decorated: decorated

from monai import metrics  # noqa: E402

__all__ = ["metrics"]
