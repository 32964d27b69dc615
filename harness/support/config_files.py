"""Reads YAML and TOML files into typed structs. An error names the line, key and remedy."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import msgspec.inspect as types
import yaml

from harness.support.errors import UsageError, format_suggestion

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_NODES = 100_000  # after aliases are expanded

KeyPath = tuple[str | int, ...]

_TYPE_NAMES = {
    "int": "an integer",
    "float": "a number",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
}


class StrictStruct(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The base class of user-written configuration. An unknown key is an error."""


class FromEnvironment(StrictStruct):
    env: str


@dataclass
class ConfigDocument:
    path: Path
    data: Any
    root: yaml.Node | None = None  # for line numbers, which TOML does not give

    def convert[T](self, target_type: type[T], key_path: KeyPath = ()) -> T:
        data = self.data
        for key in key_path:
            data = data[key]
        try:
            return msgspec.convert(data, target_type, strict=False)
        except msgspec.ValidationError as error:
            problem, error_path = _describe_validation_error(str(error), target_type)
            raise self.make_error((*key_path, *error_path), problem) from error

    def make_error(self, key_path: KeyPath, problem: str) -> UsageError:
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path)
        location = f"{self.path}:{_find_line(self.root, key_path)}" if self.root else str(self.path)
        return UsageError(": ".join(filter(None, (location, keys.lstrip("."), problem))))


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Reads `path`, which may be a pipe. Raises UsageError beyond `limit` bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MB.")
    return content


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _read_config_text(path: Path) -> str:
    # Text copied from a web page often has no-break spaces, which TOML and YAML reject.
    return read_text(path).replace("\xa0", " ")


def read_toml(path: Path) -> ConfigDocument:
    try:
        return ConfigDocument(path, tomllib.loads(_read_config_text(path)))
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in 'single quotes'." if "\\" in str(error) else ""
        raise UsageError(f"{path}: not valid TOML: {error}.{hint}") from error
    except RecursionError as error:
        raise UsageError(f"{path}: nested more than {MAX_DEPTH} levels deep.") from error


def read_yaml(path: Path) -> list[ConfigDocument]:
    """Returns the file's non-empty documents."""
    documents = []
    try:
        loader = _Loader(_read_config_text(path))
        while loader.check_node():
            root = loader.get_node()
            assert root is not None
            _validate_structure(path, root)
            if (data := loader.construct_document(root)) is not None:
                documents.append(ConfigDocument(path, data, root))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{path}:{line}: not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from error
    except RecursionError as error:
        raise UsageError(f"{path}: nested more than {MAX_DEPTH} levels deep.") from error
    return documents


class _Loader(yaml.SafeLoader):
    """Leaves scalar types to the schema, so `no` is a language code and 0300 is not octal."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _validate_structure(path: Path, root: yaml.Node) -> None:
    pending_nodes = [(root, 0)]
    for _ in range(MAX_NODES):
        if not pending_nodes:
            return
        node, depth = pending_nodes.pop()
        if depth > MAX_DEPTH:
            line = node.start_mark.line + 1
            raise UsageError(f"{path}:{line}: nested more than {MAX_DEPTH} levels deep.")
        if isinstance(node, yaml.SequenceNode):
            pending_nodes += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, child in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen_keys:
                        line = key.start_mark.line + 1
                        raise UsageError(f"{path}:{line}: '{key.value}' is a duplicate key.")
                    seen_keys.add(key.value)
                pending_nodes.append((child, depth + 1))
    raise UsageError(f"{path}: more than {MAX_NODES} values. Split the file.")


def _find_line(node: yaml.Node, key_path: KeyPath) -> int:
    located_node = node
    for key in key_path:
        if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
            located_node = node = node.value[key]
        elif isinstance(node, yaml.MappingNode):
            pairs = (pair for pair in node.value if pair[0].value == key)
            located_node, node = next(pairs, (located_node, node))
    return int(located_node.start_mark.line) + 1


def _describe_validation_error(error: str, target_type: type) -> tuple[str, KeyPath]:
    problem, _, path = error.partition(" - at `")
    components = re.findall(r"\.(\w+)|\[(\d+)\]", path)
    error_path: KeyPath = tuple(name or int(index) for name, index in components)
    expected = list(_iter_types_at(types.type_info(target_type), error_path))
    keys = [f.encode_name for t in expected if isinstance(t, types.StructType) for f in t.fields]
    values = [str(v) for t in expected if isinstance(t, types.LiteralType) for v in t.values]
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        hint = format_suggestion(unknown[1], keys) if keys else ""
        return f"unknown key '{unknown[1]}'. {hint}".strip(), (*error_path, unknown[1])
    if invalid := re.fullmatch(r"Invalid enum value '?(.*?)'?", problem, re.DOTALL):
        return (
            f"'{invalid[1]}' is not allowed here. {format_suggestion(invalid[1], values)}",
            error_path,
        )
    schemas = [t.extra_json_schema or {} for t in expected if isinstance(t, types.Metadata)]
    if "matching regex" in problem and (description := schemas and schemas[0].get("description")):
        return f"write {description}.", error_path
    if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
        return f"add the key '{missing[1]}'.", error_path
    return re.sub(r"`(.*?)`", _format_type_name, problem).rstrip(".") + ".", error_path


def _format_type_name(match: re.Match[str]) -> str:
    names = [name for name in match[1].split(" | ") if name != "null"] or ["null"]
    return " or ".join(_TYPE_NAMES.get(name, name) for name in names)


def _iter_types_at(info: types.Type, key_path: KeyPath) -> Iterator[types.Type]:
    if isinstance(info, types.Metadata):
        yield from () if key_path else (info,)
        yield from _iter_types_at(info.type, key_path)
    elif isinstance(info, types.UnionType):
        for member in info.types:
            yield from _iter_types_at(member, key_path)
    elif not key_path:
        yield info
    elif isinstance(info, types.CollectionType):
        yield from _iter_types_at(info.item_type, key_path[1:])
    elif isinstance(info, types.StructType):
        for field in info.fields:
            if field.encode_name == key_path[0]:
                yield from _iter_types_at(field.type, key_path[1:])
