"""The base class of all pydantic models, which converts validation errors to `UserError`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nnunet_meta.exceptions import UserError, build_unknown_name_error

Seed = Annotated[int, Field(ge=0, lt=2**31)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object) -> Self:
        """Validate `values`, or raise a `UserError` that names `source`, the key and the cause."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
        path = details["loc"]
        if details["type"] == "extra_forbidden" and len(path) == 1:
            raise UserError(f"{source}: {build_unknown_name_error('key', str(path[0]), cls.model_fields)}")
        cause = details["msg"].removeprefix("Value error, ")
        subject = f"{path[0]}={values[str(path[0])]!r}: " if path and path[0] in values else ""
        if details["type"] == "missing":
            subject = f"{'.'.join(map(str, path))}: "
        raise UserError(f"{source}: {subject}{cause[0].lower()}{cause[1:]}.")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], source: object) -> Self:
        """Validate those of a function's `arguments` that are fields. `None` leaves an optional field unset."""
        values = {
            name: arguments[name]
            for name, field in cls.model_fields.items()
            if name in arguments and (arguments[name] is not None or field.is_required())
        }
        return cls.parse(values, source)
