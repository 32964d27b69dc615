"""The pool of local decoders and those of registered nodes."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager

from reference_server.mllp.auth import FRONT_SERVER, Caller
from reference_server.mllp.decoders import Decoder, DecoderProvider, NoDecoderError, System
from reference_server.mllp.messages import StatusError
from reference_server.mllp.node import Node, NodeError
from reference_server.telemetry import log

MAX_NODES = 256


class DecoderPool:
    """A front server is given only local decoders, which prevents relay loops between nodes."""

    def __init__(self, local_provider: DecoderProvider, node_key: str) -> None:
        self.instance = uuid.uuid4().hex
        self.nodes: dict[tuple[str, int], Node] = {}
        self._local_provider = local_provider
        self._node_key = node_key
        self._ids: dict[str, int] = {}  # by tag; never reused, because clients cache them
        self._poll_tasks: set[asyncio.Task[None]] = set()

    def get_systems(self, caller: Caller) -> dict[int, System]:
        return {
            self._ids.setdefault(tag, len(self._ids) + 1): system
            for provider in self._iter_providers(caller)
            for tag, system in provider.systems.items()
        }

    def get_providers(self, caller: Caller, system: System) -> list[DecoderProvider]:
        return [
            provider for provider in self._iter_providers(caller) if system.tag in provider.systems
        ]

    @asynccontextmanager
    async def acquire_decoder(self, caller: Caller, system_id: int) -> AsyncIterator[Decoder]:
        """Use the provider with the most available decoders."""
        systems = self.get_systems(caller)
        if (system := systems.get(system_id)) is None:
            ids = ", ".join(map(str, systems))
            raise StatusError("ERR_UNKNOWN_SYSTEM", f"unknown system_id {system_id}; use {ids}")
        async with AsyncExitStack() as stack:
            for provider in sorted(
                self.get_providers(caller, system), key=lambda provider: -provider.available
            ):
                try:
                    decoder = await stack.enter_async_context(provider.acquire_decoder(system))
                except NoDecoderError:
                    continue
                yield decoder
                return
        raise StatusError("ERR_NO_RECO_AVAILABLE", f"every decoder of {system.tag} is in use")

    async def add(self, host: str, port: int) -> None:
        """Add a node, or raise NodeError."""
        if not (re.fullmatch(r"[A-Za-z0-9_.:-]{1,253}", host) and 0 < port < 65536):
            raise NodeError("host must be a name or an IP address, and port must be 1 to 65535")
        if not self._node_key:
            raise NodeError("start this server and its nodes with the same MLLP_NODE_KEY")
        node = Node(host, port, self._node_key)
        try:
            await node.refresh()
            self._validate_new_node(node)
        except BaseException:
            await node.close()
            raise
        self.nodes[host, port] = node
        self._poll_tasks.add(task := asyncio.create_task(node.poll()))
        task.add_done_callback(self._poll_tasks.discard)
        log.info("added the node %s, with %d decoders", node.address, node.total)

    async def remove(self, host: str, port: int) -> None:
        """Remove a node without interrupting its streams, or raise NodeError."""
        if (node := self.nodes.pop((host, port), None)) is None:
            raise NodeError("unknown node; use a host and port from ListASRNodes")
        node.mark_removed()
        log.info("removed the node %s", node.address)

    def _validate_new_node(self, node: Node) -> None:
        if node.instance == self.instance:
            raise NodeError(f"{node.address} is this server itself")
        for other in self.nodes.values():
            if node.instance == other.instance or node.address == other.address:
                raise NodeError(f"{node.address} is already registered as {other.address}")
        if len(self.nodes) >= MAX_NODES:
            raise NodeError(f"the limit of {MAX_NODES} nodes is reached")

    def _iter_providers(self, caller: Caller) -> Iterator[DecoderProvider]:
        yield self._local_provider
        if caller is not FRONT_SERVER:
            yield from self.nodes.values()
