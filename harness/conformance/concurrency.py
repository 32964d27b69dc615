"""Limits the number of concurrent streams, and adapts that limit to the target's latency."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

STAGGER_S = 0.015  # between scenario starts, to spread connections and sends over time
SLOT_RELEASE_S = 0.1  # a server frees a slot shortly after the client sees the call close

INITIAL_CONCURRENCY = 4  # few enough for a small GPU server
MAX_CONCURRENCY = 96
MAX_IDLE_SAMPLES = 3  # inflated samples with no other stream open, before the baseline is reset
RECOVERY_SAMPLE_COUNT = 4  # consecutive flat samples at the ceiling, before it is first raised
MAX_FAST_BASELINE_S = 1.5  # on a slower server, doubling would leave minutes of backlog


@dataclass(eq=False)
class Lease:
    stream_count: int
    peak_count: int = 0  # the most streams that all leases held at once, during this one

    @property
    def was_shared(self) -> bool:
        return self.peak_count > self.stream_count


class ConcurrencyLimiter:
    """A weighted FIFO semaphore. A request for more than the limit is admitted in isolation."""

    def __init__(self, max_streams: int) -> None:
        self.max_streams = max_streams
        self.is_lowered = False  # whether `max_streams` is a limit that the server has shown
        self._adaptive_limit = math.inf
        self._reserved_count = 0
        self._leases: set[Lease] = set()
        self._queue_lock = asyncio.Lock()
        self._changed = asyncio.Event()
        self._is_paused = False

    def set_adaptive_limit(self, limit: int, *, reserved_count: int) -> None:
        """`reserved_count` streams of `max_streams` are left for `acquire_reserved`.

        A `limit` of 0 admits no scenario.
        """
        self._adaptive_limit, self._reserved_count = limit, reserved_count
        self._changed.set()

    @asynccontextmanager
    async def acquire(self, count: int) -> AsyncIterator[Lease]:
        async with self._queue_lock:
            await asyncio.sleep(STAGGER_S)
            while self._is_paused or not self._has_capacity(count):
                await self._wait_for_change()
        with self._hold_lease(count) as lease:
            yield lease
            await asyncio.sleep(SLOT_RELEASE_S if self.is_lowered else 0)

    @asynccontextmanager
    async def acquire_reserved(self) -> AsyncIterator[Lease]:
        """Bypasses the queue and the limit. Only `acquire_exclusive` delays it."""
        while self._is_paused:
            await self._wait_for_change()
        with self._hold_lease(0) as lease:
            yield lease
            await asyncio.sleep(SLOT_RELEASE_S if self.is_lowered else 0)

    @asynccontextmanager
    async def acquire_exclusive(self) -> AsyncIterator[None]:
        """Waits for the running scenarios, ahead of those that are queued. Not reentrant."""
        self._is_paused = True
        try:
            while self._leases:
                await self._wait_for_change()
            yield
        finally:
            self._is_paused = False
            self._changed.set()

    @property
    def _active_count(self) -> int:
        return sum(lease.stream_count for lease in self._leases)

    def _has_capacity(self, count: int) -> bool:
        limit = min(self.max_streams - self._reserved_count, self._adaptive_limit)
        return (
            self._active_count == 0 and self._adaptive_limit > 0
        ) or self._active_count + count <= limit

    @contextmanager
    def _hold_lease(self, count: int) -> Iterator[Lease]:
        self._leases.add(new_lease := Lease(count))
        active_count = self._active_count
        for lease in self._leases:
            lease.peak_count = max(lease.peak_count, active_count)
        try:
            yield new_lease
        finally:
            self._leases.remove(new_lease)
            self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


@dataclass(frozen=True)
class LatencySample:
    """One run of the probe stream."""

    started_at: float
    ended_at: float
    latency_s: float  # the duration of the call, minus that of its audio
    is_answered: bool  # false if the harness timed out
    concurrency: int  # the peak number of other streams


class ConcurrencyController:
    """Congestion control, with the latency of the idle server as the baseline.

    Flat latency doubles the limit, or raises it by a quarter after the first decrease. Inflated
    latency halves it. Between the two it is unchanged, so that jitter causes no oscillation.
    """

    def __init__(self, baseline_s: float) -> None:
        self.baseline_s = baseline_s
        self.limit = INITIAL_CONCURRENCY
        self.is_server_hung = False
        self._ceiling = MAX_CONCURRENCY
        self._flat_count = 0  # consecutive flat samples at the ceiling
        self._recovery_count = RECOVERY_SAMPLE_COUNT
        self._is_ceiling_raised = False
        self._is_slow_start = baseline_s <= MAX_FAST_BASELINE_S
        self._congested_samples: list[LatencySample] = []  # the latest consecutive inflated ones
        self._backlog_samples: list[LatencySample] = []

    @property
    def is_congested(self) -> bool:
        return bool(self._congested_samples)

    def record_sample(self, sample: LatencySample) -> None:
        excess_s = sample.latency_s - self.baseline_s
        is_flat = sample.is_answered and excess_s <= min(0.3 + self.baseline_s / 2, 1.0)
        is_inflated = not sample.is_answered or excess_s >= min(1.0 + self.baseline_s, 3.0)
        # A backlog outlasts the streams that caused it.
        concurrency = max(other.concurrency for other in (*self._congested_samples, sample))
        # A queue answers eventually. A server that hangs beside a few streams has a fault.
        if (is_inflated and sample.is_answered) or (
            not is_flat and concurrency > INITIAL_CONCURRENCY
        ):
            self._backlog_samples.append(sample)
        self._flat_count = self._flat_count + 1 if is_flat and self.limit == self._ceiling else 0
        if self._flat_count >= self._recovery_count:
            self._ceiling = min(2 * self._ceiling, MAX_CONCURRENCY)
            self._flat_count, self._is_ceiling_raised = 0, True
        if is_inflated:
            self._record_congestion(sample)
            return
        self._congested_samples.clear()
        if is_flat and 2 * sample.concurrency > self.limit:
            increment = self.limit if self._is_slow_start else max(self.limit // 4, 1)
            self.limit = min(self.limit + increment, self._ceiling)

    def exclude_concurrency(self, concurrency: int) -> None:
        """Caps the limit at half of `concurrency`, until the latency has stayed flat there.

        The cause may have been a transient stall. If a raised ceiling proves too high, the next
        raise takes four times as many samples.
        """
        if self._is_ceiling_raised:
            self._recovery_count, self._is_ceiling_raised = 4 * self._recovery_count, False
        self._ceiling = min(self._ceiling, max(concurrency // 2, 1))
        self._halve_limit(concurrency)

    def find_backlog(self, start: float, end: float) -> LatencySample | None:
        """Returns the slowest sample between `start` and `end` that shows a backlog, if any."""
        samples = (s for s in self._backlog_samples if s.started_at < end and s.ended_at > start)
        return max(samples, key=lambda sample: sample.latency_s, default=None)

    def _record_congestion(self, sample: LatencySample) -> None:
        if not self.is_congested:  # the later samples of one backlog show no new overload
            self._halve_limit(sample.concurrency)
        self._congested_samples.append(sample)
        if sum(other.concurrency == 0 for other in self._congested_samples) >= MAX_IDLE_SAMPLES:
            # No backlog explains this: the idle server has become slower.
            self.baseline_s, self.is_server_hung = sample.latency_s, not sample.is_answered
            self._congested_samples.clear()

    def _halve_limit(self, concurrency: int) -> None:
        self.limit = min(self.limit, max(concurrency // 2, 1))
        self._is_slow_start = False
