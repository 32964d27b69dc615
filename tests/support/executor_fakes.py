"""A fake stream state and a fake call for executor tests."""

from harness.core.executor import Codec
from harness.core.settings import EvaluationSettings
from harness.core.state import StreamState


class EventRecorder(StreamState):
    is_rejected_for_capacity = False

    def __init__(self):
        super().__init__(EvaluationSettings())
        self.events = []

    def observe(self, event):
        self.events.append(event)

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]


class FakeCall(Codec):
    """Implements both `Call` and `Codec`."""

    backlog_bytes = 0
    cancelled = False

    def __init__(self):
        self.sent = []

    def send(self, message):
        self.sent.append(message)

    def half_close(self):
        self.sent.append("half-close")

    def cancel(self):
        self.cancelled = True

    def encode(self, message, attachment):
        return message, bytes(attachment or b"")

    def decode(self, payload):
        return payload
