"""The message classes of translation.proto, compiled when the server starts."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import grpc

from hibiki_assets import protos

SCHEMA = protos.bundled("translation.proto")
pb = protos.messages(SCHEMA)

ENGINE_HEADER = "x-hibiki-engine"  # both protocols send it once a stream is admitted

type Message = Any  # classes made at run time have no static type
type Context = grpc.aio.ServicerContext[Message, Message]
# A streaming RPC. Returning ends it with OK; raising RpcStatusError sets another status.
type Handler = Callable[[AsyncIterator[Message], Context], AsyncGenerator[Message]]
