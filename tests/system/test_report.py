"""The report of a complete `run`, in a browser and as files."""

import csv
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from nnunet_meta import UserError
from nnunet_meta.commands.compare import compare
from nnunet_meta.commands.report import report
from nnunet_meta.commands.run import run
from nnunet_meta.data.dataset import DIRECTORY_VARIABLES, Dataset
from nnunet_meta.data.patients import PATIENTS_FILE
from nnunet_meta.evaluation.formatting import format_comparison
from nnunet_meta.report.builder import get_assets_directory
from nnunet_meta.report.run_report import load_run_result
from nnunet_meta.search.state import find_search
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.support import (
    TINY_RECIPE,
    read_final_weights,
    run_command,
)

NAMES = ["<script>alert(1)", "=1+1", '"><img src=x onerror=alert(2)>']
LABEL = "<b>$core^$"
CAVEAT = "The official folds divide some patients."
SECTIONS = ["verdict", "compute", "generations", "parameters", "size", "failures", "metrics", "cases", "recipe"]


@pytest.fixture(scope="module")
def finished_run(prepare_dataset, tmp_path_factory):
    """The names of its three test cases and of one label need escaping in HTML, CSV and SVG."""
    root = shutil.copytree(prepare_dataset("2d"), tmp_path_factory.mktemp("run") / "root")
    with override_environment(**{variable: root / variable for variable in DIRECTORY_VARIABLES}):
        dataset = Dataset.find(1)
        for case, name in zip(dataset.list_test_cases(), [*NAMES, None, None, None], strict=True):
            for path in list(dataset.raw.glob(f"*Ts/{case}*")):
                path.rename(path.with_name(path.name.replace(case, name))) if name else path.unlink()
        for path in list(root.rglob(PATIENTS_FILE)):
            write_json(path, read_json(path) | {name: f"@{name}" for name in NAMES})
        for path in list(root.rglob("dataset.json")):
            write_json(path, read_json(path) | {"labels": {"background": 0, "lesion": 1, LABEL: 2}, "caveat": CAVEAT})
        return root, run(1, trials=6, set={**TINY_RECIPE, "iterations_per_epoch": 15}, device="cpu")


@pytest.fixture
def result(finished_run, nnunet_root):
    """The run's report, with its files copied to this test's nnU-Net directories."""
    shutil.copytree(finished_run[0], nnunet_root, dirs_exist_ok=True)
    return finished_run[1]


def read_table(page, name):
    return list(csv.DictReader((get_assets_directory(page) / f"table-{name}.csv").read_text().splitlines()))


def test_report_opens_offline_in_browser_and_escapes_names(result, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    page_copy, requests, events = shutil.copy(result.page, tmp_path / "copy.html"), [], []
    with sync_playwright() as playwright:
        browser_page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 1280, "height": 800}
        )
        browser_page.on("request", lambda request: requests.append(request.url))
        for event in ("pageerror", "console", "dialog"):
            browser_page.on(event, lambda payload: events.append(payload))
        browser_page.goto(page_copy.as_uri())
        assert browser_page.locator("section").evaluate_all("all => all.map(section => section.id)") == SECTIONS
        assert browser_page.locator("h2").first.inner_text() == f"Verdict: {result.comparison.verdict}"
        assert browser_page.locator("h2").first.bounding_box()["y"] < 400
        assert sorted(browser_page.locator("#cases .name").all_inner_texts()) == sorted(NAMES)
        assert LABEL in browser_page.locator("#metrics").inner_text()
        assert browser_page.locator("script, [onerror]").count() == 0
        # Each figure is rendered at about its natural size, so that its text is legible.
        scales = browser_page.locator("img").evaluate_all("all => all.map(image => image.width / image.naturalWidth)")
        assert len(scales) == len(list(get_assets_directory(result.page).glob("*.svg"))) >= 7
        assert all(0.9 < scale < 1.2 for scale in scales)
        for width in (1280, 800):
            browser_page.set_viewport_size({"width": width, "height": 800})
            assert browser_page.evaluate("document.documentElement.scrollWidth") <= width
    assert events == []
    assert [url for url in requests if not url.startswith("data:")] == [page_copy.as_uri()]


