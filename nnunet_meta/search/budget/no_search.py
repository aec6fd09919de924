"""Plans `run --no-search`, which is stored as a search with one candidate and no rungs."""

import time

from nnunet_meta.preprocessing.planning import PROCESS_START_SECONDS, PreprocessingCost
from nnunet_meta.recipe.fast import resolve_fast_recipe
from nnunet_meta.recipe.fine_tuning import pin_pretrained_network
from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.budget.allocation import Schedule
from nnunet_meta.search.budget.baseline import select_baseline_mode
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.fixed_recipe import TrainingBudget
from nnunet_meta.search.budget.profiler import open_profiler
from nnunet_meta.search.config import FixedRecipe, ModelLimits, SearchConfig
from nnunet_meta.search.request import SearchRequest
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import Hardware

MAX_PROFILED_SIZES = 6
# A network is profiled only if its estimated step time is below this fraction of the budget, or of the default.
MAX_STEP_BUDGET_FRACTION = 0.05
DEFAULT_PROFILING_BUDGET_SECONDS = 200


def resolve_overrides(request: SearchRequest, base: BasePlans) -> Recipe:
    """Return the keys that the fast recipe's rule must keep."""
    overrides = request.base_recipe.keys.apply_defaults({"seed": request.options.seed})
    return pin_pretrained_network(base.configuration, overrides)


def plan_without_search(
    request: SearchRequest, base: BasePlans, fingerprint: JsonDict, clock_origin: float
) -> tuple[SearchConfig, PreprocessingCost]:
    """Profile the smallest network, then each one that the refitted cost model selects, until one repeats."""
    options, execution, fold = request.options, request.execution, request.cohort.folds[0]
    name, overrides = options.recipe_name or "fast", resolve_overrides(request, base)
    baseline_overrides = request.base_recipe.baseline_overrides
    max_step_seconds = MAX_STEP_BUDGET_FRACTION * (options.budget or DEFAULT_PROFILING_BUDGET_SECONDS)
    configuration = resolve_fast_recipe(base, lambda _: 0, overrides)
    hardware = Hardware(execution.device, execution.local_worker_count)
    with open_profiler(request.dataset, base, fold.train, hardware, configuration) as profiler:
        for _ in range(MAX_PROFILED_SIZES):
            profiler.profile_configuration(configuration)
            estimator = RuntimeEstimator(cost_model := profiler.cost_model, fingerprint)
            startup_seconds = time.monotonic() - clock_origin + profiler.preprocessing.seconds + PROCESS_START_SECONDS
            baseline_mode = select_baseline_mode(options, baseline_overrides, cost_model)
            budget = TrainingBudget(
                estimator, execution, len(fold.val), options.budget, startup_seconds, baseline_mode, baseline_overrides
            )
            configuration = budget.resolve_recipe(name, overrides)
            if (
                profiler.is_profiled(configuration)
                or cost_model.estimate_step_seconds(configuration) > max_step_seconds
            ):
                break
    budget.check_is_affordable(configuration, overrides)

    counts_steps, step_count = options.budget is None or bool(overrides.epochs), get_recipe(configuration).step_count
    config = SearchConfig(
        **request.dump_config_fields(base),
        limits=ModelLimits(),
        space=SearchSpace(dimensions={}),
        portfolio=[],
        inner=fold,
        cost_weights=list(cost_model.weights),
        cpu_contention=cost_model.cpu_contention,
        schedule=Schedule(
            counts_steps=counts_steps,
            rungs=[],
            final_length=step_count if counts_steps else cost_model.estimate_training_seconds(configuration),
            candidates=1,
            budget=options.budget,
            search_ends=None,
        ),
        fixed_recipe=FixedRecipe(name=name, configuration=configuration),
        baseline_mode=baseline_mode,
    )
    return config, profiler.preprocessing
