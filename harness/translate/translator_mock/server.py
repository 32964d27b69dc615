"""The translator mock's HTTP server: AWS paths for the target, control paths for the harness.

It runs in its own process, so that the harness's work does not delay its timestamps.
"""

import asyncio
import json
import math
import random
import re
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from harness.audio.text_metrics import get_base_language
from harness.support.addresses import LOOPBACK
from harness.support.errors import UsageError
from harness.translate.translator_mock import responses, wire_format
from harness.translate.translator_mock.answer_format import AnswerValues, format_answer
from harness.translate.translator_mock.control_api import (
    CONTROL_PATH,
    TIER_NAMES,
    CallEndReason,
    HedgeTestSpec,
    MockResponse,
    ModelMatcher,
    RequestCounts,
    StreamReport,
    TierMatching,
    TierName,
    TranslatorExchange,
    add_tier_marker,
)
from harness.translate.translator_mock.hedge_registry import MAX_HEDGE_TESTS, HedgeTestRegistry
from harness.translate.translator_mock.http_server import (
    MAX_REQUEST_BYTES,
    HttpCall,
    RequestTooLargeError,
    serve_http,
)
from harness.translate.translator_mock.language import (
    LANGUAGE_NAMES,
    PromptLanguages,
    find_prompt_languages,
)
from harness.translate.translator_mock.stream_registry import (
    OpenStream,
    StreamRegistry,
    select_current_section,
    split_sections,
)
from harness.translate.translator_mock.wire_format import Answer, TranslationRequest

MAX_QUEUED_EXCHANGES = 1024
_UNSUPPORTED_ERROR = (
    404,
    "UnknownOperationException",
    "the translator mock supports only Bedrock Runtime and Translate's TranslateText",
)
_FAILURE_TEXTS = {"empty": "", "blank": " \n "}
_BEDROCK_PATH = re.compile(rf"/model/(.+)/({'|'.join(wire_format.OPERATIONS)})")
_ORIGIN_ERROR = (
    403,
    "AccessDeniedException",
    "the translator mock rejects requests with an Origin header",
)
_INVALID_BODY_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_P95_SIGMAS = NormalDist().inv_cdf(0.95)


@dataclass(frozen=True)
class LatencyDistribution:
    """A log-normal distribution, which approximates real service latencies."""

    median_s: float = 0.05
    p95_s: float = 0.05

    def draw(self) -> float:
        if self.p95_s <= self.median_s:
            return self.median_s
        sigma = math.log(self.p95_s / self.median_s) / _P95_SIGMAS
        return random.lognormvariate(math.log(self.median_s), sigma)


