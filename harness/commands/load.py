"""The load, capacity and compare commands."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.audio.dataset import prepare_dataset
from harness.commands.config import (
    MASTER_PORT,
    BaseLoadConfig,
    CapacityConfig,
    CompareConfig,
    LoadConfig,
)
from harness.commands.frontend import Frontend
from harness.commands.setup import (
    create_session,
    format_rerun_command,
    load_known_failures,
    resolve_target,
)
from harness.compare.regression import MIN_EFFECT, compare_results
from harness.load.capacity import CapacitySearch, CapacitySearchConfig
from harness.load.ipc import read_shared_key
from harness.load.runner import LoadOptions, LoadRunner, write_setup
from harness.load.schedule import estimate_max_audio_s
from harness.load.telemetry import TelemetryCollector
from harness.load.worker_manager import WorkerOptions, count_allowed_workers
from harness.protocol.registry import load_protocol
from harness.protocol.rule_selection import Selection, add_rules, read_rules
from harness.reports.formatting import format_level
from harness.reports.progress import LoadProgress
from harness.reports.terminal import print_comparison, print_line, print_load_result
from harness.reports.writer import write_comparison, write_reports
from harness.results.comparison import Comparison
from harness.results.load import CapacityResult, LoadResult
from harness.results.output_directory import write_result
from harness.results.profile import read_profile
from harness.support.addresses import LOOPBACK, is_loopback_host
from harness.support.errors import UsageError
from harness.targets.session import SessionConfig, TargetSession

SECONDS_PER_HOUR = 3600


def run_load(config: LoadConfig, frontend: Frontend) -> LoadResult:
    plan = _LoadPlan("load", config, frontend, streams=config.streams, duration_s=config.duration_s)
    profile, audio_hours = plan.profile, estimate_max_audio_s(plan.profile) / SECONDS_PER_HOUR
    description = (
        f"{profile.streams} stream{'s' * (profile.streams != 1)} for {profile.duration_s:g} s: "
        f"up to {audio_hours:.3g} hours of audio"
    )
    if audio_hours > (config.max_audio_hours or math.inf):
        raise UsageError(
            f"{description}, over --max-audio-hours ({config.max_audio_hours:g}). "
            "Lower --streams or --duration."
        )
    session, directory = create_session(plan.session_config, config.out)
    heading = f"Loading {session.target.name} with {profile.name}, {description}"
    with LoadProgress(frontend.console, heading) as progress:
        result = frontend.run(plan.create_runner(session, directory, progress).run())
    return _report_result(result, directory, frontend)


def write_worker_setup(config: LoadConfig, frontend: Frontend, path: Path) -> None:
    """`load --prepare`: write the set-up file that `harness.load.locust.StreamUser` reads."""
    plan = _LoadPlan("load", config, frontend, streams=config.streams, duration_s=config.duration_s)
    if plan.session_config.protocol_config.server_kind != "running":
        raise UsageError("--prepare needs a target that keeps running. Start one with `serve`.")
    session, progress = TargetSession(plan.session_config), LoadProgress(frontend.console, "")
    setup = frontend.run(plan.create_runner(session, path.parent, progress).prepare_setup())
    write_setup(setup, path)
    print_line(frontend.console, f"Wrote {path}")
    for header, variable in setup.endpoint.secret_metadata:
        message = f"The '{header}' header is not saved. Set {variable} where Locust runs."
        print_line(frontend.console, message)


def run_capacity_search(config: CapacityConfig, frontend: Frontend) -> CapacityResult:
    plan = _LoadPlan("capacity", config, frontend)
    # Raises UsageError now if the highest level would exceed a limit of the profile format.
    plan.profile.with_changes(streams=config.max_streams, duration_s=config.duration_s)
    session, directory = create_session(plan.session_config, config.out)
    short_hours, confirming_hours = (
        100 * seconds / SECONDS_PER_HOUR for seconds in (config.duration_s, plan.profile.stream_s)
    )
    heading = (
        f"Searching {session.target.name} from {config.streams} to {config.max_streams} streams. "
        f"Per 100 streams, a short level sends {short_hours:.2g} hours of audio and a confirming "
        f"level about {confirming_hours:.2g}; --max-audio-hours limits the total."
    )
    search = CapacitySearchConfig(config.streams, config.max_streams, config.duration_s)
    with LoadProgress(frontend.console, heading) as progress:
        runner = plan.create_runner(session, directory, progress)
        result = frontend.run(CapacitySearch(runner, search).run())
    return _report_result(result, directory, frontend)


def run_compare(config: CompareConfig, frontend: Frontend) -> Comparison:
    min_effect = MIN_EFFECT if config.min_effect is None else config.min_effect
    comparison = compare_results(config.paths, min_effect)
    if config.out and frontend.writes_reports:
        write_comparison(comparison, config.out)
    print_comparison(frontend.console, comparison)
    return comparison


class _LoadPlan:
    """The validated inputs of a load run. Building it starts nothing and writes no output."""

    def __init__(
        self, command: str, config: BaseLoadConfig, frontend: Frontend, **profile_changes: object
    ) -> None:
        self._config = config
        self._print_line = partial(print_line, frontend.console)
        self._known_failures = load_known_failures(config)
        self._selection = Selection(skip=config.skip, require=config.require)
        # `LoadRunner` repeats this on its own instance, after the output directory exists.
        protocol = load_protocol(config.protocol)
        add_rules(protocol, read_rules(config.rules))
        self._selection.check_names(protocol.rules)
        workload = protocol.get_workload_type()
        profile = read_profile(config.profile, workload.parse_slo)
        keeps_weights = config.pairs in ((), tuple(profile.languages))
        self.profile = profile.with_changes(
            seed=config.seed,
            audio=[str(path) for path in config.audio] or None,
            slos=[str(slo) for slo in workload.resolve_slos(profile, config.slos)],
            languages=None if keeps_weights else dict.fromkeys(config.pairs, 1.0),
            **profile_changes,
        )
        self.session_config = resolve_target(
            command,
            replace(config, pairs=tuple(self.profile.languages)),
            frontend,
            has_user_audio=bool(self.profile.audio),
        )
        self._workers = _build_worker_options(config, self.session_config)
        self._collector = TelemetryCollector(config.metrics, config.metric_names)
        if self.profile.audio:
            self._print_line("Reading the audio")
        language = protocol.get_source_language(self.session_config.protocol_config)
        self._dataset = prepare_dataset([Path(path) for path in self.profile.audio], language)

    def create_runner(
        self, session: TargetSession, output_directory: Path, progress: LoadProgress
    ) -> LoadRunner:
        config = self._config
        options = LoadOptions(
            output_directory=output_directory,
            profile=self.profile,
            dataset=self._dataset,
            workers=self._workers,
            selection=self._selection,
            rule_files=config.rules,
            strict=config.strict,
            known_failures=self._known_failures,
            collector=self._collector,
            max_audio_s=(config.max_audio_hours or math.inf) * SECONDS_PER_HOUR,
            # A --metrics URL may hold a password.
            rerun=format_rerun_command(
                session.config.command, config, session, ("metrics", "metric_names")
            ),
            print_line=self._print_line,
            on_progress=progress.update,
            on_checkpoint=lambda result: write_result(result, output_directory),
            on_level=lambda level: self._print_line(format_level(level)),
        )
        return LoadRunner(session, options)


def _build_worker_options(config: BaseLoadConfig, session_config: SessionConfig) -> WorkerOptions:
    remote_count, local_count, max_local_count = config.expect_workers, config.workers, 0
    if local_count is None and not remote_count:
        is_local = bool(config.spawn) or is_loopback_host(session_config.target.endpoint.host)
        local_count = 1
        max_local_count = count_allowed_workers(os.process_cpu_count() or 1, is_local)
    if not (local_count or remote_count):
        raise UsageError("--workers 0 needs --expect-workers.")
    return WorkerOptions(
        local=local_count or 0,
        remote=remote_count,
        bind=config.bind or (LOOPBACK, MASTER_PORT if remote_count else 0),
        web=config.web,
        max_local=max_local_count,
        shared_key=read_shared_key(),
    )


def _report_result[T: LoadResult](result: T, output_directory: Path, frontend: Frontend) -> T:
    if frontend.writes_reports:
        write_reports(result, output_directory)
    print_load_result(frontend.console, result, output_directory)
    return result
