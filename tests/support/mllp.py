"""A reference server with MLLP accounts, and a plain gRPC client for it."""

import queue
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message_factory import GetMessageClass

from hibiki_assets import fixtures, protos
from tests.support.server import Server, StreamClient, run_server
from tests.support.waiting import TIMEOUT_S

SCHEMA = protos.bundled("mllp.proto")
pb = protos.messages(SCHEMA)
Request = pb.TranscribeRequest
Code = pb.TranscribeResponse.Status.Code
PASSWORD = "correct-horse-battery"
LOGIN = {"MLLP_USER": "ana", "MLLP_PASSWORD": PASSWORD}
ENVIRONMENT = LOGIN | {"MLLP_NODE_KEY": "a-key-for-the-nodes"}


@dataclass
class Client:
    server: Server
    token: str | None = None

    def call(self, name, request=None):
        method = SCHEMA.services_by_name["MLLPStreaming"].methods_by_name[name]
        requests = request if method.client_streaming else [request or Empty()]
        return self.server.channel.stream_stream(
            f"/MLLPStreaming/{name}",
            lambda message: message.SerializeToString(),
            GetMessageClass(method.output_type).FromString,
        )(
            iter(requests),
            metadata=[] if self.token is None else [("x-mllp-auth-token", self.token)],
            timeout=TIMEOUT_S,
        )

    def log_in(self, user="ana", password=PASSWORD):
        return next(self.call("GetAuthToken", pb.AuthTokenRequest(user=user, password=password)))

    def as_user(self, user):
        return Client(self.server, self.log_in(user).auth_token)

    def get_decoder_counts(self):
        """The first system's total, and how many are free."""
        system = next(self.call("GetTranscribeSystemsInfo"))
        return system.num_decoders, system.num_decoders_available

    def transcribe(self, *requests):
        """The responses, and the gRPC status."""
        call, responses = self.call("Transcribe", [Request(system_id=1), *requests]), []
        try:
            responses.extend(call)
        except grpc.RpcError as error:
            return responses, error.code()
        return responses, call.code()

    @contextmanager
    def stream(self):
        """A stream that has its decoder, and stays open."""
        outgoing = queue.SimpleQueue()
        conversation = StreamClient(outgoing, self.call("Transcribe", iter(outgoing.get, None)))
        conversation.send(Request(system_id=1))
        try:
            assert "x-hibiki-engine" in dict(conversation.call.initial_metadata())
            yield conversation
        finally:
            conversation.call.cancel()
            outgoing.put(None)

    def change_node(self, verb, port, host="127.0.0.1"):
        return next(self.call(f"{verb}ASRNode", pb.AddASRNodeRequest(host=host, port=port)))

    def list_nodes(self):
        return [(node.host, node.port) for node in self.call("ListASRNodes")]


@contextmanager
def run_mllp_server(*options, env=None, **more):
    """Gives a client that is logged in as ana."""
    with run_server(*options, env=ENVIRONMENT | (env or {}), **more) as server:
        yield Client(server).as_user("ana")


def write_users_file(directory, **users):
    """Each user has the usual password, and the settings given as TOML."""
    path = directory / "users.toml"
    tables = (f'[users.{name}]\nsecret = "{PASSWORD}"\n{more}\n' for name, more in users.items())
    path.write_text("".join(tables))
    return f"--mllp-users={path}"


def build_pcm(*parts):
    """Clips by name, and silences in milliseconds."""
    return b"".join(
        bytes(32 * part)
        if isinstance(part, int)
        else np.rint(fixtures.samples(part) * 32767).astype("<i2").tobytes()
        for part in parts
    )


def split_packets(audio, size=3200):
    return [Request(data=audio[at : at + size]) for at in range(0, len(audio), size)]


def join_final_text(responses):
    return " ".join(response.hyp_novar for response in responses if response.hyp_novar)
