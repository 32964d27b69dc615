"""A target: an address, a target file, or the word `bundled`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from harness.core.settings import Thresholds
from harness.core.transport import build_request_metadata
from harness.protocol.registry import get_protocol_option_types
from harness.support.addresses import LOOPBACK, Endpoint, Tls, parse_address
from harness.support.config_files import ConfigDocument, FromEnvironment, StrictStruct, read_toml
from harness.support.errors import UsageError, format_suggestion

BUNDLED = "bundled"
TARGET_VARIABLE = "HIBIKI_TRANSLATE_GRPC"

Authority = Annotated[
    str,
    msgspec.Meta(
        pattern=r"^([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?$",
        description="a host or host:port, such as translate.internal",
    ),
]


class TlsTable(Tls, frozen=True, forbid_unknown_fields=True):
    """Paths are relative to the target file's directory."""


class TargetFile(StrictStruct, kw_only=True):
    """A target file, without the protocols' tables."""

    format: Literal[1] = 1
    address: str
    authority: Authority | None = None
    proto: str | None = None
    include: tuple[str, ...] = ()
    ours: bool = False
    tls: TlsTable | bool = False
    metadata: dict[str, str | FromEnvironment] = {}  # noqa: RUF012
    bounds: Thresholds = Thresholds()
    rename: dict[str, str | dict[str, str]] = {}  # noqa: RUF012


class Target(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    endpoint: Endpoint
    proto: str | None = None  # a path, or "bundled"
    include: tuple[str, ...] = ()
    ours: bool = False
    bounds: Thresholds = Thresholds()
    # From a bundled name, such as "TranslatedSentence.source_text", to the target's name.
    renames: dict[str, str] = {}
    options: dict[str, dict[str, Any]] = {}  # by protocol


def find_target(argument: str | None) -> Target:
    name = (os.environ.get(TARGET_VARIABLE, "") if argument is None else argument).strip()
    if not name:
        raise UsageError(
            f"Name a target: host:port, a target file, or '{BUNDLED}'. Or set {TARGET_VARIABLE}."
        )
    if name == BUNDLED:
        return Target(name=name, endpoint=Endpoint(LOOPBACK, 0), proto=BUNDLED, ours=True)
    is_file = os.path.isfile(name) or Path(name).is_fifo()
    if is_file or (name.lower().endswith(".toml") and not re.search(r":.*[?#@]", name)):
        return _read_target_file(Path(name))
    try:
        return Target(name=name, endpoint=parse_address(name))
    except ValueError as error:
        raise UsageError(str(error)) from error


def _read_target_file(path: Path) -> Target:
    option_types = get_protocol_option_types()
    document = read_toml(path)
    valid_keys = (*TargetFile.__struct_fields__, *option_types)
    for key in document.data:
        if key not in valid_keys:
            raise document.make_error(
                (key,), f"unknown key '{key}'. {format_suggestion(key, valid_keys)}"
            )
    options: dict[str, dict[str, Any]] = {}
    for name in option_types.keys() & document.data.keys():
        # Use the converted values, in which a quoted number has become a number.
        table = msgspec.to_builtins(document.convert(option_types[name], (name,)))
        options[name] = {key: table[key] for key in document.data[name]}
    common_data = {key: value for key, value in document.data.items() if key not in options}
    file = ConfigDocument(path, common_data).convert(TargetFile)

    renames: dict[str, str] = {}
    for bundled_name, target_name in file.rename.items():
        # TOML reads an unquoted Message.field as a table.
        if isinstance(target_name, dict):
            renames |= {f"{bundled_name}.{field}": name for field, name in target_name.items()}
        else:
            renames[bundled_name] = target_name
    proto = file.proto
    if proto is not None and proto != BUNDLED:
        proto = _resolve_relative_path(document, ("proto",), proto)
    return Target(
        name=str(path),
        endpoint=_build_endpoint(document, file),
        proto=proto,
        include=tuple(
            _resolve_relative_path(document, ("include",), directory) for directory in file.include
        ),
        ours=file.ours,
        bounds=file.bounds,
        renames=renames,
        options=options,
    )


def _build_endpoint(document: ConfigDocument, file: TargetFile) -> Endpoint:
    try:
        address = parse_address(file.address, document.path.parent)
    except ValueError as error:
        raise document.make_error(("address",), str(error)) from error
    tls = Tls() if file.tls is True else address.tls
    if isinstance(table := file.tls, TlsTable):
        if (table.certificate is None) != (table.key is None):
            raise document.make_error(("tls",), "give both 'certificate' and 'key', or neither.")
        paths = {
            key: _resolve_relative_path(document, ("tls", key), name)
            for key in ("ca", "certificate", "key")
            if (name := getattr(table, key)) is not None
        }
        tls = Tls(**paths, server_name=table.server_name)
    if tls and tls.server_name and file.authority:
        problem = "it sets the TLS server name too. Remove 'tls.server_name'."
        raise document.make_error(("authority",), problem)
    for header in file.metadata:
        if header.lower() == ":authority":
            raise document.make_error(("metadata", header), "set the top-level key 'authority'.")
        if not re.fullmatch(r"(?!grpc-)[0-9a-z_.-]+", header.lower()):
            problem = "a header's name must match [0-9a-z_.-]+ and not start with 'grpc-'."
            raise document.make_error(("metadata", header), problem)
    headers = [(header.lower(), value) for header, value in file.metadata.items()]
    endpoint = Endpoint(
        address.host,
        address.port,
        tls,
        secret_metadata=tuple(
            (key, value.env) for key, value in headers if not isinstance(value, str)
        ),
        metadata=tuple((key, value) for key, value in headers if isinstance(value, str)),
        authority=file.authority,
        socket_path=address.socket_path,
    )
    build_request_metadata(endpoint)  # raises UsageError now if a secret's variable is unset
    return endpoint


def _resolve_relative_path(document: ConfigDocument, key_path: tuple[str, ...], name: str) -> str:
    path = document.path.parent / Path(name).expanduser()
    if not os.path.exists(path):  # unlike Path.exists, it accepts a name that is too long
        # The message omits the value, which may be a private key pasted instead of its path.
        raise document.make_error(
            key_path, "no such file or directory. Paths are relative to the target file."
        )
    return str(path.absolute() if path.is_fifo() else path.resolve())
