"""Faults in call termination and in isolation between streams."""

import asyncio
import math
import os
import time
from collections import deque

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.modifiers import Replacement, increment_counter
from reference_server.faults.registry import SHORT_TIMEOUTS, fault
from reference_server.faults.translate.interceptors import (
    Call,
    CallInterceptor,
    block_forever,
    clear_audio,
    is_audio,
    make_control,
    make_internal_error,
    on_close,
    on_config,
    on_live,
    on_sentence,
    shift_pts,
    with_interceptor,
)
from reference_server.messages import Message, pb
from reference_server.translator import Request

_ISOLATED = "lifecycle.streams-are-isolated"


@fault(
    "half-close-hangs",
    "lifecycle.half-close-ends",
    "half-close-without-end",
    defect="hang-at-close",
    args=SHORT_TIMEOUTS,
)
@with_interceptor
class HalfCloseHangs(CallInterceptor):
    """A half-close without end is ignored on a stream that has sent audio."""

    async def on_half_close(self) -> Replacement:
        if self.call.audio_ms and not self.call.ended:
            await block_forever()
        return None


@fault(
    "cancel-after-flush-fails-others",
    "lifecycle.bystander-goes-on",
    "cancel-at-each-stage",
    defect="one-stream-harms-all",
)
@with_interceptor
class CancelAfterFlushFailsOthers(CallInterceptor):
    """A cancel that follows a flush, or a second of audio, ends all other streams with INTERNAL."""

    def on_cancel(self) -> None:
        # A cancel discards unread requests, which may include a flush sent just before it.
        for other in self.call.others if self.call.flushes or self.call.audio_ms >= 1000 else ():
            other.abort(make_internal_error())


@fault(
    "disconnect-stops-server",
    "lifecycle.bystander-goes-on",
    "dropped-connection",
    defect="one-stream-harms-all",
)
@with_interceptor
class DisconnectStopsServer(CallInterceptor):
    """A cancellation or disconnect during a stream terminates the server process."""

    def on_cancel(self) -> None:
        if self.call.audio_ms:
            os._exit(1)


@fault(
    "disconnect-poisons-next-stream",
    "lifecycle.new-stream-works",
    "dropped-connection",
    defect="one-stream-harms-all",
)
@with_interceptor
class DisconnectMutesNextStream(CallInterceptor):
    """After a cancellation or disconnect, the next new stream's audio is ignored."""

    _is_muted = False
    _last_request_at = 0.0

    async def on_request(self, request: Message) -> Replacement:
        # Checked on every request: the server may detect a disconnect after the next config.
        if self.call.opened_at > self.call.shared.get("disconnected_at", math.inf):
            del self.call.shared["disconnected_at"]
            self._is_muted = True
        self._last_request_at = time.monotonic()
        if self._is_muted:
            clear_audio(request)
        return None

    def on_cancel(self) -> None:
        self.call.shared["disconnected_at"] = self._last_request_at


@fault(
    "one-stream-at-a-time",
    "flush.brings-sentence",
    "flush-each-utterance live-view",
    defect="one-stream-harms-all",
    args=SHORT_TIMEOUTS,
)
@on_config
async def serialise_streams(call: Call, config: Message) -> None:
    """A stream is not read until all that were opened before it have closed."""
    while call.open_calls[0] is not call:
        await asyncio.sleep(0.05)


@fault(
    "replay-taken-for-duplicate",
    "lifecycle.replay-is-translated",
    "replay-on-new-stream",
    defect="sentence-twice",
)
@on_sentence
def drop_replayed_sentence(call: Call, sentence: Message) -> Replacement:
    """A sentence is dropped if any stream has had the same words at the same PTS."""
    key = f"{sentence.src_pts_start_ms} {sentence.source_text}"
    return None if call.shared.setdefault(key, call.opened_at) == call.opened_at else []


@fault(
    "cached-sentence-keeps-times", _ISOLATED, "replay-on-new-stream", defect="times-carried-over"
)
@on_sentence
def return_cached_pts(call: Call, sentence: Message) -> None:
    """A sentence that occurred on an earlier stream has that stream's PTS."""
    span = sentence.src_pts_start_ms, sentence.src_pts_end_ms
    cached = call.shared.setdefault(sentence.source_text, span)
    sentence.src_pts_start_ms, sentence.src_pts_end_ms = cached


@fault(
    "times-carried-over",
    "pts.follows-client-clock",
    "replay-on-new-stream",
    defect="times-carried-over",
)
@with_interceptor
class TimesCarriedOver(CallInterceptor):
    """A stream's PTS are offset by the duration of the previous stream."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._carried_ms = call.shared.get("length", 0)

    async def on_response(self, response: Message) -> Replacement:
        if response.HasField("sentence"):
            shift_pts(response.sentence, self._carried_ms)
            self.call.shared["length"] = self.call.audio_ms
        return None


@fault("newest-clock-for-all", _ISOLATED, "two-streams-at-once", defect="shared-state")
@on_sentence
def use_newest_pts_origin(call: Call, sentence: Message) -> None:
    """Every open stream's PTS are relative to the newest stream's first PTS."""
    shift_pts(sentence, call.open_calls[-1].origin_ms - call.origin_ms)


@fault("newest-language-for-all", _ISOLATED, "two-pairs-at-once", defect="shared-state")
@on_sentence
async def use_newest_target_language(call: Call, sentence: Message) -> None:
    """Every open stream is translated into the newest stream's language."""
    newest = call.open_calls[-1].config
    if newest and newest.tgt_lang != call.config.tgt_lang:
        request = Request(sentence.source_text, call.config.src_lang, newest.tgt_lang)
        outcome = await call.components.chain.translate(request, 1, lambda _: None)
        sentence.translated_text = outcome.translation.text


