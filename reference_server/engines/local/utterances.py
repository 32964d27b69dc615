"""Segments a stream's audio into utterances, and discards the audio between them."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.recogniser import Audio

FRAME = 512
PAUSE = SAMPLE_RATE * 200 // 1000  # may separate two sentences or two speakers
_UTTERANCE_PAUSE = SAMPLE_RATE * 600 // 1000
_LEAD_IN_FRAMES = 10  # frames before the VAD trigger that are also decoded
# The VAD triggers late on a soft onset, so earlier frames above this level ratio count as speech.
_LATE_FRAMES, _ONSET_RATIO = 3, 0.05
_MIN_SPEECH = 4 * FRAME  # shorter audio is treated as a click
_START_THRESHOLD, _CONTINUE_THRESHOLD = 0.5, 0.35
# The VAD probability stays high for some frames after speech stops, so a frame must also be
# within 40 dB of the utterance's peak level.
_MIN_LEVEL_RATIO = 0.01
_SILENT_RMS = 1e-5


class Detector(Protocol):
    def get_speech_probabilities(self, frames: Audio) -> NDArray[np.float32]:
        """Return one probability per row of FRAME samples."""

    def reset(self) -> None: ...


@dataclass(slots=True)
class Utterance:
    start: int  # stream position of audio[0]
    audio: Audio
    speech_start: int
    speech_end: int
    speech_samples: int = 0
    peak_level: float = 0.0
    pauses: list[tuple[int, int]] = field(default_factory=list)
    closed: bool = False
    ended_by_pause: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.audio)

    @property
    def is_speech(self) -> bool:
        return self.speech_samples >= _MIN_SPEECH

    def discard_before(self, position: int) -> None:
        position = max(position, self.start)
        self.audio = self.audio[position - self.start :]
        self.start = position
        self.pauses = [pause for pause in self.pauses if pause[1] > position]


class Segmenter:
    """Appends to `utterances`. The consumer removes each one after it is closed and decoded."""

    def __init__(self, detector: Detector) -> None:
        self.utterances: deque[Utterance] = deque()
        self._detector = detector
        self._open: Utterance | None = None
        self._lead_in: deque[Audio] = deque(maxlen=_LEAD_IN_FRAMES)
        self._remainder: Audio = np.zeros(0, np.float32)
        self._position = 0  # stream position of _remainder[0]

    @property
    def earliest_next_start(self) -> int:
        return self._position - FRAME * len(self._lead_in)

    def feed(self, audio: Audio) -> None:
        audio = np.concatenate([self._remainder, audio.clip(-1, 1)])
        aligned_length = len(audio) // FRAME * FRAME
        self._remainder = audio[aligned_length:]
        if aligned_length:
            frames = audio[:aligned_length].reshape(-1, FRAME)
            probabilities = self._detector.get_speech_probabilities(frames)
            for frame, probability in zip(frames, probabilities, strict=True):
                self._process_frame(frame, probability)

    def close_utterance(self) -> None:
        """Close the open utterance at the last input sample."""
        if self._open is None:
            return
        if len(self._remainder):
            mid_speech = self._open.speech_end == self._position
            self._process_frame(self._remainder, float(mid_speech))
            self._remainder = self._remainder[:0]
        if self._open is not None:
            self._open.closed = True
            self._open = None
        self._lead_in.clear()
        self._detector.reset()

    def _process_frame(self, frame: Audio, probability: float) -> None:
        start, self._position = self._position, self._position + len(frame)
        level = _compute_rms(frame)
        utterance = self._open
        if utterance is None:
            if probability < _START_THRESHOLD or level < _SILENT_RMS:
                self._lead_in.append(frame)
                return
            utterance = self._open_utterance(start, level)
        utterance.audio = np.concatenate([utterance.audio, frame])
        utterance.peak_level = max(utterance.peak_level, level)
        if probability >= _CONTINUE_THRESHOLD and level > utterance.peak_level * _MIN_LEVEL_RATIO:
            if start - utterance.speech_end >= PAUSE:
                utterance.pauses.append((utterance.speech_end, start))
            utterance.speech_end = self._position
            utterance.speech_samples += len(frame)
        elif self._position - utterance.speech_end >= _UTTERANCE_PAUSE:
            utterance.closed = utterance.ended_by_pause = True
            self._open = None
            # These frames may contain the soft onset of the next utterance.
            self._lead_in.extend(utterance.audio[-_LEAD_IN_FRAMES * FRAME :].reshape(-1, FRAME))

    def _open_utterance(self, position: int, level: float) -> Utterance:
        audio = np.concatenate([self._remainder[:0], *self._lead_in])
        onset = position
        for frame in list(reversed(self._lead_in))[:_LATE_FRAMES]:
            if _compute_rms(frame) < level * _ONSET_RATIO:
                break
            onset -= FRAME
        self._lead_in.clear()
        self._open = Utterance(position - len(audio), audio, onset, position)
        self.utterances.append(self._open)
        return self._open


def _compute_rms(frame: Audio) -> float:
    return float(np.sqrt(np.mean(frame * frame)))
