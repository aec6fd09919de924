"""Reads ImageNet weights and fits them to an encoder's channels and dimensions."""

import pickle
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.modules.conv import _ConvNd

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.schema import is_hub_name

from .backbone import Backbone

ALTERNATIVES = "Pass a file with 'nnunet-meta plan --set pretrained=FILE', or initialize randomly with pretrained=none."


def read_pretrained_weights(source: str) -> dict[str, Tensor]:
    # Imported here, as prediction needs neither.
    from huggingface_hub import errors, hf_hub_download
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        path = Path(hf_hub_download(source, "model.safetensors") if is_hub_name(source) else source)
        weights = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{source} is not a file of plain tensors. {ALTERNATIVES}") from None
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, SafetensorError, errors.EntryNotFoundError) as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(f"Could not read the pretrained weights '{source}' ({cause}). {ALTERNATIVES}") from None
    if not isinstance(weights, dict):
        raise UserError(f"{source} does not contain a state dict. {ALTERNATIVES}")
    return weights


def adapt_kernel(kernel: Tensor, shape: torch.Size) -> Tensor:
    """A 2D kernel becomes the middle slice of a 3D one, which thus starts as the 2D network on each slice."""
    if kernel.shape[1] == 3 != shape[1]:
        # Equal channels then give the response to a grayscale image.
        kernel = kernel.sum(1, keepdim=True).repeat_interleave(shape[1], dim=1) / shape[1]
    if len(shape) > kernel.ndim:
        kernel = pad(kernel.unsqueeze(2), [0, 0, 0, 0, shape[2] // 2, shape[2] // 2])
    singleton_axes = [axis for axis in range(2, kernel.ndim) if shape[axis] == 1]
    return kernel.sum(singleton_axes, keepdim=True) if singleton_axes else kernel


def match_weights(backbone: Backbone, weights: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]] | None:
    """Each of the encoder's tensors with its new value, or None if these weights are another network's."""
    pairs, used_keys = [], set()
    for name, layer in backbone.named_modules():
        for kind, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            if tensor.is_floating_point():
                used_keys.add(key := f"{backbone.get_timm_name(name)}.{kind}")
                if not isinstance(value := weights.get(key), Tensor):
                    return None
                if isinstance(layer, _ConvNd) and value.ndim == 4:
                    value = adapt_kernel(value, tensor.shape)
                if value.shape != tensor.shape:
                    return None
                pairs.append((tensor, value))
    # A deeper ResNet holds every weight of a shallower one.
    kernels = {key for key, value in weights.items() if isinstance(value, Tensor) and value.ndim == 4}
    return pairs if kernels <= used_keys else None


@torch.no_grad()
def load_pretrained(backbones: list[Backbone], sources: list[str]) -> None:
    """Load each source into the encoder whose layout it matches."""
    unloaded = list(backbones)
    for source in sources:
        weights = read_pretrained_weights(source)
        for backbone in unloaded:
            if pairs := match_weights(backbone, weights):
                for tensor, value in pairs:
                    tensor.copy_(value)
                unloaded.remove(backbone)
                break
        else:
            expected = " or ".join(backbone.hub_name for backbone in unloaded)
            raise UserError(f"The pretrained weights '{source}' do not have the layout of {expected}. Check 'encoder'.")
