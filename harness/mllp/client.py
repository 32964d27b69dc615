"""The MLLP client of one target: call specs, set-up calls and scenario state."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from harness.core.events import Event, Message
from harness.core.executor import CallSpec, Codec
from harness.core.script import HalfClose, Script, Send
from harness.core.settings import EvaluationSettings
from harness.core.transport import build_request_metadata
from harness.mllp.auth import (
    ROLES,
    Accounts,
    AuthToken,
    CredentialStore,
    build_environment,
    get_variable_names,
)
from harness.mllp.codec import (
    TOKEN_HEADER,
    MessageFactory,
    MllpCodec,
    MllpFieldMapping,
    TokenCallback,
)
from harness.mllp.messages import (
    DEFAULT_PACKET_BYTES,
    NODE_RPCS,
    CallInfo,
    EmptyRequest,
    Login,
    Node,
    NodeResponse,
    Role,
    Rpc,
    System,
)
from harness.mllp.script_builder import build_file_script, build_scenario_script, format_caption
from harness.mllp.state import MllpCallState
from harness.mllp.steps import MllpSpec, Step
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
from harness.support.config_files import StrictStruct
from harness.support.errors import SetupError
from harness.support.redaction import SecretRedactor
from harness.support.subprocesses import run_uncancellable

Address = Annotated[str, msgspec.Meta(pattern=r"^(\[[0-9A-Fa-f:]+\]|[\w.-]+):[1-9]\d{0,4}$")]

INVALID_CREDENTIAL = "hibiki-harness-never-issued"
PENDING_CHANGE_WAIT_S = 0.5  # for a node change that is in flight when the run is interrupted
CONTROL_STREAM = MllpSpec(steps=("system", Step(say="race-2")))
MAX_TOKEN_EXPIRY_WAIT_S = 60
POLL_INTERVAL_S = 0.1
SpareNodeFactory = Callable[[], Awaitable[Node]]


class Options(StrictStruct):
    system: int | str | None = None  # an id or a tag; by default, the language decides
    language: str = "en"
    node: Address | None = None  # a spare ASR server's address, as seen from the target
    clock_skew_s: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 5.0


def find_system(listing: MllpCallState, system_id: int) -> System | None:
    rows = (row for row in listing.responses if isinstance(row, System) and row.id == system_id)
    return next(rows, None)


def _format_variables(role: Role) -> str:
    return " and ".join(get_variable_names(role))


@dataclass
class MllpScenarioState:
    system: System  # as listed before the run's first stream
    node: Node = field(default_factory=Node)
    expired_token: str | None = None
    calls: list[MllpCallState] = field(default_factory=list)

    @property
    def in_use(self) -> int:
        return self.system.in_use + sum(call.holds_decoder for call in self.calls)

    def is_precondition_met(self, spec: MllpSpec) -> bool:
        """Whether the earlier calls established the condition in `spec.expect`."""
        account_calls = [call for call in self.calls if call.call_info.account == spec.account]
        match spec.expect:
            case "no-decoder":
                listing = self._find_latest_call("systems")
                row = find_system(listing, self.system.id) if listing else None
                return row is not None and row.available == 0
            case "no-quota":
                return any(call.is_closed_with("RESOURCE_EXHAUSTED") for call in account_calls)
            case "too-many-at-once":
                return any(call.holds_decoder for call in account_calls)
            case "too-many-today":
                return any(call.is_closed_with("OK") and not call.error for call in account_calls)
            case "node-listed":
                return self._has_succeeded("add-node")
            case "node-gone" | "no-such-node":
                return self._has_succeeded("remove-node")
        return True

    def matches_listing(self, spec: MllpSpec, listing: MllpCallState) -> bool:
        """Whether `listing` already shows the state in `spec.expect`."""
        if spec.call == "list-nodes":
            return (self.node in listing.responses) == (spec.expect == "node-listed")
        row = find_system(listing, self.system.id)
        return row is not None and row.in_use == self.in_use

    def _find_latest_call(self, rpc: Rpc) -> MllpCallState | None:
        return next((call for call in reversed(self.calls) if call.call_info.rpc == rpc), None)

    def _has_succeeded(self, rpc: Rpc) -> bool:
        call = self._find_latest_call(rpc)
        responses = call.responses if call else []
        return any(isinstance(row, NodeResponse) and row.code == "OK" for row in responses)


class CallSpecFactory:
    def __init__(
        self,
        mapping: MllpFieldMapping,
        endpoint: Endpoint,
        settings: EvaluationSettings,
        credential_store: CredentialStore,
    ) -> None:
        self.options = msgspec.convert(settings.options, Options)
        self.message_factory = MessageFactory(mapping)
        self.credential_store = credential_store
        self.mapping = mapping
        self._settings = settings
        self._metadata = build_request_metadata(endpoint)

    def build_login_call(self, call_info: CallInfo) -> CallSpec:
        """The token from a valid login is added to `credential_store`."""
        store = self.credential_store
        account = store.accounts[call_info.account]
        credentials = {
            "valid": (account.user, account.password),
            "missing": (account.user, ""),
            "wrong": (account.user, INVALID_CREDENTIAL),
            "forged": (INVALID_CREDENTIAL, INVALID_CREDENTIAL),
        }[call_info.credential]
        is_valid = call_info.credential == "valid"
        on_token = partial(store.store_token, call_info.account) if is_valid else None
        script = iter((Send(0, Login(), credentials), HalfClose(0)))
        codec = self._create_codec("login", validate_wire_types=True, on_token=on_token)
        path, call = self.message_factory.paths["login"], MllpCallState(self._settings)
        # The default redactor leaves the response intact: a server may reissue a known token.
        return CallSpec(path, script, codec, call, self._metadata, annotations=(call_info,))

    def build_unary_call(
        self, call_info: CallInfo, request: Message | None = None, token: str | None = None
    ) -> CallSpec:
        script = iter((Send(0, request or EmptyRequest()), HalfClose(0)))
        return self.build_call(call_info, MllpCallState(self._settings), script, token=token)

    def build_call(
        self,
        call_info: CallInfo,
        call: MllpCallState,
        script: Script,
        *,
        token: str | None = None,
        validate_wire_types: bool = True,
    ) -> CallSpec:
        """`token` is used only if `call_info.credential` is "expired"."""
        store = self.credential_store
        if call_info.credential == "wrong":
            token = INVALID_CREDENTIAL
        elif call_info.credential == "forged":
            token = store.make_forged_token(call_info.account)
        elif call_info.credential == "valid":
            auth_token = store.tokens[call_info.account]
            token, valid_s = auth_token.token, auth_token.remaining_s - self.options.clock_skew_s
            call_info = msgspec.structs.replace(call_info, valid_for_s=round(valid_s, 1))
        metadata = [*self._metadata, *([(TOKEN_HEADER, token)] if token else [])]
        codec = self._create_codec(call_info.rpc, validate_wire_types=validate_wire_types)
        path, redactor = self.message_factory.paths[call_info.rpc], store.redactor
        return CallSpec(path, script, codec, call, metadata, redactor, annotations=(call_info,))

    def _create_codec(
        self, rpc: Rpc, *, validate_wire_types: bool, on_token: TokenCallback | None = None
    ) -> Codec:
        codec = MllpCodec(
            self.message_factory,
            rpc,
            self.credential_store.redactor,
            validate_wire_types=validate_wire_types,
            on_token=on_token,
        )
        request_type = self.mapping.methods[rpc].input_type
        return wrap_codec(codec, request_type, self.mapping.schema.required_fields)


class SetupClient:
    """Runs the set-up and teardown calls, which no rule evaluates."""

    def __init__(
        self, call_factory: CallSpecFactory, endpoint: Endpoint, schema_source: str
    ) -> None:
        self._call_factory = call_factory
        self._endpoint = endpoint
        self._schema_source = schema_source
        self._login_locks: dict[Role, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run_call(
        self, call_spec: CallSpec, control_runner: CallRunner | None = None
    ) -> MllpCallState:
        """With `control_runner`, a response that does not fit the schema raises SetupError."""
        if control_runner:
            await execute_control_call(call_spec, control_runner, self._schema_source)
        else:
            await execute_call(call_spec, self._endpoint)
        assert isinstance(call_spec.state, MllpCallState)
        return call_spec.state

    async def get_token(self, role: Role, control_runner: CallRunner | None = None) -> AuthToken:
        """Return a token with at least half of its lifetime left, logging in if necessary."""
        credential_store = self._call_factory.credential_store
        async with self._login_locks[role]:
            if time.monotonic() >= credential_store.get_renewal_time(role):
                previous_token = credential_store.tokens.get(role)
                call_spec = self._call_factory.build_login_call(CallInfo("login", role))
                call = await self.run_call(call_spec, control_runner)
                if credential_store.tokens.get(role) is previous_token:
                    response = f"{call.responses[0]}, and " if call.responses else ""
                    raise SetupError(
                        f"{call_spec.method} at {self._endpoint.address} gave no usable token: "
                        f"{response}{call.closed}. Check {_format_variables(role)}."
                    )
        return credential_store.tokens[role]

    async def call_unary(
        self, rpc: Rpc, role: Role, request: Message | None = None
    ) -> MllpCallState:
        await self.get_token(role)
        return await self.run_call(
            self._call_factory.build_unary_call(CallInfo(rpc, role), request)
        )

    @asynccontextmanager
    async def restore_node_on_exit(self, node: Node) -> AsyncIterator[None]:
        """On any exit, add or remove `node` so that it is listed only if it was on entry."""
        listing = await self._list_nodes()
        if not listing.is_closed_with("OK"):
            raise SetupError(
                f"The nodes cannot be listed, so none was changed: the call {listing.closed}. "
                f"Is {get_variable_names('admin')[0]} an admin?"
            )
        was_listed = node in listing.responses
        try:
            yield
        except BaseException:
            await asyncio.sleep(PENDING_CHANGE_WAIT_S)
            raise
        finally:
            await run_uncancellable(self._restore_node(node, was_listed))

    async def _list_nodes(self) -> MllpCallState:
        return await self.call_unary("list-nodes", "admin")

    async def _restore_node(self, node: Node, was_listed: bool) -> None:
        restore_rpc: Rpc = "add-node" if was_listed else "remove-node"
        remedy = "add" if was_listed else "remove"
        error_message = f"The {node} could not be restored: {remedy} it manually."
        try:
            # Send a removal even if the node is not listed, since the listing may be faulty.
            if not was_listed or node not in (await self._list_nodes()).responses:
                await self.call_unary(restore_rpc, "admin", node)
            listing = await self._list_nodes()
        except SetupError as error:
            raise SetupError(f"{error_message} {error}") from error
        if not listing.is_closed_with("OK") or (node in listing.responses) != was_listed:
            raise SetupError(error_message)


class MllpClient(ProtocolClient):
    _system: System
    _unknown_system_id: int

    def __init__(
        self,
        schema: Schema,
        endpoint: Endpoint,
        settings: EvaluationSettings,
        redactor: SecretRedactor,
        spare_node_factory: SpareNodeFactory | None,
        accounts: Accounts | None = None,
    ) -> None:
        super().__init__(schema, endpoint, settings)
        self._credential_store = store = CredentialStore(redactor, accounts)
        self.call_factory = CallSpecFactory(MllpFieldMapping(schema), endpoint, settings, store)
        self._setup_client = SetupClient(self.call_factory, endpoint, schema.source)
        self._spare_node_factory = spare_node_factory
        self._scenarios: dict[str, MllpScenarioState] = {}  # those running, by context key
        self._short_lived_role: Role = "brief" if "brief" in store.accounts else "main"

    async def open(self, execute: CallRunner) -> None:
        setup_client = self._setup_client
        await setup_client.get_token("main", execute)
        call_spec = self.call_factory.build_unary_call(CallInfo("systems"))
        listing = await setup_client.run_call(call_spec, execute)
        systems = [row for row in listing.responses if isinstance(row, System)]
        if not systems:
            raise SetupError(f"{self.endpoint.address} listed no system, and {listing.closed}.")
        self._system = self._choose_system(systems)
        system_ids = {system.id for system in systems}
        self._unknown_system_id = min({*range(9999, 10_000 + len(systems))} - system_ids)
        self.settings.options["system"] = self._system.id  # for load workers and saved traces
        await setup_client.get_token("main")
        call_spec = self._build_call_spec(CONTROL_STREAM, MllpScenarioState(self._system))
        call = await setup_client.run_call(call_spec, execute)
        is_successful = call.is_closed_with("OK") and not call.error
        if not (call.transcript.word_count_since_speech or is_successful):
            raise SetupError(
                f"A valid stream to {self._system} got no text: {call.outcome}."
                + " If the server is only slow, raise --timeout-scale." * call.is_fully_awaited
            )
        await setup_client.get_token(self._short_lived_role)

    def _choose_system(self, systems: Sequence[System]) -> System:
        options = self.call_factory.options
        requested, language = options.system, options.language
        if requested is not None:
            matches = [s for s in systems if str(requested) in (str(s.id), s.tag)]
        else:
            matches = [
                s for s in systems if any(c.lower().startswith(language) for c in s.languages)
            ]
        if not matches:
            query = f"for language '{language}'" if requested is None else f"named '{requested}'"
            raise SetupError(
                f"The target has no system {query}. It has: {'; '.join(map(str, systems[:20]))}. "
                "Choose one with `system` in a target file's [mllp] table."
            )
        return max(matches, key=lambda system: system.available)

    @asynccontextmanager
    async def prepare_scenario(
        self, specs: Sequence[MllpSpec], context: ScenarioContext
    ) -> AsyncIterator[None]:
        scenario = self._scenarios[context.key] = MllpScenarioState(self._system)
        async with AsyncExitStack() as stack:
            stack.callback(self._scenarios.pop, context.key)
            if any(spec.changes_nodes for spec in specs):
                assert self._spare_node_factory is not None
                node = scenario.node = await self._spare_node_factory()
                await stack.enter_async_context(self._setup_client.restore_node_on_exit(node))
            yield

    async def prepare_stream(self, spec: MllpSpec, context: ScenarioContext) -> None:
        scenario = self._scenarios[context.key]
        if spec.credential == "expired" and scenario.expired_token is None:
            auth_token = await self._setup_client.get_token(self._short_lived_role)
            clock_skew_s = self.call_factory.options.clock_skew_s
            await asyncio.sleep(max(auth_token.remaining_s, 0) + clock_skew_s)
            scenario.expired_token = auth_token.token
        is_listing = spec.call in ("systems", "list-nodes")
        if is_listing and spec.expect and scenario.is_precondition_met(spec):
            # A listing may be eventually consistent, so poll it before the evaluated call.
            deadline = time.monotonic() + self.settings.thresholds.refusal_s
            while time.monotonic() < deadline:
                listing = await self._setup_client.call_unary(spec.call, spec.account)
                if scenario.matches_listing(spec, listing):
                    break
                await asyncio.sleep(POLL_INTERVAL_S)
        if spec.call != "login":
            await self._setup_client.get_token(spec.account)

    def build_call_spec(self, spec: MllpSpec, context: ScenarioContext) -> CallSpec:
        return self._build_call_spec(spec, self._scenarios[context.key])

    def _build_call_spec(self, spec: MllpSpec, scenario: MllpScenarioState) -> CallSpec:
        node, checks_decoders = scenario.node, spec.expect == "decoders-in-use"
        call_info = CallInfo(
            spec.call,
            spec.account,
            spec.credential,
            expect=spec.expect if scenario.is_precondition_met(spec) else None,
            system=self._system.id if checks_decoders else 0,
            in_use=scenario.in_use if checks_decoders else 0,
            node=(node.host, node.port) if spec.call == "list-nodes" else None,
            odd_packets=spec.packet_sizes != (DEFAULT_PACKET_BYTES,),
            abrupt="half_close" in spec.steps,
        )
        token = scenario.expired_token if spec.credential == "expired" else None
        if spec.call == "login":
            call_spec = self.call_factory.build_login_call(call_info)
        elif spec.call == "transcribe":
            call = MllpCallState(self.settings)
            script = build_scenario_script(spec, call, self._system.id, self._unknown_system_id)
            call_spec = self.call_factory.build_call(call_info, call, script, token=token)
            call_spec.drops_connection = "drop" in spec.steps
        elif spec.call in ("systems", "list-nodes"):
            call_spec = self.call_factory.build_unary_call(call_info, token=token)
        else:
            request = node if spec.changes_nodes else Node()
            call_spec = self.call_factory.build_unary_call(call_info, request, token)
        assert isinstance(call_spec.state, MllpCallState)
        scenario.calls.append(call_spec.state)
        return call_spec

    def build_file_call(
        self, audio: Path | None
    ) -> tuple[CallSpec, Callable[[Event], tuple[str, bool] | None]]:
        call = MllpCallState(self.settings)
        script = build_file_script(call, self._system.id, audio)
        return self.call_factory.build_call(CallInfo(), call, script), format_caption

    def describe_schemas(
        self, user_schema: Schema | None, reflected_schema: Schema | None
    ) -> Sequence[Message]:
        return build_schema_descriptions(self.call_factory.mapping, user_schema, reflected_schema)

    def find_missing_prerequisite(self, need: str) -> str | None:
        store, paths = self._credential_store, self.call_factory.message_factory.paths
        main = store.accounts["main"]
        token_lifetime_s = store.tokens[self._short_lived_role].lifetime_s
        match need:
            case "nodes" if self._spare_node_factory is None:
                return "name a spare `node` in the target file's [mllp] table"
            case "node-rpcs" if not paths.keys() >= set(NODE_RPCS):
                return "the target's schema lacks the node RPCs; add any other names to [rename]"
            case "plain-account" if store.accounts.get("admin", main).user == main.user:
                return "set MLLP_ADMIN_USER to an admin, and MLLP_USER to a non-admin account"
            case "brief-token" if not 0 < token_lifetime_s <= MAX_TOKEN_EXPIRY_WAIT_S:
                return (
                    f"set {_format_variables('brief')} to an account whose tokens last "
                    f"{MAX_TOKEN_EXPIRY_WAIT_S} s or less"
                )
        for role in ROLES:
            if need == f"{role}-account" and role not in store.accounts:
                return f"set {_format_variables(role)}"
        return None

    def get_worker_environment(self) -> dict[str, str]:
        return build_environment({"main": self._credential_store.accounts["main"]})

    @property
    def stream_limit(self) -> int | None:
        return max(self._system.available, 1)
