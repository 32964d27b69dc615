"""Faults that appear only in long streams or after long delays."""

import asyncio
from dataclasses import replace
from typing import Any

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.modifiers import (
    RecognitionState,
    Replacement,
    combine_with,
    on_recognition,
    with_profile,
)
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import (
    Call,
    CallInterceptor,
    DelayingInterceptor,
    clear_audio,
    is_audio,
    is_silent,
    on_request,
    on_sentence,
    shift_pts,
    with_interceptor,
)
from reference_server.messages import Message
from reference_server.recogniser import Update


@on_recognition
def ignore_pauses(state: RecognitionState, update: Update) -> Update:
    return replace(update, utterance_ended=False)


@fault("one-final-a-minute", "audio.commits-steadily", "unbroken-speech", defect="giant-final")
@combine_with(ignore_pauses)
@with_profile
def commit_once_per_minute() -> dict[str, Any]:
    """Without a flush, speech is committed once a minute."""
    return {"smart_chunking": False, "max_sentence_s": 60}


@fault("lag-grows", "audio.commits-steadily", "unbroken-speech", defect="lag-or-time-limit")
@with_interceptor
class GrowingLatency(DelayingInterceptor):
    """Until end, each sentence is delayed by half of the stream's age."""

    async def on_response(self, response: Message) -> Replacement:
        if not response.HasField("sentence"):
            return []
        self.delay(response, delay_s=self.call.age_s / 2 + 0.001)
        return []


@fault(
    "hidden-time-limit", "audio.speech-gets-sentence", "unbroken-speech", defect="lag-or-time-limit"
)
@on_request
def ignore_audio_after_30_s(call: Call, request: Message) -> None:
    """Audio after a stream's first 30 s is ignored."""
    if call.audio_ms > 30_000:
        clear_audio(request)


@fault(
    "deaf-after-long-silence",
    "audio.speech-gets-sentence",
    "minutes-with-pauses",
    defect="deaf-after-pause",
)
@on_request
def ignore_audio_after_silence(call: Call, request: Message) -> None:
    """After 30 s of silence, all further audio is ignored."""
    if call.audio_ms - call.data.get("last_speech_ms", 0) > 30_000:
        clear_audio(request)
    elif not is_silent(request):
        call.data["last_speech_ms"] = call.audio_ms


@fault("idle-gap-resets-clock", "pts.overlaps-speech", "quiet-stream", defect="idle-or-burst")
@with_interceptor
class IdleGapResetsClock(CallInterceptor):
    """After 5 s without a message, PTS restart from the stream's first PTS."""

    _last_request_s = 0.0
    _lost_ms = 0

    async def on_request(self, request: Message) -> Replacement:
        call = self.call
        if call.age_s - self._last_request_s > 5 and is_audio(request):
            self._lost_ms = request.audio_chunk.pts_start_ms - call.origin_ms
        self._last_request_s = call.age_s
        return None

    async def on_response(self, response: Message) -> Replacement:
        if response.HasField("sentence"):
            shift_pts(response.sentence, -self._lost_ms)
        return None


@fault("quiet-stream-dropped", "flush.stream-stays-open", "quiet-stream", defect="keepalive-drop")
@on_request
def abort_idle_stream(call: Call, request: Message) -> None:
    """A stream that sends nothing for 6 s is aborted with UNAVAILABLE."""
    if timer := call.data.get("timer"):
        timer.cancel()
    error = RpcStatusError(StatusCode.UNAVAILABLE, "keepalive watchdog timeout")
    call.data["timer"] = asyncio.get_running_loop().call_later(6, call.abort, error)


@fault("first-stream-is-slow", "flush.brings-sentence", "config-then-end", defect="mute-or-cold")
@on_sentence
async def delay_first_sentence(call: Call, sentence: Message) -> None:
    """The server's first sentence takes 12 s, as with lazy model loading."""
    if not call.shared:
        call.shared["warm"] = True
        await asyncio.sleep(12)
