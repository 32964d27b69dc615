"""Coordinates the workers of one load stage. It does no network I/O and never blocks."""

import logging
import math
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from harness.load.aggregator import LoadStageState
from harness.load.ipc import (
    CoordinatorMessage,
    ReassignUsers,
    SetStreamCount,
    StartStage,
    StopStage,
)
from harness.protocol.metrics import WorkerReport
from harness.results.load import LoadStatus

logger = logging.getLogger(__name__)

WORKER_TIMEOUT_S = 10.0  # a worker reports every second
LAST_REPORT_TIMEOUT_S = 5.0
STOP_DELAY_S = 2.0  # until the next report arrives and `StopStage` takes effect


class LoadCoordinator:
    """The stage begins at construction. The caller passes in messages while `is_running`."""

    def __init__(
        self,
        state: LoadStageState,
        send: Callable[[str, CoordinatorMessage], object],
        stage_number: int = 0,
        max_audio_s: float = math.inf,
    ) -> None:
        self.state = state
        self.problems: list[str] = []
        self.started_at = time.time()
        self.last_report_times: dict[str, float] = {}  # of the workers that have not finished
        self._send = send
        self._stage_number = stage_number
        self._max_audio_s = max_audio_s
        self._origin = time.monotonic()
        self._ranks: dict[str, list[int]] = {}  # of the workers that have not failed
        self._stop_deadline = math.inf
        self._web_ui_setting: SetStreamCount | None = None

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._origin

    @property
    def is_running(self) -> bool:
        return bool(self.last_report_times) and self.elapsed_s < self._stop_deadline

    def get_status(self) -> LoadStatus:
        return LoadStatus(
            stage_number=self._stage_number,
            target=self.state.setup.target,
            profile=self.state.profile,
            elapsed_s=self.elapsed_s,
            streams=self.state.aggregator.totals.streams,
        )

    def add_worker(self, worker: str) -> None:
        self._ranks.setdefault(worker, [len(self._ranks)])
        self.last_report_times.setdefault(worker, self.elapsed_s)

    def start(self, workers: Sequence[str]) -> None:
        profile, stage_number = self.state.profile, self._stage_number
        logger.debug(
            "Stage %d: streams=%d, workers=%d", stage_number, profile.streams, len(workers)
        )
        for rank, worker in enumerate(workers):
            self.add_worker(worker)
            self._send(worker, StartStage(stage_number, profile, rank, len(workers)))

    def stop(self, problem: str = "") -> None:
        if self._stop_deadline == math.inf:
            logger.debug("Stopping stage %d at %.1f s", self._stage_number, self.elapsed_s)
            self._stop_deadline = self.elapsed_s + LAST_REPORT_TIMEOUT_S
            self.problems += [problem] if problem else []
            for worker in self.last_report_times:
                self._send(worker, StopStage())

    def handle_report(self, worker: str, report: WorkerReport) -> None:
        if worker not in self.last_report_times or report.stage_number != self._stage_number:
            return
        self.state.add_report(worker, report)
        self.last_report_times[worker] = self.elapsed_s
        if report.done:
            logger.debug("Worker %s finished stage %d", worker, self._stage_number)
            del self.last_report_times[worker]
        elif self._estimate_committed_audio_s() > self._max_audio_s:
            self.stop("The run was stopped at --max-audio-hours.")
        if report.problem or self.state.collapsed_at_s is not None:
            self.stop()

    def set_stream_count(self, setting: SetStreamCount) -> None:
        state, self._web_ui_setting = self.state, setting
        state.notes.append(
            f"At {self.elapsed_s:.0f} s the web UI set the stream count to {setting.streams}."
        )
        peak_count = max(state.profile.streams, setting.streams)
        state.profile = state.profile.with_changes(name="steered", streams=peak_count)
        self._distribute_stream_count(setting)

    def handle_worker_failure(self, worker: str) -> None:
        logger.debug("Worker %s failed at %.1f s", worker, self.elapsed_s)
        active_workers, ranks = self.last_report_times, self._ranks.pop(worker)
        del active_workers[worker]
        self.state.record_worker_failure(worker, self.elapsed_s, is_replaced=bool(active_workers))
        if not self._ranks:
            self.problems.append("All workers exited or stopped reporting.")
        elif self._web_ui_setting is not None:
            self._distribute_stream_count(self._web_ui_setting)
        elif active_workers:
            for rank in ranks:
                replacement = min(active_workers, key=lambda other: len(self._ranks[other]))
                self._ranks[replacement].append(rank)
                self._send(replacement, ReassignUsers(rank))

    def _distribute_stream_count(self, setting: SetStreamCount) -> None:
        for rank, worker in enumerate(self.last_report_times):
            self._send(worker, replace(setting, rank=rank, workers=len(self.last_report_times)))

    def _estimate_committed_audio_s(self) -> float:
        aggregator = self.state.aggregator
        if self._web_ui_setting is None:
            return aggregator.audio_s  # the profile's total was checked before the stage began
        # `audio_s` is counted at evaluation, seconds after the send; `stream_s` has no such delay.
        sent_s = max(aggregator.audio_s, aggregator.usage.stream_s)
        return sent_s + self.state.profile.streams * STOP_DELAY_S
