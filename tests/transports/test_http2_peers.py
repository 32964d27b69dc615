"""The load transport against scripted peers that are unusual, slow or violate the protocol."""

import gc
import gzip
import socket
import struct
import threading
import weakref
from contextlib import suppress
from time import monotonic

import pytest
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from harness.core.transport import MAX_RESPONSE_BYTES
from harness.transports.http2 import connection
from tests.support.http2_client import (
    TIMEOUT_S,
    RecordingListener,
    create_pool,
    finish_call,
    start_call,
    wait_until,
)
from tests.support.http2_peer import (
    GRPC_HEADERS,
    encode_data,
    encode_headers,
    encode_message,
    encode_trailers,
    make_reply_script,
    run_peer,
)

WINDOW = SettingsFrame.INITIAL_WINDOW_SIZE
GZIP_HEADERS = encode_headers([*GRPC_HEADERS, ("grpc-encoding", "gzip")])
HEADERS = encode_headers()
INVALID_RESPONSES = {
    "http 503": (encode_headers([(":status", "503")]), "UNAVAILABLE", "HTTP status 503"),
    "http 404": (
        encode_headers([(":status", "404")], end=True),
        "UNIMPLEMENTED",
        "HTTP status 404",
    ),
    "html": (
        encode_headers([GRPC_HEADERS[0], ("content-type", "text/html")]),
        "UNKNOWN",
        "text/html",
    ),
    "no status": (HEADERS + encode_headers([("a", "b")], end=True), "UNKNOWN", "no gRPC status"),
    "no trailers": (HEADERS + encode_data(b"", flags=["END_STREAM"]), "INTERNAL", "no trailers"),
    "data first": (encode_data(encode_message(b"a")), "INTERNAL", "before its headers"),
    "truncated message": (
        HEADERS + encode_data(encode_message(b"ab")[:-1]) + encode_trailers(),
        "INTERNAL",
        "inside a message",
    ),
    "not messages": (HEADERS + encode_data(b"<html>"), "INTERNAL", "not gRPC messages"),
    "no grpc-encoding": (
        HEADERS + encode_data(encode_message(b"a", 1)),
        "INTERNAL",
        "encoding is 'identity'",
    ),
    "corrupt": (GZIP_HEADERS + encode_data(encode_message(b"not gzip", 1)), "INTERNAL", "corrupt"),
    "truncated gzip": (
        GZIP_HEADERS + encode_data(encode_message(gzip.compress(b"a")[:-4], 1)),
        "INTERNAL",
        "truncated",
    ),
    "bad base64": (encode_headers([*GRPC_HEADERS, ("x-bin", "a")]), "INTERNAL", "not base64"),
    "garbage": (b"\xff" * 64, "INTERNAL", "too large"),
    "bad hpack": (b"\0\0\2\1\4\0\0\0\1\xff\xff", "INTERNAL", "HTTP/2 protocol error"),
    "short ping": (b"\0\0\1\6\0\0\0\0\0x", "INTERNAL", "invalid length 1"),
    "padding": (HEADERS + b"\0\0\2\0\x08\0\0\0\1\5x", "INTERNAL", "padding"),
    "idle stream": (encode_data(b"", stream=9), "INTERNAL", "never opened"),
    "overflow": (WindowUpdateFrame(0, 2**31 - 1).serialize(), "INTERNAL", "window"),
    "oversized headers": (
        HeadersFrame(1).serialize() + ContinuationFrame(1, bytes(16_000)).serialize() * 5,
        "INTERNAL",
        "headers are larger",
    ),
    "refused": (RstStreamFrame(1, 7).serialize(), "UNAVAILABLE", "REFUSED_STREAM"),
    "cancel": (HEADERS + RstStreamFrame(1, 8).serialize(), "CANCELLED", "CANCEL"),
    "enhance your calm": (
        RstStreamFrame(1, 11).serialize(),
        "RESOURCE_EXHAUSTED",
        "ENHANCE_YOUR_CALM",
    ),
    "reset, no error": (HEADERS + RstStreamFrame(1, 0).serialize(), "INTERNAL", "NO_ERROR"),
    "unknown reset": (RstStreamFrame(1, 999).serialize(), "INTERNAL", "error 999"),
    "not served": (GoAwayFrame(0, 0, 11, b"why").serialize(), "UNAVAILABLE", "CALM 'why'"),
}


def run_against_script(serve_connection):
    with run_peer(serve_connection) as port:
        return finish_call(start_call(create_pool(port)))


@pytest.mark.parametrize("name", INVALID_RESPONSES)
def test_invalid_response_is_not_attributed_to_server(name):
    response, code, details = INVALID_RESPONSES[name]
    call = run_against_script(make_reply_script(response))
    assert (call.code, call.by, call.messages) == (code, "connection", [])
    assert details in call.details


