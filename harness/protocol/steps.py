"""The stream specification and the step validation that all protocols' scenarios share."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from harness.core.script import Cancel, Drop, HalfClose
from harness.support.config_files import KeyPath, StrictStruct
from harness.support.errors import UsageError, format_suggestion
from hibiki_assets.fixtures import clips

MAX_STREAM_MS = 3_600_000
MAX_STEPS = 2000
TERMINAL_STEPS = {"half_close": HalfClose, "cancel": Cancel, "drop": Drop}
Duration = Annotated[int, msgspec.Meta(ge=0, le=MAX_STREAM_MS)]

Name = Annotated[
    str,
    msgspec.Meta(
        pattern=r"^\w[\w.-]{0,79}$", description="up to 80 letters, digits, dots and hyphens"
    ),
]


class StreamSpec(StrictStruct, kw_only=True):
    """One stream of a scenario. A protocol's subclass adds the steps."""

    name: Name = "main"
    after: str | None = None  # a stream that must have closed before this one starts
    start_ms: Duration = 0
    # "limit" is the number of concurrent streams that the target admits.
    copies: Annotated[int, msgspec.Meta(ge=1, le=256)] | Literal["limit"] = 1
    # Streams with the same name here use one connection. By default, each call has its own.
    connection: Name | None = None
    # No response is read for this long, and the receive window is minimal, so writes block.
    read_delay_ms: Duration = 0

    def get_implied_needs(self) -> Iterator[str]:
        """Yield the prerequisites of the steps, which the scenario need not list in `needs`."""
        return iter(())

    def find_validation_errors(self, directory: Path) -> Iterator[tuple[KeyPath, str]]:
        """Yield the errors that type checks miss. `directory` contains the scenario file."""
        return iter(())


class BaseStep(StrictStruct):
    """A step that is written as a mapping. A protocol's subclass declares the keys."""

    def get_duration_ms(self, directory: Path) -> int:
        """Return the send time, excluding waits. Raises UsageError if the audio is unavailable."""
        raise NotImplementedError


def get_clip_duration_ms(name: str) -> int:
    if name not in clips():
        raise UsageError(f"no clip is named '{name}'. {format_suggestion(name, clips())}")
    return clips()[name].duration_ms


def find_step_errors(
    steps: Sequence[str | BaseStep], directory: Path
) -> Iterator[tuple[KeyPath, str]]:
    """Check the order of `steps`, their keys, their audio and their total duration."""
    total_ms = 0
    for index, step in enumerate(steps):
        path: KeyPath = ("steps", index)
        if isinstance(step, str):
            if step in TERMINAL_STEPS and index < len(steps) - 1:
                yield path, f"nothing can be sent after '{step}'. Make it the last step."
            continue
        keys = [key for key in step.__struct_fields__ if getattr(step, key) is not None]
        if len(keys) != 1:
            found = ", ".join(keys) or "no value"
            yield path, f"a step takes exactly one key, but it has {found}. Start each with '- '."
        try:
            total_ms += step.get_duration_ms(directory)
        except UsageError as error:
            yield path, str(error)
    if total_ms > MAX_STREAM_MS:
        message = (
            f"the stream lasts {total_ms} ms, which is longer than the limit of an hour "
            f"({MAX_STREAM_MS} ms). Use `load` for longer streams."
        )
        yield ("steps",), message
