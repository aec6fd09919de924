"""A single training that uses a method's whole budget: the baseline's, or that of a paper's recipe without a search."""

import shutil
import time
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import FoldDirectory, ModelDirectory
from nnunet_meta.holdout.prediction import predict_and_score
from nnunet_meta.nnunet_compat import BEST_CHECKPOINT, FINAL_CHECKPOINT, LATEST_CHECKPOINT, read_checkpoint
from nnunet_meta.options import SearchOptions
from nnunet_meta.preprocessing.cohort import Cohort
from nnunet_meta.preprocessing.planning import ensure_preprocessed, get_data_directory, load_base_plans
from nnunet_meta.preprocessing.plans_file import (
    check_name_available,
    delete_named_artifacts,
    read_configuration,
    write_configuration,
)
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.recipe.stored import PlansEntry, update_entry
from nnunet_meta.report.leaderboard import MethodResult
from nnunet_meta.search.budget.profiler import open_profiler
from nnunet_meta.search.budget.training_length import fit_training
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.training.callbacks.time_budget import TimeBudget
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import train_fold
from nnunet_meta.training.wandb_run import finish_run
from nnunet_meta.utils.environment import suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import Hardware

# More steps are scheduled than the profile predicts, and `TimeBudget` skips the excess, so all methods get equal time.
SCHEDULE_MARGIN = 1.25


def train_for_budget(
    label: str, dataset: Dataset, cohort: Cohort, options: SearchOptions, output_directory: Path
) -> MethodResult:
    """Train or resume fold 0, and predict the test cases into `output_directory`."""
    assert options.budget is not None
    hardware = Hardware.select(options.device, options.workers, options.trials)
    base, seconds = load_base_plans(dataset, options, options.configuration)[0], options.budget * hardware.workers
    configuration = _plan_configuration(dataset, base, cohort, options, hardware, seconds)
    plans = write_configuration(dataset, base, options.name, configuration)
    cohort.store_patients(dataset)
    ensure_preprocessed(dataset, base, configuration)

    trainer = load_method(options.method).trainer
    model = ModelDirectory(dataset.get_model_directory(trainer, options.name, base.configuration_name))
    fold = model.get_fold(0)
    if not fold.has_final_checkpoint():
        shutil.rmtree(output_directory, ignore_errors=True)
        deadline = time.monotonic() + seconds - read_training_seconds(fold)
        with suppress_stdout(), hardware.limit_to_one_worker() as device:
            trained = train_fold(
                trainer,
                base,
                plans,
                0,
                CaseCache(get_data_directory(dataset, base)),
                device,
                results_directory=dataset.results.parent,
                expected_seconds=seconds,
                callbacks=[] if options.user_recipe.epochs else [TimeBudget(deadline, reserved_steps=0)],
            )
            finish_run(trained)
            # Its network would otherwise stay on the device during the prediction.
            del trained
    predict_and_score(dataset, model.path, [0], cohort.all_test_cases, output_directory, hardware.device)
    parameter_count = base.measure_network(configuration).parameter_count
    return MethodResult(
        label, str(get_recipe(configuration)), output_directory, parameter_count, read_training_seconds(fold)
    )


def _plan_configuration(
    dataset: Dataset, base: BasePlans, cohort: Cohort, options: SearchOptions, hardware: Hardware, seconds: float
) -> JsonDict:
    """Reuse the stored configuration of the same request, since a new profile would give another training length."""
    overrides = options.user_recipe.apply_defaults({"seed": options.seed + 1})
    base_recipe = BaseRecipe(method=options.method, keys=overrides)

    def resolve_batch_size(batch_size: int | None) -> JsonDict:
        return resolve_candidate(base, base_recipe, {"batch_size": batch_size})

    configuration = resolve_batch_size(None)
    request = {"seconds": seconds, "published": str(get_recipe(configuration))}
    stored = read_configuration(dataset, base, options.name) or {}
    entry = PlansEntry.from_configuration(stored)
    if entry and (entry.search, entry.splits) == (request, cohort.folds) and not options.overwrite:
        return stored
    check_name_available(dataset, base, options, lambda entry: "published" in (entry.search or {}))
    if overrides.epochs is None:
        with open_profiler(dataset, base, cohort.folds[0].train, hardware, configuration) as profiler:
            profiler.profile_batch_sizes(resolve_batch_size)
        configuration = fit_training(resolve_batch_size, SCHEDULE_MARGIN * seconds, profiler.cost_model, overrides)
    delete_named_artifacts(dataset, base, options.name)
    return update_entry(configuration, splits=cohort.folds, search=request)


def read_training_seconds(fold: FoldDirectory) -> float:
    """Return the training time up to the newest checkpoint, from which a training resumes."""
    seconds = [0.0]
    for name in (FINAL_CHECKPOINT, LATEST_CHECKPOINT, BEST_CHECKPOINT):
        if checkpoint := fold.find_checkpoint(name):
            log = read_checkpoint(checkpoint, "logging")["logging"]
            end_times = log["epoch_end_timestamps"]
            seconds.append(sum(end_times) - sum(log["epoch_start_timestamps"][: len(end_times)]))
    return max(seconds)
