"""A TranslateStream server that serves thousands of streams on one core.

    python -m benchmarks.sink [--port N] [--history]

It listens on loopback and prints its port when ready. It detects speech by energy and responds
with placeholder text, so evaluate it with `--skip speech`. It has no reflection, so pass
`--proto bundled`.
"""

import argparse
import gc
import resource
from collections import deque
from functools import cache, partial
from math import hypot
from struct import Struct

import uvloop

from benchmarks.grpc_server import FAILED_PRECONDITION, OK, Connection, Stream, serve
from hibiki_assets import protos

BYTES_PER_MS = 64
SAMPLES_PER_CHUNK = 16  # used to estimate the energy
SPEECH_ENERGY = 0.003 * SAMPLES_PER_CHUNK**0.5
PAUSE_MS = 400
LIVE_INTERVAL_MS = 200
RECENT_ROWS = 3
HISTORY_S, HISTORY_ROWS = 600, 145

ROW_TIMES = Struct("<BfBf")
pb = protos.messages(protos.bundled("translation.proto"))
parse_request = pb.TranslateStreamRequest.FromString


def encode_field(number: int, body: bytes) -> bytes:
    """A length-delimited protobuf field. Concatenating these avoids re-serialising rows."""
    return encode_field_header(number, len(body)) + body


@cache
def encode_field_header(number: int, length: int) -> bytes:
    header = [number << 3 | 2]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length])


def encode_row(text: str, translation: str, start_s: float, end_s: float) -> bytes:
    times = ROW_TIMES.pack(5 << 3 | 5, start_s, 6 << 3 | 5, end_s)
    return encode_field(
        1, encode_field(2, text.encode()) + encode_field(3, translation.encode()) + times
    )


def build_history_rows() -> list[bytes]:
    span = HISTORY_S / HISTORY_ROWS
    text = "Earlier sentence number {} stands for four seconds of talk."
    translation = "Der alte Satz Nummer {} steht hier an der Stelle von vier Sekunden."
    return [
        encode_row(text.format(n), translation.format(n), n * span, (n + 1) * span)
        for n in range(HISTORY_ROWS)
    ]


class TranslateStream(Stream):
    method = "/hibiki.translate.TranslationService/TranslateStream"

    def __init__(self, connection: Connection, stream_id: int, history: list[bytes]) -> None:
        super().__init__(connection, stream_id)
        self.is_configured = False
        self.rows = deque(history, maxlen=None if history else RECENT_ROWS)
        self.committed = b"".join(self.rows)
        self.received_ms = self.live_at_ms = HISTORY_S * 1000.0 if history else 0.0
        self.word_count = 0
        self.text = ""  # of the uncommitted row
        self.start_ms = self.end_ms = 0.0  # its speech, as offsets in the received audio
        self.pts_start = self.pts_end = 0

    def on_message(self, message: bytes) -> None:
        request = parse_request(message)
        kind = request.WhichOneof("payload")
        if kind == "config":
            self.is_configured = True
        elif not self.is_configured:
            self.end(FAILED_PRECONDITION)
        elif kind == "audio_chunk":
            chunk = request.audio_chunk
            self.process_audio(chunk.pcm, chunk.pts_start_ms, chunk.pts_end_ms)
        elif kind == "audio":
            self.process_audio(request.audio, 0, 0)
        elif request.control.end:
            self.end(OK)
        elif request.control.flush:
            self.commit()

    def process_audio(self, pcm: bytes, pts_start: int, pts_end: int) -> None:
        count = len(pcm) // 4
        samples = memoryview(pcm)[: count * 4].cast("f")[:: count // SAMPLES_PER_CHUNK or 1]
        chunk_start_ms = self.received_ms
        self.received_ms += len(pcm) / BYTES_PER_MS
        is_speech = hypot(*samples) > SPEECH_ENERGY
        if is_speech:
            if not self.text:
                self.start_ms, self.pts_start = chunk_start_ms, pts_start
                self.add_word()
            self.end_ms, self.pts_end = self.received_ms, pts_end
        elif self.received_ms - self.end_ms >= PAUSE_MS:
            self.commit()
        if self.received_ms - self.live_at_ms >= LIVE_INTERVAL_MS:
            self.live_at_ms = self.received_ms
            rows = self.committed
            if self.text:
                if is_speech:
                    self.add_word()
                rows += encode_row(self.text, "", self.start_ms / 1000, self.end_ms / 1000)
            self.send(encode_field(3, rows))

    def add_word(self) -> None:
        self.word_count += 1
        self.text += f" w{self.word_count}" if self.text else f"w{self.word_count}"

    def commit(self) -> None:
        if not self.text:
            return
        text, translation, self.text = self.text, self.text.replace("w", "t"), ""
        sentence = pb.TranslatedSentence(
            source_text=text,
            translated_text=translation,
            translation_status="primary",
            src_pts_start_ms=self.pts_start,
            src_pts_end_ms=self.pts_end,
        )
        self.send(encode_field(1, sentence.SerializeToString()))
        self.rows.append(encode_row(text, translation, self.start_ms / 1000, self.end_ms / 1000))
        self.committed = b"".join(self.rows)

    def end(self, status: int) -> None:
        self.commit()
        super().end(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument(
        "--history", action="store_true", help="resend ten minutes of rows in every live update"
    )
    options = parser.parse_args()
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    gc.disable()  # a closed connection leaves no reference cycle, and GC pauses would add latency
    history = build_history_rows() if options.history else []
    uvloop.run(serve(options.port, partial(TranslateStream, history=history)))


if __name__ == "__main__":
    main()
