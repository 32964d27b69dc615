"""Connects to a target, selects the scenarios that apply to it, and runs them."""

import asyncio
import resource
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import psutil

from harness.conformance.cases import find_unsupported_values, format_coverage, remove_values
from harness.conformance.executor import ScenarioExecutor
from harness.conformance.manifest import CHECK_UNFINISHED, RunManifest, ScenarioRecord
from harness.conformance.minimiser import CaseStore, CounterexampleMinimiser
from harness.conformance.result_builder import build_check_result
from harness.conformance.scenario import (
    CONTROL_SCENARIO,
    SCHEMA_SCENARIO,
    SERVER_PROCESS,
    Scenario,
    Suite,
    get_selector_names,
    has_limit_copies,
)
from harness.conformance.scheduler import ScenarioScheduler
from harness.core.executor import CallSpec, ScriptExecutor
from harness.core.trace import TraceBuffer
from harness.protocol.input_model import InputModel
from harness.protocol.rule_selection import Selection, get_added_rule_ids, matches_rule
from harness.results.common import CheckResult, SkipCause, get_timestamp, get_versions
from harness.results.output_directory import RUN_MANIFEST_FILE
from harness.results.rule_outcomes import KnownFailure
from harness.support.atomic_files import write_artifact
from harness.support.errors import INTERRUPTED, HarnessError, SetupError, describe_resource_error
from harness.support.redaction import redact_json_lines
from harness.targets.session import TargetSession

DEFAULT_JOBS = 4  # concurrent streams: few enough for a small GPU server
MAX_FILLED_STREAM_LIMIT = 256  # the highest stream limit that `copies: limit` fills
MAX_SHRINK_S = 90
QUICK_SUITE_NOTE = "The quick suite cannot find faults that take minutes to show. Use --suite full."

MIN_OPEN_FILES, DESIRED_OPEN_FILES = 40, 4096
RESERVED_OPEN_FILES = 10  # for traces, audio, imports, a relay and a connection probe
FILES_PER_STREAM = 2  # its socket, and an earlier stream's that grpcio has yet to close


@dataclass(kw_only=True)
class CheckOptions:
    output_directory: Path
    scenarios: Sequence[Scenario]
    selection: Selection = field(default_factory=Selection)
    suite: Suite = "quick"
    jobs: int | None = None
    strict: bool = False
    known_failures: tuple[KnownFailure, ...] = ()
    rerun: str = ""  # the shell-quoted `check` command for the target, without --only
    on_start: Callable[[int], None] = lambda scenario_count: None  # after the control stream
    on_scenario: Callable[[ScenarioRecord], None] = lambda record: None


class ConformanceRun:
    """The part that `check` and `explore` share: connection, set-up checks, manifest and result."""

    def __init__(
        self, session: TargetSession, options: CheckOptions, *, suite: str, rerun: str
    ) -> None:
        self._session = session
        self._manifest_path = options.output_directory / RUN_MANIFEST_FILE
        protocol, selection = session.protocol, options.selection
        scenario_names = get_selector_names(options.scenarios)
        selection.check_names(protocol.rules, scenario_names)
        self._schema_record = ScenarioRecord(
            name=SCHEMA_SCENARIO, about="The target's schema is read."
        )
        self._control_record = ScenarioRecord(
            name=CONTROL_SCENARIO, about="One valid stream verifies the connection and settings."
        )
        self.manifest = RunManifest(
            command=session.config.command,
            protocol=protocol.name,
            suite=suite,
            target=session.info,
            bounds=session.thresholds,
            started_at=get_timestamp(),
            versions=get_versions(),
            strict=options.strict,
            ours=session.target.ours,
            skipped_rules=selection.find_skipped_rules(protocol.rules, scenario_names),
            added_rules=get_added_rule_ids(protocol),
            require=tuple(selection.require),
            known_failures=options.known_failures,
            rerun=rerun,
            scenarios=[self._schema_record, self._control_record],
        )
        self.rules = [rule for rule in protocol.rules if rule.id not in self.manifest.skipped_rules]
        self.scenario_executor = ScenarioExecutor(session, self.rules, options.output_directory)
        self.connected_at = 0.0  # on the monotonic clock; set by `execute`

    async def execute(self, run_scenarios: Callable[[], Awaitable[None]]) -> CheckResult:
        """Calls `run_scenarios` after the control stream. If cancelled, the result is partial."""
        start_time = time.monotonic()
        try:
            reserve_stream_capacity()  # raises SetupError before a server is started
            with self.scenario_executor:
                async with self._session.connect():
                    self.connected_at = time.monotonic()
                    await self._run_setup_checks()
                    await run_scenarios()
        except HarnessError as error:
            if self._control_record.is_finished:
                self.manifest.problems.append(str(error))
            elif isinstance(error, SetupError):
                self.manifest.setup_problem = str(error)
            else:
                raise
        except OSError as error:
            if not (message := describe_resource_error(error)):
                raise
            self.manifest.problems.append(message)
        except asyncio.CancelledError:
            self.manifest.problems.append(INTERRUPTED)
        self.manifest.seconds = round(time.monotonic() - start_time, 2)
        self._write_manifest(self.manifest)
        return build_check_result(
            self._session.protocol, self.manifest, self.scenario_executor.completed_streams
        )

    def write_checkpoint(self) -> None:
        """Writes the manifest that `replay` reads if this process is killed."""
        problems = [*self.manifest.problems, CHECK_UNFINISHED]
        self._write_manifest(msgspec.structs.replace(self.manifest, problems=problems))

    def _write_manifest(self, manifest: RunManifest) -> None:
        write_artifact(self._manifest_path, redact_json_lines(manifest.encode()))

    async def _run_setup_checks(self) -> None:
        session, client = self._session, self._session.client
        annotations = client.describe_schemas(session.user_schema, session.reflected_schema)
        self.manifest.options = client.settings.options
        self.write_checkpoint()
        self.scenario_executor.evaluate_annotations(annotations, self._schema_record)
        self._schema_record.state = "played"
        await session.open(self._run_control_stream)
        self.manifest.notes += session.client.get_notes()
        self._control_record.state = "played"
        self._control_record.seconds = round(time.monotonic() - self.connected_at, 2)
        self.write_checkpoint()

    async def _run_control_stream(self, call_spec: CallSpec) -> ScriptExecutor:
        executor = ScriptExecutor(call_spec, trace_buffer := TraceBuffer())
        name = f"call-{len(self._control_record.traces) + 1}"
        await self.scenario_executor.run_stream(executor, trace_buffer, self._control_record, name)
        return executor


