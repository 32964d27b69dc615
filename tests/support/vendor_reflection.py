"""Reflection services that send incomplete or non-standard descriptors."""

import re

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2


def convert_to_grpc_js(files):
    """Return `files` as @grpc/reflection serves them with @grpc/proto-loader's defaults.

    Field names are camelCase, field types are relative, and there is no `dependency` list.
    """

    def convert_message(message, package):
        for field in message.field:
            field.name = re.sub("_([a-z])", lambda match: match[1].upper(), field.name)
            field.ClearField("json_name")
            if field.type_name:
                field.type_name = field.type_name.removeprefix(f".{package}.").lstrip(".")
        for nested in message.nested_type:
            convert_message(nested, package)

    converted = [FileDescriptorProto.FromString(file.SerializeToString()) for file in files]
    for file in converted:
        file.name = f"{file.package.replace('.', '_') or 'root'}.proto"
        file.ClearField("dependency")
        for message in file.message_type:
            convert_message(message, file.package)
    return converted


def create_reflection_methods(files, service_name):
    """Return `extra_methods` that send one file for each request, or abort with NOT_FOUND."""

    def find_file(request):
        for file in files:
            symbols = [
                f"{file.package}.{item.name}" for item in (*file.service, *file.message_type)
            ]
            if request.file_by_filename == file.name or request.file_containing_symbol in symbols:
                return file
        return None

    async def reflect(requests, context):
        async for request in requests:
            response = reflection_pb2.ServerReflectionResponse()
            if request.HasField("list_services"):
                response.list_services_response.service.add(name=service_name)
            elif file := find_file(request):
                serialized = file.SerializeToString()
                response.file_descriptor_response.file_descriptor_proto.append(serialized)
            else:
                await context.abort(grpc.StatusCode.NOT_FOUND, "no such file")
            yield response

    handler = grpc.stream_stream_rpc_method_handler(
        reflect,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    return {("grpc.reflection.v1.ServerReflection", "ServerReflectionInfo"): handler}
