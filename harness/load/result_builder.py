"""Builds a load stage's result, and withholds SLO verdicts whose measurements are invalid."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from harness.load.aggregator import (
    ADD_WORKERS_HINT,
    SEND_LATENESS_METRIC,
    LoadStageState,
    WindowTotals,
    summarise_histograms,
)
from harness.protocol.metrics import CONFLICTS, LOCATED_BY, UNANSWERED
from harness.protocol.rule_selection import get_added_rule_ids
from harness.protocol.workload import ENGINE_METRICS
from harness.results.causes import group_by_cause
from harness.results.common import (
    compute_verdict,
    find_unverified_groups,
    format_count,
    format_summary,
    get_versions,
)
from harness.results.load import GeneratorStats, LoadResult, Rate, SloResult
from harness.results.rule_outcomes import build_rule_results, find_unmet_requirements
from harness.results.slo import WITHIN_SLO, Slo, evaluate_percentile_slo, evaluate_rate_slo
from harness.results.statistics import MISS, Histogram

MIN_REPORTED_BLOCKED_RATIO = 0.01
MAX_REPORTED_ADDRESSES = 10

REPORTED_PERCENTILES = (50, 95, 99)
# The generator's delay may move a percentile by the larger of these.
MAX_SHIFT_FRACTION, MAX_SHIFT_MS = 0.05, 25
HISTOGRAM_ERROR_FRACTION = 0.01  # covers the rounding of a value to its bucket
# Later than this fraction of an SLO's limit, the load was not sent as the profile specifies.
MAX_LATENESS_FRACTION = 0.1
# Beyond this, requests also queue in the worker's buffers, which extended thresholds do not cover.
MIN_OVERLOAD_LATENESS_MS = 1000
# A higher fraction of wrongly located sentences could move p99.
MAX_CONFLICT_FRACTION = 0.01
# Of the audio that the VAD selected. Above it, lost speech is more likely than music.
MAX_NON_SPEECH_FRACTION = 2 / 3
SUBTITLES_REMEDY = "Subtitles beside the audio would show which parts are speech"


def build_load_result(
    state: LoadStageState, started_at: str, seconds: float, problems: Sequence[str] = ()
) -> LoadResult:
    """`problems` are the reasons for which the stage is incomplete."""
    setup, aggregator, workload = state.setup, state.aggregator, state.workload
    measured = aggregator.sum_overall()
    lateness = measured.histograms.pop(SEND_LATENESS_METRIC, Histogram())
    names = (*workload.metrics, *ENGINE_METRICS)
    histograms = {name: measured.histograms[name] for name in names if name in measured.histograms}
    rules = build_rule_results(
        state.protocol.rules,
        aggregator.rule_totals,
        setup,
        has_complete_stream=bool(aggregator.totals.streams.completed),
    )
    result = LoadResult(
        command="load",
        verdict="none",
        summary="",
        protocol=setup.protocol,
        target=setup.target,
        started_at=started_at,
        seconds=round(seconds, 2),
        versions=get_versions(),
        bounds=setup.settings.thresholds,
        rules=rules,
        excluded_rules=list(setup.skipped_rules),
        profile=state.profile,
        options=setup.settings.options,
        audio=(audio := setup.audio.summarise()),
        audio_seconds=round(aggregator.audio_s, 2),
        audio_reuse=round(audio.compute_reuse(aggregator.audio_s), 2),
        streams=aggregator.totals.streams,
        primary_metric=workload.primary_metric,
        latency_definition=2,
        metrics=summarise_histograms(histograms),
        histograms=histograms,
        rates=aggregator.totals.compute_rates(),
        counts=aggregator.counts,
        slos=[_evaluate_slo(slo, measured, aggregator.totals) for slo in state.slos],
        generator=_build_generator_stats(state, lateness),
        windows=list(aggregator.iter_windows()),
        by_stream_age=aggregator.summarise_by_stream_age(),
        by_backend={
            address: summarise_histograms(h) for address, h in sorted(aggregator.by_backend.items())
        },
        collapsed_at_s=state.collapsed_at_s,
        trace_paths=state.trace_paths,
    )
    result.problems = [*problems, *aggregator.problems]
    is_located = _check_sentence_locations(state, result)
    _check_generator_delay(state, result, lateness)
    _check_undetermined_losses(state, result)
    if not is_located:
        result.collapsed_at_s = None
    result.causes = group_by_cause(rules)
    result.unverified = find_unverified_groups(rules)
    result.problems = result.problems or list(_find_missing_evidence(state, result))
    result.problems += find_unmet_requirements(setup, rules)
    if has_collapsed := _has_collapsed(result):
        result.problems.append(
            f"The target collapsed: from {state.collapsed_at_s:g} s on, most samples of "
            f"{workload.primary_metric} were missing or over the SLO limit."
        )
    outcomes = [rule.outcome for rule in rules] + [slo.outcome for slo in result.slos]
    has_failed = "fail" in outcomes or has_collapsed
    result.verdict = compute_verdict(failed=has_failed, problems=result.problems)
    result.notes = [*state.notes, *_collect_notes(state, result)]
    scope = f"{state.profile.name} profile, {format_count(state.profile.streams, 'stream')}"
    result.summary = format_load_summary(result, scope)
    return result


def format_load_summary(result: LoadResult, scope: str) -> str:
    summary = format_summary(
        result,
        scope,
        failed_slos=[slo.slo for slo in result.slos if slo.outcome == "fail"],
        other_failure=f"collapsed at {result.collapsed_at_s:g} s" if _has_collapsed(result) else "",
    )
    return f"{summary}; synthetic audio" if result.audio.synthetic else summary


def _has_collapsed(result: LoadResult) -> bool:
    return result.collapsed_at_s is not None and result.generator.is_on_schedule


def _evaluate_slo(slo: Slo, measured: WindowTotals, totals: WindowTotals) -> SloResult:
    if slo.percentile is None:
        return evaluate_rate_slo(slo, totals.compute_rates().get(slo.metric))
    return evaluate_percentile_slo(slo, measured.histograms.get(slo.metric, Histogram()))


def _build_generator_stats(state: LoadStageState, lateness: Histogram) -> GeneratorStats:
    aggregator = state.aggregator
    usage, seconds = aggregator.usage, aggregator.until_s or 1
    return GeneratorStats(
        cpu_seconds=round(usage.cpu_s + state.overhead_cpu_s, 3),
        send_lateness_ms=lateness.summarise(),
        workers=len(aggregator.cpu_s_by_worker),
        workers_lost=state.failed_worker_count,
        busiest_worker_cpu=round(max(aggregator.cpu_s_by_worker.values(), default=0) / seconds, 3),
        worker_memory_mb=round(aggregator.memory_bytes / 1e6, 1),
        paused_s=round(usage.paused_s, 3),
        longest_pause_ms=round(aggregator.longest_pause_s * 1000, 1),
        back_pressure=round(usage.window_blocked_s / (usage.stream_s or 1), 4),
        link_full=round(usage.socket_blocked_s / (usage.stream_s or 1), 4),
        sent_mbit_s=round(usage.bytes_sent * 8e-6 / seconds, 2),
        received_mbit_s=round(usage.bytes_received * 8e-6 / seconds, 2),
    )


def _find_missing_evidence(state: LoadStageState, result: LoadResult) -> Iterator[str]:
    invalid_s, measured_s = (
        sum(window.until_s - window.from_s for window in result.windows if window.state == name)
        for name in ("void", "measured")
    )
    if invalid_s > measured_s:
        yield (
            f"{format_count(state.failed_worker_count, 'worker')} failed, so {invalid_s:.0f} s of "
            f"the run are invalid and only {measured_s:.0f} s were measured."
        )
    elif result.primary_metric not in result.metrics:
        yield f"No response after the warm-up gave a sample of {result.primary_metric}."
    else:
        for slo in result.slos:
            if slo.outcome == "none":
                remedy = " Run more streams, or for longer." if slo.samples else ""
                yield f"No verdict on {slo.slo}: {slo.reason}.{remedy}"
    unexercised = {r.id for r in result.rules if (r.level, r.outcome) == ("must", "not-exercised")}
    if unexercised and (rule_ids := unexercised.intersection(get_added_rule_ids(state.protocol))):
        yield f"Must-rules from --rules had no evidence: {', '.join(sorted(rule_ids))}."


def _collect_notes(state: LoadStageState, result: LoadResult) -> Iterator[str]:
    generator = result.generator
    counts = {
        rule_id: totals.counts for rule_id, totals in state.aggregator.rule_totals.rules.items()
    }
    yield from state.protocol.get_notes(counts)
    yield from state.workload.get_notes(result.counts)
    if result.audio_reuse > 1:
        yield (
            f"The audio was sent {result.audio_reuse:.1f} times, and a server's caches may lower "
            "the latency of repeats. Add more with --audio."
        )
    if unanswered_s := state.aggregator.speech_losses.sum_unanswered_spans_s():
        yield (
            f"No stream got a sentence for {unanswered_s:.1f} s of the audio that may be speech. "
            "It has no transcript of several words, so it is treated as music or noise."
        )
    for address, reason in list(state.unreachable.items())[:MAX_REPORTED_ADDRESSES]:
        yield f"The address {address} was intermittently unreachable: {reason}."
    if generator.workers_lost:
        invalid_count = sum(window.state == "void" for window in result.windows)
        yield (
            f"{format_count(generator.workers_lost, 'worker')} failed, so the metrics exclude "
            f"{format_count(invalid_count, 'window')}."
        )
    if _was_overloaded(generator):
        return  # its own bursts fill the flow-control windows and the sockets
    if generator.back_pressure >= MIN_REPORTED_BLOCKED_RATIO:
        yield f"The server withheld flow-control window {generator.back_pressure:.0%} of the time."
    if generator.link_full >= MIN_REPORTED_BLOCKED_RATIO:
        yield (
            f"Sockets were full {generator.link_full:.0%} of the time, at {generator.sent_mbit_s:g}"
            " Mbit/s: the network link is full, or the server is not reading from it."
        )


def _check_generator_delay(state: LoadStageState, result: LoadResult, lateness: Histogram) -> None:
    """Latency counts from capture times, so it includes the generator's own delay."""
    cause = _find_percentile_shift(result, lateness) or _find_schedule_error(result, lateness)
    result.generator.is_on_schedule = not (cause or state.aggregator.is_overloaded)
    for slo in () if result.generator.is_on_schedule else result.slos:
        slo.outcome, slo.reason = "none", "the load generator fell behind its send schedule"
    for rule in result.rules if _was_overloaded(result.generator) else ():
        if rule.outcome in ("fail", "warn", "known-failure"):
            rule.outcome = "not-exercised"
            rule.reason = "the overloaded load generator may have caused its violations"
    if cause and not state.aggregator.is_overloaded:
        result.problems.append(
            f"The load generator fell behind its send schedule: {cause}. {ADD_WORKERS_HINT}"
        )


