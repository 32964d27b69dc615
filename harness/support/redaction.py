"""Removes secrets, control characters and CI commands from everything written or printed.

Every secret is registered in one process-wide table. `redact` applies it to terminal output, and
`redact_struct` and `redact_json_lines` to the data of each file before that is rendered.
"""

import base64
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from html.entities import codepoint2name
from itertools import pairwise
from typing import Any, TextIO

import msgspec

from harness.support.addresses import Endpoint
from harness.support.errors import UsageError

# A shorter secret occurs by chance in serialised messages and in the harness's own text.
MIN_DISTINCTIVE_LENGTH = 8
MIN_ENCODED_BYTES = 4  # for the base64 and hex forms, which are otherwise too short to be unique

_SECRET_NAME = re.compile(
    r"authorization|password|passphrase|secret|credential"
    r"|(?:key|token|cookie|signature|(?<![a-z])(?:auth|jwt|bearer|pass|passwd|sig))(?:-bin)?$",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"[a-z_.-]{,24}")  # the form of rule ids, scenario names and JSON keys
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]+")
# An escape sequence, such as %20 or \n, ends in an alphanumeric character but separates words.
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nrt])|(?<=\\[0-7]{3}))"
_WORD_END = r"(?![A-Za-z0-9])"
_EXTRA_ENCODINGS = {
    " ": [r"\+"],
    "'": ["&apos;"],
    "\n": [r"\\{1,2}n"],
    "\r": [r"\\{1,2}r"],
    "\t": [r"\\{1,2}t"],
}

REDACTED = "***"
_URL_USERINFO = re.compile(r"://[^\s/@\"\\]+@")
_URL_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"\\)]*")
# The fields of results and traces that may quote a server. Others contain verdicts or identifiers.
_UNTRUSTED_FIELDS = frozenset(
    """buffer details emotion engine events expected final host notes observed ongoing problems
    rows setup_problem source speaker status tag text translation""".split()  # noqa: SIM905
)

# GitHub Actions runs a line that starts with ::NAME. It, Azure Pipelines and TeamCity run ##NAME[.
_CI_COMMAND = re.compile(
    r"((?:^|(?<=[\r\n]))[^\S\r\n]*:)(:)(?=[A-Za-z])|(#)(#)(?=(?:vso|teamcity)?\[)"
)

_UNPRINTABLE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def is_secret_name(name: str) -> bool:
    """Whether a header, option or environment variable called `name` contains a credential."""
    return _SECRET_NAME.search(name) is not None


