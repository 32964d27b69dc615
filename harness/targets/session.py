"""Opens a session with a target: starts it if necessary, connects, and reads its schema."""

import asyncio
import logging
import shlex
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gevent
import grpc
import msgspec
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from harness.core.executor import CallSpec, ScriptExecutor
from harness.core.settings import EvaluationSettings
from harness.core.transport import build_request_metadata
from harness.protobuf.schema import Schema, find_undefined_types, list_renamable_names, read_schema
from harness.protocol.base import (
    CallRunner,
    Protocol,
    ProtocolClient,
    ProtocolConfig,
    ProtocolSetup,
    ServerHandle,
    execute_call,
)
from harness.results.common import TargetInfo
from harness.support.addresses import Endpoint
from harness.support.errors import SetupError, UsageError, format_suggestion
from harness.support.redaction import SecretRedactor
from harness.support.subprocesses import ServerProcess, build_server_command
from harness.targets.config import BUNDLED, Target
from harness.transports.grpcio import open_channel
from harness.transports.http2 import ConnectError, Pacer, Pool
from hibiki_assets import PROTOS
from hibiki_assets.protos import bundled

logger = logging.getLogger(__name__)

ENGINE_HEADER = "x-hibiki-engine"
SPAWN_TIMEOUT_S = 120.0
POLL_INTERVAL_S = 0.2
HEALTH_TIMEOUT_S = 3.0
# From a proxy whose backend is down, or a server that is still starting.
_UNAVAILABLE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
REFLECTION_VERSIONS = ("v1", "v1alpha")  # their messages are identical

Health = Literal["serving", "not-serving", "unavailable", "unknown"]


@dataclass(frozen=True, kw_only=True)
class SessionConfig:
    command: str  # recorded in the result
    protocol: Protocol
    target: Target
    protocol_config: ProtocolConfig
    timeout_scale: float = 1.0
    evaluates_speech: bool = True
    allow: Sequence[str] = ()  # of the protocol's `guarded_needs`
    faults: Sequence[str] = ()  # for the bundled server
    spawn: str | None = None
    wait_s: float = 0.0  # for the target to start
    server_log: Path | None = None
    on_server_output: Callable[[str], None] = lambda text: None  # until the server is ready


