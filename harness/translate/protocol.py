"""The TranslateStream implementation of the protocol interface: server set-up and report hooks."""

import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import msgspec

from harness.audio.text_metrics import format_quoted, get_base_language
from harness.core.events import AnnotationAdded, Event, Received, Sent
from harness.core.rules import Counts
from harness.core.settings import EvaluationSettings
from harness.protobuf.schema import Schema
from harness.protocol.base import Protocol, ProtocolConfig, ProtocolSetup, ServerHandle
from harness.protocol.timeline import AudioTrack, Mark, iter_default_marks
from harness.support.addresses import Endpoint
from harness.support.errors import UsageError
from harness.support.redaction import SecretRedactor, read_secret
from harness.translate import messages
from harness.translate.client import TranslateClient
from harness.translate.codec import PROTO_FILE, SERVICE
from harness.translate.messages import Audio, HedgeCallLog, Sentence, Utterance
from harness.translate.options import (
    MAX_HEDGE_DELAY_S,
    PAIR_PATTERN,
    URL_PATTERN,
    Options,
    ProfileChange,
    Tiers,
    split_pair,
)
from harness.translate.rules import RULES
from harness.translate.rules.hedge import (
    FALLBACK_TIERS,
    NotLate,
    StatusIdentifiesWinner,
    list_rejected_tiers,
)
from harness.translate.state import TranslateStreamState
from harness.translate.steps import TranslateSpec
from harness.translate.translator_mock.control_api import (
    TierName,
    TranslatorExchange,
    build_isolated_environment,
)

if TYPE_CHECKING:
    from harness.protocol.input_model import InputModel
    from harness.protocol.workload import Workload
    from harness.translate.translator_mock.controller import MockServerClient

# High enough to run the suite concurrently, and low enough for one scenario to reach.
BUNDLED_STREAM_LIMITS = {"simulated": 100, "local": 16, "aws": 16}
BUNDLED_HEDGE_DELAY_S = 0.5

MAX_STATUSES_SHOWN = 8

_AWS_TIERS = "--tiers=aws"
_ANNOUNCED_KEYS = ("max_streams", "whisper_models", "hedge_delay_s")  # by the bundled server
_UNSTORED_KEYS = ("tiers", "profile")  # they may hold secrets


class TranslateProtocol(Protocol):
    name = "translate"
    proto_file = PROTO_FILE
    service = SERVICE
    options_type = Options
    stream_spec = TranslateSpec
    needs = (
        "second-pair",
        "whisper-model",
        "stream-limit",
        "legacy-field",
        "diarization",
        "stand-in",
        "profile-requests",
    )
    messages = messages.MESSAGE_TYPES
    requirements_path = Path(__file__).with_name("requirements.yaml")
    rules = RULES

    def get_input_model(self) -> InputModel:
        from harness.translate.input_model import INPUT_MODEL

        return INPUT_MODEL

    def get_workload_type(self) -> type[Workload]:
        from harness.translate.load import TranslateWorkload

        return TranslateWorkload

    def iter_timeline_marks(self, events: Sequence[Event], is_complete: bool) -> Iterator[Mark]:
        return iter_marks(events, is_complete)

    def create_state(self, settings: EvaluationSettings) -> TranslateStreamState:
        return TranslateStreamState(settings)

    def create_client(
        self, schema: Schema, endpoint: Endpoint, settings: EvaluationSettings
    ) -> TranslateClient:
        return TranslateClient(schema, endpoint, settings)

    async def set_up(
        self, config: ProtocolConfig, redactor: SecretRedactor, stack: AsyncExitStack
    ) -> ProtocolSetup:
        table = msgspec.convert(config.table, Options)
        for request in (table.profile.apply, table.profile.restore) if table.profile else ():
            for value in request.headers.values():
                if not isinstance(value, str):
                    redactor.add(read_secret(value.env, "a profile request's header"))
        if (delay_s := config.hedge_delay_s or 0) > MAX_HEDGE_DELAY_S:
            raise UsageError(f"--hedge-delay is {delay_s:g} s (limit: {MAX_HEDGE_DELAY_S} s).")
        arguments = _build_server_arguments(config, stack)
        calls_aws = config.server_kind == "spawned" or config.engine == "aws"
        mock_server = await _open_mock_server(
            config, table.tiers or Tiers(), calls_aws or _AWS_TIERS in arguments, stack
        )
        return ProtocolSetup(
            partial(_create_session_client, mock_server, table.profile),
            arguments,
            build_isolated_environment(mock_server.url, os.environ) if mock_server else {},
        )

    def get_notes(self, counts: Mapping[str, Mapping[str, float]]) -> list[str]:
        return format_hedge_notes(counts)

    def resolve_options(
        self, config: ProtocolConfig, ready_message: Mapping[str, Any]
    ) -> dict[str, Any]:
        options = {key: value for key, value in config.table.items() if key not in _UNSTORED_KEYS}
        if ready_message:
            options |= {key: ready_message[key] for key in _ANNOUNCED_KEYS}
        if config.hedge_delay_s is not None:
            options["hedge_delay_s"] = config.hedge_delay_s
        for pair in config.pairs:
            if not re.fullmatch(PAIR_PATTERN, pair):
                raise UsageError(f"--pair {pair}: write the source and the target, such as en:ja.")
        served_pairs = (":".join(pair) for pair in ready_message.get("pairs", ()))
        pairs = dict.fromkeys([*config.pairs, *served_pairs])
        options["pairs"] = list(pairs or options.get("pairs") or Options().pairs)
        for pair in options["pairs"][:2]:
            config.require_english(split_pair(pair)[0])
        return options

    def get_source_language(self, config: ProtocolConfig) -> str:
        return get_base_language((config.pairs or config.table.get("pairs") or Options().pairs)[0])


