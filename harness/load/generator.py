"""Opens and runs one worker's streams, and sends a report of their metrics each second."""

import contextlib
import fcntl
import gc
import math
import os
import resource
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import monotonic, process_time

import gevent
import psutil
from gevent.event import Event

from harness.audio.dataset import attach_dataset
from harness.core.events import Closed
from harness.core.executor import CallSpec, ScriptExecutor
from harness.core.transport import MAX_BACKLOG_BYTES
from harness.load.ipc import StartStage, WorkerSetup
from harness.load.send_batching import MAX_BATCH_S, BatchingScriptExecutor, IdleTask
from harness.load.stream_evaluator import StreamEvaluator, TraceSampler
from harness.protobuf.schema import Schema
from harness.protocol.base import Protocol
from harness.protocol.metrics import MetricsBuffer, MetricsRecorder, ResourceUsage, WorkerReport
from harness.protocol.rule_selection import was_raised_in_added_rule
from harness.protocol.workload import StreamParameters
from harness.support.errors import SetupError
from harness.support.redaction import get_registered_secrets
from harness.transports.http2 import ConnectError, LocalError, Pacer, Pool, Stream
from harness.transports.http2.pacer import round_to_start_grid
from harness.transports.http2.sockets import BlockedTime

SPARE_OBJECTS, OBJECTS_PER_STREAM = 50_000, 600

CREDENTIAL_RETRY_S = 5
MAX_OPEN_FILES = 1 << 20
EXPECTED_FILE_COUNT = 1 << 14  # more than one core has streams for

REPORT_INTERVAL_S = 1.0
EVALUATION_INTERVAL_S = 60.0  # for a long stream, so that a checkpoint has its violations
MIN_REPORTED_PAUSE_S = 0.1
MAX_CLOSE_DELAY_S = 2.0
# A busy worker evaluates later, which costs less and absorbs bursts, but delays its metrics.
DISPATCH_DELAY_PER_STREAM_S, MAX_DISPATCH_DELAY_S = 0.016, 8.0
MAX_LATE_REPORTS = 4  # consecutive ones, before the worker aborts
# Limits on unsent audio: the total of a worker's streams, and the floor of each stream's share.
BACKLOG_BUDGET_BYTES, MIN_BACKLOG_BYTES = 512 << 20, 256 << 10


def collect_garbage_if_needed(stream_count: int) -> None:
    """Collects only when there are more objects than `stream_count` streams account for.

    Automatic collection is disabled under load: with thousands of streams, even a young collection
    takes milliseconds. A stream that closes normally leaves no cycle, but exceptions do, and so may
    the other users of a locustfile.
    """
    new_object_count = gc.get_count()[0]  # allocations minus deallocations
    if new_object_count > SPARE_OBJECTS + stream_count * OBJECTS_PER_STREAM:
        gc.collect()