class SecretPattern:
    """Matches one secret: literal, percent-encoded, backslash-escaped, as HTML, base64 or hex."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        self.is_long = len(secret) >= MIN_DISTINCTIVE_LENGTH
        # A distinctive secret cannot be a verdict, a key or an identifier of the harness.
        self.is_distinctive = self.is_long and not _IDENTIFIER.fullmatch(secret)
        # No escaping changes an alphanumeric run, so a substring test rules out most inputs.
        self._anchor = max(_ALPHANUMERIC_RUN.findall(secret), key=len, default="")
        self._anchor_bytes = self._anchor.encode()
        self._binary_encodings = sorted(set(_encode_binary(secret)), key=len, reverse=True)

    def redact_text(self, text: str, replacement: str) -> str:
        if self._anchor in text:
            text = self._text_pattern.sub(replacement, text)
        for encoded in self._binary_encodings:
            text = text.replace(encoded, replacement)
        return text

    def redact_message(self, message: bytes) -> bytes:
        """Preserves the length of `message`, so that it still parses."""
        if self._anchor_bytes not in message:
            return message
        return self._bytes_pattern.sub(lambda match: b"*" * len(match[0]), message)

    @cached_property
    def _text_pattern(self) -> re.Pattern[str]:
        source = self._build_source()
        return re.compile(source if self.is_long else f"{_WORD_START}{source}{_WORD_END}")

    @cached_property
    def _bytes_pattern(self) -> re.Pattern[bytes]:
        return re.compile(os.fsencode(self._build_source()))

    def _build_source(self) -> str:
        return "".join(
            _build_character_pattern(character, is_first=index == 0)
            for index, character in enumerate(self._secret)
        )


def _build_character_pattern(character: str, *, is_first: bool) -> str:
    if character.isascii() and character.isalnum():
        return character
    code_point, utf8 = ord(character), os.fsencode(character)
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    encodings = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(rf"\\{{1,2}}(?:{byte:03o}|x{byte:02x})" for byte in utf8),
        "".join(rf"\\{{1,2}}u{unit}" for unit in utf16),
        rf"\\{{1,2}}(?:x{code_point:02x}|U{code_point:08x})",
        f"&#(?:0*{code_point}|x0*{code_point:x});",
        *_EXTRA_ENCODINGS.get(character, ()),
    ]
    if code_point in codepoint2name:
        encodings.append(f"&{codepoint2name[code_point]};")
    # The byte before a protobuf string is its length, which may equal a backslash.
    backslashes = "" if is_first else r"\\{0,3}"
    return f"(?:(?i:{'|'.join(encodings)})|{backslashes}{re.escape(character)})"


def _encode_binary(secret: str) -> Iterator[str]:
    data = os.fsencode(secret)
    if len(data) < MIN_ENCODED_BYTES:
        return
    yield data.hex()
    yield data.hex().upper()
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(data).decode()
        # Inside longer data, such as user:password, the secret starts at any of three offsets.
        for offset in range(3):
            start, end = -(-offset * 4 // 3), (offset + len(data)) * 4 // 3
            yield encode(bytes(offset) + data).decode()[start:end]


class _Registry:
    def __init__(self) -> None:
        # Replaced, never mutated, so readers need no lock.
        self.patterns: dict[str, SecretPattern] = {}
        self.scope_count = 0
        self.lock = threading.Lock()


_registry = _Registry()


def read_secret(variable: str, purpose: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise UsageError(f"Set the environment variable {variable} to {purpose}.")
    return value


@contextmanager
def enter_redaction_scope() -> Iterator[None]:
    """Spans one command or API call. The table is emptied when the last scope exits."""
    with _registry.lock:
        _registry.scope_count += 1
    try:
        yield
    finally:
        with _registry.lock:
            _registry.scope_count -= 1
            if not _registry.scope_count:
                _registry.patterns = {}


def register_secret(secret: str) -> dict[str, SecretPattern]:
    """Returns the patterns of `secret` and of its last word, such as a token without "Bearer"."""
    parts = filter(None, (secret.strip(), *secret.split()[-1:]))
    patterns = {part: _registry.patterns.get(part) or SecretPattern(part) for part in parts}
    with _registry.lock:
        _registry.patterns = _sort_longest_first(_registry.patterns | patterns)
    return patterns


def get_registered_secrets() -> set[str]:
    return set(_registry.patterns)


def register_secret_settings(settings: Mapping[str, Any]) -> None:
    """Registers each string in `settings`, at any depth, whose key names a credential."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            register_secret_settings(value)
        elif isinstance(value, str) and is_secret_name(name):
            register_secret(value)


def register_secret_arguments(arguments: Iterable[str]) -> None:
    """Registers the credentials in `arguments`: NAME=VALUE, --name=VALUE and --name VALUE."""
    for previous, argument in pairwise(("", *arguments)):
        if re.fullmatch(r"--?[\w-]+", previous) and not argument.startswith("-"):
            register_secret_settings({previous: argument})
        elif assignment := re.fullmatch(r"(?:--[\w-]+=)?([\w.-]+)=(.*)", argument, re.DOTALL):
            register_secret_settings({assignment[1]: assignment[2]})
        if option := re.fullmatch(r"(--?[\w-]+)=(.*)", argument, re.DOTALL):
            register_secret_settings({option[1]: option[2]})


def redact(text: str) -> str:
    """For any text: redacts the credentials of URLs, and the secrets that no identifier equals."""
    return _apply_patterns(text, (p for p in _registry.patterns.values() if p.is_distinctive))


def redact_untrusted(text: str) -> str:
    """For text that may quote a server or the user: also redacts short and word-like secrets."""
    return _apply_patterns(text, _registry.patterns.values())


