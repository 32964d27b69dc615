"""The CPU and memory cost of `load`, compared with k6 and a minimal grpc.aio client.

    python -m benchmarks.streams_per_core [--k6 PATH] [--rounds N] [--only speed|memory]

Each generator has one core and one connection per stream, and sends to benchmarks.sink. Streams
per core is audio seconds per CPU second. `load` evaluates every rule and metric, and its CPU time
includes the coordinator, the Locust master and the worker.
"""

import argparse
import math
import sys
from statistics import median
from typing import Any

from benchmarks.baselines import get_k6_version, run_grpc_aio, run_k6
from benchmarks.running import GENERATOR_CPU, run_load, run_server

SINK = "-mbenchmarks.sink"
# Each count keeps its generator and the sink below 100% of a core.
HARNESS_STREAMS, HISTORY_STREAMS, AIO_STREAMS, K6_STREAMS = 1000, 700, 350, 150
LATENESS_STREAMS = 2000
MEMORY_STREAMS, BASELINE_STREAMS = 500, 10


def run_harness_load(stream_count: int, duration_s: float, *sink_options: str) -> dict[str, Any]:
    with run_server(SINK, *sink_options) as (port, _):
        result = run_load(port, stream_count, duration_s)
    # The sink sends placeholder text, so the `speech` rules are expected to fail.
    failed_groups = {rule["group"] for rule in result["rules"] if rule["outcome"] == "fail"}
    if failed_groups - {"speech"}:
        sys.exit(f"The sink violated rules in the groups {sorted(failed_groups)}.")
    return result


def print_run(name: str, stream_count: int, streams_per_core: float, lateness_ms: float) -> None:
    print(
        f"{name:24}{stream_count:6} streams{streams_per_core:7.0f} per core, "
        f"p99 send lateness {lateness_ms:.1f} ms",
        flush=True,
    )


def print_load_run(name: str, stream_count: int, result: dict[str, Any]) -> tuple[float, float]:
    """Returns the streams per core and the p99 send lateness in milliseconds."""
    streams_per_core = result["audio_seconds"] / result["generator"]["cpu_seconds"]
    lateness_ms = result["generator"]["send_lateness_ms"]["p99"] or math.inf
    print_run(name, stream_count, streams_per_core, lateness_ms)
    return streams_per_core, lateness_ms


def run_round(duration_s: float, k6_program: str) -> tuple[float, float, float, float]:
    """Runs each generator once, and returns the four values that `measure_speed` prints."""
    with run_server(SINK) as (port, _):
        k6 = run_k6(port, K6_STREAMS, duration_s, GENERATOR_CPU, k6=k6_program)
    print_run("k6", K6_STREAMS, k6.streams_per_core, k6.p99_lateness_ms)
    result = run_harness_load(HARNESS_STREAMS, duration_s)
    harness, _ = print_load_run("load", HARNESS_STREAMS, result)
    result = run_harness_load(HISTORY_STREAMS, duration_s, "--history")
    with_history, _ = print_load_run("load, 20 KB snapshots", HISTORY_STREAMS, result)
    with run_server(SINK) as (port, _):
        aio = run_grpc_aio(port, AIO_STREAMS, duration_s, GENERATOR_CPU)
    print_run("grpc.aio on uvloop", AIO_STREAMS, aio.streams_per_core, aio.p99_lateness_ms)
    with run_server(SINK) as (port, _):
        result = run_load(port, LATENESS_STREAMS, duration_s / 2, require_complete=False)
    _, lateness_ms = print_load_run("load, near saturation", LATENESS_STREAMS, result)
    print(f"{'':24}{result['streams']}", *result["problems"], flush=True)
    return (
        harness / k6.streams_per_core,
        harness / aio.streams_per_core,
        with_history / harness,
        lateness_ms,
    )


def measure_speed(duration_s: float, k6_program: str, round_count: int) -> None:
    """Interleaves the generators and reports medians, because a shared machine's speed drifts."""
    k6_version = get_k6_version(k6_program)
    rounds = [run_round(duration_s, k6_program) for _ in range(round_count)]
    k6_ratio, aio_ratio, history_ratio, lateness_ms = map(median, zip(*rounds, strict=True))
    print(f"streams per core, ratio to {k6_version}: {k6_ratio:.2f}")
    print(f"streams per core, ratio to grpc.aio: {aio_ratio:.2f}")
    print(f"streams per core with 20 KB snapshots, relative to without: {history_ratio:.0%}")
    print(f"p99 send lateness at {LATENESS_STREAMS} streams: {lateness_ms:.2f} ms")


def measure_memory(duration_s: float) -> None:
    def measure_peak_mb(stream_count: int, run_s: float) -> float:
        return run_harness_load(stream_count, run_s, "--history")["generator"]["worker_memory_mb"]

    baseline_mb = measure_peak_mb(BASELINE_STREAMS, duration_s)
    print(f"peak worker memory, {BASELINE_STREAMS} streams for {duration_s:g} s: {baseline_mb} MB")
    for run_s in (duration_s, 10 * duration_s):
        peak_mb = measure_peak_mb(MEMORY_STREAMS, run_s)
        stream_kb = (peak_mb - baseline_mb) * 1000 / (MEMORY_STREAMS - BASELINE_STREAMS)
        print(
            f"peak worker memory, {MEMORY_STREAMS} streams for {run_s:g} s: {peak_mb} MB, "
            f"{stream_kb:.0f} KB per stream including its 20 KB snapshot",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--k6", default="k6", metavar="PATH")
    parser.add_argument("--seconds", type=float, default=60, help="the base duration of a run")
    parser.add_argument("--rounds", type=int, default=3, help="repetitions of the speed runs")
    parser.add_argument("--only", choices=("speed", "memory"))
    options = parser.parse_args()
    if options.only != "memory":
        measure_speed(options.seconds, options.k6, options.rounds)
    if options.only != "speed":
        measure_memory(options.seconds)


if __name__ == "__main__":
    main()
