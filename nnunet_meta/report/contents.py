"""Builds the figures and tables of a search's report."""

from statistics import median

from matplotlib.figure import Figure

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.external_test_set import ExternalTestSet
from nnunet_meta.data.patients import Patients, read_patients
from nnunet_meta.evaluation.masks import list_masks
from nnunet_meta.evaluation.tables import Row, flatten_intervals
from nnunet_meta.exceptions import UserError
from nnunet_meta.holdout.result import ExternalScores, RunReport
from nnunet_meta.recipe.schema import format_settings, format_value
from nnunet_meta.report import holdout_metrics
from nnunet_meta.report.plots import hyperparameters
from nnunet_meta.report.plots.overlays import plot_cases
from nnunet_meta.report.plots.style import apply_plot_style, render_svg
from nnunet_meta.report.plots.trials import plot_dice_by_compute, plot_dice_by_generation, plot_dice_by_size_and_time
from nnunet_meta.report.search_history import SearchHistory, TrialSummary
from nnunet_meta.report.subgroup_tables import OWN_CASES, FactorsBySet, SubgroupTables, build_subgroup_tables

TRIAL_COLUMNS = ("number", "candidate", "rung", "fold", "state", "dice", "seconds")


class ReportContents:
    """Its attributes are variables of the templates. Without pictures, nothing in it identifies a case or patient."""

    def __init__(
        self,
        history: SearchHistory,
        result: RunReport | None,
        factors: FactorsBySet,
        *,
        with_pictures: bool,
        device: str,
    ) -> None:
        self.history, self.result, self.with_pictures = history, result, with_pictures
        best = result or history.incumbent
        self.recipe = best.recipe if best else {}
        self.figures: dict[str, bytes] = {}
        self.tables: dict[str, list[Row]] = {}
        self.scores_by_role: holdout_metrics.ScoresByRole = {}
        self.scores_by_test_set: dict[str, holdout_metrics.ScoresByRole] = {}
        self.factors, self.subgroups = factors, dict[str, SubgroupTables]()
        self.cases: dict[str, tuple[str, float]] = {}
        self.error: str | None = None
        """Why the metrics or the case figures are missing."""
        with apply_plot_style():
            self._add_trials()
            if hyperparameters.can_rank_parameters(history):
                self._add_hyperparameters()
            if result is not None:
                try:
                    self._add_metrics(result)
                    if with_pictures:
                        self._add_cases(result, device)
                except UserError as error:
                    self.error = str(error)

    def _describe_failure(self, trial: TrialSummary) -> str | None:
        """The exception's message may name a case."""
        return trial.failure and (trial.failure if self.with_pictures else trial.failure.partition(":")[0])

    def _add_figure(self, name: str, figure: Figure) -> None:
        self.figures[name] = render_svg(figure)

    def _add_trials(self) -> None:
        history = self.history
        self.tables["recipe"] = [{"key": key, "value": format_value(value)} for key, value in self.recipe.items()]
        self.tables["trials"] = [
            {
                **{column: getattr(trial, column) for column in TRIAL_COLUMNS},
                "parameters": history.parameter_counts.get(trial.candidate),
                "failure": self._describe_failure(trial),
                **{key: format_value(value) for key, value in (trial.recipe or trial.params).items()},
            }
            for trial in history.trials
        ]
        failures = [(trial, self._describe_failure(trial)) for trial in history.trials if trial.state == "FAIL"]
        self.tables["failures"] = [
            {"trial": trial.number, "candidate": trial.candidate, "stage": trial.stage, "cause": cause}
            for trial, cause in failures
        ]
        if history.scored_trials and not history.config.fixed_recipe:
            self._add_figure("compute", plot_dice_by_compute(history))
            self._add_figure("size-and-time", plot_dice_by_size_and_time(history))
        if not history.config.population and (generations := history.group_by_generation()):
            self._add_figure("generations", plot_dice_by_generation(generations))
            self.tables["generations"] = [_summarize_generation(*generation) for generation in generations.items()]

    def _add_hyperparameters(self) -> None:
        importances = hyperparameters.compute_importances(self.history)
        self.tables["importances"] = [{"parameter": name, "importance": value} for name, value in importances.items()]
        self._add_figure("importances", hyperparameters.plot_importances(importances))
        self._add_figure("violins", hyperparameters.plot_violins(self.history, list(importances)))
        if len(correlations := hyperparameters.compute_correlations(self.history)) > 1:
            self.tables["correlations"] = [{"parameter": name, **row} for name, row in correlations.items()]
            self._add_figure("correlations", hyperparameters.plot_correlations(correlations))

    def _add_metrics(self, result: RunReport) -> None:
        search = self.history.search
        if comparison := result.comparison:
            self.tables["verdict"] = [{"judged_on": result.judged_on, **flatten_intervals(comparison.model_dump())}]
        self.scores_by_role = self._add_scores(OWN_CASES, result, search.dataset, search.config.patients)
        self._add_figure("labels", holdout_metrics.plot_dice_by_label(self.scores_by_role))
        for name, scores in result.test_sets.items():
            test_set = ExternalTestSet(search.dataset.name, name)
            if comparison := scores.comparison:
                self.tables[f"set-{name}-verdict"] = [flatten_intervals(comparison.model_dump())]
            self.scores_by_test_set[name] = self._add_scores(name, scores, test_set, read_patients(test_set))

    def _add_scores(
        self, set_name: str, result: RunReport | ExternalScores, dataset: Dataset, patients: Patients | None
    ) -> holdout_metrics.ScoresByRole:
        prefix, factors = set_name and f"set-{set_name}-", self.factors.get(set_name, ())
        scores = holdout_metrics.score_final_models(
            self.history.search, result, dataset, patients, measures_sizes=bool(factors)
        )
        self.tables[f"{prefix}summary"] = holdout_metrics.build_headline_rows(scores)
        self.tables[f"{prefix}metrics"] = holdout_metrics.build_summary_rows(scores)
        self.tables[f"{prefix}cases"] = holdout_metrics.build_case_rows(scores, with_names=self.with_pictures)
        if factors:
            tables = build_subgroup_tables(scores, factors, result, with_names=self.with_pictures)
            self.subgroups[set_name] = tables
            self.tables[f"{prefix}subgroups"] = list(tables.summaries)
            self.tables[f"{prefix}subgroup-verdicts"] = list(map(flatten_intervals, tables.comparisons))
        return scores

    def _add_cases(self, result: RunReport, device: str) -> None:
        search, cases = self.history.search, holdout_metrics.select_representative_cases(self.scores_by_role["model"])
        masks = list_masks(search.directory / result.predictions["model"])
        selected_masks = {case: masks[case] for case, _ in cases.values()}
        figures = dict(plot_cases(search.dataset, search.model_directory, selected_masks, device))
        for rank, (case, _) in cases.items():
            self._add_figure(f"case-{rank}", figures[case])
        self.cases = cases


def _summarize_generation(number: int, trials: list[TrialSummary]) -> Row:
    best = max(trials, key=lambda trial: trial.dice_percent)
    return {
        "generation": number,
        "candidates": len(trials),
        "median_dice": median(trial.dice_percent for trial in trials) / 100,
        "best_dice": best.dice,
        "best_recipe": format_settings(best.params),
    }
