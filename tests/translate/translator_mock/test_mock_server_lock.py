"""Two checks cannot use one translator mock at the same time."""

import asyncio
from contextlib import AsyncExitStack

from harness.translate.translator_mock.controller import MockServerClient
from tests.support.cli import run_harness
from tests.support.hedge import run_tiers_command


def test_a_second_check_gets_no_verdict_until_the_lock_is_released(reference_address, tmp_path):
    def run_check(url):
        options = ("--only=config-then-end", "--tiers", url)
        return run_harness("check", reference_address, *options, out=tmp_path)

    async def run_check_while_locked(url):
        async with AsyncExitStack() as stack:
            await MockServerClient(url).acquire_lock(stack)
            return await asyncio.to_thread(run_check, url)

    with run_tiers_command() as variables:
        refused = asyncio.run(run_check_while_locked(variables["AWS_ENDPOINT_URL"]))
        assert (refused.code, "Another `check`" in refused.text) == (3, True), refused.text
        accepted = run_check(variables["AWS_ENDPOINT_URL"])
        assert accepted.code == 0, accepted.text
