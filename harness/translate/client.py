"""The TranslateStream client of one target: call specs, the control stream and prerequisites."""

import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from harness.core.events import Event, Message
from harness.core.executor import CallSpec
from harness.core.script import Script
from harness.core.settings import EvaluationSettings
from harness.core.transport import build_request_metadata
from harness.protobuf.schema import Schema
from harness.protocol.base import (
    CallRunner,
    ProtocolClient,
    ScenarioContext,
    execute_call,
    execute_control_call,
)
from harness.protocol.grpc import build_schema_descriptions, wrap_codec
from harness.support.addresses import Endpoint
from harness.support.errors import SetupError
from harness.support.redaction import SecretRedactor
from harness.translate.codec import MessageFactory, TranslateCodec, TranslateFieldMapping
from harness.translate.options import Options
from harness.translate.rules.hedge import NO_MOCK_SERVER
from harness.translate.script_builder import ScenarioScript, build_file_script, format_caption
from harness.translate.state import TranslateStreamState
from harness.translate.steps import Step, TranslateSpec

if TYPE_CHECKING:
    from harness.translate.translator_mock.controller import HedgeTestController

CONTROL_STREAM = TranslateSpec(
    steps=("config", Step(say="short-10"), Step(silence=300), "flush", "end", "half_close")
)
MOCK_SERVER_NOTE = (
    "Translations came from the harness's translator mock of Bedrock and Translate, which returns "
    "reference translations. The run does not measure a real translator's quality or speed."
)


