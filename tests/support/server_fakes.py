"""A fake-clock event loop and fake components for in-process tests of the server."""

import asyncio
import selectors
from dataclasses import dataclass, field
from functools import cache

from reference_server.engines.simulated.recogniser import SimulatedRecogniser
from reference_server.engines.simulated.tiers import SimulatedTier
from reference_server.hedge import HedgedChain
from reference_server.pipeline.stream import Stream
from reference_server.profiles.profile import Profile
from reference_server.recogniser import SessionOptions, Update, Word
from reference_server.translator import Translation


class _FakeClockSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []


def run_on_fake_clock(coroutine):
    selector = _FakeClockSelector()

    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return selector.now

    with asyncio.Runner(loop_factory=lambda: Loop(selector)) as runner:
        return runner.run(coroutine)


def get_loop_time():
    return asyncio.get_running_loop().time()


@dataclass
class FakeTier:
    delay_s: float
    result: str | Exception
    pairs: set | None = None
    name: str = "scripted"
    started: list = field(default_factory=list)
    cancelled: list = field(default_factory=list)

    async def translate(self, request, on_partial):
        self.started.append(get_loop_time())
        try:
            await asyncio.sleep(self.delay_s)
        except asyncio.CancelledError:
            self.cancelled.append(get_loop_time())
            raise
        if isinstance(self.result, Exception):
            raise self.result
        return Translation(self.result)


@dataclass
class FailingRecogniser:
    """Confirms "so far", then fails in `fails_in`: "feed", "drain" or "listener"."""

    fails_in: str
    backlog = watermark = 0

    def open(self, options, listener):
        self.listener = listener
        return self

    async def feed(self, audio):
        self.listener.on_update(Update([Word("so", 0, 400), Word("far", 400, 800)], "unsure"))
        if self.fails_in == "listener":
            self.listener.on_error(MemoryError())
        elif self.fails_in == "feed":
            raise MemoryError

    async def drain(self):
        raise MemoryError

    def close(self):
        pass


get_simulated_recogniser = cache(SimulatedRecogniser)


def open_stream(requests, tier=None, recogniser=None, diarize=False, idle_s=300, **profile):
    """Send each chunk in real time. A number in `requests` is a delay in seconds."""

    async def send_paced():
        for request in requests:
            if isinstance(request, int | float):
                await asyncio.sleep(request)
            else:
                await asyncio.sleep(len(request.audio_chunk.pcm) / 64_000)
                yield request

    chain = HedgedChain([tier or SimulatedTier(0.1)], timeout_s=10)
    recogniser = recogniser or get_simulated_recogniser()
    options = SessionOptions("en", diarize)
    return Stream(send_paced(), recogniser, options, chain, "de", Profile(**profile), idle_s)


def run_stream(requests, **settings):
    """Return (time, response) for each response of one stream."""

    async def collect():
        stream = open_stream(requests, **settings)
        try:
            return [
                (get_loop_time(), response) async for response in stream.output.iter_responses()
            ]
        finally:
            stream.close()

    return run_on_fake_clock(collect())


def get_payloads(kind, timed_responses):
    return [getattr(r, kind) for _, r in timed_responses if r.HasField(kind)]
