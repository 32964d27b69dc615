"""Runs scenarios concurrently within the target's capacity, and retries invalid attempts."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from harness.conformance.concurrency import INITIAL_CONCURRENCY, ConcurrencyLimiter, Lease
from harness.conformance.executor import ScenarioExecutor
from harness.conformance.latency_monitor import (
    LatencyMonitor,
    create_latency_probe,
    estimate_duration_ms,
    is_time_bound,
)
from harness.conformance.manifest import CompletedStream, RunManifest, ScenarioRecord
from harness.conformance.scenario import REFUSAL_PROBE, SERVER_PROCESS, Scenario, has_limit_copies
from harness.core.rules import Level
from harness.results.common import SkipCause
from harness.support.errors import SetupError

logger = logging.getLogger(__name__)

MAX_DELAY_RETRIES = 3
MAX_REFUSAL_RETRIES = 5
REFUSAL_BACKOFF_S = 0.3
PROBE_CALL_COUNT = 8
PROBE_MARGIN_S = 0.05
MAX_PROBE_COUNT = 3


class ScenarioScheduler:
    """`jobs` is the limit on concurrent streams, or its upper bound if `is_adaptive`."""

    def __init__(
        self,
        executor: ScenarioExecutor,
        manifest: RunManifest,
        jobs: int,
        on_finished: Callable[[ScenarioRecord], None] = lambda record: None,
        *,
        is_adaptive: bool = False,
    ) -> None:
        self._executor = executor
        self._manifest = manifest
        self.limiter = ConcurrencyLimiter(jobs)
        self._on_finished = on_finished
        self._observed_limits: list[int] = []  # in chronological order
        self._connection_error = ""
        self._jobs = jobs
        self._is_probing = False
        self._probe_count = 0
        self._is_adaptive = is_adaptive
        self._monitor: LatencyMonitor | None = None
        self._isolated: list[tuple[Scenario, ScenarioRecord]] = []
        self._discarded: list[tuple[CompletedStream, ScenarioRecord]] = []

    async def run_scenarios(self, scenarios: Sequence[tuple[Scenario, ScenarioRecord]]) -> None:
        shared = [(scenario, record) for scenario, record in scenarios if not scenario.alone]
        if self._jobs > 1:  # the longest start first, so that none of them runs alone at the end
            shared.sort(key=lambda pair: -_estimate_duration_ms(pair[0]))
        self._isolated += ((scenario, record) for scenario, record in scenarios if scenario.alone)
        try:
            if self._is_adaptive and len(shared) > 1:
                await self._run_adaptively(shared)
            else:
                await self._run_concurrently(shared)
            for scenario, record in sorted(
                self._isolated, key=lambda pair: SERVER_PROCESS in pair[0].needs
            ):
                await self.run_scenario(scenario, record)
        finally:
            self._restore_unreproduced_violations()
            self.report_problems()

    async def _run_adaptively(self, scenarios: Sequence[tuple[Scenario, ScenarioRecord]]) -> None:
        self.limiter.set_adaptive_limit(INITIAL_CONCURRENCY, reserved_count=0)
        self._monitor = LatencyMonitor(self.limiter, create_latency_probe(self._executor))
        max_stream_count = max(count_concurrent_streams(scenario) for scenario, _ in scenarios)
        async with self._monitor.run(max_stream_count):
            await self._run_concurrently(scenarios)
        self._monitor = None

    async def _run_concurrently(self, scenarios: Sequence[tuple[Scenario, ScenarioRecord]]) -> None:
        tasks = [asyncio.create_task(self.run_scenario(*pair)) for pair in scenarios]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def run_scenario(self, scenario: Scenario, record: ScenarioRecord) -> None:
        loop = asyncio.get_running_loop()
        refusal_count = delay_count = 0
        while True:
            async with self.limiter.acquire(count_concurrent_streams(scenario)) as lease:
                if SERVER_PROCESS in scenario.needs:
                    await self._executor.session.restart_if_stopped()
                if self._connection_error:
                    record.reason = "the target had stopped responding"
                    break
                was_limit_known = self.limiter.is_lowered
                logger.debug("Scenario %s started", scenario.name)
                start_time = loop.time()
                streams = await self._executor.run_scenario(scenario, record)
                record.seconds = round(loop.time() - start_time, 2)
            was_refused = any(stream.is_rejected_for_capacity for stream in streams)
            if await self._discard_if_backlogged(streams, record, start_time, lease):
                if not lease.was_shared:
                    # Only the probe and an earlier backlog remain to be excluded.
                    record.reruns.append(record.reason)
                    self._isolated.append((scenario, record))
                    return
            elif was_refused and not has_limit_copies(scenario.streams):
                record.reason = "the target refused a stream"
                await self._handle_refusal(streams, was_limit_known)
                if (refusal_count := refusal_count + 1) > MAX_REFUSAL_RETRIES:
                    break
                await asyncio.sleep(REFUSAL_BACKOFF_S * refusal_count)
            elif rule_ids := _find_invalidated_rules(scenario, streams):
                record.reason = f"the harness ran too late to evaluate {', '.join(rule_ids)}"
                if (delay_count := delay_count + 1) > MAX_DELAY_RETRIES:
                    record.state = "played"
                    break
            else:
                record.state, record.reason = "played", ""
                break
            logger.debug("Scenario %s is retried: %s", scenario.name, record.reason)
            record.reruns.append(record.reason)
        logger.debug(
            "Scenario %s ended after %g s: %s", scenario.name, record.seconds, record.reason or "ok"
        )
        self._on_finished(record)

    async def _discard_if_backlogged(
        self,
        streams: Sequence[CompletedStream],
        record: ScenarioRecord,
        start_time: float,
        lease: Lease,
    ) -> bool:
        """Discards the streams that exceeded a time bound while the latency was inflated."""
        late_streams = [
            stream
            for stream in streams
            if any(is_time_bound(violation, stream) for violation in stream.evaluation.examples)
        ]
        if self._monitor is None or not late_streams:
            return False
        end_time = asyncio.get_running_loop().time()
        reason = await self._monitor.attribute_to_backlog(start_time, end_time, lease)
        if reason is None:
            return False
        record.reason = reason
        for stream in late_streams:
            self._executor.completed_streams.remove(stream)
            record.traces.remove(stream.trace)
            self._discarded.append((stream, record))
        return True

    def _restore_unreproduced_violations(self) -> None:
        """A backlog excuses only time-bound violations, even on a stream that had both kinds."""
        completed_streams = self._executor.completed_streams
        rules = self._executor.session.protocol.rules
        failing_rules = {rule.id for rule in rules if rule.level == "must" or self._manifest.strict}
        for stream, record in self._discarded:
            reported_rules = {
                rule_id for other in completed_streams for rule_id in other.evaluation.violations
            }
            if any(
                not (violation.is_suspected or is_time_bound(violation, stream))
                and violation.rule in failing_rules - reported_rules
                for violation in stream.evaluation.examples
            ):
                completed_streams.append(stream)
                record.traces.append(stream.trace)

    async def _handle_refusal(
        self, streams: Sequence[CompletedStream], was_limit_known: bool
    ) -> None:
        """Lowers the concurrency, unless the refusals prove not to come from a stream limit."""
        open_count = self._executor.open_count_at_rejection
        self._executor.open_count_at_rejection = None
        await self._lower_concurrency(open_count, was_limit_known)
        if self._connection_error:
            return
        covering_rules = [
            rule
            for rule in self._executor.admission_rules
            if any(rule.id in stream.evaluation.counts for stream in streams)
        ]
        for rule in covering_rules:
            # A retry hides the refusal from the rules that --only names.
            if self._manifest.skipped_rules.get(rule.id) is SkipCause.ONLY:
                del self._manifest.skipped_rules[rule.id]
        enabled_rules = [
            rule for rule in covering_rules if rule.id not in self._manifest.skipped_rules
        ]
        # The status of a must-rule does not state a limit, so its first refusal is always tested.
        is_ambiguous = not self._probe_count and any(r.level == "must" for r in enabled_rules)
        is_below_served = (
            open_count is not None and open_count < self._executor.history.served_count
        )
        if enabled_rules and (is_ambiguous or is_below_served):
            await self._probe_admission(enabled_rules[0].probe_stream)
        if self._has_spurious_refusal(level="must"):
            self.limiter.max_streams, self.limiter.is_lowered = self._jobs, False
            self._observed_limits.clear()

    async def _probe_admission(self, stream: Mapping[str, Any]) -> None:
        """Runs calls one at a time on the idle server, where no stream limit can refuse them."""
        if self._is_probing or self._probe_count >= MAX_PROBE_COUNT or self._has_spurious_refusal():
            return
        self._is_probing = True
        self._probe_count += 1
        try:
            async with self.limiter.acquire_exclusive():
                if not self._has_spurious_refusal():
                    await self._run_probe_calls(stream)
        finally:
            self._is_probing = False

    async def _run_probe_calls(self, stream: Mapping[str, Any]) -> None:
        executor, start_time = self._executor, time.monotonic()
        name = f"{REFUSAL_PROBE}-{self._probe_count}"
        description = "Sequential calls distinguish a stream limit from spurious failures."
        record = ScenarioRecord(name=name, about=description)
        self._manifest.scenarios.append(record)
        for index in range(1, PROBE_CALL_COUNT + 1):
            await asyncio.sleep(executor.history.slot_free_at + PROBE_MARGIN_S - time.monotonic())
            fields = {**stream, "name": f"call-{index}"}
            spec = msgspec.convert(fields, executor.session.protocol.stream_spec)
            await executor.run_scenario(Scenario(name, description, (spec,), Path()), record)
            if self._has_spurious_refusal():
                break
        executor.open_count_at_rejection = None
        record.state, record.seconds = "played", round(time.monotonic() - start_time, 2)

    def _has_spurious_refusal(self, level: Level | None = None) -> bool:
        return any(
            rule.id in stream.evaluation.violations
            for rule in self._executor.admission_rules
            if level in (None, rule.level) and rule.id not in self._manifest.skipped_rules
            for stream in self._executor.completed_streams
        )

    async def _lower_concurrency(self, open_count: int | None, was_limit_known: bool) -> None:
        if open_count is not None and (limit := max(open_count, 1)) < self.limiter.max_streams:
            self.limiter.max_streams, self.limiter.is_lowered = limit, True
            if not was_limit_known:  # all refusals before the first reduction measure one limit
                self._observed_limits.clear()
            self._observed_limits.append(limit)
        try:
            await self._executor.session.probe()
        except SetupError as error:
            self._connection_error = str(error)

    def report_problems(self) -> None:
        if self._connection_error:
            self._manifest.problems.append(
                f"The target stopped responding during the run. {self._connection_error}"
            )
        elif self._observed_limits:
            initial, final = self._observed_limits[0], self._observed_limits[-1]
            note = f"The target refused streams with {initial} open, so concurrency was limited."
            if final < initial:
                note += f" Its limit then fell to {final}: it may be leaking stream slots."
            self._manifest.notes.append(note)
        if names := sorted({record.name for _, record in self._discarded}):
            self._manifest.notes.append(
                "The target's latency rose with concurrency, so the scenarios that exceeded a time "
                f"bound were rerun at a lower one: {', '.join(names)}. To evaluate the target at "
                "a fixed concurrency, give --jobs."
            )


def count_concurrent_streams(scenario: Scenario) -> int:
    """Streams that form a single chain through `after` count as the largest of them."""
    copies_by_root: dict[str, int] = {}
    roots: dict[str, str] = {}
    for spec in scenario.streams:
        is_only_successor = spec.after is not None and not any(
            other.after == spec.after for other in scenario.streams if other is not spec
        )
        root = roots[spec.name] = (
            roots[spec.after] if spec.after and is_only_successor else spec.name
        )
        copies_by_root[root] = max(
            copies_by_root.get(root, 0), 1 if spec.copies == "limit" else spec.copies
        )
    return sum(copies_by_root.values())


def _estimate_duration_ms(scenario: Scenario) -> int:
    end_times_ms: dict[str | None, int] = {None: 0}
    for spec in scenario.streams:
        duration_ms = estimate_duration_ms(spec, scenario.path.parent)
        end_times_ms[spec.name] = end_times_ms[spec.after] + spec.start_ms + duration_ms
    return max(end_times_ms.values())


def _find_invalidated_rules(scenario: Scenario, streams: Sequence[CompletedStream]) -> list[str]:
    rule_ids = {rule for stream in streams for rule in stream.evaluation.invalidated_rules}
    return sorted(rule_ids.intersection(scenario.exercises))
