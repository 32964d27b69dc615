"""Legal variants of the TranslateStream service."""

import asyncio
from argparse import Namespace
from bisect import bisect_left, bisect_right
from collections import deque
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.modifiers import (
    Replacement,
    combine_with,
    with_options,
    with_profile,
    with_schema,
)
from reference_server.faults.registry import variant

# A group has at most one variant each for partials, live updates, segmentation and PTS.
from reference_server.faults.translate.duration import ignore_pauses
from reference_server.faults.translate.interceptors import (
    Call,
    CallInterceptor,
    is_audio,
    is_silent,
    make_control,
    on_close,
    on_config,
    on_live,
    on_partial,
    on_request,
    on_response,
    with_interceptor,
)
from reference_server.messages import Message, pb
from reference_server.pipeline.live import MAX_ROWS

_UNKNOWN_FIELD = b"\xfa\x07\x03new"  # field 127, a string


@variant("unchanged", "early-next-tier trailers-only")
@with_options
def use_defaults(options: Namespace) -> None:
    """The unmodified server, which starts the next tier early and sends trailers-only errors."""


@variant("no-previews", "no-previews", group="terse")
@on_response
def send_sentences_only(call: Call, response: Message) -> Replacement:
    """Only sentences are sent: no partial and no live update."""
    return None if response.HasField("sentence") else []


@variant("partials-in-source", "partials-in-source", group="chatty")
@on_response
def send_source_partials(call: Call, response: Message) -> Replacement:
    """Partials contain the recognised words in the source language."""
    rows = response.live.lines
    if rows and not rows[-1].translation:
        return [response, pb.TranslateStreamResponse(partial={"text": rows[-1].text})]
    return [] if response.HasField("partial") else None


