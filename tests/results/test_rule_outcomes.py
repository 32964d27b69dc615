"""Rule outcomes from totals that have no scenarios, as in a load test."""

import msgspec
import pytest

from harness.core.evaluation import EvaluationTotals, RuleTotals
from harness.protocol.registry import load_protocol
from harness.results.common import SkipCause
from harness.results.rule_outcomes import KnownFailure, OutcomePolicy, build_rule_results

MUST, OPTIONAL, OURS = "end.closes-ok", "live.text-only-grows", "pts.edges-exact"


def build_outcomes(policy, **options):
    totals = EvaluationTotals({MUST: RuleTotals(evidence=2, violations=1)})
    results = build_rule_results(load_protocol("translate").rules, totals, policy, **options)
    return {result.id: result.outcome for result in results}


@pytest.mark.parametrize(("scenario", "outcome"), [(None, "known-failure"), ("zero-pts", "fail")])
def test_only_a_known_failure_with_no_scenario_applies(scenario, outcome):
    entry = KnownFailure(rule=MUST, scenario=scenario, reason="ticket 7")
    assert build_outcomes(OutcomePolicy(known_failures=(entry,)))[MUST] == outcome


@pytest.mark.parametrize(
    ("has_complete_stream", "outcome"), [(True, "not-applicable"), (False, "not-exercised")]
)
def test_a_feature_is_absent_only_if_a_stream_completed(has_complete_stream, outcome):
    outcomes = build_outcomes(OutcomePolicy(), has_complete_stream=has_complete_stream)
    assert (outcomes[OPTIONAL], outcomes[OURS]) == (outcome, "not-applicable")


@pytest.mark.parametrize("text", ["--only", "left out by --only"])
def test_a_skip_cause_is_decoded_from_either_stored_form(text):
    policy = msgspec.convert({"skipped_rules": {MUST: text}}, OutcomePolicy)
    assert policy.skipped_rules[MUST] is SkipCause.ONLY
