"""Continues a stored search with a larger budget. A finished model trains on, as a new candidate."""

from nnunet_meta.exceptions import UserError
from nnunet_meta.holdout.result import REPORT_FILE
from nnunet_meta.recipe.method import DEFAULT_METHOD
from nnunet_meta.recipe.resolver import apply_recipe, get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.fixed_recipe import TrainingBudget
from nnunet_meta.search.config import ExecutionConfig, SearchConfig, Stage
from nnunet_meta.search.state import Confirmation, SearchState
from nnunet_meta.utils.filesystem import JsonDict, write_json
from nnunet_meta.utils.logging import logger


def raise_budget(config: SearchConfig, budget: float | None) -> SearchConfig:
    """Return `config` itself, unless `budget` exceeds the one that it was planned for."""
    if not budget or not config.schedule.budget or budget <= config.schedule.budget:
        return config
    schedule = config.schedule.model_copy(update={"budget": budget})
    return config.model_copy(update={"schedule": schedule, "request": config.request | {"budget": budget}})


def extend_search(
    search: SearchState, config: SearchConfig, estimator: RuntimeEstimator, execution: ExecutionConfig, *, dry_run: bool
) -> None:
    """Store the raised budget of `config`. It is written last, so the same command repeats this after a kill."""
    with search.store.lock("schedule"):
        records = search.trial_log.read_records()
        if search.trial_log.find_live_supervisors(records) or not search.is_primary_for(config):
            raise UserError("To raise --budget, stop the search, and repeat the command on the machine where it began.")
        if search.get_stage(records) is Stage.FINISHED:
            confirmation = _plan_longer_training(search, config, estimator, execution)
            recipe = get_recipe(confirmation.configurations[confirmation.finalist])
            logger.info("The finished model trains on, to %s steps in all.", f"{recipe.step_count:,}")
            if not dry_run:
                _reopen_search(search, confirmation)
        if not dry_run:
            if config.storage:
                search.database.write_attribute("setup", config.model_dump(mode="json"))
            write_json(search.config_file, config.model_dump(mode="json"), durable=True)
            search.config = config


def _plan_longer_training(
    search: SearchState, config: SearchConfig, estimator: RuntimeEstimator, execution: ExecutionConfig
) -> Confirmation:
    stored, winner, records = search.confirmation, search.winner, search.trial_log.read_records()
    assert stored is not None
    assert winner is not None
    if stored.predecessor == winner:
        return stored
    if config.trains_baseline or config.schedule.counts_steps or config.start.method != DEFAULT_METHOD:
        raise UserError(
            f"The name '{config.name}' is taken by a finished search with a smaller --budget. It cannot continue, "
            "as it has a trained baseline, a set length or a paper's method. Choose another --name, or add --overwrite."
        )
    trained = [record.key for record in records if record.key.fold is not None and record.is_complete]
    folds, seed_count = sorted({key.fold or 0 for key in trained}), 1 + max(key.repeat for key in trained)
    if not {*folds} <= {*execution.folds} or execution.seed_count < seed_count:
        raise UserError(
            f"A larger --budget continues every training of '{config.name}'. "
            f"Repeat it with 'run -f {' '.join(map(str, folds))} --seeds {seed_count}'."
        )
    configuration = stored.configurations[winner]
    budget = TrainingBudget.from_config(config, estimator, execution, search.elapsed_seconds)
    configuration = _add_steps(configuration, budget.count_steps(configuration))
    candidate = 1 + max(record.key.candidate for record in records)
    return Confirmation(
        finalist=candidate,
        configurations={candidate: configuration},
        modelled_seconds={candidate: estimator.cost_model.estimate_training_seconds(configuration)},
        baseline_may_win=False,
        folds=execution.folds,
        seed_count=execution.seed_count,
        predecessor=winner,
    )


def _add_steps(configuration: JsonDict, step_count: float) -> JsonDict:
    """Add epochs. The warm-up and the phases keep their epochs, and the cool-down its fraction."""
    recipe = get_recipe(configuration)
    settings = recipe.get_complete_settings()
    added_epochs = int(min(step_count, FULL_TRAINING_STEPS - recipe.step_count) / settings["iterations_per_epoch"])
    if added_epochs < 1:
        cause = "it leaves no time for an epoch" if step_count < recipe.step_count else "the model has its full length"
        raise UserError(
            f"This --budget adds no training, as {cause}. Repeat the stored budget, or choose another --name."
        )
    ratio = settings["epochs"] / (settings["epochs"] + added_epochs)
    phases = [phase.model_copy(update={"end": round(phase.end * ratio, 6)}) for phase in recipe.phases or ()]
    changes = {"epochs": settings["epochs"] + added_epochs, "phases": phases or None}
    changes["warmup"] = recipe.warmup and round(recipe.warmup * ratio, 6)
    return apply_recipe(configuration, recipe.apply_changes(changes))


def _reopen_search(search: SearchState, confirmation: Confirmation) -> None:
    """Move the finished models to where a candidate's models lie that is not the winner."""
    assert confirmation.predecessor is not None
    write_json(search.confirmation_file, confirmation.model_dump(mode="json"), durable=True)
    root = search.get_confirmation_root(confirmation.predecessor) / search.dataset.name
    root.mkdir(parents=True, exist_ok=True)
    for repeat in range(confirmation.seed_count):
        if (model := search.get_confirmed_model_directory(confirmation.predecessor, repeat)).is_dir():
            model.replace(root / model.name)
    logger.info("The previous model is kept in %s", root)
    (search.directory / REPORT_FILE).unlink(missing_ok=True)
    search.winner_file.unlink()
