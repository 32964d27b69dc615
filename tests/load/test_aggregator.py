"""Merging, windows, verdicts and collapse, on a fake clock."""

import random
from array import array

import msgspec
import pytest

from harness.protocol.metrics import WorkerReport
from harness.results.rule_outcomes import KnownFailure
from tests.support.load_fakes import COMMIT, add_report, build_result, create_stage_state


def run_steady_load(
    state, seconds, get_latency=lambda at: 500, step=1, stream_count=10, worker="w", **options
):
    for at in range(0, seconds, step):
        add_report(
            state, worker, at, at + step, [(at + 0.5, get_latency(at))] * stream_count, **options
        )
    return build_result(state)


def test_two_workers_give_the_same_metrics_as_one(tmp_path):
    random_generator = random.Random(1)
    one, two = (create_stage_state(tmp_path, warmup_s=7) for _ in range(2))
    for at in range(0, 300, 5):
        samples = [
            (at + random_generator.random() * 5, random_generator.lognormvariate(6, 1))
            for _ in range(10)
        ]
        add_report(one, "only", at, at + 5, samples)
        add_report(two, "first", at, at + 5, samples[:3])
        add_report(two, "second", at, at + 5, samples[3:])
    one, two = build_result(one), build_result(two)
    for field in ("histograms", "by_stream_age", "by_backend", "rates", "streams", "slos"):
        assert getattr(one, field) == getattr(two, field)
    assert [w.metrics.get(COMMIT) for w in one.windows] == [
        w.metrics.get(COMMIT) for w in two.windows
    ]


def test_a_sample_belongs_to_the_window_in_which_it_was_due(tmp_path):
    state = create_stage_state(tmp_path, warmup_s=3)
    add_report(state, "w", 9, 10, [(2.9, 7000), (4.5, 5000)])
    result = build_result(state)
    sampled_windows = [(w.from_s, w.state) for w in result.windows if COMMIT in w.metrics]
    assert sampled_windows == [(2, "warm-up"), (4, "measured")]
    assert (result.metrics[COMMIT].count, result.metrics[COMMIT].max) == (1, 5000)


def test_metrics_are_grouped_by_backend_and_stream_age(tmp_path):
    state = create_stage_state(tmp_path)
    add_report(state, "w", 0, 40, [(5, 100), (35, 100)], backend="a:1")
    add_report(state, "w", 0, 40, [(35, 900)], backend="b:1")
    result = build_result(state)
    assert {k: v[COMMIT].max for k, v in result.by_backend.items()} == {"a:1": 100, "b:1": 900}
    ages = {age: metrics[COMMIT].max for age, metrics in result.by_stream_age.items()}
    assert ages == {"0-10 s": 100, "30-60 s": 900}


def test_nothing_passes_without_evidence(tmp_path):
    assert run_steady_load(create_stage_state(tmp_path), 20).verdict == "pass"
    short_result = run_steady_load(create_stage_state(tmp_path), 5)
    assert (short_result.verdict, "50 of the 90 required" in short_result.problems[0]) == (
        "none",
        True,
    )
    assert run_steady_load(create_stage_state(tmp_path), 20, stream_count=0).verdict == "none"


def test_dropping_slow_streams_fails_the_latency_slo_itself(tmp_path):
    state = create_stage_state(tmp_path, slos=("failed_streams<=1",))
    result = run_steady_load(state, 20, lambda at: None if at % 10 == 0 else 100)
    assert (result.verdict, result.slos[0].outcome, result.slos[0].observed) == (
        "fail",
        "fail",
        None,
    )


@pytest.mark.parametrize(("lateness_s", "verdict"), [(0.15, "fail"), (0.16, "none")])
def test_send_lateness_does_not_fail_the_server(tmp_path, lateness_s, verdict):
    result = run_steady_load(
        create_stage_state(tmp_path), 20, lambda at: 3100, lateness_s=lateness_s
    )
    assert result.verdict == verdict
    assert any("--workers" in problem for problem in result.problems) == (verdict == "none")


@pytest.mark.parametrize(
    ("late_fraction", "lateness_s", "verdict"),
    [(1 / 3, 0.243, "none"), (0.02, 0.243, "none"), (0.0001, 0.243, "pass"), (1, 0.02, "pass")],
)
def test_no_verdict_when_send_lateness_could_shift_a_percentile(
    tmp_path, late_fraction, lateness_s, verdict
):
    state, generator = create_stage_state(tmp_path), random.Random(1)
    for second in range(100):
        delays_s = [lateness_s * (generator.random() < late_fraction) for _ in range(500)]
        samples = [(second, 400 + delay_s * 1000) for delay_s in delays_s[:10]]
        add_report(state, "worker", second, second + 1, samples)
        state.add_report(
            "worker", WorkerReport(until_s=second + 1, lateness_s=bytes(array("f", delays_s)))
        )
    result = build_result(state)
    assert (result.verdict, result.generator.is_on_schedule) == (verdict, verdict == "pass")


@pytest.mark.parametrize(
    ("lateness_s", "pause_s", "verdict"),
    [(0.001, 7, "fail"), (0.4, 0.4, "fail"), (0.4, 7, "none"), (2, 0, "none")],
)
def test_an_overloaded_generator_fails_no_rule(tmp_path, lateness_s, pause_s, verdict):
    state = create_stage_state(tmp_path)
    state.aggregator.rule_totals.get_rule_totals("flush.brings-sentence").violations = 9
    state.aggregator.longest_pause_s, state.aggregator.usage.socket_blocked_s = pause_s, 100
    result = run_steady_load(state, 20, lateness_s=lateness_s)
    (rule,) = (rule for rule in result.rules if rule.violation_count)
    assert (result.verdict, rule.outcome == "fail") == (verdict, verdict == "fail")
    assert any("link is full" in note for note in result.notes) == (verdict == "fail")


