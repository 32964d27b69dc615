"""A minimal gRPC server on loopback: the subset of HTTP/2 that conforming clients need."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from struct import Struct

import hpack

from harness.transports.http2 import framing

WINDOW_BYTES = 2**30
PREFACE_BYTES = 24
END_HEADERS, HAS_PRIORITY = 0x4, 0x20
INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 4, 5
OK, FAILED_PRECONDITION, UNIMPLEMENTED = 0, 9, 12
SETTING = Struct(">HI")

type StreamFactory = Callable[[Connection, int], Stream]


class Stream:
    """One call. A subclass sets `method` and implements `on_message`."""

    method: str

    def __init__(self, connection: Connection, stream_id: int) -> None:
        self.connection = connection
        self.id = stream_id
        self.window = connection.initial_window
        self.unacknowledged_bytes = 0
        self.read_buffer = b""
        self.send_buffer = bytearray()
        self.status: int | None = None  # set by `end`

    def on_message(self, message: bytes) -> None:
        raise NotImplementedError

    def on_data(self, data: bytes) -> None:
        data = self.read_buffer + data
        while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[1:5])):
            if self.status is None:
                self.on_message(data[5:end])
            data = data[end:]
        self.read_buffer = data

    def end(self, status: int) -> None:
        if self.status is None:
            self.status = status
            self.flush()

    def send(self, message: bytes) -> None:
        connection, size = self.connection, len(message) + 5
        if self.send_buffer or size > min(
            self.window, connection.window, connection.max_frame_size
        ):
            self.send_buffer += framing.MESSAGE_PREFIX.pack(0, len(message)) + message
            self.flush()
        else:
            self.window -= size
            connection.window -= size
            connection.write_buffer += (
                framing.MESSAGE_HEADER.pack(size << 8, 0, self.id, 0, size - 5),
                message,
            )

    def flush(self) -> None:
        connection, send_buffer = self.connection, self.send_buffer
        while (
            size := min(len(send_buffer), self.window, connection.window, connection.max_frame_size)
        ) > 0:
            self.window -= size
            connection.window -= size
            connection.write(framing.DATA, 0, self.id, send_buffer[:size])
            del send_buffer[:size]
        if self.status is not None and not send_buffer:
            trailers = [("grpc-status", str(self.status))]
            if self.status != OK:
                trailers.append(("grpc-message", f"expected a valid call of {self.method}"))
            connection.write_headers(self.id, trailers, framing.END_STREAM)
            del connection.streams[self.id]


class Connection(asyncio.Protocol):
    def __init__(self, create_stream: StreamFactory) -> None:
        self.create_stream = create_stream
        self.streams: dict[int, Stream] = {}
        self.window = self.initial_window = framing.DEFAULT_WINDOW
        self.max_frame_size = 16_384
        self.unacknowledged_bytes = 0
        self.read_buffer = b""
        self.skip_bytes = PREFACE_BYTES
        self.write_buffer: list[bytes] = []
        self.encoder, self.decoder = hpack.Encoder(), hpack.Decoder()

    def connection_made(self, transport) -> None:
        self.transport = transport
        self.write(framing.SETTINGS, 0, 0, SETTING.pack(INITIAL_WINDOW_SIZE, WINDOW_BYTES))
        self.write_buffer.append(
            framing.pack_window_update(0, WINDOW_BYTES - framing.DEFAULT_WINDOW)
        )

    def connection_lost(self, error: Exception | None) -> None:
        self.streams.clear()

    def data_received(self, data: bytes) -> None:
        data, offset = self.read_buffer + data, self.skip_bytes
        while len(data) - offset >= 9:
            header, flags, stream_id = framing.HEADER.unpack_from(data, offset)
            end = offset + 9 + (header >> 8)
            if end > len(data):
                break
            self.on_frame(header & 0xFF, flags, stream_id, data[offset + 9 : end])
            offset = end
        self.read_buffer, self.skip_bytes = data[offset:], max(offset - len(data), 0)
        if self.write_buffer:
            self.transport.write(b"".join(self.write_buffer))
            self.write_buffer.clear()

    def on_frame(self, kind: int, flags: int, stream_id: int, body: bytes) -> None:
        stream = self.streams.get(stream_id)
        if kind == framing.DATA:
            self.unacknowledged_bytes += len(body)
            if self.unacknowledged_bytes > WINDOW_BYTES // 2:
                self.send_window_updates()
            if stream:
                stream.unacknowledged_bytes += len(body)
                stream.on_data(body)
                if flags & framing.END_STREAM:
                    stream.end(OK)
        elif kind == framing.HEADERS:
            headers = dict(self.decoder.decode(body[5:] if flags & HAS_PRIORITY else body))
            self.streams[stream_id] = stream = self.create_stream(self, stream_id)
            self.write_headers(
                stream_id, [(":status", "200"), ("content-type", "application/grpc")]
            )
            if headers[":path"] != stream.method:
                stream.end(UNIMPLEMENTED)
        elif kind == framing.WINDOW_UPDATE:
            if target := stream if stream_id else self:
                target.window += int.from_bytes(body)
                self.flush_streams()
        elif kind == framing.RST_STREAM:
            self.streams.pop(stream_id, None)
        elif kind == framing.PING and not flags:
            self.write(framing.PING, framing.ACK, 0, body)
        elif kind == framing.SETTINGS and not flags:
            self.on_settings(dict(SETTING.iter_unpack(body)))

    def on_settings(self, settings: dict[int, int]) -> None:
        self.max_frame_size = settings.get(MAX_FRAME_SIZE, self.max_frame_size)
        delta = settings.get(INITIAL_WINDOW_SIZE, self.initial_window) - self.initial_window
        self.initial_window += delta
        for stream in self.streams.values():
            stream.window += delta
        self.write(framing.SETTINGS, framing.ACK, 0, b"")
        self.flush_streams()

    def send_window_updates(self) -> None:
        for stream_id, receiver in [(0, self), *self.streams.items()]:
            if receiver.unacknowledged_bytes:
                self.write_buffer.append(
                    framing.pack_window_update(stream_id, receiver.unacknowledged_bytes)
                )
                receiver.unacknowledged_bytes = 0

    def flush_streams(self) -> None:
        for stream in [stream for stream in self.streams.values() if stream.send_buffer]:
            stream.flush()

    def write_headers(self, stream_id: int, headers: list[tuple[str, str]], flags: int = 0) -> None:
        block = self.encoder.encode(headers, huffman=False)
        self.write(framing.HEADERS, flags | END_HEADERS, stream_id, block)

    def write(self, kind: int, flags: int, stream_id: int, body: bytes | bytearray) -> None:
        self.write_buffer.append(framing.pack_header(kind, flags, stream_id, len(body)) + body)


async def serve(port: int, create_stream: StreamFactory) -> None:
    loop = asyncio.get_running_loop()
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    listener.setblocking(False)
    is_readable = asyncio.Event()
    loop.add_reader(listener, is_readable.set)
    print(listener.getsockname()[1], flush=True)
    async with asyncio.TaskGroup() as tasks:
        while await is_readable.wait():
            is_readable.clear()
            # uvloop's server accepts one connection per loop iteration, which lags under load.
            with suppress(BlockingIOError):
                while accepted := listener.accept()[0]:
                    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    tasks.create_task(
                        loop.connect_accepted_socket(lambda: Connection(create_stream), accepted)
                    )
