"""Aligns the speech and tokens that a stream sent with the text returned, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from harness.audio.text_metrics import (
    MAX_EVALUATED_CHARACTERS,
    MIN_SUBSTANTIAL_WORDS,
    format_quoted,
    has_similar_word,
    split_words,
)
from harness.mllp.messages import SpeechAnnotation, Text
from hibiki_assets.fixtures import clips

SEGMENT_WORDS = 40  # after this many reference words, the next token in a pause ends a segment
MAX_WORDS, MAX_TOKENS = 2000, 256
MAX_TRACKED_RETURNED_TOKENS = 8  # returned tokens that are still searched for, to detect duplicates


class ReferenceWord(NamedTuple):
    word: str
    start_ms: int
    end_ms: int


@dataclass(slots=True)
class InjectedToken:
    text: str
    number: int
    at_ms: int  # in the audio
    due: float
    in_pause: bool
    returned_at: float | None = None
    consolidated: bool = False
    words_before: int = 0  # its index in its segment's `recognised_words`
    word_position: int = 0  # the number of recognised words before it in the stream


@dataclass(slots=True)
class TokenReturned:
    """A token's first occurrence in hyp_var or hyp_novar."""

    token: InjectedToken
    overtaken_by: InjectedToken | None


@dataclass(slots=True)
class TokenDuplicated:
    token: InjectedToken


@dataclass(slots=True)
class TokenMissing:
    token: InjectedToken


@dataclass
class AlignedSegment:
    """A part of the stream. It is emitted when no further text is expected for it."""

    reference: list[ReferenceWord] = field(default_factory=list)
    recognised_words: list[str] = field(default_factory=list)  # consolidated, without the tokens
    tokens: list[InjectedToken] = field(default_factory=list)  # those returned
    # `reference` is complete, and `recognised_words` covers the same audio.
    is_aligned: bool = True
    is_known_speech: bool = True  # all of the speech is from the bundled clips, which are clean

    @property
    def requires_text(self) -> bool:
        return self.is_known_speech and len(self.reference) >= MIN_SUBSTANTIAL_WORDS

    @property
    def reference_words(self) -> list[str]:
        return [word.word for word in self.reference]

    def __str__(self) -> str:
        return format_quoted(" ".join(self.reference_words))


@lru_cache(1024)
def _get_timed_words(text: str, clip: str, duration_ms: int) -> list[ReferenceWord]:
    if not text or clip not in clips():
        return [ReferenceWord(word, 0, duration_ms) for word in split_words(text)]
    timed_words = [timing for timing in clips()[clip].words if timing.start_ms < duration_ms]
    return [
        ReferenceWord(word, timing.start_ms, timing.end_ms)
        for timing in timed_words
        for word in split_words(timing.text)
    ]


