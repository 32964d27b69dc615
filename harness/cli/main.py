"""The entry point: parses the arguments, runs the command, and maps errors to exit codes."""

import argparse
import contextlib
import io
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from harness.cli import listing, servers
from harness.commands import config
from harness.commands.logs import redact_log_records
from harness.commands.options import build_config, get_options
from harness.results.output_directory import invalidate_results, lock_scope
from harness.support.errors import HarnessError, SetupError, UsageError, describe_resource_error
from harness.support.redaction import (
    FilteredStream,
    enter_redaction_scope,
    print_error,
    redact_untrusted,
    register_secret_arguments,
)

SUMMARIES = {
    "check": "Run the conformance suite against a target.",
    "explore": "Run generated streams, and shrink a failure to a scenario file.",
    "load": "Run a load profile against a target.",
    "capacity": "Find the highest number of concurrent streams that meets the SLOs.",
    "worker": "Join a load run from another machine.",
    "stream": "Send one audio file, or a tone, and print the responses.",
    "tiers": "Run only the mock server for the translator tiers.",
    "serve": "Run the reference server.",
    "compare": "Compare results, and fail on a regression.",
    "replay": "Evaluate saved traces again, offline.",
    "rules": "List the rules, or explain some.",
    "scenarios": "List the scenarios, or print some.",
    "schemas": "List the JSON Schemas of results and input files, or write them.",
    "selftest": "Verify that every fault is detected and every legal variant passes.",
}
# Each command's config type, and its function in `harness.commands`, which is imported on use.
CONFIG_COMMANDS: dict[str, tuple[type, str]] = {
    "check": (config.CheckConfig, "conformance:run_check"),
    "explore": (config.ExploreConfig, "conformance:run_explore"),
    "replay": (config.ReplayConfig, "conformance:run_replay"),
    "stream": (config.StreamConfig, "conformance:run_stream"),
    "selftest": (config.SelftestConfig, "conformance:run_selftest"),
    "load": (config.LoadConfig, "load:run_load"),
    "capacity": (config.CapacityConfig, "load:run_capacity_search"),
    "compare": (config.CompareConfig, "load:run_compare"),
}
# The commands that only the CLI has: a function that adds the arguments, and one that runs it.
CLI_COMMANDS = {
    "rules": (listing.add_rules_arguments, listing.run_rules),
    "scenarios": (listing.add_scenarios_arguments, listing.run_scenarios),
    "schemas": (listing.add_schemas_arguments, listing.run_schemas),
    "tiers": (servers.add_tiers_arguments, servers.run_tiers),
    "worker": (servers.add_worker_arguments, servers.run_worker),
}
# These write a verdict to --out, and run to the end even if their standard output is closed.
VERDICT_COMMANDS = ("check", "explore", "load", "capacity", "compare", "replay", "selftest")
EPILOG = "Exit codes: 0 pass; 1 a rule or SLO violated; 2 bad usage or input; 3 no verdict."


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # grpcio's own log lines would obscure the error message, and may quote a request's metadata.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    has_verdict = bool(argv) and argv[0] in VERDICT_COMMANDS
    stdout: Any = FilteredStream(sys.stdout, ignore_errors=has_verdict)
    stderr: Any = FilteredStream(sys.stderr)
    with (
        enter_redaction_scope(),
        lock_scope(),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        return _run_command(argv, has_verdict=has_verdict)


def _run_command(argv: list[str], *, has_verdict: bool) -> int:
    try:
        if argv[:1] == ["serve"]:
            servers.exec_server(argv[1:])
        register_secret_arguments(argv)
        if has_verdict and (output_directory := _find_output_directory(argv)):
            invalidate_results(output_directory, argv[0])
        parser, exit_code = _build_parser(argv), 0
        # Unlike parse_args, this accepts an option between TARGET and FILE.
        arguments = parser.parse_intermixed_args(argv[1:])
        with _log_to_stderr(logging.DEBUG if arguments.verbose else logging.WARNING):
            if argv[0] in CLI_COMMANDS:
                CLI_COMMANDS[argv[0]][1](arguments)
            else:
                exit_code = _run_config_command(argv[0], parser, arguments)
        sys.stdout.flush()
        return exit_code
    except HarnessError as error:
        print_error(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return SetupError.exit_code
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if message := describe_resource_error(error):
            print_error(message)
            return SetupError.exit_code
        import traceback

        from harness.protocol.rule_selection import was_raised_in_added_rule

        # An uncaught exception would exit with 1, which means that a rule was violated.
        sys.stderr.write(redact_untrusted(traceback.format_exc()))
        source = "a rule from --rules" if was_raised_in_added_rule(error) else "the harness itself"
        print(f"hibiki-harness: {source} failed; there is no verdict.", file=sys.stderr)
        return SetupError.exit_code


def _run_config_command(
    command: str, parser: argparse.ArgumentParser, arguments: argparse.Namespace
) -> int:
    config_type, function_name = CONFIG_COMMANDS[command]
    values = {name: getattr(arguments, name) for name in get_options(config_type)}
    try:
        command_config: object = build_config(config_type, values, flag_prefix="--")
    except UsageError as error:
        parser.error(str(error))
    extra_arguments: list[object] = [main] if command == "selftest" else []
    if command == "load" and arguments.prepare:
        function_name, extra_arguments = "load:write_worker_setup", [arguments.prepare]

    from harness.commands.frontend import TerminalFrontend
    from harness.results.common import EXIT_CODES

    run = pkgutil.resolve_name(f"harness.commands.{function_name}")
    result = run(command_config, TerminalFrontend(), *extra_arguments)
    return 0 if result is None else EXIT_CODES[result.verdict]


@contextlib.contextmanager
def _log_to_stderr(level: int) -> Iterator[None]:
    handler, logger = logging.StreamHandler(sys.stderr), logging.getLogger("harness")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    redact_log_records()
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def _find_output_directory(argv: list[str]) -> Path | None:
    """The --out of a command line that starts a run, even if its other options are invalid."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--out", type=Path, nargs="?")
    parser.add_argument("-h", "--help", "--prepare", dest="no_run", nargs="?", const=True)
    arguments, _ = parser.parse_known_args(argv[1:])
    return None if arguments.no_run else arguments.out


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_untrusted(message))  # it quotes the arguments


def _build_parser(argv: list[str]) -> argparse.ArgumentParser:
    """The parser of the command `argv[0]`. Exits with help, the version or an error otherwise."""
    root = _Parser(
        prog="hibiki-harness",
        description="Conformance and load tests for streaming speech translation over gRPC.",
        epilog=EPILOG,
    )
    root.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = root.add_subparsers(metavar="COMMAND", required=True)
    parsers = {
        name: subparsers.add_parser(
            name, help=summary, description=summary, epilog=EPILOG, allow_abbrev=False
        )
        for name, summary in SUMMARIES.items()
    }
    if not argv or argv[0] not in parsers:
        root.parse_args(argv)
        root.error("the first argument must be a command")
    command, parser = argv[0], parsers[argv[0]]
    parser.add_argument("-v", "--verbose", action="store_true", help="log each step to stderr")
    if command in CLI_COMMANDS:
        CLI_COMMANDS[command][0](parser)
    else:
        _add_config_options(parser, CONFIG_COMMANDS[command][0])
    if command == "load":
        description = "send no load: write the set-up file for your own locustfile"
        parser.add_argument("--prepare", metavar="FILE", type=Path, help=description)
    return parser


def _add_config_options(parser: argparse.ArgumentParser, config_type: type) -> None:
    sections: dict[str, argparse._ActionsContainer] = {"": parser}
    for name, option in get_options(config_type).items():
        if option.section not in sections:
            sections[option.section] = parser.add_argument_group(option.section)
        flags = [f"--{flag}" for flag in (option.flag, option.alias) if flag]
        sections[option.section].add_argument(*flags, dest=name, **option.get_argparse_settings())


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"hibiki-harness {version('hibiki-harness')}")
        parser.exit()
