"""Matches each case's scan, mask and clinical row, and lists the unmatched ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_meta.apps.survival.features import (
    Features,
    FeatureSchema,
    extract_clinical_features,
    extract_image_features,
)
from nnunet_meta.data.clinical import UNMATCHED_ROWS_NOTE, read_clinical_table
from nnunet_meta.data.conversion.case_writer import truncate_lines
from nnunet_meta.data.dataset import DETAILS_FILE, RAW_VARIABLE, RECORD_FILE, Dataset, group_files_by_case
from nnunet_meta.data.source import read_scan
from nnunet_meta.evaluation.discovery import PredictionSet
from nnunet_meta.evaluation.masks import list_masks
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.scan import align_scan
from nnunet_meta.io.table import read_table
from nnunet_meta.utils.filesystem import JsonDict, read_json
from nnunet_meta.utils.parallel import map_in_threads

MAX_REPORTED_ERRORS = 10
SCANS_WITHOUT_ROW = "scans without a row"


@dataclass(frozen=True)
class SurvivalCases:
    schema: FeatureSchema
    images: dict[str, list[Path]]
    masks: dict[str, Path]
    """Only of the cases that also have a scan."""
    metadata: dict[str, JsonDict]
    unmatched: dict[str, list[str]]
    """Names by the kind of mismatch."""

    def extract_features(self, cases: Collection[str]) -> dict[str, Features]:
        return dict(zip(cases, map_in_threads(self._extract_case_features, cases, "case"), strict=True))

    def _extract_case_features(self, case: str) -> Features:
        first, *others = self.images[case]
        scan = read_scan(first)
        mask, *channels = (align_scan(scan, read_scan(path), str(path)) for path in [self.masks[case], *others])
        image_features = extract_image_features(mask, [scan, *channels], self.schema, self.masks[case])
        return extract_clinical_features(self.metadata[case]) | image_features

    def list_without_age(self, cases: Collection[str]) -> list[str]:
        return [case for case in cases if "age" not in self.metadata[case]]


def load_cases(
    dataset: Dataset | None,
    schema: FeatureSchema | None = None,
    *,
    image_directory: Path | str | None = None,
    mask_directories: Path | str | Sequence[Path | str] = (),
    table: Path | str | None = None,
    splits: Sequence[str] = ("Tr", "Ts"),
    with_outcomes: bool = False,
) -> SurvivalCases:
    """The schema, scans, masks and table default to those of the dataset's `splits`."""
    mask_paths = (
        [Path(mask_directories)] if isinstance(mask_directories, Path | str) else [*map(Path, mask_directories)]
    )
    if image_directory and mask_paths:
        image_paths = [Path(image_directory)]
        # Not the dataset's: a case of the same name in another directory is another patient.
        metadata_directories = [image_paths[0], image_paths[0].absolute().parent]
    elif image_directory or not dataset:
        raise UserError("Specify both the scans with -i and their masks with --masks.")
    elif not dataset.has_raw:
        raise UserError(
            f"{dataset.name} is not in {RAW_VARIABLE}, and the features require its scans. Check that variable."
        )
    else:
        image_paths = [path for split in splits if (path := dataset.raw / f"images{split}").is_dir()]
        references = (dataset.raw / f"labels{split}" for split in splits)
        mask_paths = mask_paths or [path for path in references if any(path.glob("[!.]*"))]
        metadata_directories = [dataset.raw]
    if schema is None:
        assert dataset is not None
        schema = FeatureSchema.from_dataset_json(dataset.read_dataset_json(), dataset.find_file("dataset.json"))

    images, all_masks = _list_images(image_paths, len(schema.channels)), _list_masks(mask_paths, schema)
    masks = {case: all_masks[case] for case in images if case in all_masks}
    if not masks:
        scan_names, mask_names = (format_truncated_list(names, 2) or "none found" for names in (images, all_masks))
        raise UserError(
            f"No scan ({scan_names}) has a mask ({mask_names}). "
            "Specify scans named CASE_0000.nii.gz with -i, and masks named CASE.nii.gz with --masks."
        )
    metadata: dict[str, JsonDict] = {case: {} for case in images}
    if table:
        aliases = {path.name: case for case, path in masks.items()} | {case: case for case in images}
        unmatched_rows = _add_table_metadata(metadata, Path(table), aliases, with_outcomes)
    else:
        unmatched_rows = _add_stored_metadata(metadata, metadata_directories, with_outcomes)
    unmatched = {
        "scans without a mask": sorted(images.keys() - all_masks.keys()),
        "masks without a scan": sorted(all_masks.keys() - images.keys()),
        "rows without a scan": unmatched_rows,
        SCANS_WITHOUT_ROW: [case for case in masks if not metadata[case].keys() - {"grade"}],
    }
    return SurvivalCases(schema, images, masks, metadata, {kind: names for kind, names in unmatched.items() if names})


