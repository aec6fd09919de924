"""The hyperparameters of a member: what its sampler may change, and the recipe that results."""

import warnings

import optuna
from optuna.exceptions import ExperimentalWarning
from optuna.samplers import BaseSampler, PartialFixedSampler

from nnunet_meta.recipe.phases import PHASE_KEYS, Phase
from nnunet_meta.recipe.resolver import BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.budget.cost_model import CostModel
from nnunet_meta.search.config import SearchConfig
from nnunet_meta.search.population.leaders import DEFAULT_CANDIDATE
from nnunet_meta.search.population.rounds import PopulationPlan
from nnunet_meta.search.trial_log import TrialKey, TrialRecord
from nnunet_meta.utils.filesystem import JsonDict

# What the plain and ResEnc networks and the loader do if a key is unset.
IMPLICIT_VALUES: JsonDict = {"dropout": 0.0, "augmentation_strength": 1.0, "pooling": "strided", "norm": "instance"}
OPTIMIZER_KEYS = ("lr", "momentum", "weight_decay")


def get_explicit_settings(configuration: JsonDict) -> JsonDict:
    filters = configuration["architecture"]["arch_kwargs"].get("features_per_stage", [None])[0]
    return IMPLICIT_VALUES | {"filters": filters} | get_recipe(configuration).get_settings()


def suggest_member_values(
    config: SearchConfig, key: TrialKey, parent: TrialRecord | None, trial: optuna.Trial, sampler: BaseSampler
) -> JsonDict:
    """Return the keys in which the member differs from the fast recipe. The leader's own member changes none."""
    plan, space = config.population, config.space
    assert plan is not None
    inherited = parent.values if parent else {}
    settings = get_explicit_settings(plan.configuration) | inherited
    if key.candidate == (parent.key.candidate if parent else DEFAULT_CANDIDATE):
        free_keys = set()
    elif key.candidate <= len(config.portfolio):
        free_keys = set(config.portfolio[key.candidate - 1])
    elif plan.has_race and parent is None:
        free_keys = space.dimensions.keys() - PHASE_KEYS
    else:
        free_keys = space.dimensions.keys() & PHASE_KEYS
    # The trial records the other parameters too, so that the sampler learns from every member.
    fixed = {name: value for name, value in space.filter_values(settings).items() if name not in free_keys}
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        trial.study.sampler = PartialFixedSampler(space.to_trial_params(fixed), sampler)
    dimensions = {name: dimension for name, dimension in space.dimensions.items() if name in {*free_keys, *fixed}}
    values = space.model_copy(update={"dimensions": dimensions}).suggest(trial, get_recipe(plan.configuration))
    return inherited | {
        name: values[name] for name in values if name in free_keys and values[name] != settings.get(name)
    }


def resolve_member(
    plan: PopulationPlan, cost_model: CostModel, key: TrialKey, values: JsonDict, parent: TrialRecord | None
) -> JsonDict:
    """Return the member's whole training: its ancestors' phases, and then its own `values`."""
    if parent is not None:
        recipe = Recipe.model_validate(parent.recipe)
        progress = plan.get_epochs(key.rung or 0).start / plan.epoch_count
        changes = {name: value for name, value in values.items() if value != parent.values.get(name)}
        return apply_recipe(plan.configuration, start_phase(recipe, progress, changes))
    configuration = resolve_structure(cost_model.base, plan.configuration, values)
    # A larger network must win at equal time, and a smaller one at equal steps, as it may fall behind later.
    cost_ratio = cost_model.estimate_step_seconds(configuration) / cost_model.estimate_step_seconds(plan.configuration)
    recipe = get_recipe(configuration)
    iterations = max(1, round(recipe.get_complete_settings()["iterations_per_epoch"] / max(1, cost_ratio)))
    return apply_recipe(configuration, recipe.apply_changes({"iterations_per_epoch": iterations}))


def resolve_structure(base: BasePlans, start: JsonDict, values: JsonDict) -> JsonDict:
    """The batch may shrink to fit the memory target. Another optimizer gets its own defaults."""
    settings = get_recipe(start).get_settings() | {"batch_size": None}
    if values.get("optimizer", settings["optimizer"]) != settings["optimizer"]:
        settings |= dict.fromkeys(OPTIMIZER_KEYS)
    recipe = Recipe.parse(values | {"batch_size": None}, "the space").apply_defaults(settings)
    return base.resolve_recipe(recipe, suggested_batch=values.get("batch_size", start["batch_size"]))


def start_phase(recipe: Recipe, progress: float, changes: JsonDict) -> Recipe:
    """Apply `changes` to the part of the training after the fraction `progress`."""
    if not changes:
        return recipe
    settings = IMPLICIT_VALUES | recipe.get_complete_settings()
    previous = {name: settings[name] for name in changes}
    phases = [Phase(end=phase.end, **previous | phase.values) for phase in recipe.phases or ()]
    return recipe.apply_changes(changes | {"phases": [*phases, Phase(end=round(progress, 4), **previous)]})
