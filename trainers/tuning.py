"""The weights that DOGHNN and FTra-UNet tune after training."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_meta.training.callbacks.weight_tuning import TunableOffset, WeightTuning
from nnunet_meta.training.data.memory_budget import MemoryBudget
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.training.validation import CasePredictor

# Moves a branch weight or a threshold from 0.5 to at most 0.1 or 0.9.
MAX_LOGIT_OFFSET = math.log(9)
# Relative to the mean magnitude of the weight's tensor.
MAX_FUZZY_OFFSET = 0.5
FUZZY_PARAMETERS = ("rule_weights", "head_weights", "output_weights")


class FuzzyWeightTuning(WeightTuning):
    def create_offsets(self, trainer: RecipeTrainer) -> dict[str, TunableOffset]:
        return {
            f"{kind}[{index}]": TunableOffset([weight], MAX_FUZZY_OFFSET * weights.abs().mean().item())
            for name, weights in trainer.unwrapped_network.named_parameters()
            if (kind := name.rpartition(".")[2]) in FUZZY_PARAMETERS
            for index, weight in enumerate(weights.detach().view(-1))
        }


class BranchTuning(WeightTuning):
    def create_offsets(self, trainer: RecipeTrainer) -> dict[str, TunableOffset]:
        """The branch weights sum to 1, so a common offset of all branches' biases shifts the fused threshold."""
        decoder: Any = trainer.unwrapped_network.decoder
        biases = [branch.heads[0].bias for branch in decoder.branches]
        offsets = {
            f"logit[{channel}]": TunableOffset([bias[channel] for bias in biases], MAX_LOGIT_OFFSET)
            for channel in range(0 if trainer.label_manager.has_regions else 1, len(biases[0]))
        }
        if decoder.branch_weights is not None:
            offsets["branch_weights[0]"] = TunableOffset([decoder.branch_weights[0]], MAX_LOGIT_OFFSET)
        return offsets

    def create_case_predictor(self, trainer: RecipeTrainer) -> CasePredictor:
        return BranchLogitCache(trainer.unwrapped_network, trainer.create_case_predictor)


class _Branch(nn.Module):
    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, image: Tensor) -> Tensor:
        return self.decoder(self.encoder(image), every_level=False)[0]


class BranchLogitCache:
    """Mirroring and blending are linear in the logits, so each branch predicts a case once, if memory allows."""

    def __init__(self, network: Any, create_case_predictor: Callable[[nn.Module], CasePredictor]) -> None:
        self._decoder = network.decoder
        pairs = zip(network.encoders, self._decoder.branches, strict=True)
        self._predictors = [create_case_predictor(_Branch(*pair)) for pair in pairs]
        self._cache: dict[str, tuple[Tensor, Tensor]] = {}
        self._budget = MemoryBudget()

    @torch.no_grad()
    def __call__(self, case: str) -> Tensor:
        logits, cached_biases = self._cache.get(case) or self._predict_branches(case)
        weights = self._decoder.branch_weights
        fractions = torch.ones(1) if weights is None else weights.softmax(0).cpu()
        return torch.tensordot(fractions, logits + (self._get_biases() - cached_biases)[..., None, None, None], 1)

    def _get_biases(self) -> Tensor:
        return torch.stack([branch.heads[0].bias for branch in self._decoder.branches]).cpu()

    def _predict_branches(self, case: str) -> tuple[Tensor, Tensor]:
        entry = torch.stack([predict(case).cpu() for predict in self._predictors]), self._get_biases()
        if self._budget.try_reserve(entry[0].nbytes):
            self._cache[case] = entry
        return entry
