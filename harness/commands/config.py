"""The config of each command. The CLI, `harness.api` and the pytest plugin derive their options
from these fields.

`--help` and every pytest run import this module, so it imports nothing slow.
"""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from harness.commands.options import (
    Option,
    make_integer_parser,
    parse_bind_address,
    parse_duration,
    parse_percentage,
    parse_positive_number,
)
from harness.protocol.registry import DEFAULT_PROTOCOL, PROTOCOLS

MASTER_PORT, WEB_PORT = 5557, 8089
MAX_WORKERS = 1024
MAX_EXPLORE_DURATION_S = 3600

_parse_count = make_integer_parser(1)
_parse_worker_count = make_integer_parser(0, MAX_WORKERS)

_TargetOption = partial(Option, section="target")
_SelectionOption = partial(Option, section="selection")
_VerdictOption = partial(Option, section="verdict")
_LoadOption = partial(Option, section="load")
_GeneratorOption = partial(Option, section="load generator")
_NamesOption = partial(_SelectionOption, is_repeatable=True, splits_on_comma=True)

PROTOCOL_OPTION = _TargetOption(
    "protocol", "|".join(PROTOCOLS), f"default: {DEFAULT_PROTOCOL}", choices=tuple(PROTOCOLS)
)
SCENARIOS_OPTION = _SelectionOption(
    "scenarios", "PATH", "a file or directory of scenarios to add", Path, is_repeatable=True
)
_OUT_OPTION = _VerdictOption(
    "out", "DIR", "the output directory (default: a new one in reports/)", Path
)
_ONLY_OPTION = _NamesOption("only", "NAME", "run only this rule, group or scenario")


def _declare_profile(default: str) -> str:
    description = f"smoke, steady, ramp, spike, soak, churn, poisson or a file (default: {default})"
    field: str = _LoadOption("profile", "NAME|FILE", description).declare(default)
    return field


def _parse_pair(text: str) -> str:
    """The target language is optional, because MLLP does not translate."""
    if not re.fullmatch(r"[A-Za-z][\w-]*(:[A-Za-z][\w-]*)?", text):
        raise ValueError(f"'{text}' is not a language pair such as en:ja.")
    return text


def _parse_explore_duration(text: str) -> float:
    if not 0 < (duration_s := parse_duration(text)) <= MAX_EXPLORE_DURATION_S:
        raise ValueError(f"'{text}' must be above 0s and at most 1h. To go on, use a new seed.")
    return duration_s


@dataclass(frozen=True, kw_only=True)
class TargetConfig:
    target: str | None = Option(
        "",
        "TARGET",
        "host:port, a target file (TOML), or 'bundled' for the reference server "
        "(default: $HIBIKI_TRANSLATE_GRPC)",
    ).declare()
    protocol: str = PROTOCOL_OPTION.declare(DEFAULT_PROTOCOL)
    proto: str | None = _TargetOption(
        "proto", "FILE", "its .proto or descriptor set, or 'bundled' (default: use reflection)"
    ).declare()
    include: tuple[str, ...] = _TargetOption(
        "include", "DIR", "a directory of the proto's imports", is_repeatable=True
    ).declare()
    pairs: tuple[str, ...] = _TargetOption(
        "pair",
        "SRC:TGT",
        "the language pair (default: en:ja); a second one tests that streams are isolated",
        _parse_pair,
        is_repeatable=True,
    ).declare()
    timeout_scale: float = _TargetOption(
        "timeout-scale", "X", "multiply every time bound by X", parse_positive_number
    ).declare(1.0)
    wait_s: float = _TargetOption(
        "wait", "DURATION", "how long to wait for the target to start", parse_duration
    ).declare(0.0)
    spawn: str | None = _TargetOption(
        "spawn",
        "COMMAND",
        "start the target with this command, and stop it afterwards",
        placeholder='"${SPAWN_COMMAND:?set it to the command that starts the server}"',
    ).declare()
    engine: str | None = _TargetOption(
        "engine",
        "simulated|local|aws",
        "the bundled server's engine (default: simulated)",
        choices=("simulated", "local", "aws"),
    ).declare()
    faults: tuple[str, ...] = _TargetOption(
        "fault", "NAME", "inject a fault into the bundled server", is_repeatable=True
    ).declare()


@dataclass(frozen=True, kw_only=True)
class StreamConfig(TargetConfig):
    file: Path | None = Option(
        "", "FILE", "WAV, FLAC, Ogg or MP3 (default: a tone)", Path
    ).declare()


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(TargetConfig):
    """The options of every command that evaluates rules against a target."""

    skip: tuple[str, ...] = _NamesOption(
        "skip", "NAME", "skip this rule, group or scenario; 'speech' if the models are mocked"
    ).declare()
    rules: tuple[Path, ...] = _VerdictOption(
        "rules", "FILE", "a Python file of rules to add", Path, is_repeatable=True
    ).declare()
    require: tuple[str, ...] = _NamesOption(
        "require", "NAME", "no pass unless this rule, group or scenario is evaluated"
    ).declare()
    strict: bool = _VerdictOption("strict", "", "fail on violated should-rules too").declare(False)
    known_failures: Path | None = _VerdictOption(
        "known-failures", "FILE", "a list of violations to accept", Path
    ).declare()
    out: Path | None = _OUT_OPTION.declare()


@dataclass(frozen=True, kw_only=True)
class ConformanceConfig(EvaluationConfig):
    only: tuple[str, ...] = _ONLY_OPTION.declare()
    jobs: int | None = _SelectionOption(
        "jobs",
        "N",
        "a fixed limit on concurrent streams (default: `check` adapts it to the latency)",
        _parse_count,
    ).declare()


