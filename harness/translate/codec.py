"""Maps TranslateStream's fields to a target's schema by name; encodes and decodes messages."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from xxhash import xxh3_128_digest as _compute_hash

from harness.core.events import Message
from harness.core.executor import Codec
from harness.core.script import EncodedChunks, PeriodicSend
from harness.protobuf.schema import Schema, get_method_path, get_type_name
from harness.protobuf.wire_format import (
    PARSE_ERRORS,
    create_parse_error,
    encode_field_header,
    encode_field_tag,
    read_field_extent,
    validate_wire_types,
)
from harness.protocol.grpc import INTEGER_TYPES, FieldMapping, load_bundled_schema
from harness.translate.chunker import PeriodicChunks
from harness.translate.messages import (
    Audio,
    Config,
    Control,
    Live,
    LiveDetails,
    OtherReply,
    Partial,
    Sentence,
    Tier,
)
from harness.translate.options import Options
from hibiki_assets.protos import bundled

PROTO_FILE = "translation.proto"
SERVICE, METHOD = "TranslationService", "TranslateStream"
REQUEST, RESPONSE = "TranslateStreamRequest", "TranslateStreamResponse"

# The messages whose field numbers and types the specification gives.
FIXED_MESSAGES = (
    "AudioChunk",
    "StreamControl",
    RESPONSE,
    "PartialTranscript",
    "LiveTranscriptUpdate",
    "TranscriptLine",
)

_REQUIRED_FIELDS = {
    REQUEST: ("config", "control", "audio_chunk"),
    "StreamConfig": ("src_lang", "tgt_lang"),
    "AudioChunk": ("pcm", "pts_start_ms", "pts_end_ms"),
    "StreamControl": ("flush", "end"),
    RESPONSE: ("sentence",),
    "TranslatedSentence": ("translated_text", "src_pts_start_ms", "src_pts_end_ms"),
}
# These may have any scalar type.
_FIELDS_READ_AS_TEXT = ("translation_status", "speaker_id", "speaker_gender", "emotion_instruction")
_NUMERIC_TYPES = (*INTEGER_TYPES, "float", "double")

# The newest rows may still change, for example by a late translation, so they are always parsed.
UNSETTLED_ROWS = 2
TRANSLATED_ROW_COUNT = 4  # the newest rows, whose translations are read
_REPEATED_SNAPSHOT = Live(repeat=True)

_DEFAULT_TIERS: tuple[Tier, ...] = ("primary", "secondary", "tertiary", "failed")
_FAILURE_STATUS_PATTERN = re.compile("fail|err|timeout|timed|exhaust|empty|unavail|none", re.I)
SAMPLED_DETAILS_INTERVAL = 25  # snapshots: about 5 s of speech
Spans = Iterable[tuple[int, int]]
_32_BIT_TYPES = (FieldDescriptor.CPPTYPE_INT32, FieldDescriptor.CPPTYPE_UINT32)


def load_reference_schema() -> Schema:
    return load_bundled_schema(PROTO_FILE)


class TranslateFieldMapping(FieldMapping):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        reference = bundled(PROTO_FILE).services_by_name[SERVICE].methods_by_name[METHOD]
        if (method := schema.find_method(SERVICE, METHOD)) is None:
            methods = schema.get_service(SERVICE).methods
            candidates = [m for m in methods if m.client_streaming and m.server_streaming]
            self.add_missing_name(f"{SERVICE}.{METHOD}", [m.name for m in candidates or methods])
            if len(candidates) == 1:  # report its missing fields in the same error
                self.map_method(reference, candidates[0])
            self.require_complete()
        assert method is not None
        self.require_bidirectional(method)
        self.path = get_method_path(method)
        self.request: Descriptor = method.input_type
        self.response: Descriptor = method.output_type
        self.map_method(reference, method)

    def is_required(self, name: str) -> bool:
        message_name, _, field_name = name.partition(".")
        return field_name in _REQUIRED_FIELDS.get(message_name, ())

    def is_convertible(self, field: FieldDescriptor, reference: FieldDescriptor) -> bool:
        if reference.name in _FIELDS_READ_AS_TEXT:
            return not field.is_repeated and get_type_name(field) != "message"
        return all(get_type_name(f).startswith(_NUMERIC_TYPES) for f in (field, reference))


@dataclass(frozen=True, slots=True)
class SnapshotFormat:
    """The tags and field accessors of the target's LiveTranscriptUpdate."""

    live_number: int
    live_tag: bytes
    row_tag: bytes
    parse: Callable[[bytes], Any]
    get_rows: Callable[[Any], Any]
    get_text: Callable[[Any], str]
    get_buffer: Callable[[Any], str]
    get_translation: Callable[[Any], str]
    get_buffer_translation: Callable[[Any], str]
    get_times: Callable[[Any], tuple[float, float]] | None

    @classmethod
    def from_mapping(cls, mapping: TranslateFieldMapping) -> SnapshotFormat | None:
        live = mapping.find_usable_field(f"{RESPONSE}.live")
        lines = mapping.find_usable_field("LiveTranscriptUpdate.lines")
        text = mapping.find_usable_field("TranscriptLine.text")
        if not (live and live.message_type and lines and text):
            return None
        start = mapping.find_usable_field("TranscriptLine.start")
        end = mapping.find_usable_field("TranscriptLine.end")
        return cls(
            live.number,
            encode_field_tag(live.number),
            encode_field_tag(lines.number),
            GetMessageClass(live.message_type).FromString,
            attrgetter(lines.name),
            attrgetter(text.name),
            _make_text_getter(mapping, "LiveTranscriptUpdate.buffer_transcription"),
            _make_text_getter(mapping, "TranscriptLine.translation"),
            _make_text_getter(mapping, "LiveTranscriptUpdate.buffer_translation"),
            attrgetter(start.name, end.name) if start and end else None,
        )

    def read_details(self, update: Any, rows: Sequence[Any]) -> LiveDetails:
        return LiveDetails(
            tuple(filter(None, map(self.get_translation, rows[-TRANSLATED_ROW_COUNT:]))),
            self.get_buffer_translation(update),
            self._find_time_error(rows),
        )

    def _find_time_error(self, rows: Sequence[Any]) -> str | None:
        if self.get_times is None or not rows:
            return None
        for start, end in map(self.get_times, rows):
            # An end of 0 is unset, as in a row that is still in flight. NaN fails each comparison.
            if not (0 <= start < math.inf and (end == 0 or start <= end < math.inf)):
                return f"a row with start {start:g} and end {end:g}"
        return ""


