"""Faults in Transcribe: its statuses, its text and its tokens."""

import asyncio
import html
import re

from reference_server.faults.mllp.interceptors import (
    Call,
    fault,
    has_token,
    intercept_rpc,
    on_request,
    on_text,
)
from reference_server.faults.modifiers import Replacement, increment_counter
from reference_server.faults.registry import SHORT_TIMEOUTS
from reference_server.messages import Message
from reference_server.mllp.api import Responses
from reference_server.mllp.messages import BYTES_PER_S, StatusError, make_text_response, pb

AROUND_SPEECH, AMONG_WORDS = "tokens-around-speech", "tokens-among-words"


@fault(
    "mllp-only-first-stream-consolidates",
    "transcribe.speech-gets-text",
    "utterances",
    args=SHORT_TIMEOUTS,
)
@on_text
def commit_first_stream_only(call: Call, response: Message) -> None:
    """After the server's first stream, text stays in hyp_var."""
    if call.shared.setdefault("first", call) is not call and response.hyp_novar:
        response.hyp_var, response.hyp_novar = response.hyp_novar, ""


@fault(
    "mllp-cancel-breaks-others",
    "transcribe.speech-gets-text",
    "cancel-beside-a-bystander",
    defect="one-stream-harms-all",
)
@intercept_rpc("Transcribe")
async def fail_other_streams_on_cancel(call: Call) -> Responses:
    """When one stream is cancelled, concurrent streams get ERR_RECO."""
    initial_count = call.shared.setdefault("cancels", 0)
    try:
        async for response in call.iter_responses():
            if call.shared["cancels"] > initial_count:
                yield StatusError("ERR_RECO", "the decoder has gone").to_response()
                return
            yield response
    except asyncio.CancelledError, GeneratorExit:  # the latter if the cancel comes during a write
        call.shared["cancels"] += 1
        raise


@fault("mllp-every-second-call-refused", "systems.limit-is-stable", "empty-packet")
@intercept_rpc("Transcribe")
async def reject_every_second_call(call: Call) -> Responses:
    """Every second stream gets ERR_NO_RECO_AVAILABLE, however many decoders are free."""
    if increment_counter(call.shared, "call_count") % 2 == 0:
        yield StatusError("ERR_NO_RECO_AVAILABLE", "recogniser crashed").to_response()
        return
    async for response in call.iter_responses():
        yield response


@fault(
    "mllp-odd-packet-refused", "transcribe.any-packet-size", "packet-sizes", defect="ragged-audio"
)
@on_request
def reject_odd_packet(call: Call, request: Message) -> Replacement:
    """A packet that ends inside a sample gets ERR_WRONG_FORMAT."""
    return [pb.TranscribeRequest(system_id=1)] if len(request.data) % 2 else None


@fault("mllp-any-system-will-do", "transcribe.unknown-system", "unknown-system")
@on_request
def accept_any_system_id(call: Call, request: Message) -> None:
    """An unknown system_id selects the first system."""
    if request.HasField("system_id"):
        request.system_id = 1


@fault("mllp-wrong-format-unreported", "transcribe.wrong-format", "wrong-format")
@on_text
def suppress_format_error(call: Call, response: Message) -> Replacement:
    """A stream in the wrong format closes without an error status."""
    return [] if response.status.code == response.status.ERR_WRONG_FORMAT else None


@fault("mllp-no-details", "transcribe.error-has-details", "unknown-system")
@on_text
def clear_error_details(call: Call, response: Message) -> None:
    """Error statuses have no details."""
    response.status.details = ""


@fault("mllp-no-ongoing-text", "transcribe.ongoing-text", "utterances")
@on_text
def clear_hypothesis(call: Call, response: Message) -> None:
    """hyp_var is always empty."""
    response.hyp_var = ""


@fault(
    "mllp-hangs-after-half-close",
    "transcribe.half-close-ends",
    "unknown-system",
    defect="hang-at-close",
    args=SHORT_TIMEOUTS,
)
@intercept_rpc("Transcribe")
async def block_after_last_response(call: Call) -> Responses:
    """The call stays open after its last response."""
    async for response in call.iter_responses():
        yield response
    await asyncio.Event().wait()


@fault("mllp-no-eos", "transcribe.segments-end", "unknown-system")
@on_text
def clear_eos(call: Call, response: Message) -> None:
    """eos is never set."""
    response.eos = False


