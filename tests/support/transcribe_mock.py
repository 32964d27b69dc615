"""A loopback mock of Amazon Transcribe streaming, over HTTP/2 and TLS.

It recognises the bundled clips with the simulated recogniser. It requires a signature, but does
not verify it. To run a command with environment variables that select the mock:

    python -m tests.support.transcribe_mock COMMAND...

`{endpoint}` in the command is replaced by its URL, because `check --spawn` clears AWS variables.
"""

import asyncio
import json
import os
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import numpy as np
import trustme
from botocore.eventstream import EventStreamBuffer

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.simulated.recogniser import SimulatedRecogniser
from reference_server.recogniser import SessionOptions
from tests.support.server import make_aws_environment

_UNSTABLE_WORDS = 1  # at the end of a partial result


@dataclass
class Call:
    headers: dict
    pcm: bytearray = field(default_factory=bytearray)  # the first minute only
    closed: threading.Event = field(default_factory=threading.Event)


@dataclass
class TranscribeMock:
    env: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    # "refuse" (HTTP 429), "fail" (an exception event), "drop" (the socket, at the first audio) or
    # "drop-at-end" (the socket, instead of the final results)
    fault: str = ""


def _encode_frame(headers, payload):
    block = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in {**headers, ":content-type": "application/json"}.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(block) + len(body), len(block))
    message += struct.pack(">I", zlib.crc32(message)) + block + body
    return message + struct.pack(">I", zlib.crc32(message))


def _iter_items(word, stable):
    text = word.text.rstrip(".,?")
    start, end = round(word.start / SAMPLE_RATE, 3), round(word.end / SAMPLE_RATE, 3)
    common = {"EndTime": end, "Stable": stable}
    yield {"Type": "pronunciation", "Content": text, "StartTime": start, **common}
    if text != word.text:
        yield {"Type": "punctuation", "Content": word.text[len(text) :], "StartTime": end, **common}


