"""Starts the translator mock, and configures it and the target's profiles for a scenario."""

import asyncio
import json
import math
import time
import uuid
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterator,
    Sequence,
)
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from msgspec.structs import replace

from harness.audio.text_metrics import get_base_language
from harness.core.executor import CallSpec
from harness.core.script import Annotate, RunCallback, Script
from harness.core.script import Step as ScriptStep
from harness.protocol.base import CallRunner, ScenarioContext
from harness.support.addresses import LOOPBACK
from harness.support.errors import SetupError
from harness.support.redaction import read_secret
from harness.support.subprocesses import (
    build_python_command,
    run_uncancellable,
    start_supervised_server,
)
from harness.translate.chunker import AudioChunker
from harness.translate.messages import DelaySource, HedgeCallLog
from harness.translate.options import HttpRequest, Options, ProfileChange, split_pair
from harness.translate.rules.hedge import HedgeAnalysis, TrialRecorded
from harness.translate.state import TranslateStreamState
from harness.translate.steps import HedgeTestStep, Step, TierStep, TranslateSpec
from harness.translate.translator_mock.confirmation import ConfirmationPlanner
from harness.translate.translator_mock.control_api import (
    CONTROL_PATH,
    TIER_NAMES,
    HedgeTestReport,
    HedgeTestSpec,
    MockResponse,
    RequestCounts,
    TierMatching,
    TierName,
)
from harness.translate.translator_mock.stream_reporter import StreamReporter

CONTROL_TIMEOUT_S = 10.0
PROFILE_REQUEST_TIMEOUT_S = 15.0
ASSUMED_DELAY_S = 1.0  # used for the mock's response times until the hedge delay is known
HANG_MARGIN_S = 4.0  # a hanging call times out, like Bedrock's, this long after three hedge delays
WATCH_MARGIN_S = 0.3  # calls are recorded for this long after the tertiary's scheduled time
MAX_TIMING_ERROR_S, RERUNS_FOR_TIMING_ERROR = 0.1, 2
MIN_PROFILE_CHANGE_S = 0.5
_POLL_MS = 20


async def start_mock_server(stack: AsyncExitStack) -> str:
    """Run the translator mock in a subprocess until `stack` closes, and return its URL."""
    command = build_python_command("harness.translate.translator_mock.server")
    ready_message = await start_supervised_server(stack, command)
    return f"http://{LOOPBACK}:{ready_message['port']}"


class MockServerClient:
    def __init__(self, url: str) -> None:
        self.url = url
        self.stream_reporter: StreamReporter | None = None

    async def connect_stream_reporter(self, stack: AsyncExitStack) -> None:
        with self._convert_errors():
            async with asyncio.timeout(CONTROL_TIMEOUT_S):
                self.stream_reporter = await StreamReporter.connect(self.url, stack)

    async def acquire_lock(self, stack: AsyncExitStack) -> None:
        """Lock the mock until `stack` closes. Raise SetupError if it is already locked."""
        url, no_timeout = f"{self.url}{CONTROL_PATH}/lock", aiohttp.ClientTimeout()
        with self._convert_errors():
            async with asyncio.timeout(CONTROL_TIMEOUT_S):
                response = await stack.enter_async_context(
                    aiohttp.request("POST", url, timeout=no_timeout, allow_redirects=False)
                )
            if response.status == HTTPStatus.CONFLICT:
                raise SetupError(
                    f"Another `check` is using the translator mock at {self.url}. Wait for it to "
                    "finish, or start a second `hibiki-harness tiers` with another --bind address."
                )
            response.raise_for_status()

    async def set_matching(self, matching: TierMatching) -> None:
        await self._send_request("PUT", "matching", object, matching)

    async def get_request_counts(self) -> RequestCounts:
        return await self._send_request("GET", "traffic", RequestCounts)

    async def measure_clock_offset(self) -> float:
        """Return an upper bound on this process's clock minus the mock's."""
        mock_time = await self._send_request("GET", "clock", float)
        return time.monotonic() - mock_time

    async def add_hedge_test(self, test_spec: HedgeTestSpec) -> str:
        return await self._send_request("POST", "races", str, test_spec)

    async def get_report(self, key: str, test_spec: HedgeTestSpec) -> HedgeTestReport:
        return await self._send_request(
            "GET", f"races/{key}", HedgeTestReport, extra_s=test_spec.watch_s
        )

    async def remove_hedge_test(self, key: str) -> None:
        await self._send_request("DELETE", f"races/{key}", object)

    async def _send_request[T](
        self,
        method: str,
        path: str,
        response_type: type[T],
        body: object = None,
        extra_s: float = 0,
    ) -> T:
        with self._convert_errors():
            async with aiohttp.request(
                method,
                f"{self.url}{CONTROL_PATH}/{path}",
                data=None if body is None else msgspec.json.encode(body),
                timeout=aiohttp.ClientTimeout(CONTROL_TIMEOUT_S + extra_s),
                allow_redirects=False,
                raise_for_status=True,
            ) as response:
                return msgspec.json.decode(await response.read(), type=response_type)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise SetupError(
                f"The request to the translator mock at {self.url} failed "
                f"({str(error) or 'timed out'}). Start `hibiki-harness tiers` at that address."
            ) from error


