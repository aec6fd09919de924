"""The files of a raw dataset's training cases."""

from pathlib import Path

from nnunet_meta.data.dataset import Dataset, group_files_by_case
from nnunet_meta.exceptions import UserError
from nnunet_meta.outputs.manifest import hash_file, hash_json
from nnunet_meta.utils.filesystem import JsonDict

GZIP_TRAILER_BYTES = 8


def list_training_files(dataset: Dataset) -> dict[str, JsonDict]:
    """Each case's `images` and `label`. nnU-Net's equivalent starts twelve processes to list a directory."""
    dataset_json = dataset.read_dataset_json()
    if "dataset" in dataset_json:
        from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

        return get_filenames_of_train_images_and_targets(str(dataset.raw), dataset_json)
    suffix = dataset_json["file_ending"]
    scans = dataset.raw.glob(f"imagesTr/[!.]*{suffix}")
    images = group_files_by_case({path.name.removesuffix(suffix): str(path) for path in scans})
    if not images:
        raise UserError(f"{dataset.raw / 'imagesTr'} contains no scans that end in _0000{suffix}.")
    label_directory = dataset.raw / "labelsTr"
    return {
        case: {"images": [*paths.values()], "label": str(label_directory / (case + suffix))}
        for case, paths in images.items()
    }


def list_available_training_files(dataset: Dataset) -> dict[str, JsonDict]:
    """Empty if the training scans are absent, as on a cluster that has only the preprocessed data."""
    if dataset.has_raw and ("dataset" in dataset.read_dataset_json() or any(dataset.raw.glob("imagesTr/[!.]*"))):
        return list_training_files(dataset)
    return {}


def hash_training_cases(dataset: Dataset) -> dict[str, str]:
    """Digests that are equal on every machine with the same dataset."""
    files, suffix = list_available_training_files(dataset), dataset.read_dataset_json()["file_ending"]
    if (directory := dataset.reference_directory).is_dir():
        masks = {case: directory / (case + suffix) for case in dataset.list_training_cases()}
    else:
        masks = {case: Path(files[case]["label"]) for case in dataset.list_training_cases() if case in files}
    images = {case: [_compute_checksum(Path(path)) for path in paths["images"]] for case, paths in files.items()}
    digests = {"set of training masks": hash_json({case: _compute_checksum(path) for case, path in masks.items()})}
    return digests | ({"set of training images": hash_json(images)} if images else {})


def _compute_checksum(path: Path) -> str:
    """A gzip file ends with the CRC and size of its content, which do not depend on the compressor."""
    if path.suffix != ".gz":
        return hash_file(path)
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - GZIP_TRAILER_BYTES))
        return file.read().hex()
