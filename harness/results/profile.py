"""A load profile: the content of the streams, their number over time, and the SLOs."""

import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from harness.support.config_files import StrictStruct, read_yaml
from harness.support.errors import UsageError, format_suggestion
from hibiki_assets import SCENARIOS

MAX_STREAMS = 1_000_000
MAX_DURATION_S = 30 * 86_400
MIN_DURATION_S = 2
LEAD_IN_KEYS = ("rise_s", "warmup_s")
MAX_LEAD_IN_RATIO = 0.2  # of duration_s, for each of LEAD_IN_KEYS that the user does not set
PROFILE_DIRECTORY = SCENARIOS / "load"

Ratio = Annotated[float, msgspec.Meta(ge=0, le=1)]
Offset = Annotated[float, msgspec.Meta(ge=0, le=MAX_DURATION_S)]
Duration = Annotated[float, msgspec.Meta(ge=MIN_DURATION_S, le=MAX_DURATION_S)]
Languages = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z][\w-]*(:[A-Za-z][\w-]*)?$")]


class Profile(StrictStruct, kw_only=True, omit_defaults=False):
    """The load profile reference documents each key."""

    format: Literal[1] = 1
    name: str = ""
    about: str = ""
    shape: Literal["steady", "ramp", "spike", "poisson"] = "steady"
    streams: Annotated[int, msgspec.Meta(ge=1, le=MAX_STREAMS)] = 20
    duration_s: Duration = 300
    rise_s: Offset = 10
    warmup_s: Offset = 20
    stream_s: Duration = 120
    audio: tuple[str, ...] = ()
    languages: dict[Languages, Annotated[float, msgspec.Meta(gt=0, le=1e9)]] = {}  # noqa: RUF012
    chunk_ms: Annotated[int, msgspec.Meta(ge=20, le=1000)] = 100
    flush_share: Ratio = 1.0
    cancel_share: Ratio = 0.0
    reconnect_share: Ratio = 0.0
    streams_per_connection: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1
    collapse_s: Annotated[float, msgspec.Meta(ge=1, le=MAX_DURATION_S)] = 120
    seed: Annotated[int, msgspec.Meta(ge=0, le=1 << 52)] = 1
    slos: tuple[str, ...] = ()

    def with_changes(self, **changes: object) -> Profile:
        """A value of None is ignored. A shorter duration_s also limits rise_s and warmup_s."""
        overrides = {key: value for key, value in changes.items() if value is not None}
        try:
            profile = msgspec.convert(msgspec.to_builtins(self) | overrides, Profile)
        except msgspec.ValidationError as error:
            problem, _, key = str(error).partition(" - at `$.")
            raise UsageError(f"{key.rstrip('`')}: {problem.replace('`', '')}.") from error
        if profile.duration_s < self.duration_s:
            profile.limit_lead_in(keep=overrides)
        return profile

    def limit_lead_in(self, keep: Container[str]) -> None:
        for key in LEAD_IN_KEYS:
            if key not in keep:
                setattr(self, key, min(getattr(self, key), self.duration_s * MAX_LEAD_IN_RATIO))


def list_bundled_profiles() -> list[str]:
    return sorted(path.stem for path in PROFILE_DIRECTORY.glob("*.yaml"))


def read_profile(
    name_or_path: str, check_slo: Callable[[str], object] = lambda text: None
) -> Profile:
    """`check_slo` is called for each SLO of a user's file, and may raise UsageError."""
    is_bundled = name_or_path in list_bundled_profiles()
    path = PROFILE_DIRECTORY / f"{name_or_path}.yaml" if is_bundled else Path(name_or_path)
    if not (path.suffix or os.path.exists(path)):
        hint = format_suggestion(name_or_path, list_bundled_profiles())
        raise UsageError(f"--profile {name_or_path}: no profile or file has that name. {hint}")
    documents = read_yaml(path)
    if len(documents) != 1:
        raise UsageError(f"{path} contains {len(documents)} YAML documents; expected exactly 1.")
    document = documents[0]
    profile = document.convert(Profile)
    profile.limit_lead_in(keep=document.data)
    for key in LEAD_IN_KEYS:
        if (value := getattr(profile, key)) >= profile.duration_s:
            problem = f"{value:g} must be less than duration_s ({profile.duration_s:g})."
            raise document.make_error((key,), problem)
    for index, text in enumerate(() if is_bundled else profile.slos):
        try:
            check_slo(text)
        except UsageError as error:
            raise document.make_error(("slos", index), str(error)) from error
    profile.name = profile.name or path.stem
    profile.audio = tuple(str(path.parent / Path(name).expanduser()) for name in profile.audio)
    return profile
