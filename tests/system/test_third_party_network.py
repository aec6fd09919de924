import os
import re
import sys

from nnunet_meta.commands.plan import plan
from tests.helpers.nnunet_commands import run_nnunet_command
from tests.helpers.paths import REPOSITORY
from tests.helpers.support import SHORT_TRAINING, TRAINER, run_command


def test_documented_package_passes_contract_and_trains(dataset, tmp_path, monkeypatch, capsys):
    package, installed = tmp_path / "package", tmp_path / "installed"
    package.mkdir()
    page = (REPOSITORY / "docs" / "adding-a-network.md").read_text()
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, flags=re.DOTALL):
        (package / name).write_text(content)
    run_command(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", installed, package
    )
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    assert " passed" in run_command("pytest", "--quiet", package, env=environment, cwd=tmp_path, cold=True)

    monkeypatch.syspath_prepend(installed)
    plan(1, set={"architecture": "pyramid", **SHORT_TRAINING})
    run_nnunet_command("nnUNetv2_train", 1, "2d", 0, "-tr", TRAINER, "-p", "MetaPlans", "-device", "cpu")
    printed = capsys.readouterr().out
    assert "'width': 32" in printed
    assert "Mean Validation Dice" in printed
