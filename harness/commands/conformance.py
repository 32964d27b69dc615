"""The check, explore, replay, stream and selftest commands."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rich.live import Live
from rich.text import Text

from harness.audio.pcm import read_duration_ms
from harness.commands.config import (
    CheckConfig,
    ConformanceConfig,
    ExploreConfig,
    ReplayConfig,
    SelftestConfig,
    StreamConfig,
)
from harness.commands.frontend import Frontend
from harness.commands.options import get_options
from harness.commands.setup import (
    claim_output_directory,
    create_session,
    format_rerun_command,
    load_known_failures,
    resolve_target,
)
from harness.conformance.cases import load_suite
from harness.conformance.replay import get_trace_root, replay
from harness.conformance.scenario import Scenario, get_selector_names
from harness.conformance.suite import CheckOptions, SuiteRunner
from harness.core.events import DecodeFailed, Event
from harness.core.executor import ScriptExecutor
from harness.core.rules import AnyRule
from harness.protocol.base import Protocol
from harness.protocol.rule_selection import Selection, add_rules, read_rules
from harness.reports.formatting import SIMULATED_NOTICE
from harness.reports.progress import Progress
from harness.reports.terminal import make_console, print_line, print_result, print_selftest_result
from harness.reports.writer import write_final_result, write_reports
from harness.results.common import CheckResult, SelftestResult
from harness.results.output_directory import REPORT_FILES, RESULT_FILE, remove_unrelated_traces
from harness.support.errors import SetupError
from harness.support.redaction import escape_control_characters
from harness.targets.session import TargetSession
from harness.transports.grpcio import run_executor

SEED_COUNT = 10**9
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")
MAX_PARTIAL_CHARACTERS = 200
# A rerun adds its own --only, under which the other two would report unrelated problems.
_OMITTED_FROM_RERUN = ("only", "require", "known_failures")


def run_check(
    config: CheckConfig, frontend: Frontend, rule_classes: Sequence[AnyRule] = ()
) -> CheckResult:
    session_config = resolve_target("check", config, frontend)
    protocol = session_config.protocol
    add_rules(protocol, (*read_rules(config.rules), *rule_classes))
    scenarios = load_suite(protocol, config.scenarios)
    selection = _build_selection(config, protocol, scenarios)
    known_failures = load_known_failures(config)
    session, directory = create_session(session_config, config.out)
    rerun = format_rerun_command("check", config, session, _OMITTED_FROM_RERUN)
    with Progress(frontend.console, f"Checking {session.target.name}", "scenarios") as progress:
        options = CheckOptions(
            output_directory=directory,
            scenarios=scenarios,
            selection=selection,
            suite=config.suite,
            jobs=config.jobs,
            strict=config.strict,
            known_failures=known_failures,
            rerun="" if rule_classes else rerun,  # no command line can name a class
            on_start=lambda total: progress.begin(total, session.info),
            on_scenario=lambda record: progress.advance(record.name),
        )
        result = frontend.run(SuiteRunner(session, options).run())
    return _report_result(result, directory, frontend)


def run_explore(config: ExploreConfig, frontend: Frontend) -> CheckResult:
    # Imported late, because Hypothesis is slow to import.
    from harness.explore.search import ExploreRunner, SearchBudget

    session_config = resolve_target("explore", config, frontend)
    add_rules(session_config.protocol, read_rules(config.rules))
    selection = _build_selection(config, session_config.protocol, ())
    known_failures = load_known_failures(config)
    seed = random.randrange(SEED_COUNT) if config.seed is None else config.seed
    session, directory = create_session(session_config, config.out)
    explore_only = get_options(ExploreConfig).keys() - get_options(CheckConfig)
    options = CheckOptions(
        output_directory=directory,
        scenarios=(),
        selection=selection,
        jobs=config.jobs,
        strict=config.strict,
        known_failures=known_failures,
        rerun=format_rerun_command("check", config, session, (*explore_only, *_OMITTED_FROM_RERUN)),
    )
    rerun = format_rerun_command("explore", replace(config, seed=seed), session)
    runner = ExploreRunner(
        session, options, SearchBudget(seed=seed, seconds=config.duration_s, rerun=rerun)
    )
    print_line(
        frontend.console,
        f"Exploring {session.target.name} for up to {config.duration_s:g} s with --seed {seed}",
    )
    return _report_result(frontend.run(runner.run()), directory, frontend)


def _build_selection(
    config: ConformanceConfig, protocol: Protocol, scenarios: Sequence[Scenario]
) -> Selection:
    selection = Selection(config.only, config.skip, config.require)
    selection.check_names(protocol.rules, get_selector_names(scenarios))
    return selection


def _report_result(result: CheckResult, output_directory: Path, frontend: Frontend) -> CheckResult:
    if frontend.writes_reports:
        write_reports(result, output_directory)
    print_result(frontend.console, result, output_directory)
    return result


def run_replay(config: ReplayConfig, frontend: Frontend) -> CheckResult:
    path = config.path.parent if config.path.name == RESULT_FILE else config.path
    result = replay(path)
    if config.out:
        claim_output_directory("replay", config.out, REPORT_FILES)
        remove_unrelated_traces(config.out, path)
        write_reports(result, config.out, get_trace_root(path))
    print_result(frontend.console, result, config.out)
    return result


def run_selftest(
    config: SelftestConfig, frontend: Frontend, entry_point: Callable[[Sequence[str]], int]
) -> SelftestResult:
    """Each case calls `entry_point`, the CLI's `main`, in a child process."""
    # Imported late, because importing the runner configures multiprocessing.
    from harness.selftest.cases import read_catalogue
    from harness.selftest.runner import SelftestRunner

    cases = read_catalogue().select_cases(config.only)
    directory = claim_output_directory("selftest", config.out, [RESULT_FILE])
    heading = "Testing the suite against the bundled server"
    with Progress(frontend.console, heading, "cases") as progress:
        progress.begin(len(cases))
        runner = SelftestRunner(
            cases,
            directory,
            entry_point=entry_point,
            preload_modules=[__name__],
            is_complete=not config.only,
            jobs=config.jobs,
            on_case=lambda case: progress.advance(f"{case.name}: {case.outcome}"),
        )
        result = frontend.run(runner.run())
    write_final_result(result, directory / RESULT_FILE)
    print_selftest_result(frontend.console, result, directory)
    return result


