"""Connection errors, and round-robin selection of resolved addresses."""

import errno
import socket
from collections import Counter

import gevent
import pytest
from hyperframe.frame import GoAwayFrame, SettingsFrame

from harness.support.addresses import Tls
from harness.transports.http2 import ConnectError, LocalError
from harness.transports.http2 import pool as pool_module
from tests.support.http2_client import create_pool, finish_call, start_call
from tests.support.http2_peer import encode_headers, encode_trailers, make_reply_script, run_peer

NO_STREAMS = SettingsFrame(settings={SettingsFrame.MAX_CONCURRENT_STREAMS: 0}).serialize()


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


def make_preface_script(preface):
    def serve_connection(peer):
        peer.send(preface)
        peer.drain()

    return serve_connection


@pytest.mark.parametrize(
    ("preface", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "responded with HTTP/1"),
        (b"SSH-2.0-Example\r\n", "is not HTTP/2: it starts with b'SSH"),
        (b"\0\0\1\4\0\0\0\0\0x", "HTTP/2 protocol error"),
        (NO_STREAMS, "accepts no streams"),
        (SettingsFrame().serialize() + GoAwayFrame(0).serialize(), "accepts no streams.*GOAWAY"),
    ],
)
def test_invalid_server_preface_is_described(preface, message):
    with run_peer(make_preface_script(preface)) as port, pytest.raises(ConnectError, match=message):
        start_call(create_pool(port))


@pytest.mark.parametrize(("tls", "message"), [(None, "no HTTP/2 settings"), (Tls(), "handshake")])
def test_unresponsive_peer_times_out_without_blocking_other_greenlets(tls, message):
    with run_peer(make_preface_script(b"")) as port:
        other_greenlet = gevent.spawn_later(0.01, lambda: None)
        with pytest.raises(ConnectError, match=message):
            start_call(create_pool(port, tls=tls, connect_timeout_s=0.5))
        assert other_greenlet.dead


def test_connect_error_reaches_every_waiting_call(closed_port):
    pool = create_pool(closed_port, streams_per_connection=3)

    def get_connect_error():
        with pytest.raises(ConnectError) as failure:
            start_call(pool)
        return str(failure.value)

    messages = {greenlet.get() for greenlet in [gevent.spawn(get_connect_error) for _ in range(5)]}
    assert messages == {f"Cannot connect to 127.0.0.1:{closed_port}: connection refused."}


def test_resolution_error_names_host(monkeypatch):
    def fail_resolution(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(gevent.socket, "getaddrinfo", fail_resolution)
    with pytest.raises(ConnectError, match=r"Cannot resolve speech\.test"):
        start_call(create_pool(1, "speech.test"))


def test_connections_are_distributed_evenly_over_reachable_addresses(monkeypatch, closed_port):
    script = make_reply_script(encode_headers(), encode_trailers())
    with run_peer(script) as first, run_peer(script) as second:
        entries = [
            (socket.AF_INET, 0, 0, "", ("127.0.0.1", p)) for p in (closed_port, first, second)
        ]
        monkeypatch.setattr(gevent.socket, "getaddrinfo", lambda *arguments: entries)
        pool = create_pool(1, "speech.test")
        peers = [finish_call(start_call(pool)).call.peer for _ in range(13)]
    assert Counter(peers[3:]) == {f"127.0.0.1:{first}": 5, f"127.0.0.1:{second}": 5}
    assert pool.unreachable == {f"127.0.0.1:{closed_port}": "connection refused"}


@pytest.mark.parametrize(
    ("route", "error_type"), [(0, LocalError), (errno.ENETUNREACH, ConnectError)]
)
def test_port_exhaustion_is_distinguished_from_missing_route(monkeypatch, route, error_type):
    class ExhaustedSocket(socket.socket):
        def connect_ex(self, address):
            return errno.EADDRNOTAVAIL if self.type == socket.SOCK_STREAM else route

    monkeypatch.setattr(pool_module, "plain_socket", ExhaustedSocket)
    with pytest.raises(error_type):
        start_call(create_pool(1))


def test_invalid_metadata_is_rejected_without_its_value(closed_port):
    with pytest.raises(ValueError, match="authorization") as failure:
        start_call(create_pool(closed_port), metadata=[("authorization", "hunter2\r\n")])
    assert "hunter2" not in str(failure.value)
