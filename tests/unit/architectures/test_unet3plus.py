import pytest
import torch
from torch.nn.functional import pixel_shuffle

from nnunet_meta.architectures.blocks import PixelShuffle
from nnunet_meta.recipe.method import load_method
from tests.helpers.plain_unet3plus import PlainUNet3Plus
from tests.helpers.support import build_test_network, flatten_weights


def test_unet3plus_parameter_counts_match_papers():
    with torch.device("meta"):
        baseline = build_test_network((256, 256), architecture="unet3plus")
        searched = build_test_network((256, 256), **load_method("ga-unet3plus").recipe.get_settings())
    assert len(flatten_weights(baseline)) == pytest.approx(26.97e6, rel=0.002)
    assert len(flatten_weights(searched)) == pytest.approx(1.02e6, rel=0.05)
    assert set(searched.encoder.output_channels) <= {32, 64, 128}


@pytest.mark.parametrize(
    ("patch", "spacing", "keys"),
    [
        ((64, 80), None, {}),
        ((32, 48), None, {"kernel_size": 5, "pooling": "average"}),
        ((32, 32), None, {"pooling": "strided", "upsampling": ["pixel_shuffle", "transposed", "interpolation"]}),
        ((16, 24, 20), None, {"depth": 3}),
        ((10, 32, 32), (4, 1, 1), {}),
    ],
)
def test_unet3plus_matches_plain_implementation_in_outputs_and_gradients(patch, spacing, keys):
    torch.manual_seed(0)
    fast = build_test_network(patch, spacing, architecture="unet3plus", filters=3, **keys).double()
    image, results = torch.randn(2, 1, *patch).double(), []
    for network in (PlainUNet3Plus(fast), fast):
        outputs = network(image)
        sum(output.sin().sum() for output in outputs).backward()
        results.append([*outputs, *(weight.grad for weight in network.parameters())])
    torch.testing.assert_close(*results)


def test_pixel_shuffle_matches_torch_in_2d_and_pads_channels_in_3d():
    features = torch.randn(2, 12, 3, 5)
    assert torch.equal(PixelShuffle(12, (2, 2))(features), pixel_shuffle(features, 2))
    cell = PixelShuffle(3, (2, 1, 2))(torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1, 1))
    assert cell.tolist() == [[[[[1, 2]], [[3, 0]]]]]


def test_unet3plus_has_dropout_only_in_decoder():
    network = build_test_network((32, 32), architecture="unet3plus", filters=2, dropout=0.3)
    names = [
        name
        for name, layer in network.named_modules()
        if "Dropout" in type(layer).__name__ and "Conv" not in type(layer).__name__
    ]
    assert names == [f"decoder.fusions.{level}.dropout" for level in range(3)]


def test_unet3plus_backpropagates_after_inference_mode():
    network, image = build_test_network((24, 40), architecture="unet3plus", filters=2), torch.randn(2, 1, 24, 40)
    with torch.inference_mode():
        network.eval()(image)
    sum(output.sum() for output in network.train()(image)).backward()
    assert all(weight.grad is not None for weight in network.parameters())
