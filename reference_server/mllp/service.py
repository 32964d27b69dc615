"""The MLLPStreaming gRPC service, with the RPC names of the specification and of client 1.0.1."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from reference_server.errors import RpcStatusError
from reference_server.messages import Context, Handler, Message
from reference_server.mllp.api import Api, Requests, Responses
from reference_server.mllp.messages import SERVICE, pb
from reference_server.server.grpc_server import Service, wrap_stream_handler

type HandlerWrapper = tuple[str, Callable[[Api, Handler], Handler]]  # keyed by RPC name


@dataclass(frozen=True)
class MllpService(Service):
    """Retains its constructor arguments, so that an extension can build a modified copy."""

    api: Api
    wrappers: Sequence[HandlerWrapper]


def build_mllp_service(api: Api, wrappers: Sequence[HandlerWrapper] = ()) -> MllpService:
    handlers = api.get_handlers()
    for name, wrap in wrappers:
        handlers[name] = wrap(api, handlers[name])

    async def list_systems_v2(requests: Requests, context: Context) -> Responses:
        async for row in handlers["GetTranscribeSystemsInfo"](requests, context):
            yield pb.S2TInfoResponse(info=row.info, id=row.id, slots=row.num_decoders_available)

    aliases: dict[str, Handler] = {
        "AuthToken": handlers["GetAuthToken"],
        "Speech2TextInfo": list_systems_v2,
        "Speech2Text": handlers["Transcribe"],
    }
    methods: dict[str, Callable[..., Any]] = {}
    for name, handler in {**handlers, **aliases}.items():
        method = SERVICE.methods_by_name[name]
        if method.client_streaming:
            methods[name] = wrap_stream_handler(handler, api.components.idle_timeout_s)
        else:
            methods[name] = _wrap_unary_request(handler, server_streaming=method.server_streaming)
    return MllpService(SERVICE, methods, api, wrappers)


def _wrap_unary_request(handler: Handler, *, server_streaming: bool) -> Callable[..., Any]:
    async def handle_request(request: Message, context: Context) -> Message | None:
        async def iter_requests() -> AsyncIterator[Message]:
            yield request

        try:
            async with aclosing(handler(iter_requests(), context)) as responses:
                async for response in responses:
                    if not server_streaming:
                        return response
                    await context.write(response)
        except RpcStatusError as error:
            await context.abort(error.code, str(error))
        return None

    return handle_request
