"""Finds the bundled clips in a request's text, and builds the text of the response.

The mock has no model: it returns the bundled clips' reference translations.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache
from zlib import crc32

from harness.audio.text_metrics import (
    MAX_EVALUATED_CHARACTERS,
    get_content_words,
    has_similar_word,
    split_words,
)
from harness.translate.translator_mock.language import LANGUAGE_NAMES
from hibiki_assets.fixtures import Clip, clips

COMPLETE_MATCH_RATIO = 0.75  # of a clip's words; the rest may have been misrecognised
_MAX_WORD_OFFSET = 2  # a recogniser may insert or split words
_TAG = re.compile(r"</?\w+>")


@dataclass(frozen=True)
class ClipMatch:
    """The part of a clip in a request. `start` and `end` are fractions of the clip's words."""

    position: int
    clip: Clip
    start: float
    end: float

    @property
    def is_complete(self) -> bool:
        return self.end - self.start >= COMPLETE_MATCH_RATIO

    def slice_text(self, text: str) -> str:
        if self.is_complete:
            return text
        units = text.split() if " " in text else list(text)
        first, last = int(self.start * len(units)), int(self.end * len(units))
        return (" " if " " in text else "").join(units[first : max(last, first + 1)])


@cache
def _get_clip_words() -> dict[str, tuple[list[str], frozenset[str]]]:
    words = {name: split_words(clip.text) for name, clip in clips().items()}
    return {name: (clip_words, get_content_words(clip_words)) for name, clip_words in words.items()}


def find_clip_matches(text: str) -> list[ClipMatch]:
    """Return matches in text order. Only the end is searched, as speech follows instructions."""
    request_words = split_words(_TAG.sub(" ", text[-MAX_EVALUATED_CHARACTERS:]))
    return sorted(_iter_clip_matches(request_words), key=lambda match: match.position)


def _iter_clip_matches(request_words: list[str]) -> Iterator[ClipMatch]:
    for name, (clip_words, content_words) in _get_clip_words().items():
        if content_words.isdisjoint(request_words):
            continue
        blocks = SequenceMatcher(
            None, request_words, clip_words, autojunk=False
        ).get_matching_blocks()
        anchor = max(
            blocks,
            key=lambda block: (
                len(content_words & {*clip_words[block.b : block.b + block.size]}),
                block.size,
            ),
        )
        offset = anchor.a - anchor.b
        indexes = [
            index
            for index, word in enumerate(clip_words)
            if (nearby := _get_nearby_words(request_words, offset + index))
            and (has_similar_word(word, nearby) if word in content_words else word in nearby)
        ]
        content_count = sum(clip_words[index] in content_words for index in indexes)
        # Scattered matches may be words of the instructions, unless they are most of the text.
        if (content_count >= 2 and anchor.size >= 2) or (
            content_count and 2 * len(indexes) > len(request_words)
        ):
            start, end = indexes[0] / len(clip_words), (indexes[-1] + 1) / len(clip_words)
            yield ClipMatch(offset, clips()[name], start, end)


def _get_nearby_words(request_words: list[str], index: int) -> list[str]:
    """Match by position, or a fragment's "the" would also match a later "the" in the clip."""
    return request_words[max(0, index - _MAX_WORD_OFFSET) : max(0, index + _MAX_WORD_OFFSET + 1)]


def build_translation(text: str, matches: Sequence[ClipMatch], language: str) -> str:
    if matches and all(language in match.clip.translations for match in matches):
        return " ".join(match.slice_text(match.clip.translations[language]) for match in matches)
    name = LANGUAGE_NAMES.get(language, (language,))[-1]
    return _find_earlier_response(text) or f"[mock {name} {crc32(text.encode()):08x}]"


def build_echo(text: str, matches: Sequence[ClipMatch]) -> str:
    """Return the input speech, for a call that belongs to no tier, such as a post-stitcher's."""
    speech = " ".join(match.slice_text(match.clip.text) for match in matches)
    return _find_earlier_response(text) or speech or _TAG.sub("", text).strip()


def _find_earlier_response(text: str) -> str:
    """Return an earlier mock translation and its marker, if `text` sends one back for editing."""
    for clip in clips().values():
        for reference in clip.translations.values():
            if reference in text and (match := re.search(rf"(T\d )?{re.escape(reference)}", text)):
                return match[0]
    return ""
