"""Reads the reference server's fault list from a subprocess, and classifies each case's result."""

import subprocess
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from harness.core.rules import AnyRule
from harness.results.common import CaseOutcome, Result, Verdict
from harness.support.errors import SetupError, UsageError, format_suggestion
from harness.support.subprocesses import REFERENCE_SERVER

SLO = "slo"  # replaces a rule id for a fault that only an SLO detects


class Trigger(msgspec.Struct, frozen=True):
    command: str
    scenarios: tuple[str, ...]
    arguments: tuple[str, ...]


class Case(msgspec.Struct, frozen=True):
    name: str
    protocol: str
    kind: Literal["fault", "variant", "explore-only"]
    trips: tuple[str, ...]
    stands_for: tuple[str, ...]
    trigger: Trigger
    server_group: str = msgspec.field(name="company")

    def get_selector_names(self) -> set[str]:
        groups = (rule_id.partition(".")[0] for rule_id in self.trips)
        return {self.name, self.protocol, self.kind, *self.trips, *groups, *self.stands_for}


class Catalogue(msgspec.Struct, frozen=True):
    format: Literal[1]
    cases: tuple[Case, ...]

    def select_cases(self, only: Sequence[str]) -> list[Case]:
        valid_names = {name for case in self.cases for name in case.get_selector_names()}
        for name in only:
            if name not in valid_names:
                raise UsageError(
                    f"--only {name}: no case, rule, group, protocol or kind has that name. "
                    f"{format_suggestion(name, valid_names)}"
                )
        return [
            case for case in self.cases if not only or case.get_selector_names().intersection(only)
        ]


def read_catalogue() -> Catalogue:
    process = subprocess.run([*REFERENCE_SERVER, "--list-faults=json"], capture_output=True)
    if process.returncode:
        error_output = process.stderr.decode(errors="replace").strip()
        raise SetupError(f"The reference server did not list its faults:\n{error_output}")
    return msgspec.json.decode(process.stdout, type=Catalogue)


class _Slo(msgspec.Struct):
    outcome: Verdict


class RunResult(Result, kw_only=True):
    """The fields that selftest reads from the result of any command."""

    slos: tuple[_Slo, ...] = ()


def get_violated_rule_ids(result: RunResult) -> list[str]:
    violated_ids = [rule.id for rule in result.rules if rule.outcome in ("fail", "warn")]
    return (
        [*violated_ids, SLO] if any(slo.outcome == "fail" for slo in result.slos) else violated_ids
    )


def classify_case(case: Case, result: RunResult) -> tuple[CaseOutcome, str]:
    violated_ids = get_violated_rule_ids(result)
    problems = " ".join(result.problems)
    if case.kind == "variant":
        if violated_ids:
            return "accused", _describe_first_violation(result, violated_ids)
        return ("passed", "") if result.verdict == "pass" else ("no-verdict", problems)
    if missed_ids := [rule for rule in case.trips if rule not in violated_ids]:
        return "missed", f"not caught by {', '.join(missed_ids)}. {problems}".strip()
    must_rule_ids = [
        rule.id for rule in result.rules if rule.level == "must" and rule.id in violated_ids
    ]
    if must_rule_ids and not {SLO, *must_rule_ids}.intersection(case.trips):
        return (
            "overblamed",
            f"no must-rule should fail, but {_describe_first_violation(result, must_rule_ids)}",
        )
    return "caught", ""


def _describe_first_violation(result: RunResult, rule_ids: Sequence[str]) -> str:
    rule = next(rule for rule in result.rules if rule.id == rule_ids[0])
    violation = rule.violations[0]
    location = f" in {violation.scenario}" if violation.scenario else ""
    return f"{rule.id}{location} expected {violation.expected}; observed {violation.observed}"


def find_rules_without_fault(
    rules: Iterable[AnyRule], rule_ids_by_fault: Iterable[Sequence[str]]
) -> list[str]:
    covered_ids = {rule_id for rule_ids in rule_ids_by_fault for rule_id in rule_ids}
    return [rule.id for rule in rules if rule.id not in covered_ids]
