"""One stream's metrics, against a fake server on a fake clock."""

import gc
import tracemalloc

import msgspec
import pytest

from harness.audio.cache import AudioDataset
from harness.core.trace import read_events, read_header
from harness.protocol.workload import StreamParameters
from harness.translate import messages
from harness.translate.load import compute_gaps_ms, count_erased_words
from tests.support.load_fakes import COMMIT, LAG, FakeCall, create_stage_state, get_dataset


def run_fake_stream(output_directory, respond=lambda index, sentence: 0.2, seconds=60, **profile):
    return FakeCall(
        create_stage_state(output_directory, **profile),
        StreamParameters("0-0", "seed", seconds),
        respond,
    ).run()


def get_violated_rules(result):
    return {rule.id: rule.outcome for rule in result.rules if rule.outcome in ("fail", "warn")}


@pytest.mark.parametrize("chunk_ms", [20, 100])
def test_latencies_count_from_the_capture_of_the_last_speech(tmp_path, chunk_ms):
    result = run_fake_stream(tmp_path, chunk_ms=chunk_ms)
    commit = result.metrics[COMMIT]
    # The flush follows 300 ms of pause, at the end of a chunk.
    assert 500 + chunk_ms / 4 < commit.p50 < commit.max < 500 + chunk_ms
    assert result.metrics["flush_latency_ms"].max == pytest.approx(200, abs=0.1)
    speech_s = result.rates["unanswered_speech"].denominator
    assert result.metrics[LAG].count == pytest.approx(speech_s * 10)
    assert result.metrics[LAG].p50 > commit.p50 + 500
    assert result.counts["located_by"]["words"] >= commit.count - 1
    assert result.rates["word_error_rate"].value == 0
    assert result.audio_seconds == pytest.approx(58, abs=2)
    assert get_violated_rules(result) == {}


def test_a_server_that_commits_rarely_shows_in_the_lag(tmp_path):
    result = run_fake_stream(tmp_path, flush_share=0.2, slos=(f"{LAG}.p95<=5000",))
    assert result.metrics[LAG].p95 > 10_000
    assert result.verdict == "fail"


def test_a_late_pts_cannot_shorten_the_latency(tmp_path):
    def extend_pts_into_pause(index, sentence):
        sentence.src_pts_end_ms += 300
        return 0.2

    assert (
        run_fake_stream(tmp_path, extend_pts_into_pause).metrics[COMMIT]
        == run_fake_stream(tmp_path).metrics[COMMIT]
    )


def test_a_note_states_when_metrics_depend_on_the_pts(tmp_path):
    def replace_source_text(index, sentence):
        sentence.source_text = "placeholder"
        return 0.2

    assert any(
        "the server's PTS located" in note
        for note in run_fake_stream(tmp_path, replace_source_text).notes
    )


def test_a_failed_translation_is_a_miss(tmp_path):
    def fail_two_translations(index, sentence):
        if index in (2, 5):
            sentence.translation_status, sentence.translated_text = "failed", ""
        return 0.2

    result = run_fake_stream(tmp_path, fail_two_translations)
    assert (result.metrics[COMMIT].missed, result.rates["failed_translations"].numerator) == (2, 2)
    assert result.counts["tiers"]["failed"] == 2


def test_speech_that_gets_no_sentence_is_a_miss_and_leaves_a_trace(tmp_path):
    result = run_fake_stream(tmp_path, lambda index, sentence: None if index == 4 else 0.2)
    assert result.metrics[COMMIT].missed == 1
    assert result.metrics[LAG].missed >= 15
    # Every other flush brought its sentence, so the cause is the general rule.
    (cause,) = result.causes
    assert (cause.rule, result.verdict) == ("audio.speech-gets-sentence", "fail")
    assert "flush.brings-sentence" in cause.not_exercised
    rule = next(rule for rule in result.rules if rule.id == cause.rule)
    trace = tmp_path / rule.violations[0].trace
    assert rule.violations[0].events
    assert not read_header(trace).is_complete
    assert read_events(trace, messages.MESSAGE_TYPES)


