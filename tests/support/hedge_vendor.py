"""A vendor server with its own hedging on boto3's InvokeModel: threads, and an enum status.

It recognises a bundled clip by its samples, and commits at a flush or at end.
"""

import argparse
import json
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import grpc
from botocore.config import Config
from google.protobuf.message_factory import GetMessageClass

from hibiki_assets import fixtures, protos
from tests.support.vendor import PROTO, SERVICE

SONNET, NOVA = "eu.anthropic.claude-sonnet-4-5-v1:0", "eu.amazon.nova-lite-v1:0"
LANGUAGES = {"ja": "Japanese", "de": "German"}


class Tiers:
    def __init__(self):
        config = Config(max_pool_connections=50)  # with the SDK's own retries
        self.bedrock = boto3.client("bedrock-runtime", config=config)
        self.amazon = boto3.client("translate", config=config)

    def call_claude(self, system, text):
        body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 200, "system": system}
        body["messages"] = [{"role": "user", "content": text}]
        response = self.bedrock.invoke_model(modelId=SONNET, body=json.dumps(body))
        return "".join(block["text"] for block in json.load(response["body"])["content"])

    def call_sonnet(self, text, target):
        return self.call_claude(f"Translate what you hear into {LANGUAGES[target]}.", text)

    def call_nova(self, text, target):
        prompt = f"Give the correct {LANGUAGES[target]} for this, and no other answer: {text}"
        body = json.dumps({"messages": [{"role": "user", "content": [{"text": prompt}]}]})
        response = self.bedrock.invoke_model_with_response_stream(modelId=NOVA, body=body)
        events = [json.loads(event["chunk"]["bytes"]) for event in response["body"]]
        deltas = [event["contentBlockDelta"] for event in events if "contentBlockDelta" in event]
        return "".join(delta["delta"]["text"] for delta in deltas)

    def translate(self, text, target):
        request = {"Text": text, "SourceLanguageCode": "en", "TargetLanguageCode": target}
        return self.amazon.translate_text(**request)["TranslatedText"]


def run_hedge(tiers, text, target, options):
    results = queue.Queue()

    def run(status, tier):
        try:
            translation = tier(text, target).strip()
            results.put((status, "" if status == options.reject else translation))
        except Exception:
            results.put((status, ""))

    pending_tiers = [
        ("SONNET", tiers.call_sonnet),
        ("NOVA", tiers.call_nova),
        ("AWS_TRANSLATE", tiers.translate),
    ]
    start_time, running = time.monotonic(), 0
    while pending_tiers or running:
        scheduled_time = start_time + (3 - len(pending_tiers)) * options.delay + options.shift
        timed = pending_tiers and not options.in_sequence
        try:
            if not running:
                raise queue.Empty
            status, result = results.get(
                timeout=max(0, scheduled_time - time.monotonic()) if timed else None
            )
        except queue.Empty:
            threading.Thread(target=run, args=pending_tiers.pop(0), daemon=True).start()
            running += 1
            continue
        running -= 1
        if result:
            return status, result
    return "NOBODY", ""


def recognise_clip(pcm):
    for name, clip in fixtures.clips().items():
        samples = fixtures.samples(name)
        loudest = int(samples.argmax())
        if samples[loudest : loudest + 16].tobytes() in pcm:
            return clip.text
    return ""


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--delay", type=float, default=0.5)
    parser.add_argument("--shift", type=float, default=0, help="extra delay of each fallback tier")
    parser.add_argument("--in-sequence", action="store_true")
    parser.add_argument("--reject", help="the status of a tier whose answers are discarded")
    parser.add_argument("--stitch", action="store_true", help="post-stitch with Sonnet first")
    parser.add_argument("--mocked", action="store_true", help="use a placeholder as source text")
    parser.add_argument("--dump-environment", type=Path, help="write the AWS variables here")
    options = parser.parse_args()
    if options.dump_environment:
        aws = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        options.dump_environment.write_text(json.dumps(aws))
    method = protos.private_pool(protos.compile_proto(PROTO)).FindServiceByName(SERVICE).methods[0]
    request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    tiers = Tiers()
    recognise_clip(b"")

    def stream(requests, context):
        target, pcm, span = next(requests).config.tgt_lang, b"", None
        for message in requests:
            chunk = message.audio_chunk
            if chunk.pcm.strip(b"\0"):
                pcm += chunk.pcm
                span = (span[0] if span else chunk.pts_start_ms, chunk.pts_end_ms)
            if span and (message.control.flush or message.control.end):
                text = "placeholder" if options.mocked else recognise_clip(pcm)
                if options.stitch:
                    text = tiers.call_claude("Join these fragments to make one sentence.", text)
                status, translation = run_hedge(tiers, text, target, options)
                sentence = {"src_pts_start_ms": span[0], "src_pts_end_ms": span[1]}
                sentence |= {"source_text": text, "translated_text": translation}
                yield reply(sentence={**sentence, "translation_status": status})
                pcm, span = b"", None
            if message.control.end:
                return

    handler = grpc.stream_stream_rpc_method_handler(
        stream, request.FromString, reply.SerializeToString
    )
    service = grpc.method_handlers_generic_handler(SERVICE, {method.name: handler})
    server = grpc.server(ThreadPoolExecutor(16), [service], options=[("grpc.so_reuseport", 0)])
    server.add_insecure_port(f"127.0.0.1:{options.port}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
