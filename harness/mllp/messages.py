"""MLLP's requests, responses and annotations. None contains a user name or a secret."""

from typing import ClassVar, Literal

from harness.audio.text_metrics import format_quoted
from harness.core.events import Message
from harness.protocol.grpc import SchemaDescription

BYTES_PER_MS = 32
DEFAULT_PACKET_BYTES = 100 * BYTES_PER_MS

Rpc = Literal["login", "systems", "transcribe", "add-node", "list-nodes", "remove-node"]
# The account that a call uses. The MLLP guide in docs/ lists the requirements for each.
Role = Literal["main", "admin", "brief", "quota", "concurrent", "daily"]
# The state of the auth token. In a login, "wrong" is a wrong password, "forged" an unknown user.
Credential = Literal["valid", "missing", "wrong", "forged", "expired"]
# The precondition that the scenario's earlier calls establish for a call.
Expectation = Literal[
    "decoders-in-use",
    "no-decoder",
    "quota-runs-out",
    "no-quota",
    "too-many-at-once",
    "too-many-today",
    "node-listed",
    "node-gone",
    "no-such-node",
]
LIMITED_ROLES: tuple[Role, ...] = ("quota", "concurrent", "daily")
NODE_RPCS: tuple[Rpc, ...] = ("add-node", "list-nodes", "remove-node")


class CallInfo(Message, frozen=True, omit_defaults=True, tag="Intent"):
    """The first annotation of every call."""

    rpc: Rpc = "transcribe"
    account: Role = "main"
    credential: Credential = "valid"
    valid_for_s: float = 0.0  # the token's minimum remaining lifetime
    expect: Expectation | None = None  # also None if the precondition was not established
    system: int = 0  # with decoders-in-use: the system's id
    in_use: int = 0  # with decoders-in-use: the expected number of busy decoders
    node: tuple[str, int] | None = None  # with node-listed and node-gone
    odd_packets: bool = False
    abrupt: bool = False  # it half-closes without waiting for text, so none is required

    def __str__(self) -> str:
        expecting = f", expecting {self.expect}" if self.expect else ""
        return f"{self.rpc} as the {self.account} account, {self.credential} credential{expecting}"


class SpeechAnnotation(Message, frozen=True, tag="Speech"):
    start_ms: int
    end_ms: int
    text: str = ""  # empty if unknown
    clip: str = ""

    def __str__(self) -> str:
        return f"speech at {self.start_ms}-{self.end_ms} ms: {format_quoted(self.text, 60)}"


class Login(Message, frozen=True):
    def __str__(self) -> str:
        return "a user and a password"


class EmptyRequest(Message, frozen=True, tag="Ask"):
    def __str__(self) -> str:
        return "an empty request"


class SystemId(Message, frozen=True):
    id: int
    listed: bool = True

    def __str__(self) -> str:
        return f"system_id {self.id}" + ("" if self.listed else ", which is not listed")


class Audio(Message, frozen=True):
    """A `size` of 0 is the empty packet."""

    is_routine: ClassVar[bool] = True
    size: int
    until_ms: int

    def __str__(self) -> str:
        return f"{self.size} bytes of audio, up to {self.until_ms} ms"


class Token(Message, frozen=True):
    text: str

    def __str__(self) -> str:
        return f"the token {format_quoted(self.text)}"


class Node(Message, frozen=True):
    """A request to add or remove a node, or a row of the node listing."""

    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        return f"node {format_quoted(self.host)} port {self.port}"


class LoginResponse(Message, frozen=True, tag="Granted"):
    code: str
    has_token: bool
    lifetime_s: float  # expiry_date minus the harness's current time

    def __str__(self) -> str:
        token = f"a token valid for {self.lifetime_s:.0f} s" if self.has_token else "no token"
        return f"{self.code} with {token}"


class System(Message, frozen=True):
    id: int
    tag: str
    languages: tuple[str, ...]
    total: int | None  # absent from the later schema
    available: int

    @property
    def in_use(self) -> int:
        """If `total` is None, only differences between values are meaningful."""
        return (self.total or 0) - self.available

    def __str__(self) -> str:
        count = self.available if self.total is None else f"{self.available} of {self.total}"
        return f"system {self.id} {format_quoted(self.tag, 40)}, {count} decoders available"


class Text(Message, frozen=True, omit_defaults=True):
    final: str = ""
    ongoing: str = ""
    eos: bool = False
    code: str = "OK"
    details: str = ""

    def __str__(self) -> str:
        if self.code != "OK":
            return f"status {self.code} {format_quoted(self.details)}"
        final, ongoing = format_quoted(self.final), format_quoted(self.ongoing)
        return f"hyp_novar {final} hyp_var {ongoing}{' eos' * self.eos}"


class NodeResponse(Message, frozen=True, tag="NodeAnswer"):
    code: str
    details: str

    def __str__(self) -> str:
        return f"{self.code} {format_quoted(self.details)}"


MESSAGE_TYPES = (
    *(CallInfo, SpeechAnnotation, SchemaDescription),
    *(Login, EmptyRequest, SystemId, Audio, Token, Node),
    *(LoginResponse, System, Text, NodeResponse),
)
