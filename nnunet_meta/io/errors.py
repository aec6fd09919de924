"""Size limits, and errors that name the damaged or oversized file."""

import errno
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from nnunet_meta.exceptions import UserError

MAX_IMAGE_VOXELS = 2**31
MAX_FILE_BYTES = 8 * MAX_IMAGE_VOXELS + 2**20
_RESOURCE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENOMEM)
_ITK_ALLOCATION_FAILURE = "Failed to allocate memory"


def check_voxel_count(source: object, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_IMAGE_VOXELS:
        raise UserError(f"{source}: size {tuple(shape)} is over the limit of {MAX_IMAGE_VOXELS:,} voxels")


def require_highdicom(subject: str) -> None:
    if not find_spec("highdicom"):
        raise UserError(f"{subject} requires highdicom: pip install 'nnunet-meta[dicom-seg]'")


@contextmanager
def wrap_decode_errors(source: object, expected: str) -> Iterator[None]:
    """Converts a decoder's exception, which can be of any class, to a `UserError` that names `source`."""
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:
        # A full disk must not be reported as a damaged file, which --skip-bad would skip.
        if isinstance(error, OSError) and error.errno in _RESOURCE_ERRNOS:
            raise
        if isinstance(error, RuntimeError) and _ITK_ALLOCATION_FAILURE in str(error):
            raise MemoryError(f"cannot allocate {source}") from None
        if isinstance(error, FileNotFoundError):
            raise UserError(f"{source}: the file is missing") from None
        if isinstance(error, PermissionError):
            raise UserError(f"{source}: cannot be read ({error.strerror})") from None
        cause = str(error).strip().rpartition("\n")[2][:120] or type(error).__name__
        raise UserError(f"{source}: damaged, or not {expected} ({cause})") from None


@contextmanager
def collect_errors(errors: list[str]) -> Iterator[None]:
    """Suppresses a `UserError` and appends its lines to `errors`."""
    try:
        yield
    except UserError as error:
        errors += str(error).splitlines()


def map_collecting_errors[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Processes every item, and then raises one `UserError` with a line for each failure."""
    results = []
    errors: list[str] = []
    for item in items:
        with collect_errors(errors):
            results.append(function(item))
    if errors:
        raise UserError("\n".join(errors))
    return results
