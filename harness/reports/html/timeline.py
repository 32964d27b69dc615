"""Lays out the time range of a trace around a violation. Positions are percentages of the width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args
from unicodedata import east_asian_width

from harness.core.evaluation import RuleResult, Violation
from harness.core.trace import read_events, read_header
from harness.protocol.base import Protocol
from harness.protocol.registry import load_protocol
from harness.protocol.timeline import Lane, Mark
from harness.reports.html.charts import compute_time_ticks
from harness.support.errors import UsageError

MAX_TIMELINES = 60
MAX_TOTAL_TRACE_BYTES = 32 << 20  # read for one report
MAX_LABELS = 40  # in one timeline: those nearest the violation
MAX_WINDOW_S, TRAILING_S = 24, 4
CHARACTER_WIDTH, MAX_LABEL_WIDTH = 0.8, 70
TOLERANCE_S = 0.001


@dataclass
class PositionedMark:
    mark: Mark
    point: float | None
    bar: tuple[float, float] | None
    label: tuple[float, float]
    is_clipped_left: bool
    is_clipped_right: bool
    is_violation: bool

    @property
    def extent(self) -> tuple[float, float]:
        positions = [*(self.bar or ()), *self.label, *(() if self.point is None else [self.point])]
        return min(positions), max(positions)


@dataclass
class Timeline:
    violation: Violation
    lanes: dict[Lane, list[list[PositionedMark]]]  # rows of marks that do not overlap
    previews: list[float]  # positions of the unlabelled marks
    ticks: list[tuple[float, str]]
    violation_position: float
    is_complete: bool
    omitted_count: int


def build_timelines(
    protocol_name: str, rules: Sequence[RuleResult], trace_root: Path
) -> dict[str, Timeline]:
    """Returns, by rule id, the timeline of its first violation that has a usable trace."""
    timelines: dict[str, Timeline] = {}
    protocol = load_protocol(protocol_name)
    remaining_bytes = MAX_TOTAL_TRACE_BYTES
    for rule in rules[:MAX_TIMELINES]:
        for violation in rule.violations:
            path = trace_root / violation.trace
            if path.is_file() and (size := path.stat().st_size) <= remaining_bytes:
                remaining_bytes -= size
                if timeline := _build_timeline(protocol, violation, path):
                    timelines[rule.id] = timeline
                    break
    return timelines


def _build_timeline(protocol: Protocol, violation: Violation, path: Path) -> Timeline | None:
    try:
        header, events = read_header(path), read_events(path, protocol.messages)
    except UsageError:
        return None
    if violation.at_s is None or not events or events[0].at == events[-1].at:
        return None
    first, last = events[0].at, events[-1].at
    origin = first if header.opened_at is None else header.opened_at
    at = origin + violation.at_s
    if not (header.is_complete or first - TOLERANCE_S <= at <= last + TOLERANCE_S):
        return None
    end = max(at, min(last, max(at + TRAILING_S, first + MAX_WINDOW_S)))
    start = max(first, end - MAX_WINDOW_S)
    window = _Window(start, end + (end - start) * 0.02, at)

    marks = [
        mark
        for mark in protocol.iter_timeline_marks(events, header.is_complete)
        if window.contains(mark)
    ]
    labelled = sorted((mark for mark in marks if mark.label), key=window.get_distance)
    shown = [window.to_positioned_mark(mark) for mark in labelled[:MAX_LABELS]]
    lanes = {lane: _pack_rows(p for p in shown if p.mark.lane == lane) for lane in get_args(Lane)}
    ticks = compute_time_ticks(window.start - origin, window.end - origin, 10)
    return Timeline(
        violation=violation,
        lanes={lane: rows for lane, rows in lanes.items() if rows},
        previews=sorted({round(window.get_position(m.at or 0), 1) for m in marks if not m.label}),
        ticks=[(window.get_position(origin + seconds), text) for seconds, text in ticks],
        violation_position=window.get_position(at),
        is_complete=header.is_complete,
        omitted_count=len(labelled[MAX_LABELS:]),
    )


@dataclass
class _Window:
    start: float
    end: float
    violation_at: float

    def get_position(self, at: float) -> float:
        return round(min(max((at - self.start) / (self.end - self.start), 0), 1) * 100, 2)

    def contains(self, mark: Mark) -> bool:
        low, high = _get_time_range(mark)
        return low <= self.end and high >= self.start

    def get_distance(self, mark: Mark) -> float:
        low, high = _get_time_range(mark)
        return max(low - self.violation_at, self.violation_at - high, 0)

    def to_positioned_mark(self, mark: Mark) -> PositionedMark:
        point = None if mark.at is None else self.get_position(mark.at)
        bar = mark.span and (self.get_position(mark.span[0]), self.get_position(mark.span[1]))
        cell_count = sum(
            2 if east_asian_width(character) in "WF" else 1 for character in mark.label[:200]
        )
        width = min((cell_count + 2) * CHARACTER_WIDTH, MAX_LABEL_WIDTH)
        left = min(bar[0] if bar else point or 0, 100 - width)
        low, high = mark.span or (self.start, self.end)
        return PositionedMark(
            mark,
            point,
            bar,
            label=(round(left, 2), round(max(left + width, bar[1] if bar else 0), 2)),
            is_clipped_left=low < self.start - 0.1,
            is_clipped_right=high > self.end,
            is_violation=math.isclose(
                mark.at or math.inf, self.violation_at, rel_tol=0, abs_tol=6e-4
            ),
        )


def _get_time_range(mark: Mark) -> tuple[float, float]:
    """A response is located by its arrival time, not by the span of its PTS."""
    if mark.at is not None:
        return mark.at, mark.at
    assert mark.span is not None
    return mark.span


def _pack_rows(marks: Iterable[PositionedMark]) -> list[list[PositionedMark]]:
    rows: list[list[PositionedMark]] = []
    for positioned in sorted(marks, key=lambda positioned: _get_time_range(positioned.mark)):
        left = positioned.extent[0]
        row = next((row for row in rows if row[-1].extent[1] <= left), None)
        if row is None:
            rows.append(row := [])
        row.append(positioned)
    return rows
