"""The constraints that a pretrained nnU-Net model puts on a recipe. Its network replaces the base plans' own."""

from pathlib import Path

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.recipe.schema import NETWORK_KEYS, Recipe
from nnunet_meta.recipe.stored import restore_planned_fields
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import StrictModel

SOURCE_KEY = "nnunet_meta_pretrained"
# Dropout has no weights, so it may differ from the pretrained network's.
NO_DROPOUT = {"dropout_op": None, "dropout_op_kwargs": None}
DEFAULT_ARGUMENTS = {"pooling": "strided", "upsampling": "transposed"}


class PretrainedSource(StrictModel):
    """The entry `SOURCE_KEY` of a configuration. Only the start of a training reads the checkpoint."""

    checkpoint: Path
    digest: str
    has_same_labels: bool
    seen_cases: dict[str, list[str]]
    """By dataset, the cases that it or its own pretrained source was trained on."""
    leaked_folds: list[int]
    """The folds of these plans whose validation patients it has seen."""

    @classmethod
    def from_configuration(cls, configuration: JsonDict) -> PretrainedSource | None:
        return cls.parse(configuration[SOURCE_KEY], SOURCE_KEY) if SOURCE_KEY in configuration else None


def check_network_is_unchanged(base: JsonDict, recipe: Recipe, arguments: JsonDict) -> None:
    """Raise if `recipe` gave other network `arguments` than those of the pretrained model in `base`."""

    def normalize_arguments(values: JsonDict) -> JsonDict:
        # A class has several import paths.
        items = (DEFAULT_ARGUMENTS | values | NO_DROPOUT).items()
        return {key: value.rpartition(".")[2] if isinstance(value, str) else value for key, value in items}

    expected = base["architecture"]["arch_kwargs"]
    if normalize_arguments(arguments) != normalize_arguments(expected):
        keys = recipe.get_settings().keys() & {"architecture", *NETWORK_KEYS} - {"dropout"}
        raise UserError(
            f"The recipe's {format_truncated_list(keys)} would change the network of --pretrained (filters="
            f"{','.join(map(str, expected['features_per_stage']))}). Remove those keys, or drop --pretrained."
        )


def pin_pretrained_network(base: JsonDict, overrides: Recipe) -> Recipe:
    """Add the pretrained model's width and norm to `overrides`, so that the fast recipe's rule keeps them."""
    if SOURCE_KEY not in base:
        return overrides
    arguments = restore_planned_fields(base)["architecture"]["arch_kwargs"]
    norm = arguments["norm_op"].rpartition(".")[2].partition("Norm")[0].lower()
    return overrides.apply_defaults({"filters": arguments["features_per_stage"], "norm": norm})
