"""Which speech a sentence stands for, when its span is at or beyond the edge of an utterance."""

import pytest

from tests.support.fake_stream import FakeStream


def evaluate_last_word(offset_ms, source, *, speech):
    call = FakeStream(speech=speech)
    utterance = call.send_clip("short-1", pause_ms=1000)
    call.receive_sentence(
        utterance, source="The children play in the", end_ms=utterance.end_ms - 300
    )
    call.flush()
    start_ms = utterance.end_ms + offset_ms
    call.receive_sentence(
        utterance, source=source, translation="庭", start_ms=start_ms, end_ms=start_ms + 200
    )
    return call.get_violated_rules()


@pytest.mark.parametrize("speech", [True, False])
@pytest.mark.parametrize("offset_ms", [0, 20, 80])
def test_a_last_word_just_after_the_speech_is_legal(offset_ms, speech):
    assert evaluate_last_word(offset_ms, "garden.", speech=speech) == set()


@pytest.mark.parametrize(("offset_ms", "source"), [(50, "Thank you."), (700, "garden.")])
def test_other_text_after_the_speech_is_invented(offset_ms, source):
    assert "audio.no-speech-no-sentence" in evaluate_last_word(offset_ms, source, speech=True)


@pytest.mark.parametrize(
    ("spans", "is_lost"),
    [
        ([(0, 5000)], True),
        ([(3000, 9700)], True),
        ([(0, 3000), (5000, 9700)], True),
        ([(5000, 9700), (0, 4500)], False),
        ([(700, 9000)], False),
    ],
)
def test_without_words_speech_outside_every_span_has_no_sentence(spans, is_lost):
    call = FakeStream(speech=False)
    utterance = call.send_clip("long-1")
    for start_ms, end_ms in spans:
        call.receive_sentence(utterance, start_ms=start_ms, end_ms=end_ms)
    assert ("audio.speech-gets-sentence" in call.get_violated_rules()) == is_lost


@pytest.mark.parametrize("timestamp_mode", ["zero", "legacy"])
@pytest.mark.parametrize(
    ("clip", "arrivals_ms", "is_lost"),
    [
        ("short-2", [300], True),
        ("short-2", [300, 2000], False),
        ("short-2", [2000], False),  # one sentence for both utterances
        ("long-1", [300, 6000], True),
        ("long-1", [6000, 10_000], False),
    ],
)
def test_without_words_or_pts_speech_after_the_last_sentence_has_none(
    timestamp_mode, clip, arrivals_ms, is_lost
):
    call = FakeStream(speech=False, timestamp_mode=timestamp_mode)
    call.send_clip("short-1")
    utterance, origin_ms = call.annotate_clip(clip), call.ms
    for arrival_ms in arrivals_ms:
        call.send_audio(origin_ms + arrival_ms - call.ms)
        call.receive_sentence(utterance, start_ms=0, end_ms=0)
    call.send_audio(utterance.end_ms + 300 - call.ms)
    assert ("audio.speech-gets-sentence" in call.get_violated_rules()) == is_lost
