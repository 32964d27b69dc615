"""A progress bar on a terminal, or a periodic log line if the output is not a terminal."""

import time
from typing import Self

import rich.progress
from rich.console import Console

from harness.reports.terminal import print_line
from harness.results.common import TargetInfo, format_count
from harness.results.load import LoadStatus
from harness.support.redaction import escape_control_characters, redact_untrusted

LOG_INTERVAL_S = 5


class Progress:
    def __init__(self, console: Console, heading: str, unit: str) -> None:
        """`unit` is a plural noun, such as "scenarios"."""
        self._console = console
        self._heading = heading
        self._unit = unit
        self._completed = self._total = 0
        self._last_log_time = 0.0
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )

    def __enter__(self) -> Self:
        print_line(self._console, self._heading)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def begin(self, total: int, target: TargetInfo | None = None) -> None:
        engine_name = redact_untrusted(target.engine) if target else ""
        engine = f" on the {engine_name} engine" if engine_name else ""
        unit = self._unit.removesuffix("s") if total == 1 else self._unit
        print_line(self._console, f"{total} {unit}{engine}")
        self._total, self._last_log_time = total, time.monotonic()
        self._task = self._bar.add_task("", total=total)
        if self._console.is_interactive:
            self._bar.start()

    def advance(self, description: str, steps: int = 1) -> None:
        self._completed += steps
        self._bar.update(
            self._task,
            completed=self._completed,
            description=escape_control_characters(description),
        )
        is_log_due = time.monotonic() - self._last_log_time >= LOG_INTERVAL_S
        if is_log_due and not self._console.is_interactive:
            self._last_log_time = time.monotonic()
            print_line(self._console, f"{self._completed}/{self._total} {description}")


class LoadProgress(Progress):
    def __init__(self, console: Console, heading: str) -> None:
        super().__init__(console, heading, "seconds")
        self._stage_number: int | None = None

    def update(self, status: LoadStatus) -> None:
        if self._stage_number != status.stage_number:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._stage_number, self._completed = status.stage_number, 0
            self._unit = f"seconds of up to {format_count(status.profile.streams, 'stream')}"
            self.begin(round(status.profile.duration_s), status.target)
        if steps := min(int(status.elapsed_s), self._total) - self._completed:
            streams = status.streams
            open_count = streams.started - streams.completed - streams.failed - streams.cancelled
            description = f"{format_count(open_count, 'stream')} open, {streams.failed} failed"
            self.advance(description, steps)
