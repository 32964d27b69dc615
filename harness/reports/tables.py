"""The tables that the terminal, Markdown and HTML renderers share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from harness.core.evaluation import RuleResult
from harness.reports import formatting
from harness.reports.formatting import format_percentile, get_unit
from harness.results.common import CaseResult, ScenarioResult
from harness.results.comparison import (
    Comparison,
    RuleComparison,
    format_comparison_cells,
    is_informative,
)
from harness.results.load import CapacityResult, LoadResult, format_memory_slope
from harness.results.statistics import PercentileSummary

MAX_ROWS, MAX_RULE_IDS = 500, 8


@dataclass(frozen=True)
class Column:
    title: str
    kind: Literal["text", "name", "number", "outcome"] = "text"


class Table:
    """Keeps the first MAX_ROWS rows, and omits each column whose cells are all empty."""

    def __init__(self, columns: Iterable[Column], rows: Iterable[Iterable[str]]) -> None:
        remaining_rows = iter(rows)
        cells = [list(row) for row in islice(remaining_rows, MAX_ROWS)]
        self.omitted_count = sum(1 for _ in remaining_rows)
        used = {i: column for i, column in enumerate(columns) if any(row[i] for row in cells)}
        self.columns = list(used.values())
        self.rows = [[(column, row[i]) for i, column in used.items()] for row in cells]

    def __bool__(self) -> bool:
        return bool(self.rows)


OUTCOME_COLUMN, _REMARKS = Column("Outcome", "outcome"), Column("Remarks")
_RULE_COLUMNS = Column("Rule", "name"), Column("Level")
CHANGE_COLUMN = Column("Change", "outcome")


def _make_number_columns(*titles: str) -> list[Column]:
    return [Column(title, "number") for title in titles]


def _format_number(value: float | None, unit: str = "") -> str:
    return "" if value is None else f"{value:,.0f}{unit}"


def _format_percentiles(summary: PercentileSummary, metric: str) -> list[str]:
    values = summary.p50, summary.p95, summary.p99, summary.max
    return [format_percentile(value, summary, get_unit(metric)) for value in values]


def build_scenario_table(scenarios: Iterable[ScenarioResult]) -> Table:
    columns = [OUTCOME_COLUMN, Column("Scenario", "name"), Column("Description"), _REMARKS]
    rows = (
        [
            scenario.outcome,
            scenario.name,
            scenario.about,
            "; ".join(filter(None, [scenario.reason, *(f"rerun: {r}" for r in scenario.reruns)])),
            f"{scenario.seconds:.1f} s" if scenario.seconds else "",
        ]
        for scenario in scenarios
    )
    return Table([*columns, Column("Duration", "number")], rows)


def build_rule_table(rules: Iterable[RuleResult]) -> Table:
    return Table(
        [OUTCOME_COLUMN, *_RULE_COLUMNS, Column("Statement"), Column("Evidence", "number")],
        (
            [
                rule.outcome,
                rule.id,
                rule.level,
                rule.statement,
                _format_number(rule.evidence or None),
            ]
            for rule in rules
        ),
    )


def build_violation_table(rules: Iterable[RuleResult]) -> Table:
    return Table(
        [OUTCOME_COLUMN, *_RULE_COLUMNS, Column("Violations", "number"), Column("Cause", "name")],
        ([r.outcome, r.id, r.level, f"{r.violation_count:,}", r.caused_by] for r in rules),
    )


def build_unevaluated_table(rules: Iterable[RuleResult]) -> Table:
    rows = (
        [outcome, reason, ", ".join(formatting.truncate_lines(rule_ids, MAX_RULE_IDS))]
        for (outcome, reason), rule_ids in formatting.group_unevaluated_rules(rules).items()
    )
    return Table([OUTCOME_COLUMN, Column("Reason"), Column("Rules", "name")], rows)


def build_slo_table(result: LoadResult) -> Table:
    columns = [OUTCOME_COLUMN, Column("SLO", "name"), *_make_number_columns("Observed", "Samples")]
    rows = (
        [
            slo.outcome,
            formatting.format_slo_expression(slo),
            formatting.format_slo_observation(slo),
            f"{slo.samples:,}",
            slo.reason,
        ]
        for slo in sorted(result.slos, key=lambda slo: slo.outcome != "fail")
    )
    return Table([*columns, _REMARKS], rows)


def _build_percentile_table(
    title: str, summaries: Iterable[tuple[str, str, PercentileSummary]]
) -> Table:
    """Each item of `summaries` is a row label, a metric name and that metric's summary."""
    columns = _make_number_columns("Samples", "p50", "p95", "p99", "Max", "Misses")
    rows = (
        [label, f"{summary.count:,}", *_format_percentiles(summary, metric), f"{summary.missed:,}"]
        for label, metric, summary in summaries
    )
    return Table([Column(title, "name"), *columns], rows)


def build_metric_table(result: LoadResult) -> Table:
    summaries = ((name, name, summary) for name, summary in result.metrics.items())
    return _build_percentile_table("Metric", summaries)


