"""The interface that a protocol implements. No engine or report names a specific protocol."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from harness.audio.text_metrics import get_base_language
from harness.core.events import DecodeFailed, Event, Message
from harness.core.executor import CallSpec, ScriptExecutor
from harness.core.rules import AnyRule
from harness.core.settings import EvaluationSettings
from harness.core.state import StreamState
from harness.protobuf.schema import Schema
from harness.protocol.input_model import InputModel, InputSpace
from harness.protocol.steps import StreamSpec
from harness.protocol.timeline import Mark
from harness.support.addresses import Endpoint
from harness.support.config_files import StrictStruct
from harness.support.errors import SetupError, UsageError
from harness.support.redaction import SecretRedactor

if TYPE_CHECKING:
    from harness.protocol.workload import Workload

CallRunner = Callable[[CallSpec], Awaitable[ScriptExecutor]]


@dataclass
class ScenarioContext:
    """What the streams of one run of a scenario share."""

    directory: Path  # the base of the scenario's relative paths
    key: str  # unique to this run of the scenario
    stop_server: Callable[[], None] | None = None


@dataclass(frozen=True, kw_only=True)
class ProtocolConfig:
    """The user's settings for one run, as far as they concern a protocol."""

    server_kind: Literal["bundled", "spawned", "running"]
    engine: str = ""  # of the bundled server
    table: Mapping[str, Any] = field(default_factory=dict)  # the protocol's, from the target file
    pairs: Sequence[str] = ()
    hedge_delay_s: float | None = None
    tiers_url: str | None = None
    # The suite's scenarios fill the stream limit, restart the server and script the tiers.
    runs_suite: bool = False
    evaluates_bundled_speech: bool = False

    def require_english(self, language: str) -> None:
        """A conforming server misrecognises the English clips if told another `language`."""
        if self.evaluates_bundled_speech and get_base_language(language) not in ("en", "auto"):
            raise UsageError(
                f"The bundled speech is English, so it cannot be evaluated as '{language}'. "
                "Choose the source language en, or add --skip speech."
            )


@dataclass(frozen=True)
class ServerHandle:
    ready_message: Mapping[str, Any]  # empty unless the server is the bundled one
    restart: Callable[[], Awaitable[None]] | None  # None unless the harness started the server


@dataclass(frozen=True)
class ProtocolSetup:
    """The result of `Protocol.set_up`: how to start the server, and how to create its client."""

    create_client: Callable[[Schema, Endpoint, EvaluationSettings, ServerHandle], ProtocolClient]
    server_arguments: Sequence[str] = ()  # for the bundled server
    # For a bundled or spawned server. None removes a variable.
    server_environment: Mapping[str, str | None] = field(default_factory=dict, repr=False)


class ProtocolClient(ABC):
    """A protocol bound to one target. The constructor does no I/O."""

    def __init__(self, schema: Schema, endpoint: Endpoint, settings: EvaluationSettings) -> None:
        self.schema = schema
        self.endpoint = endpoint
        self.settings = settings

    @abstractmethod
    async def open(self, execute: CallRunner) -> None:
        """Run the valid control stream with which a run begins. Raises SetupError."""

    @abstractmethod
    def build_call_spec(self, spec: Any, context: ScenarioContext) -> CallSpec:
        """`spec` is an instance of the protocol's `stream_spec`."""

    @abstractmethod
    def build_file_call(
        self, audio: Path | None
    ) -> tuple[CallSpec, Callable[[Event], tuple[str, bool] | None]]:
        """A stream of `audio` or a tone, and a function from an event to (text, is_final)."""

    @abstractmethod
    def find_missing_prerequisite(self, need: str) -> str | None:
        """The remedy if the target does not meet a scenario's `need`, and otherwise None."""

    def describe_schemas(self, given: Schema | None, reflected: Schema | None) -> Sequence[Message]:
        """The annotations that the schema rules evaluate. `given` is the user's --proto."""
        return ()

    def prepare_scenario(
        self, specs: Sequence[Any], context: ScenarioContext
    ) -> AbstractAsyncContextManager[object]:
        """Set up the state that the streams of a scenario need, and restore it on exit."""
        return nullcontext()

    async def prepare_stream(self, spec: Any, context: ScenarioContext) -> None:  # noqa: B027
        """Runs immediately before `build_call_spec` is called for `spec`."""

    def requires_isolation(self, specs: Sequence[Any]) -> bool:
        """Whether a scenario of `specs` must not run concurrently with another on this target."""
        return False

    def get_notes(self) -> list[str]:
        """Report notes on the set-up that `open` observed."""
        return []

    def get_worker_environment(self) -> dict[str, str]:
        """The environment variables, such as credentials, that a local load worker needs."""
        return {}

    @property
    def stream_limit(self) -> int | None:
        """The declared limit on concurrent streams."""
        return None


