"""Files of format 1 still open. Only public interfaces are used, so no internal name is pinned."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import trustme
import yaml

from hibiki_assets import FIXTURES, PROTOS
from tests.support.cli import run_harness
from tests.support.server import reserve_port, run_server

DATA_DIRECTORY = Path(__file__).parent / "data" / "format-1"
CHECK_EXIT_CODES = {
    "check-translate-pass": 0,
    "check-translate-fail": 1,
    "check-mllp-pass": 0,
    "check-mllp-fail": 1,
}
EVENT_TAGS = "Opened Sent Received Unreadable Noted Waited Late HalfClosed Closed"
MESSAGE_TAGS = {
    "translate": "Config Audio Control Sentence Partial Live OtherReply Utterance Sound Declared "
    "RaceRun Neighbour ShutdownBegan",
    "mllp": "Intent Speech Declared Login Ask SystemId Audio Token Node Granted System Text "
    "NodeAnswer Neighbour",
}


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(DATA_DIRECTORY, tmp_path / "format-1")


def read_json(path):
    return json.loads(path.read_text())


def read_result(run_name):
    return read_json(DATA_DIRECTORY / run_name / "result.json")


def assert_contains(actual, expected, key_path=""):
    """Every key of `expected` has the same value in `actual`, which may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{key_path}.{key} is missing"
            assert_contains(actual[key], value, f"{key_path}.{key}")
    else:
        assert actual == expected, key_path


@pytest.mark.parametrize("protocol", MESSAGE_TAGS)
def test_the_traces_hold_every_tag(protocol):
    def find_tags(field, pattern):
        text = "".join(path.read_text() for path in DATA_DIRECTORY.glob(f"{pattern}/**/*.jsonl"))
        return set(re.findall(rf'"{field}":"(\w+)"', text))

    assert find_tags("event", "check-*") == set(EVENT_TAGS.split())
    assert find_tags("is", f"check-{protocol}-*") == set(MESSAGE_TAGS[protocol].split())


@pytest.mark.parametrize(("run_name", "exit_code"), CHECK_EXIT_CODES.items())
def test_replay_gives_the_stored_outcomes(run_name, exit_code, data, tmp_path):
    stored = read_result(run_name)
    replayed = run_harness("replay", data / run_name, out=tmp_path / "replayed")
    assert replayed.code == exit_code, replayed.text
    for key in ("verdict", "protocol", "suite", "target", "bounds", "started_at", "problems"):
        assert_contains(replayed.result[key], stored[key], key)
    # This rule had no evidence in version 0.1.0, which evaluated it only at a later live update.
    if run_name == "check-translate-fail":
        (rule,) = (rule for rule in stored["rules"] if rule["id"] == "live.commit-leaves-flight")
        assert rule["evidence"] == 0
        rule["outcome"] = "pass"
    for table, key, fields in (
        ("rules", "id", ("outcome", "violation_count")),
        ("scenarios", "name", ("outcome", "reason", "traces")),
    ):
        actual_rows = {row[key]: row for row in replayed.result[table]}
        expected_rows = {row[key]: {name: row[name] for name in fields} for row in stored[table]}
        assert_contains(actual_rows, expected_rows, table)


def test_replay_reads_skip_causes_from_the_stored_reasons(data, tmp_path):
    path = data / "check-mllp-pass" / "traces" / "run.json"
    skipped_rules = {"schema.replies-parse": "left out by --skip"}
    path.write_text(json.dumps(read_json(path) | {"skipped_rules": skipped_rules}))
    replayed = run_harness("replay", data / "check-mllp-pass", out=tmp_path / "replayed")
    assert replayed.result["summary"].startswith("pass, part of the quick suite"), replayed.text
    stored_rules = read_result("check-mllp-pass")["rules"]
    expected_ids = {rule["id"] for rule in stored_rules if rule["outcome"] == "skipped"}
    assert set(replayed.result["excluded_rules"]) == expected_ids | skipped_rules.keys()


def test_replay_finds_the_violation_in_a_load_trace(data, tmp_path):
    stored = read_result("load")
    failed_rules = {rule["id"] for rule in stored["rules"] if rule["outcome"] == "fail"}
    replayed = run_harness(
        "replay", data / "load" / stored["offenders"][0], out=tmp_path / "replayed"
    )
    assert replayed.code == 1, replayed.text
    assert replayed.with_outcome("fail") >= failed_rules == {"pts.start-not-after-end"}


def test_the_stored_outputs_match_the_current_schemas(tmp_path):
    assert run_harness("schemas", out=tmp_path).code == 0
    paths = [*DATA_DIRECTORY.glob("*/result.json"), DATA_DIRECTORY / "comparison/comparison.json"]
    assert len(paths) == 7
    for path in paths:
        jsonschema.validate(read_json(path), read_json(tmp_path / f"{path.stem}.schema.json"))


def test_compare_gives_the_stored_regressions(data, tmp_path):
    run = run_harness(
        "compare", "check-mllp-pass", "check-mllp-fail", out=tmp_path / "out", cwd=data
    )
    assert run.code == 1, run.text
    stored = read_json(data / "comparison" / "comparison.json")
    rule_ids = [
        [regression.split()[0] for regression in comparison["regressions"]]
        for comparison in (stored, read_json(run.out / "comparison.json"))
    ]
    assert rule_ids == [["tokens.returned-unmodified"]] * 2


def test_compare_reads_a_capacity_result(data, tmp_path):
    changes = {"capacity_streams": 2, "failing_streams": 3}
    (data / "halved.json").write_text(json.dumps(read_result("capacity") | changes))
    run = run_harness("compare", data / "capacity", data / "halved.json", out=tmp_path / "out")
    assert run.code == 1, run.text
    (regression,) = read_json(run.out / "comparison.json")["regressions"]
    assert "capacity_streams" in regression


