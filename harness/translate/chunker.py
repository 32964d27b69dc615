"""Splits float32 audio into TranslateStream chunks and assigns their PTS."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from harness.audio.chunker import Chunker
from harness.audio.pcm import SAMPLES_PER_MS
from harness.audio.text_metrics import get_base_language
from harness.core.script import Annotate, PeriodicSend, Send
from harness.translate.messages import Audio, AudioDefect, TimestampMode, Utterance
from hibiki_assets.fixtures import Clip

BYTES_PER_MS = SAMPLES_PER_MS * 4
MIN_CHUNK_MS, MAX_CHUNK_MS = 20, 1000  # the range that every server must accept


class PeriodicChunks(PeriodicSend, frozen=True):
    from_ms: int
    chunk_ms: int
    timestamp_mode: TimestampMode

    def get_edges_ms(self) -> range:
        return range(self.from_ms, self.from_ms + self.count * self.chunk_ms + 1, self.chunk_ms)

    def iter_messages(self) -> Iterator[Audio]:
        edges = self.get_edges_ms()
        return map(Audio, edges, edges[1:], itertools.repeat(self.timestamp_mode))


class AudioChunker(Chunker):
    __slots__ = ("_sent_until_ms", "_slice_end", "_timestamp_mode")
    bytes_per_ms = BYTES_PER_MS
    buffers_remainder = True

    def __init__(
        self,
        chunk_ms: Sequence[int] = (100,),
        origin_ms: int = 0,
        timestamp_mode: TimestampMode = "next",
    ) -> None:
        super().__init__([ms * BYTES_PER_MS for ms in chunk_ms])
        self._timestamp_mode: TimestampMode = timestamp_mode
        self._sent_until_ms = origin_ms
        self._slice_end: int | None = None  # the offset in `source` after the previous slice

    @property
    def position_ms(self) -> int:
        """The position on the client's clock at which the next audio starts."""
        return self._sent_until_ms + len(self._remainder) // BYTES_PER_MS

    def annotate_speech(self, utterance: Utterance) -> Annotate:
        """The times in `utterance` are relative to the start of the next audio."""
        start, end = (self.position_ms + ms for ms in (utterance.start_ms, utterance.end_ms))
        return Annotate(self.due, replace(utterance, start_ms=start, end_ms=end))

    def send_slice(
        self, source: memoryview, start: int, size: int
    ) -> Iterator[Send | PeriodicSend]:
        """Like `send_audio`, but a chunk that spans two adjacent slices is not copied.

        All of the stream's audio must be sent with this method, from the same `source`.
        """
        end = start + size
        if start == self._slice_end and isinstance(self._remainder, memoryview):
            start, self._remainder = start - len(self._remainder), b""
        self._slice_end = end
        return self.send_audio(source[start:end])

    def drain(self) -> Iterator[Send]:
        """Yield the remainder, padded to a whole millisecond and to MIN_CHUNK_MS."""
        if remainder := self._remainder:
            yield self._send_next_chunk(bytes(remainder) + bytes(self._get_padding_size()))

    def send_defective_chunk(self, pcm: bytes, defect: AudioDefect) -> Send:
        """Call `drain` first."""
        send = self._send_next_chunk(pcm)
        return replace(send, message=replace(send.message, defect=defect))

    def skip_pts(self, ms: int) -> None:
        """Advance the client's clock by `ms` without changing the send schedule."""
        self._sent_until_ms += ms

    def _get_padding_size(self) -> int:
        size = len(self._remainder)
        min_size = min(MIN_CHUNK_MS * BYTES_PER_MS, self._chunk_size) if size else 0
        return max(-size % BYTES_PER_MS, min_size - size)

    def _make_message(self, size: int) -> Audio:
        from_ms = self._sent_until_ms
        self._sent_until_ms = until_ms = from_ms + size // BYTES_PER_MS
        return Audio(from_ms, until_ms, self._timestamp_mode)

    def _make_periodic_send(
        self, due: float, count: int, period_s: float, pcm: memoryview
    ) -> PeriodicChunks:
        from_ms, chunk_ms = self._sent_until_ms, self._chunk_size // BYTES_PER_MS
        self._sent_until_ms += count * chunk_ms
        return PeriodicChunks(due, count, period_s, pcm, from_ms, chunk_ms, self._timestamp_mode)


def make_clip_utterance(clip: Clip, target_language: str) -> Utterance:
    language = get_base_language(target_language)
    return Utterance(
        start_ms=clip.words[0].start_ms,
        end_ms=clip.words[-1].end_ms,
        text=clip.text,
        clip=clip.name,
        voice=clip.voice,
        reference=clip.translations.get(language, ""),
        keywords=clip.keywords.get(language, ()),
    )
