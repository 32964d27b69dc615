"""Runs the cases concurrently, each in a forked harness process. No case is retried."""

import asyncio
import multiprocessing
import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec

from harness.protocol.registry import PROTOCOLS, load_protocol
from harness.results.common import (
    SUCCESSFUL_OUTCOMES,
    CaseResult,
    SelftestResult,
    compute_verdict,
    format_verdict,
    get_timestamp,
    get_versions,
)
from harness.results.output_directory import (
    CASE_OUTPUT_FILE,
    CASES_DIRECTORY,
    RESULT_FILE,
    TRACES_DIRECTORY,
    claim_server_log,
    lock_scope,
    prepare_output_directory,
)
from harness.selftest.cases import (
    Case,
    RunResult,
    classify_case,
    find_rules_without_fault,
    get_violated_rule_ids,
)
from harness.support.atomic_files import write_atomically
from harness.support.config_files import read_yaml
from harness.support.errors import INTERRUPTED
from harness.support.subprocesses import ForkedProcess
from hibiki_assets import SCENARIOS

RUN_TIMEOUT_S = 420
START_TIMEOUT_S = 10
STOP_TIMEOUT_S = 15
POLL_INTERVAL_S = 0.05

# Importing the harness takes longer than most cases run, so each is forked after the imports.
_FORK_SERVER = multiprocessing.get_context("forkserver")

RUNS_PER_CORE = 8  # runs are mostly idle, since audio is sent in real time
MAX_CONCURRENT_RUNS = 32  # each is two processes

EntryPoint = Callable[[list[str]], int]  # from command-line arguments to an exit code


@dataclass(frozen=True)
class HarnessRun:
    arguments: Sequence[str]
    output_directory: Path
    seconds: float
    result: RunResult | None  # None if the harness wrote none

    @property
    def command(self) -> str:
        return shlex.join(["hibiki-harness", *self.arguments])

    @property
    def last_output_line(self) -> str:
        output = (self.output_directory / CASE_OUTPUT_FILE).read_text(errors="replace")
        return output.strip().rpartition("\n")[2]


async def run_harness(
    entry_point: EntryPoint,
    arguments: Sequence[str],
    output_directory: Path,
    start_semaphore: asyncio.Semaphore,
) -> HarnessRun:
    """`start_semaphore` limits concurrent start-ups, whose CPU use would delay running streams."""
    with lock_scope():  # the child process takes the lock for its run
        prepare_output_directory(output_directory)
        claim_server_log(output_directory, starts_server=True)  # marks the directory as a case
        write_atomically(output_directory / CASE_OUTPUT_FILE, b"")
    async with AsyncExitStack() as stack:
        async with start_semaphore:
            start_time = time.monotonic()
            process = ForkedProcess(
                _FORK_SERVER.Process(
                    target=_run_main, args=(entry_point, arguments, output_directory)
                )
            )
            stack.push_async_callback(process.stop, STOP_TIMEOUT_S)
            while process.returncode is None and time.monotonic() < start_time + START_TIMEOUT_S:
                if (output_directory / TRACES_DIRECTORY).exists():  # the schema has been read
                    break
                await asyncio.sleep(POLL_INTERVAL_S)
        await process.wait(RUN_TIMEOUT_S)
    path = output_directory / RESULT_FILE
    result = msgspec.json.decode(path.read_bytes(), type=RunResult) if path.exists() else None
    return HarnessRun(arguments, output_directory, round(time.monotonic() - start_time, 1), result)


def _run_main(entry_point: EntryPoint, arguments: Sequence[str], output_directory: Path) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # otherwise idle threads spin at server start-up
    with open(output_directory / CASE_OUTPUT_FILE, "wb") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    sys.exit(entry_point([*arguments, f"--out={output_directory}"]))


