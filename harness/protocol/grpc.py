"""What gRPC protocols share: call state, field mapping by name, and the schema rules."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any, ClassVar

from google.protobuf.descriptor import Descriptor, FieldDescriptor, MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from harness.core.events import Closed, DecodeFailed, Event, HalfClosed, Message, Opened
from harness.core.executor import Codec
from harness.core.rules import Rule, on
from harness.core.settings import EvaluationSettings
from harness.core.state import StreamState
from harness.protobuf.schema import Schema, find_by_name, get_type_name
from harness.support.errors import SetupError
from hibiki_assets.protos import bundled, with_imports

NO_TARGET_SCHEMA = "the target's own schema is not known; give it with --proto FILE"
INTEGER_TYPES = ("int", "uint", "sint", "fixed", "sfixed")  # prefixes of `get_type_name`


class SchemaDescription(Message, frozen=True, tag="Declared"):
    """A schema's fields, as "Message.field": "type = number"."""

    source: str
    fields: dict[str, str]
    # Fields of the same messages that match no bundled field, by the target's field name.
    unmapped_fields: dict[str, str] = {}  # noqa: RUF012

    def __str__(self) -> str:
        return f"the schema from {self.source}"


def load_bundled_schema(proto_file: str) -> Schema:
    return Schema(with_imports([bundled(proto_file)]), "the bundled proto", {})


class CallState(StreamState):
    """The lifecycle of a gRPC call. A protocol's subclass handles the messages."""

    __slots__ = ("closed", "half_closed_at", "opened_at", "response_count")

    def __init__(self, settings: EvaluationSettings) -> None:
        super().__init__(settings)
        self.opened_at = 0.0
        self.response_count = 0
        self.half_closed_at: float | None = None
        self.closed: Closed | None = None

    def _on_call_event(self, event: Event) -> None:
        """Handle an event that has no message."""
        if type(event) is Opened:
            self.opened_at = event.at
        elif type(event) is HalfClosed:
            self.half_closed_at = event.at
            self._on_half_closed()
        elif type(event) is Closed:
            self.closed = event
            self._on_closed()
        self.emit(event)

    def _on_half_closed(self) -> None:
        """Runs before observers receive HalfClosed."""

    def _on_closed(self) -> None:
        """Runs before observers receive Closed."""


class SourcesAgree(Rule[StreamState]):
    """A protocol's subclass supplies the id and the statement."""

    level = "must"
    optional = "it needs both --proto FILE and a server with reflection"
    _first: SchemaDescription | None = None

    @on(SchemaDescription)
    def on_schema(self, schema: SchemaDescription) -> None:
        if (first := self._first) is None:
            self._first = schema
            return
        for name in sorted(first.fields.keys() & schema.fields.keys()):
            self.expect(
                first.fields[name] == schema.fields[name],
                f"{name}: {first.fields[name]}, as in {first.source}",
                f"{schema.fields[name]} in {schema.source}",
            )


class ResponsesParse(Rule[CallState]):
    """A protocol's subclass supplies the id and the statement."""

    level = "must"

    @on(DecodeFailed)
    def on_decode_failed(self, event: DecodeFailed) -> None:
        self.fail("a response that parses as the RPC's response message", event.reason)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if self.stream.response_count:
            self.record_pass()


