"""Faults in the PTS that sentences echo."""

import asyncio

import numpy as np

from reference_server.faults.modifiers import Replacement
from reference_server.faults.registry import SHORT_TIMEOUTS, fault
from reference_server.faults.translate.interceptors import (
    Call,
    DelayingInterceptor,
    is_audio,
    is_silent,
    on_request,
    on_sentence,
    shift_pts,
    with_interceptor,
)
from reference_server.messages import Message

_CLOCK_RULE = "pts.follows-client-clock"


@fault("pts-swapped", "pts.start-not-after-end", "pts-from-zero", defect="inverted-times")
@on_sentence
def swap_pts(call: Call, sentence: Message) -> None:
    """A sentence's start and end are swapped."""
    start, end = sentence.src_pts_start_ms, sentence.src_pts_end_ms
    sentence.src_pts_start_ms, sentence.src_pts_end_ms = end, start


@fault(
    "short-span-inverted", "pts.start-not-after-end", "flush-without-pause", defect="inverted-times"
)
@on_sentence
def swap_pts_of_short_span(call: Call, sentence: Message) -> None:
    """A sentence shorter than 1 s ends 1 ms before it starts."""
    if sentence.src_pts_end_ms - sentence.src_pts_start_ms < 1000:
        sentence.src_pts_end_ms = sentence.src_pts_start_ms - 1


@fault("pts-padded-below-zero", _CLOCK_RULE, "end-with-speech-pending", defect="inverted-times")
@on_sentence
def pad_pts_start(call: Call, sentence: Message) -> None:
    """Each start is 100 ms early, even if that precedes the stream's first PTS."""
    sentence.src_pts_start_ms -= 100


@fault("pts-in-the-future", _CLOCK_RULE, "end-with-speech-pending", defect="time-drift")
@on_sentence
def extend_pts_past_audio(call: Call, sentence: Message) -> None:
    """Each end is 100 ms after the received audio."""
    sentence.src_pts_end_ms = call.pts_ms + 100


@fault("pts-from-stream-start", _CLOCK_RULE, "last-sample-pts", defect="time-drift")
@on_sentence
def ignore_pts_origin(call: Call, sentence: Message) -> None:
    """PTS start at 0, regardless of the client's PTS."""
    shift_pts(sentence, -call.origin_ms)


@fault("pts-wraps-at-32-bits", _CLOCK_RULE, "pts-past-32-bits", defect="time-drift")
@on_sentence
def truncate_pts_to_32_bits(call: Call, sentence: Message) -> None:
    """PTS wrap around at 2^32 ms."""
    sentence.src_pts_start_ms %= 2**32
    sentence.src_pts_end_ms %= 2**32


@fault("pts-through-float32", _CLOCK_RULE, "pts-epoch")
@on_sentence
def round_pts_to_float32(call: Call, sentence: Message) -> None:
    """PTS are rounded to float32, which loses precision for large values."""
    sentence.src_pts_start_ms = int(np.float32(sentence.src_pts_start_ms))
    sentence.src_pts_end_ms = int(np.float32(sentence.src_pts_end_ms))


def _shift_request_pts(request: Message, offset_ms: int) -> None:
    if request.audio_chunk.pts_end_ms:
        request.audio_chunk.pts_start_ms += offset_ms
        request.audio_chunk.pts_end_ms += offset_ms


@fault("pts-ignores-gaps", _CLOCK_RULE, "pts-gaps", defect="time-drift")
@on_request
def ignore_pts_gaps(call: Call, request: Message) -> None:
    """PTS are the first chunk's PTS plus the audio duration, so gaps are ignored."""
    _shift_request_pts(request, call.origin_ms + call.audio_ms - call.pts_ms)


@fault("pts-gap-needs-flush", _CLOCK_RULE, "pts-gaps", defect="time-drift")
@on_request
def ignore_pts_gaps_without_flush(call: Call, request: Message) -> None:
    """A PTS gap is applied only if a flush immediately precedes it."""
    data = call.data
    if is_audio(request) and call.gap_ms > 1 and not data.get("flushed"):
        data["missed"] = data.get("missed", 0) + call.gap_ms
    data["flushed"] = request.control.flush
    _shift_request_pts(request, -data.get("missed", 0))


