"""Adapts an external test set to its dataset's label values, orientation and file format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mode

import numpy as np
import SimpleITK as sitk
from PIL import Image

from nnunet_meta.data.conversion.case_writer import OUTPUT_SUFFIX
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.raw_files import list_available_training_files
from nnunet_meta.data.reader_selection import ImageLayout, read_layout, sample_evenly
from nnunet_meta.data.source import Case, Loader, Note, Source, read_scan
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.masks import remap_labels
from nnunet_meta.io.scan import get_scan_orientation, reorient_scan
from nnunet_meta.io.segments import normalize_name
from nnunet_meta.nnunet_compat import is_reorienting_reader
from nnunet_meta.utils.filesystem import JsonDict

# nnU-Net's readers take no spacing from these.
RASTER_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")
_PIXEL_TYPES = {".png": ["uint8", "uint16"], ".bmp": ["uint8"]}

type Labels = Mapping[str, int | Sequence[int]]


def get_written_values(labels: Labels, class_order: Sequence[int] = ()) -> dict[str, int]:
    """The value that stands for each foreground label or region in a mask. Regions default to 1, 2, 3 and so on."""
    values = {name: value for name, value in labels.items() if np.any(value)}
    regions = [name for name in values if name != "ignore"] if any(map(np.ndim, values.values())) else []
    written = dict(zip(regions, class_order or range(1, len(regions) + 1), strict=False))
    return {name: written.get(name, int(np.max(value))) for name, value in values.items()}


def match_labels(labels: Labels, dataset_json: JsonDict, dataset_name: str) -> dict[int, int]:
    """Maps a source's mask values to the dataset's, by name. A single structure matches under any name."""
    sources = get_written_values(labels)
    targets = get_written_values(dataset_json["labels"], dataset_json.get("regions_class_order", ()))
    names = {_normalize_label(name): name for name in targets}
    matches = {name: names.get(_normalize_label(name)) for name in sources}
    structures, expected = sources.keys() - {"ignore"}, targets.keys() - {"ignore"}
    if len(structures) == len(expected) == 1:
        matches |= dict(zip(structures, expected, strict=True))
    values = {sources[name]: targets[match] for name, match in matches.items() if match}
    # A label that the cohort's masks lack would be scored as false positives.
    if len(values) < len(sources) or expected.difference(matches.values()):
        raise UserError(
            f"{dataset_name} has the labels {format_truncated_list(targets, 20)}, but this source has "
            f"{format_truncated_list(sources, 20)}. Convert it with 'pairs', and give each of the dataset's labels its "
            "value in these masks with --labels NAME=VALUE. background=VALUE drops a value."
        )
    return values


def _normalize_label(name: str) -> str:
    return normalize_name(name).replace("tumour", "tumor")


def adapt_source(source: Source, dataset: Dataset) -> Source:
    """Returns the labelled cases of `source`, with the label values and the orientation of `dataset`."""
    dataset_json, layouts = dataset.read_dataset_json(), _sample_training_layouts(dataset)
    values = match_labels(source.labels, dataset_json, dataset.name)
    is_raster = dataset_json["file_ending"] in RASTER_SUFFIXES
    dimension_counts = {2} if is_raster else {len(layout.shape) for layout in layouts} or {2, 3}
    is_reoriented = is_reorienting_reader(dataset_json.get("overwrite_image_reader_writer", ""))
    orientations_by_plane = defaultdict(list)
    for layout in layouts:
        orientations_by_plane[layout.get_slice_orientation()].append(layout.orientation)

    def adapt_case(case: Case) -> Case | Note:
        if case.mask is None:
            return f"{case.name}: skipped, as it has no mask"
        first = case.channels[0]
        if first.voxels.ndim not in dimension_counts:
            expected = f"{min(dimension_counts)}D {dataset_json['file_ending']} files"
            raise UserError(f"{case.name}: is {first.voxels.ndim}D, but test sets of {dataset.name} are {expected}")
        channels = case.channels
        if not is_reoriented:
            # The network gets the stored axes. `write_cases` aligns the mask with them.
            plane = ImageLayout(first.voxels.shape, (), get_scan_orientation(first)).get_slice_orientation()
            orientation = mode(orientations_by_plane.get(plane, [plane]))
            channels = [reorient_scan(scan, orientation) for scan in channels]
        return replace(case, channels=channels, mask=remap_labels(case.mask, values, case.name))

    def load_cases(loader: Loader) -> Iterator[Case | Note]:
        for item in [loaded] if isinstance(loaded := loader(), Case) else loaded:
            yield adapt_case(item) if isinstance(item, Case) else item

    return replace(source, labels=dataset_json["labels"], loaders=[partial(load_cases, it) for it in source.loaders])


def _sample_training_layouts(dataset: Dataset) -> list[ImageLayout]:
    layouts = []
    for path in sample_evenly([Path(paths["images"][0]) for paths in list_available_training_files(dataset).values()]):
        # Preprocessing reports damaged files.
        with suppress(UserError):
            layouts.append(read_layout(path))
    return layouts


def transcode_file(path: Path, suffix: str) -> Path:
    """Replaces a converted file with one that ends in `suffix`, and returns its path."""
    if suffix == OUTPUT_SUFFIX:
        return path
    scan, target = read_scan(path), path.with_name(path.name.removesuffix(OUTPUT_SUFFIX) + suffix)
    if scan.voxels.dtype.name not in _PIXEL_TYPES.get(suffix, [scan.voxels.dtype.name]):
        raise UserError(f"{target.name} cannot hold {scan.voxels.dtype} pixels. Use the training images' pixel type.")
    if suffix in RASTER_SUFFIXES:
        Image.fromarray(scan.voxels).save(target)
    else:
        sitk.WriteImage(scan.image, target, useCompression=True)
    path.unlink()
    return target