def test_overdue_speech_is_counted_once(tmp_path):
    baseline = run_fake_stream(tmp_path, seconds=90).metrics[COMMIT]
    late = run_fake_stream(tmp_path, lambda index, sentence: 40 if index == 4 else 0.2, 90).metrics[
        COMMIT
    ]
    assert (late.count, late.missed) == (baseline.count, 1)


def test_unanswered_spans_that_were_sent_only_once_give_no_verdict(tmp_path):
    manifest = msgspec.convert(
        msgspec.to_builtins(get_dataset().manifest), type(get_dataset().manifest)
    )
    for recording in manifest.recordings:
        recording.spans = [msgspec.structs.replace(recording.spans[0], text="", clip_name="")]
    audio = AudioDataset(manifest, get_dataset()._entry)

    def drop_every_other_sentence(index, sentence):
        return 0.2 if index % 2 else None

    result = FakeCall(
        create_stage_state(tmp_path),
        StreamParameters("0-0", "seed", 60),
        drop_every_other_sentence,
        audio,
    ).run()
    assert (result.metrics[COMMIT].missed, get_violated_rules(result)) == (0, {})
    (slo,) = (slo for slo in result.slos if slo.metric == "unanswered_speech")
    assert (slo.outcome, "music or lost speech" in slo.reason) == ("none", True)
    assert result.verdict == "none"


def test_streams_that_start_in_the_warm_up_report_their_start_metrics(tmp_path):
    call = FakeCall(create_stage_state(tmp_path, warmup_s=20), StreamParameters("0-0", "seed", 40))
    call.recorder.record_connection(0.01, "backend:1")
    result = call.run()
    assert (result.metrics["connect_ms"].max, result.metrics["first_text_ms"].count) == (10, 1)


def test_a_late_fragment_is_not_matched_to_a_dropped_utterance(tmp_path):
    def drop_and_add_fragment(index, sentence):
        if index == 4:
            pause_ms = sentence.src_pts_end_ms + 100
            fragment = {"src_pts_start_ms": pause_ms, "src_pts_end_ms": pause_ms + 50}
            call.schedule_reply(call.now + 1, sentence={"translated_text": "訳", **fragment})
        return None if index == 1 else 0.2

    call = FakeCall(
        create_stage_state(tmp_path), StreamParameters("0-0", "seed", 60), drop_and_add_fragment
    )
    commit = call.run().metrics[COMMIT]
    assert (commit.missed, commit.max < 600) == (1, True)


def test_word_timings_locate_a_sentence_that_ends_inside_an_utterance(tmp_path):
    def split_with_late_pts(index, sentence):
        *first_words, penultimate, last = ["", *sentence.source_text.split()]
        if len(first_words) > 3:
            first_part = type(sentence)(source_text=" ".join(first_words), translated_text="前")
            first_part.src_pts_start_ms = sentence.src_pts_start_ms
            first_part.src_pts_end_ms = sentence.src_pts_end_ms
            call.schedule_reply(call.now + 0.2, sentence=first_part)
            sentence.source_text = f"{penultimate} {last}"
        return 0.2

    call = FakeCall(
        create_stage_state(tmp_path), StreamParameters("0-0", "seed", 60), split_with_late_pts
    )
    result = call.run()
    assert result.metrics[COMMIT].p95 > 1000
    assert result.counts["located_by"].get("pts", 0) <= 1


def test_pending_speech_of_a_failed_stream_counts_as_misses(tmp_path):
    call = FakeCall(
        create_stage_state(tmp_path),
        StreamParameters("0-0", "seed", 60),
        lambda index, sentence: 15,
    )
    call.schedule(14, lambda: call.executor.on_close(call.now, "INTERNAL", "", "server"))
    result = call.run()
    assert result.metrics[COMMIT].missed == result.metrics[COMMIT].count >= 2
    assert (result.streams.failed, result.rates["streams_within_slo"].value) == (1, 0)


