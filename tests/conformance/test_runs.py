"""End-to-end runs of `check` and `replay`, with real processes."""

import contextlib
import json
import shlex
import signal
import socket
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import grpc
import psutil
import pytest
import soundfile

from hibiki_assets import fixtures
from tests.support.cli import COMMAND, CommandResult, run_harness
from tests.support.server import has_ended, reserve_port
from tests.support.vendor import respond_with_placeholder, run_vendor_server
from tests.support.waiting import wait_until


def test_the_bundled_server_passes_every_rule_and_replays_identically(tmp_path):
    run = run_harness("check", "bundled", "--strict", out=tmp_path / "run")
    assert run.code == 0, run.text
    assert set(run.rules.values()) == {"pass"}, run.text
    assert set(run.scenarios.values()) == {"pass", "skipped"}
    assert run.result["target"]["simulated"]
    assert "simulated" in run.result["summary"]
    suite = ElementTree.parse(run.out / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("0", "0")
    assert int(suite.get("tests")) == 1 + len(run.rules) + len(run.scenarios)

    replayed = run_harness("replay", run.out, out=tmp_path / "replayed")
    assert replayed.result == run.result
    assert run.result["options"]["pairs"]


async def refuse_with_wrong_status(requests, context):
    first = await anext(aiter(requests))
    if first.WhichOneof("payload") != "config":
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "<b>no\x1b[31m\x00 config</b>")

    async def replay_requests():
        yield first
        async for request in requests:
            yield request

    async for reply in respond_with_placeholder(replay_requests(), context):
        yield reply


@pytest.fixture(scope="module")
def faulty_address():
    with run_vendor_server(refuse_with_wrong_status) as address:
        yield address


ORDERING = ("--only=ordering", "--skip=speech")


def test_a_failure_reports_its_events_and_a_rerun_command(faulty_address, tmp_path):
    run = run_harness("check", faulty_address, *ORDERING, out=tmp_path / "run")
    assert run.code == 1
    assert run.with_outcome("fail") == {"ordering.audio-before-config"}
    assert run.scenarios["legacy-audio-before-config"] == "fail"
    assert run.scenarios["config-then-end"] == "pass"
    rule = next(rule for rule in run.result["rules"] if rule["outcome"] == "fail")
    violation = rule["violations"][0]
    assert violation["expected"] == "status FAILED_PRECONDITION within 5 s (bounds.refusal_s)"
    assert "INVALID_ARGUMENT" in violation["observed"]
    assert any("sent audio 0-100 ms" in event for event in violation["events"])

    # Markup and control characters from the server are escaped.
    assert "<b>no\\x1b[31m\\x00 config</b>" in run.stdout
    assert "\x1b" not in run.stdout
    failure = ElementTree.parse(run.out / "junit.xml").find(
        ".//testcase[@classname='rules.ordering']/failure"
    )
    assert "<b>no\\x1b[31m" in failure.text

    rerun = run_harness(*shlex.split(violation["rerun"])[1:], out=tmp_path / "rerun")
    assert rerun.code == 1
    assert [name for name, outcome in rerun.scenarios.items() if outcome == "fail"] == [
        violation["scenario"]
    ]
    assert run_harness("replay", run.out).code == 1
    assert run_harness("replay", run.out / violation["trace"]).code == 1


def test_known_failures_still_run_and_do_not_fail(faulty_address, tmp_path):
    known_failures = tmp_path / "known.yaml"
    known_failures.write_text(
        "known_failures:\n- {rule: ordering.audio-before-config, reason: ticket 7}\n"
    )
    run = run_harness(
        "check", faulty_address, *ORDERING, "--known-failures", known_failures, out=tmp_path
    )
    assert run.code == 0, run.text
    assert run.rules["ordering.audio-before-config"] == "known-failure"
    assert "ticket 7" in run.stdout


def test_a_user_scenario_sends_a_user_audio_file(reference_address, tmp_path):
    directory = tmp_path / "our scénarios"
    directory.mkdir()
    soundfile.write(directory / "hello.wav", fixtures.samples("short-5"), 16000)
    text = fixtures.clips()["short-5"].text
    (directory / "greeting.yml").write_bytes(
        (
            "\ufeffexercises: [flush.brings-sentence]\r\n"
            "streams:\r\n"
            f"  - steps: [config, say: {{file: hello.wav, text: {text}}}, silence: 300, flush,\r\n"
            "            wait: sentence]\r\n"
        ).encode()
    )
    run = run_harness(
        "check", reference_address, "--scenarios", directory, "--only=greeting", out=tmp_path
    )
    assert run.code == 0, run.text
    assert run.scenarios["greeting"] == "pass"
    assert run.rules["flush.brings-sentence"] == "pass"


@contextlib.contextmanager
def start_check(out, *arguments):
    """Yields once the stream of config-then-end has closed, with the processes started so far."""
    command = [*COMMAND, "check", *arguments, "--out", out]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until((out / "traces/config-then-end/main.jsonl").exists)
            yield process, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


def wait_for_result(process, out):
    stdout, stderr = process.communicate(timeout=120)
    return CommandResult(process.returncode, stdout, stderr, out)


