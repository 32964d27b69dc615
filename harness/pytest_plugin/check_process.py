"""The single `check` run from which all the scenario tests of a pytest session read their outcome.

Verdicts, concurrency and isolation therefore equal those of `check`, under xdist too. The run has
its own process, so that the monkey-patching of a conftest.py cannot affect grpcio.
"""

import fcntl
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, PIPE

import msgspec

from harness.commands.config import CheckConfig
from harness.commands.options import format_arguments
from harness.results.common import EXIT_CODES, CheckResult
from harness.results.output_directory import RESULT_FILE
from harness.support.subprocesses import build_python_command, open_subprocess


class CheckProcessResult(msgspec.Struct):
    result: CheckResult | None
    error: str = ""  # if `result` is None


class CheckProcess:
    """`directory` is new for the pytest session, and shared by its xdist workers."""

    def __init__(self, config: CheckConfig, directory: Path, cwd: Path) -> None:
        self.output_directory = cwd / (config.out or directory / "out")
        self._config = replace(config, out=self.output_directory)
        self._directory = directory
        self._outcome_file = directory / "outcome.json"
        self._cwd = cwd

    def select_scenarios(self, names: Iterable[str]) -> None:
        self._config = replace(self._config, only=tuple(names))

    @cached_property
    def outcome(self) -> CheckProcessResult:
        """The first worker to take the lock runs `check`. The others wait for it."""
        with (self._directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (outcome := self.read_outcome()) is None:
                # If this test times out, the next one must not start the run again.
                outcome = CheckProcessResult(None, "The run of the scenarios was interrupted.")
                try:
                    outcome = self._run_check()
                finally:
                    self._outcome_file.write_bytes(msgspec.json.encode(outcome))
            return outcome

    def read_outcome(self) -> CheckProcessResult | None:
        if not self._outcome_file.exists():
            return None
        return msgspec.json.decode(self._outcome_file.read_bytes(), type=CheckProcessResult)

    def _run_check(self) -> CheckProcessResult:
        command = build_python_command("harness", "check", *format_arguments(self._config))
        # No stop timeout: `check` must not be killed before it has stopped its server.
        with open_subprocess(
            command,
            None,
            cwd=self._cwd,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=PIPE,
            errors="replace",
        ) as process:
            _, stderr = process.communicate()
        result_file = self.output_directory / RESULT_FILE
        # After exit code 2, a file with this name is the user's or another run's.
        if process.returncode in EXIT_CODES.values() and result_file.is_file():
            result = msgspec.json.decode(result_file.read_bytes(), type=CheckResult)
            if EXIT_CODES[result.verdict] == process.returncode:
                return CheckProcessResult(result)
        return CheckProcessResult(
            None, stderr.strip() or f"check exited with status {process.returncode}."
        )
