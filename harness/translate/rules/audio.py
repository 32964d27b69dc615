"""Rules about the audio that a server must accept, and the sentences that it must send."""

from harness.audio.text_metrics import format_quoted
from harness.core.events import Closed
from harness.core.rules import LATE_OUTPUT, MISSING_OUTPUT, AggregateViolation, Counts, on
from harness.translate.alignment import (
    AlignedSegment,
    Arrival,
)
from harness.translate.messages import NonSpeechAudio
from harness.translate.rules.base import (
    FeatureAcceptedRule,
    RejectionRule,
    StreamSucceedsRule,
    TranslateRule,
    describe_missing_sentence,
    get_close_symptom,
)

STATUS_CHARACTERS = 40
MAX_COUNTED_STATUSES = 32  # per stream; bounds memory if every translation_status is unique


class PacedChunks(TranslateRule):
    """Audio chunks of 20 ms to 1 s, sent in real time, are accepted. Their size may vary."""

    id = "audio.paced-chunks"
    level = "must"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if stream.config is None or stream.features:
            return
        # flush.stream-stays-open reports a call that closes after a flush.
        if stream.is_closed_unexpectedly and stream.flushed_at is None:
            chunks = f"with audio chunks of up to {stream.longest_chunk_ms} ms"
            condition = chunks if stream.timestamp_mode else "after a valid config"
            self.fail(
                f"the call to stay open {condition}",
                stream.describe_close(),
                symptom=get_close_symptom(closed),
            )
        elif stream.timestamp_mode and stream.end is not None:
            self.record_pass()


class LegacyField(FeatureAcceptedRule):
    """Audio sent in the deprecated `audio` field is translated."""

    id = "audio.legacy-field"
    level = "must"
    feature_name = "legacy field"
    feature = "legacy"
    condition = "with audio in the deprecated `audio` field"


class ZeroPts(FeatureAcceptedRule):
    """Audio chunks whose pts_start_ms and pts_end_ms are both 0 are accepted."""

    id = "audio.zero-pts"
    level = "must"
    feature_name = "zero PTS"
    feature = "zero"
    condition = "with pts_start_ms and pts_end_ms both 0"


class LastSamplePts(FeatureAcceptedRule):
    """A chunk's pts_end_ms may be the time of its last sample or of the sample after it."""

    id = "audio.last-sample-pts"
    level = "must"
    feature_name = "last-sample PTS"
    feature = "last"
    condition = "with pts_end_ms set to the time of the chunk's last sample"


class SpeechGetsSentence(TranslateRule):
    """Each utterance of several words gets a TranslatedSentence before the call ends.

    If the speech rules are skipped, only PTS show which speech a sentence translates. Speech that
    lies in no sentence's span, for longer than twice bounds.edge_ms, then has no sentence.
    Without PTS, a sentence may cover any audio that was sent before it arrived.
    """

    id = "audio.speech-gets-sentence"
    level = "must"

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if omission := describe_missing_sentence(self.stream, segment):
            self.fail(f"a sentence for the speech {segment}", omission, symptom=MISSING_OUTPUT)
        elif segment.sentences:
            self.record_pass()


class TranslationNotEmpty(TranslateRule):
    """translated_text is empty only if translation_status reports a failure, and at least one
    translation succeeds.

    An unknown translation_status counts as a failure if it never accompanies text.
    """

    id = "audio.translation-not-empty"
    level = "must"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        sentence = arrival.sentence
        is_empty = not sentence.translation.strip()
        expected = "non-empty translated_text, or a translation_status that reports a failure"
        if sentence.tier != "failed" and is_empty and (sentence.tier or not sentence.status):
            self.fail(expected, sentence)
            return
        self.record_pass()
        self.count("failed" if sentence.failed else "translated")
        if sentence.tier is None and len(self.counts or ()) < MAX_COUNTED_STATUSES:
            self.count(f"{'empty' if is_empty else 'text'}:{sentence.status[:STATUS_CHARACTERS]}")
        if sentence.failed:
            self.record_suspected_violation(expected, sentence)

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        if counts.get("failed") and not counts.get("translated"):
            return AggregateViolation(
                "at least one successful translation",
                f"every translation failed ({counts['failed']:.0f} in total)",
            )
        for key, empty_count in sorted(counts.items()):
            kind, _, status = key.partition(":")
            if kind == "empty" and f"text:{status}" in counts:
                return AggregateViolation(
                    "a translation_status that distinguishes failures from successes",
                    f"{format_quoted(status)} accompanied both non-empty and empty "
                    f"translated_text ({empty_count:.0f} empty)",
                )
        return None


