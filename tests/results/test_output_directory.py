"""A run owns its output directory, and reports its verdict whatever happens to its output."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from harness import api
from harness.cli.main import main
from harness.results.output_directory import claim_server_log
from tests.support.cli import COMMAND, run_harness

EXAMPLE = Path(__file__).parents[2] / "reports/example"
REPORTS = ("result.json", "junit.xml", "report.html", "summary.md")
SHORT_RUN = "--only=config-then-end"


@pytest.fixture
def earlier_run(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "run")


@pytest.fixture
def closed_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def candidate(tmp_path_factory):
    """A result that `compare` accepts as a different run from EXAMPLE."""
    path = tmp_path_factory.mktemp("candidate") / "result.json"
    result = json.loads((EXAMPLE / "result.json").read_text())
    path.write_text(json.dumps({**result, "started_at": "2030-01-01T00:00:00+00:00"}))
    return str(path)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def start_harness(*arguments, **options):
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_with_limit(limit, value, *arguments):
    # Not preexec_fn: grpcio's fork handlers can abort the child of a process that has used gRPC.
    return subprocess.run(
        ["prlimit", f"--{limit}={value}", *COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=150,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
    )


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_linked_baseline_is_not_modified(link, earlier_run, tmp_path):
    linked = shutil.copytree(earlier_run, tmp_path / "linked", copy_function=link)
    before = read_files(earlier_run)
    run = run_harness("check", "bundled", SHORT_RUN, out=linked)
    assert (run.code, run.result["verdict"]) == (0, "pass"), run.text
    assert read_files(earlier_run) == before


def test_a_linked_traces_directory_is_refused_and_not_modified(
    earlier_run, closed_address, tmp_path
):
    (output_directory := tmp_path / "other").mkdir()
    (output_directory / "traces").symlink_to(earlier_run / "traces")
    before = read_files(earlier_run)
    assert main(["check", closed_address, f"--out={output_directory}"]) == 2
    assert read_files(earlier_run) == before


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "bundled", "--only=no-such-rule"],
        ["check", "bundled", "--no-such-option"],
        ["explore", "bundled", "--seed=x"],
        ["load", "bundled", "--profile=no-such-profile"],
        ["capacity", "no such address"],
        ["replay", "no-such-path"],
        ["selftest", "--only=no-such-case"],
    ],
    ids=" ".join,
)
def test_a_usage_error_leaves_no_earlier_verdict(arguments, earlier_run, candidate):
    assert main(["compare", str(EXAMPLE), candidate, f"--out={earlier_run}"]) != 2
    with suppress(SystemExit):  # from argparse
        assert main([*arguments, f"--out={earlier_run}"]) == 2
    remaining = {path.name for path in earlier_run.iterdir()}
    assert remaining <= {"server.log", "traces", ".hibiki-harness"}


def test_an_api_usage_error_leaves_no_earlier_verdict(earlier_run):
    with pytest.raises(api.UsageError):
        api.check("bundled", only=["no-such-rule"], out=earlier_run)
    assert not any((earlier_run / name).exists() for name in REPORTS)


def test_a_pytest_usage_error_leaves_no_earlier_verdict(earlier_run, tmp_path):
    options = ["--hibiki-target=no such address", f"--hibiki-out={earlier_run}"]
    process = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, timeout=90)
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert not any((earlier_run / name).exists() for name in REPORTS)


def test_a_run_replaces_the_files_of_the_previous_run(closed_address, tmp_path):
    for _ in range(2):
        assert main(["check", closed_address, f"--out={tmp_path}"]) == 3
        assert (tmp_path / "traces/run.json").exists()


def test_help_removes_nothing(earlier_run):
    before = read_files(earlier_run)
    assert run_harness("check", "--help", out=earlier_run).code == 0
    assert read_files(earlier_run) == before


def test_a_failed_comparison_removes_only_the_earlier_comparison(earlier_run, candidate):
    before = read_files(earlier_run)
    main(["compare", str(earlier_run), candidate, f"--out={earlier_run}"])
    assert (earlier_run / "comparison.json").exists()
    assert main(["compare", "no-such-path", str(earlier_run), f"--out={earlier_run}"]) == 2
    assert read_files(earlier_run) == before


@pytest.mark.parametrize("has_server_log", [True, False])
def test_the_cases_of_an_earlier_selftest_are_removed(has_server_log, tmp_path):
    case = shutil.copytree(EXAMPLE, tmp_path / "cases/pts-ignores-gaps")
    (case / "output.txt").write_text("fail")
    claim_server_log(case, starts_server=not has_server_log)
    (case / "found").mkdir()
    (case / "found/seed-1-1.yaml").touch()
    (user_file := tmp_path / "cases/other/output.txt").parent.mkdir()
    user_file.touch()
    assert main(["selftest", "--only=no-such-case", f"--out={tmp_path}"]) == 2
    assert not case.exists()
    assert user_file.exists()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((["check", "bundled", SHORT_RUN], name) for name in (*REPORTS, "server.log")),
        (["check", "bundled", SHORT_RUN], "traces/run.json"),
        (["replay", str(EXAMPLE)], "junit.xml"),
        (["compare", str(EXAMPLE)], "summary.md"),
        (["compare", str(EXAMPLE)], "comparison.json"),
        (["schemas"], "result.schema.json"),
    ],
)
def test_a_file_of_the_user_is_never_replaced(arguments, name, candidate, tmp_path, capsys):
    arguments = [*arguments, candidate] if arguments[0] == "compare" else arguments
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("user data")
    assert main([*arguments, f"--out={tmp_path}"]) == 2
    assert name in capsys.readouterr().err
    assert path.read_text() == "user data"


def test_a_log_of_the_user_beside_a_result_is_never_replaced(closed_address, tmp_path):
    (tmp_path / "server.log").write_text("user data")
    assert run_harness("check", closed_address, out=tmp_path).code == 3
    assert run_harness("check", "bundled", SHORT_RUN, out=tmp_path).code == 2
    assert (tmp_path / "server.log").read_text() == "user data"


def test_redacting_the_log_replaces_no_other_file(closed_address, tmp_path):
    target = tmp_path / "target.toml"
    target.write_text(f'address = "{closed_address}"\n[metadata]\nx-key = {{ env = "KEY" }}\n')
    (tmp_path / "server.tmp").write_text("user data")
    assert run_harness("check", target, "--spawn=true", out=tmp_path, env={"KEY": "k3y"}).code == 3
    assert (tmp_path / "server.tmp").read_text() == "user data"


def test_a_second_run_into_one_directory_is_refused(closed_address, tmp_path):
    arguments = ["check", closed_address, "--wait=120s", f"--out={tmp_path}"]
    with start_harness(*arguments, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline().startswith(b"Checking")
        second = run_harness("replay", EXAMPLE, out=tmp_path)
        assert (second.code, "Another run" in second.stderr) == (2, True)
        with pytest.raises(api.UsageError, match="Another run"):
            api.check(closed_address, out=tmp_path)
    assert run_harness("replay", EXAMPLE, out=tmp_path).code == 1


@pytest.mark.parametrize(
    ("fault", "exit_code", "expected"),
    [(["--fault=empty-session-fails"], 1, "FAIL "), ([], 3, "no verdict")],
)
def test_the_verdict_is_printed_when_no_file_can_be_written(fault, exit_code, expected, tmp_path):
    arguments = ["check", "bundled", SHORT_RUN, *fault, f"--out={tmp_path}"]
    process = run_with_limit("fsize", 16 << 10, *arguments)
    assert "Traceback" not in process.stderr
    assert process.returncode == exit_code
    assert expected in process.stdout
    assert "result.json: File too large" in process.stdout
    assert not (tmp_path / "result.json").exists()
    assert not list(tmp_path.rglob("*part"))


def test_a_low_open_file_limit_gives_no_verdict_and_the_remedy(closed_address, tmp_path):
    process = run_with_limit("nofile", 20, "check", closed_address, f"--out={tmp_path}")
    assert "Traceback" not in process.stderr
    assert process.returncode == 3
    assert "ulimit -n" in process.stdout


@pytest.mark.slow
def test_a_violation_is_printed_under_an_open_file_limit_of_40(tmp_path):
    arguments = [
        "check",
        "bundled",
        "--fault=pts-ignores-gaps",
        "--only=pts-gaps,config,end",
        f"--out={tmp_path}",
    ]
    process = run_with_limit("nofile", 40, *arguments)
    assert (process.returncode, process.stderr) == (1, "")
    assert "FAIL pts.follows-client-clock" in process.stdout


def test_a_closed_standard_output_changes_neither_exit_code_nor_reports(tmp_path):
    arguments = ["check", "bundled", SHORT_RUN, f"--out={tmp_path}"]
    with start_harness(*arguments, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(90) == 0
    assert all((tmp_path / name).exists() for name in REPORTS)


def test_the_server_log_is_limited_and_keeps_its_end(closed_address, tmp_path):
    script = "import sys\nfor _ in range(48_000): print('x' * 1023)\nprint('last line')"
    spawn = shlex.join([sys.executable, "-c", script])
    run = run_harness("check", closed_address, "--spawn", spawn, out=tmp_path)
    log = (tmp_path / "server.log").read_bytes()
    assert len(log) < 33 << 20
    assert b"limit of 32 MB" in log
    assert log.endswith(b"last line\n")
    assert "last line" in run.stdout


def test_the_replay_of_a_killed_check_has_no_verdict(tmp_path):
    output_directory, replayed = tmp_path / "run", tmp_path / "replayed"
    arguments = ["check", "bundled", "--jobs=1", f"--out={output_directory}"]
    with start_harness(*arguments, stdout=subprocess.PIPE) as process:
        assert any(b"scenarios" in line for line in process.stdout)  # after the control stream
        process.send_signal(signal.SIGKILL)
    run = run_harness("replay", output_directory, out=replayed)
    assert (run.code, run.result["target"]["simulated"]) == (3, True)
    assert "did not finish" in run.stdout
    (output_directory / "traces/run.json").unlink()
    assert run_harness("replay", output_directory).code == 3


def test_the_replay_of_one_trace_keeps_the_simulated_label(tmp_path):
    main(["replay", str(EXAMPLE / "traces/control-stream/call-1.jsonl"), f"--out={tmp_path}"])
    assert json.loads((tmp_path / "result.json").read_text())["target"]["simulated"]