class Protocol(ABC):
    """An instance belongs to one run, which may add the user's rules to `rules`."""

    name: ClassVar[str]
    proto_file: ClassVar[str]  # in protos/
    service: ClassVar[str]
    options_type: ClassVar[type[StrictStruct]]  # of its table in a target file
    stream_spec: ClassVar[type[StreamSpec]]
    needs: ClassVar[tuple[str, ...]]  # the prerequisites that a scenario may declare
    # The needs that require --allow, each with its side effect on a shared target.
    guarded_needs: ClassVar[Mapping[str, str]] = {}
    messages: ClassVar[tuple[type[Message], ...]]  # every type that its traces contain
    requirements_path: ClassVar[Path]  # a `TraceabilityMatrix` file
    rules: Sequence[AnyRule]

    @abstractmethod
    async def set_up(
        self, config: ProtocolConfig, redactor: SecretRedactor, stack: AsyncExitStack
    ) -> ProtocolSetup:
        """Start what must run before the target does. `stack` closes after the target stops."""

    @abstractmethod
    def resolve_options(
        self, config: ProtocolConfig, ready_message: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`EvaluationSettings.options`, which are stored in traces and so hold no secret."""

    @abstractmethod
    def get_source_language(self, config: ProtocolConfig) -> str:
        """The language that requests will declare for the audio."""

    @abstractmethod
    def create_client(
        self, schema: Schema, endpoint: Endpoint, settings: EvaluationSettings
    ) -> ProtocolClient:
        """A client for a process that did not call `set_up`, such as a load worker."""

    @abstractmethod
    def create_state(self, settings: EvaluationSettings) -> StreamState: ...

    def get_input_model(self) -> InputModel | None:
        """The model of which `check` runs a covering array."""
        return None

    def get_stream_space(self) -> InputSpace[Any] | None:
        """The inputs that `explore` generates."""
        return self.get_input_model()

    @abstractmethod
    def get_workload_type(self) -> type[Workload]:
        """The scripts and metrics of a load run."""

    @abstractmethod
    def iter_timeline_marks(self, events: Sequence[Event], is_complete: bool) -> Iterator[Mark]:
        """The marks that a report draws. An incomplete trace lacks most of its audio events."""

    def get_notes(self, counts: Mapping[str, Mapping[str, float]]) -> list[str]:
        """Report notes derived from the rules' counters. `counts` is keyed by rule id."""
        return []


async def execute_call(call_spec: CallSpec, endpoint: Endpoint) -> ScriptExecutor:
    from harness.transports.grpcio import run_executor  # a load worker must not import grpcio

    await run_executor(executor := ScriptExecutor(call_spec), endpoint)
    return executor


async def execute_control_call(
    call_spec: CallSpec, execute: CallRunner, schema_source: str
) -> ScriptExecutor:
    """On a control call, an undecodable response indicates a wrong schema, not a violation."""
    decode_failures = call_spec.state.collect_events(DecodeFailed)
    executor = await execute(call_spec)
    if decode_failures:
        raise SetupError(
            f"The target's responses do not fit the schema from {schema_source}: "
            f"{decode_failures[0].reason}. Give the target's own schema with --proto FILE."
        )
    return executor
