"""Rules about Transcribe that do not depend on which words were recognised."""

from typing import ClassVar

from harness.core.events import Closed, WaitFinished
from harness.core.rules import (
    MISSING_OUTPUT,
    UNEXPECTED_CLOSE,
    AggregateViolation,
    Counts,
    Rule,
    on,
)
from harness.mllp.alignment import AlignedSegment
from harness.mllp.messages import Audio, Text
from harness.mllp.rules.base import CallOutcomeRule, TextRule
from harness.mllp.script_builder import EOS
from harness.mllp.state import InputAnomaly, MllpCallState

MIN_SEGMENTS_FOR_VERDICT = 3


class _StreamSucceedsRule(TextRule):
    odd_packets: ClassVar[bool]

    @property
    def is_applicable(self) -> bool:
        return self.stream.call_info.odd_packets == self.odd_packets and super().is_applicable

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if segment.requires_text:
            self.expect(
                segment.recognised_words,
                lambda: f"text in hyp_novar for the speech {segment}",
                "no hyp_novar was received for that speech",
                MISSING_OUTPUT,
            )

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        call = self.stream
        is_premature = closed.by != "client" and not call.half_closed
        has_failed = closed.by in ("server", "connection") and not closed.ok
        if call.error or is_premature or has_failed:
            self.fail(
                "no error, and the call to stay open until the client half-closes",
                call.outcome,
                symptom=f"{UNEXPECTED_CLOSE}:{closed.code}",
            )


class SpeechGetsText(_StreamSucceedsRule):
    """A valid Transcribe call completes without error, and its speech gets text in hyp_novar."""

    id = "transcribe.speech-gets-text"
    level = "must"
    odd_packets = False


class AnyPacketSize(_StreamSucceedsRule):
    """Audio packets of any size are accepted, even if they end inside a sample."""

    id = "transcribe.any-packet-size"
    level = "must"
    feature_name = "odd packets"
    odd_packets = True


class _StatusCodeRule(CallOutcomeRule):
    anomaly: ClassVar[InputAnomaly]
    code: ClassVar[str]

    def evaluate_call(self, call: MllpCallState) -> None:
        is_denied = call.is_closed_with("PERMISSION_DENIED")
        if call.anomaly == self.anomaly and call.call_info.credential == "valid" and not is_denied:
            has_code = call.error and call.error.code == self.code
            self.expect(has_code, f"a response with the code {self.code}", call.outcome)


class UnknownSystem(_StatusCodeRule):
    """A system_id that GetTranscribeSystemsInfo does not list gets ERR_UNKNOWN_SYSTEM."""

    id = "transcribe.unknown-system"
    level = "must"
    anomaly = "unknown-system"
    code = "ERR_UNKNOWN_SYSTEM"


class WrongFormat(_StatusCodeRule):
    """Audio or a token before system_id, a second system_id, or an incomplete sample at the end of
    the stream gets ERR_WRONG_FORMAT.
    """

    id = "transcribe.wrong-format"
    level = "ours"
    anomaly = "wrong-format"
    code = "ERR_WRONG_FORMAT"


class ErrorHasDetails(Rule[MllpCallState]):
    """A Transcribe response whose status code is not OK has non-empty details."""

    id = "transcribe.error-has-details"
    level = "must"

    @on(Text)
    def on_text(self, text: Text) -> None:
        if text.code != "OK":
            self.expect(
                text.details.strip(), f"non-empty details with {text.code}", "details is empty"
            )


class OngoingText(TextRule):
    """Recognised text appears in hyp_var before it is consolidated, at least once in the run."""

    id = "transcribe.ongoing-text"
    level = "should"
    _has_seen_hyp_var = False

    @on(Text)
    def on_text(self, text: Text) -> None:
        if text.ongoing:
            self._has_seen_hyp_var = True

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if segment.requires_text and segment.recognised_words:
            self.record_pass()
            self.count("with hyp_var" if self._has_seen_hyp_var else "without hyp_var")

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        return "with hyp_var" in counts

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        segment_count = counts.get("without hyp_var", 0)
        if "with hyp_var" in counts or segment_count < MIN_SEGMENTS_FOR_VERDICT:
            return None
        return AggregateViolation(
            "non-empty hyp_var in at least one response",
            f"hyp_var was empty throughout all {segment_count:.0f} speech segments",
        )


class HalfCloseEnds(TextRule):
    """After the client half-closes a Transcribe call, the server ends it."""

    id = "transcribe.half-close-ends"
    level = "should"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if self.stream.half_closed and closed.by != "client":
            self.expect(closed.by != "harness", "a status after the client's half-close", closed)


class SegmentsEnd(TextRule):
    """A Transcribe call with recognised speech gets at least one response with eos set."""

    id = "transcribe.segments-end"
    level = "ours"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        call = self.stream
        if call.is_fully_awaited and call.transcript.word_count_since_speech:
            self.expect(call.segments, "a response with eos set", "no response had eos set")


class EmptyPacketEndsSegment(TextRule):
    """An empty audio packet ends the segment: eos follows with no further audio."""

    id = "transcribe.empty-packet-ends-segment"
    level = "ours"
    _is_last_packet_empty = False

    @on(Audio)
    def on_audio(self, audio: Audio) -> None:
        self._is_last_packet_empty = not audio.size

    @on(WaitFinished)
    def on_wait_finished(self, waited: WaitFinished) -> None:
        if self._is_last_packet_empty and waited.reason == EOS:
            self.expect(waited.satisfied, "a response with eos after an empty packet", waited)
