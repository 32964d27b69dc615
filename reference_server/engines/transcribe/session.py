"""Sends one stream's audio to Transcribe over a sequence of calls.

Transcribe has no flush, so drain() ends the call and the next audio opens another. A gap of
IDLE_TIMEOUT_S also ends it, before Transcribe's 15 s limit would fail the call.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import numpy as np
from grpc import StatusCode

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.transcribe.results import Result, ResultAccumulator
from reference_server.errors import RpcStatusError
from reference_server.recogniser import Audio, Listener, Update
from reference_server.telemetry import log

_SAMPLE_BYTES = 2
_MAX_CHUNK_BYTES = SAMPLE_RATE // 5 * _SAMPLE_BYTES
MAX_BUFFERED = 10 * SAMPLE_RATE
_MAX_CALL_SAMPLES = 3 * 3600 * SAMPLE_RATE  # Transcribe allows 4 hours
_MAX_RESULT_LAG = 60 * SAMPLE_RATE  # of a segment's first result, in samples
IDLE_TIMEOUT_S = 10.0
TIMEOUT_S = 10.0  # for connecting, for a write, and for the final results


class Call(Protocol):
    async def send(self, pcm: bytes) -> None: ...

    async def end_input(self) -> None: ...

    def iter_results(self) -> AsyncIterator[Result]:
        """Raise an error unless the service ends the stream normally."""


class TranscribeSession:
    def __init__(
        self,
        connect: Callable[[], AbstractAsyncContextManager[Call]],
        language: str,
        listener: Listener,
    ) -> None:
        self._connect = connect
        self._language = language
        self._listener = listener
        self._buffer = bytearray()
        self._sent = 0
        self._confirmed_to = 0
        self._results: ResultAccumulator | None = None  # while a call is open
        self._draining = self._input_ended = False
        self._failure: RpcStatusError | None = None
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def backlog(self) -> int:
        return len(self._buffer) // _SAMPLE_BYTES

    @property
    def watermark(self) -> int:
        if self._results is None:
            return self._sent
        if self._results.pending:
            return self._confirmed_to
        return max(self._confirmed_to, self._sent - _MAX_RESULT_LAG)

    async def feed(self, audio: Audio) -> None:
        for offset in range(0, len(audio), SAMPLE_RATE):
            await self._wait_until(lambda: self.backlog < MAX_BUFFERED)
            scaled = np.rint(audio[offset : offset + SAMPLE_RATE].clip(-1, 1) * 32768)
            self._buffer += scaled.clip(max=32767).astype("<i2").tobytes()
            self._notify_waiters()

    async def drain(self) -> None:
        self._draining = True
        self._notify_waiters()
        try:
            await self._wait_until(lambda: not self._buffer and self._results is None)
        finally:
            self._draining = False

    def close(self) -> None:
        self._task.cancel()

    def _notify_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        while self._failure is None and not condition():
            await self._changed.wait()
        if self._failure:
            raise self._failure

    async def _run(self) -> None:
        try:
            while True:
                await self._wait_until(lambda: self._buffer)
                await self._run_call()
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            self._failure = _to_rpc_error(cause)
            self._notify_waiters()
            self._listener.on_error(self._failure)

    async def _run_call(self) -> None:
        self._results = results = ResultAccumulator(self._sent, self._language)
        self._confirmed_to, self._input_ended = self._sent, False
        async with (
            asyncio.timeout(TIMEOUT_S) as deadline,
            self._connect() as call,
            asyncio.TaskGroup() as tasks,
        ):
            send_task = tasks.create_task(self._send(call, deadline))
            async for result in call.iter_results():
                update = results.add_result(result)
                if update.words:
                    self._confirmed_to = update.words[-1].end
                self._listener.on_update(update)
            if not self._input_ended:
                raise ConnectionError("the call ended while audio was still being sent")
            send_task.cancel()
        if results.pending:
            self._listener.on_update(Update(results.pending))
        self._results = None
        self._notify_waiters()

    async def _send(self, call: Call, deadline: asyncio.Timeout) -> None:
        now, limit = asyncio.get_running_loop().time, self._sent + _MAX_CALL_SAMPLES
        while self._buffer and self._sent < limit:
            chunk = bytes(self._buffer[:_MAX_CHUNK_BYTES])
            del self._buffer[:_MAX_CHUNK_BYTES]
            self._sent += len(chunk) // _SAMPLE_BYTES
            self._notify_waiters()
            await call.send(chunk)
            deadline.reschedule(None)
            try:
                async with asyncio.timeout(IDLE_TIMEOUT_S):
                    await self._wait_until(lambda: self._buffer or self._draining)
            except TimeoutError:
                pass
            deadline.reschedule(now() + TIMEOUT_S)
        self._input_ended = True
        await call.end_input()


def _to_rpc_error(error: Exception) -> RpcStatusError:
    # The service's message may contain the AWS account id, so the client gets only the type.
    kind = type(error).__name__
    if isinstance(error, TimeoutError):
        kind = f"no response within {TIMEOUT_S:g} s"
    code = StatusCode.RESOURCE_EXHAUSTED if "LimitExceeded" in kind else StatusCode.UNAVAILABLE
    log.error("Amazon Transcribe failed: %r", error)
    return RpcStatusError(code, f"Amazon Transcribe failed: {kind}")