class WorkerContext:
    """The resources that a worker's stages share. `on_secret` receives each token of a login.

    Raises HarnessError if the audio or a secret is missing, or the target is unreachable.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        protocol: Protocol,
        audio_paths: Sequence[Path],
        on_secret: Callable[[str], None] | None = None,
    ) -> None:
        self.setup = setup
        self._on_secret = on_secret
        schema = Schema.from_bytes(setup.schema, setup.target.schema_source, setup.renames)
        client = protocol.create_client(schema, setup.endpoint, setup.settings)
        self.workload = protocol.get_workload_type()(
            client, attach_dataset(setup.audio, audio_paths)
        )
        self.rules = [rule for rule in protocol.rules if rule.id not in setup.skipped_rules]
        self.open_file_limit = _raise_open_file_limit()
        _reserve_file_descriptors(min(self.open_file_limit, EXPECTED_FILE_COUNT))
        self.pacer = Pacer()
        if (wait_s := self.workload.refresh_credentials(self._execute_call)) is not None:
            gevent.spawn(self._refresh_credentials, wait_s)
        gc.collect()
        gc.freeze()  # modules and the set-up live until exit, so no collection need visit them

    def create_pool(self, streams_per_connection: int = 1) -> Pool:
        connect_s = self.setup.settings.thresholds.connect_s
        return Pool(self.setup.endpoint, self.pacer, streams_per_connection, connect_s)

    def _execute_call(self, call_spec: CallSpec) -> ScriptExecutor:
        known_secrets = get_registered_secrets()
        with contextlib.closing(self.create_pool()) as pool:
            executor = ScriptExecutor(call_spec)
            call = pool.open(call_spec.method, call_spec.metadata, executor)
            executor.start(call, monotonic())
            call.wait()
        if self._on_secret:
            for secret in get_registered_secrets() - known_secrets:
                self._on_secret(secret)
        return executor

    def _refresh_credentials(self, wait_s: float | None) -> None:
        while wait_s is not None:
            gevent.sleep(wait_s)
            try:
                wait_s = self.workload.refresh_credentials(self._execute_call)
            except SetupError:  # if the token expires meanwhile, the streams fail
                wait_s = CREDENTIAL_RETRY_S


def _reserve_file_descriptors(count: int) -> None:
    """Linux pauses a threaded process for about 20 ms each time that its file table doubles."""
    with contextlib.suppress(OSError), open(os.devnull) as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD, count - 1))


def _raise_open_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    requested = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, requested), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class LoadGenerator:
    """One worker's share of one load stage."""

    def __init__(
        self, context: WorkerContext, stage: StartStage, send: Callable[[WorkerReport], None]
    ) -> None:
        self.profile = profile = stage.profile
        self.origin = monotonic()
        self.is_stopped = False
        self._context = context
        self._stage_number = stage.stage_number
        self._send = send
        workload = context.workload
        self._buffer = MetricsBuffer(
            workload.resolve_slos(profile), workload.primary_metric, self.origin, profile.warmup_s
        )
        self._trace_sampler = TraceSampler(context.setup, profile.name, self._buffer, stage.workers)
        self._pool = context.create_pool(profile.streams_per_connection)
        self._open_calls: dict[BatchingScriptExecutor, Stream] = {}
        self._peak_open_count = math.ceil(profile.streams / stage.workers)
        self._stream_time = BlockedTime()
        self._evaluation_queue: deque[tuple[float, set[StreamEvaluator]]] = deque()
        self._newest_cohort: set[StreamEvaluator] = set()
        self._process = psutil.Process()
        self._reported_until_s, self._usage = 0.0, self._read_usage(self.origin)
        self._min_reported_pause_s, self._late_report_count = MIN_REPORTED_PAUSE_S, 0
        context.pacer.on_pause = self._on_pause
        context.pacer.take_longest_pause_s()
        gc.disable()
        self._reporter = gevent.spawn(self._report_periodically)

    @property
    def elapsed_s(self) -> float:
        return monotonic() - self.origin

    @property
    def _max_dispatch_delay_s(self) -> float:
        return min(self._peak_open_count * DISPATCH_DELAY_PER_STREAM_S, MAX_DISPATCH_DELAY_S)

    def run_stream(self, parameters: StreamParameters, is_last: bool) -> bool:
        """Blocks this greenlet until the stream is evaluated. Returns whether the stream failed.

        `is_last` is true if the user has no later stream, so that evaluation may be deferred.
        """
        try:
            return self._execute_stream(parameters, is_last)
        except LocalError as error:
            self._abort(str(error))
        except Exception as error:
            self._on_internal_error(error)
        return True

    def stop(self) -> None:
        self.is_stopped = True
        for executor, call in list(self._open_calls.items()):
            _cancel_if_open(executor, call)

    def finish(self) -> None:
        self._reporter.kill()
        self._context.pacer.on_pause = lambda now, seconds: None
        self._pool.close()
        self._send_report(done=True)
        gc.enable()

    def _abort(self, problem: str, is_overloaded: bool = False) -> None:
        if not self.is_stopped:
            self._buffer.report.problem, self._buffer.report.is_overloaded = problem, is_overloaded
            self.stop()

    def _execute_stream(self, parameters: StreamParameters, is_last: bool) -> bool:
        self._context.pacer.run_due_sends()
        if self._stage_number:
            parameters.name = f"level-{self._stage_number}-{parameters.name}"
        recorder = MetricsRecorder(self._buffer, monotonic())
        call_spec, observer = self._context.workload.create_stream(
            self.profile, parameters, recorder
        )
        executor = BatchingScriptExecutor(
            call_spec, self._buffer.record_lateness, self._defer, self._max_dispatch_delay_s
        )
        evaluator = StreamEvaluator(
            parameters.name, executor, recorder, observer, self._context.rules, self._trace_sampler
        )
        cohort, closed = self._newest_cohort, None
        try:
            call = self._pool.open(call_spec.method, call_spec.metadata, executor)
            try:
                recorder.record_connection(now := monotonic(), call.peer)
                self._open_calls[executor] = call
                cohort.add(evaluator)
                self._stream_time.add(1, now)
                executor.start(call, round_to_start_grid(now))
                if not self.is_stopped:
                    call.wait()
            finally:  # Locust kills a user that it stops
                self._stream_time.add(-1, monotonic())
                self._open_calls.pop(executor, None)
                cohort.discard(evaluator)
                _cancel_if_open(executor, call)
            if is_last and executor.has_deferred_close and not self.is_stopped:
                self._await_idle(executor.dispatch_deferred_close)
        except ConnectError as error:
            closed = Closed(monotonic(), "UNAVAILABLE", str(error), "connection")
        finally:
            self._context.pacer.run_due_sends()
            executor.dispatch_deferred_close()
            closed = closed or executor.closed or Closed(monotonic(), "CANCELLED", "", "client")
            self._context.pacer.run_due_sends()
            evaluator.finish(closed)
        return bool(recorder.failure)

    def _defer(self, task: IdleTask, deadline: float) -> None:
        self._context.pacer.idle_tasks.add(partial(self._run_task, task), deadline)

    def _await_idle(self, task: IdleTask) -> None:
        """At the end of a stage, thousands of streams close while others still send audio."""
        done = Event()
        self._defer(lambda: (task(), done.set()), monotonic() + MAX_CLOSE_DELAY_S)
        done.wait(MAX_CLOSE_DELAY_S)

    def _run_task(self, task: IdleTask) -> None:
        try:
            task()
        except Exception as error:
            self._on_internal_error(error)

    def _on_internal_error(self, error: Exception) -> None:
        sys.excepthook(type(error), error, error.__traceback__)
        source = "A rule from --rules" if was_raised_in_added_rule(error) else "The harness itself"
        self._abort(f"{source} failed: {error!r}.")

    def _on_pause(self, now: float, seconds: float) -> None:
        if seconds > self._min_reported_pause_s:
            # Recording every pause in every stream would worsen an overload.
            self._min_reported_pause_s = seconds
            for executor in list(self._open_calls):
                executor.record_pause(now, seconds)
        # An overloaded pacer starves the greenlets, and a missing report means a failed worker.
        if self.elapsed_s - self._reported_until_s > 2 * REPORT_INTERVAL_S:
            self._late_report_count += 1
            if self._late_report_count >= MAX_LATE_REPORTS:
                problem = f"A worker is overloaded: {MAX_LATE_REPORTS} reports in a row were late."
                self._abort(problem, is_overloaded=True)
            self._send_report()

    def _report_periodically(self) -> None:
        while True:
            gevent.sleep(REPORT_INTERVAL_S - self.elapsed_s % REPORT_INTERVAL_S)
            self._late_report_count = 0
            self._evaluate_long_streams()
            self._limit_backlog()
            self._send_report()

    def _evaluate_long_streams(self) -> None:
        now = monotonic()
        self._evaluation_queue.append((now + EVALUATION_INTERVAL_S, self._newest_cohort))
        self._newest_cohort = set()
        while self._evaluation_queue and self._evaluation_queue[0][0] <= now:
            cohort = self._evaluation_queue.popleft()[1]
            for evaluator in cohort:
                evaluator.flush_evaluation()
                self._context.pacer.run_due_sends()
            if cohort:
                self._evaluation_queue.append((now + EVALUATION_INTERVAL_S, cohort))

    def _limit_backlog(self) -> None:
        stats = self._pool.stats
        if blocked_count := stats.window_blocked.calls + stats.socket_blocked.calls:
            max_bytes = min(
                max(BACKLOG_BUDGET_BYTES // blocked_count, MIN_BACKLOG_BYTES), MAX_BACKLOG_BYTES
            )
            for executor, call in list(self._open_calls.items()):
                if call.backlog_bytes > max_bytes:
                    executor.abort_call(monotonic(), "the server stopped reading")

    def _send_report(self, done: bool = False) -> None:
        now, report = monotonic(), self._buffer.take_report()
        usage = self._read_usage(now)
        report.stage_number, report.done = self._stage_number, done
        report.from_s, report.until_s = self._reported_until_s, now - self.origin
        report.usage = usage.add(self._usage, -1)
        report.unreachable = self._pool.unreachable
        report.longest_pause_s = self._context.pacer.take_longest_pause_s()
        report.unevaluated_s = MAX_BATCH_S + self._max_dispatch_delay_s
        report.memory_bytes = self._process.memory_info().rss
        self._reported_until_s, self._usage = report.until_s, usage
        self._min_reported_pause_s = MIN_REPORTED_PAUSE_S
        self._send(report)
        self._peak_open_count = max(self._peak_open_count, len(self._open_calls))
        collect_garbage_if_needed(self._peak_open_count)

    def _read_usage(self, now: float) -> ResourceUsage:
        stats = self._pool.stats
        return ResourceUsage(
            cpu_s=process_time(),
            stream_s=self._stream_time.get_seconds(now),
            paused_s=self._context.pacer.paused_s,
            window_blocked_s=stats.window_blocked.get_seconds(now),
            socket_blocked_s=stats.socket_blocked.get_seconds(now),
            bytes_sent=stats.bytes_sent,
            bytes_received=stats.bytes_received,
        )


def _cancel_if_open(executor: BatchingScriptExecutor, call: Stream) -> None:
    call.report_close()  # otherwise a failure that was just read would count as a cancellation
    if not executor.has_deferred_close:
        executor.cancel(monotonic(), "the run was stopped")
