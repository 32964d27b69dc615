"""The Locust worker process: starts its share of a profile's users on the profile's schedule."""

import locust  # noqa: F401  # first, since it monkey-patches the modules that the rest import

# isort: split
import logging
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gevent
import gevent.os
from gevent.pool import Group
from locust import User, task
from locust.env import Environment
from locust.exception import StopUser
from locust.runners import STATE_RUNNING, Runner

from harness.load import ipc
from harness.load.generator import LoadGenerator, WorkerContext
from harness.load.schedule import (
    UserSchedule,
    generate_added_schedules,
    generate_reassigned_schedules,
    generate_schedules,
    get_staggered_start,
)
from harness.support.errors import HarnessError, SetupError
from harness.targets.config import find_target

logger = logging.getLogger(__name__)

RETRY_DELAY_S = 1.0  # after a failed stream
CONNECT_TIMEOUT_S = 600
STOP_TIMEOUT_S = 0.2
SPAWN_LEAD_S = 0.05  # a user is spawned this early, and sleeps until its start time


class BaseStreamUser(User):
    """Runs the streams of `schedule`, one at a time."""

    abstract = True
    generator: LoadGenerator
    schedule: UserSchedule
    _has_failed = False

    @task
    def run_next_stream(self) -> None:
        generator, schedule = self.generator, self.schedule
        if schedule.repeats and self._has_failed:
            gevent.sleep(get_staggered_start(generator.profile, schedule.number, RETRY_DELAY_S))
        elif not schedule.stream_count:
            gevent.sleep(max(schedule.from_s - generator.elapsed_s, 0))
        now = generator.elapsed_s if schedule.stream_count else schedule.from_s
        if generator.is_stopped or not (
            stream := schedule.plan_next_stream(generator.profile, now, self._has_failed)
        ):
            raise StopUser
        is_last = schedule.is_exhausted or not schedule.repeats
        self._has_failed = generator.run_stream(stream, is_last)


class ScheduledUser(BaseStreamUser):
    """A user that the profile's schedule starts."""

    def __init__(
        self, environment: Environment, generator: LoadGenerator, schedule: UserSchedule
    ) -> None:
        super().__init__(environment)
        self.generator, self.schedule = generator, schedule

    def clear_references(self, _: gevent.Greenlet) -> None:
        """A Locust user is a reference cycle, and Poisson arrivals create one for each stream."""
        vars(self).clear()


def get_stream_users(runner: Runner) -> dict[gevent.Greenlet, BaseStreamUser]:
    greenlets = runner.user_greenlets
    return {g: g.args[0] for g in greenlets if g.args and isinstance(g.args[0], BaseStreamUser)}


def finish_stage(runner: Runner, generator: LoadGenerator, timeout_s: float) -> None:
    """Waits up to `timeout_s` for the users, cancels their streams, and sends the last report."""
    greenlets = list(get_stream_users(runner))
    gevent.joinall(greenlets, timeout_s)
    generator.stop()
    gevent.killall(greenlets)
    generator.finish()


def send_to_master(runner: Runner, message: ipc.WorkerMessage) -> None:
    runner.send_message(ipc.LOCUST_CHANNEL, ipc.encode_message(message))


