"""The file that `fuse learn` writes and `fuse apply` reads."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.ensemble.members import EnsembleMembers
from nnunet_meta.ensemble.provenance import MemberProvenance
from nnunet_meta.ensemble.rule import EnsembleRule
from nnunet_meta.evaluation.discovery import PredictionSet
from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.stored import ENTRY_KEY
from nnunet_meta.utils.filesystem import JsonDict, check_format_version, read_json
from nnunet_meta.utils.validation import StrictModel

# Format 1 has no provenance.
ENSEMBLE_FORMAT = 2


class StoredMember(StrictModel):
    name: str
    weight: Annotated[float, Field(ge=0)]
    plans: str | None = None
    configuration: str | None = None
    recipe: str | None = None
    """With `plans` and `configuration`, this identifies the member's predictions."""
    provenance: MemberProvenance | None = None

    @classmethod
    def from_predictions(cls, predictions: PredictionSet, weight: float) -> StoredMember:
        model = ModelDirectory(predictions.metadata_directory.resolve())
        name, configuration = model.path.name, model.configuration_name if predictions.is_validation else None
        plans, recipe = _get_plans_identity(predictions, configuration)
        provenance = MemberProvenance.from_predictions(predictions)
        return cls(
            name=name, weight=weight, plans=plans, configuration=configuration, recipe=recipe, provenance=provenance
        )

    def matches_plans(self, predictions: PredictionSet) -> bool:
        return _get_plans_identity(predictions, self.configuration) == (self.plans, self.recipe)


def _get_plans_identity(predictions: PredictionSet, configuration: str | None) -> tuple[str | None, str | None]:
    plans = predictions.plans
    recipe = plans.get("configurations", {}).get(configuration, {}).get(ENTRY_KEY, {}).get("recipe")
    return plans.get("plans_name"), recipe and " ".join(f"{key}={value}" for key, value in sorted(recipe.items()))


class StoredEnsemble(StrictModel):
    format: int = ENSEMBLE_FORMAT
    members: list[StoredMember]
    labels: str
    thresholds: dict[str, Annotated[float, Field(gt=0, lt=1)]]
    smallest_lesion: Annotated[float, Field(ge=0)] = 0
    """A volume in the spacing's unit, or an area for 2D images."""
    evidence: JsonDict = {}

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not any(member.weight for member in self.members):
            raise ValueError("needs a member with a weight above 0")
        return self

    @classmethod
    def from_rule(cls, rule: EnsembleRule, members: EnsembleMembers, evidence: JsonDict) -> StoredEnsemble:
        return cls(
            members=list(map(StoredMember.from_predictions, members.predictions, rule.weights, strict=True)),
            labels=str(members.targets),
            thresholds=dict(zip(members.targets.names, rule.thresholds, strict=True)),
            smallest_lesion=rule.min_lesion_size,
            evidence=evidence,
        )

    @classmethod
    def from_file(cls, path: Path) -> StoredEnsemble:
        content = read_json(path)
        if not isinstance(content, dict) or not content.keys() >= {"format", "members"}:
            raise UserError(f"{path} has no 'format' and 'members'. Pass a file that 'nnunet-meta fuse learn' wrote.")
        check_format_version(content["format"], ENSEMBLE_FORMAT, path)
        return cls.parse(content, path)

    def build_rule(self, members: EnsembleMembers, path: object) -> EnsembleRule:
        fix = f"Pass the predictions of {', '.join(member.name for member in self.members)}, in this order"
        if len(members.predictions) != len(self.members):
            raise UserError(f"{path} has {len(self.members)} members; -i has {len(members.predictions)}. {fix}.")
        if self.labels != str(members.targets):
            raise UserError(f"{path} is for the labels {self.labels}, not for {members.targets}. {fix}.")
        for member, predictions in zip(self.members, members.predictions, strict=True):
            if not member.matches_plans(predictions):
                raise UserError(f"{predictions.directory} was not predicted by {member.name} (other plans). {fix}.")
            if member.provenance and (change := member.provenance.find_change(predictions)):
                raise UserError(
                    f"{path} does not match its member {member.name}: {change}. {fix}, or run 'fuse learn' again."
                )
        names = members.targets.names
        if self.thresholds.keys() != set(names):
            raise UserError(f"{path}: thresholds needs one number for each of {', '.join(names)}, and no other.")
        weights = tuple(member.weight for member in self.members)
        return EnsembleRule(weights, tuple(self.thresholds[name] for name in names), self.smallest_lesion)
