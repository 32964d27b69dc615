"""ScriptExecutor on a fake clock."""

from harness.core.events import Closed, SchedulerDelay, Sent, WaitFinished
from harness.core.executor import RESPONSE_BURST_COUNT, CallSpec, ScriptExecutor
from harness.core.script import Send, Wait
from harness.core.transport import MAX_BACKLOG_BYTES
from tests.support.executor_fakes import EventRecorder, FakeCall


def start_executor(*steps):
    recorder, call = EventRecorder(), FakeCall()
    executor = ScriptExecutor(CallSpec("/method", iter(steps), call, recorder))
    executor.start(call, 100)
    return executor, recorder, call


def test_late_step_does_not_delay_later_steps():
    executor, recorder, _ = start_executor(Send(1, "a"), Send(2, "b"), Send(3, "c"))
    assert executor.advance(100) == 101
    assert executor.advance(102.5) == 103
    assert [(sent.due, sent.at) for sent in recorder.get_events(Sent)] == [
        (101, 102.5),
        (102, 102.5),
    ]
    assert [delay.seconds for delay in recorder.get_events(SchedulerDelay)] == [1.5, 0.5]


def test_response_ends_wait_and_shifts_schedule():
    ready_flags = []
    executor, recorder, _ = start_executor(
        Wait(1, "a response", lambda: bool(ready_flags), 10), Send(1.5, "a")
    )
    assert executor.advance(101) == 111
    assert not executor.on_message(102, b"not yet")
    ready_flags.append(True)
    assert executor.on_message(104, b"now")
    assert executor.advance(104) == 104.5
    assert recorder.get_events(WaitFinished) == [WaitFinished(104, 101, "a response", True)]


def test_event_loop_pause_extends_wait():
    executor, recorder, _ = start_executor(Wait(0, "a response", lambda: False, 10))
    executor.advance(100)
    executor.record_pause(110, 4)
    assert executor.advance(110) == 114
    executor.advance(114)
    assert recorder.get_events(WaitFinished) == [WaitFinished(114, 100, "a response", False)]


def test_call_is_aborted_after_close_timeout():
    executor, recorder, call = start_executor(Send(0, "a"))
    assert executor.advance(100) == 115
    assert executor.advance(115) is None
    assert call.cancelled
    executor.on_close(116, "OK", "", "server")
    assert [(closed.at, closed.by) for closed in recorder.get_events(Closed)] == [(115, "harness")]


def test_call_is_aborted_when_backlog_exceeds_limit():
    executor, _, call = start_executor(Send(0, "a"), Send(1, "b"))
    call.backlog_bytes = MAX_BACKLOG_BYTES + 1
    assert executor.advance(100) is None
    assert executor.closed.details == "the server stopped reading"


def test_response_limit_aborts_flood_but_not_steady_stream():
    steady, _, _ = start_executor()
    flooded, _, _ = start_executor()
    for count in range(5 * RESPONSE_BURST_COUNT):
        steady.on_message(100 + count / 20, b"x" * 10_000)
        flooded.on_message(100 + count / 10_000, b"x")
    assert steady.closed is None
    assert "flood" in flooded.closed.details
