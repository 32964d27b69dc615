"""Result types and verdicts. The result fields are a public interface."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from importlib.metadata import version
from platform import python_version
from typing import Literal

import msgspec

from harness.core.evaluation import Outcome, RuleResult
from harness.core.settings import Thresholds
from harness.results.causes import Cause, group_by_cause

Verdict = Literal["pass", "fail", "none"]

EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "none": 3}

EVALUATED_OUTCOMES: tuple[Outcome, ...] = ("pass", "fail", "warn", "known-failure")

CaseOutcome = Literal["caught", "missed", "overblamed", "passed", "accused", "no-verdict"]
SUCCESSFUL_OUTCOMES: tuple[CaseOutcome, ...] = ("caught", "passed")

MAX_SUMMARY_NAMES = 3


class SkipCause(StrEnum):
    """The option that excluded a rule or a scenario from a run."""

    SKIP = "--skip"
    ONLY = "--only"
    SUITE = "--suite"

    @property
    def reason(self) -> str:
        if self is SkipCause.SUITE:
            return "it takes minutes; use --suite full"
        return f"excluded by {self}"

    @classmethod
    def _missing_(cls, value: object) -> SkipCause | None:
        return VERSION_0_1_SKIP_CAUSES.get(str(value))


# Version 0.1.0 stored only these reasons in result.json, run.json and setup.json.
VERSION_0_1_SKIP_CAUSES = {
    "left out by --skip": SkipCause.SKIP,
    "its rules are left out by --skip": SkipCause.SKIP,
    "left out by --only": SkipCause.ONLY,
    "it takes minutes; use --suite full": SkipCause.SUITE,
}


class TargetInfo(msgspec.Struct, kw_only=True):
    name: str  # as specified by the user
    address: str = ""
    tls: bool = False
    schema_source: str = ""
    engine: str = ""  # if the server reports it
    simulated: bool = False  # no model ran, so the metrics do not apply to real speech


class Result(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    command: str
    verdict: Verdict
    summary: str  # the verdict line
    causes: list[Cause] = []  # the violated rules, grouped by root cause
    problems: list[str] = []  # what prevents a pass, other than violated rules
    notes: list[str] = []
    protocol: str
    target: TargetInfo
    started_at: str  # ISO 8601, in UTC
    seconds: float
    versions: dict[str, str]
    bounds: Thresholds
    options: dict[str, object] = {}  # the protocol's settings, such as the language pairs
    unverified: list[str] = []  # groups in which no rule was evaluated
    excluded_rules: list[str] = []  # ids of the rules that --skip or --only excluded
    rules: list[RuleResult]

    def __post_init__(self) -> None:
        self.excluded_rules = self.excluded_rules or [
            rule.id
            for rule in self.rules
            if rule.outcome == "skipped"
            and VERSION_0_1_SKIP_CAUSES.get(rule.reason) in (SkipCause.SKIP, SkipCause.ONLY)
        ]


class ScenarioResult(msgspec.Struct, kw_only=True):
    name: str
    outcome: Outcome
    about: str = ""
    seconds: float = 0.0
    reason: str = ""
    violated_rules: list[str] = []  # ids of the rules that its streams violated
    reruns: list[str] = []  # the reason for each retry
    traces: list[str] = []


class CheckResult(Result, kw_only=True):
    suite: str
    scenarios: list[ScenarioResult]


def find_unverified_groups(rules: Sequence[RuleResult]) -> list[str]:
    """Returns the groups in which no rule was evaluated."""
    evaluated_groups = {rule.group for rule in rules if rule.outcome in EVALUATED_OUTCOMES}
    return list(dict.fromkeys(rule.group for rule in rules if rule.group not in evaluated_groups))


def compute_verdict(*, failed: bool, problems: Collection[str]) -> Verdict:
    """`failed` takes precedence: a violation is valid even if the run is incomplete."""
    return "fail" if failed else "none" if problems else "pass"


def format_summary(
    result: Result, scope: str, *, failed_slos: Sequence[str] = (), other_failure: str = ""
) -> str:
    """Returns the verdict line. `other_failure` is a cause of "fail" that is no rule or SLO."""
    root_ids = [cause.rule for cause in group_by_cause(result.rules) if cause.outcome == "fail"]
    outcomes = [rule.outcome for rule in result.rules]
    parts = [f"{format_verdict(result.verdict)}, {scope}"]
    if failed_count := outcomes.count("fail"):
        causes = f", from {format_count(len(root_ids), 'cause')}" * (len(root_ids) < failed_count)
        parts.append(
            f"{format_count(failed_count, 'rule')} failed{causes}: {_format_names(root_ids)}"
        )
    if failed_slos:
        parts.append(
            f"{format_count(len(failed_slos), 'SLO')} failed: {_format_names(failed_slos)}"
        )
    if other_failure:
        parts.append(other_failure)
    for noun, outcome in (("warning", "warn"), ("known failure", "known-failure")):
        if outcome in outcomes:
            parts.append(format_count(outcomes.count(outcome), noun))
    if set(outcomes).isdisjoint(EVALUATED_OUTCOMES):
        parts.append("no rule evaluated")
    elif len(result.unverified) > MAX_SUMMARY_NAMES:
        parts.append(f"{len(result.unverified)} rule groups not evaluated")
    elif result.unverified:
        parts.append(f"{', '.join(result.unverified)} not evaluated")
    if result.target.simulated:
        parts.append("simulated engine")
    return "; ".join(parts)


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_SUMMARY_NAMES
    return ", ".join(names[:MAX_SUMMARY_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)


def format_verdict(verdict: Verdict) -> str:
    return "no verdict" if verdict == "none" else verdict


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_versions() -> dict[str, str]:
    packages = ("hibiki-harness", "grpcio", "protobuf", "h2", "locust")
    return {"python": python_version(), **{name: version(name) for name in packages}}


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class CaseResult(msgspec.Struct, kw_only=True):
    name: str
    protocol: str
    kind: str
    trips: tuple[str, ...]  # ids of the rules that the fault must violate
    outcome: CaseOutcome
    reason: str = ""
    broken: list[str] = []  # every rule that failed or warned
    seconds: float = 0.0
    command: str = ""
    directory: str = msgspec.field(default="", name="folder")  # relative to the output directory


class SelftestResult(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    command: Literal["selftest"] = "selftest"
    verdict: Verdict
    summary: str
    problems: list[str]
    started_at: str
    seconds: float
    versions: dict[str, str]
    rules_without_fault: list[str]
    cases: list[CaseResult]
