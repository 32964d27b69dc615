"""Splits PCM audio into chunks and schedules them in real time, for any protocol."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from harness.core.events import Message
from harness.core.script import PeriodicSend, Send, get_periodic_send_count


class Chunker(ABC):
    """A chunk is due when its last sample would have been captured.

    `chunk_sizes` are in bytes, and are used in rotation. While `paced` is false, audio takes no
    time. A protocol's subclass creates the messages, and tracks its position in the audio.
    """

    __slots__ = (
        "_captured_s",
        "_chunk_size",
        "_chunk_sizes",
        "_delayed_until_s",
        "_has_fixed_size",
        "_remainder",
        "paced",
    )
    bytes_per_ms: ClassVar[int]
    # Whether a partial chunk is prepended to the next audio, or else is sent as a short chunk.
    buffers_remainder: ClassVar[bool]

    def __init__(self, chunk_sizes: Sequence[int], *, paced: bool = True) -> None:
        self.paced = paced
        self._set_chunk_sizes(chunk_sizes)
        self._captured_s = self._delayed_until_s = 0.0
        self._remainder: bytes | memoryview = b""

    @property
    def due(self) -> float:
        """The due time of the latest chunk, and of any step that follows it immediately."""
        return max(self._captured_s, self._delayed_until_s)

    def send_audio(self, pcm: memoryview) -> Iterator[Send | PeriodicSend]:
        offset = 0
        if self._remainder:
            offset = self._chunk_size - len(self._remainder)
            self._remainder = b"".join((self._remainder, pcm[:offset]))
            if offset > len(pcm):
                return
            yield self._send_next_chunk(self._remainder)
        while count := (len(pcm) - offset) // (size := self._chunk_size):
            if self._has_fixed_size and self.paced and self._captured_s >= self._delayed_until_s:
                period_s = size / self.bytes_per_ms / 1000
                count = get_periodic_send_count(count, period_s)
                due, audio = self._captured_s + period_s, pcm[offset : offset + count * size]
                self._captured_s += count * period_s
                yield self._make_periodic_send(due, count, period_s, audio)
                offset += count * size
            else:
                yield self._send_next_chunk(pcm[offset : offset + size])
                offset += size
        if self.buffers_remainder:
            self._remainder = pcm[offset:]
        elif offset < len(pcm):
            yield self._send_next_chunk(pcm[offset:])

    def skip_time(self, ms: int) -> None:
        """Capture nothing for `ms`. If negative, the first `-ms` of audio is due immediately."""
        self._captured_s = self.due + ms / 1000

    def delay_sends(self, ms: int) -> None:
        """Continue to capture but send nothing for `ms`, and then send the backlog in a burst."""
        self._delayed_until_s = self.due + ms / 1000

    def _set_chunk_sizes(self, chunk_sizes: Sequence[int]) -> None:
        self._chunk_sizes = itertools.cycle(chunk_sizes)
        self._chunk_size = next(self._chunk_sizes)
        self._has_fixed_size = len(chunk_sizes) == 1

    def _send_next_chunk(self, pcm: bytes | memoryview) -> Send:
        self._chunk_size, self._remainder = next(self._chunk_sizes), b""
        if self.paced:
            self._captured_s += len(pcm) / self.bytes_per_ms / 1000
        captured_s, delayed_until_s = self._captured_s, self._delayed_until_s
        due = captured_s if captured_s > delayed_until_s else delayed_until_s
        return Send(due, self._make_message(len(pcm)), pcm)

    @abstractmethod
    def _make_message(self, size: int) -> Message:
        """Advance the position by `size` bytes, and return the message for that chunk."""

    @abstractmethod
    def _make_periodic_send(
        self, due: float, count: int, period_s: float, pcm: memoryview
    ) -> PeriodicSend:
        """Advance the position by all of `pcm`, and return the step for its `count` chunks."""
