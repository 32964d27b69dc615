"""Aggregates the workers' reports of one load stage in bounded memory. It reads no clock."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from harness.core.evaluation import EvaluationTotals
from harness.core.trace import get_load_trace_path, write_encoded_trace
from harness.load.ipc import WorkerSetup
from harness.protocol.base import Protocol
from harness.protocol.metrics import (
    START_METRICS,
    UNANSWERED,
    ResourceUsage,
    Samples,
    SpeechLoss,
    StreamLosses,
    WorkerReport,
    accumulate_rate,
    increment_count,
)
from harness.results.load import Rate, StreamCounts, Window
from harness.results.profile import Profile
from harness.results.slo import WITHIN_SLO, get_tightest_limit
from harness.results.statistics import MISS, Histogram, PercentileSummary

MAX_LOSSES_PER_SPAN = 16  # later ones are counted as repeats of the last, to bound memory
MIN_SPEECH_S = 1.0  # a shorter span may be a cough or a filler word

GROUP_FIELDS = 5  # of each row of `Samples.groups`
MAX_WINDOWS = 120
SEND_LATENESS_METRIC = "send_lateness_ms"
AGE_EDGES_S = (0, 10, 30, 60, 120, 300, 600, 1800, 3600)
Histograms = defaultdict[str, Histogram]
_create_histograms = partial(Histograms, Histogram)

COLLAPSE_RATIO = 0.5  # of the primary metric's samples: over the SLO limit, or missed
COLLAPSE_STEPS = 6  # intervals in `collapse_s`

ADD_WORKERS_HINT = (
    "Add workers: --workers N for this machine's cores, or --expect-workers N with "
    "`hibiki-harness worker` on other machines."
)


@dataclass(slots=True)
class PendingLoss:
    loss: SpeechLoss
    stream: StreamLosses
    count: int = 1


class SpeechLossTracker:
    """Decides, over all streams and workers, whether audio that got no sentence was speech.

    A VAD cannot distinguish speech from music. A span is speech once any stream gets a sentence
    for it, and each stream that got none then has a miss.
    """

    def __init__(self) -> None:
        self._answered_span_ids: set[int] = set()
        self._pending: dict[int, list[PendingLoss]] = {}

    def confirm_losses(
        self, answered_span_ids: Iterable[int], streams: Iterable[StreamLosses]
    ) -> Iterator[PendingLoss]:
        """Adds one report's evidence, and yields the losses that are now known to be speech."""
        for span_id in answered_span_ids:
            self._answered_span_ids.add(span_id)
            yield from self._pending.pop(span_id, ())
        for stream in streams:
            losses, stream.losses = stream.losses, []
            for loss in losses:
                if loss.span_id in self._answered_span_ids:
                    yield PendingLoss(loss, stream)
                elif (
                    len(pending_losses := self._pending.setdefault(loss.span_id, []))
                    < MAX_LOSSES_PER_SPAN
                ):
                    pending_losses.append(PendingLoss(loss, stream))
                else:
                    pending_losses[-1].count += 1

    def list_undetermined_losses(self) -> list[SpeechLoss]:
        """Spans that were sent only once, so that no other stream shows what they are."""
        losses = (
            pending_losses[0].loss
            for pending_losses in self._pending.values()
            if len(pending_losses) == 1
        )
        return [loss for loss in losses if loss.duration_s >= MIN_SPEECH_S]

    def sum_pending_losses_s(self) -> float:
        """Over all streams, the audio of the spans for which no stream got a sentence."""
        losses = (
            pending for pending_losses in self._pending.values() for pending in pending_losses
        )
        return sum(pending.loss.duration_s * pending.count for pending in losses)

    def sum_unanswered_spans_s(self) -> float:
        """The distinct audio for which no stream got a sentence."""
        return sum(pending_losses[0].loss.duration_s for pending_losses in self._pending.values())


