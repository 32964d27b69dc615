"""The MLLP implementation of the protocol interface: bundled server set-up and timeline marks."""

import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from harness.audio.text_metrics import format_quoted, get_base_language
from harness.core.events import AnnotationAdded, Event, Received, Sent
from harness.core.settings import EvaluationSettings
from harness.mllp import messages
from harness.mllp.auth import (
    ROLES,
    build_environment,
    generate_accounts,
    get_variable_names,
    read_accounts,
)
from harness.mllp.client import MllpClient, Options, SpareNodeFactory
from harness.mllp.codec import PROTO_FILE, SERVICE
from harness.mllp.messages import BYTES_PER_MS, Audio, Node, Role, SpeechAnnotation, Text
from harness.mllp.rules import RULES
from harness.mllp.state import MllpCallState
from harness.mllp.steps import MllpSpec
from harness.protobuf.schema import Schema
from harness.protocol.base import Protocol, ProtocolConfig, ProtocolSetup, ServerHandle
from harness.protocol.timeline import AudioTrack, Mark, iter_default_marks
from harness.support.addresses import LOOPBACK, Endpoint, parse_host_and_port
from harness.support.errors import UsageError
from harness.support.redaction import SecretRedactor
from harness.support.subprocesses import build_server_command, start_supervised_server

if TYPE_CHECKING:
    from harness.protocol.generation import StreamSpace
    from harness.protocol.workload import Workload

# High enough to run the suite concurrently, and low enough for one scenario to reach.
BUNDLED_DECODER_COUNTS = {"simulated": 40, "local": 16, "aws": 16}
_ACCOUNT_SETTINGS: dict[Role, str] = {
    "admin": "admin = true",
    "brief": "token_lifetime_s = 2",
    "quota": "quota_s = 1.5",
    "concurrent": "max_streams = 1",
    "daily": "max_daily_streams = 2",
}


class MllpProtocol(Protocol):
    name = "mllp"
    proto_file = PROTO_FILE
    service = SERVICE
    options_type = Options
    stream_spec = MllpSpec
    guarded_needs: ClassVar[Mapping[str, str]] = {
        "quota": "it uses up the allowance of the accounts made for it",
        "nodes": "it adds and removes a node",
        "decoders": "it takes every decoder, and needs the target to itself",
    }
    needs = (
        *guarded_needs,
        *("node-rpcs", "plain-account", "brief-token"),
        *(f"{role}-account" for role in ROLES),
    )
    messages = messages.MESSAGE_TYPES
    rules = RULES
    requirements_path = Path(__file__).with_name("requirements.yaml")

    def iter_timeline_marks(self, events: Sequence[Event], is_complete: bool) -> Iterator[Mark]:
        return iter_marks(events, is_complete)

    def create_state(self, settings: EvaluationSettings) -> MllpCallState:
        return MllpCallState(settings)

    def get_stream_space(self) -> StreamSpace:
        from harness.mllp.strategies import STREAM_SPACE

        return STREAM_SPACE

    def get_workload_type(self) -> type[Workload]:
        from harness.mllp.load import MllpWorkload

        return MllpWorkload

    def create_client(
        self, schema: Schema, endpoint: Endpoint, settings: EvaluationSettings
    ) -> MllpClient:
        return MllpClient(schema, endpoint, settings, SecretRedactor.from_endpoint(endpoint), None)

    async def set_up(
        self, config: ProtocolConfig, redactor: SecretRedactor, stack: AsyncExitStack
    ) -> ProtocolSetup:
        is_bundled = config.server_kind == "bundled"
        accounts = generate_accounts() if is_bundled else read_accounts()
        for account in accounts.values():
            redactor.add(account.password)  # before the server can print it
        arguments: list[str] = []
        environment: dict[str, str] = {}
        spare_node_factory: SpareNodeFactory | None = None
        if is_bundled:
            redactor.add(node_key := secrets.token_hex(16))
            environment = build_environment(accounts) | {"MLLP_NODE_KEY": node_key}
            arguments = _build_server_arguments(config, stack)
            spare_node_factory = partial(_start_spare_node, environment, stack)
        elif "node" in config.table:
            spare_node_factory = partial(_parse_node, config.table["node"])

        def create_client(
            schema: Schema, endpoint: Endpoint, settings: EvaluationSettings, _: ServerHandle
        ) -> MllpClient:
            return MllpClient(schema, endpoint, settings, redactor, spare_node_factory, accounts)

        return ProtocolSetup(create_client, arguments, environment)

    def resolve_options(
        self, config: ProtocolConfig, ready_message: Mapping[str, Any]
    ) -> dict[str, Any]:
        options = dict(config.table)
        if config.server_kind == "bundled":
            options["clock_skew_s"] = 0.1
        options["language"] = self.get_source_language(config)
        config.require_english(options["language"])
        return options

    def get_source_language(self, config: ProtocolConfig) -> str:
        if config.pairs:
            return get_base_language(config.pairs[0])
        return str(config.table.get("language", Options().language))


def create() -> MllpProtocol:
    return MllpProtocol()


def _build_server_arguments(config: ProtocolConfig, stack: AsyncExitStack) -> list[str]:
    users_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "users.toml")
    users_file.write_text(
        "".join(
            f'[users.{role}]\nsecret_env = "{get_variable_names(role)[1]}"\n{settings}\n'
            for role, settings in _ACCOUNT_SETTINGS.items()
        )
    )
    limit = [f"--max-streams={BUNDLED_DECODER_COUNTS[config.engine]}"] if config.runs_suite else []
    return [f"--mllp-users={users_file}", *limit]


async def _start_spare_node(environment: Mapping[str, str], stack: AsyncExitStack) -> Node:
    """It receives no stream, so the simulated engine suffices."""
    ready = await start_supervised_server(stack, build_server_command("simulated"), environment)
    return Node(LOOPBACK, ready["port"])


async def _parse_node(address: str) -> Node:
    try:
        return Node(*parse_host_and_port(address))
    except ValueError as error:
        raise UsageError(f"[mllp] node: {error}.") from error


def iter_marks(events: Sequence[Event], is_complete: bool) -> Iterator[Mark]:
    track = AudioTrack(is_complete=is_complete)
    sent_ms = None
    for event in events:
        if isinstance(event, Sent) and isinstance(audio := event.message, Audio) and audio.size:
            from_ms = audio.until_ms - audio.size // BYTES_PER_MS if sent_ms is None else sent_ms
            track.add(event.at, from_ms, audio.until_ms)
            sent_ms = audio.until_ms
    yield from track.iter_marks()

    for event in events:
        match event:
            case AnnotationAdded(message=SpeechAnnotation() as speech):
                if span := track.get_time_span(speech.start_ms, speech.end_ms):
                    yield Mark(
                        "speech", format_quoted(speech.text) if speech.text else "speech", span=span
                    )
            case Sent(message=Audio(size=0)):
                yield Mark("controls", "an empty packet", event.at)
            case Received(message=Text(code="OK", final="", eos=False)):
                yield Mark("previews", "", event.at)
            case Received(message=Text(code="OK") as text):
                yield Mark("responses", format_quoted(text.final, 80) + " eos" * text.eos, event.at)
            case _:
                yield from iter_default_marks(event)