class SuiteRunner:
    """Runs `options.scenarios`. If `run` is cancelled, it returns a partial result."""

    def __init__(self, session: TargetSession, options: CheckOptions) -> None:
        self._session = session
        self._options = options
        self._run = ConformanceRun(session, options, suite=options.suite, rerun=options.rerun)
        self._scenarios = [
            (scenario, self._create_record(scenario))
            for scenario in options.scenarios
            if self._is_listed(scenario)
        ]
        self._model = session.protocol.get_input_model()
        self._failed_cases: CaseStore | None = None
        self._run.manifest.scenarios += (record for _, record in self._scenarios)
        if options.suite == "quick":
            self._run.manifest.notes.append(QUICK_SUITE_NOTE)

    async def run(self) -> CheckResult:
        result = await self._run.execute(self._run_and_minimise)
        if self._failed_cases:
            self._failed_cases.save_counterexamples(result, self._options.rerun)
        return result

    async def _run_and_minimise(self) -> None:
        if (model := self._model) is None:
            await self._run_scenarios()
            return
        client = self._session.client
        unsupported_values = find_unsupported_values(model, client.find_missing_prerequisite)
        for index, (scenario, record) in enumerate(self._scenarios):
            if scenario.source is not None:
                reduced = remove_values(model, scenario, unsupported_values)
                self._scenarios[index], record.about = (reduced, record), reduced.about
        try:
            jobs = await self._run_scenarios()
        finally:
            self._report_coverage(model, unsupported_values)
        # With --only, the user has already chosen what to run.
        if not (self._options.selection.only or self._run.manifest.problems):
            await self._minimise_failures(model, jobs)

    def _report_coverage(self, model: InputModel, unsupported_values: dict[str, str]) -> None:
        cases = [(s.source, record) for s, record in self._scenarios if s.source is not None]
        if any(record.state != "skipped" for _, record in cases):
            planned = [case for case, _ in cases]
            finished = [case for case, record in cases if record.is_finished]
            note = format_coverage(
                model, self._options.suite, planned, finished, unsupported_values
            )
            self._run.manifest.notes.append(note)

    async def _minimise_failures(self, model: InputModel, jobs: int) -> None:
        run, directory = self._run, self._options.output_directory
        store = CaseStore(model, run.scenario_executor, run.manifest, run.rules, directory)
        store.add_failures(self._scenarios)
        self._failed_cases = store
        if store.cases:
            await self._session.restart_if_stopped()
            scheduler = ScenarioScheduler(run.scenario_executor, run.manifest, jobs)
            deadline = time.monotonic() + MAX_SHRINK_S
            await CounterexampleMinimiser(store, scheduler, deadline).run()

    def _is_too_long_for_simulation(self, scenario: Scenario) -> bool:
        selection = self._options.selection
        return (
            scenario.full_if_simulated
            and self._session.info.simulated
            and self._options.suite == "quick"
            and scenario.name not in (*selection.only, *selection.require)
        )

    def _is_listed(self, scenario: Scenario) -> bool:
        """The quick suite does not list the hundreds of three-way cases as skipped."""
        options = self._options
        names = (
            *options.selection.only,
            *options.selection.require,
            *(entry.scenario for entry in options.known_failures),
        )
        is_in_suite = scenario.suite in ("quick", options.suite)
        return scenario.source is None or is_in_suite or scenario.name in names

    async def _run_scenarios(self) -> int:
        """Returns the concurrency that the target allowed."""
        session, capacity = self._session, reserve_stream_capacity()
        runnable_scenarios, oversized_names = [], []
        for scenario, record in self._scenarios:
            if record.state != "unfinished":
                continue
            if self._is_too_long_for_simulation(scenario):
                record.skipped_by = SkipCause.SUITE
                record.state, record.reason = "skipped", record.skipped_by.reason
            elif reason := find_missing_prerequisite(session, scenario):
                record.state, record.reason = "not-applicable", reason
            elif self._count_streams(scenario) > capacity:
                oversized_names.append(scenario.name)
            else:
                is_isolated = scenario.alone or session.client.requires_isolation(scenario.streams)
                runnable_scenarios.append((replace(scenario, alone=is_isolated), record))
        if oversized_names:
            self._run.manifest.problems.append(
                f"The open-file limit allows {capacity} concurrent streams, too few for "
                f"{', '.join(oversized_names)}. Raise `ulimit -n`."
            )
        self._options.on_start(len(runnable_scenarios))
        if session.info.simulated and not self._options.jobs and session.client.stream_limit:
            # The rest is for slots that the server has yet to free, and for set-up streams.
            capacity = min(capacity, max(session.client.stream_limit * 3 // 4, 1))
        scheduler = ScenarioScheduler(
            self._run.scenario_executor,
            self._run.manifest,
            min(self._options.jobs or capacity, capacity),
            self._on_scenario_finished,
            is_adaptive=not (self._options.jobs or session.info.simulated),
        )
        await scheduler.run_scenarios(runnable_scenarios)
        return int(scheduler.limiter.max_streams)

    def _on_scenario_finished(self, record: ScenarioRecord) -> None:
        self._run.write_checkpoint()
        self._options.on_scenario(record)

    def _count_streams(self, scenario: Scenario) -> int:
        """Returns an upper bound on the number of concurrent streams of `scenario`."""
        limit = self._session.client.stream_limit or 0
        return sum(limit if spec.copies == "limit" else spec.copies for spec in scenario.streams)

    def _create_record(self, scenario: Scenario) -> ScenarioRecord:
        record = ScenarioRecord(
            name=scenario.name, about=scenario.about, exercises=scenario.exercises
        )
        selection = self._options.selection
        rules = [rule for rule in self._session.protocol.rules if rule.id in scenario.exercises]
        selected_rules = [rule for rule in rules if rule in self._run.rules]
        is_named = scenario.name in (*selection.only, *selection.require)
        # A rule's name selects only the written scenarios, which are the ones made for it.
        has_named_rule = scenario.source is None and any(
            matches_rule(selection.only, rule) for rule in rules
        )
        has_named_label = any(label in selection.only for label in scenario.labels)
        if any(name in selection.skip for name in (scenario.name, *scenario.labels)):
            record.skipped_by = SkipCause.SKIP
        elif selection.only and not (is_named or has_named_rule or has_named_label):
            record.skipped_by = SkipCause.ONLY
        elif rules and not selected_rules:
            record.skipped_by = SkipCause.SKIP
        elif scenario.suite == "full" and self._options.suite == "quick" and not is_named:
            record.skipped_by = SkipCause.SUITE
        if record.skipped_by:
            record.state, record.reason = "skipped", record.skipped_by.reason
        elif selected_rules and not any(
            self._run.manifest.includes_level(rule.level) for rule in selected_rules
        ):
            record.state, record.reason = "not-applicable", "set `ours = true` in a target file"
        return record


def find_missing_prerequisite(session: TargetSession, scenario: Scenario) -> str | None:
    """Returns why `scenario` cannot run on the connected `session`, or None if it can."""
    for need in scenario.needs:
        if need == SERVER_PROCESS:
            if session.server is None:
                return "the harness must start the server: use --spawn"
        elif need in session.protocol.guarded_needs and need not in session.allowed:
            return f"{session.protocol.guarded_needs[need]}; permit this with --allow {need}"
        elif reason := session.client.find_missing_prerequisite(need):
            return reason
    limit = session.client.stream_limit or 0
    if has_limit_copies(scenario.streams) and limit > MAX_FILLED_STREAM_LIMIT:
        return f"the stream limit is {limit}; set it to {MAX_FILLED_STREAM_LIMIT} or lower"
    return None


def reserve_stream_capacity() -> int:
    """Raises the soft open-file limit, and returns the number of concurrent streams it allows."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit < MIN_OPEN_FILES:
        raise SetupError(
            f"The open-file limit is {hard_limit}. Raise `ulimit -n` to {MIN_OPEN_FILES} or more."
        )
    soft_limit = max(soft_limit, min(hard_limit, DESIRED_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    available = soft_limit - psutil.Process().num_fds() - RESERVED_OPEN_FILES
    return max(available // FILES_PER_STREAM, 1)
