"""Shrinks the fixed costs of the papers' methods. Every kind of layer and every step of the tuning still runs."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from nnunet_meta.architectures import inception, resnet
from nnunet_meta.recipe import network_size
from nnunet_meta.training.callbacks import weight_tuning


@contextmanager
def use_shallow_backbones():
    """One block of each kind in Inception-ResNet (39 in full), and two in each ResNet layer."""
    blocks = {name: getattr(inception, name)._replace(repeats=1) for name in ("BLOCK_A", "BLOCK_B", "BLOCK_C")}
    # Sizes are cached by the plans, which do not show the depth.
    measure = network_size._measure_serialized_network
    with (
        patch.multiple(inception, **blocks),
        patch.dict(resnet.BLOCK_COUNTS, dict.fromkeys(resnet.BLOCK_COUNTS, (2, 2, 2, 2))),
        patch.object(network_size, measure.__name__, cache(measure.__wrapped__)),
    ):
        yield


def limit_tuning_trials():
    return patch.multiple(weight_tuning, MIN_TRIALS=3, MAX_TRIALS=3)
