"""Complete runs over sockets, against servers of known behaviour."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from xml.etree import ElementTree

import psutil
import pytest

from benchmarks.running import run_server as pinned_server
from benchmarks.streams_per_core import SINK
from tests.support.cli import COMMAND, run_harness
from tests.support.load_server import run_known_server

COMMIT = "commit_latency_ms"
FLUSH_AFTER_MS = 300
slow = pytest.mark.slow


def run_load(target, out, *options, streams=20, duration=12):
    return run_harness(
        "load", *target, "--streams", streams, "--duration", duration, *options, out=out
    )


@contextmanager
def start_harness(*arguments, wrapper=(), **options):
    command = [*wrapper, *COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, pattern):
    for line in process.stdout:
        if match := re.search(pattern, line):
            return match
    raise AssertionError(f"The command ended without printing {pattern}")


def wait_for_result(process, out):
    process.communicate(timeout=120)
    return process.returncode, json.loads((out / "result.json").read_text())


def write_profile(directory, **keys):
    path = directory / "profile.yaml"
    path.write_text(json.dumps({"rise_s": 1, "warmup_s": 1, **keys}))
    return path


@slow  # a pass needs an idle machine
def test_a_short_run_on_the_bundled_server_passes(tmp_path):
    run = run_load(["bundled"], tmp_path, "--slo", f"{COMMIT}.p50<=20000", streams=10, duration=8)
    assert run.code == 0, run.text
    assert "hours of audio" in run.stdout.splitlines()[0]
    assert run.result["streams"] == {"started": 10, "completed": 10, "failed": 0, "cancelled": 0}
    assert run.result["metrics"][COMMIT]["p50"] > FLUSH_AFTER_MS
    assert run.rules["pts.follows-client-clock"] == "pass"
    assert "synthetic audio" in run.result["summary"]
    cases = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[@classname='slos']")
    assert cases[0].get("name") == f"{COMMIT}.p50<=20000"


@slow
def test_a_server_that_drops_its_slow_streams_fails(tmp_path):
    with run_known_server(drop_every=3) as server:
        run = run_load(server.target, tmp_path, streams=9, duration=6)
    assert run.code == 1, run.text
    assert run.result["counts"]["statuses"]["DEADLINE_EXCEEDED"] == run.result["streams"]["failed"]
    assert run.result["metrics"][COMMIT]["missed"] > 0
    assert all((tmp_path / trace).exists() for trace in run.result["offenders"])


def test_ctrl_c_keeps_the_results_and_leaves_no_process(tmp_path):
    with start_harness("load", "bundled", "--profile", "steady", "--out", tmp_path) as process:
        read_until(process, r"[1-9]\d* streams? open")
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        code, result = wait_for_result(process, tmp_path)
    assert (code, result["problems"]) == (3, ["The run was interrupted."])
    assert result["streams"]["cancelled"] == result["streams"]["started"] > 0
    assert len(children) == 3
    assert not any(child.is_running() for child in children)


def test_the_audio_cap_refuses_before_anything_starts(tmp_path):
    run = run_load(["bundled"], tmp_path / "out", "--max-audio-hours", 1, streams=100, duration=60)
    assert (run.code, "1.65 hours" in run.stderr) == (2, True)
    assert not run.out.exists()


@slow
def test_the_smoke_profile_passes(tmp_path):
    run = run_harness("load", "bundled", "--profile", "smoke", out=tmp_path)
    assert run.code == 0, run.text
    assert re.search(rf"^{COMMIT} +\d+ +\d", run.stdout, re.M)


@slow
@pytest.mark.parametrize("profile", ["steady", "ramp", "spike", "soak", "churn", "poisson"])
def test_each_profile_passes_on_the_bundled_server(tmp_path, profile):
    run = run_load(["bundled"], tmp_path, "--profile", profile, streams=60, duration=20)
    assert run.code == 0, run.text
    assert not run.with_outcome("warn")
    if profile == "churn":
        assert run.result["streams"]["cancelled"] > 0
        assert run.rules["lifecycle.replay-is-translated"] == "pass"


@slow
def test_an_added_delay_is_measured_within_10_ms_by_one_worker_or_two(tmp_path):
    # With no warm-up, since a sample at its very end could fall on either side.
    results, profile = [], write_profile(tmp_path, warmup_s=0)
    for index, (delay, workers) in enumerate([(0, 1), (0.4, 1), (0.4, 2)]):
        with run_known_server(delay=delay) as server:
            options = ("--profile", profile, "--workers", workers)
            results.append(run_load(server.target, tmp_path / str(index), *options).result)
    baseline, one, two = (result["metrics"] for result in results)
    assert one[COMMIT]["p50"] - baseline[COMMIT]["p50"] == pytest.approx(400, abs=10)
    assert one["flush_latency_ms"]["p50"] == pytest.approx(400, abs=10)
    assert results[2]["generator"]["workers"] == 2
    assert results[2]["audio_seconds"] == results[1]["audio_seconds"]
    for metric in (COMMIT, "speech_lag_ms"):
        assert two[metric]["count"] == one[metric]["count"]
        assert two[metric]["p50"] == pytest.approx(one[metric]["p50"], abs=10)


@slow
def test_a_two_second_stall_shows_in_the_tail_and_in_its_windows(tmp_path):
    with run_known_server(stall_at=6) as server:
        result = run_load(server.target, tmp_path, streams=60).result
    summary = result["metrics"][COMMIT]
    assert summary["p50"] < 400
    assert 2000 < summary["p99"] < 2500
    worst = max(result["windows"], key=lambda w: w["metrics"].get(COMMIT, {}).get("max", 0))
    assert 5 <= worst["from_s"] <= 6


@slow
def test_a_fault_that_appears_only_under_load_is_caught(tmp_path):
    with run_known_server(invert_over=15) as server:
        light = run_load(server.target, tmp_path / "light", streams=10, duration=6)
        heavy = run_load(server.target, tmp_path / "heavy", streams=30, duration=6)
    assert not light.with_outcome("fail")
    assert heavy.code == 1
    assert {rule.partition(".")[0] for rule in heavy.with_outcome("fail")} == {"pts"}
    assert 0 < len(heavy.result["offenders"]) <= 20


@slow
def test_a_known_capacity_is_found_within_five_percent(tmp_path):
    profile = write_profile(tmp_path, stream_s=12, slos=[f"{COMMIT}.p90<=1500"])
    with run_known_server(slow_over=50) as server:
        options = ["--profile", profile, "--streams", 32, "--duration", 7]
        run = run_harness("capacity", *server.target, *options, out=tmp_path / "out", timeout=300)
    assert run.code == 0, run.text
    assert 48 <= run.result["capacity_streams"] <= 52
    assert run.result["broke_first"][0].startswith(COMMIT)
    assert run.result["levels"][-1]["confirming"]


@slow
def test_an_overloaded_generator_gives_no_verdict(tmp_path):
    profile = write_profile(tmp_path, chunk_ms=20, streams=300, duration_s=25)
    with pinned_server(SINK) as (port, _):
        target = [f"127.0.0.1:{port}", "--proto", "bundled", "--skip", "speech", "--workers", 1]
        with start_harness("load", *target, "--profile", profile, "--out", tmp_path) as process:
            read_until(process, "streams open")
            children = psutil.Process(process.pid).children()
            (worker,) = (child for child in children if "worker" in child.cmdline())
            with suppress(psutil.NoSuchProcess):  # an overloaded worker ends the run
                for _ in range(100):  # ten seconds on a twentieth of a core
                    worker.suspend()
                    time.sleep(0.095)
                    worker.resume()
                    time.sleep(0.005)
            code, result = wait_for_result(process, tmp_path)
    assert code == 3, result["summary"]
    # The worker reports its lateness, unless it has too little CPU time even for that.
    assert re.search("Add workers|stopped reporting", result["problems"][0])


@slow
def test_a_rejected_stream_is_a_failed_stream(tmp_path):
    with run_known_server(refuse_over=5) as server:
        run = run_load(server.target, tmp_path, streams=8, duration=6)
    assert (run.code, run.with_outcome("fail")) == (1, set())
    assert run.result["counts"]["statuses"]["RESOURCE_EXHAUSTED"] >= 3


@slow
def test_a_soak_stops_when_the_target_has_exited(tmp_path):
    profile = write_profile(tmp_path, duration_s=43_200, collapse_s=6)
    with (
        run_known_server() as server,
        start_harness("load", *server.target, "--profile", profile, "--out", tmp_path) as process,
    ):
        read_until(process, "streams open")
        server.kill()
        code, result = wait_for_result(process, tmp_path)
    assert (code, result["collapsed_at_s"] < 15, result["seconds"] < 60) == (1, True, True)


@slow
def test_a_killed_soak_leaves_a_checkpoint_and_no_child_process(tmp_path):
    with start_harness("load", "bundled", "--profile", "soak", "--out", tmp_path) as process:
        read_until(process, r"^(6[1-9]|7\d)/43200")
        children = psutil.Process(process.pid).children(recursive=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["verdict"], "checkpoint" in result["problems"][0]) == ("none", True)
    assert result["audio_seconds"] > 100
    deadline = time.monotonic() + 20
    while any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children):
        assert time.monotonic() < deadline
        time.sleep(0.2)


@slow
def test_the_users_of_a_failed_remote_worker_are_reassigned(tmp_path):
    options = ["--expect-workers", 2, "--bind", 0, "--streams", 30, "--duration", 50]
    with (
        run_known_server() as server,
        start_harness("load", *server.target, *options, "--out", tmp_path) as master,
    ):
        address = read_until(master, r"--master (127\.0\.0\.1:\d+)")[1]
        with start_harness("worker", "--master", address) as survivor:
            with start_harness("worker", "--master", address):
                read_until(master, "streams open")
            code, result = wait_for_result(master, tmp_path)
            assert survivor.wait(30) == 0
    states = "".join(window["state"][0] for window in result["windows"])
    assert re.fullmatch("wm*v+m{20,}", states)
    assert (code, result["generator"]["workers_lost"]) == (0, 1)
    assert result["windows"][35]["open_streams"] == pytest.approx(30, abs=2)


def connect_to_web_ui(process):
    def fetch_page(path, data=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url + path, data, timeout=20) as reply:
            return reply.read()

    url = read_until(process, r"http://127\.0\.0\.1:\d+")[0]
    return fetch_page


@slow
def test_the_web_ui_shows_resizes_and_stops_a_run(tmp_path):
    with start_harness(
        "load", "bundled", "--duration", 120, "--web", 0, "--out", tmp_path
    ) as process:
        fetch_page = connect_to_web_ui(process)
        read_until(process, "8 streams open")
        assert b"<html" in fetch_page("/")
        fetch_page("/swarm", b"user_count=12&spawn_rate=10")
        read_until(process, "12 streams open")
        fetch_page("/swarm", b"user_count=3&spawn_rate=10")
        read_until(process, " 3 streams open")
        row = json.loads(fetch_page("/stats/requests"))["stats"][0]
        assert (row["name"], row["num_requests"] > 0) == (COMMIT, True)
        fetch_page("/stop", b"")
        code, result = wait_for_result(process, tmp_path)
    assert (code, result["streams"]["failed"]) == (3, 0)


@slow
def test_streams_added_in_the_web_ui_stop_at_the_cap(tmp_path):
    streams, cap_s = 200, 1800
    options = ["--duration", 120, "--max-audio-hours", cap_s / 3600, "--web", 0, "--out", tmp_path]
    with start_harness("load", "bundled", *options) as process:
        fetch_page = connect_to_web_ui(process)
        read_until(process, "8 streams open")
        fetch_page("/swarm", f"user_count={streams}&spawn_rate=100".encode())
        code, result = wait_for_result(process, tmp_path)
    assert (code, result["problems"][0]) == (3, "The run was stopped at --max-audio-hours.")
    assert cap_s / 2 < result["audio_seconds"] <= cap_s


@slow
@pytest.mark.parametrize("processes", [[], ["--processes", "2"]])
def test_a_users_locustfile_passes(tmp_path, processes):
    process, result = run_locustfile(tmp_path, processes)
    assert process.returncode == 0, process.stdout + process.stderr
    assert result["streams"]["completed"] == result["streams"]["started"] >= 30
    assert result["metrics"][COMMIT]["p50"] == pytest.approx(550, abs=50)  # with half a chunk


@slow
def test_a_locustfile_run_that_is_mostly_warm_up_has_no_verdict(tmp_path):
    process, result = run_locustfile(
        tmp_path, [], "--profile", write_profile(tmp_path, warmup_s=11)
    )
    assert process.returncode == 3, process.stdout + process.stderr
    assert "the first 11 s are warm-up" in result["problems"][0]


def run_locustfile(tmp_path, processes, *options):
    (tmp_path / "locustfile.py").write_text(
        "from harness.load.locust import StreamUser\n\n"
        "class Speaker(StreamUser):\n    setup = 'setup.json'\n"
    )
    locust = [sys.executable, "-m", "locust", "--headless", "-u", "30", "-r", "30", "-t", "12"]
    locust += [
        "--only-summary",
        "--stop-timeout",
        "20",
        "--master-bind-host",
        "127.0.0.1",
        *processes,
    ]
    with run_known_server(delay=0.2) as server:
        setup = tmp_path / "setup.json"
        assert run_harness("load", *server.target, *options, "--prepare", setup).code == 0
        process = subprocess.run(locust, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    return process, json.loads((tmp_path / "reports/locust/result.json").read_text())


@slow
def test_too_low_an_open_file_limit_is_found_before_the_load(tmp_path):
    with start_harness(
        "load", "bundled", "--streams", 500, "--out", tmp_path, wrapper=["prlimit", "--nofile=256"]
    ) as run:
        code, result = wait_for_result(run, tmp_path)
    assert (code, result["streams"]["started"]) == (3, 0)
    assert "ulimit -n" in result["problems"][0]


def test_prepare_does_not_overwrite_another_kind_of_file(reference_address, tmp_path):
    profile = write_profile(tmp_path)
    before = profile.read_bytes()
    assert run_harness("load", reference_address, "--prepare", profile).code == 2
    assert profile.read_bytes() == before
    for _ in range(2):
        assert (
            run_harness("load", reference_address, "--prepare", tmp_path / "setup.json").code == 0
        )


@slow
def test_without_a_spare_core_only_the_worker_keeps_its_priority(reference_address, tmp_path):
    taskset = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    arguments = ("load", reference_address, "--duration", 100, "--out", tmp_path)
    with start_harness(*arguments, wrapper=taskset) as run:
        read_until(run, "seconds of up to")
        command = psutil.Process(run.pid)
        niceness = {"worker" in child.cmdline(): child.nice() for child in command.children()}
        default_niceness = os.nice(0)
        assert niceness == {True: default_niceness, False: min(default_niceness + 10, 19)}
        assert command.nice() == niceness[False]
