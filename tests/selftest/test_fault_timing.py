"""An injected fault occurs for every order in which a busy server receives close events."""

import asyncio
from argparse import Namespace

import pytest

from reference_server.faults.registry import load_cases
from reference_server.faults.translate.interceptors import make_control, make_sentence


@pytest.mark.parametrize("half_close_delay_s", [0, 0.2])
def test_half_close_beats_end_even_if_the_sentence_is_ready_first(half_close_delay_s):
    async def send_requests():
        yield make_control(end=True)
        await asyncio.sleep(half_close_delay_s)

    async def answer_end(requests, context):
        await anext(requests)
        yield make_sentence()

    async def collect_responses():
        extension = load_cases()["half-close-beats-end"].modifier(Namespace())
        handler = extension.wrap_handler(answer_end, None)
        return [response async for response in handler(send_requests(), None)]

    assert asyncio.run(collect_responses()) == []
