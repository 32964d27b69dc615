"""One HTTP/2 connection and the gRPC calls on its streams.

`h2` handles the handshake, SETTINGS, header blocks and stream states. This module handles DATA,
WINDOW_UPDATE and PING, which are too frequent for the overhead of `h2`, and GOAWAY, after which
`h2` would reject the frames of streams that are still open.
"""

from collections.abc import Callable
from contextlib import suppress
from mmap import mmap
from time import monotonic
from typing import Any

import gevent
from gevent.event import Event
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, StreamClosedError
from h2.settings import SettingCodes, Settings
from hpack import Encoder

from harness.core.transport import ClosedBy, Listener, Metadata
from harness.transports.http2 import framing
from harness.transports.http2.framing import (
    ACK,
    CONTINUATION,
    DATA,
    DEFAULT_FRAME_BYTES,
    DEFAULT_WINDOW,
    END_STREAM,
    GOAWAY,
    HEADER,
    MAX_31_BITS,
    MESSAGE_HEADER,
    PADDED,
    PING,
    PRIORITY,
    WINDOW_UPDATE,
    WORD,
    Headers,
    Http2ProtocolError,
    InvalidResponseError,
    get_error_name,
    get_reset_status,
    pack_header,
    pack_window_update,
)
from harness.transports.http2.pacer import TICK_S, Pacer
from harness.transports.http2.sockets import (
    FIRST_READ_BYTES,
    MAX_READ_BYTES,
    RECEIVE_BUFFER,
    BlockedTime,
    NonBlockingSocket,
    TransportStats,
)

# Responses are consumed as they are read, so a large window uses no memory and saves updates.
RECEIVE_WINDOW = 2**30
MAX_FRAME_BYTES = 2**20
# For a header block, and for any frame but DATA.
MAX_CONTROL_BYTES = 64 * 1024
MAX_UNWRITTEN_BYTES = 2**20
MAX_SENT_FRAME_BYTES = 64 * 1024
MIN_READ_BYTES = 512
# `h2` retains every closed stream, so a connection accepts no new stream beyond this id.
MAX_STREAM_ID = 2**13

# `framing` validates headers. `h2` would reject valid ones, such as a grpc-message that ends in a
# space.
_H2_CONFIGURATION = H2Configuration(
    validate_outbound_headers=False, validate_inbound_headers=False, normalize_inbound_headers=False
)
# Never modified, so all connections share them.
_LOCAL_SETTINGS = Settings(
    client=True,
    initial_values={
        SettingCodes.ENABLE_PUSH: 0,
        SettingCodes.INITIAL_WINDOW_SIZE: RECEIVE_WINDOW,
        SettingCodes.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
        SettingCodes.MAX_HEADER_LIST_SIZE: MAX_CONTROL_BYTES,
    },
)
_FRAME_SIZES = {WINDOW_UPDATE: 4, PING: 8}
_pack_message_header = MESSAGE_HEADER.pack
_unpack_header = HEADER.unpack_from
_unpack_message_header = MESSAGE_HEADER.unpack_from

# A call can be retried until it has sent this much, which is 2 s of float32 audio.
MAX_RETRY_BUFFER_BYTES = 128 * 1024