def _add_stored_metadata(metadata: dict[str, JsonDict], directories: Sequence[Path], with_outcomes: bool) -> list[str]:
    """Use the first of `directories` in which `convert` stored metadata. Return the rows without a scan."""
    directory = next((directory for directory in directories if (directory / DETAILS_FILE).is_file()), None)
    if directory is None:
        return []
    metadata |= {case: values for case, values in read_json(directory / DETAILS_FILE).items() if case in metadata}
    notes = read_json(path)["notes"] if with_outcomes and (path := directory / RECORD_FILE).is_file() else []
    return [names for note in notes if (names := note.partition(f"{UNMATCHED_ROWS_NOTE}: ")[2])]


def _add_table_metadata(
    metadata: dict[str, JsonDict], path: Path, aliases: dict[str, str], with_outcomes: bool
) -> list[str]:
    """Return the rows without a scan."""
    fields = {"age", "resection", *(("survival", "status") if with_outcomes else ())}
    try:
        columns, unmatched_rows = read_clinical_table(read_table(path, aliases), path, metadata, fields)
    except UserError as error:
        raise UserError("\n".join(truncate_lines(str(error).splitlines(), MAX_REPORTED_ERRORS))) from None
    if with_outcomes and "survival" not in columns:
        raise UserError(f"{path} has no column headed survival_days or survival_months. Add one.")
    if not columns:
        raise UserError(f"{path} has no column headed age or resection. Add a header row.")
    return unmatched_rows


def _list_images(directories: Sequence[Path], channel_count: int) -> dict[str, list[Path]]:
    if missing := [directory for directory in directories if not directory.is_dir()]:
        raise UserError(f"-i must be a directory of scans named CASE_0000.nii.gz; {missing[0]} is not a directory.")
    cases = group_files_by_case(
        {name: path for directory in directories for name, path in list_masks(directory).items()}
    )
    for case, files in cases.items():
        if list(files) != list(range(channel_count)):
            raise UserError(f"Scan {case} must have exactly the dataset's channels, _0000 to _{channel_count - 1:04}.")
    return {case: list(files.values()) for case, files in cases.items()}


def _list_masks(directories: Sequence[Path], schema: FeatureSchema) -> dict[str, Path]:
    masks: dict[str, Path] = {}
    for predictions in map(PredictionSet.from_directory, directories):
        # Mask values do not identify their label convention, but nnU-Net writes this file next to its predictions.
        path = predictions.metadata_directory / "dataset.json"
        if path.is_file() and FeatureSchema.from_dataset_json(read_json(path), path).regions != schema.regions:
            raise UserError(f"{path} has other labels than {schema.regions}. Specify masks of the same dataset.")
        if duplicates := masks.keys() & predictions.masks.keys():
            raise UserError(
                f"--masks: {format_truncated_list(duplicates)} also occur in {predictions.directory}. Keep one."
            )
        masks |= predictions.masks
    return masks
