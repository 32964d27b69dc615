"""Maps positions in a stream's audio to the client's clock."""

from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter

SAMPLES_PER_MS = 16
_INT64_MAX = 2**63 - 1


@dataclass(slots=True)
class _Run:
    """Consecutive chunks with contiguous PTS. A discontinuity starts a new run."""

    first_sample: int
    start_ms: int
    end_ms: int

    def compute_pts(self, sample: int) -> int:
        return self.start_ms + (sample - self.first_sample) // SAMPLES_PER_MS

    def get_clamped_pts(self, sample: int) -> int:
        return max(self.start_ms, min(self.compute_pts(sample), self.end_ms))


class PtsMap:
    """Uses each chunk's pts_start_ms, not accumulated lengths, to avoid drift."""

    def __init__(self) -> None:
        self.samples = 0
        self._runs: list[_Run] = []

    def add(self, samples: int, start_ms: int, end_ms: int) -> None:
        first = self.samples
        self.samples += samples
        if not samples or start_ms == end_ms == 0:  # the client sends no PTS
            return
        # end_ms is only an upper bound, so it may be inclusive or exclusive.
        if end_ms < start_ms:
            end_ms = min(start_ms + samples // SAMPLES_PER_MS, _INT64_MAX)
        # Allow 1 ms for a client that rounds up.
        if self._runs and 0 <= start_ms - self._runs[-1].compute_pts(first) <= 1:
            self._runs[-1].end_ms = end_ms
        else:
            self._runs.append(_Run(first, start_ms, end_ms))

    def get_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the PTS range of samples [start, end), or (0, 0) if no chunk had PTS."""
        if not self._runs:
            return 0, 0
        start_ms = self._runs[self._find_run_index(start)].get_clamped_pts(start)
        end_ms = self._runs[self._find_run_index(end - 1)].get_clamped_pts(end)
        return start_ms, max(start_ms, end_ms)  # the client's PTS may have decreased

    def discard_before(self, sample: int) -> None:
        del self._runs[: self._find_run_index(sample)]

    def _find_run_index(self, sample: int) -> int:
        return max(0, bisect_right(self._runs, sample, key=attrgetter("first_sample")) - 1)
