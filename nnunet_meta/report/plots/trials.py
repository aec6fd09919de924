"""Plots each trial's Dice against compute, generation, network size and training time."""

from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from nnunet_meta.report.plots.style import BLUE, GREEN, ORANGE, RED, SKY, create_figure, get_box_style
from nnunet_meta.report.search_history import SearchHistory, TrialSummary
from nnunet_meta.utils.duration import SECONDS_PER_UNIT

RUNG_COLORS = (SKY, BLUE, GREEN)


def plot_dice_by_compute(history: SearchHistory) -> Figure:
    figure = create_figure(3.3)
    axes, scored = figure.subplots(), history.scored_trials
    cumulative_seconds = list(accumulate(trial.seconds or 0 for trial in scored))
    unit, unit_seconds = _select_time_unit(cumulative_seconds[-1])
    elapsed = {trial.number: total / unit_seconds for trial, total in zip(scored, cumulative_seconds, strict=True)}
    for rung, color in enumerate(RUNG_COLORS):
        if rung_trials := [trial for trial in scored if trial.rung == rung and not trial.is_baseline]:
            best = np.maximum.accumulate([trial.dice_percent for trial in rung_trials])
            axes.step([elapsed[trial.number] for trial in rung_trials], best, where="post", c=color, lw=1)
    _scatter_trials(axes, scored, lambda trial: elapsed[trial.number])
    axes.set(xlabel=f"Time of all finished trials ({unit})", ylabel="Dice (%)", xlim=(0, None))
    figure.legend(loc="outside right upper")
    return figure


def plot_dice_by_generation(generations: Mapping[int, list[TrialSummary]]) -> Figure:
    figure = create_figure(2.8)
    axes = figure.subplots()
    scores = [[trial.dice_percent for trial in trials] for trials in generations.values()]
    axes.boxplot(scores, positions=list(generations), widths=0.5, **get_box_style(ORANGE))
    axes.scatter(np.repeat(list(generations), list(map(len, scores))), np.concatenate(scores), s=14, c=BLUE, zorder=3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Generation", ylabel="Dice on rung 0 (%)", xlim=(min(generations) - 0.6, max(generations) + 0.6))
    return figure


def plot_dice_by_size_and_time(history: SearchHistory) -> Figure:
    figure = create_figure(3.3)
    size_axes, time_axes = figure.subplots(1, 2, sharey=True)
    _scatter_trials(size_axes, history.scored_trials, lambda trial: history.parameter_counts[trial.candidate])
    figure.legend(loc="outside right upper")
    size_axes.set(xlabel="Parameters", ylabel="Dice (%)", xscale="log")
    low, high = size_axes.get_xlim()
    size_axes.set_xlim(low / 1.5, high * 1.5)
    size_axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 3)), major_formatter=EngFormatter(), minor_formatter=NullFormatter()
    )
    unit, unit_seconds = _select_time_unit(max(map(history.get_cumulative_seconds, history.scored_trials)))
    _scatter_trials(
        time_axes, history.scored_trials, lambda trial: history.get_cumulative_seconds(trial) / unit_seconds
    )
    time_axes.set(xlabel=f"Training time ({unit})", xlim=(0, None))
    return figure


def _scatter_trials(axes: Axes, trials: list[TrialSummary], get_x: Callable[[TrialSummary], float]) -> None:
    groups: dict[tuple[str, str, str], list[TrialSummary]] = {}
    for trial in trials:
        if trial.rung is None:
            style = ("baseline, final", ORANGE, "*") if trial.is_baseline else ("finalist", RED, "*")
        elif trial.is_baseline:
            style = ("baseline", ORANGE, "s")
        else:
            style = (trial.stage, RUNG_COLORS[trial.rung % len(RUNG_COLORS)], "o")
        groups.setdefault(style, []).append(trial)
    for (label, color, marker), members in groups.items():
        points = [get_x(trial) for trial in members], [trial.dice_percent for trial in members]
        axes.scatter(*points, s=130 if marker == "*" else 28, c=color, marker=marker, label=label, zorder=3)


def _select_time_unit(seconds: float) -> tuple[str, int]:
    name = (
        "hours"
        if seconds > 3 * SECONDS_PER_UNIT["h"]
        else "minutes"
        if seconds > 5 * SECONDS_PER_UNIT["m"]
        else "seconds"
    )
    return name, SECONDS_PER_UNIT[name[0]]
