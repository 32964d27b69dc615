"""Resolves, connects to and pools connections to one endpoint. Only the calling greenlet blocks."""

import errno
import logging
import os
import socket
import ssl
from _socket import socket as plain_socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, NoReturn

import gevent
import gevent.socket
from gevent.event import AsyncResult
from gevent.lock import Semaphore

from harness.core.transport import Listener, Metadata
from harness.support.addresses import Endpoint, Tls, format_address
from harness.support.redaction import SecretRedactor
from harness.transports.http2 import framing
from harness.transports.http2.connection import MAX_CONTROL_BYTES, Connection, Stream
from harness.transports.http2.framing import ConnectError, Http2ProtocolError, LocalError
from harness.transports.http2.pacer import Pacer
from harness.transports.http2.sockets import (
    FIRST_READ_BYTES,
    RECEIVE_BUFFER,
    NonBlockingSocket,
    TlsSocket,
    TransportStats,
)

logger = logging.getLogger(__name__)

# How long DNS results are cached, and how long a failed address is tried last.
DNS_CACHE_S = 10.0
# Without this limit the kernel buffers megabytes, which hides a saturated link for a minute.
MAX_UNSENT_BYTES = 32 * 1024
BACKLOG_RETRY_INTERVAL_S = 0.005
_POOL_CLOSED = "The run has ended."

_RESOURCE_ERRORS = {
    errno.EMFILE: "This process is out of file descriptors: raise `ulimit -n` or add workers.",
    errno.ENFILE: "This machine is out of file descriptors: add workers on other machines.",
    errno.EADDRNOTAVAIL: "This machine is out of local ports: add workers on other machines.",
    errno.ENOBUFS: "This machine is out of socket buffers: add workers on other machines.",
    errno.ENOMEM: "This machine is out of memory: add workers on other machines.",
}


