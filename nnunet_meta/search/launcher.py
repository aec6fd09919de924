"""Opens the search that a request names: a new one, or a stored one to resume or join."""

import time
from dataclasses import dataclass
from functools import partial

from nnunet_meta.exceptions import UserError
from nnunet_meta.preprocessing.planning import PreprocessingCost, ensure_preprocessed, load_base_plans
from nnunet_meta.preprocessing.plans_file import check_seed_names_available
from nnunet_meta.search import resume
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.no_search import plan_without_search
from nnunet_meta.search.budget.planner import plan_search
from nnunet_meta.search.budget.summary import summarize_plan
from nnunet_meta.search.candidates import list_grid_configurations
from nnunet_meta.search.config import ExecutionConfig, SearchConfig, Stage
from nnunet_meta.search.extension import extend_search, raise_budget
from nnunet_meta.search.plan import SearchPlan
from nnunet_meta.search.population.planner import plan_population_search
from nnunet_meta.search.request import SearchRequest
from nnunet_meta.search.state import SearchState
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.logging import logger


@dataclass(frozen=True)
class SearchSession:
    """One command's handle to an open search."""

    request: SearchRequest
    search: SearchState
    execution: ExecutionConfig
    plan: SearchPlan
    clock_origin: float
    """The monotonic time at which the search would have started, had it never been interrupted."""

    def update_elapsed_time(self) -> float:
        """Store and return the search's working time in seconds."""
        elapsed_seconds = time.monotonic() - self.clock_origin
        self.search.advance_clock(elapsed_seconds)
        return elapsed_seconds


def launch_search(request: SearchRequest) -> SearchSession:
    """Plan the search and log the plan. Unless this is a dry run, also store it and preprocess its cases."""
    clock_origin = time.monotonic() - request.validation_seconds
    dataset, options = request.dataset, request.options
    request.cohort.log_copies()
    base, fingerprint = load_base_plans(dataset, options, options.configuration, keep=not options.dry_run)
    if previous_stage := base.configuration.get("previous_stage"):
        raise UserError(
            f"The cascade cannot be searched. Search -c {previous_stage}, or give it a recipe with 'nnunet-meta plan'."
        )
    if request.pretrained:
        base = request.pretrained.replace_network(base)

    search = SearchState(dataset, dataset.get_search_directory(options.name, base.configuration_name), options.storage)
    check_seed_names_available(dataset, base, options)
    identity = resume.compute_identity(dataset, base, fingerprint)
    if (sample_size := len(fingerprint["spacings"])) < len(dataset.list_training_cases()) and options.dry_run:
        logger.info("This dry run estimates the image sizes from %d cases.", sample_size)
        del identity["dataset"], identity["base configuration"]
    check_config = partial(resume.check_config_matches, search, request, identity)
    preprocessing = PreprocessingCost()
    if stored_config := resume.find_existing_config(search, base, options):
        check_config(config := raise_budget(stored_config, options.budget))
        # A running supervisor has already counted this command's startup time.
        is_running = search.trial_log.find_live_supervisors(search.trial_log.read_records())
        clock_origin = (time.monotonic() if is_running else clock_origin) - search.elapsed_seconds
        action = "Joining" if is_running else "Resuming"
        logger.info("%s '%s' after %s of work", action, config.name, format_duration(search.elapsed_seconds))
    else:
        planner = plan_population_search if options.uses_population else plan_search
        planner = plan_without_search if options.no_search else planner
        config, preprocessing = planner(request, base, fingerprint, clock_origin)
    if stored_config and config is not stored_config:
        estimator = RuntimeEstimator.from_config(config, base, fingerprint)
        extend_search(search, config, estimator, _add_extra_folds(request, config), dry_run=options.dry_run)
    if not options.dry_run:
        config = config.model_copy(update={"identity": identity})
        resume.create_or_attach_search(search, config, base, options, check_config)
        config = search.config
    execution = _add_extra_folds(request, config)
    if not search.is_primary_for(config):
        logger.info("This machine does not share the search directory, so it runs only the rungs.")
        execution = execution.model_copy(update={"last_stage": Stage.RUNGS})

    estimator = RuntimeEstimator.from_config(config, base, fingerprint)
    plan = summarize_plan(dataset, config, estimator, execution, preprocessing)
    logger.info("%s", plan)
    for line in config.describe_scoring():
        logger.warning("%s", line)
    session = SearchSession(request, search, execution, plan, clock_origin)
    if not options.dry_run:
        request.cohort.store_patients(dataset)
        baselines = [base.resolve_recipe(config.start.baseline_overrides)] * config.trains_baseline
        grids = list_grid_configurations(base, config.start, config.schedule.final_fidelities)
        ensure_preprocessed(dataset, base, *baselines, *grids)
        session.update_elapsed_time()
    return session


def _add_extra_folds(request: SearchRequest, config: SearchConfig) -> ExecutionConfig:
    extra_folds = config.population.extra_folds if config.population and request.with_report else []
    return request.execution.model_copy(update={"folds": sorted({*request.execution.folds, *extra_folds})})