@fault("pts-resets-at-flush", _CLOCK_RULE, "flush-each-utterance", defect="time-drift")
@on_request
def reset_pts_on_flush(call: Call, request: Message) -> None:
    """PTS restart from 0 after each flush."""
    if request.control.flush:
        call.data["origin_ms"] = call.pts_ms
    _shift_request_pts(request, -call.data.get("origin_ms", 0))


@fault("pts-skips-silence", "pts.overlaps-speech", "pts-through-pauses", defect="time-drift")
@on_request
def skip_silence_in_pts(call: Call, request: Message) -> None:
    """PTS do not advance during silence, so the error grows with each pause."""
    if is_audio(request) and is_silent(request):
        call.data["skipped"] = call.data.get("skipped", 0) + call.chunk_ms
    _shift_request_pts(request, -call.data.get("skipped", 0))


@fault("pts-drifts-slowly", "pts.overlaps-speech", "minutes-with-pauses", defect="time-drift")
@on_request
def add_pts_drift(call: Call, request: Message) -> None:
    """PTS lose 1 ms per chunk."""
    call.data["chunks"] = call.data.get("chunks", -1) + is_audio(request)
    _shift_request_pts(request, -call.data["chunks"])


@fault(
    "pts-of-previous-sentence", "pts.overlaps-speech", "flush-each-utterance", args=SHORT_TIMEOUTS
)
@on_sentence
def use_previous_pts(call: Call, sentence: Message) -> None:
    """Each sentence after the first has the PTS of the previous sentence."""
    span = sentence.src_pts_start_ms, sentence.src_pts_end_ms
    sentence.src_pts_start_ms, sentence.src_pts_end_ms = call.data.get("span", span)
    call.data["span"] = span


@fault("pts-of-emission", "pts.overlaps-speech", "pts-from-zero")
@on_sentence
def use_latest_chunk_pts(call: Call, sentence: Message) -> None:
    """A sentence has the PTS of the last chunk received before it was sent."""
    sentence.src_pts_start_ms, sentence.src_pts_end_ms = call.pts_ms - call.chunk_ms, call.pts_ms


@fault(
    "pts-end-is-latest-audio",
    "pts.end-follows-speech",
    "pts-during-later-speech",
    defect="time-drift",
)
@on_sentence
async def extend_span_to_latest_audio(call: Call, sentence: Message) -> None:
    """Each sentence takes 1.5 s longer, and its span ends at the latest audio received."""
    await asyncio.sleep(1.5)
    sentence.src_pts_end_ms = call.pts_ms


@fault("pts-start-never-moves", "pts.no-reach-back", "flush-each-utterance")
@on_sentence
def use_origin_as_start(call: Call, sentence: Message) -> None:
    """Every span starts at the stream's first PTS."""
    sentence.src_pts_start_ms = call.origin_ms


@fault("pts-start-moves-only-at-flush", "pts.no-reach-back", "pts-through-pauses")
@on_sentence
def use_origin_as_start_until_flush(call: Call, sentence: Message) -> None:
    """Until the first flush, every span starts at the stream's first PTS."""
    if not call.flushes:
        sentence.src_pts_start_ms = call.origin_ms


@fault("pts-of-last-second", "pts.edges-near-speech", "pts-from-zero")
@on_sentence
def truncate_span_to_last_second(call: Call, sentence: Message) -> None:
    """A span covers only the last second of its speech."""
    sentence.src_pts_start_ms = max(sentence.src_pts_start_ms, sentence.src_pts_end_ms - 1000)


@fault("pts-start-is-early", "pts.edges-exact", "pts-from-zero")
@on_sentence
def start_span_early(call: Call, sentence: Message) -> None:
    """A span starts 300 ms before its speech."""
    sentence.src_pts_start_ms = max(call.origin_ms, sentence.src_pts_start_ms - 300)


@fault("short-sentence-overtakes", "pts.spans-in-order", "long-then-short", defect="overtaking")
@with_interceptor
class LongSentenceDelayer(DelayingInterceptor):
    """A sentence of more than eight words is delayed by 2 s, and later ones are sent first."""

    async def on_response(self, response: Message) -> Replacement:
        if len(response.sentence.source_text.split()) <= 8:
            return None
        self.delay(response, delay_s=2)
        return []
