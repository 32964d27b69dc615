"""MLLP accounts. There is no default account, and error messages never include a secret."""

import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from reference_server.errors import SetupError
from reference_server.telemetry import log

USER_VARIABLE, PASSWORD_VARIABLE = "MLLP_USER", "MLLP_PASSWORD"
MAX_FILE_BYTES = 16 << 20
Count = Annotated[int, msgspec.Meta(ge=0)]


class Account(msgspec.Struct, forbid_unknown_fields=True):
    """A limit of None means unlimited."""

    secret: str = ""
    secret_env: str = ""  # the environment variable that contains the secret
    admin: bool = False
    quota_s: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None  # lifetime audio quota
    max_streams: Count | None = None
    max_daily_streams: Count | None = None
    token_lifetime_s: Annotated[int, msgspec.Meta(ge=1, le=30 * 86_400)] = 3600

    def __repr__(self) -> str:
        return "Account(...)"


class _UsersFile(msgspec.Struct, forbid_unknown_fields=True):
    users: dict[str, object]
    format: Literal[1] = 1


def read_accounts(
    pairs: Sequence[str], file: str | None, admins: Sequence[str]
) -> dict[str, Account]:
    """Merge NAME:SECRET `pairs` and `file`, which both override the environment's account."""
    accounts: dict[str, Account] = {}
    for name, account in (*map(_parse_account, pairs), *(_read_users_file(file) if file else ())):
        if accounts.setdefault(name, account) is not account:
            raise SetupError(f"the MLLP user {name!r} is defined twice")
    if name := os.environ.get(USER_VARIABLE, "").strip():
        if secret := os.environ.get(PASSWORD_VARIABLE, "").strip():
            accounts.setdefault(name, Account(secret))
        elif name not in accounts:  # the variable may be intended for a client
            log.warning("%s defines no user, since %s is not set", USER_VARIABLE, PASSWORD_VARIABLE)
    for name in admins:
        if name not in accounts:
            raise SetupError("--mllp-admin requires the name of a defined user, without a secret")
        accounts[name].admin = True
    return accounts


def _parse_account(pair: str) -> tuple[str, Account]:
    name, _, secret = pair.partition(":")
    if not (name and secret):
        raise SetupError("--mllp-user takes NAME:SECRET, and neither may be empty")
    return name, Account(secret)


def _read_users_file(file: str) -> Iterator[tuple[str, Account]]:
    location = file
    try:
        with Path(file).expanduser().open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise SetupError(f"{file} is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
        users = msgspec.convert(tomllib.loads(content.decode("utf-8-sig")), _UsersFile).users
        for name, table in users.items():
            location = f"{file}: user {name!r}"
            account = msgspec.convert(table, Account)
            if bool(account.secret) == bool(account.secret_env):
                raise SetupError(f"{location}: set exactly one of secret and secret_env")
            account.secret = account.secret or _read_secret(account.secret_env, name)
            yield name, account
    except OSError as error:
        # Omit the path: it may be a NAME:SECRET intended for --mllp-user.
        raise SetupError(
            f"cannot read the file passed to --mllp-users: {error.strerror}. For a single account, "
            "use --mllp-user NAME:SECRET"
        ) from None
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise SetupError(f"{location}: {error}") from None


def _read_secret(variable: str, user: str) -> str:
    if secret := os.environ.get(variable, "").strip():
        return secret
    # Omit the variable's name: it may be a secret entered in the wrong key.
    raise SetupError(f"the MLLP user {user!r} has no secret: the variable of secret_env is not set")
