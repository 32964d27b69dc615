"""Faults in flush and end."""

import asyncio
from collections import deque
from contextlib import suppress

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.modifiers import Replacement
from reference_server.faults.registry import SHORT_TIMEOUTS, fault
from reference_server.faults.translate.interceptors import (
    BYTES_PER_MS,
    Call,
    CallInterceptor,
    block_forever,
    clear_audio,
    get_pcm,
    is_audio,
    is_silent,
    make_control,
    make_sentence,
    on_close,
    on_control,
    on_request,
    on_sentence,
    with_interceptor,
)
from reference_server.messages import Message

_FLUSH_RULE = "flush.brings-sentence"
# How long a fault waits for requests that the client sends directly after end.
_AFTER_END_TIMEOUT_S = 3


def _is_plain_flush(flags: Message) -> bool:
    return bool(flags.flush and not flags.end)


@fault(
    "flush-ignored",
    _FLUSH_RULE,
    "flush-each-utterance",
    defect="final-held-back",
    args=SHORT_TIMEOUTS,
)
@on_control
def ignore_flush(call: Call, flags: Message) -> Replacement:
    """A flush is ignored."""
    return [] if _is_plain_flush(flags) else None


@fault("second-flush-ignored", _FLUSH_RULE, "flush-each-utterance", args=SHORT_TIMEOUTS)
@on_control
def ignore_second_flush(call: Call, flags: Message) -> Replacement:
    """A stream's second flush is ignored."""
    return [] if _is_plain_flush(flags) and call.flushes == 2 else None


@fault("flush-needs-pts", _FLUSH_RULE, "legacy-field", args=SHORT_TIMEOUTS)
@on_control
def ignore_flush_without_pts(call: Call, flags: Message) -> Replacement:
    """A flush is ignored on a stream that sends no PTS."""
    return [] if _is_plain_flush(flags) and not call.pts_ms else None


@fault(
    "flush-waits-for-input",
    _FLUSH_RULE,
    "flush-each-utterance",
    defect="final-held-back",
    args=SHORT_TIMEOUTS,
)
@on_request
def defer_flush(call: Call, request: Message) -> Replacement:
    """A flush is processed only when the next message arrives."""
    pending = call.data.pop("flush", [])
    if _is_plain_flush(request.control):
        call.data["flush"] = [request]
        return list(pending)
    return [*pending, request]


class _BufferingInterceptor(CallInterceptor):
    """Withholds the last `window_ms` of audio from the pipeline, like a recogniser's buffer."""

    window_ms = 500

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.window: deque[Message] = deque()

    async def on_request(self, request: Message) -> Replacement:
        if not is_audio(request):
            return self.on_control_request(request)
        if self.call.config is None:
            return None
        self.window.append(request)
        released = []
        while sum(len(get_pcm(chunk)) for chunk in self.window) > self.window_ms * BYTES_PER_MS:
            released.append(self.window.popleft())
        return released

    def on_control_request(self, request: Message) -> Replacement:
        window, self.window = self.window, deque()
        for chunk in window if self.should_drop_window(request.control) else ():
            clear_audio(chunk)
        return [*window, request]

    def should_drop_window(self, flags: Message) -> bool:
        return False


@fault(
    "flush-leaves-window",
    _FLUSH_RULE,
    "flush-each-utterance",
    defect="final-held-back",
    args=SHORT_TIMEOUTS,
)
@with_interceptor
class FlushLeavesWindow(_BufferingInterceptor):
    """A flush commits the recognised text, but leaves the last 1.2 s of audio buffered."""

    window_ms = 1200

    def on_control_request(self, request: Message) -> Replacement:
        return None if _is_plain_flush(request.control) else super().on_control_request(request)


@fault(
    "end-loses-last-words",
    "speech.end-keeps-last-words",
    "end-at-last-word",
    defect="last-words-lost",
)
@with_interceptor
class EndLosesLastWords(_BufferingInterceptor):
    """The last half second of audio before end is never recognised."""

    def should_drop_window(self, flags: Message) -> bool:
        return bool(flags.end)


