"""Builds the result of `check`, `explore` or `replay` from the manifest and the streams."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from harness.conformance.manifest import (
    GENERATED_SUITE,
    CompletedStream,
    RunManifest,
    ScenarioRecord,
)
from harness.conformance.scenario import CONTROL_SCENARIO, REFUSAL_PROBE, SCHEMA_SCENARIO
from harness.core.evaluation import EvaluationTotals, Outcome, RuleResult, Violation
from harness.core.rules import StreamViolation
from harness.core.trace import build_violation
from harness.protocol.base import Protocol
from harness.results.causes import group_by_cause
from harness.results.common import (
    EVALUATED_OUTCOMES,
    CheckResult,
    ScenarioResult,
    SkipCause,
    compute_verdict,
    find_unverified_groups,
    format_count,
    format_summary,
)
from harness.results.rule_outcomes import (
    build_rule_results,
    find_unmet_requirements,
    is_feature_absent,
)

_OUTCOMES_BY_SEVERITY: tuple[Outcome, ...] = ("fail", "known-failure", "warn")
_SETUP_SCENARIOS = (SCHEMA_SCENARIO, CONTROL_SCENARIO)


def build_check_result(
    protocol: Protocol, manifest: RunManifest, streams: Sequence[CompletedStream]
) -> CheckResult:
    return _ResultBuilder(protocol, manifest, () if manifest.setup_problem else streams).build()


class _ResultBuilder:
    def __init__(
        self, protocol: Protocol, manifest: RunManifest, streams: Sequence[CompletedStream]
    ) -> None:
        self._protocol = protocol
        self._manifest = manifest
        self._totals = EvaluationTotals()
        self._by_scenario = {record.name: EvaluationTotals() for record in manifest.scenarios}
        for stream in sorted(streams, key=lambda stream: stream.trace):
            self._by_scenario[stream.scenario].add(
                stream.evaluation, partial(self._locate_violation, stream)
            )
        for totals in self._by_scenario.values():
            self._totals.merge(totals)
        self._excluded_rules = set(manifest.skipped_rules)
        rules = build_rule_results(
            protocol.rules, self._totals, manifest, totals_by_scenario=self._by_scenario
        )
        self._rules = {rule.id: rule for rule in rules}
        for rule in rules:
            for violation in rule.violations:
                violation.rerun = violation.rerun or self._format_rerun_command(rule.id)
            lacks_evidence = rule.outcome == "not-exercised" and not rule.caused_by
            if lacks_evidence or is_feature_absent(rule, manifest):
                self._apply_scenario_state(rule)

    def build(self) -> CheckResult:
        manifest, rules = self._manifest, list(self._rules.values())
        scenarios = [self._build_scenario_result(record) for record in manifest.scenarios]
        stale_entries: list[str] = []
        if manifest.setup_problem:
            problems = [manifest.setup_problem]
        else:
            problems = [
                *self._find_problems(scenarios),
                *find_unmet_requirements(manifest, rules, scenarios),
            ]
            # Generated streams cannot show that a failure in a scenario file is fixed.
            if manifest.suite != GENERATED_SUITE:
                stale_entries += self._find_stale_known_failures()
        has_failed = bool(stale_entries) or any(rule.outcome == "fail" for rule in rules)
        counts = {rule_id: totals.counts for rule_id, totals in self._totals.rules.items()}
        result = CheckResult(
            command=manifest.command,
            verdict=compute_verdict(failed=has_failed, problems=problems),
            summary="",
            causes=group_by_cause(rules),
            problems=[*stale_entries, *problems],
            notes=[*manifest.notes, *self._protocol.get_notes(counts)],
            protocol=manifest.protocol,
            target=manifest.target,
            started_at=manifest.started_at,
            seconds=manifest.seconds,
            versions=manifest.versions,
            bounds=manifest.bounds,
            options=manifest.options,
            unverified=find_unverified_groups(rules),
            excluded_rules=[rule.id for rule in rules if rule.id in self._excluded_rules],
            rules=rules,
            suite=manifest.suite,
            scenarios=scenarios,
        )
        is_partial = any(record.skipped_by is SkipCause.ONLY for record in manifest.scenarios)
        scope = f"{'part of the ' if is_partial else ''}{manifest.suite} suite"
        stale_text = stale_entries and format_count(len(stale_entries), "stale known failure")
        result.summary = format_summary(result, scope, other_failure=stale_text or "")
        return result

    def _locate_violation(self, stream: CompletedStream, violation: StreamViolation) -> Violation:
        # --only cannot name a built-in scenario, since no scenario file defines it.
        is_builtin = stream.scenario in _SETUP_SCENARIOS or stream.scenario.startswith(
            REFUSAL_PROBE
        )
        return msgspec.structs.replace(
            build_violation(violation, stream.events, stream.events[0].at),
            scenario=stream.scenario,
            stream=stream.name,
            session_id=stream.session_id,
            trace=stream.trace,
            rerun=self._format_rerun_command(violation.rule if is_builtin else stream.scenario),
        )

    def _format_rerun_command(self, name: str) -> str:
        command = self._manifest.rerun
        return f"{command} --only {shlex.quote(name)}" if command else ""

    def _apply_scenario_state(self, rule: RuleResult) -> None:
        """Sets the outcome of `rule`, which lacks evidence, from the scenarios that exercise it."""
        records = [record for record in self._manifest.scenarios if rule.id in record.exercises]
        if self._manifest.setup_problem or any(record.state == "unfinished" for record in records):
            rule.outcome, rule.reason = "not-exercised", ""
        elif records and not any(record.is_finished for record in records):
            record = next((r for r in records if r.state == "not-applicable"), records[0])
            rule.outcome = "skipped" if record.state == "skipped" else "not-applicable"
            rule.reason = record.reason
            if record.skipped_by in (SkipCause.SKIP, SkipCause.ONLY):
                self._excluded_rules.add(rule.id)

    def _build_scenario_result(self, record: ScenarioRecord) -> ScenarioResult:
        manifest, totals = self._manifest, self._by_scenario[record.name]
        violated_rules = sorted(
            rule_id
            for rule_id, rule_totals in totals.rules.items()
            if rule_totals.violations and self._rules[rule_id].outcome in EVALUATED_OUTCOMES
        )
        outcome: Outcome = "pass"
        reason = record.reason
        if violated_rules:
            outcomes = (self._get_violation_outcome(id_, record.name) for id_ in violated_rules)
            outcome = min(outcomes, key=_OUTCOMES_BY_SEVERITY.index)
            reason = ", ".join(violated_rules)
        elif cause_ids := sorted(
            self._rules[rule_id].caused_by
            for rule_id, rule_totals in totals.rules.items()
            if rule_totals.violations and self._rules[rule_id].caused_by
        ):
            outcome, reason = "not-exercised", f"its streams failed because of {cause_ids[0]}"
        elif record.state == "skipped" or record.state == "not-applicable":
            outcome = record.state
        elif record.state == "unfinished" or manifest.setup_problem:
            outcome = "not-exercised"
        elif rule_ids := self._find_unexercised_rules(record):
            outcome, reason = "not-exercised", reason or f"no evidence for {', '.join(rule_ids)}"
        elif not any(
            rule_totals.evidence and rule_id not in manifest.skipped_rules
            for rule_id, rule_totals in totals.rules.items()
        ):
            outcome, reason = "not-applicable", "it gave no evidence for any selected rule"
        return ScenarioResult(
            name=record.name,
            outcome=outcome,
            about=record.about,
            seconds=record.seconds,
            reason=reason,
            violated_rules=violated_rules,
            reruns=record.reruns,
            traces=sorted(record.traces),
        )

    def _get_violation_outcome(self, rule_id: str, scenario: str) -> Outcome:
        is_known = self._manifest.is_known_failure(rule_id, scenario)
        return "known-failure" if is_known else self._rules[rule_id].outcome

    def _find_unexercised_rules(self, record: ScenarioRecord) -> list[str]:
        """An unfinished scenario exercises no rule: it may have ended before the tested step."""
        totals = self._by_scenario[record.name]
        return [
            rule_id
            for rule_id in record.exercises
            if self._rules[rule_id].outcome not in ("skipped", "not-applicable")
            and (record.state == "unfinished" or not totals.get_rule_totals(rule_id).evidence)
        ]

    def _find_problems(self, scenarios: Sequence[ScenarioResult]) -> list[str]:
        problems = list(self._manifest.problems or self._find_missing_evidence(scenarios))
        if not any(rule.outcome in EVALUATED_OUTCOMES for rule in self._rules.values()):
            problems.append("No rule was evaluated.")
        return problems or list(self._check_any_scenario_ran())

    def _find_missing_evidence(self, scenarios: Sequence[ScenarioResult]) -> Iterator[str]:
        manifest = self._manifest
        expected_rules = {rule_id for record in manifest.scenarios for rule_id in record.exercises}
        expected_rules.update(manifest.added_rules)
        must_rules = {
            rule.id: rule
            for rule in self._rules.values()
            if rule.level == "must" and not rule.caused_by
        }
        if rule_ids := [
            rule.id
            for rule in must_rules.values()
            if rule.outcome == "not-exercised" and rule.id in expected_rules
        ]:
            yield f"Must-rules could not be exercised: {', '.join(rule_ids)}."
        elif names := [
            record.name
            for record, scenario in zip(manifest.scenarios, scenarios, strict=True)
            if scenario.outcome == "not-exercised"
            and must_rules.keys() & self._find_unexercised_rules(record)
        ]:
            yield f"Scenarios did not exercise their must-rules: {', '.join(names)}."

    def _check_any_scenario_ran(self) -> Iterator[str]:
        """The schema and the control stream suffice for a pass only if --only names their rules."""
        manifest = self._manifest
        records = [record for record in manifest.scenarios if record.name not in _SETUP_SCENARIOS]
        selects_rules = SkipCause.ONLY in manifest.skipped_rules.values()
        if records and not selects_rules and not any(record.is_finished for record in records):
            record = next((r for r in records if r.skipped_by is not SkipCause.ONLY), records[0])
            yield f"No scenario was run ({record.name}: {record.reason})."

    def _find_stale_known_failures(self) -> Iterator[str]:
        records = {record.name: record for record in self._manifest.scenarios}
        for entry in self._manifest.known_failures:
            rule = self._rules.get(entry.rule)
            if rule is None or entry.scenario not in (None, *records):
                yield f"The known failure '{entry}' matches no rule or scenario. Remove or fix it."
                continue
            if entry.scenario:
                totals = self._by_scenario[entry.scenario].get_rule_totals(rule.id)
                may_still_fail = totals.violations > 0 or (
                    records[entry.scenario].state in ("unfinished", "skipped")
                )
            else:
                totals = self._totals.get_rule_totals(rule.id)
                may_still_fail = rule.violation_count > 0 or any(
                    record.state in ("unfinished", "skipped")
                    and record.skipped_by is not SkipCause.SUITE
                    for record in records.values()
                )
            if not may_still_fail and rule.outcome != "skipped":
                status = "now passes" if totals.evidence else "matches nothing"
                yield f"The known failure '{entry}' {status}. Remove it."
