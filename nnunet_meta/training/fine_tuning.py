"""Initializes a U-Net from the checkpoint of a pretrained nnU-Net model."""

import torch
from torch import nn

from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.loading import read_weights
from nnunet_meta.outputs.manifest import hash_file
from nnunet_meta.recipe.fine_tuning import PretrainedSource

OUTPUT_LAYERS_PREFIX = "decoder.seg_layers."


def check_fold_is_unseen(source: PretrainedSource, fold: int | str) -> None:
    if fold in source.leaked_folds:
        raise UserError(
            f"--pretrained: {source.checkpoint.parent} has seen validation patients of fold {fold}, which would bias "
            "its scores. Use a model or fold that has not, or train fold 'all' with plan and nnUNetv2_train."
        )


@torch.no_grad()
def load_source_weights(network: nn.Module, source: PretrainedSource) -> str:
    """Return a description of what was loaded and what keeps its random initialization."""
    path = source.checkpoint
    if not path.is_file() or hash_file(path) != source.digest:
        raise UserError(f"The pretrained checkpoint {path} is missing or has changed. Restore it, or plan again.")
    weights, tensors = read_weights(path), network.state_dict()
    # These names are aliases, and their indices depend on dropout.
    names, source_names = ({name for name in state if ".all_modules." not in name} for state in (tensors, weights))
    error = UserError(f"{path} does not match the network in its plans.json. Use a plain or ResEnc model.")
    if names != source_names:
        raise error
    input_kernel_name, input_kernel = next(network.named_parameters())
    source_channels, channels = weights[input_kernel_name].shape[1], input_kernel.shape[1]
    for name in names:
        tensor, value = tensors[name], weights[name]
        if name.startswith(OUTPUT_LAYERS_PREFIX) and not source.has_same_labels:
            continue
        if name.endswith(input_kernel_name) and source_channels != channels:
            # An image that is repeated in every channel gives the same response in both networks.
            value = value.sum(1, keepdim=True).repeat_interleave(channels, dim=1) / channels
        if value.shape != tensor.shape:
            raise error
        tensor.copy_(value)
    layers = "all layers" if source.has_same_labels else "the encoder and the decoder"
    lines = [f"Fine-tuning {layers} from {path}."]
    if source_channels != channels:
        lines.append(f"The first convolution is averaged from {source_channels} to {channels} input channel(s).")
    if not source.has_same_labels:
        lines.append("The output layers are initialized anew, as the labels differ.")
    return " ".join(lines)
