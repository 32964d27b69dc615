"""Converts Transcribe's results, which revise the current segment, to append-only words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from reference_server.languages import get_word_separator
from reference_server.recogniser import Update, Word


@dataclass(frozen=True, slots=True)
class Item:
    text: str
    start: int  # in samples, from the start of the call
    end: int
    is_punctuation: bool
    stable: bool  # Transcribe will not change it


@dataclass(frozen=True, slots=True)
class Result:
    items: Sequence[Item]
    is_partial: bool


class ResultAccumulator:
    """The results of one call, whose first sample is at session position `origin`."""

    def __init__(self, origin: int, language: str) -> None:
        self.pending: list[Word] = []
        self._origin = origin
        self._separator = get_word_separator(language)
        self._confirmed = 0  # words of the current segment

    def add_result(self, result: Result) -> Update:
        words = self._build_words(result.items)
        stable_count = len(words)
        if result.is_partial:
            # Punctuation may still be appended to the last stable word.
            stable = list(takewhile(lambda item: item.stable, result.items))
            stable_count = max(len(self._build_words(stable)) - 1, self._confirmed)
        confirmed, self.pending = words[self._confirmed : stable_count], words[stable_count:]
        self._confirmed = stable_count if result.is_partial else 0
        hypothesis = self._separator.join(word.text for word in self.pending)
        return Update(confirmed, hypothesis, not result.is_partial)

    def _build_words(self, items: Sequence[Item]) -> list[Word]:
        words: list[Word] = []
        for item in items:
            if not item.is_punctuation:
                words.append(Word(item.text, self._origin + item.start, self._origin + item.end))
            elif words:
                words[-1] = replace(words[-1], text=words[-1].text + item.text)
        return words
