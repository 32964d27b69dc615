"""Runs `load`, or the stages of `capacity`: set-up, the message loop, checkpoints, the result."""

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from harness.audio.cache import AudioDataset
from harness.core.evaluation import EvaluationTotals, RuleEvaluator
from harness.core.events import AnnotationAdded
from harness.core.settings import EvaluationSettings
from harness.core.trace import build_violation
from harness.load.aggregator import LoadStageState
from harness.load.coordinator import WORKER_TIMEOUT_S, LoadCoordinator
from harness.load.ipc import RuleFile, SetStreamCount, StopStage, WorkerSetup
from harness.load.result_builder import build_load_result
from harness.load.telemetry import TelemetryCollector
from harness.load.worker_manager import WorkerManager, WorkerOptions
from harness.protocol.metrics import WorkerReport
from harness.protocol.rule_selection import Selection, add_rules, read_rules
from harness.results.common import get_timestamp, get_versions
from harness.results.load import CapacityLevel, LoadResult, LoadStatus, Telemetry
from harness.results.profile import Profile
from harness.results.rule_outcomes import KnownFailure
from harness.support.addresses import Endpoint
from harness.support.atomic_files import is_absent_or_empty, read_signature, write_atomically
from harness.support.errors import INTERRUPTED, SetupError, UsageError, convert_write_errors
from harness.support.redaction import is_secret_name
from harness.targets.session import TargetSession

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_S = 60
RUN_UNFINISHED = "This is a checkpoint: the run had not finished."
_SETUP_TAG = re.compile(rb'"type":\s*"Setup"')


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    output_directory: Path  # for traces; the caller writes the reports
    profile: Profile  # with the resolved SLOs
    dataset: AudioDataset
    workers: WorkerOptions = field(default_factory=WorkerOptions)
    selection: Selection = field(default_factory=Selection)
    rule_files: Sequence[Path] = ()
    strict: bool = False
    known_failures: Sequence[KnownFailure] = ()
    collector: TelemetryCollector = field(default_factory=lambda: TelemetryCollector(()))
    max_audio_s: float = math.inf
    rerun: str = ""
    print_line: Callable[[str], None] = lambda text: None
    on_progress: Callable[[LoadStatus], object] = lambda status: None
    on_checkpoint: Callable[[LoadResult], object] = lambda result: None
    on_level: Callable[[CapacityLevel], object] = lambda level: None


