"""`BatchingScriptExecutor` gives the same requests and events as `ScriptExecutor`."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.events import Closed, Received, Sent
from harness.core.executor import RESPONSE_BURST_COUNT, CallSpec, ScriptExecutor
from harness.core.script import Annotate, HalfClose, PrecomputedSteps, Send
from harness.load.send_batching import MAX_BATCH_S, MAX_BUFFERED_BYTES, BatchingScriptExecutor
from harness.mllp.script_builder import Packetiser
from harness.translate.chunker import BYTES_PER_MS, AudioChunker
from tests.support.executor_fakes import EventRecorder, FakeCall


def generate_steps(chunker, lengths_ms):
    for index, ms in enumerate(lengths_ms):
        yield Annotate(chunker.due, index)
        yield from chunker.send_audio(memoryview(bytes([index]) * (ms * BYTES_PER_MS)))
        yield Send(chunker.due, "flush")


def generate_script(chunker, lengths_ms):
    yield Send(0, "config")
    yield PrecomputedSteps(0, generate_steps(chunker, lengths_ms))
    yield from generate_steps(chunker, [300])
    yield PrecomputedSteps(chunker.due, generate_steps(chunker, lengths_ms[1:]), idle_s=0.5)
    yield HalfClose(chunker.due + 0.5 * bool(lengths_ms[1:]))


def start_executor(create_executor, script):
    recorder, call = EventRecorder(), FakeCall()
    executor = create_executor(CallSpec("/method", script, call, recorder))
    executor.start(call, 100.0)
    return executor, recorder, call


def create_batching_executor(call_spec, tasks=None, on_send=lambda seconds: None, max_delay_s=0):
    def defer(task, deadline):
        if tasks is not None:
            tasks.append((deadline, task))

    return BatchingScriptExecutor(call_spec, on_send, defer, max_delay_s)


def run_tasks(tasks, due_by=math.inf):
    while due := [entry for entry in tasks if entry[0] <= due_by]:
        tasks.remove(due[0])
        due[0][1]()


OPERATIONS = st.one_of(
    st.just(("advance",)),
    st.tuples(st.just("on_message"), st.sampled_from([b"", b"small", bytes(MAX_BUFFERED_BYTES)])),
    st.just(("record_pause", 0.2)),
    st.just(("idle",)),
)


@pytest.mark.parametrize("chunker", [AudioChunker, Packetiser])
@given(
    lengths_ms=st.lists(st.integers(0, 5000), min_size=1, max_size=4),
    operations=st.lists(
        st.tuples(st.sampled_from([0.001, 0.03, 0.1, 1.5]), OPERATIONS), max_size=60
    ),
    max_delay_s=st.sampled_from([0, 3, 8]),
)
def test_the_same_requests_leave_and_the_same_events_arrive(
    chunker, lengths_ms, operations, max_delay_s
):
    outcomes, tasks = [], []
    for create_executor in (
        ScriptExecutor,
        lambda call_spec: create_batching_executor(call_spec, tasks, max_delay_s=max_delay_s),
    ):
        executor, recorder, call = start_executor(
            create_executor, generate_script(chunker(), lengths_ms)
        )
        # Offset from the due times, where floating-point rounding would decide the order.
        now, return_values = 100.0001, []
        for pause_s, (method, *arguments) in operations:
            now += pause_s
            if method == "idle":
                run_tasks(tasks)
            else:
                return_values.append(getattr(executor, method)(now, *arguments))
        executor.on_close(now, "OK", "", "server")
        executor.record_pause(now + 1, 0.5)
        executor.cancel(now + 1)
        events = [(type(e), e.at, getattr(e, "message", None)) for e in recorder.events]
        times = [getattr(e, "due", getattr(e, "seconds", 0)) for e in recorder.events]
        outcomes.append((call.sent, events, [*times, *(value or 0 for value in return_values)]))
    plain, batched = outcomes
    assert batched[:2] == plain[:2]
    assert batched[2] == pytest.approx(plain[2], abs=1e-9)


def test_send_delay_is_reported_at_once():
    lateness = []
    script = generate_script(AudioChunker(), [60_000])
    executor, _, _ = start_executor(
        lambda call_spec: create_batching_executor(call_spec, None, lateness.append), script
    )
    executor.advance(100.25)
    assert lateness == pytest.approx([0.25, 0.15, 0.05])


@pytest.mark.parametrize("max_delay_s", [0, 3, 8])
def test_a_busy_loop_dispatches_each_reply_within_a_batch_and_the_maximum_delay(max_delay_s):
    tasks, oldest_s = [], 0
    script = generate_script(AudioChunker(), [1900, 2000, 700, 5100] * 6)
    executor, recorder, _ = start_executor(
        lambda call_spec: create_batching_executor(call_spec, tasks, max_delay_s=max_delay_s),
        script,
    )
    for replies, now in enumerate(100.001 + tenth / 10 for tenth in range(500)):
        executor.advance(now)
        run_tasks(tasks, due_by=now)
        oldest_s = max(oldest_s, (replies - len(recorder.get_events(Received))) / 10)
        executor.on_message(now, b"")
    assert max_delay_s < oldest_s <= MAX_BATCH_S + max_delay_s


def test_dispatch_is_deferred_when_a_flush_directly_follows_a_periodic_send():
    tasks = []
    script = generate_script(AudioChunker(), [2000, 2000, 2000])
    executor, recorder, call = start_executor(
        lambda call_spec: create_batching_executor(call_spec, tasks), script
    )
    due = executor.advance(102.01)
    assert call.sent[-1][0] == "flush"
    assert len(recorder.get_events(Sent)) == 1
    run_tasks(tasks)
    assert len(recorder.get_events(Sent)) == len(call.sent) == 22
    assert executor.advance(102.02) == due == pytest.approx(102.1)


def test_an_error_status_is_dispatched_at_once_and_an_ok_status_is_deferred():
    failed, completed = (
        start_executor(create_batching_executor, generate_script(AudioChunker(), [60_000]))[0]
        for _ in range(2)
    )
    failed.on_close(100.1, "INTERNAL", "", "server")
    assert failed.closed.code == "INTERNAL"
    completed.on_close(100.1, "OK", "fine", "server")
    assert (completed.closed, completed.has_deferred_close, completed.advance(101)) == (
        None,
        True,
        None,
    )
    completed.dispatch_deferred_close()
    assert completed.closed == Closed(100.1, "OK", "fine", "server")


def test_the_response_limit_aborts_a_call_during_a_periodic_send():
    executor, recorder, call = start_executor(
        create_batching_executor, generate_script(AudioChunker(), [60_000])
    )
    executor.advance(100.15)
    for _ in range(RESPONSE_BURST_COUNT + 35):
        executor.on_message(100.16, b"")
    executor.advance(100.25)
    for _ in range(RESPONSE_BURST_COUNT):
        executor.on_message(100.26, b"")
    assert "flood" in executor.closed.details
    assert call.cancelled
    assert recorder.events[-1] == executor.closed
    assert max(event.at for event in recorder.events) == executor.closed.at
    assert executor.advance(101) is None
