"""Rules about quotas and stream limits. Each requires an account with that limit."""

from typing import ClassVar

from harness.mllp.rules.base import PreconditionRule
from harness.mllp.state import MllpCallState

ADMITTED_MS = 300  # a stream that is rejected on opening sends less audio than this


class _ResourceExhaustedRule(PreconditionRule):
    account: ClassVar[str]  # the account's declared limit, as a phrase for the Expected text

    def evaluate_call(self, call: MllpCallState) -> None:
        expected = f"status RESOURCE_EXHAUSTED for an account {self.account}"
        self.expect(call.is_closed_with("RESOURCE_EXHAUSTED"), expected, call.outcome)


class QuotaExhaustedMidStream(_ResourceExhaustedRule):
    """A Transcribe call during which the user's quota runs out ends with RESOURCE_EXHAUSTED."""

    id = "quota.runs-out"
    level = "should"
    expectation = "quota-runs-out"
    account = "with at most 5 s of quota left"

    def evaluate_call(self, call: MllpCallState) -> None:
        if call.sent_ms >= ADMITTED_MS:
            super().evaluate_call(call)


class QuotaAlreadyExhausted(_ResourceExhaustedRule):
    """A Transcribe call by a user with no quota left ends with RESOURCE_EXHAUSTED."""

    id = "quota.none-left"
    level = "should"
    expectation = "no-quota"
    account = "with no quota left"


class Simultaneous(_ResourceExhaustedRule):
    """A Transcribe call over the user's simultaneous stream limit ends with RESOURCE_EXHAUSTED."""

    id = "quota.simultaneous"
    level = "should"
    expectation = "too-many-at-once"
    account = "limited to one stream at a time"

    def evaluate_call(self, call: MllpCallState) -> None:
        if not call.has_peer_closed:
            super().evaluate_call(call)


class Daily(_ResourceExhaustedRule):
    """A Transcribe call over the user's daily limit of streams ends with RESOURCE_EXHAUSTED."""

    id = "quota.daily"
    level = "should"
    expectation = "too-many-today"
    account = "that had at most two streams left today"
