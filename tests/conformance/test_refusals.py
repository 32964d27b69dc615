"""Spurious refusals are distinguished from a stream limit."""

import asyncio
import itertools
from types import SimpleNamespace

import grpc
import pytest

from harness.conformance.executor import ConcurrencyHistory
from harness.core.events import Closed, Opened, Received, Sent
from harness.core.settings import Thresholds
from tests.support.cli import run_harness
from tests.support.vendor import respond_with_placeholder, run_vendor_server

RULE = "lifecycle.no-spurious-unavailable"


def record_call(history, opened_at, closed_at, *, is_refused=False, by="server", open_count=0):
    was_served = not is_refused and by == "server"
    state = SimpleNamespace(
        was_served=was_served, is_rejected_for_capacity=is_refused, thresholds=Thresholds()
    )
    closed = Closed(closed_at, "OK", "", by)
    events = [Opened(opened_at, ""), Received(opened_at + 1, None), Sent(closed_at - 1, 0, None)]
    measured = history.record_call(state, events, closed, open_count)
    return measured.occupied_count, measured.served_count


@pytest.mark.parametrize(("second_opened_at", "expected"), [(3, 2), (8.5, 1)])
def test_calls_count_as_concurrent_only_between_first_reply_and_last_request(
    second_opened_at, expected
):
    history = ConcurrencyHistory()
    record_call(history, 0, 10)
    record_call(history, second_opened_at, 20)
    assert history.served_count == expected


@pytest.mark.parametrize(
    ("by", "idle_s", "occupied_count"),
    [("server", 1.9, 1), ("server", 2.1, 0), ("client", 4.9, 1), ("client", 5.1, 0)],
)
def test_closed_call_may_hold_its_slot_for_a_bounded_time(by, idle_s, occupied_count):
    history = ConcurrencyHistory()
    record_call(history, 0, 5)
    record_call(history, 10, 20, by=by)
    assert record_call(history, 20 + idle_s, 26, is_refused=True) == (occupied_count, 1)


def test_refused_call_holds_no_slot_and_open_calls_do():
    history = ConcurrencyHistory()
    record_call(history, 0, 0.1, is_refused=True)
    assert record_call(history, 0.1, 0.2, is_refused=True, open_count=3) == (3, 0)


@pytest.mark.slow
def test_every_fourth_call_unavailable_fails_and_replays_identically(tmp_path):
    call_numbers = itertools.count(1)

    async def handle(requests, context):
        if next(call_numbers) % 4 == 0:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "recogniser crashed")
        async for reply in respond_with_placeholder(requests, context):
            yield reply

    with run_vendor_server(handle) as address:
        run = run_harness(
            "check", address, "--only=ordering", "--skip=speech", out=tmp_path / "run"
        )
    assert run.code == 1, run.text
    assert run.with_outcome("fail", "warn") == {RULE}
    assert "UNAVAILABLE (recogniser crashed)" in run.stdout
    assert not any("refused streams" in note for note in run.result["notes"])
    assert run_harness("replay", run.out, out=tmp_path / "replayed").result == run.result


@pytest.mark.slow
def test_stream_limit_that_answers_unavailable_and_frees_slots_late_passes(tmp_path):
    slots = set()

    async def handle(requests, context):
        if len(slots) >= 2:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "busy")
        slots.add(slot := object())
        loop = asyncio.get_running_loop()
        context.add_done_callback(lambda _: loop.call_later(0.5, slots.discard, slot))
        async for reply in respond_with_placeholder(requests, context):
            yield reply

    only = "--only=zero-pts,end-with-speech-pending,end-then-half-close,config-then-end"
    with run_vendor_server(handle) as address:
        run = run_harness("check", address, only, "--skip=speech", "--strict", out=tmp_path)
    assert run.code == 0, run.text
    assert (run.rules[RULE], run.scenarios["refusal-probe-1"]) == ("pass", "pass")
