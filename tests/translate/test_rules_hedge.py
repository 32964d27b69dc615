"""The hedge and profile rules, on synthetic call logs with a hedge delay of 1 s."""

import pytest
from msgspec.structs import replace

from harness.core.evaluation import EvaluationTotals, RuleEvaluator, Violation
from harness.core.events import AnnotationAdded, Opened, Received, Sent
from harness.core.rules import collect_rules
from harness.core.settings import EvaluationSettings
from harness.translate.messages import Audio, Config, HedgeCallLog, Sentence, Utterance
from harness.translate.rules import hedge, profile
from harness.translate.state import TranslateStreamState
from harness.translate.translator_mock.control_api import TIER_NAMES, TierCall

RULES = collect_rules(hedge, profile)
STATUSES = {"T1": "SONNET", "T2": "NOVA", "T3": "AWS"}


def make_hedge_test(
    *calls, text, status=None, tier=None, timing_error_s=0.0, latency_s=0.01, **log_fields
):
    """Each call is (tier number, call time, end reason, end time).

    `latency_s` is the time from the first result to the sentence.
    """
    tier_calls = tuple(
        TierCall(TIER_NAMES[number - 1], at, timing_error_s, end_reason, ended_at)
        for number, at, end_reason, ended_at in calls
    )
    call_log = HedgeCallLog(tier_calls, **{"watched_s": 5.0, "delay_s": 1.0, **log_fields})
    result_at = min((call[3] for call in calls if call[2] == "answered"), default=3)
    status = STATUSES.get(text[:2], "NONE") if status is None else status
    return call_log, text, status, tier, result_at + latency_s


def make_tertiary_win(secondary_s=1.0, tertiary_s=2.0, **overrides):
    """All three tiers are called, at 0, `secondary_s` and `tertiary_s` seconds."""
    dropped = tertiary_s + 0.11
    calls = (1, 0, "abandoned", dropped), (2, secondary_s, "abandoned", dropped)
    return make_hedge_test(
        *calls, (3, tertiary_s, "answered", tertiary_s + 0.1), **{"text": "T3 x", **overrides}
    )


def make_primary_win(*more_calls, **overrides):
    return make_hedge_test((1, 0, "answered", 0.1), *more_calls, **{"text": "T1 x", **overrides})


def make_primary_failure(end_reason, **overrides):
    calls = (1, 0, end_reason, 0.1), (2, 0.1, "answered", 0.2)
    return make_hedge_test(*calls, **{"text": "T2 x", **overrides})