class TranslatorMockServer:
    def __init__(self, latencies: Mapping[TierName, LatencyDistribution]) -> None:
        self._latencies = latencies
        self._registry = HedgeTestRegistry()
        self._streams = StreamRegistry()
        self._matching = TierMatching()
        self._is_locked = False
        self.request_counts = RequestCounts()

    @asynccontextmanager
    async def serve(self, host: str, port: int) -> AsyncIterator[int]:
        app = web.Application(
            middlewares=[_reject_invalid_requests], client_max_size=MAX_REQUEST_BYTES
        )
        app.router.add_get(f"{CONTROL_PATH}/streams", self._on_stream_reporter)
        app.router.add_post(f"{CONTROL_PATH}/lock", self._on_lock_request)
        app.router.add_put(f"{CONTROL_PATH}/matching", self._set_matching)
        app.router.add_get(f"{CONTROL_PATH}/traffic", self._get_request_counts)
        app.router.add_get(f"{CONTROL_PATH}/clock", self._get_clock)
        app.router.add_post(f"{CONTROL_PATH}/races", self._add_hedge_test)
        app.router.add_get(f"{CONTROL_PATH}/races/{{key}}", self._report_hedge_test)
        app.router.add_delete(f"{CONTROL_PATH}/races/{{key}}", self._remove_hedge_test)
        responses.find_clip_matches("")  # load the clips now, not during the first test
        async with AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(self._registry.track_loop_delay()).cancel)
            try:
                bound_port = await stack.enter_async_context(
                    serve_http(app, self._on_call, host, port)
                )
            except OSError as error:
                problem = f"Cannot listen on {host}:{port}: {error.strerror}."
                raise UsageError(f"{problem} Choose another address with --bind.") from error
            yield bound_port

    async def _on_call(self, call: HttpCall) -> None:
        now = time.monotonic()
        timing_error_s = self._registry.get_timing_error_s(now)
        if "origin" in call.headers:
            return await _send_error(call, *_ORIGIN_ERROR)
        try:
            if not (request := await _read_request(call)):
                return await _send_error(call, *_UNSUPPORTED_ERROR)
            writer = self._prepare_response(call, request, now, timing_error_s)
        except RequestTooLargeError:
            message = f"the request body exceeds {MAX_REQUEST_BYTES} bytes"
            return await _send_error(call, 413, "ValidationException", message)
        except _INVALID_BODY_ERRORS as error:
            return await _send_error(call, 400, "ValidationException", str(error))
        return await writer.send(now)

    def _prepare_response(
        self, call: HttpCall, request: TranslationRequest, now: float, timing_error_s: float
    ) -> _ResponseWriter:
        sections = split_sections(request)
        streams = self._streams.find_streams(sections)
        section = select_current_section(request, sections, streams[0].report if streams else None)
        prompt_languages = _find_request_languages(request)
        tier, matcher = self._classify_tier(request, prompt_languages)
        is_translation = bool(tier) or (
            prompt_languages.is_translation and not self._should_ignore(request)
        )
        self.request_counts.translations += is_translation
        self.request_counts.recognised += is_translation and bool(section.matches)

        clips = [match.clip.name for match in section.matches if match.is_complete]
        test = self._registry.find_test(clips) if tier else None
        languages = [stream.report.language for stream in streams]
        language = (
            prompt_languages.resolve_target(languages or ([test.spec.language] if test else []))
            or self._streams.latest_language
        )
        if test and language != test.spec.language and language in LANGUAGE_NAMES:
            test = None

        source_text = responses.build_echo(section.text, section.matches)
        text = source_text
        if is_translation:
            text = responses.build_translation(section.text, section.matches, language)
        if tier and test:
            mock_response = test.spec.responses[tier]
            text = _FAILURE_TEXTS.get(mock_response.behaviour, add_tier_marker(tier, text))
        else:
            latency_s = self._latencies.get(tier or "primary", LatencyDistribution()).draw()
            mock_response = MockResponse("answer", latency_s)
        template = (matcher.answer or self._matching.answer) if matcher else None
        answer = format_answer(request, AnswerValues(text, source_text, language), template)

        if streams:
            streams = [
                stream for stream in streams if stream.report.language == language
            ] or streams
            streams[0].log_exchange(
                TranslatorExchange(
                    tier,
                    request.model,
                    request.instructions,
                    request.text,
                    answer.content,
                    mock_response.behaviour,
                    mock_response.after_s,
                    call.http_version,
                    tool=answer.tool_name or "",
                    candidate_stream_count=len(streams),
                    is_language_from_stream=is_translation
                    and not prompt_languages.is_sole_target(language),
                )
            )
        on_end = None
        if tier and test:
            on_end = partial(test.record_call_end, test.record_call(tier, now, timing_error_s))
        return _ResponseWriter(
            call, request, answer, mock_response, on_end or (lambda end_reason: None)
        )

    def _classify_tier(
        self, request: TranslationRequest, languages: PromptLanguages
    ) -> tuple[TierName | None, ModelMatcher | None]:
        if request.api == "translate":
            return "tertiary", None
        matchers = self._matching.primary, self._matching.secondary
        for tier, matcher in zip(TIER_NAMES, matchers, strict=False):
            is_match = (
                _is_in_prompt(request, matcher.body) if matcher.body else languages.is_translation
            )
            if is_match and matcher.model.casefold() in request.model.casefold():
                return (None, None) if self._should_ignore(request) else (tier, matcher)
        return None, None

    def _should_ignore(self, request: TranslationRequest) -> bool:
        ignore = self._matching.ignore
        return request.api != "translate" and bool(ignore and _is_in_prompt(request, ignore))

    async def _on_stream_reporter(self, request: web.Request) -> web.WebSocketResponse:
        """Receive a harness's StreamReports, and send it the exchanges of those streams."""
        await (websocket := web.WebSocketResponse()).prepare(request)
        exchanges: asyncio.Queue[bytes] = asyncio.Queue(MAX_QUEUED_EXCHANGES)

        def log_exchange(key: str, exchange: TranslatorExchange) -> None:
            with suppress(asyncio.QueueFull):
                exchanges.put_nowait(msgspec.json.encode((key, exchange)))

        async def send_exchanges() -> None:
            with suppress(ConnectionError):
                while True:
                    await websocket.send_bytes(await exchanges.get())

        sender, keys = asyncio.create_task(send_exchanges()), set()
        try:
            async for message in websocket:
                report = msgspec.json.decode(message.data, type=StreamReport)
                keys.add(report.key)
                self._streams.update(OpenStream(report, partial(log_exchange, report.key)))
        finally:
            sender.cancel()
            for key in keys:
                self._streams.remove(key)
        return websocket

    async def _on_lock_request(self, request: web.Request) -> web.StreamResponse:
        """Hold the lock until the client disconnects, so a killed client releases it too."""
        if self._is_locked:
            return _make_error_response(409, "ConflictException", "another client holds the lock")
        self._is_locked = True
        try:
            await (response := web.StreamResponse()).prepare(request)
            await asyncio.Event().wait()
            return response
        finally:
            self._is_locked = False

    async def _set_matching(self, request: web.Request) -> web.Response:
        self._matching = msgspec.json.decode(await request.read(), type=TierMatching)
        return _make_json_response(None)

    async def _get_request_counts(self, request: web.Request) -> web.Response:
        return _make_json_response(self.request_counts)

    async def _get_clock(self, request: web.Request) -> web.Response:
        return _make_json_response(time.monotonic())

    async def _add_hedge_test(self, request: web.Request) -> web.Response:
        spec = msgspec.json.decode(await request.read(), type=HedgeTestSpec)
        if len(spec.responses) != len(TIER_NAMES) or len(self._registry.tests) >= MAX_HEDGE_TESTS:
            message = (
                f"`cues` requires all three tiers, and at most {MAX_HEDGE_TESTS} tests may run"
            )
            return _make_error_response(400, "ValidationException", message)
        return _make_json_response(self._registry.add(spec))

    async def _report_hedge_test(self, request: web.Request) -> web.Response:
        if test := self._registry.tests.get(request.match_info["key"]):
            return _make_json_response(await test.build_report())
        return _make_error_response(404, "ResourceNotFoundException", "no hedge test has this key")

    async def _remove_hedge_test(self, request: web.Request) -> web.Response:
        self._registry.tests.pop(request.match_info["key"], None)
        return _make_json_response(None)


