"""The interval of a share that an intervention wins back."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from attnprobe_harness.stats.paired import PairedOutcomes


def test_fiellers_interval_ends_where_scipys_t_test_starts_to_reject():
    """It holds each share r for which gain − r × loss may have a mean of 0."""
    random = np.random.default_rng(0)
    loss = random.integers(2, 40, 30)
    gain = random.binomial(loss, random.uniform(0.2, 0.9, 30))
    share = PairedOutcomes(
        {"baseline": loss, "unbiased": 0 * loss, "restore": gain}, np.full(30, 40), 30
    ).share_won_back("restore", "unbiased")
    assert [ttest_1samp(gain - end * loss, 0).pvalue for end in (share.low, share.high)] == pytest.approx(
        [0.05] * 2
    )