class UnusualChunkSizes(StreamSucceedsRule):
    """Audio chunks shorter than 20 ms or longer than 1 s are accepted."""

    id = "audio.odd-chunks"
    level = "should"
    feature_name = "odd chunks"
    anomalies = ("odd-chunks",)
    unusual_only = True
    condition = "with audio chunks shorter than 20 ms or longer than 1 s"


class CommitsSteadily(TranslateRule):
    """While audio continues, an utterance gets a sentence within bounds.commit_s of its end,
    without a flush.
    """

    id = "audio.commits-steadily"
    level = "should"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        timeout_s = self.stream.thresholds.commit_s
        for utterance in arrival.spoken[:1]:
            if (
                arrival.has_pending_utterance
                and utterance.sent_at is not None
                and not utterance.followed_by
            ):
                latency_s = arrival.at - utterance.sent_at
                self.expect(
                    latency_s <= timeout_s,
                    f"a sentence within {timeout_s:g} s (bounds.commit_s) of the end of the speech",
                    f"the sentence for {utterance} arrived after {latency_s:.1f} s",
                    LATE_OUTPUT,
                )


class NoSpeechNoSentence(TranslateRule):
    """Silence, a tone and low-level noise produce no sentence."""

    id = "audio.no-speech-no-sentence"
    level = "should"
    _has_tone = False

    @property
    def is_applicable(self) -> bool:
        # A mock recogniser detects speech by energy, so it cannot distinguish a tone from speech.
        return super().is_applicable and (self.stream.settings.speech or not self._has_tone)

    @on(NonSpeechAudio)
    def on_non_speech_audio(self, audio: NonSpeechAudio) -> None:
        self._has_tone |= audio.kind == "tone"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        speech = self.stream.speech
        # Without PTS, an unaligned sentence may be the end of earlier speech.
        can_align = speech.latest is None or (self.stream.has_pts and not arrival.may_be_evicted)
        if speech.is_known_speech and can_align and not arrival.spoken:
            self.fail("no sentence for audio that contains no speech", arrival.sentence)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if stream.is_closed_after_end and stream.timestamp_mode and stream.speech.latest is None:
            self.record_pass()


class BadAudioDoesNotHang(TranslateRule):
    """A call that sends invalid audio (an incomplete sample, NaN or infinity) still ends with a
    status from the server.
    """

    id = "audio.bad-audio-does-not-hang"
    level = "should"
    anomalies = ("bad-audio",)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if closed.by != "client":
            self.expect(
                closed.by == "server", "a status from the server after invalid audio", closed
            )


class BadAudioIsIsolated(StreamSucceedsRule):
    """Invalid audio on one stream does not affect another stream."""

    id = "audio.bad-audio-spares-others"
    level = "should"
    feature_name = "invalid audio on a peer"
    anomalies = ("beside-bad-audio",)
    unusual_only = True
    condition = "while another stream sends invalid audio"


class BadAudioRefused(RejectionRule):
    """Invalid audio (an incomplete sample, NaN or infinity) ends the call with INVALID_ARGUMENT."""

    id = "audio.bad-audio-refused"
    level = "ours"
    anomalies = ("bad-audio",)
    code = "INVALID_ARGUMENT"