class Worker:
    def __init__(
        self,
        master_address: tuple[str, int],
        audio_paths: Sequence[Path],
        rule_paths: Sequence[Path],
        authorizer: ipc.SetupAuthorizer,
    ) -> None:
        self.problem = "The master exited before any load began."
        self._audio_paths = audio_paths
        self._rule_files = [ipc.RuleFile.from_path(path) for path in rule_paths]
        self._authorizer = authorizer
        self._proof = ipc.Proof(b"")
        self._environment = Environment(user_classes=[ScheduledUser])
        host, port = master_address
        unreachable = SetupError(f"No master responded at --master {host}:{port}.")
        try:
            with gevent.Timeout(CONNECT_TIMEOUT_S, unreachable):
                self._runner = self._environment.create_worker_runner(host, port)
        except ConnectionError:
            raise unreachable from None
        self._runner.register_message(ipc.LOCUST_CHANNEL, self._on_message)
        self._send = partial(send_to_master, self._runner)
        self._spawn_greenlets = Group()
        self._generator: LoadGenerator | None = None
        self._worker_count = 1

    def run(self) -> None:
        """Returns when the master quits."""
        self._send(self._authorizer.challenge)
        self._send(ipc.RegisterWorker(os.getpid()))
        self._runner.greenlet.join()

    def _on_message(self, msg: Any, **_: object) -> None:
        message, generator = ipc.decode_coordinator_message(msg.data), self._generator
        logger.debug("Received %s", type(message).__name__)
        match message:
            case ipc.Proof():
                self._proof = message
            case ipc.WorkerSetup():
                self._runner.greenlet.spawn(self._apply_setup, message, msg.data)
            case ipc.StartStage() if not self.problem:  # a `WorkerSetup` has been accepted
                self._start_stage(message)
            case ipc.ReassignUsers(rank) if generator:
                schedules = generate_reassigned_schedules(
                    generator.profile, generator.elapsed_s, rank, self._worker_count
                )
                self._spawn_greenlets.spawn(self._spawn_users, generator, schedules)
            case ipc.SetStreamCount() if generator:
                self._set_stream_count(generator, message)
            case ipc.StopStage() if generator:
                generator.stop()

    def _apply_setup(self, setup: ipc.WorkerSetup, encoded_setup: bytes) -> None:
        try:
            if setup.version != (local_version := version("hibiki-harness")):
                raise SetupError(
                    f"It has version {local_version} and the master has {setup.version}. "
                    "Install the same version of hibiki-harness on both."
                )
            setup = self._authorizer.authorize_setup(setup, encoded_setup, self._proof.digest)
            protocol = setup.create_protocol(self._rule_files)
            on_secret = self._report_secret if setup.has_server_log else None
            self._context = WorkerContext(setup, protocol, self._audio_paths, on_secret)
        except HarnessError as error:
            self.problem = str(error)
            self._send(ipc.WorkerReady(0, self.problem))
        else:
            self.problem = ""
            self._send(ipc.WorkerReady(self._context.open_file_limit))

    def _report_secret(self, secret: str) -> None:
        if key := self._authorizer.shared_key:  # without it, a run that logs in was refused
            self._send(ipc.EncryptedSecret.encrypt(key, secret))

    def _start_stage(self, stage: ipc.StartStage) -> None:
        self._generator = generator = LoadGenerator(self._context, stage, self._send)
        self._worker_count, self._runner.worker_state = stage.workers, STATE_RUNNING
        schedules = generate_schedules(stage.profile, stage.rank, stage.workers)
        self._spawn_greenlets.spawn(self._spawn_users, generator, schedules)
        self._runner.greenlet.spawn(self._wait_for_stage_end, generator)

    def _spawn_users(self, generator: LoadGenerator, schedules: Iterable[UserSchedule]) -> None:
        for schedule in schedules:
            gevent.sleep(max(schedule.from_s - SPAWN_LEAD_S - generator.elapsed_s, 0))
            user = ScheduledUser(self._environment, generator, schedule)
            user.start(self._runner.user_greenlets).rawlink(user.clear_references)

    def _wait_for_stage_end(self, generator: LoadGenerator) -> None:
        # An idle worker waits for the full duration, since users may be reassigned to it.
        while not generator.is_stopped and (
            self._runner.user_greenlets or generator.elapsed_s < generator.profile.duration_s
        ):
            gevent.sleep(0.1)
        self._generator = None
        self._spawn_greenlets.kill()
        finish_stage(self._runner, generator, STOP_TIMEOUT_S)

    def _set_stream_count(self, generator: LoadGenerator, setting: ipc.SetStreamCount) -> None:
        self._spawn_greenlets.kill(block=False)
        now, profile = generator.elapsed_s, generator.profile
        indices = range(setting.rank, setting.streams, setting.workers)
        users = get_stream_users(self._runner).values()
        active = [user.schedule for user in users if user.schedule.until_s > now]
        for schedule in active[len(indices) :]:
            schedule.stop()
        for schedule in active[: len(indices)]:
            schedule.extend(profile.duration_s)
        added_indices = indices[: max(len(indices) - len(active), 0)]
        schedules = generate_added_schedules(profile, now, added_indices, setting.per_second)
        self._spawn_greenlets.spawn(self._spawn_users, generator, schedules)


def run_worker(
    host: str,
    port: int,
    audio: Sequence[Path],
    target: str | None,
    supervised: bool,
    rule_files: Sequence[Path] = (),
) -> None:
    """A `supervised` worker exits when its standard input closes."""
    gevent.config.track_greenlet_tree = False
    if supervised:
        os.dup2(2, 1)  # nothing reads standard output, so a user rule that prints would block
        gevent.spawn(_exit_with_parent)
    gevent.signal_handler(signal.SIGTERM, os._exit, SetupError.exit_code)
    local_endpoint = None if target is None else find_target(target).endpoint
    authorizer = ipc.SetupAuthorizer(ipc.read_shared_key(), local_endpoint)
    worker = Worker((host, port), audio, rule_files, authorizer)
    worker.run()
    if worker.problem and not supervised:
        raise SetupError(worker.problem)


def _exit_with_parent() -> None:
    gevent.os.make_nonblocking(sys.stdin.fileno())
    gevent.os.nb_read(sys.stdin.fileno(), 1)
    os._exit(0)
