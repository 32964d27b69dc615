"""Records each load stream's metrics into the report that a worker sends every second."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from harness.audio.text_metrics import count_word_errors
from harness.core.evaluation import EvaluationTotals
from harness.core.events import Closed
from harness.results.load import StreamCounts
from harness.results.slo import (
    FAILED_STREAMS,
    WITHIN_SLO,
    Slo,
    count_allowed_over_limit,
    get_tightest_limit,
)
from harness.results.statistics import MISS

CONNECT_METRIC, LAG_SLOPE_METRIC = "connect_ms", "lag_slope_ms_per_min"
COMMIT, FIRST_TEXT, END = "commit_latency_ms", "first_text_ms", "end_latency_ms"
WORD_ERRORS, UNANSWERED = "word_error_rate", "unanswered_speech"
# These count during the warm-up too: they are sampled at stream start, which may all fall in it.
START_METRICS = (CONNECT_METRIC, FIRST_TEXT)
STATUSES, FAILURES = "statuses", "failures"
LOCATED_BY, CONFLICTS = "located_by", "location_conflicts"
NO_BACKEND, OTHER = "unconnected", "other"
MAX_COUNTED_KEYS, MAX_KEY_CHARACTERS = 32, 200  # a server may send a unique value in each response
MAX_UNREPORTED_LOSSES = 256  # of one stream
MIN_SLOPE_SAMPLES, MIN_SLOPE_DEVIATION_S = 5, 3  # the standard deviation of the sample times


class IpcMessage(msgspec.Struct, tag=True, kw_only=True):
    pass


class Samples(msgspec.Struct, array_like=True):
    values: bytes  # float32
    # float64. For each group of values: the due time of the first, the time between values, their
    # count, the stream's age and the backend's index.
    groups: bytes


class MissRun(msgspec.Struct, array_like=True):
    """Evenly spaced misses of one metric."""

    metric: str
    time: float  # of the first: monotonic in a worker, and since the load began in a report
    count: int = 1
    step_s: float = 0


class SpeechLoss(msgspec.Struct, array_like=True):
    """A span of the data set that received no sentence in one stream."""

    span_id: int
    duration_s: float
    misses: list[MissRun]


class StreamLosses(msgspec.Struct, array_like=True):
    """The losses of a closed stream that count only if another stream shows them to be speech."""

    losses: list[SpeechLoss]
    start_s: float
    backend: str
    # How many can be confirmed before the stream violates an SLO; negative if it already does.
    tolerated_count: int


class ResourceUsage(msgspec.Struct):
    """Totals that are additive over time and over workers."""

    cpu_s: float = 0
    stream_s: float = 0
    paused_s: float = 0
    window_blocked_s: float = 0
    socket_blocked_s: float = 0
    bytes_sent: float = 0
    bytes_received: float = 0

    def add(self, other: ResourceUsage, factor: int = 1) -> ResourceUsage:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return ResourceUsage(*(own + factor * added for own, added in pairs))


class WorkerReport(IpcMessage, kw_only=True, tag="Report"):
    """One worker's measurements from `from_s` to `until_s` of a load stage."""

    stage_number: int = 0
    from_s: float = 0
    until_s: float = 0
    unevaluated_s: float = 0  # up to this much time before `until_s` is evaluated in a later report
    done: bool = False
    problem: str = ""  # an error of the load generator, not of the target
    is_overloaded: bool = False  # the worker aborted because it could not keep to the send schedule
    series: dict[str, Samples] = {}
    backends: list[str] = []
    answered_span_ids: list[int] = []  # each is reported once by each worker
    unconfirmed_losses: list[StreamLosses] = []
    unreachable: dict[str, str] = {}  # the reason for each unreachable address of the target
    lateness_s: bytes = b""  # float32, one for each request
    rates: dict[str, tuple[float, float]] = {}
    counts: dict[str, dict[str, int]] = {}
    streams: StreamCounts = msgspec.field(default_factory=StreamCounts)
    audio_s: float = 0
    rule_totals: EvaluationTotals = msgspec.field(default_factory=EvaluationTotals)
    traces: dict[str, bytes] = {}  # by the stream's name
    usage: ResourceUsage = msgspec.field(default_factory=ResourceUsage)
    longest_pause_s: float = 0
    memory_bytes: int = 0


def increment_count(counts: dict[str, int], key: str, amount: int = 1) -> None:
    if key not in counts and len(counts) >= MAX_COUNTED_KEYS:
        key = OTHER
    counts[key] = counts.get(key, 0) + amount