@dataclass
class WindowTotals:
    """Of one window, or of several."""

    histograms: Histograms = field(default_factory=_create_histograms)
    rates: dict[str, tuple[float, float]] = field(default_factory=dict)
    streams: StreamCounts = field(default_factory=StreamCounts)
    stream_s: float = 0

    @classmethod
    def sum_all(cls, parts: Iterable[WindowTotals]) -> WindowTotals:
        total = cls()
        for part in parts:
            for name, histogram in part.histograms.items():
                total.histograms[name].merge(histogram)
            total.add_counts(part.rates, part.streams)
            total.stream_s += part.stream_s
        return total

    def add_counts(self, rates: Mapping[str, tuple[float, float]], streams: StreamCounts) -> None:
        for name, (numerator, denominator) in rates.items():
            accumulate_rate(self.rates, name, numerator, denominator)
        pairs = zip(*map(msgspec.structs.astuple, (self.streams, streams)), strict=True)
        self.streams = StreamCounts(*map(sum, pairs))

    def compute_rates(self) -> dict[str, Rate]:
        return {
            name: Rate(
                round(numerator / denominator, 6), round(numerator, 3), round(denominator, 3)
            )
            for name, (numerator, denominator) in self.rates.items()
            if denominator
        }


def summarise_histograms(histograms: Mapping[str, Histogram]) -> dict[str, PercentileSummary]:
    return {
        name: histogram.summarise() for name, histogram in histograms.items() if histogram.count
    }


def decode_values(series: Samples | None) -> NDArray[np.float64]:
    return np.frombuffer(series.values if series else b"", np.float32).astype(np.float64)