def _make_text_getter(mapping: TranslateFieldMapping, field_name: str) -> Callable[[Any], str]:
    field = mapping.find_usable_field(field_name)
    return attrgetter(field.name) if field else lambda message: ""


class SnapshotReader:
    """Decodes one stream's snapshots incrementally.

    It stores a hash of the previous snapshot's settled rows, and parses only the bytes after them.
    Details are read from one changed snapshot in every `details_interval`, starting with the first.
    """

    __slots__ = (
        "_details_countdown",
        "_details_interval",
        "_remainder",
        "_settled_bytes",
        "_settled_hash",
        "_settled_rows",
        "format",
    )

    def __init__(self, snapshot_format: SnapshotFormat, details_interval: int) -> None:
        self.format = snapshot_format
        self._details_interval, self._details_countdown = details_interval, 1
        self._settled_bytes = self._settled_rows = 0
        self._settled_hash = b""
        self._remainder: bytes | None = None

    def read(self, payload: bytes) -> Live | None:
        """Return None unless `payload` consists of exactly one `live` field."""
        snapshot_format = self.format
        if not payload.startswith(snapshot_format.live_tag):
            return None
        try:
            start, end = read_field_extent(payload, len(snapshot_format.live_tag))
        except IndexError:
            return None
        if end != len(payload):
            return None
        settled_end = start + self._settled_bytes
        if settled_end > start and _compute_hash(payload[start:settled_end]) != self._settled_hash:
            self._reset()
            settled_end = start
        remainder = payload[settled_end:]
        if remainder == self._remainder:
            return _REPEATED_SNAPSHOT
        live = self._compute_change(snapshot_format.parse(remainder))
        self._remainder = remainder
        if len(live.rows) > UNSETTLED_ROWS:
            self._cache_settled_rows(remainder, len(live.rows) - UNSETTLED_ROWS)
            self._settled_hash = _compute_hash(payload[start : start + self._settled_bytes])
        return live

    def read_parsed(self, update: Any) -> Live:
        self._reset()
        return self._compute_change(update)

    def _compute_change(self, update: Any) -> Live:
        snapshot_format = self.format
        rows, details = snapshot_format.get_rows(update)[:], None
        self._details_countdown -= 1
        if not self._details_countdown:
            self._details_countdown = self._details_interval
            details = snapshot_format.read_details(update, rows)
        texts = tuple(map(snapshot_format.get_text, rows))
        return Live(self._settled_rows, texts, snapshot_format.get_buffer(update), False, details)

    def _cache_settled_rows(self, remainder: bytes, row_count: int) -> None:
        tag, end = self.format.row_tag, 0
        while row_count and remainder.startswith(tag, end):
            end = read_field_extent(remainder, end + len(tag))[1]
            self._settled_rows += 1
            row_count -= 1
        self._settled_bytes += end
        self._remainder = remainder[end:]

    def _reset(self) -> None:
        self._settled_bytes, self._settled_rows, self._remainder = 0, 0, None


