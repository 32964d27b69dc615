"""The pipeline in process, on a fake clock."""

import asyncio
import gc
import itertools
import sys

import pytest
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

from hibiki_assets.fixtures import clips
from reference_server.engines.simulated.tiers import SimulatedTier
from reference_server.errors import RpcStatusError
from reference_server.limits import MAX_UNSENT_SENTENCES
from reference_server.pipeline.live import MAX_ROWS
from reference_server.translator import Translation
from tests.support.server import END, FLUSH, make_audio, make_chunks, make_control, make_speech
from tests.support.server_fakes import (
    FailingRecogniser,
    FakeTier,
    get_loop_time,
    get_payloads,
    open_stream,
    run_on_fake_clock,
    run_stream,
)

SHORT = clips()["short-1"]


def get_sentence_times(responses):
    return [time for time, response in responses if response.HasField("sentence")]


def test_pause_commits_after_600_ms_and_flush_immediately():
    speech_s = SHORT.duration_ms / 1000
    (paused,) = get_sentence_times(run_stream([*make_speech("short-1", 2000), END]))
    (flushed,) = get_sentence_times(
        run_stream([*make_speech("short-1", 300), FLUSH, 5, FLUSH, END])
    )
    assert 0.7 <= paused - speech_s <= 0.81  # includes the tier's 0.1 s
    assert flushed - speech_s == pytest.approx(0.4, abs=0.002)


def test_control_with_no_flag_is_neither_flush_nor_end():
    (time,) = get_sentence_times(run_stream([*make_speech("short-1"), make_control(), 5, END]))
    assert time > 5


def test_half_close_drops_only_unflushed_speech():
    requests = [*make_speech("short-1"), FLUSH, *make_speech("short-2")]
    sentences = get_payloads("sentence", run_stream(requests, tier=FakeTier(5, "late")))
    assert [sentence.source_text for sentence in sentences] == [SHORT.text]


def test_sentences_stay_ordered_when_translations_finish_out_of_order():
    class SlowerForLongText:
        name, pairs = "test", None

        async def translate(self, request, on_partial):
            on_partial(request.text)
            await asyncio.sleep(len(request.text) / 5)
            return Translation(request.text)

    responses = run_stream([*make_speech("short-1", "word-1"), END], tier=SlowerForLongText())
    expected = [SHORT.text, clips()["word-1"].text]
    assert [
        sentence.translated_text for sentence in get_payloads("sentence", responses)
    ] == expected
    assert [partial.text for partial in get_payloads("partial", responses)] == expected[:1]


def test_sentence_is_sent_when_all_tiers_fail():
    responses = run_stream([*make_speech("short-1"), END], tier=FakeTier(0, OSError()))
    (sentence,) = get_payloads("sentence", responses)
    assert (sentence.translation_status, sentence.source_text) == ("failed", SHORT.text)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.sampled_from(sorted(clips())) | st.integers(0, 900), min_size=1, max_size=4),
    st.integers(320, 16_000),
    st.sets(st.integers(0, 60), max_size=3),
    st.sampled_from([0, 0.3, 4]),
    st.booleans(),
)
def test_trailing_row_only_grows_or_commits(parts, size, flushes, delay_s, skip):
    requests = []
    for n, chunk in enumerate(make_chunks(make_audio(*parts), 2**40, size)):
        requests += [chunk, FLUSH] if n in flushes else [chunk]
    tier = FakeTier(delay_s, "text")
    live_words, sent, last_end = [], [], 2**40
    for _, response in run_stream([*requests, END], tier=tier, skip_post_stitcher=skip):
        if response.HasField("sentence"):
            sentence = response.sentence
            sent.append(sentence.source_text)
            assert last_end <= sentence.src_pts_start_ms <= sentence.src_pts_end_ms
            last_end = sentence.src_pts_end_ms
        else:
            rows = [line.text for line in response.live.lines]
            assert rows[: len(sent)] == sent
            assert len(rows) <= len(sent) + 1
            previous, live_words = live_words, " ".join(rows).split()
            assert live_words[: len(previous)] == previous
    expected = " ".join(clips()[part].text for part in parts if isinstance(part, str))
    assert " ".join(sent) == " ".join(live_words) == expected


