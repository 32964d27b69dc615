"""Runs the translator mock, and checks a vendor server's hedging through it."""

import asyncio
import contextlib
import shlex
import subprocess
import sys
from pathlib import Path

from harness.translate.translator_mock.control_api import TIER_NAMES, HedgeTestSpec, MockResponse
from harness.translate.translator_mock.controller import MockServerClient
from tests.support.cli import COMMAND, run_harness
from tests.support.server import reserve_port
from tests.support.vendor import PROTO

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def run_tiers_command(*arguments):
    """Yield the environment variables that `tiers` prints."""
    command = [*COMMAND, "tiers", "--bind=127.0.0.1:0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            variables = {}
            while "check TARGET" not in (line := process.stdout.readline()):
                assert line, "the translator mock did not start"
                if line.startswith("export "):
                    name, _, value = line.removeprefix("export ").strip().partition("=")
                    variables[name] = value
            yield variables
        finally:
            process.terminate()
        assert process.wait(20) == 0


@contextlib.contextmanager
def run_hedge_test(url, behaviour, clip="race-1", after_s=0.0):
    """Yield a function that returns the tier and end reason of each call so far."""
    client = MockServerClient(url)
    spec = HedgeTestSpec(
        clip, "de", dict.fromkeys(TIER_NAMES, MockResponse(behaviour, after_s)), 0.0
    )
    key = asyncio.run(client.add_hedge_test(spec))
    try:
        yield lambda: [
            (c.tier, c.end_reason) for c in asyncio.run(client.get_report(key, spec)).calls
        ]
    finally:
        asyncio.run(client.remove_hedge_test(key))


def build_vendor_command(port, *options):
    return [sys.executable, "-m", "tests.support.hedge_vendor", str(port), *map(str, options)]


def check_vendor(output_directory, vendor_options, *options, env=None):
    with reserve_port() as port:
        spawn = shlex.join(build_vendor_command(port, *vendor_options))
        target = (f"127.0.0.1:{port}", "--proto", PROTO, "--spawn", spawn)
        return run_harness(
            "check", *target, "--only=hedge", *options, out=output_directory, cwd=ROOT, env=env
        )
