import json
import re
import socket
import sys

import pytest

from harness import pytest_plugin
from harness.support import subprocesses
from tests.support.cli import run_harness
from tests.support.user_project import run_pytest, write_examples

UNUSED_PLUGIN_TESTS = """
import sys

def test_nothing_heavy_is_loaded():
    assert not {"grpc", "gevent", "locust", "numpy", "msgspec", "hypothesis"} & set(sys.modules)
    assert "harness.pytest_plugin" in sys.modules

def test_host(request):
    assert request.config.getoption("--host") == EXPECTED
"""


@pytest.mark.parametrize(
    ("hook_body", "arguments", "host"),
    [
        ("parser.addoption('--host', default='mine')", [], "mine"),
        ("parser.getgroup('own').addoption('--host')", ["--host=given"], "given"),
        ("pass", ["--host=for-locust"], "for-locust"),
    ],
)
def test_the_unused_plugin_changes_nothing(hook_body, arguments, host, tmp_path):
    (tmp_path / "conftest.py").write_text(f"def pytest_addoption(parser):\n    {hook_body}\n")
    (tmp_path / "test_own.py").write_text(UNUSED_PLUGIN_TESTS.replace("EXPECTED", repr(host)))
    run = run_pytest(tmp_path, *arguments)
    assert (run.code, list(run.outcomes.values())) == (0, ["passed"] * 2), run.text


def test_the_fixture_serves_with_and_without_a_fault(tmp_path):
    write_examples(tmp_path)
    run = run_pytest(tmp_path, "--strict-markers")
    assert (run.code, list(run.outcomes.values())) == (0, ["passed"] * 2), run.text


def test_under_xdist_one_run_gives_each_selected_scenario_its_outcome(tmp_path):
    known_failures = "known_failures: [{rule: ordering.control-before-config, reason: soon}]"
    (tmp_path / "known.yaml").write_text(known_failures)
    run = run_pytest(
        tmp_path,
        *("-n2", "--strict-markers", "-m", "hibiki_ordering", "-k", "not second and not legacy"),
        *("--hibiki-target=bundled", "--hibiki-known-failures=known.yaml", "--hibiki-out=out"),
        *("--hibiki-fault=empty-session-fails", "--hibiki-fault=early-control-wrong-status"),
    )
    assert run.outcomes == {
        "audio-chunk-before-config": "passed",
        "config-then-end": "failure",
        "control-before-config": "skipped",
        "whole run": "failure",
    }, run.text
    assert "1 xfailed" in run.text
    assert "--only config-then-end" in run.text
    scenarios = json.loads((tmp_path / "out" / "result.json").read_text())["scenarios"]
    traced_scenarios = {scenario["name"] for scenario in scenarios if scenario["traces"]}
    assert traced_scenarios == {*run.outcomes, "schema-check", "control-stream"} - {"whole run"}


@pytest.mark.slow
def test_a_violation_over_all_streams_fails_the_verdict_test(tmp_path):
    arguments = ("--hibiki-target=bundled", "--hibiki-fault=every-translation-fails")
    run = run_pytest(tmp_path, *arguments, "-k", "end-then-half-close")
    assert run.outcomes == {"end-then-half-close": "passed", "whole run": "failure"}, run.text
    assert "audio.translation-not-empty" in run.text


def test_a_setup_problem_fails_every_test(tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        target = f"--hibiki-target=127.0.0.1:{unlistening_socket.getsockname()[1]}"
        run = run_pytest(tmp_path, target, "-k", "config-then-end")
    assert run.outcomes == {"config-then-end": "failure", "whole run": "failure"}, run.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hibiki-target="], "Name a target"),
        (["--hibiki-strict"], "needs --hibiki-target"),
    ],
)
def test_a_missing_target_is_a_usage_error(arguments, message, tmp_path):
    run = run_pytest(tmp_path, *arguments)
    assert (run.code, message in run.text) == (pytest.ExitCode.USAGE_ERROR, True), run.text


def test_the_fixture_times_out_if_the_server_does_not_start(monkeypatch):
    monkeypatch.setattr(subprocesses, "REFERENCE_SERVER", (sys.executable, "-c", "input()"))
    monkeypatch.setattr(pytest_plugin, "START_TIMEOUT_S", 0.1)
    raises_timeout = pytest.raises(pytest.fail.Exception, match=r"did not start in 0\.1 s")
    with raises_timeout, pytest_plugin.run_reference_server([]):
        pass


@pytest.mark.slow
def test_the_unfiltered_suite_has_the_outcomes_of_check(tmp_path):
    run = run_pytest(tmp_path, "--hibiki-target=bundled")
    check_run = run_harness("check", "bundled", out=tmp_path / "check")
    passed = {name for name, outcome in check_run.scenarios.items() if outcome == "pass"}
    assert run.code == check_run.code == 0, run.text
    assert {name for name, outcome in run.outcomes.items() if outcome == "passed"} == (
        passed - {"schema-check", "control-stream"} | {"whole run"}
    )


def test_the_plugin_has_every_option_of_check_except_only(pytestconfig):
    usage = run_harness("check", "--help").stdout.partition("\n\n")[0]
    flags = {*re.findall(r"--([\w-]+)", usage), "target"} - {"only", "verbose"}
    expected = {f"hibiki_{flag.replace('-', '_')}" for flag in flags}
    assert {name for name in vars(pytestconfig.option) if name.startswith("hibiki_")} == expected
