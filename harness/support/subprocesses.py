"""Starts, supervises and stops child processes, and shields cleanup from cancellation."""

import asyncio
import codecs
import contextlib
import json
import logging
import os
import re
import selectors
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from harness.support import watchdog
from harness.support.atomic_files import open_atomically, report_write_failure
from harness.support.errors import SetupError, UsageError
from harness.support.redaction import (
    MIN_DISTINCTIVE_LENGTH,
    SecretRedactor,
    register_secret_arguments,
    register_secret_settings,
)

logger = logging.getLogger(__name__)

START_TIMEOUT_S = 1800  # a first start may download models
STOP_TIMEOUT_S = 5
LOG_TAIL_CHARACTERS = 1500  # shown in the error when a server exits
LOG_BUFFER_CHARACTERS = 1 << 16  # larger, so that a secret is redacted before it is truncated
MAX_LOG_BYTES = 32 << 20  # after these, only the last LOG_BUFFER_CHARACTERS are kept
_EXIT_POLL_INTERVAL_S = 0.2
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON_MODULE = (sys.executable, "-P", "-m")
REFERENCE_SERVER = (*_PYTHON_MODULE, "reference_server")


def build_python_command(module: str, *arguments: object) -> list[str]:
    """The command that runs `module` without the working directory on `sys.path`."""
    return [*_PYTHON_MODULE, module, *map(str, arguments)]


def build_server_command(engine: str) -> list[str]:
    """The command of a reference server that binds free ports and prints a ready message."""
    return [*REFERENCE_SERVER, "--supervised", f"--engine={engine}", "--port=0", "--http-port=0"]


def _log_start(command: Sequence[str], pid: int) -> None:
    """Omits the arguments, which may contain secrets."""
    name = command[3] if tuple(command[:3]) == _PYTHON_MODULE else command[0]
    logger.debug("Started %s (pid %d)", name, pid)


