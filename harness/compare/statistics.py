"""Extracts the metrics of load results, and tests each change against run-to-run noise."""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from harness.results import comparison
from harness.results.comparison import MetricComparison, Unit
from harness.results.load import CapacityResult, LoadResult
from harness.results.slo import FAILED_STREAMS, WITHIN_SLO
from harness.results.statistics import (
    BATCH_COUNT,
    MIN_DEGREES_OF_FREEDOM,
    MISS,
    Histogram,
    compute_standard_error,
    compute_t_quantile,
    get_min_sample_count,
)

# The probability of reporting a regression for an unchanged build, over all metrics together.
FALSE_POSITIVE_RATE = 0.05
# The prior standard deviation between runs, as a fraction of the value. It is pooled with the
# observed variance, which a few runs can underestimate and one run per group cannot estimate.
ASSUMED_NOISE = 0.05
PRIOR_WEIGHT = 4  # in degrees of freedom

CAPACITY_METRIC = "capacity_streams"
PERCENTILES = (50, 95, 99)
# The absolute minimum effect by unit, because any change is relatively large near zero.
MIN_CHANGE: dict[Unit, float] = {"ms": 20, "share": 0.01, "streams": 1}
_MORE_IS_BETTER = (CAPACITY_METRIC, WITHIN_SLO)


class Exclusion(StrEnum):
    """Why a metric is not tested. The value is the text of `MetricComparison.reason`."""

    INFORMATIONAL = "informational"
    IS_MISS = "the percentile is a miss"
    NOT_IN_EVERY_RUN = "not measured in every run"
    NO_LONGER_MEASURED = "no longer measured"
    UNMAPPED_STATUSES = "the statuses map to no tier"
    SEARCH_LIMIT = "a candidate's search reached its stream limit, below the baseline's capacity"


def compute_noise_margin(
    groups: Sequence[Sequence[float]], scale: float, sampling_error: float, test_count: int
) -> float:
    """Returns the margin of a one-sided t-test, Bonferroni-corrected for `test_count` tests.

    `groups` holds the baseline's and the candidate's values, and `scale` is their magnitude.
    `sampling_error` is the standard error within a run, and a lower bound on that between runs.
    """
    observed_weight = sum(len(group) - 1 for group in groups)
    total_weight = PRIOR_WEIGHT + observed_weight
    sum_of_squares = sum((value - fmean(group)) ** 2 for group in groups for value in group)
    prior_variance = (ASSUMED_NOISE * scale) ** 2 + sampling_error**2
    variance = (PRIOR_WEIGHT * prior_variance + sum_of_squares) / total_weight
    error = math.sqrt(max(variance, sampling_error**2) * sum(1 / len(group) for group in groups))
    confidence = 1 - FALSE_POSITIVE_RATE / test_count
    return error * compute_t_quantile(confidence, total_weight if observed_weight else math.inf)


def estimate_percentile_error(results: Sequence[LoadResult], metric: str, percent: int) -> float:
    """Estimates one run's standard error from variation over time, or 0 with too few windows.

    Samples within a run are correlated, so the binomial error of a rank understates the noise.
    """
    # A tail percentile of the whole run depends on the few batches in which the median peaked.
    # The ratio is that of a normal sample's percentile to its mean, in standard errors.
    fraction, normal = percent / 100, NormalDist()
    ratio = math.sqrt(fraction * (1 - fraction)) / normal.pdf(normal.inv_cdf(fraction))
    return max(
        _compute_batch_error(results, metric, percent),
        _compute_batch_error(results, metric, 50) * ratio,
    )


def _compute_batch_error(results: Sequence[LoadResult], metric: str, percent: int) -> float:
    batches = np.array([_compute_batch_medians(result, metric, percent) for result in results])
    batches = batches[:, np.isfinite(batches).all(axis=0)]
    if batches.shape[1] <= MIN_DEGREES_OF_FREEDOM:
        return 0
    # The runs have the same audio and schedule, so a pattern that they share is not noise.
    residuals = batches - batches.mean(axis=0)
    variance = sum(compute_standard_error(row) ** 2 for row in residuals.tolist())
    return math.sqrt(variance / (len(results) - 1))


