"""Compares rule outcomes with the baseline, and decides the verdict of a comparison."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from harness.compare.inputs import (
    LoadedResult,
    find_definition_mismatch,
    find_incompatibilities,
    find_rule_set_mismatches,
    read_results,
)
from harness.compare.statistics import (
    ASSUMED_NOISE,
    CAPACITY_METRIC,
    MIN_CHANGE,
    Exclusion,
    compare_metrics,
)
from harness.core.evaluation import Outcome
from harness.results.common import EVALUATED_OUTCOMES, Result, compute_verdict, format_count
from harness.results.comparison import (
    ComparedRun,
    Comparison,
    MetricComparison,
    RuleChange,
    RuleComparison,
    format_amount,
    format_change,
)
from harness.results.load import CapacityResult, LoadResult
from harness.support.errors import UsageError

Outcomes = Sequence[Outcome | None]

MIN_EFFECT = 0.10
# A pass requires a noise margin of at most this fraction of the primary metric.
MAX_TOLERATED_NOISE = 0.5
VIOLATED_OUTCOMES = frozenset(EVALUATED_OUTCOMES) - {"pass"}


def compare_rule_outcomes(
    results: Sequence[Result], baseline_count: int, *, are_repeats: bool
) -> list[RuleComparison]:
    """If `are_repeats`, the candidates are runs of one build; otherwise each is independent."""
    by_run = [{rule.id: rule for rule in result.rules} for result in results]
    rows = []
    for rule in {rule_id: rule for rules in by_run for rule_id, rule in rules.items()}.values():
        outcomes = [rules[rule.id].outcome if rule.id in rules else None for rules in by_run]
        rows.append(
            RuleComparison(
                id=rule.id,
                group=rule.group,
                level=rule.level,
                statement=rule.statement,
                outcomes=outcomes,
                change=_classify_rule_change(
                    outcomes[:baseline_count], outcomes[baseline_count:], are_repeats
                ),
            )
        )
    return rows


def _classify_rule_change(before: Outcomes, after: Outcomes, are_repeats: bool) -> RuleChange:
    if "fail" in after and VIOLATED_OUTCOMES.isdisjoint(before):
        return "regressed"  # also where the baseline did not evaluate the rule
    if set(before) != {"pass"}:
        was_violated = not VIOLATED_OUTCOMES.isdisjoint(before)
        return "improved" if was_violated and set(after) == {"pass"} else "same"
    if (all if are_repeats else any)(outcome not in EVALUATED_OUTCOMES for outcome in after):
        return "unjudged"
    return "weakened" if {"warn", "known-failure"} & set(after) else "same"


def compare_results(paths: Sequence[Path], min_effect: float = MIN_EFFECT) -> Comparison:
    groups = [read_results(path) for path in paths]
    files = Counter(run.path.resolve() for group in groups for run in group)
    if duplicate := next((file for file, count in files.items() if count > 1), None):
        raise UsageError(f"{duplicate} is given more than once. Compare different runs.")
    return compare_groups(groups, min_effect)


def compare_groups(
    groups: Sequence[Sequence[LoadedResult]], min_effect: float = MIN_EFFECT
) -> Comparison:
    first, *others = runs = [run for group in groups for run in group]
    if other_kind := next((run for run in others if run.kind != first.kind), None):
        raise UsageError(
            f"{first} is a result of {first.kind}, and {other_kind} of {other_kind.kind}. "
            "Compare results of one kind."
        )
    if first.kind == "check":
        groups = [[run] for run in runs]
    if len(groups) < 2 or (len(groups) > 2 and first.kind != "check"):
        raise UsageError(
            "Give two or more results of check, or one baseline and one candidate of load or "
            "capacity. For repeated runs, give a directory that contains them."
        )
    comparison = Comparison(
        kind=first.kind,
        min_effect=min_effect,
        runs=[_summarise_run(index, run) for index, group in enumerate(groups) for run in group],
    )
    if len(protocols := sorted({run.result.protocol for run in runs})) > 1:
        comparison.problems.append(f"The runs differ in protocol: {', '.join(protocols)}.")
    elif first.kind == "check":
        _compare_checks(comparison, runs)
    else:
        _compare_loads(comparison, runs, len(groups[0]))
    if simulated := [str(run) for run in runs if run.result.target.simulated]:
        run_names = "every run" if len(simulated) == len(runs) else ", ".join(simulated)
        comparison.notes.append(f"The engine was simulated in {run_names}: no model ran.")
    comparison.verdict = compute_verdict(
        failed=bool(comparison.regressions), problems=comparison.problems
    )
    comparison.summary = _format_summary(comparison)
    return comparison


def _summarise_run(group_index: int, run: LoadedResult) -> ComparedRun:
    result = run.result
    levels = result.levels if isinstance(result, CapacityResult) else []
    return ComparedRun(
        side=group_index,
        path=str(run),
        target=result.target,
        started_at=result.started_at,
        verdict=result.verdict,
        summary=result.summary,
        synthetic_audio=isinstance(result, LoadResult) and result.audio.synthetic,
        windows=result.windows if isinstance(result, LoadResult) else [],
        levels=[msgspec.structs.replace(level, telemetry=None) for level in levels],
    )


def _compare_checks(comparison: Comparison, runs: Sequence[LoadedResult]) -> None:
    _compare_rules(comparison, runs, 1)
    if not any(row.outcomes[0] == "pass" for row in comparison.rules):
        comparison.problems.append(f"No rule passed in {runs[0]}, so none could regress.")
    comparison.problems += find_rule_set_mismatches([(str(run), run.result) for run in runs])
    baseline, *candidates = runs
    if baseline.result.verdict == "none":
        comparison.notes.append(f"{baseline} had no verdict. {' '.join(baseline.result.problems)}")
    for run in candidates:
        if run.result.verdict == "none" or run.result.problems:
            problems = " ".join(run.result.problems) or f"{run.result.summary}."
            comparison.problems.append(f"{run} is inconclusive: {problems}")
    for row in comparison.rules:
        if row.outcomes[0] == "known-failure" and "fail" in row.outcomes:
            comparison.problems.append(
                f"{row.id} was a known failure in the baseline, and now fails. Either it fails in "
                "another scenario, or the runs had different --known-failures files."
            )


def _compare_rules(
    comparison: Comparison, runs: Sequence[LoadedResult], baseline_count: int
) -> None:
    results = [run.result for run in runs]
    comparison.rules = compare_rule_outcomes(
        results, baseline_count, are_repeats=comparison.kind != "check"
    )
    candidates = runs[baseline_count:]
    unevaluated_ids = [row.id for row in comparison.rules if row.change == "unjudged"]
    for row in comparison.rules:
        outcomes = zip(candidates, row.outcomes[baseline_count:], strict=True)
        locations = ", ".join(f"{o or 'absent'} in {run}" for run, o in outcomes if o != "pass")
        if row.change in ("regressed", "weakened"):
            messages = comparison.regressions if row.change == "regressed" else comparison.notes
            state = "passed" if "pass" in row.outcomes[:baseline_count] else "was not evaluated"
            messages.append(f"{row.id} {state} in the baseline; now {locations}.")
    if unevaluated_ids:
        # Under load, a rule's precondition may not occur, by chance.
        messages = comparison.problems if comparison.kind == "check" else comparison.notes
        messages.append(
            f"Passed in the baseline, but no longer evaluated: {', '.join(unevaluated_ids)}."
        )


def _compare_loads(
    comparison: Comparison, runs: Sequence[LoadedResult], baseline_count: int
) -> None:
    loads = [(str(run), run.result) for run in runs if isinstance(run.result, LoadResult)]
    comparison.problems += find_incompatibilities(loads)
    if comparison.problems:
        return
    comparison.problems += [*find_definition_mismatch(loads), *find_rule_set_mismatches(loads)]
    if comparison.problems:
        # The load was the same, so rule outcomes are comparable although metrics are not.
        _compare_rules(comparison, runs, baseline_count)
        return
    results = [result for _, result in loads]
    before, after = results[:baseline_count], results[baseline_count:]
    comparison.primary_metric = before[0].primary_metric
    comparison.measures = compare_metrics(before, after, comparison.min_effect)
    if _has_unbounded_capacity(before, after):
        comparison.measures[0].change = "not-judged"
        comparison.measures[0].reason = Exclusion.SEARCH_LIMIT
    for measure in comparison.measures:
        if measure.change == "regressed":
            comparison.regressions.append(f"{format_change(measure)}.")
        elif measure.change == "unproven":
            comparison.notes.append(
                f"{format_change(measure)}, within the noise margin. Add runs to confirm it."
            )
    for slo in sorted(_find_consistent_slos(before, "pass") & _find_consistent_slos(after, "fail")):
        comparison.regressions.append(f"{slo} passed in all baseline runs and now fails in all.")
    _compare_rules(comparison, runs, baseline_count)
    comparison.problems += _find_insensitive_metrics(comparison)
    comparison.problems += _find_undecided_changes(comparison)
    comparison.problems += [f"{name}: {text}" for name, run in loads for text in run.problems]
    comparison.notes += _collect_caveats(loads, baseline_count)


def _find_consistent_slos(results: Sequence[LoadResult], outcome: str) -> set[str]:
    return set.intersection(*({s.slo for s in r.slos if s.outcome == outcome} for r in results))


def _has_unbounded_capacity(before: Sequence[LoadResult], after: Sequence[LoadResult]) -> bool:
    """A search in which no level failed gives only a lower bound on the capacity."""
    baseline_capacity = max(
        (r.capacity_streams or 0 for r in before if isinstance(r, CapacityResult)), default=0
    )
    searches = (result for result in after if isinstance(result, CapacityResult))
    return any(
        s.failing_streams is None and (s.capacity_streams or 0) < baseline_capacity
        for s in searches
    )


def _find_insensitive_metrics(comparison: Comparison) -> Iterator[str]:
    """A pass requires a test of the primary metric, within MAX_TOLERATED_NOISE."""
    name = CAPACITY_METRIC if comparison.kind == "capacity" else f"{comparison.primary_metric}.p50"
    primary = next((measure for measure in comparison.measures if measure.name == name), None)
    if primary is None or primary.change == "not-judged":
        yield f"{name} could not be compared: {primary.reason if primary else 'it has no samples'}."
    elif primary.change in ("same", "unproven") and _is_insensitive(primary):
        yield (
            f"The runs are too noisy: the noise margin of {name} is "
            f"{format_amount(primary, primary.noise)}, over {MAX_TOLERATED_NOISE:.0%} of its "
            "baseline. Use longer runs or more runs."
        )


def _find_undecided_changes(comparison: Comparison) -> Iterator[str]:
    """Large changes that cannot be shown to be regressions, and that a pass would hide."""
    for measure in comparison.measures:
        is_median = measure.name.endswith(".p50") and measure.unit == "ms"
        is_rate = measure.unit == "share" and not measure.name.endswith(".missed")
        if measure.reason is Exclusion.UNMAPPED_STATUSES:
            yield (
                f"{format_change(measure)}: the translation statuses differ from the baseline. "
                "Map the statuses to tiers with `statuses` in the target file."
            )
        elif measure.reason is Exclusion.NO_LONGER_MEASURED and (is_median or is_rate):
            yield f"{measure.name} has samples in the baseline and none in any candidate."
        elif (
            is_median
            and measure.change in ("unproven", "not-judged")
            and _is_much_worse(measure, comparison.min_effect)
        ):
            yield (
                f"{format_change(measure)}, but the samples are too few or too noisy to show a "
                "regression. Use more streams, longer runs, or more runs."
            )


def _is_much_worse(measure: MetricComparison, min_effect: float) -> bool:
    before, after = measure.before_mean, measure.after_mean
    if before is None or after is None:
        return False
    return after - before > max(
        max(MAX_TOLERATED_NOISE, min_effect) * abs(before), MIN_CHANGE[measure.unit]
    )


def _is_insensitive(measure: MetricComparison) -> bool:
    max_noise = max(MAX_TOLERATED_NOISE * abs(measure.before_mean or 0), measure.min_effect or 0)
    return (measure.noise or 0) > max_noise


def _collect_caveats(loads: Sequence[tuple[str, LoadResult]], baseline_count: int) -> Iterator[str]:
    if len(loads) == 2:
        yield (
            "With one baseline and one candidate, the noise between runs is unknown and is "
            f"assumed to be {ASSUMED_NOISE:.0%} of each value. Use 3 or more of each to measure it."
        )
    for name, result in loads[baseline_count:]:
        if result.verdict == "fail":
            yield f"{name} has a failing verdict of its own: {result.summary}"
    for name, result in loads:
        if isinstance(result, CapacityResult) and result.failing_streams is None:
            yield f"No level failed in {name}, so its capacity may be higher."
    if len({result.versions.get("hibiki-harness") for _, result in loads}) > 1:
        yield "The runs were made by different versions of the harness."


def _format_summary(comparison: Comparison) -> str:
    baseline_count = sum(run.side == 0 for run in comparison.runs)
    baselines = format_count(baseline_count, f"baseline {comparison.kind} run")
    candidates = format_count(len(comparison.runs) - baseline_count, "candidate")
    regressions = format_count(len(comparison.regressions), "regression")
    headlines = {
        "pass": "pass, no regression",
        "fail": f"fail, {regressions}",
        "none": "no verdict",
    }
    return f"{headlines[comparison.verdict]}; {baselines}, {candidates}"
