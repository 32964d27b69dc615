"""The marks on a stream's timeline in a report. Times are those of the events."""

import bisect
from collections.abc import Iterator
from typing import Literal

import msgspec

from harness.core.events import (
    AnnotationAdded,
    Closed,
    DecodeFailed,
    Event,
    HalfClosed,
    Opened,
    Received,
    Sent,
    WaitFinished,
)

# From top to bottom.
Lane = Literal["audio", "speech", "controls", "tier calls", "previews", "responses", "call"]
MAX_CHUNK_GAP_S = 0.25  # a longer gap between chunks is drawn as a break in the audio


class Mark(msgspec.Struct, frozen=True):
    """A point (`at`), an interval (`span`), or a response with the interval of its speech."""

    lane: Lane
    label: str  # empty in the previews lane
    at: float | None = None
    span: tuple[float, float] | None = None
    faint: bool = False  # it timed out or was not answered


def iter_default_marks(event: Event) -> Iterator[Mark]:
    """Yield the marks of an event that has no protocol-specific mark."""
    match event:
        case Sent(message=message) if not message.is_routine:
            yield Mark("controls", str(message), event.at)
        case Received(message=message) if message.is_routine:
            yield Mark("previews", "", event.at)
        case Received(message=message):
            yield Mark("responses", str(message), event.at)
        case DecodeFailed():
            yield Mark("responses", str(event), event.at)
        case HalfClosed():
            yield Mark("controls", str(event), event.at)
        case WaitFinished(satisfied=False):
            yield Mark("call", str(event), span=(event.since, event.at), faint=True)
        case AnnotationAdded(message=message):
            yield Mark("call", str(message), event.at)
        case Opened():
            yield Mark("call", "opened", event.at)
        case Closed():
            yield Mark("call", str(event), event.at)


class AudioTrack:
    """Maps positions in a stream's audio, in milliseconds, to their send times."""

    def __init__(self, *, is_complete: bool) -> None:
        self._is_complete = is_complete  # otherwise most chunks are missing from the trace
        self._runs: list[list[tuple[int, float]]] = []
        self._points: list[tuple[int, float]] = []

    def add(self, at: float, from_ms: int, until_ms: int) -> None:
        start = at - (until_ms - from_ms) / 1000
        last_ms, last_at = self._points[-1] if self._points else (None, start)
        first, last = (from_ms, max(start, last_at)), (until_ms, at)
        is_discontinuous = self._is_complete and (
            from_ms != last_ms or start - last_at > MAX_CHUNK_GAP_S
        )
        if is_discontinuous or not self._runs:
            self._runs.append([first, last])
            self._points.append(first)
        self._runs[-1][1] = last
        self._points.append(last)

    def get_time_span(self, start_ms: int, end_ms: int) -> tuple[float, float] | None:
        if not self._points:
            return None
        first, last = sorted((start_ms, end_ms))
        start = self._interpolate_time(first, after=True)
        end = self._interpolate_time(last, after=False)
        return min(start, end), end

    def iter_marks(self) -> Iterator[Mark]:
        for (from_ms, start), (until_ms, end) in self._runs:
            yield Mark("audio", f"{from_ms}-{until_ms} ms", span=(start, end))

    def _interpolate_time(self, ms: int, *, after: bool) -> float:
        """Outside the audio that was sent, extrapolate in real time."""
        points = self._points
        search = bisect.bisect_right if after else bisect.bisect_left
        index = search(points, ms, key=lambda point: point[0])
        low_ms, low = points[max(index - 1, 0)]
        high_ms, high = points[min(index, len(points) - 1)]
        seconds_per_ms = (high - low) / (high_ms - low_ms) if high_ms != low_ms else 0.001
        return low + (ms - low_ms) * seconds_per_ms
