"""Worker authorization, user rules, the default worker count, and Locust's own statistics."""

import csv
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from harness.load.worker_manager import (
    count_allowed_workers,
    count_required_workers,
)
from harness.results.profile import Profile
from tests.support.cli import COMMAND, run_harness
from tests.support.load_server import run_known_server
from tests.support.server import run_server

KEY = {"HIBIKI_WORKER_KEY": "a-shared-key-of-28-characters"}
OTHER_KEY = {"HIBIKI_WORKER_KEY": "another-key-of-25-characters"}
SHORT_RUN = ("--streams", 2, "--duration", 3)
SECRETS = {"TOKEN": "worker-token-value", "MLLP_USER": "ana", "MLLP_PASSWORD": "ana-password"}


@pytest.fixture(scope="module")
def server_address():
    with run_server("--log-level=warning", env=SECRETS) as server:
        yield server.address


@pytest.fixture
def target_path(server_address, tmp_path):
    path = tmp_path / "target.toml"
    path.write_text(f'address = "{server_address}"\nmetadata.authorization.env = "TOKEN"\n')
    return path


def run_with_remote_worker(tmp_path, load_arguments, worker_arguments=(), keys=({}, {})):
    """Return the result of a short run. `keys` are variables for the master and the worker."""

    def start_process(arguments, variables):
        command, environment = [*COMMAND, *map(str, arguments)], os.environ | SECRETS | variables
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    options = [*SHORT_RUN, "--expect-workers", 1, "--bind", 0]
    options += ["--out", tmp_path / "out"]
    with start_process(["load", *load_arguments, *options], keys[0]) as master:
        try:
            matches = (re.search(r"--master (127\.0\.0\.1:\d+)", line) for line in master.stdout)
            address = next(filter(None, matches))[1]
            worker_arguments = ["worker", "--master", address, *worker_arguments]
            with start_process(worker_arguments, keys[1]) as worker:
                try:
                    master.communicate(timeout=90)
                finally:
                    worker.kill()
        finally:
            master.kill()
    return json.loads((tmp_path / "out" / "result.json").read_text())


def assert_refused(result, reason):
    assert (result["verdict"], result["streams"]["started"]) == ("none", 0)
    assert reason in result["problems"][0]


def assert_loaded(result):
    assert result["streams"]["completed"] == result["streams"]["started"] > 0, result["problems"]


def test_a_worker_refuses_to_send_a_secret_header_for_an_unproven_master(target_path, tmp_path):
    assert_refused(run_with_remote_worker(tmp_path, [target_path]), "the worker's secrets")


@pytest.mark.slow
def test_a_worker_refuses_an_mllp_login_for_an_unproven_master(server_address, tmp_path):
    result = run_with_remote_worker(tmp_path, [server_address, "--protocol=mllp"])
    assert_refused(result, "the worker's secrets")


@pytest.mark.slow
def test_a_worker_refuses_a_master_with_another_key(target_path, tmp_path):
    result = run_with_remote_worker(tmp_path, [target_path], keys=(OTHER_KEY, KEY))
    assert_refused(result, "did not prove")


def test_a_worker_uses_its_secrets_for_a_master_with_its_key(target_path, tmp_path):
    assert_loaded(run_with_remote_worker(tmp_path, [target_path], keys=(KEY, KEY)))


def test_a_worker_uses_its_secrets_for_its_own_target(target_path, tmp_path):
    assert_loaded(run_with_remote_worker(tmp_path, [target_path], ["--target", target_path]))


def test_a_local_worker_needs_no_key(target_path, tmp_path):
    run = run_harness("load", target_path, *SHORT_RUN, out=tmp_path / "out", env=SECRETS)
    assert_loaded(run.result)


RULE_FILE = '''
from harness.api import Arrival, TranslateRule, on

class EmptyTranslation(TranslateRule):
    """A translation is empty."""

    id = "house.empty-translation"
    level = "should"

    @on(Arrival)
    def on_arrival(self, arrival):
        {statement}
'''
RULE_ID = "house.empty-translation"


def write_rule_file(directory, statement='self.expect(False, "no text", "text")', name="rules.py"):
    (path := directory / name).write_text(RULE_FILE.format(statement=statement))
    return path


def get_user_rule(result):
    return next(rule for rule in result["rules"] if rule["id"] == RULE_ID)


