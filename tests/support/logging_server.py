"""A TranslateStream server that logs the true latency of each sentence, and each that it drops.

It finds utterances in the samples alone, between stretches of digital silence. `LoggingCall` has
no I/O, so that it runs on a fake clock and behind a socket alike.
"""

import asyncio
import math
import random
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import grpc
import numpy as np
import soundfile

from hibiki_assets import fixtures, protos

pb = protos.messages(protos.bundled("translation.proto"))
SAMPLES_PER_MS = 16
ENDPOINT_MS = 500
BLOCK_BYTES = 250 * SAMPLES_PER_MS * 4  # too short to hold a pause
SPEECH_AMPLITUDE, MUSIC_AMPLITUDE = 0.3, 0.9
PTS_STYLES = ("tight", "chunk-edges", "padded", "latest-end", "latest-start-and-end")


@dataclass
class ServerConfig:
    pts_style: str = "tight"
    delay_s: float = 0.2
    drop_rate: float = 0.0
    mute_every: float = math.inf  # every so many streams get no sentence
    seed: int = 1
    latencies_ms: list[float] = field(default_factory=list)  # the log; infinity is a drop
    call_count: int = 0


def write_recording(path, music_indices=(2, 6)):
    """Eight bursts of modulated noise, which the VAD finds. The loud ones stand for music."""
    generator, parts = np.random.default_rng(1), []
    for index in range(8):
        sample_count = int(generator.integers(6, 20)) * 200 * SAMPLES_PER_MS  # ends at a peak
        envelope = 0.55 + 0.45 * np.cos(np.arange(sample_count) * 2 * np.pi / 3200)
        amplitude = MUSIC_AMPLITUDE if index in music_indices else SPEECH_AMPLITUDE
        parts.append(generator.choice([-amplitude, amplitude], sample_count) * envelope)
        parts.append(np.zeros(int(generator.integers(8, 15)) * 100 * SAMPLES_PER_MS))
    soundfile.write(path, np.concatenate(parts), 16_000, subtype="PCM_16")  # FLOAT has a timestamp
    return path


@cache
def index_clips():
    """Maps a clip's first non-zero samples to the clip and to their index."""
    index = {}
    for name, clip in fixtures.clips().items():
        samples = fixtures.samples(name)
        start = int(np.flatnonzero(samples)[0])
        index[samples[start : start + 160].tobytes()] = clip, start
    return index