@dataclass(frozen=True)
class _ResponseWriter:
    """Sends one MockResponse. Calls `on_end` before the last bytes, so before the target reacts."""

    call: HttpCall
    request: TranslationRequest
    answer: Answer
    mock_response: MockResponse
    on_end: Callable[[CallEndReason], None]

    async def send(self, called_at: float) -> None:
        try:
            await self._write(called_at)
        finally:
            self.on_end("abandoned")  # no effect if an end was already recorded

    async def _write(self, called_at: float) -> None:
        call, request = self.call, self.request
        behaviour, after_s = self.mock_response.behaviour, self.mock_response.after_s
        if behaviour in ("throttle", "hang"):
            await _sleep_until(called_at + after_s)
            self.on_end("refused")
            await _send_error(call, *_get_rejection(request, is_throttled=behaviour == "throttle"))
            return
        headers = {"content-type": request.content_type}
        if request.is_streaming:
            first_part, remainder = wire_format.encode_stream(request, self.answer)
            await _sleep_until(called_at + after_s / 2)
            await call.start_response(200, headers)
            await call.write(first_part)
            await _sleep_until(called_at + after_s)
        else:
            remainder = wire_format.encode_response(request, self.answer)
            await _sleep_until(called_at + after_s)
            await call.start_response(200, headers | {"content-length": str(len(remainder))})
        if behaviour == "drop":
            self.on_end("cut")
            await call.write(b"" if request.is_streaming else remainder[: len(remainder) // 2])
            call.abort()
        else:
            self.on_end("answered" if behaviour == "answer" else "empty")
            await call.write(remainder, is_last=True)


async def _read_request(call: HttpCall) -> TranslationRequest | None:
    """Return None for an operation that the mock does not support."""
    if call.method == "POST" and (match := _BEDROCK_PATH.fullmatch(call.path)):
        return wire_format.parse_bedrock_request(match[1], match[2], await call.read_body())
    if call.headers.get("x-amz-target") == wire_format.TRANSLATE_TARGET:
        return wire_format.parse_translate_request(await call.read_body())
    return None


def _find_request_languages(request: TranslationRequest) -> PromptLanguages:
    if request.api == "translate":
        target = (get_base_language(request.target),)
        return PromptLanguages(target, target, None, is_translation=True)
    return find_prompt_languages(request.instructions, request.text)


async def _sleep_until(deadline: float) -> None:
    await asyncio.sleep(deadline - time.monotonic())


def _is_in_prompt(request: TranslationRequest, fragment: str) -> bool:
    return fragment.casefold() in request.prompt.casefold()


def _get_rejection(request: TranslationRequest, is_throttled: bool) -> tuple[int, str, str]:
    is_translate = request.api == "translate"
    if is_throttled:
        kind = "TooManyRequestsException" if is_translate else "ThrottlingException"
        return 400 if is_translate else 429, kind, "simulated throttling"
    kind = "ServiceUnavailableException" if is_translate else "ModelTimeoutException"
    return 500 if is_translate else 408, kind, "simulated timeout"


async def _send_error(call: HttpCall, status: int, kind: str, message: str) -> None:
    body = msgspec.json.encode({"__type": kind, "message": message})
    headers = {"content-type": "application/json", "content-length": str(len(body))}
    await call.start_response(status, headers | {"x-amzn-errortype": kind})
    await call.write(body, is_last=True)


def _make_error_response(status: int, kind: str, message: str) -> web.Response:
    return web.json_response({"__type": kind, "message": message}, status=status)


def _make_json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


@web.middleware
async def _reject_invalid_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    # A web page can post to a loopback address, but the browser then adds an Origin header.
    if "Origin" in request.headers and request.path.startswith(CONTROL_PATH):
        return _make_error_response(*_ORIGIN_ERROR)
    try:
        return await handler(request)
    except _INVALID_BODY_ERRORS as error:
        return _make_error_response(400, "ValidationException", str(error))


async def serve() -> None:
    async with TranslatorMockServer({}).serve(LOOPBACK, 0) as port:
        print(json.dumps({"port": port}), flush=True)
        await asyncio.to_thread(sys.stdin.read)  # stdin closes when the harness exits or is killed


if __name__ == "__main__":
    asyncio.run(serve())
