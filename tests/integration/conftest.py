from tests.helpers.fixtures import copy_dataset, dataset, forkserver_workers, frozen_heap, prepare_dataset  # noqa: F401
