"""Optimizations of the training step on a CUDA GPU, and their feature flags: the variables `nnUNet_meta_NAME`."""

import os
from typing import Literal

CudaFeature = Literal["replay", "fused_norm", "device_cases"]
VARIABLE_PREFIX = "nnUNet_meta_"


def is_feature_enabled(name: CudaFeature) -> bool:
    return os.environ.get(VARIABLE_PREFIX + name, "false").lower() in ("true", "1")
