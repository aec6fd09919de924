"""`nnunet-meta convert`."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.exceptions import UserError

__all__ = ["convert"]


def convert(
    kind: str,
    source: Path | str,
    dataset_id: int,
    *,
    name: str | None = None,
    test_fraction: float | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
    output: Path | str | None = None,
    test_set: str | None = None,
    new_patients: bool = False,
    modality: str | None = None,
    whole_tumour: bool | None = None,
    grade: str | None = None,
    classes: bool | None = None,
    official_folds: bool | None = None,
    annotations: Path | str | None = None,
    agreement: float | None = None,
    min_readers: int | None = None,
    crops: float | None = None,
    slices: bool | None = None,
    fill_gaps: bool | None = None,
    images: Sequence[str] | str | None = None,
    masks: str | None = None,
    channels: Sequence[str] | str | None = None,
    series: Sequence[str] | str | None = None,
    register: bool | None = None,
    labels: Sequence[str] | str | None = None,
    colour: Sequence[str] | str | None = None,
    groups: Path | str | None = None,
    **converter_options: object,
) -> Dataset:
    """Write a download as an nnU-Net raw dataset, with a test set and folds split by patient.

    The parameters from `modality` on belong to the converters named in brackets. None selects the converter's default.

    Args:
        kind: The converter: brats, busi, fbts, isic, lidc, luna16, lungs2d, msd, pairs, ph2, wmh, or a plug-in.
        source: A directory, or a zip or tar archive.
        dataset_id: An unused ID. With `output` or `test_set`, the ID of an existing dataset.
        name: The dataset's name after its ID. By default the converter's.
        test_fraction: The fraction of patients to hold out. By default 0.2, or 0 with an official test set or folds.
        overwrite: Replace an earlier conversion with this ID, in `output` or of `test_set`.
        skip_bad: Skip and record the cases with bad files.
        output: Write only the images to this directory, with the options that created the dataset.
        test_set: Add the labelled cases as an external test set of this name, with the dataset's options and labels.
        new_patients: With `test_set`, a patient ID that equals one of the dataset's denotes another person.
        modality: [brats] Keep only t1, t1ce, t2 or flair.
        whole_tumour: [brats] One label instead of three regions.
        grade: [brats] Keep only HGG or LGG cases.
        classes: [fbts] One label per tumor class.
        official_folds: [fbts] Use the folds of cvind.mat, which divide some patients.
        annotations: [lidc] The directory or archive of the XML files, if outside `source`.
        agreement: [lidc] The fraction of a nodule's readers who must mark a voxel. By default 0.5.
        min_readers: [lidc] The minimum number of readers of a nodule. By default 1.
        crops: [lidc] One case per nodule: a cube with this side in millimeters.
        slices: [lidc] One 2D case per slice through a nodule.
        fill_gaps: [lidc, pairs] Fill the gaps of a DICOM series with the nearest slices.
        images: [pairs] One path pattern per image, such as "scans/{case}.png".
        masks: [pairs] The path pattern of the masks.
        channels: [pairs] One name per channel or per pattern. Name a CT channel "CT".
        series: [pairs] The description, modality or number of each channel's series, in an export with several.
        register: [pairs] Register each channel rigidly to the first, instead of relying on its coordinates.
        labels: [pairs] Entries such as "liver", "tumour=255" or "tumour=GTV*". By default the masks' names, or one.
        colour: [pairs] "grey" or "rgb", once or per pattern. By default as stored.
        groups: [busi, isic, lungs2d, pairs, ph2] Each case's patient: a table, or a regular expression on case names.
        **converter_options: The options of a plug-in converter.

    Returns:
        The dataset, with its `name`, `id` and `raw` directory. With `test_set`, `raw` is that set's directory.

    Raises:
        UserError: If an option is invalid for `kind`, the ID or `output` is in use, or a file is bad. Nothing changes.
    """
    arguments = locals()
    general = ["kind", "source", "dataset_id", "name", "test_fraction", "overwrite", "skip_bad", "output"]
    general += ["test_set", "new_patients"]
    options = {key: value for key, value in arguments.items() if key not in general and value is not None}
    del options["converter_options"]
    # Imported here, so that `--help` does not load NumPy and SimpleITK.
    from nnunet_meta.data.conversion.workflow import Conversion

    conversion = Conversion(kind, Path(source), options | converter_options, overwrite=overwrite, skip_bad=skip_bad)
    if test_set is not None:
        if any(value is not None for value in (name, test_fraction, output)):
            raise UserError("--test-set creates no dataset, so it cannot be used with --name, --test-fraction or -o.")
        from nnunet_meta.workflows.external_test_set import add_test_set

        return add_test_set(conversion, dataset_id, test_set, has_new_patients=new_patients)
    if new_patients:
        raise UserError("--new-patients applies only to --test-set.")
    if output is None:
        return conversion.create_dataset(dataset_id, name, test_fraction)
    if name is not None or test_fraction is not None:
        raise UserError("-o creates no dataset, so it cannot be combined with --name or --test-fraction.")
    return conversion.convert_scans(dataset_id, Path(output).resolve())
