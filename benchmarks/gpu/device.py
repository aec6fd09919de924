"""The setup that the GPU benchmarks share."""

import os
import sys
from importlib.metadata import version
from typing import get_args

import torch

from benchmarks.common.harness import Row
from nnunet_meta.training.cuda import VARIABLE_PREFIX, CudaFeature


def prepare_gpu() -> Row:
    """Enable each CUDA optimization whose variable is unset, and return the key that identifies this system."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA GPU.")
    for feature in get_args(CudaFeature):
        os.environ.setdefault(VARIABLE_PREFIX + feature, "true")
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "nnunetv2": version("nnunetv2")}