class Transcript:
    def __init__(self, emit: Callable[[object], None]) -> None:
        self._emit = emit
        self.segment = AlignedSegment()
        self.clips: set[str] = set()
        self.pending: dict[str, InjectedToken] = {}  # the tokens not yet returned, by their text
        self._returned: deque[InjectedToken] = deque()
        self._injected_count = 0
        self._latest_returned: InjectedToken | None = None
        self._ongoing = ""
        self.speech_end_ms = 0
        self._last_word = ""
        self.word_count_since_speech = 0  # words consolidated since the latest speech began
        self.has_last_word = False
        self.changed_at = 0.0
        self.word_count = 0  # consolidated in the whole stream

    def add_speech(self, speech: SpeechAnnotation) -> None:
        start = speech.start_ms
        timed_words = _get_timed_words(speech.text, speech.clip, speech.end_ms - start)
        self.segment.reference += [
            ReferenceWord(word, start + from_ms, start + until_ms)
            for word, from_ms, until_ms in timed_words
        ]
        self.segment.is_aligned &= bool(timed_words)
        self.segment.is_known_speech &= speech.clip in clips()
        self.clips.add(speech.clip)
        self.speech_end_ms = speech.end_ms
        self._last_word = timed_words[-1].word if timed_words else ""
        self.word_count_since_speech, self.has_last_word = 0, False
        self._limit_segment_size()

    def add_token(self, text: str, at_ms: int, due: float) -> None:
        self._injected_count += 1
        in_pause = at_ms >= self.speech_end_ms
        self.pending[text] = InjectedToken(text, self._injected_count, at_ms, due, in_pause)
        if len(self.pending) > MAX_TOKENS:
            self._emit(TokenMissing(self.pending.pop(next(iter(self.pending)))))

    def add_text(self, text: Text, now: float) -> None:
        if text.final or text.ongoing != self._ongoing:
            self.changed_at = now
        if text.final:
            self._add_final_text(text.final, now)
        if text.ongoing and (self.pending or self._returned):
            self._scan_ongoing_text(text, now)
        self._ongoing = text.ongoing

    @property
    def is_ongoing(self) -> bool:
        return bool(self._ongoing.strip())

    def finish(self) -> None:
        for token in self.pending.values():
            self._emit(TokenMissing(token))
        self._emit(self.segment)

    def _add_final_text(self, text: str, now: float) -> None:
        for before, token in self._split_at_tokens(text):
            if words := split_words(before):
                self.segment.recognised_words += words
                self.word_count += len(words)
                self.word_count_since_speech += len(words)
                last = self._last_word
                self.has_last_word |= bool(last) and has_similar_word(last, words[-3:])
            if token is not None and token.consolidated:
                self._emit(TokenDuplicated(token))
            elif token is not None:
                token.consolidated = True
                self._record_token_return(token, len(self.segment.recognised_words), now)
                self._split_segment_at(token)
        self._limit_segment_size()

    def _scan_ongoing_text(self, text: Text, now: float) -> None:
        """A token may be returned in hyp_var, and possibly never in hyp_novar."""
        count = len(self.segment.recognised_words)
        parts = list(self._split_at_tokens(text.ongoing))
        if len(parts) == 1:
            return
        if not (text.final or any(before.strip() for before, _ in parts)):
            # If the response has only a token, the previous ongoing words precede it.
            previous_parts = self._split_at_tokens(self._ongoing)
            count += sum(len(split_words(before)) for before, _ in previous_parts)
        for before, token in parts:
            count += len(split_words(before))
            if token is not None and not token.consolidated:
                self._record_token_return(token, count, now)

    def _split_at_tokens(self, text: str) -> Iterator[tuple[str, InjectedToken | None]]:
        """Yield (preceding text, token) for each token in `text`, and then (remainder, None)."""
        matches: list[tuple[int, int, InjectedToken]] = []
        for token in (*self.pending.values(), *self._returned):
            index = text.find(token.text)
            while index >= 0 and len(matches) < MAX_EVALUATED_CHARACTERS:
                matches.append((index, token.number, token))
                index = text.find(token.text, index + len(token.text))
        start = 0
        for index, _, token in sorted(matches):
            yield text[start:index], token
            start = index + len(token.text)
        yield text[start:], None

    def _record_token_return(self, token: InjectedToken, words_before: int, now: float) -> None:
        token.words_before = words_before
        token.word_position = self.word_count - len(self.segment.recognised_words) + words_before
        if token.returned_at is None:
            token.returned_at = now
            del self.pending[token.text]
            self._returned.append(token)
            self.segment.tokens.append(token)
            latest = self._latest_returned
            overtaken_by = latest if latest and latest.number > token.number else None
            self._emit(TokenReturned(token, overtaken_by))
            self._latest_returned = token
        returned = self._returned
        while len(returned) > (
            MAX_TRACKED_RETURNED_TOKENS if returned[0].consolidated else MAX_TOKENS
        ):
            returned.popleft()

    def _split_segment_at(self, token: InjectedToken) -> None:
        segment = self.segment
        if token.in_pause and len(segment.reference) >= SEGMENT_WORDS:
            count = sum(word.start_ms < token.at_ms for word in segment.reference)
            if count >= SEGMENT_WORDS:
                self.segment = AlignedSegment(
                    segment.reference[count:], [], [], segment.is_aligned, segment.is_known_speech
                )
                del segment.reference[count:]
                self._emit(segment)

    def _limit_segment_size(self) -> None:
        segment = self.segment
        size = max(len(segment.reference), len(segment.recognised_words), len(segment.tokens))
        if size > MAX_WORDS:
            segment.is_aligned = False
            self.segment = AlignedSegment(is_aligned=False, is_known_speech=segment.is_known_speech)
            self._emit(segment)