def _was_overloaded(generator: GeneratorStats) -> bool:
    delay_ms = max(generator.longest_pause_ms, generator.send_lateness_ms.max or 0)
    return not generator.is_on_schedule and delay_ms >= MIN_OVERLOAD_LATENESS_MS


def _compute_max_shift_ms(latency: Histogram, percentile: float, lateness: Histogram) -> float:
    """How much of the latency at `percentile` could be the generator's delay.

    If k samples were delayed by more than d, the true value is at least the measured value k ranks
    lower, minus d. A stall delays both sends and reads, so k is twice the sends' proportion.
    It counts only the samples that are high enough for the longest delay to affect the percentile.
    """
    sample_count, send_count = latency.count, lateness.count
    rank = max(math.ceil(round(sample_count * percentile / 100, 6)), 1)
    if not (sample_count and send_count) or (measured := latency.get_value_at_rank(rank)) == MISS:
        return 0
    lowest_ms = measured - max(lateness.max or 0, 0) - measured * HISTOGRAM_ERROR_FRACTION
    sample_count -= bisect_left(range(1, rank), lowest_ms, key=latency.get_value_at_rank)
    shift_ms, delayed_count = math.inf, 0
    while delayed_count < rank:
        late_fraction = min((delayed_count + 0.5) / sample_count, 1) / 2
        late_send_count = int(late_fraction * send_count)
        delay_ms = lateness.get_value_at_rank(send_count - late_send_count)
        shift_ms = min(
            shift_ms, measured - latency.get_value_at_rank(rank - delayed_count) + delay_ms
        )
        delayed_count += 1 + delayed_count // 4
    return shift_ms


