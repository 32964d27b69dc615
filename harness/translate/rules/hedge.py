"""Rules about hedged requests to the translator tiers, as the translator mock recorded them."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from harness.audio.text_metrics import format_quoted
from harness.core.rules import AggregateViolation, Counts, on
from harness.translate.alignment import Arrival, UtteranceState
from harness.translate.hedge_statistics import (
    NOISE_FACTOR,
    TierSample,
    Trial,
    compute_p90,
    iter_tier_samples,
    list_sentence_latencies,
)
from harness.translate.messages import HedgeCallLog
from harness.translate.rules.audio import MAX_COUNTED_STATUSES, STATUS_CHARACTERS
from harness.translate.rules.base import TranslateRule
from harness.translate.translator_mock.control_api import (
    DROP_WITHIN_S,
    TIER_NAMES,
    TierCall,
    TierName,
    find_tier_markers,
)

# The translator mock may detect a closed connection only after it has received the next call.
CLOSE_DETECTION_DELAY_S = 0.1
# An overloaded server may read two responses together if they are less than this far apart.
MIN_DECISIVE_LEAD_S = 0.75
_TRIAL_PREFIX = "trial:"  # of a counter whose key holds a Trial as JSON
REJECTED_PREFIX = "rejected:"  # of a counter whose key holds a tier's name
FALLBACK_TIERS = TIER_NAMES[1:]

NO_MOCK_SERVER = (
    "the target does not call the translator mock; start the target with --spawn, or point it at "
    "`hibiki-harness tiers` and pass --tiers URL"
)
NO_HEDGE_TEST = (
    "no hedge test on the translator mock produced evidence; if the target calls the mock, set "
    "[translate.tiers] in the target file to distinguish its tiers and any post-stitcher"
)


class HedgeAnalysis:
    """The calls and sentences of one hedge test. Times are seconds after its first call."""

    def __init__(self, call_log: HedgeCallLog, utterance: UtteranceState | None) -> None:
        self.call_log = call_log = replace(
            call_log, calls=_drop_calls_before_primary(call_log.calls)
        )
        self.sentences = sentences = utterance.sentences if utterance else []
        self.first_calls: dict[TierName, TierCall] = {}  # a tier's later calls are retries
        self.response_times: dict[TierName, float] = {}  # of each tier's first non-empty response
        # False if the log includes the calls of a post-stitcher or of a second sentence.
        self.is_attributable = any(call.tier == "primary" for call in call_log.calls)
        latest: dict[TierName, TierCall] = {}
        for call in call_log.calls:
            self.first_calls.setdefault(call.tier, call)
            if previous_call := latest.get(call.tier):
                self.is_attributable &= (
                    previous_call.end_reason != "answered"
                    and get_end_time(previous_call) <= call.at
                )
            latest[call.tier] = call
            if call.end_reason == "answered":
                self.response_times.setdefault(call.tier, get_end_time(call))
        self.first_response_at = min(self.response_times.values(), default=math.inf)
        self.marked_tiers = {
            tier for sentence in sentences for tier in find_tier_markers(sentence.translation)
        }
        self.sentence_latency_s: float | None = None  # from the first result to the only sentence
        if utterance and len(sentences) == 1 and self.response_times and call_log.started_at:
            result_at = call_log.started_at + self.first_response_at
            self.sentence_latency_s = utterance.answered_at - result_at

    @property
    def winner(self) -> TierName | None:
        """The tier whose response the server used, or None unless there is exactly one."""
        return next(iter(self.marked_tiers)) if len(self.marked_tiers) == 1 else None

    @property
    def is_result_empty(self) -> bool:
        return not self.marked_tiers and all(
            sentence.tier == "failed" or sentence.translation.strip() in ("", sentence.source)
            for sentence in self.sentences
        )

    def get_call_delay(self, tier: TierName) -> float | None:
        """Return the seconds from the primary's call to that of `tier`, or None if it had none."""
        call = self.first_calls.get(tier)
        return None if call is None else call.at - self.first_calls["primary"].at

    def get_all_failed_time(self, tier: TierName) -> float:
        """Return when all tiers before `tier` had ended, after which it may be called early."""
        calls = map(self.first_calls.get, TIER_NAMES[: TIER_NAMES.index(tier)])
        return max(math.inf if call is None else get_end_time(call) for call in calls)

    def list_unused_tiers(self) -> list[TierName]:
        """Return the tiers whose result or partial result preceded any that the server used."""
        used_times = (self.response_times.get(tier, math.inf) for tier in self.marked_tiers)
        used_at = min(used_times, default=math.inf)
        return [
            tier
            for tier, call in self.first_calls.items()
            if tier not in self.marked_tiers
            and call.end_reason in ("answered", "abandoned")
            and get_end_time(call) < used_at
        ]

    def describe_outcome(self) -> str:
        return "; ".join(map(str, self.sentences)) or "no sentence was received"


