"""Loads a target's protobuf descriptors, and looks up services and methods by name."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from google.protobuf import empty_pb2
from google.protobuf.descriptor import (
    FieldDescriptor,
    FileDescriptor,
    MethodDescriptor,
    ServiceDescriptor,
)
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FeatureSet,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)
from google.protobuf.message import DecodeError

from harness.support.config_files import read_bytes
from harness.support.errors import SetupError, UsageError, format_suggestion
from hibiki_assets.protos import ProtoError, compile_proto, private_pool, with_imports

MAX_SCHEMA_BYTES = 16 << 20
_TYPE_NAMES = {
    getattr(FieldDescriptor, name): name.removeprefix("TYPE_").lower()
    for name in dir(FieldDescriptor)
    if name.startswith("TYPE_")
}


class Schema:
    """`renames` maps bundled names (Service, Service.Method, Message.field) to the target's."""

    def __init__(
        self, files: Iterable[FileDescriptorProto], source: str, renames: Mapping[str, str]
    ) -> None:
        self._files = FileDescriptorSet(file=files)
        self.source = source
        self.renames = renames

    @classmethod
    def from_bytes(cls, serialised: bytes, source: str, renames: Mapping[str, str]) -> Schema:
        return cls(FileDescriptorSet.FromString(serialised).file, source, renames)

    def to_bytes(self) -> bytes:
        return self._files.SerializeToString()

    @cached_property
    def _linked(self) -> LinkedSchema:
        try:
            return _Linker(self._files.file).link()
        except ProtoError as error:
            raise SetupError(
                f"The schema from {self.source} is invalid: {error}. "
                "Give the target's .proto file with --proto FILE."
            ) from error

    @property
    def required_fields(self) -> Set[str]:
        """The full names of the proto2 `required` fields."""
        return self._linked.required_fields

    def has_service(self, service_name: str) -> bool:
        try:
            self.get_service(service_name)
        except SetupError:
            return False
        return True

    def get_service(self, service_name: str) -> ServiceDescriptor:
        name = self.renames.get(service_name, service_name)
        services = self._linked.services
        matches = [service for service in services if name in (service.name, service.full_name)]
        if len(matches) != 1:
            names = ", ".join(service.full_name for service in matches or services) or "none"
            problem = "several services" if matches else "no service"
            raise SetupError(
                f"The schema from {self.source} has {problem} named {name} (it has: {names}). "
                "Name the right one in a target file: "
                f'[rename] {service_name} = "package.Name".'
            )
        return matches[0]

    def find_method(self, service_name: str, method_name: str) -> MethodDescriptor | None:
        """Raises SetupError if the method exists and its request or response type does not."""
        service = self.get_service(service_name)
        name = self.get_target_name(f"{service_name}.{method_name}")
        if undefined_type := self.get_undefined_type(f"{service.full_name}.{name}"):
            raise self.create_undefined_types_error([f"{undefined_type} (used by {name})"])
        return find_by_name(service.methods_by_name, name)

    def get_target_name(self, name: str) -> str:
        """Return the target's name for `name`, a Message.field or a Service.Method."""
        return self.renames.get(name, name.partition(".")[2])

    def get_undefined_type(self, full_name: str) -> str | None:
        """Return the type that this field or method uses and the schema does not define."""
        return self._linked.undefined_types.get(full_name)

    def describe_missing_name(self, name: str, candidates: Sequence[str]) -> str:
        target_name = self.get_target_name(name)
        hint = format_suggestion(target_name, candidates) if candidates else ""
        return f"No '{target_name}' in {name.partition('.')[0]}. {hint}".strip()

    def create_missing_names_error(
        self, messages: Mapping[str, str], optional_names: Sequence[str]
    ) -> SetupError:
        """`messages` maps each missing name to its `describe_missing_name` text."""
        lines = [f'[rename] "{name}" = "its_name"  # {text}' for name, text in messages.items()]
        if optional_names:
            lines.append(f"Also not found, but not needed to run: {', '.join(optional_names)}.")
        return SetupError(
            f"The schema from {self.source} lacks required names. If it has them under other "
            "names, give those in a target file:\n" + "\n".join(lines)
        )

    def create_undefined_types_error(self, descriptions: Iterable[str]) -> SetupError:
        return SetupError(
            f"The schema from {self.source} does not define {', '.join(descriptions)}. "
            "Give --proto a .proto file, or a descriptor set made with --include_imports."
        )


def find_by_name[T](members: Mapping[str, T], name: str) -> T | None:
    """Return the exact match, or else the only match that ignores case and underscores.

    Neither is sent on the wire, and grpc-js reports `src_lang` as `srcLang`.
    """
    if name in members:
        return members[name]
    matches = [key for key in members if _normalize_name(key) == _normalize_name(name)]
    return members[matches[0]] if len(matches) == 1 else None