@variant("partials-shrink", "partials-shrink", group="choppy")
@on_partial
def shrink_partials(call: Call, partial: Message) -> Replacement:
    """Each partial is followed by a shorter one, and then by an empty one."""
    texts = (partial.text, partial.text[: len(partial.text) // 2], "")
    return [pb.TranslateStreamResponse(partial={"text": text}) for text in texts]


@variant("live-on-change", "live-on-change", group="choppy")
@on_live
def send_update_on_change(call: Call, live: Message) -> Replacement:
    """A live update is sent only when its rows have changed."""
    rows = [(row.text, row.translation) for row in live.lines]
    is_unchanged, call.data["rows"] = call.data.get("rows", []) == rows, rows
    return [] if is_unchanged else None


@variant("silence-rows", "silence-rows", group="chatty")
@on_live
def insert_silence_rows(call: Call, live: Message) -> None:
    """An empty row begins the live view and follows each committed row."""
    for index in reversed(range(len(live.lines) + 1)):
        if index == 0 or live.lines[index - 1].translation:
            live.lines.insert(index, pb.TranscriptLine(speaker=-2))


@variant("no-trailing-row", "no-trailing-row", group="merging")
@on_live
def move_trailing_row_to_buffer(call: Call, live: Message) -> None:
    """All rows are committed; uncommitted words are in buffer_transcription."""
    if len(live.lines) > min(call.sentences, MAX_ROWS):
        live.buffer_transcription = f"{live.lines.pop().text} {live.buffer_transcription}"


@variant("two-rows-shown", "oldest-rows-dropped", group="uneven")
@on_live
def limit_to_two_rows(call: Call, live: Message) -> None:
    """Only the newest two rows are sent."""
    del live.lines[:-2]


@variant("trailing-row-alone", "oldest-rows-dropped", group="lagging")
@on_live
def drop_committed_rows(call: Call, live: Message) -> None:
    """A row is removed from the live view as soon as it is committed."""
    del live.lines[: min(call.sentences, MAX_ROWS)]


@variant("stale-after-sentence", "stale-live", group="timed")
@with_interceptor
class StaleAfterSentence(CallInterceptor):
    """For 1 s after a sentence, its words are in both its row and the trailing row."""

    _stale = ""
    _stale_until_s = 0.0

    async def on_response(self, response: Message) -> Replacement:
        age_s, rows = self.call.age_s, response.live.lines
        if response.HasField("sentence"):
            self._stale, self._stale_until_s = response.sentence.source_text, age_s + 1
        elif response.HasField("live") and age_s < self._stale_until_s:
            uncommitted = rows.pop().text if len(rows) > min(self.call.sentences, MAX_ROWS) else ""
            rows.add(text=f"{self._stale} {uncommitted}".strip())
        return None


@variant("live-view-lags", "stale-live", group="plain")
@on_live
def delay_live_updates(call: Call, live: Message) -> Replacement:
    """Every live update is delayed by 1 s."""
    call.send(pb.TranslateStreamResponse(live=live), delay_s=1)
    return []


@variant("diarization-ignored", "diarization-ignored", group="terse")
@on_config
def ignore_diarization(call: Call, config: Message) -> None:
    """enable_diarization is ignored."""
    config.enable_diarization = False


@variant("several-for-one", "several-for-one", group="choppy")
@with_profile
def split_every_three_words() -> dict[str, Any]:
    """A sentence has three words at most."""
    return {"skip_post_stitcher": True, "smart_chunking": False, "pre_buffer_max_words": 3}


@variant("one-for-several", "one-for-several", group="merging")
@combine_with(ignore_pauses)
@with_profile
def merge_utterances() -> dict[str, Any]:
    """Without a flush, a sentence spans about 10 s of speech, regardless of pauses."""
    return {"smart_chunking": False, "max_sentence_s": 8}


@variant("cut-every-five-words", "other-cuts", group="uneven")
@combine_with(ignore_pauses)
@with_profile
def split_every_five_words() -> dict[str, Any]:
    """A sentence ends after five words, so it may span two utterances."""
    return {"skip_post_stitcher": True, "smart_chunking": False, "pre_buffer_max_words": 5}


@variant("commits-on-timer", "other-cuts", group="timed")
@on_request
def commit_on_timer(call: Call, request: Message) -> None:
    """Pending speech is committed when the next chunk is 700 ms overdue."""
    if is_audio(request):
        if timer := call.data.get("timer"):
            timer.cancel()
        call.data["timer"] = asyncio.get_running_loop().call_later(
            0.7 + call.chunk_ms / 1000, call.inject_request, make_control(flush=True)
        )


class _ChunkTracker(CallInterceptor):
    """Records recent chunks, and extends each sentence's span to chunk boundaries."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._chunks: deque[tuple[int, int, bool]] = deque(maxlen=4000)

    async def on_request(self, request: Message) -> Replacement:
        if (chunk := request.audio_chunk).pts_end_ms or chunk.pts_start_ms:
            self._chunks.append((chunk.pts_start_ms, chunk.pts_end_ms, is_silent(request)))
        return None

    async def on_response(self, response: Message) -> Replacement:
        sentence, chunks = response.sentence, list(self._chunks)
        if chunks and (sentence.src_pts_start_ms or sentence.src_pts_end_ms):
            first = bisect_right(chunks, sentence.src_pts_start_ms, key=lambda chunk: chunk[0]) - 1
            last = bisect_left(chunks, sentence.src_pts_end_ms, key=lambda chunk: chunk[1])
            first, last = self.extend(max(first, 0), min(last, len(chunks) - 1), chunks)
            sentence.src_pts_start_ms, sentence.src_pts_end_ms = chunks[first][0], chunks[last][1]
        return None

    def extend(self, first: int, last: int, chunks: list[tuple[int, int, bool]]) -> tuple[int, int]:
        return first, last


@variant("pts-on-chunk-edges", "pts-on-chunk-edges", group="choppy")
@with_interceptor
class PtsOnChunkEdges(_ChunkTracker):
    """A span runs from the start of its first chunk to the end of its last."""


@variant("pts-with-silence", "pts-with-silence", group="chatty")
@with_interceptor
class PtsWithSilence(_ChunkTracker):
    """A span includes all adjacent silence that has been received."""

    def extend(self, first: int, last: int, chunks: list[tuple[int, int, bool]]) -> tuple[int, int]:
        while first > 0 and chunks[first - 1][2]:
            first -= 1
        while last + 1 < len(chunks) and chunks[last + 1][2]:
            last += 1
        return first, last


@variant("tail-after-half-close", "tail-after-half-close", group="terse")
@with_interceptor
class TailAfterHalfClose(CallInterceptor):
    """A half-close without end commits the pending speech, like end."""

    async def on_half_close(self) -> Replacement:
        return [make_control(end=True)] if self.call.config else None


@variant("error-after-end", "error-after-end", group="terse")
@with_interceptor
class ErrorAfterEnd(CallInterceptor):
    """Audio after end gets FAILED_PRECONDITION after the final sentences are sent."""

    _late_audio = False

    async def on_request(self, request: Message) -> Replacement:
        self._late_audio |= self.call.ended and is_audio(request)
        return None

    async def on_close(self, error: RpcStatusError | None) -> Replacement:
        if self._late_audio:
            raise RpcStatusError(StatusCode.FAILED_PRECONDITION, "audio came after end")
        return await super().on_close(error)


@variant("slow", "slow", group="lagging")
@with_interceptor
class RequestDelayer(CallInterceptor):
    """Every request is processed after a delay of 2.5 s."""

    delay_s = 2.5

    async def on_request(self, request: Message) -> Replacement:
        self.call.inject_request(request, self.delay_s)
        return []

    async def on_half_close(self) -> Replacement:
        await asyncio.sleep(self.delay_s + 0.1)
        return None


@with_schema
def _add_vendor_field(file: FileDescriptorProto) -> None:
    for message in file.message_type:
        message.field.add(name="vendor_note", number=127, type=FieldDescriptorProto.TYPE_STRING)


@variant("extra-fields", "extra-fields", group="plain")
@combine_with(_add_vendor_field)
@on_response
def add_unknown_fields(call: Call, response: Message) -> Replacement:
    """Every message has an unknown field, and an unknown payload follows each sentence."""
    for message in (
        response,
        getattr(response, response.WhichOneof("payload")),
        *response.live.lines,
    ):
        message.MergeFromString(_UNKNOWN_FIELD)
    unknown_response = pb.TranslateStreamResponse.FromString(_UNKNOWN_FIELD)
    return [response, unknown_response] if response.HasField("sentence") else None


@variant("headers-before-refusal", "trailers-only", group="plain")
@on_close
async def send_headers_before_error(call: Call, error: RpcStatusError | None) -> None:
    """An error status follows response headers instead of being trailers-only."""
    if error:
        with suppress(grpc.aio.UsageError):  # they have been sent already
            await call.context.send_initial_metadata(())
        raise error


@variant("unknown-model-refused", group="plain")
@on_config
def reject_unknown_model(call: Call, config: Message) -> None:
    """An unknown whisper_model gets NOT_FOUND immediately."""
    if config.whisper_model not in ("", *call.components.recogniser.models):
        raise RpcStatusError(StatusCode.NOT_FOUND, "no such model")


@variant("mocked-models", args="--skip speech")
@on_response
def use_placeholder_text(call: Call, response: Message) -> Replacement:
    """Every sentence has the same placeholder text, as with mocked models. Use `--skip speech`."""
    if not response.HasField("sentence"):
        return []
    response.sentence.source_text, response.sentence.translated_text = "mock text", "mock result"
    return None
