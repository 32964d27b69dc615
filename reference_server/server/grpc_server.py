"""The gRPC server, with health and reflection, and the adapter for stream handlers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import text_format
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from hibiki_assets.protos import private_pool, with_imports
from reference_server.errors import RpcStatusError, SetupError
from reference_server.limits import MAX_MESSAGE_BYTES, UNREAD_AUDIO_BYTES
from reference_server.messages import Context, Handler, Message
from reference_server.telemetry import STREAMS, log

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # otherwise a second server could bind the same port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Use a fixed window: an adaptive one would buffer minutes of audio before backpressure.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", UNREAD_AUDIO_BYTES),
    # Detect dead clients, and allow clients to ping an idle stream at any rate.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # Queue a burst of new calls; by default gRPC starts to reject them at 1,000.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
]

_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


@dataclass(frozen=True)
class Service:
    descriptor: ServiceDescriptor
    methods: Mapping[str, Callable[..., Any]]  # grpc.aio method handlers, by RPC name


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class RpcServer:
    def __init__(self, services: Sequence[Service]) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._service_names = [service.descriptor.full_name for service in services]
        health_service = Service(
            health_pb2.DESCRIPTOR.services_by_name["Health"],
            {"Check": self._health.Check, "Watch": self._health.Watch},
        )
        all_services = [*services, health_service]
        for service in [*all_services, *_build_reflection_services(all_services)]:
            self._add_service(service)

    async def start(self, host: str, port: int) -> int:
        try:
            bound_port = self._server.add_insecure_port(format_address(host, port))
        except RuntimeError:
            raise SetupError(
                f"cannot listen on {format_address(host, port)}: it is in use or not an address of "
                "this machine. Change --port or --host"
            ) from None
        for name in self._service_names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return bound_port

    async def report_not_serving(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    def _add_service(self, service: Service) -> None:
        handlers = {}
        for name, handler in service.methods.items():
            method = service.descriptor.methods_by_name[name]
            handlers[name] = _HANDLER_KINDS[method.client_streaming, method.server_streaming](
                handler,
                request_deserializer=GetMessageClass(method.input_type).FromString,
                response_serializer=lambda message: message.SerializeToString(),
            )
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.descriptor.full_name, handlers)]
        )


def _build_reflection_services(services: Sequence[Service]) -> list[Service]:
    """Serve v1 and v1alpha (one wire format). grpcio-reflection provides only v1alpha."""
    files = with_imports(service.descriptor.file for service in services)
    v1alpha = FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    v1 = text_format.Parse(str(v1alpha).replace("v1alpha", "v1"), FileDescriptorProto())
    pool = private_pool([*files, v1alpha, v1])
    schemas = [pool.FindServiceByName(f"{file.package}.ServerReflection") for file in (v1, v1alpha)]
    names = [service.descriptor.full_name for service in services]
    servicer = reflection.aio.ReflectionServicer(names + [d.full_name for d in schemas], pool)

    async def handle(requests: AsyncIterator[Message], context: Context) -> AsyncIterator[Message]:
        parse_request = reflection_pb2.ServerReflectionRequest.FromString
        converted = (parse_request(request.SerializeToString()) async for request in requests)
        async for response in servicer.ServerReflectionInfo(converted, context):
            yield response

    return [Service(descriptor, {"ServerReflectionInfo": handle}) for descriptor in schemas]


def wrap_stream_handler(handler: Handler, idle_timeout_s: float) -> Callable[..., Awaitable[None]]:
    """Adapt `handler` to a grpc.aio stream method, with status, write timeout and metrics."""

    async def serve(requests: AsyncIterator[Message], context: Context) -> None:
        code, details = StatusCode.CANCELLED, ""
        try:
            await _write_responses(handler, _read_until_closed(requests), context, idle_timeout_s)
            code = StatusCode.OK
        except RpcStatusError as error:
            code, details = error.code, str(error)
        except Exception:
            log.exception("the stream failed")
            code, details = StatusCode.INTERNAL, "internal error; see the server log"
        finally:
            STREAMS.labels(code.name).inc()
            log.info("closed: %s %s", code.name, details)
        if code is not StatusCode.OK:
            await context.abort(code, details)

    return serve


async def _read_until_closed(requests: AsyncIterator[Message]) -> AsyncIterator[Message]:
    async for request in requests:
        yield request
    # A cancellation, an expired deadline and an oversized message first appear as a half-close.
    # Wait for gRPC to cancel the call's task, so that they are not counted as OK.
    await asyncio.sleep(0.05)


async def _write_responses(
    handler: Handler, requests: AsyncIterator[Message], context: Context, timeout_s: float
) -> None:
    # aclosing releases the stream's slot immediately, without waiting for garbage collection.
    async with aclosing(handler(requests, context)) as responses:
        async for response in responses:
            try:
                async with asyncio.timeout(timeout_s):
                    await context.write(response)
            except TimeoutError:
                message = f"the client read no response for {timeout_s:g} s (--idle-timeout)"
                raise RpcStatusError(StatusCode.RESOURCE_EXHAUSTED, message) from None
            except grpc.aio.InternalError:  # the client disconnected during the write
                raise RpcStatusError(StatusCode.CANCELLED, "client disconnected") from None
