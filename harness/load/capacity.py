"""The capacity search: selects each stream count, runs a load stage at it, and evaluates it."""

import asyncio
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import msgspec
import numpy as np

from harness.load.aggregator import LoadStageState
from harness.load.result_builder import format_load_summary
from harness.load.runner import LoadRunner, capture_problems
from harness.load.schedule import estimate_max_audio_s
from harness.protocol.metrics import FAILURES, LAG_SLOPE_METRIC
from harness.results.common import Verdict, format_count
from harness.results.load import CapacityLevel, CapacityResult, LoadResult, SloResult
from harness.results.profile import MAX_LEAD_IN_RATIO, Profile
from harness.results.slo import FAILED_STREAMS, evaluate_percentile_slo
from harness.results.statistics import (
    BATCH_COUNT,
    MISS,
    estimate_mean,
    estimate_shift,
    estimate_slope,
    get_min_sample_count,
)
from harness.support.errors import SetupError

logger = logging.getLogger(__name__)

SEARCH_PRECISION = 0.04
MIN_EFFECT_SHARE = 0.1  # of the median latency or of its SLO limit, whichever is larger
# The slopes of streams that close this far apart, as a share of `stream_s`, are nearly independent.
SLOPE_BATCH_SHARE = 1 / 3
TREND_INTERVAL_COUNT = 3
RECOVERY_ATTEMPTS, RECOVERY_RETRY_DELAY_S = 10, 3
SEARCH_UNFINISHED = "This is a checkpoint: the search had not finished."


def choose_next_level(
    levels: Sequence[CapacityLevel], initial_streams: int, max_streams: int
) -> tuple[int, bool] | None:
    """Returns the next stream count and whether it is a confirmation, or None at the end."""
    if not levels:
        return min(initial_streams, max_streams), False
    if levels[-1].outcome == "none":
        return None
    failing = find_lowest_failing_level(levels) or math.inf
    passed = [level for level in levels if level.outcome == "pass" and level.streams < failing]
    # After a failed confirmation, short levels are known to overestimate the capacity.
    failed_confirmation_count = sum(
        level.confirming and level.outcome == "fail" for level in levels
    )
    confirmed = max((level.streams for level in passed if level.confirming), default=0)
    passing = (
        confirmed
        if failed_confirmation_count
        else max((level.streams for level in passed), default=0)
    )
    if passing == max_streams or failing - passing <= max(1, passing * SEARCH_PRECISION):
        return None if passing == confirmed else (passing, True)
    if failing == math.inf:
        return min(passing * 2, max_streams), False
    if failed_confirmation_count and not confirmed:
        return max(
            min(int(failing * 0.9 ** (2 ** (failed_confirmation_count - 1))), int(failing) - 1), 1
        ), True
    return (passing + int(failing)) // 2, bool(failed_confirmation_count)


def find_lowest_failing_level(levels: Sequence[CapacityLevel]) -> int | None:
    return min((level.streams for level in levels if level.outcome == "fail"), default=None)


def get_capacity(levels: Sequence[CapacityLevel]) -> int:
    return max(
        (level.streams for level in levels if level.confirming and level.outcome == "pass"),
        default=0,
    )


def build_level_profile(
    profile: Profile, streams: int, short_s: float | None, required_stream_s: float
) -> Profile:
    """Without `short_s`, the level is a confirmation that measures `required_stream_s`."""
    seconds = short_s or profile.stream_s
    rise_s = min(profile.rise_s, seconds * MAX_LEAD_IN_RATIO)
    if short_s is None:
        seconds = max(seconds, math.ceil(required_stream_s / streams)) + rise_s
    return profile.with_changes(
        shape="steady", streams=streams, duration_s=seconds, rise_s=rise_s, warmup_s=rise_s
    )


