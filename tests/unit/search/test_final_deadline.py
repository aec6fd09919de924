import pytest

from nnunet_meta.search.final_deadline import count_remaining_rounds
from nnunet_meta.search.state import Confirmation
from nnunet_meta.search.trial_log import TrialKey


@pytest.mark.parametrize(
    ("candidates", "worker_count", "expected_counts"),
    [
        ([1], 1, [4, 3, 2, 1]),
        ([1], 2, [2, 2, 1, 1]),
        ([0, 1], 1, [8, 7, 6, 5, 4, 3, 2, 1]),
        ([0, 1], 3, [3, 3, 2, 2, 2, 1, 1, 1]),
    ],
)
def test_count_remaining_rounds_is_equal_for_concurrent_trainings(candidates, worker_count, expected_counts):
    confirmation = Confirmation.model_construct(configurations=dict.fromkeys(candidates), folds=[0, 4], seed_count=2)
    keys = [TrialKey(candidate, None, fold, repeat) for repeat in (0, 1) for fold in (0, 4) for candidate in candidates]
    assert [count_remaining_rounds(key, confirmation, worker_count) for key in keys] == expected_counts
