"""The chunker of a scenario's stream, which has more settings than a load test needs."""

from collections.abc import Sequence

from harness.core.script import Send
from harness.translate.chunker import BYTES_PER_MS, AudioChunker
from harness.translate.messages import Audio, TimestampMode

BYTES_PER_SAMPLE = 4


class ScenarioChunker(AudioChunker):
    """A chunk may be any number of samples. Its PTS are rounded down, as in the specification.

    `speed` is the audio duration that is sent per second.
    """

    __slots__ = ("_partial_ms_bytes", "_speed")

    def __init__(
        self,
        chunk_samples: Sequence[int],
        origin_ms: int,
        timestamp_mode: TimestampMode,
        speed: float,
    ) -> None:
        super().__init__(origin_ms=origin_ms, timestamp_mode=timestamp_mode)
        self._set_chunk_sizes([count * BYTES_PER_SAMPLE for count in chunk_samples])
        self._has_fixed_size = False  # a PeriodicSend has whole milliseconds in real time
        self._partial_ms_bytes = 0  # sent after `_sent_until_ms`
        self._speed = speed

    @property
    def position_ms(self) -> int:
        return self._sent_until_ms + (self._partial_ms_bytes + len(self._remainder)) // BYTES_PER_MS

    def get_padding_samples(self) -> int:
        """The number of zeros that `drain` would append."""
        return self._get_padding_size() // BYTES_PER_SAMPLE

    def set_timestamp_mode(self, timestamp_mode: TimestampMode) -> None:
        """Call `drain` first."""
        self._timestamp_mode = timestamp_mode

    def _send_next_chunk(self, pcm: bytes | memoryview) -> Send:
        if self.paced:
            self._captured_s += (1 / self._speed - 1) * len(pcm) / BYTES_PER_MS / 1000
        return super()._send_next_chunk(pcm)

    def _make_message(self, size: int) -> Audio:
        size += self._partial_ms_bytes
        self._partial_ms_bytes = size % BYTES_PER_MS
        return super()._make_message(size)
