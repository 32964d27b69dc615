"""Faults in logins, tokens, quotas, the systems list and the node RPCs."""

import time
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.mllp.interceptors import (
    Call,
    fault,
    get_token,
    intercept_rpc,
    on_listed_node,
    on_login,
    on_login_request,
    on_removal,
    on_rpc_error,
    on_system,
    on_text,
    with_account,
    with_authenticator,
    with_schema,
)
from reference_server.faults.modifiers import Proxy, Replacement, find_field
from reference_server.faults.registry import SHORT_TIMEOUTS
from reference_server.messages import Context, Message
from reference_server.mllp.accounts import Account
from reference_server.mllp.api import Responses
from reference_server.mllp.auth import Authenticator, Caller, make_denied_error, require_admin
from reference_server.mllp.messages import pb

ANY_SCENARIO = "unknown-system"  # for faults that every run triggers


@fault("mllp-expiry-is-int64", "schema.documented-types schema.sources-agree", ANY_SCENARIO)
@with_schema
def declare_expiry_as_int64(file: FileDescriptorProto) -> None:
    """Reflection declares expiry_date as int64."""
    find_field(file, "AuthTokenResponse.expiry_date").type = FieldDescriptorProto.TYPE_INT64


@fault("mllp-eos-as-text", "schema.replies-parse", ANY_SCENARIO)
@on_text
def encode_eos_as_string(call: Call, response: Message) -> None:
    """An error response encodes eos as a string, which parsers silently skip."""
    if response.status.code:
        response.MergeFromString(b"\x22\x04true")


@fault("mllp-expiry-is-a-duration", "auth.expiry-date", ANY_SCENARIO)
@on_login
def return_expiry_as_duration(call: Call, response: Message) -> None:
    """expiry_date is the remaining lifetime in seconds, not a timestamp."""
    if response.auth_token:
        response.expiry_date -= int(time.time())


@fault("mllp-password-unchecked", "auth.bad-login-gets-no-token", "bad-logins")
@on_login_request
def accept_any_password(call: Call, request: Message) -> None:
    """Any password is accepted for an existing user."""
    if account := call.api.authenticator.accounts.get(request.user):
        request.password = account.secret


@fault("mllp-bad-login-gets-status", "auth.bad-login-gets-err", "bad-logins")
@on_login
def abort_failed_login(call: Call, response: Message) -> None:
    """A failed login ends with UNAUTHENTICATED."""
    if response.code:
        raise RpcStatusError(StatusCode.UNAUTHENTICATED, "wrong user or password")


@fault("mllp-token-wears-out", "auth.valid-token-accepted", "token-used-again")
@intercept_rpc("GetTranscribeSystemsInfo")
def reject_third_token_use(call: Call) -> Responses:
    """A token is rejected after two calls of GetTranscribeSystemsInfo."""
    token = get_token(call.context)
    call.shared[token] = call.shared.get(token, 0) + 1
    if call.shared[token] > 2:
        raise make_denied_error("the auth token is not valid")
    return call.iter_responses()


@fault("mllp-any-token-will-do", "auth.token-required", "no-valid-token")
@with_authenticator
class AnyTokenAuthenticator(Proxy):
    """The token header is required, but its value is not verified."""

    def authenticate(self, context: Context) -> Caller:
        first_user = Caller(*next(iter(self.inner.accounts.items())))
        return first_user if get_token(context) else self.inner.authenticate(context)


@fault("mllp-denied-as-unauthenticated", "auth.token-required", "no-valid-token")
@on_rpc_error("Transcribe")
def return_unauthenticated(error: RpcStatusError) -> None:
    """Transcribe rejects an invalid token with UNAUTHENTICATED."""
    if error.code is StatusCode.PERMISSION_DENIED:
        raise RpcStatusError(StatusCode.UNAUTHENTICATED, str(error))


@fault("mllp-node-list-is-open", "auth.token-required", "no-valid-token-for-nodes")
@on_rpc_error("ListASRNodes")
def list_nodes_without_token(error: RpcStatusError) -> Replacement:
    """ListASRNodes does not require a token."""
    return []


@fault("mllp-tokens-never-expire", "auth.expired-token-refused", "expired-token")
@with_authenticator
class NoExpiryAuthenticator(Proxy):
    """expiry_date is returned, but not enforced."""

    def __init__(self, inner: Authenticator) -> None:
        super().__init__(inner)
        self._callers: dict[str, Caller] = {}

    def log_in(self, user: str, password: str) -> Any:
        if login := self.inner.log_in(user, password):
            self._callers[login[0]] = self.inner.verify_token(login[0])
        return login

    def authenticate(self, context: Context) -> Caller:
        return self._callers.get(get_token(context)) or self.inner.authenticate(context)