class LoggingCall:
    def __init__(self, config, open_time):
        config.call_count += 1
        self._config, self._open_time = config, open_time
        self._random = random.Random(f"{config.seed}/{config.call_count}")
        self._is_muted = config.call_count % config.mute_every == 0
        self._origin_ms = self._received_ms = self._committed_ms = self._previous_end_ms = None
        self._chunk_ms = 0
        self._pcm = bytearray()  # since the last commit
        self._sound_spans = []  # start and end, in samples on the client's clock
        self._last_send_time = 0.0

    def receive(self, request, now):
        """Yields (time, function that makes the response when called at that time)."""
        chunk = request.audio_chunk
        if chunk.pcm:
            if self._origin_ms is None:
                self._origin_ms = self._committed_ms = self._previous_end_ms = chunk.pts_start_ms
                self._chunk_ms = chunk.pts_end_ms - chunk.pts_start_ms
            self._received_ms = chunk.pts_end_ms
            self._append_audio(chunk.pcm, chunk.pts_start_ms * SAMPLES_PER_MS)
        is_draining = request.control.flush or request.control.end
        while spans := self._sound_spans:
            silence_ms = self._received_ms - spans[0][1] / SAMPLES_PER_MS
            if not (is_draining or len(spans) > 1 or silence_ms > ENDPOINT_MS):
                return
            start, end = (index - self._committed_ms * SAMPLES_PER_MS for index in spans.pop(0))
            yield from self._commit(start, end, now)

    def _append_audio(self, pcm, position):
        self._pcm += pcm
        spans = self._sound_spans
        for offset in range(0, len(pcm), BLOCK_BYTES):
            block = pcm[offset : offset + BLOCK_BYTES]
            if block != bytes(len(block)):
                start = position + (offset + len(block) - len(block.lstrip(b"\0"))) // 4
                end = position + (offset + len(block.rstrip(b"\0")) + 3) // 4
                if spans and start - spans[-1][1] <= ENDPOINT_MS * SAMPLES_PER_MS:
                    start = spans.pop()[0]
                spans.append((start, end))

    def _commit(self, start, end, now):
        samples, offset_ms = (
            np.frombuffer(self._pcm[start * 4 : end * 4], np.float32),
            self._committed_ms,
        )
        start_ms, end_ms = (offset_ms + round(index / SAMPLES_PER_MS) for index in (start, end))
        self._committed_ms = min(end_ms + 300, self._received_ms)
        del self._pcm[: (self._committed_ms - offset_ms) * SAMPLES_PER_MS * 4]
        text = f"placeholder {start_ms}"
        if match := index_clips().get(samples[:160].tobytes()):
            clip, first_index = match
            clip_start_ms = offset_ms + round((start - first_index) / SAMPLES_PER_MS)
            timed_words = [w for w in clip.words if clip_start_ms + w.start_ms < end_ms]
            text = " ".join(word.text for word in timed_words)
            end_ms = min(clip_start_ms + clip.words[-1].end_ms, self._received_ms)
        elif np.abs(samples).max() > 2 * SPEECH_AMPLITUDE:
            return
        config = self._config
        is_dropped = self._is_muted or self._random.random() < config.drop_rate
        send_time = now + config.delay_s + self._random.uniform(0, 0.1)
        self._last_send_time = max(send_time, self._last_send_time)
        commit_span = offset_ms, self._committed_ms

        def make_response(now):
            span = self._choose_span((start_ms, end_ms), commit_span)
            latency_ms = (now - self._open_time) * 1000 - (end_ms - self._origin_ms)
            config.latencies_ms.append(math.inf if is_dropped else latency_ms)
            sentence = pb.TranslatedSentence(
                source_text=text,
                translated_text=f"訳 {start_ms}",
                translation_status="primary",
                src_pts_start_ms=span[0],
                src_pts_end_ms=span[1],
            )
            return None if is_dropped else pb.TranslateStreamResponse(sentence=sentence)

        yield self._last_send_time, make_response

    def _choose_span(self, speech_span, commit_span):
        (start_ms, end_ms), latest_ms = speech_span, self._received_ms
        previous_end_ms, self._previous_end_ms = self._previous_end_ms, latest_ms
        return {
            "tight": speech_span,
            "chunk-edges": (
                start_ms - (start_ms - self._origin_ms) % self._chunk_ms,
                min(end_ms + (self._origin_ms - end_ms) % self._chunk_ms, latest_ms),
            ),
            "padded": commit_span,
            "latest-end": (start_ms, latest_ms),
            "latest-start-and-end": (previous_end_ms, latest_ms),
        }[self._config.pts_style]


@contextmanager
def serve_with_log(config):
    """Yields the address. The first call is the control stream, which is not logged."""

    async def translate(requests, context):
        call_config = next(configs, config)
        call, queue = LoggingCall(call_config, time.monotonic()), asyncio.Queue()

        async def send_responses():
            while scheduled := await queue.get():
                await asyncio.sleep(scheduled[0] - time.monotonic())
                if response := scheduled[1](time.monotonic()):
                    await context.write(response)

        sender = asyncio.create_task(send_responses())
        async for request in requests:
            for scheduled in call.receive(request, time.monotonic()):
                queue.put_nowait(scheduled)
            if request.control.end:
                break
        queue.put_nowait(None)
        await sender

    async def start_server():
        handler = grpc.stream_stream_rpc_method_handler(
            translate,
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
        return server, port

    index_clips()
    configs, loop = iter([ServerConfig()]), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server, port = asyncio.run_coroutine_threadsafe(start_server(), loop).result()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
