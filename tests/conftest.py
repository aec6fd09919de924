"""The environment of every test. It imports no torch, so that a light unit test starts at once."""

import os
import sys
from pathlib import Path

import pytest

# Before NumPy and torch load, and for every child process: the other cores run other tests.
os.environ |= {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    "CUDA_VISIBLE_DEVICES": "",
    "nnUNet_def_n_proc": "1",
}
pytest.register_assert_rewrite("tests.helpers")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The longest tests go first, so that none runs alone at the end.
    items.sort(key=lambda item: item.path.parent.name != "system")


@pytest.fixture(autouse=True)
def nnunet_root(tmp_path, monkeypatch):
    """The parent of the test's own three nnU-Net directories."""
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return tmp_path
