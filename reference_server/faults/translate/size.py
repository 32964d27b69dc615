"""Faults that depend on how much a stream has sent."""

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import Call, on_request
from reference_server.messages import Message

_MAX_BODY_BYTES = 1 << 20


@fault("reset-at-one-mebibyte", "lifecycle.no-size-limit", "over-one-mebibyte", defect="size-limit")
@on_request
def limit_request_body(call: Call, request: Message) -> None:
    """A call fails when its requests total 1 MiB, as behind a default nginx."""
    call.data["bytes"] = call.data.get("bytes", 0) + request.ByteSize()
    if call.data["bytes"] > _MAX_BODY_BYTES:
        raise RpcStatusError(StatusCode.INTERNAL, "the stream was reset")
