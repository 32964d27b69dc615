"""Per-client resource limits and stream admission."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.telemetry import ACTIVE_STREAMS, log

MAX_MESSAGE_BYTES = 4 * 1024 * 1024  # 65 s of audio
MAX_TEXT_BYTES = 10_000  # for TranslateText; equals Amazon Translate's limit
MAX_UNSENT_SENTENCES = 8  # translating or unsent; at this count, audio is not read
UNREAD_AUDIO_BYTES = 256 * 1024  # the HTTP/2 window: 4 s of audio
SHUTDOWN_GRACE_S = 10.0


def make_shutdown_error() -> RpcStatusError:
    return RpcStatusError(StatusCode.UNAVAILABLE, "the server is shutting down; reconnect")


class Drainable(Protocol):
    def start_drain(self) -> None:
        """Start sending pending output, then end the call with UNAVAILABLE."""


class StreamLimiter:
    """Rejects a stream over the limit immediately. gRPC's own limit would queue it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.active = 0
        self.closed = False
        self._running: set[Drainable] = set()

    @property
    def is_idle(self) -> bool:
        """Includes streams relayed to a node, which have pending output but use no slot."""
        return not (self.active or self._running)

    def check_open(self) -> None:
        if self.closed:
            raise make_shutdown_error()

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        self.check_open()
        if self.active >= self.limit:
            raise RpcStatusError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"the limit of {self.limit} streams (--max-streams) is reached; retry later",
            )
        self.active += 1
        try:
            with ACTIVE_STREAMS.track_inprogress():
                yield
        finally:
            self.active -= 1

    @contextmanager
    def register_stream(self, stream: Drainable) -> Iterator[None]:
        self.check_open()
        self._running.add(stream)
        try:
            yield
        finally:
            self._running.remove(stream)

    def close(self) -> None:
        log.info("draining %d streams", len(self._running))
        self.closed = True
        for stream in self._running:
            stream.start_drain()
