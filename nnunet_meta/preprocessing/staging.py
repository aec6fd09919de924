"""nnU-Net's planning and preprocessing overwrite existing files, so they run in a staging directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from nnunet_meta.data.dataset import PREPROCESSED_VARIABLE, RAW_VARIABLE, Dataset, get_root_directory
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.exceptions import UserError
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE, patch_case_listing
from nnunet_meta.outputs.staging import commit_entries, create_scratch_directory
from nnunet_meta.utils.environment import override_environment, suppress_stdout


def require_raw_dataset(dataset: Dataset, task: str) -> None:
    if not dataset.has_raw:
        get_root_directory(RAW_VARIABLE)
        raise UserError(f"nnU-Net has yet to {task} for {dataset.name}, but {dataset.raw} has no dataset.json.")


@contextmanager
def wrap_nnunet_errors(dataset: Dataset, task: str) -> Iterator[None]:
    try:
        with suppress_stdout():
            yield
    except (AssertionError, RuntimeError, ValueError, KeyError, IndexError) as error:
        cause = str(error).strip().splitlines()[-1] if str(error).strip() else type(error).__name__
        raise UserError(
            f"nnU-Net could not {task} {dataset.raw} ({cause}). To find the case, run "
            f"nnUNetv2_extract_fingerprint -d {dataset.id} --verify_dataset_integrity"
        ) from error


@contextmanager
def create_preprocessing_root(dataset: Dataset, purpose: str) -> Iterator[Path]:
    """Yield a temporary value for `nnUNet_preprocessed`, inside the real one. Holds a lock for `purpose`."""
    target = get_root_directory(PREPROCESSED_VARIABLE) / f".{purpose}-{dataset.name}"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"), create_scratch_directory(target) as root:
        yield root


@contextmanager
def stage_preprocessing(dataset: Dataset, task: str, *, keep: bool) -> Iterator[None]:
    """With `keep`, the files that `dataset.preprocessed` lacks are moved there afterward."""
    require_raw_dataset(dataset, task)
    target = dataset.preprocessed
    with create_preprocessing_root(dataset, "draft") as root:
        staged = root / dataset.name
        staged.mkdir(parents=True)
        for name in (FINGERPRINT_FILE, "dataset.json"):
            if (target / name).is_file():
                shutil.copyfile(target / name, staged / name)
        with (
            override_environment(nnUNet_preprocessed=root),
            wrap_nnunet_errors(dataset, task),
            patch_case_listing(lambda: list_training_files(dataset)),
        ):
            yield
        if keep:
            new_paths = [path for path in staged.iterdir() if not (target / path.name).exists()]
            # Plans and their data directories mark a step as complete.
            commit_entries(new_paths, target, lambda name: not name.startswith(("dataset", "splits", "gt_")))
