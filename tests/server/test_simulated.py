import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hibiki_assets.fixtures import clips, samples
from reference_server.engines.simulated.tiers import lookup_translation
from reference_server.recogniser import SessionOptions
from tests.support.server import make_audio, make_silence
from tests.support.server_fakes import get_simulated_recogniser, run_on_fake_clock

names = st.sampled_from(sorted(clips()))


class UpdateCollector:
    def __init__(self):
        self.updates = []
        self.on_update = self.updates.append


def collect_updates(audio, sizes=(1600,)):
    async def run():
        session = get_simulated_recogniser().open(SessionOptions("en"), collector)
        position, size = 0, itertools.cycle(sizes)
        while position < len(audio):
            await session.feed(audio[position : (position := position + next(size))])
        await session.drain()

    collector = UpdateCollector()
    run_on_fake_clock(run())
    return collector.updates


def recognise_words(audio):
    return [word for update in collect_updates(audio) for word in update.words]


def recognise_text(audio):
    return " ".join(word.text for word in recognise_words(audio))


@pytest.mark.parametrize("scale", [None, 32768, 32767])
@pytest.mark.parametrize("pause_ms", [0, 37])
def test_repeated_clips_are_recognised_with_and_without_int16_conversion(scale, pause_ms):
    order = [name for name in clips() for _ in range(2)]
    audio = make_audio(*[part for name in order for part in (name, pause_ms)])
    if scale:
        audio = (audio * scale).astype(np.int16).astype(np.float32) / 32768
    assert recognise_text(audio) == " ".join(clips()[name].text for name in order)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(names | st.integers(0, 900), min_size=1, max_size=4),
    st.lists(st.integers(40, 30_000), min_size=1, max_size=5),
)
def test_updates_are_independent_of_chunk_size(parts, sizes):
    assert collect_updates(make_audio(*parts), sizes) == collect_updates(make_audio(*parts))


@settings(derandomize=True, deadline=None, max_examples=500)
@given(names, st.floats(0, 1), st.integers(0, 200), names)
def test_clip_started_at_offset_yields_words_with_later_midpoint(name, fraction, lead_ms, second):
    offset = int(fraction * len(samples(name)))
    audio = np.concatenate([make_silence(lead_ms), samples(name)[offset:], samples(second)])
    expected = [w.text for w in clips()[name].words if (w.start_ms + w.end_ms) * 8 >= offset]
    assert recognise_text(audio) == " ".join([*expected, clips()[second].text])


def test_word_times_match_manifest():
    spans = [
        (word.start // 16, word.end // 16) for word in recognise_words(make_audio(250, "medium-1"))
    ]
    assert spans == [(250 + w.start_ms, 250 + w.end_ms) for w in clips()["medium-1"].words]


@pytest.mark.parametrize("name", clips())
def test_unknown_speech_yields_placeholder_with_correct_times(name):
    words = recognise_words(make_audio(1000, name, 1000) * np.float32(0.7))
    assert {word.text.rstrip("0123456789]") for word in words} == {"[simulated-speech-"}
    assert words[0].start / 16 == pytest.approx(1000, abs=200)
    assert words[-1].end / 16 == pytest.approx(1000 + clips()[name].duration_ms, abs=200)


SECONDS = np.arange(3 * 16_000) / 16_000
TONE = np.sin(2 * np.pi * 440 * SECONDS)
NOT_SPEECH = {
    "tone": 0.3 * TONE,
    "faded tone": 0.3 * TONE * np.minimum(1, np.minimum(SECONDS, 3 - SECONDS) * 5),
    "beeps": 0.3 * TONE * (SECONDS % 0.47 < 0.21),
    "hum": 0.2 * np.sin(2 * np.pi * 60 * SECONDS),
    "faint noise": np.random.default_rng(0).normal(0, 0.003, len(SECONDS)),
    "hiss": np.random.default_rng(0).normal(0, 0.02, len(SECONDS)),
    "out of range": 3e38 * TONE,
}


@pytest.mark.parametrize("kind", NOT_SPEECH)
def test_non_speech_yields_no_words_and_does_not_mask_clip(kind):
    noise = NOT_SPEECH[kind].astype(np.float32)
    audio = np.concatenate([make_silence(13), noise, samples("short-1"), noise, make_silence(700)])
    assert recognise_text(audio) == clips()["short-1"].text


@pytest.mark.parametrize("language", ["ja", "de"])
def test_lookup_translates_complete_and_partial_clips(language):
    for clip in clips().values():
        assert lookup_translation(clip.text, language) == clip.translations[language]
    source, expected = clips()["long-1"].text.split(), clips()["long-1"].translations[language]
    parts = [lookup_translation(" ".join(part), language) for part in (source[:9], source[9:])]
    assert ("" if language == "ja" else " ").join(parts) == expected


def test_lookup_marks_unknown_text():
    assert lookup_translation("The zebra.", "ja") == "[simulated translation to ja] The zebra."
    assert lookup_translation("Welcome.", "fr") == "[simulated translation to fr] Welcome."