def test_local_workers_run_user_rules_with_strict_and_require(server_address, tmp_path):
    # The rule prints more than a pipe holds.
    rule_path = write_rule_file(tmp_path, 'print("." * 70_000); self.expect(False, "a", "b")')
    options = ("--rules", rule_path, "--strict", "--require=hedge", *SHORT_RUN)
    run = run_harness("load", server_address, *options, out=tmp_path / "out")
    assert (run.code, run.rules[RULE_ID]) == (1, "fail"), run.stdout
    assert (run.out / get_user_rule(run.result)["violations"][0]["trace"]).exists()
    assert any(problem.startswith("--require hedge") for problem in run.result["problems"])


@pytest.mark.slow
def test_capacity_accepts_a_known_failure_of_a_user_rule(server_address, tmp_path):
    known_path = tmp_path / "known.yaml"
    known_path.write_text(f"known_failures: [{{rule: {RULE_ID}, reason: a bug}}]")
    options = ["--rules", write_rule_file(tmp_path), "--strict", "--known-failures", known_path]
    options += ["--profile", write_small_chunk_profile(tmp_path), "--max-streams", 2, *SHORT_RUN]
    run = run_harness("capacity", server_address, *options, out=tmp_path / "out")
    assert run.rules[RULE_ID] == "known-failure", run.text
    assert run.result["levels"][0]["outcome"] == "pass"


@pytest.mark.slow
def test_an_exception_in_a_user_rule_gives_no_verdict(server_address, tmp_path):
    options = ("--rules", write_rule_file(tmp_path, "raise KeyError(1)"), *SHORT_RUN)
    run = run_harness("load", server_address, *options, out=tmp_path / "out")
    assert run.code == 3, run.text
    assert "A rule from --rules failed: KeyError(1)." in run.result["problems"]


def test_a_remote_worker_does_not_run_a_rule_file_that_the_master_names(server_address, tmp_path):
    result = run_with_remote_worker(
        tmp_path, [server_address, "--rules", write_rule_file(tmp_path)]
    )
    assert_refused(result, "worker --rules FILE")


@pytest.mark.slow
def test_a_remote_worker_runs_its_copy_of_a_rule_file(server_address, tmp_path):
    load_arguments = [server_address, "--rules", write_rule_file(tmp_path)]
    worker_arguments = ["--rules", write_rule_file(tmp_path, name="copy.py")]
    result = run_with_remote_worker(tmp_path, load_arguments, worker_arguments)
    assert get_user_rule(result)["outcome"] == "warn"


