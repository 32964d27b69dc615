"""The generators that `load` is compared with. Each runs in a subprocess.

    result = run_k6(port, streams=300, seconds=20, cpu=0)
    result = run_grpc_aio(port, streams=1000, seconds=20, cpu=0)
    result.streams_per_core, result.p99_lateness_ms

Both send the bundled clips in real-time chunks of 100 ms to a sink on loopback, with one connection
per stream and start times spread over `ramp_s`. They parse every response and evaluate none. CPU
time includes connecting and streaming, and excludes start-up and the summary.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from hibiki_assets import PROTOS, fixtures

BASELINE_DIRECTORY = Path(__file__).parent
CHUNK_MS = 100
CLIPS = ("short-1", "medium-1", "short-2")
PAUSE_S = 0.8
GRACE_PERIOD_S = 60  # added to the planned duration to give the timeout


class BaselineError(Exception):
    """A baseline generator failed to start, or did not complete every stream."""


@dataclass(frozen=True)
class Result:
    audio_seconds: float
    cpu_seconds: float
    p99_lateness_ms: float

    @property
    def streams_per_core(self) -> float:
        return self.audio_seconds / self.cpu_seconds


def _find_k6(k6: str) -> str:
    if not (program := shutil.which(k6)):
        raise BaselineError(f"Cannot find {k6}. Install k6 from conda-forge, or give its path.")
    return program


def get_k6_version(k6: str = "k6") -> str:
    """Returns the program name and version, such as "k6 v1.0.0"."""
    return " ".join(subprocess.check_output([_find_k6(k6), "version"], text=True).split()[:2])


def run_k6(
    port: int,
    streams: int,
    seconds: float,
    cpu: int | None = None,
    ramp_s: float = 2.0,
    k6: str = "k6",
) -> Result:
    command = [_find_k6(k6), "run", "--no-usage-report", "--address=", "--quiet"]
    command += ["--log-format=raw", "--log-output=stdout", str(BASELINE_DIRECTORY / "k6.js")]
    return _run_generator(command, port, streams, seconds, cpu, ramp_s)


def run_grpc_aio(
    port: int, streams: int, seconds: float, cpu: int | None = None, ramp_s: float = 2.0
) -> Result:
    return _run_generator(
        [sys.executable, str(BASELINE_DIRECTORY / "grpc_aio.py")],
        port,
        streams,
        seconds,
        cpu,
        ramp_s,
    )


def _encode_chunks() -> list[str]:
    """Returns chunks of speech and pauses in base64, which k6 requires for a bytes field."""
    pause = np.zeros(int(PAUSE_S * fixtures.SAMPLE_RATE), np.float32)
    audio = np.concatenate([part for name in CLIPS for part in (fixtures.samples(name), pause)])
    size = fixtures.SAMPLE_RATE * CHUNK_MS // 1000
    chunks = audio[: len(audio) // size * size].reshape(-1, size)
    return [base64.b64encode(chunk.tobytes()).decode() for chunk in chunks]


def _run_generator(
    command: list[str], port: int, streams: int, seconds: float, cpu: int | None, ramp_s: float
) -> Result:
    """A generator reads the file in $JOB, and prints "started", "finished" and a JSON summary."""
    job = {
        "address": f"127.0.0.1:{port}",
        "protos": str(PROTOS),
        "streams": streams,
        "chunk_ms": CHUNK_MS,
        "chunks_per_stream": round(seconds * 1000 / CHUNK_MS),
        "ramp_ms": ramp_s * 1000,
        "limit_s": round(ramp_s + seconds + GRACE_PERIOD_S),
        "chunks": _encode_chunks(),
    }
    if cpu is not None:
        command = ["taskset", "--cpu-list", str(cpu), *command]
    cpu_seconds_at: dict[str, float] = {}
    lines = [""]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "job.json")
        path.write_text(json.dumps(job))
        environment = {**os.environ, "JOB": str(path), "no_proxy": "127.0.0.1"}
        with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in map(str.strip, process.stdout):
                if line in ("started", "finished"):
                    cpu_seconds_at[line] = sum(process.cpu_times()[:2])
                elif line:
                    lines.append(line)
    if process.returncode or len(cpu_seconds_at) < 2:
        raise BaselineError(f"{' '.join(command)} failed: {lines[-1]}")
    summary = json.loads(lines[-1])
    if summary["completed"] != streams or not summary["sentences"]:
        raise BaselineError(f"Expected {streams} completed streams and a sentence: {summary}")
    return Result(
        audio_seconds=summary["chunks"] * CHUNK_MS / 1000,
        cpu_seconds=cpu_seconds_at["finished"] - cpu_seconds_at["started"],
        p99_lateness_ms=summary["p99_lateness_ms"],
    )
