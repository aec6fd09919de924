"""The meaning of a mask's values. nnU-Net's `LabelManager` is not used, since it imports torch."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.masks import format_mask_value
from nnunet_meta.nnunet_compat import is_reorienting_reader
from nnunet_meta.utils.filesystem import JsonDict

MAX_LISTED_LABELS = 20

LabelValues = tuple[int, ...]
LabelSelection = Mapping[str, Any] | Iterable[str | int]


@dataclass(frozen=True)
class LabelSchema:
    regions: Mapping[str, LabelValues] = field(default_factory=dict)
    """The values of each scored label, by name. If empty, each value in the references is a label."""
    ignore: int | None = None
    allowed: frozenset[int] | None = None
    """The foreground values that a mask may contain, if a dataset or a challenge fixes them."""
    channels: tuple[LabelValues, ...] = ()
    """The region of each channel of saved probabilities. If empty, channel `i` is the value `i`."""
    is_reoriented: bool = False
    """Whether the dataset's reader reorients images, and therefore saved probabilities, to RAS."""
    source: str = "the challenge"
    """The origin of `allowed`, for error messages."""

    @classmethod
    def from_dataset_json(cls, dataset_json: JsonDict, source: object) -> LabelSchema:
        regions, ignore = _parse_label_table(dataset_json["labels"], source)
        return cls(
            regions,
            ignore,
            allowed=collect_label_values(regions),
            channels=tuple(regions.values()) if any(len(values) > 1 for values in regions.values()) else (),
            is_reoriented=is_reorienting_reader(dataset_json.get("overwrite_image_reader_writer", "")),
            source=str(source),
        )

    def apply_selection(self, selection: LabelSelection) -> LabelSchema:
        """Replaces the regions and the ignore label with those of `--labels`."""
        table = selection if isinstance(selection, Mapping) else self._parse_arguments(selection)
        regions, ignore = _parse_label_table(table, "--labels")
        if self.allowed is not None and (unknown := collect_label_values(regions) - self.allowed):
            raise UserError(f"--labels: {self.source} has no label {min(unknown)}. It has {sorted(self.allowed)}.")
        ignore = self.ignore if ignore is None else ignore
        scored = {name: values for name, values in (regions or self.regions).items() if values != (ignore,)}
        return replace(self, regions=scored, ignore=ignore)

    def _parse_arguments(self, arguments: Iterable[str | int]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for argument in map(str, arguments):
            name, _, text = (part.strip() for part in argument.rpartition("="))
            if name:
                entries = [(name, re.split(r"[\s,+]+", text.strip("[]() ")))]
            elif text in self.regions:
                entries = [(text, list(map(str, self.regions[text])))]
            else:
                entries = [(value, [value]) for value in re.split(r"[\s,]+", text)]
            for key, values in entries:
                if table.setdefault(key, values) != values:
                    raise UserError(f"--labels defines {key} twice. Keep one.")
        return table


def describe_missing_labels(
    not_in_references: Collection[str], never_predicted: Mapping[str, Collection[str]]
) -> list[str]:
    """`never_predicted` maps each model's name to the labels that it predicts in no case."""
    titles = {"Labels in no reference mask, so only their false positives are scored": not_in_references}
    titles |= {f"Labels that {model} never predicts": labels for model, labels in never_predicted.items()}
    return [
        f"{title}: {format_truncated_list(labels, MAX_LISTED_LABELS)}" for title, labels in titles.items() if labels
    ]


def describe_true_negatives(counts: Mapping[str, int]) -> list[str]:
    """`counts` maps each model's name to its number of pairs of a case and a label with two empty masks."""
    listing = ", ".join(f"{count} for {model}" for model, count in counts.items())
    return [f"True negatives (a label absent from both masks of a case): {listing}"] if any(counts.values()) else []


def build_singleton_regions(values: Iterable[int]) -> dict[str, LabelValues]:
    return {format_mask_value(value): (value,) for value in sorted(values)}


def collect_label_values(regions: Mapping[str, LabelValues]) -> frozenset[int]:
    return frozenset(value for values in regions.values() for value in values)


def _parse_label_table(table: Mapping[str, Any], source: object) -> tuple[dict[str, LabelValues], int | None]:
    """Returns the regions and the ignore label of a `labels` table as in `dataset.json`."""
    regions = {}
    for name, entry in table.items():
        texts = [str(value).removesuffix(".0") for value in (entry if isinstance(entry, list | tuple) else [entry])]
        if not texts or not all(re.fullmatch(r"[0-9]{1,9}", text) for text in texts):
            raise UserError(f"{source}: '{name}' needs non-negative integers, as in tumor=1 or whole=1,2,3.")
        if any(values := tuple(sorted(set(map(int, texts))))):
            if not all(values):
                raise UserError(f"{source}: '{name}' includes the background, which is never scored. Drop its 0.")
            regions[name] = values
    ignore = regions.pop("ignore", None)
    if ignore and len(ignore) > 1:
        raise UserError(f"{source}: the ignore label must be one value; got {list(ignore)}.")
    return regions, ignore[0] if ignore else None
