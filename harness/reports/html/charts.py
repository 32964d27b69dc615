"""Selects a report's charts and renders them as SVG. Only numbers go into the SVG."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any, Literal
from xml.etree.ElementTree import Element, fromstring, tostring

from markupsafe import Markup

from harness.reports.formatting import GROUP_LABELS, get_unit
from harness.results.comparison import Comparison
from harness.results.load import CapacityLevel, CapacityResult, Gpu, LoadResult, Window
from harness.results.statistics import PercentileSummary

_TIME_STEPS_S = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)

Point = tuple[float, float | None]
# Text in an SVG scales with it, so a narrow screen gets a separate SVG.
WIDTHS = {"wide": 960, "narrow": 400}
LABEL_CHARACTERS = 5  # on every y axis, so that stacked charts line up
MAX_DOTTED_POINTS = 20
MAX_LIMIT_FACTOR = 4  # of the highest value; a higher limit is not drawn, to keep the scale useful

PERCENTILES = {"p50": "low", "p95": "main", "p99": "high"}  # the CSS class of each
GPU_SERIES = {
    "utilisation_pct": ("GPU utilisation", "%"),
    "sm_active_pct": ("GPU SM activity", "%"),
    "memory_mib": ("GPU memory", "MiB"),
    "power_w": ("GPU power", "W"),
    "throttled_pct": ("GPU throttled", "% of the time"),
}
STREAM_COUNTS: dict[str, tuple[str, Callable[[Window], float]]] = {
    "Open streams": ("main", lambda window: window.open_streams),
    "Failed streams per window": ("fail", lambda window: window.streams.failed),
}
_BAND_LABELS = {"void": "invalid (a worker failed)"}
MAX_GPUS, MAX_RUNS_PER_GROUP, COLOUR_COUNT = 16, 10, 8
TALL_HEIGHT, SHORT_HEIGHT = 210, 105


def choose_tick_step(extent: float, max_count: int) -> float:
    """1, 2 or 5 times a power of ten, so that at most `max_count` steps cover the extent."""
    min_step = max(extent, 1e-3) / max_count
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)


def list_multiples(step: float, low: float, high: float) -> list[float]:
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    return [round(index * step, 9) for index in range(first, last + 1)]


def compute_time_ticks(low: float, high: float, max_count: int) -> list[tuple[float, str]]:
    step = choose_tick_step(high - low, max_count)
    if step > 10:
        min_step = (high - low) / max_count
        days = choose_tick_step((high - low) / 86_400, max_count)
        step = next((step_s for step_s in _TIME_STEPS_S if step_s >= min_step), days * 86_400)
    size, unit = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    return [(time_s, f"{time_s / size:g} {unit}") for time_s in list_multiples(step, low, high)]


def format_short_number(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


@dataclass
class Line:
    label: str
    points: Sequence[Point]
    style: str  # CSS classes
    is_connected: bool = True


@dataclass
class Chart:
    title: str
    lines: list[Line]
    x_max: float  # the x axis runs from 0 to this
    x_axis: Literal["time", "streams"] = "time"
    height: int = 140
    unit: str = ""  # of the y axis
    integer_ticks: bool = False
    limits: list[tuple[str, float]] = field(default_factory=list)
    bands: list[tuple[str, float, float]] = field(default_factory=list)  # CSS class, start, end
    misses: Sequence[float] = ()  # x values at which the percentile is a miss

    @property
    def legend(self) -> list[tuple[str, str]]:
        entries = [(line.label, line.style) for line in self._collect_lines() if line.label]
        distant_limits = [limit for limit in self.limits if limit not in self._visible_limits]
        entries += [(f"{label}, above the range", "limit") for label, _ in distant_limits]
        entries += [(_BAND_LABELS.get(style, style), f"band {style}") for style, _, _ in self.bands]
        return list(dict.fromkeys(entries))

    def render_svgs(self) -> dict[str, Markup]:
        return {name: self._render_svg(width) for name, width in WIDTHS.items()}

    @property
    def _values(self) -> list[float]:
        return [y for line in self.lines for _, y in line.points if y is not None] or [0]

    @property
    def _visible_limits(self) -> list[tuple[str, float]]:
        max_value = MAX_LIMIT_FACTOR * max(self._values)
        return [(label, value) for label, value in self.limits if value <= max_value]

    def _compute_y_ticks(self) -> list[float]:
        values = [0, *self._values, *(value for _, value in self._visible_limits)]
        low, high = min(values), max(values) or 1
        step = choose_tick_step(high - low, 4 if self.height > 120 else 3)
        if self.integer_ticks:
            step = max(step, 1)
        return list_multiples(step, math.floor(low / step) * step, math.ceil(high / step) * step)

    def _collect_lines(self) -> list[Line]:
        top = self._compute_y_ticks()[-1]
        limits = [
            Line(text, [(0, y), (self.x_max, y)], "limit") for text, y in self._visible_limits
        ]
        missed = Line("miss", [(x, top) for x in self.misses], "dots fail", is_connected=False)
        return [*self.lines, *limits, *[missed] * bool(self.misses)]

    def _render_svg(self, width: int) -> Markup:
        import pygal  # imported lazily: the report of `check` has no chart

        y_ticks, max_ticks = self._compute_y_ticks(), width // 90
        if self.x_axis == "time":
            x_ticks = compute_time_ticks(0, self.x_max, max_ticks)
        else:
            step = max(choose_tick_step(self.x_max, max_ticks), 1)
            x_ticks = [(x, format_short_number(x)) for x in list_multiples(step, 0, self.x_max)]
        plot = pygal.XY(
            width=width,
            height=self.height,
            margin=6,
            margin_right=14,
            css=[],
            js=[],
            show_legend=False,
            truncate_label=-1,
            xrange=(0, self.x_max),
            range=(y_ticks[0], y_ticks[-1]),
            x_labels=[{"value": x, "label": text} for x, text in x_ticks],
            y_labels=[
                {"value": y, "label": format_short_number(y).rjust(LABEL_CHARACTERS)}
                for y in y_ticks
            ],
        )
        styles: list[str] = []

        def add_series(style: str, points: Sequence[Point], **options: Any) -> None:
            if points:
                plot.add("", list(points), allow_interruptions=True, **options)
                styles.append(style)

        for style, start, end in self.bands:
            low, high = y_ticks[0], y_ticks[-1]
            corners = [(start, low), (start, high), (end, high), (end, low)]
            add_series(f"band {style}", corners, show_dots=False)
        for line in self._collect_lines():
            if line.is_connected:
                add_series(line.style, line.points, show_dots=False)
            dot_size = 2.5 if line.is_connected else 4
            add_series(line.style, _select_dots(line), stroke=False, dots_size=dot_size)
        return _to_inline_svg(fromstring(plot.render()), styles)


def _select_dots(line: Line) -> list[Point]:
    """Returns every point of a short or unconnected line; otherwise, the isolated points."""
    points = list(line.points)
    if line.style == "limit":
        return []
    if len(points) <= MAX_DOTTED_POINTS or not line.is_connected:
        return [point for point in points if point[1] is not None]
    has_value = [False, *(y is not None for _, y in points), False]
    return [point for i, point in enumerate(points) if has_value[i : i + 3] == [False, True, False]]


def _to_inline_svg(svg: Element, styles: Sequence[str]) -> Markup:
    """Removes pygal's script, style and tooltips, and sets `styles` as the series' CSS classes."""
    for node in svg.iter():
        node.tag = node.tag.rpartition("}")[2]
    for node in svg.iter():
        node[:] = [
            child
            for child in node
            if child.tag not in ("defs", "desc", "title", "rect")
            and not child.get("class", "").endswith("-overlay")
        ]
        if node.get("class", "").startswith("series "):
            node.set("class", f"series {styles[int(node.attrib['class'].rpartition('-')[2])]}")
    del svg.attrib["id"]
    return Markup(tostring(svg, encoding="unicode"))


@dataclass
class Panels:
    by_stream_count: list[Chart] = field(default_factory=list)
    over_time: list[Chart] = field(default_factory=list)
    other_metrics: list[Chart] = field(default_factory=list)
    omission_note: str = ""


def build_load_panels(result: LoadResult) -> Panels:
    panels = Panels()
    if isinstance(result, CapacityResult) and result.levels:
        panels.by_stream_count = [_build_capacity_chart(result)]
    if not (windows := result.windows):
        return panels
    x_max = windows[-1].until_s or 1
    slo_metrics = {result.primary_metric, *(slo.metric for slo in result.slos)}
    for name in dict.fromkeys([result.primary_metric, *result.metrics]):
        if any(name in window.metrics for window in windows):
            charts = panels.over_time if name in slo_metrics else panels.other_metrics
            charts.append(_build_latency_chart(result, name, x_max))
    for title, (style, get_count) in STREAM_COUNTS.items():
        line = Line("", _map_windows(windows, get_count), style)
        panels.over_time.append(_build_count_chart(title, [line], x_max))
    gpus = result.telemetry.gpus if result.telemetry else []
    panels.over_time += _build_gpu_charts(gpus[:MAX_GPUS], x_max)
    if gpus[MAX_GPUS:]:
        panels.omission_note = f"The first {MAX_GPUS} of {len(gpus)} GPUs are drawn."
    for chart in (*panels.over_time, *panels.other_metrics):
        chart.bands = list(_iter_bands(windows))
    return panels


def build_comparison_panels(comparison: Comparison) -> Panels:
    name, panels = comparison.primary_metric, Panels()
    if not name:  # a comparison of `check` results, or of runs that are not comparable
        return panels
    groups = groupby(comparison.runs, lambda run: run.side)
    runs = [run for _, group in groups for run in islice(group, MAX_RUNS_PER_GROUP)]
    if len(runs) < len(comparison.runs):
        panels.omission_note = f"The first {MAX_RUNS_PER_GROUP} runs of each role are drawn."

    def build_lines(points_by_run: Iterable[list[Point]]) -> list[Line]:
        labels = (GROUP_LABELS[run.side] for run in runs)
        pairs = zip(labels, points_by_run, strict=True)
        return [Line(label, points, style=label) for label, points in pairs]

    unit = get_unit(name)
    if x_max := max((level.streams for run in runs for level in run.levels), default=0):
        lines = build_lines(_get_level_points(run.levels, name, "p95") for run in runs)
        panels.by_stream_count = [Chart(f"{name} p95", lines, x_max, "streams", TALL_HEIGHT, unit)]
    if end_s := max((run.windows[-1].until_s for run in runs if run.windows), default=0):
        for key in PERCENTILES:
            lines = build_lines(_get_percentile_points(run.windows, name, key) for run in runs)
            misses = [x for run in runs for x in _get_miss_times(run.windows, name, key)]
            panels.over_time.append(Chart(f"{name} {key}", lines, end_s, unit=unit, misses=misses))
        for title, (_, get_count) in STREAM_COUNTS.items():
            lines = build_lines(_map_windows(run.windows, get_count) for run in runs)
            panels.over_time.append(_build_count_chart(title, lines, end_s))
    return panels


def _build_count_chart(title: str, lines: list[Line], x_max: float) -> Chart:
    return Chart(title, lines, x_max, height=SHORT_HEIGHT, integer_ticks=True)


def _build_percentile_chart(
    result: LoadResult, name: str, get_points: Callable[[str], list[Point]], x_max: float
) -> Chart:
    """`get_points` takes a key of PERCENTILES."""
    lines = [Line(key, get_points(key), style) for key, style in PERCENTILES.items()]
    slos = (slo for slo in result.slos if slo.metric == name)
    limits = [(f"SLO {slo.slo.removeprefix(f'{name}.')}", slo.limit) for slo in slos]
    return Chart(name, lines, x_max, unit=get_unit(name), limits=limits)


def _build_latency_chart(result: LoadResult, name: str, x_max: float) -> Chart:
    get_points = partial(_get_percentile_points, result.windows, name)
    chart = _build_percentile_chart(result, name, get_points, x_max)
    chart.misses = _get_miss_times(result.windows, name, "p99")
    if name == result.primary_metric:
        chart.height = TALL_HEIGHT
    return chart


def _build_capacity_chart(result: CapacityResult) -> Chart:
    name, levels = result.primary_metric, result.levels
    max_streams = max(level.streams for level in levels)
    get_points = partial(_get_level_points, levels, name)
    chart = _build_percentile_chart(result, name, get_points, max_streams)
    chart.x_axis, chart.height = "streams", TALL_HEIGHT + 50
    chart.misses = [level.streams for level in levels if _is_miss(level.metrics.get(name), "p99")]
    for outcome, label in (("pass", "level passed"), ("fail", "level failed")):
        # Drawn at y = 0, because a failed level may have no percentile.
        if points := [(level.streams, 0) for level in levels if level.outcome == outcome]:
            chart.lines.append(Line(label, points, f"dots {outcome}", is_connected=False))
    return chart


def _build_gpu_charts(gpus: Sequence[Gpu], x_max: float) -> Iterator[Chart]:
    for key, (title, unit) in GPU_SERIES.items():
        lines = [
            Line(
                gpu.name,
                [(x, y) for x, y in zip(gpu.at_s, gpu.series[key], strict=True) if 0 <= x <= x_max],
                f"thin c{index % COLOUR_COUNT}",
            )
            for index, gpu in enumerate(gpus)
            if key in gpu.series
        ]
        if lines:
            yield Chart(title, lines, x_max, height=SHORT_HEIGHT + 15, unit=unit)


def _map_windows(windows: Sequence[Window], value: Callable[[Window], float | None]) -> list[Point]:
    return [((window.from_s + window.until_s) / 2, value(window)) for window in windows]


def _get_percentile_points(windows: Sequence[Window], name: str, key: str) -> list[Point]:
    """Skips windows without samples. A miss gives None, which interrupts the line."""
    sampled = [window for window in windows if name in window.metrics]
    return _map_windows(sampled, lambda window: getattr(window.metrics[name], key))


def _get_miss_times(windows: Sequence[Window], name: str, key: str) -> list[float]:
    missed = _map_windows(windows, lambda window: _is_miss(window.metrics.get(name), key))
    return [x for x, is_miss in missed if is_miss]


def _is_miss(summary: PercentileSummary | None, key: str) -> bool:
    return summary is not None and summary.missed > 0 and getattr(summary, key) is None


def _get_level_points(levels: Sequence[CapacityLevel], name: str, key: str) -> list[Point]:
    """For a level that ran twice, uses the later run, which is the confirmation."""
    latest = {level.streams: level.metrics.get(name, PercentileSummary()) for level in levels}
    return [(streams, getattr(latest[streams], key)) for streams in sorted(latest)]


def _iter_bands(windows: Sequence[Window]) -> Iterator[tuple[str, float, float]]:
    for state, group in groupby(windows, lambda window: window.state):
        state_windows = list(group)
        if state != "measured":
            yield state, state_windows[0].from_s, state_windows[-1].until_s
