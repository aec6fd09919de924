from functools import cache

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from nnunet_meta import UserError
from nnunet_meta.architectures.pretrained import adapt_kernel
from nnunet_meta.commands.plan import plan
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.recipe.schema import Recipe
from tests.helpers.support import SHORT_TRAINING, build_test_network, build_trainer, flatten_weights

RESNET18 = {"architecture": "resnet-unet", "encoder": "resnet18"}
INCEPTION = {"architecture": "inception-resnet", "branches": "inception"}


def build_timm_network(name):
    """timm's network with random weights and statistics, and with the padding of nnunet-meta's encoders."""
    torch.manual_seed(0)
    network = timm.create_model(name).eval()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor, middle in (
                (layer.weight, 0.7),
                (layer.running_var, 1),
                (layer.bias, 0),
                (layer.running_mean, 0),
            ):
                nn.init.uniform_(tensor, middle - 0.2, middle + 0.2)
        if isinstance(layer, nn.Conv2d):
            layer.padding = tuple(size // 2 for size in layer.kernel_size)
        if isinstance(layer, nn.MaxPool2d):
            layer.padding = 1
    return network


@pytest.fixture(scope="module")
def get_weights_file(tmp_path_factory):
    """Builds and saves each of timm's networks once. Returns the file and the network."""
    directory = tmp_path_factory.mktemp("weights")

    @cache
    def save_weights(name):
        network, is_safetensors = build_timm_network(name), name in ("resnet18", "inception_resnet_v2")
        path = directory / f"{name}.{'safetensors' if is_safetensors else 'pth'}"
        (save_file if is_safetensors else torch.save)(network.state_dict(), path)
        return path, network

    return save_weights


@pytest.fixture
def resnet18_file(get_weights_file, tmp_path):
    return get_weights_file("resnet18")[0].copy(tmp_path / "ResNet 18.safetensors")


def load_network(sources, patch, spacing=None, channels=3, **keys):
    """NaN marks every weight that was not loaded, and is faster than random initialization."""
    with torch.device("meta"):
        network = build_test_network(patch, spacing, channels, **keys)
    for tensor in network.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    network.load_pretrained(Recipe(pretrained=tuple(map(str, sources))))
    return network.eval()


def load_encoder(source, *arguments, **keys):
    return load_network([source], *arguments, **keys).encoders[0]


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50", "resnet101"])
@torch.no_grad()
def test_resnet_matches_timm_features(get_weights_file, name):
    (path, reference), image = get_weights_file(name), torch.randn(1, 3, 128, 128)
    encoder = load_encoder(path, (128, 128), **RESNET18 | {"encoder": name})
    expected = reference.forward_intermediates(image, intermediates_only=True)
    torch.testing.assert_close(encoder(image)[1:], expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_inception_matches_timm_features(get_weights_file):
    (path, reference), image = get_weights_file("inception_resnet_v2"), torch.randn(1, 3, 128, 128)
    encoder = load_encoder(path, (128, 128), **INCEPTION)
    torch.testing.assert_close(encoder(image)[-1], reference.forward_features(image), rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_adapted_3d_encoder_matches_2d_encoder_on_grayscale_slice(resnet18_file):
    encoder_2d = load_encoder(resnet18_file, (32, 32), **RESNET18)
    encoder_3d = load_encoder(resnet18_file, (10, 32, 32), (4, 1, 1), channels=4, **RESNET18)
    gray = torch.randn(1, 1, 10, 32, 32)
    expected = encoder_2d(gray[:, :, 0].repeat(1, 3, 1, 1))[-1]
    torch.testing.assert_close(encoder_3d(gray.repeat(1, 4, 1, 1, 1))[-1][:, :, 0], expected, rtol=1e-3, atol=1e-3)


def test_adapt_kernel_sums_over_singleton_axis():
    kernel = torch.arange(9.0).view(1, 1, 3, 3)
    assert adapt_kernel(kernel, torch.Size([1, 1, 1, 3])).flatten().tolist() == [9, 12, 15]


def test_pretrained_file_is_needed_only_at_start_of_training(dataset, resnet18_file, monkeypatch):
    monkeypatch.chdir(resnet18_file.parent)
    assignments = [
        f"{key}={value}" for key, value in {**SHORT_TRAINING, **RESNET18, "pretrained": resnet18_file.name}.items()
    ]
    plans_file = plan(1, set=assignments)
    monkeypatch.chdir(dataset.raw)
    trainer = build_trainer(plans_file)
    trainer.initialize()
    expected = load_encoder(resnet18_file, (32, 32), channels=1, **RESNET18)
    assert torch.equal(flatten_weights(trainer.network.encoders[0]), flatten_weights(expected))
    trainer.run_training()

    resnet18_file.unlink()
    resumed = build_trainer(plans_file)
    resumed.load_checkpoint(str(find_checkpoint(trainer.output_folder)))
    assert torch.equal(flatten_weights(resumed.network), flatten_weights(trainer.network))
    with pytest.raises(UserError, match=r"Could not read.*ResNet 18"):
        build_trainer(plans_file, fold=1).run_training()


def test_imagenet_resolves_to_hub_model_of_each_branch(get_weights_file, resnet18_file, monkeypatch):
    files = {
        "timm/resnet18.a1_in1k": resnet18_file,
        "timm/inception_resnet_v2.tf_in1k": get_weights_file("inception_resnet_v2")[0],
    }
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, _: files[name])
    results = []
    for sources in (["imagenet"], list(files)):
        network = load_network(sources, (32, 32), channels=1, architecture="inception-resnet", encoder="resnet18")
        results.append(flatten_weights(network.encoders))
    assert torch.equal(*results)


def test_offline_training_raises_instead_of_random_initialization(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"timm/resnet18.a1_in1k.*pretrained=none"):
        build_trainer(plan(1, set={**SHORT_TRAINING, **RESNET18, "pretrained": "imagenet"})).run_training()
    assert not list(dataset.results.rglob("checkpoint_*"))


@pytest.mark.parametrize("name", ["resnet34", "resnet50"])
def test_load_pretrained_rejects_other_resnet_variant(get_weights_file, name):
    with pytest.raises(UserError, match="do not have the layout of timm/resnet18"):
        load_encoder(get_weights_file(name)[0], (32, 32), **RESNET18)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04 cut short"])
def test_load_pretrained_names_corrupt_file(tmp_path, suffix, content):
    (path := tmp_path / f"broken{suffix}").write_bytes(content)
    with pytest.raises(UserError, match="broken"):
        load_encoder(path, (32, 32), **RESNET18)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pretrained": "missing.pth"}, "is not a file"),
        ({"pretrained": "imagenet", "filters": 8}, "need filters=64"),
        ({"pretrained": "timm/resnet18.a1_in1k", "architecture": "inception-resnet"}, "for each encoder"),
    ],
)
def test_plan_rejects_unusable_pretrained_value(dataset, keys, message):
    with pytest.raises(UserError, match=message):
        plan(1, set=RESNET18 | keys)
