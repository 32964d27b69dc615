"""Every selftest case requires the simulated recogniser to recognise each clip exactly."""

import asyncio
from types import SimpleNamespace

import numpy as np

from hibiki_assets.fixtures import clips, samples
from reference_server.engines.simulated.recogniser import SimulatedRecogniser
from reference_server.recogniser import SessionOptions


def test_each_clip_is_recognised_exactly_after_a_flush_at_any_alignment():
    recogniser, previous_clip = SimulatedRecogniser(), clips()["word-1"]

    async def recognise_clip(clip, offset):
        words = []
        listener = SimpleNamespace(on_update=lambda update: words.extend(update.words))
        session = recogniser.open(SessionOptions("en"), listener)
        await session.feed(samples(previous_clip.name))
        await session.drain()
        await session.feed(np.concatenate([np.zeros(offset, np.float32), samples(clip.name)]))
        await session.drain()
        start = len(samples(previous_clip.name)) + offset
        assert [word.text for word in words[1:]] == [word.text for word in clip.words]
        assert abs(words[-1].end - start - 16 * clip.words[-1].end_ms) <= 16

    async def recognise_all_clips():
        for clip in clips().values():
            for offset in range(0, 1600, 131):
                await recognise_clip(clip, offset)

    asyncio.run(recognise_all_clips())
