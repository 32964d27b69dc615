"""HTTP/2 frames (RFC 9113), gRPC framing and the transport's errors. No I/O."""

import base64
import binascii
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from struct import Struct
from urllib.parse import unquote

from h2.errors import ErrorCodes

from harness.core.transport import MAX_RESPONSE_BYTES, Metadata, get_user_agent
from harness.support.errors import SetupError

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY = range(8)
WINDOW_UPDATE, CONTINUATION = 8, 9

END_STREAM = ACK = 0x1
PADDED = 0x8

DEFAULT_WINDOW = 65_535
DEFAULT_FRAME_BYTES = 16_384  # which every peer must accept
MAX_31_BITS = 2**31 - 1

# The 24-bit length and the type share the first word. Then come the flags and the stream.
HEADER = Struct(">IBI")
# A frame header, then gRPC's prefix: whether the message is compressed, and its length.
MESSAGE_HEADER = Struct(">IBIBI")
MESSAGE_PREFIX = Struct(">BI")
WORD = Struct(">I")

Headers = Sequence[tuple[bytes, bytes]]

_STATUS_NAMES = {
    b"0": "OK",
    b"1": "CANCELLED",
    b"2": "UNKNOWN",
    b"3": "INVALID_ARGUMENT",
    b"4": "DEADLINE_EXCEEDED",
    b"5": "NOT_FOUND",
    b"6": "ALREADY_EXISTS",
    b"7": "PERMISSION_DENIED",
    b"8": "RESOURCE_EXHAUSTED",
    b"9": "FAILED_PRECONDITION",
    b"10": "ABORTED",
    b"11": "OUT_OF_RANGE",
    b"12": "UNIMPLEMENTED",
    b"13": "INTERNAL",
    b"14": "UNAVAILABLE",
    b"15": "DATA_LOSS",
    b"16": "UNAUTHENTICATED",
}
_CODE_OF_HTTP_STATUS = {
    "400": "INTERNAL",
    "401": "UNAUTHENTICATED",
    "403": "PERMISSION_DENIED",
    "404": "UNIMPLEMENTED",
    **dict.fromkeys(("429", "502", "503", "504"), "UNAVAILABLE"),
}
_CODE_OF_RESET: dict[int, str] = {
    ErrorCodes.REFUSED_STREAM: "UNAVAILABLE",
    ErrorCodes.CANCEL: "CANCELLED",
    ErrorCodes.ENHANCE_YOUR_CALM: "RESOURCE_EXHAUSTED",
    ErrorCodes.INADEQUATE_SECURITY: "PERMISSION_DENIED",
}
_ERROR_NAMES: dict[int, str] = {error: error.name for error in ErrorCodes}
_ZLIB_FORMATS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_RESERVED_HEADER_PREFIXES = (b":", b"content-type", b"grpc-encoding", b"grpc-accept-encoding")


class ConnectError(SetupError):
    """The target could not be reached, or does not speak HTTP/2."""


class LocalError(SetupError):
    """A failure of this machine, such as a resource limit. It is not attributed to the target."""


class Http2ProtocolError(Exception):
    """The peer violated HTTP/2. This ends every call on the connection."""


class InvalidResponseError(Exception):
    """One call's response is not valid gRPC."""

    def __init__(self, code: str, details: str) -> None:
        super().__init__(details)
        self.code = code


def pack_header(frame_type: int, flags: int, stream_id: int, length: int) -> bytes:
    return HEADER.pack(length << 8 | frame_type, flags, stream_id)


def pack_window_update(stream_id: int, increment: int) -> bytes:
    return pack_header(WINDOW_UPDATE, 0, stream_id, WORD.size) + WORD.pack(increment)


def build_request_headers(scheme: str, authority: str, path: str, metadata: Metadata) -> Headers:
    headers = [
        (b":method", b"POST"),
        (b":scheme", scheme.encode()),
        (b":path", path.encode()),
        (b":authority", authority.encode()),
        (b"te", b"trailers"),
        (b"content-type", b"application/grpc"),
        (b"grpc-accept-encoding", b"identity,deflate,gzip"),
    ]
    for name, value in metadata:
        name = name.lower()
        raw_value = value.encode() if isinstance(value, str) else value
        if name.endswith("-bin"):
            raw_value = base64.b64encode(raw_value).rstrip(b"=")
        if not re.fullmatch(r"[0-9a-z_.-]+", name) or not re.fullmatch(rb"[ -~]*", raw_value):
            # The value may be a secret, so the message omits it.
            raise ValueError(f"The metadata {name!r} has a character that gRPC does not allow.")
        headers.append((name.encode(), raw_value))
    if all(name != b"user-agent" for name, _ in headers):
        headers.append((b"user-agent", get_user_agent().encode()))
    return headers


