"""One timer queue for all calls of a process, and the tasks that run while it is idle."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

import gevent

if TYPE_CHECKING:
    from harness.transports.http2.connection import Stream

TICK_S = 0.001
# Calls that are due within one slot run together, so the heap has one entry per slot.
SLOTS_PER_S = 2000
# A wake-up costs as much as several sends. Calls that start on this grid, with chunk durations that
# are multiples of it, are due together: the loop wakes less often, and no send is delayed.
START_GRID_S = 0.004
# A later wake-up counts as a pause of the loop, not as timer resolution.
MIN_PAUSE_S = 0.005
# For this long in each hub iteration, sends have priority over reads. With no limit, an overloaded
# loop would send on time and read seconds late, and the delay would be attributed to the server.
SEND_PRIORITY_S = 0.02

# Idle tasks delay a response's timestamp by at most this much, plus the duration of one task.
TIME_SLICE_S = 0.0005
# Idle tasks are batched, since they run faster while their code is in the CPU caches.
# the ratio is of the time to the first task's deadline
BATCH_DELAY_S, BATCH_DELAY_RATIO = 0.04, 0.4


def round_to_start_grid(now: float) -> float:
    """Rounds `now` down to the start grid, whose points lie just before the end of a slot."""
    margin = 0.02 / SLOTS_PER_S
    return now - (now + margin) % START_GRID_S


class Pacer:
    def __init__(self) -> None:
        self.loop = gevent.get_hub().loop
        self.idle_tasks = IdleTaskQueue(self)
        self.wake_at = inf
        self.paused_s = 0.0
        self.on_pause: Callable[[float, float], None] = lambda now, seconds: None
        self._longest_pause_s = 0.0
        self._last_woke_at = -inf
        self._timer: Any = None
        self._send_priority_until = inf
        self._iteration_watcher = self.loop.check(ref=False)
        self._iteration_watcher.start(self._on_iteration)
        # An entry is stale if `stream.slot` is no longer the list that contains it.
        self._slots: dict[int, list[Stream]] = {}
        self._slot_indices: list[int] = []  # a heap of the keys of `_slots`

    def take_longest_pause_s(self) -> float:
        """Returns and resets the longest pause since the last call."""
        longest_s, self._longest_pause_s = self._longest_pause_s, 0.0
        return longest_s

    def schedule(self, stream: Stream, due: float) -> None:
        """Schedules `stream.listener.advance` at `due`, replacing any earlier schedule."""
        self._add_to_slot(stream, due)
        if due < self.wake_at:
            self._set_timer()

    def run_due_sends(self) -> None:
        """Runs due sends. Call it from I/O callbacks, all of which gevent runs before any timer."""
        if self.wake_at <= monotonic() < self._send_priority_until:
            self.run()

    def run(self) -> None:
        """Advances each listener that is due, once."""
        self._last_woke_at = woke_at = monotonic()
        try:
            if (delay_s := woke_at - self.wake_at) > MIN_PAUSE_S:
                self._record_pause(woke_at, delay_s)
            while self._slot_indices and self._slot_indices[0] <= woke_at * SLOTS_PER_S:
                self._run_slot(self._slots.pop(heappop(self._slot_indices)))
            self.idle_tasks.run_overdue(woke_at)
        finally:
            self._set_timer()

    def _on_iteration(self) -> None:
        self._send_priority_until = monotonic() + SEND_PRIORITY_S

    def _run_slot(self, slot: list[Stream]) -> None:
        for stream in slot:
            if stream.slot is slot:
                now = monotonic()
                try:
                    due = stream.listener.advance(now)
                    if due is None:
                        stream.cancel()
                    elif stream.slot is slot:  # false if `advance` closed the call
                        # A listener that is always due still waits for the next tick.
                        self._add_to_slot(stream, due if due > now else now)
                except Exception as error:
                    stream.fail(error)

    def _add_to_slot(self, stream: Stream, due: float) -> None:
        if due == inf:
            stream.slot = None
            return
        index = int(due * SLOTS_PER_S) + 1
        if (slot := self._slots.get(index)) is None:
            slot = self._slots[index] = []
            heappush(self._slot_indices, index)
        slot.append(stream)
        stream.slot = slot

    def _record_pause(self, now: float, seconds: float) -> None:
        self.paused_s += seconds
        self._longest_pause_s = max(self._longest_pause_s, seconds)
        try:
            self.on_pause(now, seconds)
        except Exception as error:  # otherwise the hub would stop the watcher that called `run`
            self.loop.handle_error(self, type(error), error, error.__traceback__)

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.close()
        self._timer, self.wake_at = None, inf
        if self._slot_indices:
            self.wake_at = max(self._slot_indices[0] / SLOTS_PER_S, self._last_woke_at + TICK_S)
            self._timer = self.loop.timer(max(self.wake_at - monotonic(), 0.0))
            self._timer.start(self.run, update=True)


class IdleTaskQueue:
    """Low-priority tasks, run in deadline order while the loop is idle.

    An overloaded loop is never idle. The pacer then runs overdue tasks when it wakes, which shows
    as send delay. The pacer may have nothing scheduled, so a wait for a task needs a timeout.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence_numbers = count()
        self._idle_watcher = pacer.loop.idle()
        self._batch_timer: Any = None

    def add(self, task: Callable[[], None], deadline: float) -> None:
        if not self._heap:
            wait_s = min(BATCH_DELAY_S, max(deadline - monotonic(), 0) * BATCH_DELAY_RATIO)
            self._batch_timer = self._pacer.loop.timer(wait_s)
            self._batch_timer.start(self._idle_watcher.start, self._on_idle)
        heappush(self._heap, (deadline, next(self._sequence_numbers), task))

    def run_overdue(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            self._run_next()

    def _on_idle(self) -> None:
        slice_end = min(monotonic() + TIME_SLICE_S, self._pacer.wake_at)
        while self._heap and monotonic() < slice_end:
            self._run_next()

    def _run_next(self) -> None:
        task = heappop(self._heap)[2]
        if not self._heap:
            self._batch_timer.close()
            self._idle_watcher.stop()
        try:
            task()
        except Exception as error:  # otherwise the hub would stop the watcher
            self._pacer.loop.handle_error(self, type(error), error, error.__traceback__)
