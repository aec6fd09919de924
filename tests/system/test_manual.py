"""Runs each page's commands in order, with tiny recipes and budgets."""

import os
import shutil
from pathlib import Path

import pytest

from nnunet_meta.cli import main
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.run import run
from nnunet_meta.data.dataset import DIRECTORY_VARIABLES, Dataset
from nnunet_meta.utils.environment import override_environment
from tests.helpers.manual import PAGES, list_commands, write_hippocampus, write_missing_input
from tests.helpers.nnunet_commands import limit_to_two_steps, run_nnunet_command
from tests.helpers.paths import REPOSITORY
from tests.helpers.support import TINY_RECIPE, TRAINER, format_assignments

# Commands with these words need a cluster, a package of their own or five folds, and have their own tests.
EXCLUDED_WORDS = {"--partition", "--storage", "cancel", "Pyramid", "PSOGAUNetPlanner"}
PAGES_WITH_SEARCH = ("README.md", "tutorial.md")
DEFAULT_MODEL, TUNED_MODEL = "nnUNetTrainer__nnUNetPlans__2d", f"{TRAINER}__MetaPlans__2d"
MODEL_PLACEHOLDERS = {
    **dict.fromkeys(("STOCK_MODEL_FOLDER", "MODEL_A", "/models/nnUNetTrainer__nnUNetPlans__3d_fullres"), DEFAULT_MODEL),
    **dict.fromkeys(("TUNED_MODEL_FOLDER", "MODEL_B"), TUNED_MODEL),
    "PREDICTIONS_A": f"{DEFAULT_MODEL}/fold_0/validation",
    "PREDICTIONS_B": f"{TUNED_MODEL}/fold_0/validation",
}


def is_runnable(words):
    needs_folds = words[0] == "nnUNetv2_find_best_configuration" and "-f" not in words
    is_supported = words[0] in ("nnunet-meta", "export") or words[0].startswith("nnUNetv2")
    return is_supported and not needs_folds and EXCLUDED_WORDS.isdisjoint(words) and "DATA/" not in " ".join(words)


def train_two_steps(*flags):
    with limit_to_two_steps():
        run_nnunet_command("nnUNetv2_train", *flags, *("-device", "cpu") * ("-device" not in flags))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """What most pages assume: dataset 4, with a default nnU-Net model and a finished search."""
    root = tmp_path_factory.mktemp("project")
    write_hippocampus(download := tmp_path_factory.mktemp("download"))
    with override_environment(**{variable: root / variable for variable in DIRECTORY_VARIABLES}):
        convert("msd", download, 4)
        convert("msd", download, 5)
        run(4, configuration="2d", trials=4, set=TINY_RECIPE)
        train_two_steps(4, "2d", 0, "-tr", TRAINER, "-p", "MetaPlans", "--val", "--npz")
        train_two_steps(4, "2d", 0, "--npz")
    return root


def shorten_command(page, program, words):
    if program == "nnunet-meta" and words[0] in ("run", "contest"):
        keys = {key: value for key, value in (TINY_RECIPE | {"seed": 0}).items() if f"{key}=" not in " ".join(words)}
        words += ["--trials", "2", "--set", *format_assignments(keys), *["-f", "0"] * ("--nested" in words)]
        return words + ["--dry-run"] * (page.name not in PAGES_WITH_SEARCH)
    if program == "nnunet-meta" and words[0] in ("survival", "enhance"):
        return words + {"fit": ["--trials", "1"], "train": ["--epochs", "1"]}.get(words[1], [])
    if program == "nnUNetv2_train" and "-p" not in words:
        plan(4, "2d", name="Narrow", set=TINY_RECIPE)
        return [*words, "-p", "Narrow"]
    return words


def expand_placeholder(word):
    if word not in MODEL_PLACEHOLDERS:
        return os.path.expanduser(os.path.expandvars(word))  # noqa: PTH111
    model = Dataset.find(4).results / MODEL_PLACEHOLDERS[word]
    if not model.exists():
        train_two_steps(4, "2d", 0, "--npz")
    return str(model)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(is_runnable, list_commands(page)))],
    ids=lambda page: str(page.relative_to(REPOSITORY)),
)
def test_page_commands_succeed_in_order(page, request, tmp_path, monkeypatch):
    commands = list(filter(is_runnable, list_commands(page)))
    if not any("convert" in words for words in commands):
        shutil.copytree(request.getfixturevalue("project"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("nnunet_meta.search.budget.profiler.MAX_PROFILED_CANDIDATES", 1)
    monkeypatch.chdir(tmp_path)
    for variable in ("PWD", "HOME"):
        monkeypatch.setenv(variable, str(tmp_path))

    for program, *documented_words in commands:
        words = shorten_command(page, program, list(map(expand_placeholder, documented_words)))
        output = Path(words[words.index("-o") + 1]) if "-o" in words else None
        # Some examples are alternatives, with the same output.
        if output and output.is_dir():
            shutil.rmtree(output)
        for word in words[1:]:
            write_missing_input(Path(word))
        if program == "export":
            for word in words:
                monkeypatch.setenv(*word.split("="))
            continue
        if program == "nnunet-meta":
            main(words)
        elif program == "nnUNetv2_train":
            train_two_steps(*words)
        else:
            run_nnunet_command(
                program, *words, *("-device", "cpu", "-npp", 0, "-nps", 0) * (program == "nnUNetv2_predict")
            )
        assert output is None or output.is_file() or any(output.iterdir()), documented_words
        assert "convert" not in words or Dataset.find(words[words.index("-d") + 1]).has_raw
        assert (
            "run" not in words or "--dry-run" in words or any(Dataset.find(4).searches_directory.glob("*/report.html"))
        )

    if page.name == "tutorial.md":
        assert len(list(Path("results").rglob("report.html"))) == 1
        assert [len(list(Path(name).glob("*.nii.gz"))) for name in ("tuned", "small")] == [6, 6]
        assert Path("cases.csv").is_file()
