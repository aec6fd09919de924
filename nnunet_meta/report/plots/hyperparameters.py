"""Hyperparameter importances, correlations and score distributions on the first rung."""

import math
import warnings
from itertools import product

import numpy as np
import optuna
from matplotlib.figure import Figure
from optuna.distributions import CategoricalDistribution
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from scipy.stats import rankdata

from nnunet_meta.report.plots.style import BLUE, SKY, create_figure
from nnunet_meta.report.search_history import SearchHistory

MIN_CANDIDATES, MIN_CANDIDATES_PER_PARAMETER = 20, 3
TOP_QUANTILE = 0.25
MAX_VIOLINS_PER_PARAMETER = 6
PANELS_PER_ROW = 4

Correlations = dict[str, dict[str, float | None]]


def get_min_candidates(history: SearchHistory) -> int:
    """With fewer, importances and correlations mostly reflect sampling noise."""
    return max(MIN_CANDIDATES, MIN_CANDIDATES_PER_PARAMETER * len(history.distributions))


def can_rank_parameters(history: SearchHistory) -> bool:
    scores = [trial.dice for trial in history.first_rung_trials]
    return len(scores) >= get_min_candidates(history) and len(set(scores)) > 1 and bool(history.distributions)


def compute_importances(history: SearchHistory) -> dict[str, float]:
    """In descending order. Uses a separate study, since the search's mixes trainings of several lengths."""
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler())
    for trial in history.first_rung_trials:
        params = {name: trial.params[name] for name in history.distributions if name in trial.params}
        distributions = {name: history.distributions[name] for name in params}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=trial.dice))
    # Optuna warns of a conditional parameter with few trials.
    with warnings.catch_warnings(action="ignore"):
        return get_param_importances(study, evaluator=PedAnovaImportanceEvaluator(target_quantile=TOP_QUANTILE))


def compute_correlations(history: SearchHistory) -> Correlations:
    """Spearman correlations among Dice and the numeric parameters, each over the candidates that have both values."""
    names = ["Dice", *(name for name in history.distributions if _is_numeric(history, name))]
    rows = [{"Dice": trial.dice, **trial.params} for trial in history.first_rung_trials]

    def correlate(first: str, second: str) -> float | None:
        pairs = np.array([(row[first], row[second]) for row in rows if first in row and second in row])
        if len(pairs) < 3 or not np.ptp(pairs, axis=0).all():
            return None
        return float(np.corrcoef(rankdata(pairs, axis=0).T)[0, 1])

    return {first: {second: correlate(first, second) for second in names} for first in names}


def _is_numeric(history: SearchHistory, name: str) -> bool:
    return all(isinstance(trial.params[name], int | float) for trial in history.list_trials_with(name))


def plot_importances(importances: dict[str, float]) -> Figure:
    figure = create_figure(0.7 + 0.22 * len(importances))
    axes = figure.subplots()
    bars = axes.barh(list(importances), [100 * value for value in importances.values()], color=BLUE)
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="Share of importance (%)")
    return figure


def plot_correlations(matrix: Correlations) -> Figure:
    names, values = list(matrix), np.array([list(row.values()) for row in matrix.values()], float)
    figure = create_figure(0.6 + 0.3 * len(names))
    axes = figure.subplots()
    axes.pcolormesh(values, cmap="RdBu", vmin=-1, vmax=1, edgecolors="white")
    for row, column in product(range(len(names)), repeat=2):
        if not math.isnan(value := values[row, column]):
            color = "white" if abs(value) > 0.6 else "black"
            axes.text(column + 0.5, row + 0.5, f"{value:.2f}", ha="center", va="center", c=color, in_layout=False)
    ticks = np.arange(len(names)) + 0.5
    axes.set_xticks(ticks, names, rotation=30 if len(names) > 8 else 0)
    axes.set_yticks(ticks, names)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    return figure


def plot_violins(history: SearchHistory, names: list[str]) -> Figure:
    row_count = math.ceil(len(names) / PANELS_PER_ROW)
    figure = create_figure(2.1 * row_count)
    grid = figure.subplots(row_count, PANELS_PER_ROW, sharey=True, squeeze=False)
    for axes, name in zip(grid.flat, names, strict=False):
        groups = _group_scores_by_value(history, name)
        scores = list(groups.values())
        if violins := {index: group for index, group in enumerate(scores) if len(group) > 2 and np.ptp(group) > 1e-6}:
            axes.violinplot(
                list(violins.values()), list(violins), widths=0.8, points=40, showextrema=False, facecolor=(SKY, 0.4)
            )
        axes.scatter(np.repeat(range(len(scores)), list(map(len, scores))), np.concatenate(scores), s=9, c=BLUE)
        is_crowded = sum(map(len, groups)) > 24 and not any("\n" in value for value in groups)
        axes.set_xticks(range(len(groups)), list(groups), fontsize="small", rotation=30 * is_crowded)
        axes.set(title=name, xlim=(-0.6, len(groups) - 0.4))
    for axes in grid[:, 0]:
        axes.set_ylabel("Dice (%)")
    for axes in grid.flat[len(names) :]:
        axes.remove()
    return figure


def _group_scores_by_value(history: SearchHistory, name: str) -> dict[str, list[float]]:
    """Numeric values are binned into tertiles, unless they are a few categories."""
    trials, distribution = history.list_trials_with(name), history.distributions[name]
    values = sorted({trial.params[name] for trial in trials}, key=distribution.to_internal_repr)
    groups = {str(value): [value] for value in values}
    has_few_categories = isinstance(distribution, CategoricalDistribution) and len(values) <= MAX_VIOLINS_PER_PARAMETER
    if _is_numeric(history, name) and not has_few_categories:
        tertiles = [part.tolist() for part in np.array_split(sorted(values), min(3, len(values)))]
        groups = {}
        for part in tertiles:
            groups.setdefault(" to\n".join(dict.fromkeys(f"{end:.3g}" for end in (part[0], part[-1]))), []).extend(part)
    return {
        label: [trial.dice_percent for trial in trials if trial.params[name] in part] for label, part in groups.items()
    }
