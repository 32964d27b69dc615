"""Binding to schemas from other gRPC stacks, and the schema.fixed-fields rule."""

import os
import re
from pathlib import Path

import msgspec
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message_factory import GetMessageClass

from harness.core.evaluation import RuleEvaluator
from harness.core.events import AnnotationAdded
from harness.core.settings import EvaluationSettings
from harness.mllp.messages import CallInfo
from harness.protobuf.schema import Schema, read_schema
from harness.protocol.base import ScenarioContext
from harness.protocol.registry import load_protocol
from harness.support.addresses import Endpoint
from harness.support.errors import SetupError, UsageError
from harness.targets.config import parse_address
from harness.targets.session import fetch_schema
from harness.translate.messages import Audio, Config, Control
from harness.translate.rules.schema import FixedFields
from harness.translate.steps import TranslateSpec
from hibiki_assets import PROTOS
from hibiki_assets.protos import compile_proto, private_pool
from tests.support.vendor import PROTO, SERVICE, respond_with_placeholder, run_vendor_server
from tests.support.vendor_reflection import convert_to_grpc_js, create_reflection_methods

MLLP_PROTO = PROTOS / "mllp.proto"


@pytest.fixture(autouse=True)
def mllp_credentials(monkeypatch):
    monkeypatch.setenv("MLLP_USER", "user")
    monkeypatch.setenv("MLLP_PASSWORD", "a-long-password")


@pytest.fixture
def compile_variant(tmp_path):
    def compile_with(substitutions, source=PROTO):
        text = source.read_text()
        for pattern, replacement in substitutions.items():
            text, count = re.subn(pattern, replacement, text)
            assert count, pattern
        (tmp_path / "variant.proto").write_text(text)
        return compile_proto(tmp_path / "variant.proto")

    return compile_with


def create_client(files, protocol="translate", renames=None, options=None):
    schema, settings = (
        Schema(files, "test", renames or {}),
        EvaluationSettings(options=options or {}),
    )
    return load_protocol(protocol).create_client(schema, Endpoint("127.0.0.1", 9), settings)


def get_declared_fields(client):
    [description] = client.describe_schemas(client.schema, None)
    return description.fields


@pytest.mark.parametrize(("protocol", "path"), [("translate", PROTO), ("mllp", MLLP_PROTO)])
@pytest.mark.parametrize("has_imports", [True, False])
def test_grpc_js_descriptors_bind_to_the_same_fields(protocol, path, has_imports):
    files = compile_proto(path)
    converted = convert_to_grpc_js(files if has_imports else files[-1:])
    expected = get_declared_fields(create_client(files, protocol))
    assert len(expected) > 25
    assert get_declared_fields(create_client(converted, protocol)) == expected


def test_a_proto2_file_that_is_labelled_proto3_binds():
    files = convert_to_grpc_js(compile_proto(PROTO))
    del files[-1].enum_type[0].value[0]  # a proto3 enum must start at 0
    assert (
        get_declared_fields(create_client(files))["TranslatedSentence.translation_status"]
        == "enum = 3"
    )


def test_an_exact_name_takes_precedence(compile_variant):
    files = compile_variant({"string src_lang = 4;": "string SRCLANG = 40; string src_lang = 4;"})
    assert get_declared_fields(create_client(files))["StreamConfig.src_lang"] == "string = 4"


def move_to_own_file(files, message_name):
    main = files[-1]
    [message] = [message for message in main.message_type if message.name == message_name]
    moved = type(main)(name="moved.proto", package=main.package, syntax="proto3")
    moved.message_type.append(message)
    main.message_type.remove(message)
    return moved


def test_reflection_fetches_a_needed_type_that_no_dependency_lists():
    files = compile_proto(PROTO)
    served = [files[-1], move_to_own_file(files, "Chunk")]  # timestamp.proto is NOT_FOUND
    methods = create_reflection_methods(served, SERVICE)
    with run_vendor_server(respond_with_placeholder, extra_methods=methods) as address:
        reflected, _ = fetch_schema(parse_address(address), "TranslationService", 30)
    assert get_declared_fields(create_client(reflected))["AudioChunk.pcm"] == "bytes = 1"


@pytest.mark.parametrize("message_name", ["Chunk", "Row", "Upstream"])
def test_a_needed_type_that_is_undefined_is_named(message_name):
    files = compile_proto(PROTO)
    move_to_own_file(files, message_name)
    with pytest.raises(SetupError, match=rf"does not define acme\.speech\.v2\.{message_name}"):
        create_client(files)


def test_incomplete_reflection_is_not_compared_with_the_users_schema():
    files = compile_proto(PROTO)
    client = create_client(files)
    move_to_own_file(files, "Chunk")
    descriptions = client.describe_schemas(client.schema, Schema(files, "reflection", {}))
    assert [description.source for description in descriptions] == ["test"]


@pytest.mark.parametrize(
    ("protocol", "path", "renames"),
    [
        (
            "translate",
            PROTO,
            {
                "TranslationService.TranslateStream": "Interpret",
                "TranslateStreamRequest.audio_chunk": "frame",
                "AudioChunk.pts_end_ms": "until",
                "StreamConfig.src_lang": "from_language",
                "TranslatedSentence.translated_text": "output",
            },
        ),
        (
            "mllp",
            MLLP_PROTO,
            {"AuthTokenRequest.password": "secret", "TranscribeResponse.hyp_var": "draft"},
        ),
    ],
)
def test_one_error_lists_every_missing_name(protocol, path, renames, compile_variant):
    substitutions = {
        rf"\b{name.partition('.')[2]}\b": new_name for name, new_name in renames.items()
    }
    files = compile_variant(substitutions, path)
    with pytest.raises(SetupError) as raised:
        create_client(files, protocol)
    assert set(re.findall(r'\[rename\] "(.*?)"', str(raised.value))) == renames.keys()
    assert get_declared_fields(create_client(files, protocol, renames)) == get_declared_fields(
        create_client(compile_proto(path), protocol)
    )


