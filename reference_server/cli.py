"""The options of `hibiki-harness serve`."""

import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from reference_server.extension import Extension
from reference_server.faults.options import add_fault_options, create_fault_extensions
from reference_server.mllp.extension import Mllp
from reference_server.profiles.profile import DEFAULT_HEDGE_DELAY_S, MAX_HEDGE_DELAY_S
from reference_server.storage import get_data_path

EXTENSIONS: list[type[Extension]] = [Mllp]

# Engine name -> (recogniser, tiers).
ENGINES = {
    "local": ("whisper", "local"),
    "aws": ("whisper", "aws"),
    "simulated": ("simulated", "simulated"),
}
_STT_ENGINES = {"transcribe": "transcribe", "wlk": "whisper", "whisper": "whisper"}
GRPC_PORT, HTTP_PORT = 50053, 8053


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parse_range[Number: (int, float)](
    kind: type[Number], minimum: Number, maximum: Number
) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if minimum <= (value := kind(text)) <= maximum:
                return value
        except ValueError:
            pass
        noun = "an integer" if kind is int else "a number"
        raise ArgumentTypeError(f"expected {noun} from {minimum:g} to {maximum:g}, not {text!r}")

    return parse


def _parse_tier_delays(text: str) -> list[float]:
    delays = [_parse_range(float, 0, 3600)(part) for part in text.split(",")]
    if len(delays) != 3:
        raise ArgumentTypeError(f"expected three delays, such as 0.2,0.1,0.05, not {text!r}")
    return delays


def _redact_value(argument: str) -> str:
    """Mask everything except an option's name: an unrecognised value may be a secret."""
    name, equals, _ = argument.partition("=")
    if not re.fullmatch(r"--[a-z-]+|-[A-Za-z]", name):
        return "***"
    return f"{name}=***" if equals else name


def _build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="hibiki-harness serve",
        description="Run the reference TranslateStream server.",
        allow_abbrev=False,
    )
    port, seconds = _parse_range(int, 0, 65535), _parse_range(float, 0.01, 86_400)

    def add_section(title: str) -> Callable[..., None]:
        group = parser.add_argument_group(title)

        def add(flag: str, metavar: str | None, text: str, **settings: Any) -> None:
            suffix = " (default: %(default)s)" if settings.get("default") else ""
            group.add_argument(flag, metavar=metavar, help=text + suffix, **settings)

        return add

    add = add_section("engine")
    add("--engine", None, "local: Whisper and T5; aws: Whisper and AWS tiers; simulated: no model",
        choices=ENGINES, default="local")  # fmt: skip
    add("--recogniser", None, "overrides the engine's recogniser; STT_ENGINE=transcribe also "
        "replaces Whisper", choices=["whisper", "transcribe", "simulated"])  # fmt: skip
    add("--tiers", None, "overrides the engine's tiers", choices=["local", "aws", "simulated"])
    add("--hedge-delay", "SECONDS", "delay between tiers, unless the pair's profile sets one",
        type=_parse_range(float, 0, MAX_HEDGE_DELAY_S), default=DEFAULT_HEDGE_DELAY_S)  # fmt: skip
    add("--tier-delays", "A,B,C", "latency of each simulated tier, in seconds",
        type=_parse_tier_delays, default="0.1,0.06,0.03")  # fmt: skip

    add = add_section("local models")
    add("--whisper-model", "NAME|DIRECTORY", "the default Whisper model", default="tiny")
    add("--allow-whisper-model", "NAME", "another model that clients may select; repeatable",
        action="append", default=[])  # fmt: skip
    add("--translation-model", "NAME|DIRECTORY", "a T5 model", default="google-t5/t5-small")
    add("--device", None, "auto selects CUDA if available",
        choices=["auto", "cpu", "cuda"], default="auto")  # fmt: skip

    add = add_section("AWS")
    add("--aws-region", "REGION", "default: from the AWS configuration, else us-east-1")
    add("--sonnet-model", "ID", "the primary tier", default="us.anthropic.claude-sonnet-4-6")
    add("--nova-model", "ID", "the secondary tier", default="us.amazon.nova-2-lite-v1:0")

    add = add_section("serving")
    add("--host", "ADDRESS", "bind address; neither port has authentication", default="127.0.0.1")
    add("--port", "PORT", "gRPC port; 0 selects a free port", type=port, default=GRPC_PORT)
    add("--http-port", "PORT", f"for profiles and metrics (default: {HTTP_PORT}, or a free one "
        "if --port is changed)", type=port)  # fmt: skip
    add("--profiles", "FILE|dynamodb:TABLE", "profile store (default: "
        "~/.local/share/hibiki-harness/profiles.sqlite)")  # fmt: skip
    add("--log-level", None, "minimum level logged to standard error",
        choices=["info", "warning", "error"], default="info")  # fmt: skip
    parser.add_argument(
        "--supervised",
        action="store_true",
        help="print one line of JSON when ready, keep profiles in memory unless --profiles is "
        "given, and stop when standard input closes",
    )

    add = add_section("limits")
    add("--max-streams", "N", "concurrent stream limit; default: 32 with Whisper, else 2000",
        type=_parse_range(int, 1, 100_000))  # fmt: skip
    add("--idle-timeout", "SECONDS", "abort a stream that does not send or read for this long",
        type=seconds, default=300.0)  # fmt: skip
    add("--translate-timeout", "SECONDS", "translation timeout after the last tier's start",
        type=seconds, default=10.0)  # fmt: skip
    return parser


