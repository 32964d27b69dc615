"""The local recogniser's streaming logic, without a model.

A word is encoded as a run of one sample value, which FakeDecoder decodes.
"""

import asyncio
import sys
import threading
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hibiki_assets.fixtures import SAMPLE_RATE, clips, samples
from reference_server.engines import local
from reference_server.engines.local.session import MAX_BUFFERED, DecodeThreadPool, WhisperSession
from reference_server.engines.local.utterances import FRAME
from reference_server.engines.local.voices import SpeakerTracker, measure
from reference_server.engines.local.window import DecodedWord, Decoding
from reference_server.errors import SetupError
from reference_server.recogniser import SessionOptions

WORD = 6000
NON_SPEECH_LEVEL = 0.05  # detected as speech, like music


def make_words(*numbers):
    return np.repeat(np.float32(0.1) + np.array(numbers, np.float32) / 1000, WORD)


def make_silence(ms):
    return np.zeros(ms * 16, np.float32)


class FakeDetector:
    def get_speech_probabilities(self, frames):
        return (np.abs(frames).max(axis=1) > 0.01).astype(np.float32)

    def reset(self):
        pass


class FakeDecoder:
    """Misrecognises a truncated word, and omits the words of the prefix."""

    def __init__(self):
        self.lengths = []
        self.unblocked = threading.Event()
        self.unblocked.set()

    def decode(self, audio, language, prefix, guess):
        assert self.unblocked.wait(30)
        self.lengths.append(len(audio))
        edges = [0, *(np.flatnonzero(np.diff(audio)) + 1).tolist(), len(audio)]
        words = []
        for start, end in pairwise(edges):
            if (number := round((float(audio[start]) - 0.1) * 1000)) >= 0:
                text = str(number) if end - start >= WORD // 2 else "misheard"
                words.append(DecodedWord(text, (number,), start, end))
        assert [word.tokens[0] for word in words[: len(prefix)]] == list(prefix)
        return Decoding(language, words[len(prefix) :])


class Stream:
    def __init__(self, workers=None, decoder=None, language="en"):
        self.updates, self.errors = [], []
        self.decoder, self.workers = decoder or FakeDecoder(), workers or DecodeThreadPool(1)
        options = SessionOptions(language)
        self.session = WhisperSession(self.decoder, FakeDetector(), self.workers, options, self)
        self.watermark = 0

    def on_update(self, update):
        assert all(word.start >= self.watermark for word in update.words)
        self.updates.append(update)

    def on_error(self, error):
        self.errors.append(error)

    @property
    def words(self):
        return [word for update in self.updates for word in update.words]

    @property
    def numbers(self):
        return [int(word.text) for word in self.words]

    async def send_audio(self, *parts, chunk=1600):
        """Simulate real time on an idle machine: each decode ends before the next chunk."""
        audio = np.concatenate(parts)
        for offset in range(0, len(audio), chunk):
            await self.session.feed(audio[offset : offset + chunk])
            await asyncio.sleep(0)
            while not self.workers.has_idle_thread:
                await asyncio.sleep(0.0005)
            self.watermark = self.session.watermark


@settings(derandomize=True, max_examples=20, deadline=None)
@given(
    phrases=st.lists(
        st.tuples(st.integers(1, 40), st.sampled_from([0, 300, 700, 2000])), max_size=4
    ),
    chunk=st.sampled_from([700, 1600, 16_000, 10**7]),
)
def test_each_word_is_emitted_once_with_correct_times(phrases, chunk):
    parts, starts = [make_silence(130)], []
    for count, pause_ms in phrases:
        position, first = sum(map(len, parts)), len(starts)
        starts += [position + WORD * index for index in range(count)]
        parts += [make_words(*range(first, first + count)), make_silence(pause_ms)]

    async def run():
        stream = Stream()
        await stream.send_audio(*parts, chunk=chunk)
        await stream.session.drain()
        assert stream.numbers == list(range(len(starts)))
        for word, start in zip(stream.words, starts, strict=True):
            assert (word.start, word.end) == pytest.approx((start, start + WORD), abs=FRAME)
        assert stream.session.backlog == 0

    asyncio.run(run())


def test_pause_ends_the_utterance_without_another_decode():
    async def run():
        stream = Stream()
        await stream.send_audio(make_words(1, 2), make_silence(500))
        decodes = len(stream.decoder.lengths)
        assert stream.updates[-1].hypothesis == "1 2"
        assert not any(update.utterance_ended for update in stream.updates)
        await stream.send_audio(make_silence(200))
        assert (stream.numbers, stream.updates[-1].utterance_ended) == ([1, 2], True)
        assert len(stream.decoder.lengths) == decodes

    asyncio.run(run())


def test_repeated_word_is_emitted_and_drain_is_idempotent():
    async def run():
        stream = Stream()
        await stream.send_audio(make_words(7), make_silence(800), make_words(7))
        for _ in range(2):
            await stream.session.drain()
            assert stream.numbers == [7, 7]
        await stream.send_audio(make_words(7))
        await stream.session.drain()
        assert stream.numbers == [7, 7, 7]

    asyncio.run(run())


