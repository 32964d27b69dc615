"""Rules about the target's schema, and whether its responses match that schema."""

from functools import cache

from harness.core.rules import Rule, on
from harness.mllp.codec import PROTO_FILE, MllpFieldMapping
from harness.mllp.state import MllpCallState
from harness.protocol import grpc
from harness.protocol.grpc import NO_TARGET_SCHEMA, SchemaDescription, load_bundled_schema


def _strip_field_number(signature: str) -> str:
    """The specification gives the numbers of enum values, but not of fields."""
    return signature if signature.startswith("value") else signature.partition(" =")[0]


@cache
def _get_documented_fields() -> dict[str, str]:
    signatures = MllpFieldMapping(load_bundled_schema(PROTO_FILE)).describe_schema().fields
    return {name: _strip_field_number(signature) for name, signature in signatures.items()}


class DocumentedTypes(Rule[MllpCallState]):
    """Each field has the type, and each status code the number, that the specification gives."""

    id = "schema.documented-types"
    level = "must"
    optional = NO_TARGET_SCHEMA

    @on(SchemaDescription)
    def on_schema(self, schema: SchemaDescription) -> None:
        for name, documented in _get_documented_fields().items():
            if name in schema.fields:
                signature = _strip_field_number(schema.fields[name])
                self.expect(
                    signature == documented, f"{name}: {documented}", f"{signature} in {schema}"
                )


class SourcesAgree(grpc.SourcesAgree):
    """The schema given with --proto and the schema from server reflection have the same field
    numbers and types.
    """

    id = "schema.sources-agree"


class ResponsesParse(grpc.ResponsesParse):
    """Every response parses as its RPC's response message, and each field has its declared wire
    type.
    """

    id = "schema.replies-parse"
