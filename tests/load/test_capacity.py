"""The capacity search, on a fake clock."""

import numpy as np
import pytest

from harness.load.capacity import (
    build_level_profile,
    choose_next_level,
    evaluate_level,
    get_capacity,
)
from harness.load.schedule import generate_schedules
from harness.protocol.metrics import MetricsRecorder
from harness.results.load import CapacityLevel
from harness.results.profile import Profile
from tests.support.load_fakes import (
    COMMIT,
    LAG,
    add_report,
    build_result,
    create_buffer,
    create_stage_state,
)
from tests.support.noise import generate_correlated_noise


def run_search(short_limit, long_limit, first=8, max_streams=10_000):
    levels = []
    while next_level := choose_next_level(levels, first, max_streams):
        streams, confirming = next_level
        has_passed = streams <= (long_limit if confirming else short_limit)
        outcome = "pass" if has_passed else "fail"
        levels.append(
            CapacityLevel(streams=streams, confirming=confirming, seconds=0, outcome=outcome)
        )
        assert len(levels) <= 30
    return levels


@pytest.mark.parametrize("first", [1, 8, 3000])
def test_any_capacity_is_found_within_five_percent(first):
    for limit in [*range(70), *range(70, 9000, 37)]:
        levels = run_search(limit, limit, first)
        assert 0.95 * limit <= get_capacity(levels) <= limit
        assert sum(level.confirming for level in levels) == bool(limit)


@pytest.mark.parametrize("long_limit", [0, 1, 100, 700, 970])
def test_a_stream_count_that_passes_only_short_levels_is_not_reported(long_limit):
    assert 0.95 * long_limit <= get_capacity(run_search(1000, long_limit)) <= long_limit


def test_the_search_does_not_exceed_max_streams():
    levels = run_search(1000, 1000, max_streams=50)
    assert [level.streams for level in levels] == [8, 16, 32, 50, 50]


def test_a_confirming_level_is_long_enough_for_its_slos():
    profile = Profile(stream_s=120, rise_s=10)
    assert build_level_profile(profile, 100, None, 450).duration_s == 130
    assert build_level_profile(profile, 1, None, 450).duration_s == 460
    assert build_level_profile(profile, 100, 20, 450).warmup_s == 4


def evaluate_fake_level(output_directory, get_latency, confirming=True, stream_count=10, **options):
    state = create_stage_state(output_directory, duration_s=60)
    for at in range(60):
        add_report(state, "w", at, at + 1, [(at + 0.5, get_latency(at))] * stream_count, **options)
    return evaluate_level(state, build_result(state), confirming, is_complete=True)


def test_a_level_inside_the_slo_but_drifting_is_not_confirmed(tmp_path):
    assert evaluate_fake_level(tmp_path, lambda at: 500 + at).outcome == "pass"
    drifting = evaluate_fake_level(tmp_path, lambda at: 500 + 30 * at)
    assert drifting.outcome == "fail"
    assert drifting.broke[0].startswith("unstable windows")
    assert (
        evaluate_fake_level(tmp_path, lambda at: 500 + 30 * at, confirming=False).outcome == "pass"
    )


def simulate_level(
    output_directory, seed, get_latency_ms, streams=24, stream_s=60, duration_s=70, limit_ms=3000
):
    """Runs the real schedule. `get_latency_ms(time_s, age_s)` is added to the server's noise.

    All streams share noise with a standard deviation of 100 ms and a time constant of 4 s.
    """
    generator = np.random.default_rng(seed)
    shared_noise = generate_correlated_noise(generator, duration_s + 1, 100, 4)
    state = create_stage_state(
        output_directory,
        streams=streams,
        stream_s=stream_s,
        duration_s=duration_s,
        rise_s=10,
        warmup_s=10,
        seed=seed,
        slos=(f"{COMMIT}.p95<={limit_ms}",),
    )
    buffer = create_buffer(state)
    for schedule in generate_schedules(state.profile):
        start_s = schedule.from_s
        while stream := schedule.plan_next_stream(state.profile, start_s):
            recorder = MetricsRecorder(buffer, start_s)
            for age_s in np.arange(generator.uniform(0, 3), stream.length_s, 3).tolist():
                time_s = start_s + age_s
                noise_ms = shared_noise[int(time_s)] + generator.normal(0, 50)
                for metric in (COMMIT, LAG):
                    recorder.record_samples(
                        metric, [get_latency_ms(time_s, age_s) + noise_ms], time_s
                    )
                recorder.record_rate("unanswered_speech", 0, 1)
            start_s += stream.length_s
            recorder.close(start_s, "OK", cancelled=False)
    report = buffer.take_report()
    report.until_s = duration_s
    state.add_report("worker", report)
    return evaluate_level(state, build_result(state), confirming=True, is_complete=True)


LEVEL_SHAPES = {
    "one stream for each user": {},
    "short streams": {"stream_s": 20, "duration_s": 30},
    "streams are replaced": {"streams": 4, "stream_s": 30, "duration_s": 190},
}


@pytest.mark.parametrize("shape", LEVEL_SHAPES)
def test_a_stationary_noisy_server_shows_no_growth(tmp_path, shape):
    def get_latency_ms(time_s, age_s):  # batches fill up while the streams start
        return 300 + 60 * min(time_s, 10)

    options = LEVEL_SHAPES[shape] | {"limit_ms": 1500}
    levels = [simulate_level(tmp_path, seed, get_latency_ms, **options) for seed in range(50)]
    assert sum(level.outcome != "pass" for level in levels) <= 1


@pytest.mark.parametrize(
    ("shape", "get_latency_ms", "cause"),
    [
        ("one stream for each user", lambda time_s, _: 600 + 15 * time_s, "unstable windows"),
        ("one stream for each user", lambda _, age_s: 600 + 15 * age_s, "unstable windows"),
        ("one stream for each user", lambda time_s, _: 600 + 1800 * (time_s > 55), "unstable"),
        ("streams are replaced", lambda _, age_s: 600 + 30 * age_s, "growing lag"),
    ],
)
def test_growth_within_the_slo_is_detected_despite_noise(tmp_path, shape, get_latency_ms, cause):
    options = LEVEL_SHAPES[shape]
    levels = [simulate_level(tmp_path, seed, get_latency_ms, **options) for seed in range(20)]
    assert sum(cause in " ".join(level.broke) for level in levels) >= 18


def test_violations_are_sorted_by_time(tmp_path):
    slow_first = evaluate_fake_level(
        tmp_path, lambda at: None if at > 50 else 4000 if at > 20 else 500
    )
    failed_first = evaluate_fake_level(tmp_path, lambda at: None if at > 20 else 500)
    assert slow_first.broke[0].startswith("commit_latency_ms")
    assert failed_first.broke[0].startswith("failed_streams")
    assert failed_first.broke[0].endswith("most often dropped)")


def test_few_samples_pass_a_short_level_but_not_a_confirmation(tmp_path):
    assert (
        evaluate_fake_level(tmp_path, lambda at: 500, confirming=False, stream_count=1).outcome
        == "pass"
    )
    assert (
        evaluate_fake_level(tmp_path, lambda at: 500, confirming=True, stream_count=1).outcome
        == "none"
    )


def test_a_late_generator_ends_the_search_without_a_capacity(tmp_path):
    late = evaluate_fake_level(tmp_path, lambda at: 9000, lateness_s=2)
    assert (late.outcome, choose_next_level([late], 8, 100)) == ("none", None)