class Pool:
    """A connection closes with its last call, so by default each call has a new connection."""

    def __init__(
        self,
        endpoint: Endpoint,
        pacer: Pacer,
        streams_per_connection: int = 1,
        connect_timeout_s: float = 10.0,
    ) -> None:
        if streams_per_connection < 1:
            raise ValueError("streams_per_connection must be at least 1.")
        self.stats = TransportStats()
        self._pacer = pacer
        self._streams_per_connection = streams_per_connection
        self._scheme = "https" if endpoint.tls else "http"
        self._authority = endpoint.request_authority
        self._connector = Connector(
            endpoint, connect_timeout_s, self.stats, self._create_connection
        )
        self._closed = False
        self._connections: set[Connection] = set()
        self._retrying_streams: set[Stream] = set()
        self._candidate_connections: dict[Connection, None] = {}
        # The newest connection attempt, and how many more calls may wait for it.
        self._pending_connection: AsyncResult | None = None
        self._free_waiter_count = 0
        self._expected_stream_limit = streams_per_connection

    @property
    def connection_count(self) -> int:
        return len(self._connections)

    @property
    def unreachable(self) -> dict[str, str]:
        """The resolved addresses whose last connection attempt failed, each with the reason."""
        return self._connector.unreachable

    def open(self, method: str, metadata: Metadata, listener: Listener) -> Stream:
        """Starts a call, with a default user-agent. Raises ConnectError or LocalError."""
        headers = framing.build_request_headers(self._scheme, self._authority, method, metadata)
        return self._acquire_connection().open(headers, listener, partial(self._retry, headers))

    def connect(self) -> None:
        """Opens a connection before any call. Raises ConnectError or LocalError."""
        self._add_connection()

    def close(self) -> None:
        """Ends every call that is still open."""
        self._closed = True
        for connection in list(self._connections):
            connection.close(monotonic(), "CANCELLED", _POOL_CLOSED, "harness")
        for stream in self._retrying_streams:
            stream.close(monotonic(), "CANCELLED", _POOL_CLOSED, "harness")

    def _acquire_connection(self) -> Connection:
        while not self._closed:
            if connection := self._find_available_connection():
                return connection
            if self._pending_connection is not None and self._free_waiter_count:
                self._free_waiter_count -= 1
                if failure := self._pending_connection.get():
                    raise type(failure)(*failure.args)
            else:
                self._add_connection()
        raise LocalError("The pool is closed.")

    def _retry(self, headers: framing.Headers, stream: Stream) -> None:
        self._retrying_streams.add(stream)
        try:
            connection = self._acquire_connection()
            if not stream.is_closed:
                connection.attach(stream, headers)
        except ConnectError as error:
            details = f"The stream was refused, and its retry failed: {error}"
            stream.close(monotonic(), "UNAVAILABLE", details, "connection")
        except LocalError as error:
            if self._closed:
                stream.close(monotonic(), "CANCELLED", _POOL_CLOSED, "harness")
            else:
                stream.fail(error)
        finally:
            self._retrying_streams.discard(stream)

    def _count_free_streams(self, connection: Connection) -> int:
        return min(self._streams_per_connection, connection.stream_limit) - len(connection.streams)

    def _find_available_connection(self) -> Connection | None:
        while self._candidate_connections:
            connection = next(reversed(self._candidate_connections))
            if self._count_free_streams(connection) > 0:
                return connection
            del self._candidate_connections[connection]
        return None

    def _add_connection(self) -> None:
        self._pending_connection = pending_connection = AsyncResult()
        self._free_waiter_count = self._expected_stream_limit - 1
        failure: Exception | None = None
        try:
            connection = self._connector.connect()
        except (ConnectError, LocalError) as error:
            failure = error
            raise
        finally:
            if self._pending_connection is pending_connection:
                self._pending_connection = None
            pending_connection.set(failure)
        self._expected_stream_limit = self._count_free_streams(connection)
        self._connections.add(connection)
        self._candidate_connections[connection] = None
        if self._closed:
            self.close()

    def _create_connection(self, stream_socket: NonBlockingSocket, peer: str) -> Connection:
        return Connection(stream_socket, peer, self._pacer, self.stats, self._on_release)

    def _on_release(self, connection: Connection) -> None:
        if connection.closed:
            self._connections.discard(connection)
            self._candidate_connections.pop(connection, None)
        else:
            self._candidate_connections[connection] = None


class _Address(NamedTuple):
    family: int
    socket_address: tuple[Any, ...] | str  # a path for AF_UNIX

    def __str__(self) -> str:
        if isinstance(self.socket_address, str):
            return Endpoint("", 0, socket_path=self.socket_address).address
        return format_address(*self.socket_address[:2])


class _TcpConnectError(ConnectError):
    """The TCP connection failed. A failure at a later stage is more informative."""


