"""The Transcribe session's logic on a fake clock, without the SDK."""

import asyncio
import sys
from contextlib import asynccontextmanager

import numpy as np
import pytest

from reference_server.engines import transcribe
from reference_server.engines.transcribe.results import Item, Result, ResultAccumulator
from reference_server.engines.transcribe.session import MAX_BUFFERED, TIMEOUT_S, TranscribeSession
from reference_server.errors import RpcStatusError, SetupError
from tests.support.server_fakes import get_loop_time, run_on_fake_clock

SECOND = np.zeros(16_000, np.float32)


def make_result(stable, unstable="", partial=True):
    marked = [(text, True) for text in stable.split()] + [(t, False) for t in unstable.split()]
    items = [Item(t, i * 100, i * 100 + 100, t in ".,", s) for i, (t, s) in enumerate(marked)]
    return Result(items, partial)


class FakeService:
    """Returns one word per call after the input ends. Also implements Listener."""

    def __init__(self, hangs_in=""):
        self.hangs_in, self.calls, self.words, self.errors = hangs_in, [], [], []
        self.session = TranscribeSession(self.connect, "en", self)

    async def enter_stage(self, name):
        if name == self.hangs_in:
            await asyncio.sleep(10_000)

    @asynccontextmanager
    async def connect(self):
        await self.enter_stage("connect")
        self.calls.append(bytearray())
        self.ended = asyncio.Event()
        yield self

    async def send(self, pcm):
        await self.enter_stage("send")
        self.calls[-1] += pcm

    async def end_input(self):
        self.ended.set()

    async def iter_results(self):
        await self.ended.wait()
        await self.enter_stage("results")
        yield make_result("", "word")

    def on_update(self, update):
        self.words += update.words

    def on_error(self, error):
        self.errors.append(error)


def test_japanese_hypothesis_has_no_spaces():
    assert (
        ResultAccumulator(origin=0, language="ja").add_result(make_result("", "今日 は")).hypothesis
        == "今日は"
    )


def test_words_are_confirmed_once_and_with_their_punctuation():
    results = ResultAccumulator(origin=1000, language="en")
    versions = [
        make_result("", "Hallo"),
        make_result("Hello", "their"),
        make_result("Hello , there", "fiend"),
        make_result("Hello", ", there friend"),
        make_result("Hello , there friend .", partial=False),
        make_result("Hello .", partial=False),
    ]
    updates = [results.add_result(version) for version in versions]
    assert [([w.text for w in u.words], u.hypothesis, u.utterance_ended) for u in updates] == [
        ([], "Hallo", False),
        ([], "Hello their", False),
        (["Hello,"], "there fiend", False),
        ([], "there friend", False),
        (["there", "friend."], "", True),
        (["Hello."], "", True),
    ]
    assert (updates[2].words[0].start, updates[2].words[0].end) == (1000, 1100)


def test_gap_or_drain_ends_call_and_positions_continue():
    async def run():
        service = FakeService()
        await service.session.drain()
        assert not service.calls
        await service.session.feed(SECOND)
        await asyncio.sleep(14)
        assert len(service.words) == 1
        for _ in range(2):
            await service.session.feed(SECOND + 2)
            await service.session.drain()
        assert [word.start for word in service.words] == [0, 16_000, 32_000]
        assert service.calls == [bytes(32_000), *[b"\xff\x7f" * 16_000] * 2]
        assert service.session.watermark == 48_000

    run_on_fake_clock(run())


@pytest.mark.parametrize("stage", ["connect", "send", "results"])
def test_hang_fails_in_bounded_time_and_memory(stage):
    async def run():
        service = FakeService(hangs_in=stage)

        async def send_audio():
            await service.session.feed(np.tile(SECOND, 60))
            await service.session.drain()

        with pytest.raises(RpcStatusError, match="no response within 10 s"):
            await send_audio()
        assert get_loop_time() == pytest.approx(TIMEOUT_S)
        assert service.session.backlog <= MAX_BUFFERED + len(SECOND)
        assert len(service.errors) == 1

    run_on_fake_clock(run())


def test_missing_sdk_error_has_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "reference_server.engines.transcribe.service", raising=False)
    monkeypatch.setitem(sys.modules, "aws_sdk_transcribe_streaming", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[transcribe\]'"):
        transcribe.open_recogniser("us-east-1")
