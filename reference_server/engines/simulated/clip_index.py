"""Locates a few milliseconds of audio in the bundled clips."""

from bisect import bisect_right

import numpy as np

from hibiki_assets import fixtures
from reference_server.recogniser import Audio

PROBE_SIZE = 64  # enough to identify a unique position
MIN_LEVEL = 0.01  # required of a probe's peak

_LEVELS = 32768
_MARGIN = 3  # in 16-bit steps: the largest error of an int16 round trip
_TOLERANCE = _MARGIN / _LEVELS


def count_matches(actual: Audio, expected: Audio) -> int:
    """Return the length of the common prefix of two arrays of equal length."""
    if actual.tobytes() == expected.tobytes():  # fast path for the common case
        return len(actual)
    differs = np.abs(actual - expected) > _TOLERANCE
    first = int(differs.argmax())
    return first if differs[first] else len(actual)


class ClipIndex:
    """The concatenated clips, with samples above MIN_LEVEL indexed by value."""

    def __init__(self) -> None:
        self.clips = list(fixtures.clips().values())
        gap = np.zeros(PROBE_SIZE, np.float32)  # keeps every probe within bounds
        arrays, self.starts, self.ends = [gap], [], [0]
        for clip in self.clips:
            arrays += [fixtures.samples(clip.name), gap]
            self.starts.append(self.ends[-1] + PROBE_SIZE)
            self.ends.append(self.starts[-1] + len(arrays[-2]))
        del self.ends[0]
        self.audio = np.concatenate(arrays)

        indices = np.flatnonzero(np.abs(self.audio) >= MIN_LEVEL - _TOLERANCE).astype(np.int32)
        values = np.clip(self.audio[indices] * _LEVELS, -_LEVELS, _LEVELS - 1).astype(np.int16)
        order = np.argsort(values, kind="stable")
        self._indices, self._values = indices[order], values[order]

    def find(self, probe: Audio) -> tuple[int, int] | None:
        """Return the clip's index and the position in `audio` at which `probe` starts."""
        peak = int(np.abs(probe).argmax())  # large values have the fewest candidates
        value = float(probe[peak]) * _LEVELS
        bounds = np.clip([value - _MARGIN, value + _MARGIN], -_LEVELS, _LEVELS - 1).astype(np.int16)
        low = self._values.searchsorted(bounds[0], "left")
        high = self._values.searchsorted(bounds[1], "right")
        indices = self._indices[low:high] - peak
        for offset in (0, PROBE_SIZE // 2, PROBE_SIZE - 1):
            indices = indices[np.abs(self.audio[indices + offset] - probe[offset]) <= _TOLERANCE]
        for index in indices.tolist():
            if count_matches(probe, self.audio[index : index + PROBE_SIZE]) == PROBE_SIZE:
                return bisect_right(self.ends, index), index
        return None
