"""The options with which `convert` read the training scans, and with which new scans must be read."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from nnunet_meta.utils.filesystem import JsonDict

# In dataset.json, as nnU-Net copies that file into every model.
DATASET_JSON_KEY = "nnunet_meta_input"


@dataclass(frozen=True)
class InputOptions:
    series: Sequence[str] = ()
    """A selector for each DICOM series."""
    resample: bool = False
    """Whether channels were aligned by their coordinates even if they had one size and spacing, unlike in nnU-Net."""
    register: bool = False
    fill_gaps: bool = False

    @classmethod
    def from_dataset_json(cls, content: JsonDict) -> InputOptions:
        stored = content.get(DATASET_JSON_KEY, {})
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def dump_entries(self) -> JsonDict:
        """The entries for dataset.json. There are none for the defaults."""
        return {DATASET_JSON_KEY: asdict(self)} if any(asdict(self).values()) else {}
