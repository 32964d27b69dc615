"""Smoke tests: each benchmark prints its measurements, at a size too small to measure speed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import repeatability, report_size, simulated_streams, streams_per_core
from hibiki_assets import FIXTURES, fixtures

pytestmark = pytest.mark.slow


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    def run(benchmark, *arguments, **constants):
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        for name, value in constants.items():
            monkeypatch.setattr(benchmark, name, value)
        exit_code, output = benchmark.main(), capsys.readouterr().out
        assert not exit_code, output
        return output

    return run


@pytest.mark.skipif(not shutil.which("k6"), reason="k6 is not installed")
def test_streams_per_core(run_benchmark):
    names = ("HARNESS", "HISTORY", "AIO", "K6", "LATENESS", "MEMORY")
    counts = {f"{name}_STREAMS": 20 for name in names}
    speed = run_benchmark(streams_per_core, "--only=speed", "--seconds=6", "--rounds=1", **counts)
    assert re.search(r"ratio to k6 v[\d.]+\S*: [\d.]+\n", speed)
    assert re.search(r"ratio to grpc.aio: [\d.]+\n.*: \d+%\n.* 20 streams: [\d.]+ ms", speed)
    memory = run_benchmark(streams_per_core, "--only=memory", "--seconds=2")
    assert len(re.findall(r"[\d.]+ MB, -?\d+ KB per stream", memory)) == 2


def test_simulated_streams(run_benchmark):
    output = run_benchmark(simulated_streams, STREAMS=20, SECONDS=4)
    assert len(re.findall(r"relative to sink.*: \d+%", output)) == 2


def test_repeatability(run_benchmark):
    assert "runs: 1; differing outcomes: none" in run_benchmark(repeatability, "--runs=1")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_report_size(run_benchmark):
    assert re.search(r"page load +[\d.]+ s", run_benchmark(report_size))


@pytest.mark.models
def test_local_streams(tmp_path):
    row = f"{FIXTURES / 'medium-1.flac'}\t{fixtures.clips()['medium-1'].text}"
    (tmp_path / "index.tsv").write_text(f"file\ttranscript\n{row}\n")
    # A subprocess, because the benchmark pins itself to one core.
    command = [sys.executable, Path(report_size.__file__).with_name("local_streams.py"), tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert re.search(r"[\d.]+ times the streams", process.stdout), process.stderr