def _drop_calls_before_primary(calls: Sequence[TierCall]) -> tuple[TierCall, ...]:
    """A call that ended before the primary was called is a post-stitcher's, not a hedge."""
    primary_at = min((call.at for call in calls if call.tier == "primary"), default=0.0)
    return tuple(
        call
        for call in calls
        if call.at >= primary_at
        or get_end_time(call)
        > primary_at + CLOSE_DETECTION_DELAY_S * (call.end_reason == "abandoned")
    )


def get_end_time(call: TierCall) -> float:
    return math.inf if call.ended_at is None else call.ended_at


class HedgeRule(TranslateRule):
    optional = NO_HEDGE_TEST
    test_count = 0  # hedge tests on this stream before the current one

    def is_relevant_log(self, call_log: HedgeCallLog) -> bool:
        return call_log.profile is None

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        raise NotImplementedError

    @on(HedgeCallLog)
    def on_call_log(self, call_log: HedgeCallLog) -> None:
        if call_log.started_at is None:  # an older trace; the log was added when it ended
            call_log = replace(call_log, started_at=self.stream.now - call_log.watched_s)
        analysis = HedgeAnalysis(call_log, self.stream.speech.latest)
        if self.is_relevant_log(call_log):
            if call_log.rejected_tier:
                self.record_pass()  # with no evidence, the rule would be not applicable
                self.count(REJECTED_PREFIX + call_log.rejected_tier)
            elif analysis.is_attributable and call_log.is_evidence:
                self.evaluate_hedge(analysis)
        self.test_count += 1

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        return not list_rejected_tiers(counts)


def list_rejected_tiers(counts: Counts) -> list[TierName]:
    return [tier for tier in TIER_NAMES if REJECTED_PREFIX + tier in counts]


class TrialRecorded(NamedTuple):
    """A derived event, from which the controller decides whether to run more hedge tests."""

    rule: type[HedgeTimingRule]
    trial: Trial


class HedgeTimingRule(HedgeRule):
    """Decided on all trials of a run, because load on the machine can delay any single call."""

    expected: ClassVar[str]
    threshold_name: ClassVar[str] = ""  # the key of `bounds` that `expected` refers to, if any
    min_failures: ClassVar[int] = 3

    @property
    def early_s(self) -> float:
        return self.stream.thresholds.hedge_early_ms / 1000

    @property
    def late_s(self) -> float:
        return self.stream.thresholds.hedge_late_ms / 1000

    def record_trial(
        self,
        analysis: HedgeAnalysis,
        tier: TierName,
        at: float,
        excess_s: float,
        timing_error_s: float,
        observed: str,
    ) -> None:
        """`at` is the time in the test of the event that a stall of the server would delay.

        `excess_s` is the time past the limit, and `timing_error_s` is its uncertainty.
        """
        trial = Trial(
            tier,
            (analysis.call_log.started_at or 0) + at,
            max(excess_s, 0),
            timing_error_s,
            analysis.sentence_latency_s,
            is_first_on_stream=not self.test_count,
        )
        self.record_pass()
        self.count(_TRIAL_PREFIX + msgspec.json.encode(trial).decode())
        self.stream.emit(TrialRecorded(type(self), trial))
        if trial.is_failure:
            name = self.threshold_name
            value = name and f" ({name} = {getattr(self.stream.thresholds, name)})"
            self.record_suspected_violation(self.expected + value, observed)

    @classmethod
    def list_samples(cls, trials: Sequence[Trial]) -> list[TierSample]:
        return list(iter_tier_samples(trials, cls.min_failures))

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        if not list_rejected_tiers(counts):
            for sample in cls.list_samples(_decode_trials(counts)):
                if observed := sample.describe_violation():
                    return AggregateViolation(cls.expected, observed)
        return None

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        trials = _decode_trials(counts)
        return (
            super().has_enough_evidence(counts)
            and any(trial.is_success for trial in trials)
            and not any(sample.is_failure_likely for sample in cls.list_samples(trials))
        )


