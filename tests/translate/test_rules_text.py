"""Markup, mojibake, preambles and truncation in translations."""

import pytest

from harness.translate.rules.speech import find_artifact
from hibiki_assets.fixtures import clips
from tests.support.fake_stream import FakeStream

GERMAN = clips()["medium-1"].translations["de"]
JAPANESE = clips()["medium-1"].translations["ja"]


def evaluate_translation(clip, translation, target="de", **changes):
    call = FakeStream(target=target)
    call.receive_sentence(call.send_clip(clip), translation=translation, **changes)
    return call.get_violated_rules()


@pytest.mark.parametrize("source", [clips()["medium-1"].text, None])
@pytest.mark.parametrize(
    "translation",
    [
        f"<think></think>{GERMAN}",
        f'<translation lang="de">{GERMAN}',
        f"&quot;{GERMAN}&quot;",
        GERMAN.replace("ü", "&#252;"),
        GERMAN.replace("ü", "\\u00fc"),
        GERMAN.encode().decode("latin-1"),
        f"```\n{GERMAN}\n```",
        f"Translation: {GERMAN}",
        f"Here is the German translation:\n{GERMAN}",
        f"**Übersetzung:** {GERMAN}",
        f"German: {GERMAN}",
    ],
)
def test_artifact_warns(translation, source):
    assert evaluate_translation("medium-1", translation, source=source) == {"speech.clean-text"}


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
@pytest.mark.parametrize("text", [JAPANESE, "Straße", "Ärzte", "l\u2019eau", "мост", "γέφυρα"])
def test_mojibake_is_found_in_each_script(text, encoding):
    assert find_artifact(text.encode().decode(encoding, "ignore"), None)


@pytest.mark.parametrize(
    ("translation", "source_text"),
    [
        ("Er sagte: „Komm um 10:30 Uhr“.", "He said come at half past ten"),
        ("AT&T und R&D; 3 < 5 und 7 > 2", "AT&T and R&D"),
        ("«\xa0Il est arrivé\xa0», ÂGE, château", "He has arrived"),
        ("«IRMÃ», a irmã…” SÃO PAULO", "Sister"),
        ("Die Übersetzung lautet: gut.", "The translation reads good"),
        ("Die Übersetzung lautet: gut.", None),
    ],
)
def test_ordinary_text_is_not_an_artifact(translation, source_text):
    assert find_artifact(translation, source_text) is None


@pytest.mark.parametrize("clip", ["long-1", "long-2"])
@pytest.mark.parametrize("target", ["de", "ja"])
def test_translation_cut_in_half_warns(clip, target):
    reference = clips()[clip].translations[target]
    violated = evaluate_translation(clip, reference[: len(reference) // 2], target)
    assert violated == {"speech.plausible-translation"}


def test_terse_translation_with_every_key_word_is_not_truncated():
    terse = "Forscher entwickelten billige Energie aus Wind, die der Umwelt und Generationen nützt."
    assert evaluate_translation("long-1", terse) == set()


def test_words_lost_in_recognition_are_not_a_truncated_translation():
    source = clips()["long-1"].text.partition(" that")[0]
    translation = clips()["long-1"].translations["de"].partition(",")[0]
    violated = evaluate_translation("long-1", translation, source=source)
    assert "speech.plausible-translation" not in violated
