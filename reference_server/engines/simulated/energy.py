"""Energy-based speech detection: the level of speech varies, while tones and noise are steady."""

import numpy as np

from reference_server.recogniser import Audio

_FRAME = 320  # 20 ms
_FLOOR = 0.0015  # mean magnitude, about -56 dBFS
_CHANGE_RATIO = 1.25  # minimum level ratio between two frames that counts as a change
_STEADY_RATIO = 1.05  # maximum level ratio that counts as steady
_MIN_CHANGES = 5
_MAX_SPAN = 32_000  # 2 s; longer speech is reported incrementally


class EnergyDetector:
    """Tracks one span of candidate speech, from `start` to `end`."""

    def __init__(self) -> None:
        self.start = self.end = 0
        self._rises = self._falls = 0
        self._steady_frames = 0  # between the first and the last change
        self._recent_steady_frames = 0
        self._level = 0.0

    @property
    def is_open(self) -> bool:
        return self._rises + self._falls > 0

    @property
    def is_speech(self) -> bool:
        changes = self._rises + self._falls
        return (
            changes >= max(_MIN_CHANGES, self._steady_frames) and min(self._rises, self._falls) > 0
        )

    @property
    def is_long(self) -> bool:
        return self.end - self.start >= _MAX_SPAN

    def add(self, audio: Audio, position: int) -> None:
        frames = audio[: len(audio) // _FRAME * _FRAME].reshape(-1, _FRAME)
        frames = frames - frames.mean(axis=1, keepdims=True, dtype=np.float64)  # removes DC offset
        for index, level in enumerate(np.abs(frames).mean(axis=1, dtype=np.float64).tolist()):
            low, high = sorted((level, self._level))
            if low > _FLOOR and high > low * _CHANGE_RATIO:
                if self.is_open:
                    self._steady_frames += self._recent_steady_frames
                else:
                    self.start = max(self.end, position + (index - 1) * _FRAME)
                self.end = position + (index + 1) * _FRAME
                self._rises += level > self._level
                self._falls += level < self._level
                self._recent_steady_frames = 0
            elif low > _FLOOR and high < low * _STEADY_RATIO:
                self._recent_steady_frames += 1
            self._level = level

    def close_span(self) -> tuple[int, int] | None:
        """Reset the span, and return it if it was speech."""
        span = (self.start, self.end) if self.is_speech else None
        self._rises = self._falls = self._steady_frames = 0
        return span
