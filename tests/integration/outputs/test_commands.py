"""A command replaces only what that command wrote, and never one of its inputs."""

import os
import shutil
import signal
import tempfile
import time
from argparse import _SubParsersAction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.apps.enhancement.super_resolution import KERNEL_SIZE, SuperResolutionNetwork
from nnunet_meta.cli import build_parser, main
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.patients import COPIES_FILE
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.ensemble.top_k import _is_member_entry
from nnunet_meta.io import source_tree
from nnunet_meta.options import PlanOptions, RunOptions
from nnunet_meta.outputs.manifest import MANIFEST_PATTERN
from nnunet_meta.preprocessing.planning import preprocess_sample
from nnunet_meta.preprocessing.plans_file import check_name_available
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers import downloads
from tests.helpers.forkserver import start_command
from tests.helpers.paths import REPOSITORY
from tests.helpers.support import TINY_RECIPE, TRAINER, format_assignments, hash_directory, read_base_plans
from tests.helpers.synthetic_members import ONE_LABEL, SyntheticCohort, make_noisy_logits
from tests.helpers.synthetic_models import write_model, write_scans

USER_CONTENT = b"case,patient\nwritten by the user\n"
MODEL = f"nnUNet_results/{{dataset}}/{TRAINER}__{{name}}__2d"
SETTINGS = " ".join(format_assignments(TINY_RECIPE))


class Scenario(NamedTuple):
    arguments: str
    output_path: str
    """A path that the command would replace or delete."""
    needs_dataset: bool = False
    is_repeated: bool = True
    """False where a real run takes long. The command's own tests then cover `--overwrite` of its own output."""


def create_training_scenario(arguments, name="MetaPlans"):
    checkpoint = f"{MODEL}/fold_0/checkpoint_final.pth".replace("{name}", name)
    return Scenario(f"{arguments} --set {SETTINGS}", checkpoint, needs_dataset=True, is_repeated=False)


SCENARIOS = {
    "convert": Scenario("msd msd -d 5 --name Own", "nnUNet_raw/Dataset005_Own/imagesTr/notes/reader.txt"),
    "submission": Scenario("-i references -o out", "out/notes.txt", is_repeated=False),
    "predict": Scenario("-i images -o out -m model", "out/case000.nii.gz"),
    "export": Scenario("-o out.onnx -m model", "out.json"),
    "fuse learn": Scenario("-i one two -r references --trials 2 -o out.json", "out.json"),
    "fuse apply": Scenario("-i one two -o out", "out/case_000.nii.gz"),
    "evaluate": Scenario("references one --metrics dice --csv out.csv", "out.csv"),
    "compare": Scenario("one two -r references --csv out.csv", "out.csv"),
    "lesions": Scenario("-i volumes --brain-masks volumes -o out", "out/case000_0000.nii.gz"),
    "enhance equalise": Scenario("-i images -o out", "out/case000_0000.nii.gz"),
    "enhance fuse": Scenario("-i images images -o out", "out/case000_0000.nii.gz"),
    "enhance upscale": Scenario("-i images/case000_0000.nii.gz -m upscaler.json -o out.nii.gz", "out.nii.gz"),
    "enhance train": Scenario("-i images -o out.json", "out.json", is_repeated=False),
    "survival features": Scenario("-d 1 -o out.csv", "out.csv", is_repeated=False),
    "survival fit": Scenario("-d 1 -o out.json", "out.json", needs_dataset=True, is_repeated=False),
    "survival predict": Scenario("-d 1 -o out.csv", "out.csv", is_repeated=False),
    "report": Scenario("-d 1 -o out.html", "out_files/figure-own.svg", is_repeated=False),
    "plan": create_training_scenario("-d 1"),
    "search": create_training_scenario("-d 1 --trials 2"),
    "run": create_training_scenario("-d 1 --trials 2"),
    "contest": create_training_scenario("auto -d 1 --budget 1h", "MetaPlans-auto"),
    "demo": Scenario("-o out", "out", is_repeated=False),
}
READ_ONLY_COMMANDS = {"status", "cancel"}


def list_commands(parser, prefix=""):
    groups = [action for action in parser._actions if isinstance(action, _SubParsersAction)]
    if not groups:
        return {prefix.strip(): parser}
    nested = (list_commands(child, f"{prefix} {name}") for name, child in groups[0].choices.items())
    return {command: child for commands in nested for command, child in commands.items()}


COMMANDS = list_commands(build_parser())


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    cohort = SyntheticCohort(directory, ONE_LABEL, case_count=5)
    for seed, name in enumerate(("one", "two")):
        cohort.write_member(name, make_noisy_logits(1, 1, seed))
    write_scans(directory / "images", 2, (32, 32), 1)
    write_scans(directory / "volumes", 1, (8, 16, 16), 1)
    downloads.write_msd(directory / "msd")
    SuperResolutionNetwork(2, [(np.zeros((KERNEL_SIZE**2, 4)), np.zeros(4))]).save(directory / "upscaler.json")
    model = write_model(tmp_path_factory.mktemp("results"), (32, 32), 1, {"filters": 4, "max_filters": 8}, steps=0)
    model.rename(directory / "model")
    return directory


