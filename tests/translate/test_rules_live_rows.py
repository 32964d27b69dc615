"""Live rows: draining at a commit, times, size and translations."""

import math

import pytest

from harness.core.events import Closed, Received
from harness.core.rules import StreamViolation
from harness.translate.codec import (
    SAMPLED_DETAILS_INTERVAL,
    MessageFactory,
    TranslateCodec,
    TranslateFieldMapping,
    load_reference_schema,
)
from harness.translate.options import Options
from hibiki_assets.fixtures import clips
from tests.support.fake_stream import FakeStream
from tests.support.server import pb

DRAINS = "live.commit-drains-row"
STAYS_PENDING = "live.commit-leaves-flight"
COMMITTED = clips()["short-1"].text
MESSAGE_FACTORY = MessageFactory(TranslateFieldMapping(load_reference_schema()), Options())


def run_speech_after_commit(get_rows):
    """Send 10 s of speech after a commit. `get_rows(elapsed_s, pending_text)` is the snapshot."""
    call = FakeStream()
    first = call.send_clip("short-1")
    call.receive_live(COMMITTED)
    call.receive_sentence(first)
    second = call.annotate_clip("long-1")
    words = second.text.split()
    for tick in range(1, 51):
        call.send_audio(200)
        call.receive_live(*get_rows(tick / 5, " ".join(words[: 1 + tick * len(words) // 52])))
    call.receive_sentence(second)
    return call.get_violated_rules()


@pytest.mark.parametrize(
    ("stale_s", "expected"),
    [(1, set()), (3, {STAYS_PENDING}), (7, {STAYS_PENDING, DRAINS})],
)
def test_duplicate_in_trailing_row_warns_and_then_fails(stale_s, expected):
    def get_rows(elapsed_s, pending_text):
        return COMMITTED, f"{COMMITTED} {pending_text}" if elapsed_s < stale_s else pending_text

    assert run_speech_after_commit(get_rows) == expected


@pytest.mark.parametrize(("stale_s", "expected"), [(1, set()), (7, {DRAINS}), (99, {DRAINS})])
def test_trailing_row_that_grows_after_committed_text_fails(stale_s, expected):
    def get_rows(elapsed_s, pending_text):
        is_stale = elapsed_s < stale_s
        return [f"{COMMITTED} {pending_text}"] if is_stale else [COMMITTED, pending_text]

    assert run_speech_after_commit(get_rows) == expected


@pytest.mark.parametrize("stale_field", ["row", "buffer"])
def test_stale_text_in_unchanged_updates_is_found(stale_field):
    call = FakeStream()
    utterance = call.send_clip("short-1")
    call.receive_live(COMMITTED)
    call.receive_sentence(utterance)
    if stale_field == "row":
        call.receive_live(COMMITTED, COMMITTED)
    else:
        call.receive_live(COMMITTED, buffer=COMMITTED)
    for _ in range(35):
        call.send_audio(200)
        call.receive_repeated_live()
    call.receive_live(COMMITTED)
    assert call.get_violated_rules() == {STAYS_PENDING, *[DRAINS] * (stale_field == "row")}


def test_committed_row_may_absorb_later_sentences_before_they_arrive():
    call, row = FakeStream(), ""
    for clip in ("short-1", "medium-1", "medium-2", "medium-3"):
        utterance = call.send_clip(clip)
        row = f"{row} {utterance.text}".strip()
        for _ in range(10):
            call.send_audio(200)
            call.receive_live(row)
        call.receive_sentence(utterance)
    assert DRAINS not in call.get_violated_rules()


@pytest.mark.parametrize("pause_s", [0, 600])
def test_repeated_utterance_may_have_two_rows(pause_s):
    call = FakeStream()
    for row_count in (1, 2):
        call.receive_sentence(call.send_clip("short-1"))
        for _ in range(30):
            call.send_audio(200)
            call.receive_live(*[COMMITTED] * row_count)
        call.wait(pause_s)
    assert DRAINS not in call.get_violated_rules()


def encode_snapshot(rows):
    return pb.TranslateStreamResponse(live={"lines": rows}).SerializeToString()


def evaluate_snapshot(rows, **stream_options):
    call = FakeStream(**stream_options)
    utterance = call.send_clip("short-1")
    live = TranslateCodec(MESSAGE_FACTORY, validate_wire_types=True).decode(encode_snapshot(rows))
    call.stream.observe(Received(call.now, live))
    call.receive_sentence(utterance)
    return call.get_violated_rules()


@pytest.mark.parametrize(
    ("start", "end", "is_valid"),
    [
        (0, 0, True),
        (0.5, 1.7, True),
        (0.5, 0, True),
        (1.8e12, 1.8e12, True),
        (math.nan, 1, False),
        (0, math.nan, False),
        (0, math.inf, False),
        (-2, 1, False),
        (2, 1, False),
    ],
)
def test_row_times(start, end, is_valid):
    violated = evaluate_snapshot([{"text": COMMITTED, "start": start, "end": end}])
    assert violated == (set() if is_valid else {"live.valid-times"})


@pytest.mark.parametrize("speech", [True, False])
@pytest.mark.parametrize("texts", [["Invented."] * 20_000, [""] * 20_000, ["word " * 5000]])
def test_snapshot_larger_than_its_audio_warns(texts, speech):
    rows = [{"text": text} for text in texts]
    assert "live.plausible-size" in evaluate_snapshot(rows, speech=speech)


def test_invented_row_in_first_snapshot_warns():
    rows = [{"text": "Subtitles by volunteers."}, {"text": COMMITTED}]
    assert evaluate_snapshot(rows) == {"live.rows-agree"}


def test_row_translations_are_scanned_for_artifacts_and_other_streams_text():
    assert evaluate_snapshot([{"text": COMMITTED, "translation": "&quot;庭"}]) == {
        "speech.clean-text"
    }
    row = {"text": COMMITTED, "translation": clips()["short-15"].translations["ja"]}
    assert evaluate_snapshot([row], peer=["short-15"]) == {"lifecycle.streams-are-isolated"}


def test_load_codec_samples_row_times():
    call, codec = FakeStream(), TranslateCodec(MESSAGE_FACTORY, validate_wire_types=False)
    violations = call.stream.collect_events(StreamViolation)
    for index in range(2 * SAMPLED_DETAILS_INTERVAL):
        payload = encode_snapshot([{"text": "a" * (index + 1), "start": math.nan}])
        call.stream.observe(Received(call.now, codec.decode(payload)))
    assert [violation.rule for violation in violations] == ["live.valid-times"] * 2


@pytest.mark.parametrize("tick_count", [0, 30])
def test_server_without_trailing_row_gives_evidence_and_passes(tick_count):
    call = FakeStream()
    call.receive_sentence(call.send_clip("short-1"))
    call.receive_live(COMMITTED)
    for _ in range(tick_count):
        call.send_audio(200)
        call.receive_repeated_live()
    call.send_audio(5000)
    call.stream.observe(Closed(call.now, "CANCELLED", "", "client"))
    evaluation = call.evaluator.finish()
    assert DRAINS in evaluation.evidence
    assert not evaluation.violations
