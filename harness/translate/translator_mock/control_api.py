"""The translator mock's control messages, and the environment that points an AWS SDK at it."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal
from urllib.parse import urlsplit

import msgspec

from harness.audio.text_metrics import format_quoted
from harness.core.events import Message
from harness.support.config_files import StrictStruct

TierName = Literal["primary", "secondary", "tertiary"]
TIER_NAMES: tuple[TierName, ...] = ("primary", "secondary", "tertiary")
MockBehaviour = Literal["answer", "empty", "blank", "throttle", "drop", "hang"]
# cut: the mock truncated its response. abandoned: the target closed the connection first.
CallEndReason = Literal["open", "answered", "empty", "refused", "cut", "abandoned"]
Fragment = Annotated[str, msgspec.Meta(min_length=1, max_length=500)]
AnswerTemplate = Annotated[
    str,
    msgspec.Meta(
        pattern=r"\$text",
        max_length=10_000,
        description="a model's answer with $text for the translation",
    ),
]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]

CONTROL_PATH = "/stand-in/2"  # ends with the version of the control messages
MAX_REPORTED_CLIPS = 32
DROP_WITHIN_S = 1.0  # how long after the first result another tier's request may stay open
_END_DESCRIPTIONS: dict[CallEndReason, str] = {
    "open": "was still open",
    "answered": "returned a result",
    "empty": "returned an empty result",
    "refused": "returned an error",
    "cut": "returned a truncated result",
    "abandoned": "was cancelled by the target",
}
_TIER_MARKER = re.compile(r"(?<![A-Za-z0-9])T([123])(?![0-9])")

_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
_SDK_PREFIXES = ("AWS_", "ANTHROPIC_")
# The Anthropic SDK's other clients. The mock returns an error to them, so no text leaves the host.
_OTHER_BASE_URLS = (
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_AWS_BASE_URL",
    "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
    "ANTHROPIC_GOOGLE_CLOUD_BASE_URL",
    "ANTHROPIC_VERTEX_BASE_URL",
)
# A real endpoint of a mocked service, which a server may read from a variable of its own.
_REAL_ENDPOINT = re.compile(
    r"https?://([\w-]+\.)*(bedrock-runtime|translate)(-fips)?\.([\w-]+\.)+"
    r"(amazonaws\.com(\.cn)?|api\.aws)(:\d+)?/?",
    re.IGNORECASE,
)


class ModelMatcher(StrictStruct):
    """A Bedrock call is this tier's if its model id contains `model` and its prompt `body`."""

    model: Fragment
    body: Fragment | None = None
    answer: AnswerTemplate | None = None  # overrides TierMatching.answer


class TierMatching(StrictStruct):
    primary: ModelMatcher = msgspec.field(default_factory=lambda: ModelMatcher("sonnet"))
    secondary: ModelMatcher = msgspec.field(default_factory=lambda: ModelMatcher("nova"))
    ignore: Fragment | None = None  # a call whose prompt contains this belongs to no tier
    answer: AnswerTemplate | None = None  # None infers the form from each request


class MockResponse(StrictStruct):
    behaviour: MockBehaviour = msgspec.field(name="does")
    after_s: Seconds  # from the start of the call


class HedgeTestSpec(StrictStruct):
    clip: str | None  # the clip whose words identify this test's calls; None matches every call
    language: str
    responses: dict[TierName, MockResponse] = msgspec.field(name="cues")
    watch_s: Seconds  # how long after the first call to wait for the remaining tiers


class TierCall(msgspec.Struct, frozen=True):
    """One call to a tier. Times are seconds after the hedge test's first call."""

    tier: TierName
    at: float
    # The mock's event loop delay: the call may have arrived this much earlier than `at`.
    timing_error_s: float = msgspec.field(default=0.0, name="blur_s")
    end_reason: CallEndReason = msgspec.field(default="open", name="ending")
    ended_at: float | None = None

    def __str__(self) -> str:
        end_time = "" if self.ended_at is None else f" at {self.ended_at:.3f} s"
        outcome = _END_DESCRIPTIONS[self.end_reason]
        return f"the {self.tier} tier was called at {self.at:.3f} s and {outcome}{end_time}"


class HedgeTestReport(msgspec.Struct, frozen=True):
    calls: tuple[TierCall, ...]
    watched_s: float
    started_at: float  # of the first call, on the mock's clock


class RequestCounts(msgspec.Struct):
    """Translation requests since the mock started."""

    translations: int = 0
    recognised: int = 0  # those that contain a bundled clip's words


class StreamReport(StrictStruct):
    """The state of a stream that the harness has open on the target. Clips are in send order."""

    key: str
    language: str
    translated_clips: tuple[str, ...]
    pending_clips: tuple[str, ...]  # that have no complete sentence yet
    is_closed: bool = False


class TranslatorExchange(Message, frozen=True, omit_defaults=True):
    """A request to the translator mock, and the answer that the mock prepared for it."""

    is_routine: ClassVar[bool] = True
    tier: TierName | None
    model: str
    instructions: str
    text: str
    answer: str
    behaviour: MockBehaviour
    after_s: float
    http_version: str
    tool: str = ""  # if set, `answer` is this tool's input
    # The streams that could have caused the request. Only the most likely one logs it.
    candidate_stream_count: int = 1
    is_language_from_stream: bool = False  # the prompt names no target language, or several

    def __str__(self) -> str:
        result = self.behaviour if self.behaviour != "answer" else format_quoted(self.answer, 80)
        name = f"{self.tier} tier" if self.tier else "model"
        return f"{name} request {format_quoted(self.text, 60)} -> {result}"


def add_tier_marker(tier: TierName, text: str) -> str:
    """The marker is a prefix, so that a truncated response contains it too."""
    return f"T{TIER_NAMES.index(tier) + 1} {text}"


def find_tier_markers(text: str) -> set[TierName]:
    return {TIER_NAMES[int(digit) - 1] for digit in _TIER_MARKER.findall(text)}


def get_mock_variables(url: str) -> dict[str, str]:
    """Return the environment variables that direct a server's SDKs to the mock at `url`."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": url,
        "AWS_ENDPOINT_URL_TRANSLATE": url,
        "ANTHROPIC_BEDROCK_BASE_URL": url,  # AnthropicBedrock ignores AWS_ENDPOINT_URL*
        "AWS_BEDROCK_RUNTIME_ENDPOINT": url,  # LiteLLM
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def build_isolated_environment(url: str, inherited: Mapping[str, str]) -> dict[str, str | None]:
    """Return environment changes that replace the user's SDK settings. None unsets a variable."""
    region = next(filter(None, map(inherited.get, _REGIONS)), "us-east-1")
    no_proxy_hosts = [
        inherited.get("no_proxy") or inherited.get("NO_PROXY"),
        urlsplit(url).hostname,
    ]
    no_proxy = "*" if "*" in no_proxy_hosts else ",".join(filter(None, no_proxy_hosts))
    return {
        **{name: url for name, value in inherited.items() if _REAL_ENDPOINT.fullmatch(value)},
        **{name: None for name in inherited if name.upper().startswith(_SDK_PREFIXES)},
        **dict.fromkeys(
            ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull
        ),
        **dict.fromkeys(_REGIONS, region),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), no_proxy),
        **dict.fromkeys(_OTHER_BASE_URLS, url),
        **get_mock_variables(url),
    }
