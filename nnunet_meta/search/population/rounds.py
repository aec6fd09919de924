"""The search's share of a budget, and its division into rounds."""

import math

from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import StrictModel

# The share is 0 while the budget affords the smallest network fewer steps, and grows with each doubling.
MIN_STEPS_FOR_SEARCH = 8000
SHARE_PER_DOUBLING = 0.2
MAX_SHARE = 0.25
# Rankings after fewer steps are noise.
MIN_ROUND_STEPS = 150
MIN_CHALLENGERS = 4
MAX_CHALLENGERS = 48
# A challenger's steps over the number of challengers, so that both grow with the square root of the search's steps.
STEPS_TO_CHALLENGERS_RATIO = 36
RACE_FRACTION = 1 / 3
MAX_CONTESTED_ROUNDS = 6
# The rounds end where the fast recipe's cool-down starts.
LAST_ROUND_END = 0.5


class Round(StrictModel):
    end_epoch: int
    member_count: int
    """The leader and its challengers."""


class PopulationPlan(StrictModel):
    configuration: JsonDict
    """The fast recipe, at the length of the whole training."""
    rounds: list[Round]
    has_race: bool
    """Whether the members of the first round differ in structure. Those of all others differ in `PHASE_KEYS`."""
    epoch_count: int
    extra_folds: list[int] = []
    """Folds that train beside the requested ones, as the budget exceeds a training of full length."""

    def get_epochs(self, round_index: int) -> range:
        return range(self.rounds[round_index - 1].end_epoch if round_index else 0, self.rounds[round_index].end_epoch)


def compute_search_share(smallest_network_steps: float) -> float:
    """Return the fraction of the training time that goes to challengers."""
    doublings = math.log2(max(1, smallest_network_steps / MIN_STEPS_FOR_SEARCH))
    return min(MAX_SHARE, SHARE_PER_DOUBLING * doublings)


def count_challengers(search_steps: float) -> int:
    """Count those that one worker trains, or return 0 if `search_steps` is too few for a search."""
    if search_steps < MIN_CHALLENGERS * MIN_ROUND_STEPS:
        return 0
    count = round(math.sqrt(search_steps / STEPS_TO_CHALLENGERS_RATIO))
    return max(MIN_CHALLENGERS, min(count, MAX_CHALLENGERS, int(search_steps / MIN_ROUND_STEPS)))


def plan_rounds(
    epoch_count: int, round_epochs: int, race_challengers: int, challengers: int, worker_count: int
) -> list[Round]:
    """Divide one worker's `challengers` among rounds of `round_epochs`. Further workers add members to every round.

    The contested rounds are spaced geometrically, as an early correction gains the most. Between them, one worker
    trains only the leader.
    """
    rounds = [Round(end_epoch=round_epochs, member_count=(1 + race_challengers) * worker_count)][: race_challengers > 0]
    slot_count = max(1 + len(rounds), int(LAST_ROUND_END * epoch_count / round_epochs))
    contested_count = min(math.ceil(challengers / 2), MAX_CONTESTED_ROUNDS, slot_count - len(rounds))
    slot = len(rounds)
    for index in range(contested_count):
        spaced_slot = round(slot_count ** (index / max(2, contested_count - 1))) - 1
        if (spaced_slot := min(spaced_slot, slot_count - contested_count + index)) > slot:
            rounds.append(Round(end_epoch=(slot := spaced_slot) * round_epochs, member_count=worker_count))
        turn_count = 1 + len(range(index, challengers, contested_count))
        rounds.append(Round(end_epoch=(slot := slot + 1) * round_epochs, member_count=turn_count * worker_count))
    return rounds
