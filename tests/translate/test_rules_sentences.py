import pytest

from harness.core.events import Closed
from hibiki_assets.fixtures import clips
from tests.support.fake_stream import FakeStream

ISOLATED = "lifecycle.streams-are-isolated"
PEER_CLIP = clips()["short-15"]


def evaluate_two_utterances(first, second, *, pause_s=0.0, source=None):
    call = FakeStream()
    utterance = call.send_clip(first)
    call.flush()
    call.receive_sentence(utterance)
    call.wait(pause_s)
    utterance = call.send_clip(second)
    call.flush()
    call.receive_sentence(utterance, source=source or utterance.text)
    return call.get_violated_rules()


def test_sentence_that_starts_with_the_previous_one_is_a_repeat():
    both = f"{clips()['short-1'].text} {clips()['short-2'].text}"
    assert "flush.no-repeat" in evaluate_two_utterances("short-1", "short-2", source=both)


@pytest.mark.parametrize("pause_s", [0, 600])
def test_words_that_were_spoken_again_are_not_a_repeat(pause_s):
    longer = f"{clips()['short-1'].text} Yes."
    assert evaluate_two_utterances("short-1", "short-1", pause_s=pause_s, source=longer) == set()


def test_word_repeated_across_a_sentence_boundary_is_detected():
    source = f"garden. {clips()['short-2'].text}"
    assert evaluate_two_utterances("short-1", "short-2", source=source) == {"speech.no-loops"}


@pytest.mark.parametrize("pause_s", [0, 600])
def test_word_that_was_spoken_twice_is_not_a_loop(pause_s):
    assert evaluate_two_utterances("word-1", "word-1", pause_s=pause_s) == set()


@pytest.mark.parametrize("target", ["ja", "de"])
def test_peer_translation_is_a_leak_even_with_correct_source_text(target):
    call = FakeStream(peer=[PEER_CLIP.name], target=target)
    call.receive_sentence(call.send_clip("short-13"), translation=PEER_CLIP.translations[target])
    assert ISOLATED in call.get_violated_rules()


@pytest.mark.parametrize("text", [PEER_CLIP.text, PEER_CLIP.translations["ja"][:8]])
def test_peer_words_are_a_leak_in_a_partial_and_in_the_buffer(text):
    for preview in (
        lambda call: call.receive_partial(text),
        lambda call: call.receive_live(buffer=text),
    ):
        preview(call := FakeStream(peer=[PEER_CLIP.name]))
        assert call.get_violated_rules() == {ISOLATED}


@pytest.mark.parametrize("target", ["ja", "de"])
def test_no_correct_translation_is_attributed_to_another_clip(target):
    for name in clips():
        call = FakeStream(peer=clips().keys() - {name}, target=target)
        call.receive_sentence(call.send_clip(name))
        assert call.get_violated_rules() == set(), name


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ("SERVER: Received message larger than max (64012 vs. 60000)", {"audio.paced-chunks"}),
        ("gRPC message exceeds maximum size 60000: 64012", {"audio.paced-chunks"}),
        ("too many streams", set()),
    ],
)
def test_message_size_error_is_not_a_capacity_rejection(details, expected):
    call = FakeStream()
    call.send_audio(100)
    closed = Closed(call.now, "RESOURCE_EXHAUSTED", details, "server")
    assert call.get_violated_rules(closed) == expected


def test_one_slow_flush_of_two_is_not_a_violation():
    def evaluate_flushes(*seconds):
        call = FakeStream()
        for latency_s in seconds:
            utterance = call.send_clip("short-9")
            call.flush()
            call.wait(latency_s)
            call.receive_sentence(utterance)
        utterance = call.send_clip("short-9", pause_ms=1000)
        call.receive_sentence(utterance)
        call.send_audio(2500)
        return call.get_violated_rules()

    assert evaluate_flushes(3, 0.2) == set()
    assert evaluate_flushes(3, 3) == {"flush.is-quicker"}


def test_translated_fragments_may_be_longer_than_the_complete_translation():
    wordy = "「その」という定冠詞で始まる言葉ですが、"

    def evaluate_fragments(*parts):
        call = FakeStream()
        utterance = call.send_clip("short-1")
        for source, translation in parts:
            call.receive_sentence(utterance, source=source, translation=translation)
        return call.get_violated_rules()

    reference = clips()["short-1"].translations["ja"]
    assert evaluate_fragments(("The", wordy), ("children play in the garden.", reference)) == set()
    assert evaluate_fragments((clips()["short-1"].text, wordy + reference)) == {
        "speech.plausible-translation"
    }


@pytest.mark.parametrize(("pause_ms", "violation_count"), [(0, 0), (500, 2)])
def test_edges_must_be_exact_only_beside_a_pause(pause_ms, violation_count):
    call = FakeStream()
    first = call.annotate_clip("short-1")
    call.ms = first.end_ms + pause_ms
    second = call.annotate_clip("short-2")
    call.ms = 0
    call.send_audio(second.end_ms + 300)
    call.receive_sentence(first, end_ms=first.end_ms + 230)
    call.receive_sentence(second, start_ms=second.start_ms + 230)
    assert call.close().rules["pts.edges-exact"].violations == violation_count
