"""Histograms that merge exactly, and confidence margins for correlated time series."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, linear_regression, stdev
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

# A bucket's midpoint is within 0.2% of its values, plus 0.02.
BUCKETS_PER_E, LINEAR_BELOW = 256, 10.0
CONFIDENCE = 0.99
MISS = math.inf  # the value of a sample whose response was not received

BATCH_COUNT = 8
MIN_DEGREES_OF_FREEDOM = 3
# One-sided. It is this high because adjacent batches remain slightly correlated.
TREND_CONFIDENCE = 0.999


def get_min_sample_count(percent: float) -> int:
    """With this many samples, all within a limit, so is the percentile at `CONFIDENCE`."""
    return 1 if percent >= 100 else math.ceil(math.log(1 - CONFIDENCE) / math.log(percent / 100))


class PercentileSummary(msgspec.Struct):
    """A percentile is None if there are no samples, or if it falls among the misses."""

    count: int = 0  # misses included
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None  # excluding misses
    missed: int = 0


class Histogram(msgspec.Struct):
    """Misses rank above every value, so that losing slow samples cannot improve a percentile."""

    buckets: dict[int, int] = {}
    missed: int = 0
    max: float | None = None

    @classmethod
    def from_values(cls, values: ArrayLike) -> Self:
        histogram = cls()
        histogram.add(np.asarray(values, np.float64))
        return histogram

    @property
    def count(self) -> int:
        return sum(self.buckets.values()) + self.missed

    def add(self, values: NDArray[np.float64]) -> None:
        measured = values[np.isfinite(values)]
        self.missed += len(values) - len(measured)
        if len(measured):
            scaled = np.copysign(np.log1p(np.abs(measured) / LINEAR_BELOW), measured)
            keys, counts = np.unique(np.rint(scaled * BUCKETS_PER_E), return_counts=True)
            buckets = dict(zip(keys.astype(int).tolist(), counts.tolist(), strict=True))
            self.merge(Histogram(buckets, 0, float(measured.max())))

    def merge(self, other: Histogram) -> None:
        buckets = self.buckets
        for key, count in other.buckets.items():
            buckets[key] = buckets.get(key, 0) + count
        self.missed += other.missed
        if other.max is not None and (self.max is None or other.max > self.max):
            self.max = other.max

    def get_percentile(self, percent: float) -> float | None:
        """Uses the nearest rank. Returns None if empty, and MISS if the rank is a miss."""
        if not (count := self.count):
            return None
        return self.get_value_at_rank(max(math.ceil(round(count * percent / 100, 6)), 1))

    def get_value_at_rank(self, rank: int) -> float:
        """`rank` 1 is the smallest value."""
        if self.max is None or rank > self.count - self.missed:
            return MISS
        if rank == self.count - self.missed:
            return self.max
        for key in sorted(self.buckets):
            if (rank := rank - self.buckets[key]) <= 0:
                break
        return min(
            math.copysign(math.expm1(abs(key) / BUCKETS_PER_E), key) * LINEAR_BELOW, self.max
        )

    def summarise(self) -> PercentileSummary:
        values = (*map(self.get_percentile, (50, 95, 99)), self.max)
        p50, p95, p99, maximum = (None if v in (None, MISS) else round(v or 0, 2) for v in values)
        return PercentileSummary(self.count, p50, p95, p99, maximum, self.missed)


# Confidence margins for time series whose consecutive samples are correlated. The functions take
# one value for each batch (a contiguous time range) of a run. Batch values are nearly independent
# where single samples are not, so their spread measures the run's own noise.
class Estimate(NamedTuple):
    value: float
    margin: float  # an absolute `value` up to this is consistent with noise

    def is_increase(self, min_effect: float) -> bool:
        return self.value > max(self.margin, min_effect)


def estimate_slope(times: Sequence[float], values: Sequence[float]) -> Estimate | None:
    """Least-squares slope of `values` per unit of `times`, or None with too few batches."""
    freedom = len(values) - 2
    if freedom < MIN_DEGREES_OF_FREEDOM:
        return None
    mean_time = fmean(times)
    offsets = [time - mean_time for time in times]
    slope, intercept = linear_regression(offsets, values)
    residuals = (y - intercept - slope * x for x, y in zip(offsets, values, strict=True))
    variance = sum(residual**2 for residual in residuals) / freedom
    error = math.sqrt(variance / math.sumprod(offsets, offsets))
    return Estimate(slope, error * compute_t_quantile(TREND_CONFIDENCE, freedom))


def estimate_mean(values: Sequence[float]) -> Estimate | None:
    """Mean of `values`, or None with too few batches."""
    freedom = len(values) - 1
    if freedom < MIN_DEGREES_OF_FREEDOM:
        return None
    error = compute_standard_error(values)
    return Estimate(fmean(values), error * compute_t_quantile(TREND_CONFIDENCE, freedom))


def estimate_shift(reference: Sequence[float], value: float) -> Estimate | None:
    """`value` minus the mean of `reference`, with the margin of a prediction interval."""
    if (mean := estimate_mean(reference)) is None:
        return None
    return Estimate(value - mean.value, mean.margin * math.sqrt(len(reference) + 1))


def compute_standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values))


def compute_t_quantile(probability: float, freedom: float) -> float:
    """Fisher's expansion about the normal quantile: within 1% from 5 degrees of freedom."""
    z = NormalDist().inv_cdf(probability)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