class _NoHuffmanEncoder(Encoder):
    """Huffman coding is slow in Python, and would save a few dozen bytes for each call."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode(headers, huffman)


class Connection:
    __slots__ = (
        "_h2",
        "_header_bytes",
        "_on_release",
        "_partial_frame",
        "_read_size",
        "_unacknowledged",
        "blocked",
        "closed",
        "goaway_message",
        "initial_window",
        "last_writer",
        "max_frame_bytes",
        "pacer",
        "peer",
        "socket",
        "stats",
        "streams",
        "window",
    )

    def __init__(
        self,
        socket: NonBlockingSocket,
        peer: str,
        pacer: Pacer,
        stats: TransportStats,
        on_release: Callable[[Connection], None],
    ) -> None:
        self.socket = socket
        self.peer = peer
        self.pacer = pacer
        self.stats = stats
        self.streams: dict[int, Stream] = {}
        self.blocked: dict[int, Stream] = {}  # in round-robin order
        self.last_writer: Stream | None = None  # whose data is in `socket.unwritten`
        self.window = self.initial_window = DEFAULT_WINDOW
        self.max_frame_bytes = DEFAULT_FRAME_BYTES
        self.closed = False
        self.goaway_message = ""  # describes the peer's GOAWAY
        self._on_release = on_release
        self._partial_frame = b""  # an incomplete frame
        self._read_size = FIRST_READ_BYTES
        self._unacknowledged = 0
        self._header_bytes = 0
        self._h2 = H2Connection(_H2_CONFIGURATION)
        self._h2.max_inbound_frame_size = MAX_FRAME_BYTES
        self._h2.local_settings = _LOCAL_SETTINGS
        self._h2.encoder = _NoHuffmanEncoder()
        self._h2.initiate_connection()
        window_update = pack_window_update(0, RECEIVE_WINDOW - DEFAULT_WINDOW)
        socket.write(self._h2.data_to_send() + window_update)

    def start(self, server_preface: bytes) -> None:
        """Processes `server_preface` and starts reading. May raise Http2ProtocolError."""
        self.socket.watch(self._on_readable, self._flush_blocked)
        self._receive(monotonic(), server_preface, len(server_preface))

    @property
    def stream_limit(self) -> int:
        if (
            self.closed
            or self.goaway_message
            or self._h2.highest_outbound_stream_id > MAX_STREAM_ID
        ):
            return 0
        return self._h2.remote_settings.max_concurrent_streams

    def open(self, headers: Headers, listener: Listener, retry: Callable[[Stream], None]) -> Stream:
        stream = Stream(self, listener, retry)
        self.attach(stream, headers)
        self.pacer.schedule(stream, monotonic())
        return stream

    def attach(self, stream: Stream, headers: Headers) -> None:
        stream_id = self._h2.get_next_available_stream_id()
        self._h2.send_headers(stream_id, headers)
        self._flush_h2()
        self.streams[stream_id] = stream
        stream.start_attempt(self, stream_id)

    def end_requests(self, stream: Stream) -> None:
        self._h2.end_stream(stream.id)
        self._flush_h2()

    def release(self, stream: Stream) -> None:
        """Removes a closed stream. The connection closes with its last stream."""
        del self.streams[stream.id]
        self.blocked.pop(stream.id, None)
        if self.last_writer is stream:
            self.last_writer = None
        if self.closed:
            return
        with suppress(StreamClosedError):
            self._h2.reset_stream(stream.id, ErrorCodes.CANCEL)
        if self.streams:
            self._flush_h2()
            self._on_release(self)
        else:
            self._h2.close_connection()
            self._flush_h2()
            self.close(monotonic(), "OK", "", "client")

    def close(self, now: float, code: str, details: str, by: ClosedBy) -> None:
        """Closes the socket, and ends every call on it with this status."""
        if not self.closed:
            self.closed = True
            self.socket.close()
            for stream in list(self.streams.values()):
                stream.close(now, code, details, by)
            self._on_release(self)
            # Breaks its reference cycles: a garbage collection with thousands of streams is slow.
            vars(self._h2).clear()

    def _on_readable(self) -> None:
        self.pacer.run_due_sends()
        if self.closed:
            return
        try:
            byte_count = self.socket.read(self._read_size)
        except (EOFError, OSError) as error:
            cause = "The peer closed the connection." if not error.args else f"{error}."
            self.close(monotonic(), "UNAVAILABLE", self.goaway_message or cause, "connection")
            return
        now = monotonic()
        # Fast path: one unpadded DATA frame with one complete, uncompressed message. The frame
        # header has 9 bytes and the message prefix 5.
        length_and_type, flags, stream_id, compressed, length = _unpack_message_header(
            RECEIVE_BUFFER
        )
        if (
            length == byte_count - 14
            and length_and_type == (byte_count - 9) << 8
            and not (flags or compressed or self._partial_frame)
            and (stream := self.streams.get(stream_id))
            and stream.has_headers
            and not stream.unread
        ):
            stream.unacknowledged += byte_count - 9
            self._unacknowledged += byte_count - 9
            stream.dispatch_message(now, RECEIVE_BUFFER[14:byte_count])
        else:
            try:
                self._receive(now, RECEIVE_BUFFER, byte_count)
            except Http2ProtocolError as error:
                self.close(now, "INTERNAL", f"HTTP/2 protocol error: {error}.", "connection")
            # Reads less at a time if parsing is slow, as in a flood of small frames.
            if monotonic() - now > TICK_S:
                self._read_size = max(byte_count // 4, MIN_READ_BYTES)
            elif byte_count >= self._read_size:
                self._read_size = min(2 * self._read_size, MAX_READ_BYTES)
        if self._unacknowledged > RECEIVE_WINDOW // 2:
            self._send_window_updates()

    def _receive(self, now: float, data: bytes | mmap, end: int) -> None:
        if self._partial_frame:
            data, self._partial_frame = self._partial_frame + data[:end], b""
            end = len(data)
        offset = 0
        while end - offset >= 9 and not self.closed:
            length_and_type, flags, stream_id = _unpack_header(data, offset)
            frame_type, length, payload_offset = (
                length_and_type & 0xFF,
                length_and_type >> 8,
                offset + 9,
            )
            stream_id &= MAX_31_BITS
            if length > (MAX_FRAME_BYTES if frame_type == DATA else MAX_CONTROL_BYTES):
                raise Http2ProtocolError(
                    f"a frame of type {frame_type} and {length} bytes is too large"
                )
            offset = payload_offset + length
            if frame_type == DATA:
                self._receive_data(
                    now, flags, stream_id, length, data[payload_offset : min(offset, end)]
                )
            elif offset > end:
                self._partial_frame = data[payload_offset - 9 : end]
            else:
                self._receive_control(
                    now, frame_type, flags, stream_id, data[payload_offset - 9 : offset]
                )
        if offset < end:
            self._partial_frame = data[offset:end]

    def _receive_data(
        self, now: float, flags: int, stream_id: int, length: int, payload: bytes
    ) -> None:
        """Forwards a partial DATA frame at once, so that a large frame does not stall the loop."""
        data, padding = payload, b""
        if flags & PADDED:
            if length <= (payload[0] if payload else 0):
                raise Http2ProtocolError("a frame is shorter than its padding")
            data = payload[1 : length - payload[0]] if payload else b""
            padding = payload[:1] + payload[1 + len(data) :]
        is_complete = len(payload) == length
        consumed_bytes = length if is_complete else len(data)
        if not is_complete:
            self._partial_frame = (
                pack_header(DATA, flags, stream_id, length - consumed_bytes) + padding
            )
        self._unacknowledged += consumed_bytes
        if stream := self.streams.get(stream_id):
            stream.unacknowledged += consumed_bytes
            stream.receive_data(now, data, is_complete and bool(flags & END_STREAM))
        elif stream_id % 2 == 0 or stream_id > self._h2.highest_outbound_stream_id:
            raise Http2ProtocolError(f"DATA arrived on stream {stream_id}, which was never opened")

    def _receive_control(
        self, now: float, frame_type: int, flags: int, stream_id: int, frame: bytes
    ) -> None:
        length = len(frame) - 9
        if length != _FRAME_SIZES.get(frame_type, length) or (frame_type == GOAWAY and length < 8):
            raise Http2ProtocolError(
                f"a frame of type {frame_type} has the invalid length {length}"
            )
        if frame_type == WINDOW_UPDATE:
            self._update_window(stream_id, WORD.unpack_from(frame, 9)[0] & MAX_31_BITS)
        elif frame_type == PING:
            if not flags & ACK:
                self.socket.write(pack_header(PING, ACK, 0, 8) + frame[9:])
        elif frame_type == GOAWAY:
            self._handle_goaway(now, frame[9:])
        elif frame_type <= CONTINUATION and frame_type != PRIORITY:
            self._header_bytes = length + self._header_bytes * (frame_type == CONTINUATION)
            if self._header_bytes > MAX_CONTROL_BYTES:
                raise Http2ProtocolError(f"headers are larger than {MAX_CONTROL_BYTES} bytes")
            self._forward_to_h2(now, frame)
        if len(self.socket.unwritten) > MAX_UNWRITTEN_BYTES:
            raise Http2ProtocolError(
                f"the peer left over {MAX_UNWRITTEN_BYTES} bytes of acknowledgements unread"
            )

    def _update_window(self, stream_id: int, increment: int) -> None:
        if target := self.streams.get(stream_id) if stream_id else self:
            target.window += increment
            if not increment or target.window > MAX_31_BITS:
                raise Http2ProtocolError(
                    f"invalid window increment {increment}, giving {target.window}"
                )
            if self.blocked:
                self._flush_blocked()

    def _handle_goaway(self, now: float, payload: bytes) -> None:
        last_stream_id = int.from_bytes(payload[:4]) & MAX_31_BITS
        error = get_error_name(int.from_bytes(payload[4:8]))
        # The listener truncates it, after redaction.
        debug_data = f" '{payload[8:].decode(errors='replace')}'" if payload[8:] else ""
        self.goaway_message = f"The peer sent GOAWAY with {error}{debug_data}."
        for stream in [stream for stream in self.streams.values() if stream.id > last_stream_id]:
            stream.retry_or_close(now, self.goaway_message)

    def _forward_to_h2(self, now: float, frame: bytes) -> None:
        try:
            h2_events = self._h2.receive_data(frame)
        except (H2Error, ValueError) as error:
            raise Http2ProtocolError(str(error).rstrip(".") or type(error).__name__) from error
        self._flush_h2()
        for event in h2_events:
            if isinstance(event, events.RemoteSettingsChanged):
                self._apply_settings()
            elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                if stream := self.streams.get(event.stream_id):
                    stream.receive_headers(now, event.headers, event.stream_ended is not None)
            elif isinstance(event, events.StreamReset) and event.stream_id in self.streams:
                code, details = get_reset_status(event.error_code)
                if event.error_code == ErrorCodes.REFUSED_STREAM:
                    self.streams[event.stream_id].retry_or_close(now, details)
                else:
                    self.streams[event.stream_id].close(now, code, details, "connection")

    def _apply_settings(self) -> None:
        settings = self._h2.remote_settings
        allows_large_frames = settings.max_frame_size >= MAX_SENT_FRAME_BYTES
        self.max_frame_bytes = MAX_SENT_FRAME_BYTES if allows_large_frames else DEFAULT_FRAME_BYTES
        for stream in self.streams.values():
            stream.window += settings.initial_window_size - self.initial_window
        self.initial_window = settings.initial_window_size
        self._flush_blocked()

    def _send_window_updates(self) -> None:
        updates = [pack_window_update(0, self._unacknowledged)]
        self._unacknowledged = 0
        for stream in self.streams.values():
            if stream.unacknowledged:
                updates.append(pack_window_update(stream.id, stream.unacknowledged))
                stream.unacknowledged = 0
        if not self.closed:
            self.socket.write(b"".join(updates))

    def _flush_blocked(self) -> None:
        if not self.socket.unwritten:
            self.last_writer = None
        blocked_streams, self.blocked = self.blocked, {}
        for stream in blocked_streams.values():
            stream.flush()
        # Moves the last writer to the end, so that streams share the window in round-robin order.
        if (last_writer := self.last_writer) and self.blocked.pop(last_writer.id, None):
            self.blocked[last_writer.id] = last_writer

    def _flush_h2(self) -> None:
        if data := self._h2.data_to_send():
            self.socket.write(data)


class _NullListener:
    """Replaces the listener of a closed call, so that the listener can be freed."""

    def advance(self, now: float) -> None: ...

    def on_headers(self, now: float, headers: Metadata) -> None: ...

    def on_message(self, now: float, message: bytes) -> bool:
        return False

    def on_close(self, now: float, code: str, details: str, by: ClosedBy) -> None: ...


class Stream:
    """Implements `Call`. Callers may also use `wait`, `report_close` and `peer`."""

    __slots__ = (
        "_blocked_on",
        "_connection",
        "_encoding",
        "_error",
        "_finished",
        "_half_closed",
        "_has_waiter",
        "_is_detached",
        "_pending_close",
        "_queue",
        "_retry",
        "_retry_buffer",
        "_socket",
        "has_headers",
        "id",
        "listener",
        "peer",
        "slot",
        "unacknowledged",
        "unread",
        "window",
    )

    def __init__(
        self, connection: Connection, listener: Listener, retry: Callable[[Stream], None]
    ) -> None:
        """`retry` must attach this stream to a connection, or close it. It may block."""
        self.id = 0
        self.listener = listener
        self.peer = connection.peer
        self.slot: list[Stream] | None = None  # the pacer's slot in which this stream is scheduled
        self.window = 0
        self.has_headers = False
        self.unread = bytearray()  # an incomplete response message
        self.unacknowledged = 0  # bytes received since the last WINDOW_UPDATE that was sent
        self._connection: Connection | None = connection
        self._socket = connection.socket
        self._queue = bytearray()  # requests with their prefixes, not yet in frames
        self._blocked_on: BlockedTime | None = None
        self._half_closed = False
        self._is_detached = True  # true before an attempt starts
        self._retry = retry
        self._retry_buffer: bytearray | None = bytearray()  # None once a retry is impossible
        self._encoding = b"identity"
        self._finished = Event()
        self._pending_close: tuple[Listener, float, str, str, ClosedBy] | None = None
        self._has_waiter = False
        self._error: Exception | None = None

    @property
    def backlog_bytes(self) -> int:
        if self._blocked_on and self._connection and self._connection.last_writer is self:
            return len(self._queue) + len(self._socket.unwritten)
        return len(self._queue)

    def send(self, message: bytes) -> None:
        connection = self._connection
        if connection is None or self._half_closed:
            return
        if self._retry_buffer is not None:
            self._buffer_for_retry(self._retry_buffer, message)
        socket = self._socket
        size = len(message) + 5
        if (
            size <= self.window
            and size <= connection.window
            and size <= connection.max_frame_bytes
            and not self._blocked_on
            and not socket.unwritten
        ):
            self.window -= size
            connection.window -= size
            socket.write(_pack_message_header(size << 8, 0, self.id, 0, size - 5) + message)
            if socket.unwritten:
                connection.last_writer = self
                self.flush()
        else:
            self._queue += framing.MESSAGE_PREFIX.pack(0, len(message))
            self._queue += message
            if not self._blocked_on:
                self.flush()

    def half_close(self) -> None:
        if self._connection and not self._half_closed:
            self._half_closed = True
            if not (self._queue or self._is_detached):
                self._connection.end_requests(self)

    def cancel(self) -> None:
        self.close(monotonic(), "CANCELLED", "The client cancelled the call.", "client")

    def drop(self) -> None:
        details = "The client dropped the connection."
        if self._is_detached:
            self.close(monotonic(), "CANCELLED", details, "client")
        elif self._connection:
            self._connection.close(monotonic(), "CANCELLED", details, "client")

    def wait(self) -> None:
        """Blocks this greenlet until `on_close` has run. Raises the listener's exception."""
        self._has_waiter = True
        try:
            self._finished.wait()
        finally:
            self._has_waiter = False
        if self._error:
            raise self._error

    def report_close(self) -> None:
        """Calls a pending `on_close` now, instead of in a later loop callback."""
        if self._pending_close is not None:
            (listener, now, code, details, by), self._pending_close = self._pending_close, None
            try:
                listener.on_close(now, code, details, by)
            except Exception as error:
                self.fail(error)
            self._finished.set()

    # The remaining methods are for the connection and the pacer.

    @property
    def is_closed(self) -> bool:
        return self._connection is None

    def start_attempt(self, connection: Connection, stream_id: int) -> None:
        """Continues on `connection`, which has sent the request headers on `stream_id`."""
        self._connection, self._socket, self.id = connection, connection.socket, stream_id
        self.peer, self.window = connection.peer, connection.initial_window
        self._is_detached = False
        if self._queue:
            self.flush()
        elif self._half_closed:
            connection.end_requests(self)

    def retry_or_close(self, now: float, details: str) -> None:
        """Handles a stream that the server did not process. It is retried at most once."""
        if self._retry_buffer is None or self._connection is None:
            self.close(now, "UNAVAILABLE", details, "connection")
            return
        self._queue, self._retry_buffer = self._retry_buffer, None
        self._is_detached, self.window = True, 0
        self._block_on(None)
        self._connection.release(self)
        gevent.spawn(self._retry, self)

    def flush(self) -> None:
        """Writes what the windows and the socket allow, and records which of them blocks."""
        connection, socket, queue = self._connection, self._socket, self._queue
        if connection is None or self._is_detached:
            return
        while queue and not socket.unwritten:
            size = min(len(queue), self.window, connection.window, connection.max_frame_bytes)
            if size <= 0:
                break
            self.window -= size
            connection.window -= size
            connection.last_writer = self
            socket.write(pack_header(DATA, 0, self.id, size) + queue[:size])
            del queue[:size]
            if self._half_closed and not queue:
                connection.end_requests(self)
        if socket.unwritten and (queue or connection.last_writer is self):
            self._block_on(connection.stats.socket_blocked)
        elif queue:
            self._block_on(connection.stats.window_blocked)
        else:
            self._block_on(None)
            return
        connection.blocked[self.id] = self

    def receive_headers(self, now: float, headers: Headers, is_end_of_stream: bool) -> None:
        by_name = dict(headers)
        try:
            if not self.has_headers and not (is_end_of_stream and b"grpc-status" in by_name):
                framing.require_grpc(by_name)
            if is_end_of_stream:
                code, details = framing.parse_status(by_name)
                if code == "OK" and self.unread:
                    raise InvalidResponseError("INTERNAL", "The response ended inside a message.")
                self.close(now, code, details, "server")
                return
            metadata = framing.parse_response_metadata(headers)
        except InvalidResponseError as error:
            self._reject(now, error)
            return
        self.has_headers = True
        self._retry_buffer = None
        self._encoding = by_name.get(b"grpc-encoding", self._encoding)
        try:
            self.listener.on_headers(now, metadata)
        except Exception as error:
            self.fail(error)

    def receive_data(self, now: float, data: bytes, is_end_of_stream: bool) -> None:
        try:
            if not self.has_headers:
                raise InvalidResponseError("INTERNAL", "The response has data before its headers.")
            self.unread += data
            for message in framing.take_messages(self.unread, self._encoding):
                self.dispatch_message(now, message)
            if is_end_of_stream:
                raise InvalidResponseError("INTERNAL", "The response ended with no trailers.")
        except InvalidResponseError as error:
            self._reject(now, error)

    def dispatch_message(self, now: float, message: bytes) -> None:
        try:
            if self.listener.on_message(now, message):
                due = self.listener.advance(monotonic())
                if due is None:
                    self.cancel()
                elif self._connection:
                    self._connection.pacer.schedule(self, due)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Ends the call because its listener raised."""
        self._error = self._error or error
        if not self._has_waiter:
            gevent.get_hub().print_exception(self, type(error), error, error.__traceback__)
        self.close(monotonic(), "CANCELLED", f"The harness failed: {error!r}", "harness")

    def close(self, now: float, code: str, details: str, by: ClosedBy) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        self._pending_close, self.listener = (
            (self.listener, now, code, details, by),
            _NullListener(),
        )
        self.slot = None
        self._queue.clear()
        self._retry_buffer = None
        self.unread.clear()
        self._block_on(None)
        # Reported from the loop, since the listener itself may be what is closing the call.
        pacer = connection.pacer
        pacer.loop.run_callback(self.report_close)
        pacer.loop.run_callback(pacer.run_due_sends)
        if not self._is_detached:
            connection.release(self)

    def _buffer_for_retry(self, buffer: bytearray, message: bytes) -> None:
        if len(buffer) + len(message) > MAX_RETRY_BUFFER_BYTES:
            self._retry_buffer = None
        else:
            buffer += framing.MESSAGE_PREFIX.pack(0, len(message))
            buffer += message

    def _reject(self, now: float, error: InvalidResponseError) -> None:
        # The server did not send this status, so it is not attributed to the server.
        by: ClosedBy = "harness" if error.code == "RESOURCE_EXHAUSTED" else "connection"
        self.close(now, error.code, str(error), by)

    def _block_on(self, blocked_time: BlockedTime | None) -> None:
        if blocked_time is not self._blocked_on:
            now = monotonic()
            if self._blocked_on:
                self._blocked_on.add(-1, now)
            if blocked_time:
                blocked_time.add(1, now)
            self._blocked_on = blocked_time
