"""The local engine on real whisper-tiny and t5-small."""

import asyncio
import re
import shutil

import numpy as np
import pytest

from hibiki_assets.fixtures import SAMPLE_RATE, clips
from reference_server.engines import local
from reference_server.errors import SetupError
from reference_server.recogniser import AUTO, SessionOptions
from reference_server.translator import Request
from tests.support.server import make_audio

ctranslate2 = pytest.importorskip("ctranslate2", reason="needs the whisper extra")
pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def whisper():
    return local.open_recogniser("tiny", [], "cpu")


@pytest.fixture(scope="module")
def t5():
    return local.open_translator("t5-small", "cpu")


class WordCollector(list):
    def on_update(self, update):
        self.extend(update.words)

    def on_error(self, error):
        raise error


def recognise(recogniser, audio, language="en", **options):
    async def run():
        session = recogniser.open(SessionOptions(language, **options), words)
        await session.feed(audio.astype(np.float32))
        await session.drain()
        session.close()

    words = WordCollector()
    asyncio.run(run())
    return words


def normalise(parts):
    return re.findall(r"\w+", " ".join(part.text for part in parts).lower())


def translate(translator, text, target="de", on_partial=lambda _: None):
    return asyncio.run(translator.translate(Request(text, "en", target), on_partial)).text


@pytest.mark.parametrize("name", clips())
def test_each_clip_is_fully_recognised_and_translated(whisper, t5, name):
    clip = clips()[name]
    words = recognise(whisper, make_audio(500, name))
    assert normalise(words) == normalise([clip])
    assert words[0].start / 16 == pytest.approx(500, abs=100)
    assert words[-1].end / 16 == pytest.approx(500 + clip.duration_ms, abs=150)
    german = translate(t5, " ".join(word.text for word in words)).lower()
    assert [stems for stems in clip.keywords["de"] if not re.search(stems, german)] == []


def test_silence_tones_and_noise_produce_no_text(whisper):
    time = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    tones = [0.3 * np.sin(2 * np.pi * hertz * time) for hertz in (0, 120, 440, 1000)]
    noises = [np.random.default_rng(0).normal(0, level, len(time)) for level in (0.002, 0.05)]
    assert [recognise(whisper, audio) for audio in tones + noises] == [[]] * 6


@pytest.mark.parametrize("gap_ms", [100, 350, 900])
@pytest.mark.parametrize("name", ["word-1", "short-2", "race-3"])
def test_repeated_utterance_is_recognised_twice(whisper, name, gap_ms):
    assert normalise(recognise(whisper, make_audio(name, gap_ms, name))) == normalise(
        [clips()[name]] * 2
    )


def test_first_word_after_long_silence_is_recognised(whisper):
    words = recognise(whisper, make_audio("short-1", 120_000, "medium-3"))
    assert normalise(words) == normalise([clips()["short-1"], clips()["medium-3"]])


@pytest.mark.parametrize("gap_ms", [50, 300, 900])
def test_alternating_speakers_have_correct_words_and_labels(whisper, gap_ms):
    names = ["long-2", "medium-1", "short-4", "long-1", "medium-2"]
    words = recognise(
        whisper, make_audio(*(part for n in names for part in (n, gap_ms))), diarize=True
    )
    assert normalise(words) == normalise(clips()[name] for name in names)
    labels = {"male": (1, "male"), "female": (2, "female")}
    assert [(word.speaker, word.gender) for word in words] == [
        labels[clips()[name].gender] for name in names for _ in clips()[name].words
    ]


def test_language_is_detected(whisper):
    words = recognise(whisper, make_audio("medium-1", 900, "word-2"), AUTO)
    assert normalise(words) == normalise([clips()["medium-1"], clips()["word-2"]])
    assert {word.language for word in words} == {"en"}
    assert {"en", "ja", "de", AUTO} <= whisper.languages


def test_requested_model_is_not_loaded_on_demand(whisper, monkeypatch):
    monkeypatch.delattr("reference_server.engines.local.store.load")
    assert normalise(recognise(whisper, make_audio("word-4"), model="small")) == ["welcome"]


def test_t5_translates_three_languages_with_partials(t5):
    partials = []
    text = "The children play in the garden. My brother drinks coffee."
    german = translate(t5, text, on_partial=partials.append)
    assert german == "Die Kinder spielen im Garten. Mein Bruder trinkt Kaffee."
    assert len(partials) > 4
    assert all(german.startswith(partial) for partial in partials)
    assert "jardin" in translate(t5, text, "fr")
    assert "copiii" in translate(t5, text, "ro").lower()


def test_t5_rejects_english_output(t5):
    assert translate(t5, "The food was expensive.") == "Das Essen war teuer."
    with pytest.raises(RuntimeError, match="English"):
        translate(t5, "The room is dirty.")


def test_model_directory_in_either_layout_loads_offline(tmp_path, monkeypatch):
    from reference_server.engines.local import store

    files = list(store.CHECKPOINT_FILES)
    checkpoint = tmp_path / "my modèle"
    shutil.copytree(
        store.snapshot_download("openai/whisper-tiny", allow_patterns=files), checkpoint
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delattr(store, "snapshot_download")
    converted = store.resolve_model_directory("whisper", str(checkpoint))
    for directory in (checkpoint, converted):
        recogniser = local.open_recogniser(str(directory), [], "auto")
        assert normalise(recognise(recogniser, make_audio("word-4"))) == ["welcome"]

    with pytest.raises(SetupError, match="model_type is 'whisper', not 't5'"):
        local.open_translator(str(checkpoint), "cpu")
    (checkpoint / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(SetupError, match="Cannot load the whisper model"):
        local.open_recogniser(str(checkpoint), [], "cpu")
    assert list(converted.parent.iterdir()) == [converted]


def test_missing_directory_or_device_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(SetupError, match="not a model directory"):
        local.open_recogniser(str(tmp_path / "absent"), [], "cpu")
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 0)
    with pytest.raises(SetupError, match="no CUDA device"):
        local.open_translator("t5-small", "cuda")