class Supervisor(ABC):
    """Stops one child process: a request first, then SIGKILL after a timeout."""

    is_stop_requested = False
    pid: int

    @property
    @abstractmethod
    def returncode(self) -> int | None: ...

    def request_stop(self) -> None:
        if not self.is_stop_requested:  # a second SIGTERM may abort a graceful shutdown
            self.is_stop_requested = True
            self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    async def wait(self, timeout_s: float | None = None) -> None:
        """Returns when the process has exited or `timeout_s` has passed."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wait_for_exit(), timeout_s)

    async def stop(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        self.request_stop()
        try:
            await self.wait(timeout_s)
        finally:
            self.kill()
            await self.wait()
            logger.debug("Process %d exited with status %s", self.pid, self.returncode)

    @abstractmethod
    async def _wait_for_exit(self) -> None: ...

    @abstractmethod
    def _send_signal(self, number: signal.Signals) -> None: ...


class ChildProcess(Supervisor):
    """A program in its own process group: Ctrl-C skips it, and `stop` includes its children."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process = process
        self.pid = process.pid
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        *,
        stderr: int | None = None,
        new_session: bool = False,
    ) -> Self:
        """Standard input and output are pipes. `stderr` is inherited by default.

        Linux schedules a `new_session` as a separate group, regardless of this process's niceness.
        """
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=new_session,
                process_group=None if new_session else 0,
            )
        except OSError as error:
            raise UsageError(f"Cannot run {command[0]}: {error.strerror}.") from error
        _log_start(command, process.pid)
        return cls(process)

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    async def close(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        """Like `stop`, for a program that exits at the end of its input. Discards unread output."""
        self.stdin.close()
        self.is_stop_requested = True
        await asyncio.gather(self.stop(timeout_s), self.stdout.read())

    async def _wait_for_exit(self) -> None:
        await self._process.wait()

    def _send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


class ForkedProcess(Supervisor):
    """Starts a `multiprocessing` process."""

    def __init__(self, process: BaseProcess) -> None:
        process.start()
        assert process.pid is not None
        self._process, self.pid = process, process.pid
        _log_start([process.name], self.pid)

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    async def _wait_for_exit(self) -> None:
        while self.returncode is None:
            await asyncio.sleep(_EXIT_POLL_INTERVAL_S)

    def _send_signal(self, number: signal.Signals) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


@contextlib.contextmanager
def open_subprocess(
    command: Sequence[str], stop_timeout_s: float | None = STOP_TIMEOUT_S, **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """For callers with no event loop. Stops the process on exit. `options` are those of Popen."""
    with subprocess.Popen(command, **options) as process:
        _log_start(command, process.pid)
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(stop_timeout_s)
            except subprocess.TimeoutExpired:
                process.kill()
    logger.debug("Process %d exited with status %s", process.pid, process.returncode)


@contextlib.contextmanager
def open_supervised_server(command: Sequence[str], timeout_s: float) -> Iterator[dict[str, Any]]:
    """The blocking form of `start_supervised_server`. The server inherits standard error."""
    with open_subprocess(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            if not selector.select(timeout_s):
                raise SetupError(f"The server did not start in {timeout_s:g} s.")
        if not (line := process.stdout.readline()):
            raise SetupError("The server did not start. See its standard error for the cause.")
        yield json.loads(line)


async def start_supervised_server(
    stack: contextlib.AsyncExitStack,
    command: Sequence[str],
    environment: Mapping[str, str | None] | None = None,
) -> dict[str, Any]:
    """Starts a bundled server that stops when `stack` exits. Returns its ready message."""
    server = ServerProcess(command, environment or {}, None, lambda text: None)
    stack.push_async_callback(server.stop)
    await server.start(announces=True)
    return await server.read_ready_message()


class ServerProcess:
    """A restartable server whose output is redacted and logged.

    `on_output` receives the output until the server is ready. `log_path` receives up to
    MAX_LOG_BYTES. As in a shell, leading NAME=VALUE words of `command` set environment variables.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str | None],
        log_path: Path | None,
        on_output: Callable[[str], None],
        redactor: SecretRedactor | None = None,
    ) -> None:
        self._redactor = SecretRedactor() if redactor is None else redactor
        self.command = list(command)
        merged = {**os.environ, **environment}
        while len(self.command) > 1 and (assignment := _ASSIGNMENT.fullmatch(self.command[0])):
            merged[assignment[1]] = assignment[2]
            del self.command[0]
        self._environment = {name: value for name, value in merged.items() if value is not None}
        register_secret_arguments(command)
        # A short value is more often a flag or a placeholder than a credential.
        register_secret_settings(
            {
                name: value
                for name, value in os.environ.items()
                if len(value) >= MIN_DISTINCTIVE_LENGTH
            }
        )
        self._log_path = log_path
        self._log_bytes = 0
        self._on_output = on_output
        self._is_starting = True
        self.is_stop_requested = False
        self._tail = ""
        self._process: ChildProcess | None = None
        self._watchdog: ChildProcess | None = None

    async def start(self, *, announces: bool = False) -> None:
        """`announces` is for a bundled server, which prints a line for `read_ready_message`.

        If the harness is killed, a bundled server exits at the end of its standard input. Any
        other program is stopped by a watchdog process.
        """
        self.is_stop_requested = False
        stderr = subprocess.PIPE if announces else subprocess.STDOUT
        self._process = process = await ChildProcess.start(
            self.command, self._environment, stderr=stderr, new_session=True
        )
        self._log_task = asyncio.create_task(self._write_log(process.stderr or process.stdout))
        if not announces:
            arguments = watchdog.__file__, str(process.pid), str(STOP_TIMEOUT_S)
            self._watchdog = await ChildProcess.start(
                [sys.executable, "-I", "-S", *arguments], new_session=True
            )

    async def read_ready_message(self) -> dict[str, Any]:
        """Reads the JSON line that a bundled server prints when it is ready."""
        assert self._process is not None
        try:
            line = await asyncio.wait_for(self._process.stdout.readline(), START_TIMEOUT_S)
        except TimeoutError as error:
            raise SetupError(f"The server did not start in {START_TIMEOUT_S} s.") from error
        if not line:
            await self._process.wait()
            await self.raise_if_exited()
        self.mark_started()
        return dict(json.loads(line))

    def mark_started(self) -> None:
        self._is_starting = False

    async def raise_if_exited(self) -> None:
        if self._process and (code := self._process.returncode) is not None:
            await asyncio.wait([self._log_task], timeout=1)
            error_type = UsageError if code == UsageError.exit_code else SetupError
            tail = self._redactor.redact_text(self._tail)[-LOG_TAIL_CHARACTERS:].strip()
            raise error_type(f"The server exited with status {code}:\n{tail}")

    def request_stop(self) -> None:
        self.is_stop_requested = True
        if self._process:
            self._process.request_stop()

    async def stop(self) -> None:
        if self._process is None:
            return
        self.is_stop_requested = True
        try:
            await self._process.stop()
        finally:
            try:
                if self._watchdog is not None:
                    await self._watchdog.stop()
                await asyncio.wait([self._log_task], timeout=1)
            finally:
                self._process = self._watchdog = None
                self._redact_log()

    def _redact_log(self) -> None:
        """Redacts the log again: a server may print a token before the harness receives it."""
        if self._log_path is None or not self._log_path.exists():
            return
        try:
            with self._log_path.open("rb") as log, open_atomically(self._log_path) as output:
                while lines := log.readlines(1 << 20):
                    text = b"".join(lines).decode(errors="replace")
                    output.write(self._redactor.redact_text(text).encode())
        except OSError as error:
            self._log_path.unlink()  # it may contain a secret
            report_write_failure(self._log_path, error)

    async def _write_log(self, output: asyncio.StreamReader) -> None:
        self._append_to_log("")
        async for text in self._iter_redacted_lines(output):
            self._append_to_log(text)
            if self._is_starting:
                self._on_output(text)
            if self._log_bytes >= MAX_LOG_BYTES:
                await self._write_tail(output)
                return

    async def _write_tail(self, output: asyncio.StreamReader) -> None:
        """Keeps reading, since a server blocks once its pipe is full."""
        self._append_to_log(
            f"\n[hibiki-harness: the log reached its limit of {MAX_LOG_BYTES >> 20} MB. "
            f"Only the last {LOG_BUFFER_CHARACTERS >> 10} KB of later output follow.]\n"
        )
        tail = b""
        while data := await output.read(1 << 20):
            tail = (tail + data)[-2 * LOG_BUFFER_CHARACTERS :]
        if tail:
            self._tail = tail.decode(errors="replace")
            self._append_to_log(self._redactor.redact_text(self._tail)[-LOG_BUFFER_CHARACTERS:])

    def _append_to_log(self, text: str) -> None:
        data = text.encode()
        self._log_bytes += len(data)
        if self._log_path is not None:
            try:
                with self._log_path.open("ab") as log:
                    log.write(data)
            except OSError as error:
                report_write_failure(self._log_path, error)

    async def _iter_redacted_lines(self, output: asyncio.StreamReader) -> AsyncIterator[str]:
        """Buffers an incomplete line, which may end with a prefix of a secret."""
        decode, buffered = codecs.getincrementaldecoder("utf-8")("replace").decode, ""
        while data := await output.read(1 << 16):
            text = decode(data)
            self._tail = (self._tail + text)[-LOG_BUFFER_CHARACTERS:]
            buffered += text
            if len(buffered) > 2 * LOG_BUFFER_CHARACTERS:  # bounds the memory of one line
                buffered = self._redactor.redact_text(buffered)
                yield buffered[:-LOG_BUFFER_CHARACTERS]
                buffered = buffered[-LOG_BUFFER_CHARACTERS:]
            end = max(buffered.rfind("\n"), buffered.rfind("\r")) + 1  # progress bars use only CR
            yield self._redactor.redact_text(buffered[:end])
            buffered = buffered[end:]
        yield self._redactor.redact_text(buffered + decode(b"", final=True))


async def run_uncancellable(awaitable: Awaitable[None]) -> None:
    """Defers a cancellation, such as one from Ctrl-C, until `awaitable` has finished."""
    task = asyncio.ensure_future(awaitable)
    interruption = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            interruption = error
    task.result()
    if interruption:
        raise interruption
