"""A labelled cohort that `convert --test-set` added to a dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_meta.data.dataset import RAW_VARIABLE, RECORD_FILE, Dataset, list_root_directories

DIRECTORY_PREFIX = "test_set_"
# In its record: the cases that overlapped the training cases, and the digests of the training cases at that time.
LEFT_OUT_KEY, TRAINING_DIGESTS_KEY = "left_out", "training_digests"


@dataclass(frozen=True)
class ExternalTestSet(Dataset):
    """A dataset with only test cases, in a subdirectory of its parent's raw directory that nnU-Net never reads.

    Its case names and patient IDs are independent of the parent's.
    """

    set_name: str

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        if directory.name.startswith(DIRECTORY_PREFIX) and (directory / RECORD_FILE).is_file():
            return cls(directory.parent.name, directory.name.removeprefix(DIRECTORY_PREFIX))
        return None

    @property
    def parent(self) -> Dataset:
        return Dataset(self.name)

    @property
    def raw(self) -> Path:
        return self.parent.raw / (DIRECTORY_PREFIX + self.set_name)

    def find_file(self, file_name: str) -> Path | None:
        return path if self.has_raw and (path := self.raw / file_name).is_file() else None


def list_test_sets(dataset: Dataset) -> list[ExternalTestSet]:
    roots = list_root_directories(RAW_VARIABLE)
    directories = sorted(path for root in roots for path in (root / dataset.name).glob(f"{DIRECTORY_PREFIX}*"))
    return list(filter(None, map(ExternalTestSet.from_directory, directories)))
