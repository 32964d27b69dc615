"""Runs hibiki-harness in a subprocess, as a user would."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

COMMAND = [sys.executable, "-P", "-m", "harness"]


@dataclass
class CommandResult:
    code: int
    stdout: str
    stderr: str
    out: Path | None

    @property
    def text(self):
        return self.stdout + self.stderr

    @cached_property
    def result(self):
        return json.loads((self.out / "result.json").read_text())

    @property
    def rules(self):
        return {rule["id"]: rule["outcome"] for rule in self.result["rules"]}

    @property
    def scenarios(self):
        return {scenario["name"]: scenario["outcome"] for scenario in self.result["scenarios"]}

    def with_outcome(self, *outcomes):
        return {rule for rule, outcome in self.rules.items() if outcome in outcomes}


def run_harness(*arguments, out=None, env=None, cwd=None, timeout=180):
    """`out` is the output directory."""
    command = [*COMMAND, *map(str, arguments), *(["--out", str(out)] if out else [])]
    process = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
    )
    return CommandResult(process.returncode, process.stdout, process.stderr, out)
