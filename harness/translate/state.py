"""The state of one TranslateStream call, and the derived events that observers subscribe to.

Observers can also subscribe to Arrival, AlignedSegment, UtteranceState (emitted when speech is
annotated), LiveDetails, each annotation, each response other than a sentence or a live update, and
each event that has no message.
"""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import msgspec

from harness.core.events import (
    AnnotationAdded,
    Event,
    PeerStreamStatus,
    Received,
    Sent,
    ShutdownStarted,
)
from harness.core.settings import EvaluationSettings
from harness.protocol.grpc import CallState
from harness.translate.alignment import SpeechAligner, UtteranceState
from harness.translate.chunker import BYTES_PER_MS, MAX_CHUNK_MS, MIN_CHUNK_MS
from harness.translate.messages import (
    Audio,
    Config,
    Control,
    Live,
    Sentence,
    TimestampMode,
    Utterance,
)
from harness.translate.options import Options

# Input or conditions outside the scope of the must-rules. After one occurs, only the rules for that
# anomaly evaluate the stream.
InputAnomaly = Literal[
    "audio-before-config",
    "control-before-config",
    "second-config",
    "unserved-language",
    "unknown-model",
    "odd-chunks",
    "bad-audio",
    "beside-bad-audio",
    "reused-session",
    "over-limit",
    "refilling",
    "shutdown",
]
# Legal but uncommon input. Each has its own rule.
OptionalFeature = Literal["last", "zero", "legacy", "no-session", "diarization", "model"]
MAX_TRACKED_GAPS = 64
MAX_CONNECT_FAILURE_S = 1.0
# gRPC uses RESOURCE_EXHAUSTED for an oversized message as well as for a capacity limit.
_MESSAGE_SIZE_PATTERN = re.compile(r"message.{0,20}(larger than|exceeds max|too (large|big))", re.I)

UNPACKED_ROW_COUNT = 3
BLOCK_BYTES = 2048
_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder(str).decode_lines


@dataclass(slots=True)
class Controlled:
    """A control was sent."""

    at: float
    control: Control
    pending: list[UtteranceState]  # the utterances that had no complete sentence yet
    latest: (
        UtteranceState | None
    )  # the preceding utterance, unless a flush or end already followed it


class LiveChange(msgspec.Struct, gc=False):
    """A snapshot that differs from the previous one. Rows before index `kept` are unchanged."""

    at: float
    kept: int
    before: tuple[str, ...]  # the rows from `kept` on
    after: tuple[str, ...]
    same_committed: bool  # `before` and `after` are equal, except possibly in the last row


class LiveCheckDue(msgspec.Struct, gc=False):
    """A live update, changed or not, arrived at or after a time given to `schedule_live_check`."""


