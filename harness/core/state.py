"""The state of one stream, which its rules and metrics share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.core.events import Event
from harness.core.settings import EvaluationSettings

# For each event type: the subscribed methods, each with its observer's index.
Subscriptions = Mapping[type, Sequence[tuple[Callable[[Any, Any], None], int]]]


class StreamState(ABC):
    """Updates itself from a stream's events, and emits them and derived events to observers."""

    __slots__ = (
        "_handlers",
        "all_subscriptions",
        "now",
        "observers",
        "session_id",
        "settings",
        "subscriptions",
        "thresholds",
    )

    def __init__(self, settings: EvaluationSettings) -> None:
        self.settings = settings
        self.thresholds = settings.thresholds
        self.now = 0.0  # the time of the latest event
        self.session_id = ""  # identifies the stream in the server's log
        self._handlers: dict[type, list[Callable[[Any], object]]] = {}
        self.observers: Sequence[object] = ()
        self.subscriptions: Subscriptions = {}  # shared by streams with the same rules
        self.all_subscriptions: Subscriptions = {}

    @abstractmethod
    def observe(self, event: Event) -> None: ...

    @property
    @abstractmethod
    def is_rejected_for_capacity(self) -> bool:
        """Whether the server rejected the call at its capacity limit, which is allowed."""

    @property
    def was_served(self) -> bool:
        """Whether this was a valid stream that occupied a server slot until it ended."""
        return False

    def subscribe[E](self, event_type: type[E], handler: Callable[[E], object]) -> None:
        """Calls `handler` with each event of exactly `event_type`, before the observers."""
        self._handlers.setdefault(event_type, []).append(handler)

    def collect_events[E](self, event_type: type[E]) -> list[E]:
        """Returns a list to which each later event of `event_type` is appended."""
        events: list[E] = []
        self.subscribe(event_type, events.append)
        return events

    def clear_subscriptions(self) -> None:
        """Breaks the reference cycles between this state and its handlers and observers."""
        self._handlers.clear()
        self.observers = ()
        self.subscriptions = self.all_subscriptions = {}

    def enable_all_observers(self) -> None:
        """Dispatches later events to all observers, including those with `unusual_only`."""
        self.subscriptions = self.all_subscriptions

    def emit(self, event: object) -> None:
        for handler in self._handlers.get(type(event), ()):
            handler(event)
        observers = self.observers
        for method, index in self.subscriptions.get(type(event), ()):
            method(observers[index], event)
