"""Hedge timing, measured from outside a server that shares no code with the reference server."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cli import run_harness
from tests.support.hedge import ROOT, build_vendor_command, check_vendor, run_tiers_command
from tests.support.server import reserve_port
from tests.support.vendor import PROTO, respond_with_placeholder, run_vendor_server

MUST_RULES = {
    "hedge.not-early",
    "hedge.not-late",
    "hedge.keeps-running",
    "hedge.none-after-winner",
    "hedge.first-wins",
    "hedge.does-not-wait-for-losers",
    "hedge.failure-does-not-win",
    "hedge.no-loser-text",
    "hedge.status-tells-winner",
}
# One scenario shows a consistent error, and exercises every rule.
ONE_SCENARIO = [
    f"--skip=hedge-{name}" for name in ("slow-winner", "failing-tiers", "concurrent", "all-fail")
]


def assert_conforming(run):
    assert run.code == 0, run.text
    assert run.with_outcome("pass") == MUST_RULES
    assert run.with_outcome("warn") == {"hedge.losers-dropped"}  # it never cancels its threads


def check_each(out, servers, env=None):
    def check(name):
        options = () if name == "conforming" else ONE_SCENARIO
        return check_vendor(out / name, servers[name], "--hedge-delay=0.5", *options, env=env)

    with ThreadPoolExecutor(2) as pool:  # more concurrent runs would disturb the timing
        return list(pool.map(check, servers))


@pytest.mark.slow
def test_early_late_and_sequential_hedges_fail_and_a_conforming_one_passes(tmp_path):
    servers = {
        "conforming": ["--stitch"],
        "early": ["--shift=-0.1"],
        "late": ["--shift=0.25"],
        "sequence": ["--in-sequence"],
    }
    conforming, early, late, sequence = check_each(tmp_path, servers)

    assert_conforming(conforming)
    assert any("translator mock" in note for note in conforming.result["notes"])
    assert (early.code, early.with_outcome("fail")) == (1, {"hedge.not-early"}), early.text
    assert (late.code, late.with_outcome("fail")) == (1, {"hedge.not-late"}), late.text
    assert (sequence.code, sequence.with_outcome("fail")) == (1, {"hedge.not-late"}), sequence.text


def test_large_timing_errors_fail_and_the_users_aws_settings_are_withheld(tmp_path):
    environment_path = tmp_path / "aws.json"
    user_environment = {"AWS_PROFILE": "users-own", "AWS_SESSION_TOKEN": "users-own"}
    user_environment["AWS_ENDPOINT_URL_DYNAMODB"] = "http://127.0.0.1:9/users-own"
    servers = {
        "early": ["--shift=-0.35", "--dump-environment", environment_path],
        "late": ["--shift=0.6"],
    }
    early, late = check_each(tmp_path, servers, user_environment)

    assert (early.code, early.with_outcome("fail")) == (1, {"hedge.not-early"}), early.text
    assert (late.code, late.with_outcome("fail")) == (1, {"hedge.not-late"}), late.text

    assert "users-own" not in environment_path.read_text()
    variables = json.loads(environment_path.read_text())
    assert variables["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    assert variables["AWS_EC2_METADATA_DISABLED"] == "true"
    assert variables["AWS_SHARED_CREDENTIALS_FILE"] == os.devnull

    replayed = run_harness("replay", early.out, out=tmp_path / "replayed")
    assert (replayed.code, replayed.rules) == (1, early.rules)


@pytest.mark.slow
def test_server_that_rejects_a_tiers_answers_gets_no_verdict_and_the_remedy(tmp_path):
    options = ("--hedge-delay=0.5", *ONE_SCENARIO)
    run = check_vendor(tmp_path / "run", ["--reject=NOVA"], *options)
    assert (run.code, run.with_outcome("fail"), run.with_outcome("pass")) == (3, set(), set())
    (note,) = (note for note in run.result["notes"] if "[translate.tiers]" in note)
    assert "answered: secondary." in note
    replayed = run_harness("replay", run.out, out=tmp_path / "replayed")
    assert (replayed.code, replayed.rules) == (3, run.rules)


def test_server_that_never_calls_the_mock_is_unverified(tmp_path):
    with run_tiers_command() as variables, run_vendor_server(respond_with_placeholder) as address:
        options = ("--only=hedge", "--skip=speech", "--tiers", variables["AWS_ENDPOINT_URL"])
        run = run_harness("check", address, *options, out=tmp_path)
    hedge = [rule for rule in run.result["rules"] if rule["id"] in MUST_RULES]
    assert {rule["outcome"] for rule in hedge} == {"not-applicable"}
    assert all("--spawn" in rule["reason"] for rule in hedge)
    assert "hedge" in run.result["unverified"]
    assert any("'NOVA' 100%, a mean of" in note for note in run.result["notes"])
    assert not any("translator mock" in note for note in run.result["notes"])


def test_unreachable_mock_gives_no_verdict(tmp_path):
    with reserve_port() as port:
        run = run_harness("check", "bundled", "--tiers", f"http://127.0.0.1:{port}", out=tmp_path)
    assert run.code == 3
    assert "hibiki-harness tiers" in run.result["problems"][0]


@pytest.mark.slow
def test_delay_is_measured_through_an_external_mock(tmp_path):
    with reserve_port() as port, run_tiers_command() as variables:
        target = tmp_path / "vendor.toml"
        target.write_text(
            f'address = "127.0.0.1:{port}"\nproto = "{PROTO}"\n'
            f'[translate.tiers]\nurl = "{variables["AWS_ENDPOINT_URL"]}"\n'
        )
        environment = os.environ | variables
        command = build_vendor_command(port, "--delay=0.8")
        with subprocess.Popen(command, env=environment, cwd=ROOT) as server:
            try:
                run = run_harness(
                    "check",
                    target,
                    "--only=hedge",
                    "--wait=60",
                    *ONE_SCENARIO,
                    out=tmp_path / "out",
                )
            finally:
                server.kill()
    assert_conforming(run)
    note = next(note for note in run.result["notes"] if "1:2 ratio" in note)
    assert float(note.split("secondary ")[1].split()[0]) == pytest.approx(0.8, abs=0.1)


@pytest.mark.slow
def test_with_no_delay_given_a_wrong_ratio_fails_and_a_sequence_does_not_pass(tmp_path):
    assert check_vendor(tmp_path / "ratio", ["--shift=0.4"], *ONE_SCENARIO).with_outcome(
        "fail"
    ) == {"hedge.not-early"}
    sequence = check_vendor(tmp_path / "sequence", ["--in-sequence"], *ONE_SCENARIO)
    assert sequence.code == 3
    assert "--hedge-delay" in sequence.text


@pytest.mark.slow
def test_with_a_mock_recogniser_hedge_tests_run_serially_and_are_attributed_by_time(tmp_path):
    options = ("--hedge-delay=0.5", "--skip=speech", *ONE_SCENARIO)
    assert_conforming(check_vendor(tmp_path / "conforming", ["--mocked"], *options))
    early = check_vendor(tmp_path / "early", ["--mocked", "--shift=-0.1"], *options)
    assert early.with_outcome("fail") == {"hedge.not-early"}
