"""Silero voice activity detector, with state preserved between the chunks of a stream."""

import numpy as np
from faster_whisper.vad import get_vad_model
from numpy.typing import NDArray

from reference_server.engines.local.utterances import FRAME
from reference_server.recogniser import Audio

_CONTEXT = 64  # samples of the previous frame that the model requires with each frame
# After long silence the model detects speech late, so every 3 s of silence its state is rebuilt
# from the last second. A zeroed state would miss a word that starts immediately over noise.
_SILENCE, _REBUILD_AFTER_FRAMES, _REBUILD_FROM_FRAMES = 0.2, 96, 32


class Silero:
    def __init__(self) -> None:
        self._model = get_vad_model().session
        self._recent: Audio = np.zeros((0, FRAME), np.float32)
        self.reset()

    def reset(self) -> None:
        self._silent_frames = 0
        self._context = np.zeros(_CONTEXT, np.float32)
        self._h = self._c = np.zeros((1, 1, 128), np.float32)

    def get_speech_probabilities(self, frames: Audio) -> NDArray[np.float32]:
        probabilities = self._run(frames)
        self._recent = np.vstack([self._recent, frames])[-_REBUILD_FROM_FRAMES:]
        self._silent_frames = (
            self._silent_frames + len(frames) if probabilities.max() < _SILENCE else 0
        )
        if self._silent_frames >= _REBUILD_AFTER_FRAMES:
            self.reset()
            self._run(self._recent)
        return probabilities

    def _run(self, frames: Audio) -> NDArray[np.float32]:
        contexts = np.vstack([self._context, frames[:-1, -_CONTEXT:]])
        self._context = frames[-1, -_CONTEXT:]
        inputs = {"input": np.hstack([contexts, frames]), "h": self._h, "c": self._c}
        probabilities, self._h, self._c = self._model.run(None, inputs)
        return np.ravel(probabilities)
