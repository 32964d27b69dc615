from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.executor import ResponseDecodeError
from harness.core.script import expand_step
from harness.protobuf.wire_format import encode_field_header, read_field_extent
from harness.translate.chunker import AudioChunker
from harness.translate.codec import (
    MessageFactory,
    TranslateCodec,
    TranslateFieldMapping,
    load_reference_schema,
)
from harness.translate.messages import Audio, Control, OtherReply
from harness.translate.options import Options
from tests.support.server import pb

MESSAGE_FACTORY = MessageFactory(
    TranslateFieldMapping(load_reference_schema()),
    Options(statuses={"secondary": ("nova", "nova-2")}),
)


def create_codec(validate_wire_types=False):
    return TranslateCodec(MESSAGE_FACTORY, validate_wire_types=validate_wire_types)


def encode_and_parse(message, attachment=None):
    return pb.TranslateStreamRequest.FromString(create_codec().encode(message, attachment))


def encode_response(**payload):
    return pb.TranslateStreamResponse(**payload).SerializeToString()


@given(start=st.integers(0, 1 << 29) | st.integers(0, 1 << 53), ms=st.integers(1, 3000))
def test_chunk_encoding_equals_protobuf_serialisation(start, ms):
    pcm = b"\x01" * (ms * 64)
    expected = {"pcm": pcm, "pts_start_ms": start, "pts_end_ms": start + ms}
    encoded = create_codec().encode(Audio(start, start + ms), memoryview(pcm))
    assert encoded == pb.TranslateStreamRequest(audio_chunk=expected).SerializeToString()


@given(
    origin=st.integers(0, 20_000) | st.integers((1 << 21) - 3000, 1 << 21),
    chunk_ms=st.integers(20, 1000),
    timestamp_mode=st.sampled_from(["next", "last", "zero", "legacy"]),
)
def test_a_periodic_send_is_encoded_like_its_chunks(origin, chunk_ms, timestamp_mode):
    pcm = memoryview(Random(0).randbytes(3000 * 64))
    for periodic_send in AudioChunker((chunk_ms,), origin, timestamp_mode).send_audio(pcm):
        expected = [
            create_codec().encode(send.message, send.attachment)
            for send in expand_step(periodic_send)
        ]
        assert list(create_codec().encode_periodic_send(periodic_send)) == expected


def test_each_timestamp_mode_is_encoded():
    assert encode_and_parse(Audio(5, 25, "last"), b"abcd").audio_chunk.pts_end_ms == 24
    assert encode_and_parse(Audio(5, 25, "zero"), b"abcd").audio_chunk == pb.AudioChunk(pcm=b"abcd")
    assert encode_and_parse(Audio(5, 25, "legacy"), memoryview(b"abcd")).audio == b"abcd"


def test_an_empty_control_is_still_a_control():
    assert encode_and_parse(Control()).WhichOneof("payload") == "control"


@pytest.mark.parametrize(
    ("status", "text", "tier"),
    [
        ("primary", "x", "primary"),
        ("NOVA-2", "x", "secondary"),
        ("sonnet", "x", None),
        ("ALL_TIERS_FAILED", "", "failed"),
        ("primary_failed_nova_won", "x", None),
    ],
)
def test_translation_status_maps_to_a_tier(status, text, tier):
    sentence = {"source_text": "s", "translated_text": text, "translation_status": status}
    assert create_codec().decode(encode_response(sentence=sentence)).tier == tier


def test_unknown_payloads_and_fields_are_legal():
    extra = b"\xa2\x06\x01x"  # field 100
    assert create_codec(validate_wire_types=True).decode(extra) == OtherReply()
    assert create_codec(validate_wire_types=True).decode(
        encode_response(live={"lines": [{"text": "a"}]}) + extra
    ).rows == ("a",)


@given(st.binary(max_size=40), st.sampled_from([b"", b"\x1a", b"\x1a\x05\x0a"]), st.booleans())
def test_any_bytes_decode_or_raise_a_decode_error(tail, header, validate_wire_types):
    try:
        outcome = create_codec(validate_wire_types).decode(header + tail)
    except ResponseDecodeError as error:
        outcome = error
    assert str(outcome)


ROWS = st.lists(st.sampled_from(["", "a", "a b", "é" * 70]), max_size=6)


@given(st.lists(st.tuples(st.integers(0, 6), ROWS, st.sampled_from(["", "b"])), max_size=12))
def test_changes_rebuild_every_snapshot(edits):
    reader, snapshot, rows, buffer = create_codec(), [], [], ""
    for kept_count, new_rows, pending in edits:
        snapshot = snapshot[:kept_count] + new_rows
        lines = [{"text": text} for text in snapshot]
        live = reader.decode(
            encode_response(live={"lines": lines, "buffer_transcription": pending})
        )
        if not live.repeat:
            rows[live.kept :], buffer = live.rows, live.buffer
        assert (rows, buffer) == (snapshot, pending)


def test_settled_rows_are_not_parsed_again():
    reader, history = create_codec(), [{"text": f"row {n}"} for n in range(200)]
    reader.decode(encode_response(live={"lines": [*history, {"text": "a"}]}))
    live = reader.decode(encode_response(live={"lines": [*history, {"text": "a b"}]}))
    assert (live.kept, live.rows) == (199, ("row 199", "a b"))


@given(size=st.integers(0, 300) | st.integers(0, (1 << 35) - 1))
def test_a_field_length_round_trips(size):
    header = encode_field_header(3, size)
    assert read_field_extent(header, 1) == (len(header), len(header) + size)
