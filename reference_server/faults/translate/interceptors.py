"""Decorators that convert a function to a Modifier of TranslateStream calls."""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NoReturn

from grpc import StatusCode

from reference_server.components import ServerComponents
from reference_server.errors import RpcStatusError
from reference_server.faults.modifiers import Replacement, resolve_replacement, wrap_hook
from reference_server.faults.registry import Modifier
from reference_server.messages import Context, Handler, Message, pb
from reference_server.pipeline.pts import SAMPLES_PER_MS

BYTES_PER_MS = SAMPLES_PER_MS * 4
_MAX_QUEUED_REQUESTS = 64  # above this count, backpressure applies


@dataclass(eq=False)
class Call:
    """The observed state of one call. Counters include the current message."""

    components: ServerComponents
    context: Context
    open_calls: list[Call]  # oldest first, including this call
    shared: dict[str, Any]  # the case's state, shared by all calls
    data: dict[str, Any] = field(default_factory=dict)  # the case's state for this call
    opened_at: float = field(default_factory=time.monotonic)
    config: Message = None
    origin_ms: int = 0  # the first chunk's PTS
    pts_ms: int = 0  # the latest chunk's end
    gap_ms: int = 0  # PTS gap before the latest chunk
    chunk_ms: int = 0  # of the latest audio, in either field
    audio_ms: int = 0
    flushes: int = 0
    sentences: int = 0
    ended: bool = False
    half_closed: asyncio.Event = field(default_factory=asyncio.Event)
    requests_in: asyncio.Queue[Message] = field(default_factory=asyncio.Queue)  # None ends a queue
    responses_out: asyncio.Queue[Message] = field(default_factory=asyncio.Queue)

    @property
    def others(self) -> list[Call]:
        return [call for call in self.open_calls if call is not self]

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.opened_at

    def send(self, response: Message, delay_s: float = 0) -> None:
        """Send an additional response to the client after `delay_s`."""
        asyncio.get_running_loop().call_later(delay_s, self.responses_out.put_nowait, response)

    def inject_request(self, request: Message, delay_s: float = 0) -> None:
        """Pass an additional request to the pipeline after `delay_s`."""
        asyncio.get_running_loop().call_later(delay_s, self.requests_in.put_nowait, request)

    def abort(self, error: RpcStatusError) -> None:
        """End the call immediately with `error`."""
        self.responses_out.put_nowait(error)

    def record_request(self, request: Message) -> None:
        if request.HasField("config") and self.config is None:
            self.config = request.config
        elif request.HasField("control"):
            self.flushes += request.control.flush
            self.ended |= request.control.end
        elif is_audio(request):
            chunk = request.audio_chunk
            if not self.audio_ms:
                self.origin_ms = self.pts_ms = chunk.pts_start_ms
            self.gap_ms, self.pts_ms = chunk.pts_start_ms - self.pts_ms, chunk.pts_end_ms
            self.chunk_ms = len(get_pcm(request)) // BYTES_PER_MS
            self.audio_ms += self.chunk_ms


Hook = Callable[[Call, Message], Replacement | Awaitable[Replacement]]


class CallInterceptor:
    """Intercepts the messages of one call. By default, all are forwarded unchanged."""

    def __init__(self, call: Call) -> None:
        self.call = call

    async def on_request(self, request: Message) -> Replacement:
        return None

    async def on_half_close(self) -> Replacement:
        """Return additional requests for the pipeline."""
        return None

    async def on_response(self, response: Message) -> Replacement:
        return None

    async def on_close(self, error: RpcStatusError | None) -> Replacement:
        """Called when the pipeline ends. Return the final responses, or raise RpcStatusError."""
        if error:
            raise error
        return None

    def on_cancel(self) -> None:
        """Called when the client cancels the call or disconnects."""


def with_interceptor(create: Callable[[Call], CallInterceptor]) -> Modifier:
    @wraps(create, updated=())
    def wrap_handler(inner: Handler, components: ServerComponents) -> Handler:
        open_calls: list[Call] = []
        shared: dict[str, Any] = {}
        return lambda requests, context: _run_intercepted(
            create(Call(components, context, open_calls, shared)), inner, requests
        )

    return wrap_hook("wrap_handler")(wrap_handler)


def _make_decorator(method: str, payload: str = "") -> Callable[[Hook], Modifier]:
    def decorate(hook: Hook) -> Modifier:
        async def apply(interceptor: CallInterceptor, message: Message) -> Replacement:
            if payload and not message.HasField(payload):
                return None
            replacement = hook(interceptor.call, getattr(message, payload) if payload else message)
            return await replacement if inspect.isawaitable(replacement) else replacement

        return with_interceptor(
            type(hook.__name__, (CallInterceptor,), {method: apply, "__doc__": hook.__doc__})
        )

    return decorate


