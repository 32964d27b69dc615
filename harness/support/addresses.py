"""Parses and formats network addresses, and holds an endpoint's TLS settings and metadata."""

import ipaddress
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

LOOPBACK = "127.0.0.1"
WILDCARD_HOSTS = ("0.0.0.0", "::")
DEFAULT_PORT = 50053
MAX_PORT = 65535
MAX_SOCKET_PATH_BYTES = 107
_PLAINTEXT_SCHEMES, _TLS_SCHEMES = ("", "grpc", "http"), ("grpcs", "https")
_UNIX_SCHEMES = ("unix:", "unix-abstract:")


class Tls(msgspec.Struct, frozen=True):
    """Paths of PEM files. With no `ca`, the system's roots are trusted."""

    ca: str | None = None
    certificate: str | None = None
    key: str | None = None
    server_name: str | None = None


class Endpoint(msgspec.Struct, frozen=True):
    host: str  # a name or an address, IPv6 without brackets
    port: int
    tls: Tls | None = None
    # Header names and the environment variables that hold their values, so that an endpoint
    # can be printed, saved or sent to a worker with no secret in it.
    secret_metadata: tuple[tuple[str, str], ...] = ()
    metadata: tuple[tuple[str, str], ...] = ()
    authority: str | None = None  # overrides the :authority header
    # A Unix socket to connect to instead of `host` and `port`. An abstract name starts with NUL.
    socket_path: str | None = None

    @property
    def request_authority(self) -> str:
        default = self.host if self.socket_path else self.address
        return self.authority or (self.tls and self.tls.server_name) or default

    @property
    def tls_server_name(self) -> str:
        """The name for SNI and certificate verification."""
        authority_host = self.authority and urlsplit(f"//{self.authority}").hostname
        return (self.tls and self.tls.server_name) or authority_host or self.host

    @property
    def address(self) -> str:
        if path := self.socket_path:
            return f"unix-abstract:{path[1:]}" if path[0] == "\0" else f"unix:{path}"
        return format_address(self.host, self.port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_host_and_port(text: str, default_host: str = "") -> tuple[str, int]:
    """Parses HOST:PORT, or [HOST:]PORT if there is a `default_host`. Raises ValueError."""
    match = re.fullmatch(r"(?:\[?([\w.:%-]*?)\]?:)?(\d{1,5})", text.strip())
    if match and (host := match[1] or default_host) and int(match[2]) <= MAX_PORT:
        return host, int(match[2])
    syntax = "[HOST:]PORT" if default_host else "HOST:PORT"
    raise ValueError(f"'{_truncate_address(text)}' is not {syntax} with a port of 0 to {MAX_PORT}")


def parse_listen_address(text: str) -> tuple[str, int]:
    """Parses [HOST:]PORT. An absent host and "localhost" both give LOOPBACK."""
    host, port = parse_host_and_port(text, LOOPBACK)
    return LOOPBACK if host == "localhost" else host, port


def parse_address(text: str, base_directory: Path = Path()) -> Endpoint:
    """Parses a gRPC target: host[:port], a URL or a Unix socket. Raises ValueError.

    A relative socket path is resolved against `base_directory`.
    """
    address = text.strip().removeprefix("dns:///").removeprefix("passthrough:///")
    if address.startswith(_UNIX_SCHEMES) and not re.search("[?#]", address):
        return _parse_unix_address(address, base_directory)
    if "@" in address:
        raise ValueError(
            "An address must not contain credentials. Put them in a target file's metadata."
        )
    message = (
        f"'{_truncate_address(address)}' is not an address. Write host:port, such as "
        "localhost:50053 or [::1]:50053, or unix:PATH. Put credentials in a target file's metadata."
    )
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname or "", url.port
    except ValueError as error:
        raise ValueError(message) from error
    if (
        url.scheme not in _PLAINTEXT_SCHEMES + _TLS_SCHEMES
        or not re.fullmatch(r"[\w.:%-]+", host)
        or host.isdigit()
        or url.path.strip("/")
        or url.query
        or url.fragment
        or port == 0
    ):
        raise ValueError(message)
    tls = Tls() if url.scheme in _TLS_SCHEMES else None
    return Endpoint(host, port or (443 if tls else DEFAULT_PORT), tls)


def _parse_unix_address(address: str, base_directory: Path) -> Endpoint:
    scheme, _, name = address.partition(":")
    if not (name := name.removeprefix("//")):
        raise ValueError(f"'{address}' names no socket. Write unix:PATH or unix-abstract:NAME.")
    path = os.path.abspath(base_directory / name) if scheme == "unix" else f"\0{name}"
    if (size := len(os.fsencode(path))) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"The socket path has {size} bytes (limit: {MAX_SOCKET_PATH_BYTES}).")
    return Endpoint("localhost", 0, socket_path=path)


def _truncate_address(address: str) -> str:
    """Omits user information and all that follows the port: either may be a credential."""
    return re.sub(r"(?s)^((?:\w+://)?[\w.:\[\]-]*+).+", r"\1...", address.rpartition("@")[2])
