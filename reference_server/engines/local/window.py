"""Decodes one window of an utterance and aligns its words with the stream."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.local.utterances import PAUSE
from reference_server.engines.local.voices import Voice, measure
from reference_server.languages import is_sentence_end
from reference_server.recogniser import Audio

_ALIGNMENT_ERROR = SAMPLE_RATE * 300 // 1000


@dataclass(frozen=True, slots=True)
class DecodedWord:
    """A word with its decoder tokens and sample positions."""

    text: str
    tokens: tuple[int, ...]
    start: int
    end: int
    voice: Voice | None = None

    @property
    def is_sentence_end(self) -> bool:
        return is_sentence_end(self.text, strict=True)


@dataclass(frozen=True, slots=True)
class Decoding:
    language: str
    words: list[DecodedWord]


class Decoder(Protocol):
    def decode(self, audio: Audio, language: str, prefix: Sequence[int], fallback: str) -> Decoding:
        """Return the words after `prefix`, with positions relative to `audio`."""


@dataclass(frozen=True, slots=True)
class UtteranceTail:
    """The last words of an utterance, used as context for a short utterance that follows."""

    audio: Audio
    tokens: Sequence[int]
    end: int


@dataclass(frozen=True, slots=True)
class Window:
    """An immutable copy of the inputs of one decode, which runs on another thread."""

    start: int
    audio: Audio
    prefix: Sequence[int]
    speech: tuple[int, int]  # the range that has no confirmed words
    pauses: Sequence[tuple[int, int]]
    is_truncated: bool  # truncated at the maximum window length
    ends_in_pause: bool  # or at the end of the utterance
    previous_tail: UtteranceTail | None

    def decode(self, decoder: Decoder, language: str, fallback: str, diarize: bool) -> Decoding:
        decoding, origin = Decoding(language, []), self.start
        if self.previous_tail:
            audio = np.concatenate([self.previous_tail.audio, self.audio])
            decoding = decoder.decode(audio, language, self.previous_tail.tokens, fallback)
            origin -= len(self.previous_tail.audio)
        if not decoding.words:
            decoding, origin = (
                decoder.decode(self.audio, language, self.prefix, fallback),
                self.start,
            )
        words = self._align_words(decoding.words, origin)
        if diarize:
            words = self._add_voices(words)
        return replace(decoding, words=words)

    def _add_voices(self, words: list[DecodedWord]) -> list[DecodedWord]:
        """Measure one voice per phrase. A phrase ends at a pause or at a sentence end."""
        voiced: list[DecodedWord] = []
        for end_index, word in enumerate(words, 1):
            last = end_index == len(words)
            if last or word.is_sentence_end or words[end_index].start - word.end >= PAUSE:
                phrase = words[len(voiced) : end_index]
                voice = measure(self.audio[phrase[0].start - self.start : word.end - self.start])
                voiced += [replace(item, voice=voice) for item in phrase]
        return voiced

    def _align_words(self, words: list[DecodedWord], origin: int) -> list[DecodedWord]:
        """Correct Whisper's imprecise word times, which include silence, with VAD boundaries."""
        if not words:
            return []
        first, last = self.speech
        starts = [min(max(origin + word.start, first), last) for word in words]
        if starts[0] - first < SAMPLE_RATE:
            starts[0] = first
        silent_before: dict[int, int] = {}
        for silent_from, silent_to in self.pauses:
            # Assign the pause to the nearest word boundary, preferring one after punctuation.
            distances = [
                max(silent_from - start, start - silent_to, 0)
                - _ALIGNMENT_ERROR * (index > 0 and not words[index - 1].text[-1].isalnum())
                for index, start in enumerate(starts)
            ]
            if silent_from > first:
                distances[0] = sys.maxsize  # the pause follows the first word
            index = distances.index(min(distances))
            if distances[index] <= _ALIGNMENT_ERROR and silent_to > first:
                starts[:index] = [min(start, max(silent_from, first)) for start in starts[:index]]
                starts[index:] = [silent_to] + [max(s, silent_to) for s in starts[index + 1 :]]
                silent_before.setdefault(index, silent_from)
        ends = [max(silent_before.get(i + 1, s), starts[i]) for i, s in enumerate(starts[1:])]
        ends.append(last)
        return [replace(p, start=a, end=b) for p, a, b in zip(words, starts, ends, strict=True)]