SLOW_SCENARIOS = "--only=config-then-end,long-utterance"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_partial_results_and_leaves_no_process(signal_number, tmp_path):
    # A trace is written just before its scenario counts as finished, so an earlier one is checked.
    # It has no timing rule, so a scheduler delay cannot cause a retry.
    sequential_options = ("--jobs=1", "--only=end-then-half-close", SLOW_SCENARIOS)
    with start_check(tmp_path, "bundled", *sequential_options) as (process, children):
        process.send_signal(signal_number)
        run = wait_for_result(process, tmp_path)
    assert run.code == 3, run.text
    assert run.result["problems"] == ["The run was interrupted."]
    assert run.scenarios["end-then-half-close"] == "pass"
    assert run.scenarios["long-utterance"] == "not-exercised"
    assert not run.stderr
    assert children
    assert not any(child.is_running() for child in children)


def test_the_bundled_server_does_not_outlive_a_killed_harness(tmp_path):
    with start_check(tmp_path, "bundled", SLOW_SCENARIOS) as (process, children):
        process.kill()

    assert wait_until(lambda: children and all(map(has_ended, children)))


def test_a_server_that_dies_in_mid_run_gets_a_report_and_no_pass(tmp_path):
    # The kill occurs during long-utterance, and `questions` opens a stream after it.
    sequential_options = ("--jobs=1", SLOW_SCENARIOS, "--only=questions")
    with start_check(tmp_path, "bundled", *sequential_options) as (process, children):
        next(child for child in children if "reference_server" in child.cmdline()).kill()
        run = wait_for_result(process, tmp_path)
    assert run.code in (1, 3), run.text
    assert any("stopped responding" in problem for problem in run.result["problems"])


def test_a_suspended_harness_retries_timing_rules_and_reports_no_violation(
    reference_address, tmp_path
):
    target = tmp_path / "target.toml"
    target.write_text(
        f'address = "{reference_address}"\nours = true\n'
        "[bounds]\nsentence_s = 3\nclose_s = 4.5\ncommit_s = 6\n"
    )
    # empty-control starts before config-then-end, and its script lasts over 6 s.
    only = "--only=config-then-end,empty-control,flush-each-utterance"
    with start_check(tmp_path, target, only) as (process, _):
        process.send_signal(signal.SIGSTOP)
        assert not (tmp_path / "traces/empty-control/main.jsonl").exists(), "frozen too late"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(5)  # longer than the bounds on a sentence and a status
        process.send_signal(signal.SIGCONT)
        run = wait_for_result(process, tmp_path)
    assert run.code == 0, run.text
    scenario = next(s for s in run.result["scenarios"] if s["name"] == "empty-control")
    assert scenario["reruns"][0] == "the harness ran too late to evaluate end.empty-control"
    assert "too late" in run.stdout


@pytest.fixture
def port():
    with reserve_port() as reserved:
        yield reserved


def test_spawn_starts_the_server_and_stops_it(port, tmp_path):
    serve = [*COMMAND, "serve", "--engine=simulated", f"--port={port}"]
    command = shlex.join([*serve, f"--profiles={tmp_path / 'profiles.sqlite'}"])
    run = run_harness(
        "check", f"127.0.0.1:{port}", "--spawn", command, "--only=ordering", out=tmp_path
    )
    assert run.code == 0, run.text
    assert run.result["target"]["simulated"]
    assert "profiles.sqlite" not in json.dumps(run.result)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_spawn_shows_why_a_server_did_not_start(port, tmp_path):
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no GPU found')"])
    run = run_harness("check", f"127.0.0.1:{port}", "--spawn", command, out=tmp_path)
    assert run.code == 3
    assert "no GPU found" in run.stdout


def test_a_secret_that_a_spawned_server_prints_is_masked(port, tmp_path):
    target = tmp_path / "target.toml"
    target.write_text(f'address = "127.0.0.1:{port}"\n[metadata]\nkey = {{env = "KEY"}}')
    program = "import os; raise SystemExit('bad key ' + os.environ['KEY'])"
    command = shlex.join([sys.executable, "-c", program])
    run = run_harness(
        "check", target, "--spawn", command, out=tmp_path, env={"KEY": "s3cr3t" * 400}
    )
    assert "bad key ***" in run.stdout
    assert (tmp_path / "server.log").read_text() == "bad key ***\n"


def test_spawn_refuses_an_address_that_is_in_use(reference_address, tmp_path):
    run = run_harness("check", reference_address, "--spawn", "true", out=tmp_path)
    assert run.code == 3
    assert "already listens" in run.stdout


def test_a_run_whose_only_scenario_is_not_applicable_has_no_verdict(reference_address, tmp_path):
    (tmp_path / "server.log").write_text("user data")
    run = run_harness("check", reference_address, "--only=hedge-each-winner", out=tmp_path)
    assert run.code == 3, run.text
    assert run.result["problems"][0].startswith("No scenario was run (hedge-each-winner: ")
    assert (tmp_path / "server.log").read_text() == "user data"
    assert run_harness("replay", tmp_path / "result.json").code == 3
    assert run_harness("check", reference_address, "--only=schema", out=tmp_path).code == 0


def test_an_exception_in_a_user_rule_is_attributed_to_it(reference_address, tmp_path):
    (tmp_path / "house.py").write_text(
        "from harness.core.events import Closed\n"
        "from harness.core.rules import Rule, on\n\n"
        "class Typo(Rule):\n"
        "    'It has a typo.'\n"
        "    id, level = 'house.typo', 'must'\n\n"
        "    @on(Closed)\n"
        "    def on_closed(self, closed):\n"
        "        closed.no_such_field\n"
    )
    run = run_harness("check", reference_address, "--rules", tmp_path / "house.py", out=tmp_path)
    assert run.code == 3
    assert "a rule from --rules failed" in run.stderr
