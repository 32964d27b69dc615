"""A synthesised load result and a browser, for the report benchmark and the report tests."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from harness.audio.manifest import AudioInfo
from harness.core.evaluation import MAX_EXAMPLES, RuleResult, Violation
from harness.core.events import AnnotationAdded, Closed, Event, Opened, Received, Sent
from harness.core.settings import EvaluationSettings, Thresholds
from harness.core.trace import TraceHeader, describe_event, write_trace
from harness.load.telemetry import MAX_POINTS
from harness.protocol.registry import load_protocol
from harness.results.common import TargetInfo, get_timestamp, get_versions
from harness.results.load import (
    GeneratorStats,
    Gpu,
    GpuSummary,
    LoadResult,
    Rate,
    SloResult,
    StreamCounts,
    Telemetry,
    Window,
)
from harness.results.profile import Profile
from harness.results.statistics import PercentileSummary
from harness.translate.load import COMMIT, METRICS, RATES
from harness.translate.messages import Audio, Control, Partial, Sentence, Utterance

if TYPE_CHECKING:
    from playwright.sync_api import Browser

SECONDS, STREAMS, GPUS, WINDOWS = 3600, 2000, 8, 120
TRACE = "traces/synthesised.jsonl"
GPU_RANGES = {
    "utilisation_pct": 90,
    "sm_active_pct": 60,
    "throttled_pct": 5,
    "memory_mib": 70_000,
    "power_w": 600,
}


def synthesise_result(directory: Path, violated_rule_count: int | None = None) -> LoadResult:
    """Also writes the trace of its violations. By default every rule is violated."""
    random_generator = Random(1)
    events = list(_generate_events())
    header = TraceHeader(
        protocol="translate", scenario="steady", stream="s1", settings=EvaluationSettings()
    )
    write_trace(directory / TRACE, header, events)

    def make_percentiles() -> PercentileSummary:
        p50 = random_generator.uniform(600, 700)
        return PercentileSummary(
            12_000, p50, p50 * random_generator.uniform(1.6, 1.9), p50 * 2.6, p50 * 4
        )

    violation = Violation(
        expected="a synthesised expectation",
        observed="a synthesised observation",
        scenario="steady",
        stream="s1",
        session_id="synthesised",
        at_s=44.3,
        events=[describe_event(event) for event in events[:7]],
        trace=TRACE,
        rerun="python -m benchmarks.report_size",
    )
    rules = [
        RuleResult(
            id=rule.id,
            group=rule.get_group(),
            level=rule.level,
            statement=rule.get_statement(),
            outcome="pass",
            evidence=100_000,
        )
        for rule in load_protocol("translate").rules
    ]
    for rule in rules[:violated_rule_count]:
        rule.outcome, rule.violation_count = "fail", 5000
        rule.violations = [copy.copy(violation) for _ in range(MAX_EXAMPLES)]
    window_s = SECONDS / WINDOWS
    slo = SloResult(
        slo=f"{COMMIT}.p95<=1500", metric=COMMIT, percentile=95, limit=1500, outcome="pass"
    )
    slo.observed, slo.samples = 1140, 12_000
    return LoadResult(
        command="load",
        verdict="fail",
        summary="fail, SYNTHESISED metrics that no server produced",
        protocol="translate",
        target=TargetInfo(name="synthesised", simulated=True),
        started_at=get_timestamp(),
        seconds=SECONDS,
        versions=get_versions(),
        bounds=Thresholds(),
        rules=rules,
        profile=Profile(name="steady", streams=STREAMS, duration_s=SECONDS),
        audio=AudioInfo(
            digest="", synthetic=True, files=1, seconds=300, speech_seconds=200, located_by=[]
        ),
        audio_seconds=SECONDS * STREAMS,
        audio_reuse=SECONDS * STREAMS / 300,
        streams=StreamCounts(60_000, 59_880, 120),
        primary_metric=COMMIT,
        metrics={name: make_percentiles() for name in METRICS},
        rates={name: Rate(0.01, 1000, 100_000) for name in RATES},
        counts={"statuses": {"OK": 59_880, "UNAVAILABLE": 120}},
        slos=[slo],
        generator=GeneratorStats(workers=8, send_lateness_ms=PercentileSummary(1000, 1, 2, 3, 9)),
        windows=[
            Window(
                from_s=index * window_s,
                until_s=(index + 1) * window_s,
                state="measured" if index > 3 else "warm-up",
                open_streams=STREAMS * min((index + 0.5) / 4, 1),
                streams=StreamCounts(500, 499, random_generator.randrange(3)),
                metrics={name: make_percentiles() for name in METRICS},
                rates=dict.fromkeys(RATES, 0.01),
            )
            for index in range(WINDOWS)
        ],
        by_stream_age={"0-10 s": {COMMIT: make_percentiles()}},
        by_backend={f"backend-{n}": {COMMIT: make_percentiles()} for n in range(GPUS)},
        telemetry=Telemetry(
            gpus=[_make_gpu(n, random_generator) for n in range(GPUS)], streams_per_gpu=250
        ),
    )


def _generate_events() -> Iterator[Event]:
    yield Opened(0, "/TranslateStream")
    for ms in range(0, 60_000, 100):
        at = (ms + 100) / 1000
        if ms % 4000 == 0:
            yield AnnotationAdded(at, Utterance(ms, ms + 3000, "A sentence of an ordinary length."))
        yield Sent(at, at, Audio(ms, ms + 100))
        yield Received(at, Partial("A sentence"))
        if ms % 4000 == 3300:
            yield Sent(at, at, Control(flush=True))
        if ms % 4000 == 3900:
            yield Received(at, Sentence("Ein gewöhnlicher Satz.", ms - 3900, ms - 900, "primary"))
    yield Closed(60.1, "OK", "", "server")


def _make_gpu(number: int, random_generator: Random) -> Gpu:
    at_s = [SECONDS * index / MAX_POINTS for index in range(MAX_POINTS)]
    return Gpu(
        name=f"gpu {number}",
        model="synthesised",
        board=str(number),
        source="synthesised",
        summary=GpuSummary(utilisation_pct=80, memory_max_mib=70_000, power_w=540),
        at_s=at_s,
        series={
            key: [
                round(max_value * (1 - number / 25 - random_generator.random() / 20), 1)
                for _ in at_s
            ]
            for key, max_value in GPU_RANGES.items()
        },
    )


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    """Playwright's defaults already disable background networking and the sandbox."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
