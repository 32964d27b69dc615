"""An in-process MLLP server with the alternative names, other field numbers and mocked models.

It has one user, and its error messages contain the password and the token.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf.empty_pb2 import Empty

from hibiki_assets import protos
from tests.support.mllp import PASSWORD

TOKEN = "the-same-token-for-every-login"
PROTO = """
syntax = "proto3";
package acme;
import "google/protobuf/empty.proto";
service MLLPStreaming {
  rpc AuthToken(Login) returns (Grant);
  rpc Speech2TextInfo(google.protobuf.Empty) returns (stream Row);
  rpc Speech2Text(stream In) returns (stream Out);
}
enum ReturnCode { OK = 0; ERR = 1; }
message Login { string password = 1; string user = 2; }
message Grant { ReturnCode code = 3; string jwt = 1; int32 expiry_date = 2; }
message Lang { string code = 1; string text = 2; }
message Info { string id = 1; repeated Lang langs = 2; }
message Row { Info info = 1; int32 id = 2; int32 slots = 3; }
message In { int32 system_id = 7; bytes data = 8; string token = 9; }
message Status {
  enum Code { OK = 0; ERR_NO_RECO_AVAILABLE = 1; ERR_UNKNOWN_SYSTEM = 2; }
  Code code = 1;
  string details = 2;
}
message Out { Status status = 4; string final_text = 3; string ongoing_text = 2; bool eos = 1; }
"""


class Vendor:
    def __init__(self, pb):
        self.pb = pb

    def log_in(self, request, context):
        if request.password != PASSWORD:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"not {request.password}: {PASSWORD}")
        return self.pb.Grant(jwt=TOKEN, expiry_date=int(time.time()) + 3600)

    def list_systems(self, request, context):
        self._check_token(context)
        for number, language in [(5, "es"), (0, "en")]:
            yield self.pb.Row(info={"langs": [{"code": language}]}, id=number, slots=9)

    def transcribe(self, requests, context):
        self._check_token(context)
        if next(requests).system_id != 0:
            echo = f"{TOKEN} {PASSWORD}"
            yield self.pb.Out(status={"code": 2, "details": echo}, ongoing_text=echo)
            return
        is_speech, pending_tokens = False, []
        for request in requests:
            if request.token:
                pending_tokens.append(request.token)
            elif any(request.data):
                is_speech = True
                yield self.pb.Out(ongoing_text="lorem")
            elif is_speech:
                is_speech = False
                yield self.pb.Out(final_text="lorem ipsum", eos=True)
            while pending_tokens and not is_speech:
                yield self.pb.Out(final_text=pending_tokens.pop(0))

    def _check_token(self, context):
        token = dict(context.invocation_metadata()).get("x-mllp-auth-token")
        if token != TOKEN:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{token} is not {TOKEN} {PASSWORD}")


@contextmanager
def run_vendor_target(directory):
    """Yields the path of a target file."""
    (directory / "acme.proto").write_text(PROTO)
    pool = protos.private_pool(protos.compile_proto(directory / "acme.proto"))
    pb = protos.messages(pool.FindFileByName("acme.proto"))
    vendor = Vendor(pb)
    methods = {
        "AuthToken": (grpc.unary_unary_rpc_method_handler, vendor.log_in, pb.Login),
        "Speech2TextInfo": (grpc.unary_stream_rpc_method_handler, vendor.list_systems, Empty),
        "Speech2Text": (grpc.stream_stream_rpc_method_handler, vendor.transcribe, pb.In),
    }
    handlers = {
        name: create_handler(
            behaviour, request.FromString, lambda response: response.SerializeToString()
        )
        for name, (create_handler, behaviour, request) in methods.items()
    }
    server = grpc.server(ThreadPoolExecutor(40))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("acme.MLLPStreaming", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    (directory / "acme.toml").write_text(
        f'address = "127.0.0.1:{port}"\nproto = "acme.proto"\n'
        '[rename]\nAuthTokenResponse.auth_token = "jwt"\n'
    )
    server.start()
    try:
        yield directory / "acme.toml"
    finally:
        server.stop(None)
