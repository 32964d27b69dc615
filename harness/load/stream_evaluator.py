"""Evaluates the rules and metrics of one load stream, and samples traces of its recent events."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

import msgspec

from harness.core.evaluation import RuleEvaluator, Violation
from harness.core.events import Closed, Event, Received, SchedulerDelay, Sent
from harness.core.executor import ScriptExecutor
from harness.core.rules import AnyRule, Observer, StreamViolation
from harness.core.trace import TraceHeader, build_violation, encode_trace, get_load_trace_path
from harness.load.ipc import WorkerSetup
from harness.protocol.metrics import MetricsBuffer, MetricsRecorder

RING_BUFFER_SIZE = 48
LARGE_RESPONSE_BYTES = 16 << 10  # far more than a sentence; the ring buffer holds only one such
MAX_TRACES = 20  # over all workers
MAX_TRACES_PER_CAUSE = 2


class TraceSampler:
    """Limits one worker's traces by cause, so that a frequent cause cannot use the whole quota."""

    def __init__(
        self, setup: WorkerSetup, scenario: str, buffer: MetricsBuffer, worker_count: int
    ) -> None:
        self.scenario = scenario
        self.buffer = buffer
        self._setup = setup
        self._remaining_count = max(MAX_TRACES // worker_count, 1)
        self._cause_counts: Counter[object] = Counter()

    def should_sample(self, cause: object) -> bool:
        self._cause_counts[cause] += 1
        return self._cause_counts[cause] <= MAX_TRACES_PER_CAUSE

    def add_trace(self, stream_name: str, opened_at: float | None, events: list[Event]) -> str:
        """Adds a trace to the next report. Returns its path, or "" if the quota is used up."""
        if not self._remaining_count:
            return ""
        self._remaining_count -= 1
        header = TraceHeader(
            protocol=self._setup.protocol,
            scenario=self.scenario,
            stream=stream_name,
            settings=self._setup.settings,
            is_complete=False,
            opened_at=opened_at,
        )
        self.buffer.report.traces[stream_name] = encode_trace(header, events)
        return get_load_trace_path(stream_name)


class StreamEvaluator:
    """Receives the events of `executor`. Of consecutive routine events, it buffers the last."""

    __slots__ = (
        "_executor",
        "_last_request",
        "_last_response",
        "_name",
        "_recorder",
        "_ring_buffer",
        "_rule_evaluator",
        "_sampled_violations",
        "_sampler",
        "_trace_path",
        "_update_state",
    )

    def __init__(
        self,
        name: str,
        executor: ScriptExecutor,
        recorder: MetricsRecorder,
        metrics_observer: Observer[Any],
        rules: Iterable[AnyRule],
        sampler: TraceSampler,
    ) -> None:
        state = executor.call_spec.state
        self._name = name
        self._executor = executor
        self._recorder = recorder
        self._sampler = sampler
        self._ring_buffer: deque[Event] = deque(maxlen=RING_BUFFER_SIZE)
        self._last_request: Event | None = None
        self._last_response: Event | None = None
        self._sampled_violations: dict[StreamViolation, Violation] = {}
        self._trace_path = ""
        self._update_state = state.observe
        self._rule_evaluator = RuleEvaluator(state, rules, [metrics_observer])
        state.subscribe(StreamViolation, self._on_violation)
        executor.dispatch = self._on_event

    def flush_evaluation(self) -> None:
        """Adds the rule results since the last call to the next report."""
        totals = self._sampler.buffer.report.rule_totals
        totals.add(self._rule_evaluator.take_evaluation(), self._locate_violation)

    def finish(self, closed: Closed) -> None:
        """Adds the stream's outcome to the next report, and breaks its reference cycles."""
        recorder, sampler, is_cancelled = self._recorder, self._sampler, closed.by == "client"
        if not (closed.ok or is_cancelled):
            recorder.record_failure(str(closed))
        was_opened = self._executor.closed is not None
        if recorder.failure and was_opened and sampler.should_sample((closed.code, closed.by)):
            self.save_trace()
        status = closed.code if closed.by == "server" else f"{closed.code} ({closed.by})"
        recorder.close(closed.at, status, is_cancelled)
        sampler.buffer.report.rule_totals.add(self._rule_evaluator.finish(), self._locate_violation)
        self._executor.dispatch = self._update_state

    def save_trace(self) -> None:
        self._trace_path = self._trace_path or self._sampler.add_trace(
            self._name, self._executor.opened_at, self._get_recent_events()
        )

    def _on_event(self, event: Event) -> None:
        if type(event) is Sent:
            if event.message.is_routine:
                self._last_request = event
            else:
                self._buffer_event(event)
        elif type(event) is Received and event.message.is_routine:
            self._last_response = event
        elif type(event) is not SchedulerDelay:
            self._buffer_event(event)
        self._update_state(event)

    def _buffer_event(self, event: Event) -> None:
        if type(event) is Received and self._executor.last_response_bytes > LARGE_RESPONSE_BYTES:
            self._ring_buffer.clear()
        if self._last_request is not None:
            self._ring_buffer.append(self._last_request)
            self._last_request = None
        self._ring_buffer.append(event)

    def _get_recent_events(self) -> list[Event]:
        routine_events = filter(None, (self._last_request, self._last_response))
        return sorted([*self._ring_buffer, *routine_events], key=lambda event: event.at)

    def _on_violation(self, violation: StreamViolation) -> None:
        if self._sampler.should_sample((violation.rule, violation.is_suspected)):
            self._sampled_violations[violation] = build_violation(
                violation, self._get_recent_events(), self._executor.opened_at or 0
            )
            if not violation.is_suspected:
                self.save_trace()

    def _locate_violation(self, violation: StreamViolation) -> Violation:
        sampled = self._sampled_violations.pop(violation, None)
        return msgspec.structs.replace(
            sampled or build_violation(violation, (), self._executor.opened_at or 0),
            scenario=self._sampler.scenario,
            stream=self._name,
            session_id=self._executor.call_spec.state.session_id,
            trace=self._trace_path,
        )
