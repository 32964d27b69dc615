"""Concurrency adapts to the target's latency, and only a backlog excuses a missed time bound."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from harness.conformance import scheduler
from harness.conformance.concurrency import (
    MAX_CONCURRENCY,
    ConcurrencyController,
    LatencySample,
)
from harness.conformance.latency_monitor import PROBE_NAME
from harness.conformance.manifest import CompletedStream, ScenarioRecord
from harness.conformance.scenario import Scenario
from harness.core.evaluation import StreamEvaluation
from harness.core.rules import StreamViolation
from harness.translate.steps import TranslateSpec
from tests.support.cli import run_harness
from tests.support.server_fakes import get_loop_time, run_on_fake_clock
from tests.support.vendor import respond_with_placeholder, run_vendor_server

BOUND_S = 10
LATE = StreamViolation("flush.late", 0, "a sentence within 10 s (bounds.sentence_s)", "none")
WRONG_PTS = StreamViolation("pts.wrong", 0, "a span within 500 ms (bounds.edge_ms)", "another")


class FakeExecutor:
    """A stream sends its audio, and then waits for one worker, which takes `work_s` per stream."""

    def __init__(
        self, work_s=0.0, get_delay_s=lambda count: 0.1, has_wrong_pts=lambda count: False
    ):
        rules = [SimpleNamespace(id=v.rule, level="must") for v in (LATE, WRONG_PTS)]
        self.session = SimpleNamespace(protocol=SimpleNamespace(rules=rules))
        self.completed_streams, self.started_names, self.open_counts = [], [], []
        self._work_s, self._get_delay_s, self._has_wrong_pts = work_s, get_delay_s, has_wrong_pts
        self._open_count, self._worker_free_at = 0, 0.0

    async def run_call(self, audio_s, timeout_s=BOUND_S):
        self._open_count += 1
        self.open_counts.append(self._open_count)
        await asyncio.sleep(audio_s)
        now = get_loop_time()
        self._worker_free_at = max(self._worker_free_at, now) + self._work_s
        latency_s = self._worker_free_at - now + self._get_delay_s(self._open_count)
        await asyncio.sleep(min(latency_s, timeout_s))
        self._open_count -= 1
        return min(latency_s, timeout_s), latency_s < timeout_s

    async def run_scenario(self, scenario, record):
        self.started_names.append(scenario.name)
        violations = [WRONG_PTS] * self._has_wrong_pts(self._open_count)
        _, is_answered = await self.run_call(scenario.streams[0].steps[0].silence / 1000)
        violations += [LATE] * (not is_answered)
        evaluation = StreamEvaluation(
            violations={violation.rule: 1 for violation in violations}, examples=violations
        )
        record.traces.append(trace := f"{scenario.name}-{len(record.reruns)}")
        self.completed_streams.append(
            stream := CompletedStream(scenario.name, "main", trace, "", [], evaluation)
        )
        return [stream]


@pytest.fixture
def run_suite(monkeypatch):
    def create_probe(executor):
        return lambda timeout_scale: executor.run_call(1.8, BOUND_S * timeout_scale)

    monkeypatch.setattr(scheduler, "create_latency_probe", create_probe)

    def run(executor, *, jobs=1000, is_adaptive=True):
        """Runs 100 scenarios of 2 to 11 s, which have 650 s of audio."""
        pairs = []
        for index in range(100):
            spec = msgspec.convert(
                {"steps": [{"silence": 2000 + index % 10 * 1000}]}, TranslateSpec
            )
            name = f"scenario-{index}"
            pairs.append((Scenario(name, "", (spec,), Path()), ScenarioRecord(name=name)))
        manifest, finished = SimpleNamespace(notes=[], problems=[], strict=False), []

        async def run_scenarios():
            await scheduler.ScenarioScheduler(
                executor, manifest, jobs, finished.append, is_adaptive=is_adaptive
            ).run_scenarios(pairs)
            return get_loop_time()

        seconds = run_on_fake_clock(run_scenarios())
        streams = executor.completed_streams
        assert len(finished) == len(pairs)
        assert all(record.is_finished for record in finished)
        assert {s.trace for s in streams} == {t for record in finished for t in record.traces}
        return SimpleNamespace(
            seconds=seconds,
            violated_rules={rule for stream in streams for rule in stream.evaluation.violations},
            rerun_count=sum(len(record.reruns) for record in finished),
            notes=manifest.notes,
        )

    return run


def test_flat_latency_raises_the_concurrency_and_long_scenarios_start_first(run_suite):
    result = run_suite(executor := FakeExecutor())
    assert result.seconds < 30
    assert max(executor.open_counts) == MAX_CONCURRENCY + 1  # with the probe
    assert executor.started_names[:2] == ["scenario-9", "scenario-19"]
    assert (result.violated_rules, result.rerun_count, result.notes) == (set(), 0, [])


@pytest.mark.parametrize("work_s", [0.3, 0.6, 1, 2, 3, 4.5, 8])
def test_single_slow_worker_is_not_failed(run_suite, work_s):
    assert run_suite(FakeExecutor(work_s)).violated_rules == set()


def test_rerun_after_a_backlog_is_noted(run_suite):
    result = run_suite(FakeExecutor(work_s=1))
    assert result.rerun_count
    assert "rerun at a lower one: scenario-" in result.notes[0]


def test_explicit_limit_is_fixed_and_excuses_nothing(run_suite):
    result = run_suite(executor := FakeExecutor(work_s=1), jobs=30, is_adaptive=False)
    assert max(executor.open_counts) == 30
    assert (result.violated_rules, result.rerun_count) == ({LATE.rule}, 0)


@pytest.mark.parametrize(
    "get_delay_s",
    [
        pytest.param(lambda count: 12, id="always-late"),
        pytest.param(lambda count: 0.1 if get_loop_time() < 8 else 12, id="late-after-a-while"),
        pytest.param(lambda count: 0.1 if get_loop_time() < 8 else 1000, id="hangs-after-a-while"),
        pytest.param(lambda count: 0.1 if count < 3 else 1000, id="hangs-beside-two-streams"),
    ],
)
def test_late_server_fails(run_suite, get_delay_s):
    assert run_suite(FakeExecutor(get_delay_s=get_delay_s)).violated_rules == {LATE.rule}


def test_backlog_does_not_excuse_another_fault_under_concurrency(run_suite):
    executor = FakeExecutor(work_s=1, has_wrong_pts=lambda count: count == 30)
    assert WRONG_PTS.rule in run_suite(executor).violated_rules


def test_missed_bound_at_flat_latency_is_not_a_backlog():
    controller = ConcurrencyController(baseline_s=0.5)
    controller.record_sample(LatencySample(0, 2, 0.7, True, 32))
    controller.record_sample(slow_sample := LatencySample(20, 26, 4.0, True, 32))
    assert controller.find_backlog(0, 15) is None
    assert controller.find_backlog(10, 25) == slow_sample


def test_limit_doubles_then_halves_once_per_backlog_then_grows_slowly():
    controller, limits = ConcurrencyController(baseline_s=0.2), []
    for latency_s in (0.2, 0.3, 0.2, 1.0, 3.0, 5.0, 0.2, 0.2):
        controller.record_sample(LatencySample(0, 0, latency_s, True, controller.limit))
        limits.append(controller.limit)
    assert limits == [8, 16, 32, 32, 16, 16, 20, 25]


def test_unused_limit_is_not_raised():
    controller = ConcurrencyController(baseline_s=0.2)
    controller.record_sample(LatencySample(0, 2, 0.2, True, 1))
    assert controller.limit == 4


def write_scenarios(directory, count):
    """Returns the options that select `count` scenarios of one flushed utterance."""
    steps = "[config, say: short-9, silence: 300, flush, wait: sentence, end]"
    names = [f"flushed-{index}" for index in range(count)]
    path = directory / "flushed.yaml"
    path.write_text("---\n".join(f"name: {n}\nstreams: [{{steps: {steps}}}]\n" for n in names))
    return f"--scenarios={path}", f"--only={','.join(names)}", "--skip=speech"


@pytest.mark.slow
def test_fast_server_receives_more_than_four_streams(tmp_path):
    open_calls, open_counts = set(), []

    async def handle(requests, context):
        open_calls.add(call := object())
        open_counts.append(len(open_calls))
        context.add_done_callback(lambda _: open_calls.discard(call))
        async for response in respond_with_placeholder(requests, context):
            yield response

    with run_vendor_server(handle) as address:
        run = run_harness("check", address, *write_scenarios(tmp_path, 24), out=tmp_path / "run")
    assert run.code == 0, run.text
    assert max(open_counts) > 8
    assert PROBE_NAME not in run.scenarios


@pytest.mark.slow
def test_server_with_one_slow_worker_passes_after_a_rerun(tmp_path):
    worker = asyncio.Lock()

    async def handle(requests, context):
        async for response in respond_with_placeholder(requests, context):
            async with worker:
                await asyncio.sleep(1.5)
            yield response

    target = tmp_path / "target.toml"
    options = write_scenarios(tmp_path, 4)
    with run_vendor_server(handle) as address:
        target.write_text(f'address = "{address}"\n[bounds]\nsentence_s = 4\n')
        run = run_harness("check", target, *options, out=tmp_path / "adaptive")
    assert run.code == 0, run.text
    assert re.search(r"rerun at a lower one: flushed-\d", " ".join(run.result["notes"]))
    assert run_harness("replay", run.out, out=tmp_path / "replayed").result == run.result


def test_the_limit_recovers_after_a_transient_stall():
    controller = ConcurrencyController(baseline_s=0.1)
    controller.exclude_concurrency(3)
    limits = []
    for index in range(50):
        limits.append(controller.limit)
        controller.record_sample(LatencySample(index, index + 1, 0.1, True, controller.limit))
    assert limits[:4] == [1] * 4
    assert limits[-1] == MAX_CONCURRENCY
