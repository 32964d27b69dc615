"""Rules about StreamControl.flush."""

from harness.audio.text_metrics import MIN_SUBSTANTIAL_WORDS, extract_letters
from harness.core.events import Closed, WaitFinished
from harness.core.rules import LATE_OUTPUT, MISSING_OUTPUT, on
from harness.translate.alignment import SPEECH_END_PAUSE_MS, AlignedSegment, Arrival, UtteranceState
from harness.translate.messages import Sentence
from harness.translate.rules.base import StreamSucceedsRule, TranslateRule
from harness.translate.state import Controlled

# Longer than one word, which a recogniser may legitimately withhold at a flush.
MIN_SUBSTANTIAL_REMAINDER_MS = 700
MIN_OBSERVATION_S = 0.5  # without a sentence, for flush.nothing-pending to record a pass
CONTROL_PAUSE_MS = 2000  # a pause this long measures the latency without a flush
TIMING_NOISE_S = 0.1
MAX_TRACKED_FLUSHES = 64


class _FlushEmitsSentenceRule(TranslateRule):
    """Evaluates each flush that `should_track` selects.

    A violation is reported when the late sentence arrives, so that it can state the latency, or
    after a further bounds.commit_s, or when the call closes.
    """

    _flushes: tuple[tuple[float, UtteranceState], ...] = ()  # not yet evaluated

    def should_track(self, utterance: UtteranceState) -> bool:
        raise NotImplementedError

    @on(Controlled)
    def on_control(self, event: Controlled) -> None:
        self._evaluate_due_flushes()
        is_flush_only = event.control.flush and not event.control.end
        if is_flush_only and event.latest and self.should_track(event.latest):
            self._flushes = (*self._flushes, (event.at, event.latest))[-MAX_TRACKED_FLUSHES:]

    @on(WaitFinished)
    def on_wait_finished(self, waited: WaitFinished) -> None:
        # A sentence is evidence only if it arrived with no further input after the flush.
        if self._flushes and waited.satisfied and self._flushes[-1][0] >= waited.since - 0.5:
            self.record_pass()
        self._evaluate_due_flushes()

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        timeout_s = self.stream.thresholds.sentence_s
        if self._flushes and arrival.at > self._flushes[0][0] + timeout_s:
            self._evaluate_due_flushes()
        for utterance in arrival.spoken if arrival.has_pending_utterance else ():
            flushed_at = utterance.followed_at
            if utterance.followed_by == "flush" and self.should_track(utterance):
                is_late = arrival.at - flushed_at > timeout_s
                # `_evaluate_due_flushes` reports an utterance that got no sentence in time.
                if (
                    is_late
                    and utterance.answered_at <= flushed_at + timeout_s
                    and _is_substantial_remainder(arrival, utterance)
                ):
                    self.fail(
                        f"sentences for all of {utterance} within {timeout_s:g} s "
                        "(bounds.sentence_s) of the flush",
                        f"{arrival.sentence} arrived {arrival.at - flushed_at:.2f} s after it",
                        symptom=LATE_OUTPUT,
                    )

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        self._evaluate_due_flushes()

    def _evaluate_due_flushes(self) -> None:
        stream = self.stream
        timeout_s = stream.thresholds.sentence_s
        while self._flushes and stream.now >= self._flushes[0][0] + timeout_s:
            flushed_at, utterance = self._flushes[0]
            elapsed_s = min(stream.now, utterance.answered_at) - flushed_at
            may_arrive = stream.closed is None and not utterance.answered
            if may_arrive and elapsed_s < timeout_s + stream.thresholds.commit_s:
                return
            self._flushes = self._flushes[1:]
            if utterance.answered and elapsed_s <= timeout_s:
                self.record_pass()
                continue
            expected = (
                f"a sentence for {utterance} within {timeout_s:g} s "
                "(bounds.sentence_s) of the flush"
            )
            if utterance.answered:
                observed = f"it arrived {elapsed_s:.2f} s after the flush"
                self.fail(expected, observed, symptom=LATE_OUTPUT)
            else:
                observed = f"no sentence had arrived {elapsed_s:.2f} s after the flush"
                self.fail(expected, observed, flushed_at + timeout_s, MISSING_OUTPUT)


def _is_substantial_remainder(arrival: Arrival, utterance: UtteranceState) -> bool:
    sentence = arrival.sentence
    overlap = min(sentence.end_ms, utterance.end_ms) - max(sentence.start_ms, utterance.start_ms)
    return overlap >= MIN_SUBSTANTIAL_REMAINDER_MS or arrival.is_substantial


def _is_at_speech_end(utterance: UtteranceState) -> bool:
    return utterance.requires_sentence and utterance.pause_after_ms >= SPEECH_END_PAUSE_MS


class BringsSentence(_FlushEmitsSentenceRule):
    """After several words and a pause of 300 ms, a flush produces the sentence within
    bounds.sentence_s, with no further input.
    """

    id = "flush.brings-sentence"
    level = "must"
    feature_name = "flush"

    def should_track(self, utterance: UtteranceState) -> bool:
        return _is_at_speech_end(utterance)


class StreamStaysOpen(StreamSucceedsRule):
    """After a flush, the stream stays open and later speech is translated."""

    id = "flush.stream-stays-open"
    level = "must"
    feature_name = "flush"
    condition = "after a flush"
    _first_flush_ms: int | None = None

    @on(Controlled)
    def on_control(self, event: Controlled) -> None:
        if self._first_flush_ms is None and event.control.flush and not event.control.end:
            self._first_flush_ms = self.stream.sent_until_ms

    def is_condition_met(self) -> bool:
        return self._first_flush_ms is not None

    def is_relevant_segment(self, segment: AlignedSegment) -> bool:
        """Once speech after a flush has had a sentence, a later loss has another cause."""
        flush_ms = None if self._has_sentence else self._first_flush_ms
        return flush_ms is not None and segment.utterances[-1].start_ms >= flush_ms


