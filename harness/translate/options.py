"""The [translate] table of a target file."""

from typing import Annotated, Literal

import msgspec

from harness.support.config_files import FromEnvironment, StrictStruct
from harness.translate.messages import Tier
from harness.translate.translator_mock.control_api import TierMatching

# The fields that the specification names without giving their numbers.
NamedField = Literal[
    "TranslateStreamRequest.audio",
    "TranslatedSentence.translation_status",
    "TranslatedSentence.emotion_instruction",
]

PAIR_PATTERN = r"^[A-Za-z][\w-]*:[A-Za-z][\w-]*$"
Pair = Annotated[str, msgspec.Meta(pattern=PAIR_PATTERN, description="a pair such as en:ja")]
URL_PATTERN = r"^https?://[\w.:\[\]-]+/?$"
Url = Annotated[
    str, msgspec.Meta(pattern=URL_PATTERN, description="a URL such as http://host:8054")
]
MAX_HEDGE_DELAY_S = 60
HedgeDelay = Annotated[float, msgspec.Meta(ge=0, le=MAX_HEDGE_DELAY_S)]


class Tiers(TierMatching):
    url: Url | None = None  # of a running `tiers`

    @property
    def matching(self) -> TierMatching:
        return TierMatching(self.primary, self.secondary, self.ignore, self.answer)


class HttpRequest(StrictStruct):
    url: Annotated[str, msgspec.Meta(pattern=r"^https?://", description="an http or https URL")]
    method: Literal["POST", "PUT", "PATCH", "DELETE"] = "POST"
    body: str = ""
    headers: dict[str, str | FromEnvironment] = {}  # noqa: RUF012


class ProfileChange(StrictStruct):
    """The requests that change the hedge delay of the second pair and restore it."""

    hedge_delay_s: HedgeDelay
    apply: HttpRequest
    restore: HttpRequest


class Options(StrictStruct):
    # The first pair is tested. A second runs concurrently, to test that streams are isolated.
    pairs: Annotated[tuple[Pair, ...], msgspec.Meta(min_length=1)] = ("en:ja",)
    whisper_models: tuple[str, ...] = ()
    max_streams: Annotated[int, msgspec.Meta(ge=1)] | None = None
    # For each tier, the target's translation_status: a string, or an enum's name or number.
    statuses: dict[Tier, str | int | tuple[str | int, ...]] = {}  # noqa: RUF012
    hedge_delay_s: HedgeDelay | None = None  # of the first pair
    absent_fields: tuple[NamedField, ...] = ()  # that the target omits intentionally
    # These two may hold secrets, so they are not stored in traces.
    tiers: Tiers | None = None
    profile: ProfileChange | None = None


def split_pair(pair: str) -> tuple[str, str]:
    source, _, target = pair.partition(":")
    return source, target
