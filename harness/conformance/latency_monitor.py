"""Measures a target's latency beside the scenarios, and adapts the concurrency limit to it.

The scenarios differ too much for their latencies to be compared, so one short stream is repeated.
"""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import yaml

from harness.conformance.concurrency import (
    INITIAL_CONCURRENCY,
    ConcurrencyController,
    ConcurrencyLimiter,
    LatencySample,
    Lease,
)
from harness.conformance.executor import ScenarioExecutor
from harness.conformance.manifest import CompletedStream, ScenarioRecord
from harness.core.events import Closed, WaitFinished
from harness.core.executor import ScriptExecutor
from harness.core.rules import StreamViolation
from harness.core.trace import TraceBuffer
from harness.protocol.base import ScenarioContext
from harness.protocol.steps import BaseStep, StreamSpec
from hibiki_assets import SCENARIOS

logger = logging.getLogger(__name__)

PROBE_FILE = SCENARIOS / "latency-probes.yaml"
PROBE_NAME = "latency-probe"
PROBE_RETRY_S = 1.0  # after a call that failed, and so gave no sample
MAX_LIGHT_PROBE_S = 1.0  # with a higher idle latency, the probe is a significant load itself
PROBE_TIMEOUT_SCALE = 4  # a backlog must be measurable beyond the bounds that it exceeds
# A rule names the bound that it applies in the `expected` text of a violation.
_TIME_BOUND_PATTERN = re.compile(r"bounds\.(\w+_s|hedge_late_ms)\b")

# Takes a factor for its timeouts. Returns the latency in seconds and whether the server answered,
# or None if the call failed.
LatencyProbe = Callable[[float], Awaitable[tuple[float, bool] | None]]


class LatencyMonitor:
    def __init__(self, limiter: ConcurrencyLimiter, probe: LatencyProbe) -> None:
        self._limiter = limiter
        self._probe = probe
        self._controller: ConcurrencyController | None = None  # None without a baseline
        self._is_probe_heavy = False
        self._is_running = False
        self._is_stopping = False
        self._is_draining = False  # no scenario starts until the backlog is gone
        self._probe_finished = asyncio.Event()

    @asynccontextmanager
    async def run(self, max_scenario_streams: int) -> AsyncIterator[None]:
        """Measures the baseline on entry, and waits for a backlog to drain on exit."""
        baseline = await self._take_sample(timeout_scale=1)
        if baseline is None or not baseline.is_answered:
            yield
            return
        self._controller = controller = ConcurrencyController(baseline.latency_s)
        self._is_probe_heavy = baseline.latency_s > MAX_LIGHT_PROBE_S
        self._is_running = True
        self._apply_limit(controller)
        min_streams = max(max_scenario_streams, INITIAL_CONCURRENCY)
        task = asyncio.create_task(self._run_probes(controller, min_streams))
        try:
            yield
            self._is_stopping = True
            await task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def attribute_to_backlog(self, start: float, end: float, lease: Lease) -> str | None:
        """If the latency was inflated between `start` and `end`, lowers the limit and says why."""
        if (controller := self._controller) is None:
            return None
        if self._is_running and not controller.find_backlog(start, end):
            self._probe_finished.clear()
            await self._probe_finished.wait()  # the probe in progress may be in the backlog
        sample = controller.find_backlog(start, end)
        if sample is None and self._is_running and self._is_probe_heavy:
            # A probe at the head of a queue delays other streams, and is not delayed itself.
            if not lease.was_shared:
                return "a time bound was exceeded beside the latency probe, which is slow to serve"
            sample = controller.find_backlog(0, end)
        if sample is None:
            return None
        if lease.was_shared:
            controller.exclude_concurrency(lease.peak_count)
            self._apply_limit(controller)
        return (
            f"a time bound was exceeded at a concurrency of {lease.peak_count}, and the latency "
            f"had risen from {controller.baseline_s:.1f} s to {sample.latency_s:.1f} s"
        )

    async def _run_probes(self, controller: ConcurrencyController, min_streams: int) -> None:
        """Stops early if the server hangs, or if its own limit leaves no stream for the probe."""
        try:
            while self._limiter.max_streams > min_streams and not controller.is_server_hung:
                if self._is_stopping and not self._is_draining:
                    break
                if sample := await self._take_sample(PROBE_TIMEOUT_SCALE):
                    controller.record_sample(sample)
                    logger.debug("%s; the concurrency limit is %d", sample, controller.limit)
                else:
                    await asyncio.sleep(PROBE_RETRY_S)
                self._is_draining = sample is not None and controller.is_congested
                self._apply_limit(controller)
                self._probe_finished.set()
        finally:
            self._is_running = self._is_draining = False
            self._apply_limit(controller)
            self._probe_finished.set()

    async def _take_sample(self, timeout_scale: float) -> LatencySample | None:
        loop = asyncio.get_running_loop()
        async with self._limiter.acquire_reserved() as lease:
            started_at = loop.time()
            result = await self._probe(timeout_scale)
            return result and LatencySample(started_at, loop.time(), *result, lease.peak_count)

    def _apply_limit(self, controller: ConcurrencyController) -> None:
        self._limiter.set_adaptive_limit(
            0 if self._is_draining else controller.limit, reserved_count=int(self._is_running)
        )


def create_latency_probe(executor: ScenarioExecutor) -> LatencyProbe:
    """The probe is no evidence: repeats of one clip would distort the rules' failure rates."""
    session = executor.session
    fields = yaml.safe_load(PROBE_FILE.read_text())[session.protocol.name]
    spec = msgspec.convert(fields, session.protocol.stream_spec)
    audio_s = estimate_duration_ms(spec, Path()) / 1000
    record = ScenarioRecord(name=PROBE_NAME)

    async def measure_latency(timeout_scale: float) -> tuple[float, bool] | None:
        context = ScenarioContext(Path(), str(uuid.uuid4()))
        async with session.client.prepare_scenario((spec,), context):
            return await run_probe(context, timeout_scale)

    async def run_probe(
        context: ScenarioContext, timeout_scale: float
    ) -> tuple[float, bool] | None:
        await session.client.prepare_stream(spec, context)
        call_spec = session.client.build_call_spec(spec, context)
        call_spec.state.thresholds = call_spec.state.thresholds.scale(timeout_scale)
        call = ScriptExecutor(call_spec, trace_buffer := TraceBuffer())
        try:
            # The executor counts the call, or a refusal of another would appear to be spurious.
            await executor.run_stream(call, trace_buffer, record, f"probe-{len(record.traces) + 1}")
        finally:
            streams = executor.completed_streams
            streams[:] = (stream for stream in streams if stream.trace not in record.traces)
        if (closed := call.closed) is None or not (closed.ok or closed.by == "harness"):
            return None
        return max(closed.at - trace_buffer.events[0].at - audio_s, 0.0), closed.ok

    return measure_latency


def estimate_duration_ms(spec: StreamSpec, directory: Path) -> int:
    """Returns the send time of `spec`, excluding waits for the server."""
    steps = getattr(spec, "steps", ())
    return sum(step.get_duration_ms(directory) for step in steps if isinstance(step, BaseStep))


def is_time_bound(violation: StreamViolation, stream: CompletedStream) -> bool:
    """Whether `violation` is of a time bound, or follows a timeout on its stream."""
    return bool(_TIME_BOUND_PATTERN.search(violation.expected)) or any(
        (type(event) is WaitFinished and not event.satisfied and event.since <= violation.at)
        or (type(event) is Closed and event.by == "harness" and event.at <= violation.at)
        for event in stream.events
    )
