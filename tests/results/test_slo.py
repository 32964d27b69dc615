import math
import re

import numpy as np
import pytest

from harness.results.profile import Profile
from harness.results.slo import evaluate_percentile_slo
from harness.results.statistics import MISS, Histogram, get_min_sample_count
from harness.support.errors import UsageError
from harness.translate.load import TranslateWorkload

parse_slo = TranslateWorkload.parse_slo


def test_histograms_merge_to_the_histogram_of_all_their_values():
    values = np.random.default_rng(1).lognormal(6, 1.5, 5000) - 50
    merged = Histogram()
    for chunk in np.array_split(values, 7):
        merged.merge(Histogram.from_values(chunk))
    assert merged == Histogram.from_values(values)
    for percent in (1, 50, 95, 99, 100):
        exact = np.percentile(values, percent, method="inverted_cdf")
        assert merged.get_percentile(percent) == pytest.approx(exact, rel=0.002, abs=0.03)


def test_misses_rank_above_every_value():
    summary = Histogram.from_values([100] * 94 + [MISS] * 6).summarise()
    assert (summary.count, summary.missed, summary.max) == (100, 6, 100)
    assert (summary.p50, summary.p95) == (pytest.approx(100, abs=0.3), None)


def test_min_sample_count():
    assert [get_min_sample_count(percent) for percent in (90, 95, 99, 100)] == [44, 90, 459, 1]


@pytest.mark.parametrize(
    ("values", "outcome"),
    [
        ([], "none"),
        ([100] * 89, "none"),
        ([100] * 90, "pass"),
        ([100] * 95 + [2000] * 5, "pass"),
        ([100] * 94 + [2000] * 6, "fail"),
        ([100] * 94 + [math.inf] * 6, "fail"),
        ([2000] * 4, "none"),
        ([2000] * 5, "fail"),  # it would fail even with 85 more samples within the limit
    ],
)
def test_percentile_verdicts(values, outcome):
    slo = parse_slo("commit_latency_ms.p95<=1500")
    assert evaluate_percentile_slo(slo, Histogram.from_values(values)).outcome == outcome


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" commit_latency_ms.p99.9 <= 1500.5", "commit_latency_ms.p99.9<=1500.5"),
        ("end_latency_ms.max<=2000000", "end_latency_ms.max<=2000000"),
        ("word_error_rate<=15%", "word_error_rate<=0.15"),
        ("failed_streams<=0.001%", "failed_streams<=0.00001"),
        ("streams_within_slo>=.95", "streams_within_slo>=0.95"),
    ],
)
def test_an_slo_is_normalised(text, expected):
    assert str(parse_slo(text)) == expected
    assert str(parse_slo(expected)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("commit_latency_ms.p95", "is not an SLO"),
        ("comit_latency_ms.p95<=1", "Did you mean 'commit_latency_ms'"),
        ("commit_latency_ms<=1", "write a percentile"),
        ("commit_latency_ms.p999<=1", "write a percentile"),
        ("commit_latency_ms.p95>=1", "write <="),
        ("word_error_rate.p95<=1", "is a rate"),
        ("word_error_rate<=15", "add '%'"),
    ],
)
def test_an_invalid_slo_is_rejected_with_a_remedy(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_slo(text)


def test_a_given_slo_replaces_only_those_on_its_metric():
    profile = Profile(slos=("commit_latency_ms.p90<=10", "another_protocols_ms.p95<=1"))
    slos = list(map(str, TranslateWorkload.resolve_slos(profile, ["commit_latency_ms.p99<=20"])))
    assert slos == [
        "commit_latency_ms.p99<=20",
        "speech_lag_ms.p95<=12000",
        "unanswered_speech<=0.2",
        "failed_streams<=0.001",
    ]


@pytest.mark.parametrize("text", ["erasure<=150%", "failed_streams<=100%", "streams_within_slo>=1"])
def test_an_slo_round_trips_through_its_string(text):
    assert parse_slo(str(parse_slo(text))) == parse_slo(text)
