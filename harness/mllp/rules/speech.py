"""Rules that require real recognition. Models make errors, so none depends on a single word."""

from collections import Counter

from harness.audio.text_metrics import (
    MAX_WORD_ERROR_RATE,
    MIN_DISTINCTIVE_WORDS,
    MIN_WORDS_FOR_ERROR_RATE,
    count_word_errors,
    find_unsent_clip,
    format_quoted,
    get_content_words,
    is_recognised,
)
from harness.core.rules import FailureRateRule, on
from harness.mllp.alignment import AlignedSegment
from harness.mllp.rules.base import TextRule
from harness.mllp.state import MllpCallState


class _SegmentRule(TextRule):
    def evaluate_segment(self, segment: AlignedSegment) -> None:
        raise NotImplementedError

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if segment.is_aligned and segment.requires_text and segment.recognised_words:
            self.evaluate_segment(segment)


def _format_recognised_words(segment: AlignedSegment) -> str:
    return f"hyp_novar {format_quoted(' '.join(segment.recognised_words), 300)}"


class WordsMatch(_SegmentRule, FailureRateRule[MllpCallState]):
    """The consolidated text (hyp_novar) matches the words that were spoken, for any packet size."""

    id = "speech.words-match"
    level = "must"
    tolerated_failure_rate = 0.25

    def evaluate_segment(self, segment: AlignedSegment) -> None:
        self.record_trial(
            is_recognised(segment.reference_words, segment.recognised_words),
            lambda: f"hyp_novar that matches the speech {segment}",
            lambda: _format_recognised_words(segment),
            "unusual packet sizes" if self.stream.call_info.odd_packets else "usual packet sizes",
        )


class ConsolidatedOnce(_SegmentRule):
    """Consolidated text is sent once: hyp_novar neither repeats nor corrects earlier text."""

    id = "speech.consolidated-once"
    level = "must"

    def evaluate_segment(self, segment: AlignedSegment) -> None:
        reference_counts = Counter(segment.reference_words)
        surplus = Counter(segment.recognised_words) - reference_counts
        repeated = sorted(get_content_words(list(surplus)) & reference_counts.keys())
        # A recogniser duplicates only a few words in error, even in a long segment.
        self.expect(
            len(repeated) < max(MIN_DISTINCTIVE_WORDS, len(reference_counts) // 10),
            lambda: f"each word of {segment} once in hyp_novar",
            lambda: f"{', '.join(repeated[:6])} repeated in {_format_recognised_words(segment)}",
        )


class TokenAmongWords(_SegmentRule):
    """An injected token is returned between the words that were spoken before and after it."""

    id = "speech.token-among-words"
    level = "must"

    def evaluate_segment(self, segment: AlignedSegment) -> None:
        words = segment.recognised_words
        reference_counts, recognised_counts = Counter(segment.reference_words), Counter(words)
        # Only a word that occurs once in each text has an unambiguous index.
        indexes = {word: index for index, word in enumerate(words) if recognised_counts[word] == 1}
        unique_words = get_content_words([word for word in indexes if reference_counts[word] == 1])
        anchors = [anchor for anchor in segment.reference if anchor.word in unique_words]
        edge_ms = self.stream.thresholds.edge_ms
        for token in segment.tokens:
            before = [anchor.word for anchor in anchors if anchor.end_ms <= token.at_ms - edge_ms]
            after = [anchor.word for anchor in anchors if anchor.start_ms >= token.at_ms + edge_ms]
            misordered = [word for word in before if indexes[word] >= token.words_before]
            misordered += [word for word in after if indexes[word] < token.words_before]
            if len(misordered) >= 2:
                self.fail(
                    f"the token {format_quoted(token.text)} at the position where it was sent, "
                    f"{token.at_ms} ms into the stream, in {segment}",
                    f"the token is out of order with the words {', '.join(misordered[:6])}",
                )
            elif len(before) + len(after) >= 2:
                self.record_pass()


class NoForeignWords(_SegmentRule):
    """hyp_novar does not contain the words of a clip that its stream did not send."""

    id = "speech.no-foreign-words"
    level = "must"

    def evaluate_segment(self, segment: AlignedSegment) -> None:
        clip = find_unsent_clip(
            segment.recognised_words, self.stream.transcript.clips, [segment.reference_words]
        )
        self.expect(
            clip is None,
            "text from this stream's audio only",
            lambda: (
                f"{_format_recognised_words(segment)} has the words of clip {clip}, "
                "which this stream did not send"
            ),
        )


class ErrorRate(_SegmentRule):
    """The word error rate of hyp_novar on clean speech is at most 30%."""

    id = "speech.error-rate"
    level = "should"

    def evaluate_segment(self, segment: AlignedSegment) -> None:
        if (word_count := len(segment.reference)) >= MIN_WORDS_FOR_ERROR_RATE:
            errors = count_word_errors(segment.reference_words, segment.recognised_words)
            self.expect(
                errors <= MAX_WORD_ERROR_RATE * word_count,
                lambda: f"a word error rate of at most {MAX_WORD_ERROR_RATE:.0%} for {segment}",
                lambda: (
                    f"{errors / word_count:.0%} ({errors} errors in {word_count} words) "
                    f"in {_format_recognised_words(segment)}"
                ),
            )
