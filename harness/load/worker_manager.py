"""Starts the Locust master and the local workers, registers all workers, and carries messages."""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import msgspec
import psutil

from harness.load import ipc
from harness.results.profile import Profile
from harness.support.addresses import LOOPBACK, WILDCARD_HOSTS
from harness.support.errors import SetupError, UsageError
from harness.support.redaction import register_secret
from harness.support.subprocesses import ChildProcess, build_python_command

logger = logging.getLogger(__name__)

LOCAL_START_TIMEOUT_S = 120
REMOTE_START_TIMEOUT_S = 1800  # a remote worker may first decode hours of audio
RECEIVE_TIMEOUT_S = 0.5
RESERVED_FILE_COUNT = 64
NICENESS_INCREMENT = 10  # leaves a process a tenth of a busy core

# A core sends about 2,000 streams with chunks of this size; the rest is margin for slower cores.
STREAMS_PER_WORKER = 500
REFERENCE_CHUNK_MS = 100


@dataclass(frozen=True)
class WorkerOptions:
    local: int = 1
    remote: int = 0
    bind: tuple[str, int] = (LOOPBACK, 0)
    web: tuple[str, int] | None = None
    max_local: int = 0  # local workers are added up to this count when a profile requires them
    shared_key: str | None = field(default=None, repr=False)


