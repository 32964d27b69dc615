"""Profiles in a SQLite file."""

import threading
from collections.abc import Mapping

from reference_server.profiles.registry import FORMAT
from reference_server.storage import open_database

_TABLE = "profile_fields (pair TEXT, field TEXT, value TEXT NOT NULL, PRIMARY KEY (pair, field))"


class SqliteStore:
    def __init__(self, path: str) -> None:
        self._lock = threading.Lock()
        self._database = open_database(path, _TABLE, FORMAT, "profiles", "--profiles")

    def read(self, pair: str) -> Mapping[str, str]:
        query = "SELECT field, value FROM profile_fields WHERE pair = ?"
        with self._lock:
            return dict(self._database.execute(query, (pair,)))

    def write(self, pair: str, fields: Mapping[str, str]) -> None:
        rows = [(pair, field, value) for field, value in fields.items()]
        with self._lock, self._database:
            self._database.executemany("REPLACE INTO profile_fields VALUES (?, ?, ?)", rows)
