"""The trainers of the `auto` method and of the fast recipe."""

from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.training.checks import resolve_fast_configuration
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.utils.filesystem import JsonDict


class nnUNetTrainerMeta(RecipeTrainer):
    """Trains the recipe in the plans. On plans without one, it trains nnU-Net's."""


class nnUNetTrainerMetaFast(RecipeTrainer):
    """Trains the fast recipe, with a fifth of the compute of nnU-Net's full training."""

    @classmethod
    def resolve_configuration(cls, base: BasePlans) -> JsonDict:
        return resolve_fast_configuration(base, cls.__name__)
