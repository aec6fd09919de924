import os
import re
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

from nnunet_meta.data.dataset import DIRECTORY_VARIABLES
from tests.helpers.paths import REPOSITORY
from tests.helpers.support import TINY_RECIPE, TRAINER, run_command


@pytest.mark.parametrize("command", [[], ["run"], ["convert"]])
def test_help_imports_no_heavy_library(command):
    output = run_command(sys.executable, "-X", "importtime", "-m", "nnunet_meta", *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "usage: nnunet-meta" in output
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "nnunetv2", "optuna"}


def test_status_imports_no_torch():
    assert (
        run_command(sys.executable, "-c", "import sys, nnunet_meta.commands.status; print('torch' in sys.modules)")
        == "False\n"
    )


def test_engine_source_imports_no_plug_in():
    plug_in = r"(from|import) nnunet_meta\.(architectures|dataset_conversion|planners|trainers)"
    for path in (REPOSITORY / "nnunet_meta").rglob("*.py"):
        assert not re.search(plug_in, path.read_text()), path


def check_exported_zip_predicts(demo, bin_directory, tmp_path):
    """The receiver has the zip, the images, and one of nnU-Net's three directory variables."""
    archive, images, masks = tmp_path / "model.zip", next(demo.glob("nnUNet_raw/*/imagesTs")), tmp_path / "masks"
    sender = os.environ | {variable: str(demo / variable) for variable in DIRECTORY_VARIABLES}
    model = ("-d", 999, "-c", "2d", "-tr", TRAINER, "-p", "MetaPlans", "-f", 0)
    run_command("nnUNetv2_export_model_to_zip", *model, "-o", archive, env=sender)
    shutil.rmtree(demo / "nnUNet_results")
    shutil.rmtree(demo / "nnUNet_preprocessed")
    receiver = {"PATH": os.defpath, "nnUNet_results": str(tmp_path / "received")}
    run_command(shutil.which("nnUNetv2_install_pretrained_model_from_zip"), archive, env=receiver)
    run_command(
        bin_directory / "nnunet-meta", "predict", "-d", 999, "-i", images, "-o", masks, env=receiver, cwd=tmp_path
    )
    assert len(list(masks.glob("*.nii.gz"))) == len(list(images.iterdir())) > 0


@pytest.mark.parametrize("source_kind", ["wheel", "git"])
def test_installed_package_runs_demo_and_uninstalls_cleanly(tmp_path, source_kind):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "nnunet-meta-demo"))
    if source_kind == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
        target = next(tmp_path.glob("*.whl"))
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"],
        ):
            run_command("git", *arguments, cwd=source)
        target = f"git+{source.as_uri()}"

    # Reuses the installed libraries. A path in a .pth file does not run that directory's start-up files.
    # The file's name sorts before that of the next one, which needs the path.
    venv.create(environment)
    packages = next(environment.glob("lib/*/site-packages"))
    libraries = Path(site.getsitepackages()[0])
    (packages / "dependencies.pth").write_text(str(libraries))
    shutil.copy(libraries / "distutils-precedence.pth", packages)
    python = environment / "bin" / "python"
    before = set(environment.rglob("*"))
    run_command(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(source)
    assert {path.name for path in packages.iterdir() if path.is_dir() and "." not in path.name} <= {
        "nnunet_meta",
        "__pycache__",
    }

    lookup = (
        "from nnunetv2.utilities.find_class_by_name import recursive_find_python_class as find;"
        "print(hasattr(find, '__wrapped__'))"
    )
    assert run_command(python, "-c", lookup, cwd=tmp_path).strip() == "True"
    assert "usage" in run_command(environment / "bin" / "nnunet-meta", "demo", "--help", cwd=tmp_path)
    demo = f"import nnunet_meta.commands.demo as d; print(d.__file__); d.demo(budget='1h', trials=2, set={TINY_RECIPE})"
    output = run_command(python, "-c", demo, cwd=tmp_path)
    assert Path(output.splitlines()[0]).is_relative_to(packages)
    assert "Verdict: " in output
    if source_kind == "wheel":
        check_exported_zip_predicts(tmp_path / "nnunet-meta-demo", environment / "bin", tmp_path)

    run_command(python, "-m", "pip", "uninstall", "--yes", "nnunet-meta")
    assert {path for path in environment.rglob("*") if path.is_file()} <= before
    assert run_command(python, "-c", lookup, cwd=tmp_path).strip() == "False"
