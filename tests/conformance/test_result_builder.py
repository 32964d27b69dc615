"""Builds rule outcomes, scenario outcomes and the verdict from stream evaluations."""

import pytest

from harness.conformance.manifest import CompletedStream, RunManifest, ScenarioRecord
from harness.conformance.result_builder import build_check_result
from harness.core.evaluation import StreamEvaluation
from harness.core.events import Opened
from harness.core.rules import StreamViolation
from harness.core.settings import Thresholds
from harness.protocol.registry import load_protocol
from harness.results.common import SkipCause, TargetInfo, format_summary
from harness.results.rule_outcomes import KnownFailure

MUST, OTHER_MUST = "end.closes-ok", "end.emits-pending"
SHOULD, OURS, OPTIONAL = "pts.spans-in-order", "pts.edges-exact", "live.text-only-grows"


def make_record(name, *exercises, state="played", reason=""):
    return ScenarioRecord(name=name, exercises=exercises, state=state, reason=reason)


def make_stream(scenario_name, passed=(), violated=()):
    evaluation = StreamEvaluation(
        evidence=dict.fromkeys([*passed, *violated], 1),
        violations=dict.fromkeys(violated, 1),
        examples=[StreamViolation(rule, 1.0, "this", "that") for rule in violated],
    )
    return CompletedStream(
        scenario_name, "main", f"{scenario_name}.jsonl", "id", [Opened(0, "/m")], evaluation
    )


def build_result(scenarios, streams, **settings):
    manifest = RunManifest(
        protocol="translate",
        suite="quick",
        target=TargetInfo(name="target"),
        bounds=Thresholds(),
        started_at="",
        versions={},
        scenarios=scenarios,
        **settings,
    )
    result = build_check_result(load_protocol("translate"), manifest, streams)
    return result, {rule.id: rule.outcome for rule in result.rules}


@pytest.mark.parametrize(
    ("rule", "settings", "outcome", "verdict"),
    [
        (OTHER_MUST, {}, "fail", "fail"),
        (SHOULD, {}, "warn", "pass"),
        (SHOULD, {"strict": True}, "fail", "fail"),
        (OURS, {}, "not-applicable", "pass"),
        (OURS, {"strict": True}, "not-applicable", "pass"),
        (OURS, {"ours": True}, "fail", "fail"),
        (OTHER_MUST, {"skipped_rules": {OTHER_MUST: SkipCause.SKIP}}, "skipped", "pass"),
    ],
)
def test_the_outcome_of_a_violation_depends_on_level_and_options(rule, settings, outcome, verdict):
    result, rules = build_result(
        [make_record("a", MUST)], [make_stream("a", [MUST], [rule])], **settings
    )
    assert (rules[rule], result.verdict) == (outcome, verdict)


@pytest.mark.parametrize(
    ("rule", "record", "outcome", "verdict"),
    [
        (OTHER_MUST, {}, "not-exercised", "none"),
        (OTHER_MUST, {"state": "unfinished"}, "not-exercised", "none"),
        (OTHER_MUST, {"state": "not-applicable", "reason": "give X"}, "not-applicable", "pass"),
        (OTHER_MUST, {"state": "skipped", "reason": "excluded"}, "skipped", "pass"),
        (SHOULD, {}, "not-exercised", "pass"),
        (OPTIONAL, {}, "not-applicable", "pass"),
        (OPTIONAL, {"state": "unfinished"}, "not-exercised", "none"),
    ],
)
def test_the_outcome_without_evidence_depends_on_the_scenario_state(rule, record, outcome, verdict):
    scenarios = [make_record("a", MUST), make_record("b", rule, **record)]
    result, rules = build_result(scenarios, [make_stream("a", [MUST])])
    assert (rules[rule], result.verdict) == (outcome, verdict)


def test_each_scenario_needs_its_own_evidence():
    result, rules = build_result(
        [make_record("a", MUST), make_record("b", MUST)], [make_stream("a", [MUST])]
    )
    assert (rules[MUST], result.verdict) == ("pass", "none")
    assert result.problems == ["Scenarios did not exercise their must-rules: b."]


def test_an_unfinished_scenario_with_evidence_gives_no_verdict():
    result, _ = build_result(
        [make_record("a", MUST, state="unfinished")], [make_stream("a", [MUST])]
    )
    assert result.verdict == "none"


