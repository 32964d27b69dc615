"""Spans whose end is the latest audio received, and the legal spans that resemble them."""

import pytest

from tests.support.fake_stream import FakeStream

RULE = "pts.end-follows-speech"
with_and_without_words = pytest.mark.parametrize("speech", [True, False])


def run_delayed_server(speech, delay_ms, *, flush, report_latest_audio, contiguous=False):
    """The first sentence arrives `delay_ms` into the second utterance."""
    call = FakeStream(speech=speech)
    first = call.send_clip("short-8")
    if flush:
        call.flush()
    second = call.annotate_clip("long-1")
    call.send_audio(delay_ms)
    end_ms = call.ms if report_latest_audio else first.end_ms
    call.receive_sentence(first, end_ms=end_ms)
    call.send_audio(10_200 - delay_ms)
    call.receive_sentence(
        second, start_ms=end_ms if contiguous else second.start_ms, end_ms=call.ms
    )
    return call.get_violated_rules()


@with_and_without_words
@pytest.mark.parametrize("flush", [True, False])
@pytest.mark.parametrize("delay_ms", [1000, 3300, 8000])
def test_end_at_latest_audio_warns_and_true_end_does_not(speech, flush, delay_ms):
    assert run_delayed_server(speech, delay_ms, flush=flush, report_latest_audio=True) == {RULE}
    assert run_delayed_server(speech, delay_ms, flush=flush, report_latest_audio=False) == set()


@with_and_without_words
def test_contiguous_spans_that_cross_a_flush_warn(speech):
    options = {"flush": True, "report_latest_audio": True, "contiguous": True}
    assert RULE in run_delayed_server(speech, 3300, **options)


@with_and_without_words
def test_span_may_include_silence_up_to_the_send_position(speech):
    call, start_ms = FakeStream(speech=speech), 0
    for clip in ("short-1", "short-2"):
        call.receive_sentence(
            call.send_clip(clip, pause_ms=3000), start_ms=start_ms, end_ms=call.ms
        )
        start_ms = call.ms
    assert call.get_violated_rules() == set()


@with_and_without_words
def test_span_may_be_rounded_into_the_next_utterance(speech):
    assert run_delayed_server(speech, 100, flush=True, report_latest_audio=True) == set()


@with_and_without_words
def test_one_sentence_may_cover_several_utterances(speech):
    call = FakeStream(speech=speech)
    first, second = call.send_clip("short-1"), call.send_clip("short-2")
    source, translation = f"{first.text} {second.text}", first.reference + second.reference
    call.receive_sentence(first, source=source, translation=translation, end_ms=call.ms)
    assert call.get_violated_rules() == set()


@with_and_without_words
def test_prompt_server_may_cut_inside_an_utterance(speech):
    call = FakeStream(speech=speech)
    first, second = call.send_clip("short-1"), call.annotate_clip("long-1")
    words = second.text.split()
    call.send_audio(3000)
    cut_ms = call.ms
    call.receive_sentence(first, source=" ".join([first.text, *words[:7]]), end_ms=cut_ms)
    call.send_audio(7200)
    call.receive_sentence(second, source=" ".join(words[7:]), start_ms=cut_ms)
    assert RULE not in call.get_violated_rules()


@with_and_without_words
@pytest.mark.parametrize("pause_ms", [300, 2300])
def test_late_sentences_with_false_ends_violate_no_other_rule(speech, pause_ms):
    call = FakeStream(speech=speech)
    utterances = []
    for clip in ("short-1", "short-2", "short-3", "short-4"):
        utterances.append(call.send_clip(clip, pause_ms))
        if len(utterances) > 1:
            call.receive_sentence(utterances[-2], end_ms=call.ms)
    call.receive_sentence(utterances[-1], end_ms=call.ms)
    assert call.get_violated_rules() == {RULE}
