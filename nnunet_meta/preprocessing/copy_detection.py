"""Finds the copies among an existing dataset's images, and reuses the stored result while the files are unchanged."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from numpy.typing import NDArray

from nnunet_meta.data.copies import build_copy_record, find_copies, find_equal_images, get_file_signature
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.patients import CopyGroups, read_copy_record
from nnunet_meta.data.raw_files import list_available_training_files
from nnunet_meta.data.thumbnails import Thumbnail, compute_thumbnail
from nnunet_meta.io.raster import read_raster
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.nnunet_compat import find_properties, load_preprocessed_case, open_preprocessed_dataset
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.parallel import map_in_threads

# A dry run stores nothing, and a contest checks its dataset once for each method.
_records_by_directory: dict[Path, JsonDict] = {}


class ImageSummary(NamedTuple):
    digest: bytes | None = None
    thumbnail: Thumbnail | None = None


def get_copy_record(dataset: Dataset, cases: Collection[str]) -> JsonDict:
    """The content of `COPIES_FILE` for at least `cases`. Without raw images, any record of these cases is current."""
    files = _list_raw_images(dataset)
    signatures = {case: get_file_signature(files[case]) if case in files else None for case in cases}
    for record in filter(None, [read_copy_record(dataset), _records_by_directory.get(dataset.preprocessed)]):
        recorded = record["signatures"]
        if all(case in recorded and signature in (None, recorded[case]) for case, signature in signatures.items()):
            return record
    logger.info("Looking for copies among the images of %d cases", len(cases))
    summaries = summarize_images(dataset, cases, files)
    # A case that could not be read has no signature, so it is tried again.
    record = build_copy_record(group_summaries(summaries), {case: signatures[case] for case in summaries})
    _records_by_directory[dataset.preprocessed] = record
    return record


def group_summaries(summaries: Mapping[str, ImageSummary]) -> CopyGroups:
    equal_images = find_equal_images({case: summary.digest for case, summary in summaries.items()})
    return find_copies({case: summary.thumbnail for case, summary in summaries.items()}, equal_images)


def find_copied_cases(
    source: Dataset, seen_cases: Collection[str], summaries: Mapping[str, ImageSummary]
) -> tuple[list[str], CopyGroups]:
    """The cases of `summaries` with a copy among another dataset's `seen_cases`, and the groups of all others."""
    # Case names repeat between unrelated datasets, and none contains a slash.
    seen = {f"/{case}": summary for case, summary in summarize_images(source, seen_cases).items()} if seen_cases else {}
    if not seen:
        logger.warning("%s has no images here, so its overlap with these cases is unknown.", source.name)
    groups = group_summaries({**seen, **summaries})
    copied = [case for group in groups if not seen.keys().isdisjoint(group) for case in group if case not in seen]
    return copied, [group for group in groups if seen.keys().isdisjoint(group)]


def summarize_images(
    dataset: Dataset, cases: Collection[str], raw_images: Mapping[str, list[Path]] | None = None
) -> dict[str, ImageSummary]:
    """Summarizes each case's first non-constant channel. Unreadable cases are omitted; preprocessing reports them."""
    files = _list_raw_images(dataset) if raw_images is None else raw_images
    open_directory: Callable[[Path], Any] = cache(lambda directory: open_preprocessed_dataset(directory, None))

    @cache
    def get_reader_class() -> Any:
        example = str(min(files.values())[0])
        return determine_reader_writer_from_dataset_json(dataset.read_dataset_json(), example, verbose=False)

    def read_channels(case: str) -> Iterator[NDArray[Any]]:
        if case in files:
            for path in files[case]:
                # nnU-Net's reader takes twice as long for these formats, whose datasets have the most cases.
                if path.suffix in (".png", ".bmp"):
                    yield from (scan.voxels for scan in read_raster(SourceFile.from_path(path), None, apply_exif=False))
                else:
                    yield from get_reader_class()().read_images([str(path)])[0]
            return
        directories = [path for path in dataset.preprocessed.iterdir() if path.is_dir() and find_properties(path, case)]
        # nnU-Net's own data is preferred, since a recipe's steps may filter the images.
        directory = min(directories, key=lambda path: (not path.name.startswith("nnUNetPlans_"), path.name))
        yield from load_preprocessed_case(open_directory(directory), case)[0][:]

    def summarize_case(case: str) -> ImageSummary | None:
        # The readers raise many exception types for a corrupt file.
        with suppress(Exception):
            for channel in read_channels(case):
                if channel.min() < channel.max():
                    digest = xxhash.xxh3_128_digest(np.ascontiguousarray(channel).data) + repr(channel.shape).encode()
                    return ImageSummary(digest, compute_thumbnail(channel))
            return ImageSummary()
        return None

    summaries = zip(cases, map_in_threads(summarize_case, cases, "case"), strict=True)
    return {case: summary for case, summary in summaries if summary is not None}


def _list_raw_images(dataset: Dataset) -> dict[str, list[Path]]:
    files = {case: dataset.list_test_images(case) for case in dataset.list_test_cases()}
    files |= {case: list(map(Path, paths["images"])) for case, paths in list_available_training_files(dataset).items()}
    return {case: paths for case, paths in files.items() if paths[0].is_file()}