@pytest.mark.slow
def test_a_locustfile_uses_the_rules_and_options_of_its_setup(server_address, tmp_path):
    (tmp_path / "locustfile.py").write_text(LOCUSTFILE)
    options = ("--rules", write_rule_file(tmp_path), "--strict", "--prepare", "setup.json")
    assert run_harness("load", server_address, *options, cwd=tmp_path).code == 0
    command = [sys.executable, "-m", "locust", "--headless", "--run-time=3", "--stop-timeout=20"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    result = json.loads((tmp_path / "reports" / "locust" / "result.json").read_text())
    assert (process.returncode, get_user_rule(result)["outcome"]) == (1, "fail"), process.stderr
    write_rule_file(tmp_path, "pass")
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert (process.returncode, "no identical copy" in process.stderr) == (3, True)


TOKEN_LOGGING_SERVER = """
import runpy
from reference_server.mllp.auth import Authenticator

issue_token = Authenticator.log_in

def log_token(*arguments):
    grant = issue_token(*arguments)
    print("issued", grant[0], flush=True)
    return grant

Authenticator.log_in = log_token
runpy.run_module("reference_server", run_name="__main__")
"""


def test_the_tokens_of_workers_are_redacted_from_the_server_log(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    (script_path := tmp_path / "server.py").write_text(TOKEN_LOGGING_SERVER)
    arguments = ["--engine=simulated", "--supervised", f"--port={port}"]
    options = ["--spawn", shlex.join([sys.executable, str(script_path), *arguments])]
    options += ["--protocol=mllp", *SHORT_RUN]
    run = run_harness("load", f"127.0.0.1:{port}", *options, out=tmp_path / "out", env=SECRETS)
    assert_loaded(run.result)
    tokens = re.findall(r"issued (.*)", (run.out / "server.log").read_text())
    assert (len(tokens) >= 2, set(tokens)) == (True, {"***"})


def test_a_short_key_is_a_usage_error(tmp_path):
    run = run_harness("load", "bundled", out=tmp_path, env={"HIBIKI_WORKER_KEY": "guessable"})
    assert (run.code, "the minimum is 16" in run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("streams", "chunk_ms", "expected"),
    [(1, 100, 1), (500, 100, 1), (501, 100, 2), (501, 1000, 2), (300, 20, 3), (20_000, 100, 40)],
)
def test_required_workers(streams, chunk_ms, expected):
    assert count_required_workers(Profile(streams=streams, chunk_ms=chunk_ms)) == expected


def test_a_local_target_keeps_half_of_the_cores():
    assert [count_allowed_workers(cores, True) for cores in (1, 2, 3, 16)] == [1, 1, 1, 8]
    assert [count_allowed_workers(cores, False) for cores in (1, 2, 16)] == [1, 2, 16]


def write_small_chunk_profile(directory: Path):
    """With 20 ms chunks, a worker takes 100 streams."""
    path = directory / "profile.yaml"
    profile = {"chunk_ms": 20, "stream_s": 4, "rise_s": 0.5, "warmup_s": 0.5}
    profile["slos"] = ["commit_latency_ms.max<=20000", "speech_lag_ms.max<=20000"]
    path.write_bytes(msgspec.json.encode(profile))
    return path


@pytest.mark.parametrize(
    ("core_count", "options", "expected"),
    [
        (8, [], 2),
        pytest.param(2, [], 1, marks=pytest.mark.slow),
        pytest.param(8, ["--workers=1"], 1, marks=pytest.mark.slow),
    ],
)
def test_load_starts_the_workers_that_the_streams_require(core_count, options, expected, tmp_path):
    options = [*options, "--profile", write_small_chunk_profile(tmp_path)]
    options += ["--streams", 101, "--duration", 3]
    with run_known_server() as server:
        variables = {"PYTHON_CPU_COUNT": str(core_count)}
        run = run_harness("load", *server.target, *options, out=tmp_path / "out", env=variables)
    assert run.result["generator"]["workers"] == expected, run.text
    assert run.result["streams"]["started"] >= 101


@pytest.mark.slow
def test_capacity_adds_a_worker_when_a_level_requires_it(tmp_path):
    options = ["--profile", write_small_chunk_profile(tmp_path), "--duration", 4]
    options += ["--streams", 51, "--max-streams", 101]
    with run_known_server() as server:
        variables = {"PYTHON_CPU_COUNT": "8"}
        run = run_harness("capacity", *server.target, *options, out=tmp_path / "out", env=variables)
    assert [level["streams"] for level in run.result["levels"][:2]] == [51, 101], run.text
    assert run.result["generator"]["workers"] == 2


LOCUSTFILE = """
import json
from locust import events
from harness.load.locust import StreamUser

class Speaker(StreamUser):
    setup = "setup.json"

@events.request.add_listener
def log_request(request_type, name, response_time, response_length, response, context, exception):
    with open("requests.jsonl", "a") as file:
        print(json.dumps([name, response_time, exception is not None]), file=file)
"""


@pytest.mark.parametrize("options", [[], pytest.param(["--processes=2"], marks=pytest.mark.slow)])
def test_stream_user_fires_request_events_and_writes_csv(options, tmp_path):
    (tmp_path / "locustfile.py").write_text(LOCUSTFILE)
    (tmp_path / "profile.yaml").write_text("{warmup_s: 0, rise_s: 0.2}")
    # With an integer --run-time, Locust's CSV timer is due just as the process exits.
    options = [*options, "--headless", "--users=6", "--spawn-rate=6", "--run-time=6", "--csv=run"]
    with run_known_server(delay=0.2, drop_every=3) as server:
        preparation = ("--profile", "profile.yaml", "--prepare", "setup.json")
        assert run_harness("load", *server.target, *preparation, cwd=tmp_path).code == 0
        command = [sys.executable, "-m", "locust", "--master-bind-host=127.0.0.1", *options]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert not re.search("Traceback|CRITICAL", process.stderr), process.stderr
    result = json.loads((tmp_path / "reports" / "locust" / "result.json").read_text())
    metric = result["metrics"]["commit_latency_ms"]
    expected_counts = (metric["count"], metric["missed"])
    assert metric["count"] > metric["missed"] > 0
    requests = list(map(json.loads, (tmp_path / "requests.jsonl").read_text().splitlines()))
    assert {name for name, _, _ in requests} == {"commit_latency_ms"}
    assert (len(requests), sum(is_miss for _, _, is_miss in requests)) == expected_counts
    row = next(csv.DictReader((tmp_path / "run_stats.csv").read_text().splitlines()))
    assert (int(row["Request Count"]), int(row["Failure Count"])) == expected_counts


def test_an_invalid_setup_file_leaves_no_earlier_result(tmp_path):
    result_path = tmp_path / "reports" / "locust" / "result.json"
    result_path.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "data/format-1/capacity/result.json", result_path)
    (tmp_path / "locustfile.py").write_text(LOCUSTFILE)
    command = [sys.executable, "-m", "locust", "--headless", "--run-time=1"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert (process.returncode, result_path.exists()) == (2, False), process.stderr