@pytest.fixture
def workspace(input_directory, tmp_path, monkeypatch):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_command(line):
    main(line.split())


def write_user_file(path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(USER_CONTENT)


def assert_rejected(line, message):
    before = hash_directory(Path.cwd())
    with pytest.raises(UserError, match=message):
        run_command(line)
    assert hash_directory(Path.cwd()) == before


def test_every_command_has_a_scenario_or_is_read_only():
    assert COMMANDS.keys() == SCENARIOS.keys() | READ_ONLY_COMMANDS
    for command in READ_ONLY_COMMANDS:
        assert not {"-o", "--overwrite"} & COMMANDS[command]._option_string_actions.keys()


@pytest.mark.parametrize(
    "command",
    SCENARIOS,
)
def test_command_never_replaces_a_user_file(command, workspace, request):
    scenario = SCENARIOS[command]
    dataset = request.getfixturevalue("dataset") if scenario.needs_dataset else None
    if command == "report":
        dataset = write_dataset(generate_phantoms(2, 1, (16, 16)), 1)
        shutil.copytree(REPOSITORY / "tests/fixtures/format_v1/search", dataset.get_search_directory("MetaPlans", "2d"))
    write_user_file(scenario.output_path.format(dataset=dataset and dataset.name))
    overwrite = "--overwrite" * ("--overwrite" in COMMANDS[command]._option_string_actions)
    assert_rejected(
        f"{command} {scenario.arguments} {overwrite}", "is a file" if command == "demo" else "did not write"
    )


@pytest.mark.parametrize("command", [name for name, scenario in SCENARIOS.items() if scenario.is_repeated])
def test_command_replaces_its_own_output_only_with_overwrite(command, workspace):
    if command == "export":
        pytest.importorskip("onnxruntime")
    line, output = f"{command} {SCENARIOS[command].arguments}", Path(SCENARIOS[command].output_path)
    run_command(line)
    assert_rejected(line, "--overwrite")
    run_command(f"{line} --overwrite")
    write_user_file(output)
    assert_rejected(f"{line} --overwrite", "did not write")


@pytest.mark.parametrize(
    ("first_line", "second_line"),
    [
        ("predict -i images -o out -m model", "fuse apply -i one two -o out"),
        ("fuse apply -i one two -o out", "predict -i images -o out -m model"),
        ("enhance equalise -i images -o out", "enhance fuse -i images images -o out"),
        ("compare one two -r references --csv out.csv", "evaluate references one --csv out.csv"),
        ("convert msd msd -d 5 --name Own", "convert msd msd -d 5 -o nnUNet_raw/Dataset005_Own"),
    ],
)
def test_command_does_not_replace_the_output_of_another(workspace, first_line, second_line):
    run_command(first_line)
    assert_rejected(f"{second_line} --overwrite", "did not write")


@pytest.mark.parametrize(
    "line",
    [
        "predict -i images -o images -m model",
        "predict -i images -o model -m model",
        "predict -i link -o images -m model",
        "predict -i images -o . -m model",
        "fuse apply -i one two -o two",
        "lesions -i volumes -o .",
        "enhance equalise -i images -o link",
        "convert msd msd -d 5 -o .",
        "evaluate references one --groups scores.csv --csv ./scores.csv",
        "survival features -d 1 --table scores.csv -o scores.csv",
    ],
)
def test_output_that_is_or_contains_an_input_is_rejected(workspace, line):
    Path("link").symlink_to("images")
    Path("scores.csv").write_text("case,patient,label,dice\n")
    assert_rejected(f"{line} --overwrite", "(is|contains) the input")


@pytest.mark.parametrize("option", ["", "--overwrite", "--continue_prediction"])
def test_predict_neither_replaces_nor_adopts_references(workspace, option):
    write_user_file("out/case000.nii.gz")
    assert_rejected(f"predict -i images -o out -m model {option}", "did not write(?!.*--)")
    write_json(Path("dataset/dataset.json"), {})
    assert_rejected(f"predict -i images -o dataset/labelsTs -m model {option}", "reference masks(?!.*--)")


def test_convert_keeps_a_user_directory_among_new_scans(workspace):
    run_command("convert msd msd -d 5")
    run_command("convert msd msd -d 5 -o out")
    Path("out/predictions").mkdir()
    assert_rejected("convert msd msd -d 5 -o out --overwrite", "contains predictions, which")


@pytest.mark.parametrize(
    ("command", "added_path"),
    [("convert", "nnUNet_raw/Dataset005_Own/labelsTr/new.nii.gz"), ("lesions", "out/case000_0000.nii.gz")],
)
def test_output_without_a_manifest_is_recognized(workspace, command, added_path):
    """Version 0.1.0 wrote the same files, but for the manifest and the record of copies."""
    line = f"{command} {SCENARIOS[command].arguments} --overwrite"
    for _ in range(2):
        run_command(line)
        for path in (next(workspace.rglob(MANIFEST_PATTERN)), *workspace.rglob(COPIES_FILE)):
            path.unlink()
    time.sleep(0.02)
    write_user_file(added_path)
    assert_rejected(line, "did not write")


@pytest.fixture
def planned_model(dataset):
    plans = read_json(plan(1, set=TINY_RECIPE))
    model = dataset.get_model_directory(TRAINER, "MetaPlans", "2d")
    write_json(model / "plans.json", plans)
    write_user_file(model / "fold_0" / "checkpoint_final.pth")
    dataset.get_search_directory("MetaPlans", "2d").mkdir(parents=True)
    return model


def test_overwrite_of_a_name_deletes_no_input_and_no_user_file(dataset, planned_model):
    def check_name(**options):
        check_name_available(dataset, read_base_plans(dataset), RunOptions(overwrite=True, **options))

    check_name()
    checkpoint = planned_model / "fold_0" / "checkpoint_final.pth"
    for options in ({"baseline": planned_model}, {"start_from": "1"}, {"set": {"pretrained": [str(checkpoint)]}}):
        with pytest.raises(UserError, match=r"(is|contains) the input"):
            check_name(**options)
    write_user_file(planned_model / "test_predictions" / "case.nii.gz")
    with pytest.raises(UserError, match=r"test_predictions.*did not write"):
        check_name()


def test_derived_name_does_not_replace_the_users_search_or_plans(dataset, planned_model):
    for _ in ("with a search", "with only plans"):
        with pytest.raises(UserError, match="another command wrote"):
            check_name_available(dataset, read_base_plans(dataset), PlanOptions(overwrite=True), _is_member_entry)
        shutil.rmtree(dataset.searches_directory, ignore_errors=True)


@pytest.fixture
def system_temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "system").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def test_dry_run_sample_stays_in_the_preprocessed_root(dataset, system_temporary_directory):
    """A SIGKILL leaves whatever exists inside the block."""
    base, root = read_base_plans(dataset), dataset.preprocessed.parent
    shutil.rmtree(dataset.preprocessed / base.configuration["data_identifier"])
    with preprocess_sample(dataset, base, dataset.list_training_cases()[:1]):
        assert list(dataset.preprocessed.rglob("*.b2nd"))
        assert dataset.preprocessed.is_relative_to(root)
        assert not list(system_temporary_directory.iterdir())
    assert not list(root.glob(".staging-*"))


