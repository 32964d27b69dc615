"""Rules about a sentence's span, src_pts_start_ms to src_pts_end_ms.

They apply only to streams that send PTS.
"""

from itertools import pairwise

from harness.audio.text_metrics import get_content_words, split_words
from harness.core.rules import on
from harness.translate.alignment import AlignedSegment, Arrival, UtteranceState
from harness.translate.messages import Sentence
from harness.translate.rules.base import (
    MISALIGNMENT_EFFECTS,
    TranslateRule,
    describe_missing_sentence,
)

LONG_PAUSE_MS = 2000
MIN_RESOLUTION_MS = 100  # the specification's chunk size; no recogniser is more precise
CLIP_MARGIN_MS = 30  # the maximum error in a clip's annotated start and end
_EDGE_RULES = (
    *("pts.edges-near-speech", "pts.edges-exact"),
    *("pts.end-follows-speech", "pts.spans-in-order"),
)
_SPAN_EFFECTS = (*_EDGE_RULES, *MISALIGNMENT_EFFECTS)


class _PtsRule(TranslateRule):
    @property
    def is_applicable(self) -> bool:
        return self.stream.has_pts and super().is_applicable

    @property
    def tolerance_ms(self) -> int:
        """bounds.edge_ms plus one chunk, because a server may round to chunk boundaries."""
        return self.stream.thresholds.edge_ms + self.stream.longest_chunk_ms


def _format_span(arrival: Arrival) -> str:
    return f"src_pts {arrival.sentence.start_ms}-{arrival.sentence.end_ms} ms"


class StartNotAfterEnd(_PtsRule):
    """A sentence's src_pts_start_ms is not greater than its src_pts_end_ms."""

    id = "pts.start-not-after-end"
    level = "must"
    explains = ("pts.overlaps-speech", "pts.no-reach-back", *_SPAN_EFFECTS)

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        is_ordered = arrival.sentence.start_ms <= arrival.sentence.end_ms
        self.expect(is_ordered, "src_pts_start_ms <= src_pts_end_ms", arrival.sentence)


class FollowsClientClock(_PtsRule):
    """src_pts_start_ms and src_pts_end_ms lie within the PTS range that the client had sent when
    the sentence arrived.

    This holds for any PTS origin, and neither value may lie in a gap in the client's PTS.
    """

    id = "pts.follows-client-clock"
    level = "must"
    explains = ("pts.overlaps-speech", "pts.no-reach-back", *_SPAN_EFFECTS)

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        stream = self.stream
        tolerance_ms = stream.thresholds.rounding_ms
        for pts in (arrival.sentence.start_ms, arrival.sentence.end_ms):
            if not stream.sent_from_ms - tolerance_ms <= pts <= stream.sent_until_ms + tolerance_ms:
                self._report_violation(arrival, "")
                return
            for start_ms, end_ms in stream.gaps:
                if start_ms + tolerance_ms < pts < end_ms - tolerance_ms:
                    self._report_violation(arrival, f", outside the gap at {start_ms}-{end_ms} ms")
                    return
        self.record_pass()

    def _report_violation(self, arrival: Arrival, gap_clause: str) -> None:
        sent_range = f"{self.stream.sent_from_ms}-{self.stream.sent_until_ms} ms"
        self.fail(
            f"src_pts within the PTS range sent so far ({sent_range}){gap_clause}",
            _format_span(arrival),
        )


class OverlapsSpeech(_PtsRule):
    """A sentence's src_pts range overlaps the speech that the sentence translates."""

    id = "pts.overlaps-speech"
    level = "must"
    explains = ("pts.no-reach-back", *_SPAN_EFFECTS)
    # A sentence whose span names speech that already had one, and the later speech that had none.
    _stale: tuple[Sentence, UtteranceState] | None = None

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        if any(utterance in arrival.overlapped for utterance in arrival.spoken):
            self.record_pass()
            if not (arrival.is_aligned_by_words or self._stale):
                self._record_stale_span(arrival)
        elif (
            arrival.is_aligned_by_words
            and arrival.is_substantial
            and self.stream.speech.is_known_speech
        ):
            self.fail(f"a src_pts range that overlaps {arrival.spoken[0]}", arrival.sentence)

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        # Without source text, a misplaced span may be a hallucination on silence. It is a violation
        # only if the segment ends with no sentence that overlaps the speech.
        first = segment.utterances[0]
        if (
            first.requires_sentence
            and first.sentences
            and first.span is None
            and not first.is_aligned_by_words
        ):
            self.fail(f"a src_pts range that overlaps {first}", first.sentences[0])
        elif self._stale and first.requires_sentence and not (first.sentences or first.after_end):
            # A stale span alone may be a repeat, and missing spans alone may be lost sentences.
            sentence, pending = self._stale
            if first.start_ms >= pending.start_ms:
                self.fail(
                    f"a src_pts range that overlaps {pending}, the speech that awaited a sentence",
                    f"{sentence} has the range of earlier speech, which already had a sentence; "
                    f"no range overlaps {first}",
                )

    def _record_stale_span(self, arrival: Arrival) -> None:
        sentence, answered = arrival.sentence, arrival.spoken[-1]
        if len(answered.sentences) < 2:
            return
        # A shorter span may be the remainder of the utterance, or its late last word.
        min_ratio = 0.9 if arrival.has_pending_utterance else 0.5
        if sentence.end_ms - sentence.start_ms < min_ratio * (answered.end_ms - answered.start_ms):
            return
        for pending in self.stream.speech.get_pending():
            if pending.start_ms >= answered.end_ms and pending.sent_at is not None:
                self._stale = sentence, pending
                return