class FieldMapping(ABC):
    """Maps the bundled proto's "Message.field" names to the fields of a target's schema.

    Mapping continues after a missing name, so that `check_usable` reports all of them.
    """

    alternative_names: ClassVar[Mapping[str, str]] = {}  # tried if a field's own name is absent

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.fields: dict[str, FieldDescriptor] = {}
        self.reference_fields: dict[str, FieldDescriptor] = {}
        self._missing_names: dict[str, str] = {}  # each with its error message
        self._missing_optional_names: list[str] = []
        self._unmapped_fields: dict[str, FieldDescriptor] = {}  # by the target's field name

    @abstractmethod
    def is_required(self, name: str) -> bool:
        """Whether no call can run without the field `name`."""

    @abstractmethod
    def is_convertible(self, field: FieldDescriptor, reference: FieldDescriptor) -> bool:
        """Whether the codec can use `field`, although its type differs from `reference`'s."""

    def find_usable_field(self, name: str) -> FieldDescriptor | None:
        """Return the target's field, unless it is absent or has an incompatible type."""
        if (field := self.fields.get(name)) is None:
            return None
        reference = self.reference_fields[name]
        has_same_type = get_type_name(field) == get_type_name(reference)
        return field if has_same_type or self.is_convertible(field, reference) else None

    def check_usable(self) -> None:
        """Raise SetupError if a required field is absent or has an incompatible type."""
        self.require_complete()
        conflicts = [
            f"{name} is {get_type_name(self.fields[name])}, but must be {get_type_name(reference)}"
            for name, reference in self.reference_fields.items()
            if self.is_required(name) and self.find_usable_field(name) is None
        ]
        if conflicts:
            raise SetupError(f"In the schema from {self.schema.source}, {'; '.join(conflicts)}.")

    def require_bidirectional(self, method: MethodDescriptor) -> None:
        if not (method.client_streaming and method.server_streaming):
            raise SetupError(
                f"In the schema from {self.schema.source}, {method.name} is not a bidirectional "
                "streaming method."
            )

    def add_missing_name(self, name: str, candidates: Sequence[str]) -> None:
        self._missing_names[name] = self.schema.describe_missing_name(name, candidates)

    def map_method(self, reference: MethodDescriptor, target: MethodDescriptor) -> None:
        self._map_message(reference.input_type, target.input_type)
        self._map_message(reference.output_type, target.output_type)

    def require_complete(self) -> None:
        """Raise SetupError with every required name that the schema lacks."""
        self._require_defined_types()
        if self._missing_names:
            raise self.schema.create_missing_names_error(
                self._missing_names, self._missing_optional_names
            )

    def describe_schema(self) -> SchemaDescription:
        """Raises SetupError if the schema does not define the type of a mapped field."""
        self._require_defined_types()
        mapped, unmapped = (
            {name: self._format_signature(field) for name, field in fields.items()}
            for fields in (self.fields, self._unmapped_fields)
        )
        return SchemaDescription(self.schema.source, mapped, unmapped)

    def _map_message(self, reference: Descriptor, target: Descriptor) -> None:
        matches = {
            field: self._find_field(f"{reference.name}.{field.name}", target)
            for field in reference.fields
        }
        unmapped = [field for field in target.fields if field not in matches.values()]
        self._unmapped_fields |= {f"{reference.name}.{field.name}": field for field in unmapped}
        for reference_field, field in matches.items():
            name = f"{reference.name}.{reference_field.name}"
            child = reference_field.message_type
            if field is not None:
                self.fields[name], self.reference_fields[name] = field, reference_field
                if child and field.message_type:
                    self._map_message(child, field.message_type)
            elif self.is_required(name) or name in self.schema.renames:
                self.add_missing_name(name, [candidate.name for candidate in unmapped])
                # The run will stop. Search the most similar message for further missing names.
                if child and (similar := _find_similar_message(child, unmapped)):
                    self._map_message(child, similar)
            elif unmapped:  # it may be one of these under another name
                self._missing_optional_names.append(name)

    def _format_signature(self, field: FieldDescriptor) -> str:
        declared_type = get_type_name(field)
        if self.schema.get_undefined_type(field.full_name):
            declared_type = declared_type.replace("int32", "enum").replace("bytes", "message")
        return f"{declared_type} = {field.number}"

    def _find_field(self, name: str, target: Descriptor) -> FieldDescriptor | None:
        field = find_by_name(target.fields_by_name, self.schema.get_target_name(name))
        if field is None and name in self.alternative_names and name not in self.schema.renames:
            return find_by_name(target.fields_by_name, self.alternative_names[name])
        return field

    def _require_defined_types(self) -> None:
        undefined = [
            f"{undefined_type} (the type of {name})"
            for name, field in self.fields.items()
            if field.type == field.TYPE_BYTES
            and (undefined_type := self.schema.get_undefined_type(field.full_name))
        ]
        if undefined:
            raise self.schema.create_undefined_types_error(undefined)


def build_schema_descriptions(
    mapping: FieldMapping, user_schema: Schema | None, reflected_schema: Schema | None
) -> list[SchemaDescription]:
    """Return the input of the schema rules. `mapping` is the one that the calls use."""
    create_mapping = type(mapping)
    descriptions = [create_mapping(user_schema).describe_schema()] if user_schema else []
    if reflected_schema:
        # Incomplete reflection is no evidence. If the calls used it, `check_usable` has failed.
        with suppress(SetupError):
            descriptions.append(create_mapping(reflected_schema).describe_schema())
    if user_schema is None and descriptions and descriptions[0].source != mapping.schema.source:
        # The bundled proto was only assumed to fit the target, so a difference is no violation.
        assumed, actual = mapping.describe_schema().fields, descriptions[0].fields
        for name in sorted(assumed.keys() & actual.keys()):
            if assumed[name] != actual[name]:
                raise SetupError(
                    f"The target is not built on the bundled proto: its {name} is "
                    f"{actual[name]}, not {assumed[name]}. Leave out --proto to use reflection."
                )
    return descriptions


def _find_similar_message(
    reference: Descriptor, candidates: list[FieldDescriptor]
) -> Descriptor | None:
    def count_shared_names(message: Descriptor) -> int:
        return sum(bool(find_by_name(message.fields_by_name, f.name)) for f in reference.fields)

    messages = [field.message_type for field in candidates if field.message_type]
    best = max(messages, key=count_shared_names, default=None)
    return best if best and (len(messages) == 1 or count_shared_names(best)) else None


def wrap_codec(codec: Codec, request_type: Descriptor, required_fields: Set[str]) -> Codec:
    """Return `codec` itself if `required_fields` is empty, as for every proto3 schema."""
    return _RequiredFieldsCodec(codec, request_type, required_fields) if required_fields else codec


class _RequiredFieldsCodec(Codec):
    def __init__(self, codec: Codec, request_type: Descriptor, required_fields: Set[str]) -> None:
        self._codec = codec
        self._request_class = GetMessageClass(request_type)
        self._required_fields = required_fields

    def encode(self, message: Any, attachment: Any) -> bytes:
        request = self._request_class.FromString(self._codec.encode(message, attachment))
        self._set_defaults(request, ())
        return request.SerializeToString()

    def decode(self, payload: bytes) -> Message:
        return self._codec.decode(payload)

    def _set_defaults(self, message: Any, ancestors: tuple[Descriptor, ...]) -> None:
        ancestors = (*ancestors, message.DESCRIPTOR)
        for field in message.DESCRIPTOR.fields:
            if field.is_repeated or field.message_type in ancestors:
                continue
            is_required = field.full_name in self._required_fields
            if field.message_type is None:
                if is_required:
                    setattr(message, field.name, getattr(message, field.name))
            elif is_required or message.HasField(field.name):
                child = getattr(message, field.name)
                child.SetInParent()
                self._set_defaults(child, ancestors)
