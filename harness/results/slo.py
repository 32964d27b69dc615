"""Service level objectives: parsing and evaluation."""

import math
import re
from collections.abc import Collection, Iterable

import msgspec

from harness.results.load import Rate, SloResult
from harness.results.statistics import MISS, Histogram, get_min_sample_count
from harness.support.errors import UsageError, format_suggestion

FAILED_STREAMS, WITHIN_SLO = "failed_streams", "streams_within_slo"
_SLO_PATTERN = re.compile(
    r"(?P<metric>\w+)(?:\.(?P<statistic>max|p\d+(?:\.\d+)?))?"
    r"(?P<sign><=|>=)(?P<limit>\d+\.?\d*|\.\d+)(?P<percent>%?)"
)


class Slo(msgspec.Struct, frozen=True):
    metric: str
    percentile: float | None  # None for a rate
    limit: float

    def __str__(self) -> str:
        statistic = "" if self.percentile is None else f".p{self.percentile:g}"
        sign = ">=" if self.metric == WITHIN_SLO else "<="
        limit = f"{self.limit:.12f}".rstrip("0").rstrip(".")
        if self.percentile is None and self.limit >= 1:
            limit = f"{self.limit * 100:g}%"
        return f"{self.metric}{statistic.replace('.p100', '.max')}{sign}{limit}"


def parse_slo(text: str, metrics: Collection[str], rates: Collection[str]) -> Slo:
    match = _SLO_PATTERN.fullmatch("".join(text.split()))
    if match is None:
        raise UsageError(
            f"'{text}' is not an SLO. Write it as 'NAME.p95<=1500' or '{FAILED_STREAMS}<=1%', "
            "in quotes on a command line."
        )
    metric, statistic, limit = match["metric"], match["statistic"], float(match["limit"])
    if metric not in (*metrics, *rates):
        hint = format_suggestion(metric, (*metrics, *rates))
        raise UsageError(f"'{text}': no metric is named {metric}. {hint}")
    if (match["sign"] == ">=") != (metric == WITHIN_SLO):
        raise UsageError(f"'{text}': write {'>=' if metric == WITHIN_SLO else '<='} for {metric}.")
    if metric in rates:
        if statistic:
            raise UsageError(f"'{text}': {metric} is a rate. Write it as '{metric}<=5%'.")
        if not match["percent"] and (limit > 1 or (limit == 1 and metric != WITHIN_SLO)):
            raise UsageError(f"'{text}': a rate must be below 1. For a percentage, add '%'.")
        return Slo(metric, None, limit / 100 if match["percent"] else limit)
    percentile = 100 if statistic == "max" else float((statistic or "p0")[1:])
    if match["percent"] or not 0 < percentile <= 100:
        raise UsageError(f"'{text}': write a percentile and a limit, as in '{metric}.p95<=1500'.")
    return Slo(metric, percentile, limit)


def merge_slos(*layers: Iterable[Slo]) -> list[Slo]:
    """A later layer's SLOs on a metric replace an earlier layer's on that metric."""
    slos: list[Slo] = []
    for layer in map(list, layers):
        replaced_metrics = {slo.metric for slo in layer}
        slos = [*dict.fromkeys(layer), *(slo for slo in slos if slo.metric not in replaced_metrics)]
    return slos


def get_tightest_limit(slos: Iterable[Slo], metric: str) -> float:
    return min((slo.limit for slo in slos if slo.metric == metric), default=math.inf)


def count_allowed_over_limit(samples: int, percentile: float) -> int:
    return math.floor(round(samples * (100 - percentile) / 100, 6))


def evaluate_percentile_slo(slo: Slo, histogram: Histogram) -> SloResult:
    assert slo.percentile is not None
    count, min_count = histogram.count, get_min_sample_count(slo.percentile)
    observed = histogram.get_percentile(slo.percentile)
    result = _make_undecided_result(slo, None if observed == MISS else observed, count)
    # With too few samples, it fails if it would fail with all missing samples within the limit.
    deciding_rank = count - count_allowed_over_limit(max(count, min_count), slo.percentile)
    if deciding_rank > 0 and histogram.get_value_at_rank(deciding_rank) > slo.limit:
        result.outcome = "fail"
        if observed == MISS:
            result.reason = f"{histogram.missed} of {count} samples failed or had no response"
    elif count >= min_count:
        result.outcome = "pass"
    else:
        result.reason = f"only {count} of the {min_count} required samples"
    return result


def evaluate_rate_slo(slo: Slo, rate: Rate | None) -> SloResult:
    if rate is None:
        return msgspec.structs.replace(_make_undecided_result(slo, None, 0), reason="no samples")
    value = rate.numerator / rate.denominator
    result = _make_undecided_result(slo, value, round(rate.denominator))
    is_met = value >= slo.limit if slo.metric == WITHIN_SLO else value <= slo.limit
    result.outcome = "pass" if is_met else "fail"
    return result


def _make_undecided_result(slo: Slo, observed: float | None, samples: int) -> SloResult:
    digits = 6 if slo.percentile is None else 2
    return SloResult(
        slo=str(slo),
        metric=slo.metric,
        percentile=slo.percentile,
        limit=slo.limit,
        outcome="none",
        observed=None if observed is None else round(observed, digits),
        samples=samples,
    )
