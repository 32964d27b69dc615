"""A minimal grpc.aio server on uvloop: it parses and discards each request.

With --replies it also sends one fixed live update for every second chunk, 5 per second.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import uvloop

from hibiki_assets import protos

pb = protos.messages(protos.bundled("translation.proto"))
RESPONSE = pb.TranslateStreamResponse(live={"lines": [{"text": "a few words"}]})


async def main(sends_responses: bool) -> None:
    async def handle_stream(requests: AsyncIterator[Any], context: Any) -> None:
        chunk_count = 0
        async for request in requests:
            if request.control.end:
                return
            if sends_responses and (chunk_count := chunk_count + 1) % 2 == 0:
                await context.write(RESPONSE)

    handler = grpc.stream_stream_rpc_method_handler(
        handle_stream,
        pb.TranslateStreamRequest.FromString,
        pb.TranslateStreamResponse.SerializeToString,
    )
    server = grpc.aio.server()
    server.add_registered_method_handlers(
        "hibiki.translate.TranslationService", {"TranslateStream": handler}
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main("--replies" in sys.argv))
