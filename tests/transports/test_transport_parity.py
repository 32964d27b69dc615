"""Both transports send the same headers, retry the same calls and attribute a status alike."""

import gzip
import time
from itertools import count
from types import SimpleNamespace

import hpack
import pytest
from hyperframe.frame import DataFrame, GoAwayFrame, HeadersFrame, RstStreamFrame

from harness.core.executor import CallSpec, ScriptExecutor
from harness.core.script import HalfClose
from harness.core.settings import EvaluationSettings
from harness.core.transport import MAX_RESPONSE_BYTES, build_request_metadata
from harness.support.addresses import Endpoint
from harness.support.redaction import SecretRedactor
from harness.translate.state import TranslateStreamState
from harness.transports.http2.connection import MAX_RETRY_BUFFER_BYTES
from tests.support.http2_client import create_pool, finish_call, start_call, wait_until
from tests.support.http2_peer import (
    GRPC_HEADERS,
    encode_data,
    encode_headers,
    encode_message,
    encode_trailers,
    make_reply_script,
    run_peer,
)
from tests.support.transports import run_in_thread, run_with_grpcio, run_with_http2

REFUSED_STREAM = 7


@pytest.fixture(params=[run_with_grpcio, run_with_http2])
def run_call(request):
    def run(script, **endpoint_options):
        with run_peer(script) as port:
            endpoint = Endpoint("127.0.0.1", port, **endpoint_options)
            steps, state = iter([HalfClose(0)]), TranslateStreamState(EvaluationSettings())
            codec, metadata = SimpleNamespace(decode=None), build_request_metadata(endpoint)
            call_spec = CallSpec("/test.Peer/Call", steps, codec, state, metadata, SecretRedactor())
            run_in_thread(request.param, executor := ScriptExecutor(call_spec), endpoint)
        return executor.closed

    return run


@pytest.mark.parametrize(
    ("status", "code", "details"),
    [
        (9, "FAILED_PRECONDITION", "Broken pipe"),
        (9, "FAILED_PRECONDITION", "Stream removed (Socket closed)"),
        (13, "INTERNAL", "decoder: Connection reset, then RST_STREAM"),
        (14, "UNAVAILABLE", "failed to connect to all addresses; last error: UNKNOWN"),
        (14, "UNAVAILABLE", "Stream removed (Socket closed)"),
        (8, "RESOURCE_EXHAUSTED", "SERVER: Received message larger than max (9 vs. 8)"),
    ],
)
def test_status_in_trailers_is_attributed_to_server(status, code, details, run_call):
    fields = [*GRPC_HEADERS, ("grpc-status", str(status)), ("grpc-message", details)]
    closed = run_call(make_reply_script(encode_headers(fields, end=True)))
    assert (closed.code, closed.details, closed.by) == (code, details, "server")


GZIP_HEADERS = encode_headers([*GRPC_HEADERS, ("grpc-encoding", "gzip")])
OVERSIZED_MESSAGE = encode_message(gzip.compress(bytes(MAX_RESPONSE_BYTES + 1)), 1)
TRANSPORT_FAILURES = {
    "disconnect": (lambda peer: peer.accept_call(), "connection"),
    "reset": (make_reply_script(encode_headers(), RstStreamFrame(1, 2).serialize()), "connection"),
    "http-403": (make_reply_script(encode_headers([(":status", "403")], end=True)), "connection"),
    "no-status": (
        make_reply_script(encode_headers(), encode_headers([("a", "b")], end=True)),
        "connection",
    ),
    "bad-compression": (
        make_reply_script(encode_headers(), encode_data(encode_message(b"a", 1))),
        "connection",
    ),
    "bad-base64": (
        make_reply_script(encode_headers([*GRPC_HEADERS, ("x-bin", "a")])),
        "connection",
    ),
    "oversized": (
        make_reply_script(GZIP_HEADERS, encode_data(OVERSIZED_MESSAGE), encode_trailers()),
        "harness",
    ),
}


@pytest.mark.parametrize("name", TRANSPORT_FAILURES)
def test_transport_failure_is_not_attributed_to_server(name, run_call):
    script, expected_origin = TRANSPORT_FAILURES[name]
    assert (closed := run_call(script)).by == expected_origin, closed