def build_bundled_profile_change(
    http_port: int, pair: str, default_delay_s: float
) -> ProfileChange:
    def build_update_request(delay_s: float | None) -> HttpRequest:
        source, target = split_pair(pair)
        body = json.dumps({"src_lang": source, "tgt_lang": target, "hedge_delay_s": delay_s})
        return HttpRequest(f"http://{LOOPBACK}:{http_port}/translate/update-profile", body=body)

    changed_s = default_delay_s + (1 if default_delay_s < 2 else -1)
    return ProfileChange(changed_s, build_update_request(changed_s), build_update_request(None))


@asynccontextmanager
async def apply_profile_change(
    change: ProfileChange, restart: Callable[[], Awaitable[None]] | None
) -> AsyncIterator[None]:
    """Apply `change`, and always restore it: even a failed request may have taken effect."""
    apply_headers, restore_headers = _build_headers(change.apply), _build_headers(change.restore)
    try:
        await run_uncancellable(
            _send_profile_request(change.apply, apply_headers, "The profile could not be changed")
        )
        if restart:
            await run_uncancellable(restart())  # a stopped server could not be restored
        yield
    finally:
        failure = "The profile may be left changed; send its `restore` request manually"
        await run_uncancellable(_send_profile_request(change.restore, restore_headers, failure))


def _build_headers(request: HttpRequest) -> dict[str, str]:
    headers = {
        name.lower(): value
        if isinstance(value, str)
        else read_secret(value.env, f"the value of the '{name}' header")
        for name, value in request.headers.items()
    }
    return {"content-type": "application/json", **headers}


async def _send_profile_request(
    request: HttpRequest, headers: dict[str, str], failure: str
) -> None:
    """Errors omit the URL and the response body, because either may contain a secret."""
    try:
        async with aiohttp.request(
            request.method,
            request.url,
            data=request.body.encode(),
            headers=headers,
            timeout=aiohttp.ClientTimeout(PROFILE_REQUEST_TIMEOUT_S),
            allow_redirects=False,
        ) as response:
            if not 200 <= response.status < 300:
                raise SetupError(f"{failure}. The request got HTTP status {response.status}.")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise SetupError(f"{failure}. The request failed with {type(error).__name__}.") from None