class TranslateStreamState(CallState):
    __slots__ = (
        "_gap_total_ms",
        "_live_check_at",
        "_next_speech_end_ms",
        "_previous_chunk_ms",
        "_unsent_utterances",
        "anomaly",
        "anomaly_at",
        "buffer",
        "config",
        "end",
        "end_ms",
        "features",
        "flushed_at",
        "gaps",
        "last_sentence_before_half_close_at",
        "live_repeats",
        "live_updates",
        "longest_chunk_ms",
        "options",
        "peers",
        "rows",
        "sent_from_ms",
        "sent_until_ms",
        "sentences",
        "speech",
        "timestamp_mode",
    )

    def __init__(self, settings: EvaluationSettings) -> None:
        super().__init__(settings)
        self.options = msgspec.convert(settings.options, Options)
        self.speech = SpeechAligner(settings.thresholds, settings.speech)
        self.config: Config | None = None
        self.anomaly: InputAnomaly | None = None
        self.anomaly_at = 0.0
        self.features: tuple[OptionalFeature, ...] = ()
        self.peers: list[PeerStreamStatus] = []

        self.timestamp_mode: TimestampMode | None = None  # None until audio is sent
        self.sent_from_ms = self.sent_until_ms = 0
        self.longest_chunk_ms = 0
        self.gaps: tuple[tuple[int, int], ...] = ()
        self.flushed_at: float | None = None
        self.end: Controlled | None = None
        self.end_ms = 0  # `sent_until_ms` when end was sent

        self.sentences = self.live_updates = self.live_repeats = 0
        self.rows = LiveRows()
        self.buffer = ""

        self.last_sentence_before_half_close_at = -math.inf

        self._gap_total_ms = 0
        self._live_check_at = math.inf
        self._unsent_utterances: list[UtteranceState] = []
        self._next_speech_end_ms: float = math.inf
        self._previous_chunk_ms: int | None = None

    @property
    def has_pts(self) -> bool:
        return self.timestamp_mode in ("next", "last")

    @property
    def sent_bytes(self) -> int:
        """The size of the audio sent, without message framing."""
        return (self.sent_until_ms - self.sent_from_ms - self._gap_total_ms) * BYTES_PER_MS

    @property
    def audio_after_end(self) -> bool:
        return self.end is not None and self.sent_until_ms > self.end_ms

    @property
    def is_rejected_for_capacity(self) -> bool:
        closed = self.closed
        if closed is None or self.response_count or self.anomaly == "shutdown":
            return False
        if closed.code == "RESOURCE_EXHAUSTED":
            return closed.by == "server" and not _MESSAGE_SIZE_PATTERN.search(closed.details)
        # A connection that fails later in the call is not a rejection.
        limit = self.thresholds.refusal_s if closed.by == "server" else MAX_CONNECT_FAILURE_S
        return closed.code == "UNAVAILABLE" and closed.at - self.opened_at <= limit

    @property
    def is_closed_after_end(self) -> bool:
        """The server closed in response to end, so it must have sent all its sentences."""
        closed = self.closed
        if closed is None or self.end is None or self.is_rejected_for_capacity:
            return False
        return closed.ok or (closed.by == "server" and self.audio_after_end)

    @property
    def is_closed_unexpectedly(self) -> bool:
        """The call closed before the client sent end, half-closed or cancelled."""
        if self.closed is None or self.closed.by == "client" or self.is_rejected_for_capacity:
            return False
        return self.end is None and self.half_closed_at is None

    @property
    def was_served(self) -> bool:
        return self.is_closed_after_end and self.anomaly is None and not self.audio_after_end

    def describe_close(self) -> str:
        return f"{self.closed}, after {self.sent_bytes // 1024:,} KiB of audio"

    def schedule_live_check(self, at: float) -> None:
        """Only the earliest time is stored, so a rule repeats its request on each LiveCheckDue."""
        self._live_check_at = min(self._live_check_at, at)

    def observe(self, event: Event) -> None:
        self.now = event.at
        if type(event) is Sent:
            if type(sent := event.message) is Audio:  # the hot path: no function calls
                start, until = sent.from_ms, sent.until_ms
                is_regular = (
                    start == self.sent_until_ms and until - start == self._previous_chunk_ms
                )
                if not is_regular or sent.defect is not None:
                    self._on_irregular_audio(sent)
                self.sent_until_ms = until
                if until >= self._next_speech_end_ms:
                    self._on_speech_sent(event.due)
            elif type(sent) is Control:
                self._on_control(sent)
            else:
                self._on_config(sent)
        elif type(event) is Received:
            self.response_count += 1
            if type(event.message) is Live:
                self._on_live(event.message)
            elif type(event.message) is Sentence:
                self.sentences += 1
                sent_ms, has_pts = self.sent_until_ms, self.has_pts
                self.emit(self.speech.align_sentence(event.at, event.message, sent_ms, has_pts))
            else:
                self.emit(event.message)
        elif type(event) is AnnotationAdded:
            self._on_annotation(event.message)
        else:
            self._on_call_event(event)

    def _on_speech_sent(self, due: float) -> None:
        unsent = self._unsent_utterances
        while self.sent_until_ms >= self._next_speech_end_ms:
            unsent.pop(0).sent_at = due
            self._next_speech_end_ms = unsent[0].end_ms if unsent else math.inf

    def _on_irregular_audio(self, audio: Audio) -> None:
        if self.timestamp_mode is None:
            self.timestamp_mode, self.sent_from_ms = audio.timestamp_mode, audio.from_ms
            if audio.timestamp_mode != "next":
                self._add_feature(audio.timestamp_mode)
        elif audio.from_ms != self.sent_until_ms:
            self._gap_total_ms += audio.from_ms - self.sent_until_ms
            self.gaps = (*self.gaps, (self.sent_until_ms, audio.from_ms))[-MAX_TRACKED_GAPS:]
        self._previous_chunk_ms = size = audio.until_ms - audio.from_ms
        self.longest_chunk_ms = max(self.longest_chunk_ms, size)
        if self.config is None:
            self._set_anomaly("audio-before-config")
        elif audio.defect is not None:
            self._set_anomaly("odd-chunks" if audio.defect == "empty" else "bad-audio")
        elif not MIN_CHUNK_MS <= size <= MAX_CHUNK_MS:
            self._set_anomaly("odd-chunks")

    def _on_config(self, config: Config) -> None:
        if self.config is not None:
            self._set_anomaly("second-config")
            return
        self.config, self.session_id = config, config.session_id
        if config.diarization:
            self._add_feature("diarization")
        if config.whisper_model:
            self._add_feature("model")
        if not config.session_id:
            self._add_feature("no-session")
        if not config.languages_served:
            self._set_anomaly("unserved-language")
        elif not config.model_known:
            self._set_anomaly("unknown-model")
        elif config.session_id and any(
            peer.about.get("session_id") == config.session_id for peer in self.peers
        ):
            self._set_anomaly("reused-session")

    def _on_control(self, control: Control) -> None:
        if self.config is None:
            self._set_anomaly("control-before-config")
        if self.end is not None:
            return
        latest = self.speech.latest
        if latest is not None and (latest.followed_by or latest.sent_at is None):
            latest = None
        event = Controlled(self.now, control, self.speech.get_pending(), latest)
        if latest is not None and (control.flush or control.end):
            latest.followed_by = "end" if control.end else "flush"
            latest.followed_at = self.now
            latest.pause_after_ms = self.sent_until_ms - latest.end_ms
        if control.end:
            self.end, self.end_ms = event, self.sent_until_ms
        elif control.flush:
            self.flushed_at = self.now
        self.emit(event)

    def _on_live(self, live: Live) -> None:
        self.live_updates += 1
        if live.repeat:
            self.live_repeats += 1
        else:
            kept, after = live.kept, live.rows
            before = self.rows.replace(kept, after)
            if before != after or live.buffer != self.buffer:
                self.buffer = live.buffer
                self.emit(LiveChange(self.now, kept, before, after, before[:-1] == after[:-1]))
            if live.details is not None:
                self.emit(live.details)
        if self.now >= self._live_check_at:
            self._live_check_at = math.inf
            self.emit(LiveCheckDue())

    def _on_annotation(self, annotation: object) -> None:
        if isinstance(annotation, Utterance):
            for segment in self.speech.finalise_segments(self.now):
                self.emit(segment)
            annotation = utterance_state = self.speech.add_utterance(annotation)
            utterance_state.after_end = self.end is not None
            self._unsent_utterances.append(utterance_state)
            self._next_speech_end_ms = self._unsent_utterances[0].end_ms
        elif isinstance(annotation, PeerStreamStatus):
            self._on_peer_status(annotation)
        elif isinstance(annotation, ShutdownStarted):
            self._set_anomaly("shutdown")
        self.emit(annotation)

    def _on_peer_status(self, peer: PeerStreamStatus) -> None:
        self.peers.append(peer)
        self.enable_all_observers()
        limit = self.options.max_streams
        if peer.about.get("bad_audio"):
            self._set_anomaly("beside-bad-audio")
        elif limit is not None and peer.about.get("fills_server"):
            self._set_anomaly("refilling" if peer.phase == "earlier" else "over-limit")

    def _on_half_closed(self) -> None:
        if self.speech.last_arrival is not None:
            self.last_sentence_before_half_close_at = self.speech.last_arrival.at

    def _on_closed(self) -> None:
        if self.is_closed_after_end:
            for segment in self.speech.finalise_segments(None):
                self.emit(segment)

    def _add_feature(self, feature: OptionalFeature) -> None:
        self.features += (feature,)
        self.enable_all_observers()

    def _set_anomaly(self, anomaly: InputAnomaly) -> None:
        self.enable_all_observers()
        # "bad-audio" on this stream overrides "beside-bad-audio" from a peer stream.
        if self.anomaly is None or (self.anomaly, anomaly) == ("beside-bad-audio", "bad-audio"):
            self.anomaly, self.anomaly_at = anomaly, self.now


