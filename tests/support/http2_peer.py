"""Scripted HTTP/2 servers on threads. They use hyperframe, not the harness's framing code."""

import socket
import threading
from contextlib import contextmanager, suppress

import hpack
from hyperframe.frame import DataFrame, Frame, HeadersFrame, SettingsFrame

from tests.support.http2_client import TIMEOUT_S, wait_until

GRPC_HEADERS = [(":status", "200"), ("content-type", "application/grpc")]


def encode_message(body, compressed=0):
    return bytes([compressed]) + len(body).to_bytes(4) + body


def encode_headers(fields=GRPC_HEADERS, stream=1, end=False):
    block = hpack.Encoder().encode([(name, value, True) for name, value in fields])
    flags = ["END_HEADERS", "END_STREAM"] if end else ["END_HEADERS"]
    return HeadersFrame(stream, block, flags=flags).serialize()


def encode_trailers(status=0, stream=1):
    return encode_headers([("grpc-status", str(status))], stream, end=True)


def encode_data(body, stream=1, **options):
    return DataFrame(stream, body, **options).serialize()


class PeerConnection:
    def __init__(self, connection):
        self.socket = connection
        self.send = connection.sendall

    def read(self, count):
        received = b""
        while len(received) < count:
            if not (chunk := self.socket.recv(count - len(received))):
                raise EOFError
            received += chunk
        return received

    def send_preface(self, settings=None):
        assert self.read(24).startswith(b"PRI")
        self.send(SettingsFrame(settings=settings).serialize())

    def read_frame(self):
        frame, length = Frame.parse_frame_header(memoryview(self.read(9)))
        frame.parse_body(memoryview(self.read(length)))
        return frame

    def expect(self, frame_type):
        while not isinstance(frame := self.read_frame(), frame_type):
            pass
        return frame

    def accept_call(self, settings=None):
        self.send_preface(settings)
        self.expect(HeadersFrame)

    def drain(self):
        with suppress(ConnectionError):
            while self.socket.recv(65536):
                pass


@contextmanager
def run_peer(script):
    """Runs `script(peer)` for each connection, and yields the port. Re-raises its exception."""
    failures, threads = [], []

    def run(connection):
        with connection:
            connection.settimeout(TIMEOUT_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                script(PeerConnection(connection))
            except Exception as error:
                failures.append(error)

    def accept():
        with suppress(OSError):
            while True:
                threads.append(
                    threading.Thread(target=run, args=listener.accept()[:1], daemon=True)
                )
                threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        try:
            yield listener.getsockname()[1]
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not any(thread.is_alive() for thread in threads))
    if failures:
        raise failures[0]


def make_reply_script(*parts):
    """Returns a script that responds to one call with `parts`."""

    def serve_connection(peer):
        peer.accept_call()
        with suppress(ConnectionError):
            peer.send(b"".join(parts))
        peer.drain()

    return serve_connection
