"""A method: a base recipe, a search space, a sampler and a trainer under one name."""

from pathlib import Path

from nnunet_meta.exceptions import get_choice
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.filesystem import JsonDict, read_toml
from nnunet_meta.utils.validation import StrictModel

METHODS_DIRECTORY = Path(__file__).with_name("methods")
DEFAULT_METHOD = "auto"


class PaperProtocol(StrictModel):
    """A paper's search protocol: every individual of every generation trains for `epochs`."""

    population: int
    generations: int
    epochs: int
    patience: int | None = None
    """The search stops once this many generations together have improved by less than `least_gain`."""
    least_gain: float = 0


class Method(StrictModel):
    trainer: str
    recipe: Recipe = Recipe()
    recipe_in_2d: Recipe = Recipe()
    """Keys that apply only in 2D. With `epochs` here, an epoch is one pass over the data."""
    preprocessing: Recipe = Recipe()
    preprocessing_in_2d: Recipe = Recipe()
    """Includes the paper's slice size and patch size."""
    departures: list[str] = []
    """Departures from the paper that apply to every dataset."""
    sampler: str = "auto"
    space: JsonDict
    protocol: PaperProtocol | None = None
    published_steps: int | None = None
    """The training length that the paper's learning rates need. A training that a budget shortens raises them."""


def load_method(name: str) -> Method:
    path = get_choice("method", name, _find_method_files())
    return Method.parse(read_toml(path), path)


def list_method_names() -> list[str]:
    """The default method comes first."""
    return sorted(_find_method_files(), key=lambda name: (name != DEFAULT_METHOD, name))


def _find_method_files() -> dict[str, Path]:
    return {path.stem: path for path in METHODS_DIRECTORY.glob("*.toml")}
