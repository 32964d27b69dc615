"""Faults that one value of the input model triggers. Each trigger selects the value's cases."""

import numpy as np

from reference_server.faults.modifiers import Replacement
from reference_server.faults.registry import SHORT_TIMEOUTS, fault
from reference_server.faults.translate.interceptors import (
    BYTES_PER_MS,
    Call,
    clear_audio,
    get_pcm,
    is_audio,
    on_request,
    on_sentence,
)
from reference_server.messages import Message

_NO_SENTENCE = "audio.speech-gets-sentence"


def _compute_peak(request: Message) -> float:
    pcm = get_pcm(request)
    return float(np.abs(np.frombuffer(pcm, "<f4", len(pcm) // 4)).max(initial=0))


@fault("full-scale-muted", _NO_SENTENCE, "clipped-speech", args=SHORT_TIMEOUTS)
@on_request
def mute_after_full_scale(call: Call, request: Message) -> None:
    """From the first sample of exactly 1.0 or -1.0, the stream's audio is replaced with silence."""
    if call.data.get("is_muted") or _compute_peak(request) == 1:
        call.data["is_muted"] = True
        clear_audio(request)


@fault("quiet-speech-gated", _NO_SENTENCE, "quiet-speech", args=SHORT_TIMEOUTS)
@on_request
def gate_quiet_audio(call: Call, request: Message) -> None:
    """A chunk whose peak is below 0.08 is replaced with silence."""
    if _compute_peak(request) < 0.08:
        clear_audio(request)


@fault("whole-milliseconds-only", _NO_SENTENCE, "321-sample-chunks", args=SHORT_TIMEOUTS)
@on_request
def mute_fractional_chunks(call: Call, request: Message) -> None:
    """A chunk that is not a whole number of milliseconds is replaced with silence."""
    if len(get_pcm(request)) % BYTES_PER_MS:
        clear_audio(request)


@fault("negative-pts-clamped", "pts.follows-client-clock", "negative-pts")
@on_sentence
def clamp_negative_pts(call: Call, sentence: Message) -> None:
    """A sentence's PTS are never below 0."""
    sentence.src_pts_start_ms = max(sentence.src_pts_start_ms, 0)
    sentence.src_pts_end_ms = max(sentence.src_pts_end_ms, 0)


@fault("first-audio-field-only", _NO_SENTENCE, "legacy-then-chunks", args=SHORT_TIMEOUTS)
@on_request
def ignore_other_audio_field(call: Call, request: Message) -> Replacement:
    """Audio is ignored unless it is in the same field as the stream's first audio."""
    field = request.WhichOneof("payload")
    return [] if is_audio(request) and call.data.setdefault("field", field) != field else None
