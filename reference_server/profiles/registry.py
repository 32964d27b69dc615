"""Resolves each pair's profile from the server's defaults and the stored overrides."""

import asyncio
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import msgspec
from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.profiles.profile import Profile
from reference_server.telemetry import log
from reference_server.translator import Pair

FORMAT = 1  # version of the stored format


class Store(Protocol):
    """Stores each field separately as JSON, so that concurrent updates are not lost."""

    def read(self, pair: str) -> Mapping[str, str]:
        """Strongly consistent: reflects every completed write of any process."""

    def write(self, pair: str, fields: Mapping[str, str]) -> None:
        """Atomic, and durable on return."""


class InvalidFieldError(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class ProfileRegistry:
    def __init__(self, store: Store, defaults: Profile) -> None:
        self._store = store
        self._defaults = msgspec.structs.asdict(defaults)
        # A dedicated pool, so that model inference cannot delay the start of a stream.
        self._threads = ThreadPoolExecutor(8, "profiles")

    async def get(self, pair: Pair) -> Profile:
        return await self._run_in_thread(lambda: self._read(":".join(pair)))

    async def update(self, pair: Pair, changes: Mapping[str, Any]) -> Profile:
        """Set the fields in `changes`. A value of None restores the default."""
        for field, value in changes.items():
            self._validate_field(field, value)
        if fields := {field: json.dumps(value) for field, value in changes.items()}:
            await self._run_in_thread(lambda: self._store.write(":".join(pair), fields))
        return await self.get(pair)

    def _read(self, key: str) -> Profile:
        stored = {field: json.loads(text) for field, text in self._store.read(key).items()}
        overrides = {field: value for field, value in stored.items() if value is not None}
        return msgspec.convert(self._defaults | overrides, Profile)

    def _validate_field(self, field: str, value: Any) -> None:
        if field not in self._defaults:
            raise InvalidFieldError(
                field, f"unknown field; valid fields: {', '.join(self._defaults)}"
            )
        if value is not None:
            try:
                msgspec.convert({field: value}, Profile)
            except msgspec.ValidationError as error:
                raise InvalidFieldError(field, str(error).partition(" - at ")[0]) from None

    async def _run_in_thread[Result](self, function: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function)
        except Exception as error:
            log.error("the profile store failed: %r", error)
            raise RpcStatusError(
                StatusCode.UNAVAILABLE, "the profile store failed; try again"
            ) from error
