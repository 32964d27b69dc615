"""Legal variants of the MLLP service."""

import asyncio
import math
import re
import time
from typing import Any

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.mllp.interceptors import (
    Call,
    get_token,
    has_token,
    intercept_rpc,
    on_login,
    on_text,
    variant,
    with_authenticator,
)
from reference_server.faults.modifiers import Proxy, Replacement
from reference_server.messages import Context, Message
from reference_server.mllp.api import Requests, Responses
from reference_server.mllp.auth import Authenticator, make_denied_error
from reference_server.mllp.messages import make_text_response

TEXT_SCENARIOS = "utterances packet-sizes half-close tokens-around-speech tokens-among-words"
_TOKEN = re.compile(r"[<{#].*")


@variant("mllp-word-by-word", scenarios=TEXT_SCENARIOS)
@on_text
def commit_word_by_word(call: Call, response: Message) -> Replacement:
    """Text is committed one word at a time, in lower case, without status or eos."""
    if response.status.code or has_token(response) or not response.hyp_novar:
        return None
    messages = [
        make_text_response(f" {word.lower()} ") for word in re.findall(r"\w+", response.hyp_novar)
    ]
    for message in messages:
        message.ClearField("status")
    return messages


@variant("mllp-wild-ongoing-text", scenarios=TEXT_SCENARIOS)
@on_text
def corrupt_hypothesis(call: Call, response: Message) -> None:
    """hyp_var is unrelated to the committed text."""
    response.hyp_var = response.hyp_var[::-1]


@variant("mllp-tokens-in-ongoing-text", scenarios=TEXT_SCENARIOS)
@on_text
def return_tokens_in_hypothesis(call: Call, response: Message) -> None:
    """A token is returned in hyp_var and never committed."""
    if token := _TOKEN.search(response.hyp_novar):
        response.hyp_novar, response.hyp_var = response.hyp_novar[: token.start()], token[0]


@variant("mllp-tokens-shown-first", scenarios=TEXT_SCENARIOS)
@on_text
def send_tokens_in_hypothesis_first(call: Call, response: Message) -> Replacement:
    """A token appears in hyp_var before it is committed."""
    preview = make_text_response(hypothesis=response.hyp_novar)
    return [preview, preview, response] if has_token(response) else None


@variant("mllp-slow-and-drops-tail", "slow", scenarios=TEXT_SCENARIOS)
@intercept_rpc("Transcribe")
async def delay_text_and_drop_tail(call: Call) -> Responses:
    """Committed text is delayed by 2.5 s, and text pending at a half-close is dropped."""
    requests, half_closed = call.requests, asyncio.Event()

    async def read_ahead() -> None:
        async for request in requests:
            queue.put_nowait(request)
        half_closed.set()
        queue.put_nowait(None)

    async def iter_queue() -> Requests:
        while (request := await queue.get()) is not None:
            yield request

    queue: asyncio.Queue[Message] = asyncio.Queue()
    read_task, call.requests = asyncio.create_task(read_ahead()), iter_queue()
    try:
        async for response in call.iter_responses():
            await asyncio.sleep(2.5 if response.eos else 0)
            if response.status.code or not half_closed.is_set():
                yield response
    finally:
        read_task.cancel()


@variant("mllp-bad-login-denied", scenarios="bad-logins")
@on_login
def reject_login_with_status(call: Call, response: Message) -> None:
    """A failed login ends with PERMISSION_DENIED."""
    if response.code:
        raise RpcStatusError(StatusCode.PERMISSION_DENIED, "wrong user or password")


@variant("mllp-brief-tokens", scenarios="no-valid-token token-used-again expired-token utterances")
@with_authenticator
class ShortLifetimeAuthenticator(Proxy):
    """Every token expires after 2 s."""

    def __init__(self, inner: Authenticator) -> None:
        super().__init__(inner)
        self._expiries: dict[str, int] = {}

    def log_in(self, user: str, password: str) -> Any:
        if login := self.inner.log_in(user, password):
            self._expiries[login[0]] = min(login[1], math.ceil(time.time()) + 2)
        return login and (login[0], self._expiries[login[0]])

    def authenticate(self, context: Context) -> Any:
        if time.time() >= self._expiries.get(get_token(context), math.inf):
            raise make_denied_error("the auth token has expired; call GetAuthToken")
        return self.inner.authenticate(context)
