"""A phase: the first part of a training, during which some recipe keys have other values."""

from typing import Annotated, Any

from pydantic import Field, model_serializer, model_validator

from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import StrictModel

Fraction = Annotated[float, Field(ge=0, le=1)]


class PhaseKeys(StrictModel):
    """The recipe keys that can change during a training."""

    lr: Annotated[float, Field(gt=0)] | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    oversampling: Fraction | None = None
    augmentation_strength: Annotated[float, Field(ge=0, le=3)] | None = None


class Phase(PhaseKeys):
    """Written as `END:KEY=VALUE:KEY=VALUE`, in plans as on the command line."""

    end: Fraction
    """The completed fraction of the training. The phase starts where the previous one ends."""

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        end, *assignments = value.split(":")
        return {"end": end, **dict(assignment.partition("=")[::2] for assignment in assignments)}

    @model_serializer
    def _format(self) -> str:
        return ":".join([str(self.end), *(f"{key}={value}" for key, value in self.values.items())])

    @property
    def values(self) -> JsonDict:
        return {key: value for key, value in self if key != "end" and value is not None}


PHASE_KEYS = frozenset(PhaseKeys.model_fields)
