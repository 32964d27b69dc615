"""Recognises the bundled clips by sample matching, and emits placeholders for other speech."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from hibiki_assets.fixtures import Clip
from reference_server.engines.simulated.clip_index import (
    MIN_LEVEL,
    PROBE_SIZE,
    ClipIndex,
    count_matches,
)
from reference_server.engines.simulated.energy import EnergyDetector
from reference_server.languages import LANGUAGES
from reference_server.pipeline.pts import SAMPLES_PER_MS
from reference_server.recogniser import AUTO, Audio, Listener, SessionOptions, Update, Word

_BLOCK = 100 * SAMPLES_PER_MS  # fixed blocks make results independent of chunk size
_PAUSE = 600 * SAMPLES_PER_MS
_EMPTY: Audio = np.zeros(0, np.float32)
_SILENT_BLOCK = bytes(_BLOCK * _EMPTY.itemsize)


class SimulatedRecogniser:
    name = "simulated"
    languages = frozenset(code for code in LANGUAGES | {AUTO} if "-" not in code)
    models = ("simulated",)

    def __init__(self) -> None:
        self._clip_index = ClipIndex()

    def open(self, options: SessionOptions, listener: Listener) -> SimulatedSession:
        return SimulatedSession(self._clip_index, options.diarize, listener)


@dataclass(slots=True)
class _ClipMatch:
    """A clip that currently matches the audio. Positions are relative to the stream."""

    clip: Clip
    audio: Audio
    origin: int  # position of the clip's first sample, even if it was not sent
    words: deque[tuple[str, int, int]]  # unconfirmed (text, start, end)


class SimulatedSession:
    def __init__(self, clip_index: ClipIndex, diarize: bool, listener: Listener) -> None:
        self._clip_index = clip_index
        self._diarize = diarize
        self._listener = listener
        self._remainder = _EMPTY  # shorter than one block
        self._position = 0  # of the remainder's first sample
        self._recent: deque[Audio] = deque(maxlen=4)
        self._match: _ClipMatch | None = None
        self._detector = EnergyDetector()
        self._placeholders = 0
        self._speakers: dict[str, int] = {}
        self._confirmed: list[Word] = []
        self._hypothesis = ""
        self._last_word_end: int | None = None  # None between utterances

    @property
    def backlog(self) -> int:
        return len(self._remainder)

    @property
    def watermark(self) -> int:
        if self._match and self._match.words:
            return min(self._position, self._match.words[0][1])
        if self._detector.is_open:
            return self._detector.start
        return max(0, self._position - sum(map(len, self._recent)))

    async def feed(self, audio: Audio) -> None:
        if len(self._remainder):
            audio = np.concatenate((self._remainder, audio))
        aligned_length = len(audio) - len(audio) % _BLOCK
        for start in range(0, aligned_length, _BLOCK):
            self._process_block(audio[start : start + _BLOCK])
            self._report_update()
        self._remainder = audio[aligned_length:]

    async def drain(self) -> None:
        remainder, self._remainder = self._remainder, _EMPTY
        if len(remainder):
            self._process_block(remainder)
        self._confirm_until(self._position, truncated=True)
        self._confirm_unknown_speech()
        self._report_update()

    def close(self) -> None:
        self._recent.clear()

    def _process_block(self, block: Audio) -> None:
        self._recent.append(block)
        remainder = block
        while len(remainder):
            if self._match:
                consumed = self._extend_match(self._match, remainder)
            elif remainder.tobytes() == _SILENT_BLOCK:
                consumed = len(remainder)
            else:
                consumed = self._search(remainder)
            self._position += consumed
            remainder = remainder[consumed:]
        if self._detector.is_open and (
            self._detector.is_long or self._position - self._detector.end >= _PAUSE
        ):
            self._confirm_unknown_speech()

    def _extend_match(self, match: _ClipMatch, audio: Audio) -> int:
        """Consume the prefix of `audio` that continues the clip, and return its length."""
        offset = self._position - match.origin
        expected = match.audio[offset : offset + len(audio)]
        consumed = count_matches(audio[: len(expected)], expected)
        has_ended = consumed < len(audio) or offset + consumed == len(match.audio)
        self._confirm_until(self._position + consumed, truncated=has_ended)
        if has_ended:
            self._match = None
        return consumed

    def _search(self, audio: Audio) -> int:
        """Consume `audio` up to the next clip match, and return the number of samples used."""
        audible = np.abs(audio[: max(0, len(audio) - PROBE_SIZE)]) >= MIN_LEVEL
        # The second probe, at the end, finds a clip that starts after other audio.
        for offset in np.flatnonzero(audible)[[0, -1]].tolist() if audible.any() else ():
            if location := self._clip_index.find(audio[offset : offset + PROBE_SIZE]):
                self._confirm_unknown_speech()
                self._start_match(*location, self._position + offset, remaining=len(audio) - offset)
                return int(offset) + 1
        self._detector.add(audio, self._position)
        return len(audio)

    def _start_match(self, index: int, sample_index: int, position: int, remaining: int) -> None:
        """Stream `position`, `remaining` samples before the block's end, is `sample_index`."""
        clip_index = self._clip_index
        audio = clip_index.audio[clip_index.starts[index] : clip_index.ends[index]]
        offset = sample_index - clip_index.starts[index]
        # A clip's onset is too quiet to match, so extend the match backwards.
        preceding = np.concatenate(self._recent)[:-remaining]
        length = min(offset, len(preceding))
        match_start = position - count_matches(
            preceding[::-1][:length], audio[:offset][::-1][:length]
        )
        clip, origin = clip_index.clips[index], position - offset
        words: deque[tuple[str, int, int]] = deque()
        for word in clip.words:
            start = origin + word.start_ms * SAMPLES_PER_MS
            end = origin + min(word.end_ms * SAMPLES_PER_MS, len(audio))
            if (start + end) // 2 >= match_start:  # at least half of the word was received
                words.append((word.text, max(start, match_start), end))
        self._match = _ClipMatch(clip, audio, origin, words)

    def _confirm_until(self, position: int, truncated: bool) -> None:
        while self._match and self._match.words:
            clip, (text, start, end) = self._match.clip, self._match.words[0]
            if position < ((start + end) // 2 + 1 if truncated and start < end else end):
                return
            self._match.words.popleft()
            speaker = self._get_speaker_id(clip.voice)
            gender = clip.gender if self._diarize else ""
            self._confirmed.append(Word(text, start, min(end, position), speaker, gender, "en"))

    def _confirm_unknown_speech(self) -> None:
        if span := self._detector.close_span():
            self._placeholders += 1
            text = f"[simulated-speech-{self._placeholders}]"
            self._confirmed.append(Word(text, *span, self._get_speaker_id("unknown")))

    def _get_speaker_id(self, voice: str) -> int:
        return self._speakers.setdefault(voice, len(self._speakers) + 1) if self._diarize else 0

    def _report_update(self) -> None:
        words, self._confirmed = self._confirmed, []
        if words:
            self._last_word_end = words[-1].end
        hypothesis = "[simulated-speech]" if self._detector.is_speech else ""
        if self._match and self._match.words and self._match.words[0][1] < self._position:
            hypothesis = self._match.words[0][0]
        ended = (
            self._last_word_end is not None
            and self._position - self._last_word_end >= _PAUSE
            and not (self._match or self._detector.is_open)
        )
        if ended:
            self._last_word_end = None
        if words or ended or hypothesis != self._hypothesis:
            self._hypothesis = hypothesis
            self._listener.on_update(Update(words, hypothesis, ended))
