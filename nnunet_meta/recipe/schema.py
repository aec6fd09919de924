"""The recipe: all hyperparameters of one training. An unset key keeps nnU-Net's default."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, field_validator, model_validator

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.phases import Fraction, Phase
from nnunet_meta.recipe.preprocessing import PreprocessingSteps
from nnunet_meta.utils.filesystem import JsonDict

Optimizer = Literal["sgd", "adam", "adamw", "adamax", "rmsprop", "muon"]
Upsampling = Literal["transposed", "interpolation", "pixel_shuffle"]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Width = Annotated[int, Field(ge=1, le=4096)]

# With two stages nnU-Net's deep supervision gives every output a weight of 0, and the loss is NaN.
MIN_STAGES = 3

TRAINING_DEFAULTS: JsonDict = {
    "optimizer": "sgd",
    "weight_decay": 3e-5,
    "schedule": "poly",
    "loss": "dice_ce",
    "oversampling": 0.33,
    "augmentation": "standard",
    "epochs": 1000,
    "iterations_per_epoch": 250,
    "val_iterations_per_epoch": 50,
}
FULL_TRAINING_STEPS: int = TRAINING_DEFAULTS["epochs"] * TRAINING_DEFAULTS["iterations_per_epoch"]
OPTIMIZER_DEFAULTS: dict[str, JsonDict] = {
    "sgd": {"lr": 1e-2, "momentum": 0.99},
    "adam": {"lr": 1e-3, "momentum": 0.9},
    "adamw": {"lr": 1e-3, "momentum": 0.9},
    "adamax": {"lr": 2e-3, "momentum": 0.9},
    "rmsprop": {"lr": 1e-3, "momentum": 0.0},
    "muon": {"lr": 1e-2, "momentum": 0.95},
}

UNET_KEYS = frozenset(
    {"filters", "max_filters", "bottleneck", "depth", "kernel_size"}
    | {"pooling", "upsampling", "activation", "norm", "dropout"}
)
NETWORK_KEYS = UNET_KEYS | {"scale_filters", "encoder", "decoder_filters", "branches", "pretrained", "heads", "fuzzy"}
LENGTH_KEYS = frozenset({"epochs", "iterations_per_epoch", "val_iterations_per_epoch", "early_stopping"})


class Recipe(PreprocessingSteps):
    architecture: str | None = None
    filters: Width | tuple[Width, ...] | None = None
    max_filters: Width | None = None
    bottleneck: Width | None = None
    depth: Annotated[int, Field(ge=MIN_STAGES, le=12)] | None = None
    kernel_size: Annotated[int, Field(ge=1, le=9)] | None = None
    pooling: Literal["strided", "max", "average"] | None = None
    upsampling: Upsampling | tuple[Upsampling, ...] | None = None
    activation: Literal["leaky_relu", "relu", "elu", "gelu"] | None = None
    norm: Literal["instance", "batch", "group"] | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None

    scale_filters: Width | None = None
    encoder: Literal["resnet18", "resnet34", "resnet50", "resnet101"] | None = None
    decoder_filters: Annotated[int, Field(ge=1, le=256)] | None = None
    branches: Literal["both", "inception", "resnet"] | None = None
    pretrained: tuple[str, ...] | None = None
    heads: Annotated[int, Field(ge=1, le=64)] | None = None
    fuzzy: Literal["both", "block", "output", "none"] | None = None

    optimizer: Optimizer | None = None
    lr: Annotated[float, Field(gt=0)] | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    schedule: Literal["poly", "cosine", "constant"] | None = None
    warmup: Fraction | None = None
    cooldown: Fraction | None = None
    phases: tuple[Annotated[Phase, WithJsonSchema({"type": "string"})], ...] | None = None
    loss: Literal["dice_ce", "dice", "ce", "bce", "focal", "boundary", "weighted_dice"] | None = None
    precision: Literal["stock", "bfloat16"] | None = None
    tuning: Literal["published", "none"] | None = None

    oversampling: Fraction | None = None
    augmentation: Literal["standard", "stock", "none", "pso-ga-unet", "ga-unet3plus"] | None = None
    augmentation_strength: Annotated[float, Field(ge=0, le=3)] | None = None
    mirror_axes: tuple[Annotated[int, Field(ge=0, le=2)], ...] | None = None
    batch_size: Annotated[int, Field(ge=1, le=8192)] | None = None
    patch_size: tuple[Annotated[int, Field(ge=1, le=8192)], ...] | None = None
    patch_growth: Literal["none", "fixed_batch", "fixed_voxels"] | None = None

    epochs: Count | None = None
    iterations_per_epoch: Count | None = None
    val_iterations_per_epoch: Count | None = None
    early_stopping: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _reject_booleans(cls, value: Any) -> Any:
        # pydantic would read `early_stopping=true` as a patience of 1.
        if isinstance(value, bool):
            raise ValueError("takes a value, not true or false")
        return value

    @field_validator("mirror_axes", "pretrained", "phases", mode="before")
    @classmethod
    def _parse_list(cls, value: Any) -> Any:
        return () if value == "none" else (value,) if isinstance(value, int | str) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.kernel_size is not None and self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size={self.kernel_size}: must be odd")
        if self.mirror_axes and len(set(self.mirror_axes)) < len(self.mirror_axes):
            raise ValueError(f"mirror_axes={list(self.mirror_axes)}: names an axis twice")
        if self.mirror_axes and self.augmentation == "none":
            raise ValueError("mirror_axes has no effect with augmentation=none; remove one of them")
        if (ends := [phase.end for phase in self.phases or ()]) != sorted(set(ends)):
            raise ValueError(f"phases: the ends {ends} must increase")
        if isinstance(self.filters, tuple):
            if len(self.filters) < MIN_STAGES or self.depth not in (None, len(self.filters)):
                raise ValueError(
                    f"filters={list(self.filters)}: needs one number for each stage "
                    f"({self.depth or f'at least {MIN_STAGES}'})"
                )
            if self.max_filters is not None:
                raise ValueError("max_filters has no effect when filters lists every stage; remove one of them")
            if self.bottleneck is not None:
                raise ValueError("bottleneck is the last number when filters lists every stage; remove one of them")
        elif self.filters and self.max_filters and self.filters > self.max_filters:
            raise ValueError(f"filters={self.filters} is above max_filters={self.max_filters}")
        return self

    def get_settings(self) -> JsonDict:
        """The keys that are set."""
        return self.model_dump(mode="json", exclude_none=True)

    def apply_changes(self, changes: Mapping[str, Any]) -> Recipe:
        return Recipe.parse({**self.get_settings(), **changes}, "recipe")

    def apply_defaults(self, defaults: Mapping[str, Any]) -> Recipe:
        """Fill unset keys from `defaults`. A default that conflicts with a set key is adjusted or omitted."""
        explicit = self.get_settings()
        values = {**defaults, **explicit}
        filters, cap = values.get("filters"), values.get("max_filters")
        omitted = {"max_filters", "bottleneck", "depth"} if isinstance(filters, list) else set()
        if "filters" in explicit:
            if isinstance(filters, int) and cap and filters > cap:
                omitted.add("max_filters")
            omitted -= explicit.keys()
        elif isinstance(filters, list):
            # `max_filters`, `depth` and `bottleneck` are merged into the default list.
            widths = [min(width, cap or width) for width in resize_sequence(filters, self.depth or len(filters))]
            values["filters"] = [*widths[:-1], self.bottleneck or widths[-1]]
        elif filters and cap:
            values["filters"] = min(filters, cap)
        return Recipe.parse({key: value for key, value in values.items() if key not in omitted}, "recipe")

    def get_complete_settings(self) -> JsonDict:
        """The settings, with the default for every training key that is not set."""
        optimizer = self.optimizer or TRAINING_DEFAULTS["optimizer"]
        return {**TRAINING_DEFAULTS, **OPTIMIZER_DEFAULTS[optimizer], **self.get_settings()}

    def get_epoch_settings(self, epoch: int) -> JsonDict:
        """The complete settings, with the values of the phase that holds the middle of `epoch`."""
        settings = self.get_complete_settings()
        progress = (epoch + 0.5) / settings["epochs"]
        return settings | next((phase.values for phase in self.phases or () if progress < phase.end), {})

    def list_values(self, key: str) -> list[Any]:
        """The values that the recipe and its phases set for `key`."""
        return [value for part in (self, *(self.phases or ())) if (value := getattr(part, key, None)) is not None]

    @property
    def stage_count(self) -> int | None:
        return len(self.filters) if isinstance(self.filters, tuple) else self.depth

    @property
    def step_count(self) -> int:
        values = self.get_complete_settings()
        return values["epochs"] * values["iterations_per_epoch"]

    def __str__(self) -> str:
        """The settings as `--set` takes them."""
        return " ".join(f"{key}={format_value(value)}" for key, value in self.get_settings().items()) or "(stock)"


def resize_sequence[T](values: Sequence[T], length: int) -> list[T]:
    """Truncate `values` to `length`, or pad them with the last value."""
    return [values[min(index, len(values) - 1)] for index in range(length)]


def is_hub_name(source: str) -> bool:
    """Whether `source` is a Hugging Face `owner/model` rather than a file path."""
    has_suffix = source.endswith((".safetensors", ".pth", ".pt", ".bin", ".ckpt"))
    return not has_suffix and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) is not None


def parse_assignments(assignments: Iterable[str]) -> JsonDict:
    """Parse `KEY=VALUE` strings. A list is written as `32,64,128` or `[32, 64, 128]`."""
    values: JsonDict = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        key = key.lower()
        if not text:
            raise UserError(f"--set '{assignment}' has no value. Write KEY=VALUE, as in lr=0.003.")
        # Names of files and hub models keep their letter case.
        value = parse_value(text if key == "pretrained" and text.lower() not in ("none", "imagenet") else text.lower())
        if values.setdefault(key, value) != value:
            raise UserError(f"--set gives {key} twice. Keep one.")
    return values


def parse_value(text: str) -> Any:
    if "," in text or text.startswith(("[", "(")):
        return [parse_value(part.strip()) for part in text.strip("[]()").split(",") if part.strip()]
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return text if value is None else value


def format_settings(values: JsonDict) -> str:
    return " ".join(
        f"{key}={f'{value:.3g}' if isinstance(value, float) else format_value(value)}" for key, value in values.items()
    )


def format_value(value: Any) -> str:
    return (",".join(map(str, value)) or "none") if isinstance(value, list) else str(value)