def test_a_cancel_does_not_hide_a_slow_server(tmp_path):
    parameters = StreamParameters("0-0", "seed", 19, cancels=True)
    result = FakeCall(create_stage_state(tmp_path), parameters, lambda index, sentence: 30).run()
    assert result.streams.cancelled == 1
    assert result.metrics[COMMIT].p50 > 3000


def test_a_reconnect_replays_with_the_same_pts_at_once(tmp_path):
    first = FakeCall(create_stage_state(tmp_path), StreamParameters("0-0", "seed", 9, cancels=True))
    reconnect = FakeCall(
        create_stage_state(tmp_path), StreamParameters("0-1", "seed", 9, resumes_ms=9000)
    )
    first.run()
    result = reconnect.run()
    cut_at_ms = max(request.audio_chunk.pts_end_ms for _, request in first.requests)
    burst = [r.audio_chunk.pts_end_ms for at, r in reconnect.requests if at == 0]
    assert len(burst) >= 20
    assert max(burst) == pytest.approx(cut_at_ms, abs=100)
    rules = {rule.id: rule.outcome for rule in result.rules}
    assert rules["lifecycle.replay-is-translated"] == "pass"


def test_growing_lag_has_a_slope(tmp_path):
    call = FakeCall(
        create_stage_state(tmp_path),
        StreamParameters("0-0", "seed", 120),
        lambda *_: call.now / 100,
    )
    assert call.run().metrics["lag_slope_ms_per_min"].p50 == pytest.approx(600, rel=0.1)


def test_live_updates_give_first_text_gaps_and_erasure(tmp_path):
    call = FakeCall(create_stage_state(tmp_path), StreamParameters("0-0", "seed", 30))
    for tick in range(6, 140):
        text = "one two three" if tick < 50 else "one too"
        call.schedule_reply(tick * 0.2, live={"buffer_transcription": text})
    result = call.run()
    assert 0 <= result.metrics["first_text_ms"].max <= 1100
    assert result.metrics["live_gap_ms"].p50 == pytest.approx(200, abs=1)
    assert result.rates["erasure"].numerator == 2


def test_gaps_and_erasure():
    assert compute_gaps_ms([0, 5, 5.25, 5.5, 9], 5, 5.5) == [250, 250]
    assert compute_gaps_ms([5, 5.25], 5, 8) == [250, 2750]
    assert count_erased_words("The cat sat", "the cat, sat down") == 0
    assert count_erased_words("the cat sat on", "the cap sat on") == 3


def test_a_closed_stream_leaves_no_cycle(tmp_path):
    run_fake_stream(tmp_path)
    gc.collect()
    gc.disable()
    try:
        call = FakeCall(create_stage_state(tmp_path), StreamParameters("0-0", "seed", 20))
        call.run()
        state_type = type(call.executor.call_spec.state)
        del call.executor, call.evaluator
        assert not [item for item in gc.get_objects() if type(item) is state_type]
    finally:
        gc.enable()


def test_the_memory_of_a_long_stream_is_bounded(tmp_path):
    call, sizes = FakeCall(create_stage_state(tmp_path), StreamParameters("0-0", "seed", 3100)), []

    def measure_memory():
        call.requests.clear()
        call.buffer.take_report()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])

    run_fake_stream(tmp_path, seconds=240)  # fills the caches that all streams share
    call.schedule(1000, measure_memory)  # by then it has counts for every clip
    call.schedule(3000, measure_memory)
    tracemalloc.start()
    try:
        call.run()
    finally:
        tracemalloc.stop()
    assert sizes[1] < min(sizes[0] * 1.2, 60_000)


def test_a_trace_holds_only_one_large_sentence(tmp_path):
    def enlarge_sentence(index, sentence):
        sentence.emotion_instruction = "x" * 200_000
        return 0.2

    call = FakeCall(
        create_stage_state(tmp_path), StreamParameters("0-0", "seed", 60), enlarge_sentence
    )
    call.schedule(59, call.evaluator.save_trace)
    (trace,) = call.run().trace_paths
    assert 200_000 < (tmp_path / trace).stat().st_size < 400_000