@dataclass(frozen=True, kw_only=True)
class CheckConfig(ConformanceConfig):
    suite: Literal["quick", "full"] = _SelectionOption(
        "suite",
        "quick|full",
        "full adds the scenarios that take minutes (default: quick)",
        choices=("quick", "full"),
    ).declare("quick")
    scenarios: tuple[Path, ...] = SCENARIOS_OPTION.declare()
    allow: tuple[str, ...] = _NamesOption(
        "allow", "NAME", "permit a side effect on a shared target, as the report names it"
    ).declare()
    hedge_delay_s: float | None = Option(
        "hedge-delay",
        "SECONDS",
        "the target's hedge_delay_s (default: measure it, and check the 1:2 ratio)",
        parse_duration,
        section="hedge timing",
    ).declare()
    tiers: str | None = Option(
        "tiers", "URL", "a running `tiers` server that the target calls", section="hedge timing"
    ).declare()


@dataclass(frozen=True, kw_only=True)
class ExploreConfig(ConformanceConfig):
    seed: int | None = _SelectionOption(
        "seed", "N", "determines the streams (default: random)", make_integer_parser(0)
    ).declare()
    duration_s: float = _SelectionOption(
        "duration",
        "DURATION",
        "the time limit, including shrinking (default: 60s)",
        _parse_explore_duration,
    ).declare(60.0)


@dataclass(frozen=True, kw_only=True)
class BaseLoadConfig(EvaluationConfig):
    """The options that `load` and `capacity` share."""

    profile: str = _declare_profile("smoke")
    audio: tuple[Path, ...] = _LoadOption(
        "audio",
        "PATH",
        "a file or directory of your own speech, with optional subtitles",
        Path,
        is_repeatable=True,
    ).declare()
    seed: int | None = _LoadOption(
        "seed", "N", "determines start times, offsets and languages", make_integer_parser(0)
    ).declare()
    max_audio_hours: float | None = _LoadOption(
        "max-audio-hours", "H", "the limit on the audio sent", parse_positive_number
    ).declare()
    slos: tuple[str, ...] = _VerdictOption(
        "slo",
        "SLO",
        "such as 'commit_latency_ms.p95<=1500'; replaces the profile's SLO on that metric",
        is_repeatable=True,
    ).declare()
    metrics: tuple[str, ...] = _VerdictOption(
        "metrics", "URL", "a source of GPU telemetry, or 'nvml'", is_repeatable=True
    ).declare()
    metric_names: tuple[str, ...] = _VerdictOption(
        "metric-name",
        "NAME=EXPORTED",
        "for an exporter whose metric names differ from DCGM's",
        is_repeatable=True,
    ).declare()
    workers: int | None = _GeneratorOption(
        "workers",
        "N",
        "Locust workers on this machine (default: as many as the streams need and the cores "
        "allow, or none with --expect-workers)",
        _parse_worker_count,
        alias="processes",
    ).declare()
    expect_workers: int = _GeneratorOption(
        "expect-workers", "N", "remote workers that join with `worker`", _parse_worker_count
    ).declare(0)
    bind: tuple[str, int] | None = _GeneratorOption(
        "bind",
        "[HOST:]PORT",
        f"the address that remote workers join (default: 127.0.0.1:{MASTER_PORT})",
        parse_bind_address,
    ).declare()
    web: tuple[str, int] | None = _GeneratorOption(
        "web",
        "[HOST:]PORT",
        f"serve Locust's web UI (default address: 127.0.0.1:{WEB_PORT})",
        parse_bind_address,
        bare_value=str(WEB_PORT),
    ).declare()


@dataclass(frozen=True, kw_only=True)
class LoadConfig(BaseLoadConfig):
    streams: int | None = _LoadOption(
        "streams", "N", "concurrent streams at the peak", _parse_count
    ).declare()
    duration_s: float | None = _LoadOption(
        "duration", "DURATION", "such as 30s or 12h, including the warm-up", parse_duration
    ).declare()


@dataclass(frozen=True, kw_only=True)
class CapacityConfig(BaseLoadConfig):
    profile: str = _declare_profile("steady")
    streams: int = _LoadOption(
        "streams", "N", "concurrent streams at the first level (default: 8)", _parse_count
    ).declare(8)
    duration_s: float = _LoadOption(
        "duration", "DURATION", "the duration of a short level (default: 30s)", parse_duration
    ).declare(30.0)
    max_streams: int = _LoadOption(
        "max-streams", "N", "the highest level to try (default: 10000)", _parse_count
    ).declare(10_000)


@dataclass(frozen=True, kw_only=True)
class CompareConfig:
    paths: tuple[Path, ...] = Option(
        "",
        "PATH",
        "a result.json, a run's directory or a directory of runs; the first is the baseline",
        Path,
        is_repeatable=True,
        is_required=True,
    ).declare()
    min_effect: float | None = Option(
        "min-effect",
        "PERCENT",
        "the smallest change of a load metric that is a regression (default: 10%%)",
        parse_percentage,
    ).declare()
    out: Path | None = Option(
        "out", "DIR", "write comparison.json and the reports here", Path
    ).declare()


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    path: Path = Option(
        "", "PATH", "a run's directory, or one trace", Path, is_required=True
    ).declare()
    out: Path | None = Option("out", "DIR", "also write the reports here", Path).declare()


@dataclass(frozen=True, kw_only=True)
class SelftestConfig:
    only: tuple[str, ...] = _NamesOption(
        "only", "NAME", "run only this case, or those of this rule, group, protocol or kind"
    ).declare()
    jobs: int | None = _SelectionOption(
        "jobs", "N", "concurrent cases (default: 8 per core, up to 32)", _parse_count
    ).declare()
    out: Path | None = _OUT_OPTION.declare()