def run_stream(config: StreamConfig, frontend: Frontend) -> None:
    """Send one stream and print its responses as they arrive. No rule is evaluated."""
    if config.file is None and config.target and config.target.lower().endswith(AUDIO_SUFFIXES):
        config = replace(config, target=None, file=Path(config.target))
    if config.file:
        read_duration_ms(config.file)  # rejects an unreadable file before a server is started
    session = TargetSession(resolve_target("stream", config, frontend))
    frontend.run(_stream_audio_file(session, config.file, frontend))


async def _stream_audio_file(session: TargetSession, path: Path | None, frontend: Frontend) -> None:
    """Final text goes to standard output, and status messages to standard error."""
    stdout, stderr = frontend.console, make_console(stderr=True)
    async with session.connect():
        await session.open()
        print_line(stderr, f"Streaming {path or 'a tone'} to {session.endpoint.address}", "dim")
        if session.info.simulated:
            print_line(stderr, SIMULATED_NOTICE, "yellow")
        call_spec, format_caption = session.client.build_file_call(path)
        partial_display = Live(console=stdout, transient=True, auto_refresh=False)
        has_final_text = False

        def print_event(event: Event) -> None:
            nonlocal has_final_text
            if isinstance(event, DecodeFailed):
                print_line(stderr, str(event), "red")
            elif caption := format_caption(event):
                text, is_final = caption
                partial = "" if is_final else text[-MAX_PARTIAL_CHARACTERS:]
                partial_display.update(
                    Text(escape_control_characters(partial), "dim"), refresh=True
                )
                if is_final:
                    has_final_text = True
                    print_line(stdout, text)

        if stdout.is_interactive:
            partial_display.start()
        try:
            closed = await run_executor(ScriptExecutor(call_spec, print_event), session.endpoint)
        finally:
            partial_display.stop()
    if not closed.ok:
        raise SetupError(f"The stream did not finish: {closed}.")
    if not has_final_text:
        print_line(stderr, "The stream closed with OK, and no speech was recognised.", "dim")