class SelftestRunner:
    """If `run` is cancelled, it returns a partial result."""

    def __init__(
        self,
        cases: Sequence[Case],
        output_directory: Path,
        *,
        entry_point: EntryPoint,
        preload_modules: Sequence[str] = (),
        is_complete: bool,
        jobs: int | None = None,
        on_case: Callable[[CaseResult], None] = lambda result: None,
    ) -> None:
        self._entry_point = entry_point
        _FORK_SERVER.set_forkserver_preload(
            [entry_point.__module__, *preload_modules, "harness.selftest.preload"]
        )
        self._cases = cases
        self._output_directory = output_directory
        self._is_complete = is_complete
        self._on_case = on_case
        self._protocols = {name: load_protocol(name) for name in PROTOCOLS}
        self._results: dict[str, CaseResult] = {}
        core_count = os.process_cpu_count() or 1
        jobs = jobs or min(RUNS_PER_CORE * core_count, MAX_CONCURRENT_RUNS)
        self._start_semaphore = asyncio.Semaphore(core_count)
        # A full suite, `load` and `explore` use CPU throughout. Their separate semaphore limits
        # their concurrency, and lets them start without waiting for the other cases.
        heavy_jobs = jobs // RUNS_PER_CORE
        self._light_semaphore = asyncio.Semaphore(jobs - heavy_jobs)
        self._heavy_semaphore = (
            asyncio.Semaphore(heavy_jobs) if heavy_jobs else self._light_semaphore
        )

    async def run(self) -> SelftestResult:
        started_at, start_time, problems = get_timestamp(), time.monotonic(), []
        try:
            async with asyncio.TaskGroup() as group:
                for server_group in self._group_cases():
                    group.create_task(self._run_group(server_group))
        except asyncio.CancelledError:
            problems.append(INTERRUPTED)
        results = [self._results[case.name] for case in self._cases if case.name in self._results]
        uncovered_rules = (
            self._find_uncovered_rules(results) if self._is_complete and not problems else []
        )
        if uncovered_rules:
            problems.append(f"No fault was caught by these rules: {', '.join(uncovered_rules)}.")
        failed = bool(uncovered_rules) or any(
            result.outcome not in SUCCESSFUL_OUTCOMES for result in results
        )
        verdict = compute_verdict(failed=failed, problems=problems)
        return SelftestResult(
            verdict=verdict,
            summary=self._format_summary(format_verdict(verdict), results),
            problems=problems,
            started_at=started_at,
            seconds=round(time.monotonic() - start_time, 1),
            versions=get_versions(),
            rules_without_fault=uncovered_rules,
            cases=results,
        )

    def _group_cases(self) -> list[list[Case]]:
        """Groups the cases that share a server. Groups that take minutes come first."""
        documents = (doc for path in SCENARIOS.glob("*/*.yaml") for doc in read_yaml(path))
        slow_names = {doc.data["name"] for doc in documents if doc.data.get("suite") == "full"}
        groups: dict[object, list[Case]] = {}
        for case in sorted(
            self._cases, key=lambda case: slow_names.isdisjoint(case.trigger.scenarios)
        ):
            key = (
                (case.protocol, case.server_group, case.trigger) if case.server_group else case.name
            )
            groups.setdefault(key, []).append(case)
        return list(groups.values())

    async def _run_group(self, server_group: Sequence[Case]) -> None:
        harness_run = await self._run_harness(server_group)
        results = [self._build_case_result(case, harness_run) for case in server_group]
        if len(server_group) > 1 and results[0].outcome not in SUCCESSFUL_OUTCOMES:
            isolated_results = [
                self._build_case_result(case, await self._run_harness([case]))
                for case in server_group
            ]
            # If every case passes in isolation, the failure of the group is reported.
            if any(result.outcome not in SUCCESSFUL_OUTCOMES for result in isolated_results):
                results = isolated_results
        for result in results:
            self._results[result.name] = result
            self._on_case(result)

    async def _run_harness(self, server_group: Sequence[Case]) -> HarnessRun:
        first_case, trigger = server_group[0], server_group[0].trigger
        arguments = [trigger.command, "bundled", f"--protocol={first_case.protocol}"]
        arguments += [f"--fault={case.name}" for case in server_group]
        arguments += [f"--only={name}" for name in trigger.scenarios]
        rules = self._protocols[first_case.protocol].rules
        if first_case.kind == "variant" and (
            rule_ids := [r.id for r in rules if r.level == "ours"]
        ):
            arguments.append(f"--skip={','.join(rule_ids)}")
        arguments += trigger.arguments
        name = (
            first_case.name
            if len(server_group) == 1
            else f"{first_case.protocol}+{first_case.server_group}"
        )
        is_light = trigger.command == "check" and trigger.scenarios
        async with self._light_semaphore if is_light else self._heavy_semaphore:
            return await run_harness(
                self._entry_point,
                arguments,
                self._output_directory / CASES_DIRECTORY / name,
                self._start_semaphore,
            )

    def _build_case_result(self, case: Case, harness_run: HarnessRun) -> CaseResult:
        result = harness_run.result
        outcome, reason = (
            classify_case(case, result) if result else ("no-verdict", harness_run.last_output_line)
        )
        return CaseResult(
            name=case.name,
            protocol=case.protocol,
            kind=case.kind,
            trips=case.trips,
            outcome=outcome,
            reason=reason,
            broken=get_violated_rule_ids(result) if result else [],
            seconds=harness_run.seconds,
            command=harness_run.command,
            directory=harness_run.output_directory.relative_to(self._output_directory).as_posix(),
        )

    def _find_uncovered_rules(self, results: Sequence[CaseResult]) -> list[str]:
        return [
            rule
            for name, protocol in self._protocols.items()
            for rule in find_rules_without_fault(
                protocol.rules,
                (r.trips for r in results if r.protocol == name and r.outcome == "caught"),
            )
        ]

    def _format_summary(self, verdict: str, results: Sequence[CaseResult]) -> str:
        outcomes = Counter(result.outcome for result in results)
        variant_count = sum(case.kind == "variant" for case in self._cases)
        return (
            f"{verdict}, {'all' if self._is_complete else 'selected'} cases; "
            f"{outcomes['caught']} of {len(self._cases) - variant_count} faults caught; "
            f"{outcomes['passed']} of {variant_count} variants passed"
        )