def parse_response_metadata(headers: Headers) -> Metadata:
    metadata: list[tuple[str, str | bytes]] = []
    for raw_name, value in headers:
        name = _decode_text(raw_name)
        if name.endswith("-bin"):
            try:
                metadata += [(name, base64.b64decode(part + b"==")) for part in value.split(b",")]
            except binascii.Error:
                raise InvalidResponseError(
                    "INTERNAL", f"The header {name} is not base64."
                ) from None
        elif not raw_name.startswith(_RESERVED_HEADER_PREFIXES):
            metadata.append((name, _decode_text(value)))
    return metadata


def require_grpc(headers: Mapping[bytes, bytes]) -> None:
    status = _decode_text(headers.get(b":status", b""))
    if status != "200":
        code = _CODE_OF_HTTP_STATUS.get(status, "UNKNOWN")
        raise InvalidResponseError(
            code, f"The response has HTTP status {status} and no gRPC status."
        )
    content_type = _decode_text(headers.get(b"content-type", b""))
    if not re.match(r"application/grpc($|[+;])", content_type, re.IGNORECASE):
        raise InvalidResponseError(
            "UNKNOWN", f"The response is not gRPC: its content-type is {content_type!r}."
        )


def parse_status(trailers: Mapping[bytes, bytes]) -> tuple[str, str]:
    """Returns the status code's name and the details."""
    if b"grpc-status" not in trailers:
        raise InvalidResponseError("UNKNOWN", "The response ended with no gRPC status.")
    details = unquote(_decode_text(trailers.get(b"grpc-message", b"")))
    return _STATUS_NAMES.get(trailers[b"grpc-status"], "UNKNOWN"), details


def get_reset_status(error: int) -> tuple[str, str]:
    code = _CODE_OF_RESET.get(error, "INTERNAL")
    return code, f"The stream was reset with {get_error_name(error)}."


def get_error_name(error: int) -> str:
    return _ERROR_NAMES.get(error, f"error {error}")


def take_messages(unread: bytearray, encoding: bytes) -> Iterator[bytes]:
    """Removes each complete message from the start of `unread`, and yields it decompressed."""
    while len(unread) >= MESSAGE_PREFIX.size:
        compressed, length = MESSAGE_PREFIX.unpack_from(unread)
        if compressed > 1:
            raise InvalidResponseError("INTERNAL", "The response body is not gRPC messages.")
        _require_within_limit(length)
        end = MESSAGE_PREFIX.size + length
        if len(unread) < end:
            return
        message = bytes(memoryview(unread)[MESSAGE_PREFIX.size : end])
        del unread[:end]
        yield _decompress(message, encoding) if compressed else message


def _decompress(message: bytes, encoding: bytes) -> bytes:
    if encoding not in _ZLIB_FORMATS:
        details = f"A message is compressed, but grpc-encoding is {_decode_text(encoding)!r}."
        raise InvalidResponseError("INTERNAL", details)
    decompressor = zlib.decompressobj(_ZLIB_FORMATS[encoding])
    try:
        decompressed = decompressor.decompress(message, MAX_RESPONSE_BYTES + 1)
    except zlib.error as error:
        raise InvalidResponseError(
            "INTERNAL", f"A compressed message is corrupt: {error}"
        ) from None
    _require_within_limit(len(decompressed))
    if not decompressor.eof or decompressor.unused_data:
        raise InvalidResponseError("INTERNAL", "A compressed message is truncated or padded.")
    return decompressed


def _require_within_limit(length: int) -> None:
    if length > MAX_RESPONSE_BYTES:
        details = f"A response is larger than the limit of {MAX_RESPONSE_BYTES} bytes."
        raise InvalidResponseError("RESOURCE_EXHAUSTED", details)


def _decode_text(raw_value: bytes) -> str:
    return raw_value.decode(errors="replace")
