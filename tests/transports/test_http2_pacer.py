"""When the pacer calls listeners, and how their exceptions propagate."""

import time
from math import inf
from types import SimpleNamespace

import gevent
import pytest

from harness.support.addresses import Endpoint
from harness.transports.http2 import Pacer, Pool
from harness.transports.http2.pacer import SEND_PRIORITY_S, round_to_start_grid
from tests.support.http2_client import (
    RecordingListener,
    create_pool,
    finish_call,
    start_call,
    wait_until,
)
from tests.support.http2_peer import (
    encode_data,
    encode_headers,
    encode_message,
    encode_trailers,
    make_reply_script,
    run_peer,
)

COMPLETE_RESPONSE = make_reply_script(
    encode_headers(), encode_data(encode_message(b"a") + encode_message(b"b")), encode_trailers()
)


def test_listeners_run_in_due_order_with_current_time(monkeypatch):
    clock, calls = SimpleNamespace(now=0.0), []
    monkeypatch.setattr("harness.transports.http2.pacer.monotonic", lambda: clock.now)
    pacer = Pacer()

    def schedule_stream(name, *times):
        def advance(now):
            calls.append((name, now))
            clock.now += 0.25
            return inf

        stream = SimpleNamespace(listener=SimpleNamespace(advance=advance))
        for due in times:
            pacer.schedule(stream, due)

    schedule_stream("third", 3)
    schedule_stream("second", 0.5, 2)
    schedule_stream("first", 4, 1)
    schedule_stream("fourth", 6)
    clock.now = 5
    pacer.run()
    assert calls == [("first", 5), ("second", 5.25), ("third", 5.5)]
    assert pacer.wake_at == pytest.approx(6, abs=0.001)
    clock.now = 10
    pacer.run()
    assert calls[3:] == [("fourth", 10)]
    assert pacer.wake_at == inf


def test_send_priority_ends_after_its_time_limit(monkeypatch):
    clock, advance_times = SimpleNamespace(now=0.0), []
    monkeypatch.setattr("harness.transports.http2.pacer.monotonic", lambda: clock.now)
    pacer = Pacer()
    gevent.sleep(0.001)  # starts a hub iteration
    always_due = SimpleNamespace(advance=lambda now: advance_times.append(now) or now)
    pacer.schedule(SimpleNamespace(listener=always_due), 0)
    for fraction in (0.25, 0.75, 1.25, 1.75):
        clock.now = fraction * SEND_PRIORITY_S
        pacer.run_due_sends()
    pacer._timer.close()
    assert advance_times == [0.25 * SEND_PRIORITY_S, 0.75 * SEND_PRIORITY_S]


def test_calls_on_same_start_grid_point_share_a_slot():
    pacer, origins = Pacer(), [round_to_start_grid(1000.0005 + n / 1000) for n in range(8)]
    assert origins == pytest.approx([1000] * 4 + [1000.004] * 4, abs=0.0001, rel=0)
    pacer.schedule(SimpleNamespace(), origins[0] + 360 * 0.1)
    assert pacer.wake_at == pytest.approx(1036, abs=1e-6, rel=0)
    pacer.schedule(stream := SimpleNamespace(), origins[3] + 36)
    assert len(stream.slot) == 2
    pacer._timer.close()


def test_always_due_listener_runs_at_most_once_per_tick():
    times = []

    class AlwaysDueListener(RecordingListener):
        def advance(self, now):
            times.append(now)
            return 0.0 if len(times) < 51 else None

    with run_peer(make_reply_script()) as port:
        finish_call(start_call(create_pool(port), listener=AlwaysDueListener()))
    assert times[-1] - times[1] >= 0.045


def test_a_message_that_ends_a_wait_advances_before_the_next_message():
    class WaitingListener(RecordingListener):
        def on_message(self, now, message):
            self.messages.append(message)
            return message == b"a"

        def advance(self, now):
            if self.messages:
                self.messages.append("advance")
            return super().advance(now)

    with run_peer(COMPLETE_RESPONSE) as port:
        assert finish_call(start_call(create_pool(port), listener=WaitingListener())).messages[
            :3
        ] == [
            b"a",
            "advance",
            b"b",
        ]


def test_no_message_is_delivered_after_listener_cancels():
    class CancellingListener(RecordingListener):
        def on_message(self, now, message):
            self.call.cancel()
            assert not self.closes
            super().on_message(now, message)
            return True

    with run_peer(COMPLETE_RESPONSE) as port:
        call = finish_call(start_call(create_pool(port), listener=CancellingListener()))
    assert (call.messages, call.by) == ([b"a"], "client")


@pytest.mark.parametrize("method", ["advance", "on_headers", "on_message", "on_close"])
def test_listener_exception_reaches_waiter_and_pacer_continues(method):
    faulty = RecordingListener()
    setattr(faulty, method, lambda *arguments: 1 / 0)
    with run_peer(make_reply_script() if method == "advance" else COMPLETE_RESPONSE) as port:
        pool = Pool(Endpoint("127.0.0.1", port), pacer := Pacer())
        with pytest.raises(ZeroDivisionError):
            finish_call(start_call(pool, listener=faulty))
        assert pool.connection_count == 0
    with run_peer(make_reply_script()) as port:  # the call stays open until the first tick
        healthy, times = RecordingListener(), []
        healthy.advance = times.append
        finish_call(start_call(Pool(Endpoint("127.0.0.1", port), pacer), listener=healthy))
        assert len(times) == 1


def test_listener_exception_without_waiter_is_printed(capsys):
    faulty = RecordingListener()
    faulty.advance = lambda now: 1 / 0
    with run_peer(make_reply_script()) as port:
        start_call(create_pool(port), listener=faulty)
        wait_until(lambda: faulty.closes)
    assert faulty.by == "harness"
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_loop_pause_is_reported_before_delayed_responses():
    pacer, listener = Pacer(), RecordingListener()
    pacer.on_pause = lambda now, seconds: listener.messages.append("pause")
    with run_peer(COMPLETE_RESPONSE) as port:
        start_call(Pool(Endpoint("127.0.0.1", port), pacer), listener=listener)
        time.sleep(0.05)
        assert finish_call(listener).messages[0] == "pause"
    assert pacer.paused_s >= pacer.take_longest_pause_s() >= 0.045
    assert pacer.take_longest_pause_s() == 0


def test_report_close_delivers_pending_close_once():
    with run_peer(make_reply_script()) as port:
        listener = start_call(create_pool(port))
        listener.call.report_close()
        listener.call.close(0, "INTERNAL", "pending close", "server")
        assert not listener.closes
        listener.call.report_close()
        assert listener.code == "INTERNAL"
        gevent.sleep(0.01)
        finish_call(listener)