def accumulate_rate[K](
    rates: dict[K, tuple[float, float]], key: K, numerator: float, denominator: float
) -> None:
    previous = rates.get(key, (0, 0))
    rates[key] = previous[0] + numerator, previous[1] + denominator


class MetricsBuffer:
    """The samples that one worker's streams have recorded since its previous report."""

    def __init__(
        self, slos: Sequence[Slo], primary_metric: str, origin: float, warmup_s: float
    ) -> None:
        self.primary_metric = primary_metric
        self.origin = origin
        self.measured_from = origin + warmup_s
        self.slos: dict[str, list[Slo]] = {}
        for slo in slos:
            self.slos.setdefault(slo.metric, []).append(slo)
        self.report = WorkerReport()
        self.lateness = array("f")
        self.record_lateness = self.lateness.append
        self.series: defaultdict[str, tuple[array[float], array[float]]] = defaultdict(
            lambda: (array("f"), array("d"))
        )
        self._backends = {NO_BACKEND: 0}
        self.answered_span_ids: set[int] = set()

    def get_backend(self, index: int) -> str:
        return list(self._backends)[index]

    def get_backend_index(self, address: str) -> int:
        if address not in self._backends and len(self._backends) >= 2 * MAX_COUNTED_KEYS:
            address = OTHER
        return self._backends.setdefault(address, len(self._backends))

    def take_report(self) -> WorkerReport:
        report, self.report = self.report, WorkerReport()
        report.series = {name: Samples(*map(bytes, pair)) for name, pair in self.series.items()}
        report.lateness_s, report.backends = bytes(self.lateness), list(self._backends)
        self.series.clear()
        del self.lateness[:]
        return report


