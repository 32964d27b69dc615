"""Runs one attempt of a scenario, evaluates each of its streams and writes their traces."""

import asyncio
import heapq
import itertools
import math
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Literal

import grpc
import msgspec

from harness.conformance.manifest import CompletedStream, ScenarioRecord
from harness.conformance.scenario import SCHEMA_SCENARIO, Scenario
from harness.core.evaluation import RuleEvaluator
from harness.core.events import (
    AnnotationAdded,
    Closed,
    ConcurrencyMeasured,
    Event,
    Message,
    PeerStreamStatus,
    Received,
    Sent,
)
from harness.core.executor import ScriptExecutor
from harness.core.rules import AdmissionRule, AnyRule
from harness.core.settings import Thresholds
from harness.core.state import StreamState
from harness.core.trace import TraceBuffer, TraceHeader, write_trace
from harness.protocol.base import ScenarioContext
from harness.protocol.steps import StreamSpec
from harness.targets.session import TargetSession
from harness.transports.grpcio import open_channel, run_executor

PAUSE_CHECK_INTERVAL_S = 0.02
MIN_REPORTED_PAUSE_S = 0.03

MAX_RECORDED_CALLS = 1024
MIN_SETUP_STREAM_S = 0.5  # a shorter set-up has run no stream


class ScenarioExecutor:
    """`completed_streams` grows as streams close, so that an interrupted run keeps what it has."""

    def __init__(
        self, session: TargetSession, rules: Sequence[AnyRule], output_directory: Path
    ) -> None:
        self.session = session
        self.completed_streams: list[CompletedStream] = []
        self._open_calls: set[ScriptExecutor] = set()
        self.open_count_at_rejection: int | None = None  # other open calls at the latest refusal
        self.history = ConcurrencyHistory()
        self.admission_rules = [r for r in session.protocol.rules if issubclass(r, AdmissionRule)]
        # Admission rules always run: the scheduler must know whether a refusal indicates a limit.
        self._rules = list(dict.fromkeys([*rules, *self.admission_rules]))
        self._output_directory = output_directory
        self._pause_timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> ScenarioExecutor:
        self._detect_pause(time.monotonic())
        return self

    def __exit__(self, *_: object) -> None:
        if self._pause_timer:
            self._pause_timer.cancel()

    async def run_scenario(
        self, scenario: Scenario, record: ScenarioRecord
    ) -> list[CompletedStream]:
        server = self.session.server
        stop_server = server.request_stop if server else None
        context = ScenarioContext(scenario.path.parent, str(uuid.uuid4()), stop_server)
        client = self.session.client
        async with AsyncExitStack() as stack:
            channels = {
                name: stack.enter_context(self._open_shared_channel(name, scenario.streams))
                for name in {spec.connection for spec in scenario.streams if spec.connection}
            }
            streams = _StreamGroup(self, record, context, channels)
            with self.history.track_setup(client.settings.thresholds):
                await stack.enter_async_context(client.prepare_scenario(scenario.streams, context))
            try:
                async with asyncio.TaskGroup() as group:
                    for spec in scenario.streams:
                        streams.tasks[spec.name] = group.create_task(streams.run_stream_spec(spec))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return streams.completed_streams

    async def run_stream(
        self,
        executor: ScriptExecutor,
        trace_buffer: TraceBuffer,
        record: ScenarioRecord,
        name: str,
        channel: grpc.Channel | None = None,
        read_delay_s: float = 0,
    ) -> CompletedStream:
        state = executor.call_spec.state
        evaluator = RuleEvaluator(state, self._rules)
        self._open_calls.add(executor)
        try:
            await run_executor(executor, self.session.endpoint, channel, read_delay_s)
        finally:
            self._open_calls.discard(executor)
            if executor.closed is not None:
                event = self.history.record_call(
                    state, trace_buffer.events, executor.closed, len(self._open_calls)
                )
                trace_buffer(event)
                state.observe(event)
            stream = self._store_stream(state, evaluator, trace_buffer, record, name)
        if stream.is_rejected_for_capacity:
            self.open_count_at_rejection = len(self._open_calls)
        return stream

    def evaluate_annotations(self, annotations: Sequence[Message], record: ScenarioRecord) -> None:
        state = self.session.protocol.create_state(self.session.client.settings)
        evaluator, trace_buffer = RuleEvaluator(state, self._rules), TraceBuffer()
        for annotation in annotations:
            trace_buffer(event := AnnotationAdded(time.monotonic(), annotation))
            state.observe(event)
        self._store_stream(state, evaluator, trace_buffer, record, SCHEMA_SCENARIO)

    def _open_shared_channel(self, name: str, specs: Sequence[StreamSpec]) -> grpc.Channel:
        reads_late = any(spec.read_delay_ms for spec in specs if spec.connection == name)
        return open_channel(self.session.endpoint, has_small_window=reads_late)

    def _store_stream(
        self,
        state: StreamState,
        evaluator: RuleEvaluator,
        trace_buffer: TraceBuffer,
        record: ScenarioRecord,
        name: str,
    ) -> CompletedStream:
        suffix = f".rerun-{len(record.reruns)}" if record.reruns else ""
        trace = f"traces/{record.name}/{name}{suffix}.jsonl"
        header = TraceHeader(
            protocol=self.session.protocol.name,
            scenario=record.name,
            stream=name,
            settings=state.settings,
            is_complete=trace_buffer.is_complete,
        )
        write_trace(self._output_directory / trace, header, trace_buffer.events)
        record.traces.append(trace)
        evaluation = evaluator.finish()
        # Events are needed again only to display a violation.
        events = trace_buffer.events if evaluation.examples else []
        stream = CompletedStream(
            record.name,
            name,
            trace,
            state.session_id,
            events,
            evaluation,
            state.is_rejected_for_capacity,
        )
        self.completed_streams.append(stream)
        return stream

    def _detect_pause(self, scheduled_time: float) -> None:
        now = time.monotonic()
        if now - scheduled_time > MIN_REPORTED_PAUSE_S:
            for executor in self._open_calls:
                executor.record_pause(now, now - scheduled_time)
        scheduled_time = now + PAUSE_CHECK_INTERVAL_S
        self._pause_timer = asyncio.get_running_loop().call_at(
            scheduled_time, self._detect_pause, scheduled_time
        )


