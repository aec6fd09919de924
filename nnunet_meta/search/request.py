"""Validation of the options and data of `run` and `search`."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.external_test_set import list_test_sets
from nnunet_meta.data.grouping import MIN_SEARCH_PATIENTS, group_by_patient
from nnunet_meta.exceptions import UserError
from nnunet_meta.holdout.checks import check_baseline_model, check_test_cases, read_model_configuration
from nnunet_meta.holdout.pretrained_model import PretrainedModel
from nnunet_meta.options import EQUAL_TIME, RunOptions
from nnunet_meta.preprocessing.cohort import Cohort, build_cohort
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.samplers import create_sampler
from nnunet_meta.search import nested_cv
from nnunet_meta.search.config import BaseRecipe, ExecutionConfig, Stage
from nnunet_meta.search.resume import find_resumed_config
from nnunet_meta.training.fine_tuning import check_fold_is_unseen
from nnunet_meta.training.wandb_run import check_wandb
from nnunet_meta.utils.filesystem import JsonDict, read_toml
from nnunet_meta.utils.hardware import Hardware
from nnunet_meta.utils.interpreter import pop_command_start
from nnunet_meta.utils.logging import logger

MIN_PATIENTS_WITHOUT_SEARCH = 2


@dataclass(frozen=True)
class SearchRequest:
    """Everything that one command asks of a search, validated."""

    dataset: Dataset
    options: RunOptions
    cohort: Cohort
    space: SearchSpace
    base_recipe: BaseRecipe
    sampler: str
    with_report: bool
    baseline_fold_count: int
    validation_seconds: float
    """The time from the command's start until this request was built, which counts against the budget."""
    pretrained: PretrainedModel | None = None
    outer_fold: int | None = None
    # A SLURM job runs one part of its command.
    last_stage: Stage | None = None
    local_worker_count: int | None = None

    @cached_property
    def execution(self) -> ExecutionConfig:
        """Lazy, as a login node lacks the device."""
        options = self.options
        hardware = Hardware.select(options.device, options.workers, 1 if options.no_search else options.trials)
        # On a CPU, further workers would take cores from the training that a population continues.
        shares_cores = options.uses_population and hardware.device == "cpu" and options.workers is None
        if options.no_search or shares_cores:
            training_count = max(1 + (options.baseline == EQUAL_TIME), options.training_count)
            hardware = replace(hardware, workers=min(hardware.workers, training_count))
        test_sets = list_test_sets(self.dataset) if self.outer_fold is None else []
        return ExecutionConfig(
            device=hardware.device,
            worker_count=hardware.workers,
            local_worker_count=self.local_worker_count or hardware.workers,
            folds=options.folds,
            seed_count=options.seeds,
            saves_probabilities=options.npz,
            with_report=self.with_report,
            test_case_count=len(self.cohort.all_test_cases) + sum(len(it.list_test_cases()) for it in test_sets),
            baseline_fold_count=self.baseline_fold_count,
            user_baseline=read_model_configuration(options.baseline_directory) if options.baseline_directory else None,
            last_stage=self.last_stage,
            heartbeat_timeout_seconds=options.hang_after,
        )

    def dump_resume_options(self) -> JsonDict:
        """Return the options that a command must repeat to resume or join the search."""
        overrides, space = self.base_recipe.keys.get_settings(), self.space.model_dump()
        resolved = {"sampler": self.sampler, "set": overrides, "space": space}
        # None equals the absent key of an older search.
        added = {"no_search": self.options.no_search or None, "recipe": self.options.recipe_name}
        pretrained = {"pretrained": self.pretrained and self.pretrained.source.digest}
        return self.options.dump_search_identity() | resolved | added | pretrained

    def dump_config_fields(self, base: BasePlans) -> JsonDict:
        """Return the fields of a new `SearchConfig` that do not depend on profiling."""
        return {
            "request": self.dump_resume_options(),
            "name": self.options.name,
            "configuration": base.configuration_name,
            "trainer": load_method(self.options.method).trainer,
            "sampler": self.sampler,
            "seed": self.options.seed,
            "base_plans": base.plans,
            "memory_gb": base.memory_gb,
            "start": self.base_recipe,
            "patients": self.cohort.patients,
            "folds": self.cohort.folds,
            "true_negative_dice": None,
        }

    def expand_outer_folds(self) -> list[SearchRequest]:
        """Return one request per outer fold with `--nested`, or else this request alone."""
        if not self.options.nested:
            return [self]
        requests: list[SearchRequest] = []
        for fold in nested_cv.list_outer_folds(self.cohort, self.options):
            cohort, options = nested_cv.restrict_to_outer_fold(fold, self.cohort, self.options)
            seconds = 0 if requests else self.validation_seconds
            requests.append(replace(self, cohort=cohort, options=options, outer_fold=fold, validation_seconds=seconds))
        return requests


