"""Schedules the users and their streams. The worker count does not affect the schedule."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

from harness.protocol.workload import MAX_REPLAY_S, StreamParameters
from harness.results.profile import MIN_DURATION_S, Profile

RAMP_RATIO = 0.9  # of the duration; the remainder is at peak load
SPIKE_BASE_RATIO, SPIKE_FROM, SPIKE_UNTIL = 0.25, 0.4, 0.6
MAX_LENGTH_FACTOR = 1.25  # of `stream_s`, so that a user's last stream is not very short
USER_NUMBER_STRIDE = 1 << 32  # separates ranges of user numbers, so that stream names are unique


@dataclass(slots=True)
class UserSchedule:
    """The time range in which one virtual user runs consecutive streams."""

    number: int
    from_s: float
    until_s: float
    repeats: bool = True  # False for a Poisson arrival, which is not retried
    stream_count: int = 0
    current_stream: StreamParameters | None = None  # the latest
    is_exhausted: bool = False  # `current_stream` lasts to `until_s`

    def plan_next_stream(
        self, profile: Profile, now: float, has_failed: bool = False
    ) -> StreamParameters | None:
        """Returns None when the user is done. `has_failed` refers to `current_stream`."""
        remaining_s, previous = self.until_s - now, self.current_stream
        random_generator = Random(f"{profile.seed}/{self.number}/{self.stream_count}/seat")
        was_cancelled = previous is not None and previous.cancels and not has_failed
        resumes = was_cancelled and random_generator.random() < profile.reconnect_share
        if previous is not None and (
            remaining_s < MIN_DURATION_S
            or not (self.repeats or resumes)
            or (self.is_exhausted and not (has_failed or was_cancelled))
        ):
            return None
        if remaining_s <= 0:
            return None
        length_s = profile.stream_s
        self.is_exhausted = remaining_s <= length_s * MAX_LENGTH_FACTOR
        if self.is_exhausted:
            length_s = remaining_s
        elif previous is None:  # otherwise all users would reconnect at the same time
            length_s = max(length_s * random_generator.uniform(0.3, 1), MIN_DURATION_S)
        name = f"{self.number}-{self.stream_count}"
        self.current_stream = stream = StreamParameters(name, f"{profile.seed}/{name}", length_s)
        if random_generator.random() < profile.cancel_share:
            stream.cancels, stream.length_s = True, length_s * random_generator.uniform(0.2, 0.9)
        if resumes and previous is not None:
            stream.seed, stream.resumes_ms = (
                previous.seed,
                previous.resumes_ms + int(previous.length_s * 1000),
            )
        self.stream_count += 1
        return stream

    def extend(self, until_s: float) -> None:
        self.until_s, self.repeats, self.is_exhausted = until_s, True, False

    def stop(self) -> None:
        """The current stream ends at the first pause after its already encoded audio."""
        self.until_s = -math.inf
        if self.current_stream is not None:
            self.current_stream.length_s = 0


def generate_schedules(
    profile: Profile, rank: int = 0, worker_count: int = 1
) -> Iterator[UserSchedule]:
    """Yields the users of the worker at `rank`, ordered by start time to within a chunk."""
    if profile.shape == "poisson":
        return itertools.islice(_generate_arrivals(profile), rank, None, worker_count)
    return (
        _create_schedule(profile, number) for number in range(rank, profile.streams, worker_count)
    )


def generate_reassigned_schedules(
    profile: Profile, now: float, rank: int, worker_count: int
) -> Iterator[UserSchedule]:
    """Yields the unfinished users of the failed worker at `rank`, restarted over `rise_s`."""
    random_generator, resumed = Random(rank), []
    schedules = generate_schedules(profile, rank, worker_count)
    unfinished = (schedule for schedule in schedules if schedule.until_s > now + MIN_DURATION_S)
    for schedule in unfinished:
        if schedule.from_s > now + profile.rise_s:
            resumed.append(schedule)
            break
        if schedule.from_s < now:
            schedule.from_s = now + random_generator.random() * profile.rise_s
        schedule.number += USER_NUMBER_STRIDE
        resumed.append(schedule)
    yield from sorted(resumed, key=lambda schedule: schedule.from_s)
    yield from unfinished


def generate_added_schedules(
    profile: Profile, now: float, indices: Iterable[int], per_second: float
) -> Iterator[UserSchedule]:
    """Yields users that the web UI adds. `indices` are their positions in the start order."""
    for index in indices:
        number = round(now * 1000) * USER_NUMBER_STRIDE + index
        start_s = get_staggered_start(profile, number, now + index / per_second)
        if start_s < profile.duration_s:
            yield UserSchedule(number, start_s, profile.duration_s)


def get_staggered_start(profile: Profile, number: int, start_s: float) -> float:
    """Adds a phase within the chunk period, since even spacing may be a multiple of it."""
    return start_s + Random(f"{profile.seed}/{number}/phase").random() * profile.chunk_ms / 1000


def estimate_max_audio_s(profile: Profile) -> float:
    total_s = sum(
        max(schedule.until_s - schedule.from_s, 0) for schedule in generate_schedules(profile)
    )
    shortest_cancelled_s = 0.2 * profile.stream_s
    mean_s = profile.stream_s - profile.cancel_share * (profile.stream_s - shortest_cancelled_s)
    reconnect_count = total_s / mean_s * profile.cancel_share * profile.reconnect_share
    return total_s + reconnect_count * MAX_REPLAY_S


def _create_schedule(profile: Profile, number: int) -> UserSchedule:
    count, until_s = profile.streams, profile.duration_s
    start_s = number / count * (until_s * RAMP_RATIO if profile.shape == "ramp" else profile.rise_s)
    if profile.shape == "spike":
        base_count = math.ceil(count * SPIKE_BASE_RATIO)
        start_s = number / base_count * profile.rise_s
        if number >= base_count:
            surge_s = min(1, until_s / 20)
            start_s = until_s * SPIKE_FROM + (number - base_count) / (count - base_count) * surge_s
            until_s *= SPIKE_UNTIL
    return UserSchedule(number, get_staggered_start(profile, number, start_s), until_s)


def _generate_arrivals(profile: Profile) -> Iterator[UserSchedule]:
    """Yields initial users with steady-state remaining durations, then Poisson arrivals."""
    random_generator, length_s = Random(f"{profile.seed}/arrivals"), profile.stream_s
    for number in range(profile.streams):
        start_s = get_staggered_start(profile, number, number / profile.streams * profile.rise_s)
        until_s = max(
            profile.rise_s + random_generator.uniform(0, length_s), start_s + MIN_DURATION_S
        )
        yield UserSchedule(number, start_s, min(until_s, profile.duration_s), repeats=False)
    start_s = profile.rise_s
    for number in itertools.count(profile.streams):
        start_s += random_generator.expovariate(profile.streams / length_s)
        if start_s > profile.duration_s - MIN_DURATION_S:
            return
        yield UserSchedule(
            number, start_s, min(start_s + length_s, profile.duration_s), repeats=False
        )
