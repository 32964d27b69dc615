"""The bundled speech clips and their ground truth."""

from functools import cache

import msgspec
import numpy as np
import soundfile
from numpy.typing import NDArray

from hibiki_assets import FIXTURES

SAMPLE_RATE = 16_000


class Word(msgspec.Struct, frozen=True):
    text: str  # includes punctuation
    start_ms: int
    end_ms: int


class Clip(msgspec.Struct, frozen=True):
    """One English utterance, trimmed to its speech."""

    name: str
    voice: str
    gender: str
    text: str
    duration_ms: int
    words: tuple[Word, ...]
    translations: dict[str, str]  # by language; model-labelled
    # By language: stems expected in a correct translation; "|" separates alternatives.
    keywords: dict[str, tuple[str, ...]]


@cache
def clips() -> dict[str, Clip]:
    manifest = msgspec.json.decode((FIXTURES / "manifest.json").read_bytes(), type=list[Clip])
    return {clip.name: clip for clip in manifest}


@cache
def samples(name: str) -> NDArray[np.float32]:
    audio: NDArray[np.float32] = soundfile.read(FIXTURES / f"{name}.flac", dtype="float32")[0]
    audio.flags.writeable = False
    return audio