class TargetSession:
    """`connect` fills in `info` step by step, so that a failed set-up can be reported."""

    client: ProtocolClient  # set by `connect`

    def __init__(self, config: SessionConfig) -> None:
        self.config = config
        self.protocol = config.protocol
        self.target = target = config.target
        self.endpoint = target.endpoint
        self.thresholds = target.bounds.scale(config.timeout_scale)
        self.server: ServerProcess | None = None
        self.user_schema: Schema | None = None  # from --proto, or the bundled server's own
        self.reflected_schema: Schema | None = None
        self.info = TargetInfo(name=target.name, tls=target.endpoint.tls is not None)
        self._is_bundled = config.protocol_config.server_kind == "bundled"
        # The bundled server has no other users, so every side effect is allowed.
        self.allowed = set(self.protocol.guarded_needs if self._is_bundled else config.allow)
        self._redactor = SecretRedactor.from_endpoint(target.endpoint)
        self._wait_s = config.wait_s or (SPAWN_TIMEOUT_S if config.spawn else 0)
        self._startup_deadline = 0.0
        self._record_engine(config.protocol_config.engine)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        """Set `client`. Every process that was started is stopped on exit."""
        config, configured_schema = self.config, self._read_configured_schema()
        async with AsyncExitStack() as stack:
            setup = await self.protocol.set_up(config.protocol_config, self._redactor, stack)
            server = await self._start_server(setup, stack)
            self.info.address = self.endpoint.address
            logger.info("Connecting to %s", self.endpoint.address)
            await self._wait_until_reachable()
            schema = await self._select_schema(configured_schema)
            self.info.schema_source = schema.source
            logger.info("Using the schema from %s", schema.source)
            options = self.protocol.resolve_options(config.protocol_config, server.ready_message)
            settings = EvaluationSettings(self.thresholds, config.evaluates_speech, options)
            self.client = setup.create_client(schema, self.endpoint, settings, server)
            await self._wait_for_service()
            yield

    async def open(self, execute: CallRunner | None = None) -> None:
        """Run the control stream, and record the engine that its response headers name."""

        async def execute_control_call(call_spec: CallSpec) -> ScriptExecutor:
            executor = await (execute or partial(execute_call, endpoint=self.endpoint))(call_spec)
            self._record_engine(str(dict(executor.headers).get(ENGINE_HEADER, "")))
            return executor

        await self.client.open(execute_control_call)

    async def probe(self) -> None:
        """Raises SetupError unless the target accepts a connection."""
        await asyncio.to_thread(probe_endpoint, self.endpoint, self.thresholds.connect_s)

    async def restart_if_stopped(self) -> None:
        """Restart the managed server if a scenario stopped it."""
        if self.server is not None and self.server.is_stop_requested:
            await self._restart()

    def _record_engine(self, engine: str) -> None:
        if engine:
            self.info.engine = self._redactor.redact_text(engine)[:80]
            self.info.simulated = "simulated" in engine

    def _read_configured_schema(self) -> Schema | None:
        target = self.target
        if target.renames:
            valid_names = list_renamable_names(bundled(self.protocol.proto_file))
            for name in target.renames.keys() - valid_names:
                raise UsageError(
                    f"{target.name}: [rename] key '{name}' is not a service, method or field in "
                    f"{self.protocol.proto_file}. {format_suggestion(name, valid_names)}"
                )
        if target.proto is None:
            return None
        is_bundled = target.proto == BUNDLED
        path = PROTOS / self.protocol.proto_file if is_bundled else Path(target.proto)
        files = read_schema(path, [Path(directory) for directory in target.include])
        source = str(path) if path.is_fifo() else path.name
        return Schema(files, "the bundled proto" if is_bundled else source, target.renames)

    async def _start_server(self, setup: ProtocolSetup, stack: AsyncExitStack) -> ServerHandle:
        config = self.config
        if self._is_bundled:
            command = build_server_command(config.protocol_config.engine)
            command += [*setup.server_arguments, *(f"--fault={name}" for name in config.faults)]
        elif config.spawn:
            command = _split_command(config.spawn)
            if await self._is_reachable():
                raise SetupError(
                    f"Something already listens on {self.endpoint.address}, and would be tested "
                    "instead of the --spawn server. Stop it, or choose another port."
                )
        else:
            return ServerHandle({}, restart=None)
        self.server = ServerProcess(
            command,
            setup.server_environment,
            config.server_log,
            config.on_server_output,
            self._redactor,
        )
        stack.push_async_callback(self.server.stop)
        return ServerHandle(await self._start_process(self.server), self._restart)

    async def _start_process(self, server: ServerProcess) -> dict[str, Any]:
        """Return the bundled server's ready message, which is empty for a spawned server."""
        await server.start(announces=self._is_bundled)
        if not self._is_bundled:
            return {}
        ready = await server.read_ready_message()
        self.endpoint = msgspec.structs.replace(self.endpoint, port=ready["port"])
        # A restarted server must listen on the same ports.
        server.command += [f"--port={ready['port']}", f"--http-port={ready['http_port']}"]
        return ready

    async def _restart(self) -> None:
        assert self.server is not None
        await self.server.stop()
        await self._start_process(self.server)
        await self._wait_until_reachable()
        await self._wait_for_service()

    async def _is_reachable(self) -> bool:
        try:
            await self.probe()
        except ConnectError:
            return False
        return True

    async def _wait_until_reachable(self) -> None:
        self._startup_deadline = time.monotonic() + self._wait_s
        while True:
            try:
                await self.probe()
                break
            except ConnectError:
                if not await self._sleep_before_retry():
                    raise
        await self._wait_for_health("")

    async def _wait_for_service(self) -> None:
        await self._wait_for_health(self.client.schema.get_service(self.protocol.service).full_name)
        if self.server:
            self.server.mark_started()

    async def _wait_for_health(self, service_name: str) -> None:
        """Raises SetupError if the health of `service_name` is NOT_SERVING at the deadline."""
        if self._is_bundled:  # its ready message has already been read
            return
        while True:
            health = await asyncio.to_thread(check_health, self.endpoint, service_name)
            if health in ("serving", "unknown") or not await self._sleep_before_retry():
                break
        if health == "not-serving":
            raise SetupError(
                f"The health service of {self.endpoint.address} reports NOT_SERVING for "
                f"{service_name or 'the server'} after {self._wait_s:g} s. "
                "If the server is still starting, allow more time with --wait DURATION."
            )

    async def _sleep_before_retry(self) -> bool:
        """Return False after the startup deadline. Raises SetupError if the server exited."""
        if self.server:
            await self.server.raise_if_exited()
        if time.monotonic() >= self._startup_deadline:
            return False
        await asyncio.sleep(POLL_INTERVAL_S)
        return True

    async def _select_schema(self, configured_schema: Schema | None) -> Schema:
        renames = self.target.renames
        service = renames.get(self.protocol.service, self.protocol.service)
        if self.target.proto != BUNDLED or self._is_bundled:
            self.user_schema = configured_schema
        try:
            files, version = await asyncio.to_thread(
                fetch_schema, self.endpoint, service, self.thresholds.connect_s
            )
        except NoReflectionError as error:
            if configured_schema is None:
                raise SetupError(
                    f"{self.endpoint.address} gave no schema by reflection ({error}). Give its "
                    "schema with --proto FILE, or --proto bundled if it uses the bundled proto."
                ) from error
            return configured_schema
        reflected = Schema(files, f"reflection {version}", renames)
        if configured_schema is None or reflected.has_service(self.protocol.service):
            self.reflected_schema = reflected
        return configured_schema or reflected


