"""The conformance transport: grpcio's blocking client, with its threads feeding an asyncio loop.

The asyncio client is not used: it can report INTERNAL in place of the true status when a server
ends a call during a write.
"""

import asyncio
import contextlib
import logging
import queue
import re
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import grpc

from harness.core.events import Closed
from harness.core.executor import ScriptExecutor
from harness.core.transport import (
    MAX_RESPONSE_BYTES,
    ClosedBy,
    build_request_metadata,
    get_user_agent,
)
from harness.support.addresses import LOOPBACK, Endpoint

logger = logging.getLogger(__name__)

MAX_QUEUED_RESPONSES = 4  # limits the responses queued between a reader thread and the loop
SMALL_WINDOW_BYTES = 64

# grpcio fails the calls of a lost connection slightly before it updates the channel's state.
STATE_CHANGE_TIMEOUT_S = 1.0

_WRAPPER = r"(Stream removed \()?"
_RESPONSE_TOO_LARGE = re.compile(_WRAPPER + "CLIENT: Received message larger than max")
_STREAM_ERROR = re.compile(
    _WRAPPER + r"((RST_STREAM \()?Received RST_STREAM with error code \d"
    r"|Received http2 header with status: \d|No status received$"
    "|Compression bit set but no encoding configured|Decompression failed due to)"
)
_CONNECTION_ERROR = re.compile(
    "Stream removed|failed to connect to all addresses|errors resolving|DNS resolution failed"
    "|Socket closed|Connection reset|Broken pipe|(recv|send)msg:|GOAWAY received"
)
_TRANSPORT_CODES = ("UNAVAILABLE", "INTERNAL", "UNKNOWN", "CANCELLED", "RESOURCE_EXHAUSTED")
_HTTP_ERROR_CODES = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED")


def open_channel(
    endpoint: Endpoint, via: str | None = None, *, has_small_window: bool = False
) -> grpc.Channel:
    """Opens a channel with its own connection, to the relay address `via` if there is one.

    With `has_small_window`, the server's writes block as soon as the client stops reading.
    """
    user_agent = dict(build_request_metadata(endpoint)).get("user-agent", get_user_agent())
    options: list[tuple[str, Any]] = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        # With no service config, only calls that the server never processed are retried.
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.primary_user_agent", user_agent),
        ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
        ("grpc.default_authority", endpoint.request_authority),
    ]
    if has_small_window:
        options += [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", SMALL_WINDOW_BYTES)]
    address = f"dns:///{via or endpoint.address}"
    if endpoint.socket_path and not via:
        address = quote(endpoint.address, safe="/:")
    logger.debug("Opening a %s channel to %s", "TLS" if endpoint.tls else "plaintext", address)
    if (tls := endpoint.tls) is None:
        return grpc.insecure_channel(address, options)
    files = (tls.ca or ssl.get_default_verify_paths().cafile, tls.key, tls.certificate)
    roots, key, chain = (Path(file).read_bytes() if file else None for file in files)
    options.append(("grpc.ssl_target_name_override", endpoint.tls_server_name))
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots, key, chain), options)


async def run_executor(
    executor: ScriptExecutor,
    endpoint: Endpoint,
    channel: grpc.Channel | None = None,
    read_delay_s: float = 0,
) -> Closed:
    """Runs `executor` until its call closes. Cancelling the task cancels the call.

    Without `channel`, the call has its own connection. No response is read for `read_delay_s`.
    """
    async with contextlib.AsyncExitStack() as stack:
        relay = None
        if executor.call_spec.drops_connection:
            relay = await stack.enter_async_context(Relay(endpoint))
        if channel is None:
            via = relay.address if relay else None
            channel = open_channel(endpoint, via, has_small_window=read_delay_s > 0)
            stack.callback(channel.close)
        call = _Call(channel, executor, relay, read_delay_s)
        try:
            return await call.finished
        except asyncio.CancelledError:
            executor.cancel(time.monotonic(), "interrupted")
            raise


