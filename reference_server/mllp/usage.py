"""Per-user usage counters, stored in SQLite, and enforcement of the account limits."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.mllp.auth import FRONT_SERVER, Caller
from reference_server.mllp.messages import BYTES_PER_S
from reference_server.storage import open_database
from reference_server.telemetry import log

FORMAT = 1
SAVE_PERIOD_S = 1.0  # a crash loses at most this much usage
_TABLE = """usage (
    user TEXT, day TEXT, streams INTEGER NOT NULL, audio_bytes INTEGER NOT NULL,
    PRIMARY KEY (user, day)
)"""
_ADD = """INSERT INTO usage VALUES (?, ?, ?, ?) ON CONFLICT (user, day) DO UPDATE
    SET streams = streams + excluded.streams, audio_bytes = audio_bytes + excluded.audio_bytes"""
_READ = "SELECT total(audio_bytes), total(streams * (day = ?)) FROM usage WHERE user = ?"


def _make_error(reason: str) -> RpcStatusError:
    return RpcStatusError(StatusCode.RESOURCE_EXHAUSTED, reason)


def make_quota_error(caller: Caller) -> RpcStatusError:
    return _make_error(f"the audio quota of {caller.account.quota_s:g} s is spent (quota_s)")


@dataclass
class _Counters:
    """In-memory counters of one user."""

    open_streams: int = 0
    audio_bytes: int = 0  # lifetime total, including unsaved_bytes
    unsaved_streams: int = 0
    unsaved_bytes: int = 0
    saved_at: float = 0.0


class Usage:
    """Days are in UTC. Writes take microseconds, so they run on the event loop."""

    def __init__(self, path: str, clock: Callable[[], float] = time.time) -> None:
        self._database = open_database(path, _TABLE, FORMAT, "MLLP usage", "--mllp-usage")
        self._database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA busy_timeout = 100;"
        )
        self._clock = clock
        self._users: dict[str, _Counters] = {}

    def check_limits(self, caller: Caller) -> None:
        """Raise RESOURCE_EXHAUSTED if `caller` has reached any account limit."""
        account, counters = caller.account, self._get_counters(caller)
        saved_bytes, daily = self._database.execute(
            _READ, (self._get_day(), caller.name)
        ).fetchone()
        counters.audio_bytes = int(saved_bytes) + counters.unsaved_bytes
        if self._get_remaining_bytes(caller) == 0:
            raise make_quota_error(caller)
        if (limit := account.max_streams) is not None and counters.open_streams >= limit:
            raise _make_error(f"max_streams ({limit}) is reached; close a stream and retry")
        daily += counters.unsaved_streams
        if (limit := account.max_daily_streams) is not None and daily >= limit:
            raise _make_error(f"max_daily_streams ({limit}) is reached; it resets at 00:00 UTC")

    @contextmanager
    def track_stream(self, caller: Caller) -> Iterator[None]:
        """Count a stream. Call this only after it has acquired a decoder."""
        self.check_limits(caller)
        counters = self._get_counters(caller)
        counters.open_streams += 1
        counters.unsaved_streams += 1
        try:
            self._save(caller)
            yield
        finally:
            counters.open_streams -= 1
            self._save(caller)

    def consume_quota(self, caller: Caller, audio_bytes: int) -> int:
        """Charge `audio_bytes` to the quota, and return the number of bytes allowed."""
        counters, remaining = self._get_counters(caller), self._get_remaining_bytes(caller)
        allowed = audio_bytes if remaining is None else min(audio_bytes, remaining)
        counters.audio_bytes += allowed
        counters.unsaved_bytes += allowed
        if abs(self._clock() - counters.saved_at) >= SAVE_PERIOD_S:
            self._save(caller)
        return allowed

    def _get_counters(self, caller: Caller) -> _Counters:
        return self._users.get(caller.name) or self._users.setdefault(caller.name, _Counters())

    def _get_remaining_bytes(self, caller: Caller) -> int | None:
        if (quota_s := caller.account.quota_s) is None:
            return None
        return max(0, int(quota_s * BYTES_PER_S) - self._get_counters(caller).audio_bytes)

    def _get_day(self) -> str:
        return time.strftime("%Y-%m-%d", time.gmtime(self._clock()))

    def _save(self, caller: Caller) -> None:
        counters = self._get_counters(caller)
        counters.saved_at = self._clock()
        if caller is FRONT_SERVER:
            return
        row = (caller.name, self._get_day(), counters.unsaved_streams, counters.unsaved_bytes)
        try:
            with self._database:
                self._database.execute(_ADD, row)
        except sqlite3.Error as error:
            log.error("cannot save MLLP usage, and will try again: %s", error)
        else:
            counters.unsaved_streams = counters.unsaved_bytes = 0
