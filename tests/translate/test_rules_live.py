import pytest

from tests.support.fake_stream import FakeStream

GROWS = "live.text-only-grows"
SENTENCE = "The children play in the garden."


def evaluate_snapshots(before, after=()):
    """Evaluate one utterance with the snapshots `before` and `after` its sentence."""
    call = FakeStream()
    utterance = call.send_clip("short-1")
    call.flush()
    for rows in before:
        call.receive_live(*rows)
    call.receive_sentence(utterance)
    for rows in after:
        call.receive_live(*rows)
    return call.get_violated_rules()


def test_trailing_row_that_grows_and_is_committed_passes():
    assert (
        evaluate_snapshots([["The children"], ["The children play"], [SENTENCE]], [[SENTENCE]])
        == set()
    )


def test_text_that_disappears_and_returns_fails_despite_a_later_commit():
    snapshots = [["The children"], [], ["The children play"], ["The children play in"], [SENTENCE]]
    assert evaluate_snapshots(snapshots) == {GROWS}


def test_row_may_be_removed_before_its_sentence_and_return_committed():
    assert evaluate_snapshots([["The children"], ["The children play in"], [], [SENTENCE]]) == set()


def test_a_committed_row_may_then_grow_with_the_next_sentence():
    call = FakeStream()
    first, second = call.send_clip("short-1"), call.send_clip("short-2")
    for rows in (["The children play"], [], [SENTENCE], [f"{SENTENCE} The doctor"]):
        call.receive_live(*rows)
    call.receive_sentence(first)
    call.receive_sentence(second)
    assert call.get_violated_rules() == set()


def test_committed_words_may_briefly_stay_in_the_trailing_row():
    assert (
        evaluate_snapshots(
            [[SENTENCE]], [[SENTENCE, SENTENCE], [SENTENCE, f"{SENTENCE} The"], [SENTENCE, "The"]]
        )
        == set()
    )


def test_stale_copies_may_appear_and_disappear_while_later_words_are_pending():
    call, second = FakeStream(), "The doctor opened the window."
    utterance = call.send_clip("short-1"), call.send_clip("short-2")
    call.receive_live(f"{SENTENCE} {second} My")
    call.receive_sentence(utterance[0])
    call.receive_live(SENTENCE, f"{SENTENCE} {second} My")
    call.receive_sentence(utterance[1])
    call.receive_live(SENTENCE, second, f"{second} My")
    call.receive_live(SENTENCE, second, "My")
    assert call.get_violated_rules() == set()


def test_one_stale_copy_may_replace_another():
    rest = "children play in the garden."
    assert GROWS not in evaluate_snapshots(
        [["The"], ["The", SENTENCE], ["The", rest, rest]], [["The", rest]]
    )


def test_stale_copy_does_not_permit_another_removal():
    assert evaluate_snapshots(
        [[SENTENCE]], [[SENTENCE, f"{SENTENCE} The doctor"], [SENTENCE, "The"]]
    ) == {GROWS}


def evaluate_one_update_per_second(repeats):
    call = FakeStream()
    utterance = call.send_clip("long-1")
    words = utterance.text.split()
    for second in range(1, 11):
        call.receive_live(" ".join(words[: 2 * second]))
    call.receive_sentence(utterance)
    for _ in range(repeats):
        call.receive_repeated_live()
    return call.get_violated_rules()


def test_one_update_per_second_is_too_slow_only_for_a_periodic_server():
    assert evaluate_one_update_per_second(repeats=3) == {"live.rate"}
    assert evaluate_one_update_per_second(repeats=1) == set()


@pytest.mark.parametrize("token", ["<|notimestamps|>", "[BLANK_AUDIO]", "\u2581", "\ufffd"])
def test_decoder_token_in_the_buffer_is_detected_before_the_first_row(token):
    call = FakeStream()
    call.receive_live(buffer=token)
    assert call.get_violated_rules() == {"speech.clean-text"}
