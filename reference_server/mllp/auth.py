"""Issues auth tokens and authenticates calls."""

import hmac
import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.messages import Context
from reference_server.mllp.accounts import Account
from reference_server.mllp.messages import NODE_KEY_HEADER, TOKEN_HEADER


@dataclass(frozen=True)
class Caller:
    name: str
    account: Account


# A reference server that uses this one as a node. It tracks the usage of its own users.
FRONT_SERVER = Caller("", Account())


def make_denied_error(reason: str) -> RpcStatusError:
    return RpcStatusError(StatusCode.PERMISSION_DENIED, reason)


def require_admin(caller: Caller) -> None:
    if not caller.account.admin:
        raise make_denied_error("listing or changing nodes requires an admin account")


class Authenticator:
    """Tokens are signed, not stored: they use no memory, and a restart invalidates them."""

    def __init__(
        self, accounts: Mapping[str, Account], node_key: str, clock: Callable[[], float] = time.time
    ) -> None:
        self.accounts = accounts
        self._node_key = node_key
        self._clock = clock
        self._signing_key = secrets.token_bytes(32)

    def log_in(self, user: str, password: str) -> tuple[str, int] | None:
        """Return a token and its expiry date, or None for invalid credentials."""
        account = self.accounts.get(user)
        # Also compare for an unknown user, so that timing does not reveal which users exist.
        if not self._is_equal(password, account.secret if account else "") or account is None:
            return None
        expiry = math.ceil(self._clock()) + account.token_lifetime_s
        claim = f"{secrets.token_hex(16)}.{expiry}.{user.encode().hex()}"
        return f"{claim}.{self._sign(claim)}", expiry

    def authenticate(self, context: Context) -> Caller:
        headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
        if NODE_KEY_HEADER in headers:
            if self._node_key and self._is_equal(headers[NODE_KEY_HEADER], self._node_key):
                return FRONT_SERVER
            raise make_denied_error("the two servers do not have the same MLLP_NODE_KEY")
        if TOKEN_HEADER not in headers:
            raise make_denied_error(f"{TOKEN_HEADER} is missing; call GetAuthToken")
        return self.verify_token(headers[TOKEN_HEADER])

    def verify_token(self, token: str) -> Caller:
        claim, _, signature = token.rpartition(".")
        if not self._is_equal(signature, self._sign(claim)):
            raise make_denied_error("the auth token is not valid; call GetAuthToken")
        _, expiry, user = claim.split(".")
        if self._clock() >= int(expiry):
            raise make_denied_error("the auth token has expired; call GetAuthToken")
        name = bytes.fromhex(user).decode()
        return Caller(name, self.accounts[name])

    def _sign(self, text: str) -> str:
        return hmac.digest(self._signing_key, text.encode(errors="replace"), "sha256").hex()

    def _is_equal(self, actual: str, expected: str) -> bool:
        return hmac.compare_digest(self._sign(actual), self._sign(expected))
