"""Runs generated streams and keeps the smallest counterexample for each violated rule."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass

from harness.conformance.concurrency import ConcurrencyLimiter
from harness.conformance.manifest import GENERATED_SUITE
from harness.conformance.minimiser import CaseStore, CounterexampleMinimiser, wait_for_tasks
from harness.conformance.scenario import Scenario
from harness.conformance.scheduler import ScenarioScheduler, count_concurrent_streams
from harness.conformance.suite import (
    DEFAULT_JOBS,
    CheckOptions,
    ConformanceRun,
    find_missing_prerequisite,
    reserve_stream_capacity,
)
from harness.protocol.generation import use_temporary_caches
from harness.results.common import CheckResult, format_count
from harness.support.errors import UsageError
from harness.targets.session import TargetSession

SIMULATED_JOBS = 32
MAX_SEND_DURATION_S = 15  # the time reserved for a stream to send its requests


@dataclass(kw_only=True)
class SearchBudget:
    seed: int
    seconds: float  # from when the target is connected
    rerun: str  # the `explore` command, with its seed


class ExploreRunner:
    """If `run` is cancelled, it returns a partial result."""

    def __init__(self, session: TargetSession, options: CheckOptions, budget: SearchBudget) -> None:
        self._run = ConformanceRun(session, options, suite=GENERATED_SUITE, rerun="")
        if (space := session.protocol.get_stream_space()) is None:
            raise UsageError(f"`explore` does not support --protocol {session.protocol.name}.")
        self._session = session
        self._options = options
        self._space = space
        self._budget = budget
        self._store = CaseStore(
            space,
            self._run.scenario_executor,
            self._run.manifest,
            self._run.rules,
            options.output_directory,
        )

    async def run(self) -> CheckResult:
        with use_temporary_caches():
            result = await self._run.execute(self._search_and_minimise)
        for violation in (violation for rule in result.rules for violation in rule.violations):
            violation.rerun = self._budget.rerun
        self._store.save_counterexamples(result, self._options.rerun)
        return result

    async def _search_and_minimise(self) -> None:
        default_jobs = SIMULATED_JOBS if self._session.info.simulated else DEFAULT_JOBS
        jobs = min(self._options.jobs or default_jobs, reserve_stream_capacity())
        scheduler = ScenarioScheduler(self._run.scenario_executor, self._run.manifest, jobs)
        deadline = self._run.connected_at + self._budget.seconds
        try:
            await self._search(scheduler, jobs, deadline)
            await CounterexampleMinimiser(self._store, scheduler, deadline).run()
        finally:
            scheduler.report_problems()

    async def _search(self, scheduler: ScenarioScheduler, jobs: int, deadline: float) -> None:
        thresholds = self._session.thresholds
        # Time is reserved for a stream that hangs to time out, and for shrinking.
        reserved_s = min(self._budget.seconds / 2, 2 * thresholds.close_s + MAX_SEND_DURATION_S)
        scenarios, failure_found = self._generate_scenarios(), asyncio.Event()
        # Cases queue here and not in the scheduler, so that the deadline is checked at their start.
        admission = ConcurrencyLimiter(jobs)

        async def run_worker(index: int) -> None:
            while (
                index < scheduler.limiter.max_streams and time.monotonic() < deadline - reserved_s
            ):
                scenario = next(scenarios)
                duration_s = self._space.get_duration_s(scenario.source) + thresholds.prompt_s
                admission.max_streams = scheduler.limiter.max_streams
                async with admission.acquire(count_concurrent_streams(scenario)):
                    now = time.monotonic()
                    if now + max(duration_s, reserved_s) >= deadline:
                        return
                    case = self._store.add_case(scenario)
                    await self._store.run_case(scheduler, case)
                if any(map(self._store.is_failing_rule, case.violated_rules)):
                    failure_found.set()
                    for worker in workers:
                        worker.cancel()
                if failure_found.is_set() or not case.record.is_finished:
                    return

        workers = [asyncio.create_task(run_worker(index)) for index in range(jobs)]
        try:
            await wait_for_tasks(workers, deadline - time.monotonic())
        finally:
            self._summarise_search(has_failure=failure_found.is_set())

    def _generate_scenarios(self) -> Iterator[Scenario]:
        seed = self._budget.seed
        for number, source in enumerate(self._space.generate_inputs(seed), 1):
            scenario = self._store.create_scenario(source, f"seed-{seed}-{number}")
            if not find_missing_prerequisite(self._session, scenario):
                yield scenario

    def _summarise_search(self, *, has_failure: bool) -> None:
        store, manifest = self._store, self._run.manifest
        unfinished_cases = [case for case in store.cases.values() if not case.record.is_finished]
        if has_failure:
            for case in unfinished_cases:
                if not case.violated_rules:
                    store.discard_case(case)
        else:
            duration = f"--duration (now {self._budget.seconds:g} s)"
            if unfinished_cases:
                reason = unfinished_cases[0].record.reason or f"time ran out; raise {duration}"
                streams = format_count(len(unfinished_cases), "stream")
                manifest.problems.append(f"{streams} did not finish: {reason}.")
            exercised_rules = store.find_exercised_rules()
            missing_rules = ", ".join(
                rule_id
                for rule_id in self._space.essential
                if rule_id in store.rule_levels and rule_id not in exercised_rules
            )
            if missing_rules or not exercised_rules:
                manifest.problems.append(
                    f"No generated stream exercised {missing_rules or 'a rule'}. Raise {duration}."
                )
        streams = format_count(len(store.cases), "stream")
        manifest.notes.append(f"--seed {self._budget.seed} generated {streams}.")