def test_killed_dry_run_leaves_no_scan_in_the_temporary_directory(dataset, tmp_path):
    shutil.rmtree(dataset.preprocessed / read_base_plans(dataset).configuration["data_identifier"])
    (temporary_directory := tmp_path / "system").mkdir()
    arguments = ["nnunet-meta", "run", "-d", "1", "--budget", "1h", "--dry-run"]
    process = start_command(arguments, tmp_path / "log", os.environ | {"TMPDIR": str(temporary_directory)})
    while not list(tmp_path.glob("*/.staging-*/*/*/*/*.b2nd")):
        assert process.poll() is None, (tmp_path / "log").read_text()
        time.sleep(0.02)
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    assert not list(temporary_directory.rglob("phantom*"))
    assert list(dataset.preprocessed.parent.glob(".staging-*"))
    with preprocess_sample(dataset, read_base_plans(dataset), dataset.list_training_cases()[:1]):
        pass
    assert not list(dataset.preprocessed.parent.glob(".staging-*"))


def test_convert_extracts_archive_members_beside_its_output(workspace, system_temporary_directory, monkeypatch):
    for directory in ("scans", "masks"):
        (workspace / "source" / directory).mkdir(parents=True)
        sitk.WriteImage(sitk.GetImageFromArray(np.eye(16, dtype=np.uint8)), f"source/{directory}/a.mha")
    shutil.make_archive("source", "zip", "source")
    copies, copy = [], shutil.copyfileobj
    monkeypatch.setattr(
        source_tree.shutil, "copyfileobj", lambda old, new: (copies.append(Path(new.name)), copy(old, new))
    )
    run_command("convert pairs source.zip -d 5 --images scans/{case}.mha --masks masks/{case}.mha")
    assert copies
    assert all(path.is_relative_to(workspace / "nnUNet_raw") for path in copies)
    assert tempfile.tempdir == str(system_temporary_directory)
