"""Trace files: JSON lines with a header, then one event per line."""

import bisect
import errno
import re
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Literal

import msgspec

from harness.core.evaluation import Violation
from harness.core.events import (
    AnnotationAdded,
    AnyEvent,
    Event,
    Message,
    PeerStreamStatus,
    Received,
    Sent,
    ShutdownStarted,
)
from harness.core.rules import StreamViolation
from harness.core.settings import EvaluationSettings
from harness.support.atomic_files import is_absent_or_empty, report_write_failure, write_artifact
from harness.support.errors import UsageError
from harness.support.redaction import redact_json_lines

MAX_TRACE_BYTES = 8 << 20
EVENTS_BEFORE, EVENTS_AFTER = 5, 2
_ENCODER = msgspec.json.Encoder()
_MESSAGE_LABELS = {Sent: "sent", Received: "received", AnnotationAdded: "annotation:"}


class TraceHeader(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    protocol: str
    scenario: str
    stream: str
    settings: EvaluationSettings = msgspec.field(name="terms")
    is_complete: bool = msgspec.field(default=True, name="whole")  # False if events are missing
    opened_at: float | None = None  # set if the Opened event may be missing


class TraceBuffer:
    """Collects a stream's events, up to MAX_TRACE_BYTES."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.is_complete = True
        self._size = 0

    def __call__(self, event: Event) -> None:
        self._size += len(_ENCODER.encode(event))
        if self._size <= MAX_TRACE_BYTES:
            self.events.append(event)
        else:
            self.is_complete = False


def encode_trace(header: TraceHeader, events: Iterable[Event]) -> bytes:
    return _ENCODER.encode_lines([header, *events])


def write_trace(path: Path, header: TraceHeader, events: Iterable[Event]) -> None:
    write_encoded_trace(path, encode_trace(header, events))


def write_encoded_trace(path: Path, lines: bytes) -> None:
    """Reports a write failure without raising it, so that the stream's violations are kept."""
    try:
        if not is_absent_or_empty(path):
            read_header(path)
    except UsageError:
        report_write_failure(path, OSError(errno.EEXIST, "the existing file is not a trace"))
    else:
        write_artifact(path, redact_json_lines(lines))


def read_header(path: Path) -> TraceHeader:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return msgspec.json.decode(file.readline(MAX_TRACE_BYTES), type=TraceHeader)
    except (OSError, UnicodeError, msgspec.MsgspecError) as error:
        raise UsageError(f"{path} is not a trace: {error}") from error


def read_events(path: Path, messages: Iterable[type[Message]]) -> list[Event]:
    """`messages` are the request, response and annotation types of the trace's protocol."""
    union = reduce(or_, messages, PeerStreamStatus | ShutdownStarted)
    message_decoder = msgspec.json.Decoder(union)
    try:
        if path.stat().st_size > 2 * MAX_TRACE_BYTES:
            raise UsageError(f"{path} exceeds the trace size limit of {MAX_TRACE_BYTES >> 20} MB.")
        lines = path.read_text(encoding="utf-8-sig").partition("\n")[2]
        return [
            msgspec.structs.replace(
                event, message=message_decoder.decode(_ENCODER.encode(event.message))
            )
            if isinstance(event, Sent | Received | AnnotationAdded)
            else event
            for event in msgspec.json.Decoder(AnyEvent).decode_lines(lines)
        ]
    except (OSError, UnicodeError, msgspec.MsgspecError) as error:
        raise UsageError(f"{path} is corrupt: {error}") from error


def describe_event(event: Event) -> str:
    if isinstance(event, Sent | Received | AnnotationAdded):
        return f"{_MESSAGE_LABELS[type(event)]} {event.message}"
    return str(event)


def build_violation(
    violation: StreamViolation, events: Sequence[Event], opened_at: float
) -> Violation:
    """Adds the surrounding events. Of consecutive routine events, the last of each type is kept."""
    retained_events: dict[object, Event] = {}
    segment = 0
    for event in events:
        message = getattr(event, "message", event)
        if getattr(message, "is_routine", False):
            key = segment, type(message), event.at > violation.at
            retained_events.pop(key, None)
            retained_events[key] = event
        else:
            segment += 1
            retained_events[segment] = event
    ordered_events = sorted(retained_events.values(), key=lambda event: event.at)
    violation_index = bisect.bisect_right(ordered_events, violation.at, key=lambda event: event.at)
    return Violation(
        expected=violation.expected,
        observed=violation.observed,
        at_s=round(violation.at - opened_at, 3),
        events=[
            f"{event.at - opened_at:7.3f} s  {describe_event(event)}"
            for event in ordered_events[
                max(0, violation_index - EVENTS_BEFORE) : violation_index + EVENTS_AFTER
            ]
        ],
    )


def get_load_trace_path(stream: str) -> str:
    return f"traces/load/{re.sub(r'[^0-9a-z-]', '_', stream)[:80]}.jsonl"
