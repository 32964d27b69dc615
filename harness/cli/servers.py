"""The long-running commands: serve, tiers and worker."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from harness.commands.config import MASTER_PORT
from harness.commands.options import parse_duration
from harness.support.addresses import (
    WILDCARD_HOSTS,
    format_address,
    parse_host_and_port,
    parse_listen_address,
)

DEFAULT_TIERS_ADDRESS = "127.0.0.1:8054"
MAX_LATENCY_S = 600
TIER_SERVICES = {"primary": "Sonnet", "secondary": "Nova", "tertiary": "Translate"}


def exec_server(arguments: Sequence[str]) -> NoReturn:
    """Replace this process, because the harness must not import the reference server."""
    from harness.support.subprocesses import REFERENCE_SERVER

    os.execv(sys.executable, [*REFERENCE_SERVER, *arguments])


def add_tiers_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bind",
        metavar="HOST:PORT",
        type=_make_argument_type(parse_host_and_port),
        default=DEFAULT_TIERS_ADDRESS,
        help=f"unauthenticated; port 0 selects a free port (default: {DEFAULT_TIERS_ADDRESS})",
    )
    for tier, service in TIER_SERVICES.items():
        parser.add_argument(
            f"--{tier}",
            metavar="MEDIAN[,P95]",
            type=_make_argument_type(_parse_latency),
            help=f"the latency of {service}, such as 800ms or 800ms,2s (default: 50ms)",
        )


def run_tiers(arguments: argparse.Namespace) -> None:
    import asyncio

    from harness.commands.frontend import TerminalFrontend
    from harness.translate.translator_mock.control_api import TIER_NAMES, get_mock_variables
    from harness.translate.translator_mock.server import LatencyDistribution, TranslatorMockServer

    latencies = {tier: getattr(arguments, tier) for tier in TIER_NAMES}
    server = TranslatorMockServer(
        {tier: LatencyDistribution(*latency) for tier, latency in latencies.items() if latency}
    )
    host, port = arguments.bind

    async def serve() -> None:
        async with server.serve(host, port) as bound_port:
            url = f"http://{format_address(host, bound_port)}"
            print("# Start the target with these variables, and without AWS_PROFILE:")
            for name, value in get_mock_variables(url).items():
                print(f"export {name}={value}")
            if host in WILDCARD_HOSTS:
                print(f"# Replace {host} with the address by which it reaches this machine.")
            print(f"# Then: hibiki-harness check TARGET --tiers {url}", flush=True)
            await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        TerminalFrontend().run(serve())
    print(f"Translation requests received: {server.request_counts.translations}", file=sys.stderr)


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--master",
        metavar="HOST[:PORT]",
        required=True,
        type=_make_argument_type(_parse_master_address),
        help=f"where `load --expect-workers` listens (default port: {MASTER_PORT})",
    )
    parser.add_argument(
        "--target",
        help="the only address or target file to load; without it, the worker uses its secrets "
        "only for a master with the same $HIBIKI_WORKER_KEY",
    )
    for flag, metavar in (("--audio", "PATH"), ("--rules", "FILE")):
        parser.add_argument(
            flag,
            metavar=metavar,
            type=Path,
            action="append",
            default=[],
            help=f"this machine's copy of the master's {flag}; repeatable",
        )
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)


def run_worker(arguments: argparse.Namespace) -> None:
    from harness.load import worker  # Locust monkey-patches ssl, so nothing may import it earlier

    host, port = arguments.master
    if not arguments.supervised:
        print(f"Working for the master at {host}:{port} until its run ends", flush=True)
    worker.run_worker(
        host, port, arguments.audio, arguments.target, arguments.supervised, arguments.rules
    )


def _make_argument_type[T](parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse replaces the message of a ValueError with a generic one."""

    def parse_argument(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error

    return parse_argument


def _parse_master_address(text: str) -> tuple[str, int]:
    return parse_listen_address(text if ":" in text else f"{text}:{MASTER_PORT}")


def _parse_latency(text: str) -> tuple[float, float]:
    median_text, _, p95_text = text.partition(",")
    median, p95 = parse_duration(median_text), parse_duration(p95_text.strip() or median_text)
    if not (median == p95 == 0 or 0 < median <= p95 <= MAX_LATENCY_S):
        raise ValueError(f"'{text}' must satisfy 0 < median <= p95 <= {MAX_LATENCY_S}s")
    return median, p95
