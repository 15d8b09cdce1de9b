import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from compare import verdict
from steadygpt.studies.results import difference_interval, mean_interval

LOSSES = st.lists(st.integers(1000, 3000).map(lambda n: n / 1000), min_size=2, max_size=12, unique=True)


@given(LOSSES, LOSSES)
def test_intervals_are_scipys(a, b):
    for (centre, half), theirs in [
        (mean_interval(a), stats.ttest_1samp(a, 0)),
        (difference_interval(a, b), stats.ttest_ind(b, a, equal_var=False)),
    ]:
        assert (centre - half, centre + half) == pytest.approx(tuple(theirs.confidence_interval()), abs=1e-4 * half)


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "least"), [(3, 0.025), (8, 0.035)])  # Welch's method is cautious with three
def test_groups_drawn_alike_are_called_different_about_one_time_in_twenty(seeds, least):
    chance, different, covered = random.Random(0), 0, 0
    for _ in range(2000):
        a, b = ([chance.gauss(2, 0.01) for _ in range(seeds)] for _ in "ab")
        mean, half = mean_interval(a)
        different += verdict(*difference_interval(a, b)) != "within noise"
        covered += abs(mean - 2) <= half
    assert least < different / 2000 < 0.065 and 0.935 < covered / 2000 < 0.965
