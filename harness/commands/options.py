"""Declares an option as a config field, and converts between option values and configs.

`--help` and every pytest run import this module, so it imports nothing slow.
"""

import dataclasses
import math
import os
import re
import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from harness.support.errors import UsageError, format_suggestion

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclasses.dataclass(frozen=True)
class Option:
    """The field's name is the keyword in `harness.api`, and its default is the option's."""

    flag: str  # without dashes; empty for a positional argument
    metavar: str  # empty for a switch
    help: str
    parse: Callable[[str], Any] = str  # raises ValueError with a message for the user
    section: str = ""  # of --help
    choices: Sequence[str] = ()
    is_required: bool = False  # only for a positional argument
    is_repeatable: bool = False
    splits_on_comma: bool = False
    bare_value: str | None = None  # the value of the flag given without one
    alias: str = ""
    # Shell text that replaces the value in a rerun command, if the value may hold a secret.
    placeholder: str = ""

    def declare(self, default: Any = None) -> Any:
        if self.is_required:
            default = dataclasses.MISSING
        elif self.is_repeatable:
            default = ()
        return dataclasses.field(default=default, metadata={"option": self})

    def get_argparse_settings(self) -> dict[str, Any]:
        """An absent option yields None, and a present one its unparsed text."""
        if not self.metavar:
            return {"help": self.help, "action": "store_true", "default": None}
        settings: dict[str, Any] = {"help": self.help, "metavar": self.metavar}
        if not self.flag:
            nargs = "+" if self.is_repeatable else None if self.is_required else "?"
            return settings | {"nargs": nargs}
        if self.is_repeatable:
            return settings | {"action": "append", "help": f"{self.help}; repeatable"}
        return settings | {"nargs": "?", "const": True} if self.bare_value else settings

    def convert(self, value: object) -> Any:
        """`value` is command-line text or a Python value. Raises ValueError."""
        if not self.metavar:
            return bool(value)
        if not self.is_repeatable:
            is_bare = value is True and self.bare_value
            return self._convert_item(self.bare_value if is_bare else value)
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if self.splits_on_comma:
            items = [name.strip() for names in items for name in str(names).split(",")]
        return tuple(map(self._convert_item, items))

    def _convert_item(self, value: object) -> Any:
        if isinstance(value, type):
            raise ValueError(f"{value.__name__} is a class. Give the path of its file instead.")
        text = _format_value(value)
        if self.choices and text not in self.choices:
            raise ValueError(f"invalid choice '{text}'. {format_suggestion(text, self.choices)}")
        return self.parse(text)


def get_options(config_type: type) -> dict[str, Option]:
    """The options of `config_type` by field name."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(config_type)}


def build_config[T](
    config_type: type[T], values: Mapping[str, object], flag_prefix: str | None = None
) -> T:
    """Validate `values`, in which None selects the default.

    A UsageError names the option as `flag_prefix` and its flag, or else by its keyword.
    """
    options, converted = get_options(config_type), {}
    for name, value in values.items():
        if value is None:
            continue
        try:
            converted[name] = options[name].convert(value)
        except ValueError as error:
            label = f"{flag_prefix}{options[name].flag}" if flag_prefix else name
            raise UsageError(f"{label}: {error}") from error
    return config_type(**converted)


def format_arguments(config: Any) -> list[str]:
    """The command-line arguments from which `config` is built."""
    return [word for _, words in _iter_arguments(config, ()) for word in words]


def format_command(command: str, config: Any, omit: Container[str] = ()) -> str:
    """A shell command that runs `config`, without the fields in `omit`."""
    arguments = (
        f"--{option.flag} {option.placeholder}" if option.placeholder else shlex.join(words)
        for option, words in _iter_arguments(config, omit)
    )
    return " ".join(["hibiki-harness", command, *arguments])


def _iter_arguments(config: Any, omit: Container[str]) -> Iterator[tuple[Option, list[str]]]:
    for field in dataclasses.fields(config):
        option, value = field.metadata["option"], getattr(config, field.name)
        if field.name in omit or value == field.default:
            continue
        for text in map(_format_value, value if option.is_repeatable else [value]):
            if not option.flag:
                yield option, [text]
            elif not option.metavar:
                yield option, [f"--{option.flag}"]
            elif text.startswith("-"):  # as a separate word it would be taken for a flag
                yield option, [f"--{option.flag}={text}"]
            else:
                yield option, [f"--{option.flag}", text]


def _format_value(value: object) -> str:
    match value:
        case float():  # without an exponent, which `parse_duration` does not accept
            return f"{Decimal(str(value)).normalize():f}"
        case (str(host), int(port)):
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def make_integer_parser(minimum: int, maximum: float = math.inf) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if re.fullmatch(r"\d{1,20}", text.strip()) and minimum <= int(text) <= maximum:
            return int(text)
        limits = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"'{text}' is not an integer {limits}.")

    return parse_integer


def parse_positive_number(text: str) -> float:
    if not 0 < (number := _parse_float(text)) < math.inf:
        raise ValueError(f"'{text}' is not a number above 0.")
    return number


def parse_percentage(text: str) -> float:
    """The ratio that `text`, such as 5 or 5%, denotes."""
    if not 0 <= (percent := _parse_float(text.removesuffix("%"))) <= 1000:
        raise ValueError(f"'{text}' is not a percentage from 0% to 1000%.")
    if 0 < percent < 1 and not text.endswith("%"):
        raise ValueError(f"'{text}' is ambiguous. Write {text}% or {percent:.0%}.")
    return percent / 100


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_duration(text: str) -> float:
    """The seconds in a duration such as 30, 30s, 500ms or 1h30m."""
    part = r"(\d+(?:\.\d+)?|\.\d+) ?(ms|s|m|h|$) ?"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"'{text}' is not a duration such as 30s, 5m or 1h30m.")
    return sum(float(count) * _UNIT_SECONDS[unit or "s"] for count, unit in re.findall(part, text))


def parse_bind_address(text: str) -> tuple[str, int]:
    from harness.support.addresses import parse_listen_address  # imports msgspec

    return parse_listen_address(text)