class WorkerManager:
    """The child processes exit when their standard input closes, so none outlives this process."""

    def __init__(self, options: WorkerOptions, print_line: Callable[[str], None]) -> None:
        self.workers: list[str] = []  # ready, and not removed
        self._options = options
        self._print_line = print_line
        self._queue: asyncio.Queue[tuple[str, ipc.WorkerMessage]] = asyncio.Queue()
        self._children: list[ChildProcess] = []  # the master, then the local workers
        self._local_workers: dict[str, ChildProcess] = {}
        self._registered_workers: set[str] = set()
        self._open_file_limits: dict[str, int] = {}
        self._shared_key = options.shared_key or secrets.token_hex(32)

    async def __aenter__(self) -> Self:
        """Returns at once, so that the master starts while the target is being connected."""
        web = ("--web", *self._options.web) if self._options.web else ()
        command = build_python_command("harness.load.master", "--bind", *self._options.bind, *web)
        self._master = await ChildProcess.start(command)
        self._children.append(self._master)
        self._reader = asyncio.create_task(self._read_messages())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reader.cancel()
        await asyncio.gather(self._reader, return_exceptions=True)
        await asyncio.gather(*(child.close() for child in self._children))

    async def register_workers(self, setup: ipc.WorkerSetup, variables: Mapping[str, str]) -> None:
        """Waits until all workers are ready. Local workers get the environment `variables`."""
        self._setup = setup
        self._environment = {**os.environ, **variables, ipc.KEY_VARIABLE: self._shared_key}
        await self._wait_for_workers(self._options.local + self._options.remote)

    async def add_required_workers(self, profile: Profile) -> None:
        """Starts the additional local workers that `profile` requires, and waits for them."""
        if added_count := self._count_missing_workers(profile):
            await self._start_local_workers(added_count)
            await self._wait_for_workers(len(self.workers) + added_count)

    def check_open_files(self, profile: Profile) -> None:
        peak_count = profile.streams + 5 * math.sqrt(profile.streams) * (profile.shape == "poisson")
        worker_count = len(self.workers) + self._count_missing_workers(profile)
        socket_count = math.ceil(peak_count / profile.streams_per_connection / worker_count)
        required_count = socket_count + RESERVED_FILE_COUNT
        for worker in self.workers:
            if (limit := self._open_file_limits[worker]) < required_count:
                raise SetupError(
                    f"{profile.streams} streams need {required_count} open files in each worker, "
                    f"and the limit on {get_worker_host(worker)} is {limit}. "
                    "Raise `ulimit -n`, or add --workers."
                )

    def send(self, worker: str, message: ipc.CoordinatorMessage) -> None:
        if not self._master.stdin.is_closing():
            self._master.stdin.write(ipc.encode_frame(worker, ipc.encode_message(message)))

    async def receive(self) -> tuple[str, ipc.WorkerMessage | None]:
        """Returns the sender ("" for the master) and the message (None after a timeout).

        Raises SetupError if the master has exited.
        """
        if self._reader.done() and self._queue.empty():
            self._reader.result()
        try:
            async with asyncio.timeout(RECEIVE_TIMEOUT_S):
                return await self._queue.get()
        except TimeoutError:
            return "", None

    @property
    def has_queued_messages(self) -> bool:
        return not self._queue.empty()

    def has_exited(self, worker: str) -> bool:
        return worker in self._local_workers and self._local_workers[worker].returncode is not None

    def remove_worker(self, worker: str) -> None:
        """Also stops `worker`, so that it adds no load if it recovers."""
        self.workers.remove(worker)
        self.send(worker, ipc.StopStage())
        if worker in self._local_workers:
            self._local_workers[worker].kill()

    def get_overhead_cpu_s(self) -> float:
        """Returns the CPU time of this process and the master."""
        with contextlib.suppress(psutil.Error):
            return time.process_time() + sum(psutil.Process(self._master.pid).cpu_times()[:2])
        return time.process_time()

    def _count_missing_workers(self, profile: Profile) -> int:
        required_count = min(count_required_workers(profile), self._options.max_local)
        return max(required_count - len(self._local_workers), 0)

    async def _start_local_workers(self, count: int) -> None:
        arguments = ["worker", "--master", self._master_address, "--supervised"]
        arguments += [f"--rules={file.path}" for file in self._setup.rule_files]
        arguments += ["--verbose"] if logger.isEnabledFor(logging.DEBUG) else []
        for _ in range(count):
            command = build_python_command("harness", *arguments)
            self._children.append(await ChildProcess.start(command, self._environment))

    async def _wait_for_workers(self, expected_count: int) -> None:
        nonces: dict[str, bytes] = {}
        timeout_s = REMOTE_START_TIMEOUT_S if self._options.remote else LOCAL_START_TIMEOUT_S
        deadline = time.monotonic() + timeout_s
        removed = [child for name, child in self._local_workers.items() if name not in self.workers]
        while len(self.workers) < expected_count:
            worker, message = await self.receive()
            match message:
                case ipc.MasterListening() if not worker:
                    await self._handle_master_listening(message)
                case ipc.Challenge(nonce):
                    nonces[worker] = nonce
                case ipc.RegisterWorker(pid) if self._register_worker(worker, pid):
                    self._send_setup(worker, nonces.get(worker, b""))
                case ipc.WorkerReady(open_file_limit, problem) if (
                    worker in self._registered_workers
                ):
                    if problem:
                        host = get_worker_host(worker)
                        raise SetupError(f"The worker on {host} cannot run: {problem}")
                    logger.debug("Worker %s is ready", worker)
                    self._open_file_limits[worker] = open_file_limit
                    self.workers.append(worker)
            if any(c.returncode is not None and c not in removed for c in self._children):
                raise SetupError("A Locust process exited before the load began.")
            if time.monotonic() > deadline:
                raise SetupError(
                    f"{len(self.workers)} of {expected_count} workers were ready after the "
                    f"timeout of {timeout_s} s."
                )
        self._lower_process_priority()

    async def _handle_master_listening(self, master: ipc.MasterListening) -> None:
        if master.problem:
            raise UsageError(master.problem)
        host, remote_count = self._options.bind[0], self._options.remote
        is_wildcard = host in WILDCARD_HOSTS
        self._master_address = f"{LOOPBACK if is_wildcard else host}:{master.port}"
        await self._start_local_workers(self._options.local)
        if master.web_url:
            self._print_line(f"Locust's web UI is at {master.web_url}")
        if remote_count:
            address = f"THIS_HOST:{master.port}" if is_wildcard else self._master_address
            self._print_line(
                f"Waiting for {remote_count} of: hibiki-harness worker --master {address}"
            )

    def _register_worker(self, worker: str, pid: int) -> bool:
        """Returns False for a remote worker beyond the expected count."""
        # A process on another host can have the same pid as a child.
        for child in self._children[1:] if get_worker_host(worker) == socket.gethostname() else ():
            if child.pid == pid and child not in self._local_workers.values():
                self._local_workers[worker] = child
        remote_count = len(self._registered_workers - self._local_workers.keys())
        if is_accepted := worker in self._local_workers or remote_count < self._options.remote:
            self._registered_workers.add(worker)
        return is_accepted

    def _send_setup(self, worker: str, nonce: bytes) -> None:
        digest = ipc.compute_digest(self._shared_key, nonce, ipc.encode_message(self._setup))
        self.send(worker, ipc.Proof(digest))
        self.send(worker, self._setup)

    def _lower_process_priority(self) -> None:
        """With no spare core, aggregation would delay a worker's sends once a second."""
        if len(self._local_workers) >= (os.process_cpu_count() or 1):
            niceness = os.nice(NICENESS_INCREMENT)
            with contextlib.suppress(OSError):  # `receive` reports a master that has exited
                os.setpriority(os.PRIO_PROCESS, self._master.pid, niceness)

    async def _read_messages(self) -> None:
        output = self._master.stdout
        while True:
            try:
                size = int.from_bytes(await output.readexactly(ipc.LENGTH_BYTES))
                worker, data = ipc.decode_frame(await output.readexactly(size))
                message = ipc.decode_worker_message(data)
            except asyncio.IncompleteReadError:
                raise SetupError("The Locust master exited.") from None
            except msgspec.MsgspecError:
                continue  # the sender is not a hibiki-harness worker
            if not isinstance(message, ipc.EncryptedSecret):
                self._queue.put_nowait((worker, message))
            elif worker in self._registered_workers and (
                secret := message.decrypt(self._shared_key)
            ):
                # Not queued: it must be registered even if the run is already ending.
                register_secret(secret)


def get_worker_host(worker: str) -> str:
    """Locust's id for a worker is its host name, an underscore and a random suffix."""
    return worker.rpartition("_")[0]


def count_required_workers(profile: Profile) -> int:
    """Smaller chunks cost more; larger ones save little, since the responses stay the same."""
    stream_weight = max(REFERENCE_CHUNK_MS / profile.chunk_ms, 1)
    return math.ceil(profile.streams * stream_weight / STREAMS_PER_WORKER)


def count_allowed_workers(core_count: int, is_target_local: bool) -> int:
    """A target on this machine keeps half of the cores."""
    return max(core_count // 2, 1) if is_target_local else core_count