@pytest.mark.parametrize(
    ("response", "expected_status"),
    [
        (
            encode_headers([*GRPC_HEADERS, ("grpc-status", "7")], end=True),
            ("PERMISSION_DENIED", ""),
        ),
        (
            encode_headers([(":status", "429"), ("grpc-status", "8")], end=True),
            ("RESOURCE_EXHAUSTED", ""),
        ),
        (HEADERS + encode_trailers(99), ("UNKNOWN", "")),
        (encode_headers([(":status", "103")]) + HEADERS + encode_trailers(), ("OK", "")),
        (b"\0\0\1\x77\0\0\0\0\0x" + HEADERS + encode_trailers(), ("OK", "")),
        (
            encode_headers([*GRPC_HEADERS, ("content-length", "5")])
            + encode_data(encode_message(b""))
            + encode_trailers(),
            ("OK", ""),
        ),
        (
            HEADERS
            + encode_headers([("grpc-status", "13"), ("grpc-message", "%C3%A9 %zz %FF")], end=True),
            ("INTERNAL", "é %zz \ufffd"),
        ),
    ],
    ids=[
        "trailers only",
        "429",
        "unknown code",
        "103",
        "unknown frame",
        "content-length",
        "escapes",
    ],
)
def test_unusual_responses_preserve_status(response, expected_status):
    assert run_against_script(make_reply_script(response)).closes == [(*expected_status, "server")]


def test_decompressed_size_is_limited():
    call = run_against_script(
        make_reply_script(
            GZIP_HEADERS,
            encode_data(encode_message(gzip.compress(bytes(2 * MAX_RESPONSE_BYTES)), 1)),
        )
    )
    assert (call.code, call.by, call.messages) == ("RESOURCE_EXHAUSTED", "harness", [])


def test_a_lost_connection_is_unavailable():
    call = run_against_script(lambda peer: peer.accept_call())
    assert (call.code, call.by) == ("UNAVAILABLE", "connection")


def test_status_is_read_after_tcp_reset_fails_writes():
    reset = threading.Event()

    def serve_connection(peer):
        peer.accept_call()
        peer.send(encode_headers([*GRPC_HEADERS, ("grpc-status", "9")], end=True))
        peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        peer.socket.close()
        reset.set()

    with run_peer(serve_connection) as port:
        call = start_call(create_pool(port))
        assert reset.wait(TIMEOUT_S)  # blocks the hub, so that the client writes before it reads
        for _ in range(3):
            call.call.send(bytes(6400))
        assert finish_call(call).closes == [("FAILED_PRECONDITION", "", "server")]


def test_ping_is_acknowledged():
    def serve_connection(peer):
        peer.accept_call()
        peer.send(PingFrame(0, b"12345678").serialize())
        acknowledgement = peer.expect(PingFrame)
        assert (acknowledgement.opaque_data, set(acknowledgement.flags)) == (b"12345678", {"ACK"})

    run_against_script(serve_connection)


def test_open_stream_finishes_after_goaway_and_new_stream_reconnects():
    def serve_connection(peer):
        peer.accept_call()
        peer.send(GoAwayFrame(0, 2**31 - 1).serialize() + GoAwayFrame(0, 1).serialize() + HEADERS)
        peer.send(encode_data(peer.expect(DataFrame).data) + encode_trailers())
        peer.drain()

    with run_peer(serve_connection) as port:
        pool = create_pool(port, streams_per_connection=5)
        first = start_call(pool)
        wait_until(lambda: first.headers is not None)
        second = start_call(pool)
        assert pool.connection_count == 2
        for call in (first, second):
            call.call.send(b"after")
            assert (finish_call(call).code, call.messages) == ("OK", [b"after"])


def test_send_window_is_respected_and_counted_as_window_blocked():
    resume = threading.Event()

    def serve_connection(peer):
        peer.accept_call({WINDOW: 10})
        parts = [peer.expect(DataFrame).data]
        resume.wait(TIMEOUT_S)
        # Shrinking leaves the window at -6, so that adding 11 allows 5.
        peer.send(SettingsFrame(settings={WINDOW: 4}).serialize())
        peer.send(WindowUpdateFrame(1, 11).serialize())
        parts.append(peer.expect(DataFrame).data)
        peer.send(SettingsFrame(settings={WINDOW: 1000}).serialize())
        parts.append(peer.expect(DataFrame).data)
        assert [len(part) for part in parts] == [10, 5, 90]
        assert b"".join(parts) == encode_message(bytes(range(100)))
        assert "END_STREAM" in peer.expect(DataFrame).flags
        peer.send(HEADERS + encode_trailers())
        peer.drain()

    with run_peer(serve_connection) as port:
        pool = create_pool(port)
        call = start_call(pool, send=[bytes(range(100))])
        call.call.half_close()
        assert call.call.backlog_bytes == 95
        wait_until(lambda: pool.stats.window_blocked.get_seconds(monotonic()) > 0.05)
        resume.set()
        assert finish_call(call).code == "OK"
    blocked = pool.stats.window_blocked.get_seconds(monotonic())
    assert blocked > 0.05
    assert pool.stats.window_blocked.get_seconds(monotonic() + 100) == blocked
    assert pool.stats.socket_blocked.get_seconds(monotonic()) == 0


