"""Processes the audio and control requests of a configured stream."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine

import numpy as np
from grpc import StatusCode

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.errors import RpcStatusError
from reference_server.hedge import Chain
from reference_server.limits import make_shutdown_error
from reference_server.messages import Message
from reference_server.pipeline.live import LiveView
from reference_server.pipeline.pts import PtsMap
from reference_server.pipeline.response_queue import ResponseQueue
from reference_server.pipeline.segments import Segmenter
from reference_server.profiles.profile import Profile
from reference_server.recogniser import Audio, Recogniser, SessionOptions, Update, Word
from reference_server.telemetry import AUDIO_SECONDS

TICK_S = 0.2
_TICK_SLOT_S = 0.02  # ticks are coalesced into slots: fewer wake-ups, but no single large burst
_ACTIVITY_WINDOW_S = 1.5  # live updates continue this long after a chunk (up to 1 s of audio)
_FLOAT32 = np.dtype("<f4")


def make_idle_error(seconds: float) -> RpcStatusError:
    return RpcStatusError(
        StatusCode.DEADLINE_EXCEEDED, f"no request for {seconds:g} s (--idle-timeout)"
    )


def decode_pcm(pcm: bytes) -> Audio:
    if len(pcm) % _FLOAT32.itemsize:
        problem = f"{len(pcm)} bytes is not a multiple of 4"
    elif not np.isfinite(audio := np.frombuffer(pcm, _FLOAT32)).all():
        problem = "a sample is NaN or infinite"
    else:
        return audio
    raise RpcStatusError(
        StatusCode.INVALID_ARGUMENT, f"audio must be little-endian float32: {problem}"
    )


class Stream:
    def __init__(
        self,
        requests: AsyncIterator[Message],
        recogniser: Recogniser,
        options: SessionOptions,
        chain: Chain,
        target: str,
        profile: Profile,
        idle_timeout_s: float,
    ) -> None:
        self._language = options.language
        self._idle_timeout_s = idle_timeout_s
        self._pts = PtsMap()
        self._segmenter = Segmenter(profile)
        self._view = LiveView(options.diarize)
        self.output = ResponseQueue(chain, profile, target, self._view)
        self._min_word_start = 0  # in samples
        self._stopped = False
        self._request_lock = asyncio.Lock()  # held while a request is handled
        self._loop = asyncio.get_running_loop()
        self._last_request = self._last_activity = self._loop.time()
        self._tasks: list[asyncio.Task[None]] = []
        self._session = recogniser.open(options, self)
        self._start_task(self._read_requests(requests))
        self._schedule_tick()

    def start_drain(self) -> None:
        self._start_task(self._drain_and_abort(make_shutdown_error()))

    def close(self) -> None:
        self._stop()
        self._tick_timer.cancel()
        self.output.close()
        self._session.close()

    # Client requests.

    async def _read_requests(self, requests: AsyncIterator[Message]) -> None:
        async for request in requests:
            async with self._request_lock:
                await self._handle_request(request)
            if self._stopped:
                return
            self._last_request = self._last_activity = self._loop.time()
        # Half-close without end: uncommitted speech is dropped, as in the specification.
        self._stop()

    async def _handle_request(self, request: Message) -> None:
        match request.WhichOneof("payload"):
            case "audio_chunk":
                chunk = request.audio_chunk
                await self._write_audio(decode_pcm(chunk.pcm), chunk.pts_start_ms, chunk.pts_end_ms)
            case "audio":
                await self._write_audio(decode_pcm(request.audio), 0, 0)
            case "control":
                if request.control.flush or request.control.end:
                    await self._flush()
                if request.control.end:
                    self._stop()  # without waiting for the half-close
            case "config":
                raise RpcStatusError(StatusCode.FAILED_PRECONDITION, "only one config is allowed")
            # Ignore any other payload, which comes from a newer schema.

    async def _write_audio(self, audio: Audio, pts_start_ms: int, pts_end_ms: int) -> None:
        self._pts.add(len(audio), pts_start_ms, pts_end_ms)
        AUDIO_SECONDS.inc(len(audio) / SAMPLE_RATE)
        # No request is read while this waits, so HTTP/2 flow control applies backpressure.
        for start in range(0, len(audio), SAMPLE_RATE):
            if self.output.is_full:
                await self.output.wait_for_capacity()
            await self._recognise(self._session.feed(audio[start : start + SAMPLE_RATE]))

    async def _flush(self) -> None:
        await self._recognise(self._session.drain())
        self.on_update(Update(utterance_ended=True))
        self._min_word_start = self._pts.samples

    async def _recognise(self, operation: Awaitable[None]) -> None:
        try:
            await operation
        except Exception as error:
            self.on_error(error)
            raise

    async def _drain_and_abort(self, error: RpcStatusError) -> None:
        async with self._request_lock:
            await self._flush()
            self._stop(error)

    # Recogniser callbacks.

    def on_update(self, update: Update) -> None:
        if self._stopped:
            return
        self._last_activity = self._loop.time()
        self._view.hypothesis = update.hypothesis
        for word in update.words:
            if word.text:
                clamped = self._clamp_word(word)
                self._view.confirm(clamped)
                self._translate(self._segmenter.add(clamped))
        if update.utterance_ended:
            self._translate(self._segmenter.drain())

    def on_error(self, error: Exception) -> None:
        self.on_update(Update(utterance_ended=True))  # commit the confirmed words
        self._stop(error)

    def _clamp_word(self, word: Word) -> Word:
        """Make the recogniser's estimated times monotonic and within the received audio."""
        start = min(max(word.start, self._min_word_start), self._pts.samples)
        end = self._min_word_start = min(max(word.end, start), self._pts.samples)
        language = word.language or self._language
        return Word(word.text, start, end, word.speaker, word.gender, language)

    def _translate(self, sentences: list[list[Word]]) -> None:
        for words in sentences:
            self.output.add_sentence(words, self._pts.get_span(words[0].start, words[-1].end))

    # Timers and tasks.

    def _schedule_tick(self) -> None:
        slots = round((self._loop.time() + TICK_S) / _TICK_SLOT_S)
        self._tick_timer = self._loop.call_at(slots * _TICK_SLOT_S, self._on_tick)

    def _on_tick(self) -> None:
        self._schedule_tick()
        now, view, watermark = self._loop.time(), self._view, self._session.watermark
        view.backlog = self._session.backlog
        view.unconfirmed = max(0, self._pts.samples - watermark)
        self.output.request_live_update(
            self._pts.samples > 0 and now - self._last_activity < _ACTIVITY_WINDOW_S
        )
        self._pts.discard_before(view.uncommitted[0].start if view.uncommitted else watermark)
        is_idle = now - self._last_request > self._idle_timeout_s
        if is_idle and not self._request_lock.locked() and not self._stopped:
            self._start_task(self._drain_and_abort(make_idle_error(self._idle_timeout_s)))

    def _start_task(self, operation: Coroutine[None, None, None]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._stop(error)

        if self._stopped:
            operation.close()
            return
        self._tasks.append(asyncio.create_task(operation))
        self._tasks[-1].add_done_callback(on_done)

    def _stop(self, error: Exception | None = None) -> None:
        """Stop reading requests. The call ends after the pending sentences are sent."""
        self._stopped = True
        self.output.finish(error)
        for task in self._tasks:
            task.cancel()