def detect_growth(state: LoadStageState) -> Iterator[str]:
    """Describes each kind of growth that the primary metric shows."""
    profile, metric = state.profile, state.workload.primary_metric
    times, medians = _compute_batch_medians(state, metric, BATCH_COUNT)
    if not medians:
        return
    min_effect_ms = MIN_EFFECT_SHARE * max(medians[0], state.limit_ms)
    duration_s = profile.duration_s - profile.warmup_s

    slope = estimate_slope(times, medians)
    # A line fits a step or a late rise badly, so the last quarter is also tested on its own.
    shift = estimate_shift(medians[: len(medians) // 2], fmean(medians[-BATCH_COUNT // 4 :]))
    if (slope and slope.is_increase(min_effect_ms / duration_s)) or (
        shift and shift.is_increase(min_effect_ms)
    ):
        first, last = medians[0], medians[-1]
        yield f"unstable windows: the median {metric} rose from {first:.0f} to {last:.0f} ms"

    # Lag that grows with a stream's age averages out over time once streams are replaced.
    # Concurrent streams share the server's noise, so each batch of closing streams is one sample.
    batch_count = math.ceil(duration_s / (profile.stream_s * SLOPE_BATCH_SHARE))
    _, slopes = _compute_batch_medians(state, LAG_SLOPE_METRIC, min(batch_count, 2 * BATCH_COUNT))
    stream_slope = estimate_mean(slopes)
    if stream_slope and stream_slope.is_increase(min_effect_ms * 60 / profile.stream_s):
        yield f"growing lag: {stream_slope.value:.0f} ms per minute in the median stream"


def _compute_batch_medians(
    state: LoadStageState, metric: str, batch_count: int
) -> tuple[list[float], list[float]]:
    """The midpoints and medians of equal time ranges. A range with no median is omitted."""
    profile = state.profile
    edges = np.linspace(profile.warmup_s, profile.duration_s, batch_count + 1).tolist()
    times, medians = [], []
    for start, end in itertools.pairwise(edges):
        # The last range includes the drain, in which the remaining streams close.
        totals = state.aggregator.sum_measured_windows(start, end if end < edges[-1] else math.inf)
        median = totals.histograms[metric].get_percentile(50)
        if median is not None and median != MISS:
            times.append((start + end) / 2)
            medians.append(median)
    return times, medians


def evaluate_level(
    state: LoadStageState, result: LoadResult, confirming: bool, is_complete: bool
) -> CapacityLevel:
    """A short level only directs the search, so its percentiles count at any sample count.

    `is_complete` is False if something stopped the level early.
    """
    slos = [
        slo
        for slo in result.slos
        if slo.outcome == "fail" or _is_probably_violated(slo, confirming)
    ]
    violations = [
        (_find_violation_time_s(state, result, slo), _describe_slo(slo, result)) for slo in slos
    ]
    for rule in result.rules:
        if rule.outcome == "fail":
            at_s = state.aggregator.first_violations_s.get(rule.id, math.inf)
            violations.append((at_s, f"the rule {rule.id}"))
    is_on_schedule = result.generator.is_on_schedule
    if is_on_schedule and result.collapsed_at_s is not None:
        violations.append((math.inf, "collapse"))
    if is_on_schedule and is_complete and confirming and not violations:
        violations += [(math.inf, trend) for trend in _find_trends(state)]
    outcome: Verdict = "fail" if violations and is_on_schedule else "none"
    if is_complete and is_on_schedule and not violations:
        is_usable = not confirming and result.primary_metric in result.metrics
        outcome = "pass" if is_usable or result.verdict == "pass" else "none"
    return CapacityLevel(
        streams=state.profile.streams,
        confirming=confirming,
        seconds=round(state.aggregator.until_s, 1),
        outcome=outcome,
        broke=[text for _, text in sorted(violations, key=lambda entry: entry[0])],
        failed_streams=result.streams.failed,
        metrics=result.metrics,
        telemetry=result.telemetry,
    )


def _is_probably_violated(slo: SloResult, confirming: bool) -> bool:
    is_over_limit = slo.observed is None or slo.observed > slo.limit
    return not confirming and slo.outcome == "none" and bool(slo.samples) and is_over_limit


def _describe_slo(slo: SloResult, result: LoadResult) -> str:
    observed = "misses" if slo.observed is None else f"{slo.observed:g}"
    if slo.metric == FAILED_STREAMS and (failures := result.counts.get(FAILURES)):
        observed += f", most often {max(failures, key=failures.__getitem__)}"
    return f"{slo.slo} ({observed})"


def _find_violation_time_s(state: LoadStageState, result: LoadResult, slo: SloResult) -> float:
    """A failed stream is a miss for every SLO, so it sorts first among simultaneous violations."""
    for window in result.windows:
        if slo.metric == FAILED_STREAMS and window.streams.failed:
            return window.from_s - 2 * (window.until_s - window.from_s)
        if window.state == "measured" and slo.percentile is not None:
            totals = state.aggregator.sum_measured_windows(window.from_s, window.until_s)
            value = totals.histograms[slo.metric].get_percentile(slo.percentile)
            if value is not None and value > slo.limit:
                return window.from_s
    return math.inf


def _find_trends(state: LoadStageState) -> Iterator[str]:
    profile = state.profile
    width = (profile.duration_s - profile.warmup_s) / TREND_INTERVAL_COUNT
    starts = [profile.warmup_s + index * width for index in range(TREND_INTERVAL_COUNT)]
    intervals = [state.aggregator.sum_measured_windows(start, start + width) for start in starts]
    for slo in state.slos:
        thirds = (
            evaluate_percentile_slo(slo, stretch.histograms[slo.metric]) for stretch in intervals
        )
        if slo.percentile is not None and any(third.outcome == "fail" for third in thirds):
            yield f"{slo} in one third of the level"
    yield from detect_growth(state)


@dataclass(frozen=True)
class CapacitySearchConfig:
    initial_streams: int
    max_streams: int
    level_s: float


class CapacitySearch:
    """Cancelling `run` ends the search, and returns the levels so far."""

    def __init__(self, runner: LoadRunner, config: CapacitySearchConfig) -> None:
        self._runner = runner
        self._config = config
        self._levels: list[CapacityLevel] = []
        self._confirmed_result: LoadResult | None = None
        workload = runner.session.protocol.get_workload_type()
        slos = workload.resolve_slos(runner.options.profile)
        sample_count = max((get_min_sample_count(slo.percentile or 100) for slo in slos), default=1)
        self._required_stream_s = sample_count * workload.primary_metric_interval_s

    async def run(self) -> CapacityResult:
        problems: list[str] = []
        async with capture_problems(problems), self._runner.start_workers():
            while next_level := choose_next_level(
                self._levels, self._config.initial_streams, self._config.max_streams
            ):
                if self._levels:
                    await self._wait_for_recovery()
                await self._run_level(*next_level)
                self._runner.options.on_checkpoint(self._build_result([SEARCH_UNFINISHED]))
        return self._build_result(problems)

    async def _run_level(self, streams: int, confirming: bool) -> None:
        runner, options = self._runner, self._runner.options
        short_s = None if confirming else self._config.level_s
        profile = build_level_profile(options.profile, streams, short_s, self._required_stream_s)
        if runner.audio_s + estimate_max_audio_s(profile) > options.max_audio_s:
            raise SetupError(f"A level of {streams} streams would exceed --max-audio-hours.")
        coordinator = await runner.run_stage(profile, level_number=len(self._levels) + 1)
        result = runner.build_result()
        is_complete = not (coordinator.problems or coordinator.state.aggregator.problems)
        level = evaluate_level(coordinator.state, result, confirming, is_complete)
        self._levels.append(level)
        logger.debug("Level of %d streams: %s", streams, level.outcome)
        options.on_level(level)
        if confirming and level.outcome == "pass":
            self._confirmed_result = result
        if not is_complete or level.outcome == "none":
            raise SetupError(" ".join(result.problems))

    async def _wait_for_recovery(self) -> None:
        """After a failed level the target may have a backlog. Waits until it serves one stream."""
        if self._levels[-1].outcome == "pass":
            return
        for remaining_attempts in reversed(range(RECOVERY_ATTEMPTS)):
            try:
                await self._runner.session.open()
                return
            except SetupError as error:
                if not remaining_attempts:
                    streams = self._levels[-1].streams
                    raise SetupError(
                        f"The target did not recover from {streams} streams: {error}"
                    ) from None
                await asyncio.sleep(RECOVERY_RETRY_DELAY_S)

    def _build_result(self, problems: list[str]) -> CapacityResult:
        runner, levels = self._runner, self._levels
        latest, failing = runner.build_result(), find_lowest_failing_level(levels)
        result = CapacityResult(
            **msgspec.structs.asdict(self._confirmed_result or latest),
            capacity_streams=None if problems else get_capacity(levels),
            failing_streams=failing,
            broke_first=next(
                (level.broke for level in levels if level.broke and level.streams == failing), []
            ),
            levels=levels,
            total_audio_seconds=round(runner.audio_s, 2),
        )
        result.command, result.seconds, result.problems = "capacity", latest.seconds, problems
        result.verdict = "none" if problems else "pass" if result.capacity_streams else "fail"
        if not get_capacity(levels) and any(rule.outcome == "fail" for rule in result.rules):
            result.verdict = "fail"  # a proven violation stands, even if the search ended early
        qualifier = "" if failing else "at least "
        scope = f"capacity {qualifier}{format_count(get_capacity(levels), 'stream')}"
        result.summary = format_load_summary(result, "capacity unknown" if problems else scope)
        return result
