"""Rules with a tolerated failure rate, aggregated over a run."""

import pytest

from harness.translate.rules.speech import TargetLanguage


@pytest.mark.parametrize(
    ("streams", "failed_count", "is_violation"), [(30, 0, False), (30, 1, True), (5000, 3, False)]
)
def test_entirely_wrong_stream_fails_a_suite_but_not_a_large_load_run(
    streams, failed_count, is_violation
):
    counts = {"trials:overall": 2 * streams, "misses:overall": 2 * failed_count}
    counts |= {"streams": streams, "failed-streams": failed_count}
    assert (TargetLanguage.find_aggregate_violation(counts) is not None) == is_violation
    assert TargetLanguage.has_enough_evidence(counts)
