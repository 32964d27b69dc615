"""What scenarios and rules take for granted about the bundled clips."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import yaml

from hibiki_assets import FIXTURES
from hibiki_assets.fixtures import SAMPLE_RATE, clips, samples

# How many clips, their fewest and most words, and their shortest and longest time in ms.
KINDS = {
    "word": (4, 1, 1, 400, 1000),
    "short": (16, 5, 7, 1500, 2200),
    "medium": (8, 9, 13, 3000, 4000),
    "long": (2, 20, 35, 8000, 10000),
    "question": (2, 6, 12, 2000, 3500),
    "race": (12, 4, 5, 1200, 1600),
}
FUNCTION_WORDS = {"a", "and", "are", "at", "in", "is", "my", "of", "the", "to", "what"}


def test_the_manifest_matches_the_sentences_and_the_files():
    sentences = yaml.safe_load((FIXTURES / "sentences.yaml").read_bytes())
    names = {f"{kind}-{n + 1}" for kind, (count, *_) in KINDS.items() for n in range(count)}
    assert set(clips()) == set(sentences) == {f.stem for f in FIXTURES.glob("*.flac")} == names
    for name, clip in clips().items():
        assert sentences[name] == {
            "text": clip.text,
            "translations": clip.translations,
            "keywords": {language: list(stems) for language, stems in clip.keywords.items()},
        }
    assert sum(file.stat().st_size for file in FIXTURES.iterdir()) < 5_000_000


def test_no_content_word_is_in_two_clips():
    in_clips = Counter(
        word for clip in clips().values() for word in set(re.findall(r"\w+", clip.text.lower()))
    )
    assert {word for word, count in in_clips.items() if count > 1} <= FUNCTION_WORDS


@pytest.mark.parametrize("name", clips())
def test_a_clip_is_one_tightly_trimmed_sentence(name):
    clip, audio = clips()[name], samples(name)
    kind, number = name.split("-")
    _, fewest, most, shortest, longest = KINDS[kind]
    assert re.fullmatch(r"[A-Z][a-z ]+[.?]", clip.text)
    assert fewest <= len(clip.words) <= most
    assert shortest <= clip.duration_ms <= longest
    assert clip.gender == ("female" if int(number) % 2 else "male")

    info = soundfile.info(FIXTURES / f"{name}.flac")
    assert (info.samplerate, info.channels, info.subtype) == (SAMPLE_RATE, 1, "PCM_16")
    assert len(audio) * 1000 == clip.duration_ms * SAMPLE_RATE
    assert np.abs(audio).max() == pytest.approx(0.7, abs=0.01)
    levels = np.sqrt((audio.reshape(-1, SAMPLE_RATE // 100) ** 2).mean(axis=1))
    audible_ms = np.flatnonzero(levels > 0.005) * 10
    assert audible_ms[0] <= 30
    assert audible_ms[-1] >= clip.duration_ms - 30
    assert np.diff(audible_ms).max() <= 250

    assert [word.text for word in clip.words] == clip.text.split()
    assert (clip.words[0].start_ms, clip.words[-1].end_ms) == (0, clip.duration_ms)
    assert all(word.start_ms < word.end_ms for word in clip.words)
    assert all(a.end_ms <= b.start_ms for a, b in pairwise(clip.words))

    assert set(clip.keywords) == set(clip.translations) == {"ja", "de"}
    for language, keywords in clip.keywords.items():
        assert len(keywords) in ((1,) if kind == "word" else (2, 3, 4))
        for keyword in keywords:
            assert re.search(keyword, clip.translations[language].lower())
