"""Faults that must be detected without the sentences' words, as for a server with mocked models."""

from reference_server.faults.registry import SHORT_TIMEOUTS, fault
from reference_server.faults.translate.interceptors import Call, clear_audio, on_request
from reference_server.faults.translate.pts import use_previous_pts
from reference_server.messages import Message

_SKIP_SPEECH = "--skip speech"

use_previous_pts_without_words = fault(
    "previous-pts-without-words",
    "pts.overlaps-speech",
    "two-voices",
    args=f"{_SKIP_SPEECH} {SHORT_TIMEOUTS}",
)(use_previous_pts.modifier)


@fault(
    "end-of-long-speech-lost",
    "audio.speech-gets-sentence",
    "pts-during-later-speech",
    args=_SKIP_SPEECH,
)
@on_request
def drop_audio_after_limit(call: Call, request: Message) -> None:
    """Audio after the first 8 s is dropped, so a long utterance is translated only in part."""
    if call.audio_ms > 8000:
        clear_audio(request)
