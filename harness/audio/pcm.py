"""Decodes and generates audio in the protocols' format: 16 kHz mono float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from harness.support.errors import UsageError
from hibiki_assets.fixtures import SAMPLE_RATE

Samples = NDArray[np.float32]
SAMPLES_PER_MS = SAMPLE_RATE // 1000
MAX_HOURS = 24
_BLOCK_FRAMES = 1 << 18


def read_duration_ms(path: Path) -> int:
    with _open_audio(path) as file:
        return int(file.frames * 1000 // file.samplerate)


def to_int16(samples: Samples) -> memoryview:
    """Returns little-endian bytes."""
    return np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2").data.cast("B")


def read_blocks(path: Path) -> Iterator[Samples]:
    """Decodes, downmixes and resamples `path`, in blocks of bounded size."""
    with _open_audio(path) as file:
        resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1, dtype="float32")
        while True:
            block = file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)
            mono = np.nan_to_num(block.mean(axis=1, dtype=np.float32))
            is_last = len(block) < _BLOCK_FRAMES
            if file.samplerate != SAMPLE_RATE:
                mono = resampler.resample_chunk(mono, last=is_last)
            yield np.clip(mono, -1, 1)
            if is_last:
                return


@contextmanager
def _open_audio(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with (
            path.open("rb") as raw_file,
            soundfile.SoundFile(raw_file.fileno(), closefd=False) as file,
        ):
            if file.frames > MAX_HOURS * 3600 * file.samplerate:
                raise UsageError(f"{path} is longer than the limit of {MAX_HOURS} hours.")
            if not file.frames:
                raise UsageError(f"{path} contains no audio.")
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except soundfile.LibsndfileError as error:
        raise UsageError(
            f"Cannot read {path} as audio: {error.error_string} Use WAV, FLAC, Ogg or MP3."
        ) from error


def generate_silence(ms: int) -> Samples:
    return np.zeros(ms * SAMPLES_PER_MS, np.float32)


def generate_constant(value: float, ms: int) -> Samples:
    return np.full(ms * SAMPLES_PER_MS, value, np.float32)


def generate_denormals(ms: int) -> Samples:
    """Subnormal values of alternating sign, as a filter's output decays to."""
    return np.resize(np.array([1e-40, -1e-45], np.float32), ms * SAMPLES_PER_MS)


def scale_samples(samples: Samples, gain: float, offset: float) -> Samples:
    """The result is clipped to [-1, 1]."""
    return np.clip(samples * gain + offset, -1, 1).astype(np.float32)


def generate_tone(ms: int) -> Samples:
    seconds = np.arange(ms * SAMPLES_PER_MS) / SAMPLE_RATE
    return (0.2 * np.sin(2 * np.pi * 440 * seconds)).astype(np.float32)


def generate_faint_noise(ms: int) -> Samples:
    """White noise at -60 dBFS, with a fixed seed."""
    return np.random.default_rng(0).normal(0, 0.001, ms * SAMPLES_PER_MS).astype(np.float32)
