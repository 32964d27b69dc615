"""A target that misbehaves after the control stream gets a report within a bounded time."""

import asyncio
import itertools

import pytest

from tests.support.cli import run_harness
from tests.support.vendor import respond_with_placeholder, run_vendor_server

REPLIES = {
    "endless": {"partial": {"text": "x" * 20_000}},
    "huge": {"partial": {"text": "x" * 5_000_000}},
    "garbage": b"\xff\xff\xff\xff",
    "silent": None,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", REPLIES)
def test_load_ends_with_a_report_and_no_pass(kind, tmp_path):
    calls = itertools.count()

    async def misbehave(requests, context):
        if next(calls) == 0:
            async for reply in respond_with_placeholder(requests, context):
                yield reply
            return
        while REPLIES[kind] is not None:
            yield REPLIES[kind]
        await asyncio.Event().wait()

    options = ("--skip=speech", "--streams=3", "--duration=5", "--timeout-scale=0.3")
    with run_vendor_server(misbehave) as address:
        run = run_harness("load", address, *options, out=tmp_path, timeout=120)
    assert run.code in (1, 3), run.text
    assert run.result["streams"]["failed"] > 0
    assert run.result["generator"]["worker_memory_mb"] < 400
    assert (tmp_path / "report.html").exists()
