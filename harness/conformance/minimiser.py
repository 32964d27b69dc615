"""Keeps the smallest generated counterexample for each violated rule, and saves it as a file."""

import asyncio
import contextlib
import itertools
import os
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.conformance.cases import build_scenario
from harness.conformance.executor import ScenarioExecutor
from harness.conformance.manifest import RunManifest, ScenarioRecord
from harness.conformance.scenario import Scenario
from harness.conformance.scheduler import ScenarioScheduler
from harness.conformance.shrinker import Shrinker
from harness.core.rules import AnyRule
from harness.protocol.input_model import InputSpace
from harness.results.common import CheckResult
from harness.results.output_directory import FOUND_DIRECTORY
from harness.support.atomic_files import write_artifact

MAX_SLOWDOWN_FACTOR = 1.25  # a candidate times out at this multiple of the original's duration
MAX_NAME_LENGTH = 72  # leaves room for a suffix


@dataclass
class CaseRun:
    scenario: Scenario
    record: ScenarioRecord
    violated_rules: frozenset[str] = frozenset()  # a subset of `CaseStore.rule_levels`


class CaseStore:
    """Adds generated cases to a run, and removes the discarded ones with their traces."""

    def __init__(
        self,
        space: InputSpace[Any],
        executor: ScenarioExecutor,
        manifest: RunManifest,
        rules: Iterable[AnyRule],
        output_directory: Path,
    ) -> None:
        self.space = space
        self.manifest = manifest
        self.cases: dict[str, CaseRun] = {}
        # The rules for which the search looks for a counterexample.
        self.rule_levels = {
            rule.id: rule.level
            for rule in rules
            if manifest.includes_level(rule.level) and not manifest.is_known_failure(rule.id)
        }
        self._executor = executor
        self._found_directory = output_directory / FOUND_DIRECTORY
        self._output_directory = output_directory

    def add_case(self, scenario: Scenario) -> CaseRun:
        case = CaseRun(scenario, ScenarioRecord(name=scenario.name, about=scenario.about))
        self.cases[scenario.name] = case
        self.manifest.scenarios.append(case.record)
        return case

    async def run_case(self, scheduler: ScenarioScheduler, case: CaseRun) -> None:
        try:
            await scheduler.run_scenario(case.scenario, case.record)
        finally:
            case.violated_rules = self._find_violated_rules(case.scenario.name)

    def add_failures(self, scenarios: Sequence[tuple[Scenario, ScenarioRecord]]) -> None:
        """Adds the generated `scenarios` that have failed, unless a written one shows the cause."""
        self.rule_levels = {k: v for k, v in self.rule_levels.items() if self.is_failing_rule(k)}
        runs = [CaseRun(s, record, self._find_violated_rules(s.name)) for s, record in scenarios]
        explained_rules = {
            rule_id for run in runs if run.scenario.source is None for rule_id in run.violated_rules
        }
        for run in runs:
            if run.violated_rules and explained_rules.isdisjoint(run.violated_rules):
                self.cases[run.scenario.name] = run
        # A candidate that violates any other rule is discarded.
        rule_ids = {rule_id for case in self.cases.values() for rule_id in case.violated_rules}
        self.rule_levels = {rule_id: self.rule_levels[rule_id] for rule_id in rule_ids}

    def _find_violated_rules(self, name: str) -> frozenset[str]:
        return frozenset(
            rule_id
            for stream in self._executor.completed_streams
            if stream.scenario == name
            for rule_id in stream.evaluation.violations
            if rule_id in self.rule_levels and not self.manifest.is_known_failure(rule_id, name)
        )

    def discard_case(self, case: CaseRun) -> None:
        name = case.scenario.name
        del self.cases[name]
        self.manifest.scenarios.remove(case.record)
        self._executor.completed_streams = [
            stream for stream in self._executor.completed_streams if stream.scenario != name
        ]
        for trace in case.record.traces:
            (self._output_directory / trace).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # the directory is not empty
                (self._output_directory / trace).parent.rmdir()

    def discard_if_redundant(self, case: CaseRun) -> None:
        """Keeps `case` if it is the only counterexample for some rule."""
        other_rules = (other.violated_rules for other in self.cases.values() if other is not case)
        if not case.violated_rules.difference(*other_rules):
            self.discard_case(case)

    def is_failing_rule(self, rule_id: str) -> bool:
        return self.rule_levels[rule_id] != "should" or self.manifest.strict

    def find_exercised_rules(self) -> set[str]:
        streams = (s for s in self._executor.completed_streams if s.scenario in self.cases)
        rule_ids = (rule_id for stream in streams for rule_id in stream.evaluation.evidence)
        return self.rule_levels.keys() & rule_ids

    def create_scenario(self, source: Any, name: str) -> Scenario:
        """Adds a suffix to `name` if the run has it, or its file exists: it may be edited."""
        used_names = {record.name for record in self.manifest.scenarios}
        suffixes = itertools.chain([""], (f"-v{number}" for number in itertools.count(2)))
        paths = (self._found_directory / f"{name}{suffix}.yaml" for suffix in suffixes)
        path = next(p for p in paths if not (p.stem in used_names or os.path.lexists(p)))
        return build_scenario(self.space, source, path.stem, path)

    def save_scenario(self, scenario: Scenario) -> bool:
        """Returns False for a case of a covering array, which needs no file."""
        if has_file := scenario.path.parent == self._found_directory:
            write_artifact(scenario.path, replace(scenario, needs=()).as_yaml().encode())
        return has_file

    def save_counterexamples(self, result: CheckResult, check_command: str) -> None:
        """Saves each case that a violation of `result` names, and sets the violation's `rerun`."""
        for violation in (violation for rule in result.rules for violation in rule.violations):
            case = self.cases.get(violation.scenario)
            if case and self.save_scenario(case.scenario):
                arguments = ["--scenarios", str(case.scenario.path), "--only", case.scenario.name]
                violation.rerun = check_command and f"{check_command} {shlex.join(arguments)}"


