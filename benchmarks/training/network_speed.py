"""Time per training step, against a peer of the same size.

    pip install '.[benchmarks]'
    taskset -c 0 python -m benchmarks training.network_speed resnet

`resnet` compares the ResNet-U-Net with that of segmentation_models.pytorch. `unet3plus` compares UNet3+ with its
direct implementation, in torch's default memory format and in channels-last. The steps are interleaved.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.common.harness import Harness, print_row
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.resolver import apply_recipe
from nnunet_meta.recipe.schema import Recipe, resize_sequence
from nnunet_meta.testing.plans import build_synthetic_plans
from nnunet_meta.training.cuda import is_feature_enabled
from nnunet_meta.training.cuda.graph import WARMUP_STEP_COUNT, CudaGraphStep
from nnunet_meta.utils.hardware import get_default_device
from nnunet_meta.utils.parallel import count_usable_cores
from tests.helpers.plain_unet3plus import PlainUNet3Plus

CLASS_COUNT = 3
# A name, a patch size, and the networks, this package's first.
type Comparison = tuple[str, tuple[int, ...], list[nn.Module]]


def create_network(recipe: Recipe, patch_size: tuple[int, ...]) -> nn.Module:
    return build_network(
        apply_recipe(build_synthetic_plans(patch_size).configuration, recipe), 1, CLASS_COUNT, deep_supervision=True
    )


def generate_resnet_comparisons(is_large: bool) -> Iterator[Comparison]:
    from segmentation_models_pytorch import Unet

    for encoder in ("resnet18", "resnet34", "resnet50", "resnet101"):
        for patch_size in [(256, 256), (512, 512)] if is_large else [(128, 128), (256, 256)]:
            network = create_network(Recipe(architecture="resnet-unet", encoder=encoder), patch_size)
            yield (
                encoder,
                patch_size,
                [network, Unet(encoder, encoder_weights=None, in_channels=1, classes=CLASS_COUNT)],
            )


def generate_unet3plus_comparisons(is_large: bool) -> Iterator[Comparison]:
    published = load_method("ga-unet3plus").recipe
    baseline = Recipe(architecture="unet3plus")
    small_3d = published.apply_changes(
        {"filters": published.filters[:4], "upsampling": resize_sequence(published.upsampling, 3)}
    )
    for name, recipe, patch_size in [
        ("baseline", baseline, (128, 128)),
        ("baseline", baseline, (256, 256)),
        ("published", published, (128, 128)),
        ("published", published, (256, 256)),
        ("published", published, (96, 96, 96)) if is_large else ("published", small_3d, (40, 56, 40)),
    ]:
        network = create_network(recipe, patch_size)
        yield name, patch_size, [network, PlainUNet3Plus(network), PlainUNet3Plus(network, channels_last=True)]


COMPARISONS = {"resnet": generate_resnet_comparisons, "unet3plus": generate_unet3plus_comparisons}


def prepare_step(network: nn.Module, image: torch.Tensor) -> Callable[[], float]:
    """Return a warmed-up, synchronous step. Where the trainer would replay a CUDA graph, every network does."""
    optimizer = torch.optim.SGD(network.to(image.device).parameters(), lr=1e-4, momentum=0.9, fused=True)

    def train_step(image: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=image.is_cuda):
            outputs = network(image)
            loss = sum(logits.log_softmax(1).mean() for logits in (outputs if isinstance(outputs, list) else [outputs]))
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = (
        partial(CudaGraphStep(optimizer, None), train_step)
        if image.is_cuda and is_feature_enabled("replay")
        else train_step
    )
    for _ in range(1 + WARMUP_STEP_COUNT * image.is_cuda):
        step(image).item()
    return lambda: step(image).item()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("network", choices=COMPARISONS)
    parser.add_argument("--device", default=get_default_device())
    parser.add_argument("--batch", type=int, default=2, help="the batch size in 2D")
    parser.add_argument("--steps", type=int, default=3)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(count_usable_cores())
    torch.backends.cudnn.benchmark = True  # As nnUNetv2_train sets it.
    print_row("network", "patch", "M parameters of each", "nnunet-meta (ms)", "speedup over each peer")
    for name, patch_size, networks in COMPARISONS[options.network](is_large=options.device == "cuda"):
        image = torch.randn(options.batch if len(patch_size) == 2 else 2, 1, *patch_size, device=options.device)
        sides = {str(index): prepare_step(network, image) for index, network in enumerate(networks)}
        key = {"network": name, "shape": list(image.shape), "device": options.device}
        seconds, *peer_seconds = harness.time_interleaved(key, sides, options.steps).values()
        sizes = ", ".join(f"{sum(map(torch.numel, network.parameters())) / 1e6:.1f}" for network in networks)
        speedups = (f"{value / seconds:.2f}" for value in peer_seconds)
        print_row(name, "x".join(map(str, patch_size)), sizes, f"{1000 * seconds:.1f}", *speedups)
