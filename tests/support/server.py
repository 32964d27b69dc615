"""Runs the reference server as a subprocess, with a minimal gRPC client."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import psutil

from hibiki_assets import fixtures, protos
from tests.support.waiting import TIMEOUT_S

pb = protos.messages(protos.bundled("translation.proto"))
SERVICE = "/hibiki.translate.TranslationService"
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def make_aws_environment(endpoint):
    """Return dummy credentials, and `endpoint` as the address of every AWS service."""
    return {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": endpoint,
        "no_proxy": "127.0.0.1",
    }


def make_server_environment(extra=None):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and name != "STT_ENGINE"
    }
    return inherited | make_aws_environment("http://127.0.0.1:9") | (extra or {})


@dataclass
class Server:
    process: subprocess.Popen
    ready: dict
    log_file: Path
    channel: grpc.Channel

    @property
    def address(self):
        return f"127.0.0.1:{self.ready['port']}"

    def read_log(self):
        return self.log_file.read_text()

    def stream(self, requests):
        """Send `requests` unpaced, then half-close."""
        return self.channel.stream_stream(
            f"{SERVICE}/TranslateStream",
            pb.TranslateStreamRequest.SerializeToString,
            pb.TranslateStreamResponse.FromString,
        )(iter(requests), timeout=TIMEOUT_S)

    def get_sentences(self, requests):
        return [r.sentence for r in self.stream(requests) if r.HasField("sentence")]

    @contextmanager
    def open_stream(self, *requests):
        """Yield a client for a stream that stays open until the context exits."""
        outgoing = queue.SimpleQueue()
        client = StreamClient(outgoing, self.stream(iter(outgoing.get, None)))
        client.send(*requests)
        try:
            yield client
        finally:
            client.call.cancel()
            outgoing.put(None)

    def call_unary(self, method, **fields):
        return self.channel.unary_unary(
            f"{SERVICE}/{method}",
            lambda request: request.SerializeToString(),
            getattr(pb, f"{method}Response").FromString,
        )(getattr(pb, f"{method}Request")(**fields), timeout=TIMEOUT_S)

    def request_http(self, path, body=None, headers=None):
        """Return the status and text. POST `body` (bytes, or a JSON value) if it is given."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.ready['http_port']}{path}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(urllib.request.Request(url, data, headers or {}), None, 30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()


@dataclass
class StreamClient:
    outgoing: queue.SimpleQueue
    call: grpc.Call

    def send(self, *requests):
        for request in requests:
            self.outgoing.put(request)

    def read_next(self, kind):
        return next(getattr(r, kind) for r in self.call if r.HasField(kind))


@contextmanager
def run_server(*options, env=None, program=("-m", "reference_server")):
    """Run the simulated engine on free ports, unless `options` override this."""
    command = [sys.executable, *program, "--supervised", "--engine=simulated", "--port=0", *options]
    with tempfile.TemporaryDirectory() as temp_dir, Path(temp_dir, "log").open("w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, env=make_server_environment(env), **pipes) as process:
            try:
                line = process.stdout.readline()
                assert line, Path(log.name).read_text()
                ready = json.loads(line)
                with grpc.insecure_channel(
                    f"127.0.0.1:{ready['port']}", CHANNEL_OPTIONS
                ) as channel:
                    yield Server(process, ready, Path(log.name), channel)
            finally:
                process.kill()


@contextmanager
def reserve_port():
    """Yield a reserved port that refuses connections until a server binds it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        if sys.platform != "linux":  # only Linux lets a second socket bind the same address
            reservation.close()
        yield port


def make_config(src_lang="en", tgt_lang="de", **fields):
    return pb.TranslateStreamRequest(config={"src_lang": src_lang, "tgt_lang": tgt_lang, **fields})


def make_control(**flags):
    return pb.TranslateStreamRequest(control=flags)


END, FLUSH = make_control(end=True), make_control(flush=True)


def make_silence(ms):
    return np.zeros(ms * 16, np.float32)


def make_audio(*parts):
    """Concatenate clips (by name) and silences (in milliseconds)."""
    return np.concatenate(
        [fixtures.samples(part) if isinstance(part, str) else make_silence(part) for part in parts]
    )


def make_chunks(audio, origin_ms=0, size=1600):
    for start in range(0, len(audio), size):
        samples = audio[start : start + size]
        yield pb.TranslateStreamRequest(
            audio_chunk={
                "pcm": samples.tobytes(),
                "pts_start_ms": origin_ms + start // 16,
                "pts_end_ms": origin_ms + (start + len(samples)) // 16,
            }
        )


def make_speech(*parts):
    return list(make_chunks(make_audio(*parts)))


def read_to_end(call):
    """Return all responses of `call` and its status code."""
    responses = []
    try:
        responses.extend(call)
    except grpc.RpcError as error:
        return responses, error.code()
    return responses, call.code()


def has_ended(process):
    """A zombie counts as ended, because a container may have no process that reaps it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
