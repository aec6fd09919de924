"""Runs trials as real trainings."""

import gc
import hashlib
import json
import time
import traceback
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import torch

from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.evaluation.dice import average_by_patient, compute_patient_means
from nnunet_meta.exceptions import UserError
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE
from nnunet_meta.preprocessing.planning import get_data_directory
from nnunet_meta.recipe.length import set_step_count
from nnunet_meta.recipe.resolver import BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import NETWORK_KEYS, Recipe
from nnunet_meta.search import final_deadline, final_plan, final_training
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.training_length import fit_baseline, limit_epochs, set_training_seconds
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import ExecutionConfig
from nnunet_meta.search.population.leaders import find_parent
from nnunet_meta.search.population.members import resolve_member
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.storage.base import StorageUnavailableError, retry_on_outage
from nnunet_meta.search.trial_log import (
    BASELINE,
    LIMIT_FAILURES,
    FailureCause,
    LeaseExpiredError,
    TrialAttributes,
    TrialKey,
    TrialRecord,
)
from nnunet_meta.search.workers.device_slot import DeviceSlot
from nnunet_meta.search.workers.heartbeat import DEFAULT_HEARTBEAT_TIMEOUT_SECONDS, Lease
from nnunet_meta.search.workers.worker import TrialFailedError, TrialResult, TrialSkippedError, TrialSpec
from nnunet_meta.training.callbacks.early_stopping import MAX_SCORED_CASES
from nnunet_meta.training.callbacks.heartbeat import Heartbeat, TrainingInterruptedError
from nnunet_meta.training.callbacks.weight_average import WeightAverage
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import open_trial_trainer, train_fold, validate_fold
from nnunet_meta.training.trainer import DivergenceError
from nnunet_meta.utils.filesystem import JsonDict, check_disk_space, read_json

# Prediction sends no heartbeats, so this multiple of its estimated time is added to the timeout.
PREDICTION_TIMEOUT_FACTOR = 5
# The time constant of a member's averaged weights, as a fraction of its round.
AVERAGED_ROUND_FRACTION = 0.15


