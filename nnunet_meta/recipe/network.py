"""The interface of a network architecture, and its construction from plans."""

from dataclasses import dataclass
from typing import ClassVar

from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import Tensor, nn

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.stored import ENTRY_KEY
from nnunet_meta.recipe.topology import compute_total_strides, pad_patch
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.plugins import load_plugin

__all__ = ["RecipeNetwork"]


class NoPretrainedWeightsError(UserError):
    """The recipe requests pretrained weights at a width for which none exist."""


class RecipeNetwork(nn.Module):
    """Register a subclass in the entry-point group `nnunet_meta.architectures`.

    It is built as nnU-Net builds any network: from `input_channels`, `num_classes`, `deep_supervision`
    and the keyword arguments in the plans.
    """

    recipe_keys: ClassVar[frozenset[str]] = frozenset()
    """The supported network keys. A recipe that sets another one is rejected."""
    defaults: ClassVar[JsonDict] = {}
    """Default values for some of `recipe_keys`. They are stored with the recipe."""
    usual_stages: ClassVar[int | None] = None
    """The maximum number of stages, unless the recipe sets `depth`."""
    can_replay: ClassVar[bool] = False
    """Whether every training step launches the same kernels and reads no tensor on the host, as a CUDA graph needs."""

    @classmethod
    def plan(cls, planned: JsonDict, recipe: Recipe) -> JsonDict:
        """Compute the constructor's keyword arguments.

        Args:
            planned: nnU-Net's `arch_kwargs`, with `strides` and `kernel_sizes` fitted to the recipe.
            recipe: The recipe, with `defaults` applied.

        Returns:
            JSON-serializable arguments. They must include `strides`, which sets the scales of deep supervision.
        """
        raise NotImplementedError

    def load_pretrained(self, recipe: Recipe) -> None:
        """Load the weights that `recipe.pretrained` names. Called once, at the start of a new training."""
        raise NotImplementedError


class PlaceholderNetwork(nn.Module):
    """The network class named in plans with a recipe. Only a trainer that would ignore the recipe builds it."""

    def __init__(self, **_: object) -> None:
        raise UserError(
            "These plans hold an nnunet-meta recipe, which this trainer would ignore. "
            "Add -tr nnUNetTrainerMeta, or the trainer of their method."
        )


@dataclass(frozen=True, eq=False)
class _PatchSizeCheck:
    total_strides: list[int]

    def __call__(self, network: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        patch = list(arguments[0].shape[2:])
        if (padded := pad_patch(patch, self.total_strides)) != patch:
            raise ValueError(f"Patch {patch} is not divisible by {self.total_strides}. Pad it to {padded}.")


def build_network(
    configuration: JsonDict, input_channels: int, output_channels: int, *, deep_supervision: bool
) -> RecipeNetwork:
    network_class = load_plugin("architecture", configuration[ENTRY_KEY]["recipe"]["architecture"])
    arguments = configuration["architecture"]["arch_kwargs"]
    network = get_network_from_plans(
        f"{network_class.__module__}.{network_class.__qualname__}",
        arguments,
        configuration["architecture"]["_kw_requires_import"],
        input_channels,
        output_channels,
        deep_supervision=deep_supervision,
    )
    network.register_forward_pre_hook(_PatchSizeCheck(compute_total_strides(arguments["strides"])))
    return network
