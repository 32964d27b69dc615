"""The message classes of mllp.proto, and errors that are reported in a response's status."""

from hibiki_assets import protos
from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.messages import Message

SCHEMA = protos.bundled("mllp.proto")
SERVICE = SCHEMA.services_by_name["MLLPStreaming"]
pb = protos.messages(SCHEMA)

BYTES_PER_S = 2 * SAMPLE_RATE
TOKEN_HEADER = "x-mllp-auth-token"
# Headers exchanged by a front server and its nodes.
NODE_KEY_HEADER = "x-hibiki-node-key"
INSTANCE_HEADER = "x-hibiki-instance"


class StatusError(Exception):
    """Ends a Transcribe call with a final response whose status is `code`, such as "ERR_RECO"."""

    def __init__(self, code: str, details: str) -> None:
        super().__init__(details)
        self.code = code

    def to_response(self) -> Message:
        return pb.TranscribeResponse(status={"code": self.code, "details": str(self)})


def make_text_response(final: str = "", hypothesis: str = "", *, eos: bool = False) -> Message:
    return pb.TranscribeResponse(status={}, hyp_novar=final, hyp_var=hypothesis, eos=eos)