def create() -> TranslateProtocol:
    return TranslateProtocol()


def _build_server_arguments(config: ProtocolConfig, stack: AsyncExitStack) -> list[str]:
    if config.server_kind != "bundled" or not config.runs_suite:
        return []
    directory = stack.enter_context(TemporaryDirectory(prefix="hibiki-"))
    delay_s = BUNDLED_HEDGE_DELAY_S if config.hedge_delay_s is None else config.hedge_delay_s
    return [
        f"--max-streams={BUNDLED_STREAM_LIMITS[config.engine]}",
        f"--profiles={Path(directory, 'profiles.sqlite')}",  # profiles must survive a restart
        f"--hedge-delay={delay_s}",
        *([_AWS_TIERS] if config.engine == "simulated" else []),
    ]


async def _open_mock_server(
    config: ProtocolConfig, tiers: Tiers, server_calls_aws: bool, stack: AsyncExitStack
) -> MockServerClient | None:
    """Connect to the configured mock server, or start one if `server_calls_aws`."""
    if config.tiers_url is not None and not re.fullmatch(URL_PATTERN, config.tiers_url):
        raise UsageError(
            "--tiers takes the URL that `tiers` prints, such as http://127.0.0.1:8054."
        )
    url = config.tiers_url or tiers.url
    if not (url or server_calls_aws):
        return None
    # Imported late: load workers import this module, and do not need aiohttp.
    from harness.translate.translator_mock.controller import MockServerClient, start_mock_server

    client = MockServerClient(url.rstrip("/") if url else await start_mock_server(stack))
    if url and config.runs_suite:
        await client.acquire_lock(stack)
    await client.set_matching(tiers.matching)
    await client.connect_stream_reporter(stack)
    return client


def _create_session_client(
    mock_server: MockServerClient | None,
    profile_change: ProfileChange | None,
    schema: Schema,
    endpoint: Endpoint,
    settings: EvaluationSettings,
    server: ServerHandle,
) -> TranslateClient:
    if mock_server is None:
        return TranslateClient(schema, endpoint, settings)
    from harness.translate.translator_mock import controller

    options = msgspec.convert(settings.options, Options)
    if server.ready_message and len(options.pairs) > 1:
        profile_change = controller.build_bundled_profile_change(
            server.ready_message["http_port"], options.pairs[1], options.hedge_delay_s or 0
        )
    hedge_controller = controller.HedgeTestController(
        mock_server, options, profile_change, server.restart
    )
    return TranslateClient(schema, endpoint, settings, hedge_controller)