class MetricsRecorder:
    """Records the metrics of one stream. Times are on the monotonic clock."""

    __slots__ = (
        "_audio_ms",
        "_backend_index",
        "_buffer",
        "_has_miss",
        "_losses",
        "_regression_sums",
        "_slo_totals",
        "_start_time",
        "failure",
    )

    def __init__(self, buffer: MetricsBuffer, now: float) -> None:
        self.failure = ""
        self._buffer = buffer
        self._start_time = now
        self._backend_index = self._audio_ms = 0
        self._has_miss = False
        self._losses: tuple[SpeechLoss, ...] = ()  # not yet known to be speech
        self._regression_sums = (0, 0.0, 0.0, 0.0, 0.0)  # n, Σx, Σy, Σxx, Σxy; x is the age
        self._slo_totals: dict[Slo, tuple[float, float]] = {}  # (violating amount, total amount)
        buffer.report.streams.started += 1

    def record_samples(
        self, metric: str, values: Sequence[float], due: float, step_s: float = 0
    ) -> None:
        """`values[index]` is for the audio that was due at `due + index * step_s`."""
        buffer = self._buffer
        samples, groups = buffer.series[metric]
        samples.extend(values)
        age_s = due - self._start_time
        groups.extend((due - buffer.origin, step_s, len(values), age_s, self._backend_index))
        if due >= buffer.measured_from or metric in START_METRICS:
            for slo in buffer.slos.get(metric, ()):
                has_violation = max(values, default=0) > slo.limit
                over_count = sum(value > slo.limit for value in values) if has_violation else 0
                accumulate_rate(self._slo_totals, slo, over_count, len(values))
        if metric == buffer.primary_metric:
            self._has_miss |= MISS in values
            if due >= buffer.measured_from:
                self._update_trend(age_s, values)

    def record_miss(self, metric: str, due: float) -> None:
        self.record_samples(metric, (MISS,), due)

    def record_unfinished(self, metric: str, waits_ms: Iterable[float], due: float) -> None:
        """Record the cancelled waits that already exceed the SLO, so that cancels hide no delay."""
        limit = get_tightest_limit(self._buffer.slos.get(metric, ()), metric)
        if over_limit := [wait for wait in waits_ms if wait > limit]:
            self.record_samples(metric, over_limit, due)

    def record_rate(self, name: str, numerator: float, denominator: float) -> None:
        accumulate_rate(self._buffer.report.rates, name, numerator, denominator)
        for slo in self._buffer.slos.get(name, ()):
            accumulate_rate(self._slo_totals, slo, numerator, denominator)

    def count(self, kind: str, key: str, amount: int = 1) -> None:
        counts = self._buffer.report.counts.setdefault(kind, {})
        increment_count(counts, key[:MAX_KEY_CHARACTERS], amount)

    def is_answered_span(self, span_id: int | None) -> bool:
        return span_id in self._buffer.answered_span_ids

    def record_answered_span(self, span_id: int | None) -> None:
        buffer = self._buffer
        if span_id is not None and span_id not in buffer.answered_span_ids:
            buffer.answered_span_ids.add(span_id)
            buffer.report.answered_span_ids.append(span_id)

    def record_loss(self, loss: SpeechLoss, is_known_speech: bool) -> None:
        if not is_known_speech:
            self._losses += (loss,)
            if len(self._losses) >= MAX_UNREPORTED_LOSSES:
                self._report_losses(is_within_slos=False)
            return
        self.record_rate(UNANSWERED, loss.duration_s, loss.duration_s)
        for run in loss.misses:
            self.record_samples(run.metric, [MISS] * run.count, run.time, run.step_s)

    def record_audio(self, total_ms: int) -> None:
        """`total_ms` is all the audio that the stream has sent so far."""
        if total_ms > self._audio_ms:
            self._buffer.report.audio_s += (total_ms - self._audio_ms) / 1000
            self._audio_ms = total_ms

    def record_word_errors(self, reference: list[str], recognised: list[str]) -> None:
        self.record_rate(WORD_ERRORS, count_word_errors(reference, recognised), len(reference))

    def record_end_latency(self, end_time: float, closed: Closed) -> None:
        """`end_time` is when the client ended its input. A status other than OK is a miss."""
        self.record_samples(END, ((closed.at - end_time) * 1000 if closed.ok else MISS,), end_time)

    def record_failure(self, reason: str) -> None:
        self.failure = self.failure or reason

    def record_connection(self, now: float, address: str) -> None:
        self._backend_index = self._buffer.get_backend_index(address)
        self.record_samples(CONNECT_METRIC, ((now - self._start_time) * 1000,), self._start_time)

    def close(self, now: float, status: str, cancelled: bool) -> None:
        buffer = self._buffer
        self.count(STATUSES, status)
        if self.failure:
            buffer.report.streams.failed += 1
            self.count(FAILURES, self.failure)
            if not self._has_miss:
                slo_metrics = [name for name, (slo, *_) in buffer.slos.items() if slo.percentile]
                for metric in dict.fromkeys([buffer.primary_metric, *slo_metrics]):
                    self.record_miss(metric, now)
        elif cancelled:
            buffer.report.streams.cancelled += 1
        else:
            buffer.report.streams.completed += 1
        n, x, y, xx, xy = self._regression_sums
        if n >= MIN_SLOPE_SAMPLES and (spread := xx - x * x / n) >= n * MIN_SLOPE_DEVIATION_S**2:
            self.record_samples(LAG_SLOPE_METRIC, ((xy - x * y / n) / spread * 60,), now)
        self.record_rate(FAILED_STREAMS, bool(self.failure), 1)
        is_within_slos = not self.failure and all(map(self._is_within_slo, self._slo_totals))
        self.record_rate(WITHIN_SLO, is_within_slos, 1)
        if self._losses:
            self._report_losses(is_within_slos)

    def _report_losses(self, is_within_slos: bool) -> None:
        """Report the unconfirmed losses to the aggregator, which has every worker's results."""
        buffer, losses, self._losses = self._buffer, self._losses, ()
        tolerated_count = self._count_tolerated_losses(losses) if is_within_slos else -1
        for loss in losses:
            for run in loss.misses:
                run.time -= buffer.origin
        start_s, backend = self._start_time - buffer.origin, buffer.get_backend(self._backend_index)
        stream = StreamLosses(list(losses), start_s, backend, tolerated_count)
        buffer.report.unconfirmed_losses.append(stream)

    def _count_tolerated_losses(self, losses: Sequence[SpeechLoss]) -> int:
        buffer = self._buffer
        for index, loss in enumerate(losses):
            amounts: list[tuple[str, float]] = [(UNANSWERED, loss.duration_s)]
            amounts += [(r.metric, r.count) for r in loss.misses if r.time >= buffer.measured_from]
            for metric, amount in amounts:
                for slo in buffer.slos.get(metric, ()):
                    accumulate_rate(self._slo_totals, slo, amount, amount)
            if not all(map(self._is_within_slo, self._slo_totals)):
                return index
        return len(losses)

    def _update_trend(self, age_s: float, values: Sequence[float]) -> None:
        for value in values:
            if value != MISS:
                n, x, y, xx, xy = self._regression_sums
                self._regression_sums = (
                    n + 1,
                    x + age_s,
                    y + value,
                    xx + age_s * age_s,
                    xy + age_s * value,
                )

    def _is_within_slo(self, slo: Slo) -> bool:
        violation_amount, total = self._slo_totals[slo]
        if slo.percentile is None:
            return violation_amount <= slo.limit * total
        return violation_amount <= count_allowed_over_limit(int(total), slo.percentile)
