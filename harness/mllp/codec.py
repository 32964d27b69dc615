"""Maps MLLP's methods and fields to a target's schema by name; encodes and decodes messages."""

import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import FieldDescriptor, MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from harness.core.events import Message
from harness.core.executor import MAX_DETAILS_CHARACTERS, Codec
from harness.core.script import EncodedChunks, PeriodicSend
from harness.mllp import messages
from harness.mllp.messages import NODE_RPCS, LoginResponse, Node, NodeResponse, Rpc, System, Text
from harness.protobuf.schema import Schema, find_by_name, get_method_path, get_type_name
from harness.protobuf.wire_format import PARSE_ERRORS, create_parse_error, validate_wire_types
from harness.protocol.grpc import INTEGER_TYPES, FieldMapping, SchemaDescription
from harness.support.redaction import SecretRedactor
from hibiki_assets.protos import bundled

PROTO_FILE = "mllp.proto"
SERVICE = "MLLPStreaming"
TOKEN_HEADER = "x-mllp-auth-token"

# The specification's name, and the name in the MLLP group's later client.
METHODS: dict[Rpc, tuple[str, str]] = {
    "login": ("GetAuthToken", "AuthToken"),
    "systems": ("GetTranscribeSystemsInfo", "Speech2TextInfo"),
    "transcribe": ("Transcribe", "Speech2Text"),
    "add-node": ("AddASRNode", "AdminAddS2TNode"),
    "list-nodes": ("ListASRNodes", "AdminListS2TNodes"),
    "remove-node": ("RemoveASRNode", "AdminRemoveS2TNode"),
}
_ALTERNATIVE_FIELD_NAMES = {
    "TranscribeResponse.hyp_novar": "final_text",
    "TranscribeResponse.hyp_var": "ongoing_text",
    "TranscribeSystemsInfoResponse.num_decoders_available": "slots",
}
TOTAL_DECODERS = "TranscribeSystemsInfoResponse.num_decoders"  # absent from the later schema
# Receives an auth token and its expiry_date. No event may contain the token.
TokenCallback = Callable[[str, int], None]


class MllpFieldMapping(FieldMapping):
    alternative_names = _ALTERNATIVE_FIELD_NAMES

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.methods: dict[Rpc, MethodDescriptor] = {}
        reference_methods = bundled(PROTO_FILE).services_by_name[SERVICE].methods_by_name
        target_methods = schema.get_service(SERVICE).methods_by_name
        for rpc, (name, alternative_name) in METHODS.items():
            key = f"{SERVICE}.{name}"
            is_renamed = key in schema.renames
            method = schema.find_method(SERVICE, name)
            if method is None and not is_renamed:
                method = find_by_name(target_methods, alternative_name)
            if method is not None:
                self.methods[rpc] = method
                self.map_method(reference_methods[name], method)
            elif is_renamed or rpc not in NODE_RPCS:  # a schema for clients may omit node RPCs
                self.add_missing_name(key, list(target_methods))

    def is_required(self, name: str) -> bool:
        return name != TOTAL_DECODERS

    def is_convertible(self, field: FieldDescriptor, reference: FieldDescriptor) -> bool:
        integer_types = (*INTEGER_TYPES, "enum")
        return all(get_type_name(f).startswith(integer_types) for f in (field, reference))

    def check_usable(self) -> None:
        super().check_usable()
        self.require_bidirectional(self.methods["transcribe"])

    def describe_schema(self) -> SchemaDescription:
        """Also list each enum value, as "value = number"."""
        description = super().describe_schema()
        for name, field in self.fields.items():
            for value in field.enum_type.values if field.enum_type else ():
                description.fields[f"{name}.{value.name}"] = f"value = {value.number}"
        return description


class MessageFactory:
    """The method paths, message classes and field names that a target's calls share."""

    def __init__(self, mapping: MllpFieldMapping) -> None:
        mapping.check_usable()
        self._mapping = mapping
        self.names = {
            name: field.name
            for name in mapping.fields
            if (field := mapping.find_usable_field(name))
        }
        self.paths = {rpc: get_method_path(method) for rpc, method in mapping.methods.items()}
        self.classes = {
            rpc: (GetMessageClass(method.input_type), GetMessageClass(method.output_type))
            for rpc, method in mapping.methods.items()
        }
        self.read_text = self.make_reader("TranscribeResponse", "status hyp_novar hyp_var eos")
        self.read_status = self.make_reader("Status", "code details")

    def make_reader(self, message_name: str, fields: str) -> Callable[[Any], Any]:
        return attrgetter(*(self.names[f"{message_name}.{field}"] for field in fields.split()))

    def get_status_name(self, message_name: str, number: int) -> str:
        """Return the specification's name for a status code: matched by name, else by number."""
        target_enum = self._mapping.fields[f"{message_name}.code"].enum_type
        reference_enum = self._mapping.reference_fields[f"{message_name}.code"].enum_type
        assert reference_enum is not None
        value = target_enum.values_by_number.get(number) if target_enum else None
        if value is None or value.name not in reference_enum.values_by_name:
            value = reference_enum.values_by_number.get(number)
        return str(value.name if value else number)


