"""Writes the benchmark tables and the README's plot from benchmarks/results: python docs/make_results.py"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from nnunet_meta.utils.filesystem import JsonDict

PAGE_PATHS = [Path(__file__).with_name(name) for name in ("results.md", "speed.md")]
PLOT_PATH = Path(__file__).with_name("dice-vs-compute.svg")
RESULTS_DIRECTORY = Path(__file__).parents[1] / "benchmarks" / "results"
SPLIT = "validation"
SIDE_NAMES = {"fast": "fast recipe", "stock": "nnU-Net's recipe, shortened", "pgps": "nnU-Net's PGPS, shortened"}
SIDE_STYLES = {"fast": ("#0072b2", "o"), "stock": ("#d55e00", "s"), "pgps": ("#009e73", "^")}
USAGE_HEADERS = "seconds, nnunet-meta / peer", "ratio", "peak MB, nnunet-meta / peer"
GENERATED_TABLE = re.compile(r"<!-- (\S+) -->\n\n(?:\|.*\n)*")


class Training(NamedTuple):
    """The key that the seeds of one suite training share."""

    device: str
    task: str
    side: str
    settings: str
    minutes: float


def read_rows(benchmark_name: str) -> list[JsonDict]:
    return list(map(json.loads, (RESULTS_DIRECTORY / f"{benchmark_name}.jsonl").read_text().splitlines()))


def group_suite_rows() -> dict[Training, list[JsonDict]]:
    groups = defaultdict(list)
    for row in read_rows("training.suite"):
        settings = " ".join(f"{key}={value}" for key, value in row["settings"].items() if value)
        groups[Training(row["device"], row["task"], row["side"], settings, row["budget_seconds"] / 60)].append(row)
    return dict(sorted(groups.items()))


def list_dice_scores(rows: list[JsonDict]) -> list[float]:
    return [100 * fmean(row[SPLIT].values()) for row in rows]


def iterate_suite_table() -> Iterator[Sequence[str]]:
    yield "task", "recipe", "minutes", "steps", f"{SPLIT} Dice per seed"
    for training, rows in group_suite_rows().items():
        yield (
            training.task + f" ({training.device})" * (training.device != "cpu"),
            training.side + f" `{training.settings}`" * bool(training.settings),
            f"{training.minutes:g}",
            f"{fmean(row['steps'] for row in rows):,.0f}",
            ", ".join(f"{dice:.1f}" for dice in list_dice_scores(rows)),
        )


def iterate_levers_table() -> Iterator[Sequence[str]]:
    yield "task", "keys", "validation Dice"
    for row in read_rows("training.levers"):
        yield row["task"], f"`{row['variant']}`" if row["variant"] else "none", f"{100 * row['dice']:.1f}"


def iterate_contest_table() -> Iterator[Sequence[str]]:
    yield "task", "budget", "method", "candidates", "minutes of final training", "test Dice"
    for contest in read_rows("search.paper_contest"):
        for row in contest["rows"]:
            figures = str(row["candidates"]), f"{row['training_seconds'] / 60:.1f}", f"{100 * row['dice']:.1f}"
            yield contest["task"], contest["budget"], row["name"], *figures


def format_usages(own: Sequence[float], peer: Sequence[float]) -> list[str]:
    """Each side is a pair of seconds and megabytes."""
    return [f"{own[0]:.1f} / {peer[0]:.1f}", f"{peer[0] / own[0]:.1f}", f"{own[1]} / {peer[1]}"]


def iterate_prediction_table() -> Iterator[Sequence[str]]:
    yield "input", "network", "peer", *USAGE_HEADERS
    for row in read_rows("inference.predict_speed"):
        for peer in row["peers"]:
            usages = format_usages(row["runs"]["nnunet-meta"][0], row["runs"][peer][0])
            yield row["task"], row["network"], peer, *usages


def iterate_command_table() -> Iterator[Sequence[str]]:
    yield "patients", "job", *USAGE_HEADERS
    for cohort in read_rows("end_to_end"):
        for task in filter(lambda task: "peer" in task, cohort["tasks"]):
            sides = ((side["seconds"], side["peak_megabytes"]) for side in (task, task["peer"]))
            yield str(cohort["patients"]), task["title"], *format_usages(*sides)


def iterate_ensemble_table() -> Iterator[Sequence[str]]:
    yield "cases", *USAGE_HEADERS
    for row in read_rows("inference.ensemble_speed"):
        yield str(row["members"]), *format_usages(*reversed(row["values"]))


def iterate_timing_table(benchmark_name: str, key: str) -> Iterator[Sequence[str]]:
    """For interleaved rounds, with each side's median and its ratio to the first side's."""
    rounds = defaultdict(list)
    for row in read_rows(benchmark_name):
        rounds[str(row[key]), tuple(row["sides"])].append(row["values"])
    yield key, "seconds", "seconds of the other sides, and their ratio"
    for (name, sides), values in rounds.items():
        own, *others = map(median, zip(*values, strict=True))
        cells = (f"{side}: {value:.2f} ({value / own:.1f}x)" for side, value in zip(sides[1:], others, strict=True))
        yield name, f"{own:.2f}", "; ".join(cells)


def iterate_loader_table() -> Iterator[Sequence[str]]:
    yield "dataset", "patch", "both read from disk", "with the memory cache, which nnU-Net lacks"
    for row in read_rows("training.loader_speed"):
        peer, cached, from_disk = row["rates"]
        yield row["dataset"].partition("_")[2], row["patch"], f"{from_disk / peer:.1f}", f"{cached / peer:.1f}"


TABLES: dict[str, Callable[[], Iterator[Sequence[str]]]] = {
    "training.suite": iterate_suite_table,
    "training.levers": iterate_levers_table,
    "training.loader_speed": iterate_loader_table,
    "search.paper_contest": iterate_contest_table,
    "inference.predict_speed": iterate_prediction_table,
    "inference.ensemble_speed": iterate_ensemble_table,
    "inference.backends": partial(iterate_timing_table, "inference.backends", "patch"),
    "data.convert_speed": partial(iterate_timing_table, "data.convert_speed", "task"),
    "evaluation.metrics_speed": partial(iterate_timing_table, "evaluation.metrics_speed", "masks"),
    "end_to_end": iterate_command_table,
}


def format_table(benchmark_name: str) -> str:
    header, *rows = (f"| {' | '.join(cells)} |\n" for cells in TABLES[benchmark_name]())
    return "".join([f"<!-- {benchmark_name} -->\n\n", header, "|---" * (header.count("|") - 1) + "|\n", *rows])


def build_page(path: Path) -> str:
    """Return the page, with a current table after each `<!-- BENCHMARK -->` comment."""
    return GENERATED_TABLE.sub(lambda match: format_table(match[1]), path.read_text())


def draw_plot() -> Figure:
    """Plot every CPU training of the tasks that have a baseline."""
    groups = {training: rows for training, rows in group_suite_rows().items() if training.device == "cpu"}
    tasks = sorted({training.task for training in groups if training.side != "fast"})
    figure = Figure(figsize=(2.2 * max(len(tasks), 3), 2.5), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True))
    handles = {}
    for training, rows in groups.items():
        if panel := panels.get(training.task):
            color, marker = SIDE_STYLES[training.side]
            scores = list_dice_scores(rows)
            points = panel.scatter([training.minutes] * len(scores), scores, color=color, marker=marker, alpha=0.8)
            handles[SIDE_NAMES[training.side]] = points
    for task, panel in panels.items():
        # At least ten points, so that a difference within the seed variance looks small.
        low, high = panel.get_ylim()
        padding = max(1, (10 - (high - low)) / 2)
        panel.set(title=task, xlim=(0, 1.1 * panel.dataLim.xmax), ylim=(low - padding, min(high + padding, 100)))
        panel.set_xlabel("core-minutes of training")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.3)
    panels[tasks[0]].set_ylabel(f"{SPLIT} Dice (%)")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False)
    return figure


if __name__ == "__main__":
    for page_path in PAGE_PATHS:
        page_path.write_text(build_page(page_path))
    # Without a fixed salt and date, every run would change the file.
    with matplotlib.rc_context({"svg.hashsalt": "nnunet-meta", "svg.fonttype": "none"}):
        draw_plot().savefig(PLOT_PATH, metadata={"Date": None})
