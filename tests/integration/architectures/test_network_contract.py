import pytest

from nnunet_meta.testing.contract import NetworkContract
from tests.helpers.shallow_networks import use_shallow_backbones

NARROW = {"filters": 4, "max_filters": 16}


@pytest.fixture(scope="module", autouse=True)
def shallow_backbones():
    with use_shallow_backbones():
        yield


class TestUNet(NetworkContract):
    recipe = {"architecture": "unet", **NARROW, "upsampling": "pixel_shuffle", "norm": "group"}


class TestResEnc(NetworkContract):
    recipe = {"architecture": "resenc", **NARROW}


class TestPSOGAUNet(NetworkContract):
    recipe = {"architecture": "pso-ga-unet", **NARROW, "bottleneck": 6, "dropout": 0.4, "upsampling": "interpolation"}


class TestUNet3Plus(NetworkContract):
    recipe = {"architecture": "unet3plus", **NARROW}


class TestUNet3PlusWithOtherGenes(NetworkContract):
    recipe = {**TestUNet3Plus.recipe, "depth": 3, "pooling": "strided", "upsampling": "pixel_shuffle", "dropout": 0.3}


class TestResNetUNet(NetworkContract):
    recipe = {"architecture": "resnet-unet", "encoder": "resnet18", **NARROW, "dropout": 0.1}


class TestInceptionResNet(NetworkContract):
    recipe = {"architecture": "inception-resnet", **NARROW}


class TestFTraUNet(NetworkContract):
    recipe = {"architecture": "ftra-unet", **NARROW}


class TestStridedPointwiseKernels(NetworkContract):
    recipe = {**TestUNet3Plus.recipe, "depth": 3, "pooling": "strided", "kernel_size": 1}
