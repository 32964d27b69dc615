"""Decorators that convert a function to a Modifier of the MLLP service."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, cast

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from msgspec import structs

from hibiki_assets.protos import private_pool, with_imports
from reference_server.components import ServerComponents
from reference_server.errors import RpcStatusError
from reference_server.faults import registry
from reference_server.faults.modifiers import Proxy, Replacement, resolve_replacement, wrap_hook
from reference_server.faults.registry import Modifier
from reference_server.messages import Context, Handler, Message
from reference_server.mllp.accounts import Account
from reference_server.mllp.api import Api, Requests, Responses
from reference_server.mllp.auth import FRONT_SERVER, Authenticator, Caller
from reference_server.mllp.messages import SCHEMA, SERVICE, TOKEN_HEADER
from reference_server.mllp.service import MllpService, build_mllp_service
from reference_server.server.grpc_server import Service

fault = partial(registry.fault, protocol="mllp")
variant = partial(registry.variant, protocol="mllp")


@dataclass
class Call:
    """One intercepted call and the handler that it wraps."""

    api: Api
    handler: Handler
    requests: Requests
    context: Context
    shared: dict[str, Any]  # the case's state, shared by all calls
    data: dict[str, Any] = field(default_factory=dict)  # the case's state for this call

    async def iter_responses(
        self,
        on_request: Callable[[Message], Replacement] = lambda request: None,
        on_response: Callable[[Message], Replacement] = lambda response: None,
    ) -> Responses:
        async def iter_requests() -> Requests:
            async for request in self.requests:
                for item in resolve_replacement(on_request(request), request):
                    yield item

        async with aclosing(self.handler(iter_requests(), self.context)) as responses:
            async for response in responses:
                for item in resolve_replacement(on_response(response), response):
                    yield item


def _replace_service(
    wrapped: Callable[..., Any], build: Callable[[MllpService], Service]
) -> Modifier:
    @wraps(wrapped, updated=())
    def wrap_services(services: list[Service], components: ServerComponents) -> list[Service]:
        return [build(item) if isinstance(item, MllpService) else item for item in services]

    return wrap_hook("wrap_services")(wrap_services)


def intercept_rpc(rpc: str) -> Callable[[Callable[[Call], Responses]], Modifier]:
    """Handle calls of `rpc` with the decorated function."""

    def decorate(handle: Callable[[Call], Responses]) -> Modifier:
        def build(service: MllpService) -> Service:
            shared: dict[str, Any] = {}

            def wrap_handler(api: Api, inner: Handler) -> Handler:
                return lambda requests, context: handle(Call(api, inner, requests, context, shared))

            rebuilt = build_mllp_service(service.api, [*service.wrappers, (rpc, wrap_handler)])
            return replace(rebuilt, descriptor=service.descriptor)

        return _replace_service(handle, build)

    return decorate


def _make_decorator(
    side: str, rpc: str
) -> Callable[[Callable[[Call, Message], Replacement]], Modifier]:
    def decorate(hook: Callable[[Call, Message], Replacement]) -> Modifier:
        @wraps(hook)
        def handle(call: Call) -> Responses:
            return call.iter_responses(**{side: partial(hook, call)})

        return intercept_rpc(rpc)(handle)

    return decorate


on_request = _make_decorator("on_request", "Transcribe")
on_text = _make_decorator("on_response", "Transcribe")
on_login_request = _make_decorator("on_request", "GetAuthToken")
on_login = _make_decorator("on_response", "GetAuthToken")
on_system = _make_decorator("on_response", "GetTranscribeSystemsInfo")
on_listed_node = _make_decorator("on_response", "ListASRNodes")
on_removal = _make_decorator("on_response", "RemoveASRNode")


def on_rpc_error(rpc: str) -> Callable[[Callable[[RpcStatusError], Replacement]], Modifier]:
    """The function returns responses that replace the error, or raises another error."""

    def decorate(hook: Callable[[RpcStatusError], Replacement]) -> Modifier:
        @wraps(hook)
        async def handle(call: Call) -> Responses:
            try:
                async with aclosing(call.iter_responses()) as responses:
                    async for response in responses:
                        yield response
            except RpcStatusError as error:
                if (replacement := hook(error)) is None:
                    raise
                for response in replacement:
                    yield response

        return intercept_rpc(rpc)(handle)

    return decorate


def with_authenticator(wrap: Callable[[Authenticator], object]) -> Modifier:
    """Build the service with the decorated Proxy around its authenticator."""

    def build(service: MllpService) -> Service:
        api = replace(
            service.api, authenticator=cast(Authenticator, wrap(service.api.authenticator))
        )
        return replace(build_mllp_service(api, service.wrappers), descriptor=service.descriptor)

    return _replace_service(wrap, build)


def with_account(get_overrides: Callable[[Account], dict[str, Any]]) -> Modifier:
    """Override the returned fields in the account of every authenticated user."""

    @wraps(get_overrides, updated=())
    class AccountProxy(Proxy):
        def authenticate(self, context: Context) -> Caller:
            caller: Caller = self.inner.authenticate(context)
            account = structs.replace(caller.account, **get_overrides(caller.account))
            return caller if caller is FRONT_SERVER else Caller(caller.name, account)

    return with_authenticator(AccountProxy)


def get_token(context: Context) -> str:
    return str(dict(context.invocation_metadata() or ()).get(TOKEN_HEADER, ""))


def with_schema(change: Callable[[FileDescriptorProto], None]) -> Modifier:
    """Modify the schema used for reflection."""

    def build(service: MllpService) -> Service:
        files = with_imports([SCHEMA])
        change(files[0])
        return replace(service, descriptor=private_pool(files).FindServiceByName(SERVICE.full_name))

    return _replace_service(change, build)


def has_token(response: Message) -> bool:
    """Detect the token delimiters that the bundled scenarios use."""
    return any(mark in response.hyp_novar for mark in "<{#")