class TranslateClient(ProtocolClient):
    def __init__(
        self,
        schema: Schema,
        endpoint: Endpoint,
        settings: EvaluationSettings,
        hedge_controller: HedgeTestController | None = None,
    ) -> None:
        super().__init__(schema, endpoint, settings)
        self.options = msgspec.convert(settings.options, Options)
        self._mapping = TranslateFieldMapping(schema)
        self._message_factory = MessageFactory(self._mapping, self.options)
        self._metadata = build_request_metadata(endpoint)
        self._redactor = SecretRedactor.from_endpoint(endpoint)
        self.hedge_controller = hedge_controller  # None without a translator mock
        self._stream_reporter = hedge_controller.stream_reporter if hedge_controller else None

    def wrap_script(
        self, stream: TranslateStreamState, script: Script, *, validate_wire_types: bool = False
    ) -> CallSpec:
        base_codec = TranslateCodec(self._message_factory, validate_wire_types=validate_wire_types)
        codec = wrap_codec(base_codec, self._mapping.request, self.schema.required_fields)
        return CallSpec(self._mapping.path, script, codec, stream, self._metadata, self._redactor)

    def build_call_spec(self, spec: TranslateSpec, context: ScenarioContext) -> CallSpec:
        settings = self.settings
        if self.hedge_controller and (hedge_tests := spec.list_hedge_tests()):
            # The latency configured on the translator mock does not count against the server.
            latency_s = max(map(self.hedge_controller.get_max_latency_s, hedge_tests))
            thresholds = settings.thresholds.extend(latency_s)
            settings = msgspec.structs.replace(settings, thresholds=thresholds)
        if not spec.has_reliable_words:
            settings = msgspec.structs.replace(settings, speech=False)
        stream = TranslateStreamState(settings)
        script = ScenarioScript(spec, context, stream, self.hedge_controller)
        call_spec = self.wrap_script(stream, iter(script), validate_wire_types=True)
        call_spec.summary, call_spec.drops_connection = script.summary, "drop" in spec.steps
        if self._stream_reporter:
            call_spec.on_start = self._stream_reporter.watch_stream
        return call_spec

    def build_file_call(
        self, audio: Path | None
    ) -> tuple[CallSpec, Callable[[Event], tuple[str, bool] | None]]:
        stream = TranslateStreamState(self.settings)
        script = build_file_script(stream, audio)
        return self.wrap_script(stream, script, validate_wire_types=True), format_caption

    async def open(self, execute: CallRunner) -> None:
        call_spec = self.build_call_spec(CONTROL_STREAM, ScenarioContext(Path(), str(uuid.uuid4())))
        controller = self.hedge_controller
        async with controller.observe_requests() if controller else nullcontext():
            closed = (await execute_control_call(call_spec, execute, self.schema.source)).closed
        assert closed is not None
        assert isinstance(call_spec.state, TranslateStreamState)
        if not (closed.ok or call_spec.state.sentences):
            raise SetupError(
                f"A valid {self.options.pairs[0]} stream to {self.endpoint.address} got no "
                f"sentence, and {closed}. {self._format_remedy(closed.code, closed.by)}".strip()
            )

    def get_notes(self) -> list[str]:
        controller = self.hedge_controller
        return [MOCK_SERVER_NOTE] if controller and controller.is_mock_called else []

    def requires_isolation(self, specs: Sequence[TranslateSpec]) -> bool:
        """A translator call that lacks the utterance's words can be attributed only by its time."""
        if self._stream_reporter and self._stream_reporter.requires_isolation(specs):
            return True
        if self.hedge_controller is None or self.hedge_controller.can_match_by_words:
            return False
        return any(spec.list_hedge_tests() for spec in specs)

    @asynccontextmanager
    async def prepare_scenario(
        self, specs: Sequence[TranslateSpec], context: ScenarioContext
    ) -> AsyncIterator[None]:
        if self.hedge_controller is None or not any(spec.list_hedge_tests() for spec in specs):
            yield
            return
        execute = partial(execute_call, endpoint=self.endpoint)
        await self.hedge_controller.measure_hedge_delay(
            self.build_call_spec, execute, self.settings.thresholds.sentence_s
        )
        async with self.hedge_controller.prepare_scenario(specs, context):
            yield

    def _format_remedy(self, code: str, by: str) -> str:
        schema_hint = f"Is the schema from {self.schema.source} the target's own?"
        if by == "harness" and code != "RESOURCE_EXHAUSTED":
            return "If the server is only slow, raise --timeout-scale."
        credentials_hint = "Put its credentials in a target file's [metadata]."
        if self.endpoint.metadata or self.endpoint.secret_metadata:
            credentials_hint = "It did not accept the target file's [metadata]."
        return {
            "UNIMPLEMENTED": f"The method was {self._mapping.path}. {schema_hint}",
            "FAILED_PRECONDITION": schema_hint,
            "INVALID_ARGUMENT": f"Choose a pair that it serves with --pair. {schema_hint}",
            "UNAUTHENTICATED": credentials_hint,
            "PERMISSION_DENIED": credentials_hint,
        }.get(code, "")

    def describe_schemas(
        self, user_schema: Schema | None, reflected_schema: Schema | None
    ) -> Sequence[Message]:
        return build_schema_descriptions(self._mapping, user_schema, reflected_schema)

    def find_missing_prerequisite(self, need: str) -> str | None:
        options, controller = self.options, self.hedge_controller
        has_field, table = self._message_factory.has_field, "the target file's [translate] table"
        rename_hint = "if it has another name, add that to [rename]"
        match need:
            case "stand-in" if not (controller and controller.is_mock_called):
                return NO_MOCK_SERVER
            case "profile-requests":
                return controller.find_missing_profile_setup() if controller else NO_MOCK_SERVER
            case "second-pair" if len(options.pairs) < 2:
                return "give a second --pair"
            case "whisper-model" if not (
                options.whisper_models and has_field("StreamConfig.whisper_model")
            ):
                return f"list the target's whisper_models in {table}"
            case "stream-limit" if not options.max_streams:
                return f"set max_streams in {table}"
            case "legacy-field" if not has_field("TranslateStreamRequest.audio"):
                return f"the target's schema has no `audio` field; {rename_hint}"
            case "diarization" if not has_field("StreamConfig.enable_diarization"):
                return f"the target's schema has no enable_diarization; {rename_hint}"
        return None

    @property
    def stream_limit(self) -> int | None:
        return self.options.max_streams