def parse_options(argv: Sequence[str] | None, extensions: Sequence[type[Extension]]) -> Namespace:
    """Parse `argv` and resolve the defaults that depend on other options."""
    parser = _build_parser()
    for extension in extensions:
        extension.add_options(parser)
    add_fault_options(parser)
    options, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(map(_redact_value, unknown))}")

    recogniser, tiers = ENGINES[options.engine]
    # STT_ENGINE only replaces Whisper, so that a simulated run never calls AWS.
    if not options.recogniser and recogniser == "whisper" and os.environ.get("STT_ENGINE"):
        if (stt_engine := os.environ["STT_ENGINE"].strip().lower()) not in _STT_ENGINES:
            parser.error(f"STT_ENGINE must be one of {', '.join(_STT_ENGINES)}, not {stt_engine!r}")
        recogniser = _STT_ENGINES[stt_engine]
    options.recogniser = options.recogniser or recogniser
    options.tiers = options.tiers or tiers
    combination = (options.recogniser, options.tiers)
    options.engine = {choices: name for name, choices in ENGINES.items()}.get(
        combination, "+".join(combination)
    )

    if not options.host:
        parser.error("--host is empty; specify an address, such as 127.0.0.1")
    if options.http_port is None:
        options.http_port = HTTP_PORT if options.port == GRPC_PORT else 0
    if options.max_streams is None:
        options.max_streams = 32 if options.recogniser == "whisper" else 2000
    if not options.profiles:
        options.profiles = ":memory:" if options.supervised else get_data_path("profiles.sqlite")
    return options


def main(
    argv: Sequence[str] | None = None, extensions: Sequence[type[Extension]] = EXTENSIONS
) -> int:
    options = parse_options(argv, extensions)
    # gRPC reads this on import. Its log of a bind failure would obscure the SetupError.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        from reference_server.errors import SetupError
        from reference_server.server.lifecycle import serve

        try:
            instances = [extension(options) for extension in extensions]
            serve(options, [*instances, *create_fault_extensions(options)])
        except SetupError as error:
            print(f"hibiki-harness serve: {error}", file=sys.stderr)
            return 2
    except KeyboardInterrupt:  # during start-up only; afterwards SIGINT starts a drain
        return 130
    return 0
