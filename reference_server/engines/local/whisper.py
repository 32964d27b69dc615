"""The Whisper recogniser. All allowed models are loaded at start-up."""

from collections.abc import Sequence
from functools import partial

import psutil

from reference_server.engines.local import store
from reference_server.engines.local.decoder import WhisperDecoder
from reference_server.engines.local.session import DecodeThreadPool, WhisperSession
from reference_server.engines.local.vad import Silero
from reference_server.recogniser import Listener, Session, SessionOptions

_MAX_WORKERS = 8  # additional cores become threads within each worker


class WhisperRecogniser:
    name = "whisper"

    def __init__(self, model: str, allowed: Sequence[str], device: str) -> None:
        process = psutil.Process()
        has_affinity = hasattr(process, "cpu_affinity")  # not on macOS
        cores = len(process.cpu_affinity()) if has_affinity else psutil.cpu_count() or 1
        workers = min(cores, _MAX_WORKERS)
        build = partial(WhisperDecoder, workers=workers, threads_per_worker=cores // workers)
        self.models = tuple(dict.fromkeys([model, *allowed]))
        self._decoders = {name: store.load("whisper", name, device, build) for name in self.models}
        self.languages = self._decoders[model].languages
        self._workers = DecodeThreadPool(workers)
        Silero()  # preloads the VAD model outside the event loop

    def open(self, options: SessionOptions, listener: Listener) -> Session:
        decoder = self._decoders.get(options.model)
        if decoder is None or options.language not in decoder.languages:
            decoder = self._decoders[self.models[0]]
        return WhisperSession(decoder, Silero(), self._workers, options, listener)