class HedgeTestController:
    """Runs the hedge tests of one run. The control stream shows how the target calls the mock."""

    def __init__(
        self,
        client: MockServerClient,
        options: Options,
        profile: ProfileChange | None,
        restart: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self._client = client
        self.stream_reporter = client.stream_reporter
        self._profile = profile
        self._restart = restart
        self._exit_stacks: dict[str, AsyncExitStack] = {}  # of running scenarios, by context key
        self._delay_s = ASSUMED_DELAY_S if options.hedge_delay_s is None else options.hedge_delay_s
        self._delay_source: DelaySource = "unknown" if options.hedge_delay_s is None else "declared"
        self._should_measure = options.hedge_delay_s is None
        self._measurement_lock = asyncio.Lock()
        self._clock_offset_s = math.inf
        self._planner = ConfirmationPlanner()
        self._accepted_tiers: set[TierName] = set()
        self._rejected_tiers: set[TierName] = set()
        self._waiting_streams: list[TranslateStreamState] = []  # the first open one runs its test
        self.is_mock_called = False  # whether the target calls the translator mock
        self.can_match_by_words = False  # whether its calls contain the spoken words

    @asynccontextmanager
    async def observe_requests(self) -> AsyncIterator[None]:
        """Set `is_mock_called` and `can_match_by_words` from an enclosed stream of known speech."""
        before = await self._client.get_request_counts()
        yield
        after = await self._client.get_request_counts()
        await self._update_clock_offset()
        self.is_mock_called = after.translations > before.translations
        self.can_match_by_words = after.recognised > before.recognised

    def find_missing_profile_setup(self) -> str | None:
        if self._profile is None:
            return "set the `apply` and `restore` requests in the target file's [translate.profile]"
        if self._delay_source != "declared":
            return "pass the target's default hedge delay with --hedge-delay"
        if abs(self._profile.hedge_delay_s - self._delay_s) < MIN_PROFILE_CHANGE_S:
            return (
                f"[translate.profile] hedge_delay_s ({self._profile.hedge_delay_s:g}) must differ "
                f"from the default ({self._delay_s:g}) by at least {MIN_PROFILE_CHANGE_S} s"
            )
        return None

    def get_max_latency_s(self, test_step: HedgeTestStep) -> float:
        """Return the most latency that a test can add to a sentence: its tiers in sequence."""
        return sum(response.after_s for response in self._build_mock_responses(test_step).values())

    async def measure_hedge_delay(
        self,
        build_call_spec: Callable[[TranslateSpec, ScenarioContext], CallSpec],
        execute: CallRunner,
        timeout_s: float,
    ) -> None:
        """Estimate the hedge delay by delaying the primary tier until the secondary is called."""
        async with self._measurement_lock:
            if not self._should_measure:
                return
            test_step = HedgeTestStep("race-1", primary=TierStep(ms=round(timeout_s * 1000)))
            spec = TranslateSpec(steps=("config", Step(race=test_step)))
            context = ScenarioContext(Path(), str(uuid.uuid4()))
            async with self.prepare_scenario([spec], context):
                probe = build_call_spec(spec, context)
                call_logs = probe.state.collect_events(HedgeCallLog)
                await execute(probe)
            if probe.state.is_rejected_for_capacity:
                return
            self._should_measure = False
            match call_logs[-1].calls if call_logs else ():
                case (first, second, *_) if (first.tier, second.tier) == TIER_NAMES[:2]:
                    if first.end_reason != "answered" or second.at < (first.ended_at or 0):
                        self._delay_s, self._delay_source = second.at, "measured"

    @asynccontextmanager
    async def prepare_scenario(
        self, specs: Sequence[TranslateSpec], context: ScenarioContext
    ) -> AsyncIterator[None]:
        profile_states = {
            test_step.profile for spec in specs for test_step in spec.list_hedge_tests()
        }
        async with AsyncExitStack() as stack:
            self._exit_stacks[context.key] = stack
            stack.callback(self._exit_stacks.pop, context.key)
            if profile_states - {None}:
                assert self._profile is not None
                restart = self._restart if "restarted" in profile_states else None
                await stack.enter_async_context(apply_profile_change(self._profile, restart))
            yield

    def run_hedge_test(
        self,
        test_step: HedgeTestStep,
        stream: TranslateStreamState,
        chunker: AudioChunker,
        context: ScenarioContext,
        send_clip: Callable[[bool], Script],
        is_last_on_stream: bool,
    ) -> Script:
        """`send_clip(requires_sentence)` sends the test's clip and waits for its sentence."""
        run_once = partial(self._run_once, stream, chunker, context, send_clip)
        if test_step.profile or self._should_measure:
            call_log = yield from run_once(test_step)
            yield Annotate(chunker.due, call_log)
        else:
            run_test = partial(self._run_with_acceptance_check, stream, chunker, run_once)
            yield from self._planner.run_with_confirmation(test_step, run_test, is_last_on_stream)

    def _run_with_acceptance_check(
        self,
        stream: TranslateStreamState,
        chunker: AudioChunker,
        run_once: Callable[[HedgeTestStep], Generator[ScriptStep, None, HedgeCallLog]],
        test_step: HedgeTestStep,
    ) -> Generator[ScriptStep, None, list[TrialRecorded]]:
        """Evaluate `test_step` only if an unused result cannot be due to the answer's format."""
        while True:
            call_log = yield from run_once(test_step)
            analysis = HedgeAnalysis(call_log, stream.speech.latest)
            self._accepted_tiers |= analysis.marked_tiers
            unconfirmed_tiers = [
                tier
                for tier in analysis.list_unused_tiers()
                if getattr(test_step, tier).does == "answer" and tier not in self._accepted_tiers
            ]
            if not unconfirmed_tiers:
                recorded_trials = stream.collect_events(TrialRecorded)
                yield Annotate(chunker.due, call_log)
                return list(recorded_trials)
            yield Annotate(chunker.due, replace(call_log, is_evidence=False))
            if (tier := unconfirmed_tiers[0]) in self._rejected_tiers:
                return []
            call_log = yield from run_once(_build_acceptance_test(test_step.say, tier))
            analysis = HedgeAnalysis(call_log, stream.speech.latest)
            is_rejected = analysis.is_result_empty and tier in analysis.list_unused_tiers()
            (self._rejected_tiers if is_rejected else self._accepted_tiers).add(tier)
            rejected_tier = tier if is_rejected else None
            yield Annotate(
                chunker.due, replace(call_log, is_evidence=False, rejected_tier=rejected_tier)
            )
            if is_rejected:
                return []

    def _run_once(
        self,
        stream: TranslateStreamState,
        chunker: AudioChunker,
        context: ScenarioContext,
        send_clip: Callable[[bool], Script],
        test_step: HedgeTestStep,
    ) -> Generator[ScriptStep, None, HedgeCallLog]:
        stack = self._exit_stacks[context.key]
        test_spec = HedgeTestSpec(
            clip=test_step.say if self.can_match_by_words else None,
            language=get_base_language(stream.config.target) if stream.config else "",
            responses=self._build_mock_responses(test_step),
            watch_s=0 if test_step.profile else 2 * self._delay_s + WATCH_MARGIN_S,
        )
        # The specification does not require a sentence for speech that no tier translates.
        requires_sentence = any(
            getattr(test_step, tier).does == "answer" for tier in self._accepted_tiers
        )
        if not self.can_match_by_words:
            # The mock attributes calls by time, so a scenario's streams run one test at a time.
            self._waiting_streams.append(stream)
            yield from _poll_until(lambda: self._get_next_stream() is stream, chunker)
        for _ in range(1 + RERUNS_FOR_TIMING_ERROR):
            key = yield from _wait_for_coroutine(
                self._client.add_hedge_test(test_spec), chunker, stack
            )
            stack.push_async_callback(self._remove_hedge_test, key)
            yield from send_clip(requires_sentence)
            report, started_at = yield from _wait_for_coroutine(
                self._fetch_report(key, test_spec), chunker, stack
            )
            # Repeat a test during which the mock was delayed, which is not the target's fault.
            if all(call.timing_error_s <= MAX_TIMING_ERROR_S for call in report.calls):
                break
        if not self.can_match_by_words:
            self._waiting_streams.remove(stream)
        change = self._profile if test_step.profile else None
        return HedgeCallLog(
            calls=report.calls,
            watched_s=report.watched_s,
            delay_s=self._delay_s,
            delay_source=self._delay_source,
            winnable=test_step.winnable,
            profile=test_step.profile,
            changed_delay_s=change.hedge_delay_s if change else 0,
            started_at=started_at,
        )

    def _get_next_stream(self) -> TranslateStreamState:
        return next(stream for stream in self._waiting_streams if stream.closed is None)

    async def _fetch_report(
        self, key: str, test_spec: HedgeTestSpec
    ) -> tuple[HedgeTestReport, float | None]:
        """Remove the test. Return its report, and the time of its first call on this clock."""
        report = await self._client.get_report(key, test_spec)
        await self._client.remove_hedge_test(key)
        await self._update_clock_offset()
        return report, report.started_at + self._clock_offset_s if report.calls else None

    async def _update_clock_offset(self) -> None:
        offset_s = await self._client.measure_clock_offset()
        self._clock_offset_s = min(self._clock_offset_s, offset_s)

    async def _remove_hedge_test(self, key: str) -> None:
        with suppress(SetupError):  # the mock also removes a test when it expires
            await self._client.remove_hedge_test(key)

    def _build_mock_responses(self, test_step: HedgeTestStep) -> dict[TierName, MockResponse]:
        delay_s = self._delay_s
        if test_step.profile and self._profile:
            delay_s = max(delay_s, self._profile.hedge_delay_s)
        return {
            tier: _build_mock_response(getattr(test_step, tier), delay_s) for tier in TIER_NAMES
        }


def _build_acceptance_test(clip: str, answering_tier: TierName) -> HedgeTestStep:
    """The other tiers return empty results, because an SDK would retry an error."""
    primary, secondary, tertiary = (
        TierStep("answer" if tier == answering_tier else "empty") for tier in TIER_NAMES
    )
    return HedgeTestStep(clip, primary, secondary, tertiary)


def _build_mock_response(step: TierStep, delay_s: float) -> MockResponse:
    if step.does == "hang":
        return MockResponse("hang", 3 * delay_s + HANG_MARGIN_S)
    return MockResponse(step.does, step.delays * delay_s + step.ms / 1000)


def _wait_for_coroutine[T](
    coroutine: Coroutine[Any, Any, T], chunker: AudioChunker, stack: AsyncExitStack
) -> Generator[ScriptStep, None, T]:
    """A script cannot await, so yield idle steps until `coroutine` completes."""
    task = asyncio.create_task(coroutine)
    stack.push_async_callback(_cancel_task, task)
    yield from _poll_until(task.done, chunker)
    return task.result()


def _poll_until(condition: Callable[[], bool], chunker: AudioChunker) -> Script:
    while not condition():
        chunker.skip_time(_POLL_MS)
        yield RunCallback(chunker.due, lambda: None)


async def _cancel_task(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
