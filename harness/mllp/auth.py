"""The MLLP accounts of a run and their auth tokens. This module does no network I/O."""

import math
import os
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from typing import get_args

from harness.mllp.messages import Role
from harness.support.redaction import SecretRedactor, read_secret

ROLES: tuple[Role, ...] = get_args(Role)
MIN_RENEWAL_S = 0.5  # limits the login rate if clock skew makes every token appear expired
# Every response is searched for each of these tokens. Older ones are redacted only on output.
MAX_REDACTED_TOKENS = 64


@dataclass(frozen=True)
class Account:
    user: str
    password: str = field(repr=False)


Accounts = dict[Role, Account]


def get_variable_names(role: Role) -> tuple[str, str]:
    """Return the names of the environment variables that hold the user and the password."""
    prefix = "MLLP" if role == "main" else f"MLLP_{role.upper()}"
    return f"{prefix}_USER", f"{prefix}_PASSWORD"


def read_accounts() -> Accounts:
    """Read the main account, and each other account whose user variable is set."""
    accounts = {}
    for role in ROLES:
        user_variable, password_variable = get_variable_names(role)
        if role == "main" or os.environ.get(user_variable, "").strip():
            accounts[role] = Account(
                read_secret(user_variable, "the name of an MLLP account"),
                read_secret(password_variable, f"the password of the account in {user_variable}"),
            )
    return accounts


def generate_accounts() -> Accounts:
    """Return an account with a random password for every role."""
    return {role: Account(role, secrets.token_hex(16)) for role in ROLES}


def build_environment(accounts: Accounts) -> dict[str, str]:
    """Return the variables from which a child process reads `accounts`."""
    environment: dict[str, str] = {}
    for role, account in accounts.items():
        user_variable, password_variable = get_variable_names(role)
        environment |= {user_variable: account.user, password_variable: account.password}
    return environment


@dataclass(frozen=True, repr=False)
class AuthToken:
    token: str
    expiry_date: int
    lifetime_s: float
    renew_at: float  # on the monotonic clock

    @property
    def remaining_s(self) -> float:
        return self.expiry_date - time.time()


class CredentialStore:
    """`accounts` defaults to those in the environment, as in a load worker."""

    def __init__(self, redactor: SecretRedactor, accounts: Accounts | None = None) -> None:
        self.redactor = redactor
        self.accounts = accounts or read_accounts()
        self.tokens: dict[Role, AuthToken] = {}
        self._redacted_tokens: deque[str] = deque()
        for account in self.accounts.values():
            redactor.add(account.password)

    def store_token(self, role: Role, token: str, expiry_date: int) -> None:
        if not (token.isascii() and token.isprintable()):
            return  # not a valid header value
        lifetime_s = expiry_date - time.time()
        renew_at = time.monotonic() + max(lifetime_s / 2, MIN_RENEWAL_S)
        self.tokens[role] = AuthToken(token, expiry_date, lifetime_s, renew_at)
        if token not in self._redacted_tokens:
            self._redacted_tokens.append(token)
        if len(self._redacted_tokens) > MAX_REDACTED_TOKENS:
            self.redactor.discard(self._redacted_tokens.popleft())

    def get_renewal_time(self, role: Role) -> float:
        return self.tokens[role].renew_at if role in self.tokens else -math.inf

    def make_forged_token(self, role: Role) -> str:
        """Change four characters of the token of `role`. The result is redacted like a token."""
        token = self.tokens[role].token
        middle = len(token) // 2
        changed = "".join("2" if old == "1" else "1" for old in token[middle : middle + 4])
        self.redactor.add(forged_token := token[:middle] + changed + token[middle + 4 :])
        return forged_token
