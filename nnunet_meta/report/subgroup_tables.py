"""Applies `report --by` to the run's own cases and to each external test set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from nnunet_meta.data.dataset import DETAILS_FILE, Dataset
from nnunet_meta.data.external_test_set import list_test_sets
from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.data.patients import Patients, read_patients
from nnunet_meta.evaluation.contrasts import Contrast
from nnunet_meta.evaluation.factors import MISSING_GROUP, Factor, read_case_rows, read_factors
from nnunet_meta.evaluation.masks import list_masks
from nnunet_meta.evaluation.results import SubgroupComparison, SubgroupSummary
from nnunet_meta.evaluation.significance import describe_unconverged
from nnunet_meta.evaluation.subgroups import compare_subgroups, summarize_subgroups
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.holdout.result import HoldoutScores, RunReport
from nnunet_meta.report.holdout_metrics import ScoresByRole
from nnunet_meta.search.state import SearchState
from nnunet_meta.utils.logging import logger

OWN_CASES = ""

type FactorsBySet = Mapping[str, Sequence[Factor]]
"""By the name of an external test set, or `OWN_CASES`."""


class SubgroupTables(NamedTuple):
    summaries: list[SubgroupSummary]
    comparisons: list[SubgroupComparison]


class _ScoredSet(NamedTuple):
    dataset: Dataset
    cases: list[str]
    patients: Patients | None
    unscored_cases: Sequence[str] = ()

    @property
    def identifiers(self) -> set[str]:
        return {name.casefold() for name in (*self.cases, *self.unscored_cases, *(self.patients or {}).values())}


def read_report_factors(
    search: SearchState, result: RunReport | None, keys: Sequence[str], table: Path | None
) -> FactorsBySet:
    """Each key, and `table`, must apply to at least one set."""
    if not keys and not table:
        return {}
    if result is None or not result.predictions:
        raise UserError("--by needs the predictions of a finished search. Drop it, or repeat 'nnunet-meta run'.")
    dataset, cases = search.dataset, list(list_masks(search.directory / result.predictions["model"]))
    sets = {OWN_CASES: _ScoredSet(dataset, cases, search.config.patients, dataset.list_training_cases())}
    for test_set in list_test_sets(dataset) if result.outer_fold is None else ():
        sets[test_set.set_name] = _ScoredSet(test_set, test_set.list_test_cases(), read_patients(test_set))
    covered = (
        _map_sets(lambda name: read_case_rows(table, sets[name].cases, sets[name].patients), sets) if table else {}
    )
    for first, second in combinations(covered, 2):
        if shared := sets[first].identifiers & sets[second].identifiers:
            raise UserError(
                f"{table} is ambiguous: {format_truncated_list(shared, 3)} occur in the test set {second} and in "
                f"{first or dataset.name}. Use 'evaluate --by' or 'compare --by' on the predictions of one set."
            )

    def read_key(key: str, name: str) -> list[Factor]:
        scored = sets[name]
        details_path = scored.dataset.find_file(DETAILS_FILE)
        return read_factors([key], scored.cases, scored.patients, details_path, table if name in covered else None)

    if not keys:
        raise UserError(f"--table {table} needs --by with the name of a column.")
    by_key = [_map_sets(partial(read_key, key), sets) for key in dict.fromkeys(keys)]
    return {name: [factor for factors in by_key for factor in factors.get(name, ())] for name in sets}


def _map_sets[Result](function: Callable[[str], Result], names: Iterable[str]) -> dict[str, Result]:
    """A `UserError` is a warning, unless `function` fails for every set."""
    results, errors = {}, {}
    for name in names:
        try:
            results[name] = function(name)
        except UserError as error:
            errors[name] = error
    if not results:
        raise next(iter(errors.values()))
    for name, cause in errors.items():
        logger.warning("Skipped for %s: %s", f"the test set {name}" if name else "the dataset's own cases", cause)
    return results


def build_subgroup_tables(
    scores: ScoresByRole, factors: Sequence[Factor], result: HoldoutScores, *, with_names: bool
) -> SubgroupTables:
    if not with_names:
        factors = [_hide_single_patients(factor, scores["model"].patients) for factor in factors]
    contrasts = []
    if "baseline" in scores:
        reason = "" if result.baseline_steps is None else describe_unconverged(result.baseline_steps)
        if len(result.dice_by_seed.get("model", ())) > 1:
            reason = reason or "These are the first seed's scores. 'nnunet-meta compare --by' tests all seeds."
        contrasts = [Contrast("model", "baseline", "dice", None, [scores["model"]], [scores["baseline"]], reason)]
    return SubgroupTables(
        summarize_subgroups(scores["model"], factors, ["dice"]), compare_subgroups(contrasts, factors)
    )


def _hide_single_patients(factor: Factor, patients: Patients | None) -> Factor:
    """The name of a group of one patient may be that patient's ID."""
    if factor.subgroups is None:
        return factor
    subgroups = {
        group if group == MISSING_GROUP or len(group_by_patient(cases, patients)) > 1 else f"(group {number})": cases
        for number, (group, cases) in enumerate(factor.subgroups.items(), 1)
    }
    return Factor(factor.name, subgroups)
