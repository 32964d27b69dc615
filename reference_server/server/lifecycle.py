"""Server process lifecycle: start, report readiness, drain and stop."""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress

from reference_server.assembly import assemble_server
from reference_server.components import ServerComponents
from reference_server.extension import Extension
from reference_server.faults.options import format_fault_banner
from reference_server.limits import SHUTDOWN_GRACE_S
from reference_server.server.grpc_server import RpcServer, Service, format_address
from reference_server.server.http_api import serve_http_api
from reference_server.telemetry import log_to_stderr

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run


def serve(options: Namespace, extensions: Sequence[Extension]) -> None:
    log_to_stderr(options.log_level)
    _raise_file_limit()
    stop_requests = _StopRequests()
    if options.supervised:
        threading.Thread(target=stop_requests.watch_stdin, daemon=True).start()
    components, services = assemble_server(options, extensions)
    gc.freeze()  # exclude start-up objects from full collections, which would stall streams
    run(_serve(options, components, services, stop_requests))


class _StopRequests:
    def __init__(self) -> None:
        self._stop: Callable[[], object] = lambda: os._exit(0)  # no drain is needed during start-up

    def watch_stdin(self) -> None:
        with suppress(OSError):
            while os.read(0, 4096):
                pass
        with suppress(RuntimeError):  # the loop is already closed
            self._stop()

    def listen(self) -> asyncio.Event:
        loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
        self._stop = lambda: loop.call_soon_threadsafe(stop_event.set)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: self._stop())
        return stop_event


async def _serve(
    options: Namespace,
    components: ServerComponents,
    services: list[Service],
    stop_requests: _StopRequests,
) -> None:
    stop = stop_requests.listen()
    server = RpcServer(services)
    async with serve_http_api(components, options.host, options.http_port) as http_port:
        _log_ready(options, components, await server.start(options.host, options.port), http_port)
        await stop.wait()
        components.limiter.close()
        await server.report_not_serving()
        with suppress(TimeoutError):
            async with asyncio.timeout(SHUTDOWN_GRACE_S):
                while not components.limiter.is_idle:
                    await asyncio.sleep(0.02)
        await server.stop(grace_s=0.5)  # allows the final statuses to be sent


def _log_ready(options: Namespace, components: ServerComponents, port: int, http_port: int) -> None:
    banner = [
        f"Reference server, engine {components.engine}",
        f"  gRPC  {format_address(options.host, port)}",
        f"  HTTP  http://{format_address(options.host, http_port)} (profiles, /metrics)",
    ]
    if options.recogniser == "simulated":
        banner.append("  SIMULATED recogniser: recognises only the bundled clips")
    if options.tiers == "simulated":
        banner.append("  SIMULATED tiers: translate only the bundled clips")
    print(*banner, *format_fault_banner(options), sep="\n", file=sys.stderr, flush=True)
    if options.supervised:
        ready = {
            "port": port,
            "http_port": http_port,
            "engine": components.engine,
            "hedge_delay_s": options.hedge_delay,
            "max_streams": options.max_streams,
            "pairs": components.speech_languages.get_example_pairs(),
            "whisper_models": list(components.recogniser.models),
        }
        print(json.dumps(ready), flush=True)


def _raise_file_limit() -> None:
    """Raise the soft descriptor limit, whose usual value of 1,024 is below --max-streams."""
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):  # macOS rejects RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