class MetricsAggregator:
    """Windows count from the end of the warm-up, and double in width when there are too many."""

    def __init__(self, warmup_s: float) -> None:
        self.warmup_s = warmup_s
        self.until_s = 0.0
        self.totals = WindowTotals()  # rates and stream counts only; includes the warm-up
        self.counts: dict[str, dict[str, int]] = {}
        self.rule_totals = EvaluationTotals()
        self.first_violations_s: dict[str, float] = {}  # by rule id, at the time of the report
        self.usage = ResourceUsage()
        self.cpu_s_by_worker: defaultdict[str, float] = defaultdict(float)
        self.audio_s = self.longest_pause_s = 0.0
        self.memory_bytes = 0
        self.problems: list[str] = []
        self.is_overloaded = False
        self.invalid_intervals: list[tuple[float, float]] = []
        self.by_backend: defaultdict[str, Histograms] = defaultdict(_create_histograms)
        self._by_age: defaultdict[int, Histograms] = defaultdict(_create_histograms)
        self._windows: defaultdict[int, WindowTotals] = defaultdict(WindowTotals)
        self._width_s = 1.0
        self.speech_losses = SpeechLossTracker()

    def add_report(self, worker: str, report: WorkerReport) -> None:
        self.until_s = max(self.until_s, report.until_s)
        while self._get_window_index(self.until_s) - self._get_window_index(0) >= MAX_WINDOWS:
            self._merge_windows()
        for name, series in report.series.items():
            self._add_series(name, series, report.backends)
        window = self._windows[self._get_window_index((report.from_s + report.until_s) / 2)]
        window.histograms[SEND_LATENESS_METRIC].add(
            decode_values(Samples(report.lateness_s, b"")) * 1000
        )
        window.add_counts(report.rates, report.streams)
        self._allocate_stream_time(report)
        self.totals.add_counts(report.rates, report.streams)
        evidence = report.answered_span_ids, report.unconfirmed_losses
        for confirmed in self.speech_losses.confirm_losses(*evidence):
            self._add_loss(confirmed)
        for kind, counts in report.counts.items():
            for key, amount in counts.items():
                increment_count(self.counts.setdefault(kind, {}), key, amount)
        self.rule_totals.merge(report.rule_totals)
        for rule_id, totals in report.rule_totals.rules.items():
            if totals.violations:
                self.first_violations_s.setdefault(rule_id, report.until_s)
        self.usage = self.usage.add(report.usage)
        self.cpu_s_by_worker[worker] += report.usage.cpu_s
        self.audio_s += report.audio_s
        self.longest_pause_s = max(self.longest_pause_s, report.longest_pause_s)
        self.memory_bytes = max(self.memory_bytes, report.memory_bytes)
        self.is_overloaded |= report.is_overloaded
        problem = f"{report.problem} {ADD_WORKERS_HINT}" if report.is_overloaded else report.problem
        if problem and problem not in self.problems:
            self.problems.append(problem)

    def sum_measured_windows(self, from_s: float = 0, until_s: float = math.inf) -> WindowTotals:
        """Sums the windows that begin in this range, except warm-up and invalid windows."""
        return WindowTotals.sum_all(
            self._windows[index]
            for index in self._get_window_indices()
            if self._get_window_state(index) == "measured"
            and from_s <= self._get_window_edges(index)[0] < until_s
        )

    def sum_overall(self) -> WindowTotals:
        """The measured windows, with the warm-up's samples of START_METRICS."""
        totals = self.sum_measured_windows()
        for index in range(self._get_window_index(0), 0):
            for name, histogram in self._windows[index].histograms.items():
                if name in START_METRICS:
                    totals.histograms[name].merge(histogram)
        return totals

    def iter_windows(self) -> Iterator[Window]:
        for index in self._get_window_indices():
            (start, end), totals = self._get_window_edges(index), self._windows[index]
            yield Window(
                from_s=round(start, 3),
                until_s=round(end, 3),
                state=self._get_window_state(index),
                open_streams=round(totals.stream_s / max(end - start, 0.001), 2),
                streams=totals.streams,
                metrics=summarise_histograms(totals.histograms),
                rates={name: rate.value for name, rate in totals.compute_rates().items()},
            )

    def summarise_by_stream_age(self) -> dict[str, dict[str, PercentileSummary]]:
        ends = [*(f"-{edge} s" for edge in AGE_EDGES_S[1:]), " s and more"]
        return {
            f"{AGE_EDGES_S[index]}{ends[index]}": summarise_histograms(histograms)
            for index, histograms in sorted(self._by_age.items())
        }

    def _add_series(self, name: str, series: Samples, backends: list[str]) -> None:
        values = decode_values(series)
        groups = np.frombuffer(series.groups).reshape(-1, GROUP_FIELDS)
        sizes = groups[:, 2].astype(int)
        first_time, step, _, first_age, backend = np.repeat(groups, sizes, axis=0).T
        offset = (np.arange(len(values)) - np.repeat(np.cumsum(sizes) - sizes, sizes)) * step
        measured_times = np.clip(first_time + offset, 0, self.until_s) - self.warmup_s
        for index, group_values in _group_by_key(values, measured_times // self._width_s):
            self._windows[index].histograms[name].add(group_values)
        is_included = (measured_times >= 0) | (name in START_METRICS)
        ages = np.digitize((first_age + offset)[is_included], AGE_EDGES_S[1:])
        for index, group_values in _group_by_key(values[is_included], ages):
            self._by_age[index][name].add(group_values)
        for index, group_values in _group_by_key(values[is_included], backend[is_included]):
            self.by_backend[backends[index]][name].add(group_values)

    def _add_loss(self, confirmed: PendingLoss) -> None:
        loss, stream = confirmed.loss, confirmed.stream
        for run in loss.misses:
            group = (run.time, run.step_s, run.count, run.time - stream.start_s, 0)
            values = np.full(run.count * confirmed.count, MISS, np.float32)
            groups = np.array(group * confirmed.count, np.float64)
            self._add_series(
                run.metric, Samples(values.tobytes(), groups.tobytes()), [stream.backend]
            )
        lost_s = loss.duration_s * confirmed.count
        window = self._windows[self._get_window_index(min(loss.misses[0].time, self.until_s))]
        for totals in (window, self.totals):
            accumulate_rate(totals.rates, UNANSWERED, lost_s, lost_s)
        if stream.tolerated_count == 0:
            accumulate_rate(self.totals.rates, WITHIN_SLO, -1, 0)
        stream.tolerated_count -= 1

    def _allocate_stream_time(self, report: WorkerReport) -> None:
        if (span := report.until_s - report.from_s) > 0:
            for index in range(
                self._get_window_index(report.from_s), self._get_window_index(report.until_s) + 1
            ):
                start, end = self._get_window_edges(index)
                overlap_s = min(end, report.until_s) - max(start, report.from_s)
                self._windows[index].stream_s += report.usage.stream_s * overlap_s / span

    def _merge_windows(self) -> None:
        old_windows, self._windows = self._windows, defaultdict(WindowTotals)
        self._width_s *= 2
        for index in {index // 2 for index in old_windows}:
            self._windows[index] = WindowTotals.sum_all(
                (old_windows[2 * index], old_windows[2 * index + 1])
            )

    def _get_window_index(self, at: float) -> int:
        return int((at - self.warmup_s) // self._width_s)

    def _get_window_indices(self) -> range:
        return (
            range(self._get_window_index(0), self._get_window_index(self.until_s) + 1)
            if self.until_s
            else range(0)
        )

    def _get_window_edges(self, index: int) -> tuple[float, float]:
        start = self.warmup_s + index * self._width_s
        return max(start, 0), min(start + self._width_s, self.until_s)

    def _get_window_state(self, index: int) -> Literal["warm-up", "measured", "void"]:
        start, end = self._get_window_edges(index)
        if index < 0:
            return "warm-up"
        is_invalid = any(start < until and since < end for since, until in self.invalid_intervals)
        return "void" if is_invalid else "measured"


def _group_by_key(
    values: NDArray[np.float64], keys: NDArray[np.generic]
) -> Iterator[tuple[int, NDArray[np.float64]]]:
    for key in np.unique(keys).tolist():
        yield int(key), values[keys == key]


class LoadStageState:
    """The aggregated reports, trace paths, failed workers and collapse time of one load stage."""

    def __init__(
        self,
        setup: WorkerSetup,
        profile: Profile,
        output_directory: Path,
        protocol: Protocol | None = None,
    ) -> None:
        self.setup = setup
        self.profile = profile
        self.protocol = protocol or setup.create_protocol(())
        self.workload = self.protocol.get_workload_type()
        self.slos = self.workload.resolve_slos(profile)
        self.limit_ms = get_tightest_limit(self.slos, self.workload.primary_metric)
        self.aggregator = MetricsAggregator(profile.warmup_s)
        self.trace_paths: list[str] = []
        self.collapsed_at_s: float | None = None
        self.failed_worker_count = 0
        self.overhead_cpu_s = 0.0  # of the master and the command
        self.notes: list[str] = []
        self.unreachable: dict[str, str] = {}
        self._output_directory = output_directory
        self._evaluated_until_s: dict[str, float] = {}
        self._violated_since_s: float | None = None
        self._step_start_s = 0.0
        self._step_sample_count = self._step_violation_count = 0

    def add_report(self, worker: str, report: WorkerReport) -> None:
        self.aggregator.add_report(worker, report)
        self._evaluated_until_s[worker] = report.until_s - report.unevaluated_s
        self.unreachable |= report.unreachable
        for stream, trace in report.traces.items():
            self.trace_paths.append(get_load_trace_path(stream))
            write_encoded_trace(self._output_directory / self.trace_paths[-1], trace)
        self._detect_collapse(report)

    def record_worker_failure(self, worker: str, now: float, is_replaced: bool) -> None:
        """Invalidates windows from the oldest speech that `worker` may not have reported.

        They stay invalid until its users have restarted, or to the end if not `is_replaced`.
        """
        profile = self.profile
        max_wait_s = min(self.limit_ms / 1000, self.setup.settings.thresholds.commit_s)
        since = self._evaluated_until_s.get(worker, 0) - max_wait_s
        self.aggregator.invalid_intervals.append(
            (since, now + profile.rise_s + 1 if is_replaced else math.inf)
        )
        self.failed_worker_count += 1

    def _detect_collapse(self, report: WorkerReport) -> None:
        values = decode_values(report.series.get(self.workload.primary_metric))
        self._step_sample_count += len(values)
        self._step_violation_count += int(((values > self.limit_ms) | (values == MISS)).sum())
        now, collapse_s = self.aggregator.until_s, self.profile.collapse_s
        # An unresponsive server yields samples only as speech times out, so a step waits for some.
        if now - self._step_start_s < collapse_s / COLLAPSE_STEPS or not self._step_sample_count:
            return
        if (
            self._step_violation_count <= self._step_sample_count * COLLAPSE_RATIO
            or now < self.profile.warmup_s
        ):
            self._violated_since_s = None
        elif self._violated_since_s is None:
            self._violated_since_s = self._step_start_s
        elif now - self._violated_since_s >= collapse_s and self.collapsed_at_s is None:
            self.collapsed_at_s = round(self._violated_since_s, 1)
        self._step_start_s, self._step_sample_count, self._step_violation_count = now, 0, 0
