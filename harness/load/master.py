"""The Locust master process: relays messages, and serves the web UI and its statistics.

It exits when its standard input closes.
"""

import locust  # noqa: F401  # first, since it monkey-patches the modules that the rest import

# isort: split
import argparse
import os
import sys
from typing import Any

import gevent
from gevent.fileobject import FileObjectPosix
from gevent.lock import Semaphore
from locust.argument_parser import get_parser
from locust.env import Environment
from locust.event import EventHook
from locust.exception import RPCError
from locust.runners import STATE_RUNNING, MasterRunner

from harness.load import ipc
from harness.load.aggregator import decode_values
from harness.load.ipc import MasterListening, SetStreamCount, StartStage, StopStage, WorkerSetup
from harness.load.worker import ScheduledUser
from harness.protocol.metrics import WorkerReport
from harness.protocol.registry import load_protocol
from harness.results.profile import MAX_STREAMS
from harness.results.statistics import MISS
from harness.support.addresses import format_address

REQUEST_TYPE = "stream"


class CommandPipe:
    def __init__(self) -> None:
        self._input = FileObjectPosix(0, "rb")
        self._output = FileObjectPosix(os.dup(1), "wb")
        self._write_lock = Semaphore()
        os.dup2(2, 1)  # library output must not corrupt the frames

    def read_frame(self) -> tuple[str, bytes] | None:
        prefix = self._input.read(ipc.LENGTH_BYTES)
        return ipc.decode_frame(self._input.read(int.from_bytes(prefix))) if prefix else None

    def write_frame(self, worker: str, message: bytes) -> None:
        with self._write_lock:
            self._output.write(ipc.encode_frame(worker, message))
            self._output.flush()

    def send_message(self, message: ipc.MasterMessage) -> None:
        self.write_frame("", ipc.encode_message(message))


class Master(MasterRunner):
    """Workers start users on the profile's schedule, so the web UI's actions go to the command."""

    pipe: CommandPipe
    primary_metric = ""

    def start(self, user_count: int, spawn_rate: float, *_: Any, **__: Any) -> None:
        # Locust itself calls this with the count unchanged, when a worker disconnects.
        if user_count != self.target_user_count and 0 <= user_count <= MAX_STREAMS:
            self.target_user_count = user_count
            self.pipe.send_message(SetStreamCount(user_count, max(spawn_rate, 0.001)))

    def stop(self, send_stop_to_client: bool = True) -> None:
        if send_stop_to_client and self.worker_count:
            self.pipe.send_message(StopStage())

    def relay_messages(self) -> None:
        self.register_message(ipc.LOCUST_CHANNEL, self._on_worker_message)
        while frame := self.pipe.read_frame():
            worker, data = frame
            if self.environment.web_ui:
                self._update_web_ui(ipc.decode_coordinator_message(data))
            self.send_message(ipc.LOCUST_CHANNEL, data, worker)  # type: ignore[arg-type]
        self.quit()

    def _update_web_ui(self, message: ipc.CoordinatorMessage) -> None:
        if isinstance(message, WorkerSetup):
            self.primary_metric = load_protocol(message.protocol).get_workload_type().primary_metric
            self.environment.host = message.target.address
        elif isinstance(message, StartStage):
            self.target_user_count = message.profile.streams
            self.update_state(STATE_RUNNING)

    def _on_worker_message(self, msg: Any, **_: object) -> None:
        self.pipe.write_frame(msg.node_id, msg.data)
        if self.primary_metric and isinstance(
            report := ipc.decode_worker_message(msg.data), WorkerReport
        ):
            fire_request_events(self.environment.events.request, self.primary_metric, report)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--bind", nargs=2, required=True)
    parser.add_argument("--web", nargs=2)
    arguments, pipe = parser.parse_args(), CommandPipe()
    environment = Environment(user_classes=[ScheduledUser])
    host, port = arguments.bind
    try:
        environment.runner = master = Master(environment, host, int(port))
    except RPCError, SystemExit:
        pipe.send_message(
            MasterListening(0, problem=f"Cannot listen on {host}:{port}. Choose another --bind.")
        )
        sys.exit(1)
    master.pipe, listening = pipe, MasterListening(master.server.port)
    if arguments.web:
        try:
            listening.web_url = _start_web_ui(environment, arguments.web[0], int(arguments.web[1]))
        except OSError as error:
            listening.problem = f"Cannot serve the web UI: {error.strerror}. Choose another --web."
    pipe.send_message(listening)
    master.relay_messages()


def _start_web_ui(environment: Environment, host: str, port: int) -> str:
    from gevent.pywsgi import WSGIServer
    from locust.stats import stats_history

    del sys.argv[1:]  # Locust's parser reads them regardless of its arguments
    environment.parsed_options = get_parser(default_config_files=[]).parse_args([], env_vars={})
    environment.web_ui = web_ui = environment.create_web_ui(host, port, delayed_start=True)
    # Bound here, since Locust would raise a bind error in a separate greenlet.
    server = WSGIServer((host, port), web_ui.app, log=None)
    server.start()
    gevent.spawn(stats_history, environment.runner)
    return f"http://{format_address(host, server.server_port)}"


class MissedSampleError(Exception):
    """The `exception` of the request event for a sample that is a miss."""


def fire_request_events(request_hook: EventHook, metric: str, report: WorkerReport) -> None:
    """Fire `request_hook` once for each sample of `metric` in `report`."""
    for value in decode_values(report.series.get(metric)).tolist():
        is_miss = value == MISS
        request_hook.fire(  # type: ignore[no-untyped-call]
            request_type=REQUEST_TYPE,
            name=metric,
            response_time=None if is_miss else round(value),
            response_length=0,
            response=None,
            context={},
            exception=MissedSampleError("failed or missing") if is_miss else None,
        )


if __name__ == "__main__":
    main()