def test_compare_reads_the_metrics_and_telemetry_of_a_load_result(data, tmp_path):
    stored = read_result("load")
    (data / "later.json").write_text(json.dumps(stored | {"seconds": stored["seconds"] + 1}))
    run = run_harness("compare", data / "load", data / "later.json", out=tmp_path / "out")
    assert run.code in (0, 3), run.text
    text = (run.out / "comparison.json").read_text()
    numbers = {float(number) for number in re.findall(r"\d+\.\d+", text)}
    assert pytest.approx(stored["metrics"]["speech_lag_ms"]["p50"], rel=0.003) in list(numbers)
    assert stored["telemetry"]["energy_wh_per_audio_hour"] in numbers


@pytest.mark.parametrize("protocol", MESSAGE_TAGS)
def test_scenario_files_open(protocol, data):
    path = data / "inputs" / f"scenarios-{protocol}.yaml"
    stored = list(yaml.safe_load_all(path.read_text()))
    names = [scenario["name"] for scenario in stored]
    run = run_harness("scenarios", "--protocol", protocol, "--scenarios", path, *names)
    assert run.code == 0, run.text
    printed = {scenario["name"]: scenario for scenario in yaml.safe_load_all(run.stdout)}
    for scenario in stored:
        assert len(printed[scenario["name"]]["streams"]) == len(scenario["streams"])


def test_a_stored_scenario_runs_with_stored_known_failures(data, tmp_path):
    run = run_harness(
        *("check", "bundled", "--fault", "pts-from-stream-start", "--only", "stored-keys"),
        *("--scenarios", "scenarios-translate.yaml", "--known-failures", "known-failures.yaml"),
        out=tmp_path / "out",
        cwd=data / "inputs",
    )
    assert run.rules["pts.follows-client-clock"] == "known-failure", run.text
    assert run.rules["flush.brings-sentence"] == "pass"


def test_a_profile_file_opens(data, reference_address, tmp_path):
    path, setup_path = data / "inputs" / "profile.yaml", tmp_path / "setup.json"
    run = run_harness("load", reference_address, "--profile", path, "--prepare", setup_path)
    assert run.code == 0, run.text
    expected = yaml.safe_load(path.read_text())
    profile = read_json(setup_path)["profile"]
    assert "commit_latency_ms.p50<=3000" in profile["slos"]
    assert_contains(profile, {key: value for key, value in expected.items() if key != "slos"})


def test_a_target_file_opens(data, tmp_path):
    directory = data / "inputs"
    authority = trustme.CA()
    certificate = authority.issue_cert("client.test")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(directory / "client.pem")
    certificate.private_key_pem.write_to_path(directory / "client.key")
    shutil.copytree(PROTOS, directory / "protos")
    path = directory / "target.toml"
    secrets = {"TRANSLATE_TOKEN": "stored-token-value", "ADMIN_TOKEN": "stored-admin-value"}
    with reserve_port() as port:
        path.write_text(re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{port}", path.read_text()))
        run = run_harness("check", path, out=tmp_path / "out", env=secrets)
    assert run.code == 3, run.text  # nothing listens on `port`; an invalid file would give 2
    assert run.result["target"]["tls"]
    assert_contains(run.result["bounds"], tomllib.loads(path.read_text())["bounds"])


def test_locust_runs_a_stored_setup(data, reference_address):
    setup = read_json(data / "setup.json")
    setup["endpoint"]["port"] = int(reference_address.rpartition(":")[2])
    (data / "setup.json").write_text(json.dumps(setup))
    (data / "locustfile.py").write_text(
        "from harness.load.locust import StreamUser\n\n\n"
        'class Speaker(StreamUser):\n    setup = "setup.json"\n'
    )
    options = "--headless --users 4 --spawn-rate 4 --run-time 4s --stop-timeout 30"
    process = subprocess.run(
        [sys.executable, "-m", "locust", *options.split()],
        cwd=data,
        env=os.environ | {"TRANSLATE_TOKEN": "stored-token-value"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode in (0, 3), process.stdout + process.stderr  # 3: too few samples
    result = read_json(data / "reports" / "locust" / "result.json")
    assert result["streams"]["completed"] > result["streams"]["failed"] == 0
    assert_contains(result["bounds"], setup["terms"]["bounds"])
    for key in ("chunk_ms", "languages", "seed", "slos"):
        assert result["profile"][key] == setup["profile"][key]


def test_the_server_reads_its_stores(data):
    with run_server(
        f"--profiles={data / 'stores' / 'profiles.sqlite'}",
        f"--mllp-usage={data / 'stores' / 'mllp-usage.sqlite'}",
        f"--mllp-users={data / 'inputs' / 'mllp-users.toml'}",
        env={"ANA_SECRET": "stored-ana-password"},
    ) as server:
        status, text = server.request_http("/translate/profile?src_lang=en&tgt_lang=ja")
        # The clip is shorter than the account's quota_s, which the stored usage has spent.
        account = {"MLLP_USER": "trial", "MLLP_PASSWORD": "stored-trial-password"}
        clip = FIXTURES / "word-1.flac"
        run = run_harness("stream", server.address, clip, "--protocol", "mllp", env=account)
    assert status == 200
    expected_profile = {
        "pre_buffer_max_words": 20,
        "pre_buffer_max_s": 5,
        "smart_chunking": False,
        "pre_buffer_min_words": 3,
        "skip_post_stitcher": True,
        "max_sentence_s": 9,
        "prompt": "敬語を使う。",
        "hedge_delay_s": 0.75,
    }
    assert_contains(json.loads(text), expected_profile)
    assert "quota of 3 s is spent" in run.text
