"""Locates the speech that a sentence corresponds to, so that its latency can be measured.

Words are compared with the transcript of what was sent. Where the server's PTS are the only
evidence, they are cross-checked against the flushes, the send position and the end latency.
Positions are milliseconds on the client's clock.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Literal

from rapidfuzz.distance import Levenshtein

from harness.audio.text_metrics import get_content_words, has_similar_word, split_words
from harness.translate.alignment import MIN_OVERLAP_MS, Arrival, UtteranceState
from harness.translate.state import TranslateStreamState
from hibiki_assets.fixtures import clips

# A span that ends less than this before the end of an utterance omits no word.
MIN_WORD_MS = 200
# The round trip allowed between the server's latest audio and the client's send position.
ROUND_TRIP_MS = 200
END_LATENCY_TOLERANCE_MS = 250

CROSSES_FLUSH = "the span includes speech on both sides of a flush"
FOLLOWS_SEND_POSITION = "src_pts_end_ms is the latest audio sent, inside a later utterance"
OVERLAPS_PREVIOUS = "the span includes speech that the previous span included"
CONTRADICTS_END_LATENCY = (
    "src_pts_end_ms is the latest audio sent, but sentences kept arriving for longer after end"
)
OUTSIDE_SPEECH = "the span includes no speech that was sent"


@dataclass(slots=True)
class StreamClock:
    """Converts a position to milliseconds since the call opened."""

    origin_ms: int
    chunk_ms: int
    replayed_ms: int  # captured before the call opened, and counted from its opening

    def get_chunk_end_ms(self, position_ms: int) -> int:
        """The end of the chunk that holds the sample just before `position_ms`."""
        return position_ms + (self.origin_ms - position_ms) % self.chunk_ms

    def get_capture_ms(self, position_ms: int) -> int:
        return max(position_ms - self.origin_ms - self.replayed_ms, 0)

    def get_send_ms(self, position_ms: int) -> int:
        return self.get_capture_ms(self.get_chunk_end_ms(position_ms))


@dataclass(slots=True)
class SentenceLocation:
    method: Literal["words", "pts"]
    utterances: list[UtteranceState]  # empty if the sentence matches no annotated speech
    end_ms: int = 0
    is_complete: bool = False  # it reaches the end of its last utterance
    # Inside its span, but possibly not in its text: neither measured nor missed.
    excluded: tuple[UtteranceState, ...] = ()
    conflict: str = ""  # the cross-check that its PTS failed


class SentenceLocator:
    """Locates the sentences of one stream."""

    __slots__ = ("_clock", "_previous_span", "_stream", "_suspect_count", "_suspect_total_ms")

    def __init__(self, stream: TranslateStreamState, clock: StreamClock) -> None:
        self._stream = stream
        self._clock = clock
        self._previous_span = (0, 0)
        # The count and the total latency of the sentences whose span ends at the send position.
        self._suspect_count = 0
        self._suspect_total_ms = 0.0

    def locate_sentence(
        self,
        arrival: Arrival,
        pending: Mapping[UtteranceState, int],
        is_known_speech: Callable[[UtteranceState], bool],
    ) -> SentenceLocation:
        """`pending` maps each incomplete utterance to the position that sentences have reached."""
        if not arrival.is_aligned_by_words:
            return self._locate_by_pts(arrival, pending, is_known_speech)
        utterances = _select_by_words(arrival, pending)
        if not utterances:
            return SentenceLocation("words", [])
        last = utterances[-1]
        if _has_last_word(arrival, utterances):
            return SentenceLocation("words", utterances, last.end_ms, is_complete=True)
        end_ms = _find_last_word_end_ms(arrival, last, pending.get(last, last.start_ms))
        if end_ms is not None and end_ms <= self._stream.sent_until_ms:
            return self._make_location("words", utterances, end_ms)
        span_end_ms = max(arrival.sentence.start_ms, arrival.sentence.end_ms)
        end_ms = span_end_ms if last in arrival.overlapped else last.end_ms
        location = self._make_location("pts", utterances, end_ms)
        if self._is_at_send_position(arrival, span_end_ms):
            self._record_suspect(arrival, location)
        return location

    def count_contradicted_sentences(self, end_to_last_sentence_ms: float) -> int:
        """The time from end to the last sentence shows the server's delay without any PTS."""
        if not self._suspect_count:
            return 0
        limit_ms = self._suspect_total_ms / self._suspect_count + END_LATENCY_TOLERANCE_MS
        return self._suspect_count if end_to_last_sentence_ms > limit_ms else 0

    def _locate_by_pts(
        self,
        arrival: Arrival,
        pending: Container[UtteranceState],
        is_known_speech: Callable[[UtteranceState], bool],
    ) -> SentenceLocation:
        stream = self._stream
        start_ms, end_ms = sorted((arrival.sentence.start_ms, arrival.sentence.end_ms))
        at_send_position = self._is_at_send_position(arrival, end_ms)
        utterances = self._remove_chunk_rounding(list(arrival.overlapped), start_ms, end_ms)
        previous_span, self._previous_span = self._previous_span, (start_ms, end_ms)
        if not utterances:
            # Otherwise it is a quiet word that the VAD missed, or speech that has timed out.
            is_conflict = at_send_position or end_ms < stream.sent_from_ms
            return SentenceLocation("pts", [], conflict=OUTSIDE_SPEECH if is_conflict else "")

        *earlier, last = utterances
        conflict, excluded = "", []
        for index, utterance in enumerate(earlier):
            if utterance not in pending:
                continue
            is_flushed = utterance.followed_by == "flush"
            if at_send_position and end_ms < last.end_ms - MIN_WORD_MS:
                conflict = FOLLOWS_SEND_POSITION
            elif is_flushed and is_known_speech(utterance):
                conflict = CROSSES_FLUSH
            elif is_flushed:
                excluded.append(utterance)  # such as music in the pause before the speech
            if conflict:
                # The earliest utterance gives the highest latency, so that PTS cannot lower it.
                excluded += [later for later in utterances[index + 1 :] if later.end_ms <= end_ms]
                del utterances[index + 1 :]
                break
        if not conflict and self._overlaps_previous(previous_span, start_ms, end_ms, utterances):
            conflict = OVERLAPS_PREVIOUS
        included = [utterance for utterance in utterances if utterance not in excluded]
        location = self._make_location("pts", included, end_ms)
        location.excluded, location.conflict = tuple(excluded), conflict
        if at_send_position and not conflict:
            self._record_suspect(arrival, location)
        return location

    def _make_location(
        self, method: Literal["words", "pts"], utterances: list[UtteranceState], end_ms: int
    ) -> SentenceLocation:
        last, stream = utterances[-1], self._stream
        remainder_ms = last.end_ms - end_ms
        end_ms = min(last.end_ms if remainder_ms < MIN_WORD_MS else end_ms, stream.sent_until_ms)
        tolerance_ms = min(stream.thresholds.edge_ms, (last.end_ms - last.start_ms) // 2)
        return SentenceLocation(method, utterances, end_ms, remainder_ms <= tolerance_ms)

    def _remove_chunk_rounding(
        self, utterances: list[UtteranceState], start_ms: int, end_ms: int
    ) -> list[UtteranceState]:
        """A span on chunk edges may include up to one chunk of the adjacent utterances."""
        clock = self._clock
        if (
            len(utterances) > 1
            and clock.get_chunk_end_ms(end_ms) - end_ms <= 1
            and end_ms - clock.chunk_ms <= utterances[-1].start_ms
            and end_ms < utterances[-1].end_ms
        ):
            del utterances[-1]
        if (
            len(utterances) > 1
            and clock.get_chunk_end_ms(start_ms) == start_ms
            and utterances[0].start_ms < start_ms
            and utterances[0].end_ms <= start_ms + clock.chunk_ms
        ):
            del utterances[0]
        return utterances

    def _is_at_send_position(self, arrival: Arrival, end_ms: int) -> bool:
        """Whether no audio after `end_ms` had certainly reached the server."""
        stream = self._stream
        end_ms += stream.thresholds.rounding_ms
        if end_ms >= stream.sent_until_ms:
            return True
        next_send_ms = self._clock.get_send_ms(end_ms + 1)
        return next_send_ms > (arrival.at - stream.opened_at) * 1000 - ROUND_TRIP_MS

    def _overlaps_previous(
        self,
        previous_span: tuple[int, int],
        start_ms: int,
        end_ms: int,
        utterances: list[UtteranceState],
    ) -> bool:
        """Sentences that were split from one buffer may share their start or their end."""
        previous_start_ms, previous_end_ms = previous_span
        if not (previous_start_ms < start_ms < previous_end_ms < end_ms):
            return False
        shared_ms = sum(
            max(min(utterance.end_ms, previous_end_ms) - max(utterance.start_ms, start_ms), 0)
            for utterance in utterances
        )
        return shared_ms > self._clock.chunk_ms + MIN_OVERLAP_MS

    def _record_suspect(self, arrival: Arrival, location: SentenceLocation) -> None:
        if self._stream.end is None:
            since_open_ms = (arrival.at - self._stream.opened_at) * 1000
            self._suspect_count += 1
            self._suspect_total_ms += since_open_ms - self._clock.get_capture_ms(location.end_ms)


def _select_by_words(
    arrival: Arrival, pending: Mapping[UtteranceState, int]
) -> list[UtteranceState]:
    """Remove the utterances at either edge of the span whose words are not in the sentence."""
    utterances = list(arrival.spoken)
    if len(utterances) == 1 and utterances[0] in arrival.overlapped:
        return utterances
    recognised = get_content_words(arrival.words)
    while len(utterances) > 1 and utterances[-1].content:
        unmatched = recognised.difference(*(earlier.content for earlier in utterances[:-1]))
        if unmatched & utterances[-1].content:
            break
        del utterances[-1]
    while len(utterances) > 1 and len((first := utterances[0]).content) > 1:
        if recognised & first.content or pending.get(first, first.end_ms) > first.start_ms:
            break
        del utterances[0]
    last = utterances[-1]
    # A word or two outside the span matches an earlier, lost utterance only by chance.
    is_fragment = not arrival.is_substantial and 2 * len(arrival.words) < len(last.words)
    return [] if is_fragment and last not in arrival.overlapped else utterances


def _has_last_word(arrival: Arrival, utterances: list[UtteranceState]) -> bool:
    last = utterances[-1]
    if last.sent_at is None or not last.words:
        return False
    return has_similar_word(last.words[-1], arrival.words[-2:]) or (
        len(utterances) == 1 and len(arrival.words) >= len(last.words)
    )


def _find_last_word_end_ms(arrival: Arrival, last: UtteranceState, from_ms: int) -> int | None:
    """Return the end position of the sentence's last word, if `last` has word timings."""
    if not last.words or (clip := clips().get(last.utterance.clip)) is None:
        return None
    offset_ms = last.start_ms - clip.words[0].start_ms
    timed_words = [
        (word, timing.end_ms + offset_ms)
        for timing in clip.words
        if timing.end_ms + offset_ms > from_ms
        for word in split_words(timing.text)
    ]
    recognised = arrival.words[-len(timed_words) :]
    reference = [word for word, _ in timed_words]
    word_count = min(
        range(1, len(reference) + 1),
        key=lambda count: (
            Levenshtein.distance(reference[:count], recognised[-count:])
            - Levenshtein.similarity(reference[:count], recognised[-count:])
        ),
        default=0,
    )
    is_match = word_count and not set(recognised).isdisjoint(reference[:word_count])
    return timed_words[word_count - 1][1] if is_match else None
