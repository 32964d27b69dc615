"""`StreamUser`, for a user's locustfile. Locust sets the user count and the duration."""

import locust  # noqa: F401  # first, since it monkey-patches the modules that the rest import

# isort: split
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gevent
import msgspec
from gevent.event import Event
from gevent.pool import Group
from locust import events
from locust.env import Environment
from locust.runners import MasterRunner, Runner, WorkerRunner
from locust.stats import StatsCSVFileWriter

from harness.load import ipc
from harness.load.aggregator import LoadStageState
from harness.load.coordinator import LAST_REPORT_TIMEOUT_S, LoadCoordinator
from harness.load.generator import LoadGenerator, WorkerContext
from harness.load.master import REQUEST_TYPE, fire_request_events
from harness.load.result_builder import build_load_result
from harness.load.schedule import USER_NUMBER_STRIDE, UserSchedule, get_staggered_start
from harness.load.worker import BaseStreamUser, finish_stage, get_stream_users, send_to_master
from harness.protocol.base import Protocol
from harness.protocol.metrics import WorkerReport
from harness.reports.terminal import make_console, print_load_result
from harness.reports.writer import write_reports
from harness.results.common import EXIT_CODES, get_timestamp
from harness.results.output_directory import prepare_output_directory
from harness.results.profile import MAX_DURATION_S
from harness.support.errors import HarnessError, UsageError
from harness.support.redaction import print_error

DRAIN_CHANNEL = f"{ipc.LOCUST_CHANNEL}-drain"


class StreamUser(BaseStreamUser):
    """Subclass it and set `setup`. All subclasses in a locustfile use the first's attributes."""

    abstract = True
    setup: ClassVar[str]  # the file that `hibiki-harness load TARGET --prepare FILE` wrote
    audio: ClassVar[Sequence[str]] = ()  # this machine's copy of that command's --audio
    rules: ClassVar[Sequence[str]] = ()  # this machine's copy of that command's --rules
    out: ClassVar[str] = "reports/locust"
    schedules: ClassVar[Iterator[UserSchedule]]

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self.schedule = next(self.schedules)


class _WorkerHooks:
    """Drives a `LoadGenerator` from Locust's events, in each process that runs users."""

    def __init__(
        self, runner: Runner, setup: ipc.WorkerSetup, protocol: Protocol, audio: Sequence[Path]
    ) -> None:
        self._runner = runner
        self._ready = Event()
        self._event_greenlets = Group()
        self._generator: LoadGenerator | None = None
        _add_listeners(runner.environment.events, test_start=self._start, test_stopping=self._stop)
        runner.register_message(DRAIN_CHANNEL, self._stop, concurrent=True)
        self._context = WorkerContext(setup, protocol, audio)
        self._ready.set()

    def _start(self, **_: object) -> None:
        self._ready.wait()  # a master may start the test while `WorkerContext` is being created
        rank, profile = getattr(self._runner, "worker_index", 0), self._context.setup.profile
        generator = LoadGenerator(self._context, ipc.StartStage(0, profile, rank, 1), self._send)
        StreamUser.generator = self._generator = generator
        StreamUser.schedules = (
            UserSchedule(n, get_staggered_start(profile, n, generator.elapsed_s), MAX_DURATION_S)
            for n in itertools.count(rank * USER_NUMBER_STRIDE)
        )

    def _stop(self, **_: object) -> None:
        """With --stop-timeout, streams finish with `end`. Without it, they are cancelled."""
        generator, self._generator = self._generator, None
        if generator is not None:
            for user in get_stream_users(self._runner).values():
                user.schedule.stop()
            finish_stage(self._runner, generator, self._runner.environment.stop_timeout or 0)

    def _send(self, report: WorkerReport) -> None:
        runner, metric = self._runner, self._context.workload.primary_metric
        hooks: Any = runner.environment.events
        # In a separate greenlet, since the caller may be the pacer and a listener may block.
        self._event_greenlets.spawn(fire_request_events, hooks.request, metric, report)
        if report.done:
            self._event_greenlets.join()
            # A master that quits waits only for the last report, so the statistics go first.
            if isinstance(runner, WorkerRunner):
                statistics: dict[str, Any] = {}
                hooks.report_to_master.fire(client_id=runner.client_id, data=statistics)
                runner.send_message("stats", statistics)
        send_to_master(runner, report)