class LiveRows(Sequence[str]):
    """The live transcript. Rows that an update left unchanged rarely change, so they are packed."""

    __slots__ = ("_blocks", "_newest_packed", "_packed_count", "_partial_block", "_tail")

    def __init__(self) -> None:
        self._packed_count = 0
        self._blocks: tuple[bytes, ...] = ()  # compressed
        self._partial_block = b""  # the packed rows after `_blocks`, not yet compressed
        self._newest_packed: tuple[str, ...] = ()
        self._tail: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self._packed_count + len(self._tail)

    def __iter__(self) -> Iterator[str]:
        packed = b"".join((*map(zlib.decompress, self._blocks), self._partial_block))
        return chain(_decode_lines(packed), self._tail)

    def __getitem__(self, index: Any) -> Any:
        """The last UNPACKED_ROW_COUNT rows are read without unpacking."""
        first = index.start if isinstance(index, slice) and not index.step else index
        stop = index.stop if isinstance(index, slice) else None
        if isinstance(first, int) and -UNPACKED_ROW_COUNT <= first < 0 and stop is None:
            return [*self._newest_packed, *self._tail[-UNPACKED_ROW_COUNT:]][index]
        return list(self)[index]

    def replace(self, kept: int, rows: tuple[str, ...]) -> tuple[str, ...]:
        """Replace the rows from index `kept` on with `rows`, and return the replaced rows."""
        if kept != self._packed_count:
            self._pack_rows(kept)
        before, self._tail = self._tail, rows
        return before

    def _pack_rows(self, kept: int) -> None:
        if kept < self._packed_count:
            self._tail = tuple(self)
            self._packed_count, self._partial_block = 0, b""
            self._blocks = self._newest_packed = ()
        count = kept - self._packed_count
        new_rows, self._tail = self._tail[:count], self._tail[count:]
        self._packed_count += len(new_rows)
        self._partial_block += _encode_lines(new_rows)
        if len(self._partial_block) > BLOCK_BYTES:
            self._blocks += (zlib.compress(self._partial_block, 1),)
            self._partial_block = b""
        self._newest_packed = (self._newest_packed + new_rows)[-UNPACKED_ROW_COUNT:]
