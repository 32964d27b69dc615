"""Non-blocking TCP and TLS sockets on gevent's hub, and their traffic counters."""

import mmap
import ssl
from _socket import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gevent.socket

FIRST_READ_BYTES = 4096
MAX_READ_BYTES = 64 * 1024
# The destination of every read. Slicing an mmap gives `bytes` in one copy, where a bytearray needs
# two. The mapping is private, so forked workers do not share it. The extra 32 KB are for a TLS
# record that an earlier read left incomplete.
RECEIVE_BUFFER = mmap.mmap(-1, MAX_READ_BYTES + 32 * 1024, access=mmap.ACCESS_COPY)


class BlockedTime:
    """The total seconds that calls have been blocked, including calls that still are."""

    __slots__ = ("_offset", "calls")

    def __init__(self) -> None:
        self.calls = 0  # the number that are blocked now
        self._offset = 0.0

    def add(self, calls: int, now: float) -> None:
        self.calls += calls
        self._offset -= calls * now

    def get_seconds(self, now: float) -> float:
        return self._offset + self.calls * now


class TransportStats:
    __slots__ = ("bytes_received", "bytes_sent", "socket_blocked", "window_blocked")

    def __init__(self) -> None:
        self.bytes_sent = 0
        self.bytes_received = 0
        self.window_blocked = BlockedTime()
        self.socket_blocked = BlockedTime()


class NonBlockingSocket:
    __slots__ = ("_on_drained", "_reader", "_socket", "_stats", "_writer", "unwritten")

    def __init__(self, raw_socket: socket, stats: TransportStats) -> None:
        self.unwritten = bytearray()
        self._socket = raw_socket
        self._stats = stats
        loop = gevent.get_hub().loop
        self._reader: Any = loop.io(raw_socket.fileno(), 1)
        self._writer: Any = loop.io(raw_socket.fileno(), 2)
        self._on_drained: Callable[[], None] | None = None

    def watch(self, on_readable: Callable[[], None], on_drained: Callable[[], None]) -> None:
        self._on_drained = on_drained
        self._reader.start(on_readable)

    def read(self, limit: int) -> int:
        """Reads into the start of RECEIVE_BUFFER and returns the byte count, which may be 0.

        Raises EOFError or OSError once the connection has closed.
        """
        try:
            byte_count = self._socket.recv_into(RECEIVE_BUFFER, limit)
        except BlockingIOError:
            return 0
        if not byte_count:
            raise EOFError
        self._stats.bytes_received += byte_count
        return byte_count

    def wait_readable(self) -> None:
        """Blocks the calling greenlet. For use before `watch`."""
        gevent.socket.wait(self._reader)

    def write(self, data: bytes) -> None:
        """Buffers in `unwritten` the bytes that the socket does not accept."""
        if self.unwritten:
            self.unwritten += data
            return
        try:
            byte_count = self._socket.send(data)
        except OSError:
            byte_count = 0
        self._stats.bytes_sent += byte_count
        if byte_count < len(data):
            self.unwritten += data[byte_count:]
            self._writer.start(self._on_writable)

    def close(self) -> None:
        for watcher in (self._reader, self._writer):
            watcher.stop()
            watcher.close()
        self._on_drained = None
        self.unwritten.clear()
        self._socket.close()

    def _on_writable(self) -> None:
        try:
            byte_count = self._socket.send(self.unwritten)
        except BlockingIOError:
            return
        except OSError:
            # Only a read may end the connection: the call's status may be waiting to be read.
            self._writer.stop()
            return
        self._stats.bytes_sent += byte_count
        del self.unwritten[:byte_count]
        if not self.unwritten:
            self._writer.stop()
            if self._on_drained:
                self._on_drained()


class TlsSocket(NonBlockingSocket):
    """Encrypts in memory, so that partial writes and system calls are as for a TCP socket."""

    __slots__ = ("_incoming", "_outgoing", "_tls")

    def __init__(
        self, raw_socket: socket, stats: TransportStats, context: ssl.SSLContext, server_name: str
    ) -> None:
        super().__init__(raw_socket, stats)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)

    def run_handshake(self) -> str | None:
        """Blocks the calling greenlet. Returns the protocol agreed by ALPN."""
        while True:
            try:
                self._tls.do_handshake()
                return self._tls.selected_alpn_protocol()
            except ssl.SSLWantReadError:
                pass
            finally:
                self._flush()
            self.wait_readable()
            self._incoming.write(RECEIVE_BUFFER[: super().read(FIRST_READ_BYTES)])

    def read(self, limit: int) -> int:
        self._incoming.write(RECEIVE_BUFFER[: super().read(limit)])
        byte_count = 0
        try:
            while self._incoming.pending:
                plaintext = self._tls.read(MAX_READ_BYTES)
                if not plaintext:
                    raise EOFError
                RECEIVE_BUFFER[byte_count : byte_count + len(plaintext)] = plaintext
                byte_count += len(plaintext)
        except ssl.SSLWantReadError:
            pass
        except EOFError, ssl.SSLError:
            # The data before the end may contain the status. The next read reports the end again.
            if not byte_count:
                raise
        if self._outgoing.pending:
            self._flush()
        return byte_count

    def write(self, data: bytes) -> None:
        with suppress(ssl.SSLError):  # as without TLS, the next read reports the failure
            self._tls.write(data)
        self._flush()

    def _flush(self) -> None:
        if encrypted := self._outgoing.read():
            super().write(encrypted)