@pytest.mark.parametrize("size", [320, 1600, 16_000])
def test_live_updates_are_sent_at_5_hz_and_stop_when_idle(size):
    responses = run_stream([*make_chunks(make_audio("long-1"), size=size), 60, END])
    times = [time for time, response in responses if response.HasField("live")]
    assert len([time for time in times if 2.1 < time < 6.1]) == 20
    assert not [time for time in times if 30 < time < 60]


def test_diarized_stream_fills_every_live_field():
    other = next(clip for clip in clips().values() if clip.voice != SHORT.voice)
    audio = make_audio("short-1", 700, other.name, 700, "short-1")
    responses = run_stream(
        [*make_chunks(audio, size=1000), END], diarize=True, tier=SimulatedTier(0.6)
    )
    speakers = [(s.speaker_id, s.speaker_gender) for s in get_payloads("sentence", responses)]
    assert speakers == [(1, SHORT.gender), (2, other.gender), (1, SHORT.gender)]
    updates = get_payloads("live", responses)
    for messages in (updates, [line for update in updates for line in update.lines]):
        filled = {field for message in messages for field, _ in message.ListFields()}
        assert filled == set(messages[0].DESCRIPTOR.fields)


def test_idle_timeout_sends_pending_words_then_status():
    async def run():
        stream = open_stream([*make_speech("short-1"), 1000], idle_s=20)
        async for response in stream.output.iter_responses():
            received.append((0, response))

    received = []
    with pytest.raises(RpcStatusError) as caught:
        run_on_fake_clock(run())
    assert caught.value.code == StatusCode.DEADLINE_EXCEEDED
    assert [sentence.source_text for sentence in get_payloads("sentence", received)] == [SHORT.text]


@pytest.mark.parametrize("fails_in", ["listener", "feed", "drain"])
def test_confirmed_words_precede_recogniser_error(fails_in):
    async def run():
        stream = open_stream([*make_speech(100), END], recogniser=FailingRecogniser(fails_in))
        async for response in stream.output.iter_responses():
            received.append((0, response))

    received = []
    with pytest.raises(MemoryError):
        run_on_fake_clock(run())
    assert [sentence.source_text for sentence in get_payloads("sentence", received)] == ["so far"]


def test_non_reading_client_causes_backpressure_without_loss():
    async def run():
        stream = open_stream(requests, tier=tier)
        await asyncio.sleep(200)
        return len(tier.started), [(0, r) async for r in stream.output.iter_responses()]

    requests = [*make_speech(*["word-1", 700] * 30), END]
    tier = FakeTier(0.1, "text")
    translated_unread, responses = run_on_fake_clock(run())
    assert translated_unread == MAX_UNSENT_SENTENCES
    assert len(get_payloads("sentence", responses)) == 30


def test_memory_and_live_update_size_are_bounded_over_an_hour():
    audio = make_audio("short-1", 800, "medium-1", "short-2", 300)

    def generate_requests():
        for iteration in itertools.count():
            for n, chunk in enumerate(make_chunks(audio, iteration * 60_000, size=16_000)):
                chunk.audio_chunk.pts_start_ms += 2 * n  # a PTS discontinuity per chunk
                yield chunk

    async def run():
        stream, samples = open_stream(generate_requests()), []
        async for response in stream.output.iter_responses():
            if response.HasField("live") and get_loop_time() > (300, 3600)[len(samples)]:
                assert MAX_ROWS <= len(response.live.lines) <= MAX_ROWS + 1
                gc.collect()
                samples.append((sys.getallocatedblocks(), response.ByteSize()))
                if len(samples) == 2:
                    break
        return samples

    (early_blocks, early_size), (late_blocks, late_size) = run_on_fake_clock(run())
    assert late_blocks - early_blocks < 500  # a leak of one object per sentence adds 1,200
    assert late_size < early_size * 1.2