# Each hook receives the call and the named payload. It may be async or raise RpcStatusError.
on_request = _make_decorator("on_request")
on_config = _make_decorator("on_request", "config")
on_control = _make_decorator("on_request", "control")
on_response = _make_decorator("on_response")
on_sentence = _make_decorator("on_response", "sentence")
on_partial = _make_decorator("on_response", "partial")
on_live = _make_decorator("on_response", "live")
on_close = _make_decorator("on_close")  # receives the pipeline's error or None


class DelayingInterceptor(CallInterceptor):
    """Delays selected responses. Any still delayed are sent before the status."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.delayed: list[Message] = []

    def delay(self, response: Message, delay_s: float) -> None:
        def send() -> None:
            if response in self.delayed:
                self.delayed.remove(response)
                self.call.responses_out.put_nowait(response)

        self.delayed.append(response)
        asyncio.get_running_loop().call_later(delay_s, send)

    def release(self) -> list[Message]:
        delayed, self.delayed = self.delayed, []
        return delayed

    async def on_close(self, error: RpcStatusError | None) -> Replacement:
        await super().on_close(error)
        return self.release()


async def _run_intercepted(
    interceptor: CallInterceptor, inner: Handler, requests: AsyncIterator[Message]
) -> AsyncGenerator[Message]:
    call = interceptor.call

    async def read_requests() -> None:
        """Continue after the pipeline stops reading, so that every request is intercepted."""
        async for request in requests:
            call.record_request(request)
            for item in resolve_replacement(await interceptor.on_request(request), request):
                call.requests_in.put_nowait(item)
            while call.requests_in.qsize() > _MAX_QUEUED_REQUESTS:
                await asyncio.sleep(0.05)
        call.half_closed.set()
        for item in (*(await interceptor.on_half_close() or ()), None):
            call.requests_in.put_nowait(item)

    async def iter_requests() -> AsyncIterator[Message]:
        while (request := await call.requests_in.get()) is not None:
            yield request

    async def write_responses() -> None:
        failure = None
        try:
            async with aclosing(inner(iter_requests(), call.context)) as responses:
                async for response in responses:
                    call.sentences += response.HasField("sentence")
                    for item in resolve_replacement(
                        await interceptor.on_response(response), response
                    ):
                        call.responses_out.put_nowait(item)
                    await call.responses_out.join()  # propagates backpressure
        except RpcStatusError as error:
            failure = error
        for item in (*(await interceptor.on_close(failure) or ()), None):
            call.responses_out.put_nowait(item)

    tasks = [asyncio.create_task(function()) for function in (read_requests, write_responses)]
    for task in tasks:
        task.add_done_callback(partial(_forward_error, call))
    call.open_calls.append(call)
    try:
        while (item := await call.responses_out.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            call.responses_out.task_done()
    except asyncio.CancelledError, GeneratorExit:
        interceptor.on_cancel()
        raise
    finally:
        call.open_calls.remove(call)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _forward_error(call: Call, task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        call.responses_out.put_nowait(error)


async def block_forever() -> NoReturn:
    while True:
        await asyncio.Future()


def is_audio(request: Message) -> bool:
    return request.WhichOneof("payload") in ("audio", "audio_chunk")


def get_pcm(request: Message) -> bytes:
    return bytes(request.audio_chunk.pcm or request.audio)


def set_pcm(request: Message, pcm: bytes) -> None:
    if request.HasField("audio"):
        request.audio = pcm
    elif request.HasField("audio_chunk"):
        request.audio_chunk.pcm = pcm


def clear_audio(request: Message) -> None:
    """Replace the request's audio, if any, with silence."""
    set_pcm(request, bytes(len(get_pcm(request))))


def is_silent(request: Message) -> bool:
    return not get_pcm(request).strip(b"\0")


def make_control(**flags: bool) -> Message:
    return pb.TranslateStreamRequest(control=flags)


def make_sentence(sentence: Message = None, **changes: object) -> Message:
    response = pb.TranslateStreamResponse(sentence=sentence or {"translation_status": "primary"})
    for name, value in changes.items():
        setattr(response.sentence, name, value)
    return response


def shift_pts(sentence: Message, ms: int) -> None:
    sentence.src_pts_start_ms += ms
    sentence.src_pts_end_ms += ms


def make_invalid_error(reason: str) -> RpcStatusError:
    return RpcStatusError(StatusCode.INVALID_ARGUMENT, reason)


def make_internal_error() -> RpcStatusError:
    return RpcStatusError(StatusCode.INTERNAL, "the engine failed")