@fault(
    "flush-loses-last-words",
    "speech.last-words-at-flush",
    "flush-without-pause",
    defect="last-words-lost",
)
@with_interceptor
class FlushLosesLastWords(_BufferingInterceptor):
    """The last 400 ms of audio before a flush are never recognised."""

    window_ms = 400

    def should_drop_window(self, flags: Message) -> bool:
        return _is_plain_flush(flags)


@fault("flush-closes-stream", "flush.stream-stays-open", "flush-each-utterance")
@on_control
def close_on_flush(call: Call, flags: Message) -> None:
    """A flush is treated as end."""
    flags.end |= flags.flush


@fault("deaf-after-flush", "flush.stream-stays-open", "two-streams-at-once")
@on_request
def ignore_audio_after_flush(call: Call, request: Message) -> None:
    """The stream stays open after a flush, but ignores later audio."""
    if call.flushes:
        clear_audio(request)


@fault(
    "flush-repeats-sentence", "flush.no-repeat", "flush-nothing-pending", defect="sentence-twice"
)
@with_interceptor
class FlushRepeatsSentence(CallInterceptor):
    """A flush with no audio since the last one sends the last sentence again."""

    _last: Message = None
    _flushed_ms = -1

    async def on_request(self, request: Message) -> Replacement:
        if request.control.flush:
            if self._last and self._flushed_ms == self.call.audio_ms:
                self.call.send(self._last)
            self._flushed_ms = self.call.audio_ms
        return None

    async def on_response(self, response: Message) -> Replacement:
        if response.HasField("sentence"):
            self._last = response
        return None


@fault("sentence-again-later", "flush.no-repeat", "pts-from-zero", defect="sentence-twice")
@on_sentence
def repeat_sentence_after_pause(call: Call, sentence: Message) -> Replacement:
    """A sentence committed by a pause is sent again with the PTS of the pause."""
    later = {"src_pts_start_ms": sentence.src_pts_end_ms, "src_pts_end_ms": call.pts_ms}
    return None if call.flushes else [make_sentence(sentence), make_sentence(sentence, **later)]


@fault(
    "sentence-includes-previous", "flush.no-repeat", "flush-each-utterance", defect="sentence-twice"
)
@on_sentence
def repeat_previous_sentence(call: Call, sentence: Message) -> None:
    """The buffer is not cleared: each sentence begins with the entire previous sentence."""
    current = sentence.source_text, sentence.translated_text
    if previous := call.data.get("previous"):
        sentence.source_text = f"{previous[0]} {current[0]}"
        sentence.translated_text = f"{previous[1]} {current[1]}"
    call.data["previous"] = current


@fault(
    "true-repeat-dropped",
    "audio.speech-gets-sentence",
    "flush-against-silence",
    defect="sentence-twice",
    args=SHORT_TIMEOUTS,
)
@on_sentence
def drop_repeated_sentence(call: Call, sentence: Message) -> Replacement:
    """A sentence is dropped if it equals the previous one, even if the speech was repeated."""
    repeated = call.data.get("previous") == sentence.source_text
    call.data["previous"] = sentence.source_text
    return [] if repeated else None


@fault("flush-needs-pause", "flush.without-pause", "flush-without-pause", args=SHORT_TIMEOUTS)
@on_request
def ignore_flush_during_speech(call: Call, request: Message) -> Replacement:
    """A flush is ignored unless the previous chunk was silent."""
    if is_audio(request):
        call.data["has_speech"] = not is_silent(request)
    return [] if _is_plain_flush(request.control) and call.data.get("has_speech") else None


@fault("single-word-dropped", "flush.without-pause", "flush-without-pause", args=SHORT_TIMEOUTS)
@on_sentence
def drop_single_word(call: Call, sentence: Message) -> Replacement:
    """A sentence of one word is never sent."""
    return None if " " in sentence.source_text else []