def get_outcomes(*streams):
    totals = EvaluationTotals()
    for stream_index, hedge_tests in enumerate(streams):
        stream = TranslateStreamState(EvaluationSettings())
        evaluator = RuleEvaluator(stream, RULES)
        stream.observe(Opened(0, "/"))
        stream.observe(Sent(0, 0, Config("en", "de", "id")))
        for index, (call_log, text, status, tier, sentence_s) in enumerate(hedge_tests):
            now, start = index * 10 + stream_index + 1, index * 1000
            stream.observe(
                AnnotationAdded(now, Utterance(start, start + 1000, "The king is angry."))
            )
            stream.observe(Sent(now, now, Audio(start, start + 1000)))
            translations = text.split(
                "|"
            )  # one sentence each; "rest" is translated outside the test
            for number, translation in enumerate(translations):
                span = (start + 1000 * n // len(translations) for n in (number, number + 1))
                status_fields = (status, tier) if translation != "rest" else ("SONNET", "primary")
                stream.observe(
                    Received(now + sentence_s, Sentence(translation, *span, *status_fields))
                )
            stream.observe(AnnotationAdded(now + 9, replace(call_log, started_at=now)))
        totals.add(
            evaluator.finish(),
            lambda violation: Violation(expected="", observed=violation.observed),
        )
    return {rule.id: totals.build_result(rule, ours=True).outcome for rule in RULES}


def get_violated_rules(*streams):
    return {rule for rule, outcome in get_outcomes(*streams).items() if outcome in ("fail", "warn")}


def test_conforming_hedge_passes_every_rule():
    failed_calls = [(n, 0.1 * n, "refused", 0.1 * n + 0.1) for n in (1, 2, 3)]
    failed = make_hedge_test(*failed_calls, text="", tier="failed", winnable=False)
    outcomes = get_outcomes(
        [make_tertiary_win(), make_primary_win(), make_primary_failure("empty"), failed]
    )
    assert {outcomes[rule.id] for rule in collect_rules(hedge)} == {"pass"}


LATE_ANSWER = (1, 0, "answered", 2.5), (2, 1, "answered", 1.1)
FAULTS = {
    "100 ms early": ("not-early", make_tertiary_win(0.9, 1.9)),
    "only the tertiary early": ("not-early", make_tertiary_win(1, 1.9)),
    "all at once": ("not-early", make_tertiary_win(0, 0)),
    "250 ms late": ("not-late", make_tertiary_win(1.25, 2.25)),
    "a ratio of 1:3": ("not-late", make_tertiary_win(1, 3, delay_source="measured")),
    "a ratio of 2:3": ("not-early", make_tertiary_win(1, 1.5, delay_source="measured")),
    "in sequence": ("not-late", make_hedge_test((1, 0, "answered", 3), text="T1 x")),
    "in sequence, with timeouts": (
        "keeps-running",
        make_hedge_test((1, 0, "abandoned", 1), (2, 1, "answered", 1.4), text="T2 x"),
    ),
    "a timer left running": ("none-after-winner", make_primary_win((2, 1, "answered", 1.1))),
    "the primary preferred": ("first-wins", make_hedge_test(*LATE_ANSWER, text="T1 x")),
    "an answer lost": ("first-wins", make_primary_win(text="")),
    "an empty answer wins": (
        "failure-does-not-win",
        make_hedge_test((1, 0, "empty", 0.1), text="", watched_s=1),
    ),
    "half an answer wins": ("failure-does-not-win", make_primary_failure("cut", text="T1 x")),
    "two answers joined": ("no-loser-text", make_tertiary_win(text="T3 x T1 y")),
    "the status of another tier": (
        "status-tells-winner",
        make_tertiary_win(status="primary", tier="primary"),
    ),
    "losers left running": ("losers-dropped", make_hedge_test(*LATE_ANSWER, text="T2 x")),
    "a failure without the failed status": (
        "all-failed",
        make_hedge_test((1, 0, "refused", 0.1), text="?", winnable=False, watched_s=1),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_violates_its_rule(fault):
    rule, faulty = FAULTS[fault]
    others = {"hedge.losers-dropped"} if fault == "the primary preferred" else set()
    assert get_violated_rules([faulty] * 3) == {f"hedge.{rule}", *others}


def test_stale_timer_on_later_sentences_is_not_diluted_by_first_sentences():
    stale = [[make_tertiary_win(), make_tertiary_win(0, 0)]] * 3
    assert get_violated_rules(*stale, *[[make_tertiary_win()]] * 5) == {"hedge.not-early"}


def test_status_values_must_be_distinct_and_consistent():
    rule = {"hedge.status-tells-winner"}
    assert (
        get_violated_rules([make_tertiary_win(status="ok"), make_primary_win(status="ok")]) == rule
    )
    assert (
        get_violated_rules(
            [
                make_tertiary_win(status="a"),
                make_tertiary_win(status="b"),
                make_primary_win(status="c"),
            ]
        )
        == rule
    )
    assert not get_violated_rules(
        [
            make_tertiary_win(status="a", tier="tertiary"),
            make_tertiary_win(status="b", tier="tertiary"),
        ]
    )


@pytest.mark.parametrize("text", ["T3 x|rest", "rest|T3 x"])
@pytest.mark.parametrize(("tier", "outcome"), [("tertiary", "pass"), ("secondary", "fail")])
def test_status_is_checked_on_the_sentence_with_the_winning_text(text, tier, outcome):
    outcomes = get_outcomes([make_tertiary_win(text=text, status=tier, tier=tier)])
    assert outcomes["hedge.status-tells-winner"] == outcome


RETRIED = (1, 0, "refused", 0.05), (1, 0.4, "refused", 0.45), (2, 1, "answered", 1.1)
LEGAL = {
    "the next tier early, after all earlier tiers failed": make_primary_failure("refused"),
    "retries, even after the winner": make_hedge_test(
        *RETRIED, (1, 1.9, "refused", 2), text="T2 x"
    ),
    "two answers close together": make_hedge_test(
        (1, 0, "answered", 1.3), (2, 1, "answered", 1.1), text="T1"
    ),
    "a call that crosses the answer": make_hedge_test(
        (1, 0, "answered", 0.98), (2, 1, "abandoned", 1.01), text="T1 x"
    ),
    "the mock timestamped the primary late": make_tertiary_win(0.8, 1.8, timing_error_s=0.2),
    "the mock timestamped the fallback tiers late": make_tertiary_win(1.3, 2.3, timing_error_s=0.2),
    "post-editing removed the marker": make_primary_win(text="x"),
    "another delay than the one measured": make_tertiary_win(1.3, 2.6, delay_source="measured"),
}


@pytest.mark.parametrize("case", LEGAL)
def test_legal_behaviour_violates_no_rule(case):
    assert not get_violated_rules([LEGAL[case]] * 4)


@pytest.mark.parametrize(("latency_s", "outcome"), [(0.01, "fail"), (0.11, "pass")])
def test_occasional_small_errors_fail_only_beyond_the_measured_noise(latency_s, outcome):
    tests = [make_tertiary_win(0.85, 1.85), make_tertiary_win(1.25, 2.25)]
    correct = make_tertiary_win(latency_s=latency_s)
    outcomes = get_outcomes(*[[correct, *tests, correct]] * 5)
    assert outcomes["hedge.not-early"] == outcomes["hedge.not-late"] == outcome


@pytest.mark.parametrize(
    ("rule", "faulty"),
    [
        ("not-late", make_tertiary_win(1.7, 2.7)),
        ("not-late", make_tertiary_win(1, 2.3)),
        ("not-early", make_tertiary_win(0.3, 1.3)),
        ("does-not-wait-for-losers", make_hedge_test(*LATE_ANSWER, text="T2 x", latency_s=1.41)),
    ],
)
def test_error_in_one_test_of_four_is_a_violation_and_a_single_error_is_not(rule, faulty):
    correct = make_tertiary_win()
    violated_rules = get_violated_rules(*[[correct, correct, faulty, correct]] * 5)
    assert violated_rules - {"hedge.losers-dropped"} == {f"hedge.{rule}"}
    assert get_outcomes([faulty], [correct] * 19)[f"hedge.{rule}"] == "pass"


def test_secondary_that_is_skipped_is_late_even_if_the_delay_is_not_declared():
    calls = (1, 0, "abandoned", 2.11), (3, 2, "answered", 2.1)
    skipped = make_hedge_test(*calls, text="T3 x", delay_source="measured")
    assert get_violated_rules([skipped] * 3) == {"hedge.not-late"}


def test_slow_sentence_that_follows_a_loser_by_chance_did_not_wait_for_it():
    slow = make_hedge_test(*LATE_ANSWER, text="T2 x", latency_s=1.5)
    outcomes = get_outcomes([slow] * 10, [make_primary_win(latency_s=1.2)])
    assert outcomes["hedge.does-not-wait-for-losers"] == "pass"


def test_rejected_answer_leaves_every_hedge_rule_without_a_verdict():
    rejected = make_hedge_test((1, 0, "answered", 0.1), text="", rejected_tier="primary")
    unconfirmed = make_hedge_test(*LATE_ANSWER, text="T1 x", is_evidence=False)
    outcomes = get_outcomes([make_tertiary_win(0, 0)] * 3, [unconfirmed, rejected])
    assert {outcomes[rule.id] for rule in collect_rules(hedge)} == {"not-exercised"}


def test_too_little_evidence_is_no_pass():
    assert get_outcomes([make_tertiary_win(0.9, 1.9)])["hedge.not-early"] == "not-exercised"
    assert (
        get_outcomes([make_tertiary_win(0.8, 1.8, timing_error_s=0.2)] * 3)["hedge.not-early"]
        == "not-exercised"
    )
    assert (
        get_outcomes([make_primary_win(delay_source="unknown")])["hedge.not-late"]
        == "not-exercised"
    )


def test_calls_that_cannot_be_attributed_are_no_evidence():
    stitched = make_primary_win((1, 0.2, "abandoned", 1.4), (2, 1.2, "answered", 1.3), text="T2 x")
    assert set(get_outcomes([stitched, make_hedge_test(text="x")] * 3).values()) == {
        "not-applicable"
    }


@pytest.mark.parametrize(
    ("state", "rule", "expected_s", "other_s"),
    [
        ("changed", "profile.applies-to-next-stream", 2, 1),
        ("restarted", "profile.survives-restart", 2, 1),
        ("beside", "profile.that-pair-alone", 1, 2),
    ],
)
def test_profile_is_observed_through_the_hedge_delay(state, rule, expected_s, other_s):
    matching, mismatching = (
        make_tertiary_win(at, 2 * at, profile=state, changed_delay_s=2)
        for at in (expected_s, other_s)
    )
    assert get_outcomes([matching, mismatching])[rule] == "pass"
    assert get_violated_rules([mismatching] * 3) == {rule}
