"""Tracks the utterances that a stream has sent, and aligns each sentence with them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from harness.audio.text_metrics import (
    MIN_SUBSTANTIAL_WORDS,
    extract_last_letters,
    extract_letters,
    format_quoted,
    get_content_words,
    has_similar_word,
    split_words,
)
from harness.core.settings import Thresholds
from harness.translate.messages import Sentence, Utterance

SPEECH_END_PAUSE_MS = 300  # the silence after which a typical VAD detects the end of speech
MIN_OVERLAP_MS = 300  # a smaller overlap of a span and an utterance may be due to chunk rounding
# A recogniser may place a last word this long after the speech, in a span of at most this length.
MAX_LAST_WORD_OFFSET_MS, MAX_LAST_WORD_SPAN_MS = 200, 1000
MAX_RECENT_UTTERANCES = 256
MAX_SENTENCES_PER_UTTERANCE = 32


@lru_cache(1024)
def _tokenize(text: str) -> tuple[list[str], frozenset[str], str]:
    all_words = split_words(text)
    return all_words, get_content_words(all_words), extract_letters("".join(all_words))


class UtteranceState:
    """An utterance and the sentences aligned with it."""

    def __init__(self, utterance: Utterance, pause_before_ms: int | None) -> None:
        self.utterance = utterance
        self.start_ms, self.end_ms = utterance.start_ms, utterance.end_ms
        self.words, self.content, self.letters = _tokenize(utterance.text)
        self.pause_before_ms = pause_before_ms  # None for a stream's first utterance
        # Whether a missing sentence violates a must-rule.
        self.requires_sentence = utterance.certain and len(self.words) >= MIN_SUBSTANTIAL_WORDS
        self.sent_at: float | None = None  # when its last chunk was due
        self.after_end = False
        # The flush or end sent before the next utterance, its time, and the silence before it.
        self.followed_by: str | None = None
        self.followed_at = 0.0
        self.pause_after_ms = 0
        self.sentences: list[Sentence] = []
        self.shares_sentence = False  # with the previous utterance
        self.span: tuple[int, int] | None = None  # of all sentences whose PTS overlap it
        self.is_aligned_by_words = False
        self.answered_at = math.inf  # when its first sentence arrived
        self.sent_at_last_sentence_ms = 0  # how much audio had been sent when its last one did
        self.completed_at: float | None = None  # when a sentence reached its end

    @property
    def answered(self) -> bool:
        return bool(self.sentences)

    def __str__(self) -> str:
        return f"{format_quoted(self.utterance.text, 60)} ({self.start_ms}-{self.end_ms} ms)"


@dataclass(slots=True)
class Arrival:
    """A received sentence. `spoken` holds the utterances aligned with it, if any."""

    at: float
    sentence: Sentence
    words: list[str]  # of its source text; empty if the speech rules are skipped
    source_letters: str | None  # the end of its source text, if it has one
    words_before: Sequence[str] = ()  # of the previous sentence, unless its speech is evicted
    spoken: Sequence[UtteranceState] = ()
    overlapped: Sequence[UtteranceState] = ()  # the utterances that its PTS overlap
    is_aligned_by_words: bool = False  # its words match those of `spoken`
    has_pending_utterance: bool = False  # an utterance in `spoken` had no complete sentence before
    may_be_evicted: bool = False  # its span is in speech that was evicted without a sentence

    @property
    def is_substantial(self) -> bool:
        return len(self.words) >= MIN_SUBSTANTIAL_WORDS


class AlignedSegment:
    """Utterances that share sentences. It is emitted when no further sentence is expected."""

    __slots__ = (
        "is_known_speech",
        "recognised_words",
        "reference_words",
        "sentences",
        "translation",
        "utterances",
    )

    def __init__(self, utterances: list[UtteranceState]) -> None:
        self.utterances = utterances
        self.reference_words = [word for state in utterances for word in state.words]
        self.is_known_speech = all(s.utterance.certain and s.words for s in utterances)
        self.sentences = list({id(s): s for state in utterances for s in state.sentences}.values())
        # None if no sentence arrived, or the target's sentences have no source text.
        self.recognised_words: list[str] | None = None
        if self.sentences and self.sentences[0].source is not None:
            self.recognised_words = [
                word for s in self.sentences for word in split_words(s.source or "")
            ]
        self.translation = ""  # stays empty if any sentence failed
        if not any(sentence.failed for sentence in self.sentences):
            self.translation = " ".join([sentence.translation for sentence in self.sentences])

    def __str__(self) -> str:
        return format_quoted(" ".join(state.utterance.text for state in self.utterances))


class SpeechAligner:
    """Stores only recent utterances, so that memory is bounded for a stream of any length."""

    def __init__(self, thresholds: Thresholds, are_words_reliable: bool) -> None:
        self._thresholds = thresholds
        self._are_words_reliable = are_words_reliable
        self.recent: list[UtteranceState] = []
        self.latest: UtteranceState | None = None
        self._evicted_span_ms: tuple[int, int] | None = None
        self.is_known_speech = True  # all of the stream's speech is known
        self.clips: set[str] = set()
        self.total_ms = 0
        self.last_arrival: Arrival | None = None

    def add_utterance(self, utterance: Utterance) -> UtteranceState:
        pause_ms = utterance.start_ms - self.latest.end_ms if self.latest else None
        self.latest = UtteranceState(utterance, pause_ms)
        self.recent.append(self.latest)
        self.is_known_speech &= utterance.certain
        self.clips.add(utterance.clip)
        self.total_ms += utterance.end_ms - utterance.start_ms - utterance.gap_ms
        return self.latest

    def get_pending(self) -> list[UtteranceState]:
        return [s for s in self.recent if s.completed_at is None and not s.after_end]

    def count_occurrences(self, phrase: Sequence[str]) -> int:
        """Count the occurrences of `phrase` in the recent utterances."""
        text = "".join(f" {word} " for utterance in self.recent for word in utterance.words)
        return text.count("".join(f" {word} " for word in phrase))

    def align_sentence(
        self, at: float, sentence: Sentence, sent_until_ms: int, has_pts: bool
    ) -> Arrival:
        """Align by words if they are reliable and match, otherwise by PTS, otherwise by order."""
        words = split_words(sentence.source) if self._are_words_reliable and sentence.source else []
        previous = self.last_arrival
        source_letters = None if sentence.source is None else extract_last_letters(sentence.source)
        arrival = self.last_arrival = Arrival(at, sentence, words, source_letters)
        if previous is not None and previous.spoken and previous.spoken[0] in self.recent:
            arrival.words_before = previous.words
        started = [utterance for utterance in self.recent if utterance.start_ms < sent_until_ms]
        if has_pts:
            arrival.overlapped = _find_overlapped(started, sentence)
            if not arrival.overlapped and self._is_evicted(sentence):
                arrival.may_be_evicted = True
                return arrival
        content = get_content_words(words)
        if content and _compute_word_overlap(content, arrival.overlapped) >= 0.5:
            arrival.spoken, arrival.is_aligned_by_words = arrival.overlapped, True
        elif matches := _match_by_words(content, started):
            arrival.spoken, arrival.is_aligned_by_words = matches, True
        elif arrival.overlapped:
            arrival.spoken = arrival.overlapped
        elif has_pts and (preceding := _match_last_word(arrival, started)):
            arrival.spoken = [preceding]
        else:
            incomplete = [utterance for utterance in started if utterance.completed_at is None]
            # Later speech that is mostly unsent needs a sentence of its own in any case.
            later = [u for u in incomplete[1:] if u.start_ms + u.end_ms <= 2 * sent_until_ms]
            arrival.spoken = incomplete[:1] if has_pts else incomplete[:1] + later
        self._record_arrival(arrival, sent_until_ms)
        return arrival

    def finalise_segments(self, now: float | None) -> Iterator[AlignedSegment]:
        """Evict and yield the segments that have timed out at `now`, or all if `now` is None."""
        timeout_s = self._thresholds.commit_s + self._thresholds.sentence_s
        while self.recent:
            group = [self.recent[0]]
            while len(group) < len(self.recent) and self.recent[len(group)].shares_sentence:
                group.append(self.recent[len(group)])
            last = group[-1]
            if now is not None and len(self.recent) <= MAX_RECENT_UTTERANCES:
                age_s = 0 if last.sent_at is None else now - last.sent_at
                if age_s < (timeout_s if last.completed_at is not None else 4 * timeout_s):
                    return
            del self.recent[: len(group)]
            if last.completed_at is None:
                start_ms = self._evicted_span_ms[0] if self._evicted_span_ms else group[0].start_ms
                self._evicted_span_ms = start_ms, last.end_ms
            yield AlignedSegment(group)

    def _is_evicted(self, sentence: Sentence) -> bool:
        """Whether `sentence` overlaps speech that was evicted without a complete sentence."""
        span = self._evicted_span_ms
        return span is not None and sentence.start_ms < span[1] and sentence.end_ms > span[0]

    def _record_arrival(self, arrival: Arrival, sent_until_ms: int) -> None:
        sentence = arrival.sentence
        start, end = sorted((sentence.start_ms, sentence.end_ms))
        for index, utterance in enumerate(arrival.spoken):
            utterance.answered_at = min(utterance.answered_at, arrival.at)
            utterance.sent_at_last_sentence_ms = sent_until_ms
            utterance.is_aligned_by_words |= arrival.is_aligned_by_words
            utterance.shares_sentence |= index > 0
            if len(utterance.sentences) < MAX_SENTENCES_PER_UTTERANCE:
                utterance.sentences.append(sentence)
            if utterance in arrival.overlapped:
                span = utterance.span or (start, end)
                utterance.span = min(span[0], start), max(span[1], end)
            if utterance.completed_at is None:
                arrival.has_pending_utterance = True
                if self._is_utterance_covered(arrival, utterance, end):
                    utterance.completed_at = arrival.at

    def _is_utterance_covered(
        self, arrival: Arrival, utterance: UtteranceState, end_ms: int
    ) -> bool:
        if utterance in arrival.overlapped:
            tolerance_ms = min(
                self._thresholds.edge_ms, (utterance.end_ms - utterance.start_ms) // 2
            )
            if end_ms >= utterance.end_ms - tolerance_ms:
                return True
        elif not arrival.is_aligned_by_words:
            return utterance.sent_at is not None
        if utterance.sent_at is None or not (arrival.words and utterance.words):
            return False
        has_all_words = len(arrival.words) >= len(utterance.words)
        return has_all_words or has_similar_word(utterance.words[-1], arrival.words[-2:])


def _find_overlapped(started: Sequence[UtteranceState], sentence: Sentence) -> list[UtteranceState]:
    start, end = sorted((sentence.start_ms, sentence.end_ms))
    intersecting = [s for s in started if start < s.end_ms and s.start_ms <= end]
    significant = [
        utterance
        for utterance in intersecting
        if min(end, utterance.end_ms) - max(start, utterance.start_ms)
        >= min(MIN_OVERLAP_MS, (end - start) / 2, (utterance.end_ms - utterance.start_ms) / 2)
    ]
    return significant or intersecting


def _match_last_word(arrival: Arrival, started: Sequence[UtteranceState]) -> UtteranceState | None:
    """Return the utterance whose last word `arrival` is, if its span starts just after it."""
    sentence = arrival.sentence
    if arrival.is_substantial or sentence.end_ms - sentence.start_ms > MAX_LAST_WORD_SPAN_MS:
        return None
    for utterance in started:
        if utterance.span and 0 <= sentence.start_ms - utterance.end_ms <= MAX_LAST_WORD_OFFSET_MS:
            can_compare = arrival.words and utterance.words
            if not can_compare or has_similar_word(utterance.words[-1], arrival.words):
                return utterance
    return None


def _compute_word_overlap(content: frozenset[str], utterances: Sequence[UtteranceState]) -> float:
    return len(content & frozenset().union(*(s.content for s in utterances))) / len(content)


def _match_by_words(
    content: frozenset[str], started: Sequence[UtteranceState]
) -> list[UtteranceState]:
    """Among utterances with the same words, prefer the first that has no sentence yet."""
    matches: list[UtteranceState] = []
    unmatched = content
    for utterance in sorted(started, key=lambda s: (s.answered, s.completed_at is not None)):
        shared = unmatched & utterance.content
        # One word suffices if it is the whole utterance, or may be an incomplete one's remainder.
        may_be_remainder = len(content) == 1 and utterance.completed_at is None
        if len(shared) >= 2 or (shared and (len(utterance.content) == 1 or may_be_remainder)):
            matches.append(utterance)
            unmatched -= shared
    matches.sort(key=lambda utterance: utterance.start_ms)
    return matches if len(unmatched) * 2 <= len(content) else []