class Connector:
    """Connects to an endpoint's resolved addresses in round-robin order."""

    def __init__(
        self,
        endpoint: Endpoint,
        timeout_s: float,
        stats: TransportStats,
        create_connection: Callable[[NonBlockingSocket, str], Connection],
    ) -> None:
        self.unreachable: dict[str, str] = {}
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        self._stats = stats
        self._create_connection = create_connection
        self._tls_context = _create_tls_context(endpoint.tls) if endpoint.tls else None
        self._addresses: list[_Address] = []
        self._cache_expires_at = 0.0
        self._resolve_lock = Semaphore()
        self._retry_at: dict[_Address, float] = {}
        self._rotation = 0

    def connect(self) -> Connection:
        deadline = monotonic() + self._timeout_s
        self._resolve()
        failures: list[ConnectError] = []
        addresses = self._sort_addresses()
        for address in addresses:
            # Each address but the last gets half of the remaining time, in case it never responds.
            timeout_s = max(deadline - monotonic(), 0) / (1 if address is addresses[-1] else 2)
            try:
                connection = self._connect_address(address, timeout_s)
            except ConnectError as failure:
                logger.debug("Cannot connect to %s: %s", address, failure)
                failures.append(failure)
                self._retry_at[address] = monotonic() + DNS_CACHE_S
                self.unreachable[str(address)] = str(failure)
            else:
                logger.debug("Connected to %s", address)
                self._retry_at.pop(address, None)
                self.unreachable.pop(str(address), None)
                return connection
        most_informative = min(failures, key=lambda failure: isinstance(failure, _TcpConnectError))
        raise ConnectError(f"Cannot connect to {self._endpoint.address}: {most_informative}.")

    def _resolve(self) -> None:
        if path := self._endpoint.socket_path:
            self._addresses = [_Address(socket.AF_UNIX, path)]
            return
        host, port = self._endpoint.host, self._endpoint.port
        timeout_error = TimeoutError(f"timed out after {self._timeout_s:g} s")
        try:
            with gevent.Timeout(self._timeout_s, timeout_error), self._resolve_lock:
                if monotonic() < self._cache_expires_at:
                    return
                self._cache_expires_at = monotonic() + DNS_CACHE_S if self._addresses else 0.0
                entries = gevent.socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
                self._addresses = sorted({_Address(entry[0], entry[4]) for entry in entries})
                self._cache_expires_at = monotonic() + DNS_CACHE_S
        except (OSError, UnicodeError) as error:
            _raise_if_local_error(error)
            if not self._addresses:
                raise ConnectError(f"Cannot resolve {host}: {error}.") from error

    def _sort_addresses(self) -> list[_Address]:
        now = monotonic()
        failed = [address for address in self._addresses if self._retry_at.get(address, 0) > now]
        healthy = [address for address in self._addresses if address not in failed]
        start_index = self._rotation % len(healthy) if healthy else 0
        self._rotation += 1
        return healthy[start_index:] + healthy[:start_index] + failed

    def _connect_address(self, address: _Address, timeout_s: float) -> Connection:
        deadline = monotonic() + timeout_s
        raw_socket = _connect_socket(address, timeout_s)

        def make_timeout(message: str) -> Any:
            error = ConnectError(f"{message} in {timeout_s:.2g} s")
            return gevent.Timeout(max(deadline - monotonic(), 0), error)

        with ExitStack() as on_failure:
            on_failure.callback(raw_socket.close)
            try:
                stream_socket = self._wrap_socket(raw_socket)
                on_failure.callback(stream_socket.close)
                if isinstance(stream_socket, TlsSocket):
                    with make_timeout("the TLS handshake did not finish"):
                        if stream_socket.run_handshake() != "h2":
                            raise ConnectError("the server does not offer HTTP/2 by ALPN")
                connection = self._create_connection(stream_socket, str(address))
                with make_timeout("the server accepted TCP but sent no HTTP/2 settings"):
                    connection.start(_read_server_preface(stream_socket))
            except ssl.SSLError as error:
                raise ConnectError(f"TLS failed: {_describe_tls_failure(error)}") from error
            except (EOFError, OSError) as error:
                requirement = "a client certificate, or no TLS" if self._tls_context else "TLS"
                raise ConnectError(
                    f"the server closed the connection immediately; it may require {requirement}"
                ) from error
            except Http2ProtocolError as error:
                raise ConnectError(f"HTTP/2 protocol error: {error}") from error
            if not connection.stream_limit:
                redactor = SecretRedactor.from_endpoint(self._endpoint)
                goaway_message = redactor.redact_text(connection.goaway_message)[:300]
                raise ConnectError(f"the server accepts no streams. {goaway_message}".rstrip(". "))
            on_failure.pop_all()
        return connection

    def _wrap_socket(self, raw_socket: plain_socket) -> NonBlockingSocket:
        if self._tls_context:
            server_name = self._endpoint.tls_server_name
            return TlsSocket(raw_socket, self._stats, self._tls_context, server_name)
        return NonBlockingSocket(raw_socket, self._stats)


