"""Parses the contours in LIDC-IDRI's XML. Readers are identified by their index in the file, as their IDs repeat.

ElementTree resolves no external entities, and expat limits the expansion of internal ones.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.source_tree import SourceFile

MAX_XML_BYTES = 50_000_000
_NAMESPACE = "{http://www.nih.gov}"
_EXPECTED = "LIDC's XML"


class Contour(NamedTuple):
    z: float
    uid: str
    is_inclusion: bool
    points: tuple[tuple[int, int], ...]  # (row, column)


class Annotation(NamedTuple):
    """One reader's contours of one nodule."""

    reader: int
    contours: tuple[Contour, ...]


def read_series_uid(file: SourceFile) -> str | None:
    """Parses only the header. None for other XML files, such as the annotations of radiographs."""
    with wrap_decode_errors(file, _EXPECTED), file.open() as stream:
        file.check_size(MAX_XML_BYTES)
        events = ElementTree.iterparse(stream, ("start", "end"))
        if next(events)[1].tag != f"{_NAMESPACE}LidcReadMessage":
            return None
        for event, element in events:
            if event == "end" and element.tag.lower() == f"{_NAMESPACE}seriesinstanceuid":
                return element.text.strip()
        raise ValueError("no SeriesInstanceUid")


def read_annotations(files: Sequence[SourceFile]) -> list[Annotation]:
    """The `files` of one series must agree, unless one is a resubmitted correction, which supersedes the others."""
    first, *others = [file for file in files if "correction" in file.name.lower()] or files
    annotations = list(_parse_annotations(first))
    for other in others:
        if list(_parse_annotations(other)) != annotations:
            raise UserError(f"{first} and {other}: two files for one series, with different contours")
    return annotations


def _parse_annotations(file: SourceFile) -> Iterator[Annotation]:
    with wrap_decode_errors(file, _EXPECTED):
        root = ElementTree.fromstring(file.read_bytes(MAX_XML_BYTES))
        for reader, session in enumerate(root.findall(f"{_NAMESPACE}readingSession")):
            for nodule in session.findall(f"{_NAMESPACE}unblindedReadNodule"):
                rois = map(_parse_contour, nodule.findall(f"{_NAMESPACE}roi"))
                # A single point marks a nodule under 3 mm, or is an accidental click.
                if contours := tuple(roi for roi in rois if len(roi.points) > 1):
                    yield Annotation(reader, contours)


def _parse_contour(roi: ElementTree.Element) -> Contour:
    def get_text(element: ElementTree.Element, tag: str) -> str:
        return element.findtext(_NAMESPACE + tag, "").strip()

    edge = roi.findall(f"{_NAMESPACE}edgeMap")
    return Contour(
        z=float(get_text(roi, "imageZposition")),
        uid=get_text(roi, "imageSOP_UID"),
        is_inclusion=get_text(roi, "inclusion").upper() != "FALSE",
        points=tuple((int(get_text(point, "yCoord")), int(get_text(point, "xCoord"))) for point in edge),
    )
