"""Locks an output directory, and removes only what an earlier run wrote there.

It imports little, so that a command can remove an earlier verdict before it does anything else.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import msgspec

from harness.core.trace import get_load_trace_path, read_header
from harness.support.atomic_files import (
    TEMPORARY_SUFFIX,
    is_absent_or_empty,
    read_signature,
    report_write_failure,
    write_atomically,
)
from harness.support.errors import UsageError, convert_write_errors
from harness.support.redaction import redact_struct

RESULT_FILE, JUNIT_FILE = "result.json", "junit.xml"
HTML_FILE, MARKDOWN_FILE = "report.html", "summary.md"
REPORT_FILES = (RESULT_FILE, JUNIT_FILE, HTML_FILE, MARKDOWN_FILE)
COMPARISON_FILE = "comparison.json"
COMPARISON_HTML_FILE, COMPARISON_MARKDOWN_FILE = "comparison.html", "comparison.md"
SERVER_LOG = "server.log"
TRACES_DIRECTORY, RUN_MANIFEST_FILE = "traces", "traces/run.json"
CASES_DIRECTORY, CASE_OUTPUT_FILE = "cases", "output.txt"
FOUND_DIRECTORY = "found"  # the scenario files that shrinking saves
# Lists the files that a run wrote and that cannot be recognised by their content.
MANIFEST_FILE = ".hibiki-harness"

# The start of each kind of file. Group 1 is the command that wrote it.
_SIGNATURES = {
    ".json": re.compile(
        rb'\A\{\s*"format":\s*1,\s*"command":\s*"(\w+)",\s*"(?:verdict|kind|protocol)"'
    ),
    ".xml": re.compile(rb'\A<\?xml .*\s*<testsuites>\s*<testsuite name="hibiki-harness (\w+)"'),
    ".html": re.compile(r"<title>.* · hibiki-harness (\w+)</title>".encode()),
    ".md": re.compile(rb"\A## \S+ hibiki-harness (\w+):"),
}
_ALL_REPORT_FILES = (*REPORT_FILES, COMPARISON_FILE, COMPARISON_HTML_FILE, COMPARISON_MARKDOWN_FILE)

type _Locks = dict[tuple[int, int], int]  # file descriptors by device and inode
_process_locks: _Locks = {}  # those taken outside a `lock_scope` last until the process exits
_scope_locks: ContextVar[_Locks] = ContextVar("output_directory_locks")


@contextmanager
def lock_scope() -> Iterator[None]:
    """Spans one command or API call, and releases the directories that it locked."""
    locks: _Locks = {}
    token = _scope_locks.set(locks)
    try:
        yield
    finally:
        _scope_locks.reset(token)
        for descriptor in locks.values():
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold a duplicate
            os.close(descriptor)


def invalidate_results(directory: Path, command: str) -> None:
    """If `directory` exists, locks it and removes the earlier verdict that `command` supersedes."""
    if not os.path.isdir(directory):
        return
    with convert_write_errors(directory):
        _lock_directory(directory)
        is_live_run = command not in ("compare", "replay")  # `replay` may need the traces
        if is_live_run and _owns_server_log(directory):
            _write_manifest(directory, owns_server_log=True)  # before its proof is removed
        _remove_reports(directory, only_command="compare" if command == "compare" else None)
        if is_live_run:
            _remove_traces(directory)
            _remove_cases(directory)


def claim_directory(directory: Path, command: str, file_names: Iterable[str]) -> None:
    """Creates and locks `directory`. Raises UsageError if any of `file_names` is the user's."""
    with convert_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        invalidate_results(directory, command)
        for name in file_names:
            path = directory / name
            if not is_absent_or_empty(path) and not _find_writer(path):
                raise _build_refusal(path)
        if command != "compare":
            _require_real_directories(directory, command)
        # Verifies before the run that the directory is writable.
        write_atomically(probe := directory / f".probe{TEMPORARY_SUFFIX}", b"")
        probe.unlink()


def claim_server_log(directory: Path, *, starts_server: bool) -> None:
    """Removes the log of an earlier run if `starts_server`, and records who owns that name."""
    log_path = directory / SERVER_LOG
    with convert_write_errors(directory):
        is_owned = _owns_server_log(directory)
        if starts_server:
            if not (is_owned or is_absent_or_empty(log_path)):
                raise _build_refusal(log_path)
            log_path.unlink(missing_ok=True)
        _write_manifest(directory, owns_server_log=starts_server or is_owned)


def remove_unrelated_traces(directory: Path, replayed_path: Path) -> None:
    """For `replay`: the traces in `directory` stay only if they are the ones being replayed."""
    source, destination = replayed_path.resolve(), directory.resolve()
    traces = destination / TRACES_DIRECTORY
    if not (source.is_relative_to(traces) or traces.is_relative_to(source)):
        with convert_write_errors(directory):
            _remove_traces(directory)


def _lock_directory(directory: Path) -> None:
    """Locks the directory itself: `cp -al` would share a lock file with the copy."""
    locks, status = _scope_locks.get(_process_locks), directory.stat()
    if (key := (status.st_dev, status.st_ino)) in locks:
        return
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UsageError(
            f"Another run is writing to {directory}. Give each run its own --out."
        ) from None
    locks[key] = descriptor


