"""A minimal loopback mock of Bedrock and Amazon Translate."""

import asyncio
import json
import struct
import time
import zlib
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Reply:
    tokens: tuple = ("Hallo",)
    stop_reason: str | None = "end_turn"  # None omits the messageStop event
    http_status: int = 200
    hang: str = ""  # "before headers" or "after tokens"
    delay_s: float = 0


@dataclass
class Call:
    tier: str
    body: dict
    arrival_time: float = field(default_factory=time.monotonic)
    dropped: bool = False


def _encode_event(kind, payload):
    """One frame of AWS's event stream encoding."""
    headers = b""
    for name, value in ((":event-type", kind), (":message-type", "event")):
        headers += bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value))
        headers += value.encode()
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


async def _build_response(request, tier, reply):
    if reply.hang == "before headers":
        await asyncio.Future()
    await asyncio.sleep(reply.delay_s)
    text = "".join(reply.tokens)
    if reply.http_status != 200:
        headers = {"x-amzn-ErrorType": "ThrottlingException"}
        return web.json_response(
            {"message": "slow down"}, status=reply.http_status, headers=headers
        )
    if tier == "translate":
        return web.json_response({"TranslatedText": text})
    if tier == "sonnet":
        message = {"role": "assistant", "content": [{"text": text}]}
        return web.json_response({"output": {"message": message}, "stopReason": reply.stop_reason})
    response = web.StreamResponse()
    await response.prepare(request)
    for token in reply.tokens:
        await response.write(_encode_event("contentBlockDelta", {"delta": {"text": token}}))
    if reply.hang == "after tokens":
        await asyncio.Future()
    if reply.stop_reason:
        await response.write(_encode_event("messageStop", {"stopReason": reply.stop_reason}))
    return response


@asynccontextmanager
async def mock_aws(**replies):
    """Yield the endpoint and the call log. `replies` has the keys sonnet, nova and translate."""
    calls = []

    async def handle(request):
        tier = next((name for name in ("sonnet", "nova") if name in request.path), "translate")
        calls.append(call := Call(tier, json.loads(await request.read())))
        try:
            return await _build_response(request, tier, replies[tier])
        except asyncio.CancelledError:
            call.dropped = True
            raise

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", calls
    finally:
        await runner.cleanup()
