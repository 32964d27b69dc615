"""The schema of a stream in an MLLP scenario. Each stream is one call, of any RPC."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from harness.mllp.alignment import MAX_TOKENS
from harness.mllp.messages import (
    BYTES_PER_MS,
    DEFAULT_PACKET_BYTES,
    LIMITED_ROLES,
    NODE_RPCS,
    Credential,
    Expectation,
    Role,
    Rpc,
)
from harness.protocol.steps import (
    MAX_STEPS,
    BaseStep,
    Duration,
    StreamSpec,
    find_step_errors,
    get_clip_duration_ms,
)
from harness.support.config_files import KeyPath, StrictStruct

MAX_PACKETS_PER_S = 1000
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]

_RPC_BY_EXPECTATION: dict[str, Rpc] = {
    "decoders-in-use": "systems",
    "node-listed": "list-nodes",
    "node-gone": "list-nodes",
    "no-such-node": "remove-node",
}


class DelayedToken(StrictStruct):
    """A token that is injected `after_ms` into the audio of the following steps."""

    text: str
    after_ms: Duration = 0


class Step(BaseStep):
    """Exactly one key is set."""

    say: str | None = None
    begin_saying: str | None = None  # the first half of a clip's words
    silence: Duration | None = None
    idle: Duration | None = None  # nothing is sent
    token: str | DelayedToken | None = None
    # consolidated: silence is sent until the text is consolidated. eos: nothing is sent.
    wait: Literal["consolidated", "eos"] | None = None
    hold_until: str | None = None  # silence is sent until the call of this name has closed

    @property
    def injected_token(self) -> DelayedToken | None:
        return DelayedToken(self.token) if isinstance(self.token, str) else self.token

    @property
    def speech_source(self) -> str | None:
        return self.begin_saying if self.say is None else self.say

    def get_duration_ms(self, directory: Path) -> int:
        if self.speech_source is not None:
            return get_clip_duration_ms(self.speech_source)
        return self.silence or self.idle or 0


StepKeyword = Literal[
    "system", "unknown_system", "empty", "half_sample", "half_close", "cancel", "drop"
]


class MllpSpec(StreamSpec, kw_only=True):
    call: Rpc = "transcribe"
    account: Role = "main"
    credential: Credential = "valid"
    expect: Expectation | None = None
    steps: Annotated[tuple[StepKeyword | Step, ...], msgspec.Meta(max_length=MAX_STEPS)] = ()
    # The sizes in a list are used in rotation.
    packet_bytes: Size | Annotated[tuple[Size, ...], msgspec.Meta(min_length=1)] = (
        DEFAULT_PACKET_BYTES
    )
    paced: bool = True

    @property
    def packet_sizes(self) -> tuple[int, ...]:
        return (self.packet_bytes,) if isinstance(self.packet_bytes, int) else self.packet_bytes

    @property
    def changes_nodes(self) -> bool:
        """Any other add or remove call sends an empty host, so it cannot change a node."""
        is_authorised = self.account == "admin" and self.credential == "valid"
        return is_authorised and self.call in ("add-node", "remove-node")

    def get_implied_needs(self) -> Iterator[str]:
        if self.account in LIMITED_ROLES:
            yield "quota"
        if self.changes_nodes:
            yield "nodes"
        if self.copies == "limit" or self.expect in ("decoders-in-use", "no-decoder"):
            yield "decoders"
        if self.call in NODE_RPCS:
            yield "node-rpcs"
            if self.account == "main" and self.credential == "valid":
                yield "plain-account"
        if self.account != "main":
            yield f"{self.account}-account"
        if self.credential == "expired":
            yield "brief-token"

    def find_validation_errors(self, directory: Path) -> Iterator[tuple[KeyPath, str]]:
        if bool(self.steps) != (self.call == "transcribe"):
            yield (), "`steps` is required with `call: transcribe`, and is not allowed otherwise."
        if self.expect and self.call != (
            call := _RPC_BY_EXPECTATION.get(self.expect, "transcribe")
        ):
            yield ("expect",), f"'{self.expect}' requires `call: {call}`."
        if self.call == "login" and self.credential == "expired":
            yield ("credential",), "'expired' applies to tokens, so not to `call: login`."
        if (
            sum(self.packet_sizes) * MAX_PACKETS_PER_S
            < len(self.packet_sizes) * BYTES_PER_MS * 1000
        ):
            yield ("packet_bytes",), "the mean size must be at least 32 bytes. Add a larger size."
        yield from find_step_errors(self.steps, directory)
        tokens: list[str] = []
        for index, step in enumerate(self.steps):
            if isinstance(step, Step) and (token := step.injected_token) is not None:
                if error := _validate_token(token.text, tokens):
                    yield ("steps", index), error
                tokens.append(token.text)


def _validate_token(text: str, earlier_tokens: list[str]) -> str | None:
    if len(earlier_tokens) >= MAX_TOKENS:
        return f"a stream injects at most {MAX_TOKENS} tokens."
    if len(text) < 3 or not re.search(r"[<>{}#@|=]", text):
        return "a token needs 3 or more characters and one of <>{}#@|= to differ from speech."
    if any(text in other or other in text for other in earlier_tokens):
        return f"token '{text}' contains, or is contained in, an earlier token of the stream."
    return None
