"""The events of one stream. Times are seconds on the monotonic clock."""

from typing import Any, ClassVar, Literal

import msgspec

from harness.core.transport import ClosedBy


class Message(msgspec.Struct, frozen=True, tag=True, tag_field="is", gc=False):
    """A request, response or annotation, for rules and traces. It has no audio and no secret."""

    is_routine: ClassVar[bool] = False  # a frequent message, which a report may omit


class Event(msgspec.Struct, frozen=True, tag=True, tag_field="event", gc=False):
    at: float


class Opened(Event, frozen=True):
    method: str

    def __str__(self) -> str:
        return f"opened {self.method}"


class Sent(Event, frozen=True):
    due: float
    message: Any


class Received(Event, frozen=True):
    message: Any


class DecodeFailed(Event, frozen=True, tag="Unreadable"):
    """A response that does not match the schema."""

    reason: str

    def __str__(self) -> str:
        return f"undecodable response: {self.reason}"


class AnnotationAdded(Event, frozen=True, tag="Noted"):
    """Out-of-band information, such as the position of speech in the audio."""

    message: Any


class WaitFinished(Event, frozen=True, tag="Waited"):
    """A `Wait` step that began at `since` was satisfied or timed out."""

    since: float
    reason: str
    satisfied: bool

    def __str__(self) -> str:
        suffix = "" if self.satisfied else " (timed out)"
        return f"waited {self.at - self.since:.2f} s for {self.reason}{suffix}"


class SchedulerDelay(Event, frozen=True, tag="Late"):
    """The harness ran `seconds` behind its schedule."""

    is_routine: ClassVar[bool] = True
    seconds: float

    def __str__(self) -> str:
        return f"harness scheduler delay of {self.seconds * 1000:.0f} ms"


class HalfClosed(Event, frozen=True):
    def __str__(self) -> str:
        return "half-closed"


class Closed(Event, frozen=True):
    code: str
    details: str
    by: ClosedBy

    @property
    def ok(self) -> bool:
        return self.by == "server" and self.code == "OK"

    def __str__(self) -> str:
        if self.by == "harness":
            return f"aborted by the harness: {self.details}"
        return f"closed with {self.code}" + (f" ({self.details})" if self.details else "")


class ConcurrencyMeasured(Event, frozen=True):
    """Follows Closed in a conformance run. Shows whether a stream limit explains a rejection."""

    # Upper bound on the other calls that occupied a slot when this one was admitted or rejected.
    occupied_count: int
    served_count: int  # lower bound on the calls that the server has served concurrently

    def __str__(self) -> str:
        calls = "call" if self.occupied_count == 1 else "calls"
        return f"at most {self.occupied_count} other {calls} occupied a slot"


class PeerStreamStatus(Message, frozen=True, tag="Neighbour"):
    """Another stream of the same scenario."""

    name: str
    # open: it runs concurrently. left: it has just closed. earlier: it closed before this one
    # opened.
    phase: Literal["open", "left", "earlier"]
    about: dict[str, Any]  # the peer's `CallSpec.summary`
    copies: int = 1  # after it closes, only the copies that the server admitted
    code: str = ""
    by: ClosedBy | None = None

    def __str__(self) -> str:
        return f"stream '{self.name}' {f'closed with {self.code}' if self.by else 'is open'}"


class ShutdownStarted(Message, frozen=True, tag="ShutdownBegan"):
    """The harness sent SIGTERM to the server process."""

    def __str__(self) -> str:
        return "server shutdown requested"


AnyEvent = (
    Opened
    | Sent
    | Received
    | DecodeFailed
    | AnnotationAdded
    | WaitFinished
    | SchedulerDelay
    | HalfClosed
    | Closed
    | ConcurrencyMeasured
)
