"""The load transport against grpcio's server, directly and through nginx."""

import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import gevent
import pytest
import trustme

from harness.core.transport import MAX_RESPONSE_BYTES
from harness.support.addresses import Tls
from harness.transports.http2 import ConnectError, LocalError
from tests.support.http2_client import create_pool, finish_call, run_call, start_call, wait_until
from tests.support.http2_grpc_server import run_grpc_server

SERVER_NAME = "speech.test"
MESSAGES = [random.Random(size).randbytes(size) for size in (0, 1, 6400, 16_379, 16_380, 3_000_000)]
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off; client_max_body_size 0; keepalive_requests 2;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
  uwsgi_temp_path t; scgi_temp_path t;
  server {{
    listen 127.0.0.1:{plain} http2;
    listen 127.0.0.1:{tls} http2 ssl;
    listen 127.0.0.1:{http1};
    ssl_certificate "{pem}"; ssl_certificate_key "{pem}";
    location / {{ grpc_pass 127.0.0.1:{upstream}; }}
    location /test.Peer/Down {{ return 502; }}
  }}
}}
"""


@pytest.fixture(scope="module")
def pem_paths(tmp_path_factory):
    directory, ca = tmp_path_factory.mktemp("pems"), trustme.CA()
    ca.cert_pem.write_to_path(directory / "ca")
    for name in ("server", "client"):
        ca.issue_cert(SERVER_NAME).private_key_and_cert_chain_pem.write_to_path(directory / name)
    return {name: str(directory / name) for name in ("ca", "server", "client")}


@pytest.fixture(scope="module")
def direct_ports(pem_paths):
    with run_grpc_server([pem_paths["ca"], pem_paths["server"]]) as ports:
        yield ports


@pytest.fixture(scope="module")
def nginx(direct_ports, pem_paths, tmp_path_factory):
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        pytest.skip("nginx is not installed")
    directory = tmp_path_factory.mktemp("nginx")
    listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in ("plain", "tls", "http1")}
    ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
    for listener in listeners.values():
        listener.close()
    text = NGINX.format(**ports, pem=pem_paths["server"], upstream=direct_ports["plain"])
    (directory / "nginx.conf").write_text(text)
    with subprocess.Popen([program, "-p", directory, "-c", "nginx.conf"]) as process:
        try:
            wait_until((directory / "nginx.pid").exists)
            yield ports
        finally:
            process.kill()


@pytest.fixture(params=["direct_ports", pytest.param("nginx", marks=pytest.mark.slow)])
def ports(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["plain", "tls"])
def pool(request, ports, pem_paths):
    tls = Tls(pem_paths["ca"], server_name=SERVER_NAME) if request.param == "tls" else None
    return create_pool(ports[request.param], tls=tls, streams_per_connection=4)


def test_messages_of_every_size_are_echoed_in_order(pool):
    call = run_call(pool, send=MESSAGES)
    assert (call.code, call.by) == ("OK", "server")
    assert call.messages == MESSAGES
    assert call.call.peer.startswith("127.0.0.1:")
    payload = sum(map(len, MESSAGES))
    assert payload < pool.stats.bytes_sent < 1.01 * payload
    assert payload < pool.stats.bytes_received < 1.02 * payload
    assert pool.connection_count == 0


def test_metadata_is_sent_and_received(pool):
    call = run_call(pool, metadata=[("X-Text", "a b"), ("x-raw-bin", b"\0\xff\xfe,")])
    assert {("x-text", "a b"), ("x-raw-bin", b"\0\xff\xfe,")} <= set(call.headers)


def test_rejection_preserves_status_and_details(pool):
    call = run_call(pool, "Refuse")
    assert call.closes == [("FAILED_PRECONDITION", "先に config: 100%\nneeded ", "server")]
    assert run_call(pool, "Missing").code == "UNIMPLEMENTED"


def test_multiplexed_streams_receive_only_their_responses(pool):
    sent = [[bytes([n]) * 200_000, bytes([n])] for n in range(10)]
    calls = [gevent.spawn(run_call, pool, send=messages) for messages in sent]
    # nginx sends GOAWAY at its second request, and refuses the streams that are in flight.
    served = [(greenlet.get(), messages) for greenlet, messages in zip(calls, sent, strict=True)]
    served = [(call, messages) for call, messages in served if "GOAWAY" not in call.details]
    assert len(served) >= 5
    assert all(call.code == "OK" and call.messages == messages for call, messages in served)


@pytest.mark.slow
def test_open_streams_continue_after_nginx_goaway(nginx):
    pool = create_pool(nginx["plain"], streams_per_connection=9)
    calls = [start_call(pool, send=[b"a"]) for _ in range(2)]
    wait_until(lambda: all(call.messages for call in calls))
    calls.append(start_call(pool, send=[b"a"]))
    assert pool.connection_count == 2
    for call in calls:
        call.call.send(b"b")
        call.call.half_close()
        assert (finish_call(call).code, call.messages) == ("OK", [b"a", b"b"])


@pytest.mark.slow
def test_nginx_errors_are_described(nginx):
    call = run_call(create_pool(nginx["plain"]), "Down")
    assert (call.code, call.by) == ("UNAVAILABLE", "connection")
    with pytest.raises(ConnectError, match="responded with HTTP/1"):
        start_call(create_pool(nginx["http1"]))


def test_rejection_during_large_writes_preserves_status(direct_ports):
    pool = create_pool(direct_ports["plain"])
    codes = {run_call(pool, "Refuse", [bytes(100_000)] * 20).code for _ in range(20)}
    assert codes == {"FAILED_PRECONDITION"}


@pytest.mark.parametrize("algorithm", [b"Gzip", b"Deflate"])
def test_compressed_responses_are_decompressed(direct_ports, algorithm):
    pool = create_pool(direct_ports["plain"])
    assert run_call(pool, "Compress", [algorithm, b"ab" * 50_000]).messages == [b"ab" * 50_000]
    assert pool.stats.bytes_received < 5000


def test_response_size_limit_is_exact(direct_ports):
    pool = create_pool(direct_ports["plain"])
    assert run_call(pool, "Zeros", [b"%d" % MAX_RESPONSE_BYTES]).messages == [
        bytes(MAX_RESPONSE_BYTES)
    ]
    call = run_call(pool, "Zeros", [b"%d" % (MAX_RESPONSE_BYTES + 1)])
    assert (call.code, call.by, call.messages) == ("RESOURCE_EXHAUSTED", "harness", [])


@pytest.mark.parametrize(
    ("port", "stream_limit", "connection_count"),
    [("plain", 1, 6), ("plain", 3, 2), ("two_streams", 50, 3)],
)
def test_concurrent_calls_fill_connections_to_client_and_server_limits(
    direct_ports, port, stream_limit, connection_count
):
    pool = create_pool(direct_ports[port], streams_per_connection=stream_limit)
    calls = [
        greenlet.get()
        for greenlet in [gevent.spawn(start_call, pool, "GetPeer", [b""]) for _ in range(6)]
    ]
    wait_until(lambda: all(call.messages for call in calls))
    assert len({call.messages[0] for call in calls}) == pool.connection_count == connection_count
    pool.close()
    assert {finish_call(call).by for call in calls} == {"harness"}


def test_cancel_ends_one_stream_and_drop_ends_all(direct_ports):
    pool = create_pool(direct_ports["plain"], streams_per_connection=3)
    cancelled, dropped, peer = (start_call(pool) for _ in range(3))
    cancelled.call.cancel()
    peer.call.send(b"still here")
    wait_until(lambda: peer.messages)
    dropped.call.drop()
    for call in (cancelled, dropped, peer):
        assert (finish_call(call).code, call.by) == ("CANCELLED", "client")
        call.call.send(b"late")
        call.call.half_close()
        call.call.drop()
        assert call.call.backlog_bytes == 0


def test_mutual_tls(direct_ports, pem_paths):
    tls = Tls(pem_paths["ca"], pem_paths["client"], pem_paths["client"], SERVER_NAME)
    assert run_call(create_pool(direct_ports["mtls"], tls=tls), send=[b"hi"]).messages == [b"hi"]


@pytest.mark.parametrize(
    ("port", "ca", "name", "message"),
    [
        ("tls", None, SERVER_NAME, "certificate is not trusted"),
        ("tls", "ca", "other.test", "not valid for 'other.test'"),
        ("mtls", "ca", SERVER_NAME, "certificate"),
        ("plain", "ca", SERVER_NAME, "not use TLS|no TLS"),
    ],
)
def test_tls_failures_are_described(direct_ports, pem_paths, port, ca, name, message):
    with pytest.raises(ConnectError, match=message):
        start_call(create_pool(direct_ports[port], tls=Tls(pem_paths.get(ca), server_name=name)))


def test_plaintext_to_tls_port_is_described(direct_ports):
    with pytest.raises(ConnectError, match=r"requires? TLS"):
        start_call(create_pool(direct_ports["tls"]))


def test_missing_tls_file_is_local_error(tmp_path):
    with pytest.raises(LocalError, match=r"absent\.pem"):
        create_pool(1, tls=Tls(str(tmp_path / "absent.pem")))


def test_descriptor_exhaustion_is_reported_under_monkey_patching(direct_ports, pem_paths):
    program = f"""
from gevent import monkey; monkey.patch_all()
import resource
from harness.support.addresses import Tls
from harness.transports.http2 import LocalError
from tests.support.http2_client import *
tls = Tls({pem_paths["ca"]!r}, server_name={SERVER_NAME!r})
pool = create_pool({direct_ports["tls"]}, "localhost", tls)
print(run_call(pool, send=[b"hi"]).messages)
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
try:
    for _ in range(16):
        start_call(pool)
except LocalError as error:
    print(error)
"""
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], cwd=root, timeout=60)
    assert output.startswith(b"[b'hi']\nThis process is out of file descriptors")