def _connect_socket(address: _Address, timeout_s: float) -> plain_socket:
    try:
        with ExitStack() as on_failure:
            raw_socket = plain_socket(address.family, socket.SOCK_STREAM)
            on_failure.callback(raw_socket.close)
            raw_socket.setblocking(False)
            connect = _connect_unix if address.family == socket.AF_UNIX else _connect_tcp
            with gevent.Timeout(timeout_s, _TcpConnectError(f"timed out after {timeout_s:.2g} s")):
                code = connect(raw_socket, address)
            if code:
                raise OSError(code, os.strerror(code))
            on_failure.pop_all()
            return raw_socket
    except OSError as error:
        # EADDRNOTAVAIL also means that this host has no address of that family, as without IPv6.
        if error.errno != errno.EADDRNOTAVAIL or _has_route(address):
            _raise_if_local_error(error)
        raise _TcpConnectError(str(error.strerror).lower()) from error


def _connect_tcp(raw_socket: plain_socket, address: _Address) -> int:
    """Returns 0 or an errno value."""
    raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
    code = raw_socket.connect_ex(address.socket_address)
    if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
        gevent.socket.wait_write(raw_socket.fileno())
        code = raw_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return code


def _connect_unix(raw_socket: plain_socket, address: _Address) -> int:
    """Returns 0 or an errno value. EAGAIN means that the listener's backlog is full."""
    while (code := raw_socket.connect_ex(address.socket_address)) == errno.EAGAIN:
        gevent.sleep(BACKLOG_RETRY_INTERVAL_S)
    return code


def _has_route(address: _Address) -> bool:
    with closing(plain_socket(address.family, socket.SOCK_DGRAM)) as probe:
        return probe.connect_ex(address.socket_address) == 0  # sends nothing


def _raise_if_local_error(error: Exception) -> None:
    # a gaierror's codes are not errno values
    if type(error) is OSError and error.errno in _RESOURCE_ERRORS:
        raise LocalError(_RESOURCE_ERRORS[error.errno]) from error


def _read_server_preface(stream_socket: NonBlockingSocket) -> bytes:
    """Reads at least the peer's first frame, which must be SETTINGS."""
    preface, required_bytes = b"", framing.HEADER.size
    while len(preface) < required_bytes:
        while not (byte_count := stream_socket.read(FIRST_READ_BYTES)):
            stream_socket.wait_readable()
        preface += RECEIVE_BUFFER[:byte_count]
        if preface.startswith((b"HTTP/", b"<")):
            raise ConnectError("the server responded with HTTP/1, and gRPC requires HTTP/2")
        if preface.startswith(b"\x15\x03"):
            raise ConnectError("the server requires TLS")
        if len(preface) >= framing.HEADER.size:
            length, frame_type = divmod(framing.HEADER.unpack_from(preface)[0], 256)
            if frame_type != framing.SETTINGS or length > MAX_CONTROL_BYTES:
                raise ConnectError(f"the response is not HTTP/2: it starts with {preface[:24]!r}")
            required_bytes = framing.HEADER.size + length
    return preface


def _create_tls_context(tls: Tls) -> ssl.SSLContext:
    def reject_encrypted_key() -> NoReturn:
        raise LocalError(
            f"The private key {tls.key} is encrypted, and grpcio does not support a passphrase. "
            "Decrypt it with `openssl pkey -in KEY -out NEW_KEY`."
        )

    try:
        context = ssl.create_default_context(cafile=tls.ca)
        # Strict mode rejects a CA with no keyUsage extension, which other gRPC clients accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if tls.certificate:
            context.load_cert_chain(tls.certificate, tls.key, password=reject_encrypted_key)
    except OSError as error:
        files = ", ".join(filter(None, (tls.ca, tls.certificate, tls.key)))
        raise LocalError(f"Cannot load the TLS files ({files}): {error}.") from error
    context.set_alpn_protocols(["h2"])
    return context


def _describe_tls_failure(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server's certificate is not trusted: {error.verify_message.rstrip('.')}"
    if error.reason == "WRONG_VERSION_NUMBER":
        return "the server does not use TLS"
    return str(error.reason or error).lower().replace("_", " ")