def build_breakdown_table(
    title: str, metric: str, groups: Mapping[str, Mapping[str, PercentileSummary]]
) -> Table:
    summaries = ((key, metric, group[metric]) for key, group in groups.items() if metric in group)
    return _build_percentile_table(title, summaries)


def build_rate_table(result: LoadResult) -> Table:
    rows = (
        [name, f"{rate.value:.2%}", _format_number(rate.denominator)]
        for name, rate in sorted(result.rates.items())
    )
    return Table([Column("Rate", "name"), *_make_number_columns("Value", "Samples")], rows)


def build_count_table(result: LoadResult) -> Table:
    totals = {kind: sum(counts.values()) or 1 for kind, counts in result.counts.items()}
    rows = (
        [kind, key, f"{count:,}", f"{count / totals[kind]:.1%}"]
        for kind, counts in result.counts.items()
        for key, count in sorted(counts.items(), key=lambda item: -item[1])
    )
    columns = [Column("Counter", "name"), Column("Value", "name")]
    return Table([*columns, *_make_number_columns("Count", "Share")], rows)


def build_level_table(result: LoadResult) -> Table:
    """The percentiles are those of the primary metric. Empty unless `result` is of `capacity`."""
    levels = result.levels if isinstance(result, CapacityResult) else []
    metric = result.primary_metric
    columns = _make_number_columns("Streams", "Duration", "p50", "p95", "p99", "Failed streams")
    rows = (
        [
            level.outcome,
            f"{level.streams:,}",
            _format_number(level.seconds, " s"),
            *_format_percentiles(level.metrics.get(metric, PercentileSummary()), metric)[:3],
            _format_number(level.failed_streams or None),
            "; ".join(["confirmation at full stream length"] * level.confirming + level.broke),
        ]
        for level in sorted(levels, key=lambda level: level.streams)
    )
    return Table([OUTCOME_COLUMN, *columns, _REMARKS], rows)


def build_gpu_table(result: LoadResult) -> Table:
    titles = ("Utilisation", "SM activity", "Throttled", "Peak memory", "Memory trend", "Power")
    rows = (
        [
            gpu.name,
            gpu.model,
            _format_number(gpu.summary.utilisation_pct, "%"),
            _format_number(gpu.summary.sm_active_pct, "%"),
            _format_number(gpu.summary.throttled_pct, "%"),
            _format_number(gpu.summary.memory_max_mib, " MiB"),
            format_memory_slope(gpu.summary, " MiB/h") or "",
            _format_number(gpu.summary.power_w, " W"),
        ]
        for gpu in (result.telemetry.gpus if result.telemetry else ())
    )
    return Table([Column("GPU", "name"), Column("Model"), *_make_number_columns(*titles)], rows)


def build_run_table(comparison: Comparison) -> Table:
    columns = [Column("Run", "number"), Column("Role")]
    columns += [Column(title, "name") for title in ("Result", "Target", "Date")]
    rows = (
        [
            str(number),
            formatting.GROUP_LABELS[run.side > 0],
            run.path,
            run.target.name,
            formatting.format_timestamp(run.started_at),
            run.summary,
        ]
        for number, run in enumerate(comparison.runs, 1)
    )
    return Table([*columns, Column("Verdict of the run")], rows)


def select_rule_comparisons(comparison: Comparison, *, differing: bool) -> list[RuleComparison]:
    """Returns the rules whose outcomes differ between runs or, if not `differing`, the others."""
    return [rule for rule in comparison.rules if (len(set(rule.outcomes)) > 1) == differing]


def build_rule_comparison_table(rules: Sequence[RuleComparison]) -> Table:
    run_count = len(rules[0].outcomes) if rules else 0
    columns = [Column(f"Run {index + 1}", "outcome") for index in range(run_count)]
    rows = (
        [
            rule.id,
            rule.level,
            *(outcome or "absent" for outcome in rule.outcomes),
            _format_change(rule.change),
        ]
        for rule in sorted(rules, key=lambda rule: rule.change != "regressed")
    )
    return Table([*_RULE_COLUMNS, *columns, CHANGE_COLUMN], rows)


def build_metric_comparison_table(comparison: Comparison) -> Table:
    columns = _make_number_columns("Baseline", "Candidate", "Difference", "Threshold")
    rows = (
        [
            metric.name,
            *format_comparison_cells(metric),
            _format_change(metric.change),
            metric.reason,
        ]
        for metric in comparison.measures
        if is_informative(metric)
    )
    return Table([Column("Metric", "name"), *columns, CHANGE_COLUMN, _REMARKS], rows)


def build_case_table(protocol: str, cases: Iterable[CaseResult]) -> Table:
    rows = (
        [case.outcome, case.name, ", ".join(case.trips) or "none: a legal variant"]
        for case in sorted(cases, key=lambda case: (not case.trips, case.trips))
    )
    columns = [Column(f"Case ({protocol})", "name"), Column("Expected violations", "name")]
    return Table([OUTCOME_COLUMN, *columns], rows)


def _format_change(change: str) -> str:
    return "" if change == "same" else change
