"""Child processes: how they stop, and how a server's log is redacted."""

import asyncio
import logging
import multiprocessing
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from harness.support.errors import SetupError
from harness.support.redaction import SecretRedactor
from harness.support.subprocesses import (
    LOG_BUFFER_CHARACTERS,
    ChildProcess,
    ForkedProcess,
    ServerProcess,
    open_subprocess,
    open_supervised_server,
)
from tests.support.server import has_ended
from tests.support.waiting import wait_until

# A server that never listens, so the harness keeps waiting. Its child ignores SIGTERM.
UNRESPONSIVE_SERVER = """
import os, signal, time
if not os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("ready", flush=True)
time.sleep(600)
"""
CHECK_PROGRAM = (
    "from sys import argv; from harness.api import *; check(argv[1], spawn=argv[2], out=argv[3])"
)
ECHO = "import os\nwhile data := os.read(0, 1 << 20): os.write(1, data)"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_spawned_server_and_its_children_exit_with_harness(signal_number, tmp_path):
    log, spawn = tmp_path / "server.log", shlex.join([sys.executable, "-c", UNRESPONSIVE_SERVER])
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with subprocess.Popen(
            [sys.executable, "-c", CHECK_PROGRAM, address, spawn, tmp_path]
        ) as harness_process:
            try:
                wait_until(lambda: log.exists() and log.read_text() == "ready\n")
                children = psutil.Process(harness_process.pid).children(recursive=True)
                assert sum(UNRESPONSIVE_SERVER in process.cmdline() for process in children) == 2
            finally:
                harness_process.send_signal(signal_number)
    assert wait_until(lambda: all(map(has_ended, children)))


IGNORES_SIGTERM = (
    "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    "print(flush=True); time.sleep(600)"
)


@pytest.mark.parametrize(
    ("program", "method", "timeout_s", "expected_returncode"),
    [
        ("import time; print(flush=True); time.sleep(600)", "stop", 30, -signal.SIGTERM),
        (IGNORES_SIGTERM, "stop", 0.1, -signal.SIGKILL),
        (IGNORES_SIGTERM, "close", 0.1, -signal.SIGKILL),
        ("import sys; print(flush=True); sys.stdin.read(); print('x' * 10**6)", "close", 30, 0),
    ],
)
def test_child_process_is_killed_only_after_timeout(
    program, method, timeout_s, expected_returncode
):
    async def run():
        child = await ChildProcess.start([sys.executable, "-S", "-c", program])
        await child.stdout.readline()
        await getattr(child, method)(timeout_s)
        return child.returncode

    assert asyncio.run(run()) == expected_returncode


def test_forked_process_is_terminated():
    context = multiprocessing.get_context("spawn")
    process = ForkedProcess(context.Process(target=time.sleep, args=[600]))
    asyncio.run(process.wait(0.01))
    assert process.returncode is None
    asyncio.run(process.stop(30))
    assert process.returncode == -signal.SIGTERM


def test_blocking_subprocess_is_killed_and_its_arguments_are_not_logged(caplog):
    caplog.set_level(logging.DEBUG, "harness.support.subprocesses")
    command = [sys.executable, "-S", "-c", IGNORES_SIGTERM, "--token=Kw9"]
    with open_subprocess(command, 0.1, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
    assert caplog.messages == [
        f"Started {sys.executable} (pid {process.pid})",
        f"Process {process.pid} exited with status -9",
    ]


@pytest.mark.parametrize(
    ("program", "timeout_s", "message"),
    [("input()", 0.1, "did not start in 0.1 s"), ("pass", 30, "See its standard error")],
)
def test_server_without_ready_message_is_a_setup_error(program, timeout_s, message):
    command = [sys.executable, "-S", "-c", program]
    with pytest.raises(SetupError, match=message), open_supervised_server(command, timeout_s):
        pass


def read_server_logs(log, chunks):
    """Returns the log after `chunks` have been read one at a time, and again after the stop."""

    async def run():
        redactor = SecretRedactor(["s3cr3t-token"])
        server = ServerProcess([sys.executable, "-c", ECHO], {}, log, lambda text: None, redactor)
        await server.start()
        try:
            for chunk in chunks:
                server._process.stdin.write(chunk.encode())
                await asyncio.to_thread(wait_until, lambda p=chunk: server._tail.endswith(p[-9:]))
            return log.read_text()
        finally:
            await server.stop()

    return asyncio.run(run()), log.read_text()


def test_secret_is_redacted_while_log_is_written(tmp_path):
    chunks = ["key s3cr", "3t-token é\nlast s3cr3t-token"]
    assert read_server_logs(tmp_path / "log", chunks) == ("key *** é\n", "key *** é\nlast ***")


def test_overlong_line_is_written_and_redacted(tmp_path):
    padding = "x" * 3 * LOG_BUFFER_CHARACTERS
    running, stopped = read_server_logs(
        tmp_path / "log", [f"{padding}s3cr", f"3t-token{padding}end"]
    )
    assert running.startswith(f"{padding}***x")
    assert stopped == f"{padding}***{padding}end"
