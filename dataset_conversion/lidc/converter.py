"""LIDC-IDRI: CT series in DICOM, joined by series UID with the nodule contours in XML."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from nnunet_meta.data.source import Case, Note, Source, case_name
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.dicom import read_identity, read_series
from nnunet_meta.io.dicom_selection import select_series
from nnunet_meta.io.errors import collect_errors
from nnunet_meta.io.reader import list_dicom_files
from nnunet_meta.io.source_tree import SourceDirectory, SourceFile, SourceTree

from .. import luna16
from .annotations import read_annotations, read_series_uid
from .cases import NoduleOptions, extract_cases


class _SeriesIndex:
    """Keyed by series UID. It holds directories instead of slices, to bound its memory."""

    def __init__(self, tree: SourceTree) -> None:
        self.directories: defaultdict[str, list[SourceDirectory]] = defaultdict(list)
        self.annotation_files: defaultdict[str, list[SourceFile]] = defaultdict(list)
        self.patients: dict[str, str] = {}
        self.non_ct_count, self.is_luna = 0, False
        for directory in tree.iterate_directories():
            with collect_errors(tree.errors):
                self._add_directory(directory)
            for file in directory.list_files():
                self.is_luna |= file.name.lower().endswith(".mhd")
                with collect_errors(tree.errors):
                    if file.name.lower().endswith(".xml") and (uid := read_series_uid(file)):
                        self.annotation_files[uid].append(file)

    def _add_directory(self, directory: SourceDirectory) -> None:
        """Reads headers up to the first CT slice. The others are validated when the series is loaded."""
        files = list_dicom_files(directory)
        errors: list[str] = []
        for file in files:
            with collect_errors(errors):
                modality, uid, patient, is_slice = read_identity(file)
                if modality == "CT" and is_slice:
                    self.directories[uid].append(directory)
                    self.patients[uid] = case_name(patient or uid)
                    return
        if files and len(errors) == len(files):
            raise UserError("\n".join(errors))
        self.non_ct_count += bool(files)


def read_source(
    path: Path,
    *,
    annotations: Path | str | None = None,
    agreement: float = NoduleOptions.agreement,
    min_readers: int = NoduleOptions.min_readers,
    crops: float | None = None,
    slices: bool = False,
    fill_gaps: bool = False,
    with_masks: bool = True,
) -> Source:
    options = NoduleOptions(agreement, min_readers, crops, slices)
    if annotations is not None and not Path(annotations).exists():
        raise UserError(f"--annotations: {annotations} does not exist.")
    tree = SourceTree(path, *([Path(annotations)] if annotations else []))
    index = _SeriesIndex(tree)
    if index.is_luna and not index.directories:
        if options != NoduleOptions():
            raise UserError(f"{path} is LUNA16, which has lung masks. Remove the options for nodules.")
        return luna16.read_source(path, with_masks=with_masks)
    if not index.directories:
        raise tree.build_not_found_error("CT series as DICOM files")
    # Crops need the contours even for prediction.
    needs_contours = with_masks or crops is not None
    if needs_contours and not index.annotation_files.keys() & index.directories.keys():
        raise tree.build_not_found_error("XML for its CT series", "Pass it with --annotations; -o needs no XML.")

    notes = [f"{index.non_ct_count} series are not CT, and were skipped"] if index.non_ct_count else []
    if absent_count := len(index.annotation_files.keys() - index.directories.keys()):
        notes.append(f"the XML describes {absent_count} more series, which have no slices in the source")
    series_counts, loaders = Counter(index.patients.values()), []
    for uid, patient in sorted(index.patients.items(), key=lambda item: item[::-1]):
        name = patient if series_counts[patient] == 1 else f"{patient}_{case_name(uid[-8:])}"
        xml_files = index.annotation_files[uid] if needs_contours else None
        loaders.append(partial(_load_series, name, patient, index.directories[uid], xml_files, options, fill_gaps))
    return Source(
        name="LIDC",
        channel_names=["CT"],
        labels={"background": 0, "nodule": 1},
        loaders=loaders,
        reference="Armato et al., Medical Physics 2011, doi 10.1118/1.3528204; The Cancer Imaging Archive",
        licence="CC BY 3.0",
        problems=tree.errors,
        notes=notes,
        settled={"agreement": agreement, "min_readers": min_readers},
    )


def _load_series(
    name: str,
    patient: str,
    directories: list[SourceDirectory],
    xml_files: list[SourceFile] | None,
    options: NoduleOptions,
    fill_gaps: bool,
) -> Iterator[Case | Note]:
    if xml_files == []:
        raise UserError(f"{directories[0].path}: no XML file describes this series")
    images = select_series([file for it in directories for file in list_dicom_files(it)])
    series = read_series(images, fill_gaps=fill_gaps, is_lidc=True)
    yield from (f"{name}: {note}" for note in series.notes)
    if series.duplicate_count:
        yield f"{name}: {series.duplicate_count} slices repeat a position; the lower instance number was kept"
    yield from extract_cases(name, patient, series, read_annotations(xml_files) if xml_files else None, options)