def build_search_request(
    dataset_id: int | str, options: RunOptions, *, with_report: bool, check_test_scans: bool = True
) -> SearchRequest:
    """Validate a request without preprocessing or training, so that it can run on a login node.

    `check_test_scans=False` skips reading every test scan, for a caller that has already checked them.
    """
    start_time, method = pop_command_start(), load_method(options.method)
    if options.paper_protocol and method.protocol is None:
        raise UserError(f"Method '{options.method}' has no published protocol. Drop --paper-protocol.")
    if options.paper_protocol and options.budget:
        raise UserError("--budget and --paper-protocol are mutually exclusive. Drop --budget or --paper-protocol.")
    if options.tensorboard and not find_spec("tensorboard"):
        raise UserError("--tensorboard requires tensorboard: pip install 'nnunet-meta[tensorboard]'")
    check_wandb()
    create_sampler(sampler := options.sampler or method.sampler)
    space = SearchSpace.from_table(read_toml(options.space) if options.space else method.space, options.space)
    dataset = Dataset.find(dataset_id)
    cohort = build_cohort(dataset, options, options.test_fraction, find_resumed_config(dataset, options))
    _check_cohort(dataset, cohort, options)
    if options.nested:
        nested_cv.check_nested_options(cohort, options)
        for fold in nested_cv.list_outer_folds(cohort, options):
            _check_cohort(dataset, *nested_cv.restrict_to_outer_fold(fold, cohort, options))
    elif with_report and check_test_scans:
        if cohort.test_cases:
            logger.info("Checking %d test cases", len(cohort.test_cases))
        check_test_cases(dataset, cohort)
    user_baseline = options.baseline_directory
    baseline_folds = check_baseline_model(dataset, cohort, user_baseline) if user_baseline else ["0"]
    recipe = BaseRecipe(method=options.method, keys=options.user_recipe, has_published_length=options.paper_protocol)
    pretrained = PretrainedModel.open(options.pretrained, dataset, cohort) if options.pretrained else None
    if pretrained:
        for fold in range(len(cohort.folds)) if options.nested else options.folds:
            check_fold_is_unseen(pretrained.source, fold)
    seconds = time.monotonic() - start_time
    return SearchRequest(
        dataset, options, cohort, space, recipe, sampler, with_report, len(baseline_folds), seconds, pretrained
    )


def _check_cohort(dataset: Dataset, cohort: Cohort, options: RunOptions) -> None:
    folds = options.folds
    if options.no_search and cohort.training_patient_count < MIN_PATIENTS_WITHOUT_SEARCH:
        raise UserError(f"{dataset.name} needs one patient to train on and one to validate on. Add patients.")
    if not options.no_search and cohort.training_patient_count < MIN_SEARCH_PATIENTS:
        unit = "patients" if cohort.named_patients else "distinct images" if cohort.copies else "cases"
        raise UserError(
            f"A search needs {MIN_SEARCH_PATIENTS} patients to train on, and {dataset.name} leaves "
            f"{cohort.training_patient_count} {unit}. Add patients, hold out fewer, or use 'run --no-search'."
        )
    if not options.no_search and len(group_by_patient(cohort.folds[0].train, cohort.patients)) < 2:
        raise UserError(f"Fold 0 of {dataset.name} trains on a single patient. Add --new-splits.")
    if max(folds) >= len(cohort.folds):
        raise UserError(f"{dataset.name} has no fold {max(folds)}. -f must be in [0, {len(cohort.folds) - 1}].")
