"""Script steps: what a client does and when. A script is a lazy iterator of steps."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, repeat
from typing import Any

import msgspec

from harness.core.events import Message

MAX_PERIODIC_SEND_S = 2.0  # under load, a PeriodicSend's events may be deferred until it ends


class Step(msgspec.Struct, frozen=True):
    # Seconds after the call opens, not counting the time spent in waits. The schedule is
    # absolute, so that one late step does not delay the rest.
    due: float


class Send(Step, frozen=True, gc=False):
    message: Message
    attachment: Any = None  # audio or a secret: passed to the codec, never put in an event


class PeriodicSend(Step, frozen=True, gc=False):
    """`count` requests, `period_s` apart from `due` on. Their messages are created lazily."""

    count: int
    period_s: float
    pcm: memoryview  # split evenly among the requests

    def get_due_times(self, origin: float = 0) -> list[float]:
        return list(accumulate(repeat(self.period_s, self.count - 1), initial=origin + self.due))

    def iter_messages(self) -> Iterator[Message]:
        raise NotImplementedError

    def iter_attachments(self) -> Iterator[memoryview]:
        return map(self.pcm.__getitem__, split_evenly(len(self.pcm), self.count))


class Annotate(Step, frozen=True):
    message: Message


PrecomputableStep = Send | PeriodicSend | Annotate


class PrecomputedSteps(Step, frozen=True):
    """Steps that do not depend on any response, so they may be encoded in advance."""

    steps: Iterator[PrecomputableStep]
    idle_s: float = 0  # minimum gap between the last of `steps` and the next step


class Wait(Step, frozen=True):
    """Suspends the script until `until` returns true, the call closes or `timeout` expires."""

    reason: str
    until: Callable[[], bool]
    timeout: float


class RunCallback(Step, frozen=True):
    """Calls `action`, which must not block."""

    action: Callable[[], None]


class HalfClose(Step, frozen=True):
    pass


class Cancel(Step, frozen=True):
    pass


class Drop(Step, frozen=True):
    pass


Script = Iterator[Step]


def get_periodic_send_count(available_count: int, period_s: float) -> int:
    """The number of requests in one PeriodicSend: at most MAX_PERIODIC_SEND_S of them."""
    return min(available_count, max(int(MAX_PERIODIC_SEND_S / period_s), 1))


def expand_step(step: Step) -> Iterable[Step]:
    """Expands a PeriodicSend or PrecomputedSteps into single steps."""
    if isinstance(step, PeriodicSend):
        return map(
            Send, step.get_due_times(), step.iter_messages(), step.iter_attachments(), strict=False
        )
    return expand_script(step.steps) if isinstance(step, PrecomputedSteps) else (step,)


def expand_script(script: Script, keep_precomputed: bool = False) -> Script:
    return chain.from_iterable(
        (step,) if keep_precomputed and type(step) is PrecomputedSteps else expand_step(step)
        for step in script
    )


@lru_cache(256)
def split_evenly(size: int, count: int) -> tuple[slice, ...]:
    slice_size = size // count
    return tuple(slice(index * slice_size, (index + 1) * slice_size) for index in range(count))


class EncodedChunks(msgspec.Struct, gc=False):
    """Encoded requests. Each is `head`, then its slices of `pcm` and of `tails`."""

    head: bytes
    pcm: memoryview
    tails: bytes
    _pcm_slices: tuple[slice, ...]
    _tail_slices: tuple[slice, ...]

    @classmethod
    def from_parts(
        cls, count: int, head: bytes, pcm: memoryview, tails: bytes = b""
    ) -> EncodedChunks:
        return cls(head, pcm, tails, split_evenly(len(pcm), count), split_evenly(len(tails), count))

    def __len__(self) -> int:
        return len(self._pcm_slices)

    def __getitem__(self, index: int) -> bytes:
        pcm, tail = self.pcm[self._pcm_slices[index]], self.tails[self._tail_slices[index]]
        return b"".join((self.head, pcm, tail))
