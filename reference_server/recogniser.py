"""The speech recogniser interface.

Every method is called on the event loop and must not block it. Positions count the samples
passed to one session, from 0; a recogniser receives no PTS, session_id or target language.

assembly.py imports an engine's open_recogniser() only if it is selected, and calls it before
the event loop starts. It may download and load models, print progress to standard error and
raise SetupError.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Audio = NDArray[np.float32]  # 16 kHz mono, finite; read-only

AUTO = "auto"  # as a source language: detect it


@dataclass(frozen=True, slots=True)
class Word:
    text: str  # includes punctuation; no surrounding spaces
    start: int  # first sample
    end: int  # exclusive
    speaker: int = 0  # 0 without diarization; with it, 1, 2... in order of appearance
    gender: str = ""  # "female", "male", or "" if unknown
    language: str = ""  # detected language; "" means SessionOptions.language


@dataclass(frozen=True, slots=True)
class Update:
    words: Sequence[Word] = ()  # newly confirmed, in order; never retracted or repeated
    hypothesis: str = ""  # unconfirmed text after `words`; replaces the previous hypothesis
    utterance_ended: bool = False  # a pause (about 600 ms) follows the words confirmed so far


@dataclass(frozen=True, slots=True)
class SessionOptions:
    language: str  # one of Recogniser.languages
    diarize: bool = False
    model: str = ""  # one of Recogniser.models, or "" for the default


class Listener(Protocol):
    """Called on the event loop: from within feed() or drain(), or at any time until close()."""

    def on_update(self, update: Update) -> None: ...

    def on_error(self, error: Exception) -> None:
        """Report a fatal error. Equivalent to raising from feed() or drain()."""


class Session(Protocol):
    """One stream's recognition, including VAD. feed() and drain() are never called concurrently."""

    @property
    def backlog(self) -> int:
        """The number of samples received but not yet processed."""

    @property
    def watermark(self) -> int:
        """No unconfirmed word starts before this sample position."""

    async def feed(self, audio: Audio) -> None:
        """Add any number of samples. Blocks only while the backlog is full (backpressure)."""

    async def drain(self) -> None:
        """Return when all received speech is confirmed. More audio may follow."""

    def close(self) -> None:
        """Discard pending work and release resources. Called once, at any stage."""


class Recogniser(Protocol):
    """One instance per process."""

    @property
    def name(self) -> str:
        """For the banner and for stream metadata, in ASCII, such as "whisper"."""

    @property
    def languages(self) -> Collection[str]:
        """Lower-case codes without a region, such as "en"; includes AUTO if it can detect."""

    @property
    def models(self) -> Sequence[str]:
        """Valid values of whisper_model, default first; empty if the field is ignored."""

    def open(self, options: SessionOptions, listener: Listener) -> Session: ...
