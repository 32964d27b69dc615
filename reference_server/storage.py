"""Default data paths, and versioned single-table SQLite files."""

import os
import sqlite3
from pathlib import Path

from reference_server.errors import SetupError


def open_database(
    path: str, table: str, version: int, description: str, option: str
) -> sqlite3.Connection:
    """`table` is the name and columns. `description` and `option` appear in errors."""
    try:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(file, check_same_thread=False)
        (actual,) = database.execute("PRAGMA user_version").fetchone()
        if actual not in (0, version):
            raise sqlite3.DatabaseError(f"format version is {actual}; expected {version}")
        # Also run if the version is set: the file may contain only another store's table.
        database.executescript(
            f"CREATE TABLE IF NOT EXISTS {table};"
            + ("" if actual else f"PRAGMA user_version = {version};")
        )
    except (OSError, sqlite3.Error) as error:
        raise SetupError(
            f"cannot store {description} in {path}: {error}. Choose another file with {option}"
        ) from None
    return database


def get_data_path(name: str) -> str:
    data_directory = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return str(data_directory / "hibiki-harness" / name)
