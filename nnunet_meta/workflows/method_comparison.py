"""`contest`: a run for each method and a baseline training, with equal budgets and splits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import SearchName
from nnunet_meta.exceptions import UserError
from nnunet_meta.holdout.result import RunReport
from nnunet_meta.holdout.scoring import count_trained_steps
from nnunet_meta.options import RunOptions
from nnunet_meta.preprocessing.cohort import Cohort
from nnunet_meta.preprocessing.planning import load_base_plans
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.report.leaderboard import MethodResult, build_leaderboard, write_leaderboard
from nnunet_meta.search import ranking
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import select_architecture_independent_keys
from nnunet_meta.search.plan import SearchPlan
from nnunet_meta.search.request import build_search_request
from nnunet_meta.search.resume import find_resumed_config
from nnunet_meta.search.state import SearchState
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.workflows.fixed_budget_training import train_for_budget
from nnunet_meta.workflows.method_spec import MethodSpec
from nnunet_meta.workflows.results import ContestPlan, ContestResult, ContestTable
from nnunet_meta.workflows.run import start_run


def compare_methods(
    dataset_id: int | str, specs: Sequence[MethodSpec], options: RunOptions
) -> ContestResult | ContestPlan:
    assert options.budget is not None
    comparison, total_seconds = _prepare_comparison(dataset_id, specs, options), options.budget * (len(specs) + 1)
    logger.info("Total time, baseline included: about %s", format_duration(total_seconds))
    outcomes = {spec.text: comparison.run_method(spec) for spec in specs}
    if options.dry_run:
        plans = {text: plan if isinstance(plan, SearchPlan) else None for text, plan in outcomes.items()}
        return ContestPlan(total_seconds, plans)

    baseline, baseline_steps = comparison.train_baseline()
    results = [baseline, *(result for result in outcomes.values() if isinstance(result, MethodResult))]
    leaderboard = build_leaderboard(results, comparison.dataset, comparison.cohort.patients, baseline_steps)
    table: ContestTable = {**leaderboard, "configuration": comparison.configuration, "budget_seconds": options.budget}
    write_leaderboard(table, page := comparison.directory / "contest.html")
    return {**table, "page": str(page)}


def _prepare_comparison(dataset_id: int | str, specs: Sequence[MethodSpec], options: RunOptions) -> _Comparison:
    """Validate every method before the first one trains."""
    request = build_search_request(dataset_id, options, with_report=True)
    dataset, cohort = request.dataset, request.cohort
    if not cohort.all_test_cases:
        raise UserError(f"contest requires test cases, and {dataset.name} has none. Add --test-fraction 0.2.")
    base, _ = load_base_plans(dataset, options, options.configuration, keep=not options.dry_run)
    for spec in specs:
        with _prefix_errors(spec):
            method_options = spec.build_options(options)
            request = build_search_request(dataset_id, method_options, with_report=True, check_test_scans=False)
            resolve_candidate(base, request.base_recipe, {})
        # A stored search keeps its splits, which may predate a group of copies. The baseline must have the same.
        if find_resumed_config(dataset, method_options):
            cohort = request.cohort
    return _Comparison(dataset, cohort, base.configuration_name, options)


@contextmanager
def _prefix_errors(spec: MethodSpec) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{spec.text}: {error.args[0]}") from None


@dataclass(frozen=True)
class _Comparison:
    dataset: Dataset
    cohort: Cohort
    configuration: str
    shared_options: RunOptions

    @property
    def directory(self) -> Path:
        name = SearchName(self.shared_options.name, self.configuration)
        return self.dataset.results / "nnunet_meta_contests" / str(name)

    def run_method(self, spec: MethodSpec) -> MethodResult | SearchPlan | None:
        """A dry run returns the plan."""
        logger.info("\n%s", spec.text)
        options = spec.build_options(self.shared_options)
        # Version 0.1.0 wrote this file if the budget was too small for the search.
        decision_path = self.directory / f"{options.name}-no-search.json"
        resources = options.model_dump(mode="json", include={"budget", "workers", "trials", "device", "set"})
        if options.overwrite and not options.dry_run:
            decision_path.unlink(missing_ok=True)
        with _prefix_errors(spec):
            if decision_path.is_file() and read_json(decision_path) == resources:
                return self._train_without_search(spec)
            return self._search(spec, options)

    def train_baseline(self) -> tuple[MethodResult, int]:
        """Return its result, and the number of steps that it trained."""
        logger.info("\nThe baseline")
        name = f"{self.shared_options.name}-baseline"
        overrides = select_architecture_independent_keys(self.shared_options.user_recipe).get_settings()
        options = self.shared_options.model_copy(update={"name": name, "set": overrides})
        result = train_for_budget("baseline", self.dataset, self.cohort, options, self.directory / name)
        model = self.dataset.get_model_directory(load_method(DEFAULT_METHOD).trainer, name, self.configuration)
        return result, count_trained_steps(model)

    def _train_without_search(self, spec: MethodSpec) -> MethodResult | None:
        logger.info("This contest began without its search, so the paper's recipe trains for the whole budget.")
        if self.shared_options.dry_run:
            return None
        # Methods that differ only in their search options share one training.
        options = spec.drop_search_options().build_options(self.shared_options)
        options = options.model_copy(update={"name": f"{options.name}-unsearched"})
        return train_for_budget(spec.text, self.dataset, self.cohort, options, self.directory / options.name)

    def _search(self, spec: MethodSpec, options: RunOptions) -> MethodResult | SearchPlan | None:
        report = start_run(self.dataset.name, options, check_test_scans=False)
        if not isinstance(report, RunReport):
            return report if isinstance(report, SearchPlan) else None
        search = SearchState(self.dataset, self.dataset.get_search_directory(options.name, self.configuration))
        assert search.winner is not None
        records = search.trial_log.read_records()
        final = ranking.get_confirmation_trials(records)[search.winner]
        assert final.parameter_count is not None
        assert final.seconds is not None
        return MethodResult(
            spec.text,
            str(Recipe.model_validate(report.recipe)),
            search.directory / report.predictions["model"],
            final.parameter_count,
            training_seconds=final.seconds,
            search_seconds=sum(record.seconds or 0 for record in records) - final.seconds,
            candidates=len(ranking.rank_rung(records, 0)),
            page=report.page,
        )
