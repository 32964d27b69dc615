"""Builds the rule outcomes of every command, with --strict, --known-failures and --require."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from harness.core.evaluation import EvaluationTotals, RuleResult
from harness.core.rules import AnyRule, Level
from harness.results.causes import attribute_causes
from harness.results.common import EVALUATED_OUTCOMES, ScenarioResult, SkipCause
from harness.support.config_files import StrictStruct, read_yaml
from harness.support.errors import UsageError


class KnownFailure(StrictStruct, kw_only=True):
    rule: str
    scenario: str | None = None  # None matches every violation of `rule`
    reason: Annotated[str, msgspec.Meta(min_length=1)]

    def __str__(self) -> str:
        return f"{self.rule} in {self.scenario}" if self.scenario else self.rule


class KnownFailuresFile(StrictStruct, kw_only=True):
    format: Literal[1] = 1
    known_failures: tuple[KnownFailure, ...] | None


def read_known_failures(path: Path) -> tuple[KnownFailure, ...]:
    documents = read_yaml(path)
    if len(documents) > 1:
        raise UsageError(
            f"{path} has {len(documents)} YAML documents. "
            "Put every entry in one known_failures list, with no '---' between them."
        )
    return (documents and documents[0].convert(KnownFailuresFile).known_failures) or ()


class OutcomePolicy(msgspec.Struct, kw_only=True):
    """The user's options that determine outcomes from evaluation totals."""

    strict: bool = False
    ours: bool = False  # whether rules of level "ours" apply
    skipped_rules: dict[str, SkipCause] = {}
    require: tuple[str, ...] = ()
    known_failures: tuple[KnownFailure, ...] = ()

    def includes_level(self, level: Level) -> bool:
        return self.ours or level != "ours"

    def is_known_failure(self, rule_id: str, scenario: str | None = None) -> bool:
        """`scenario` is None for a violation outside any scenario, as in a load test."""
        return any(
            entry.rule == rule_id and entry.scenario in (None, scenario)
            for entry in self.known_failures
        )


def build_rule_results(
    rules: Sequence[AnyRule],
    totals: EvaluationTotals,
    policy: OutcomePolicy,
    *,
    has_complete_stream: bool = True,
    totals_by_scenario: Mapping[str, EvaluationTotals] | None = None,
) -> list[RuleResult]:
    """Returns one result for each of `rules`.

    If `has_complete_stream` is false, a lack of evidence does not show that the target lacks an
    optional feature, so the outcome is "not-exercised" and not "not-applicable".
    """
    results = []
    for rule in rules:
        skip_cause = policy.skipped_rules.get(rule.id)
        skip_reason = skip_cause.reason if skip_cause else ""
        result = totals.build_result(
            rule, strict=policy.strict, ours=policy.ours, skipped=skip_reason
        )
        if result.outcome in ("fail", "warn"):
            _apply_known_failures(result, policy, totals_by_scenario or {})
        elif is_feature_absent(result, policy) and not has_complete_stream:
            result.outcome, result.reason = "not-exercised", ""
        results.append(result)
    attribute_causes(rules, results, totals.symptom_sets.values())
    return results


def is_feature_absent(result: RuleResult, policy: OutcomePolicy) -> bool:
    """Whether the rule applies to the target, but its optional feature gave no evidence."""
    return result.outcome == "not-applicable" and policy.includes_level(result.level)


def _apply_known_failures(
    result: RuleResult, policy: OutcomePolicy, totals_by_scenario: Mapping[str, EvaluationTotals]
) -> None:
    entries = [entry for entry in policy.known_failures if entry.rule == result.id]
    if not entries:
        return
    rule_totals = {
        scenario: totals.get_rule_totals(result.id)
        for scenario, totals in totals_by_scenario.items()
    }
    # A violation over the whole run, or in a load test, belongs to no scenario.
    if not policy.is_known_failure(result.id) and result.violation_count > sum(
        totals.violations for totals in rule_totals.values()
    ):
        return
    new_failures = [
        totals
        for scenario, totals in rule_totals.items()
        if totals.violations and not policy.is_known_failure(result.id, scenario)
    ]
    if new_failures:
        result.violations = [example for totals in new_failures for example in totals.examples]
    else:
        result.outcome = "known-failure"
        result.reason = "; ".join(dict.fromkeys(entry.reason for entry in entries))


def find_unmet_requirements(
    policy: OutcomePolicy, rules: Sequence[RuleResult], scenarios: Sequence[ScenarioResult] = ()
) -> Iterator[str]:
    """Yields a problem for each rule or scenario that --require names and was not evaluated."""
    for name in policy.require:
        required = [
            (rule.id, rule.outcome, rule.reason)
            for rule in rules
            if rule.id == name or (rule.group == name and policy.includes_level(rule.level))
        ]
        required += [(name, s.outcome, s.reason) for s in scenarios if s.name == name]
        if not required:
            yield f"--require {name}: its rules apply only with `ours = true` in a target file."
        for required_name, outcome, reason in required:
            if outcome not in EVALUATED_OUTCOMES:
                details = f" ({reason})" if reason else ""
                yield f"--require {name}: {required_name} is {outcome}{details}."