def _get_value_bits(field: FieldDescriptor) -> int:
    return 31 if field.cpp_type in _32_BIT_TYPES else 63


def _make_pts_encoder(
    start: FieldDescriptor, end: FieldDescriptor
) -> Callable[[Spans], list[bytes]]:
    chunk = GetMessageClass(start.containing_type)()  # type: ignore[arg-type]
    start_name, end_name = start.name, end.name
    # schema.fixed-fields fails any type but int64. A narrower field wraps, as in a C client.
    start_modulus, end_modulus = (
        0 if field.cpp_type == FieldDescriptor.CPPTYPE_INT64 else 1 << _get_value_bits(field)
        for field in (start, end)
    )
    serialise = chunk.SerializePartialToString

    def encode_pts(spans_ms: Spans) -> list[bytes]:
        pts_fields = []
        for start_ms, end_ms in spans_ms:
            setattr(chunk, start_name, start_ms % start_modulus if start_modulus else start_ms)
            setattr(chunk, end_name, end_ms % end_modulus if end_modulus else end_ms)
            pts_fields.append(serialise())
        return pts_fields

    return encode_pts


class MessageFactory:
    """The message classes, field accessors and status values that a target's streams share."""

    def __init__(self, mapping: TranslateFieldMapping, options: Options) -> None:
        mapping.check_usable()
        self._mapping = mapping
        self.request = GetMessageClass(mapping.request)
        self.response = GetMessageClass(mapping.response)
        self.tiers: dict[str, Tier] = {tier: tier for tier in _DEFAULT_TIERS}
        for tier, value in options.statuses.items():
            statuses = value if isinstance(value, tuple) else (value,)
            self.tiers |= {self._format_status(status).casefold(): tier for status in statuses}

        self._chunk_number = mapping.fields[f"{REQUEST}.audio_chunk"].number
        self._pcm_number = mapping.fields["AudioChunk.pcm"].number
        self._encode_pts = _make_pts_encoder(
            mapping.fields["AudioChunk.pts_start_ms"], mapping.fields["AudioChunk.pts_end_ms"]
        )
        self._encode_control_cached = cache(self._encode_control)
        self._get_chunk_header = lru_cache(256)(self._make_chunk_header)

        self.sentence_name = mapping.fields[f"{RESPONSE}.sentence"].name
        self.partial_name = self._get_field_name(f"{RESPONSE}.partial")
        self.read_partial_text = self._make_reader("PartialTranscript.text")
        self.snapshot_format = SnapshotFormat.from_mapping(mapping)
        self.read_sentence_fields = attrgetter(
            *(
                mapping.fields[f"TranslatedSentence.{name}"].name
                for name in ("translated_text", "src_pts_start_ms", "src_pts_end_ms")
            )
        )
        self.read_source, self.read_speaker, self.read_status, self.read_emotion = (
            self._make_reader(f"TranslatedSentence.{name}")
            for name in ("source_text", "speaker_id", "translation_status", "emotion_instruction")
        )

    def has_field(self, name: str) -> bool:
        return self._mapping.find_usable_field(name) is not None

    def encode_chunks(self, chunks: PeriodicChunks) -> EncodedChunks | None:
        """Return None unless the mode is "next" and all PTS encode to the same length."""
        if chunks.timestamp_mode != "next":
            return None
        count, pcm = chunks.count, chunks.pcm
        pts_fields = self._encode_pts(pairwise(chunks.get_edges_ms()))
        if len(set(map(len, pts_fields))) > 1:
            return None
        header = self._get_chunk_header(len(pcm) // count, len(pts_fields[0]))
        return EncodedChunks.from_parts(count, header, pcm, b"".join(pts_fields))

    def encode(self, message: Any, pcm: Any) -> bytes:
        if type(message) is not Audio:
            is_control = type(message) is Control
            return (
                self._encode_control_cached(message) if is_control else self._encode_config(message)
            )
        timestamp_mode = message.timestamp_mode
        if timestamp_mode == "next":
            (pts_fields,) = self._encode_pts([(message.from_ms, message.until_ms)])
        elif timestamp_mode == "last":
            last_sample_ms = max(message.until_ms - 1, message.from_ms)
            (pts_fields,) = self._encode_pts([(message.from_ms, last_sample_ms)])
        elif timestamp_mode == "zero":
            pts_fields = b""
        else:
            number = self._mapping.fields[f"{REQUEST}.audio"].number
            return b"".join((encode_field_header(number, len(pcm)), pcm))
        # Protobuf serialisation would copy the audio three times; this copies it once.
        return b"".join((self._get_chunk_header(len(pcm), len(pts_fields)), pcm, pts_fields))

    def _encode_config(self, config: Config) -> bytes:
        return self._encode(
            "config",
            "StreamConfig",
            src_lang=config.source,
            tgt_lang=config.target,
            session_id=config.session_id,
            enable_diarization=config.diarization,
            whisper_model=config.whisper_model,
        )

    def _encode_control(self, control: Control) -> bytes:
        return self._encode("control", "StreamControl", flush=control.flush, end=control.end)

    def _encode(self, payload: str, message_name: str, **values: object) -> bytes:
        fields = {
            self._get_field_name(f"{message_name}.{name}"): value
            for name, value in values.items()
            if value
        }
        fields.pop(None, None)
        request = self.request(**{self._mapping.fields[f"{REQUEST}.{payload}"].name: fields})
        return request.SerializeToString()

    def _make_chunk_header(self, pcm_size: int, pts_size: int) -> bytes:
        pcm_header = encode_field_header(self._pcm_number, pcm_size)
        chunk_size = len(pcm_header) + pcm_size + pts_size
        return encode_field_header(self._chunk_number, chunk_size) + pcm_header

    def _get_field_name(self, name: str) -> str | None:
        field = self._mapping.find_usable_field(name)
        return field.name if field else None

    def _make_reader(self, name: str) -> Callable[[Any], str | None]:
        """The reader returns the field as text (an enum by name), or None if it is unusable."""
        if (field := self._mapping.find_usable_field(name)) is None:
            return lambda message: None
        read = attrgetter(field.name)
        if field.enum_type is None:
            return lambda message: str(read(message))
        names = {value.number: value.name for value in field.enum_type.values}
        return lambda message: names.get(read(message)) or str(read(message))

    def _format_status(self, status: str | int) -> str:
        field = self._mapping.find_usable_field("TranslatedSentence.translation_status")
        if isinstance(status, int) and field and field.enum_type:
            value = field.enum_type.values_by_number.get(status)
            return value.name if value else str(status)
        return str(status)


class TranslateCodec(Codec):
    """With `validate_wire_types`, decoding fails if a field's wire type is not the declared one.

    Without it, as under load, the details of live snapshots are only sampled.
    """

    __slots__ = ("_message_factory", "_snapshots", "_validate_wire_types")

    def __init__(self, message_factory: MessageFactory, *, validate_wire_types: bool) -> None:
        self._message_factory = message_factory
        self._validate_wire_types = validate_wire_types
        interval = 1 if validate_wire_types else SAMPLED_DETAILS_INTERVAL
        snapshot_format = message_factory.snapshot_format
        self._snapshots = SnapshotReader(snapshot_format, interval) if snapshot_format else None

    def encode(self, message: Any, attachment: Any) -> bytes:
        return self._message_factory.encode(message, attachment)

    def encode_periodic_send(self, periodic_send: PeriodicSend) -> list[bytes] | EncodedChunks:
        assert type(periodic_send) is PeriodicChunks
        encoded = self._message_factory.encode_chunks(periodic_send)
        return encoded or super().encode_periodic_send(periodic_send)

    def decode(self, payload: bytes) -> Message:
        factory, snapshots = self._message_factory, self._snapshots
        try:
            if self._validate_wire_types:
                validate_wire_types(factory.response.FromString(payload))
            if snapshots is not None and (live := snapshots.read(payload)) is not None:
                return live
            response = factory.response.FromString(payload)
            for field, value in response.ListFields():
                if field.name == factory.sentence_name:
                    return self._decode_sentence(value)
                if field.name == factory.partial_name:
                    return Partial(factory.read_partial_text(value) or "")
                if snapshots is not None and field.number == snapshots.format.live_number:
                    return snapshots.read_parsed(value)
        except PARSE_ERRORS as error:
            raise create_parse_error(payload, error) from error
        return OtherReply()

    def _decode_sentence(self, message: Any) -> Sentence:
        factory = self._message_factory
        translation, start, end = factory.read_sentence_fields(message)
        # The specification does not require source_text, so an empty one counts as absent.
        source = factory.read_source(message) or None
        status = factory.read_status(message) or ""
        tier = factory.tiers.get(status.casefold())
        if tier is None and translation in ("", source) and _FAILURE_STATUS_PATTERN.search(status):
            tier = "failed"
        speaker, emotion = factory.read_speaker(message), factory.read_emotion(message) or ""
        return Sentence(translation, int(start), int(end), status, tier, source, speaker, emotion)
