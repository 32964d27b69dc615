"""Rules about the target's schema, and whether its responses match that schema."""

from collections.abc import Iterator
from functools import cache
from typing import get_args

from harness.core.rules import MISSING_OUTPUT, Rule, on
from harness.protocol import grpc
from harness.protocol.grpc import NO_TARGET_SCHEMA, SchemaDescription
from harness.translate.codec import (
    FIXED_MESSAGES,
    RESPONSE,
    TranslateFieldMapping,
    load_reference_schema,
)
from harness.translate.options import NamedField
from harness.translate.state import TranslateStreamState

_OPTIONAL_PAYLOADS = (f"{RESPONSE}.partial", f"{RESPONSE}.live")


@cache
def _get_specified_fields() -> dict[str, str]:
    fields = TranslateFieldMapping(load_reference_schema()).describe_schema().fields
    return {
        name: signature
        for name, signature in fields.items()
        if _get_message_name(name) in FIXED_MESSAGES
    }


@cache
def _get_parent_fields() -> dict[str, str]:
    """Map each field of a message type to the name of that type."""
    fields = TranslateFieldMapping(load_reference_schema()).fields
    return {name: field.message_type.name for name, field in fields.items() if field.message_type}


def _get_message_name(field_name: str) -> str:
    return field_name.partition(".")[0]


def _get_number(signature: str) -> str:
    return signature.rpartition(" = ")[2]


def _find_unmapped_siblings(schema: SchemaDescription, field_name: str) -> dict[str, str]:
    return {
        name.partition(".")[2]: signature
        for name, signature in schema.unmapped_fields.items()
        if _get_message_name(name) == _get_message_name(field_name)
    }


def _describe_absence(schema: SchemaDescription, field_name: str) -> str:
    siblings = _find_unmapped_siblings(schema, field_name)
    listing = ", ".join(f"{name} ({signature})" for name, signature in siblings.items())
    hint = f"; if it is one of {listing}, add it to [rename]" if listing else ""
    return f"no such field in {schema}{hint}"


class FixedFields(Rule[TranslateStreamState]):
    """Each message that the specification defines has all of its specified fields, with the
    specified numbers and types.

    The fields that the specification only names (audio, translation_status and emotion_instruction)
    exist, unless the target file lists them in absent_fields. A server that sends no partials or no
    live updates need not declare them, but may not reuse their field numbers.
    """

    id = "schema.fixed-fields"
    level = "must"
    optional = NO_TARGET_SCHEMA

    @on(SchemaDescription)
    def on_schema(self, schema: SchemaDescription) -> None:
        # All differences go in one violation, so that one run shows them all.
        differences = [*self._compare_specified_fields(schema), *self._find_missing_names(schema)]
        self.expect(
            not differences,
            "; ".join(expected for expected, _ in differences),
            "; ".join(dict.fromkeys(observed for _, observed in differences)),
        )

    def _compare_specified_fields(self, schema: SchemaDescription) -> Iterator[tuple[str, str]]:
        parent_fields = _get_parent_fields()
        declared_messages = {RESPONSE, *(parent_fields.get(name) for name in schema.fields)}
        for name, specified in _get_specified_fields().items():
            if name in schema.fields:
                if schema.fields[name] != specified:
                    yield f"{name}: {specified}", f"{schema.fields[name]} in {schema}"
            elif _get_message_name(name) in declared_messages:
                used_numbers = map(_get_number, _find_unmapped_siblings(schema, name).values())
                if name not in _OPTIONAL_PAYLOADS or _get_number(specified) in used_numbers:
                    yield f"{name}: {specified}", _describe_absence(schema, name)

    def _find_missing_names(self, schema: SchemaDescription) -> Iterator[tuple[str, str]]:
        absent_fields = self.stream.settings.options.get("absent_fields", ())
        for name in get_args(NamedField):
            if name not in schema.fields and name not in absent_fields:
                expected = f"{name}, or its name in [translate] absent_fields"
                yield expected, _describe_absence(schema, name)


class SourcesAgree(grpc.SourcesAgree):
    """The schema given with --proto and the schema from server reflection have the same field
    numbers and types.
    """

    id = "schema.sources-agree"


class ResponsesParse(grpc.ResponsesParse):
    """Every response parses as the target's TranslateStreamResponse."""

    id = "schema.replies-parse"
    explains = (MISSING_OUTPUT,)
