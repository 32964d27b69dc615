"""Compiles .proto files at run time, into private descriptor pools."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from google.protobuf import message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

from hibiki_assets import PROTOS


class ProtoError(Exception):
    """A schema does not compile or link. The message is the compiler's output."""


def compile_proto(path: Path, include: Sequence[Path] = ()) -> list[FileDescriptorProto]:
    """Compile `path` and its imports, searching `include` and then its own directory."""
    path = path.resolve()
    roots = [directory.resolve() for directory in include] + [path.parent]
    with tempfile.TemporaryDirectory() as temp_dir:
        output = Path(temp_dir, "schema.pb")
        # Use a subprocess, because protoc writes errors directly to stderr.
        command = [sys.executable, "-P", "-m", "grpc_tools.protoc", "--include_imports"]
        command += [f"--proto_path={root}" for root in roots]
        command += [f"--descriptor_set_out={output}", str(path)]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise ProtoError(process.stderr.strip())
        return list(FileDescriptorSet.FromString(output.read_bytes()).file)


def private_pool(files: Iterable[FileDescriptorProto]) -> DescriptorPool:
    """Build a pool of only `files` (in any order), isolated from the default pool."""
    pending = {file.name: file for file in files}
    pool = DescriptorPool()

    def add_file(name: str) -> None:
        if file := pending.pop(name, None):
            for dependency in file.dependency:
                add_file(dependency)
            try:
                pool.Add(file)
            except TypeError as error:
                raise ProtoError(str(error)) from error

    for name in list(pending):
        add_file(name)
    return pool


def with_imports(files: Iterable[FileDescriptor]) -> list[FileDescriptorProto]:
    protos, pending = [], list(files)
    while pending:
        file = pending.pop()
        protos.append(FileDescriptorProto.FromString(file.serialized_pb))
        pending += file.dependencies
    return protos


@cache
def bundled(name: str) -> FileDescriptor:
    """Return the descriptor of a bundled proto, such as "translation.proto"."""
    file: FileDescriptor = private_pool(compile_proto(PROTOS / name)).FindFileByName(name)
    return file


def messages(file: FileDescriptor) -> SimpleNamespace:
    """Return the message classes of `file` by name, like a generated module."""
    types = file.message_types_by_name
    return SimpleNamespace(**{name: message_factory.GetMessageClass(types[name]) for name in types})
