"""Runs the servers and the harness for the benchmarks, each pinned to one core (Linux)."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

GENERATOR_CPU, SERVER_CPU = 0, 1
HARNESS = (sys.executable, "-P", "-m", "harness")


def pin_to_cpu(cpu: int, *command: object) -> list[str]:
    return ["taskset", "--cpu-list", str(cpu), *map(str, command)]


@contextmanager
def run_server(*arguments: object) -> Iterator[tuple[int, psutil.Process]]:
    """Runs Python with `arguments`. The server must print its port, as a number or in JSON."""
    command = pin_to_cpu(SERVER_CPU, sys.executable, *arguments)
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            ready = json.loads(process.stdout.readline())
            yield (ready["port"] if isinstance(ready, dict) else ready), process
        finally:
            process.kill()


def run_harness(*command: str) -> dict[str, Any]:
    """Runs `command` and returns its result.json, regardless of the verdict."""
    with tempfile.TemporaryDirectory() as output_directory:
        process = subprocess.run(
            [*command, "--out", output_directory], capture_output=True, text=True
        )
        if not (path := Path(output_directory, "result.json")).exists():
            sys.exit(f"{' '.join(command)} wrote no result.json:\n{process.stdout}{process.stderr}")
        return json.loads(path.read_bytes())


def run_load(
    port: int, stream_count: int, duration_s: float, require_complete: bool = True
) -> dict[str, Any]:
    """Steady load, with the coordinator, the Locust master and one worker on one core.

    With `require_complete`, the benchmark stops unless every stream completes.
    """
    rise_s = min(10, duration_s / 5)
    profile = {
        "streams": stream_count,
        "duration_s": duration_s,
        "rise_s": rise_s,
        "warmup_s": rise_s,
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({**profile, "stream_s": duration_s}, file)
        file.flush()
        target = (f"127.0.0.1:{port}", "--proto=bundled", f"--profile={file.name}", "--workers=1")
        result = run_harness(*pin_to_cpu(GENERATOR_CPU, *HARNESS, "load", *target))
    if require_complete and (
        result["streams"]["failed"] or result["streams"]["completed"] < stream_count
    ):
        sys.exit(f"Not every stream completed: {result['streams']} {result['problems']}")
    return result