@fault("idle-flush-emits", "flush.nothing-pending", "flush-nothing-pending")
@on_control
async def emit_sentence_on_empty_flush(call: Call, flags: Message) -> None:
    """A flush before any audio produces a sentence that contains only a full stop."""
    if flags.flush and call.config and not call.audio_ms:
        # The pipeline sends its headers before it reads the request that follows the config.
        call.requests_in.put_nowait(make_control())
        while not call.requests_in.empty():
            await asyncio.sleep(0.005)
        call.send(make_sentence(source_text=".", translated_text="。"))


@fault("flush-is-slow", "flush.is-quicker", "flush-against-silence")
@on_control
async def delay_flush(call: Call, flags: Message) -> None:
    """A flush takes 3 s, which is slower than a commit after a pause."""
    if _is_plain_flush(flags):
        await asyncio.sleep(3)


@fault(
    "end-drops-pending", "end.emits-pending", "end-with-speech-pending", defect="last-words-lost"
)
@on_control
def drop_pending_on_end(call: Call, flags: Message) -> Replacement:
    """End closes the call with OK, and pending speech is lost."""
    return [None] if flags.end else None


@fault("half-close-beats-end", "end.emits-pending", "end-then-half-close", defect="last-words-lost")
@on_sentence
async def drop_pending_on_half_close(call: Call, sentence: Message) -> Replacement:
    """A half-close immediately after end discards the pending sentences."""
    if call.flushes or not call.ended:
        return None
    with suppress(TimeoutError):  # the sentence can be ready before the half-close is read
        await asyncio.wait_for(call.half_closed.wait(), _AFTER_END_TIMEOUT_S)
    return [] if call.half_closed.is_set() else None


@fault("end-closes-with-error", "end.closes-ok", "end-with-speech-pending")
@on_close
def cancel_after_end(call: Call, error: RpcStatusError | None) -> None:
    """After end and the last sentence, the status is CANCELLED."""
    raise error or RpcStatusError(StatusCode.CANCELLED, "the session is over")


@fault(
    "end-hangs", "end.closes-ok", "end-then-half-close", defect="hang-at-close", args=SHORT_TIMEOUTS
)
@on_close
async def block_after_end(call: Call, error: RpcStatusError | None) -> None:
    """After end, the sentences are sent but the status is not."""
    if error:
        raise error
    if call.ended:
        await block_forever()


@fault(
    "end-waits-for-half-close",
    "end.needs-no-half-close",
    "end-with-speech-pending",
    defect="hang-at-close",
    args=SHORT_TIMEOUTS,
)
@on_close
async def wait_for_half_close(call: Call, error: RpcStatusError | None) -> None:
    """After end, the status waits for the client's half-close."""
    if error:
        raise error
    await call.half_closed.wait()


@fault("flush-hides-end", "end.with-flush", "flush-and-end-together", args=SHORT_TIMEOUTS)
@on_control
def ignore_end_with_flush(call: Call, flags: Message) -> None:
    """A control with both flags only flushes."""
    flags.end &= not flags.flush


@fault("audio-after-end-translated", "end.ignores-later-audio", "audio-after-end")
@on_control
def translate_audio_after_end(call: Call, flags: Message) -> Replacement:
    """End takes effect 3 s late, and audio received in that time is translated."""
    if not flags.end:
        return None
    call.inject_request(make_control(end=True), delay_s=_AFTER_END_TIMEOUT_S)
    return [make_control(flush=True)]


@fault("any-control-flushes", "end.empty-control", "empty-control")
@on_control
def flush_on_any_control(call: Call, flags: Message) -> None:
    """A control with neither flag flushes."""
    flags.flush = True


@fault("empty-control-ends", "end.empty-control", "empty-control")
@on_control
def end_on_empty_control(call: Call, flags: Message) -> None:
    """A control without flush is treated as end."""
    flags.end |= not flags.flush
