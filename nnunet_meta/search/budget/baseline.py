"""Decides whether a new search trains nnU-Net's recipe for comparison."""

from nnunet_meta.options import EQUAL_TIME, RunOptions
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS, Recipe
from nnunet_meta.search.budget.allocation import BaselineMode
from nnunet_meta.search.budget.cost_model import CostModel

MAX_BASELINE_BUDGET_FRACTION = 0.25


def select_baseline_mode(options: RunOptions, overrides: Recipe, cost_model: CostModel) -> BaselineMode:
    """Without `--baseline`, a budget gets a baseline only if nnU-Net's full trainings are a small part of it."""
    if options.baseline_directory or options.recipe == "stock":
        return "none"
    if options.baseline == EQUAL_TIME or options.paper_protocol:
        # A length that the user set applies to both trainings.
        return "full" if overrides.epochs and not options.paper_protocol else "equal-time"
    if options.budget is None:
        return "none" if options.no_search else "full"
    baseline = cost_model.base.resolve_recipe(overrides)
    step_count = max(FULL_TRAINING_STEPS, get_recipe(baseline).step_count)
    seconds = step_count * cost_model.estimate_step_seconds(baseline)
    return "full" if seconds * options.training_count <= MAX_BASELINE_BUDGET_FRACTION * options.budget else "none"
