"""The memory-mapped cache of decoded audio, which streams iterate over without copying."""

import contextlib
import logging
import mmap
import os
import random
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from harness.audio.manifest import FORMAT, MAX_SPAN_MS, PAUSE_MS, DatasetManifest, SpeechSpan
from harness.audio.pcm import SAMPLES_PER_MS, Samples, generate_silence, read_blocks, to_int16
from harness.support.atomic_files import TEMPORARY_SUFFIX, open_atomically
from harness.support.errors import UsageError

logger = logging.getLogger(__name__)

SampleFormat = Literal["float32", "int16"]
MAX_CACHE_BYTES = 8 << 30  # 37 hours as float32
MIN_EVICTION_AGE_S = 600  # a run's workers may be about to map a newer entry
_BLOCK_SAMPLES = 1 << 20
_PARTIAL_SUFFIXES = (TEMPORARY_SUFFIX, ".part")  # of interrupted writes, by any version
MAX_LEAD_IN_MS = 1000


def get_cache_directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "hibiki-harness" / "audio"


class CacheEntry:
    """The decoded audio of one dataset, in the order of its manifest."""

    def __init__(self, manifest: DatasetManifest) -> None:
        self._manifest = manifest
        self._stem = get_cache_directory() / f"{FORMAT}-{manifest.samples_digest[:32]}"
        self._sample_count = manifest.duration_ms * SAMPLES_PER_MS
        self._buffers: dict[SampleFormat, memoryview] = {}

    def open(self) -> bool:
        """Maps the audio. Returns False if it is not in the cache."""
        return self._map_file("float32")

    def fill(self, paths: Sequence[Path]) -> None:
        """Decodes `paths`, one for each recording, unless the audio is already cached."""
        self._ensure_mapped("float32", lambda: self._decode(paths))

    def get_buffer(self, sample_format: SampleFormat) -> memoryview:
        if sample_format == "int16" and sample_format not in self._buffers:
            self._ensure_mapped("int16", self._convert_to_int16)
        return self._buffers[sample_format]

    def iter_blocks(self, start_ms: int, end_ms: int) -> Iterator[Samples]:
        """Releases each block's pages, so that reading hours of audio uses little memory."""
        view = self._buffers["float32"]
        samples = np.frombuffer(view, np.float32)[: end_ms * SAMPLES_PER_MS]
        block_size = 60_000 * SAMPLES_PER_MS
        for start in range(start_ms * SAMPLES_PER_MS, len(samples), block_size):
            yield samples[start : start + block_size]
            if isinstance(view.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                view.obj.madvise(mmap.MADV_DONTNEED)

    def _decode(self, paths: Sequence[Path]) -> Iterator[bytes]:
        for recording, path in zip(self._manifest.recordings, paths, strict=True):
            logger.debug("Decoding %s (%.1f s)", path, recording.duration_ms / 1000)
            yield generate_silence(recording.pause_before_ms).tobytes()
            # The header sets the length, since resampler output can differ between hosts.
            remaining_count = recording.duration_ms * SAMPLES_PER_MS
            for block in read_blocks(path):
                yield block[:remaining_count].tobytes()
                remaining_count -= min(remaining_count, len(block))
            while remaining_count:
                yield bytes(4 * min(remaining_count, _BLOCK_SAMPLES))
                remaining_count -= min(remaining_count, _BLOCK_SAMPLES)

    def _convert_to_int16(self) -> Iterator[bytes]:
        for block in self.iter_blocks(0, self._manifest.duration_ms):
            yield to_int16(block).tobytes()

    def _ensure_mapped(
        self, sample_format: SampleFormat, generate_blocks: Callable[[], Iterable[bytes]]
    ) -> None:
        if self._map_file(sample_format):
            return
        size = self._get_size_bytes(sample_format)
        try:
            self._stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _evict_entries(self._stem.parent, size)
            with open_atomically(self._stem.with_suffix(f".{sample_format}")) as file:
                file.writelines(generate_blocks())
                file.flush()
                os.fsync(file.fileno())
            problem = "" if self._map_file(sample_format) else "it cannot be mapped"
        except OSError as error:
            problem = error.strerror or str(error)
        if problem:
            raise UsageError(
                f"Cannot store {size >> 20} MB of decoded audio in {self._stem.parent}: {problem}. "
                "Set XDG_CACHE_HOME to a writable directory with enough free space."
            )

    def _get_size_bytes(self, sample_format: SampleFormat) -> int:
        return self._sample_count * np.dtype(sample_format).itemsize

    def _map_file(self, sample_format: SampleFormat) -> bool:
        path = self._stem.with_suffix(f".{sample_format}")
        try:
            with path.open("rb") as file:
                mapping = mmap.mmap(
                    file.fileno(), self._get_size_bytes(sample_format), access=mmap.ACCESS_READ
                )
        except OSError, ValueError:  # absent or truncated
            return False
        with contextlib.suppress(OSError):
            os.utime(path)
        logger.debug("Mapped decoded audio from %s", path)
        self._buffers[sample_format] = memoryview(mapping)
        return True


def _evict_entries(directory: Path, required_bytes: int) -> None:
    """Removes the least recently used entries. Existing memory maps of them stay valid."""
    entries = []
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    excess_bytes = sum(stat.st_size for stat, _ in entries) + required_bytes - MAX_CACHE_BYTES
    excess_bytes = max(excess_bytes, required_bytes - shutil.disk_usage(directory).free)
    for stat, path in sorted(entries, key=lambda pair: pair[0].st_mtime):
        is_expired = time.time() - stat.st_mtime > MIN_EVICTION_AGE_S
        if is_expired and (excess_bytes > 0 or path.suffix in _PARTIAL_SUFFIXES):
            path.unlink(missing_ok=True)
            excess_bytes -= stat.st_size
    if shutil.disk_usage(directory).free < required_bytes:
        raise OSError("not enough free disk space")


class AudioSegment(NamedTuple):
    pcm: memoryview  # a view of bytes
    ms: int
    speech: SpeechSpan | None  # None for a pause
    offset: int  # of its first byte in `AudioDataset.get_pcm`


class _PositionedSpan(NamedTuple):
    """A speech span with its position in the concatenated audio."""

    start_ms: int
    end_ms: int
    speech: SpeechSpan
    is_start_boundary: bool  # a stream may begin after it


class AudioDataset:
    def __init__(self, manifest: DatasetManifest, entry: CacheEntry) -> None:
        self.manifest = manifest
        self.info = manifest.summarise()
        self._entry = entry
        self._total_ms = manifest.duration_ms
        self._spans = list(_iter_positioned_spans(manifest))
        self._boundary_indices = [
            index for index, span in enumerate(self._spans) if span.is_start_boundary
        ]

    def get_pcm(self, sample_format: SampleFormat = "float32") -> memoryview:
        """All the audio. The first call for int16 converts it, so call this before a run."""
        return self._entry.get_buffer(sample_format)

    def iter_segments(
        self, seed: int | str, sample_format: SampleFormat = "float32"
    ) -> Iterator[AudioSegment]:
        """Cycles endlessly through pauses and speech, from a pause that `seed` selects."""
        pcm, spans, total_ms = self.get_pcm(sample_format), self._spans, self._total_ms
        bytes_per_ms = SAMPLES_PER_MS * (4 if sample_format == "float32" else 2)
        index, lead_in_ms = self._choose_start(seed)
        position_ms = (spans[index].start_ms - lead_in_ms) % total_ms
        while True:
            span = spans[index]
            pause_ms = (span.start_ms - position_ms) % total_ms
            while pause_ms:  # two iterations where the audio wraps around
                ms = min(pause_ms, total_ms - position_ms)
                offset = position_ms * bytes_per_ms
                yield AudioSegment(pcm[offset : offset + ms * bytes_per_ms], ms, None, offset)
                position_ms, pause_ms = (position_ms + ms) % total_ms, pause_ms - ms
            ms = span.end_ms - span.start_ms
            offset = span.start_ms * bytes_per_ms
            yield AudioSegment(pcm[offset : span.end_ms * bytes_per_ms], ms, span.speech, offset)
            position_ms, index = span.end_ms % total_ms, (index + 1) % len(spans)

    def _choose_start(self, seed: int | str) -> tuple[int, int]:
        """Separate from `iter_segments`, so that no stream retains the 2.5 KB of Random state."""
        random_generator = random.Random(seed)
        previous_index = random_generator.choice(self._boundary_indices)
        index = (previous_index + 1) % len(self._spans)
        gap_ms = self._spans[index].start_ms - self._spans[previous_index].end_ms
        # Skips the first quarter of the pause, where the previous word may still be audible.
        max_lead_in_ms = min(gap_ms % self._total_ms * 3 // 4, MAX_LEAD_IN_MS)
        return index, random_generator.randint(max_lead_in_ms // 4, max_lead_in_ms)


def _iter_positioned_spans(manifest: DatasetManifest) -> Iterator[_PositionedSpan]:
    origin_ms = 0
    for recording in manifest.recordings:
        origin_ms += recording.pause_before_ms
        continuous_ms = 0
        for index, span in enumerate(recording.spans, 1):
            following = recording.spans[index : index + 1]
            continues = any(other.start_ms - span.end_ms < PAUSE_MS for other in following)
            continuous_ms += span.end_ms - span.start_ms
            if is_start_boundary := not continues or continuous_ms >= MAX_SPAN_MS:
                continuous_ms = 0
            speech = msgspec.structs.replace(span, continues=continues)
            yield _PositionedSpan(
                origin_ms + span.start_ms, origin_ms + span.end_ms, speech, is_start_boundary
            )
        origin_ms += recording.duration_ms
