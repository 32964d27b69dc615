"""Faults in the schema, and responses that do not match it."""

import struct
from types import SimpleNamespace

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from reference_server.faults.modifiers import Replacement, find_field, with_schema
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import Call, make_sentence, on_sentence
from reference_server.messages import Message


@fault("chunk-pts-is-int32", "schema.fixed-fields", "config-then-end")
@with_schema
def declare_pts_as_int32(file: FileDescriptorProto) -> None:
    """AudioChunk's PTS fields are declared, and read, as int32."""
    for edge in ("start", "end"):
        find_field(file, f"AudioChunk.pts_{edge}_ms").type = FieldDescriptorProto.TYPE_INT32


@fault("row-fields-swapped", "schema.fixed-fields", "config-then-end")
@with_schema
def swap_row_field_numbers(file: FileDescriptorProto) -> None:
    """The schema swaps the numbers of a live row's start and end."""
    start, end = (find_field(file, f"TranscriptLine.{edge}") for edge in ("start", "end"))
    start.number, end.number = end.number, start.number


@fault("printed-field-replaced", "schema.fixed-fields", "config-then-end")
@with_schema
def replace_fixed_field(file: FileDescriptorProto) -> None:
    """The schema has `int32 transcription_buffer = 20` instead of buffer_transcription."""
    field = find_field(file, "LiveTranscriptUpdate.buffer_transcription")
    field.name, field.number = "transcription_buffer", 20
    field.type = FieldDescriptorProto.TYPE_INT32


@fault("named-field-missing", "schema.fixed-fields", "config-then-end")
@with_schema
def remove_named_field(file: FileDescriptorProto) -> None:
    """The schema has no emotion_instruction."""
    sentence = next(
        message for message in file.message_type if message.name == "TranslatedSentence"
    )
    sentence.field.remove(find_field(file, "TranslatedSentence.emotion_instruction"))


@fault("reflection-is-stale", "schema.sources-agree", "config-then-end")
@with_schema
def corrupt_reflected_field_number(file: FileDescriptorProto) -> None:
    """Reflection and the .proto file have different numbers for emotion_instruction."""
    find_field(file, "TranslatedSentence.emotion_instruction").number = 15


@fault("reply-cut-short", "schema.replies-parse", "smallest-chunks")
@on_sentence
def truncate_response(call: Call, sentence: Message) -> Replacement:
    """A copy of a stream's second sentence is sent without its last bytes."""
    complete = make_sentence(sentence)
    truncated = SimpleNamespace(SerializeToString=lambda: complete.SerializeToString()[:-3])
    return [truncated, complete] if call.sentences == 2 else None


@fault("large-pts-as-double", "schema.replies-parse", "pts-epoch")
@on_sentence
def encode_large_pts_as_double(call: Call, sentence: Message) -> None:
    """An end PTS above 32 bits is also encoded as a double, which parsers silently skip."""
    if sentence.src_pts_end_ms >= 2**32:
        tag = sentence.DESCRIPTOR.fields_by_name["src_pts_end_ms"].number << 3 | 1
        sentence.MergeFromString(struct.pack("<Bd", tag, sentence.src_pts_end_ms))
