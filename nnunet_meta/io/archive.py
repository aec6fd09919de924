"""Random access to the members of zip and tar archives, without extracting them."""

import re
import shutil
import tarfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import IO, NamedTuple

from isal import igzip

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.I)

type Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class ArchiveMember(NamedTuple):
    size: int
    open: Opener


def list_members(name: str, source: Path | Opener) -> dict[str, ArchiveMember | None]:
    """Members by path. A directory's value is None."""
    is_compressed = name.lower().endswith("gz")
    if isinstance(source, Path) and not is_compressed:
        stream: IO[bytes] = source.open("rb")
    else:
        # Seeking in a compressed stream is slow. `convert` redirects temporary files to the output's file system.
        stream = TemporaryFile()  # noqa: SIM115
        with source.open("rb") if isinstance(source, Path) else source() as original:
            shutil.copyfileobj(igzip.open(original) if is_compressed else original, stream)
        stream.seek(0)

    if name.lower().endswith(".zip"):
        zip_file = zipfile.ZipFile(stream)
        weakref.finalize(zip_file, stream.close)
        return {
            info.filename: None if info.is_dir() else ArchiveMember(info.file_size, partial(zip_file.open, info))
            for info in zip_file.infolist()
        }
    tar_file, lock = tarfile.TarFile(fileobj=stream), Lock()
    weakref.finalize(tar_file, stream.close)
    return {
        info.name: None if info.isdir() else ArchiveMember(info.size, partial(_open_tar_member, tar_file, info, lock))
        for info in tar_file
    }


@contextmanager
def _open_tar_member(archive: tarfile.TarFile, info: tarfile.TarInfo, lock: Lock) -> Iterator[IO[bytes]]:
    # All members share one file offset. `extractfile` resolves links only within the archive.
    with lock:
        stream = archive.extractfile(info)
        if stream is None:
            raise ValueError("not a regular file")
        yield stream
