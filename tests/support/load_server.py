"""A TranslateStream server whose behaviour is known exactly. Evaluate it with `--skip speech`.

It finds speech by energy, and sends a placeholder sentence at each flush or end.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager

import grpc
import numpy as np

from hibiki_assets import protos

pb = protos.messages(protos.bundled("translation.proto"))
OVERLOAD_DELAY_S = 2.0


@contextmanager
def run_known_server(**behaviour):
    """Yields its process, with `target`: the arguments that name it."""
    options = [f"--{name.replace('_', '-')}={value}" for name, value in behaviour.items()]
    with subprocess.Popen([sys.executable, __file__, *options], stdout=subprocess.PIPE) as process:
        try:
            address = f"127.0.0.1:{int(process.stdout.readline())}"
            process.target = [address, "--proto", "bundled", "--skip", "speech"]
            yield process
        finally:
            process.kill()


class Service:
    def __init__(self, options):
        self.options = options
        self.open_count = self.call_count = 0
        self.load_start_time = None

    async def translate(self, requests, context):
        options = self.options
        self.call_count += 1
        if self.call_count == 2:  # the first is the control stream
            self.load_start_time = time.monotonic()
        if self.open_count >= options.refuse_over:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        self.open_count += 1
        try:
            await self._serve(
                requests, context, should_drop=self.call_count % options.drop_every == 0
            )
        finally:
            self.open_count -= 1

    async def _serve(self, requests, context, should_drop):
        span, last_task = None, None
        async for request in requests:
            chunk, control = request.audio_chunk, request.control
            if chunk.pcm and np.abs(np.frombuffer(chunk.pcm, np.float32)).max() > 0.01:
                span = (span[0] if span else chunk.pts_start_ms, chunk.pts_end_ms)
            if span and (control.flush or control.end):
                if should_drop:
                    await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "too slow, so dropped")
                last_task = asyncio.create_task(self._send_sentence(context, span, last_task))
                span = None
            if control.end:
                break
        if last_task:
            await last_task

    async def _send_sentence(self, context, span, previous_task):
        options = self.options
        delay = options.delay + OVERLOAD_DELAY_S * (self.open_count > options.slow_over)
        age = time.monotonic() - self.load_start_time if self.load_start_time else 0
        if options.stall_at <= age < options.stall_at + 2:
            delay += options.stall_at + 2 - age
        start, end = span[::-1] if self.open_count > options.invert_over else span
        await asyncio.sleep(delay)
        if previous_task:
            await previous_task
        sentence = pb.TranslatedSentence(
            source_text=f"w{start}",
            translated_text=f"t{start}",
            translation_status="primary",
            src_pts_start_ms=start,
            src_pts_end_ms=end,
        )
        await context.write(pb.TranslateStreamResponse(sentence=sentence))


async def serve(options):
    handler = grpc.stream_stream_rpc_method_handler(
        Service(options).translate,
        pb.TranslateStreamRequest.FromString,
        pb.TranslateStreamResponse.SerializeToString,
    )
    server = grpc.aio.server()
    service = "hibiki.translate.TranslationService"
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service, {"TranslateStream": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination(timeout=600)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--delay", type=float, default=0)
    for name in ("stall-at", "slow-over", "invert-over", "refuse-over", "drop-every"):
        parser.add_argument(f"--{name}", type=float, default=float("inf"))
    asyncio.run(serve(parser.parse_args()))
