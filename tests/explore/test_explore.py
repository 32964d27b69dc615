"""End-to-end runs of `explore`."""

import asyncio
import itertools
import re
import shlex

import grpc
import pytest
import yaml

from tests.support.cli import run_harness
from tests.support.vendor import respond_with_placeholder, run_vendor_server

FAULTY_TARGET = ("bundled", "--fault", "flush-counts-gap-twice")
RULE = "pts.follows-client-clock"
OVERHEAD_S = 10  # to start and stop a server on a busy machine


def test_explore_finds_the_fault_and_check_reruns_the_minimal_scenario(tmp_path):
    (cwd := tmp_path / "cwd").mkdir()
    options = ("--seed=1", "--jobs=16", "--duration=150s")  # the deadline also ends shrinking
    run = run_harness(
        "explore", *FAULTY_TARGET, *options, out=tmp_path / "é 1", cwd=cwd, timeout=240
    )
    assert (run.code, run.rules[RULE], run.result["command"]) == (1, "fail", "explore"), run.text
    assert list(cwd.iterdir()) == []
    violation = next(rule for rule in run.result["rules"] if rule["id"] == RULE)["violations"][0]
    _, *command = shlex.split(violation["rerun"])
    with open(command[command.index("--scenarios") + 1]) as file:
        scenario = yaml.safe_load(file)
    assert len(scenario["streams"]) == 1
    assert re.fullmatch(r"when-(?!.*-and-).*gap.*", scenario["name"])
    assert "PTS gap" in scenario["about"]
    assert run_harness(*command, out=tmp_path / "again").rules[RULE] == "fail"


@pytest.mark.slow
def test_check_finds_the_fault_in_a_generated_case_and_names_its_condition(tmp_path):
    run = run_harness("check", *FAULTY_TARGET, out=tmp_path / "run", timeout=300)
    assert (run.code, run.rules[RULE]) == (1, "fail"), run.text
    violation = next(rule for rule in run.result["rules"] if rule["id"] == RULE)["violations"][0]
    assert re.fullmatch(r"when-(?!.*-and-).*gap.*", violation["scenario"])
    _, *command = shlex.split(violation["rerun"])
    assert run_harness(*command, out=tmp_path / "again").rules[RULE] == "fail"
    assert run_harness("replay", run.out, out=tmp_path / "replayed").rules == run.rules


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_a_conforming_server_passes_within_the_duration_and_replays_identically(seed, tmp_path):
    run = run_harness("explore", "bundled", "--strict", f"--seed={seed}", out=tmp_path / "run")
    assert run.code == 0, run.text
    assert run.result["seconds"] < 60 + OVERHEAD_S
    assert run_harness("replay", run.out, out=tmp_path / "replayed").result == run.result


def test_too_little_time_gives_no_verdict_and_prints_the_seed(reference_address, tmp_path):
    run = run_harness("explore", reference_address, "--duration=1s", out=tmp_path)
    assert run.code == 3, run.text
    assert "Raise --duration" in run.text
    assert "with --seed " in run.text


def run_explore_with_one_fault(inject_fault, duration, out):
    ends = itertools.count(1)

    async def handle_call(requests, context):
        async def intercept_end():
            # At an end, since a refused or cancelled stream would not show the fault.
            async for request in requests:
                if request.control.end and next(ends) == 2:  # the first is the control stream's
                    await inject_fault(context)
                yield request

        async for reply in respond_with_placeholder(intercept_end(), context):
            yield reply

    with run_vendor_server(handle_call) as address:
        arguments = ("--skip=speech", "--seed=1", "--jobs=8", f"--duration={duration}")
        return run_harness("explore", address, *arguments, out=out)


@pytest.mark.slow
def test_a_failure_that_does_not_recur_still_fails_as_flaky(tmp_path):
    run = run_explore_with_one_fault(
        lambda context: context.abort(grpc.StatusCode.INTERNAL, "once"), 40, tmp_path
    )
    assert run.code == 1, run.text
    assert "It is flaky" in run.text
    assert list((tmp_path / "found").iterdir())


@pytest.mark.slow
def test_a_hang_longer_than_the_duration_gives_no_verdict(tmp_path):
    run = run_explore_with_one_fault(lambda context: asyncio.sleep(60), 14, tmp_path)
    assert run.code == 3, run.text
    assert "did not finish" in run.text
    assert run.result["seconds"] < 14 + OVERHEAD_S