class MllpCodec(Codec):
    """With `validate_wire_types`, decoding fails if a field's wire type is not the declared one."""

    def __init__(
        self,
        message_factory: MessageFactory,
        rpc: Rpc,
        redactor: SecretRedactor,
        *,
        validate_wire_types: bool,
        on_token: TokenCallback | None = None,
    ) -> None:
        self._factory = message_factory
        self._rpc = rpc
        self._redactor = redactor
        self._validate_wire_types = validate_wire_types
        self._on_token = on_token
        self._request_class, self._response_class = message_factory.classes[rpc]
        self._data_field_name = message_factory.names["TranscribeRequest.data"]

    def encode(self, message: Any, attachment: Any) -> bytes:
        match message:
            case messages.Audio():
                request = self._request_class(**{self._data_field_name: bytes(attachment)})
                return request.SerializeToString()
            case messages.Token():
                return self._encode("TranscribeRequest", token=message.text)
            case messages.SystemId():
                return self._encode("TranscribeRequest", system_id=message.id)
            case messages.Login():
                return self._encode("AuthTokenRequest", user=attachment[0], password=attachment[1])
            case Node():
                message_name = f"{METHODS[self._rpc][0]}Request"
                return self._encode(message_name, host=message.host, port=message.port)
        return b""

    def encode_periodic_send(self, periodic_send: PeriodicSend) -> EncodedChunks:
        size = len(periodic_send.pcm) // periodic_send.count
        first = self.encode(next(periodic_send.iter_messages()), periodic_send.pcm[:size])
        header = first[:-size]  # the audio is the only field
        return EncodedChunks.from_parts(periodic_send.count, header, periodic_send.pcm)

    def decode(self, payload: bytes) -> Message:
        try:
            response = self._response_class.FromString(payload)
        except PARSE_ERRORS as error:
            raise create_parse_error(payload, error) from error
        if self._validate_wire_types:
            validate_wire_types(response)
        factory = self._factory
        match self._rpc:
            case "transcribe":
                status, final, ongoing, eos = factory.read_text(response)
                number, details = factory.read_status(status)
                if not number:
                    return Text(final, ongoing, eos)
                code = factory.get_status_name("Status", number)
                return Text(final, ongoing, eos, code, self._redact(details))
            case "login":
                return self._decode_login(response)
            case "systems":
                return self._decode_system(response)
            case "list-nodes":
                return Node(*factory.make_reader("ListASRNodesResponse", "host port")(response))
        message_name = f"{METHODS[self._rpc][0]}Response"
        number, details = factory.make_reader(message_name, "code details")(response)
        return NodeResponse(factory.get_status_name(message_name, number), self._redact(details))

    def _encode(self, message_name: str, **values: object) -> bytes:
        names = self._factory.names
        fields = {names[f"{message_name}.{name}"]: value for name, value in values.items()}
        return self._request_class(**fields).SerializeToString()

    def _redact(self, details: str) -> str:
        """Remove the secrets that are too short to be redacted in the serialised message."""
        return self._redactor.redact_text(details)[:MAX_DETAILS_CHARACTERS]

    def _decode_login(self, response: Any) -> LoginResponse:
        read = self._factory.make_reader("AuthTokenResponse", "code auth_token expiry_date")
        number, token, expiry_date = read(response)
        code = self._factory.get_status_name("AuthTokenResponse", number)
        if code == "OK" and token:
            self._redactor.add(token)
            if self._on_token:
                self._on_token(token, expiry_date)
        return LoginResponse(code, bool(token), round(expiry_date - time.time(), 1))

    def _decode_system(self, response: Any) -> System:
        make_reader = self._factory.make_reader
        read = make_reader("TranscribeSystemsInfoResponse", "id info num_decoders_available")
        system_id, info, available = read(response)
        tag, languages = make_reader("TranscribeSystemInfo", "id langs")(info)
        total_field = self._factory.names.get(TOTAL_DECODERS)
        total = getattr(response, total_field) if total_field else None
        codes = tuple(map(make_reader("Lang", "code"), languages))
        return System(system_id, tag, codes, total, available)
