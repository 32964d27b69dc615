"""Renders results for a terminal or a CI log. No text is interpreted as markup."""

import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.core.evaluation import RuleResult
from harness.reports import formatting, tables
from harness.reports.formatting import format_outcome
from harness.results.causes import group_by_cause
from harness.results.common import (
    SUCCESSFUL_OUTCOMES,
    CheckResult,
    Result,
    SelftestResult,
    format_count,
)
from harness.results.comparison import Comparison
from harness.results.load import CapacityResult, LoadResult, format_telemetry_lines
from harness.support.redaction import (
    escape_control_characters,
    filter_stream,
    redact,
    redact_struct,
)

MAX_COUNTS_SHOWN = 5
_HIDDEN_COUNTERS = ("located_by",)
# By verdict, outcome or change.
_STYLES = {
    **dict.fromkeys(("pass", "improved"), "green"),
    **dict.fromkeys(("fail", "regressed", "missed", "overblamed", "accused", "no-verdict"), "red"),
    **dict.fromkeys(("none", "warn", "unproven", "unjudged", "weakened"), "yellow"),
    "not-judged": "dim",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with code 1, which means that a rule was violated."""
        raise BrokenPipeError


def make_console(*, stderr: bool = False) -> Console:
    stream = filter_stream(sys.stderr if stderr else sys.stdout)
    return _Console(highlight=False, soft_wrap=True, file=stream)


def print_line(console: Console, text: str, style: str = "", indent: str = "") -> None:
    console.print(Text(textwrap.indent(escape_control_characters(redact(text)), indent), style))


def _print_field(console: Console, label: str, value: object, style: str = "") -> None:
    print_line(console, f"{label:10} {value}", style)


def _print_table(console: Console, table: tables.Table) -> None:
    """Rows are not wrapped or truncated to the terminal width, so that grep finds each one."""
    if not table:
        return
    rows = [[column.title for column in table.columns]]
    styles = ["bold"]
    for row in table.rows:
        rows.append([format_outcome(text) if c.kind == "outcome" else text for c, text in row])
        cells = dict(row)
        status = cells.get(tables.CHANGE_COLUMN) or cells.get(tables.OUTCOME_COLUMN, "")
        styles.append(_STYLES.get(status, ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for texts, style in zip(rows, styles, strict=True):
        padded = (
            text.rjust(width) if column.kind == "number" else text.ljust(width)
            for text, width, column in zip(texts, widths, table.columns, strict=True)
        )
        print_line(console, "  ".join(padded).rstrip(), style)
    if table.omitted_count:
        print_line(console, f"and {table.omitted_count:,} more")
    console.print()


def _print_verdict(console: Console, result: Result | Comparison | SelftestResult) -> None:
    for problem in result.problems:
        print_line(console, problem, "yellow")
    duration = "" if isinstance(result, Comparison) else f" ({result.seconds:.1f} s)"
    print_line(console, result.summary + duration, f"bold {_STYLES[result.verdict]}")


def print_result(console: Console, result: Result, output_directory: Path | None) -> None:
    result = redact_struct(result)
    _print_violated_rules(console, result)
    if _has_evidence(result):
        _print_unevaluated_rules(console, result.rules)
    _print_overview(console, result, output_directory)
    console.print()
    _print_verdict(console, result)


def print_load_result(console: Console, result: LoadResult, output_directory: Path) -> None:
    """Does not list unevaluated rules: most need a precondition that only `check` creates."""
    result = redact_struct(result)
    _print_violated_rules(console, result)
    _print_overview(console, result, output_directory)
    if result.streams.started:
        _print_load_metrics(console, result)
    else:
        console.print()
    if isinstance(result, CapacityResult) and result.levels:
        print_line(console, f"Levels, with percentiles of {result.primary_metric}:")
        _print_table(console, tables.build_level_table(result))
        if result.broke_first:
            print_line(console, formatting.format_first_failure(result))
    _print_verdict(console, result)


def _has_evidence(result: Result) -> bool:
    return any(rule.evidence for rule in result.rules)


def _print_violated_rules(console: Console, result: Result) -> None:
    # Failures come last, nearest to the prompt.
    rules = {rule.id: rule for rule in result.rules}
    for cause in sorted(
        group_by_cause(result.rules), key=lambda c: (c.outcome == "fail", c.outcome == "warn")
    ):
        rule = rules[cause.rule]
        heading = f"\n{rule.outcome.upper()} {rule.id} ({rule.level})"
        print_line(console, heading, f"bold {_STYLES.get(rule.outcome, '')}")
        print_line(console, rule.statement, indent="  ")
        is_known = rule.outcome == "known-failure"
        details = f"reason    {rule.reason}" if is_known else formatting.format_failure(rule)
        print_line(console, details, indent="    ")
        if cause.consequences:
            print_line(console, "\nIts consequences:", indent="  ")
        for rule_id in cause.consequences:
            _print_consequence(console, rules[rule_id])
    console.print()


def _print_consequence(console: Console, rule: RuleResult) -> None:
    violation_count = format_count(rule.violation_count, "violation")
    heading = f"{rule.outcome.upper()} {rule.id} ({rule.level}), {violation_count}"
    print_line(console, heading, _STYLES[rule.outcome], indent="    ")
    for violation in rule.violations[:1]:
        print_line(console, f"expected  {violation.expected}", indent="      ")
        print_line(console, f"observed  {violation.observed}", indent="      ")


def _print_unevaluated_rules(console: Console, rules: Iterable[RuleResult]) -> None:
    groups = formatting.group_unevaluated_rules(rule for rule in rules if rule.outcome != "skipped")
    for (outcome, reason), rule_ids in groups.items():
        print_line(console, f"{outcome}: {reason}".removesuffix(": "))
        lines = textwrap.fill(", ".join(rule_ids), 96, break_on_hyphens=False)
        print_line(console, lines, "dim", "    ")
    if groups:
        console.print()


def _print_overview(console: Console, result: Result, output_directory: Path | None) -> None:
    _print_field(console, "target", formatting.format_target(result))
    if _has_evidence(result):
        _print_field(console, "bounds", formatting.format_changed_thresholds(result.bounds))
        _print_field(console, "rules", formatting.format_outcome_counts(result.rules))
        if result.unverified:
            _print_field(console, "", f"groups not evaluated: {', '.join(result.unverified)}")
        if isinstance(result, CheckResult):
            _print_scenarios(console, result)
        for note in [formatting.SIMULATED_NOTICE] * result.target.simulated + result.notes:
            _print_field(console, "note", note)
    if output_directory is not None:
        _print_field(console, "reports", output_directory)


def _print_scenarios(console: Console, result: CheckResult) -> None:
    _print_field(console, "scenarios", formatting.format_outcome_counts(result.scenarios))
    names_by_rerun_reason = defaultdict(list)
    for scenario in result.scenarios:
        if scenario.outcome == "not-exercised" and scenario.reason:
            _print_field(console, "", f"{scenario.name}: {scenario.reason}")
        for reason in dict.fromkeys(scenario.reruns):
            names_by_rerun_reason[reason].append(scenario.name)
    for reason, names in names_by_rerun_reason.items():
        _print_field(console, "rerun", f"{reason}: {', '.join(names)}")


def _print_load_metrics(console: Console, result: LoadResult) -> None:
    duration = formatting.format_audio_duration(result.audio_seconds)
    _print_field(console, "audio", f"{duration} sent, from {result.audio}")
    _print_field(console, "streams", formatting.format_stream_counts(result.streams))
    for kind, counts in result.counts.items():
        if kind not in _HIDDEN_COUNTERS:
            total, largest = sum(counts.values()), Counter(counts).most_common(MAX_COUNTS_SHOWN)
            shares = (f"{key} {count:,} ({count / total:.0%})" for key, count in largest)
            _print_field(console, kind, ", ".join(shares))
    _print_field(console, "generator", formatting.format_generator_stats(result.generator))
    for line in format_telemetry_lines(result.telemetry) if result.telemetry else ():
        print_line(console, line)
    console.print()
    _print_table(console, tables.build_metric_table(result))
    if len(result.by_backend) > 1:
        metric = result.primary_metric
        table = tables.build_breakdown_table(f"{metric} by backend", metric, result.by_backend)
        _print_table(console, table)
    _print_table(console, tables.build_rate_table(result))
    _print_table(console, tables.build_slo_table(result))


def print_comparison(console: Console, comparison: Comparison) -> None:
    rules = [r for r in comparison.rules if comparison.kind == "check" or r.change != "same"]
    _print_table(console, tables.build_run_table(comparison))
    _print_table(console, tables.build_rule_comparison_table(rules))
    _print_table(console, tables.build_metric_comparison_table(comparison))
    for note in comparison.notes:
        _print_field(console, "note", note)
    for regression in comparison.regressions:
        _print_field(console, "regression", regression, "red")
    _print_verdict(console, comparison)


def print_selftest_result(console: Console, result: SelftestResult, output_directory: Path) -> None:
    console.print()
    for protocol in dict.fromkeys(case.protocol for case in result.cases):
        cases = (case for case in result.cases if case.protocol == protocol)
        _print_table(console, tables.build_case_table(protocol, cases))
    for case in result.cases:
        if case.outcome not in SUCCESSFUL_OUTCOMES:
            print_line(console, f"{format_outcome(case.outcome).upper()}  {case.name}", "red")
            details = [case.reason, f"reports  {output_directory / case.directory}"]
            print_line(console, "\n".join([*details, f"rerun    {case.command}\n"]), indent="  ")
    _print_field(console, "reports", f"{output_directory}\n")
    _print_verdict(console, result)
