"""Word error rate and clip identification, ignoring case and punctuation."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from rapidfuzz import fuzz
from rapidfuzz.distance import LCSseq, Levenshtein

from harness.support.redaction import redact_untrusted
from hibiki_assets.fixtures import clips

# Longer than any sentence. It bounds the cost of evaluating a server's text.
MAX_EVALUATED_CHARACTERS = 4000
MIN_SUBSTANTIAL_WORDS = 3  # one recognition error could remove fewer
MIN_RECOGNISED_RATIO = 0.4  # of an utterance's content words
MAX_WORD_ERROR_RATE, MIN_WORDS_FOR_ERROR_RATE = 0.3, 10
MIN_WORD_SIMILARITY = 75  # out of 100

# Japanese and Chinese have no spaces, so each of their characters is a unit.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+(?:['’][^\W_{_UNSPACED}]+)*")
_NOT_LETTERS = re.compile(r"[\W_]+")
# Faster equivalents for ASCII text.
_ASCII_NOT_LETTERS = bytes(code for code in range(128) if not chr(code).isalnum())
_ASCII_SPACED = bytes.maketrans(_ASCII_NOT_LETTERS, b" " * len(_ASCII_NOT_LETTERS))

_FUNCTION_WORDS = frozenset(
    """a about after all an and any are as at be been before but by can could did do does for from
    had has have he her here him his how i if in into is it its me my no not of on or our out over
    please she should so some than that the their them then there these they this those to too
    under up us very was we were what when where which while who why will with would you
    your""".split()  # noqa: SIM905
)

MIN_DISTINCTIVE_WORDS = 3  # recognition errors do not produce this many words of one clip


def split_words(text: str) -> list[str]:
    text = text[:MAX_EVALUATED_CHARACTERS].casefold()
    if text.isascii() and "'" not in text:
        return text.encode().translate(_ASCII_SPACED).decode().split()
    return _WORD.findall(text)


def get_content_words(words: Sequence[str]) -> frozenset[str]:
    """Removes function words, which do not distinguish sentences."""
    return frozenset(words) - _FUNCTION_WORDS


def extract_letters(text: str) -> str:
    """The text without spaces, punctuation or case."""
    if text.isascii():
        return text.encode().translate(None, _ASCII_NOT_LETTERS).lower().decode()
    return _NOT_LETTERS.sub("", text).casefold()


def extract_last_letters(text: str) -> str:
    """Like `extract_letters`, for the last MAX_EVALUATED_CHARACTERS of `text`."""
    return extract_letters(text[-MAX_EVALUATED_CHARACTERS:])


def count_word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    return Levenshtein.distance(reference, hypothesis)


def has_similar_word(word: str, hypothesis: Sequence[str]) -> bool:
    """Tolerates a plural, a spelling variant, or a compound that is split into words."""
    if word in (joined := "".join(hypothesis)):
        return True
    # The common subsequence with all the words bounds each word's similarity, in one call.
    is_candidate = (
        LCSseq.similarity(word, joined) * (200 - MIN_WORD_SIMILARITY)
        >= len(word) * MIN_WORD_SIMILARITY
    )
    return is_candidate and any(
        fuzz.ratio(word, other) >= MIN_WORD_SIMILARITY for other in hypothesis
    )


def is_recognised(reference: Sequence[str], hypothesis: Sequence[str]) -> bool:
    content_words = get_content_words(reference)
    match_count = sum(has_similar_word(word, hypothesis) for word in content_words)
    return match_count >= MIN_RECOGNISED_RATIO * len(content_words)


def get_base_language(code: str) -> str:
    """Returns "de" for "de-DE", "DE" or the pair "de:en"."""
    return re.split("[:_-]", code, maxsplit=1)[0].lower()


def format_quoted(text: str, limit: int = 120) -> str:
    """Redacts before it truncates to `limit`, since part of a secret cannot be recognised."""
    redacted = redact_untrusted(text[: limit + MAX_EVALUATED_CHARACTERS])
    return repr(redacted if len(redacted) <= limit else redacted[: limit - 1] + "…")


@cache
def _get_distinctive_words() -> dict[str, frozenset[str]]:
    return {name: get_content_words(split_words(clip.text)) for name, clip in clips().items()}


@cache
def _index_clips_by_word() -> dict[str, str]:
    return {
        word: name
        for name, content_words in _get_distinctive_words().items()
        for word in content_words
    }


def find_unsent_clip(
    hypothesis: Iterable[str], sent_clips: Collection[str], references: Iterable[Iterable[str]]
) -> str | None:
    """Returns a clip outside `sent_clips` that has words in `hypothesis` but not `references`."""
    index = _index_clips_by_word()
    unexpected_words = {
        word for word in hypothesis if word in index and index[word] not in sent_clips
    }
    if len(unexpected_words) < 2:
        return None
    unexpected_words.difference_update(*references)
    for name, match_count in Counter(index[word] for word in unexpected_words).items():
        if match_count >= max(2, min(MIN_DISTINCTIVE_WORDS, len(_get_distinctive_words()[name]))):
            return name
    return None