class TrainingRunner:
    """The `TrialRunner` of a worker process. Its trainings share one cache of cases."""

    def __init__(self, search: SearchState, execution: ExecutionConfig, device_slot: DeviceSlot | None = None) -> None:
        config, dataset = search.config, search.dataset
        self.search, self.config, self.execution = search, config, execution
        self.base = BasePlans(config.base_plans, config.configuration, dataset.read_dataset_json(), config.memory_gb)
        self.estimator = RuntimeEstimator.from_config(
            config, self.base, read_json(dataset.preprocessed / FINGERPRINT_FILE)
        )
        self.cost_model = self.estimator.cost_model
        self.device, self.device_slot = torch.device(execution.device), device_slot or DeviceSlot()
        self.case_cache = CaseCache(get_data_directory(dataset, self.base))

    def plan_final_training(self, records: list[TrialRecord]) -> None:
        final_plan.plan_final_training(self.search, records, self.estimator, self.execution)

    def export_selected_model(self, records: list[TrialRecord]) -> None:
        final_training.export_selected_model(self.search, records, self.base)

    def prepare_trial(self, key: TrialKey, values: JsonDict) -> TrialSpec:
        attributes = TrialAttributes()
        if key.rung is None:
            configuration = final_training.resolve_final_configuration(self.search, key)
            case_count = max(MAX_SCORED_CASES, *(len(fold.val) for fold in self.config.folds))
        else:
            if key.candidate == BASELINE:
                configuration = self.base.resolve_recipe(self.config.start.baseline_overrides)
            else:
                configuration, attributes["training_hash"] = self._resolve_or_skip(key, values)
            if not self.config.population:
                configuration = self._fit_to_rung(key.candidate, key.rung, configuration)
            case_count = len(self.config.get_scoring_cases(key.rung))
        attributes["recipe"] = get_recipe(configuration).get_settings()
        attributes["parameter_count"] = self.base.measure_network(configuration).parameter_count
        attributes["modeled_seconds"] = self.cost_model.estimate_training_seconds(configuration)
        if (plan := self.config.population) and key.rung is not None:
            attributes["modeled_seconds"] *= len(plan.get_epochs(key.rung)) / plan.epoch_count
        prediction_seconds = self.estimator.estimate_prediction_seconds(configuration, case_count)
        timeout = DEFAULT_HEARTBEAT_TIMEOUT_SECONDS + PREDICTION_TIMEOUT_FACTOR * prediction_seconds
        return TrialSpec(configuration, timeout, attributes)

    def _resolve_or_skip(self, key: TrialKey, values: JsonDict) -> tuple[JsonDict, str]:
        """Return the candidate's configuration and its training hash."""
        records = self.search.trial_log.read_records()
        try:
            if plan := self.config.population:
                configuration = resolve_member(plan, self.cost_model, key, values, find_parent(records, key.rung))
            else:
                configuration = resolve_candidate(self.base, self.config.start, values)
        except UserError as error:
            raise TrialSkippedError(str(error)) from None
        if option := self.config.limits.find_violation(configuration, self.estimator):
            raise TrialSkippedError(LIMIT_FAILURES[option])
        training_hash = _hash_training(configuration)
        equal_candidates = [record.key.candidate for record in records if record.training_hash == training_hash]
        if equal_candidates and key.candidate not in equal_candidates:
            raise TrialSkippedError(f"equal to candidate {equal_candidates[0]}")
        return configuration, training_hash

    def _fit_to_rung(self, candidate: int, rung: int, configuration: JsonDict) -> JsonDict:
        schedule, overrides = self.config.schedule, self.config.start.baseline_overrides
        if schedule.counts_steps:
            configuration = set_step_count(configuration, schedule.rungs[rung], Recipe())
        elif candidate == BASELINE:
            rung_overrides = overrides.apply_changes({"iterations_per_epoch": None})
            configuration = fit_baseline(self.base, schedule.rungs[rung], self.cost_model, rung_overrides)
        elif schedule.protocol:
            configuration = limit_epochs(configuration, schedule.protocol.epochs)
        else:
            configuration = set_training_seconds(configuration, schedule.rungs[rung], self.cost_model, Recipe())
        # A common seed reduces the variance of differences between candidates.
        changes = {"seed": self.config.seed if overrides.seed is None else overrides.seed, "early_stopping": None}
        return apply_recipe(configuration, get_recipe(configuration).apply_changes(changes))

    def run_trial(self, key: TrialKey, configuration: JsonDict, lease: Lease) -> TrialResult:
        """An `OSError` propagates and ends the process, so that a disk failure does not count against the recipe."""
        records = retry_on_outage(self.search.trial_log.read_records)
        exclusive = any(record.key == key and record.failure is FailureCause.SHARED_DEVICE_OOM for record in records)
        with self.device_slot.acquire(exclusive=exclusive, on_wait=lease.send_heartbeat):
            try:
                return (self._train_on_rung if key.fold is None else self._train_on_fold)(key, configuration, lease)
            except LeaseExpiredError:
                raise
            except Exception as error:
                # If the lease has expired, the trial's new owner may have moved its files.
                lease.renew()
                if isinstance(error, OSError):
                    raise
                # Some libraries report a full disk as an error of their own.
                check_disk_space(self.search.directory)
                trial_error = classify_error(error, is_device_shared=self.device_slot.count > 1 and not exclusive)
                if trial_error.failure is not FailureCause.INTERRUPTED:
                    traceback.print_exc()
            finally:
                # torch limits the recompilations of a function. Its disk cache is kept.
                torch.compiler.reset()
                _free_memory()
            # Until here, the traceback referenced the training's tensors.
            _free_memory()
        raise trial_error

    def _train_on_rung(self, key: TrialKey, configuration: JsonDict, lease: Lease) -> TrialResult:
        assert key.rung is not None
        config, start_time = self.config, time.monotonic()
        state_file, epochs = (
            self.search.get_state_file(key),
            config.population and config.population.get_epochs(key.rung),
        )
        with open_trial_trainer(
            config.get_trainer_name(key.candidate),
            self.base,
            configuration,
            self.case_cache,
            config.inner.train,
            self.device,
            initial_state=self._fetch_initial_state(key),
            state_path=state_file,
            callbacks=[Heartbeat(lease)],
        ) as trainer:
            trainer.patients = config.patients
            setup_seconds = time.monotonic() - start_time
            average = None
            if epochs:
                step_count = len(epochs) * trainer.num_iterations_per_epoch
                trainer.callbacks.append(
                    average := WeightAverage(trainer.network, AVERAGED_ROUND_FRACTION * step_count)
                )
            epoch_seconds = trainer.train_epochs(epochs.stop if epochs else None)
            trainer.close_loaders()
            scoring_cases = config.get_scoring_cases(key.rung)
            with average.apply() if average else nullcontext():
                score = trainer.score_cases(scoring_cases, true_negative_dice=config.true_negative_dice)
            can_be_promoted = key.candidate != BASELINE and key.rung + 1 < len(config.schedule.rungs)
            if epochs or (config.schedule.continues and can_be_promoted):
                trainer.save_trial_state(state_file, finished=True)
        modeled_epoch_seconds = self.cost_model.estimate_training_seconds(configuration) / trainer.num_epochs
        attributes = TrialAttributes(
            dice=score.dice,
            pace=median(epoch_seconds or [modeled_epoch_seconds]) / modeled_epoch_seconds,
            modeled_seconds=modeled_epoch_seconds * len(epoch_seconds),
            setup_seconds=setup_seconds,
        )
        if epochs:
            retry_on_outage(lambda: self.search.store.upload_state(state_file))
        if epochs or config.has_short_trials:
            attributes["patient_dice"] = compute_patient_means(score.case_dice, config.patients)
        value = (score.dice + score.soft_dice) / 2 if config.has_short_trials else score.rank_value
        return TrialResult(value, attributes)

    def _fetch_initial_state(self, key: TrialKey) -> Path | None:
        """Return the weights that the trial continues from. Without them it trains from its first epoch."""
        search, source = self.search, None
        if key.fold is not None and (confirmation := search.confirmation) and confirmation.predecessor:
            model = ModelDirectory(search.get_confirmed_model_directory(confirmation.predecessor, key.repeat))
            return model.get_fold(key.fold).find_checkpoint()
        if self.config.population is None:
            source = key._replace(rung=key.rung - 1) if key.rung else None
        elif key.rung is not None or (key.candidate != BASELINE and key.is_confirmation):
            parent = find_parent(retry_on_outage(search.trial_log.read_records), key.rung)
            source = parent.key if parent else None
        if source is None:
            return None
        # A local file may be the checkpoint of a failed attempt that another machine completed.
        retry_on_outage(lambda: search.store.download_state(search.get_state_file(source)))
        return path if (path := search.get_state_file(source)).is_file() else None

    def _train_on_fold(self, key: TrialKey, configuration: JsonDict, lease: Lease) -> TrialResult:
        assert key.fold is not None
        plans, results_directory = final_training.prepare_final_training(self.search, key, configuration, self.base)
        time_budget = final_deadline.create_time_budget(self.search, key, self.estimator, self.execution)
        trainer = train_fold(
            self.config.get_trainer_name(key.candidate),
            self.base,
            plans,
            key.fold,
            self.case_cache,
            self.device,
            results_directory=results_directory,
            expected_seconds=self.cost_model.estimate_training_seconds(configuration),
            callbacks=[Heartbeat(lease), *([time_budget] if time_budget else [])],
            initial_state=self._fetch_initial_state(key),
        )
        keeps_probabilities = self.execution.saves_probabilities and key.candidate != BASELINE
        case_dice = validate_fold(trainer, self.config.true_negative_dice, save_probabilities=keeps_probabilities)
        dice = average_by_patient(case_dice, self.config.patients)
        skipped_steps = int(sum(trainer.progress.get_series("skipped_steps")))
        skipped_steps += time_budget.dropped_steps if time_budget else 0
        return TrialResult(dice, {"dice": dice, "skipped_steps": skipped_steps})


def classify_error(error: Exception, *, is_device_shared: bool) -> TrialFailedError:
    if isinstance(error, TrainingInterruptedError | StorageUnavailableError):
        return TrialFailedError(FailureCause.INTERRUPTED)
    if isinstance(error, DivergenceError):
        return TrialFailedError(FailureCause.DIVERGED)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return TrialFailedError(FailureCause.SHARED_DEVICE_OOM if is_device_shared else FailureCause.OUT_OF_MEMORY)
    message = str(error).strip().partition("\n")[0]
    return TrialFailedError(f"{type(error).__name__}: {message}", requires_restart=True)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _hash_training(configuration: JsonDict) -> str:
    """Equal for recipes that train identically, such as two values of `max_filters` that are never reached."""
    settings = get_recipe(configuration).get_settings()
    training_settings = {key: value for key, value in settings.items() if key not in NETWORK_KEYS}
    serialized = json.dumps([configuration["architecture"], training_settings], sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:16]
