"""Writes a search's report: one HTML file, and a directory with its figures and tables."""

import platform
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from nnunet_meta.data.external_test_set import list_test_sets
from nnunet_meta.data.grouping import describe_cases
from nnunet_meta.evaluation.markup import Markup, Table, render_blocks
from nnunet_meta.evaluation.metrics import LOWER_IS_BETTER
from nnunet_meta.evaluation.results import SMALL_GROUP_NOTE
from nnunet_meta.evaluation.tables import write_csv
from nnunet_meta.holdout.result import REPORT_FILE, REPORT_FORMAT, RunReport
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.signatures import is_written_before, read_header
from nnunet_meta.outputs.staging import stage_file
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.report.contents import ReportContents
from nnunet_meta.report.external_scores import score_test_sets
from nnunet_meta.report.plots.hyperparameters import get_min_candidates
from nnunet_meta.report.rendering import write_html
from nnunet_meta.report.run_report import load_run_result
from nnunet_meta.report.search_history import SearchHistory
from nnunet_meta.report.subgroup_tables import FactorsBySet, read_report_factors
from nnunet_meta.search.state import SearchState
from nnunet_meta.utils.filesystem import read_optional_json, write_json
from nnunet_meta.utils.logging import logger

LIBRARIES = ("nnunet-meta", "nnunetv2", "torch", "optuna", "numpy", "scipy")
MARKUP_BY_SUFFIX: dict[str, Markup] = {".md": "markdown", ".tex": "latex"}


def get_default_page_path(search: SearchState, *, with_pictures: bool = True) -> Path:
    """The names differ, so that `run` never adds scans to a file that was meant to be shared."""
    return search.directory / ("report.html" if with_pictures else "report-no-pictures.html")


def get_assets_directory(page: Path) -> Path:
    return page.with_name(f"{page.stem}_files")


def write_search_report(
    search: SearchState,
    output: Path | str | None,
    *,
    with_pictures: bool,
    overwrite: bool,
    device: str,
    by: Sequence[str],
    table: Path | None,
) -> Path:
    """`output` is an HTML file or a directory. By default the report goes into the search's directory."""
    page = get_default_page_path(search, with_pictures=with_pictures)
    if output is not None:
        output = Path(output).expanduser().absolute()
        page = output if output.suffix.lower() in (".html", ".htm") else output / page.name
        _check_output(page, overwrite)
    result = load_run_result(search)
    factors = read_report_factors(search, result, by, table)
    if result and (result.test_sets or list_test_sets(search.dataset)):
        result = _update_test_sets(search, result, device)
    write_page(search, result, page, factors=factors, with_pictures=with_pictures)
    logger.info("The report is %s\nIts figures and tables are also in %s", page, get_assets_directory(page))
    return page


def lock_report(search: SearchState) -> FileLock:
    """Held while a process writes the search's predictions or its `report.json`."""
    return FileLock(search.directory / "locks" / "report")


def _update_test_sets(search: SearchState, result: RunReport, device: str) -> RunReport:
    with lock_report(search):
        result = score_test_sets(search, result, device)
        # A file of an earlier format stays as it is.
        if (stored := read_optional_json(path := search.directory / REPORT_FILE)).get("format") == REPORT_FORMAT:
            write_json(path, stored | result.model_dump(mode="json", include={"test_sets"}))
    logger.info("%s", "\n".join([*result.describe_test_sets(), ""]))
    return result


def write_page(
    search: SearchState,
    result: RunReport | None,
    page: Path,
    *,
    factors: FactorsBySet | None = None,
    with_pictures: bool = True,
    device: str = "cpu",
) -> Path:
    contents = ReportContents(SearchHistory(search), result, factors or {}, with_pictures=with_pictures, device=device)
    _write_assets(contents, page)
    write_html(
        page,
        "page.html",
        **vars(contents),
        config=search.config,
        describe_cases=partial(describe_cases, patients=search.config.patients),
        dataset=search.dataset.name,
        recipe_text=str(Recipe.model_validate(contents.recipe)),
        min_candidates=get_min_candidates(contents.history),
        small_group_note=SMALL_GROUP_NOTE,
        lower_is_better=LOWER_IS_BETTER,
        versions={"Python": platform.python_version(), **{name: version(name) for name in LIBRARIES}},
        written=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )
    if contents.error:
        logger.warning("The report is incomplete. %s", contents.error)
    return page


def _write_assets(contents: ReportContents, page: Path) -> None:
    directory = get_assets_directory(page)
    files = {directory / f"figure-{name}.svg": svg for name, svg in contents.figures.items()}
    tables = {directory / f"table-{name}.csv": rows for name, rows in contents.tables.items() if rows}
    for path, rows in tables.items():
        write_csv(path, rows)
        for suffix, markup in MARKUP_BY_SUFFIX.items():
            text = render_blocks([Table.from_records(rows)], markup)
            files[path.with_suffix(suffix)] = f"{text}\n".encode(errors="replace")
    for path, content in files.items():
        with stage_file(path) as staged:
            staged.write_bytes(content)
    # An earlier report's scans must not remain beside a report without pictures.
    for stale_path in _list_assets(page).difference(files, tables):
        stale_path.unlink(missing_ok=True)


def _list_assets(page: Path) -> set[Path]:
    directory = get_assets_directory(page)
    patterns = ["figure-*.svg", *(f"table-*{suffix}" for suffix in (".csv", *MARKUP_BY_SUFFIX))]
    return {path for pattern in patterns for path in directory.glob(pattern)}


def _check_output(page: Path, overwrite: bool) -> None:
    is_report = b": nnunet-meta report</title>" in read_header(page)
    guard = OutputGuard("report", [], overwrite, lambda path: is_report and is_written_before(path, page))
    guard.check_file(page)
    guard.check_directory(get_assets_directory(page), [path.name for path in _list_assets(page)])
