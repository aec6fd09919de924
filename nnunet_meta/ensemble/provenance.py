"""Digests of the weights and predictions that an ensemble was fitted to."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self
from zipfile import ZipFile

from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.evaluation.discovery import PredictionSet
from nnunet_meta.inference.provenance import hash_checkpoints, read_prediction_settings
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.outputs.manifest import hash_json
from nnunet_meta.utils.validation import StrictModel


class MemberProvenance(StrictModel):
    directory: Path
    """The member's model directory or predictions."""
    checkpoints: dict[str, str]
    probabilities: dict[str, str]
    """By subdirectory and set of cases."""

    @classmethod
    def from_predictions(cls, predictions: PredictionSet) -> Self:
        directory = predictions.metadata_directory.resolve()
        probabilities = _hash_probabilities(directory, {mask.parent.resolve() for mask in predictions.masks.values()})
        return cls(directory=directory, checkpoints=_get_checkpoint_digests(directory), probabilities=probabilities)

    def find_change(self, predictions: PredictionSet) -> str | None:
        """Why the ensemble does not apply to `predictions`, if so. Deleted files count as unchanged."""
        if changed := _find_conflict(self.checkpoints, _get_checkpoint_digests(predictions.metadata_directory)):
            return f"{predictions.directory} was predicted with other weights in {changed}"
        # `nnUNetv2_predict` records no weights, so the model itself is checked too.
        if changed := _find_conflict(self.checkpoints, _hash_final_checkpoints(self.directory)):
            return f"the weights in {self.directory / changed} have changed"
        subdirectories = {self.directory / key.rpartition(":")[0] for key in self.probabilities}
        if changed := _find_conflict(self.probabilities, _hash_probabilities(self.directory, subdirectories)):
            return f"the predictions in {self.directory / changed.rpartition(':')[0]} have changed"
        return None


def _get_checkpoint_digests(directory: Path) -> dict[str, str]:
    return read_prediction_settings(directory).get("weights") or _hash_final_checkpoints(directory)


def _hash_final_checkpoints(directory: Path) -> dict[str, str]:
    return hash_checkpoints(ModelDirectory(directory).find_checkpoints().values())


def _hash_probabilities(directory: Path, subdirectories: Iterable[Path]) -> dict[str, str]:
    """From the CRCs that `.npz` files store, because the arrays can take minutes to read."""
    checksums: defaultdict[Path, dict[str, list[int]]] = defaultdict(dict)
    for path in (path for subdirectory in subdirectories for path in subdirectory.glob("[!.]*.npz")):
        with wrap_decode_errors(path, "a NumPy archive"), ZipFile(path) as archive:
            checksums[path.parent][path.name] = [entry.CRC for entry in archive.infolist()]
    return {
        f"{parent.relative_to(directory, walk_up=True).as_posix()}:{hash_json(sorted(by_name))}": hash_json(by_name)
        for parent, by_name in sorted(checksums.items())
    }


def _find_conflict(stored: Mapping[str, str], current: Mapping[str, str]) -> str | None:
    return next((key for key, digest in stored.items() if current.get(key, digest) != digest), None)
