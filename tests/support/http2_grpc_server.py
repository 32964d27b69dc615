"""A grpcio server for the HTTP/2 tests. It runs as a subprocess until its input closes."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from harness.support.subprocesses import open_supervised_server

TIMEOUT_S = 30


@contextmanager
def run_grpc_server(certificate_files=None):
    """Yields the ports by name. `certificate_files` are the CA's PEM and the server's PEM."""
    command = [sys.executable, "-P", __file__, *map(str, certificate_files or ())]
    with open_supervised_server(command, TIMEOUT_S) as ports:
        yield ports


def main():
    import grpc

    def return_requests(requests, context):
        metadata = [
            (name, value) for name, value in context.invocation_metadata() if name[:2] == "x-"
        ]
        context.send_initial_metadata(metadata)
        yield from requests

    def reject_call(requests, context):
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "先に config: 100%\nneeded ")

    def compress_responses(requests, context):
        context.set_compression(grpc.Compression[next(requests).decode()])
        yield from requests

    def send_zeros(requests, context):
        yield bytes(int(next(requests)))

    def get_peer(requests, context):
        for _ in requests:
            yield context.peer().encode()

    methods = {
        "Echo": return_requests,
        "Refuse": reject_call,
        "Compress": compress_responses,
        "Zeros": send_zeros,
        "GetPeer": get_peer,
    }
    handlers = {
        name: grpc.stream_stream_rpc_method_handler(method) for name, method in methods.items()
    }
    service = [grpc.method_handlers_generic_handler("test.Peer", handlers)]
    server = grpc.server(ThreadPoolExecutor(16), service)
    limited_server = grpc.server(
        ThreadPoolExecutor(16), service, options=[("grpc.max_concurrent_streams", 2)]
    )
    ports = {
        "plain": server.add_insecure_port("127.0.0.1:0"),
        "two_streams": limited_server.add_insecure_port("127.0.0.1:0"),
    }
    if sys.argv[1:]:
        ca, pem = (Path(name).read_bytes() for name in sys.argv[1:])
        for name, roots in (("tls", None), ("mtls", ca)):
            credentials = grpc.ssl_server_credentials([(pem, pem)], roots, bool(roots))
            ports[name] = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    limited_server.start()
    print(json.dumps(ports), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
