"""Client for another reference server that provides decoders to this one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc

from reference_server.messages import ENGINE_HEADER, Message
from reference_server.mllp.decoders import Decoder, NoDecoderError, System
from reference_server.mllp.messages import (
    INSTANCE_HEADER,
    NODE_KEY_HEADER,
    SERVICE,
    StatusError,
    pb,
)
from reference_server.server.grpc_server import format_address
from reference_server.telemetry import log

POLL_INTERVAL_S = 0.5
RPC_TIMEOUT_S = 3.0
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Keepalive detects a hung or unreachable node, which does not close its socket.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CALL_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class NodeError(Exception):
    """A node cannot be added or removed. The message is returned to the admin."""


class Node:
    """`total` is 0 while the node is unreachable, and is restored when it responds."""

    def __init__(self, host: str, port: int, key: str) -> None:
        self.address = format_address(host, port)
        self.instance = ""  # identifies the process under any host name
        self.systems: dict[str, System] = {}
        self.total = 0
        self._ids: dict[str, int] = {}  # the node's system ids, by tag
        self._in_use = self._used_by_others = 0
        self._removed = False
        self._metadata = ((NODE_KEY_HEADER, key),)
        self._channel = grpc.aio.insecure_channel(f"dns:///{self.address}", _CHANNEL_OPTIONS)

    @property
    def available(self) -> int:
        return max(0, self.total - self._used_by_others - self._in_use)

    async def refresh(self) -> None:
        """Update the systems and decoder counts, or raise NodeError."""
        initial_in_use = self._in_use
        rpc: Any = self._channel.unary_stream(
            f"/{SERVICE.full_name}/GetTranscribeSystemsInfo",
            response_deserializer=pb.TranscribeSystemsInfoResponse.FromString,
        )
        call = rpc(b"", metadata=self._metadata, timeout=RPC_TIMEOUT_S)
        try:
            rows = [row async for row in call if row is not None and row.info.langs]
        except grpc.aio.AioRpcError as error:
            self.total = 0
            is_denied = error.code() is grpc.StatusCode.PERMISSION_DENIED
            reason = (
                "it does not have this server's MLLP_NODE_KEY" if is_denied else error.code().name
            )
            raise NodeError(f"{self.address} did not list its systems: {reason}") from None
        self.instance = str((await call.initial_metadata()).get(INSTANCE_HEADER) or "")
        if not (rows and self.instance):
            self.total = 0
            raise NodeError(f"{self.address} is not a reference server")
        self._ids = {row.info.id: row.id for row in rows}
        self.systems = {
            row.info.id: System(row.info.id, row.info.langs[0].code, row.info.langs[0].text)
            for row in rows
        }
        self.total = rows[0].num_decoders
        busy = self.total - rows[0].num_decoders_available
        self._used_by_others = max(0, busy - max(initial_in_use, self._in_use))

    async def poll(self) -> None:
        """Refresh periodically until the node is removed and its last stream has ended."""
        try:
            while not self._removed or self._in_use:
                await asyncio.sleep(POLL_INTERVAL_S)
                was_up = self.total > 0
                try:
                    await self.refresh()
                except NodeError as error:
                    if was_up:
                        log.warning("the node %s", error)
        finally:
            await self.close()

    def mark_removed(self) -> None:
        self._removed = True

    async def close(self) -> None:
        await self._channel.close(None)

    @asynccontextmanager
    async def acquire_decoder(self, system: System) -> AsyncIterator[Decoder]:
        if self._removed or not self.available or system.tag not in self._ids:
            raise NoDecoderError
        call: Any = self._channel.stream_stream(
            f"/{SERVICE.full_name}/Transcribe",
            pb.TranscribeRequest.SerializeToString,
            pb.TranscribeResponse.FromString,
        )(metadata=self._metadata)
        self._in_use += 1
        try:
            engine = None
            with suppress(TimeoutError, *_CALL_ERRORS):
                async with asyncio.timeout(RPC_TIMEOUT_S):
                    await call.write(pb.TranscribeRequest(system_id=self._ids[system.tag]))
                    engine = (await call.initial_metadata()).get(ENGINE_HEADER)
            if not engine:
                raise NoDecoderError
            yield Decoder(engine, partial(self._relay, call))
        finally:
            self._in_use -= 1
            call.cancel()

    async def _relay(self, call: Any, requests: AsyncIterator[Message]) -> AsyncGenerator[Message]:
        async def forward() -> None:
            with suppress(*_CALL_ERRORS):  # the response loop receives the same error
                async for request in requests:
                    await call.write(request)
                await call.done_writing()

        forward_task = asyncio.create_task(forward())
        try:
            async for response in call:
                yield response
                if response.status.code:
                    return
        except grpc.aio.AioRpcError as error:
            log.warning("the node %s ended a stream with %s", self.address, error.code().name)
            raise StatusError("ERR_RECO", "this stream's node failed; open a new stream") from None
        finally:
            forward_task.cancel()
