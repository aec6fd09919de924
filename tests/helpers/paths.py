"""Where the tests find the repository and real scans."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
REAL_DATA_DIRECTORY = Path(os.environ.get("NNUNET_META_DATA", REPOSITORY.parent / "shared" / "data"))


def require_real_data(name):
    if not (REAL_DATA_DIRECTORY / name).is_dir():
        pytest.skip(f"{REAL_DATA_DIRECTORY / name} is absent")
    return REAL_DATA_DIRECTORY / name