def _split_command(command: str) -> list[str]:
    try:
        return shlex.split(command) or [command]
    except ValueError as error:
        raise UsageError(f"--spawn: {error}.") from error


def probe_endpoint(endpoint: Endpoint, timeout_s: float) -> None:
    """Raises SetupError. Call it in a thread that runs no asyncio loop.

    It uses the load transport, because grpcio's connection errors do not name their cause.
    """
    pool = Pool(endpoint, Pacer(), connect_timeout_s=timeout_s)
    try:
        pool.connect()
    finally:
        pool.close()
        gevent.get_hub().destroy(destroy_loop=True)


def check_health(endpoint: Endpoint, service_name: str) -> Health:
    """An empty `service_name` denotes the server. "unknown" means that it reported no status."""
    with open_channel(endpoint) as channel:
        try:
            response = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service_name),
                timeout=HEALTH_TIMEOUT_S,
                metadata=tuple(build_request_metadata(endpoint)),
            )
        except grpc.RpcError as error:
            return "unavailable" if error.code() in _UNAVAILABLE_CODES else "unknown"
    if response is None:  # status OK with no message
        return "unknown"
    if response.status == response.NOT_SERVING:
        return "not-serving"
    return "serving" if response.status == response.SERVING else "unknown"


class NoReflectionError(Exception):
    """The message describes the server's response to the reflection request."""


def fetch_schema(
    endpoint: Endpoint, service_name: str, timeout_s: float
) -> tuple[list[FileDescriptorProto], str]:
    """The files of `service_name` (of every service if it is absent), and the protocol version."""
    deadline = time.monotonic() + timeout_s
    failure = ""
    with open_channel(endpoint) as channel:
        for version in REFLECTION_VERSIONS:
            try:
                client = _ReflectionClient(channel, version, endpoint, deadline)
                return client.fetch_files(service_name), version
            except grpc.RpcError as error:
                status = f"{error.code().name}: {error.details()}"
                failure = SecretRedactor.from_endpoint(endpoint).redact_text(status)[:300]
            except DecodeError, StopIteration:
                failure = "the response is not a ServerReflectionResponse"
    raise NoReflectionError(failure)


class _ReflectionClient:
    def __init__(
        self, channel: grpc.Channel, version: str, endpoint: Endpoint, deadline: float
    ) -> None:
        self._method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        )
        self._metadata = tuple(build_request_metadata(endpoint))
        self._deadline = deadline

    def fetch_files(self, service_name: str) -> list[FileDescriptorProto]:
        listing = self._send_request(list_services="").list_services_response
        service_names = [service.name for service in listing.service]
        matching_names = [
            name for name in service_names if service_name in (name, name.rpartition(".")[2])
        ]
        files: dict[str, FileDescriptorProto] = {}
        pending = {("file_containing_symbol", name) for name in matching_names or service_names}
        requested: set[tuple[str, str]] = set()
        last_error: grpc.RpcError | None = None
        while pending:
            requested |= pending
            for key, name in sorted(pending):
                try:
                    response = self._send_request(**{key: name}).file_descriptor_response
                except grpc.RpcError as error:  # field mapping fails if the file was needed
                    last_error = error
                    continue
                for serialised in response.file_descriptor_proto:
                    file = FileDescriptorProto.FromString(serialised)
                    files[file.name] = file
            # A server need not send a file's imports with it, or list them in `dependency`.
            imports = {name for file in files.values() for name in file.dependency} - files.keys()
            pending = {("file_by_filename", name) for name in imports} - requested
            if not pending:
                symbols = find_undefined_types(files.values())
                pending = {("file_containing_symbol", name) for name in symbols} - requested
        if last_error and not files:
            raise last_error
        return list(files.values())

    def _send_request(self, **fields: str) -> reflection_pb2.ServerReflectionResponse:
        request = reflection_pb2.ServerReflectionRequest(**fields).SerializeToString()
        timeout_s = max(self._deadline - time.monotonic(), 0.001)
        responses = self._method(iter([request]), timeout=timeout_s, metadata=self._metadata)
        try:
            return reflection_pb2.ServerReflectionResponse.FromString(next(responses))
        finally:
            responses.cancel()
