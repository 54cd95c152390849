"""The order of an epoch's rows."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from nnx.data.batches import shuffled


@pytest.mark.parametrize("rows", [[], [0], range(5000), [3, 2**31 - 1, 7], [2**40, 5, 2**31]])
def test_a_shuffle_keeps_every_row(rows):
    rows = np.array(rows, np.int64 if max(rows, default=0) >= 2**31 else np.int32)
    np.testing.assert_array_equal(np.sort(shuffled(rows, [0])), np.sort(rows), strict=True)


def test_every_order_is_equally_likely():
    counts = Counter(tuple(shuffled(np.arange(4), [0, epoch])) for epoch in range(2400))
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 0.01
