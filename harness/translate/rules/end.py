"""Rules about StreamControl.end."""

from typing import Literal

from harness.core.events import Closed, WaitFinished
from harness.core.rules import LATE_CLOSE, MISSING_OUTPUT, AggregateViolation, Counts, on
from harness.translate.alignment import SPEECH_END_PAUSE_MS, Arrival, UtteranceState
from harness.translate.rules.base import TranslateRule, get_close_symptom
from harness.translate.state import Controlled, TranslateStreamState

MAX_REACTION_S = 0.7  # a sentence this soon after a control may have been caused by it
MIN_DELAY_SPREAD_S = 1.0  # one fixed timer cannot explain two delays that differ by this much
MAX_HALF_CLOSE_REACTION_S = 0.25
BACKLOG_HINT = "if the server has a backlog, run fewer streams at once (--jobs)"

# Why a call closed after bounds.close_s, which is when the client half-closes. "ambiguous" is
# "backlog" if the server closes other calls without a half-close, and otherwise "half-close".
_LateCloseCause = Literal["half-close", "backlog", "ambiguous"]


def _find_pending_at_end(stream: TranslateStreamState) -> list[UtteranceState] | None:
    """Return the utterances pending at end that never got a sentence.

    Return None if the server cannot have had any speech pending.
    """
    if (end := stream.end) is None:
        return None
    required = [utterance for utterance in end.pending if utterance.requires_sentence]
    if not required and end.latest and end.latest.pause_after_ms <= SPEECH_END_PAUSE_MS + 100:
        return []
    return [utterance for utterance in required if not utterance.answered] if required else None


def _classify_late_close(stream: TranslateStreamState, closed: Closed) -> _LateCloseCause | None:
    """Return None unless the server closed the call after a half-close that followed a timeout."""
    end, half_closed_at = stream.end, stream.half_closed_at
    if end is None or half_closed_at is None or closed.by != "server":
        return None
    timeout_s = stream.settings.thresholds.close_s
    if half_closed_at - end.at < timeout_s:
        return None
    reaction_s = closed.at - half_closed_at
    if reaction_s > stream.thresholds.refusal_s:
        return "backlog"
    # A server that only waits for the half-close is idle before it.
    was_busy = stream.last_sentence_before_half_close_at > end.at + timeout_s / 2
    return "half-close" if reaction_s <= MAX_HALF_CLOSE_REACTION_S and not was_busy else "ambiguous"


def _describe_close(stream: TranslateStreamState, closed: Closed) -> str:
    assert stream.end is not None
    text = f"{closed} {closed.at - stream.end.at:.2f} s after end"
    if stream.half_closed_at is not None and _classify_late_close(stream, closed):
        text += f", and {closed.at - stream.half_closed_at:.2f} s after the client half-closed"
    return text


def _get_symptom(stream: TranslateStreamState, closed: Closed) -> str:
    is_late = stream.is_closed_after_end or closed.by == "harness"
    return LATE_CLOSE if is_late else get_close_symptom(closed)


class _CloseAfterEndRule(TranslateRule):
    """Counts the calls that decide the cause of an ambiguous late close."""

    def count_close(self, closed: Closed) -> _LateCloseCause | None:
        stream = self.stream
        if stream.is_closed_after_end and stream.half_closed_at is None and stream.sentences:
            self.count("without-half-close")
        if cause := _classify_late_close(stream, closed):
            self.count(cause)
        return cause


class EmitsPending(TranslateRule):
    """Speech that is pending at end gets its sentence before the call closes."""

    id = "end.emits-pending"
    level = "must"
    feature_name = "end"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if (
            self.stream.is_closed_after_end
            and (unanswered := _find_pending_at_end(self.stream)) is not None
        ):
            self.expect(
                not unanswered,
                "a sentence for all pending speech before the call closes",
                lambda: f"no sentence for {unanswered[0]}",
                MISSING_OUTPUT,
            )

    @property
    def may_be_feature_specific(self) -> bool:
        """Speech that a flush or an answered utterance followed was lost before end."""
        arrival = self.stream.speech.last_arrival
        return not any(
            lost.followed_by == "flush"
            or (arrival and any(answered.start_ms > lost.start_ms for answered in arrival.spoken))
            for lost in _find_pending_at_end(self.stream) or ()
        )