class _MasterHooks:
    """Drives a `LoadCoordinator` in the master or the only process, and reports the last test."""

    def __init__(
        self, runner: Runner, setup: ipc.WorkerSetup, protocol: Protocol, output_directory: Path
    ) -> None:
        self._runner, self._setup, self._protocol = runner, setup, protocol
        self._output_directory = output_directory
        self._start()
        runner.register_message(ipc.LOCUST_CHANNEL, self._on_report)
        _add_listeners(
            runner.environment.events,
            test_start=self._start,
            test_stopping=self._wait_for_last_reports,
            quitting=self._write_result,
            quit=_stop_csv_writer,
        )

    def _start(self, **_: object) -> None:
        profile = self._setup.profile.with_changes(name="locustfile", streams=1)
        state = LoadStageState(self._setup, profile, self._output_directory, self._protocol)
        # Locust starts, stops and reassigns the users, so no coordinator message is sent.
        self._coordinator = LoadCoordinator(state, send=lambda worker, message: None)
        self._started_at = get_timestamp()
        self._stopped_at_s: float | None = None

    def _on_report(self, msg: Any, **_: object) -> None:
        report, profile = ipc.decode_worker_message(msg.data), self._coordinator.state.profile
        assert isinstance(report, WorkerReport)
        self._coordinator.add_worker(msg.node_id)
        self._coordinator.handle_report(msg.node_id, report)
        profile.streams = max(profile.streams, self._runner.user_count)

    def _wait_for_last_reports(self, **_: object) -> None:
        """A master that quits would stop listening before its workers' last reports arrive."""
        coordinator, runner = self._coordinator, self._runner
        self._stopped_at_s = self._stopped_at_s or coordinator.elapsed_s
        if isinstance(runner, MasterRunner):
            runner.send_message(DRAIN_CHANNEL)
            timeout_s = (runner.environment.stop_timeout or 0) + LAST_REPORT_TIMEOUT_S
            deadline = coordinator.elapsed_s + timeout_s
            while coordinator.last_report_times and coordinator.elapsed_s < deadline:
                gevent.sleep(0.1)

    def _write_result(self, **_: object) -> None:
        coordinator, environment = self._coordinator, self._runner.environment
        self._runner.stop()
        for worker in list(coordinator.last_report_times):
            coordinator.handle_worker_failure(worker)
        problems = [*self._check_duration(), *coordinator.problems]
        result = build_load_result(
            coordinator.state, self._started_at, coordinator.elapsed_s, problems
        )
        write_reports(result, self._output_directory)
        print_load_result(make_console(), result, self._output_directory)
        # By default Locust exits 1 for any missed sample, even within the SLOs.
        has_other_failures = self._runner.exceptions or any(
            error.method != REQUEST_TYPE for error in environment.stats.errors.values()
        )
        if (exit_code := EXIT_CODES[result.verdict]) or not has_other_failures:
            environment.process_exit_code = exit_code

    def _check_duration(self) -> Iterator[str]:
        """The drain after the stop is not at full load, so it does not count."""
        duration_s = self._stopped_at_s or self._coordinator.elapsed_s
        if duration_s < 2 * (warmup_s := self._setup.profile.warmup_s):
            yield (
                f"Locust stopped after {duration_s:.0f} s, and the first {warmup_s:g} s are "
                f"warm-up. Run for over {2 * warmup_s:g} s, or give `load --prepare` this run's "
                "--duration."
            )


def _stop_csv_writer(**_: object) -> None:
    """Locust closes its --csv files without stopping their greenlet, which then raises at exit.

    Locust keeps no reference to that greenlet, so it is found through the garbage collector.
    """
    for greenlet in [item for item in gc.get_objects() if type(item) is gevent.Greenlet]:
        function = getattr(vars(greenlet).get("_run"), "__func__", None)
        if function is StatsCSVFileWriter.stats_writer:
            greenlet.kill()


def _on_init(environment: Environment, **_: object) -> None:
    user_class = next((c for c in environment.user_classes if issubclass(c, StreamUser)), None)
    if user_class is None or (runner := environment.runner) is None:
        return
    try:
        if not isinstance(runner, WorkerRunner):
            # First, so that an earlier passing result does not survive an invalid `setup`.
            prepare_output_directory(Path(user_class.out))
        setup = _read_setup(Path(getattr(user_class, "setup", "")))
        rule_paths = user_class.rules or [file.path for file in setup.rule_files]
        protocol = setup.create_protocol(ipc.RuleFile.from_path(Path(p)) for p in rule_paths)
        if not isinstance(runner, MasterRunner):
            _WorkerHooks(runner, setup, protocol, [Path(path) for path in user_class.audio])
        if not isinstance(runner, WorkerRunner):
            _MasterHooks(runner, setup, protocol, Path(user_class.out))
    except HarnessError as error:
        print_error(str(error))
        raise SystemExit(error.exit_code) from None


def _read_setup(path: Path) -> ipc.WorkerSetup:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=ipc.WorkerSetup)
    except (OSError, UnicodeError, msgspec.MsgspecError) as error:
        raise UsageError(
            f"Set `setup` to a file that `hibiki-harness load TARGET --prepare FILE` wrote: {error}"
        ) from error


def _add_listeners(hooks: object, **listeners: Callable[..., None]) -> None:
    for name, listener in listeners.items():
        getattr(hooks, name).add_listener(listener)


_add_listeners(events, init=_on_init)