class _StreamGroup:
    """The streams of one attempt. Each is notified when another opens or closes."""

    def __init__(
        self,
        scenario_executor: ScenarioExecutor,
        record: ScenarioRecord,
        context: ScenarioContext,
        channels: Mapping[str, grpc.Channel],
    ) -> None:
        self._channels = channels  # by `StreamSpec.connection`
        self._scenario_executor = scenario_executor
        self._record = record
        self._context = context
        self._executors: dict[str, list[ScriptExecutor]] = {}
        self._statuses: dict[str, PeerStreamStatus] = {}  # the latest of each started stream
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self.completed_streams: list[CompletedStream] = []

    async def run_stream_spec(self, spec: StreamSpec) -> None:
        """Runs all copies of one entry of the scenario's `streams`."""
        if spec.after is not None:
            await asyncio.wait([self.tasks[spec.after]])
        await asyncio.sleep(spec.start_ms / 1000)
        client = self._scenario_executor.session.client
        await client.prepare_stream(spec, self._context)
        copies = client.stream_limit or 0 if spec.copies == "limit" else spec.copies
        trace_buffers = [TraceBuffer() for _ in range(copies)]
        executors = [
            ScriptExecutor(client.build_call_spec(spec, self._context), trace_buffer)
            for trace_buffer in trace_buffers
        ]
        for executor, status in itertools.product(executors, self._statuses.values()):
            executor.annotate(
                0, msgspec.structs.replace(status, phase="earlier") if status.by else status
            )
        self._executors[spec.name] = executors
        self._notify_peers(spec.name, "open", copies)
        names = [f"{spec.name}+{i + 1}" for i in range(copies)] if copies > 1 else [spec.name]
        channel = self._channels[spec.connection] if spec.connection else None
        streams = await asyncio.gather(
            *(
                self._scenario_executor.run_stream(
                    executor, trace_buffer, self._record, name, channel, spec.read_delay_ms / 1000
                )
                for executor, trace_buffer, name in zip(
                    executors, trace_buffers, names, strict=True
                )
            )
        )
        self.completed_streams += streams
        admitted_count = sum(not stream.is_rejected_for_capacity for stream in streams)
        self._notify_peers(spec.name, "left", admitted_count)

    def _notify_peers(self, name: str, phase: Literal["open", "left"], copies: int) -> None:
        first_copy = self._executors[name][0]
        code, by = (closed.code, closed.by) if (closed := first_copy.closed) else ("", None)
        status = PeerStreamStatus(name, phase, first_copy.call_spec.summary, copies, code, by)
        self._statuses[name] = status
        for peer_name, executors in self._executors.items():
            if peer_name != name:
                for executor in executors:
                    executor.annotate(time.monotonic(), status)


