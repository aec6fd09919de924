"""Selects the leader of each round, as a pure function of the trial records. A trial's rung is its round."""

import math
from collections.abc import Sequence
from statistics import stdev

from nnunet_meta.search.trial_log import BASELINE, TrialRecord

DEFAULT_CANDIDATE = BASELINE + 1
STANDARD_ERRORS = 2
# The allowance for differences between seeds, as a fraction of 1 - Dice. Members that share a parent differ less.
SEED_NOISE_FROM_SCRATCH = 0.15
SEED_NOISE_FROM_PARENT = 0.03


def compute_required_lead(challenger: TrialRecord, leader: TrialRecord) -> float:
    """Return the difference in Dice that the choice of patients and the seed can explain."""
    scores = challenger.patient_dice
    differences = [scores[patient] - dice for patient, dice in leader.patient_dice.items() if patient in scores]
    patient_noise = stdev(differences) / math.sqrt(len(differences)) if len(differences) > 1 else math.inf
    seed_noise = SEED_NOISE_FROM_PARENT if leader.key.rung else SEED_NOISE_FROM_SCRATCH
    return STANDARD_ERRORS * patient_noise + seed_noise * (1 - leader.score)


def select_leader(members: Sequence[TrialRecord], incumbent: int) -> TrialRecord:
    """Return the trial of the candidate `incumbent`, unless one of the completed `members` is ahead beyond noise."""
    control = next((member for member in members if member.key.candidate == incumbent), None)
    if control:
        ahead = [member for member in members if member.score - control.score > compute_required_lead(member, control)]
        members = ahead or [control]
    return max(members, key=lambda member: member.score)


def list_leaders(records: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Return one trial per round, up to the first round without a score."""
    leaders: list[TrialRecord] = []
    while members := [record for record in records if record.is_complete and record.key.rung == len(leaders)]:
        leaders.append(select_leader(members, leaders[-1].key.candidate if leaders else DEFAULT_CANDIDATE))
    return leaders


def find_parent(records: Sequence[TrialRecord], round_index: int | None = None) -> TrialRecord | None:
    """Return the trial whose weights a round starts from. The default is the final training, after all rounds."""
    return next(reversed(list_leaders(records)[:round_index]), None)
