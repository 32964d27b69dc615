"""Errors reported to the operator or to a client."""

import grpc


class SetupError(Exception):
    """The server cannot start. The message states the cause and the remedy."""


class RpcStatusError(Exception):
    """Ends one RPC with the status `code` and the message as its details."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code
