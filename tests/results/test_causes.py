"""Streams on a fake clock, evaluated together as in a run, must name the right root cause."""

import msgspec
import pytest

from harness.core.evaluation import EvaluationTotals
from harness.core.events import Closed
from harness.results.causes import group_by_cause
from harness.results.common import SkipCause
from harness.results.rule_outcomes import KnownFailure, OutcomePolicy, build_rule_results
from harness.translate.rules import RULES
from tests.support.fake_stream import FakeStream

MISSING, DIARIZATION = "audio.speech-gets-sentence", "config.diarization"
SIZE_LIMIT, CLOSES_OK = "lifecycle.no-size-limit", "end.closes-ok"
HALF_CLOSE = "end.needs-no-half-close"
SPEECH_RULES = {rule.id: SkipCause.SKIP for rule in RULES if rule.get_group() == "speech"}


def evaluate_streams(*stream_totals, **policy):
    """The totals are serialised, as a load worker's are."""
    totals = EvaluationTotals()
    for added in stream_totals:
        totals.merge(msgspec.msgpack.decode(msgspec.msgpack.encode(added), type=EvaluationTotals))
    results = build_rule_results(RULES, totals, OutcomePolicy(skipped_rules=SPEECH_RULES, **policy))
    return {result.id: result for result in results}, group_by_cause(results)


def get_root_ids(causes):
    return [cause.rule for cause in causes]


def run_stream(*, lost=(), flush=False, **options):
    call = FakeStream(speech=False, **options)
    for index, clip in enumerate(("short-1", "short-2", "short-3")):
        utterance = call.send_clip(clip)
        if flush:
            call.flush()
        if index not in lost:
            call.receive_sentence(utterance)
        call.wait(11)
    return call.close()


def run_stream_with_previous_pts(first_span, text, **options):
    call, span = FakeStream(speech=False, **options), first_span
    for clip in ("short-1", "short-2", "short-3"):
        utterance = call.send_clip(clip)
        call.flush()
        start_ms, end_ms = span or (utterance.start_ms, utterance.end_ms)
        call.receive_sentence(utterance, start_ms=start_ms, end_ms=end_ms, source=text or clip)
        span = utterance.start_ms, utterance.end_ms
        call.wait(11)
    return call.close()


def run_stream_until_reset(audio_ms, *, opened_after_s=0, flush=True):
    call = FakeStream()
    call.wait(opened_after_s)
    call.receive_sentence(call.send_clip("short-1"))
    if flush:
        call.flush()
    call.send_audio(audio_ms - call.ms)
    return call.close(Closed(call.now, "INTERNAL", "RST_STREAM", "connection"))


def run_stream_with_late_close(close_after_s, sentence_after_s=0.1, *, flush=False):
    call = FakeStream()
    utterance = call.send_clip("short-1")
    call.end(flush)
    ended_at = call.now
    call.wait(sentence_after_s)
    call.receive_sentence(utterance)
    call.now = ended_at + 15.001
    call.half_close()
    return call.close(Closed(ended_at + close_after_s, "OK", "", "server"))


@pytest.mark.parametrize("text", ["placeholder", None])
@pytest.mark.parametrize("first_span", [None, (0, 0)])
def test_pts_of_the_previous_sentence_is_the_only_cause_without_words(first_span, text):
    rules, causes = evaluate_streams(
        run_stream_with_previous_pts(first_span, text),
        run_stream_with_previous_pts(first_span, text, diarization=True),
    )
    assert get_root_ids(causes) == ["pts.overlaps-speech"]
    assert MISSING in causes[0].consequences
    assert {DIARIZATION, "flush.brings-sentence"} <= set(causes[0].not_exercised)
    assert rules[DIARIZATION].outcome == "not-exercised"
    assert "pts.overlaps-speech" in rules[DIARIZATION].reason


def test_a_feature_is_not_blamed_if_streams_without_it_also_fail():
    rules, causes = evaluate_streams(
        run_stream(lost=[1]),
        run_stream(lost=[1], diarization=True),
        run_stream(lost=[1], flush=True),
    )
    assert get_root_ids(causes) == [MISSING]
    assert [rule.id for rule in rules.values() if rule.outcome == "fail"] == [MISSING]
    assert rules[DIARIZATION].outcome == "not-exercised"


def test_a_feature_is_the_cause_if_streams_without_it_work():
    rules, causes = evaluate_streams(
        run_stream(flush=True),
        run_stream(lost=[0, 1, 2], diarization=True),
        run_stream(lost=[0, 1, 2], diarization=True, flush=True),
    )
    assert get_root_ids(causes) == [DIARIZATION]
    assert causes[0].consequences == [MISSING]
    assert rules["flush.brings-sentence"].outcome == "not-exercised"


def test_a_feature_that_loses_part_of_an_utterance_is_the_cause():
    call = FakeStream(speech=False, diarization=True)
    call.receive_sentence(call.send_clip("long-1"), end_ms=5000)
    _, causes = evaluate_streams(run_stream(), call.close())
    assert get_root_ids(causes) == [DIARIZATION]


