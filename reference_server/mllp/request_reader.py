"""Validates the requests of a Transcribe call and applies the quota and the idle timeout."""

import asyncio
from collections.abc import AsyncIterator, Callable

from reference_server.errors import RpcStatusError
from reference_server.limits import make_shutdown_error
from reference_server.messages import Message
from reference_server.mllp.auth import Caller
from reference_server.mllp.messages import StatusError, pb
from reference_server.mllp.usage import make_quota_error
from reference_server.pipeline.stream import make_idle_error

MAX_TOKEN_CHARACTERS = 10_000


def make_format_error(details: str) -> StatusError:
    return StatusError("ERR_WRONG_FORMAT", details)


class RequestReader:
    """On any error the iterator ends normally, so that the decoder emits its pending text."""

    def __init__(self, requests: AsyncIterator[Message], idle_timeout_s: float) -> None:
        self._requests = requests
        self._idle_timeout_s = idle_timeout_s
        self._timeout: asyncio.Timeout | None = None
        self.end_error: RpcStatusError | StatusError | None = None  # raised after the drain

    async def read_system_id(self) -> int | None:
        """Return None if the client sent no request."""
        if (first := await self._read_next()) is None:
            return None
        # A client whose schema has no oneof encodes system_id 0 as an empty message.
        if (payload := first.WhichOneof("payload")) not in ("system_id", None):
            raise make_format_error(f"the first message must contain a system_id, not {payload}")
        return int(first.system_id)

    async def iter_requests(
        self, caller: Caller, consume_quota: Callable[[Caller, int], int]
    ) -> AsyncIterator[Message]:
        """Yield sample-aligned audio, tokens and empty messages."""
        partial_sample = b""
        while (request := await self._read_next()) is not None:
            if request.HasField("system_id"):
                self.end_error = make_format_error("only the first message may contain a system_id")
            elif len(request.token) > MAX_TOKEN_CHARACTERS:
                self.end_error = make_format_error(f"token length exceeds {MAX_TOKEN_CHARACTERS}")
            elif data := request.data:
                if (allowed := consume_quota(caller, len(data))) < len(data):
                    self.end_error = make_quota_error(caller)
                data = partial_sample + data[:allowed]
                aligned_length = len(data) & ~1
                partial_sample = data[aligned_length:]
                if aligned_length:
                    yield pb.TranscribeRequest(data=data[:aligned_length])
            else:
                yield request
        if partial_sample and self.end_error is None:
            self.end_error = make_format_error("data has an odd total length; send 16-bit samples")

    def start_drain(self) -> None:
        self.end_error = self.end_error or make_shutdown_error()
        if self._timeout is not None and not self._timeout.expired():
            self._timeout.reschedule(0)

    async def _read_next(self) -> Message | None:
        if self.end_error is not None:
            return None
        try:
            async with asyncio.timeout(self._idle_timeout_s) as self._timeout:
                return await anext(self._requests, None)
        except TimeoutError:
            self.end_error = self.end_error or make_idle_error(self._idle_timeout_s)
            return None
        finally:
            self._timeout = None
