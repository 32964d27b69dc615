"""Loading and validation of scenario files."""

import pytest

from harness.conformance.scenario import load_scenarios
from harness.protocol.registry import PROTOCOLS, load_protocol
from harness.support.errors import UsageError

PROTOCOL = load_protocol("translate")


def load_scenario(tmp_path, text):
    path = tmp_path / "user.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_scenarios(PROTOCOL, [path])[-1]


def format_steps(*lines):
    return "streams:\n  - steps:\n" + "".join(f"      - {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            format_steps("config", "silense: 3"),
            ":4: streams[0].steps[1].silense: unknown key 'silense'. Did you mean 'silence'?",
        ),
        (
            format_steps("flsh"),
            ":3: streams[0].steps[0]: 'flsh' is not allowed here. Did you mean 'flush'?",
        ),
        (
            format_steps("say: short1"),
            ":3: streams[0].steps[0]: no clip is named 'short1'. Did you mean",
        ),
        (
            format_steps("silence: 2s"),
            ":3: streams[0].steps[0].silence: Expected an integer, got a string.",
        ),
        (format_steps("silence: -1"), "an integer >= 0"),
        (
            format_steps("{say: short-1, silence: 3}"),
            "a step takes exactly one key, but it has say, silence",
        ),
        (format_steps("cancel", "end"), "nothing can be sent after 'cancel'"),
        (format_steps("say: {file: gone.wav}"), "gone.wav: No such file"),
        (format_steps("silence: 3600000", "tone: 1"), "longer than the limit of an hour"),
        (format_steps("config: {pair: no}"), "pair 'no' must be"),
        ("exercises: [flush.bring]\n" + format_steps("end"), ":1: exercises[0]: no rule is named"),
        ("name: zero-pts\n" + format_steps("end"), "'zero-pts' is already used in"),
        ("name: ../up\n" + format_steps("end"), ":1: name: write up to 80 letters"),
        ("name: a\nname: b\n" + format_steps("end"), ":2: 'name' is a duplicate key"),
        ("format: 2\n" + format_steps("end"), ":1: format: '2' is not allowed here"),
        ("about: x\n", "add the key 'streams'"),
        ("streams:\n\t- steps: [end]\n", ":2: not valid YAML"),
        ("streams: [{steps: [end]}, {steps: [end]}]", "two streams are named 'main'"),
        ("streams: [{after: x, steps: [end]}]", "no earlier stream is named 'x'"),
        ("# nothing\n", "contains no scenario"),
        ("a: " + "[" * 5000, "nested more than 20 levels deep"),
        ("a: &a [*a]", "nested more than 20 levels deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "more than 100000 values",
        ),
        ("#" * (2 << 20), "larger than the limit of 1 MB"),
        (format_steps("end").encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_validation_error_names_the_file_the_key_and_the_remedy(text, message, tmp_path):
    with pytest.raises(UsageError) as raised:
        load_scenario(tmp_path, text)
    assert str(raised.value).startswith(str(tmp_path / "user.yaml"))
    assert message in str(raised.value)


def test_non_breaking_spaces_are_accepted(tmp_path):
    assert (
        load_scenario(tmp_path, format_steps("silence: 300").replace(" ", "\xa0"))
        .streams[0]
        .steps[0]
        .silence
        == 300
    )


def test_yaml_does_not_reinterpret_values(tmp_path):
    scenario = load_scenario(
        tmp_path, "name: no\nabout: 12:30\nformat: 1\n" + format_steps("silence: 300")
    )
    assert (scenario.name, scenario.about) == ("no", "12:30")
    assert scenario.streams[0].steps[0].silence == 300


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_bundled_scenario_round_trips_through_yaml(name, tmp_path):
    protocol = load_protocol(name)
    bundled = load_scenarios(protocol)
    copies = [s.as_yaml().replace("name: ", "name: copy-", 1) for s in bundled]
    (tmp_path / "copies.yaml").write_text("---\n".join(copies))
    loaded = load_scenarios(protocol, [tmp_path])[len(bundled) :]
    assert [s.streams for s in loaded] == [s.streams for s in bundled]


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_rule_is_exercised_by_a_scenario_or_a_setup_check(name):
    protocol = load_protocol(name)
    exercised_rules = {rule for scenario in load_scenarios(protocol) for rule in scenario.exercises}
    assert {r.id for r in protocol.rules if r.get_group() != "schema"} - exercised_rules <= {
        "auth.expiry-date"
    }
