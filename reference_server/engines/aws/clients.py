"""boto3 clients with retry, timeout and pool settings suitable for hedging."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError

from reference_server.errors import SetupError

type Client = Any  # boto3 makes its classes at run time

# The stream limits bound concurrent calls. Pools are sized so that they never block a call.
MAX_CALLS = 10_000


@contextmanager
def _wrap_settings_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ValueError) as error:
        raise SetupError(f"cannot read the AWS settings: {error}") from None


def resolve_region(region: str | None) -> str:
    with _wrap_settings_errors():
        return region or os.environ.get("AWS_REGION") or boto3.Session().region_name or "us-east-1"


def open_session(service_name: str, region: str | None) -> boto3.Session:
    """Return a session that has credentials, or raise SetupError."""
    with _wrap_settings_errors():
        session = boto3.Session(region_name=resolve_region(region))
        if session.get_credentials() is None:
            raise SetupError(
                f"{service_name} needs AWS credentials, and none were found. Set AWS_PROFILE, or "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
    return session


def open_client(service: str, region: str | None, attempts: int, timeout_s: float) -> Client:
    config = Config(
        retries={"total_max_attempts": attempts, "mode": "standard"},
        connect_timeout=3,
        read_timeout=timeout_s,
        max_pool_connections=MAX_CALLS,
        tcp_keepalive=True,
    )
    try:
        return open_session(service, region).client(service, config=config)
    except (BotoCoreError, ValueError) as error:
        raise SetupError(f"cannot set up the {service} client: {error}") from None