async def wait_for_tasks(tasks: Sequence[asyncio.Task[None]], timeout_s: float) -> None:
    """Cancels the tasks still running after `timeout_s`, and re-raises any task's exception."""
    try:
        await asyncio.wait(tasks, timeout=max(timeout_s, 0), return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        with contextlib.suppress(asyncio.CancelledError):
            task.result()


class CounterexampleMinimiser:
    def __init__(self, store: CaseStore, scheduler: ScenarioScheduler, deadline: float) -> None:
        self._store = store
        self._scheduler = scheduler
        self._space = store.space
        self._deadline = deadline
        self._candidate_numbers = itertools.count(1)

    async def run(self) -> None:
        """Starts with the most severe rule, and among those the one that most cases violate.

        One minimal case often covers several rules.
        """
        store = self._store
        case_counts = Counter(id_ for case in store.cases.values() for id_ in case.violated_rules)
        rule_ids = set(case_counts)
        while rule_ids:
            rule_id = min(
                rule_ids,
                key=lambda id_: (
                    not store.is_failing_rule(id_),
                    store.rule_levels[id_],
                    -case_counts[id_],
                    id_,
                ),
            )
            cases = [case for case in store.cases.values() if rule_id in case.violated_rules]
            rule_ids -= await self._shrink(rule_id, cases)

    async def _shrink(self, rule_id: str, cases: Sequence[CaseRun]) -> frozenset[str]:
        """Returns the rules that the smallest counterexample violates."""
        original = min(cases, key=self._get_duration_s)
        source = original.scenario.source
        # `record.seconds` is 0 if the stream was cancelled when another failed.
        duration_s = max(original.record.seconds, self._get_duration_s(original))
        timeout_s = duration_s * MAX_SLOWDOWN_FACTOR + 1
        failing_cases = [original]
        run_candidates = partial(self._run_candidates, rule_id, timeout_s, failing_cases)
        # A batch must not wait for the limiter, since that time counts against `timeout_s`.
        stream_count = len(original.scenario.streams)
        batch_size = max(int(self._scheduler.limiter.max_streams) // stream_count, 1)
        shrinker = Shrinker(source, run_candidates, self._space, batch_size)
        guesses = self._space.guess_causes(source, [case.scenario.source for case in cases])
        # `timeout_s` is reserved to rerun the smallest stream in isolation, as `check` will.
        available_s = self._deadline - time.monotonic() - timeout_s
        shrink_task = asyncio.create_task(
            shrinker.run(guess for guess in guesses if guess != source)
        )
        await wait_for_tasks([shrink_task], available_s)
        if available_s <= 0:
            remark = "No time was left to rerun it."
        elif not (await run_candidates([shrinker.smallest]))[0]:
            remark = "It is flaky: a rerun in isolation did not violate the rule."
        elif shrink_task.cancelled():
            remark = "Time ran out, so it may not be minimal."
        else:
            remark = ""
        smallest = next(
            case
            for case in (*failing_cases[1:], original)
            if case.scenario.source == shrinker.smallest
        )
        for case in failing_cases[1:]:
            if case is not smallest:
                self._store.discard_if_redundant(case)
        # Reports display a rule's first violations, so the smallest case goes first.
        manifest = self._store.manifest
        manifest.scenarios.remove(smallest.record)
        manifest.scenarios.insert(0, smallest.record)
        scenario = smallest.scenario
        location = scenario.path if self._store.save_scenario(scenario) else scenario.name
        rule_list = ", ".join(sorted(smallest.violated_rules))
        sentences = (f"{location} violates {rule_list}.", scenario.about, remark)
        manifest.notes.append(" ".join(filter(None, sentences)))
        return smallest.violated_rules

    async def _run_candidates(
        self,
        rule_id: str,
        timeout_s: float,
        failing_cases: list[CaseRun],
        sources: Sequence[Any],
    ) -> list[bool]:
        """Appends those that violate `rule_id` to `failing_cases`, after the original case."""
        original = failing_cases[0].scenario
        cases = []
        for source in sources:
            name = f"{original.name}-try-{next(self._candidate_numbers)}"
            if conditions := self._space.list_conditions(source):
                name = f"when-{'-and-'.join(conditions)}"[:MAX_NAME_LENGTH]
            cases.append(self._store.add_case(self._store.create_scenario(source, name)))
        try:
            tasks = [asyncio.create_task(self._store.run_case(self._scheduler, c)) for c in cases]
            await wait_for_tasks(tasks, min(timeout_s, self._deadline - time.monotonic()))
        finally:
            for case in cases:
                if rule_id in case.violated_rules:
                    failing_cases.append(case)
                else:
                    self._store.discard_if_redundant(case)
        return [rule_id in case.violated_rules for case in cases]

    def _get_duration_s(self, case: CaseRun) -> float:
        return self._space.get_duration_s(case.scenario.source)
