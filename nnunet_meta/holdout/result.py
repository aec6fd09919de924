"""The result of `run`, as stored in `report.json` and as printed."""

from collections.abc import Sequence
from pathlib import Path
from statistics import stdev
from typing import Literal

from nnunet_meta.evaluation.formatting import describe_seed_coverage
from nnunet_meta.evaluation.labels import describe_missing_labels, describe_true_negatives
from nnunet_meta.evaluation.results import CONFIDENCE
from nnunet_meta.evaluation.significance import DiceComparison
from nnunet_meta.evaluation.tables import format_cohort_size, format_table
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import StrictModel

# Format 1 gave true negatives a Dice of 1, and a verdict against any baseline.
REPORT_FORMAT = 2
REPORT_FILE = "report.json"

Role = Literal["model", "baseline"]


class HoldoutScores(StrictModel):
    model_dice: float
    comparison: DiceComparison | None
    """None if there is no baseline, or if its training failed."""
    model_interval: tuple[float, float] | None = None
    """The confidence interval of `model_dice`. None with too few patients."""
    dice_by_seed: dict[Role, list[float]] = {}
    baseline_steps: int | None = None
    true_negatives: dict[Role, int] = {}
    """The number of (case, label) pairs for which both masks are empty."""
    never_predicted: dict[Role, list[str]] = {}
    not_in_references: list[str] = []

    def describe_seeds(self) -> list[str]:
        """Return no line for a single seed."""
        return [
            f"Seeds of the {role}: {' '.join(f'{100 * dice:.2f}' for dice in scores)} (SD {100 * stdev(scores):.2f})"
            for role, scores in self.dice_by_seed.items()
            if len(scores) > 1
        ] + describe_seed_coverage(list(map(len, self.dice_by_seed.values())) or [1])

    def describe_labels(self) -> list[str]:
        lines = describe_true_negatives({f"the {role}": count for role, count in self.true_negatives.items()})
        if self.comparison and (count := self.comparison.unscored_patients):
            lines.append(f"Patients left out because both models have only true negatives: {count}")
        never_predicted = {f"the {role}": labels for role, labels in self.never_predicted.items()}
        return lines + describe_missing_labels(self.not_in_references, never_predicted)


class ExternalScores(HoldoutScores):
    """The scores on one external test set. `model` and `baseline` name the folds that predicted."""

    knows_patients: bool
    model: str
    baseline: str
    case_count: int
    patient_count: int
    leaked_case_count: int
    predictions: dict[Role, Path]
    """Relative to the search directory."""

    def describe_size(self) -> str:
        return format_cohort_size(self.case_count, self.patient_count if self.knows_patients else None)

    def describe_leaked_cases(self) -> list[str]:
        message = "Cases left out, as they share a patient or an image with the training cases"
        return [f"{message}: {self.leaked_case_count}"] if self.leaked_case_count else []


class FoldScores(StrictModel):
    fold: int
    case_count: int
    model_dice: float
    baseline_dice: float | None
    selection: str
    """How its validation cases took part in model selection. Empty if they did not."""


class CrossValidation(HoldoutScores):
    """The pooled scores of the validation cases, each predicted by the fold that did not train on it."""

    knows_patients: bool
    model: str
    baseline: str
    folds: list[FoldScores]

    def build_table(self) -> list[list[str]]:
        def format_dice(*scores: float | None) -> list[str]:
            return ["-" if dice is None else f"{100 * dice:.2f}" for dice in scores]

        rows = [["fold", "cases in selection", "cases", "model", "baseline"]]
        for fold in self.folds:
            scores = format_dice(fold.model_dice, fold.baseline_dice)
            rows.append([str(fold.fold), fold.selection or "none", str(fold.case_count), *scores])
        rows.append(
            [
                "pooled",
                "",
                "",
                *format_dice(self.model_dice, self.comparison.baseline_dice if self.comparison else None),
            ]
        )
        return rows if any(fold.baseline_dice is not None for fold in self.folds) else [row[:-1] for row in rows]

    def describe_selection(self) -> str:
        if folds := [fold.fold for fold in self.folds if fold.selection]:
            return f"The validation cases of {describe_folds(folds)} took part in selection, which biases their scores."
        return "None of these folds took part in selection."


