"""The results of `load` and `capacity`. Times are seconds from the start of the load.

In telemetry, None is a value that was not exported or not measured.
"""

# ruff: noqa: RUF012  # msgspec copies mutable defaults, but ruff cannot see that these are Structs

from typing import Literal

import msgspec

from harness.audio.manifest import AudioInfo
from harness.results.common import Result, TargetInfo, Verdict
from harness.results.profile import Profile
from harness.results.statistics import Histogram, PercentileSummary


class GpuSummary(msgspec.Struct, kw_only=True):
    utilisation_pct: float | None = None  # means, unless named otherwise
    utilisation_max_pct: float | None = None
    sm_active_pct: float | None = None
    throttled_pct: float | None = None  # of the time, for power or heat
    memory_max_mib: float | None = None
    memory_slope_mib_per_hour: float | None = None  # 0 if the trend is within the margin
    memory_slope_margin_mib_per_hour: float | None = None  # the smallest detectable trend
    power_w: float | None = None
    power_max_w: float | None = None
    energy_wh: float | None = None


class Gpu(msgspec.Struct, kw_only=True):
    name: str
    model: str = ""
    board: str  # the same for all MIG instances of one board, as are power and energy
    source: str  # host and port, or "nvml"
    summary: GpuSummary
    at_s: list[float]  # on the run's timeline
    # Of utilisation_pct, sm_active_pct, throttled_pct, memory_mib and power_w, those exported.
    series: dict[str, list[float | None]]


class Telemetry(msgspec.Struct, kw_only=True):
    gpus: list[Gpu] = []
    # Over all boards that were not idle, so None if a source gave no usable readings.
    streams_per_gpu: float | None = None
    energy_wh: float | None = None
    energy_wh_per_audio_hour: float | None = None
    notes: list[str] = []


def format_telemetry_lines(telemetry: Telemetry) -> list[str]:
    lines = []
    for gpu in telemetry.gpus:
        summary = gpu.summary
        values = _format_known_values(
            ("utilisation {:.0f}%", summary.utilisation_pct),
            ("SM activity {:.0f}%", summary.sm_active_pct),
            ("throttled {:.0f}% of the time", summary.throttled_pct),
            ("peak memory {:,.0f} MiB", summary.memory_max_mib),
            ("{}", format_memory_slope(summary, " MiB per hour")),
            ("{:.0f} W", summary.power_w),
        )
        model = f" ({gpu.model})" if gpu.model else ""
        lines.append(f"gpu        {gpu.name}{model}: {values or 'no readings'}")
    overall = _format_known_values(
        ("{:,.1f} streams per GPU", telemetry.streams_per_gpu),
        ("{:,.2f} Wh per hour of audio", telemetry.energy_wh_per_audio_hour),
    )
    return lines + [f"gpus       {overall}"] * bool(overall)


def format_memory_slope(summary: GpuSummary, unit: str = "") -> str | None:
    slope, margin = summary.memory_slope_mib_per_hour, summary.memory_slope_margin_mib_per_hour
    if slope is None:
        return None
    return f"{slope:+,.0f}{unit}" if margin is None else f"{slope:+,.0f} ± {margin:,.0f}{unit}"


def _format_known_values(*values: tuple[str, float | str | None]) -> str:
    return ", ".join(template.format(value) for template, value in values if value is not None)


class StreamCounts(msgspec.Struct):
    started: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0  # by the profile, or because the run was stopped


class LoadStatus(msgspec.Struct, kw_only=True, frozen=True):
    """The progress of a running load stage. It is not stored."""

    stage_number: int  # 0 for `load`; the level number for `capacity`
    target: TargetInfo
    profile: Profile
    elapsed_s: float
    streams: StreamCounts


class Rate(msgspec.Struct):
    """A ratio, such as word errors divided by words."""

    value: float
    numerator: float = msgspec.field(name="part")
    denominator: float = msgspec.field(name="whole")


class SloResult(msgspec.Struct, kw_only=True):
    slo: str  # such as commit_latency_ms.p95<=1500
    metric: str
    percentile: float | None  # 100 for max, None for a rate
    limit: float
    outcome: Verdict
    observed: float | None = None  # None with no samples, or if the percentile is a miss
    samples: int = 0
    reason: str = ""


class Window(msgspec.Struct, kw_only=True):
    """A sample belongs to the window in which its audio was scheduled."""

    from_s: float
    until_s: float
    # Only measured windows count toward the overall metrics. "void": a worker failed during it.
    state: Literal["warm-up", "measured", "void"]
    open_streams: float  # the mean
    streams: StreamCounts
    metrics: dict[str, PercentileSummary]
    rates: dict[str, float]


class GeneratorStats(msgspec.Struct, kw_only=True):
    """The health of the load generator itself."""

    cpu_seconds: float = 0.0  # while streams ran: the workers, the master and the coordinator
    send_lateness_ms: PercentileSummary = msgspec.field(default_factory=PercentileSummary)
    is_on_schedule: bool = msgspec.field(default=True, name="kept_time")
    workers: int = 0
    workers_lost: int = 0
    busiest_worker_cpu: float = 0.0  # as a fraction of one core
    worker_memory_mb: float = 0.0  # the highest resident size of any worker
    paused_s: float = 0.0
    longest_pause_ms: float = 0.0
    # Fractions of stream time in which audio could not be written.
    back_pressure: float = 0.0  # the server withheld HTTP/2 window
    link_full: float = 0.0  # the socket was full
    sent_mbit_s: float = 0.0
    received_mbit_s: float = 0.0


class LoadResult(Result, kw_only=True):
    profile: Profile  # as run: with the command line's changes, the SLOs in force and the seed
    audio: AudioInfo
    audio_seconds: float
    audio_reuse: float  # audio sent divided by distinct audio
    streams: StreamCounts
    primary_metric: str = msgspec.field(default="", name="headline")  # the main latency metric
    # 1: latency counts from when the chunk was scheduled. 2: from when the speech was captured.
    latency_definition: Literal[1, 2] = 1
    metrics: dict[str, PercentileSummary] = {}  # lower is better for all
    histograms: dict[str, Histogram] = {}  # the source of `metrics`
    rates: dict[str, Rate] = {}  # lower is better, except for streams_within_slo
    counts: dict[str, dict[str, int]] = {}  # such as statuses, and winning tiers
    slos: list[SloResult] = []
    generator: GeneratorStats
    windows: list[Window] = []  # 120 at most
    by_stream_age: dict[str, dict[str, PercentileSummary]] = {}  # "10-30 s", then the metric
    by_backend: dict[str, dict[str, PercentileSummary]] = {}  # the address, then the metric
    collapsed_at_s: float | None = None
    # The traces of failing streams, relative to the output directory.
    trace_paths: list[str] = msgspec.field(default_factory=list, name="offenders")
    telemetry: Telemetry | None = None


class CapacityLevel(msgspec.Struct, kw_only=True):
    """One point of the capacity curve."""

    streams: int
    confirming: bool  # at full stream length
    seconds: float
    outcome: Verdict
    broke: list[str] = []  # the violated SLOs, rules and trends, earliest first
    failed_streams: int = 0
    metrics: dict[str, PercentileSummary] = {}
    telemetry: Telemetry | None = None


class CapacityResult(LoadResult, kw_only=True):
    """The inherited fields describe the confirmed level or, without one, the last level."""

    capacity_streams: int | None  # None if the search did not finish
    failing_streams: int | None = None  # the lowest level that failed
    broke_first: list[str] = []  # at that level
    levels: list[CapacityLevel] = []  # in the order run
    total_audio_seconds: float = 0.0