def convert_to_required(files):
    for message in files[-1].message_type:
        for field in message.field:
            if field.label == field.LABEL_OPTIONAL and not field.HasField("oneof_index"):
                field.label = field.LABEL_REQUIRED
    files[-1].syntax = "proto2"
    return files


def test_translate_requests_have_every_proto2_required_field():
    files = convert_to_required(compile_proto(PROTO))
    request_type = private_pool(files).FindMessageTypeByName("acme.speech.v2.Upstream")
    spec = msgspec.convert({"steps": ["config"]}, TranslateSpec)
    codec = create_client(files).build_call_spec(spec, ScenarioContext(Path(), "key")).codec
    payloads = [
        codec.encode(Config("en", "ja", ""), None),
        codec.encode(Control(flush=True), None),
        codec.encode(Audio(0, 1, timestamp_mode="zero"), b"1234"),
    ]
    config, control, chunk = map(GetMessageClass(request_type).FromString, payloads)
    assert [request.FindInitializationErrors() for request in (config, control, chunk)] == [[]] * 3
    assert (config.config.tgt_lang, chunk.audio_chunk.pcm) == ("ja", b"1234")
    assert (control.control.flush, control.control.end) == (True, False)


def test_mllp_requests_have_every_proto2_required_field(compile_variant):
    files = convert_to_required(
        compile_variant({"string password = 2;": r"\g<0> int32 v = 3;"}, MLLP_PROTO)
    )
    request_type = private_pool(files).FindMessageTypeByName("AuthTokenRequest")
    call_spec = create_client(files, "mllp").call_factory.build_login_call(CallInfo("login"))
    step = next(call_spec.script)
    payload = call_spec.codec.encode(step.message, step.attachment)
    request = GetMessageClass(request_type).FromString(payload)
    assert (request.user, request.FindInitializationErrors()) == ("user", [])


@pytest.mark.parametrize(
    ("protocol", "path", "field_name"),
    [("translate", PROTO, "pts_end_ms"), ("mllp", MLLP_PROTO, "num_decoders_available")],
)
def test_a_required_field_of_an_incompatible_type_is_a_setup_error(
    protocol, path, field_name, compile_variant
):
    files = compile_variant({rf"\w+ {field_name} =": f"string {field_name} ="}, path)
    with pytest.raises(SetupError, match=rf"\.{field_name} is string, but must be u?int"):
        create_client(files, protocol)


def test_an_optional_field_of_an_incompatible_type_is_left_to_the_schema_rules(compile_variant):
    files = compile_variant({r"\w+ num_decoders =": "string num_decoders ="}, MLLP_PROTO)
    client, name = create_client(files, "mllp"), "TranscribeSystemsInfoResponse"
    assert get_declared_fields(client)[f"{name}.num_decoders"].startswith("string")
    response = GetMessageClass(private_pool(files).FindMessageTypeByName(name))(num_decoders="2")
    codec = client.call_factory.build_unary_call(CallInfo("systems", credential="missing")).codec
    assert codec.decode(response.SerializeToString()).total is None


def read_from_pipe(content):
    read_end, write_end = os.pipe()
    with open(read_end, "rb"):
        with open(write_end, "wb") as writer:
            writer.write(content)
        return read_schema(Path(f"/dev/fd/{read_end}"), [])


def test_a_schema_is_read_from_a_pipe():
    files = compile_proto(PROTO)
    assert read_from_pipe(FileDescriptorSet(file=files).SerializeToString()) == files
    assert read_from_pipe(PROTO.read_bytes())[-1].message_type == files[-1].message_type
    with pytest.raises(UsageError, match="neither"):
        read_from_pipe(b"")


def find_violations(client):
    state = load_protocol("translate").create_state(client.settings)
    evaluator = RuleEvaluator(state, [FixedFields])
    for description in client.describe_schemas(client.schema, None):
        state.observe(AnnotationAdded(0, description))
    evaluation = evaluator.take_evaluation()
    assert evaluation.evidence
    return [f"{violation.expected} / {violation.observed}" for violation in evaluation.examples]


@pytest.mark.parametrize(
    ("substitutions", "expected_phrases"),
    [
        (
            {"string buffer_transcription = 2": "int32 transcription_buffer = 20"},
            ["buffer_transcription: string = 2", "transcription_buffer (int32 = 20)"],
        ),
        (
            {"bytes audio = 20;": "", "Winner translation_status = 3;": ""},
            ["TranslateStreamRequest.audio,", "TranslatedSentence.translation_status,"],
        ),
        ({"string emotion_instruction = 6;": ""}, ["emotion_instruction", "absent_fields"]),
        ({r"message Preview \{[^}]*\}": "message Preview {}"}, ["PartialTranscript.text"]),
        ({"Screen live = 3": "Screen screen = 3"}, ["TranslateStreamResponse.live", "screen"]),
    ],
)
def test_fixed_fields_fails_on_a_missing_field(substitutions, expected_phrases, compile_variant):
    [violation] = find_violations(create_client(compile_variant(substitutions)))
    assert [phrase for phrase in expected_phrases if phrase not in violation] == []


def test_fixed_fields_allows_absent_fields_and_undeclared_payloads(compile_variant):
    files = compile_variant({"bytes audio = 20;|Preview partial = 2;|Screen live = 3;": ""})
    options = {"absent_fields": ["TranslateStreamRequest.audio"]}
    assert find_violations(create_client(files, options=options)) == []