class _Call:
    def __init__(
        self,
        channel: grpc.Channel,
        executor: ScriptExecutor,
        relay: Relay | None,
        read_delay_s: float,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = channel
        self._executor = executor
        self._relay = relay
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued_bytes = self._written_bytes = 0  # each has one writing thread
        self._response_slots = threading.Semaphore(MAX_QUEUED_RESPONSES)
        self._timer: asyncio.TimerHandle | None = None
        self.finished: asyncio.Future[Closed] = self._loop.create_future()

        method: grpc.StreamStreamMultiCallable[bytes, bytes]
        method = channel.stream_stream(executor.call_spec.method)
        self._rpc: Any = method(self._iter_requests(), metadata=tuple(executor.call_spec.metadata))
        executor.closed_callback = self._finish
        executor.ready_callback = self._advance_soon
        executor.start(self, time.monotonic())
        if read_delay_s:  # the rules must not attribute the delay to the server
            executor.record_pause(time.monotonic(), read_delay_s)
        threading.Thread(target=self._read_responses, args=(read_delay_s,), daemon=True).start()
        self._advance_soon()

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    def send(self, message: bytes) -> None:
        self._queued_bytes += len(message)
        self._requests.put(message)

    def half_close(self) -> None:
        self._requests.put(None)

    def cancel(self) -> None:
        self._rpc.cancel()

    def drop(self) -> None:
        assert self._relay is not None, "a Drop step requires CallSpec.drops_connection"
        self._relay.reset_connection()

    def _finish(self, closed: Closed) -> None:
        if not self.finished.done():
            self.finished.set_result(closed)
        # Unblocks the writer only after the call has ended. Earlier, it would send a half-close.
        self._rpc.add_done_callback(lambda _: self._requests.put(None))
        if self._timer:
            self._timer.cancel()

    def _advance_soon(self) -> None:
        self._loop.call_soon(self._run_callback, self._advance)

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due := self._executor.advance(time.monotonic())) is not None:
            self._timer = self._loop.call_at(due, self._run_callback, self._advance)

    def _dispatch_message(self, at: float, message: bytes) -> None:
        self._response_slots.release()
        if self._executor.on_message(at, message):
            self._advance()

    def _run_callback(self, callback: Callable[..., None], *arguments: Any) -> None:
        """Propagates an exception from `callback` to `finished`, so that the run does not hang."""
        try:
            callback(*arguments)
        except Exception as error:
            if self.finished.done():
                raise
            self.finished.set_exception(error)

    def _iter_requests(self) -> Iterator[bytes]:
        while (message := self._requests.get()) is not None:
            yield message
            self._written_bytes += len(message)

    def _read_responses(self, delay_s: float) -> None:
        def post(*call: Any) -> None:
            self._loop.call_soon_threadsafe(self._run_callback, *call)

        with contextlib.suppress(RuntimeError):  # the loop has closed
            headers = tuple(self._rpc.initial_metadata() or ())
            post(self._executor.on_headers, time.monotonic(), headers)
            time.sleep(delay_s)
            with contextlib.suppress(grpc.RpcError):
                for message in self._rpc:
                    at = time.monotonic()
                    self._response_slots.acquire()
                    post(self._dispatch_message, at, message)
            code, details = self._rpc.code().name, self._rpc.details() or ""
            closed_at = time.monotonic()
            by = find_status_origin(self._channel, code, details)
            post(self._executor.on_close, closed_at, code, details, by)


# Determines whether a call's status came from the server or from grpcio itself. grpcio exposes no
# such flag. A status is attributed to grpcio only if it has a code that grpcio generates, starts
# with grpcio's own text, and is consistent with the state of the connection.
def find_status_origin(channel: grpc.Channel, code: str, details: str) -> ClosedBy:
    """May block for STATE_CHANGE_TIMEOUT_S."""
    if code == "RESOURCE_EXHAUSTED" and _RESPONSE_TOO_LARGE.match(details):
        return "harness"
    if code in _TRANSPORT_CODES + _HTTP_ERROR_CODES and _STREAM_ERROR.match(details):
        return "connection"
    if code in _TRANSPORT_CODES and _CONNECTION_ERROR.match(details):
        # A server may forward this text from its own backend, over a healthy connection.
        is_parse_error = code != "UNAVAILABLE" and details.startswith("Stream removed")
        return "connection" if is_parse_error or not _is_still_connected(channel) else "server"
    return "server"


def _is_still_connected(channel: Any) -> bool:
    # The public `subscribe` polls on a thread that raises if the channel is closed meanwhile.
    core_channel, ready = channel._channel, grpc.ChannelConnectivity.READY.value[0]
    with contextlib.suppress(ValueError):  # the channel is closed
        core_channel.watch_connectivity_state(ready, time.time() + STATE_CHANGE_TIMEOUT_S)
        return bool(core_channel.check_connectivity_state(False) == ready)
    return False


class Relay:
    """Forwards one TCP connection, so that a script can reset it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._writers: list[asyncio.StreamWriter] = []
        self.address = ""

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._on_connection, LOOPBACK, 0)
        self.address = f"{LOOPBACK}:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        self.reset_connection()

    def reset_connection(self) -> None:
        """Sends a TCP reset, as after a crash of the client's host."""
        self._server.close()
        for writer in self._writers:
            with contextlib.suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                connection = writer.get_extra_info("socket")
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            writer.transport.abort()

    async def _on_connection(
        self, client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter
    ) -> None:
        self._server.close()  # accepts only one connection
        self._writers.append(client_writer)
        with contextlib.suppress(OSError, asyncio.CancelledError):
            endpoint = self._endpoint
            server_reader, server_writer = await (
                asyncio.open_unix_connection(endpoint.socket_path)
                if endpoint.socket_path
                else asyncio.open_connection(endpoint.host, endpoint.port)
            )
            self._writers.append(server_writer)
            await asyncio.gather(
                _copy_bytes(client_reader, server_writer), _copy_bytes(server_reader, client_writer)
            )
        client_writer.close()


async def _copy_bytes(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()
    sink.close()