class NoRepeat(TranslateRule):
    """No sentence is sent twice."""

    id = "flush.no-repeat"
    level = "must"
    explains = ("flush.nothing-pending", "speech", "pts.no-reach-back", "pts.spans-in-order")

    @on(Arrival)
    def on_longer_repeat(self, arrival: Arrival) -> None:
        """Detect an uncleared buffer: a sentence that starts with all of the previous one."""
        before, speech = arrival.words_before, self.stream.speech
        is_longer = MIN_SUBSTANTIAL_WORDS <= len(before) < len(arrival.words)
        is_repeated = is_longer and arrival.words[: len(before)] == before
        if is_repeated and speech.is_known_speech and speech.count_occurrences(before) == 1:
            self.fail(
                "source_text that does not repeat the previous sentence",
                f"{arrival.sentence} starts with all of the previous sentence's words",
            )

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        sentence, stream = arrival.sentence, self.stream
        # Placeholder texts are identical, so only real words or the PTS can identify a repeat.
        by_words = (
            arrival.is_aligned_by_words and arrival.is_substantial and stream.speech.is_known_speech
        )
        if not arrival.spoken or not (by_words or stream.has_pts):
            return
        for earlier in arrival.spoken[0].sentences:
            if earlier is sentence or not _has_same_text(earlier, sentence):
                continue
            is_repeat_by_words = by_words and not _is_repeated_in_reference(arrival)
            if is_repeat_by_words or self._has_same_span(earlier, sentence):
                self.fail("each sentence to be sent once", f"{sentence} repeats {earlier}")
                return
        self.record_pass()

    def _has_same_span(self, first: Sentence, second: Sentence) -> bool:
        overlap_ms = min(first.end_ms, second.end_ms) - max(first.start_ms, second.start_ms)
        length_ms = max(first.end_ms - first.start_ms, second.end_ms - second.start_ms)
        # Two different sentences may both include the chunk that contains their boundary.
        return self.stream.has_pts and overlap_ms > max(length_ms / 2, self.stream.longest_chunk_ms)


def _has_same_text(first: Sentence, second: Sentence) -> bool:
    first_text, second_text = first.source or first.translation, second.source or second.translation
    return extract_letters(first_text) == extract_letters(second_text)


def _is_repeated_in_reference(arrival: Arrival) -> bool:
    return " ".join(arrival.spoken[0].words).count(" ".join(arrival.words)) > 1


class WithoutPause(_FlushEmitsSentenceRule):
    """A flush also produces a sentence if no pause precedes it, or if it follows a single word."""

    id = "flush.without-pause"
    level = "should"
    feature_name = "flush"

    def should_track(self, utterance_state: UtteranceState) -> bool:
        return utterance_state.utterance.certain and not _is_at_speech_end(utterance_state)


class NothingPending(TranslateRule):
    """A flush with no pending speech produces no sentence."""

    id = "flush.nothing-pending"
    level = "should"
    _flushed_at: float | None = None

    @on(Controlled)
    def on_control(self, event: Controlled) -> None:
        self._end_observation()
        if event.control.flush and not event.pending and self.stream.speech.is_known_speech:
            self._flushed_at = event.at

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        # A last word may arrive as its own sentence after its utterance was considered complete.
        is_remainder = arrival.spoken and not any(
            _has_same_text(earlier, arrival.sentence)
            for earlier in arrival.spoken[0].sentences[:-1]
        )
        if self._flushed_at is not None and not (is_remainder and arrival.sentence.translation):
            self.fail("no sentence after a flush with no pending speech", arrival.sentence)

    @on(UtteranceState, Closed)
    def _end_observation(self, _: object = None) -> None:
        if self._flushed_at and self.stream.now - self._flushed_at >= MIN_OBSERVATION_S:
            self.record_pass()
        self._flushed_at = None


class IsQuicker(TranslateRule):
    """With a flush, a sentence arrives within bounds.prompt_s of the speech, or sooner than it does
    after silence alone.
    """

    id = "flush.is-quicker"
    level = "should"
    max_scheduler_delay_s = 0.5
    _min_flushed_s: float | None = None
    _max_unflushed_s: float | None = None

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        utterance = segment.utterances[-1]
        if (
            not utterance.requires_sentence
            or utterance.completed_at is None
            or utterance.sent_at is None
        ):
            return
        elapsed_s = utterance.completed_at - utterance.sent_at
        if utterance.followed_by and utterance.pause_after_ms >= CONTROL_PAUSE_MS:
            self._max_unflushed_s = max(elapsed_s, self._max_unflushed_s or elapsed_s)
        elif utterance.followed_by == "flush":
            self._min_flushed_s = min(elapsed_s, self._min_flushed_s or elapsed_s)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        flushed_s, unflushed_s = self._min_flushed_s, self._max_unflushed_s
        if flushed_s is not None and unflushed_s is not None:
            max_latency_s = self.stream.thresholds.prompt_s
            self.expect(
                flushed_s <= max_latency_s or flushed_s < unflushed_s - TIMING_NOISE_S,
                f"a latency of at most {max_latency_s:g} s (bounds.prompt_s) with a flush, "
                "or lower than without one",
                f"a latency of {flushed_s:.2f} s with a flush and {unflushed_s:.2f} s without",
            )