def _find_percentile_shift(result: LoadResult, lateness: Histogram) -> str:
    slo_percentiles = [
        (slo.metric, slo.percentile) for slo in result.slos if slo.metric.endswith("_ms")
    ]
    metrics = dict.fromkeys([result.primary_metric, *(metric for metric, _ in slo_percentiles)])
    reported = [(metric, percentile) for metric in metrics for percentile in REPORTED_PERCENTILES]
    for metric, percentile in (*slo_percentiles, *reported):
        if percentile is not None and (latency := result.histograms.get(metric)):
            value = latency.get_percentile(percentile) or 0
            limit_ms = max(value * MAX_SHIFT_FRACTION, MAX_SHIFT_MS)
            if (shift_ms := _compute_max_shift_ms(latency, percentile, lateness)) > limit_ms:
                return (
                    f"its delay may account for {shift_ms:.0f} ms of the {value:.0f} ms at "
                    f"{metric} p{percentile:g} (limit: {limit_ms:.0f} ms)"
                )
    return ""


def _find_schedule_error(result: LoadResult, lateness: Histogram) -> str:
    for slo in result.slos:
        if slo.percentile is not None and slo.metric.endswith("_ms"):
            percentile = max(slo.percentile, 99)
            lateness_ms = lateness.get_percentile(percentile) or 0
            if lateness_ms > (limit_ms := max(slo.limit * MAX_LATENESS_FRACTION, MAX_SHIFT_MS)):
                return (
                    f"sends were {lateness_ms:.0f} ms late at p{percentile:g} "
                    f"(limit: {limit_ms:.0f} ms for the SLO {slo.slo})"
                )
    return ""


