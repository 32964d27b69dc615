"""Decides from a run's timing measurements whether a hedge is mistimed or the machine is noisy.

Each tier's trials undergo two tests. A consistent error fails at any size beyond the tolerance. An
intermittent error must also exceed the measured noise, and is decided by Wald's sequential
probability ratio test.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from harness.translate.translator_mock.control_api import TIER_NAMES, TierName

MIN_CONSISTENT_FAILURE_RATE = 0.7

NOISE_FACTOR = 2
# Sentence latency also varies with work after the hedge, which must not hide a gross error.
MAX_NOISE_S = 0.35
MIN_OUTLIER_INTERVAL_S = 0.25  # one stall of the server can cause all outliers in this interval

# The hypotheses of the sequential test: the rate of outliers from noise, and from a fault.
NOISE_OUTLIER_RATE, FAULT_OUTLIER_RATE = 0.01, 0.25
OUTLIER_LOG_RATIO = math.log(FAULT_OUTLIER_RATE / NOISE_OUTLIER_RATE)
INLIER_LOG_RATIO = math.log((1 - FAULT_OUTLIER_RATE) / (1 - NOISE_OUTLIER_RATE))
FAIL_LOG_RATIO, PASS_LOG_RATIO = math.log(10_000), -math.log(100)


class Trial(msgspec.Struct, frozen=True, array_like=True):
    """One measurement of one tier in one hedge test. Times are in seconds."""

    tier: TierName
    at: float  # of the measured event, on the run's clock
    excess_s: float  # past the rule's limit; 0 if within it
    timing_error_s: float = 0.0  # the mock's own delay
    sentence_latency_s: float | None = None  # from the first result to the sentence
    is_first_on_stream: bool = False

    @property
    def is_failure(self) -> bool:
        return self.excess_s > self.timing_error_s

    @property
    def is_success(self) -> bool:
        return self.excess_s <= 0


def list_sentence_latencies(trials: Sequence[Trial]) -> list[float]:
    return [trial.sentence_latency_s for trial in trials if trial.sentence_latency_s is not None]


def compute_p90(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=10, method="inclusive")[-1]


def estimate_noise_s(trials: Sequence[Trial]) -> float:
    """Return the delay that the server can add to any event, from the spread of its latency.

    No hedge timer runs between a result and its sentence, so a mistimed hedge does not raise this.
    """
    latencies = list_sentence_latencies(trials)
    if len(latencies) < 2:
        return MAX_NOISE_S
    return min(NOISE_FACTOR * (compute_p90(latencies) - min(latencies)), MAX_NOISE_S)


@dataclass(frozen=True)
class TierSample:
    """One rule's trials of one tier."""

    tier: TierName | None  # None if the trials concern all tiers
    trials: Sequence[Trial]
    noise_s: float
    min_failures: int  # for a consistent error

    def is_outlier(self, trial: Trial) -> bool:
        return trial.excess_s > trial.timing_error_s + self.noise_s

    @cached_property
    def outlier_count(self) -> int:
        """The number of outliers that are independent of each other."""
        outlier_count, previous_at = 0, -math.inf
        for at in sorted(trial.at for trial in self.trials if self.is_outlier(trial)):
            if at - previous_at >= MIN_OUTLIER_INTERVAL_S:
                outlier_count, previous_at = outlier_count + 1, at
        return outlier_count

    @cached_property
    def log_ratio(self) -> float:
        """The log likelihood ratio of FAULT_OUTLIER_RATE to NOISE_OUTLIER_RATE."""
        inlier_count = sum(trial.excess_s <= self.noise_s for trial in self.trials)
        return self.outlier_count * OUTLIER_LOG_RATIO + inlier_count * INLIER_LOG_RATIO

    def describe_violation(self) -> str | None:
        prefix = f"violated for the {self.tier} tier in" if self.tier else "violated in"
        first_trials = [trial for trial in self.trials if trial.is_first_on_stream]
        later_trials = [trial for trial in self.trials if not trial.is_first_on_stream]
        for name, trials, min_rate in (
            ("hedge tests", self.trials, MIN_CONSISTENT_FAILURE_RATE),
            ("tests of a stream's first sentence", first_trials, 1),
            ("tests of a stream's later sentences", later_trials, 1),
        ):
            failure_count, trial_count = _count_failures(trials)
            if failure_count >= max(self.min_failures, trial_count * min_rate):
                return f"{prefix} {failure_count} of {trial_count} {name}"
        if self.log_ratio >= FAIL_LOG_RATIO:
            return (
                f"{prefix} {sum(map(self.is_outlier, self.trials))} of {len(self.trials)} hedge "
                f"tests, by more than the measured noise of {self.noise_s * 1000:.0f} ms"
            )
        return None

    @property
    def is_failure_likely(self) -> bool:
        """Whether the trials favour a fault, even if they are too few to show a violation."""
        failure_count, trial_count = _count_failures(self.trials)
        is_consistent = failure_count >= max(1, trial_count * MIN_CONSISTENT_FAILURE_RATE)
        return is_consistent or self.log_ratio > 0

    @property
    def needs_more_trials(self) -> bool:
        return self.is_failure_likely or (
            self.outlier_count > 0 and self.log_ratio > PASS_LOG_RATIO
        )


def _count_failures(trials: Sequence[Trial]) -> tuple[int, int]:
    """Return the failure and trial counts, without the trials that the mock's delay explains."""
    failure_count = sum(trial.is_failure for trial in trials)
    return failure_count, failure_count + sum(trial.is_success for trial in trials)


def iter_tier_samples(trials: Sequence[Trial], min_failures: int) -> Iterator[TierSample]:
    noise_s = estimate_noise_s(trials)
    for tier in TIER_NAMES:
        if tier_trials := [trial for trial in trials if trial.tier == tier]:
            yield TierSample(tier, tier_trials, noise_s, min_failures)
