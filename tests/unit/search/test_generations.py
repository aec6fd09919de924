import pytest

from nnunet_meta.search.budget.generations import fit_population


@pytest.mark.parametrize(
    ("step_count", "published_size", "max_count", "expected"),
    [
        (10**7, (12, 8), None, (12, 96)),
        (10**7, (5, 10), None, (5, 50)),
        (7200, (12, 8), None, (6, 24)),
        (1000, (12, 8), None, (4, 12)),
        (1000, (5, 10), None, (4, 12)),
        (60, (5, 10), None, (4, 2)),
        (-1, (5, 10), None, (4, 1)),
        (10**7, (5, 10), 61, (5, 61)),
    ],
)
def test_population_and_generations_shrink_with_step_count(step_count, published_size, max_count, expected):
    assert fit_population(step_count, *published_size, max_count) == expected
