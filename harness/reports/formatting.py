"""Text that several renderers share."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from harness.core.evaluation import Outcome, RuleResult, Violation
from harness.core.settings import Thresholds
from harness.results.causes import group_by_cause
from harness.results.common import (
    EVALUATED_OUTCOMES,
    CheckResult,
    Result,
    ScenarioResult,
    format_count,
)
from harness.results.comparison import Comparison
from harness.results.load import (
    CapacityLevel,
    CapacityResult,
    GeneratorStats,
    LoadResult,
    SloResult,
    StreamCounts,
)
from harness.results.statistics import PercentileSummary
from harness.support.redaction import escape_control_characters

MAX_VIOLATIONS_SHOWN = 2
MAX_TEXT_LENGTH = 1000
GROUP_LABELS = ("baseline", "candidate")  # indexed by `ComparedRun.side`
SIMULATED_NOTICE = "The engine is simulated: no model ran, so real recognition was not measured."

# In display order: failures come before what was not evaluated.
_COUNT_LABELS: dict[Outcome, str] = {
    "fail": "failed",
    "warn": "warned",
    "known-failure": "failed as known",
    "pass": "passed",
    "not-exercised": "not exercised",
    "not-applicable": "not applicable",
    "skipped": "skipped",
}
# Serialised outcomes and changes whose display text is not the value itself.
_OUTCOME_LABELS = {
    "none": "no verdict",
    "unjudged": "not evaluated",
    "not-judged": "not compared",
    "unproven": "within noise",
    "accused": "false positive",
    "overblamed": "extra failures",
}


def truncate_text(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    text = escape_control_characters(text[: max_length + 1])
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def truncate_lines(lines: Sequence[str], max_count: int) -> list[str]:
    omitted_count = len(lines) - max_count
    return [*lines[:max_count], *[f"and {omitted_count:,} more"] * (omitted_count > 0)]


def format_outcome(outcome: str) -> str:
    return _OUTCOME_LABELS.get(outcome, outcome.replace("-", " "))


def count_outcomes(items: Iterable[RuleResult | ScenarioResult]) -> list[tuple[Outcome, int, str]]:
    """Returns each outcome that occurs, with its count and its label."""
    counts = Counter(item.outcome for item in items)
    return [(key, counts[key], label) for key, label in _COUNT_LABELS.items() if counts[key]]


def format_outcome_counts(items: Iterable[RuleResult | ScenarioResult]) -> str:
    return ", ".join(f"{count} {label}" for _, count, label in count_outcomes(items))


def get_violated_rules(result: Result) -> list[RuleResult]:
    """Returns each root cause, followed by its consequences."""
    rules = {rule.id: rule for rule in result.rules}
    return [
        rules[rule_id]
        for cause in group_by_cause(result.rules)
        for rule_id in (cause.rule, *cause.consequences)
    ]


def format_cause(rule: RuleResult, rules: Iterable[RuleResult]) -> str:
    """Says which rule explains the violation of `rule`, or which of `rules` it explains."""
    if rule.caused_by:
        return f"A consequence of {rule.caused_by}."
    rule_ids = [other.id for other in rules if other.caused_by == rule.id]
    return f"The root cause of {', '.join(rule_ids)}." if rule_ids else ""


def group_unevaluated_rules(rules: Iterable[RuleResult]) -> dict[tuple[str, str], list[str]]:
    """Returns rule ids by outcome and reason."""
    rule_ids = defaultdict(list)
    for rule in rules:
        if rule.outcome not in EVALUATED_OUTCOMES:
            rule_ids[rule.outcome, rule.reason].append(rule.id)
    return dict(sorted(rule_ids.items()))


def format_location(violation: Violation) -> str:
    time = "" if violation.at_s is None else f" at {violation.at_s:.3f} s"
    return f"{violation.scenario}, stream {violation.stream}{time}" if violation.stream else ""


def _format_violation(violation: Violation) -> str:
    lines = [f"expected  {violation.expected}", f"observed  {violation.observed}"]
    if violation.stream:
        lines.append(f"where     {format_location(violation)}")
    lines += [f"        {event}" for event in violation.events]
    details = {"session": violation.session_id, "trace": violation.trace, "rerun": violation.rerun}
    return "\n".join(lines + [f"{label:10}{value}" for label, value in details.items() if value])


def format_failure(rule: RuleResult, max_violations: int = MAX_VIOLATIONS_SHOWN) -> str:
    blocks = [_format_violation(violation) for violation in rule.violations[:max_violations]]
    if (omitted_count := rule.violation_count - max_violations) > 0:
        blocks.append(f"and {format_count(omitted_count, 'more violation')}")
    return "\n\n".join(blocks)


def format_timestamp(timestamp: str) -> str:
    return timestamp.replace("T", " ", 1).replace("+00:00", " UTC")


def format_target(result: Result) -> str:
    target = result.target
    parts = [target.name if target.name == target.address else f"{target.name} {target.address}"]
    parts += ["TLS"] * target.tls
    parts += [f"schema from {target.schema_source}"] if target.schema_source else []
    parts += [f"engine {target.engine}"] if target.engine else []
    return ", ".join(part.strip() for part in parts)


def format_changed_thresholds(thresholds: Thresholds) -> str:
    defaults = msgspec.structs.asdict(Thresholds())
    changes = [
        f"{name} {value:g} {get_unit(name)} (default {defaults[name]:g} {get_unit(name)})"
        for name, value in msgspec.structs.asdict(thresholds).items()
        if value != defaults[name]
    ]
    return ", ".join(changes) or "all defaults"


def format_pairs(values: Mapping[str, object], *excluded_keys: str) -> str:
    """Returns "key=value" pairs, without the empty values."""
    return ", ".join(
        f"{key}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for key, value in values.items()
        if key not in excluded_keys and value not in (None, "", (), [], {})
    )


def _format_languages(result: Result) -> str:
    """Returns the language pairs under test or, for MLLP, the spoken language."""
    match result.options:
        case {"pairs": _} if isinstance(result, LoadResult) and result.profile.languages:
            return ", ".join(result.profile.languages)
        case {"pairs": [tested_pair, *_]}:
            return str(tested_pair)
        case {"language": language}:
            return str(language)
    return ""


def get_test_conditions(result: Result) -> dict[str, str]:
    """Returns, by label, what a conformance statement must state. Omits unknown values."""
    conditions = {
        "Date": format_timestamp(result.started_at),
        "Target": format_target(result),
        "Protocol": result.protocol,
        "Suite": result.suite if isinstance(result, CheckResult) else "",
        "Profile": result.profile.name if isinstance(result, LoadResult) else "",
        "Languages": _format_languages(result),
        "Options": format_pairs(result.options),
        "Bounds": format_changed_thresholds(result.bounds),
        "Versions": ", ".join(f"{name} {version}" for name, version in result.versions.items()),
    }
    return {label: value for label, value in conditions.items() if value}


def iter_caveats(result: Result | Comparison) -> Iterator[tuple[str, str]]:
    """Yields the title and text of each limit on the validity of `result`."""
    targets = [r.target for r in result.runs] if isinstance(result, Comparison) else [result.target]
    run_numbers = [str(number) for number, target in enumerate(targets, 1) if target.simulated]
    if len(run_numbers) == len(targets):
        yield "Simulated engine", "No model ran, so real recognition was not measured."
    elif run_numbers:
        runs = "run" if len(run_numbers) == 1 else "runs"
        yield "Simulated engine", f"No model ran in {runs} {', '.join(run_numbers)}."
    if isinstance(result, Comparison):
        is_synthetic_load = any(run.synthetic_audio for run in result.runs)
    else:
        is_synthetic_load = isinstance(result, LoadResult) and result.audio.synthetic
    if is_synthetic_load:
        yield "Synthetic audio", "The bundled clips are clean, short and repeated, unlike real use."
    elif isinstance(result, CheckResult):
        yield "Synthetic audio", "The bundled scenarios use synthesised voices."


def get_unit(name: str) -> str:
    """Returns the unit in the suffix of a metric or bound: "ms/min" for `_ms_per_min`."""
    match = re.search(r"_(m?s(?:_per_[a-z]+)?)$", name)
    return match[1].replace("_per_", "/") if match else ""


def format_percentile(value: float | None, summary: PercentileSummary, unit: str = "") -> str:
    if value is None:
        return "miss" if summary.missed else "-"
    return f"{value:,.1f} {unit}".strip()


def format_audio_duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def format_slo_expression(slo: SloResult) -> str:
    """Returns the SLO in `--slo` syntax, with the limit of a rate as a percentage."""
    if slo.percentile is not None:
        return slo.slo
    return re.sub(r"(?<==)[\d.]+$", f"{slo.limit * 100:.10g}%", slo.slo)


def format_slo_observation(slo: SloResult) -> str:
    if slo.observed is None:
        return ""
    # Not rounded further, or a value just over the limit could appear equal to it.
    if slo.percentile is None:
        return f"{slo.observed * 100:.10g}%"
    return f"{slo.observed:,.10g} {get_unit(slo.metric)}".strip()


def format_level(level: CapacityLevel) -> str:
    details = [
        f"{name} p95 {format_percentile(summary.p95, summary, get_unit(name))}"
        for name, summary in list(level.metrics.items())[:1]
    ]
    label = "confirming" if level.confirming else "level"
    streams, outcome = format_count(level.streams, "stream"), format_outcome(level.outcome)
    return f"{label:10} {streams:>14}  {outcome}  {'; '.join(details + level.broke)}"


def format_first_failure(result: CapacityResult) -> str:
    streams = format_count(result.failing_streams or 0, "stream")
    return f"First failure, at {streams}: {result.broke_first[0]}"


def format_stream_counts(streams: StreamCounts) -> str:
    return (
        f"{streams.started:,} started, {streams.completed:,} completed, "
        f"{streams.failed:,} failed, {streams.cancelled:,} cancelled"
    )


def format_generator_stats(generator: GeneratorStats) -> str:
    lateness = generator.send_lateness_ms
    return (
        f"{format_count(generator.workers, 'worker')}, {generator.cpu_seconds:.1f} s of CPU, "
        f"p99 send lateness {format_percentile(lateness.p99, lateness, 'ms')}, longest pause "
        f"{generator.longest_pause_ms:.0f} ms, {generator.sent_mbit_s:g} Mbit/s sent"
    )
