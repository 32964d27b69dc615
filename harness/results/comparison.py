"""The result of `compare` (comparison.json), with its tier metrics and value formatting."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from harness.core.evaluation import Outcome
from harness.core.rules import Level
from harness.results.common import TargetInfo, Verdict
from harness.results.load import CapacityLevel, LoadResult, Window

ResultKind = Literal["check", "load", "capacity"]
Unit = Literal["ms", "share", "streams", ""]
# same: within the minimum effect. unproven: worse by more than that, but within the noise.
MetricChange = Literal["regressed", "improved", "same", "unproven", "not-judged"]
# regressed: it fails, and the baseline did not violate it.
# weakened: it now warns, or is a known failure. unjudged: it passed, and is no longer evaluated.
RuleChange = Literal["regressed", "unjudged", "weakened", "improved", "same"]

TIER_PREFIX = "tiers."
# For statuses that the target file does not map to tiers, whose order of quality is unknown.
OTHER_STATUS = f"{TIER_PREFIX}other_status"
_COUNTS_KEY = "tiers"
_TIERS = ("primary", "secondary", "tertiary", "failed")  # best first
_TIERS_BY_METRIC = {
    f"{TIER_PREFIX}not_primary": _TIERS[1:],
    f"{TIER_PREFIX}tertiary_or_failed": _TIERS[2:],
}


class ComparedRun(msgspec.Struct, kw_only=True):
    side: int  # 0 is the baseline
    path: str
    target: TargetInfo
    started_at: str
    verdict: Verdict
    summary: str
    synthetic_audio: bool = False  # whether a load run used the bundled clips
    # For charts that overlay the runs.
    windows: list[Window] = []
    levels: list[CapacityLevel] = []


class MetricComparison(msgspec.Struct, kw_only=True):
    name: str  # such as commit_latency_ms.p95
    unit: Unit
    more_is_better: bool = False
    before: list[float | None]  # for each run
    after: list[float | None]
    before_mean: float | None = None
    after_mean: float | None = None
    # A regression exceeds both. They are in `unit`.
    min_effect: float | None = None
    noise: float | None = None
    change: MetricChange = "not-judged"
    reason: str = ""  # why it was not evaluated


class RuleComparison(msgspec.Struct, kw_only=True):
    id: str
    group: str
    level: Level
    statement: str
    outcomes: list[Outcome | None]  # for each run; None where a run does not have the rule
    change: RuleChange


class Comparison(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    command: Literal["compare"] = "compare"
    kind: ResultKind
    verdict: Verdict = "none"
    summary: str = ""  # the verdict line
    regressions: list[str] = []
    problems: list[str] = []  # what prevents a verdict
    notes: list[str] = []
    min_effect: float  # as a fraction of the baseline
    primary_metric: str = msgspec.field(default="", name="headline")  # the main latency metric
    runs: list[ComparedRun]
    measures: list[MetricComparison] = []
    rules: list[RuleComparison] = []


def count_tier_shares(
    result: LoadResult, baseline: Sequence[LoadResult]
) -> Iterator[tuple[str, int, int]]:
    """Yields each metric's name, its sentence count in `result`, and the total sentence count."""
    counts = _get_counts(result)
    if not (total := counts.total()):
        return
    for name, tiers in _TIERS_BY_METRIC.items():
        yield name, sum(counts[tier] for tier in tiers), total
    baseline_counts = sum(map(_get_counts, baseline), Counter[str]())
    usual_status = max(baseline_counts, key=baseline_counts.__getitem__, default=None)
    unmapped_counts = (n for status, n in counts.items() if status not in (*_TIERS, usual_status))
    yield OTHER_STATUS, sum(unmapped_counts), total


def _get_counts(result: LoadResult) -> Counter[str]:
    return Counter(result.counts.get(_COUNTS_KEY, {}))


def format_amount(metric: MetricComparison, value: float | None) -> str:
    if value is None:
        return "-"
    if metric.unit == "share":
        return f"{value:.2%}"
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {metric.unit}".strip()


def format_difference(metric: MetricComparison) -> str:
    before, after = metric.before_mean, metric.after_mean
    if before is None or after is None:
        return "-"
    if metric.unit == "share":
        return f"{100 * (after - before):+.2f} points"
    return f"{after / before - 1:+.1%}" if before > 0 else f"{after - before:+.3g}"


def format_threshold(metric: MetricComparison) -> str:
    """Returns the smallest change that counts as a regression."""
    if metric.min_effect is None or metric.noise is None:
        return "-"
    threshold = max(metric.min_effect, metric.noise)
    return (
        f"{100 * threshold:.2f} points"
        if metric.unit == "share"
        else format_amount(metric, threshold)
    )


def format_comparison_cells(metric: MetricComparison) -> list[str]:
    """Returns the baseline value, the candidate value, the change and the threshold."""
    return [
        format_amount(metric, metric.before_mean),
        _format_candidate_value(metric),
        format_difference(metric),
        format_threshold(metric),
    ]


def is_informative(metric: MetricComparison) -> bool:
    is_usually_zero = metric.name.endswith(".missed") or metric.name.startswith(TIER_PREFIX)
    return not is_usually_zero or any(metric.before + metric.after)


def format_change(metric: MetricComparison) -> str:
    before = format_amount(metric, metric.before_mean)
    text = f"{metric.name} went from {before} to {_format_candidate_value(metric)}"
    return text if metric.after_mean is None else f"{text} ({format_difference(metric)})"


def _format_candidate_value(metric: MetricComparison) -> str:
    is_miss = metric.change == "regressed" and metric.after_mean is None
    return "a miss" if is_miss else format_amount(metric, metric.after_mean)