class _Connection:
    """Serves one call; Transcribe allows one call per connection."""

    def __init__(self, mock, recogniser, writer):
        self._mock = mock
        self._writer = writer
        self._session = recogniser.open(SessionOptions("en"), self)
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(False, "utf-8"))
        self._incoming = EventStreamBuffer()
        self._outgoing = bytearray()
        self._segment = []
        self._call = self._stream_id = None
        self._closing = self._ended = False

    async def serve(self, reader):
        self._h2.initiate_connection()
        try:
            with suppress(OSError, h2.exceptions.ProtocolError):
                while data := await reader.read(65536):
                    for event in self._h2.receive_data(data):
                        await self._handle(event)
                    self._write()
        finally:
            self._writer.close()
            if self._call:
                self._call.closed.set()

    async def _handle(self, event):
        if isinstance(event, h2.events.RequestReceived):
            assert self._call is None, "a second call on one connection"
            self._start_call(event.stream_id, dict(event.headers))
        elif isinstance(event, h2.events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            self._incoming.add_data(event.data)
            for envelope in self._incoming:
                if not self._closing:
                    await self._handle_envelope(envelope)

    def _start_call(self, stream_id, headers):
        self._stream_id, self._call = stream_id, Call(headers)
        self._mock.calls.append(self._call)
        valid = (
            headers[":path"].rstrip("?") == "/stream-transcription"
            and headers.get("authorization", "").startswith("AWS4-HMAC-SHA256 ")
            and headers.get("x-amzn-transcribe-media-encoding") == "pcm"
            and headers.get("x-amzn-transcribe-sample-rate") == str(SAMPLE_RATE)
        )
        if valid and self._mock.fault != "refuse":
            kind = ("content-type", "application/vnd.amazon.eventstream")
            self._h2.send_headers(stream_id, [(":status", "200"), kind])
            return
        status, error = ("429", "LimitExceeded") if valid else ("400", "BadRequest")
        kind = ("x-amzn-errortype", f"{error}Exception")
        self._h2.send_headers(stream_id, [(":status", status), kind])
        self._outgoing += json.dumps({"Message": "refused for account 123456789012"}).encode()
        self._closing = True

    async def _handle_envelope(self, envelope):
        if self._mock.fault == ("drop" if envelope.payload else "drop-at-end"):
            raise ConnectionResetError
        if self._mock.fault == "fail":
            self._send_exception("InternalFailureException")
        elif not envelope.payload:
            await self._session.drain()
            self._send_segment(partial=False)
            self._closing = True
        else:
            inner = EventStreamBuffer()
            inner.add_data(envelope.payload)
            pcm = next(inner).payload
            signed = ":chunk-signature" in envelope.headers
            if not signed or len(pcm) % 2 or not 0 < len(pcm) <= 2 * SAMPLE_RATE:
                self._send_exception("BadRequestException")
                return
            if len(self._call.pcm) < 120 * SAMPLE_RATE:
                self._call.pcm += pcm
            await self._session.feed(np.frombuffer(pcm, "<i2").astype(np.float32) / 32768)

    def on_update(self, update):
        self._segment += update.words
        if update.words or update.utterance_ended:
            self._send_segment(partial=not update.utterance_ended)

    def _send_segment(self, partial):
        if not self._segment:
            return
        stable = len(self._segment) - _UNSTABLE_WORDS * partial
        items = [
            item for i, word in enumerate(self._segment) for item in _iter_items(word, i < stable)
        ]
        text = " ".join(word.text for word in self._segment)
        result = {
            "ResultId": str(self._segment[0].start),
            "StartTime": items[0]["StartTime"],
            "EndTime": items[-1]["EndTime"],
            "IsPartial": partial,
            "Alternatives": [{"Transcript": text, "Items": items}],
        }
        headers = {":message-type": "event", ":event-type": "TranscriptEvent"}
        self._outgoing += _encode_frame(headers, {"Transcript": {"Results": [result]}})
        if not partial:
            self._segment = []

    def _send_exception(self, kind):
        headers = {":message-type": "exception", ":exception-type": kind}
        self._outgoing += _encode_frame(headers, {"Message": "scripted"})
        self._closing = True

    def _write(self):
        while self._outgoing and (window := self._h2.local_flow_control_window(self._stream_id)):
            size = min(window, self._h2.max_outbound_frame_size)
            self._h2.send_data(self._stream_id, bytes(self._outgoing[:size]))
            del self._outgoing[:size]
        if self._closing and not self._outgoing and not self._ended:
            self._h2.end_stream(self._stream_id)
            self._ended = True
        self._writer.write(self._h2.data_to_send())


@contextmanager
def run_transcribe_mock():
    """Serve on a thread. `env` has dummy credentials, the endpoint and the CA file."""
    authority, mock, recogniser = trustme.CA(), TranscribeMock(), SimulatedRecogniser()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(["h2"])

    async def serve(reader, writer):
        await _Connection(mock, recogniser, writer).serve(reader)

    with asyncio.Runner() as runner, tempfile.TemporaryDirectory() as temp_dir:
        server = runner.run(asyncio.start_server(serve, "127.0.0.1", 0, ssl=context))
        port = server.sockets[0].getsockname()[1]
        authority.cert_pem.write_to_path(Path(temp_dir, "ca.pem"))
        mock.env = make_aws_environment("http://127.0.0.1:9") | {
            "AWS_ENDPOINT_URL_TRANSCRIBE_STREAMING": f"https://127.0.0.1:{port}",
            "SSL_CERT_FILE": str(Path(temp_dir, "ca.pem")),
        }
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield mock
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with run_transcribe_mock() as running:
        inherited = {name: value for name, value in os.environ.items() if name[:4] != "AWS_"}
        endpoint = running.env["AWS_ENDPOINT_URL_TRANSCRIBE_STREAMING"]
        command = [part.replace("{endpoint}", endpoint) for part in sys.argv[1:]]
        sys.exit(subprocess.call(command, env=inherited | running.env))