def test_no_verdict_when_no_rule_was_evaluated():
    assert build_result([make_record("a", state="skipped")], [])[0].verdict == "none"


@pytest.mark.parametrize(
    ("name", "verdict"), [(MUST, "pass"), ("a", "pass"), (OPTIONAL, "none"), ("live", "none")]
)
def test_require(name, verdict):
    result, _ = build_result([make_record("a", MUST)], [make_stream("a", [MUST])], require=(name,))
    assert result.verdict == verdict


def test_the_summary_names_failures_first_and_counts_many_unevaluated_groups():
    streams = [make_stream("a", violated=[MUST, OTHER_MUST, SHOULD])]
    result, _ = build_result([make_record("a", MUST)], streams)
    assert result.summary == (
        f"fail, quick suite; 2 rules failed: {OTHER_MUST}, {MUST}; 1 warning; "
        f"{len(result.unverified)} rule groups not evaluated"
    )
    assert "end" not in result.unverified
    assert result.scenarios[0].violated_rules == [MUST, OTHER_MUST, SHOULD]


def test_the_summary_lists_at_most_three_failed_rules_and_slos():
    rule_ids = [rule.id for rule in load_protocol("translate").rules if rule.level == "must"]
    result, _ = build_result([make_record("a")], [make_stream("a", violated=rule_ids[:5])])
    summary = format_summary(result, "scope", failed_slos=["x.p95<=1"])
    assert (
        f"5 rules failed: {', '.join(rule_ids[:3])} and 2 more; 1 SLO failed: x.p95<=1" in summary
    )


@pytest.mark.parametrize(
    ("cause", "is_excluded"), [("--skip", True), ("--only", True), ("--suite", False)]
)
def test_a_rule_whose_scenarios_are_skipped_is_excluded_unless_by_the_suite(cause, is_excluded):
    record = make_record("b", OTHER_MUST, state="skipped")
    record.skipped_by = SkipCause(cause)
    result, rules = build_result([make_record("a", MUST), record], [make_stream("a", [MUST])])
    assert (rules[OTHER_MUST], OTHER_MUST in result.excluded_rules) == ("skipped", is_excluded)


def test_a_passing_retry_does_not_remove_a_violation():
    result, _ = build_result(
        [make_record("a", MUST)], [make_stream("a", violated=[MUST]), make_stream("a", [MUST])]
    )
    assert result.verdict == "fail"


def build_result_with_known_failure(rule, scenario_name, **settings):
    scenarios = [make_record("a", MUST), make_record("b", MUST), make_record("c", state="skipped")]
    streams = [make_stream("a", [OTHER_MUST], [MUST]), make_stream("b", [MUST])]
    known_failures = (
        KnownFailure(rule=MUST, scenario="a", reason="r"),
        KnownFailure(rule=rule, scenario=scenario_name, reason="r"),
    )
    return build_result(scenarios, streams, known_failures=known_failures, **settings)[0]


@pytest.mark.parametrize(
    ("rule", "scenario_name", "expected_problem"),
    [
        (MUST, None, None),
        (MUST, "c", None),
        (MUST, "b", "now passes"),
        (OTHER_MUST, "b", "matches nothing"),
        (MUST, "gone", "matches no rule or scenario"),
        ("end.gone", None, "matches no rule or scenario"),
    ],
)
def test_a_known_failure_that_no_longer_fails_fails_the_run(rule, scenario_name, expected_problem):
    result = build_result_with_known_failure(rule, scenario_name)
    assert result.verdict == ("fail" if expected_problem else "pass")
    assert [expected_problem in problem for problem in result.problems] == [True] * bool(
        expected_problem
    )


def test_a_known_failure_applies_only_to_its_scenario():
    streams = [make_stream("a", violated=[MUST]), make_stream("b", violated=[MUST])]
    known_failures = (KnownFailure(rule=MUST, scenario="a", reason="r"),)
    result, rules = build_result(
        [make_record("a", MUST), make_record("b", MUST)], streams, known_failures=known_failures
    )
    assert rules[MUST] == "fail"
    assert [s.outcome for s in result.scenarios] == ["known-failure", "fail"]
    assert [v.scenario for rule in result.rules for v in rule.violations] == ["b"]


def test_known_failures_do_not_apply_to_a_setup_problem():
    result = build_result_with_known_failure(MUST, None, setup_problem="unreachable")
    assert (result.verdict, result.problems) == ("none", ["unreachable"])
