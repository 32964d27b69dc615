"""Executes one script on one call and emits the resulting events. Both transports drive it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from harness.core.events import (
    AnnotationAdded,
    Closed,
    DecodeFailed,
    Event,
    HalfClosed,
    Message,
    Opened,
    Received,
    SchedulerDelay,
    Sent,
    WaitFinished,
)
from harness.core.script import (
    Annotate,
    Cancel,
    Drop,
    EncodedChunks,
    HalfClose,
    PeriodicSend,
    PrecomputedSteps,
    RunCallback,
    Script,
    Send,
    Step,
    Wait,
    expand_script,
)
from harness.core.state import StreamState
from harness.core.transport import MAX_BACKLOG_BYTES, Call, ClosedBy, Metadata
from harness.support.redaction import SecretRedactor

MIN_REPORTED_DELAY_S = 0.02
MAX_DETAILS_CHARACTERS = 1000
# Response limits: an initial burst plus a rate. Both are far above those of a real stream.
RESPONSE_BURST_COUNT, RESPONSES_PER_S = 2000, 200
RESPONSE_BURST_BYTES, RESPONSE_BYTES_PER_S = 16 << 20, 8 << 20


class ResponseDecodeError(Exception):
    pass


class Codec(Protocol):
    """Converts between messages and the target's wire format. Each call has its own codec."""

    __slots__ = ()

    def encode(self, message: Any, attachment: Any) -> bytes: ...

    def encode_periodic_send(self, series: PeriodicSend) -> list[bytes] | EncodedChunks:
        """Returns the result of `encode` for each request of `series`."""
        return list(
            map(self.encode, series.iter_messages(), series.iter_attachments(), strict=False)
        )

    def decode(self, payload: bytes) -> Message:
        """Raises ResponseDecodeError if `payload` does not match the schema."""


@dataclass(slots=True)
class CallSpec:
    """The method, script, codec, state and metadata of one call."""

    method: str  # the path, such as /package.Service/Method
    script: Script
    codec: Codec
    state: StreamState
    metadata: Metadata = ()
    redactor: SecretRedactor = field(default_factory=SecretRedactor)
    summary: dict[str, Any] = field(default_factory=dict)  # passed to the scenario's other streams
    drops_connection: bool = False  # the script has a `Drop` step
    # Emitted when the call opens, since a rejection may precede the script's first step.
    annotations: tuple[Message, ...] = ()
    on_start: Callable[[ScriptExecutor], None] | None = None  # runs before the first event


