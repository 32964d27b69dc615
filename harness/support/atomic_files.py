"""Writes files by renaming, so no reader sees a partial file and no link is written through."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from harness.support.redaction import print_error

TEMPORARY_SUFFIX = ".hibiki-part"
_SIGNATURE_BYTES = 8192
_reported_failures: set[tuple[Path, int | None]] = set()


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """`path` is replaced only if the block completes."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("xb") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with open_atomically(path) as file:
        file.write(data)


def write_artifact(path: Path, data: bytes) -> None:
    """Writes a file that the verdict does not depend on: a failure is reported, not raised."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        report_write_failure(path, error)


def report_write_failure(path: Path, error: OSError) -> None:
    """Prints one line per directory and errno, since a run's traces usually fail together."""
    if (key := (path.parent.parent, error.errno)) not in _reported_failures:
        _reported_failures.add(key)
        print_error(f"could not write {path}: {error.strerror}. Other files may be missing too.")


def read_signature(path: Path) -> bytes:
    """The start of the regular file at `path`, or b"" for anything else."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)


def is_absent_or_empty(path: Path) -> bool:
    """Whether `path` is absent or an empty regular file, so that replacing it loses no data."""
    if not os.path.lexists(path):
        return True
    return not path.is_symlink() and path.is_file() and path.stat().st_size == 0