def _decode_trials(counts: Counts) -> list[Trial]:
    return [
        msgspec.json.decode(key.removeprefix(_TRIAL_PREFIX), type=Trial)
        for key, trial_count in counts.items()
        if key.startswith(_TRIAL_PREFIX)
        for _ in range(round(trial_count))
    ]


def _get_scheduled_time(analysis: HedgeAnalysis, tier: TierName) -> float | None:
    """Return the seconds after the primary's call at which `tier` should be called.

    If hedge_delay_s is not declared, the tertiary's time is twice the secondary's measured delay.
    """
    if analysis.call_log.delay_source == "declared":
        return TIER_NAMES.index(tier) * analysis.call_log.delay_s
    delay_s = analysis.get_call_delay("secondary")
    if tier == "tertiary" and delay_s is not None and _is_hedged(analysis, "secondary"):
        return 2 * delay_s
    return None


def _is_hedged(analysis: HedgeAnalysis, tier: TierName) -> bool:
    """Whether `tier`, and each fallback tier before it, was called while an earlier tier ran."""
    return all(
        name in analysis.first_calls
        and analysis.first_calls[name].at < analysis.get_all_failed_time(name)
        for name in FALLBACK_TIERS[: TIER_NAMES.index(tier)]
    )


def _describe_timing(analysis: HedgeAnalysis, tier: TierName, scheduled_s: float) -> str:
    is_declared = analysis.call_log.delay_source == "declared"
    basis = "from hedge_delay_s" if is_declared else "twice the secondary tier's delay"
    return (
        f"the {tier} tier was called {analysis.get_call_delay(tier):.3f} s after the primary; "
        f"its scheduled time was {scheduled_s:.3f} s ({basis})"
    )


class NotEarly(HedgeTimingRule):
    """While an earlier translator tier is running, the secondary tier is not called before
    hedge_delay_s, nor the tertiary before twice hedge_delay_s.
    """

    id = "hedge.not-early"
    level = "must"
    expected = "each tier to be called at most bounds.hedge_early_ms before its scheduled time"
    threshold_name = "hedge_early_ms"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        # Doubling a measured delay doubles its error.
        tolerance_s = self.early_s * (1 if analysis.call_log.delay_source == "declared" else 2)
        for tier in FALLBACK_TIERS:
            scheduled_s = _get_scheduled_time(analysis, tier)
            delay_s = analysis.get_call_delay(tier)
            if scheduled_s is not None and delay_s is not None and _is_hedged(analysis, tier):
                timing_error_s = analysis.first_calls["primary"].timing_error_s
                if analysis.call_log.delay_source != "declared":
                    timing_error_s = 2 * analysis.first_calls["secondary"].timing_error_s
                excess_s = scheduled_s - delay_s - tolerance_s
                observed = _describe_timing(analysis, tier, scheduled_s)
                self.record_trial(analysis, tier, 0, excess_s, timing_error_s, observed)