def test_streams_share_connection_window_round_robin():
    order = []

    def serve_connection(peer):
        peer.accept_call({WINDOW: 2**20})
        received = 0
        while received < 65_535:
            received += len(peer.expect(DataFrame).data)
        peer.expect(HeadersFrame)
        for _ in range(4):
            peer.send(WindowUpdateFrame(0, 100).serialize())
            frame = peer.expect(DataFrame)
            order.append((frame.stream_id, len(frame.data)))

    with run_peer(serve_connection) as port:
        pool = create_pool(port, streams_per_connection=2)
        for call in [start_call(pool, send=[bytes(100_000)]) for _ in range(2)]:
            finish_call(call)
    assert order == [(1, 100), (3, 100)] * 2


def test_full_socket_loses_no_data_and_is_counted_as_socket_blocked():
    sent = [bytes([n % 256]) * 6400 for n in range(1000)]
    resume = threading.Event()

    def serve_connection(peer):
        peer.accept_call({WINDOW: 2**30})
        peer.send(WindowUpdateFrame(0, 2**30).serialize() + HEADERS)
        resume.wait(TIMEOUT_S)
        received = bytearray()
        while "END_STREAM" not in (frame := peer.expect(DataFrame)).flags:
            assert len(frame.data) <= 16_384
            received += frame.data
        assert received == b"".join(map(encode_message, sent))
        peer.send(encode_trailers())
        peer.drain()

    with run_peer(serve_connection) as port:
        call = start_call(pool := create_pool(port))
        wait_until(lambda: call.headers is not None)
        for message in sent:
            call.call.send(message)
        call.call.half_close()
        assert call.call.backlog_bytes > 0
        resume.set()
        assert finish_call(call).code == "OK"
    assert pool.stats.socket_blocked.get_seconds(monotonic()) > 0
    assert pool.stats.window_blocked.get_seconds(monotonic()) == 0


def test_window_updates_cover_all_received_bytes(monkeypatch):
    window = 2**17
    monkeypatch.setattr(connection, "RECEIVE_WINDOW", window)

    def serve_connection(peer):
        peer.accept_call()
        peer.send(HEADERS)
        remaining = {0: window, 1: window}
        for index in range(100):
            frame = DataFrame(
                1, encode_message(bytes(9000)), pad_length=200, flags=["PADDED"] * (index % 2)
            )
            while min(remaining.values()) < frame.flow_controlled_length:
                update = peer.expect(WindowUpdateFrame)
                remaining[update.stream_id] += update.window_increment
                assert max(remaining.values()) <= window
            remaining = {
                key: size - frame.flow_controlled_length for key, size in remaining.items()
            }
            peer.send(frame.serialize())
        peer.send(encode_trailers())
        peer.drain()

    assert run_against_script(serve_connection).messages == [bytes(9000)] * 100


@pytest.mark.parametrize(
    "flood",
    [
        encode_data(encode_message(b"") * 3000),
        SettingsFrame().serialize() * 1000,
        encode_data(b"") * 1000,
    ],
    ids=["messages", "settings", "empty frames"],
)
def test_a_flood_does_not_starve_the_pacer(flood):
    class CountingListener(RecordingListener):
        tick_count = 0

        def advance(self, now):
            self.tick_count += 1
            if self.tick_count == 30:
                self.call.cancel()
            return now + 0.002

        def on_message(self, now, message):
            return False

    def serve_connection(peer):
        peer.accept_call()
        peer.send(HEADERS)
        with suppress(ConnectionError):
            for _ in range(10_000):
                peer.send(flood)

    with run_peer(serve_connection) as port:
        pool = create_pool(port)
        assert finish_call(start_call(pool, listener=CountingListener())).by == "client"
    assert pool.stats.bytes_received < 2_000_000


def test_peer_that_does_not_read_ping_acks_is_disconnected(monkeypatch):
    monkeypatch.setattr(connection, "MAX_UNWRITTEN_BYTES", 1000)

    def serve_connection(peer):
        peer.accept_call()
        with suppress(ConnectionError):
            for _ in range(2000):
                peer.send(PingFrame(0).serialize() * 1000)

    assert "acknowledgements unread" in run_against_script(serve_connection).details


def test_a_finished_call_is_freed_without_the_garbage_collector():
    with run_peer(make_reply_script(HEADERS, encode_trailers())) as port:
        pool = create_pool(port)
        gc.collect()
        gc.disable()
        try:
            listener = start_call(pool)
            parts = [weakref.ref(listener), weakref.ref(listener.call._connection._h2)]
            finish_call(listener)
            del listener
            assert [part() for part in parts] == [None, None]
        finally:
            gc.enable()
