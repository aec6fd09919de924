"""The public interface of converters. A converter only reads; `convert` validates, splits and writes."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_meta.data.input_options import InputOptions
from nnunet_meta.io.reader import read_single_channel
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.utils.filesystem import JsonDict

__all__ = ["Case", "Loader", "Note", "Scan", "Source", "case_name", "read_scan"]

type Note = str
"""A message for the user that is not an error."""

type Loader = Callable[[], Case | Iterable[Case | Note]]


@dataclass(frozen=True)
class Case:
    """One image with its mask.

    Args:
        name: Unique in the source, ignoring letter case.
        patient: The patient ID, or None if it is unknown.
        channels: One scan per entry of `Source.channel_names`.
        mask: None for an unlabeled case.
        stratum: A class, grade or site by which the splits are stratified.
        is_test: Whether the case is in the source's official test set.
        fold: The source's official fold, counted from 0.
        details: Metadata such as the age, stored with the dataset.
    """

    name: str
    patient: str | None
    channels: Sequence[Scan]
    mask: Scan | None
    stratum: str = ""
    is_test: bool = False
    fold: int | None = None
    details: JsonDict = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """What a converter returns.

    Args:
        name: The dataset's name, without its ID.
        channel_names: As in `dataset.json`.
        labels: A sequence is a region. Regions are listed from the outermost inward, and the n-th is written as n.
        loaders: One per scan. They run in threads and raise `UserError` with one line per bad file.
        reference: The citation.
        licence: The terms of use.
        problems: Errors found before any case was loaded.
        notes: Messages for the user.
        settled: Options that the converter inferred from the files, which `convert -o` reuses.
        input_options: How the scans were read, which prediction repeats.
    """

    name: str
    channel_names: Sequence[str]
    labels: Mapping[str, int | Sequence[int]]
    loaders: Sequence[Loader]
    reference: str = ""
    licence: str = ""
    problems: Sequence[str] = ()
    notes: Sequence[Note] = ()
    settled: JsonDict = field(default_factory=dict)
    input_options: InputOptions = field(default_factory=InputOptions)

    @property
    def max_label(self) -> int:
        return max(int(np.max(value)) for value in self.labels.values())


def read_scan(path: Path) -> Scan:
    """Read a mask or a single-channel image.

    Args:
        path: A file in any format that `convert` reads.

    Returns:
        Its voxels and geometry.

    Raises:
        UserError: If the file is missing, damaged or oversized, or has several volumes.
    """
    return read_single_channel(SourceFile.from_path(path))


def case_name(text: str) -> str:
    """Sanitize a case name.

    Args:
        text: Any text, such as a file's stem.

    Returns:
        A non-empty name that is safe in a path and in a shell.
    """
    return re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", text)).strip("_.-") or "case"