class LoadRunner:
    """Adds the rules of `options.rule_files` to `session.protocol`."""

    def __init__(self, session: TargetSession, options: LoadOptions) -> None:
        self.session = session
        self.options = options
        self.audio_s = 0.0  # of the stages that have ended
        self._worker_manager = WorkerManager(options.workers, options.print_line)
        self._start_time, self._started_at = time.monotonic(), get_timestamp()
        self._checkpoint_time = self._start_time + CHECKPOINT_INTERVAL_S
        self._schema_totals = EvaluationTotals()
        self._client_notes: list[str] = []
        self._coordinator: LoadCoordinator | None = None  # of the latest stage
        add_rules(session.protocol, read_rules(options.rule_files))
        options.selection.check_names(session.protocol.rules)
        self._setup = WorkerSetup(
            version=get_versions()["hibiki-harness"],
            protocol=session.protocol.name,
            target=session.info,
            ours=session.target.ours,
            schema=b"",
            renames=session.target.renames,
            endpoint=extract_literal_secrets(session.endpoint)[0],
            settings=EvaluationSettings(session.thresholds),
            skipped_rules=options.selection.find_skipped_rules(session.protocol.rules),
            audio=options.dataset.manifest,
            profile=options.profile,
            rule_files=tuple(map(RuleFile.from_path, options.rule_files)),
            strict=options.strict,
            require=tuple(options.selection.require),
            known_failures=tuple(options.known_failures),
        )

    async def run(self) -> LoadResult:
        """Cancellation ends the run early, and returns the partial result."""
        problems: list[str] = []
        async with capture_problems(problems), self.start_workers():
            await self.run_stage(self.options.profile)
        return self.build_result(problems)

    async def prepare_setup(self) -> WorkerSetup:
        """Returns the set-up for a user's locustfile, and sends no load."""
        async with self.session.connect():
            await self._complete_setup()
        return self._setup

    @asynccontextmanager
    async def start_workers(self) -> AsyncIterator[None]:
        async with self._worker_manager, self.session.connect(), self.options.collector:
            await self._complete_setup()
            _, variables = extract_literal_secrets(self.session.endpoint)
            variables |= self.session.client.get_worker_environment()
            await self._worker_manager.register_workers(self._setup, variables)
            yield

    async def run_stage(self, profile: Profile, level_number: int = 0) -> LoadCoordinator:
        """Cancellation stops the stage, and is listed in the coordinator's `problems`."""
        manager, state = self._worker_manager, self._create_state(profile)
        manager.check_open_files(profile)
        await manager.add_required_workers(profile)
        state.aggregator.rule_totals.merge(self._schema_totals)
        initial_cpu_s = manager.get_overhead_cpu_s()
        self._coordinator = coordinator = LoadCoordinator(
            state, manager.send, level_number, self.options.max_audio_s - self.audio_s
        )
        coordinator.start(manager.workers)
        while coordinator.is_running:
            try:
                await self._process_message(coordinator)
            except asyncio.CancelledError:
                coordinator.stop(INTERRUPTED)
            self.options.on_progress(coordinator.get_status())
            # A capacity search makes its own checkpoint after each level.
            if not level_number and time.monotonic() >= self._checkpoint_time:
                logger.debug("Checkpoint at %.0f s", coordinator.elapsed_s)
                self._checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_S
                self.options.on_checkpoint(self.build_result([RUN_UNFINISHED]))
        logger.debug("Stage %d ended after %.1f s", level_number, coordinator.elapsed_s)
        state.overhead_cpu_s = max(manager.get_overhead_cpu_s() - initial_cpu_s, 0)
        self.audio_s += state.aggregator.audio_s
        return coordinator

    def build_result(self, problems: Sequence[str] = ()) -> LoadResult:
        """Returns the result of the latest stage."""
        options, coordinator = self.options, self._coordinator
        result = build_load_result(
            coordinator.state if coordinator else self._create_state(options.profile),
            self._started_at,
            time.monotonic() - self._start_time,
            list(dict.fromkeys([*problems, *(coordinator.problems if coordinator else ())])),
        )
        result.notes += self._client_notes
        for rule in result.rules:
            for violation in rule.violations:
                violation.rerun = options.rerun
        if coordinator and options.collector.statuses:
            result.telemetry = self._summarise_telemetry(result, coordinator)
            result.notes += result.telemetry.notes
        return result

    async def _process_message(self, coordinator: LoadCoordinator) -> None:
        manager = self._worker_manager
        worker, message = await manager.receive()
        if isinstance(message, WorkerReport):
            coordinator.handle_report(worker, message)
        elif isinstance(message, StopStage) and not worker:
            coordinator.stop("The run was stopped in the web UI.")
        elif isinstance(message, SetStreamCount) and not worker:
            coordinator.set_stream_count(message)
        if manager.has_queued_messages:  # as after a pause of this process: no worker timed out
            return
        for worker, report_time in list(coordinator.last_report_times.items()):
            if manager.has_exited(worker) or coordinator.elapsed_s - report_time > WORKER_TIMEOUT_S:
                manager.remove_worker(worker)
                coordinator.handle_worker_failure(worker)

    def _create_state(self, profile: Profile) -> LoadStageState:
        directory, protocol = self.options.output_directory, self.session.protocol
        return LoadStageState(self._setup, profile, directory, protocol)

    async def _complete_setup(self) -> None:
        """Runs the control stream and the schema rules, and adds their results to `_setup`."""
        session, setup, client = self.session, self._setup, self.session.client
        annotations = client.describe_schemas(session.user_schema, session.reflected_schema)
        await session.open()
        self._client_notes = client.get_notes()
        setup.schema, setup.settings = client.schema.to_bytes(), client.settings
        setup.endpoint, _ = extract_literal_secrets(session.endpoint)
        setup.has_server_log = session.server is not None
        state = session.protocol.create_state(client.settings)
        evaluator = RuleEvaluator(state, session.protocol.rules)
        for annotation in annotations:
            state.observe(AnnotationAdded(0, annotation))
        self._schema_totals.add(
            evaluator.finish(), lambda violation: build_violation(violation, (), 0)
        )

    def _summarise_telemetry(self, result: LoadResult, coordinator: LoadCoordinator) -> Telemetry:
        until_s = coordinator.state.aggregator.until_s
        from_s = result.profile.warmup_s if until_s > result.profile.warmup_s else 0
        windows = [window for window in result.windows if window.from_s >= from_s]
        # Streams are paced in real time, so a second of a stream is a second of audio.
        stream_s = sum(w.open_streams * (w.until_s - w.from_s) for w in windows)
        return self.options.collector.summarise(
            coordinator.started_at + from_s,
            coordinator.started_at + until_s,
            origin=coordinator.started_at,
            streams=stream_s / (until_s - from_s) if stream_s else 0,
            audio_seconds=stream_s,
        )


@asynccontextmanager
async def capture_problems(problems: list[str]) -> AsyncIterator[None]:
    """Appends a SetupError or a cancellation to `problems`, so that the run still has a result."""
    try:
        yield
    except SetupError as error:
        problems.append(str(error))
    except asyncio.CancelledError:
        problems.append(INTERRUPTED)


def extract_literal_secrets(endpoint: Endpoint) -> tuple[Endpoint, dict[str, str]]:
    """Returns an endpoint that is safe to save or send, and the variables that it refers to."""
    metadata, secret_metadata, variables = [], list(endpoint.secret_metadata), {}
    for header, value in endpoint.metadata:
        if is_secret_name(header) and value.strip():
            variable = f"HIBIKI_METADATA_{re.sub(r'[.-]', '_', header).upper()}"
            variables[variable] = value
            secret_metadata.append((header, variable))
        else:
            metadata.append((header, value))
    safe_endpoint = msgspec.structs.replace(
        endpoint, metadata=tuple(metadata), secret_metadata=tuple(secret_metadata)
    )
    return safe_endpoint, variables


def write_setup(setup: WorkerSetup, path: Path) -> None:
    with convert_write_errors(path):
        if not is_absent_or_empty(path) and not _SETUP_TAG.search(read_signature(path)):
            raise UsageError(f"--prepare {path} exists and is not a set-up file. Use another path.")
        write_atomically(path, msgspec.json.encode(setup))
