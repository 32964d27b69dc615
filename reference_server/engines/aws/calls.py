"""Runs a blocking boto3 call so that cancellation closes its connection at any stage.

boto3 has no cancellation and exposes no socket before the response headers arrive, so each
connection registers its socket with the current thread's call.
"""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from reference_server.engines.aws.clients import MAX_CALLS, Client

_executor = ThreadPoolExecutor(MAX_CALLS, "aws")  # started on demand, and reused
_thread_state = threading.local()


class _Call:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._cancelled = False

    def run[Result](self, function: Callable[[], Result]) -> Result:
        _thread_state.call = self
        try:
            return function()
        finally:
            del _thread_state.call

    def set_socket(self, connection: socket.socket | None) -> None:
        with self._lock:
            if self._cancelled:
                raise ConnectionAbortedError("the call was cancelled")
            self._socket = connection

    def release(self) -> None:
        with self._lock:
            self._socket = None

    def cancel(self) -> None:
        with self._lock, suppress(OSError):
            self._cancelled = True
            if self._socket:
                # Bypass SSLSocket.shutdown: the reading thread owns the TLS state.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


async def run_cancellable[Result](function: Callable[[], Result]) -> Result:
    """Run `function`, which makes one request with a client from make_cancellable()."""
    call = _Call()
    try:
        return await asyncio.get_running_loop().run_in_executor(_executor, call.run, function)
    except asyncio.CancelledError:
        call.cancel()
        raise


def make_cancellable(client: Client) -> Client:
    # Private botocore API; tests/server/test_aws_tiers.py fails if it changes.
    pools = client._endpoint.http_session._pool_classes_by_scheme
    pools.update({scheme: _make_tracking_pool(pool) for scheme, pool in pools.items()})
    return client


def _make_tracking_pool(pool: Any) -> type:
    class Connection(pool.ConnectionCls):  # type: ignore[misc]
        def request(self, *args: Any, **kwargs: Any) -> Any:
            _thread_state.call.set_socket(self.sock)  # raises if the call is already cancelled
            return super().request(*args, **kwargs)

        def getresponse(self) -> Any:
            _thread_state.call.set_socket(self.sock)
            return super().getresponse()

    class Pool(pool):  # type: ignore[misc]
        ConnectionCls = Connection

        def _put_conn(self, connection: Any) -> None:
            # Another call may now reuse the socket, so a late cancel must not shut it down.
            if call := getattr(_thread_state, "call", None):
                call.release()
            super()._put_conn(connection)

    return Pool