def test_report_tables_agree_with_verdict(result):
    rows = [row for row in read_table(result.page, "cases") if row["of"] == "model"]
    assert {row["case"] for row in rows} == {"'=1+1", NAMES[0], NAMES[2]}
    assert all(row["patient"].startswith("'@") for row in rows)
    assert sum(float(row["dice"]) for row in rows) / len(rows) == pytest.approx(result.model_dice)
    assert float(read_table(result.page, "verdict")[0]["interval_low"]) == result.comparison.interval[0]
    weights = read_final_weights(result.model_folder / "fold_0")
    sizes = [int(row["parameters"]) for row in read_table(result.page, "trials") if row["fold"] == "0"]
    stored = {
        weight.data_ptr(): weight.numel() for name, weight in weights.items() if name.endswith(("weight", "bias"))
    }
    assert sum(stored.values()) in sizes
    assert LABEL in ElementTree.parse(get_assets_directory(result.page) / "figure-labels.svg").getroot().itertext()


def test_compare_reproduces_run_interval_and_marks_searched_cases(result):
    search = find_search(Dataset.find(1), "MetaPlans", None)
    scored = [
        shutil.copytree(search.directory / result.predictions[role], search.directory / role)
        for role in ("baseline", "model")
    ]
    on_test = compare(scored, dataset=1)
    assert on_test["comparisons"][0]["interval"] == pytest.approx(result.comparison.interval)
    assert on_test["searched_cases"] == []
    on_validation = compare(
        [search.get_confirmed_model_directory(candidate) for candidate in search.confirmation.configurations]
    )
    assert on_validation["searched_cases"] == sorted(search.config.folds[0].val)
    assert "a search used" in format_comparison(on_validation)
    page = search.directory / result.page.name
    assert all(CAVEAT in text for text in (format_comparison(on_validation), str(result), page.read_text()))


def test_report_without_pictures_contains_no_scan_name_or_path(result, tmp_path):
    page = tmp_path / "out" / "sent.html"
    shutil.copytree(get_assets_directory(result.page), get_assets_directory(page))
    shutil.copy2(result.page, page)
    with pytest.raises(UserError, match="--overwrite"):
        report(1, output=page, pictures=False)
    assert str(page) in run_command("nnunet-meta", "report", "-d", 1, "-o", page, "--no-pictures", "--overwrite")
    assert "Verdict: " in page.read_text()
    assert page.read_text().count("<img") == len(list(get_assets_directory(page).glob("*.svg")))
    assert not list(get_assets_directory(page).glob("figure-case-*"))
    for path in (page, *get_assets_directory(page).iterdir()):
        assert not re.search(r"alert|1\+1|phantom_|nnUNet_results", path.read_text()), path
    assert {row["case"] for row in read_table(page, "cases")} == {"1", "2", "3"}


def test_report_omits_only_sections_whose_files_are_missing(result):
    shutil.rmtree(Dataset.find(1).raw / "imagesTs")
    text = report(1).read_text()
    assert "lesion_f1" in text
    assert "Missing. The case figures need" in text
    shutil.rmtree(Dataset.find(1).raw)
    text = report(1).read_text()
    assert f"Verdict: {result.comparison.verdict}" in text
    assert "Missing. The reference masks" in text


def test_report_gives_no_verdict_and_no_importances_after_short_search(result):
    steps = TINY_RECIPE["epochs"] * 15
    assert (result.baseline_steps, result.comparison.verdict) == (steps, "none")
    assert all(f"The baseline trained for {steps} steps" in text for text in (str(result), result.page.read_text()))
    assert not (get_assets_directory(result.page) / "table-importances.csv").exists()


@pytest.mark.parametrize(
    ("baseline", "expected_steps"),
    [
        (
            "fold 0, 25 epochs of 4 steps at batch 2, less 36 steps as the machine slowed: nnU-Net's recipe, shortened",
            64,
        ),
        ("folds 0 1, 1000 epochs: nnUNetTrainer__nnUNetPlans__2d", 250_000),
    ],
)
def test_report_rescores_format_1(result, baseline, expected_steps):
    search = find_search(Dataset.find(1), "MetaPlans", None)
    stored = read_json(path := search.directory / "report.json")
    for key in ("baseline_steps", "true_negatives", "never_predicted", "not_in_references"):
        del stored[key]
    del stored["comparison"]["reason"], stored["comparison"]["unscored_patients"]
    stored["comparison"]["verdict"] = "better"
    write_json(path, stored | {"format": 1, "model_dice": 0.7917, "baseline": baseline})
    rescored = load_run_result(search)
    assert (rescored.model_dice, rescored.baseline_steps) == (result.model_dice, expected_steps)
    assert rescored.comparison.verdict == ("none" if expected_steps == 64 else "inconclusive")
    shutil.rmtree(search.directory / "predictions")
    unscored = load_run_result(search)
    assert (unscored.model_dice, unscored.comparison.verdict) == (0.7917, "none")
