"""The fixtures of the integration and system tests: planned datasets, and workers that start without imports."""

import gc
import shutil
from unittest.mock import patch

import pytest
from filelock import FileLock

from nnunet_meta.data.dataset import DIRECTORY_VARIABLES, Dataset
from nnunet_meta.search.workers.process import WorkerProcess
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.interpreter import skip_gc_at_exit
from tests.helpers.forkserver import shorten_fixed_costs, start_worker
from tests.helpers.support import DATASETS, build_dataset


@pytest.fixture(scope="session", autouse=True)
def forkserver_workers():
    shorten_fixed_costs()
    skip_gc_at_exit()
    with patch.object(WorkerProcess, "_start", start_worker):
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """A search collects garbage after each trial, and would traverse all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def prepare_dataset(tmp_path_factory, worker_id):
    """Returns the directory in which a kind of dataset is planned and preprocessed, once for all pytest workers."""
    session_directory = tmp_path_factory.getbasetemp()
    shared_directory = session_directory if worker_id == "master" else session_directory.parent

    def prepare(kind):
        root = shared_directory / f"dataset-{kind}"
        marker = root.with_suffix(".done")
        with FileLock(root.with_suffix(".lock")):
            if not marker.exists():
                with override_environment(**{variable: root / variable for variable in DIRECTORY_VARIABLES}):
                    build_dataset(**DATASETS[kind])
                marker.touch()
        return root

    return prepare


@pytest.fixture
def copy_dataset(prepare_dataset, nnunet_root):
    def copy(kind):
        shutil.copytree(prepare_dataset(kind), nnunet_root, dirs_exist_ok=True)
        return Dataset.find(1)

    return copy


@pytest.fixture
def dataset(copy_dataset):
    return copy_dataset("2d")
