"""Which weights and settings produced the masks in an output directory of `predict`."""

from collections.abc import Iterable
from pathlib import Path

from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.nnunet_compat import get_checkpoint_stem
from nnunet_meta.outputs.manifest import Manifest, hash_file
from nnunet_meta.outputs.signatures import has_json_keys
from nnunet_meta.utils.filesystem import JsonDict, check_format_version, read_json

ARGUMENTS_FILE, SETTINGS_KEY = "predict_from_raw_data_args.json", "nnunet_meta"
# Format 1 has no digests, and its directory has no manifest.
SETTINGS_FORMAT = 2


def hash_checkpoints(checkpoints: Iterable[Path]) -> dict[str, str]:
    """Digests by names such as `fold_0/checkpoint_final`."""
    digests = {}
    for path in checkpoints:
        with wrap_decode_errors(path, "a checkpoint of nnU-Net"):
            digests[f"{path.parent.name}/{get_checkpoint_stem(path)}"] = hash_file(path)
    return digests


def read_prediction_settings(directory: Path) -> JsonDict:
    """Those of the last `predict` into `directory`. Empty if there was none."""
    path = directory / ARGUMENTS_FILE
    if not has_json_keys(path, SETTINGS_KEY):
        return {}
    settings = read_json(path)[SETTINGS_KEY]
    check_format_version(settings.get("format"), SETTINGS_FORMAT, path)
    return settings


def find_masks_of_other_models(directory: Path, masks: Iterable[Path]) -> list[Path]:
    """Those of `masks` that a partial `--overwrite` left from other weights or settings."""
    if not (model_digest := read_prediction_settings(directory).get("model_digest")):
        return []
    manifest = Manifest(directory)
    models = {mask: {entry.provenance.get("model") for entry in manifest.find_entries(mask)} for mask in masks}
    return [mask for mask, digests in models.items() if digests and model_digest not in digests]
