"""The methods of a comparison, each with the options and recipe keys that it overrides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_meta.exceptions import UserError
from nnunet_meta.options import RunOptions
from nnunet_meta.recipe.method import list_method_names, load_method
from nnunet_meta.recipe.schema import parse_assignments
from nnunet_meta.utils.filesystem import JsonDict

MAX_METHOD_COUNT = 100
PER_METHOD_OPTIONS = ("sampler", "trials")
ABLATIONS = {
    "pso-ga-unet": ["sampler=pso", "sampler=ga"],
    "doghnn": ["branches=inception", "branches=resnet"],
    "ftra-unet": ["fuzzy=none", "sampler=random:tuning=none"],
    "cso-resnet-unet": ["edge_filter=none"],
}


@dataclass(frozen=True)
class MethodSpec:
    text: str
    method: str
    option_overrides: JsonDict
    recipe_overrides: JsonDict

    @classmethod
    def parse(cls, text: str) -> MethodSpec:
        """Parse `METHOD:KEY=VALUE:KEY=VALUE`."""
        method, *assignments = (part.strip() for part in text.split(":"))
        method = method.lower()
        load_method(method)
        overrides = parse_assignments(assignments)
        option_overrides = {name: overrides.pop(name) for name in PER_METHOD_OPTIONS if name in overrides}
        return cls(":".join([method, *assignments]), method, option_overrides, overrides)

    @property
    def slug(self) -> str:
        return "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", self.text.lower()))

    def list_ablations(self) -> list[MethodSpec]:
        """Each keeps this spec's overrides. An ablation that would set one of their keys again is omitted."""
        keys = {*self.option_overrides, *self.recipe_overrides}
        return [
            MethodSpec.parse(f"{self.text}:{ablation}")
            for ablation in ABLATIONS.get(self.method, [])
            if keys.isdisjoint(parse_assignments(ablation.split(":")))
        ]

    def drop_search_options(self) -> MethodSpec:
        parts = self.text.split(":")
        kept_parts = [part for part in parts if part.partition("=")[0].strip().lower() not in PER_METHOD_OPTIONS]
        return MethodSpec.parse(":".join(kept_parts))

    def build_options(self, shared: RunOptions) -> RunOptions:
        name, recipe_overrides = f"{shared.name}-{self.slug}", shared.set | self.recipe_overrides
        values = {"method": self.method, "name": name, "set": recipe_overrides}
        validated = RunOptions.parse(values | self.option_overrides, "contest")
        return shared.model_copy(update=validated.model_dump(exclude_unset=True))


def parse_method_specs(texts: Sequence[str], *, ablations: bool) -> list[MethodSpec]:
    """Parse `texts`, or all methods if there are none, and drop duplicates."""
    specs: dict[str, MethodSpec] = {}
    for parsed in map(MethodSpec.parse, texts or list_method_names()):
        for spec in (parsed, *(parsed.list_ablations() if ablations else [])):
            if (other := specs.setdefault(spec.slug, spec)).recipe_overrides != spec.recipe_overrides:
                raise UserError(f"'{spec.text}' and '{other.text}' map to the same plans name. Run them separately.")
    if len(specs) > MAX_METHOD_COUNT:
        raise UserError(f"contest takes at most {MAX_METHOD_COUNT} methods; got {len(specs)}.")
    return list(specs.values())