def iter_marks(events: Sequence[Event], is_complete: bool) -> Iterator[Mark]:
    track = AudioTrack(is_complete=is_complete)
    has_client_pts = False
    for event in events:
        if isinstance(event, Sent) and isinstance(audio := event.message, Audio):
            track.add(event.at, audio.from_ms, audio.until_ms)
            has_client_pts |= audio.timestamp_mode in ("next", "last")
    yield from track.iter_marks()

    for event in events:
        match event:
            case AnnotationAdded(message=Utterance() as speech):
                label = format_quoted(speech.text, 80) if speech.text else "speech"
                if span := track.get_time_span(speech.start_ms, speech.end_ms):
                    yield Mark("speech", f"{speech.start_ms}-{speech.end_ms} ms {label}", span=span)
            case Received(message=Sentence() as sentence):
                span = (
                    track.get_time_span(sentence.start_ms, sentence.end_ms)
                    if has_client_pts
                    else None
                )
                label = (
                    f"PTS {sentence.start_ms}-{sentence.end_ms} "
                    f"{format_quoted(sentence.translation, 80)} "
                    f"{format_quoted(sentence.status, 30)}"
                )
                yield Mark("responses", label, event.at, span)
            case AnnotationAdded(message=HedgeCallLog() as call_log):
                yield from _iter_tier_call_marks(call_log, event.at)
            case AnnotationAdded(message=TranslatorExchange() as exchange):
                yield Mark("tier calls", str(exchange), event.at)
            case _:
                yield from iter_default_marks(event)


def _iter_tier_call_marks(call_log: HedgeCallLog, logged_at: float) -> Iterator[Mark]:
    # An older trace has no `started_at`, but its log was added when the test ended.
    started_at = call_log.started_at or logged_at - call_log.watched_s
    for call in call_log.calls:
        end = max(call_log.watched_s, call.at) if call.ended_at is None else call.ended_at
        span = started_at + call.at, started_at + end
        label = f"{call.tier} at +{call.at:.2f} s, {call.end_reason}"
        yield Mark("tier calls", label, span=span, faint=call.end_reason != "answered")


def format_hedge_notes(counts: Mapping[str, Counts]) -> list[str]:
    all_counts = {key: count for totals in counts.values() for key, count in totals.items()}
    if rejected_tiers := list_rejected_tiers(all_counts):
        return [
            f"The hedge rules have no verdict: the target did not use the translator mock's answer "
            f"for these tiers, even when no other tier answered: {', '.join(rejected_tiers)}. "
            "The traces hold each request and answer. If the target expects another format, set "
            """it in the target file's [translate.tiers], such as answer = '{"text": "$text"}'."""
        ]
    timing, statuses = counts.get(NotLate.id, {}), counts.get(StatusIdentifiesWinner.id, {})
    if "unmeasured" in timing and "measured" not in timing:
        return [
            "The hedge delay could not be measured: the secondary tier was not called while the "
            "primary was pending. Either the tiers run in sequence, or the delay is long and "
            "must be given with --hedge-delay."
        ]
    if medians := [text for tier in FALLBACK_TIERS if (text := _format_median_delay(timing, tier))]:
        note = f"Median time from the primary's call: {'; '.join(medians)}."
        if "measured" in timing:
            note += " No hedge delay was given, so only the 1:2 ratio was evaluated."
        return [note]
    if timing or any(key.startswith("won:") for key in statuses):
        return []
    ratios = _format_status_ratios(statuses)
    note = f"The hedge rules were not evaluated. Sentences by translation_status: {ratios}."
    return [note] if ratios else []


def _format_median_delay(counts: Counts, tier: TierName) -> str:
    delays_s = [
        int(key.rpartition(":")[2]) / 1000
        for key, test_count in counts.items()
        if key.startswith(f"gap:{tier}:")
        for _ in range(round(test_count))
    ]
    return f"{tier} {statistics.median(delays_s):.3f} s (n={len(delays_s)})" if delays_s else ""


def _format_status_ratios(counts: Counts) -> str:
    sentence_counts = {
        key.partition(":")[2]: count
        for key, count in counts.items()
        if key.startswith("sentences:")
    }
    parts = []
    statuses = sorted(sentence_counts, key=lambda status: (-sentence_counts[status], status))
    for status in statuses[:MAX_STATUSES_SHOWN]:
        ratio = sentence_counts[status] / sum(sentence_counts.values())
        part = f"{format_quoted(status)} {ratio:.0%}"
        if timed_count := counts.get(f"timed:{status}"):
            mean_latency_s = counts[f"seconds:{status}"] / timed_count
            part += f", a mean of {mean_latency_s:.2f} s after the speech"
        parts.append(part)
    return "; ".join(parts)
