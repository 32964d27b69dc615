"""Collects GPU telemetry from Prometheus endpoints or local NVML. A failure is only a note.

A source URL may hold a password, so --metrics stays out of rerun commands and child arguments.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness.load.telemetry.sources import (
    DCGM_REFRESH_S,
    MAX_POWER_W,
    Device,
    NvmlSource,
    Reading,
    RefreshDetector,
    TelemetrySource,
    TelemetryUnavailableError,
    is_in_range,
)
from harness.results.load import Gpu, GpuSummary, Telemetry
from harness.results.statistics import BATCH_COUNT, estimate_slope

SLOT_COUNT = 2048  # when all are used, adjacent pairs are merged
MAX_POINTS = 360  # in a reported series
MIN_REFRESH_COUNT = 3  # of a caching source in a time range, for any metric to be reported
MAX_DRAIN_SHARE = 0.25  # of a time range
MIN_SLOPE_S = 120  # in a shorter range, one allocation would look like a leak
MIN_COVERAGE = 0.5  # of a time range, for its energy to be estimated

_SERIES = ("utilisation_pct", "sm_active_pct", "throttled_pct", "memory_mib", "power_w")
_COUNTED_W = "counted_w"  # power, as the energy counter implies it
_REFRESHED = "refreshed"  # one entry for each reading that is known to be newly collected
_COUNT, _SUM, _MAX = range(3)
Table = NDArray[np.float64]

INTERVAL_S = 1.0
TIMEOUT_S = 5.0
MAX_GPUS = 256
MIN_ACCURATE_REFRESH_COUNT = 10  # in a time range; with fewer, the means are approximate


class GpuTimeSeries:
    def __init__(
        self, device: Device, source: str, origin: float, interval_s: float, may_be_stale: bool
    ) -> None:
        self.device, self.source = device, source
        self._origin, self._width_s = origin, interval_s
        self._may_be_stale = may_be_stale
        self._tables: dict[str, Table] = defaultdict(lambda: np.zeros((SLOT_COUNT, 3)))
        self._counter: tuple[float, float] | None = None  # its last change: the time and the value

    def add(self, at: float, reading: Reading, is_refresh: bool) -> None:
        """`is_refresh` is false if `reading` may be a cached copy of the previous one."""
        slot = self._get_slot(at)
        if is_refresh:
            self._add_to_slots(_REFRESHED, slot, slot + 1, 1)
        for quantity in _SERIES:
            if quantity in reading:
                self._add_to_slots(quantity, slot, slot + 1, reading[quantity])
        if is_refresh and "energy_mj" in reading:
            self._add_energy(at, reading["energy_mj"])

    def count_refreshes(self, start: float, end: float) -> int:
        return int(self._select_interval(_REFRESHED, start, end)[1][:, _COUNT].sum())

    def is_stale(self, start: float, end: float) -> bool:
        return self._may_be_stale and self.count_refreshes(start, end) < MIN_REFRESH_COUNT

    def summarise(self, origin: float, start: float, end: float) -> Gpu:
        at_s, series = self._build_series(origin, end)
        duration_s = end - start
        start = self._find_first_refresh(start, end)
        slope, slope_margin = self._estimate_memory_slope(start, end)
        summary = GpuSummary(
            utilisation_pct=self._compute_mean("utilisation_pct", start, end),
            utilisation_max_pct=self._compute_max("utilisation_pct", start, end),
            sm_active_pct=self._compute_mean("sm_active_pct", start, end),
            throttled_pct=self._compute_mean("throttled_pct", start, end),
            memory_max_mib=self._compute_max("memory_mib", start, end),
            memory_slope_mib_per_hour=slope,
            memory_slope_margin_mib_per_hour=slope_margin,
            power_w=self._compute_mean("power_w", start, end),
            power_max_w=self._compute_max("power_w", start, end),
            energy_wh=self._compute_energy_wh(start, end, duration_s),
        )
        board, _, name, model = self.device
        return Gpu(
            name=name,
            model=model,
            board=board,
            source=self.source,
            summary=summary,
            at_s=at_s,
            series=series,
        )

    def _find_first_refresh(self, start: float, end: float) -> float:
        """Earlier readings were collected before `start`. Returns infinity if all are stale."""
        times, _ = self._compute_means(_REFRESHED, start, end)
        return float(times[0]) if len(times) and not self.is_stale(start, end) else math.inf

    def _add_energy(self, at: float, total_mj: float) -> None:
        """Uses only changes of the counter, since an unchanged value has an unknown age."""
        previous_time, previous_mj = self._counter or (at, math.inf)
        if total_mj == previous_mj:
            return
        self._counter = at, total_mj
        watts = (total_mj - previous_mj) / 1000 / (at - previous_time) if at > previous_time else 0
        if 0 < watts <= MAX_POWER_W:  # otherwise the counter was reset, or one value is corrupt
            last = self._get_slot(at)
            self._add_to_slots(
                _COUNTED_W, min(self._get_slot(previous_time), last - 1), last, watts
            )

    def _get_slot(self, at: float) -> int:
        while (slot := round((at - self._origin) / self._width_s)) >= SLOT_COUNT:
            self._width_s *= 2
            for table in self._tables.values():
                table[: SLOT_COUNT // 2] = _merge_rows(table, 2)
                table[SLOT_COUNT // 2 :] = 0
        return max(slot, 0)

    def _add_to_slots(self, quantity: str, first: int, end_slot: int, value: float) -> None:
        rows = self._tables[quantity][max(first, 0) : end_slot]
        rows[:, _COUNT] += 1
        rows[:, _SUM] += value
        rows[:, _MAX] = np.maximum(rows[:, _MAX], value)

    def _select_interval(self, quantity: str, start: float, end: float) -> tuple[Table, Table]:
        """Returns the times and rows from `start` to `end`, including empty rows."""
        times = self._origin + np.arange(SLOT_COUNT) * self._width_s
        is_selected = (times >= start) & (times <= end)
        return times[is_selected], self._tables.get(quantity, np.zeros((SLOT_COUNT, 3)))[
            is_selected
        ]

    def _compute_means(self, quantity: str, start: float, end: float) -> tuple[Table, Table]:
        times, rows = self._select_interval(quantity, start, end)
        is_filled = rows[:, _COUNT] > 0
        return times[is_filled], rows[is_filled, _SUM] / rows[is_filled, _COUNT]

    def _compute_mean(self, quantity: str, start: float, end: float) -> float | None:
        _, means = self._compute_means(quantity, start, end)
        return round(float(means.mean()), 2) if len(means) else None

    def _compute_max(self, quantity: str, start: float, end: float) -> float | None:
        _, rows = self._select_interval(quantity, start, end)
        return round(float(rows[:, _MAX].max()), 2) if rows[:, _COUNT].any() else None

    def _estimate_memory_slope(
        self, start: float, end: float
    ) -> tuple[float, float] | tuple[None, None]:
        """The slope and its margin, in MiB per hour."""
        times, memory_mib = self._compute_means("memory_mib", start, end)
        if len(times) < 2 * BATCH_COUNT or times[-1] - times[0] < MIN_SLOPE_S:
            return None, None
        # Closing streams free memory, so the fit ends at the last peak of the final samples.
        final_mib = memory_mib[-math.ceil(len(times) * MAX_DRAIN_SHARE) :]
        sample_count = len(times) - int(final_mib[::-1].argmax())
        batches = np.array_split(np.arange(sample_count), BATCH_COUNT)
        slope = estimate_slope(
            [float(np.median(times[batch] - start)) / 3600 for batch in batches],
            [float(np.median(memory_mib[batch])) for batch in batches],
        )
        assert slope is not None
        value = slope.value if abs(slope.value) > slope.margin else 0
        return round(value, 1) + 0.0, round(slope.margin, 1)

    def _compute_energy_wh(self, start: float, end: float, duration_s: float) -> float | None:
        """The mean power from `start` to `end`, over `duration_s`."""
        for quantity in (_COUNTED_W, "power_w"):
            _, watts = self._compute_means(quantity, start, end)
            if len(watts) and len(watts) * self._width_s >= MIN_COVERAGE * duration_s:
                return round(float(watts.mean()) * duration_s / 3600, 4)
        return None

    def _build_series(
        self, origin: float, end: float
    ) -> tuple[list[float], dict[str, list[float | None]]]:
        times, _ = self._select_interval("", origin, end)
        group_size = max(1, math.ceil(len(times) / MAX_POINTS))
        is_fresh = times[:, np.newaxis] >= self._find_first_refresh(origin, end)
        series = {}
        for quantity in _SERIES:
            rows = _merge_rows(
                self._select_interval(quantity, origin, end)[1] * is_fresh, group_size
            ).tolist()
            if any(count for count, _, _ in rows):
                series[quantity] = [round(sum_ / n, 1) if n else None for n, sum_, _ in rows]
        midpoints = (
            times[first : first + group_size].mean() for first in range(0, len(times), group_size)
        )
        return [round(float(midpoint) - origin, 1) for midpoint in midpoints], series


def _merge_rows(table: Table, group_size: int) -> Table:
    groups = np.pad(table, ((0, -len(table) % group_size), (0, 0))).reshape(-1, group_size, 3)
    return np.column_stack((groups[:, :, :_MAX].sum(axis=1), groups[:, :, _MAX].max(axis=1)))


@dataclass
class SourceStatus:
    source: TelemetrySource
    success_count: int = 0
    failure_count: int = 0
    problem: str = ""  # the latest
    refresh_detector: RefreshDetector = field(default_factory=RefreshDetector)
    out_of_range_counts: Counter[str] = field(default_factory=Counter)  # by quantity


class TelemetryCollector:
    """Polls `sources` inside `async with`. `names` are overrides such as "power_w=METRIC"."""

    def __init__(
        self, sources: Sequence[str], names: Iterable[str] = (), interval_s: float = INTERVAL_S
    ) -> None:
        self.statuses = [SourceStatus(source) for source in _create_sources(sources, list(names))]
        self._interval_s = interval_s
        self._time_series: dict[tuple[str, str], tuple[SourceStatus, GpuTimeSeries]] = {}
        self._origin: float | None = None
        self._exceeds_max_gpus = False
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._poll_source(status)) for status in self.statuses]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(
            *(status.source.close() for status in self.statuses), return_exceptions=True
        )

    def record(self, status: SourceStatus, at: float, readings: Mapping[Device, Reading]) -> None:
        status.success_count += 1
        self._origin = at if self._origin is None else self._origin
        source = status.source
        freshness = status.refresh_detector.classify(at, readings) if source.may_be_stale else "new"
        for device, reading in readings.items():
            time_series = self._get_time_series(status, device, self._origin)
            if time_series is not None and freshness != "stale":
                valid = {key: value for key, value in reading.items() if is_in_range(key, value)}
                status.out_of_range_counts.update(reading.keys() - valid.keys())
                time_series.add(at, valid, is_refresh=freshness == "new")

    def summarise(
        self,
        start: float,
        end: float,
        *,
        origin: float | None = None,
        streams: float = 0,
        audio_seconds: float = 0,
    ) -> Telemetry:
        """Summarises the wall-clock range from `start` to `end`. The series begin at `origin`.

        `streams` is the mean count of open streams in the range, and `audio_seconds` their audio.
        """
        origin = start if origin is None else origin
        gpus = [
            time_series.summarise(origin, start, end)
            for _, time_series in self._time_series.values()
        ]
        gpus.sort(key=lambda gpu: (len(gpu.name), gpu.name))
        telemetry = Telemetry(gpus=gpus, notes=list(self._collect_notes(start, end)))
        if (
            not gpus
            or self._exceeds_max_gpus
            or not all(status.success_count for status in self.statuses)
        ):
            return telemetry
        if any(time_series.is_stale(start, end) for _, time_series in self._time_series.values()):
            return telemetry
        boards = {gpu.board for gpu in gpus if not _is_idle(gpu)}
        if idle_names := [gpu.name for gpu in gpus if gpu.board not in boards]:
            telemetry.notes.append(
                f"Idle GPUs are excluded from the totals: {', '.join(idle_names)}."
            )
        if not boards:
            return telemetry
        energy = {
            gpu.board: gpu.summary.energy_wh
            for gpu in gpus
            if gpu.board in boards and gpu.summary.energy_wh is not None
        }
        telemetry.streams_per_gpu = round(streams / len(boards), 2) if streams else None
        if len(energy) == len(boards):
            telemetry.energy_wh = total = round(sum(energy.values()), 4)
            if audio_seconds:
                telemetry.energy_wh_per_audio_hour = round(total * 3600 / audio_seconds, 4)
        return telemetry

    def _get_time_series(
        self, status: SourceStatus, device: Device, origin: float
    ) -> GpuTimeSeries | None:
        """None beyond MAX_GPUS, or if another source reports `device`. NVML has priority."""
        key, source = (device.registry, device.instance), status.source
        owner, time_series = self._time_series.get(key, (None, None))
        if owner is None and len(self._time_series) >= MAX_GPUS:
            self._exceeds_max_gpus = True
        elif owner is None or (owner.source.may_be_stale and not source.may_be_stale):
            time_series = GpuTimeSeries(
                device, source.name, origin, self._interval_s, source.may_be_stale
            )
            owner, _ = self._time_series[key] = status, time_series
        return time_series if owner is status else None

    async def _poll_source(self, status: SourceStatus) -> None:
        start_time = time.monotonic()
        while True:
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    readings = await status.source.read()
                self.record(status, time.time(), readings)
            except Exception as error:
                status.failure_count += 1
                status.problem = _describe_error(error)
            await asyncio.sleep(
                self._interval_s - (time.monotonic() - start_time) % self._interval_s
            )

    def _collect_notes(self, start: float, end: float) -> Iterator[str]:
        for status in self.statuses:
            name = status.source.name
            if not status.success_count:
                yield f"No GPU telemetry from {name}: {status.problem or 'no response yet'}."
                continue
            if status.failure_count:
                attempt_count = status.failure_count + status.success_count
                yield (
                    f"GPU telemetry from {name} has gaps: {status.failure_count} of "
                    f"{attempt_count} readings failed ({status.problem})."
                )
            for quantity, count in sorted(status.out_of_range_counts.items()):
                yield f"Out-of-range samples of {quantity} from {name} were dropped: {count}."
            source_series = [
                time_series for owner, time_series in self._time_series.values() if owner is status
            ]
            if source_series and status.source.may_be_stale:
                refresh_count = min(
                    time_series.count_refreshes(start, end) for time_series in source_series
                )
                cause = (
                    f"refreshes seen in {end - start:.0f} s: {refresh_count}. The DCGM exporter "
                    f"refreshes every {DCGM_REFRESH_S} s unless started with "
                    "--collect-interval 1000."
                )
                if refresh_count < MIN_REFRESH_COUNT:
                    yield f"No GPU metrics from {name}: they may predate the load; {cause}"
                elif refresh_count < min(
                    MIN_ACCURATE_REFRESH_COUNT, (end - start) / self._interval_s / 2
                ):
                    yield f"GPU metrics from {name} are approximate; {cause}"
        if self._exceeds_max_gpus:
            yield f"GPU telemetry covers only the first {MAX_GPUS} GPUs."


def _is_idle(gpu: Gpu) -> bool:
    return gpu.summary.utilisation_max_pct == 0


def _create_sources(urls_or_names: Sequence[str], names: Sequence[str]) -> list[TelemetrySource]:
    if not urls_or_names:
        return []
    # aiohttp takes a while to import, and most runs have no endpoint.
    from harness.load.telemetry.prometheus import PrometheusSource, resolve_metric_names

    metrics = resolve_metric_names(names)
    return [
        NvmlSource()
        if source.strip().lower() == NvmlSource.name
        else PrometheusSource(source, metrics)
        for source in dict.fromkeys(urls_or_names)
    ]


def _describe_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no response within {TIMEOUT_S:g} s"
    return str(error) if isinstance(error, TelemetryUnavailableError) else type(error).__name__