class NotLate(HedgeTimingRule):
    """If no translator tier has returned a result, the secondary tier is called at hedge_delay_s,
    and the tertiary at twice hedge_delay_s.

    If hedge_delay_s is not given, it is measured, and the 1:2 ratio is evaluated.
    """

    id = "hedge.not-late"
    level = "must"
    expected = "each tier to be called at most bounds.hedge_late_ms after its scheduled time"
    threshold_name = "hedge_late_ms"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        call_log, primary_at = analysis.call_log, analysis.first_calls["primary"].at
        if call_log.delay_source == "unknown":
            self.record_pass()
            self.count("unmeasured")
            return
        for tier in FALLBACK_TIERS:
            scheduled_s = _get_scheduled_time(analysis, tier)
            delay_s = analysis.get_call_delay(tier)
            if delay_s is not None and _is_hedged(analysis, tier):
                self.count(f"gap:{tier}:{round(delay_s * 1000)}")
            if tier == "secondary" and scheduled_s is None and delay_s is None:
                # The tertiary's call shows the undeclared delay of a secondary that was skipped.
                tertiary_delay_s = analysis.get_call_delay("tertiary")
                scheduled_s = tertiary_delay_s and tertiary_delay_s / 2
            if scheduled_s is None:
                continue
            limit = primary_at + scheduled_s + self.late_s
            undecided_until = min(analysis.first_response_at, call_log.watched_s)
            if delay_s is None and undecided_until > limit:
                observed = (
                    f"no call to the {tier} tier, scheduled for {scheduled_s:.3f} s; {call_log}"
                )
                self.record_trial(analysis, tier, limit, undecided_until - limit, 0, observed)
            elif (
                delay_s is not None
                and min(analysis.first_response_at, analysis.get_all_failed_time(tier))
                > primary_at + scheduled_s
            ):
                call = analysis.first_calls[tier]
                observed = _describe_timing(analysis, tier, scheduled_s)
                self.record_trial(
                    analysis, tier, call.at, call.at - limit, call.timing_error_s, observed
                )
        if call_log.delay_source == "measured":
            self.count("measured")


class KeepsRunning(HedgeTimingRule):
    """A translator tier's request stays open when the next tier is called."""

    id = "hedge.keeps-running"
    level = "must"
    expected = "each tier's request to stay open when the next tier is called"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        for tier, next_tier in zip(TIER_NAMES, FALLBACK_TIERS, strict=False):
            call, next_call = analysis.first_calls.get(tier), analysis.first_calls.get(next_tier)
            if call is None or next_call is None:
                continue
            # The server may cancel this request as soon as any tier has returned a result.
            limit = min(next_call.at + self.late_s, analysis.first_response_at)
            if get_end_time(call) >= limit or call.end_reason == "abandoned":
                observed = f"{call}, before any tier returned a result; {next_call}"
                excess_s, timing_error_s = limit - get_end_time(call), next_call.timing_error_s
                self.record_trial(analysis, tier, limit, excess_s, timing_error_s, observed)


class NoneAfterWinner(HedgeTimingRule):
    """No translator tier is called after another has returned a non-empty result."""

    id = "hedge.none-after-winner"
    level = "must"
    expected = "no tier to be called more than bounds.hedge_late_ms after the first result"
    threshold_name = "hedge_late_ms"
    min_failures = 2

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        limit = analysis.first_response_at + self.late_s
        for tier in FALLBACK_TIERS:
            scheduled_s = (
                analysis.first_calls["primary"].at
                + TIER_NAMES.index(tier) * analysis.call_log.delay_s
            )
            call = analysis.first_calls.get(tier)
            if call is not None and call.at > limit:
                observed = f"{call}; the first result was at {analysis.first_response_at:.3f} s"
                self.record_trial(
                    analysis, tier, call.at, call.at - limit, call.timing_error_s, observed
                )
            elif (
                call is None
                and analysis.first_response_at < scheduled_s < analysis.call_log.watched_s
            ):
                self.record_trial(analysis, tier, scheduled_s, 0, 0, "")