@fault(
    "shared-decoder-state",
    f"{_ISOLATED} speech.no-foreign-words",
    "two-streams-at-once",
    defect="shared-state",
)
@on_sentence
def insert_other_stream_words(call: Call, sentence: Message) -> None:
    """While two streams are open, a sentence begins with the other stream's latest words."""
    call.data["source_text"] = sentence.source_text
    for other in call.others[-1:]:
        sentence.source_text = f"{other.data.get('source_text', '')} {sentence.source_text}".strip()


@fault("translations-crossed", _ISOLATED, "two-streams-at-once", defect="shared-state")
@on_sentence
def swap_translations(call: Call, sentence: Message) -> None:
    """While two streams are open, a sentence has its own source and the other's translation."""
    call.data["translation"] = sentence.translated_text
    for other in call.others[-1:]:
        sentence.translated_text = other.data.get("translation", sentence.translated_text)


@fault("live-view-shared", _ISOLATED, "two-streams-at-once", defect="shared-state")
@on_live
def insert_other_stream_row(call: Call, live: Message) -> None:
    """The newest stream's live view begins with the oldest stream's first row."""
    oldest = call.open_calls[0]
    if call is oldest and live.lines and live.lines[0].translation:
        call.shared.setdefault(call.config.session_id, pb.TranscriptLine()).CopyFrom(live.lines[0])
    elif call is not oldest and oldest.config and oldest.config.session_id in call.shared:
        live.lines.insert(0, call.shared[oldest.config.session_id])


@fault("partials-broadcast", _ISOLATED, "two-streams-at-once", defect="shared-state")
@on_sentence
def send_partials_to_all_streams(call: Call, sentence: Message) -> None:
    """A partial with most of each translation is sent to every open stream."""
    text = sentence.translated_text
    for other in call.open_calls:
        other.send(pb.TranslateStreamResponse(partial={"text": text[: len(text) * 2 // 3]}))


@fault("session-resumes", "lifecycle.reused-session", "reused-session-id")
@with_interceptor
class SessionResumes(CallInterceptor):
    """A stream that reuses a cancelled stream's session_id also processes that stream's audio."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._audio: deque[Message] = deque(maxlen=50)

    async def on_request(self, request: Message) -> Replacement:
        if is_audio(request):
            self._audio.append(request)
        if session_id := request.config.session_id:
            if session_id in self.call.shared:
                return [request, *self.call.shared.pop(session_id), make_control(flush=True)]
            # Stored now, since the server may detect the cancel after the next stream's config.
            self.call.shared[session_id] = self._audio
        elif request.control.end and self.call.config:
            self.call.shared.pop(self.call.config.session_id, None)
        return None


@fault("cancel-leaks-slot", "lifecycle.slots-are-freed", "stream-limit", defect="slots-leak")
@with_interceptor
class CancelLeaksSlot(CallInterceptor):
    """Every tenth cancellation leaks its slot."""

    def on_cancel(self) -> None:
        cancels = self.call.shared["cancels"] = self.call.shared.get("cancels", 0) + 1
        self.call.components.limiter.limit -= cancels % 10 == 0


@fault("every-fourth-call-unavailable", "lifecycle.no-spurious-unavailable", "replay-on-new-stream")
@on_config
def fail_every_fourth_call(call: Call, config: Message) -> None:
    """Every fourth call ends immediately with UNAVAILABLE, however few streams are open."""
    if increment_counter(call.shared, "call_count") % 4 == 0:
        raise RpcStatusError(StatusCode.UNAVAILABLE, "recogniser crashed")


@fault("every-second-call-exhausted", "lifecycle.limit-is-stable", "pts-from-zero")
@on_config
def reject_every_second_call(call: Call, config: Message) -> None:
    """Every second call gets RESOURCE_EXHAUSTED, however few streams are open."""
    if increment_counter(call.shared, "call_count") % 2 == 0:
        raise RpcStatusError(StatusCode.RESOURCE_EXHAUSTED, "out of GPU memory")


def _is_over_limit(error: RpcStatusError | None) -> bool:
    return error is not None and error.code is StatusCode.RESOURCE_EXHAUSTED


@fault("refusal-leaks-slot", "lifecycle.slots-are-freed", "stream-limit", defect="slots-leak")
@on_close
def decrement_limit_on_rejection(call: Call, error: RpcStatusError | None) -> None:
    """Each stream rejected at the limit lowers the limit by one."""
    call.components.limiter.limit -= _is_over_limit(error)
    if error:
        raise error


@fault(
    "limit-queues-silently",
    "lifecycle.limit-refuses-promptly",
    "stream-limit",
    defect="silent-queue",
)
@on_config
async def queue_streams_over_limit(call: Call, config: Message) -> None:
    """A stream over the limit is queued without a response until a slot is free."""
    while call.components.limiter.active >= call.components.limiter.limit:
        await asyncio.sleep(0.05)


@fault("limit-wrong-status", "lifecycle.limit-status", "stream-limit")
@on_close
def return_unavailable_at_limit(call: Call, error: RpcStatusError | None) -> None:
    """A stream over the limit gets UNAVAILABLE."""
    if error:
        raise RpcStatusError(StatusCode.UNAVAILABLE, "busy") if _is_over_limit(error) else error


@fault("shutdown-closes-ok", "lifecycle.shutdown-status", "shutdown")
@on_close
def close_ok_at_shutdown(call: Call, error: RpcStatusError | None) -> None:
    """At shutdown, open streams close with OK, as if they had finished."""
    if error and not call.components.limiter.closed:
        raise error