def test_a_failed_worker_invalidates_only_the_affected_windows(tmp_path):
    state = create_stage_state(tmp_path, rise_s=5)
    run_steady_load(state, 20, worker="failed")
    state.record_worker_failure("failed", now=25, is_replaced=True)
    result = run_steady_load(state, 60, lambda at: 9000 if 20 <= at < 30 else 500)
    assert [w.from_s for w in result.windows if w.state == "void"] == list(range(13, 31))
    assert (result.verdict, result.metrics[COMMIT].max) == ("pass", 500)


def test_a_mostly_invalid_run_has_no_verdict(tmp_path):
    state = create_stage_state(tmp_path)
    run_steady_load(state, 20, worker="failed")
    state.record_worker_failure("failed", now=25, is_replaced=False)
    assert run_steady_load(state, 60).verdict == "none"


def test_a_twelve_hour_soak_stays_small_and_shows_its_drift(tmp_path):
    state = create_stage_state(tmp_path, duration_s=43_200, warmup_s=60, collapse_s=300)
    result = run_steady_load(state, 43_200, lambda at: 500 + at / 43.2, step=60, stream_count=3)
    assert (result.verdict, result.collapsed_at_s) == ("pass", None)
    assert 60 <= len(result.windows) <= 120
    assert len(msgspec.json.encode(result)) < 200_000
    assert result.metrics[COMMIT].count == (720 - 1) * 3
    medians = [window.metrics[COMMIT].p50 for window in result.windows]
    assert medians == sorted(medians)
    assert medians[-1] == pytest.approx(1500, rel=0.02)
    assert {window.open_streams for window in result.windows} == {3}


@pytest.mark.parametrize("collapsed_latency", [9000, None])
def test_only_a_sustained_collapse_stops_a_soak(tmp_path, collapsed_latency):
    def get_latency(at):
        return collapsed_latency if 1000 <= at < 1200 or at >= 3000 else 500

    state = create_stage_state(tmp_path, collapse_s=300)
    for at in range(0, 43_200, 10):
        add_report(state, "w", at, at + 10, [(at, get_latency(at))])
        if state.collapsed_at_s is not None:
            break
    assert (state.collapsed_at_s, at) == (3000, 3290)
    assert build_result(state).verdict == "fail"


def test_an_unreachable_address_is_noted(tmp_path):
    state = create_stage_state(tmp_path)
    state.add_report(
        "worker", WorkerReport(until_s=1, unreachable={"127.0.0.2:7": "connection refused"})
    )
    note = "The address 127.0.0.2:7 was intermittently unreachable: connection refused."
    assert note in run_steady_load(state, 5).notes


def test_an_overload_report_withholds_the_slo_verdicts(tmp_path):
    state = create_stage_state(tmp_path)
    state.add_report("worker", WorkerReport(until_s=1, problem="Any text.", is_overloaded=True))
    result = run_steady_load(state, 20, lambda at: 9000)
    assert (result.verdict, {slo.outcome for slo in result.slos}) == ("none", {"none"})
    assert "--workers" in result.problems[0]


@pytest.mark.parametrize(
    ("policy", "outcome", "verdict"),
    [
        ({}, "warn", "pass"),
        ({"strict": True}, "fail", "fail"),
        ({"strict": True, "known_failures": [{}]}, "known-failure", "pass"),
        ({"strict": True, "known_failures": [{"scenario": "flush"}]}, "fail", "fail"),
        ({"require": ("hedge",)}, "warn", "none"),
    ],
)
def test_the_outcome_policy_applies_to_load(tmp_path, policy, outcome, verdict):
    state = create_stage_state(tmp_path)
    rule_id = next(rule.id for rule in state.protocol.rules if rule.level == "should")
    entries = policy.get("known_failures", ())
    known_failures = tuple(KnownFailure(rule=rule_id, reason="a bug", **entry) for entry in entries)
    state.setup = msgspec.structs.replace(
        state.setup, **policy | {"known_failures": known_failures}
    )
    state.aggregator.rule_totals.get_rule_totals(rule_id).violations = 1
    result = run_steady_load(state, 20)
    (rule,) = (rule for rule in result.rules if rule.id == rule_id)
    assert (rule.outcome, result.verdict) == (outcome, verdict)


@pytest.mark.parametrize(("pause_s", "verdict"), [(0.046, "pass"), (0.6, "none")])
def test_one_pause_matters_only_if_it_could_lift_samples_into_the_tail(tmp_path, pause_s, verdict):
    state = create_stage_state(tmp_path)
    latencies_ms = [*(400 + index % 100 for index in range(227)), 600, 640, 680]
    add_report(state, "worker", 0, 20, [(1, latency_ms) for latency_ms in latencies_ms])
    # At 400 sends a second, the sends of the pause are late by between 0 and its length.
    late_count = round(pause_s * 400)
    delays_s = [0.001] * 8000 + [pause_s * (n + 1) / late_count for n in range(late_count)]
    state.add_report("worker", WorkerReport(until_s=20, lateness_s=bytes(array("f", delays_s))))
    assert build_result(state).verdict == verdict
