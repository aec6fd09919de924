"""Fits an ensemble rule, and estimates its gain by cross-validation over patients."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_meta.data.grouping import FOLD_COUNT, group_by_patient
from nnunet_meta.data.patients import Patients
from nnunet_meta.data.splits import create_folds
from nnunet_meta.ensemble.members import EnsembleMembers
from nnunet_meta.ensemble.rule import EnsembleRule
from nnunet_meta.ensemble.sparse_scoring import THRESHOLD_BOUNDS, Scores, SparseCase, VoxelSample
from nnunet_meta.evaluation.significance import DiceComparison, compare_dice
from nnunet_meta.exceptions import UserError
from nnunet_meta.samplers.optimize import maximize_objective
from nnunet_meta.utils.logging import logger

MAX_SAMPLED_PROBABILITIES = 2**21
MIN_SAMPLED_VOXELS = 32
# Candidates for the minimum lesion size: powers of two, starting at about two voxels.
LESION_SIZE_COUNT = 20
DECIMALS = 3

type Averager = Callable[[Scores], float]
"""Reduces the scores of all cases to their mean over patients."""


class EnsembleFit(NamedTuple):
    rule: EnsembleRule
    """Fitted on all patients."""
    held_out: DiceComparison
    """Out-of-fold Dice against that of equal weights."""
    member_dice: list[float]


def check_patient_count(cases: Collection[str], patients: Patients | None) -> None:
    if (count := len(group_by_patient(cases, patients))) < FOLD_COUNT:
        raise UserError(f"fuse learn needs {FOLD_COUNT} validation patients; got {count}. Add folds with -f.")


@dataclass(frozen=True)
class RuleFitter:
    """Reads every case twice: to sample voxels for the optimization, and to score the resulting rules exactly."""

    members: EnsembleMembers
    references: Mapping[str, Path]
    patients: Patients | None
    sampler: str
    trial_count: int
    seed: int

    def fit(self) -> EnsembleFit:
        cases, member_count = self.members.cases, len(self.members.predictions)
        check_patient_count(cases, self.patients)
        folds = create_folds(cases, self.patients)
        # One for the training cases of each fold, and the last for all cases.
        averagers = [self._build_averager(subset) for subset in (*(fold.train for fold in folds), cases)]

        logger.info("Reading %d cases of %d members", len(cases), member_count)
        sample = self._sample_voxels()
        logger.info("Fitting with %s: %d fits of %d trials", self.sampler, len(averagers), self.trial_count)
        rules = [self._optimize_rule(sample, average) for average in averagers]

        logger.info("Scoring the rules on whole cases")
        equal_rule, sizes = self.members.build_equal_rule(), self._list_lesion_sizes()
        baselines = [equal_rule, *(replace(equal_rule, weights=tuple(row)) for row in np.eye(member_count).tolist())]

        def score_case(name: str) -> tuple[list[Scores], list[float]]:
            case = self._read_case(name)
            scores = [case.compute_dice(rule, sizes) for rule in rules]
            return scores, [case.compute_dice(rule).item() for rule in baselines]

        # (case, rule, size) and (case, baseline)
        fitted_dice, baseline_dice = map(np.array, zip(*self.members.map_cases(score_case), strict=True))
        # Ties go to the smallest size.
        size_indices = [
            np.round([average(scores) for scores in fitted_dice[:, index].T], 9).argmax()
            for index, average in enumerate(averagers)
        ]
        by_case = dict(zip(cases, fitted_dice, strict=True))
        held_out = {
            case: by_case[case][index, size_indices[index]] for index, fold in enumerate(folds) for case in fold.val
        }
        return EnsembleFit(
            replace(rules[-1], min_lesion_size=sizes[size_indices[-1]]),
            compare_dice(held_out, dict(zip(cases, baseline_dice[:, 0], strict=True)), self.patients),
            [averagers[-1](scores) for scores in baseline_dice[:, 1:].T],
        )

    def _read_case(self, name: str) -> SparseCase:
        return SparseCase.from_members(self.members, name, self.references[name])

    def _build_averager(self, cases: Sequence[str]) -> Averager:
        """A vectorized mean over the patients of `cases`."""
        groups = group_by_patient(cases, self.patients).values()
        index_by_case = {case: index for index, group in enumerate(groups) for case in group}
        patient_indices = np.array([index_by_case.get(case, -1) for case in self.members.cases])

        def average_scores(scores: Scores) -> float:
            is_included = (patient_indices >= 0) & ~np.isnan(scores)
            indices = patient_indices[is_included]
            case_counts = np.bincount(indices)
            patient_count = max(1, int(np.count_nonzero(case_counts)))
            return float((scores[is_included] / case_counts[indices]).sum() / patient_count)

        return average_scores

    def _sample_voxels(self) -> VoxelSample:
        members = self.members
        values_per_voxel = len(members.predictions) * members.targets.channel_count
        max_voxels = max(MIN_SAMPLED_VOXELS, MAX_SAMPLED_PROBABILITIES // values_per_voxel // len(members.cases))
        samples = members.map_cases(lambda name: VoxelSample.from_case(self._read_case(name), max_voxels, self.seed))
        return VoxelSample.concatenate(samples)

    def _optimize_rule(self, sample: VoxelSample, average: Averager) -> EnsembleRule:
        member_count = len(self.members.predictions)

        def decode_rule(point: list[float]) -> EnsembleRule:
            weights = np.add(point[:member_count], 1e-9)
            rounded = np.round([*weights / weights.sum(), *point[member_count:]], DECIMALS).tolist()
            return EnsembleRule(tuple(rounded[:member_count]), tuple(rounded[member_count:]))

        best_point = maximize_objective(
            lambda point: average(sample.compute_dice(decode_rule(point))),
            [(0.0, 1.0)] * member_count + [THRESHOLD_BOUNDS] * len(self.members.targets.regions),
            sampler=self.sampler,
            trial_count=self.trial_count,
            seed=self.seed,
        )
        return decode_rule(best_point)

    def _list_lesion_sizes(self) -> list[float]:
        exponent = round(math.log2(math.prod(self.members.read_first_mask(self.members.cases[0]).spacing)))
        return [0.0, *(2.0 ** (exponent + step) for step in range(1, LESION_SIZE_COUNT + 1))]