def test_a_feature_that_usually_works_is_not_blamed_for_one_stream():
    working = [run_stream(diarization=True) for _ in range(4)]
    rules, causes = evaluate_streams(*working, run_stream(lost=[0], diarization=True))
    assert get_root_ids(causes) == [MISSING]
    assert rules[DIARIZATION].outcome == "not-exercised"


def test_one_failure_beside_one_pass_does_not_name_the_feature_first():
    streams = run_stream(diarization=True), run_stream(lost=[0], diarization=True)
    rules, causes = evaluate_streams(*streams)
    assert get_root_ids(causes) == [MISSING]
    assert rules[DIARIZATION].outcome == "fail"


def test_end_is_the_cause_only_if_it_loses_the_last_sentence_alone():
    assert get_root_ids(evaluate_streams(run_stream(lost=[2]))[1]) == ["end.emits-pending"]
    assert get_root_ids(evaluate_streams(run_stream(lost=[0, 2]))[1]) == [MISSING]


def test_a_known_failure_does_not_hide_a_new_one():
    known = [KnownFailure(rule=id_, reason="old") for id_ in (MISSING, "end.emits-pending")]
    streams = run_stream(lost=[1]), run_stream(lost=[1], diarization=True)
    rules, _ = evaluate_streams(*streams, known_failures=tuple(known))
    assert rules[DIARIZATION].outcome == "fail"


def test_independent_faults_are_separate_causes():
    _, causes = evaluate_streams(run_stream_with_late_close(30), run_stream(lost=[1]))
    assert get_root_ids(causes) == [MISSING, CLOSES_OK]


@pytest.mark.parametrize(
    "resets",
    [
        [(16_400, 0)],
        [(16_400, 0), (16_300, 0)],
        [(160_000, 0), (160_300, 5), (159_900, 9)],
    ],
)
def test_resets_at_one_byte_count_are_a_size_limit_and_not_a_flush_fault(resets):
    rules, causes = evaluate_streams(
        *(run_stream_until_reset(ms, opened_after_s=delay_s) for ms, delay_s in resets)
    )
    assert get_root_ids(causes) == [SIZE_LIMIT]
    assert "every reset came at the same byte count" in causes[0].observed
    assert rules["flush.stream-stays-open"].outcome == "not-exercised"


@pytest.mark.parametrize(
    "resets",
    [
        [(16_400, 0), (30_000, 0)],
        [(60_000, 0), (60_000, 0)],  # simultaneous, as in a crash
        [(2_500, 0), (2_500, 10)],  # directly after the first flush
    ],
)
def test_other_resets_fail_without_a_size_limit(resets):
    rules, causes = evaluate_streams(
        *(run_stream_until_reset(ms, opened_after_s=delay_s) for ms, delay_s in resets)
    )
    assert get_root_ids(causes) == ["flush.stream-stays-open"]
    assert rules[SIZE_LIMIT].outcome != "pass"


@pytest.mark.parametrize(("close_after_s", "sentence_after_s"), [(16, 0.1), (15.1, 14), (25, 0.1)])
def test_a_close_from_a_backlog_is_late(close_after_s, sentence_after_s):
    late = run_stream_with_late_close(close_after_s, sentence_after_s)
    rules, causes = evaluate_streams(run_stream(), late)
    assert get_root_ids(causes) == [CLOSES_OK]
    observed = rules[CLOSES_OK].violations[-1].observed
    assert f"{close_after_s:.2f} s after end" in observed
    assert "--jobs" in observed


def test_a_server_that_waits_for_the_half_close_is_not_late():
    at_once = evaluate_streams(run_stream(), run_stream_with_late_close(15.01))
    always = evaluate_streams(run_stream_with_late_close(16), run_stream_with_late_close(16))
    assert get_root_ids(at_once[1]) == get_root_ids(always[1]) == [HALF_CLOSE]


def test_flush_with_end_is_the_cause_only_if_end_alone_closes_in_time():
    with_flush = run_stream_with_late_close(15.01, flush=True)
    assert get_root_ids(evaluate_streams(run_stream(), with_flush)[1]) == ["end.with-flush"]
    without_flush = run_stream_with_late_close(15.01)
    assert get_root_ids(evaluate_streams(without_flush, with_flush)[1]) == [HALF_CLOSE]


@pytest.mark.parametrize("has_later_flush", [False, True])
def test_a_sentence_past_its_bound_is_reported_with_its_latency(has_later_flush):
    call = FakeStream()
    utterance = call.send_clip("short-1")
    call.flush()
    call.wait(10.1)
    if has_later_flush:
        call.flush()
    call.wait(0.24)
    call.receive_sentence(utterance)
    _, causes = evaluate_streams(call.close())
    assert get_root_ids(causes) == ["flush.brings-sentence"]
    assert causes[0].observed == "it arrived 10.35 s after the flush"


def test_explains_names_only_rules_groups_and_symptoms():
    symptoms = {"missing-output", "late-output", "late-close", "unexpected-close"}
    names = symptoms | {rule.id for rule in RULES} | {rule.get_group() for rule in RULES}
    assert {name for rule in RULES for name in rule.explains} <= names
