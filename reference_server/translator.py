"""The interface of one translator tier.

assembly.py imports a tier only if it is selected, and creates it before the event loop starts.
Its constructor may raise SetupError.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

Pair = tuple[str, str]  # source and target language
OnPartial = Callable[[str], None]  # receives the cumulative translation, on the event loop


@dataclass(frozen=True, slots=True)
class Request:
    text: str
    source: str  # lower-case, without a region; "auto" if unknown
    target: str  # as `source`, but may have a region ("zh-TW") if `pairs` is None
    prompt: str = ""  # the profile's prompt; a tier may ignore it


@dataclass(frozen=True, slots=True)
class Translation:
    text: str
    emotion_instruction: str = ""


class Translator(Protocol):
    """One instance per process, called concurrently for many streams."""

    @property
    def name(self) -> str:
        """For the banner, logs and stream metadata, in ASCII, such as "t5"."""

    @property
    def pairs(self) -> Collection[Pair] | None:
        """The supported pairs, or None for all. translate() receives no other pair."""

    async def translate(self, request: Request, on_partial: OnPartial) -> Translation:
        """Must not block the event loop. Cancelled when another tier returns first.

        Raise on failure or truncated output. Blank text also counts as a failure.
        """
