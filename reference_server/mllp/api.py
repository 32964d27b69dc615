"""The six MLLP RPCs. All have the Handler signature, so that one wrapper fits any of them."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from reference_server.components import ServerComponents
from reference_server.messages import ENGINE_HEADER, Context, Handler, Message
from reference_server.mllp.auth import FRONT_SERVER, Authenticator, Caller, require_admin
from reference_server.mllp.decoder_pool import DecoderPool
from reference_server.mllp.messages import INSTANCE_HEADER, StatusError, pb
from reference_server.mllp.node import NodeError
from reference_server.mllp.request_reader import RequestReader
from reference_server.mllp.usage import Usage
from reference_server.telemetry import log

Requests = AsyncIterator[Message]
Responses = AsyncGenerator[Message]


@dataclass(frozen=True)
class Api:
    components: ServerComponents
    authenticator: Authenticator
    usage: Usage
    pool: DecoderPool

    def get_handlers(self) -> dict[str, Handler]:
        return {
            "GetAuthToken": self.log_in,
            "GetTranscribeSystemsInfo": self.list_systems,
            "Transcribe": self.transcribe,
            "AddASRNode": self.add_node,
            "ListASRNodes": self.list_nodes,
            "RemoveASRNode": self.remove_node,
        }

    async def log_in(self, requests: Requests, context: Context) -> Responses:
        request = await anext(requests)
        if login := self.authenticator.log_in(request.user, request.password):
            yield pb.AuthTokenResponse(auth_token=login[0], expiry_date=login[1])
        else:
            log.info("rejected an MLLP login")  # omit the user: it may be a password
            yield pb.AuthTokenResponse(code="ERR")

    async def list_systems(self, requests: Requests, context: Context) -> Responses:
        caller = self.authenticator.authenticate(context)
        if caller is FRONT_SERVER:
            self.components.limiter.check_open()
            await context.send_initial_metadata(((INSTANCE_HEADER, self.pool.instance),))
        for system_id, system in self.pool.get_systems(caller).items():
            providers = self.pool.get_providers(caller, system)
            language = {"code": system.language, "text": system.language_name}
            yield pb.TranscribeSystemsInfoResponse(
                info={"id": system.tag, "langs": [language]},
                num_decoders=sum(provider.total for provider in providers),
                num_decoders_available=sum(provider.available for provider in providers),
                id=system_id,
            )

    async def transcribe(self, requests: Requests, context: Context) -> Responses:
        """The token is checked only at the start, so a stream continues after it expires."""
        caller = self.authenticator.authenticate(context)
        self.usage.check_limits(caller)
        reader = RequestReader(requests, self.components.idle_timeout_s)
        try:
            with self.components.limiter.register_stream(reader):
                if (system_id := await reader.read_system_id()) is not None:
                    async with aclosing(
                        self._decode(caller, system_id, reader, context)
                    ) as responses:
                        async for response in responses:
                            yield response
            if reader.end_error is not None:
                raise reader.end_error
        except StatusError as error:
            log.info("%s: %s", error.code, error)
            yield error.to_response()

    async def _decode(
        self, caller: Caller, system_id: int, reader: RequestReader, context: Context
    ) -> Responses:
        async with self.pool.acquire_decoder(caller, system_id) as decoder:
            with self.usage.track_stream(caller):
                await context.send_initial_metadata(((ENGINE_HEADER, decoder.engine),))
                log.info(
                    "opened: MLLP system %d, for %r", system_id, caller.name or "a front server"
                )
                requests = reader.iter_requests(caller, self.usage.consume_quota)
                async with aclosing(decoder.run(requests)) as responses:
                    async for response in responses:
                        yield response

    async def add_node(self, requests: Requests, context: Context) -> Responses:
        yield pb.AddASRNodeResponse(**await self._update(self.pool.add, requests, context))

    async def remove_node(self, requests: Requests, context: Context) -> Responses:
        yield pb.RemoveASRNodeResponse(**await self._update(self.pool.remove, requests, context))

    async def list_nodes(self, requests: Requests, context: Context) -> Responses:
        require_admin(self.authenticator.authenticate(context))
        for host, port in list(self.pool.nodes):
            yield pb.ListASRNodesResponse(host=host, port=port)

    async def _update(
        self, change: Callable[[str, int], Awaitable[None]], requests: Requests, context: Context
    ) -> dict[str, str]:
        require_admin(self.authenticator.authenticate(context))
        request = await anext(requests)
        try:
            await change(request.host, request.port)
        except NodeError as error:
            return {"code": "ERR", "details": str(error)}
        return {"code": "OK"}