@fault("mllp-system-listed-twice", "systems.coherent", ANY_SCENARIO)
@on_system
def duplicate_systems(call: Call, row: Message) -> Replacement:
    """Each system is listed twice."""
    return [row, row]


@fault("mllp-more-available-than-exist", "systems.coherent", ANY_SCENARIO)
@on_system
def report_one_decoder(call: Call, row: Message) -> None:
    """num_decoders is always 1."""
    row.num_decoders = 1


@fault("mllp-three-letter-language", "systems.language-codes", ANY_SCENARIO)
@on_system
def use_three_letter_code(call: Call, row: Message) -> None:
    """The language code is 'eng' instead of 'en'."""
    row.info.langs[0].code = "eng"


@fault(
    "mllp-decoders-always-free",
    "systems.decoders-follow-use",
    "decoders-follow-use",
    args=SHORT_TIMEOUTS,
)
@on_system
def report_all_decoders_available(call: Call, row: Message) -> None:
    """Every decoder is reported as available."""
    row.num_decoders_available = row.num_decoders


@fault(
    "mllp-cancel-leaks-decoder",
    "systems.decoders-follow-use",
    "decoders-follow-use",
    defect="slots-leak",
    args=SHORT_TIMEOUTS,
)
@intercept_rpc("Transcribe")
async def retain_decoder_on_cancel(call: Call) -> Responses:
    """A cancelled stream never releases its decoder."""
    try:
        async for response in call.iter_responses():
            yield response
    except BaseException as error:
        call.api.components.limiter.active += not isinstance(error, RpcStatusError)
        raise


@fault("mllp-full-server-blames-recogniser", "systems.none-available", "every-decoder-taken")
@on_text
def return_err_reco_when_full(call: Call, response: Message) -> None:
    """When no decoder is available, the status is ERR_RECO."""
    if response.status.code == response.status.ERR_NO_RECO_AVAILABLE:
        response.status.code = response.status.ERR_RECO


@fault("mllp-quota-ends-in-silence", "quota.runs-out", "quota-runs-out")
@on_rpc_error("Transcribe")
def suppress_quota_error(error: RpcStatusError) -> Replacement:
    """A stream that exceeds its quota closes with OK."""
    return [] if "quota" in str(error) else None


@fault("mllp-quota-per-stream", "quota.none-left", "quota-runs-out")
@with_authenticator
class reset_quota_per_stream(Proxy):
    """The quota is reset for each stream."""

    def authenticate(self, context: Context) -> Caller:
        return Caller(str(time.monotonic_ns()), self.inner.authenticate(context).account)


@fault("mllp-no-simultaneous-limit", "quota.simultaneous", "too-many-at-once")
@with_account
def ignore_max_streams(account: Account) -> dict[str, Any]:
    """A user's limit on simultaneous streams is ignored."""
    return {"max_streams": None}


@fault("mllp-daily-limit-off-by-one", "quota.daily", "too-many-today")
@with_account
def increment_daily_limit(account: Account) -> dict[str, Any]:
    """A user can open one stream more than max_daily_streams."""
    limit = account.max_daily_streams
    return {} if limit is None else {"max_daily_streams": limit + 1}


@fault(
    "mllp-node-listed-without-port",
    "nodes.added-is-listed",
    "add-and-remove-node",
    args=SHORT_TIMEOUTS,
)
@on_listed_node
def clear_node_port(call: Call, node: Message) -> None:
    """ListASRNodes omits the ports."""
    node.port = 0


@fault(
    "mllp-first-removal-ignored",
    "nodes.removed-is-gone",
    "add-and-remove-node",
    args=SHORT_TIMEOUTS,
)
@intercept_rpc("RemoveASRNode")
async def ignore_first_removal(call: Call) -> Responses:
    """The first RemoveASRNode call returns OK without removing the node."""
    require_admin(call.api.authenticator.authenticate(call.context))
    if call.shared.setdefault("first", call) is call:
        yield pb.RemoveASRNodeResponse()
    else:
        yield await anext(call.iter_responses())


@fault("mllp-removal-always-ok", "nodes.unknown-gets-err", "add-and-remove-node")
@on_removal
def accept_unknown_node(call: Call, response: Message) -> None:
    """Removing an unknown node returns OK."""
    response.Clear()


@fault("mllp-everyone-is-admin", "nodes.admin-only", "nodes-without-admin")
@with_account
def make_every_user_admin(account: Account) -> dict[str, Any]:
    """Any user may list and change nodes."""
    return {"admin": True}
