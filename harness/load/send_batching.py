"""Sends a stream's requests on schedule from pre-encoded batches, and defers all other work.

With thousands of streams, a stream's objects leave the CPU caches between its sends. Precomputed
steps are therefore encoded some seconds ahead, and the send path only logs send and receive times.
The stream state later receives the same events, in the same order, as from `ScriptExecutor`.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from harness.core.events import AnnotationAdded, Event, SchedulerDelay, Sent
from harness.core.executor import MIN_REPORTED_DELAY_S, CallSpec, Codec, ScriptExecutor
from harness.core.script import (
    MAX_PERIODIC_SEND_S,
    EncodedChunks,
    PeriodicSend,
    PrecomputableStep,
    PrecomputedSteps,
    Send,
)
from harness.core.transport import ClosedBy

MAX_BUFFERED_BYTES = 16 * 1024  # of one stream's responses
ENTRY_BYTES = 96  # so that a flood of empty responses counts too
BATCHING_DELAY_RATIO = 0.6  # of `max_dispatch_delay_s`

IdleTask = Callable[[], object]
Defer = Callable[[IdleTask, float], object]  # takes a task and its deadline

LOOKAHEAD_S = 2.0
SIMULTANEOUS_S = 0.001
MAX_BATCH_S = LOOKAHEAD_S + MAX_PERIODIC_SEND_S

Payloads = Sequence[bytes | None] | EncodedChunks  # of one step; None for an annotation


class BatchingScriptExecutor(ScriptExecutor):
    """`on_send` receives each request's delay at once. `defer` receives low-priority tasks.

    A batch's events are dispatched up to `max_dispatch_delay_s` after its last send: part of that
    time accumulates more events, and the remainder waits for the event loop to be idle.

    A close with status OK is deferred until `dispatch_deferred_close` or a second close.
    """

    __slots__ = (
        "_action_index",
        "_batch_end",
        "_buffered_bytes",
        "_defer",
        "_dispatch_at",
        "_dispatched_count",
        "_later_payloads",
        "_log",
        "_max_dispatch_delay_s",
        "_next_precomputed",
        "_ok_close",
        "_payloads",
        "_pending_events",
        "_precomputed",
        "_step_end",
        "_step_start",
        "_times",
    )

    def __init__(
        self,
        call_spec: CallSpec,
        on_send: Callable[[float], None],
        defer: Defer,
        max_dispatch_delay_s: float = 0,
    ) -> None:
        super().__init__(call_spec, on_send=on_send, keep_precomputed=True)
        self._defer = defer
        self._max_dispatch_delay_s = max_dispatch_delay_s
        self._dispatch_at = 0.0
        self._precomputed: PrecomputedSteps | None = None  # None outside such steps
        self._next_precomputed: PrecomputableStep | None = None  # the first after the batch
        # Indices into the actions of the current batch.
        self._action_index = self._dispatched_count = 0
        self._step_start = self._step_end = self._batch_end = 0
        self._times = array("d")
        self._payloads: Payloads = ()
        self._later_payloads: list[Payloads] = []  # in reverse order
        self._pending_events: Iterator[Event] = iter(())  # of the batch being dispatched
        # Flat triples: the count of actions done, the time, and a reply, a `SchedulerDelay` or the
        # next batch's events. A tuple for each triple would add a cache miss.
        self._log: list[Any] = []
        self._buffered_bytes = 0
        self._ok_close: tuple[float, str] | None = None  # its time and details

    @property
    def has_deferred_close(self) -> bool:
        return self._ok_close is not None

    def advance(self, now: float) -> float | None:
        if self._ok_close is not None:
            return None
        while self._precomputed is not None:
            index, times = self._action_index, self._times
            if (due := times[index]) > now:
                return due
            if index == self._step_end:
                if index == self._batch_end:
                    self._advance_batch()
                    continue
                self._payloads = self._later_payloads.pop()
                self._step_start, self._step_end = index, index + len(self._payloads)
            if (delay_s := now - due) > MIN_REPORTED_DELAY_S:
                self._log += index, now, SchedulerDelay(now, delay_s)
            if (payload := self._payloads[index - self._step_start]) is not None:
                self.call.send(payload)
                self.on_send(delay_s)
            times[index] = now
            self._action_index = index = index + 1
            if index == self._batch_end:
                self.enforce_backlog_limit(now)
                self._defer(self._advance_batch, times[index])
            elif (due := times[index]) > now:
                return due
        step_due = super().advance(now)
        if (
            step_due is None
            or type(step := self.current_step) is not PrecomputedSteps
            or step_due > now
        ):
            return step_due
        self._precomputed, self._next_precomputed = step, next(step.steps, None)
        self._dispatch_at = now + self._max_dispatch_delay_s * BATCHING_DELAY_RATIO
        self._prepare_batch(step)
        return self.advance(now)

    def on_message(self, now: float, message: bytes) -> bool:
        if self._precomputed is None:
            return super().on_message(now, message)
        self._log += self._action_index, now, message
        self._buffered_bytes += len(message) + ENTRY_BYTES
        if self._buffered_bytes > MAX_BUFFERED_BYTES:
            self.dispatch_buffered_events()
        return False

    def on_close(self, now: float, code: str, details: str, by: ClosedBy) -> None:
        if self._ok_close is None and self.closed is None and (code, by) == ("OK", "server"):
            self._ok_close = now, details
        else:
            self.dispatch_deferred_close()
            self._close(now, code, details, by)

    def dispatch_deferred_close(self) -> None:
        if self._ok_close is not None:
            (now, details), self._ok_close = self._ok_close, None
            self._close(now, "OK", details, "server")

    def record_pause(self, now: float, seconds: float) -> None:
        if self._ok_close is not None:
            return
        if self._precomputed is None:
            super().record_pause(now, seconds)
        else:
            self._log += self._action_index, now, SchedulerDelay(now, seconds)

    def dispatch_buffered_events(self) -> None:
        log, self._log, self._buffered_bytes = self._log, [], 0
        log += self._action_index, 0, None
        dispatch, pending_events, dispatched_count, entries = (
            self.dispatch,
            self._pending_events,
            self._dispatched_count,
            iter(log),
        )
        self._dispatched_count = self._action_index  # now, since an event may close the call
        for action_count, received_at, entry in zip(entries, entries, entries, strict=True):
            while dispatched_count < action_count:
                dispatch(next(pending_events))
                dispatched_count += 1
            if type(entry) is bytes:
                ScriptExecutor.on_message(self, received_at, entry)
                if self.closed is not None:  # the reply exceeded a limit
                    return
            elif type(entry) is SchedulerDelay:
                dispatch(entry)
            elif entry is not None:
                pending_events, dispatched_count = entry, 0
        self._pending_events = pending_events

    def _close(self, now: float, code: str, details: str, by: ClosedBy) -> None:
        if self._precomputed is not None:
            self._precomputed = None
            self.dispatch_buffered_events()
        super().on_close(now, code, details, by)

    def _advance_batch(self) -> None:
        precomputed = self._precomputed
        if (
            precomputed is None
            or self._action_index < self._batch_end
            or self._ok_close is not None
        ):
            return
        last_send_time = self._times[-2]
        self._prepare_batch(precomputed)
        if self._precomputed is not None and last_send_time >= self._dispatch_at:
            self._dispatch_at = last_send_time + self._max_dispatch_delay_s * BATCHING_DELAY_RATIO
            self._defer(
                self.dispatch_buffered_events,
                self._times[0] + self._max_dispatch_delay_s * (1 - BATCHING_DELAY_RATIO),
            )

    def _prepare_batch(self, precomputed: PrecomputedSteps) -> None:
        if self._next_precomputed is None:
            self.dispatch_buffered_events()
            self._precomputed = None
            self.select_next_step()
            return
        batch = SendBatch(
            self._next_precomputed, precomputed, self.schedule_origin, self.call_spec.codec
        )
        self._log += self._action_index, 0, batch.events
        self._times, self._later_payloads = batch.times, batch.payloads[::-1]
        self._batch_end, self._action_index, self._step_end = len(batch.times) - 1, 0, 0
        self._next_precomputed = batch.next_step


class SendBatch:
    """A sequence of actions, each a request or an annotation.

    `times` holds each action's due time, then that of the next step. The executor overwrites each
    entry with the actual time before it takes the action's event from `events`.
    """

    __slots__ = ("events", "next_step", "payloads", "times")

    def __init__(
        self, first: PrecomputableStep, precomputed: PrecomputedSteps, origin: float, codec: Codec
    ) -> None:
        self.times = due_times = array("d")
        self.payloads: list[Payloads] = []
        steps: list[PrecomputableStep] = []
        step: PrecomputableStep | None = first
        until = first.due + LOOKAHEAD_S
        # A batch ends only at a gap that leaves time to encode the next one.
        while step is not None and (
            step.due < until or origin + step.due < due_times[-1] + SIMULTANEOUS_S
        ):
            if isinstance(step, PeriodicSend):
                due_times.fromlist(step.get_due_times(origin))
                self.payloads.append(codec.encode_periodic_send(step))
            else:
                due_times.append(origin + step.due)
                payload = (
                    codec.encode(step.message, step.attachment) if type(step) is Send else None
                )
                self.payloads.append((payload,))
            steps.append(step)
            step = next(precomputed.steps, None)
        self.next_step = step
        self.events = chain.from_iterable(
            _generate_events(steps, iter(due_times[:]), iter(due_times))
        )
        due_times.append(due_times[-1] + precomputed.idle_s if step is None else origin + step.due)


def _generate_events(
    steps: list[PrecomputableStep], due_times: Iterator[float], times: Iterator[float]
) -> Iterator[Iterable[Event]]:
    for step in steps:
        if isinstance(step, PeriodicSend):
            yield map(
                Sent, islice(times, step.count), due_times, step.iter_messages(), strict=False
            )
        else:
            at, due = next(times), next(due_times)
            yield (
                Sent(at, due, step.message)
                if type(step) is Send
                else AnnotationAdded(at, step.message),
            )