class NoReachBack(_PtsRule):
    """A sentence's src_pts range does not cover speech that was already delivered before a flush or
    a pause of 2 s or more.
    """

    id = "pts.no-reach-back"
    level = "must"
    explains = _EDGE_RULES
    # The end of the latest delivered speech that a flush or a long pause followed.
    _delivered_until_ms: int | None = None

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        if not (arrival.has_pending_utterance and self.is_applicable):
            return
        newest = arrival.spoken[-1]
        for earlier, later in pairwise(self.stream.speech.recent):
            if earlier is newest:
                break
            has_boundary = earlier.followed_by or (later.pause_before_ms or 0) >= LONG_PAUSE_MS
            is_delivered = earlier.completed_at is not None and earlier.completed_at < arrival.at
            is_delivered = is_delivered and not self._was_only_overrun(earlier, arrival)
            if has_boundary and is_delivered and earlier.utterance.certain:
                self._delivered_until_ms = earlier.end_ms
        # The tolerance allows for a late last word, and for rounding to chunk boundaries.
        if (until_ms := self._delivered_until_ms) is not None and newest.start_ms >= until_ms:
            min_start_ms = until_ms - self.tolerance_ms
            self.expect(
                arrival.sentence.start_ms >= min_start_ms,
                lambda: (
                    f"src_pts_start_ms >= {min_start_ms}, because the speech up to {until_ms} ms "
                    "was already delivered"
                ),
                arrival.sentence,
            )

    def _was_only_overrun(self, utterance: UtteranceState, arrival: Arrival) -> bool:
        """Whether an earlier utterance's span covered `spoken`, but `arrival` is its sentence.

        The earlier span's end is then at fault, which pts.end-follows-speech reports.
        """
        if not utterance.shares_sentence or len(utterance.sentences) != 2:
            return False
        first, second = utterance.sentences
        if second is not arrival.sentence or second.start_ms <= first.start_ms + self.tolerance_ms:
            return False
        return not arrival.words or not utterance.content <= set(split_words(first.source or ""))


class _EdgeRule(_PtsRule):
    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if describe_missing_sentence(self.stream, segment):
            return  # audio.speech-gets-sentence reports it
        first, last = segment.utterances[0], segment.utterances[-1]
        if (
            first.span
            and last.span
            and first.requires_sentence
            and last.requires_sentence
            and not last.after_end
            and not last.utterance.is_altered
        ):
            late, early = first.span[0] - first.start_ms, last.end_ms - last.span[1]
            limit, error = self.get_limit_and_error(segment, late, early)
            self.expect(
                error <= limit,
                lambda: (
                    f"src_pts within {limit} ms of the start and end of the speech "
                    f"({first.start_ms}-{last.end_ms} ms)"
                ),
                lambda: f"src_pts {first.span[0]}-{last.span[1]} ms for the speech {segment}",
            )

    def get_limit_and_error(
        self, segment: AlignedSegment, late_ms: int, early_ms: int
    ) -> tuple[int, int]:
        raise NotImplementedError


class EdgesNearSpeech(_EdgeRule):
    """The src_pts ranges of an utterance's sentences reach its start and end, to within
    bounds.edge_ms plus one chunk. They may include the surrounding silence.
    """

    id = "pts.edges-near-speech"
    level = "should"
    explains = ("pts.edges-exact",)

    def get_limit_and_error(
        self, segment: AlignedSegment, late_ms: int, early_ms: int
    ) -> tuple[int, int]:
        return self.tolerance_ms, max(late_ms, early_ms)


