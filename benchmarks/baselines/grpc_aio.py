"""A minimal grpc.aio client on uvloop, with one channel per stream. `run_grpc_aio` runs this."""

import asyncio
import base64
import gc
import json
import os
from array import array
from collections import Counter
from pathlib import Path
from time import monotonic

import grpc
import numpy as np
import uvloop

from hibiki_assets import protos

pb = protos.messages(protos.bundled("translation.proto"))
Request = pb.TranslateStreamRequest
job = json.loads(Path(os.environ["JOB"]).read_text())
chunks = [base64.b64decode(chunk) for chunk in job["chunks"]]
lateness_s = array("d")
counts: Counter[str] = Counter(sentences=0, completed=0)

# The global subchannel pool would share one connection, and retries would buffer every request.
OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]


async def write_requests(call: grpc.aio.StreamStreamCall, index: int) -> None:
    await call.write(Request(config=pb.StreamConfig(src_lang="en", tgt_lang="de")))
    start_time, chunk_ms = monotonic(), job["chunk_ms"]
    for chunk_index in range(job["chunks_per_stream"]):
        start, end = chunk_index * chunk_ms, (chunk_index + 1) * chunk_ms
        scheduled_time = start_time + end / 1000
        await asyncio.sleep(scheduled_time - monotonic())
        lateness_s.append(max(monotonic() - scheduled_time, 0))
        pcm = chunks[(index + chunk_index) % len(chunks)]
        chunk = pb.AudioChunk(pcm=pcm, pts_start_ms=start, pts_end_ms=end)
        await call.write(Request(audio_chunk=chunk))
    await call.write(Request(control=pb.StreamControl(end=True)))


async def read_responses(call: grpc.aio.StreamStreamCall) -> None:
    async for response in call:
        if response.HasField("sentence"):
            counts["sentences"] += 1


async def run_stream(index: int) -> None:
    await asyncio.sleep(index * job["ramp_ms"] / job["streams"] / 1000)
    async with grpc.aio.insecure_channel(job["address"], OPTIONS) as channel:
        call = channel.stream_stream(
            "/hibiki.translate.TranslationService/TranslateStream",
            Request.SerializeToString,
            pb.TranslateStreamResponse.FromString,
        )(timeout=job["limit_s"])
        await asyncio.gather(write_requests(call, index), read_responses(call))
        counts["completed"] += await call.code() == grpc.StatusCode.OK


async def main() -> None:
    gc.freeze()
    print("started", flush=True)
    await asyncio.gather(*map(run_stream, range(job["streams"])))
    print("finished", flush=True)
    p99 = float(np.percentile(lateness_s, 99)) * 1000
    print(json.dumps({**counts, "chunks": len(lateness_s), "p99_lateness_ms": p99}))


if __name__ == "__main__":
    uvloop.run(main())
