"""Protobuf's wire format: varints, and wire types that contradict a schema."""

from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from harness.core.executor import ResponseDecodeError
from harness.protobuf.schema import get_type_name

PARSE_ERRORS = (DecodeError, ValueError, OverflowError)  # from parsing or from reading a field
_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types


def encode_field_tag(number: int) -> bytes:
    return _encode_varint(number << 3 | _LENGTH_DELIMITED)


def encode_field_header(number: int, size: int) -> bytes:
    """Return the tag and the length prefix of a bytes or message field of `size` bytes."""
    return encode_field_tag(number) + _encode_varint(size)


def read_field_extent(data: bytes, offset: int) -> tuple[int, int]:
    """Return the start and end of the field whose length is at `offset`. Raises IndexError."""
    size = data[offset]
    if size > 0x7F:
        size &= 0x7F
        for shift in (7, 14, 21, 28):
            offset += 1
            size |= (data[offset] & 0x7F) << shift
            if data[offset] < 0x80:
                break
    return offset + 1, offset + 1 + size


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))


def validate_wire_types(message: Message) -> None:
    """Raise ResponseDecodeError if a declared field has another wire type, which parsers ignore."""
    declared_fields: Any = message.DESCRIPTOR.fields_by_number
    for unknown in UnknownFieldSet(message):  # type: ignore[attr-defined]
        field = declared_fields.get(unknown.field_number)
        # A proto2 parser also treats a varint that is not one of the enum's values as unknown.
        if field and not (field.enum_type and unknown.wire_type == _VARINT):
            raise ResponseDecodeError(
                f"field {field.number} of {message.DESCRIPTOR.name} is declared as "
                f"{get_type_name(field)} {field.name} but arrives with "
                f"wire type {unknown.wire_type}"
            )
    for field, value in message.ListFields():
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for child in value if field.is_repeated else [value]:
                validate_wire_types(child)


def create_parse_error(payload: bytes, cause: Exception) -> ResponseDecodeError:
    return ResponseDecodeError(f"{len(payload)} bytes that do not parse: {cause}")
