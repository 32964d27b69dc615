"""The CPU cost of the simulated engine, compared with a minimal grpc.aio server.

    python -m benchmarks.simulated_streams

`load` runs on one core and the server on another. Streams per core is audio seconds per CPU second
of the server. The closer baseline sends 5 responses per second, as a live transcript requires.
"""

from benchmarks.running import run_load, run_server

STREAMS, SECONDS = 250, 20
SINK = ("-m", "benchmarks.baselines.aio_sink")
SIMULATED = ("-m", "reference_server", "--supervised", "--port=0", "--engine=simulated")


def measure_streams_per_core(name: str, *arguments: str) -> float:
    with run_server(*arguments) as (port, process):
        start_cpu_s = sum(process.cpu_times()[:2])
        result = run_load(port, STREAMS, SECONDS)
        streams_per_core: float = result["audio_seconds"] / (
            sum(process.cpu_times()[:2]) - start_cpu_s
        )
    print(f"{name:32}{streams_per_core:6.0f} streams per core", flush=True)
    return streams_per_core


def main() -> None:
    baselines = {
        name: measure_streams_per_core(name, *SINK, *options)
        for name, options in (("sink, no responses", ()), ("sink, 5 responses/s", ("--replies",)))
    }
    simulated = measure_streams_per_core("simulated", *SIMULATED, "--log-level=warning")
    for name, streams_per_core in baselines.items():
        print(f"simulated, relative to {name}: {simulated / streams_per_core:.0%}")


if __name__ == "__main__":
    main()
