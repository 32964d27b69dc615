"""The errors that stop a run early. A rule violation is a result, not an error."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

INTERRUPTED = "The run was interrupted."
_RESOURCE_REMEDIES: dict[int | None, str] = {
    errno.EMFILE: "Raise `ulimit -n`, or lower --jobs.",
    errno.ENFILE: "Raise the system's limit on open files.",
    errno.ENOSPC: "Free some disk space.",
    errno.EDQUOT: "Free some disk space.",
    errno.EFBIG: "Raise `ulimit -f`.",
}


class HarnessError(Exception):
    exit_code: int


class UsageError(HarnessError):
    """A command-line argument or an input file is invalid."""

    exit_code = 2


class SetupError(HarnessError):
    """The target cannot be evaluated: it is unreachable, or it does not match its schema."""

    exit_code = 3


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Raises UsageError for an OSError, since the user chose `path`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write to {path}: {error.strerror}.") from error


def describe_resource_error(error: BaseException) -> str | None:
    """The message for `error` if it means that this machine ran out of a resource."""
    if isinstance(error, OSError) and (remedy := _RESOURCE_REMEDIES.get(error.errno)):
        return f"The harness could not continue: {error.strerror}. {remedy}"
    return None


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice closest to `value`, or else lists the first 20."""
    names = sorted(choices)
    if matches := get_close_matches(value, names, 1) or get_close_matches(value.lower(), names, 1):
        return f"Did you mean '{matches[0]}'?"
    ellipsis = ", ..." if len(names) > 20 else ""
    return f"Choose from: {', '.join(names[:20])}{ellipsis}."