class EndFollowsSpeech(_PtsRule):
    """src_pts_end_ms is the end of the sentence's own speech, not of the latest audio received.

    A span may include silence, or cover several utterances. It is wrong if it extends into later
    speech that the sentence does not translate. Without source text, this is detected when the span
    ends at the send position, and crosses a flush or covers speech that the next span also covers.
    """

    id = "pts.end-follows-speech"
    level = "should"
    _previous: Sentence | None = None  # set only if its span ended at the send position

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        if not self.is_applicable:
            return
        stream, sentence = self.stream, arrival.sentence
        previous, self._previous = self._previous, None
        if previous is not None and self._has_shared_speech(previous, sentence):
            self._report_violation(
                previous, f"speech that the next sentence ({_format_span(arrival)}) covers"
            )
        later = None
        if arrival.is_aligned_by_words:
            later = self._find_untranscribed_speech(arrival)
        elif abs(stream.sent_until_ms - sentence.end_ms) <= self.tolerance_ms:
            self._previous = sentence
            later = self._find_speech_after_flush(sentence)
        if later is not None:
            self._previous = None
            self._report_violation(sentence, f"the later speech {later}")
        elif arrival.overlapped:
            self.record_pass()

    def _find_covered_speech(self, start_ms: int, end_ms: int) -> list[UtteranceState]:
        """Return the utterances that overlap the interval by more than `tolerance_ms`."""
        tolerance_ms = self.tolerance_ms
        return [
            utterance_state
            for utterance_state in self.stream.speech.recent
            if utterance_state.utterance.certain
            and min(end_ms, utterance_state.end_ms) - max(start_ms, utterance_state.start_ms)
            > tolerance_ms
        ]

    def _find_untranscribed_speech(self, arrival: Arrival) -> UtteranceState | None:
        sentence = arrival.sentence
        covered = self._find_covered_speech(sentence.start_ms, sentence.end_ms)
        if len(covered) < 2:
            return None
        *earlier, last = covered
        ends_earlier = any(arrival.words[-1] in utterance.content for utterance in earlier)
        is_missing = last.content and last.content.isdisjoint(get_content_words(arrival.words))
        return last if ends_earlier and is_missing else None

    def _find_speech_after_flush(self, sentence: Sentence) -> UtteranceState | None:
        covered = self._find_covered_speech(sentence.start_ms, sentence.end_ms)
        if not any(utterance.followed_by == "flush" for utterance in covered[:-1]):
            return None
        # A span that reaches the end of that speech may be one sentence for several utterances.
        return covered[-1] if covered[-1].end_ms - sentence.end_ms > self.tolerance_ms else None

    def _has_shared_speech(self, previous: Sentence, sentence: Sentence) -> bool:
        # A span that starts no later than the previous one is a repeat, or reaches back.
        starts_later = sentence.start_ms > previous.start_ms + self.tolerance_ms
        return starts_later and bool(self._find_covered_speech(sentence.start_ms, previous.end_ms))

    def _report_violation(self, sentence: Sentence, speech: str) -> None:
        self.fail(
            "src_pts_end_ms at the end of the sentence's own speech, or in the silence after it",
            f"{sentence} extends into {speech}",
        )


class SpansInOrder(_PtsRule):
    """src_pts_start_ms does not decrease from one sentence to the next."""

    id = "pts.spans-in-order"
    level = "should"
    _last_start_ms: int | None = None

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        start, last = arrival.sentence.start_ms, self._last_start_ms
        if last is not None:
            self.expect(
                start >= last,
                lambda: f"src_pts_start_ms >= {last}, the value in the previous sentence",
                arrival.sentence,
            )
        self._last_start_ms = start


class EdgesExact(_EdgeRule):
    """src_pts_start_ms and src_pts_end_ms match the start and end of the speech to within one
    chunk.

    Where one utterance follows another with no pause, the speech has no edge. Only
    pts.edges-near-speech applies there.
    """

    id = "pts.edges-exact"
    level = "ours"

    def get_limit_and_error(
        self, segment: AlignedSegment, late_ms: int, early_ms: int
    ) -> tuple[int, int]:
        limit = max(self.stream.longest_chunk_ms, MIN_RESOLUTION_MS) + CLIP_MARGIN_MS
        following = self.stream.speech.recent[:1]
        start_error_ms = 0 if segment.utterances[0].pause_before_ms == 0 else abs(late_ms)
        end_error_ms = 0 if following and following[0].pause_before_ms == 0 else abs(early_ms)
        return limit, max(start_error_ms, end_error_ms)
