"""The steps that commands share: resolve the target, claim the output directory, open a session."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import msgspec

from harness.commands.config import CheckConfig, EvaluationConfig, TargetConfig
from harness.commands.frontend import Frontend
from harness.commands.options import format_command
from harness.core.rules import SPEECH_GROUP
from harness.protocol.base import ProtocolConfig
from harness.protocol.registry import load_protocol
from harness.results.output_directory import (
    REPORT_FILES,
    SERVER_LOG,
    claim_directory,
    claim_server_log,
)
from harness.results.rule_outcomes import KnownFailure, read_known_failures
from harness.support.errors import UsageError, convert_write_errors, format_suggestion
from harness.support.redaction import register_secret_settings
from harness.targets.config import BUNDLED, find_target
from harness.targets.session import SessionConfig, TargetSession


def resolve_target(
    command: str, config: TargetConfig, frontend: Frontend, *, has_user_audio: bool = False
) -> SessionConfig:
    """Read the target file and overlay the options. Starts and writes nothing."""
    target, protocol = find_target(config.target), load_protocol(config.protocol)
    register_secret_settings(target.options)
    is_bundled = target.name == BUNDLED
    if not is_bundled and (config.engine or config.faults):
        raise UsageError(f"--engine and --fault apply only to the target '{BUNDLED}'.")
    if is_bundled and config.spawn:
        raise UsageError(f"With --spawn, TARGET must be the server's address, not '{BUNDLED}'.")
    engine = (config.engine or "simulated") if is_bundled else ""
    check = config if isinstance(config, CheckConfig) else CheckConfig()
    for need in check.allow:
        if need not in protocol.guarded_needs:
            hint = format_suggestion(need, protocol.guarded_needs) if protocol.guarded_needs else ""
            raise UsageError(f"--allow {need}: no {protocol.name} scenario needs that. {hint}")
    evaluates_speech = isinstance(config, EvaluationConfig) and SPEECH_GROUP not in config.skip
    return SessionConfig(
        command=command,
        protocol=protocol,
        target=msgspec.structs.replace(
            target,
            proto=target.proto if config.proto is None else config.proto,
            include=(*config.include, *target.include),
        ),
        protocol_config=ProtocolConfig(
            server_kind="bundled" if is_bundled else "spawned" if config.spawn else "running",
            engine=engine,
            table=target.options.get(protocol.name, {}),
            pairs=config.pairs,
            hedge_delay_s=check.hedge_delay_s,
            tiers_url=check.tiers,
            runs_suite=isinstance(config, CheckConfig),
            evaluates_bundled_speech=evaluates_speech and not has_user_audio,
        ),
        timeout_scale=config.timeout_scale,
        evaluates_speech=evaluates_speech,
        allow=check.allow,
        faults=config.faults,
        spawn=config.spawn,
        wait_s=config.wait_s,
        # A real engine may download its models, and prints its progress.
        on_server_output=(
            frontend.print_server_output if engine in ("local", "aws") else lambda text: None
        ),
    )


def create_session(config: SessionConfig, out: Path | None) -> tuple[TargetSession, Path]:
    """Claim the output directory, and return it with a session that logs there."""
    directory = claim_output_directory(config.command, out, REPORT_FILES)
    starts_server = config.protocol_config.server_kind != "running"
    claim_server_log(directory, starts_server=starts_server)
    server_log = directory / SERVER_LOG if starts_server else None
    return TargetSession(replace(config, server_log=server_log)), directory


def claim_output_directory(command: str, out: Path | None, file_names: Iterable[str]) -> Path:
    directory = out or _create_default_directory(command)
    claim_directory(directory, command, file_names)
    return directory


def _create_default_directory(command: str) -> Path:
    """Two runs that start in the same second get different directories."""
    stem, parent = f"{command}-{datetime.now():%Y%m%d-%H%M%S}", Path("reports")
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    with convert_write_errors(parent):
        parent.mkdir(exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (directory := parent / f"{stem}{next(suffixes)}").mkdir()
                return directory


def load_known_failures(config: EvaluationConfig) -> tuple[KnownFailure, ...]:
    return read_known_failures(config.known_failures) if config.known_failures else ()


def format_rerun_command(
    command: str, config: EvaluationConfig, session: TargetSession, omit: Sequence[str] = ()
) -> str:
    """The command names its target even if the environment did, and has no --out."""
    return format_command(command, replace(config, target=session.target.name), ("out", *omit))
