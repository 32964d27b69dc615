"""The detection and false-alarm rates of a timing rule with confirmation, on a fake clock."""

import heapq
import random
from collections import Counter
from functools import partial

import pytest

from harness.translate.hedge_statistics import MAX_NOISE_S, Trial, estimate_noise_s
from harness.translate.rules.hedge import NotLate, TrialRecorded
from harness.translate.steps import HedgeTestStep, TierStep
from harness.translate.translator_mock.confirmation import (
    MAX_CONFIRMATION_TESTS,
    ConfirmationPlanner,
)

RUN_COUNT = 100
STREAM_COUNT, TESTS_PER_STREAM = 6, 3  # fewer than any timing rule has in the bundled scenarios
TEST_S, TOLERANCE_S, ERROR_S = 3.0, 0.15, 0.7
RARE_BEHAVIOUR = "empty"


def draw_idle_delay(generator):
    return generator.expovariate(1 / 0.003)


def draw_busy_delay(generator):
    """The median is 20 ms, and one delay in 50 exceeds the tolerance."""
    return generator.lognormvariate(-3.9, 1.0)


def simulate_run(seed, draw_delay, is_faulty):
    """Return the outcome and test count. `is_faulty` takes (generator, test index, step, time)."""
    generator, planner, trials = random.Random(seed), ConfirmationPlanner(), []
    now = 0.0

    def run_test(clip, step):
        assert step.say == clip
        yield
        error_s = draw_delay(generator) + ERROR_S * is_faulty(generator, len(trials), step, now)
        excess_s = max(error_s - TOLERANCE_S, 0)
        trials.append(Trial("secondary", now, excess_s, sentence_latency_s=draw_delay(generator)))
        return [TrialRecorded(NotLate, trials[-1])]

    def run_stream(stream_index):
        for index in range(TESTS_PER_STREAM):
            behaviour = RARE_BEHAVIOUR if (stream_index, index) == (0, 1) else "answer"
            step = HedgeTestStep(f"race-{stream_index}", TierStep(behaviour))
            is_last = index == TESTS_PER_STREAM - 1
            yield from planner.run_with_confirmation(step, partial(run_test, step.say), is_last)

    queue = [(generator.uniform(0, TEST_S), run_stream(index)) for index in range(STREAM_COUNT)]
    heapq.heapify(queue)
    while queue:
        now, stream = heapq.heappop(queue)
        if next(stream, "finished") != "finished":
            heapq.heappush(queue, (now + TEST_S, stream))
    (sample,) = NotLate.list_samples(trials)
    if sample.describe_violation():
        return "fail", len(trials)
    return "no verdict" if sample.is_failure_likely else "pass", len(trials)


def count_outcomes(draw_delay, is_faulty):
    return Counter(simulate_run(seed, draw_delay, is_faulty)[0] for seed in range(RUN_COUNT))


@pytest.mark.parametrize("draw_delay", [draw_idle_delay, draw_busy_delay])
class TestRates:
    def test_correct_hedge_always_passes(self, draw_delay):
        assert count_outcomes(draw_delay, lambda *_: False) == {"pass": RUN_COUNT}

    def test_error_in_every_fourth_test_always_fails(self, draw_delay):
        outcomes = count_outcomes(draw_delay, lambda _, index, *__: index % 4 == 3)
        assert outcomes == {"fail": RUN_COUNT}

    def test_error_with_probability_one_quarter_almost_always_fails(self, draw_delay):
        outcomes = count_outcomes(draw_delay, lambda generator, *_: generator.random() < 0.25)
        assert outcomes["fail"] >= 0.97 * RUN_COUNT

    def test_error_in_one_kind_of_test_always_fails(self, draw_delay):
        outcomes = count_outcomes(
            draw_delay, lambda _, __, step, ___: step.primary.does == RARE_BEHAVIOUR
        )
        assert outcomes == {"fail": RUN_COUNT}

    def test_one_stall_of_the_server_never_fails(self, draw_delay):
        outcomes = count_outcomes(draw_delay, lambda _, __, ___, now: 6 < now < 6 + ERROR_S)
        assert outcomes == {"pass": RUN_COUNT}


def test_hedge_without_an_outlier_gets_no_confirmation_test():
    outcome = simulate_run(0, draw_idle_delay, lambda *_: False)
    assert outcome == ("pass", STREAM_COUNT * TESTS_PER_STREAM)


def test_confirmation_ends_at_its_limit():
    _, test_count = simulate_run(0, draw_idle_delay, lambda _, index, *__: index % 12 == 0)
    assert test_count == STREAM_COUNT * TESTS_PER_STREAM + MAX_CONFIRMATION_TESTS


def test_confirmation_ends_when_a_repeat_gives_no_trial():
    results = [[TrialRecorded(NotLate, Trial("secondary", 0, ERROR_S))], [], []]

    def run_test(step):
        yield
        return results.pop(0)

    script = ConfirmationPlanner().run_with_confirmation(HedgeTestStep("race-1"), run_test, True)
    assert len(list(script)) == 2


def test_simultaneous_outliers_count_once():
    trials = [Trial("secondary", 5 + index / 100, 0.5) for index in range(8)]
    (sample,) = NotLate.list_samples(trials)
    assert sample.outlier_count == 1


@pytest.mark.parametrize(
    ("latencies", "expected_s"),
    [([3.0] * 20, 0), ([0.01, 0.06] * 10, 0.1), ([0, 2] * 10, MAX_NOISE_S), ([], MAX_NOISE_S)],
)
def test_noise_is_the_spread_of_the_sentence_latency(latencies, expected_s):
    trials = [Trial("secondary", 0, 0, sentence_latency_s=latency) for latency in latencies]
    assert estimate_noise_s(trials) == pytest.approx(expected_s)