def _normalize_name(name: str) -> str:
    return name.replace("_", "").lower()


def get_method_path(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


def get_type_name(field: FieldDescriptor) -> str:
    """Return the type in .proto syntax, but "message" or "enum" for a named type."""
    return ("repeated " if field.is_repeated else "") + _TYPE_NAMES[field.type]


def list_renamable_names(file: FileDescriptor) -> list[str]:
    """Return the names in the bundled proto `file` that a target file may rename."""
    names = [f"{m.name}.{f.name}" for m in file.message_types_by_name.values() for f in m.fields]
    for service in file.services_by_name.values():
        names += [service.name, *(f"{service.name}.{method.name}" for method in service.methods)]
    return names


def read_schema(path: Path, include: Sequence[Path]) -> list[FileDescriptorProto]:
    """Read a .proto file or a descriptor set. `path` may be a pipe."""
    content = read_bytes(path, MAX_SCHEMA_BYTES)
    is_source = path.suffix.lower() == ".proto"
    try:
        if is_source and path.is_file():
            return compile_proto(path, include)
        if not is_source and (files := _parse_descriptor_set(content)):
            return files
        if path.is_file() or not content:
            raise UsageError(f"{path} is neither a .proto file nor a descriptor set.")
        with tempfile.TemporaryDirectory() as directory:
            source_path = Path(directory, "piped.proto")
            source_path.write_bytes(content)
            return compile_proto(source_path, include)
    except ProtoError as error:
        hint = (
            "\nGive the directory of its imports with --include."
            if "not found" in str(error)
            else ""
        )
        raise UsageError(f"{path} does not compile:\n{error}{hint}") from error


def _parse_descriptor_set(content: bytes) -> list[FileDescriptorProto]:
    try:
        return list(FileDescriptorSet.FromString(content).file)
    except DecodeError:
        return []


@dataclass
class LinkedSchema:
    services: list[ServiceDescriptor] = field(default_factory=list)
    # Full names of the proto2 `required` fields. They are linked as optional.
    required_fields: set[str] = field(default_factory=set)
    # Maps the full name of a method or field to a type that it uses and no file defines. Such a
    # method is not linked. Such a field is linked as `bytes`, or as `int32` if it is an enum.
    undefined_types: dict[str, str] = field(default_factory=dict)


def find_undefined_types(files: Iterable[FileDescriptorProto]) -> set[str]:
    """Return the names of the types that a service can reach and `files` does not define."""
    return _Linker(files).undefined_names


def _qualify_name(scope: str, name: str) -> str:
    return f"{scope}.{name}" if scope else name


def _walk_messages(
    scope: str, messages: Iterable[DescriptorProto]
) -> Iterator[tuple[str, DescriptorProto]]:
    for message in messages:
        full_name = _qualify_name(scope, message.name)
        yield full_name, message
        yield from _walk_messages(full_name, message.nested_type)


def _uses_proto2_features(file: FileDescriptorProto) -> bool:
    """grpc-js labels every file as proto3."""
    messages = [message for _, message in _walk_messages(file.package, file.message_type)]
    enums = [*file.enum_type, *(enum for message in messages for enum in message.enum_type)]
    return any(enum.value and enum.value[0].number for enum in enums) or any(
        message.extension_range or any(f.HasField("default_value") for f in message.field)
        for message in messages
    )


@dataclass
class _TopLevelType:
    """A top-level message or enum, with the types nested in it."""

    file: FileDescriptorProto
    messages: list[tuple[str, DescriptorProto]]
    is_reachable: bool = False


class _Linker:
    """Links file descriptors into a pool, repairing common defects of reflection services.

    A server may omit `dependency`, omit an imported file, or send relative type names. So imports
    are derived from the type references, and only the types that a service can reach are linked.
    """

    def __init__(self, files: Iterable[FileDescriptorProto]) -> None:
        self._files: dict[str, FileDescriptorProto] = {}
        for file in (*files, *with_imports([empty_pb2.DESCRIPTOR])):
            self._files.setdefault(
                file.name, FileDescriptorProto.FromString(file.SerializeToString())
            )
        self._types: dict[str, _TopLevelType] = {}  # by full name, of nested types too
        self._result = LinkedSchema()
        self._started_files: set[str] = set()
        self._linked_files: dict[str, FileDescriptorProto] = {}
        self.undefined_names: set[str] = set()
        for file in self._files.values():
            self._index_types(file)
        self._mark_reachable_types()

    def link(self) -> LinkedSchema:
        """Raises ProtoError if the reachable types are invalid."""
        service_files = [file for file in self._files.values() if file.service]
        for file in service_files:
            self._rewrite_file(file)
        pool = private_pool(self._linked_files.values())
        for file in service_files:
            self._result.services += pool.FindFileByName(file.name).services_by_name.values()
        return self._result

    def _index_types(self, file: FileDescriptorProto) -> None:
        for message in file.message_type:
            messages = list(_walk_messages(file.package, [message]))
            top_level = _TopLevelType(file, messages)
            for full_name, nested in messages:
                for name in (full_name, *(f"{full_name}.{e.name}" for e in nested.enum_type)):
                    self._types.setdefault(name, top_level)
        for enum in file.enum_type:
            full_name = _qualify_name(file.package, enum.name)
            self._types.setdefault(full_name, _TopLevelType(file, []))

    def _resolve_name(self, scope: str, type_name: str) -> str | None:
        """Return the full name of `type_name`, searching from `scope` outwards."""
        if type_name.startswith("."):
            scope, type_name = "", type_name[1:]
        while (full_name := _qualify_name(scope, type_name)) not in self._types:
            if not scope:
                return None
            scope = scope.rpartition(".")[0]
        return full_name

    def _mark_reachable_types(self) -> None:
        references = [
            (file.package, type_name)
            for file in self._files.values()
            for service in file.service
            for method in service.method
            for type_name in (method.input_type, method.output_type)
        ]
        while references:
            scope, type_name = references.pop()
            if (full_name := self._resolve_name(scope, type_name)) is None:
                self.undefined_names.add(type_name.lstrip("."))
            elif not (top_level := self._types[full_name]).is_reachable:
                top_level.is_reachable = True
                for name, message in top_level.messages:
                    references += [(name, f.type_name) for f in message.field if f.type_name]

    def _import_type(self, file: FileDescriptorProto, scope: str, type_name: str) -> str | None:
        """Make `file` import `type_name`. Return its absolute name, or None if unavailable."""
        if (full_name := self._resolve_name(scope, type_name)) is None:
            return None
        defining_file = self._types[full_name].file
        if defining_file is not file and defining_file.name not in file.dependency:
            self._rewrite_file(defining_file)
            if defining_file.name not in self._linked_files:  # an import cycle
                return None
            file.dependency.append(defining_file.name)
        return f".{full_name}"

    def _rewrite_file(self, file: FileDescriptorProto) -> None:
        if file.name in self._started_files:
            return
        self._started_files.add(file.name)
        del file.dependency[:], file.public_dependency[:], file.weak_dependency[:]
        del file.extension[:]
        for definitions in (file.message_type, file.enum_type):
            for index in reversed(range(len(definitions))):
                top_level = self._types[_qualify_name(file.package, definitions[index].name)]
                if top_level.file is not file or not top_level.is_reachable:
                    del definitions[index]
        for full_name, message in _walk_messages(file.package, file.message_type):
            del message.extension[:]
            for message_field in message.field:
                self._rewrite_field(file, full_name, message_field)
        if file.syntax == "proto3" and _uses_proto2_features(file):
            file.syntax = "proto2"
        for service in file.service:
            for index in reversed(range(len(service.method))):
                method = service.method[index]
                type_names = (method.input_type, method.output_type)
                request, response = (self._import_type(file, file.package, n) for n in type_names)
                if request and response:
                    method.input_type, method.output_type = request, response
                else:
                    full_name = _qualify_name(file.package, f"{service.name}.{method.name}")
                    self._result.undefined_types[full_name] = type_names[bool(request)].lstrip(".")
                    del service.method[index]
        self._linked_files[file.name] = file

    def _rewrite_field(
        self, file: FileDescriptorProto, scope: str, message_field: FieldDescriptorProto
    ) -> None:
        full_name = f"{scope}.{message_field.name}"
        if message_field.label == FieldDescriptorProto.LABEL_REQUIRED:
            message_field.label = FieldDescriptorProto.LABEL_OPTIONAL
            self._result.required_fields.add(full_name)
        if message_field.options.features.field_presence == FeatureSet.LEGACY_REQUIRED:
            message_field.options.features.field_presence = FeatureSet.EXPLICIT
            self._result.required_fields.add(full_name)
        if not (type_name := message_field.type_name):
            return
        if absolute_name := self._import_type(file, scope, type_name):
            message_field.type_name = absolute_name
            return
        self._result.undefined_types[full_name] = type_name.lstrip(".")
        is_enum = message_field.type == FieldDescriptorProto.TYPE_ENUM
        message_field.type = message_field.TYPE_INT32 if is_enum else message_field.TYPE_BYTES
        message_field.ClearField("type_name")
        message_field.ClearField("default_value")