def _check_sentence_locations(state: LoadStageState, result: LoadResult) -> bool:
    """Removes the metrics that depend on sentence positions in the audio, if those conflict.

    Returns whether the metrics are valid.
    """
    conflicts = result.counts.get(CONFLICTS, {})
    conflict_count = sum(conflicts.values())
    sentence_count = sum(result.counts.get(LOCATED_BY, {}).values())
    if conflict_count <= sentence_count * MAX_CONFLICT_FRACTION:
        return True
    invalid_names = (*state.workload.located_metrics, UNANSWERED, WITHIN_SLO)
    tables: tuple[dict[str, Any], ...] = (
        *(result.metrics, result.histograms, result.rates),
        *(window.metrics for window in result.windows),
        *(window.rates for window in result.windows),
        *result.by_stream_age.values(),
        *result.by_backend.values(),
    )
    for table in tables:
        for name in invalid_names:
            table.pop(name, None)
    for slo in result.slos:
        if slo.metric in invalid_names:
            slo.outcome, slo.observed, slo.samples = "none", None, 0
            slo.reason = "the server's sentences could not be located in the audio"
    cause = max(conflicts, key=conflicts.__getitem__)
    result.problems.append(
        f"{result.primary_metric} cannot be measured: for {conflict_count} of {sentence_count} "
        f"sentences, {cause}. {state.workload.location_remedy}"
    )
    return False


def _check_undetermined_losses(state: LoadStageState, result: LoadResult) -> None:
    """An SLO does not pass if it would fail were the undetermined spans speech."""
    tracker = state.aggregator.speech_losses
    speech_s = result.rates[UNANSWERED].denominator if UNANSWERED in result.rates else 0
    ignored_s = tracker.sum_pending_losses_s()
    if speech_s and ignored_s > (ignored_s + speech_s) * MAX_NON_SPEECH_FRACTION:
        result.problems.append(
            f"No stream got a sentence for {ignored_s / (ignored_s + speech_s):.0%} of the audio "
            f"that may be speech (limit: {MAX_NON_SPEECH_FRACTION:.0%}). {SUBTITLES_REMEDY}."
        )
    losses = tracker.list_undetermined_losses()
    lost_s = sum(loss.duration_s for loss in losses)
    misses = [run for loss in losses for run in loss.misses if run.time >= result.profile.warmup_s]
    for slo, slo_result in zip(state.slos, result.slos, strict=True):
        if not losses or slo_result.outcome != "pass":
            continue
        if slo.metric == UNANSWERED:
            rate = result.rates[UNANSWERED]
            worst_case = evaluate_rate_slo(
                slo, Rate(0, rate.numerator + lost_s, rate.denominator + lost_s)
            )
        elif slo.percentile is not None:
            histogram = Histogram(missed=sum(r.count for r in misses if r.metric == slo.metric))
            histogram.merge(result.histograms[slo.metric])
            worst_case = evaluate_percentile_slo(slo, histogram)
        else:
            continue
        if worst_case.outcome == "fail":
            slo_result.outcome = "none"
            slo_result.reason = (
                f"{lost_s:.0f} s of audio got no sentence and no other stream sent it, so it may "
                f"be music or lost speech. {SUBTITLES_REMEDY}"
            )
