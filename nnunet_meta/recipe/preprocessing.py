"""The recipe's preprocessing keys, and the plans fields that make nnU-Net apply them."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.outputs.manifest import hash_json
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import StrictModel

Sigma = Annotated[float, Field(ge=0, le=10)]

INTENSITY_KEYS = ("brain_mask", "zscore", "stretch", "median", "gaussian", "scaling", "edge_filter")
GRID_KEYS = ("image_size", "spacing")
STEP_KEYS = frozenset({*INTENSITY_KEYS, *GRID_KEYS})
_DISABLED_VALUES: JsonDict = (
    dict.fromkeys(("brain_mask", "scaling"), "none")
    | dict.fromkeys(("median", "gaussian", "edge_filter"), 0)
    | dict.fromkeys(("zscore", "stretch", *GRID_KEYS), ())
)


class PreprocessingSteps(StrictModel):
    """The fields are in execution order. `none` disables a step that a method sets."""

    preprocessing: Literal["stock"] | None = None
    """Disables all of a method's steps."""
    brain_mask: Literal["auto", "none"] | None = None
    zscore: tuple[Annotated[float, Field(ge=0, le=100)], ...] | None = None
    stretch: tuple[float, ...] | None = None
    median: Annotated[int, Field(ge=0, le=7)] | None = None
    gaussian: Sigma | None = None
    scaling: Literal["case", "slice", "none"] | None = None
    edge_filter: Sigma | None = None
    image_size: tuple[Annotated[int, Field(ge=16, le=8192)], ...] | None = None
    spacing: tuple[Annotated[float, Field(gt=0)], ...] | None = None

    @field_validator(*STEP_KEYS, mode="before")
    @classmethod
    def _parse_disabled(cls, value: Any, field: ValidationInfo) -> Any:
        key = str(field.field_name)
        if value in ("none", "off"):
            return _DISABLED_VALUES[key]
        return (value,) if _DISABLED_VALUES[key] == () and isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        for key, bounds, example in (("zscore", self.zscore, "2,95"), ("stretch", self.stretch, "-3,5")):
            if bounds and (len(bounds) != 2 or bounds[0] >= bounds[1]):
                raise ValueError(f"{key}={list(bounds)}: needs a lower and an upper bound, as in {key}={example}")
        if self.median and self.median not in (3, 5, 7):
            raise ValueError(f"median={self.median}: must be 3, 5, 7 or none")
        if self.image_size and len(self.image_size) != 2:
            raise ValueError(f"image_size={list(self.image_size)}: needs a height and a width")
        if self.image_size and self.spacing:
            raise ValueError("image_size and spacing both set the slice size; remove one of them")
        return self

    @property
    def active_steps(self) -> JsonDict:
        """The enabled steps, with their settings."""
        values = self.model_dump(mode="json", include=set(STEP_KEYS))
        return {key: value for key, value in values.items() if value and value != "none"}


NNUNET_PREPROCESSOR, PREPROCESSOR = "DefaultPreprocessor", "MetaPreprocessor"
MIN_IMAGE_SIDE, MAX_IMAGE_VOXELS = 8, 2**30
# The nnU-Net fields that determine the content of a preprocessed case.
_PREPROCESSING_FIELDS = (
    "spacing",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_seg",
)


def build_preprocessing_fields(base: JsonDict, steps: PreprocessingSteps) -> JsonDict:
    """The fields that differ from `base`. `data_identifier` includes a hash of all that determines the data."""
    if not (active := steps.active_steps):
        return {}
    if base["preprocessor_name"] != NNUNET_PREPROCESSOR:
        raise UserError(
            f"The base plans have their own preprocessor, {base['preprocessor_name']}, which would ignore "
            f"{format_truncated_list(active)}. Use other --base-plans, or --set preprocessing=stock."
        )
    fields = {"preprocessor_name": PREPROCESSOR, **_build_resampling_fields(base, steps)}
    if "brain_mask" in active:
        fields["use_mask_for_norm"] = [True] * len(base["use_mask_for_norm"])
    inherited = {key: value for key, value in base.items() if key.removesuffix("_kwargs") in _PREPROCESSING_FIELDS}
    return fields | {"data_identifier": f"{base['data_identifier']}_{hash_json([active, inherited])[:10]}"}


def _build_resampling_fields(base: JsonDict, steps: PreprocessingSteps) -> JsonDict:
    base_size, base_spacing = base["median_image_size_in_voxels"], base["spacing"]
    size: list[float]
    if steps.image_size:
        if len(base_spacing) != 2:
            raise UserError("image_size resizes slices, so it needs -c 2d. In 3D, set spacing.")
        # Each case gets its own spacing. This one only tells nnU-Net that the pixels are roughly square.
        size, spacing = list(steps.image_size), [max(base_spacing) * max(base_size) / max(steps.image_size)] * 2
    elif steps.spacing:
        if len(spacing := list(steps.spacing)) != len(base_spacing):
            raise UserError(f"spacing={spacing} needs {len(base_spacing)} numbers in this configuration.")
        size = [round(side * old / new) for side, old, new in zip(base_size, base_spacing, spacing, strict=True)]
        if min(size[-2:]) < MIN_IMAGE_SIDE or not 0 < math.prod(size) <= MAX_IMAGE_VOXELS:
            raise UserError(
                f"spacing={spacing} would make the median image {size} voxels. "
                f"Choose one closer to the planned {[round(value, 3) for value in base_spacing]}."
            )
    else:
        return {}
    fields: JsonDict = {"spacing": spacing, "median_image_size_in_voxels": size}
    if len(size) == 2:
        for kind in ("data", "seg"):
            fields[f"resampling_fn_{kind}"] = "resize_slices"
            fields[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg"}
    return fields
