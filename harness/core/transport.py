"""The interface between a transport and an executor. Messages here are serialised bytes."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Literal, Protocol

from harness.support.addresses import Endpoint
from harness.support.errors import UsageError
from harness.support.redaction import is_secret_name, read_secret, register_secret

# A larger response ends the call with RESOURCE_EXHAUSTED, as in a default gRPC client.
MAX_RESPONSE_BYTES = 4 * 1024 * 1024
# A call is aborted when its unwritten requests exceed this size: the server has stopped reading.
MAX_BACKLOG_BYTES = 8 * 1024 * 1024

Metadata = Sequence[tuple[str, str | bytes]]

# What ended a call: a status from the server, a connection failure, a cancellation by the script,
# or a time or size limit of the harness.
ClosedBy = Literal["server", "connection", "client", "harness"]


class Call(Protocol):
    """One open RPC. No method blocks, and all do nothing once the call has closed."""

    @property
    def backlog_bytes(self) -> int:
        """Bytes passed to `send` that flow control or the socket has not yet accepted."""

    def send(self, message: bytes) -> None: ...

    def half_close(self) -> None:
        """Ends the request stream after the requests already passed to `send`."""

    def cancel(self) -> None: ...

    def drop(self) -> None:
        """Closes the call's connection without ending the call first."""


class Listener(Protocol):
    """Receives a `Call`'s events. `now` is `time.monotonic()` when the bytes were read."""

    def advance(self, now: float) -> float | None:
        """Runs the steps that are due. Returns the next due time, or None if finished."""

    def on_headers(self, now: float, headers: Metadata) -> None:
        """Receives the response headers, if the server sends any."""

    def on_message(self, now: float, message: bytes) -> bool:
        """Returns True if this ended a wait, so that `advance` is due at once."""

    def on_close(self, now: float, code: str, details: str, by: ClosedBy) -> None:
        """Receives the final status. `code` is a name such as "OK". Later calls are ignored."""


def build_request_metadata(endpoint: Endpoint) -> list[tuple[str, str | bytes]]:
    secret_headers = [
        (header, read_secret(variable, f"the value of the '{header}' header"))
        for header, variable in endpoint.secret_metadata
    ]
    metadata: list[tuple[str, str | bytes]] = []
    for header, value in (*endpoint.metadata, *secret_headers):
        if header.endswith("-bin"):
            metadata.append((header, decoded := _decode_binary_value(value)))
            if (header, value) in secret_headers or is_secret_name(header):
                with suppress(UnicodeDecodeError):  # a server would echo text in its decoded form
                    register_secret(decoded.decode())
        elif re.fullmatch(r"[ -~]*", value):
            metadata.append((header, value))
        else:
            raise UsageError(f"The value of the '{header}' header must be printable ASCII.")
    return metadata


@cache
def get_user_agent() -> str:
    return f"hibiki-harness/{version('hibiki-harness')}"


def _decode_binary_value(value: str) -> bytes:
    """Decodes standard or URL-safe base64, padded or not. Other text is sent as UTF-8."""
    try:
        return base64.b64decode(value + "=" * (-len(value) % 4), altchars=b"-_", validate=True)
    except ValueError:
        return value.encode()