class FirstWins(HedgeRule):
    """The sentence uses the first non-empty result, whichever translator tier returns it."""

    id = "hedge.first-wins"
    level = "must"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        times = analysis.response_times
        if not times:
            return
        first_tier = min(times, key=times.__getitem__)
        expected = f"the first result, from the {first_tier} tier at {times[first_tier]:.3f} s"
        if analysis.winner in times:
            at = times[analysis.winner]
            observed = (
                f"the result of the {analysis.winner} tier, returned at {at:.3f} s: "
                f"{analysis.describe_outcome()}"
            )
            self.expect(at - analysis.first_response_at <= MIN_DECISIVE_LEAD_S, expected, observed)
        elif analysis.is_result_empty and not _list_failures(analysis):
            self.fail(expected, analysis.describe_outcome())


class DoesNotWaitForLosers(HedgeTimingRule):
    """After the first non-empty result, the sentence does not wait for another translator tier's
    request to end.
    """

    id = "hedge.does-not-wait-for-losers"
    level = "must"
    expected = "the sentence to follow the first result, while the other tiers are still running"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        if (latency_s := analysis.sentence_latency_s) is None:
            return
        result_at = analysis.first_response_at
        awaited_calls = [
            call
            for call in analysis.first_calls.values()
            if call.at < result_at
            and MIN_DECISIVE_LEAD_S
            < get_end_time(call) - result_at
            < latency_s + CLOSE_DETECTION_DELAY_S
        ]
        if not awaited_calls:
            self.record_trial(analysis, "primary", result_at, 0, 0, "")
            return
        call = max(awaited_calls, key=get_end_time)
        observed = (
            f"the first result was at {result_at:.3f} s, and the sentence {latency_s:.3f} s later; "
            f"{call}"
        )
        excess_s = get_end_time(call) - result_at - MIN_DECISIVE_LEAD_S
        analysis.sentence_latency_s = None  # it is no sample of the normal latency
        self.record_trial(analysis, "primary", result_at, excess_s, 0, observed)

    @classmethod
    def list_samples(cls, trials: Sequence[Trial]) -> list[TierSample]:
        """A slow server's sentence may follow a loser's end by chance, so its latency is noise."""
        latencies = list_sentence_latencies(trials)
        noise_s = NOISE_FACTOR * max(compute_p90(latencies), 0) if latencies else math.inf
        unexplained_trials = [trial for trial in trials if not 0 < trial.excess_s <= noise_s]
        return [TierSample(None, unexplained_trials, noise_s, cls.min_failures)]


def _list_failures(analysis: HedgeAnalysis) -> list[str]:
    failed = (
        call for call in analysis.call_log.calls if call.end_reason in ("empty", "refused", "cut")
    )
    return [str(call) for call in failed if get_end_time(call) < analysis.first_response_at]


class FailureDoesNotWin(HedgeRule):
    """An empty, blank, failed or truncated result from one translator tier is not used, and the
    server waits for the other tiers.
    """

    id = "hedge.failure-does-not-win"
    level = "must"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        failures = _list_failures(analysis)
        if (
            failures
            and analysis.call_log.winnable
            and (analysis.marked_tiers or analysis.is_result_empty)
        ):
            self.expect(
                analysis.marked_tiers & analysis.response_times.keys(),
                "the result of a tier that returned a complete, non-empty translation",
                f"{analysis.describe_outcome()}; failed calls: {'; '.join(failures[:3])}",
            )


class NoLoserText(HedgeRule):
    """A sentence contains the result of only one translator tier."""

    id = "hedge.no-loser-text"
    level = "must"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        if analysis.marked_tiers and len(analysis.first_calls) > 1:
            tiers = " and ".join(sorted(analysis.marked_tiers))
            observed = f"text from the {tiers} tiers: {analysis.describe_outcome()}"
            self.expect(analysis.winner, "translated_text from one tier only", observed)


