"""A conforming server on grpc.aio and Anthropic's Bedrock client, whose prompt is "Translate.".

Usage: python anthropic_server.py PORT PROTO_PATH FINGERPRINTS_PATH
"""

import asyncio
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import grpc
import numpy as np
from anthropic import AsyncAnthropicBedrock
from botocore.config import Config
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection

from hibiki_assets import protos

SERVICE = "acme.speech.v2.TranslationService"
PROMPT = os.environ.get("SYSTEM_PROMPT", "Translate.")
HEDGE_DELAY_S = 0.5
SAMPLES_PER_MS, FRAME_SAMPLES, PAUSE_FRAMES, MAX_UTTERANCE_FRAMES = 16, 160, 60, 1200
MIN_AMPLITUDE, MIN_SPEECH_DYNAMIC_RANGE = 1e-4, 3
TOOL = {
    "name": "submit",
    "input_schema": {
        "type": "object",
        "properties": {"source_text": {"type": "string"}, "translation": {"type": "string"}},
    },
}


class Translator:
    def __init__(self):
        self._anthropic = AsyncAnthropicBedrock()
        config = Config(max_pool_connections=100)
        self._bedrock = boto3.client("bedrock-runtime", config=config)
        self._amazon = boto3.client("translate", config=config)

    async def translate(self, text, language):
        tiers = {
            "SONNET": self._call_sonnet,
            "NOVA": self._call_nova,
            "AWS_TRANSLATE": self._call_translate,
        }

        async def run_tier(index, status):
            await asyncio.sleep(index * HEDGE_DELAY_S)
            try:
                return status, (await tiers[status](text, language)).strip()
            except Exception:
                return status, ""

        tasks = [asyncio.create_task(run_tier(*item)) for item in enumerate(tiers)]
        try:
            for task in asyncio.as_completed(tasks):
                status, translation = await task
                if translation:
                    return {"translated_text": translation, "translation_status": status}
            return {"translation_status": "NOBODY"}
        finally:
            for task in tasks:
                task.cancel()

    async def _call_sonnet(self, text, language):
        message = await self._anthropic.messages.create(
            model="us.anthropic.claude-sonnet-4-6",
            max_tokens=500,
            system=PROMPT,
            messages=[{"role": "user", "content": text}],
            tools=[TOOL],
            tool_choice={"type": "tool", "name": TOOL["name"]},
        )
        return message.content[0].input["translation"]

    async def _call_nova(self, text, language):
        response = await asyncio.to_thread(
            self._bedrock.converse,
            modelId="us.amazon.nova-2-lite-v1:0",
            system=[{"text": PROMPT}],
            messages=[{"role": "user", "content": [{"text": text}]}],
        )
        return response["output"]["message"]["content"][0]["text"]

    async def _call_translate(self, text, language):
        request = {"Text": text, "SourceLanguageCode": "en", "TargetLanguageCode": language}
        return (await asyncio.to_thread(self._amazon.translate_text, **request))["TranslatedText"]


class Recogniser:
    """A mock: finds utterances by amplitude, and their words by a clip's fingerprint."""

    def __init__(self, fingerprints, on_utterance):
        self._fingerprints, self._on_utterance = fingerprints, on_utterance
        self._sample_count = self._utterance_count = self._silent_frame_count = 0
        self._samples, self._times_ms = np.zeros(0, "<f4"), np.zeros(0, np.int64)  # of no frame yet
        self._pcm, self._active_frames = bytearray(), []

    def add_audio(self, pcm, pts_start_ms=0, pts_end_ms=0):
        samples = np.frombuffer(pcm, "<f4", len(pcm) // 4)
        has_pts = pts_start_ms or pts_end_ms
        origin_ms = pts_start_ms if has_pts else self._sample_count // SAMPLES_PER_MS
        self._sample_count += len(samples)
        times_ms = np.append(self._times_ms, origin_ms + np.arange(len(samples)) // SAMPLES_PER_MS)
        samples = np.append(self._samples, samples)
        end = len(samples) - len(samples) % FRAME_SAMPLES
        self._samples, self._times_ms = samples[end:], times_ms[end:]
        frames = samples[:end].reshape(-1, FRAME_SAMPLES)
        spans = times_ms[:end].reshape(-1, FRAME_SAMPLES)[:, [0, -1]].tolist()
        for frame, amplitude, span in zip(frames, np.ptp(frames, axis=1), spans, strict=True):
            self._pcm += frame.tobytes()
            if amplitude > MIN_AMPLITUDE:
                self._active_frames.append((amplitude, *span))
                self._silent_frame_count = 0
                if len(self._active_frames) == MAX_UTTERANCE_FRAMES:
                    self.commit_utterance()
            else:
                self._silent_frame_count += 1
                if self._silent_frame_count % PAUSE_FRAMES == 0:
                    self.commit_utterance()

    def commit_utterance(self):
        pcm, frames = self._pcm, self._active_frames
        self._pcm, self._active_frames = bytearray(), []
        low, high = np.quantile([frame[0] for frame in frames] or [0], [0.1, 0.9])
        if not high > MIN_SPEECH_DYNAMIC_RANGE * low:  # silence, a tone or noise
            return
        offsets = {text: pcm.find(data) for text, data in self._fingerprints.items()}
        text = " ".join(sorted((text for text in offsets if offsets[text] >= 0), key=offsets.get))
        self._utterance_count += 1
        self._on_utterance(
            text or f"Utterance {self._utterance_count}.", frames[0][1], frames[-1][2]
        )


async def serve(port, proto_path, fingerprints_path):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(100))
    fingerprints = json.loads(Path(fingerprints_path).read_text())
    fingerprints = {text: bytes.fromhex(digits) for text, digits in fingerprints.items()}
    pool = protos.private_pool(protos.compile_proto(Path(proto_path)))
    method = pool.FindServiceByName(SERVICE).methods[0]
    request_type, response_type = map(GetMessageClass, (method.input_type, method.output_type))
    translator = Translator()
    await translator.translate("Warm up.", "ja")  # the SDK's first request is slow

    async def translate_stream(requests, context):
        first = await anext(requests, None)
        if first is None or not first.HasField("config"):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "config must be first")

        async def send_sentence(previous_task, text, start_ms, end_ms):
            sentence = await translator.translate(text, first.config.tgt_lang)
            sentence |= {
                "source_text": text,
                "src_pts_start_ms": start_ms,
                "src_pts_end_ms": end_ms,
            }
            await previous_task
            await context.write(response_type(sentence=sentence))

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(asyncio.sleep(0))]

            def start_translation(*utterance):
                tasks.append(group.create_task(send_sentence(tasks[-1], *utterance)))

            recogniser = Recogniser(fingerprints, start_translation)
            async for request in requests:
                chunk = request.audio_chunk
                if request.control.end:
                    break
                if request.control.flush:
                    recogniser.commit_utterance()
                elif pcm := chunk.pcm or request.audio:
                    recogniser.add_audio(pcm, chunk.pts_start_ms, chunk.pts_end_ms)
            recogniser.commit_utterance()

    handler = grpc.stream_stream_rpc_method_handler(
        translate_stream, request_type.FromString, response_type.SerializeToString
    )
    service = grpc.method_handlers_generic_handler(SERVICE, {method.name: handler})
    server = grpc.aio.server(handlers=[service], options=[("grpc.so_reuseport", 0)])
    reflection.enable_server_reflection([SERVICE], server, pool)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
