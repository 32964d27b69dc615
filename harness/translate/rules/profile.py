"""Rules about language-pair profiles, observed through hedge_delay_s at the translator mock."""

from typing import ClassVar

from harness.core.rules import AggregateViolation, Counts
from harness.translate.messages import HedgeCallLog, ProfileState
from harness.translate.rules.hedge import HedgeAnalysis, HedgeRule


class _ProfileDelayRule(HedgeRule):
    """Requires that the secondary tier is called at the expected delay in at least one test."""

    state: ClassVar[ProfileState]

    def is_relevant_log(self, call_log: HedgeCallLog) -> bool:
        return call_log.profile == self.state

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        expected_s, other_s = analysis.call_log.changed_delay_s, analysis.call_log.delay_s
        if self.state == "beside":
            expected_s, other_s = other_s, expected_s
        if (delay_s := analysis.get_call_delay("secondary")) is None:
            return
        self.record_pass()
        if abs(delay_s - expected_s) < abs(delay_s - other_s):
            self.count("matched")
        else:
            self.count("mismatched")
            self.record_suspected_violation(
                f"the secondary tier to be called {expected_s:g} s after the primary",
                f"it was called after {delay_s:.3f} s, which is closer to {other_s:g} s",
            )

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        if "mismatched" in counts and "matched" not in counts:
            expected, other = "updated", "original"
            if cls.state == "beside":
                expected, other = other, expected
            return AggregateViolation(
                f"the stream to use the {expected} hedge_delay_s",
                f"the secondary tier's delay was closer to the {other} value in every hedge test",
            )
        return None


class AppliesToNextStream(_ProfileDelayRule):
    """An update to a language pair's profile applies to the next stream of that pair."""

    id = "profile.applies-to-next-stream"
    level = "ours"
    state = "changed"


class ThatPairAlone(_ProfileDelayRule):
    """An update to a language pair's profile does not affect other pairs."""

    id = "profile.that-pair-alone"
    level = "ours"
    state = "beside"


class SurvivesRestart(_ProfileDelayRule):
    """An update to a language pair's profile persists across a server restart."""

    id = "profile.survives-restart"
    level = "ours"
    state = "restarted"
