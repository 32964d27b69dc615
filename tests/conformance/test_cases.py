"""The covering arrays, and the requests that their cases send."""

import itertools
import json

import numpy as np
import pytest

from harness.conformance.cases import STRENGTHS, load_suite
from harness.protocol.input_model import DEFAULT_CLASS
from harness.protocol.registry import load_protocol
from harness.translate.input_model import INPUT_MODEL
from tests.support.cli import run_harness
from tests.support.vendor import respond_with_placeholder, run_vendor_server


@pytest.fixture(scope="module")
def cases():
    return [scenario for scenario in load_suite(load_protocol("translate")) if scenario.labels]


def is_feasible(classes):
    """No dimension that satisfies one constraint is restricted by another."""
    return all(
        not constraint.any_of.keys() <= classes.keys()
        or constraint.is_satisfied({constraint.dimension: DEFAULT_CLASS} | classes)
        for constraint in INPUT_MODEL.constraints
    )


@pytest.mark.parametrize("suite", STRENGTHS)
def test_the_stored_array_covers_every_valid_combination_and_value(cases, suite):
    sources = [case.source for case in cases if case.suite == suite]
    dimensions = [
        [(dimension, name) for name in (DEFAULT_CLASS, *classes)]
        for dimension, classes in INPUT_MODEL.dimensions.items()
    ]
    expected = {
        combination
        for subset in itertools.combinations(dimensions, STRENGTHS[suite])
        for combination in itertools.product(*subset)
        if is_feasible(dict(combination))
    }
    assert INPUT_MODEL.collect_combinations(sources, STRENGTHS[suite]) == expected
    assert {name for source in sources for name in source} == INPUT_MODEL.values.keys()


def test_every_case_is_a_valid_scenario(cases, tmp_path):
    streams = (stream for case in cases for stream in case.streams)
    assert [error for s in streams for error in s.find_validation_errors(tmp_path)] == []


def test_every_value_changes_the_streams():
    base = ("beside-speech",)  # the connection has an effect only with a second stream
    variants = [base, *((*base, name) for name in INPUT_MODEL.values if name not in base)]
    assert len({repr(INPUT_MODEL.build_streams(case)) for case in variants}) == len(variants)


def run_with_recorded_requests(tmp_path, *arguments):
    """Returns the run, and the peer address and requests of each call after the control stream."""
    calls = []

    async def handle_call(requests, context):
        calls.append((context.peer(), recorded := []))

        async def record_requests():
            async for request in requests:
                recorded.append(request)
                yield request

        async for response in respond_with_placeholder(record_requests(), context):
            yield response

    with run_vendor_server(handle_call) as address:
        run = run_harness("check", address, "--skip=speech", *arguments, out=tmp_path / "out")
    return run, calls[1:]


def test_the_server_receives_the_boundary_values_on_one_connection(tmp_path):
    stream = {"connection": "one", "steps": ["config", {"say": "short-9"}, {"silence": 100}]}
    stream |= {"gain": 4, "background": "negative-zeros", "chunk_samples": [321]}
    streams = [stream | {"name": name, "pts_origin_ms": -1000} for name in ("first", "second")]
    (tmp_path / "mine.yaml").write_text(json.dumps({"streams": streams}))
    run, calls = run_with_recorded_requests(
        tmp_path, f"--scenarios={tmp_path / 'mine.yaml'}", "--only=mine"
    )
    assert run.code == 0, run.text
    (first_peer, requests), (second_peer, _) = calls
    assert first_peer == second_peer
    chunks = [request.audio_chunk for request in requests if request.HasField("audio_chunk")][:-1]
    assert {len(chunk.pcm) for chunk in chunks} == {321 * 4}
    assert [c.pts_start_ms for c in chunks] == [i * 321 // 16 - 1000 for i in range(len(chunks))]
    samples = np.frombuffer(b"".join(chunk.pcm for chunk in chunks), "<f4")
    assert (samples.min(), samples.max(), np.signbit(samples[-1]), samples[-1]) == (-1, 1, True, 0)


def test_a_case_runs_without_the_values_that_the_target_lacks(cases, tmp_path):
    case = min(
        (c for c in cases if c.suite == "quick" and "whisper-model" in c.source),
        key=lambda case: INPUT_MODEL.get_duration_s(case.source),
    )
    run, calls = run_with_recorded_requests(tmp_path, f"--only={case.name}")
    assert run.code == 0, run.text
    assert calls
    (note,) = (note for note in run.result["notes"] if note.startswith("Input coverage"))
    assert "1 generated case ran, with 276 of " in note
    assert "For whisper-model: list the target's whisper_models" in note
    assert not any(s["name"].startswith("three-way") for s in run.result["scenarios"])