def _compute_batch_medians(result: LoadResult, metric: str, percent: int) -> list[float]:
    """The median of the windows' percentiles in each time range, or NaN if there is none."""
    profile = result.profile
    width_s = (profile.duration_s - profile.warmup_s) / BATCH_COUNT
    batches: dict[float, list[float]] = {index: [] for index in range(BATCH_COUNT)}
    for window in result.windows:
        value = getattr(window.metrics.get(metric), f"p{percent}", None)
        if window.state == "measured" and value is not None and width_s > 0:
            batches.get((window.from_s - profile.warmup_s) // width_s, []).append(value)
    return [float(np.median(values)) if values else math.nan for values in batches.values()]


class Estimate(NamedTuple):
    """The value of a metric in one run."""

    unit: Unit
    value: float | None
    error: float = 0.0  # the standard error of sampling
    exclusion: str = ""  # why it cannot be tested
    percentile: tuple[str, int] | None = None  # for a percentile: the metric and the percent


def compare_metrics(
    before: Sequence[LoadResult], after: Sequence[LoadResult], min_effect: float
) -> list[MetricComparison]:
    runs = [dict(_extract_estimates(result, before)) for result in (*before, *after)]
    units = {name: estimate.unit for run in runs for name, estimate in run.items()}
    measures, comparable, newly_missed, split = {}, [], [], len(before)
    for name, unit in units.items():
        absent = Estimate(unit, None, exclusion=Exclusion.NOT_IN_EVERY_RUN)
        estimates = [run.get(name, absent) for run in runs]
        values = [estimate.value for estimate in estimates]
        exclusions = [estimate.exclusion for estimate in estimates]
        measures[name] = measure = MetricComparison(
            name=name,
            unit=unit,
            more_is_better=name in _MORE_IS_BETTER,
            before=values[:split],
            after=values[split:],
            before_mean=_compute_mean(values[:split]),
            after_mean=_compute_mean(values[split:]),
            reason=next(filter(None, exclusions), ""),
        )
        is_baseline_comparable = not any(exclusions[:split])
        if is_baseline_comparable and not any(name in run for run in runs[split:]):
            measure.reason = Exclusion.NO_LONGER_MEASURED
        if is_baseline_comparable and Exclusion.IS_MISS in exclusions[split:]:
            newly_missed.append(measure)
        elif not measure.reason:
            error = math.sqrt(fmean(estimate.error**2 for estimate in estimates))
            if percentile := estimates[0].percentile:
                error = max(error, estimate_percentile_error((*before, *after), *percentile))
            comparable.append((measure, error))
    for measure, sampling_error in comparable:
        _classify_metric_change(measure, sampling_error, min_effect, len(comparable))
    for measure in newly_missed:
        # A miss rate near the percentile's tail probability can cross it by chance.
        if _has_risen_beyond_noise(measures[f"{measure.name.rpartition('.')[0]}.missed"]):
            measure.change, measure.reason = "regressed", ""
    statuses = measures.get(comparison.OTHER_STATUS)
    if statuses and statuses.change in ("regressed", "improved"):
        statuses.change, statuses.reason = "not-judged", Exclusion.UNMAPPED_STATUSES
    return list(measures.values())


def _has_risen_beyond_noise(miss_rate: MetricComparison) -> bool:
    rise = (miss_rate.after_mean or 0) - (miss_rate.before_mean or 0)
    return miss_rate.noise is not None and rise > miss_rate.noise


def _compute_mean(values: Sequence[float | None]) -> float | None:
    present_values = [value for value in values if value is not None]
    return fmean(present_values) if len(present_values) == len(values) else None


def _classify_metric_change(
    measure: MetricComparison, sampling_error: float, min_effect: float, test_count: int
) -> None:
    before = [value for value in measure.before if value is not None]
    after = [value for value in measure.after if value is not None]
    worse_by = (fmean(after) - fmean(before)) * (-1 if measure.more_is_better else 1)
    # From 99% to 90% of streams within the SLOs is ten times as many outside them.
    uses_complement = measure.more_is_better and measure.unit == "share"
    scale = abs(1 - fmean(before) if uses_complement else fmean(before))
    measure.min_effect = max(min_effect * scale, MIN_CHANGE[measure.unit])
    measure.noise = compute_noise_margin((before, after), scale, sampling_error, test_count)
    if abs(worse_by) > max(measure.min_effect, measure.noise):
        measure.change = "regressed" if worse_by > 0 else "improved"
    else:
        measure.change = "unproven" if worse_by > measure.min_effect else "same"


def _extract_estimates(
    result: LoadResult, baseline: Sequence[LoadResult]
) -> Iterator[tuple[str, Estimate]]:
    rates = result.rates
    if isinstance(result, CapacityResult):
        # Latency and failures depend on the level that it reached, which differs between runs.
        # Output quality is compared, since a server can gain capacity by degrading it.
        yield CAPACITY_METRIC, Estimate("streams", result.capacity_streams)
        rates = {name: rates[name] for name in rates if name not in (FAILED_STREAMS, WITHIN_SLO)}
    else:
        yield from _extract_load_estimates(result)
    for name, rate in rates.items():
        if rate.denominator:
            yield name, _estimate_rate(rate.numerator, rate.denominator)
    for name, count, total in comparison.count_tier_shares(result, baseline):
        yield name, _estimate_rate(count, total)


def _extract_load_estimates(result: LoadResult) -> Iterator[tuple[str, Estimate]]:
    for metric, histogram in result.histograms.items():
        if histogram.count:
            for percent in PERCENTILES:
                estimate = _estimate_percentile(metric, histogram, percent)
                yield f"{metric}.p{percent}", estimate._replace(percentile=(metric, percent))
            yield f"{metric}.missed", _estimate_rate(histogram.missed, histogram.count)
    if result.telemetry and (energy := result.telemetry.energy_wh_per_audio_hour):
        yield "energy_wh_per_audio_hour", Estimate("", energy, exclusion=Exclusion.INFORMATIONAL)


def _estimate_percentile(metric: str, histogram: Histogram, percent: int) -> Estimate:
    count, fraction, value = histogram.count, percent / 100, histogram.get_percentile(percent)
    unit: Unit = "ms" if metric.endswith("_ms") else ""
    if value == MISS:
        return Estimate(unit, None, exclusion=Exclusion.IS_MISS)
    if not unit:  # such as a slope, which is near zero on a healthy server
        return Estimate(unit, value, exclusion=Exclusion.INFORMATIONAL)
    if count < (min_count := get_min_sample_count(percent)):
        return Estimate(unit, value, exclusion=f"fewer than {min_count} samples")
    # The rank is binomial, so the values at ±2 standard deviations span 4 standard errors.
    rank_margin = 2 * math.sqrt(count * fraction * (1 - fraction))
    low = histogram.get_value_at_rank(max(math.floor(count * fraction - rank_margin), 1))
    high = histogram.get_value_at_rank(
        min(math.ceil(count * fraction + rank_margin), count - histogram.missed)
    )
    return Estimate(unit, value, (high - low) / 4)


def _estimate_rate(numerator: float, denominator: float) -> Estimate:
    # Additive smoothing by 0.5, so that a rate of 0% or 100% has a nonzero error.
    smoothed = (numerator + 0.5) / (denominator + 1)
    variance = smoothed * (1 - smoothed) if smoothed < 1 else smoothed  # erasure may exceed 1
    return Estimate("share", numerator / denominator, math.sqrt(variance / denominator))