def test_request_headers(run_call):
    received = []

    def serve_connection(peer):
        peer.send_preface()
        received.extend(hpack.Decoder().decode(peer.expect(HeadersFrame).data))
        peer.send(encode_headers() + encode_trailers())
        peer.drain()

    assert run_call(serve_connection, authority="translate.test", metadata=(("x-bin", "+/8="),)).ok
    by_name = dict(received)
    assert (by_name[":authority"], by_name["x-bin"]) == ("translate.test", "+/8")
    assert by_name["user-agent"].startswith("hibiki-harness/")


def create_refusing_script(refusal_count, refusal_kind, attempts):
    """Refuses `refusal_count` streams. It appends each stream's request bytes to `attempts`."""
    attempt_numbers = count()

    def serve_connection(peer):
        peer.send_preface()
        try:
            while True:
                stream_id, body = peer.expect(HeadersFrame).stream_id, b""
                while True:
                    body += (frame := peer.expect(DataFrame)).data
                    if "END_STREAM" in frame.flags:
                        break
                attempts.append(body)
                if next(attempt_numbers) >= refusal_count:
                    peer.send(encode_headers(stream=stream_id) + encode_trailers(stream=stream_id))
                elif refusal_kind == "goaway":
                    peer.send(GoAwayFrame(0, 0).serialize())
                else:
                    peer.send(RstStreamFrame(stream_id, REFUSED_STREAM).serialize())
        except EOFError, ConnectionError:
            pass

    return serve_connection


@pytest.mark.parametrize(
    ("run_call", "refusal_kind"),
    # grpcio does not retry after REFUSED_STREAM.
    [(run_with_grpcio, "goaway"), (run_with_http2, "goaway"), (run_with_http2, "reset")],
    indirect=["run_call"],
)
@pytest.mark.parametrize(("refusal_count", "code"), [(1, "OK"), (9, "UNAVAILABLE")])
def test_an_unprocessed_stream_is_retried_once(refusal_kind, refusal_count, code, run_call):
    attempts = []
    assert run_call(create_refusing_script(refusal_count, refusal_kind, attempts)).code == code
    assert len(attempts) == 2


def test_a_retry_resends_every_request_in_order():
    attempts, requests = [], [b"config", bytes(20_000), b"end"]
    with run_peer(create_refusing_script(1, "reset", attempts)) as port:
        listener = start_call(create_pool(port), send=requests)
        listener.call.half_close()
        assert finish_call(listener).code == "OK"
    assert attempts == [b"".join(map(encode_message, requests))] * 2


def test_a_stream_is_not_retried_after_its_retry_buffer_overflows():
    with run_peer(make_reply_script(RstStreamFrame(1, REFUSED_STREAM).serialize())) as port:
        listener = start_call(create_pool(port), send=[bytes(MAX_RETRY_BUFFER_BYTES + 1)])
        connection = listener.call._connection
        assert finish_call(listener).code == "UNAVAILABLE"
        assert listener.call._socket is connection.socket


@pytest.mark.parametrize("action", ["send", "cancel", "close-pool"])
def test_a_call_is_usable_while_its_retry_connects(action):
    connection_numbers, retry_started, received = count(), [], []

    def serve_connection(peer):
        if next(connection_numbers) == 0:
            peer.accept_call()
            peer.send(RstStreamFrame(1, REFUSED_STREAM).serialize())
        else:
            retry_started.append(True)
            while len(retry_started) < 2:
                time.sleep(0.002)
            peer.send_preface()
            if action == "send":
                received.append(peer.expect(DataFrame).data)
                assert "END_STREAM" in peer.expect(DataFrame).flags
                peer.send(encode_headers() + encode_trailers())
        peer.drain()

    with run_peer(serve_connection) as port:
        listener = start_call(pool := create_pool(port), send=[b"first"])
        wait_until(lambda: retry_started)
        listener.call.send(b"second")
        listener.call.half_close()
        {"send": list, "cancel": listener.call.cancel, "close-pool": pool.close}[action]()
        retry_started.append(True)
        expected_origin = {"send": "server", "cancel": "client", "close-pool": "harness"}[action]
        assert finish_call(listener).by == expected_origin
        pool.close()
    assert received == (
        [encode_message(b"first") + encode_message(b"second")] if action == "send" else []
    )