@pytest.mark.parametrize("chunk", [1600, 10**7])
def test_skipped_phrase_is_decoded_again_separately(chunk):
    class StopsAtAPause(FakeDecoder):
        def decode(self, audio, *args):
            words = super().decode(audio, *args).words
            gaps = (n for n, (a, b) in enumerate(pairwise(words), 1) if b.start > a.end)
            return Decoding("en", words[: next(gaps, None)])

    async def run():
        stream = Stream(decoder=StopsAtAPause())
        await stream.send_audio(*[make_words(1, 2, 3, 4, 5), make_silence(300)] * 3, chunk=chunk)
        await stream.session.drain()
        assert stream.numbers == [1, 2, 3, 4, 5] * 3

    asyncio.run(run())


def test_speech_after_the_decoder_stops_early_is_decoded_again():
    class StopsEarly(FakeDecoder):
        def decode(self, audio, *args):
            return Decoding("en", super().decode(audio, *args).words[:10])

    async def run():
        stream = Stream(decoder=StopsEarly())
        await stream.send_audio(make_words(*range(18)), chunk=10**7)
        await stream.session.drain()
        assert stream.numbers == list(range(18))

    asyncio.run(run())


def test_continuous_speech_is_confirmed_incrementally_from_short_windows():
    async def run():
        stream = Stream()
        for first in range(0, 200, 10):
            await stream.send_audio(make_words(*range(first, first + 10)))
            assert len(stream.numbers) >= first + 2
        assert max(stream.decoder.lengths) < 8 * SAMPLE_RATE

    asyncio.run(run())


def test_non_speech_audio_is_discarded_and_clicks_are_not_decoded():
    async def run():
        stream = Stream()
        await stream.send_audio(make_words(5)[:600], make_silence(1000))
        assert not stream.decoder.lengths
        await stream.send_audio(
            np.full(60 * SAMPLE_RATE, NON_SPEECH_LEVEL, np.float32), chunk=16_000
        )
        assert stream.session.watermark > 48 * SAMPLE_RATE
        await stream.send_audio(make_words(1, 2))
        await stream.session.drain()
        assert stream.numbers == [1, 2]

    asyncio.run(run())


def test_overload_skips_live_decodes_and_applies_backpressure_without_loss():
    async def run():
        busy = Stream()
        busy.decoder.unblocked.clear()
        feed_task = asyncio.create_task(busy.session.feed(make_words(*range(200))))
        other = Stream(busy.workers)
        while busy.session.backlog < MAX_BUFFERED - SAMPLE_RATE:
            await asyncio.sleep(0)
        await other.session.feed(make_words(*range(12)))
        await asyncio.sleep(0.05)
        assert not feed_task.done()
        assert busy.session.backlog <= MAX_BUFFERED + SAMPLE_RATE
        drain_task = asyncio.create_task(other.session.drain())
        await asyncio.sleep(0)
        busy.decoder.unblocked.set()
        await asyncio.gather(feed_task, drain_task)
        await busy.session.drain()
        assert (other.numbers, len(other.decoder.lengths)) == (list(range(12)), 1)
        assert busy.numbers == list(range(200))

    asyncio.run(run())


def test_decoder_failure_is_reported_and_does_not_hang_a_drain():
    class FailingDecoder:
        def decode(self, *_):
            raise MemoryError

    async def run():
        stream = Stream(decoder=FailingDecoder())
        await stream.session.feed(make_words(1))
        with pytest.raises(RuntimeError):
            await stream.session.drain()
        assert [type(error) for error in stream.errors] == [MemoryError]
        assert stream.workers.has_idle_thread

    asyncio.run(run())


@pytest.mark.parametrize("first", clips())
def test_speaker_labels_are_stable_for_any_first_clip(first, voices):
    speakers = SpeakerTracker()
    labels = {(clips()[n].gender, speakers.get_label(voices[n])) for n in [first, *clips()]}
    first_gender = clips()[first].gender
    assert labels == {(g, (1 if g == first_gender else 2, g)) for g in ("female", "male")}


@pytest.fixture(scope="module")
def voices():
    return {name: measure(samples(name)) for name in clips()}


def test_noise_has_no_voice():
    assert measure(np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32)) is None
    assert measure(make_silence(1000)) is None


def test_missing_extra_error_has_install_command(monkeypatch):
    for module in ("t5", "store"):
        monkeypatch.delitem(sys.modules, f"reference_server.engines.local.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(SetupError, match=r"ctranslate2.*pip install '\.\[whisper\]'"):
        local.open_translator("t5-small", "cpu")


def test_japanese_hypothesis_has_no_spaces():
    async def get_first_hypothesis(language):
        stream = Stream(language=language)
        await stream.send_audio(make_words(*range(8)))
        stream.session.close()
        return next(update.hypothesis for update in stream.updates if update.hypothesis)

    english, japanese = (asyncio.run(get_first_hypothesis(language)) for language in ("en", "ja"))
    assert " " in english
    assert japanese == english.replace(" ", "")
