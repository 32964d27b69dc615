"""`check`, `stream`, `replay`, `explore` and `load` with --protocol mllp, as a user runs them."""

import shlex
import signal
import socket
import subprocess
import sys
from os import environ

import pytest

from hibiki_assets import FIXTURES
from hibiki_assets.fixtures import clips
from tests.support.cli import COMMAND, run_harness
from tests.support.mllp import LOGIN, PASSWORD, run_mllp_server, write_users_file
from tests.support.mllp_vendor import TOKEN, run_vendor_target
from tests.support.waiting import wait_until

MLLP = "--protocol=mllp"
ADMIN = LOGIN | {"MLLP_ADMIN_USER": "ana", "MLLP_ADMIN_PASSWORD": PASSWORD}


def read_all_output(run):
    files = [path for path in run.out.rglob("*") if path.is_file()]
    return run.text + "".join(path.read_text(errors="replace") for path in files)


def test_the_bundled_server_passes_every_rule_and_so_does_the_replay(tmp_path):
    run = run_harness("check", "bundled", MLLP, "--strict", out=tmp_path / "run")
    assert run.code == 0, run.text
    assert set(run.rules.values()) == {"pass"}
    assert run_harness("replay", run.out, out=tmp_path / "again").rules == run.rules


def test_a_vendor_with_alternative_names_and_mocked_models_passes_and_leaks_no_secret(tmp_path):
    with run_vendor_target(tmp_path) as target:
        options = ("--skip=speech", "--strict", "--jobs=32")
        run = run_harness("check", target, MLLP, *options, out=tmp_path / "run", env=LOGIN)
    assert run.code == 0, run.text
    assert run.with_outcome("pass") >= {"tokens.in-place", "auth.token-required"}
    assert "quota, nodes, speech not evaluated" in run.result["summary"]
    output = read_all_output(run)
    assert "is not ***" in output
    for secret in (PASSWORD, TOKEN[:12], TOKEN[-10:]):
        assert secret not in output


def test_a_vendor_passes_at_the_default_adaptive_concurrency(tmp_path):
    with run_vendor_target(tmp_path) as target:
        options = ("--skip=speech", "--only=tokens,systems")
        run = run_harness("check", target, MLLP, *options, out=tmp_path / "run", env=LOGIN)
    assert run.code == 0, run.text
    assert (run.out / "traces" / "latency-probe").is_dir()


def test_a_wrong_password_gives_no_verdict_and_is_redacted(tmp_path):
    with run_vendor_target(tmp_path) as target:
        env = LOGIN | {"MLLP_PASSWORD": "hunter2"}
        run = run_harness("check", target, MLLP, out=tmp_path / "run", env=env)
    assert run.code == 3
    assert "Check MLLP_USER and MLLP_PASSWORD" in run.text
    assert "hunter2" not in read_all_output(run)


@pytest.mark.slow
def test_a_spawned_servers_log_is_redacted(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    serve = f"{shlex.quote(sys.executable)} -m reference_server --engine=simulated --supervised"
    spawn = shlex.join(["sh", "-c", f"echo it is $MLLP_PASSWORD; exec {serve} --port={port}"])
    options = (f"--spawn={spawn}", "--only=unknown-system")
    run = run_harness("check", f"127.0.0.1:{port}", MLLP, *options, out=tmp_path, env=LOGIN)
    assert run.code == 0, run.text
    assert "it is ***" in (tmp_path / "server.log").read_text()


@pytest.mark.parametrize(
    ("option", "expected_error"),
    [("--strict", "Set the environment variable MLLP_USER"), ("--allow=node", "mean 'nodes'")],
)
def test_bad_usage_exits_with_code_2(tmp_path, option, expected_error):
    run = run_harness("check", "127.0.0.1:9", MLLP, option, out=tmp_path, env={"MLLP_USER": ""})
    assert (run.code, expected_error in run.stderr) == (2, True)


def test_nodes_are_changed_only_when_allowed_and_are_restored(tmp_path):
    with run_mllp_server("--mllp-admin=ana") as front, run_mllp_server() as spare:
        target = tmp_path / "target.toml"
        node = ("127.0.0.1", spare.server.ready["port"])
        target.write_text(
            f'address = "{front.server.address}"\nmllp.node = "{spare.server.address}"'
        )
        run = run_harness(
            "check", target, MLLP, "--only=nodes,quota", out=tmp_path / "a", env=ADMIN
        )
        assert not run.with_outcome("pass")
        assert "--allow nodes" in read_all_output(run)
        assert "--allow quota" in read_all_output(run)
        assert "the node" not in front.server.read_log()

        (tmp_path / "slow.yaml").write_text(
            "streams:\n- {name: add, call: add-node, account: admin}\n"
            "- {name: remove, after: add, call: remove-node, account: admin, start_ms: 60000}"
        )
        check = ["check", target, MLLP, "--allow=nodes"]
        slow = [f"--scenarios={tmp_path / 'slow.yaml'}", "--only=slow", f"--out={tmp_path / 'b'}"]
        with subprocess.Popen([*COMMAND, *check, *slow], env=environ | ADMIN) as process:
            wait_until(front.list_nodes)
            process.send_signal(signal.SIGINT)
        assert (process.returncode, front.list_nodes()) == (3, [])

        front.change_node("Add", node[1])
        run = run_harness(*check, "--only=nodes", out=tmp_path / "c", env=ADMIN)
        assert (run.rules["nodes.removed-is-gone"], front.list_nodes()) == ("pass", [node])


@pytest.mark.slow
def test_stream_prints_the_text():
    run = run_harness("stream", "bundled", FIXTURES / "race-1.flac", MLLP)
    assert (run.code, run.stdout.strip()) == (0, clips()["race-1"].text)


@pytest.mark.slow
@pytest.mark.parametrize(("decoders", "max_streams", "code"), [(4, 99, 0), (99, 1, 3)])
def test_capacity_rejections_are_not_violations(tmp_path, decoders, max_streams, code):
    """With one stream at a time, the scenarios that need two produce no evidence."""
    users = write_users_file(tmp_path, ana=f"max_streams = {max_streams}")
    with run_mllp_server(users, f"--max-streams={decoders}") as client:
        run = run_harness("check", client.server.address, MLLP, "--strict", out=tmp_path, env=LOGIN)
    assert run.code == code, run.text


@pytest.mark.slow
def test_explore_passes_a_conforming_server_and_finds_a_fault(tmp_path):
    options = ("explore", "bundled", MLLP, "--seed=1", "--duration=30s")
    assert run_harness(*options, out=tmp_path / "conforming").code == 0
    run = run_harness(*options, "--fault=mllp-token-twice", out=tmp_path / "faulty")
    assert run.with_outcome("fail") == {"tokens.once"}


@pytest.mark.slow
def test_load_renews_expiring_tokens(tmp_path):
    profile = tmp_path / "short-streams.yaml"
    profile.write_text(
        "{streams: 16, duration_s: 24, stream_s: 8, cancel_share: 0.2, reconnect_share: 1,"
        " slos: [commit_latency_ms.p50<=3000, failed_streams<=0]}"
    )
    with run_mllp_server(write_users_file(tmp_path, ana="token_lifetime_s = 4")) as client:
        options = (client.server.address, MLLP, f"--profile={profile}")
        run = run_harness("load", *options, out=tmp_path / "run", env=LOGIN)
    assert run.code == 0, run.text
    assert run.result["streams"]["started"] > 32
    assert run.result["rates"]["word_error_rate"]["value"] < 0.02
    assert PASSWORD not in read_all_output(run)
