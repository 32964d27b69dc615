import asyncio
import inspect
import json
import os
import re
import shlex
import signal
import threading

import psutil
import pytest

from harness import api
from harness.api import Arrival, Partial, TranslateRule, UsageError, check, on
from tests.support.cli import run_harness
from tests.support.user_project import PAGE, run_in_directory, write_examples


@pytest.mark.slow
@pytest.mark.parametrize("command", re.findall(r"^\$ (.*)", PAGE, re.MULTILINE))
def test_each_documented_command_passes(command, tmp_path):
    write_examples(tmp_path)
    process = run_in_directory(tmp_path, *shlex.split(command))
    assert process.returncode == 0, process.stdout + process.stderr
    assert "pass, part of the quick suite" in process.stdout


class UpperCase(TranslateRule):
    """Sentences are in capitals."""

    id = "house.upper-case"
    level = "must"

    @on(Arrival)
    def on_arrival(self, arrival):
        self.expect(arrival.sentence.source.isupper(), "capitals", arrival.sentence.source)


class NoEvidence(TranslateRule):
    """Never calls `expect`."""

    id = "house.no-evidence"
    level = "must"

    @on(Partial)
    def on_partial(self, partial):
        pass


def test_added_rules_decide_the_verdict_and_are_not_lost_in_a_replay(reference_address, tmp_path):
    rules = [UpperCase, NoEvidence]
    result = check(reference_address, only=["config-then-end"], rules=rules, out=tmp_path)
    outcomes = {rule.id: rule.outcome for rule in result.rules if rule.group == "house"}
    assert outcomes == {"house.upper-case": "fail", "house.no-evidence": "not-exercised"}
    assert result.verdict == "fail"
    assert result.problems == ["Must-rules could not be exercised: house.no-evidence."]
    replayed = run_harness("replay", tmp_path)
    assert replayed.code == 3, replayed.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"only": ["flsuh"]}, "Did you mean 'flush'"),
        ({"only": "flsuh"}, "Did you mean 'flush'"),
        ({"jobs": 0}, "jobs: '0' is not an integer of at least 1"),
        ({"rules": [UpperCase, UpperCase]}, "already used"),
        ({"rules": [TranslateRule]}, "give it an id"),
    ],
)
def test_bad_arguments_raise(arguments, message):
    with pytest.raises(UsageError, match=message):
        check("bundled", **arguments)


@pytest.mark.parametrize(
    ("code", "message"), [("x = 1", "defines no rule"), ("x = ", "SyntaxError")]
)
def test_an_invalid_rule_file_is_a_usage_error(code, message, tmp_path):
    path = tmp_path / "mes règles.py"
    path.write_bytes(f"\ufeff# Windows\r\n{code}\r\n".encode())
    run = run_harness("check", "bundled", "--rules", path, cwd=tmp_path)
    assert (run.code, message in run.text) == (2, True), run.text


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'pair'"):
        check("bundled", pair="en:ja")
    assert inspect.signature(check).parameters["pairs"].default == ()


def test_check_runs_inside_an_event_loop(reference_address):
    async def run_check():
        return check(reference_address, only="config-then-end")

    assert asyncio.run(run_check()).verdict == "pass"


def test_bundled_mllp_passwords_stay_out_of_the_environment():
    class NoPassword(api.Rule):
        """The process environment has no MLLP password."""

        id = "house.no-password"
        level = "must"

        @on(api.Closed)
        def on_closed(self, closed):
            self.expect("MLLP_PASSWORD" not in os.environ, "no password", "a password")

    result = check("bundled", protocol="mllp", only="house", rules=[NoPassword])
    assert [rule.outcome for rule in result.rules if rule.group == "house"] == ["pass"]


SHOULD_RULE_FILE = """
from harness.api import Arrival, TranslateRule, on

class EmptySource(TranslateRule):
    "Source text is empty."

    id = "house.empty-source"
    level = "should"

    @on(Arrival)
    def on_arrival(self, arrival):
        self.expect(not arrival.sentence.source, "no text", "text")
"""


@pytest.mark.slow
def test_load_applies_the_verdict_options_and_compare_reads_its_results(
    reference_address, tmp_path, capfd
):
    (rule_file := tmp_path / "house rules.py").write_text(SHOULD_RULE_FILE)
    known_failures = tmp_path / "known.yaml"
    known_failures.write_text("known_failures: [{rule: house.empty-source, reason: intended}]")
    options = {"streams": 4, "duration_s": "12s", "rules": [rule_file], "strict": True}

    strict = api.load(reference_address, **options, out=tmp_path / "strict")
    assert isinstance(strict, api.LoadResult)
    [rule] = (rule for rule in strict.rules if rule.group == "house")
    assert (strict.verdict, rule.outcome) == ("fail", "fail")
    assert f"--rules '{rule_file}' --strict" in rule.violations[0].rerun
    assert json.loads((tmp_path / "strict/result.json").read_text())["summary"] == strict.summary

    options |= {"known_failures": known_failures, "require": "hedge"}
    accepted = api.load(reference_address, **options, out=tmp_path / "accepted")
    assert [rule.outcome for rule in accepted.rules if rule.group == "house"] == ["known-failure"]
    assert accepted.verdict == "none"
    assert any("hedge" in problem for problem in accepted.problems)

    comparison = api.compare(tmp_path / "accepted", tmp_path / "strict", min_effect="50%")
    assert isinstance(comparison, api.Comparison)
    assert (comparison.kind, comparison.min_effect) == ("load", 0.5)
    assert capfd.readouterr().out == ""


@pytest.mark.slow
def test_capacity_returns_its_levels_and_keeps_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = api.capacity("bundled", faults="pts-in-the-future", streams=1, duration_s=10)
    assert isinstance(result, api.CapacityResult)
    assert (result.verdict, result.capacity_streams, result.failing_streams) == ("fail", 0, 1)
    assert [(level.streams, level.outcome) for level in result.levels] == [(1, "fail")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (api.load, {"rules": [UpperCase]}, "rules: UpperCase is a class"),
        (api.load, {"streams": 100, "max_audio_hours": 0.001}, "over --max-audio-hours"),
        (api.capacity, {"max_streams": 0}, "max_streams: '0' is not an integer"),
        (api.compare, {"min_effect": 0.05}, "Write 0.05% or 5%"),
    ],
)
def test_invalid_load_and_compare_arguments_raise(function, options, message):
    with pytest.raises(UsageError, match=message):
        function("bundled", **options)


def test_ctrl_c_stops_the_server_and_then_raises():
    class Interrupts(TranslateRule):
        """Sends SIGINT to the main thread when a stream closes."""

        id = "house.interrupts"
        level = "must"

        @on(api.Closed)
        def on_closed(self, closed):
            if not servers:
                servers.extend(set(psutil.Process().children()) - earlier_children)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    servers, earlier_children = [], set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt):
        check("bundled", rules=[Interrupts])
    assert servers
    assert not any(server.is_running() for server in servers)
