import numpy as np
import pytest

from harness.load.schedule import UserSchedule, estimate_max_audio_s, generate_schedules
from harness.protocol.workload import AudioCursor, StreamParameters
from harness.results.profile import Profile, list_bundled_profiles, read_profile
from harness.support.errors import UsageError
from harness.translate.load import TranslateWorkload
from tests.support.load_fakes import get_dataset


def count_active_users(profile, at):
    return sum(schedule.from_s <= at < schedule.until_s for schedule in generate_schedules(profile))


def test_the_bundled_profiles_are_valid():
    assert list_bundled_profiles() == [
        "churn",
        "poisson",
        "ramp",
        "smoke",
        "soak",
        "spike",
        "steady",
    ]
    for profile in map(read_profile, list_bundled_profiles()):
        assert {"commit_latency_ms", "speech_lag_ms"} <= {
            TranslateWorkload.parse_slo(text).metric for text in profile.slos
        }


def test_a_profile_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "my prófile.yaml"
    path.write_bytes(b"\xef\xbb\xbfstreams: 3\r\nduration_s: 10\r\naudio: [talk.wav]\r\n")
    profile = read_profile(str(path))
    assert (profile.streams, profile.warmup_s) == (3, 2)
    assert profile.audio == (str(tmp_path / "talk.wav"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stream: 3", r"p.yaml:1: .*Did you mean 'streams?"),
        ("streams: 1\nslos:\n  - commit_ms.p95<=1", r"p.yaml:3: slos\[0\].*no metric is named"),
        ("duration_s: 10\nwarmup_s: 10", "p.yaml:2: warmup_s: 10 must be less"),
        ("", "contains 0 YAML documents"),
    ],
)
def test_a_validation_error_names_its_line_and_key(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_profile(str(tmp_path / "p.yaml"), TranslateWorkload.parse_slo)


def test_shapes():
    ramp, spike = (Profile(shape=shape, streams=100, duration_s=100) for shape in ("ramp", "spike"))
    assert [count_active_users(ramp, at) for at in (8.9, 44.9, 95)] == [10, 50, 100]
    assert [count_active_users(spike, at) for at in (30, 42, 59, 61)] == [25, 100, 100, 25]


def test_poisson_arrivals_hold_the_mean_from_the_start():
    profile = Profile(shape="poisson", streams=400, duration_s=600, stream_s=30)
    gaps = np.diff([schedule.from_s for schedule in generate_schedules(profile)][400:])
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.05)
    assert [count_active_users(profile, at) for at in (11, 25, 300)] == pytest.approx(
        [400] * 3, rel=0.15
    )
    assert estimate_max_audio_s(profile) == pytest.approx(400 * 600, rel=0.05)


@pytest.mark.parametrize("shape", ["steady", "ramp", "spike", "poisson"])
def test_the_worker_count_does_not_change_the_schedules(shape):
    profile = Profile(shape=shape, streams=50)
    distributed = [
        schedule for rank in range(3) for schedule in generate_schedules(profile, rank, 3)
    ]
    assert sorted(distributed, key=lambda schedule: schedule.number) == list(
        generate_schedules(profile)
    )


def test_starts_are_spread_inside_the_chunk_period():
    # Even spacing alone would start these exactly one chunk apart.
    profile = Profile(streams=1000, rise_s=100)
    phases = [schedule.from_s % 0.1 for schedule in generate_schedules(profile)]
    assert np.histogram(phases, 10)[0].min() > 70


def test_streams_exactly_fill_a_users_schedule():
    profile, schedule, now, lengths = Profile(stream_s=30), UserSchedule(0, 0, 200), 0, []
    while stream := schedule.plan_next_stream(profile, now):
        now += stream.length_s
        lengths.append(stream.length_s)
    assert now == pytest.approx(200)
    assert set(lengths[1:-1]) == {30}


def test_an_audio_cursor_respects_its_length_and_a_reconnect_replays():
    for seed in map(str, range(50)):
        assert (
            16_500
            <= sum(
                segment.ms for segment in AudioCursor(get_dataset(), StreamParameters("", seed, 20))
            )
            <= 20_000
        )
        first = b"".join(
            p.pcm for p in AudioCursor(get_dataset(), StreamParameters("", seed, 9, cancels=True))
        )
        reconnect = AudioCursor(get_dataset(), StreamParameters("", seed, 9, resumes_ms=9000))
        assert 2000 <= reconnect.replayed_ms <= 4000
        assert b"".join(segment.pcm for segment in reconnect).startswith(
            first[reconnect.skipped_ms * 64 :]
        )
