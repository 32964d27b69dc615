"""Input generation and the shrinker, with no server."""

import asyncio
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.conformance.manifest import ScenarioRecord
from harness.conformance.minimiser import CaseStore
from harness.conformance.scenario import Scenario, load_scenarios
from harness.conformance.shrinker import Shrinker
from harness.mllp.steps import MllpSpec, Step
from harness.mllp.strategies import STREAM_SPACE
from harness.protocol.registry import PROTOCOLS, load_protocol
from harness.translate.input_model import INPUT_MODEL


def generate_inputs(protocol_name, count, seed):
    space = load_protocol(protocol_name).get_stream_space()
    return list(islice(space.generate_inputs(seed), count))


@pytest.mark.parametrize("name", PROTOCOLS)
def test_the_seed_determines_the_inputs(name):
    assert generate_inputs(name, 20, 1) == generate_inputs(name, 20, 1)
    assert generate_inputs(name, 20, 1) != generate_inputs(name, 20, 2)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_input_round_trips_through_yaml(name, tmp_path):
    protocol = load_protocol(name)
    streams = list(map(protocol.get_stream_space().build_streams, generate_inputs(name, 100, 3)))
    documents = (Scenario(f"s{n}", "", s, Path()).as_yaml() for n, s in enumerate(streams))
    (tmp_path / "all.yaml").write_text("---\n".join(documents))
    loaded = load_scenarios(protocol, [tmp_path])[-len(streams) :]
    assert [scenario.streams for scenario in loaded] == streams


def test_sampling_reaches_every_value_of_the_model():
    cases = generate_inputs("translate", 500, seed=1)
    assert {name for case in cases for name in case} == INPUT_MODEL.values.keys()


def shrink_input(space, source, is_failing, batch_size, guesses=()):
    async def check_failures(sources):
        assert len(sources) <= batch_size
        return [is_failing(source) for source in sources]

    shrinker = Shrinker(source, check_failures, space, batch_size)
    asyncio.run(shrinker.run(guesses))
    return shrinker.smallest


@pytest.mark.parametrize("batch_size", [1, 4, 32])
def test_shrinking_keeps_only_the_steps_that_the_failure_needs(batch_size):
    def is_failing(stream):
        idle_ms = sum(step.idle or 0 for step in stream.steps if isinstance(step, Step))
        # The failure requires at least one of the two `system` steps.
        return "system" in stream.steps and idle_ms > 4000

    steps = ("system", Step(say="short-1"), Step(idle=5123), Step(silence=70), "system")
    stream = MllpSpec(steps=steps, packet_bytes=987)
    expected = MllpSpec(steps=(Step(idle=5000), "system"))
    assert shrink_input(STREAM_SPACE, stream, is_failing, batch_size) == expected


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("cause", [(), ("hour-gap",), ("diarization", "hour-gap")])
def test_shrinking_keeps_only_the_values_that_the_failure_needs(cause, batch_size):
    case = ("diarization", "quiet-speech", "hour-gap", "beside-cancel", "shared-connection")
    guesses = INPUT_MODEL.guess_causes(case, [case, ("diarization", "short-gap")])
    assert shrink_input(INPUT_MODEL, case, set(cause).issubset, batch_size, guesses) == cause


def test_a_failure_that_does_not_recur_is_not_shrunk():
    (case,) = generate_inputs("translate", 1, seed=4)
    assert shrink_input(INPUT_MODEL, case, lambda case: False, batch_size=4) is case


def test_the_name_of_a_saved_or_running_scenario_is_not_reused(tmp_path):
    (tmp_path / "found").mkdir()
    (tmp_path / "found" / "when-x.yaml").write_text("edited by the user")
    manifest = SimpleNamespace(scenarios=[ScenarioRecord(name="when-x-v2")])
    scenario = CaseStore(INPUT_MODEL, None, manifest, (), tmp_path).create_scenario((), "when-x")
    assert (scenario.name, scenario.path) == ("when-x-v3", tmp_path / "found" / "when-x-v3.yaml")
