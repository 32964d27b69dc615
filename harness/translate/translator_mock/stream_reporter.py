"""Tells the translator mock what each stream has sent, and adds the mock's log to the traces."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Self

import aiohttp
import msgspec

from harness.audio.text_metrics import get_base_language
from harness.core.events import Closed
from harness.core.executor import ScriptExecutor
from harness.support.redaction import redact_untrusted
from harness.translate.alignment import Arrival, UtteranceState
from harness.translate.state import Controlled, TranslateStreamState
from harness.translate.steps import Step, TranslateSpec
from harness.translate.translator_mock.control_api import (
    CONTROL_PATH,
    MAX_REPORTED_CLIPS,
    StreamReport,
    TranslatorExchange,
)

MAX_EXCHANGES_PER_STREAM = 300
MAX_LOGGED_CHARACTERS = 2000  # of each text of an exchange


class StreamReporter:
    def __init__(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        self._websocket = websocket
        self._reports: asyncio.Queue[StreamReport] = asyncio.Queue()
        self._executors: dict[str, ScriptExecutor] = {}  # of the open streams, by report key
        self._exchange_counts: dict[str, int] = {}
        self._is_language_ambiguous = False

    @classmethod
    async def connect(cls, url: str, stack: AsyncExitStack) -> Self:
        """Report to the mock at `url` until `stack` closes. Raises aiohttp.ClientError."""
        session = await stack.enter_async_context(aiohttp.ClientSession())
        reporter = cls(await session.ws_connect(f"{url}{CONTROL_PATH}/streams"))
        for coroutine in (reporter._send_reports(), reporter._receive_exchanges()):
            stack.callback(asyncio.create_task(coroutine).cancel)
        return reporter

    def requires_isolation(self, specs: Sequence[TranslateSpec]) -> bool:
        """Without one language in each prompt, a clip must not be sent in two languages at once."""
        steps = (step for spec in specs for step in spec.steps if isinstance(step, Step))
        return self._is_language_ambiguous and any(
            step.config and step.config.pair == "second" for step in steps
        )

    def watch_stream(self, executor: ScriptExecutor) -> None:
        stream, key = executor.call_spec.state, uuid.uuid4().hex
        assert isinstance(stream, TranslateStreamState)

        def report_stream(event: object) -> None:
            is_closed = isinstance(event, Closed)
            if is_closed:
                del self._executors[key], self._exchange_counts[key]
            if stream.config and stream.speech.latest:
                self._reports.put_nowait(_build_report(key, stream, is_closed))

        self._executors[key], self._exchange_counts[key] = executor, 0
        for event_type in (UtteranceState, Controlled, Arrival, Closed):
            stream.subscribe(event_type, report_stream)

    async def _send_reports(self) -> None:
        with suppress(ConnectionError):  # the next control request reports a stopped mock
            while True:
                await self._websocket.send_bytes(msgspec.json.encode(await self._reports.get()))

    async def _receive_exchanges(self) -> None:
        async for message in self._websocket:
            key, exchange = msgspec.json.decode(message.data, type=tuple[str, TranslatorExchange])
            self._is_language_ambiguous |= exchange.is_language_from_stream
            executor = self._executors.get(key)
            if executor and self._exchange_counts[key] < MAX_EXCHANGES_PER_STREAM:
                self._exchange_counts[key] += 1
                executor.annotate(time.monotonic(), _redact_and_truncate(exchange, executor))


def _build_report(key: str, stream: TranslateStreamState, is_closed: bool) -> StreamReport:
    assert stream.config is not None
    utterances = list(stream.speech.recent)[-MAX_REPORTED_CLIPS:]
    pending = stream.speech.get_pending()
    return StreamReport(
        key,
        get_base_language(stream.config.target),
        tuple(state.utterance.clip or "" for state in utterances if state not in pending),
        tuple(state.utterance.clip or "" for state in utterances if state in pending),
        is_closed,
    )


def _redact_and_truncate(
    exchange: TranslatorExchange, executor: ScriptExecutor
) -> TranslatorExchange:
    """Redaction comes first, because it would not find a secret that truncation has split."""
    half, texts = MAX_LOGGED_CHARACTERS // 2, {}
    for name in ("model", "instructions", "text", "tool", "answer"):
        text = executor.call_spec.redactor.redact_text(redact_untrusted(getattr(exchange, name)))
        is_short = len(text) <= MAX_LOGGED_CHARACTERS
        texts[name] = text if is_short else f"{text[:half]}…{text[1 - half :]}"
    return msgspec.structs.replace(exchange, **texts)