@fault(
    "mllp-empty-packet-ignored",
    "transcribe.empty-packet-ends-segment",
    "empty-packet",
    args=SHORT_TIMEOUTS,
)
@on_request
def ignore_empty_packet(call: Call, request: Message) -> Replacement:
    """An empty packet is ignored."""
    return [] if request.HasField("data") and not request.data else None


@fault("mllp-token-escaped", "tokens.returned-unmodified", AROUND_SPEECH, args=SHORT_TIMEOUTS)
@on_request
def escape_tokens(call: Call, request: Message) -> None:
    """Tokens are returned HTML-escaped."""
    if request.token:
        request.token = html.escape(request.token)


@fault(
    "mllp-token-spaces-squeezed", "tokens.returned-unmodified", AROUND_SPEECH, args=SHORT_TIMEOUTS
)
@on_request
def normalise_token_spaces(call: Call, request: Message) -> None:
    """Consecutive spaces in a token are collapsed."""
    if request.token:
        request.token = " ".join(request.token.split())


@fault("mllp-token-twice", "tokens.once", AROUND_SPEECH)
@on_request
def duplicate_tokens(call: Call, request: Message) -> Replacement:
    """Each token is returned twice."""
    return [request, request] if request.token else None


@fault("mllp-tokens-stacked", "tokens.in-order", AROUND_SPEECH)
@on_request
def reorder_tokens(call: Call, request: Message) -> Replacement:
    """Tokens at the same audio position are returned in reverse order."""
    delayed = call.data.setdefault("delayed", [])
    delayed.append(request)
    return [] if request.token else [*delayed[-2::-1], call.data.pop("delayed")[-1]]


@fault("mllp-tokens-at-the-end", "tokens.in-place", AROUND_SPEECH, args=SHORT_TIMEOUTS)
@intercept_rpc("Transcribe")
async def delay_tokens_until_end(call: Call) -> Responses:
    """Tokens are returned only when the stream ends."""
    delayed = []
    async for response in call.iter_responses():
        if has_token(response):
            delayed.append(response)
        else:
            yield response
    for response in delayed:
        yield response


@fault("mllp-tokens-jump-the-queue", "speech.token-among-words", AMONG_WORDS)
@intercept_rpc("Transcribe")
async def move_tokens_before_words(call: Call) -> Responses:
    """A token is returned before earlier words that were not yet committed."""

    def move_token(response: Message) -> None:
        response.hyp_novar = re.sub(r"(.+) (<\w+>)$", r"\2 \1", response.hyp_novar)

    async for response in call.iter_responses(on_response=move_token):
        yield response


@fault("mllp-later-streams-misheard", "speech.words-match", "packet-sizes", args=SHORT_TIMEOUTS)
@on_text
def corrupt_later_streams(call: Call, response: Message) -> None:
    """After the server's first stream, every word is replaced with 'hmm'."""
    if call.shared.setdefault("first", call) is not call:
        response.hyp_novar = re.sub(r"\w+", "hmm", response.hyp_novar)


@fault(
    "mllp-large-packet-dropped", "transcribe.any-packet-size", "packet-sizes", args=SHORT_TIMEOUTS
)
@on_request
def drop_large_packets(call: Call, request: Message) -> Replacement:
    """A packet of more than a second is dropped."""
    return [] if len(request.data) > BYTES_PER_S else None


@fault(
    "mllp-consolidated-text-accumulates",
    "speech.consolidated-once",
    "utterances",
    defect="sentence-twice",
)
@on_text
def repeat_committed_text(call: Call, response: Message) -> None:
    """hyp_novar repeats all previously committed text."""
    if response.hyp_novar:
        response.hyp_novar = f"{call.data.get('text', '')} {response.hyp_novar}".strip()
        call.data["text"] = response.hyp_novar


@fault("mllp-text-crosses-streams", "speech.no-foreign-words", "utterances", defect="shared-state")
@on_text
def send_text_across_streams(call: Call, response: Message) -> Replacement:
    """Each stream also receives the last text committed on any stream."""
    if not response.hyp_novar:
        return None
    previous, call.shared["text"] = call.shared.get("text", ""), response.hyp_novar
    return [make_text_response(previous), response]


@fault("mllp-short-words-dropped", "speech.error-rate", "utterances")
@on_text
def drop_short_words(call: Call, response: Message) -> None:
    """Words of three letters or fewer are dropped."""
    response.hyp_novar = " ".join(word for word in response.hyp_novar.split() if len(word) > 3)