class ConcurrencyHistory:
    """Bounds the number of stream slots that a run's calls have held on the server.

    A client cannot see when a slot is taken or freed. Occupancy is therefore an upper bound and the
    served concurrency a lower bound, so that a real stream limit is never reported as a fault.
    """

    def __init__(self) -> None:
        self.served_count = 0
        self._setup_count = 0
        self._release_times: deque[float] = deque(maxlen=MAX_RECORDED_CALLS)
        self._served_intervals: deque[tuple[float, float]] = deque(maxlen=MAX_RECORDED_CALLS)

    @property
    def slot_free_at(self) -> float:
        """The time from which closed calls can hold fewer than `served_count` slots."""
        return min(heapq.nlargest(self.served_count, self._release_times), default=0.0)

    @contextmanager
    def track_setup(self, thresholds: Thresholds) -> Iterator[None]:
        """Counts a scenario's set-up as one call, since it may run a stream of its own."""
        started_at = time.monotonic()
        self._setup_count += 1
        try:
            yield
        finally:
            self._setup_count -= 1
            if (now := time.monotonic()) - started_at >= MIN_SETUP_STREAM_S:
                self._release_times.append(now + thresholds.refusal_s)

    def record_call(
        self, state: StreamState, events: Sequence[Event], closed: Closed, open_count: int
    ) -> ConcurrencyMeasured:
        """`open_count` is the number of other calls that are still open."""
        opened_at = events[0].at
        unreleased_count = sum(released_at > opened_at for released_at in self._release_times)
        occupied_count = open_count + self._setup_count + unreleased_count
        if state.was_served:
            self._record_served_interval(events)
        if not state.is_rejected_for_capacity:
            # A server needs longer to detect a cancel or a dropped connection than its own close.
            thresholds = state.thresholds
            delay_s = thresholds.prompt_s if closed.by == "server" else thresholds.refusal_s
            self._release_times.append(closed.at + delay_s)
        return ConcurrencyMeasured(closed.at, occupied_count, self.served_count)

    def _record_served_interval(self, events: Sequence[Event]) -> None:
        """A call certainly holds its slot from its first reply until its last request."""
        start = next((event.at for event in events if type(event) is Received), math.inf)
        end = next((event.at for event in reversed(events) if type(event) is Sent), -math.inf)
        if start < end:
            self._served_intervals.append((start, end))
        overlapping = [interval for interval in self._served_intervals if interval[1] > start]
        changes = sorted(change for a, b in overlapping for change in ((a, 1), (b, -1)))
        self.served_count = max(self.served_count, 1, *accumulate(delta for _, delta in changes))
