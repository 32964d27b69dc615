"""The same scripts through grpcio and through HTTP/2 give the same events."""

import itertools
from pathlib import Path

import msgspec
import pytest

from harness.core.events import Closed, Received, SchedulerDelay, Sent, WaitFinished
from harness.core.executor import ScriptExecutor
from harness.core.settings import EvaluationSettings
from harness.protocol.base import ScenarioContext
from harness.support.addresses import parse_address
from harness.translate.client import TranslateClient
from harness.translate.codec import load_reference_schema
from harness.translate.messages import Live, Partial
from harness.translate.steps import TranslateSpec
from tests.support.transports import run_in_thread, run_with_grpcio, run_with_http2

CONFIG = {"config": {"session_id": "shared"}}
SCRIPTS = {
    "flush-then-end": [CONFIG, {"say": "word-1"}, "flush", {"wait": "sentence"}, "end"],
    "refused": [{"silence": 100}, {"wait": "refusal"}],
    "half-close": [CONFIG, {"silence": 200}, "half_close"],
    "cancel": [CONFIG, {"silence": 200}, "cancel"],
    "drop": [CONFIG, {"silence": 200}, "drop"],
}


def record_events(transport, steps, address):
    """Returns the events, without their times and without those that depend on timing."""
    endpoint, events = parse_address(address), []
    client = TranslateClient(load_reference_schema(), endpoint, EvaluationSettings())
    call_spec = client.build_call_spec(
        msgspec.convert({"steps": steps}, TranslateSpec), ScenarioContext(Path(), "key")
    )
    run_in_thread(transport, ScriptExecutor(call_spec, events.append), endpoint)
    stable_events = []
    for event in events:
        if isinstance(event, SchedulerDelay) or isinstance(
            getattr(event, "message", 0), Live | Partial
        ):
            continue
        times = dict.fromkeys({"at", "due", "since"}.intersection(event.__struct_fields__), 0)
        stable_events.append(msgspec.structs.replace(event, **times))
    return stable_events


@pytest.mark.parametrize("name", SCRIPTS)
def test_transports_produce_same_events(name, reference_address):
    grpcio_events, http2_events = (
        record_events(transport, SCRIPTS[name], reference_address)
        for transport in (run_with_grpcio, run_with_http2)
    )
    assert grpcio_events == http2_events
    assert isinstance(grpcio_events[-1], Closed)
    if name == "flush-then-end":
        event_types = [event_type for event_type, _ in itertools.groupby(map(type, grpcio_events))]
        assert event_types[-5:] == [Sent, Received, WaitFinished, Sent, Closed]
