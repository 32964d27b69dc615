"""One Transcribe stream on the local recogniser."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

import numpy as np

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.languages import get_word_separator
from reference_server.messages import Message
from reference_server.mllp.messages import StatusError
from reference_server.mllp.transcript import Transcript
from reference_server.recogniser import Recogniser, Session, SessionOptions, Update
from reference_server.telemetry import AUDIO_SECONDS, log

MAX_UNSENT_RESPONSES = 64  # above this count, requests are not read
MAX_PENDING_TOKENS = 256  # above this count, the segment is ended


class TranscribeStream:
    _session: Session

    def __init__(self, recogniser: Recogniser, language: str) -> None:
        self._recogniser = recogniser
        self._language = language
        # Items are responses, followed by an exception or by None on success.
        self._output: asyncio.Queue[Message | Exception | None] = asyncio.Queue()
        self._transcript = Transcript(get_word_separator(language), self._output.put_nowait)
        self._position = 0

    async def run(self, requests: AsyncIterator[Message]) -> AsyncGenerator[Message]:
        read_task = asyncio.create_task(self._read_requests(requests))
        try:
            while (item := await self._output.get()) is not None:
                if isinstance(item, Exception):
                    log.error("recognition failed", exc_info=item)
                    raise StatusError("ERR_RECO", "recognition failed; see the server log")
                yield item
                self._output.task_done()
        finally:
            read_task.cancel()

    def on_update(self, update: Update) -> None:
        self._transcript.apply_update(update, self._session.watermark)

    def on_error(self, error: Exception) -> None:
        self._transcript.flush_on_error()
        self._output.put_nowait(error)

    async def _read_requests(self, requests: AsyncIterator[Message]) -> None:
        try:
            self._session = self._recogniser.open(SessionOptions(self._language), self)
            try:
                async for request in requests:
                    await self._handle_request(request)
                    if self._output.qsize() > MAX_UNSENT_RESPONSES:
                        await self._output.join()
                await self._end_segment(requested=False)
            finally:
                self._session.close()
        except Exception as error:
            self.on_error(error)
        else:
            self._output.put_nowait(None)

    async def _handle_request(self, request: Message) -> None:
        if data := request.data:
            audio = np.frombuffer(data, "<i2").astype(np.float32) / np.float32(32768)
            AUDIO_SECONDS.inc(len(audio) / SAMPLE_RATE)
            self._position += len(audio)
            await self._session.feed(audio)
        elif request.token:
            self._transcript.tokens.append((self._position, request.token))
            if len(self._transcript.tokens) > MAX_PENDING_TOKENS:
                await self._end_segment(requested=False)
        elif not request.HasField("token"):
            await self._end_segment(requested=True)
        if self._transcript.tokens:
            self._transcript.advance_watermark(self._session.watermark)

    async def _end_segment(self, *, requested: bool) -> None:
        await self._session.drain()
        self._transcript.end_segment(self._position, requested=requested)