def redact_struct[T: msgspec.Struct](value: T) -> T:
    """Returns `value` itself if it contains no secret, and otherwise a redacted copy."""
    original = msgspec.to_builtins(value)
    redacted = _redact_builtins(original, is_untrusted=False)
    return value if redacted == original else msgspec.convert(redacted, type(value))


def redact_json_lines(data: bytes) -> bytes:
    """Redacts the strings of the JSON documents in `data`, which stay valid."""
    text = data.decode(errors="replace")
    if redact_untrusted(text) == text:
        return data
    documents = msgspec.json.Decoder().decode_lines(data)
    return msgspec.json.Encoder().encode_lines(_redact_builtins(documents, is_untrusted=False))


def _redact_builtins(value: Any, *, is_untrusted: bool) -> Any:
    if isinstance(value, str):
        return redact_untrusted(value) if is_untrusted else redact(value)
    if isinstance(value, dict):
        return {
            _redact_builtins(key, is_untrusted=False): _redact_builtins(
                item, is_untrusted=key in _UNTRUSTED_FIELDS
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_redact_builtins(item, is_untrusted=is_untrusted) for item in value)
    return value


def _apply_patterns(text: str, patterns: Iterable[SecretPattern]) -> str:
    for pattern in patterns:
        text = pattern.redact_text(text, REDACTED)
    return _URL_QUERY.sub(f"?{REDACTED}", _URL_USERINFO.sub(f"://{REDACTED}@", text))


def _sort_longest_first(patterns: dict[str, SecretPattern]) -> dict[str, SecretPattern]:
    """One secret may be a substring of another, whose remainder would otherwise be left."""
    return dict(sorted(patterns.items(), key=lambda item: -len(item[0])))


class SecretRedactor:
    """Redacts a call's responses as they arrive, before anything is truncated or evaluated."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.message_secrets: dict[str, SecretPattern] = {}
        for secret in secrets:
            self.add(secret)

    @classmethod
    def from_endpoint(cls, endpoint: Endpoint) -> SecretRedactor:
        return cls(
            [os.environ.get(variable, "") for _, variable in endpoint.secret_metadata]
            + [value for header, value in endpoint.metadata if is_secret_name(header)]
        )

    def add(self, secret: str) -> None:
        patterns = {part: p for part, p in register_secret(secret).items() if p.is_long}
        self.message_secrets = _sort_longest_first(self.message_secrets | patterns)

    def discard(self, secret: str) -> None:
        """Stops searching responses for `secret`. Output is still redacted."""
        self.message_secrets.pop(secret, None)

    def redact_text(self, text: str) -> str:
        return redact_untrusted(text)

    def redact_message(self, message: bytes) -> bytes:
        """Preserves every length, so that the message still parses."""
        for pattern in self.message_secrets.values():
            message = pattern.redact_message(message)
        return message


def escape_ci_commands(text: str) -> str:
    return _CI_COMMAND.sub(
        lambda match: rf"{match[1]}\x3a" if match[1] is not None else r"#\x23", text
    )


class FilteredStream:
    """Redacts secrets and escapes CI commands in what is written to `stream`.

    With `ignore_errors`, a closed pipe or a full disk discards further output, so that a run
    continues to its reports and its exit code.
    """

    def __init__(self, stream: TextIO, *, ignore_errors: bool = True) -> None:
        self._stream = stream
        self._ignore_errors = ignore_errors

    def write(self, text: str) -> int:
        try:
            self._stream.write(escape_ci_commands(redact(text)))
        except OSError as error:
            self._handle_error(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._handle_error(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _handle_error(self, error: OSError) -> None:
        # Otherwise the interpreter's final flush would fail too, and set exit code 120.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), self._stream.fileno())
        if not self._ignore_errors:
            raise error


def filter_stream(stream: TextIO | FilteredStream) -> Any:
    return stream if isinstance(stream, FilteredStream) else FilteredStream(stream)


def print_error(message: str) -> None:
    text = escape_control_characters(redact_untrusted(message))
    print(f"hibiki-harness: {text}", file=filter_stream(sys.stderr), flush=True)


def escape_control_characters(text: str) -> str:
    """Escapes what would control a terminal, run as a CI command or make XML invalid."""
    return escape_ci_commands(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text))
