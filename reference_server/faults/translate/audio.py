"""Faults in audio input and sentence output."""

from typing import Any

import numpy as np
from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.modifiers import Replacement
from reference_server.faults.registry import SHORT_TIMEOUTS, fault
from reference_server.faults.translate.interceptors import (
    Call,
    block_forever,
    clear_audio,
    get_pcm,
    is_audio,
    is_silent,
    make_internal_error,
    make_invalid_error,
    make_sentence,
    on_request,
    on_response,
    on_sentence,
)
from reference_server.messages import Message


def _get_samples(request: Message) -> np.ndarray[Any, np.dtype[np.float32]]:
    pcm = get_pcm(request)
    return np.frombuffer(pcm, np.float32, len(pcm) // 4)


def _is_invalid(request: Message) -> bool:
    return len(get_pcm(request)) % 4 != 0 or not np.isfinite(_get_samples(request)).all()


@fault("large-chunks-refused", "audio.paced-chunks", "largest-chunks", defect="chunk-size-matters")
@on_request
def reject_large_chunks(call: Call, request: Message) -> None:
    """A chunk of more than 60,000 bytes, just under a second, gets RESOURCE_EXHAUSTED."""
    if len(get_pcm(request)) > 60_000:
        raise RpcStatusError(StatusCode.RESOURCE_EXHAUSTED, "the message is too large")


@fault("growing-chunks-refused", "audio.paced-chunks", "uneven-chunks", defect="chunk-size-matters")
@on_request
def reject_growing_chunks(call: Call, request: Message) -> None:
    """A chunk that is longer than the stream's first gets INVALID_ARGUMENT."""
    if is_audio(request) and call.chunk_ms > call.data.setdefault("first", call.chunk_ms):
        raise make_invalid_error("the chunk does not fit the buffer")


@fault(
    "small-chunks-unheard",
    "audio.speech-gets-sentence",
    "smallest-chunks",
    defect="chunk-size-matters",
)
@on_request
def ignore_small_chunks(call: Call, request: Message) -> None:
    """A chunk under 32 ms, one VAD window, is treated as silence."""
    if call.chunk_ms < 32:
        clear_audio(request)


@fault("legacy-audio-ignored", "audio.legacy-field", "legacy-field", args=SHORT_TIMEOUTS)
@on_request
def drop_legacy_audio(call: Call, request: Message) -> Replacement:
    """Audio in the deprecated field is dropped."""
    return [] if request.HasField("audio") else None


@fault("legacy-audio-lost-after-flush", "audio.legacy-field", "legacy-field")
@on_request
def drop_legacy_audio_after_flush(call: Call, request: Message) -> Replacement:
    """Audio in the deprecated field works only until the first flush."""
    return [] if request.HasField("audio") and call.flushes else None


@fault("zero-pts-taken-for-duplicates", "audio.zero-pts", "zero-pts")
@on_request
def drop_zero_pts_chunks(call: Call, request: Message) -> Replacement:
    """A chunk whose PTS have not advanced is dropped."""
    return [] if request.HasField("audio_chunk") and not request.audio_chunk.pts_end_ms else None


@fault("pts-must-match-length", "audio.last-sample-pts", "last-sample-pts")
@on_request
def reject_inclusive_pts_end(call: Call, request: Message) -> None:
    """A chunk whose pts_end_ms is its last sample's time gets INVALID_ARGUMENT."""
    chunk = request.audio_chunk
    if chunk.pts_end_ms and chunk.pts_end_ms - chunk.pts_start_ms < call.chunk_ms:
        raise make_invalid_error("the PTS do not match the chunk's length")


@fault("healthy-but-mute", "audio.speech-gets-sentence", "pts-from-zero", defect="mute-or-cold")
@on_response
def drop_all_responses(call: Call, response: Message) -> Replacement:
    """Every call is accepted and closes with OK, but no response is sent."""
    return []


@fault(
    "second-sentence-lost",
    "audio.speech-gets-sentence",
    "flush-each-utterance",
    args=SHORT_TIMEOUTS,
)
@on_sentence
def drop_second_sentence(call: Call, sentence: Message) -> Replacement:
    """A stream's second sentence is never sent."""
    return [] if call.sentences == 2 else None


@fault(
    "translation-stops",
    "audio.translation-not-empty",
    "smallest-chunks",
    defect="translation-stops",
)
@on_sentence
def clear_later_translations(call: Call, sentence: Message) -> None:
    """After a stream's first sentence, translated_text is empty though the status names a tier."""
    if call.sentences > 1:
        sentence.translated_text = ""


@fault(
    "every-translation-fails",
    "audio.translation-not-empty",
    "pts-from-zero",
    defect="translation-stops",
)
@on_sentence
def fail_every_translation(call: Call, sentence: Message) -> None:
    """Every sentence has the status `failed`."""
    sentence.translated_text, sentence.translation_status = "", "failed"


@fault("empty-chunk-crashes", "audio.odd-chunks", "odd-chunks", defect="ragged-audio")
@on_request
def fail_on_empty_chunk(call: Call, request: Message) -> None:
    """A chunk with no samples gets INTERNAL."""
    if is_audio(request) and not get_pcm(request):
        raise make_internal_error()


@fault("huge-chunks-unheard", "audio.odd-chunks", "odd-chunks", defect="chunk-size-matters")
@on_request
def ignore_huge_chunks(call: Call, request: Message) -> None:
    """A chunk of more than 2 s is treated as silence."""
    if call.chunk_ms > 2000:
        clear_audio(request)


def _send_hallucination(call: Call) -> None:
    """Send one sentence per stream that spans the last second of audio."""
    if not call.data.get("sent"):
        call.data["sent"] = True
        response = make_sentence(
            source_text="Thank you for watching.",
            translated_text="ご視聴ありがとうございました。",
            src_pts_start_ms=max(call.origin_ms, call.pts_ms - 1000),
            src_pts_end_ms=call.pts_ms,
        )
        call.responses_out.put_nowait(response)


def _measure_run_ms(call: Call, condition: bool) -> int:
    """Return the duration of the most recent audio for which `condition` was always true."""
    run_ms = call.data["run"] = call.data.get("run", 0) + call.chunk_ms if condition else 0
    return int(run_ms)


@fault(
    "silence-gets-phrase",
    "audio.no-speech-no-sentence",
    "no-speech pts-from-zero",
    defect="invented-phrases",
)
@on_request
def emit_text_for_silence(call: Call, request: Message) -> None:
    """1.5 s of silence is transcribed as "Thank you for watching"."""
    if is_audio(request) and _measure_run_ms(call, is_silent(request)) >= 1500:
        _send_hallucination(call)


@fault("noise-gets-phrase", "audio.no-speech-no-sentence", "no-speech", defect="invented-phrases")
@on_request
def emit_text_for_noise(call: Call, request: Message) -> None:
    """Low-level noise, but not digital silence, is transcribed as "Thank you for watching"."""
    if (
        get_pcm(request)
        and _measure_run_ms(call, 0 < np.abs(_get_samples(request)).max() < 0.02) >= 1500
    ):
        _send_hallucination(call)


@fault(
    "partial-sample-hangs",
    "audio.bad-audio-does-not-hang",
    "bad-audio",
    defect="ragged-audio",
    args=SHORT_TIMEOUTS,
)
@on_request
async def block_on_partial_sample(call: Call, request: Message) -> None:
    """A partial sample blocks the stream's reader, and no status is sent."""
    if len(get_pcm(request)) % 4:
        await block_forever()


@fault("bad-audio-fails-batch", "audio.bad-audio-spares-others", "bad-audio", defect="ragged-audio")
@on_request
def fail_others_on_invalid_audio(call: Call, request: Message) -> None:
    """Invalid audio on one stream ends all other streams with INTERNAL."""
    for other in call.others if _is_invalid(request) else ():
        other.abort(make_internal_error())


@fault("infinity-accepted", "audio.bad-audio-refused", "bad-audio")
@on_request
def accept_infinity(call: Call, request: Message) -> None:
    """NaN and a partial sample are rejected, but infinity is treated as silence."""
    if np.isinf(_get_samples(request)).any():
        clear_audio(request)


@fault(
    "burst-dropped",
    "pts.edges-near-speech speech.error-rate",
    "stall-and-catch-up",
    defect="idle-or-burst",
)
@on_request
def drop_audio_burst(call: Call, request: Message) -> None:
    """After a 1 s stall, audio is dropped until the stream is back at real time."""
    if call.age_s - call.data.get("last_request_s", call.age_s) > 1 + call.chunk_ms / 1000:
        call.data["stalled"] = True
    call.data["last_request_s"] = call.age_s
    if call.data.get("stalled") and call.audio_ms / 1000 < call.age_s - 0.2:
        clear_audio(request)