class StatusIdentifiesWinner(HedgeRule):
    """translation_status identifies the translator tier whose result was used: each tier has one
    distinct value.
    """

    id = "hedge.status-tells-winner"
    level = "must"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        """Count statuses for the note that replaces this rule if the translator mock is unused."""
        status = arrival.sentence.status[:STATUS_CHARACTERS]
        if len(self.counts or ()) < 3 * MAX_COUNTED_STATUSES:
            self.count(f"sentences:{status}")
            if (
                arrival.has_pending_utterance
                and (spoken_at := arrival.spoken[-1].sent_at) is not None
            ):
                self.count(f"timed:{status}")
                self.count(f"seconds:{status}", arrival.at - spoken_at)

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        if analysis.winner not in analysis.response_times:
            return
        # Any other sentences of the utterance were translated outside this hedge test.
        sentence = next(
            sentence for sentence in analysis.sentences if find_tier_markers(sentence.translation)
        )
        expected = f"the translation_status of the {analysis.winner} tier, whose result was used"
        if sentence.tier in (None, analysis.winner):
            self.record_pass()
            self.count(
                f"won:{analysis.winner}:{sentence.tier or sentence.status[:STATUS_CHARACTERS]}"
            )
        else:
            self.fail(expected, sentence)

    @classmethod
    def _list_wins(cls, counts: Counts) -> list[list[str]]:
        return [key.split(":", 2)[1:] for key in sorted(counts) if key.startswith("won:")]

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        wins = cls._list_wins(counts)
        if len({tier for tier, _ in wins}) == len({status for _, status in wins}) == len(wins):
            return None
        observed = ", ".join(
            f"{format_quoted(status)} for the {tier} tier" for tier, status in wins
        )
        return AggregateViolation("exactly one distinct translation_status per tier", observed)

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        wins = cls._list_wins(counts)
        is_distinct = len(wins) > 1 or any(tier == status for tier, status in wins)
        return is_distinct and super().has_enough_evidence(counts)


class LosersDropped(HedgeTimingRule):
    """The other translator tiers' requests are cancelled within 1 s of the first result."""

    id = "hedge.losers-dropped"
    level = "should"
    expected = (
        f"the other tiers' connections to close within {DROP_WITHIN_S:g} s of the first result"
    )
    min_failures = 2

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        limit = analysis.first_response_at + DROP_WITHIN_S
        for call in analysis.first_calls.values():
            is_superseded = call.at < analysis.first_response_at < get_end_time(call)
            until = min(get_end_time(call), analysis.call_log.watched_s)
            if is_superseded and (call.end_reason == "abandoned" or until > limit):
                observed = f"{call}; the first result was at {analysis.first_response_at:.3f} s"
                self.record_trial(analysis, call.tier, until, until - limit, 0, observed)

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        has_success = any(trial.is_success for trial in _decode_trials(counts))
        return has_success and not list_rejected_tiers(counts)


class AllFailed(HedgeRule):
    """If every translator tier fails, the sentence is sent with its source_text and the
    translation_status `failed`.
    """

    id = "hedge.all-failed"
    level = "ours"

    def evaluate_hedge(self, analysis: HedgeAnalysis) -> None:
        if not analysis.call_log.winnable:
            sentences = analysis.sentences
            are_all_failed = all(
                sentence.tier == "failed" and sentence.source != "" for sentence in sentences
            )
            expected = "a sentence with source_text and the translation_status `failed`"
            self.expect(
                sentences and are_all_failed and not analysis.marked_tiers,
                expected,
                analysis.describe_outcome(),
            )
            if any(sentence.source is None for sentence in sentences):
                self.count("without source")
                self.record_suspected_violation(expected, analysis.describe_outcome())
        elif any(sentence.source for sentence in analysis.sentences):
            self.count("with source")

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        # This does not require source_text of a target that never sends it.
        if "without source" in counts and "with source" in counts:
            return AggregateViolation(
                "source_text in the sentence when every tier fails",
                "source_text was set only when a translation succeeded",
            )
        return None
