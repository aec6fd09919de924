"""The part of a paper's training that a budget affords. This module does not import torch."""

from fractions import Fraction

from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS
from nnunet_meta.utils.validation import StrictModel

MAX_SHORT_TRAINING_STEPS = 1000


class Fidelity(StrictModel):
    """It applies to every point of the paper's search space. The default changes nothing."""

    width: float = 1
    """A fraction of each layer's channels."""
    resolution: float = 1
    """A fraction of the voxels along the finest axis."""
    max_batch_size: int | None = None
    step_count: int = FULL_TRAINING_STEPS
    """The approximate length of the training."""

    @property
    def is_short(self) -> bool:
        """Whether the training may end before the network predicts any foreground, so that its Dice is noise."""
        return self.step_count <= MAX_SHORT_TRAINING_STEPS

    def replace_step_count(self, step_count: float) -> Fidelity:
        return self.model_copy(update={"step_count": min(max(1, round(step_count)), FULL_TRAINING_STEPS)})

    def __str__(self) -> str:
        parts = [
            f"{Fraction(value).limit_denominator(1000)} of the {name}" if value < 1 else f"full {name}"
            for name, value in {"width": self.width, "resolution": self.resolution}.items()
        ]
        return ", ".join(parts + [f"a batch of {self.max_batch_size} at most"] * bool(self.max_batch_size))
