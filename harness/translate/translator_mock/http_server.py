"""Serves HTTP/1.1 and cleartext HTTP/2 (prior knowledge) on one port.

aiohttp has no HTTP/2, so `h2` handles those connections. Hypercorn has both, but it does not tell a
handler that the client closed the connection, and it cannot reset a stream.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol, cast
from urllib.parse import unquote

import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import h2.settings
from aiohttp import web

MAX_REQUEST_BYTES = 1 << 20
MAX_CONCURRENT_STREAMS = 10_000  # on one connection; a client would queue any others
_HTTP2_PREFACE_START = b"PRI "


class RequestTooLargeError(Exception):
    pass


class HttpCall(Protocol):
    """One request and its response. Its handler is cancelled if the client abandons it."""

    method: str
    path: str  # percent-decoded, without the query
    headers: Mapping[str, str]  # lower-case names are valid keys
    http_version: str

    async def read_body(self) -> bytes:
        """Raises RequestTooLargeError."""

    async def start_response(self, status: int, headers: Mapping[str, str]) -> None: ...

    async def write(self, data: bytes, *, is_last: bool = False) -> None: ...

    def abort(self) -> None:
        """End an incomplete response, as a network failure would."""


CallHandler = Callable[[HttpCall], Coroutine[Any, Any, None]]


@asynccontextmanager
async def serve_http(
    app: web.Application, handle_call: CallHandler, host: str, port: int
) -> AsyncIterator[int]:
    """Yield the bound port. `app` routes HTTP/1.1 only, and `handle_call` gets the rest."""

    async def handle_http1_request(request: web.Request) -> web.StreamResponse:
        call = _Http1Call(request)
        with suppress(ConnectionError):
            await handle_call(call)
        return call.response

    app.router.add_route("*", "/{path:.*}", handle_http1_request)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    http1_factory = cast(Callable[[], asyncio.Protocol], runner.server)
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: _ProtocolDetector(http1_factory, lambda: _Http2Connection(handle_call)),
            host,
            port,
            backlog=1024,
        )
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            server.close_clients()
    finally:
        await runner.cleanup()


class _ProtocolDetector(asyncio.Protocol):
    def __init__(
        self,
        http1_factory: Callable[[], asyncio.Protocol],
        http2_factory: Callable[[], asyncio.Protocol],
    ) -> None:
        self._http1_factory, self._http2_factory = http1_factory, http2_factory
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) >= len(_HTTP2_PREFACE_START):
            is_http2 = self._received.startswith(_HTTP2_PREFACE_START)
            protocol = self._http2_factory() if is_http2 else self._http1_factory()
            self._transport.set_protocol(protocol)
            protocol.connection_made(self._transport)
            protocol.data_received(self._received)


class _Http1Call:
    http_version = "1.1"

    def __init__(self, request: web.Request) -> None:
        self.method, self.path = request.method, request.path
        self.headers: Mapping[str, str] = request.headers
        self.response = web.StreamResponse()
        self._request = request

    async def read_body(self) -> bytes:
        try:
            return await self._request.clone(client_max_size=MAX_REQUEST_BYTES).read()
        except web.HTTPRequestEntityTooLarge:
            raise RequestTooLargeError from None

    async def start_response(self, status: int, headers: Mapping[str, str]) -> None:
        self.response = web.StreamResponse(status=status, headers=headers)
        await self.response.prepare(self._request)

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        await (self.response.write_eof(data) if is_last else self.response.write(data))

    def abort(self) -> None:
        if transport := self._request.transport:
            transport.close()


class _Http2Connection(asyncio.Protocol):
    def __init__(self, handle_call: CallHandler) -> None:
        config = h2.config.H2Configuration(client_side=False, header_encoding="latin-1")
        self.state = h2.connection.H2Connection(config)
        self.state.local_settings = h2.settings.Settings(
            client=False,
            initial_values={
                h2.settings.SettingCodes.MAX_CONCURRENT_STREAMS: MAX_CONCURRENT_STREAMS
            },
        )
        self.window_updated = asyncio.Event()
        self._handle_call = handle_call
        self._calls: dict[int, tuple[_Http2Call, asyncio.Task[None]]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.state.initiate_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        for _, task in self._calls.values():
            task.cancel()

    def data_received(self, data: bytes) -> None:
        try:
            for event in self.state.receive_data(data):
                self._on_event(event)
        except h2.exceptions.ProtocolError:
            self.flush()
            self._transport.close()
        else:
            self.flush()

    def flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(self.state.data_to_send())

    def _on_event(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.RequestReceived(stream_id=stream_id):
                call = _Http2Call(self, stream_id, cast(dict[str, str], dict(event.headers)))
                task = asyncio.create_task(self._run_handler(call))
                task.add_done_callback(lambda _: self._calls.pop(stream_id))
                self._calls[stream_id] = call, task
            case h2.events.DataReceived(stream_id=stream_id):
                self.state.acknowledge_received_data(event.flow_controlled_length, stream_id)
                if stream_id in self._calls:
                    self._calls[stream_id][0].append_body(event.data)
            case h2.events.StreamEnded(stream_id=stream_id) if stream_id in self._calls:
                self._calls[stream_id][0].body_finished.set()
            case h2.events.StreamReset(stream_id=stream_id) if stream_id in self._calls:
                self._calls[stream_id][1].cancel()
            case h2.events.WindowUpdated() | h2.events.RemoteSettingsChanged():
                self.window_updated.set()
            case h2.events.ConnectionTerminated():
                # A client's GOAWAY lets its open streams finish, but `h2` would refuse to send.
                self.state.state_machine.state = h2.connection.ConnectionState.SERVER_OPEN

    async def _run_handler(self, call: _Http2Call) -> None:
        with suppress(h2.exceptions.ProtocolError):  # the stream or the connection has closed
            await self._handle_call(call)


class _Http2Call:
    http_version = "2"

    def __init__(
        self, connection: _Http2Connection, stream_id: int, headers: dict[str, str]
    ) -> None:
        self.method = headers[":method"]
        self.path = unquote(headers.get(":path", "").partition("?")[0])
        self.headers: Mapping[str, str] = headers
        self.body_finished = asyncio.Event()
        self._connection, self._stream_id = connection, stream_id
        self._body = bytearray()

    def append_body(self, data: bytes) -> None:
        if len(self._body) <= MAX_REQUEST_BYTES:
            self._body += data

    async def read_body(self) -> bytes:
        await self.body_finished.wait()
        if len(self._body) > MAX_REQUEST_BYTES:
            raise RequestTooLargeError
        return bytes(self._body)

    async def start_response(self, status: int, headers: Mapping[str, str]) -> None:
        fields = [(":status", str(status)), *headers.items()]
        self._connection.state.send_headers(self._stream_id, fields)

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        connection, state = self._connection, self._connection.state
        while data:
            window_bytes = state.local_flow_control_window(self._stream_id)
            if (size := min(window_bytes, state.max_outbound_frame_size)) > 0:
                state.send_data(self._stream_id, data[:size])
                data = data[size:]
            else:
                connection.flush()
                connection.window_updated.clear()
                await connection.window_updated.wait()
        if is_last:
            state.end_stream(self._stream_id)
        connection.flush()

    def abort(self) -> None:
        """Reset only this stream, since other calls may share its connection."""
        self._connection.state.reset_stream(self._stream_id, h2.errors.ErrorCodes.INTERNAL_ERROR)
        self._connection.flush()
