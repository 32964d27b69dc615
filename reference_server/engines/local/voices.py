"""Speaker diarization and gender estimation by pitch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.recogniser import Audio

_FRAME, _HOP = 800, 160
_MIN_PERIOD, _MAX_PERIOD = SAMPLE_RATE // 400, SAMPLE_RATE // 60
_APERIODICITY = 0.2  # above this, a frame is not voiced
_MIN_FRAMES = 10
_MIN_FEMALE_HZ = 160
# Maximum pitch distance within one speaker: for the same and for a different estimated gender.
_RANGE_OCTAVES, _CROSS_GENDER_OCTAVES = 0.75, 0.25
_MAX_WEIGHT = 1000  # frames; capped so that the mean pitch continues to adapt


@dataclass(frozen=True, slots=True)
class Voice:
    """One phrase's median pitch."""

    octaves: float  # log2 of Hz
    frames: int

    @property
    def gender(self) -> str:
        return "female" if 2**self.octaves >= _MIN_FEMALE_HZ else "male"


class SpeakerTracker:
    """The speakers of one stream. A speaker's gender is fixed at the first estimate."""

    def __init__(self) -> None:
        self._voices: list[Voice] = []
        self._genders: list[str] = []
        self._last: Voice | None = None
        self._label = (1, "")

    def get_label(self, voice: Voice | None) -> tuple[int, str]:
        """Return the speaker id and gender, or the previous label if `voice` is None."""
        if voice is None or voice is self._last:
            return self._label
        distances = [
            abs(speaker.octaves - voice.octaves)
            / (_RANGE_OCTAVES if speaker.gender == voice.gender else _CROSS_GENDER_OCTAVES)
            for speaker in self._voices
        ]
        if distances and min(distances) <= 1:
            index = distances.index(min(distances))
            speaker = self._voices[index]
            frames = speaker.frames + voice.frames
            octaves = speaker.octaves + (voice.octaves - speaker.octaves) * voice.frames / frames
            self._voices[index] = Voice(octaves, min(frames, _MAX_WEIGHT))
        else:
            index = len(self._voices)
            self._voices.append(voice)
            self._genders.append(voice.gender)
        self._last, self._label = voice, (index + 1, self._genders[index])
        return self._label


def measure(audio: Audio) -> Voice | None:
    pitches = _estimate_pitches(audio) if len(audio) >= _FRAME else np.zeros(0)
    if len(pitches) < _MIN_FRAMES:
        return None
    return Voice(float(np.median(np.log2(pitches))), len(pitches))


def _estimate_pitches(audio: Audio) -> NDArray[np.float64]:
    """Return each voiced frame's pitch in Hz, by YIN (de Cheveigné and Kawahara, 2002)."""
    frames = np.lib.stride_tricks.sliding_window_view(audio, _FRAME)[::_HOP].astype(np.float64)
    width = _FRAME - _MAX_PERIOD
    lags = np.arange(1, _MAX_PERIOD + 1)
    spectrum = np.fft.rfft(frames, 1024) * np.fft.rfft(frames[:, :width], 1024).conj()
    energy = np.cumsum(frames**2, axis=1)
    base_energy = energy[:, width - 1 : width]
    shifted = energy[:, lags + width - 1] - energy[:, lags - 1]
    difference = base_energy + shifted - 2 * np.fft.irfft(spectrum)[:, lags]
    difference *= lags / np.maximum(np.cumsum(difference, axis=1), 1e-12)
    minima = (difference[:, :-1] < _APERIODICITY) & (difference[:, :-1] <= difference[:, 1:])
    minima[:, :_MIN_PERIOD] = False
    voiced = minima.any(axis=1) & (base_energy[:, 0] > base_energy.max() / 1000)
    return np.asarray(SAMPLE_RATE / lags[minima[voiced].argmax(axis=1)])