class RunReport(HoldoutScores):
    """The selected model, and its Dice against the baseline's. `str()` gives the summary that `run` prints."""

    format: int = REPORT_FORMAT
    model_folder: Path
    winner: Literal["finalist", "baseline"]
    recipe: JsonDict
    judged_on: Literal["test", "validation"]
    knows_patients: bool
    model: str
    baseline: str
    """`model` and `baseline` describe the folds and the training length."""
    postprocessed_dice: float | None
    seconds: float
    commands: list[str]
    predictions: dict[Role, Path] = {}
    """The scored prediction directories, relative to the search directory."""
    page: Path | None = None
    caveat: str = ""
    """The dataset's caveat, and a note on excluded test cases."""
    outer_fold: int | None = None
    """In a nested cross-validation, the fold whose validation cases were the test cases."""
    is_searched: bool = True
    """False with `--no-search`."""
    baseline_folder: Path | None = None
    """The model directory that `--baseline` named."""
    test_sets: dict[str, ExternalScores] = {}
    seed_folders: list[Path] = []
    """The model directories of the seeds after the first."""
    validation_folds: list[int] = [0]
    """Without test cases, the folds whose validation cases the scores pool."""
    selection_folds: list[int] = [0]
    """The folds whose validation cases took part in model selection."""
    cross_validation: CrossValidation | None = None
    """None with a single fold."""

    @property
    def is_biased(self) -> bool:
        is_validation = self.judged_on == "validation" and self.is_searched
        return is_validation and not set(self.selection_folds).isdisjoint(self.validation_folds)

    def describe_cross_validation(self) -> list[str]:
        if (scores := self.cross_validation) is None:
            return []
        # Without test cases, the report's own scores are usually the pooled ones.
        is_repeated = self.judged_on == "validation" and scores.model == self.model
        pooled = [] if is_repeated else _format_scores("Cross-validation", scores)
        return ["", *pooled, format_table(scores.build_table(), text_columns=2), scores.describe_selection()]

    def describe_test_sets(self) -> list[str]:
        return [
            line
            for name, scores in self.test_sets.items()
            for line in ["", *_format_scores(f"External test set {name}", scores), *scores.describe_leaked_cases()]
        ]

    def __str__(self) -> str:
        cases = (
            "Test cases" if self.judged_on == "test" else f"Validation cases of {describe_folds(self.validation_folds)}"
        )
        if self.outer_fold is not None:
            cases = f"Cases of outer fold {self.outer_fold}, held out from this search"
        title = "Selected recipe" if self.is_searched else "Recipe"
        lines = [
            f"{title}{' (the baseline scored higher on fold 0)' * (self.winner == 'baseline')}:",
            f"  {Recipe.model_validate(self.recipe)}",
            "",
            *_format_scores(cases, self),
        ]
        if self.judged_on == "validation" and not self.is_biased:
            lines.append("For an estimate on test cases, add --test-fraction.")
        elif self.judged_on == "validation":
            lines.append("This estimate is biased: the validation cases were used for model selection.")
            lines.append("For an unbiased estimate, add --test-fraction or --nested.")
        if self.caveat:
            lines.append(self.caveat)
        if self.postprocessed_dice is not None:
            subject = "the first seed" if self.seed_folders else "the model"
            lines.append(f"With the postprocessing below, {subject}'s Dice is {100 * self.postprocessed_dice:.2f}.")
        lines += self.describe_cross_validation() + self.describe_test_sets()
        lines += ["", f"Done in {format_duration(self.seconds)}. The model is in {self.model_folder}"]
        lines += [f"Seed {number} is in {directory}" for number, directory in enumerate(self.seed_folders, 2)]
        if self.page is not None:
            lines.append(f"The report is {self.page}")
        return "\n".join([*lines, "Predict with:", *(f"  {command}" for command in self.commands)])


class NestedRunReport(HoldoutScores):
    """Each case is scored once, by the models of the search that it was held out from."""

    format: int = REPORT_FORMAT
    judged_on: Literal["nested"] = "nested"
    knows_patients: bool
    model: str = "each outer fold's winner"
    baseline: str
    folds: list[RunReport]
    page: Path

    def __str__(self) -> str:
        folds = " ".join(str(fold.outer_fold) for fold in self.folds)
        return "\n".join(
            [
                *_format_scores(f"Nested cross-validation over the outer folds {folds}", self),
                "No search used its test cases, so this is an unbiased estimate of the procedure, not of one model.",
                *filter(None, [self.folds[0].caveat]),
                f"The report is {self.page}",
                "To get a final model, run the same command without --nested.",
            ]
        )


def describe_folds(folds: Sequence[int | str]) -> str:
    return f"fold{'s' * (len(folds) > 1)} {' '.join(map(str, folds))}"


def _format_scores(cases: str, report: RunReport | NestedRunReport | ExternalScores | CrossValidation) -> list[str]:
    unit = "mean Dice by patient" if report.knows_patients else "mean Dice by case; patients unknown"
    model, comparison = f"  model      {100 * report.model_dice:6.2f}  {report.model}", report.comparison
    if comparison is None:
        bounds = " to ".join(f"{100 * end:.2f}" for end in report.model_interval or ())
        interval = f"{CONFIDENCE:.0%} interval {bounds}" if bounds else "too few patients for an interval"
        return [
            f"{cases} ({unit})",
            model,
            f"             {interval}",
            f"  baseline   {report.baseline}",
            *report.describe_seeds(),
            "Verdict: none",
            *report.describe_labels(),
        ]
    patient_count = comparison.patients + comparison.unscored_patients
    bounds = " to ".join(f"{100 * end:+.2f}" for end in comparison.interval or ())
    interval = f"{CONFIDENCE:.0%} paired interval {bounds}" if bounds else "too few patients for an interval"
    return [
        f"{cases} ({comparison.cases} cases{f' of {patient_count} patients' * report.knows_patients}, {unit})",
        model,
        f"  baseline   {100 * comparison.baseline_dice:6.2f}  {report.baseline}",
        f"  difference {100 * comparison.difference:+6.2f}  {interval}",
        *report.describe_seeds(),
        f"Verdict: {comparison.verdict}",
        *filter(None, [comparison.reason]),
        *report.describe_labels(),
    ]
