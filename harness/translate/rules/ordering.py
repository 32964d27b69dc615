"""Rules about the order of a call's messages."""

from harness.core.events import Closed
from harness.core.rules import on
from harness.translate.rules.base import RejectionRule, TranslateRule


class AudioBeforeConfig(RejectionRule):
    """Audio sent before config, in `audio_chunk` or `audio`, ends the call with
    FAILED_PRECONDITION.
    """

    id = "ordering.audio-before-config"
    level = "must"
    anomalies = ("audio-before-config",)
    code = "FAILED_PRECONDITION"


class EmptySessionCloses(TranslateRule):
    """A call that sends config and then end, with no audio, closes with OK."""

    id = "ordering.no-audio-closes-ok"
    level = "must"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if self.stream.end and self.stream.timestamp_mode is None and closed.by != "client":
            self.expect(closed.ok, "status OK after config and end with no audio", closed)


class _RejectedCallRule(TranslateRule):
    anomalies = ("audio-before-config",)

    @property
    def is_applicable(self) -> bool:
        closed = self.stream.closed
        return (
            super().is_applicable and closed is not None and closed.by == "server" and not closed.ok
        )


class RefusalIsSilent(_RejectedCallRule):
    """A call that is rejected for audio before config gets no response before the error status."""

    id = "ordering.refusal-is-silent"
    level = "should"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        response_count = self.stream.response_count
        self.expect(
            not response_count,
            "no response before the error status",
            f"responses received: {response_count}",
        )


class RefusalHasMessage(_RejectedCallRule):
    """The error status for audio before config has a non-empty message."""

    id = "ordering.refusal-has-message"
    level = "should"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        self.expect(
            closed.details.strip(),
            "a status message that gives the cause",
            f"status {closed.code} with an empty message",
        )


class ControlBeforeConfig(RejectionRule):
    """A StreamControl sent before config ends the call with FAILED_PRECONDITION."""

    id = "ordering.control-before-config"
    level = "ours"
    anomalies = ("control-before-config",)
    code = "FAILED_PRECONDITION"


class SecondConfig(RejectionRule):
    """A second config on the same call ends it with FAILED_PRECONDITION."""

    id = "ordering.second-config"
    level = "ours"
    anomalies = ("second-config",)
    code = "FAILED_PRECONDITION"