class ClosesOk(_CloseAfterEndRule):
    """After end, the server closes the call with OK within bounds.close_s.

    If the client sent audio after end, the server may close with an error instead.
    """

    id = "end.closes-ok"
    level = "must"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if stream.end is None or closed.by == "client":
            return
        timeout_s, cause = stream.thresholds.close_s, self.count_close(closed)
        is_in_time = closed.at - stream.end.at <= timeout_s or cause == "half-close"
        if stream.is_closed_after_end and is_in_time:
            self.record_pass()
            return
        expected = f"status OK within {timeout_s:g} s (bounds.close_s) of end"
        observed, symptom = _describe_close(stream, closed), _get_symptom(stream, closed)
        if symptom == LATE_CLOSE:
            observed += f"; {BACKLOG_HINT}"
        if stream.is_closed_after_end and cause == "ambiguous":
            self.record_pass()
            self.count("late")
            self.record_suspected_violation(expected, observed, symptom)
        else:
            self.fail(expected, observed, symptom=symptom)

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        if not (counts.get("late") and counts.get("without-half-close")):
            return None
        return AggregateViolation(
            "status OK within bounds.close_s of end",
            f"calls that closed later: {counts['late']:.0f}. Other calls closed without a "
            f"half-close, so the server does not wait for one; {BACKLOG_HINT}",
        )


class NeedsNoHalfClose(_CloseAfterEndRule):
    """After end, the server closes the call without waiting for the client to half-close."""

    id = "end.needs-no-half-close"
    level = "must"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if (cause := self.count_close(closed)) in ("half-close", "ambiguous"):
            record = self.fail if cause == "half-close" else self.record_suspected_violation
            record(
                f"a status within {stream.thresholds.close_s:g} s (bounds.close_s) of end, "
                "with no half-close",
                _describe_close(stream, closed),
                symptom=LATE_CLOSE,
            )
        elif stream.is_closed_after_end and stream.half_closed_at is None:
            self.record_pass()

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        if not counts.get("ambiguous") or counts.get("without-half-close"):
            return None
        return AggregateViolation(
            "a status within bounds.close_s of end, with no half-close",
            f"no call closed before the client half-closed; {BACKLOG_HINT}",
        )


class WithFlush(TranslateRule):
    """A StreamControl that sets both flush and end produces the pending sentences and closes the
    call with OK.
    """

    id = "end.with-flush"
    level = "must"
    feature_name = "flush with end"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if stream.end is not None and stream.end.control.flush and closed.by != "client":
            unanswered = _find_pending_at_end(stream)
            timeout_s, elapsed_s = stream.thresholds.close_s, closed.at - stream.end.at
            omission = f"no sentence for {unanswered[0]}; " if unanswered else ""
            self.expect(
                stream.is_closed_after_end and elapsed_s <= timeout_s and not unanswered,
                f"the pending sentences, then status OK within {timeout_s:g} s (bounds.close_s)",
                f"{omission}{_describe_close(stream, closed)}",
                MISSING_OUTPUT if closed.ok and unanswered else _get_symptom(stream, closed),
            )


class IgnoresLaterAudio(TranslateRule):
    """Audio sent after end produces no sentence."""

    id = "end.ignores-later-audio"
    level = "must"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        utterances = arrival.overlapped or (arrival.spoken if arrival.is_aligned_by_words else ())
        if any(utterance.after_end for utterance in utterances):
            self.fail(
                f"no sentence for audio sent after end (at {self.stream.end_ms} ms)",
                arrival.sentence,
            )

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if self.stream.audio_after_end and closed.by == "server":
            self.record_pass()


class EmptyControl(TranslateRule):
    """A StreamControl that sets neither flush nor end has no effect.

    A server may commit on its own timer. An empty control therefore counts as a flush only if a
    sentence immediately followed it twice, with speech pending for clearly different durations.
    """

    id = "end.empty-control"
    level = "must"
    feature_name = "empty control"
    max_scheduler_delay_s = 0.3
    _sent_at: float | None = None  # time of the latest control, if it was empty
    _pending_s: float | None = None  # how long speech had been pending at that time
    _reaction_range_s: tuple[float, ...] = ()  # min and max `_pending_s` that a sentence followed

    @on(Controlled)
    def on_control(self, event: Controlled) -> None:
        if self._sent_at is not None:
            self.record_pass()
        self._sent_at = self._pending_s = None
        if not (event.control.flush or event.control.end):
            self._sent_at = event.at
            if event.pending and event.pending[-1].sent_at is not None:
                self._pending_s = event.at - event.pending[-1].sent_at

    @on(UtteranceState, WaitFinished)
    def on_other_input(self, _: object) -> None:
        self._pending_s = None

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        if (
            self._sent_at is None
            or self._pending_s is None
            or arrival.at > self._sent_at + MAX_REACTION_S
        ):
            return
        delays_s = (*self._reaction_range_s, self._pending_s)
        self._reaction_range_s, self._pending_s = (min(delays_s), max(delays_s)), None
        if max(delays_s) - min(delays_s) >= MIN_DELAY_SPREAD_S:
            self.fail(
                "no sentence in response to a StreamControl with neither flush nor end",
                f"a sentence followed it within {MAX_REACTION_S:g} s twice, with speech pending "
                f"for {min(delays_s):.1f} s and for {max(delays_s):.1f} s",
            )

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if self._sent_at is not None and self.stream.is_closed_unexpectedly:
            self.fail(
                "the call to stay open after an empty StreamControl",
                self.stream.describe_close(),
                symptom=get_close_symptom(closed),
            )
