"""The positions of trace events on a timeline."""

import pytest

from harness.core.evaluation import RuleResult, Violation
from harness.core.events import AnnotationAdded, Closed, Opened, Received, Sent
from harness.core.settings import EvaluationSettings
from harness.core.trace import TraceHeader, write_trace
from harness.mllp import messages as mllp
from harness.protocol.registry import load_protocol
from harness.reports.html.timeline import MAX_LABELS, build_timelines
from harness.translate.messages import Audio, Control, HedgeCallLog, Partial, Sentence
from harness.translate.translator_mock.control_api import TierCall

EPOCH = 1_800_000_000_000


def make_audio_events(at, from_ms, seconds, timestamp_mode="next"):
    return [
        Sent(at + n + 1, 0, Audio(from_ms + n * 1000, from_ms + (n + 1) * 1000, timestamp_mode))
        for n in range(seconds)
    ]


def get_marks(lane, *events, protocol="translate"):
    all_marks = load_protocol(protocol).iter_timeline_marks([Opened(100, "m"), *events], True)
    return [mark for mark in all_marks if mark.lane == lane]


@pytest.mark.parametrize(
    ("start_ms", "end_ms", "span"),
    [
        (500, 1500, (100.5, 101.5)),
        (0, 2000, (100, 102)),  # up to a gap in the PTS,
        (30_000, 31_000, (103, 104)),  # and from it
        (31_000, 34_000, (104, 107)),  # past what was sent
        (-3000, 1000, (97, 101)),
        (1500, 500, (100.5, 101.5)),
    ],
)
def test_a_span_lies_under_the_audio_that_it_names(start_ms, end_ms, span):
    sent = [*make_audio_events(100, EPOCH, 2), *make_audio_events(103, EPOCH + 30_000, 2)]
    sentence = Received(106, Sentence("x", EPOCH + start_ms, EPOCH + end_ms))
    (mark,) = get_marks("responses", *sent, sentence)
    assert (mark.at, mark.span) == (106, pytest.approx(span))
    assert [item.span for item in get_marks("audio", *sent)] == [(100, 102), (103, 105)]


def test_a_stream_without_pts_has_no_spans():
    (mark,) = get_marks(
        "responses", *make_audio_events(100, 0, 2, "zero"), Received(103, Sentence("x", 0, 0))
    )
    assert mark.span is None


@pytest.mark.parametrize("started_at", [111, None])  # a trace of the first release has None
def test_tier_calls_are_drawn_when_they_happened(started_at):
    calls = (TierCall("primary", 0), TierCall("secondary", 0.5, end_reason="answered", ended_at=1))
    call_log = AnnotationAdded(
        120 if started_at else 113, HedgeCallLog(calls, 2, delay_s=0.5, started_at=started_at)
    )
    marks = get_marks("tier calls", Sent(102, 102, Control(flush=True)), call_log)
    assert [(m.span, m.faint) for m in marks] == [((111, 113), True), ((111.5, 112), False)]


def test_mllp():
    events = [
        AnnotationAdded(100, mllp.SpeechAnnotation(250, 750, "hello")),
        Sent(101, 101, mllp.Audio(32_000, 1000)),
        Received(101.1, mllp.Text(ongoing="hel")),
        Received(101.2, mllp.Text(final="hello", eos=True)),
    ]
    assert get_marks("speech", *events, protocol="mllp")[0].span == (100.25, 100.75)
    assert [m.label for m in get_marks("responses", *events, protocol="mllp")] == ["'hello' eos"]
    assert len(get_marks("previews", *events, protocol="mllp")) == 1


@pytest.fixture
def build_timeline(tmp_path):
    def build(events, at_s, **header):
        trace_header = TraceHeader(
            protocol="translate", scenario="s", stream="m", settings=EvaluationSettings(), **header
        )
        write_trace(tmp_path / "t.jsonl", trace_header, events)
        violations = [Violation(expected="", observed="", at_s=at_s, trace="t.jsonl")]
        rule = RuleResult(
            id="r", group="g", level="must", outcome="fail", statement="", violations=violations
        )
        return build_timelines("translate", [rule], tmp_path).get("r")

    return build


def get_response_marks(timeline):
    return [item for row in timeline.lanes["responses"] for item in row]


def test_the_violating_response_is_marked_and_an_oversized_span_is_clipped(build_timeline):
    valid, invalid = (
        Received(102.5, Sentence("a", 0, 1000)),
        Received(104, Sentence("b", 0, 1 << 62)),
    )
    events = [
        Opened(100, "m"),
        *make_audio_events(100, 0, 2),
        valid,
        invalid,
        Closed(105, "OK", "", "server"),
    ]
    timeline = build_timeline(events, 4.0)
    first, second = get_response_marks(timeline)
    assert (first.is_violation, first.is_clipped_right) == (False, False)
    assert (second.is_violation, second.is_clipped_right, second.bar[1]) == (True, True, 100)
    assert second.point == timeline.violation_position


def test_labels_are_limited_to_those_nearest_the_violation(build_timeline):
    flood = [
        Received(100 + n / 100, Sentence("a", 0, 0) if n % 10 == 0 else Partial("a"))
        for n in range(30_000)
    ]
    timeline = build_timeline([Opened(100, "m"), *flood], 200.0)
    assert len(get_response_marks(timeline)) == MAX_LABELS
    assert sum(item.is_violation for item in get_response_marks(timeline)) == 1
    assert timeline.omitted_count > 0
    assert len(timeline.previews) <= 1001


def test_an_incomplete_trace_is_timed_from_its_streams_opening(build_timeline):
    events = [*make_audio_events(150, 50_000, 3), Received(154, Sentence("a", 50_000, 52_000))]
    assert get_response_marks(build_timeline(events, 54.0, is_complete=False, opened_at=100))[
        0
    ].is_violation
    assert build_timeline(events, 80.0, is_complete=False, opened_at=100) is None
