"""Groups confirmed words into sentences, without adding, dropping or changing a word."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.languages import get_word_separator, is_clause_end, is_sentence_end
from reference_server.profiles.profile import Profile
from reference_server.recogniser import Word


def join_words(words: Sequence[Word]) -> str:
    separator = get_word_separator(words[0].language) if words else ""
    return separator.join([word.text for word in words])


class BoundaryType(Enum):
    SENTENCE = auto()  # also a pause, a flush or a change of speaker
    CLAUSE = auto()
    THRESHOLD = auto()


@dataclass(frozen=True, slots=True)
class Chunk:
    words: list[Word]
    boundary: BoundaryType  # the reason that the chunk ends


class PreBuffer:
    """Buffers words, and emits a chunk at a boundary or when a threshold is reached."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._words: list[Word] = []

    def add(self, word: Word) -> Iterator[Chunk]:
        # A boundary depends on the next word: "3 p.m. today" has none.
        if self._words and (boundary := self._find_boundary(self._words[-1], word)):
            yield self._pop_words(len(self._words), boundary)
        elif self._words and self._is_full(word):
            yield self._pop_words(self._choose_chunk_length(word), BoundaryType.THRESHOLD)
        self._words.append(word)

    def drain(self) -> Iterator[Chunk]:
        if self._words:
            yield self._pop_words(len(self._words), BoundaryType.SENTENCE)

    def _find_boundary(self, last: Word, next_word: Word) -> BoundaryType | None:
        if (last.speaker, last.language) != (next_word.speaker, next_word.language):
            return BoundaryType.SENTENCE
        if not self._profile.smart_chunking:
            return None
        if is_sentence_end(last.text) and not next_word.text[0].islower():
            return BoundaryType.SENTENCE
        if is_clause_end(last.text) and len(self._words) >= self._profile.pre_buffer_min_words:
            return BoundaryType.CLAUSE
        return None

    def _is_full(self, next_word: Word) -> bool:
        seconds = (next_word.end - self._words[0].start) / SAMPLE_RATE
        return (
            len(self._words) >= self._profile.pre_buffer_max_words
            or seconds > self._profile.pre_buffer_max_s
        )

    def _choose_chunk_length(self, next_word: Word) -> int:
        """With smart chunking, split at the longest pause (the last one in a tie)."""
        words, word_count = [*self._words, next_word], len(self._words)
        if not self._profile.smart_chunking:
            return word_count
        lengths = range(min(self._profile.pre_buffer_min_words, word_count), word_count + 1)
        return max(reversed(lengths), key=lambda n: words[n].start - words[n - 1].end)

    def _pop_words(self, count: int, boundary: BoundaryType) -> Chunk:
        popped, self._words = self._words[:count], self._words[count:]
        return Chunk(popped, boundary)


class PostStitcher:
    """Joins chunks into sentences. Splits one over the limit, at a clause end if possible."""

    MAX_WORDS = 200  # needed because many words can have the same timestamp

    def __init__(self, profile: Profile) -> None:
        self._max_samples = profile.max_sentence_s * SAMPLE_RATE
        self._words: list[Word] = []
        self._last_clause_end = 0

    def add(self, chunk: Chunk) -> Iterator[list[Word]]:
        self._words += chunk.words
        if chunk.boundary is BoundaryType.CLAUSE:
            self._last_clause_end = len(self._words)
        if chunk.boundary is BoundaryType.SENTENCE:
            yield self._pop_words(len(self._words))
        elif (
            self._words[-1].end - self._words[0].start >= self._max_samples
            or len(self._words) >= self.MAX_WORDS
        ):
            yield self._pop_words(self._last_clause_end or len(self._words))

    def _pop_words(self, count: int) -> list[Word]:
        popped, self._words = self._words[:count], self._words[count:]
        self._last_clause_end = 0
        return popped


class Segmenter:
    """The pre-buffer, followed by the post-stitcher unless the profile skips it."""

    def __init__(self, profile: Profile) -> None:
        self._buffer = PreBuffer(profile)
        self._stitcher = None if profile.skip_post_stitcher else PostStitcher(profile)

    def add(self, word: Word) -> list[list[Word]]:
        return self._join_chunks(self._buffer.add(word))

    def drain(self) -> list[list[Word]]:
        # The pre-buffer always retains the last word, so its final chunk drains the stitcher.
        return self._join_chunks(self._buffer.drain())

    def _join_chunks(self, chunks: Iterator[Chunk]) -> list[list[Word]]:
        if self._stitcher is None:
            return [chunk.words for chunk in chunks]
        return [sentence for chunk in chunks for sentence in self._stitcher.add(chunk)]
