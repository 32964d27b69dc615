"""Base classes that several MLLP-TTP rule groups share."""

from typing import ClassVar

from harness.core.events import Closed
from harness.core.rules import Rule, on
from harness.mllp.messages import LIMITED_ROLES, Expectation
from harness.mllp.state import MllpCallState


class CallOutcomeRule(Rule[MllpCallState]):
    """Evaluates a closed call, unless the client cancelled it or it was rejected for capacity."""

    def evaluate_call(self, call: MllpCallState) -> None:
        raise NotImplementedError

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if closed.by != "client" and not self.stream.is_rejected_for_capacity:
            self.evaluate_call(self.stream)


class PreconditionRule(CallOutcomeRule):
    """Applies only to calls whose scenario has established the precondition `expectation`."""

    expectation: ClassVar[Expectation]

    @property
    def is_applicable(self) -> bool:
        return self.stream.call_info.expect == self.expectation


class TextRule(Rule[MllpCallState]):
    """Applies only to Transcribe calls that conform to the specification and were accepted."""

    @property
    def is_applicable(self) -> bool:
        call, call_info = self.stream, self.stream.call_info
        return (
            call_info.rpc == "transcribe"
            and call_info.credential == "valid"
            and not call_info.expect
            and call_info.account not in LIMITED_ROLES
            and not call.anomaly
            and not call.is_closed_with("PERMISSION_DENIED")
            and not call.is_closed_with("RESOURCE_EXHAUSTED")
            and not call.is_rejected_for_capacity
        )