class ScriptExecutor:
    """The `Listener` of one call. `record` receives each event before the stream state does.

    `on_send` receives the delay of each request after its due time, in seconds.

    With `keep_precomputed`, a `PrecomputedSteps` is not expanded: `advance` stops with it as
    `current_step`. A subclass then sends it on `call`, with due times relative to
    `schedule_origin`, passes its events to `dispatch`, calls `enforce_backlog_limit`, and resumes
    the script with `select_next_step`. A subclass may replace `dispatch` to intercept all events.
    """

    # Slots reduce CPU cache misses when a load worker runs thousands of executors.
    __slots__ = (
        "_decode",
        "_initial_annotations",
        "_paused_s",
        "_record",
        "_response_bytes",
        "_response_count",
        "_script",
        "_script_ended_at",
        "_wait",
        "_wait_started_at",
        "call",
        "call_spec",
        "closed",
        "closed_callback",
        "current_step",
        "dispatch",
        "headers",
        "last_response_bytes",
        "on_send",
        "opened_at",
        "ready_callback",
        "schedule_origin",
    )

    def __init__(
        self,
        call_spec: CallSpec,
        record: Callable[[Event], None] | None = None,
        *,
        on_send: Callable[[float], None] = lambda delay_s: None,
        keep_precomputed: bool = False,
    ) -> None:
        self.on_send = on_send
        self.call_spec = call_spec
        self.closed: Closed | None = None
        self.headers: Metadata = ()
        self.closed_callback: Callable[[Closed], None] = lambda closed: None
        self.ready_callback: Callable[[], None] = lambda: None  # an annotation ended a wait
        self._record = record
        self.dispatch = call_spec.state.observe if record is None else self._record_and_observe
        self._decode = call_spec.codec.decode
        self._script = expand_script(call_spec.script, keep_precomputed)
        self.opened_at: float | None = None
        self._initial_annotations = call_spec.annotations  # added before the call opened
        self.current_step: Step | None = None
        self._wait: Wait | None = None
        self._wait_started_at = 0.0
        self._paused_s = 0.0  # since the current wait began
        self._script_ended_at: float | None = None
        self._response_count = self._response_bytes = self.last_response_bytes = 0

    def start(self, call: Call, now: float) -> None:
        """Starts the schedule at `now`. The transport then calls `advance`."""
        self.call = call
        self.opened_at = self.schedule_origin = now
        if self.call_spec.on_start:
            self.call_spec.on_start(self)
        self.dispatch(Opened(now, self.call_spec.method))
        for annotation in self._initial_annotations:
            self.dispatch(AnnotationAdded(now, annotation))
        self.select_next_step()

    def advance(self, now: float) -> float | None:
        if self.closed is not None:
            return None
        if self._wait is not None and (deadline := self._poll_wait(self._wait, now)):
            return deadline
        while (step := self.current_step) is not None:
            due = self.schedule_origin + step.due
            if due > now or type(step) is PrecomputedSteps:  # see `keep_precomputed`
                return due
            if now - due > MIN_REPORTED_DELAY_S:
                self.dispatch(SchedulerDelay(now, now - due))
            if type(step) is Send:
                self._send(step, due, now)
            elif type(step) is Wait:
                self._wait, self._wait_started_at, self._paused_s = step, now, 0.0
                return self.advance(now)
            else:
                self._execute_step(step, now)
            if self.closed is not None:
                return None
            self.current_step = next(self._script, None)
        return self._wait_for_status(now)

    def select_next_step(self) -> None:
        self.current_step = next(self._script, None)

    def on_headers(self, now: float, headers: Metadata) -> None:
        self.headers = headers

    def on_message(self, now: float, message: bytes) -> bool:
        if self.closed is not None:
            return False
        self._response_count += 1
        self.last_response_bytes = size = len(message)
        self._response_bytes += size
        if (
            self._response_count > RESPONSE_BURST_COUNT
            or self._response_bytes > RESPONSE_BURST_BYTES
        ):
            self._enforce_response_limits(now)
            if self.closed is not None:
                return False
        if self.call_spec.redactor.message_secrets:
            message = self.call_spec.redactor.redact_message(message)
        try:
            response = self._decode(message)
        except ResponseDecodeError as error:
            self.dispatch(DecodeFailed(now, str(error)))
            return False
        self.dispatch(Received(now, response))
        return self._wait is not None and self._wait.until()

    def on_close(self, now: float, code: str, details: str, by: ClosedBy) -> None:
        if self.closed is None:
            details = self.call_spec.redactor.redact_text(details)[:MAX_DETAILS_CHARACTERS]
            self.closed = Closed(now, code, details, by)
            self.dispatch(self.closed)
            self.closed_callback(self.closed)

    def annotate(self, now: float, message: Message) -> None:
        if self.opened_at is None:
            self._initial_annotations += (message,)
        elif self.closed is None:
            self.dispatch(AnnotationAdded(now, message))
            if self._wait is not None and self._wait.until():
                self.ready_callback()

    def record_pause(self, now: float, seconds: float) -> None:
        """Records an event loop stall of `seconds`, which delayed the timestamps of responses."""
        if self.opened_at is not None and self.closed is None:
            self._paused_s += seconds
            self.dispatch(SchedulerDelay(now, seconds))

    def cancel(self, now: float, reason: str = "cancelled") -> None:
        self.on_close(now, "CANCELLED", reason, "client")
        self.call.cancel()

    def abort_call(self, now: float, reason: str) -> None:
        self.on_close(now, "CANCELLED", reason, "harness")
        self.call.cancel()

    def _send(self, step: Send, due: float, now: float) -> None:
        self.on_send(now - due)
        self.dispatch(Sent(now, due, step.message))
        self.call.send(self.call_spec.codec.encode(step.message, step.attachment))
        self.enforce_backlog_limit(now)

    def enforce_backlog_limit(self, now: float) -> None:
        if self.call.backlog_bytes > MAX_BACKLOG_BYTES:
            self.abort_call(now, "the server stopped reading")

    def _execute_step(self, step: Step, now: float) -> None:
        match step:
            case Annotate():
                self.annotate(now, step.message)
            case RunCallback():
                step.action()
            case HalfClose():
                self.dispatch(HalfClosed(now))
                self.call.half_close()
            case Cancel():
                self.cancel(now)
            case Drop():
                self.on_close(now, "CANCELLED", "connection dropped", "client")
                self.call.drop()

    def _poll_wait(self, wait: Wait, now: float) -> float | None:
        deadline = self._wait_started_at + wait.timeout + self._paused_s
        satisfied = wait.until()
        if not satisfied and now < deadline:
            return deadline
        self.dispatch(WaitFinished(now, self._wait_started_at, wait.reason, satisfied))
        self.schedule_origin = now - wait.due
        self._wait = None
        self.select_next_step()
        return None

    def _wait_for_status(self, now: float) -> float | None:
        timeout_s = self.call_spec.state.thresholds.close_s
        if self._script_ended_at is None:
            self._script_ended_at = now
        if now < self._script_ended_at + timeout_s:
            return self._script_ended_at + timeout_s
        self.abort_call(now, f"no status within {timeout_s:g} s of the last step (close_s)")
        return None

    def _enforce_response_limits(self, now: float) -> None:
        age_s = now - (self.opened_at or 0)
        max_count = RESPONSE_BURST_COUNT + RESPONSES_PER_S * age_s
        max_bytes = RESPONSE_BURST_BYTES + RESPONSE_BYTES_PER_S * age_s
        if self._response_count > max_count or self._response_bytes > max_bytes:
            self.abort_call(
                now,
                f"response flood: {self._response_count} responses and {self._response_bytes} "
                f"bytes in {age_s:.1f} s (limits: {int(max_count)} and {int(max_bytes)})",
            )

    def _record_and_observe(self, event: Event) -> None:
        assert self._record is not None
        self._record(event)
        self.call_spec.state.observe(event)