def _find_writer(path: Path) -> str | None:
    """Returns the command that wrote the report or run.json at `path`, or None."""
    match = _SIGNATURES[path.suffix].search(read_signature(path))
    return match[1].decode() if match else None


def _remove_reports(directory: Path, only_command: str | None) -> None:
    for name in _ALL_REPORT_FILES:
        writer = _find_writer(directory / name)
        if writer and only_command in (None, writer):
            (directory / name).unlink()
    for path in directory.glob(f".*{TEMPORARY_SUFFIX}"):
        path.unlink()


def _remove_traces(directory: Path) -> None:
    """Follows no symbolic link to a directory, whose traces would belong to another run."""
    if not _is_real_directory(traces := directory / TRACES_DIRECTORY):
        return
    if _find_writer(directory / RUN_MANIFEST_FILE):
        (directory / RUN_MANIFEST_FILE).unlink()
    paths = [
        path
        for path in traces.glob("*/*.jsonl")
        if not path.parent.is_symlink() and path.is_file() and _is_generated_trace(path, directory)
    ]
    _remove_files([*paths, *traces.rglob(f".*{TEMPORARY_SUFFIX}")], traces)


def _remove_cases(directory: Path) -> None:
    """Removes the case directories of an earlier `selftest`, each of which has its own verdict."""
    if not _is_real_directory(cases := directory / CASES_DIRECTORY):
        return
    for case in filter(_is_real_directory, cases.iterdir()):
        owns_server_log = _owns_server_log(case)
        is_case = owns_server_log or (case / MANIFEST_FILE).exists()
        if not (is_case and (case / CASE_OUTPUT_FILE).is_file()):
            continue
        with lock_scope():
            invalidate_results(case, "check")
        paths = [case / CASE_OUTPUT_FILE, case / MANIFEST_FILE]
        if owns_server_log:
            paths.append(case / SERVER_LOG)
        if _is_real_directory(case / FOUND_DIRECTORY):
            for pattern in ("seed-*.yaml", "when-*.yaml"):
                paths += (case / FOUND_DIRECTORY).glob(pattern)
        _remove_files(paths, case)


def _remove_files(paths: Sequence[Path], root: Path) -> None:
    """Also removes the parents of `paths`, and then `root`, if they become empty."""
    for path in paths:
        path.unlink(missing_ok=True)
    for directory in (*{path.parent for path in paths}, root):
        with contextlib.suppress(OSError):
            directory.rmdir()


def _require_real_directories(directory: Path, command: str) -> None:
    """A run would write through a symbolic link into some other run's directory."""
    if command == "replay":
        return
    parent = directory / (CASES_DIRECTORY if command == "selftest" else TRACES_DIRECTORY)
    if os.path.lexists(parent) and not _is_real_directory(parent):
        raise _build_refusal(parent)
    for path in parent.glob("*"):
        if path.is_symlink() and path.is_dir():
            raise _build_refusal(path)
    if command != "selftest" and not is_absent_or_empty(directory / RUN_MANIFEST_FILE):
        raise _build_refusal(directory / RUN_MANIFEST_FILE)


def _owns_server_log(directory: Path) -> bool:
    if not os.path.lexists(directory / SERVER_LOG):
        return False
    if (manifest := directory / MANIFEST_FILE).exists():
        return SERVER_LOG.encode() in read_signature(manifest).split()
    # Without a manifest, a log next to a run's result.json or run.json belongs to that run.
    return any(_find_writer(directory / name) for name in (RESULT_FILE, RUN_MANIFEST_FILE))


def _write_manifest(directory: Path, *, owns_server_log: bool) -> None:
    content = (f"{SERVER_LOG}\n" if owns_server_log else "").encode()
    manifest = directory / MANIFEST_FILE
    if not manifest.exists() or read_signature(manifest) != content:  # the disk may be full
        write_atomically(manifest, content)


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _build_refusal(path: Path) -> UsageError:
    return UsageError(
        f"{path} is not a hibiki-harness file, and would be overwritten. Move it, or change --out."
    )


def _is_generated_trace(path: Path, output_directory: Path) -> bool:
    """Whether `path` is a trace with its original name. A renamed copy is the user's."""
    try:
        header = read_header(path)
    except UsageError:
        return False
    stream = re.sub(r"\.rerun-\d+$", "", path.stem)
    is_check_trace = (path.parent.name, stream) == (header.scenario, header.stream)
    return is_check_trace or path == output_directory / get_load_trace_path(header.stream)


def prepare_output_directory(output_directory: Path) -> None:
    """Claims `output_directory` for a run that writes reports and traces."""
    claim_directory(output_directory, "run", REPORT_FILES)


def write_result(result: msgspec.Struct, output_directory: Path) -> None:
    """Writes a checkpoint. A failure is reported, and the run continues."""
    try:
        write_atomically(output_directory / RESULT_FILE, encode_result(result))
    except OSError as error:
        report_write_failure(output_directory / RESULT_FILE, error)


def encode_result(result: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(redact_struct(result))) + b"\n"
