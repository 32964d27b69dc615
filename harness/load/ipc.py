"""The messages between the coordinator, the master and the workers, and their authorization."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from harness.audio.manifest import DatasetManifest
from harness.core.settings import EvaluationSettings
from harness.protocol.base import Protocol
from harness.protocol.metrics import IpcMessage, WorkerReport
from harness.protocol.registry import load_protocol
from harness.protocol.rule_selection import add_rules, read_rules
from harness.results.common import TargetInfo
from harness.results.profile import Profile
from harness.results.rule_outcomes import OutcomePolicy
from harness.support.addresses import Endpoint
from harness.support.errors import SetupError, UsageError
from harness.support.redaction import register_secret

LOCUST_CHANNEL = "hibiki"  # the type of the custom Locust messages
LENGTH_BYTES = 4  # of the prefix of a frame

KEY_VARIABLE = "HIBIKI_WORKER_KEY"
MIN_KEY_LENGTH = 16  # any client of the master's port gets a proof, and can guess keys offline
NONCE_BYTES = 32
# Any other protocol is assumed to log in with credentials from the environment, as MLLP does.
PROTOCOLS_WITHOUT_LOGIN = ("translate",)


class RuleFile(msgspec.Struct, frozen=True):
    """Identifies a --rules file by content, so that a worker can select its own copy."""

    path: str
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> RuleFile:
        try:
            return cls(str(path.absolute()), hashlib.sha256(path.read_bytes()).hexdigest())
        except OSError as error:
            raise UsageError(f"Cannot read the rule file {path}: {error.strerror}.") from error


class WorkerSetup(OutcomePolicy, kw_only=True, tag="Setup"):
    """All that a worker needs to create its `ProtocolClient`. Also the content of setup.json."""

    format: Literal[1] = 1
    version: str
    protocol: str
    target: TargetInfo
    schema: bytes
    renames: dict[str, str]
    endpoint: Endpoint
    settings: EvaluationSettings = msgspec.field(name="terms")
    audio: DatasetManifest
    profile: Profile
    rule_files: tuple[RuleFile, ...] = ()
    has_server_log: bool = False  # if so, workers send each token as an `EncryptedSecret`

    def create_protocol(self, local_files: Iterable[RuleFile]) -> Protocol:
        """Return the protocol with the user's rules, executing only files in `local_files`."""
        local_paths = {file.sha256: Path(file.path) for file in local_files}
        for file in self.rule_files:
            if file.sha256 not in local_paths:
                raise SetupError(
                    f"The run uses the rule file {Path(file.path).name}, and this process has no "
                    "identical copy. Give one with `worker --rules FILE`, or with `rules` in a "
                    "locustfile."
                )
        protocol = load_protocol(self.protocol)
        add_rules(protocol, read_rules(local_paths[file.sha256] for file in self.rule_files))
        return protocol


class StartStage(IpcMessage):
    stage_number: int
    profile: Profile  # with the resolved SLOs
    rank: int
    workers: int


class ReassignUsers(IpcMessage):
    """Run the users of the failed worker that had `rank`."""

    rank: int


class SetStreamCount(IpcMessage):
    """A change in the web UI. The coordinator sets `rank` and `workers` for each worker."""

    streams: int
    per_second: float
    rank: int = 0
    workers: int = 1


class StopStage(IpcMessage):
    """To a worker: cancel all streams and send a last report. From the master: a web UI stop."""


class MasterListening(IpcMessage):
    port: int
    web_url: str = ""
    problem: str = ""


class RegisterWorker(IpcMessage, tag="Hello"):
    pid: int


class WorkerReady(IpcMessage, tag="Ready"):
    open_file_limit: int = msgspec.field(name="open_files")
    problem: str = ""


class Challenge(IpcMessage):
    """Sent by a worker before `RegisterWorker`."""

    nonce: bytes


class Proof(IpcMessage):
    """Sent before `WorkerSetup`, to prove that the master has the shared key.

    `digest` covers the nonce and the encoded set-up, so it is valid for one worker and one target.
    """

    digest: bytes


class EncryptedSecret(IpcMessage):
    """A token that the server issued to a worker, for redaction from server.log."""

    nonce: bytes
    ciphertext: bytes

    @classmethod
    def encrypt(cls, key: str, secret: str) -> EncryptedSecret:
        nonce = secrets.token_bytes(NONCE_BYTES)
        return cls(nonce, _create_cipher(key).encrypt(nonce, secret.encode(), None))

    def decrypt(self, key: str) -> str | None:
        """Returns None if the sender used another key."""
        try:
            return _create_cipher(key).decrypt(self.nonce, self.ciphertext, None).decode()
        except InvalidTag, ValueError:
            return None


CoordinatorMessage = Proof | WorkerSetup | StartStage | ReassignUsers | SetStreamCount | StopStage
MasterMessage = MasterListening | SetStreamCount | StopStage
WorkerMessage = (
    Challenge | RegisterWorker | WorkerReady | EncryptedSecret | WorkerReport | MasterMessage
)
encode_message = msgspec.msgpack.Encoder().encode
decode_coordinator_message = msgspec.msgpack.Decoder(CoordinatorMessage).decode
decode_worker_message = msgspec.msgpack.Decoder(WorkerMessage).decode
decode_frame = msgspec.msgpack.Decoder(tuple[str, bytes]).decode


def encode_frame(worker: str, message: bytes) -> bytes:
    """For the pipes between the command and the master. `decode_frame` takes no length prefix."""
    body = encode_message((worker, message))
    return len(body).to_bytes(LENGTH_BYTES) + body


def read_shared_key() -> str | None:
    """Return the value of `KEY_VARIABLE`, or None if it is unset or blank."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if 0 < len(key) < MIN_KEY_LENGTH:
        raise UsageError(
            f"{KEY_VARIABLE} has {len(key)} characters; the minimum is {MIN_KEY_LENGTH}. "
            "Generate one with `openssl rand -hex 32`."
        )
    register_secret(key)
    return key or None


def compute_digest(key: str, nonce: bytes, encoded_setup: bytes) -> bytes:
    nonce_key = hmac.digest(os.fsencode(key), nonce, "sha256")
    return hmac.digest(nonce_key, encoded_setup, "sha256")


def _create_cipher(key: str) -> AESGCM:
    """The label separates this use of `key` from the proof."""
    return AESGCM(hmac.digest(os.fsencode(key), b"secret", "sha256"))


class SetupAuthorizer:
    """Checks each `WorkerSetup` against `shared_key` and `local_endpoint`, unless they are None."""

    def __init__(self, shared_key: str | None, local_endpoint: Endpoint | None) -> None:
        self.challenge = Challenge(secrets.token_bytes(NONCE_BYTES))
        self.shared_key = shared_key
        self._local_endpoint = local_endpoint

    def authorize_setup(
        self, setup: WorkerSetup, encoded_setup: bytes, digest: bytes
    ) -> WorkerSetup:
        """Return the `WorkerSetup` to run, or raise SetupError. `digest` is from `Proof`."""
        if self.shared_key is not None:
            expected = compute_digest(self.shared_key, self.challenge.nonce, encoded_setup)
            if not hmac.compare_digest(digest, expected):
                raise SetupError(
                    f"The master did not prove the worker's {KEY_VARIABLE}. "
                    "Set the same value for both."
                )
        elif setup.has_server_log and setup.protocol not in PROTOCOLS_WITHOUT_LOGIN:
            raise SetupError(
                "The master needs the worker's tokens to redact the log of its --spawn server, "
                f"and they are sent only encrypted. Set the same {KEY_VARIABLE} for both."
            )
        if self._local_endpoint is not None:
            _check_same_target(setup.endpoint, self._local_endpoint)
            # The master then chooses no variable to read, no key file and no CA.
            return replace(setup, endpoint=self._local_endpoint)
        if self.shared_key is None and _needs_secrets(setup):
            raise SetupError(
                f"The run would send the worker's secrets to {setup.endpoint.address}. Set the "
                f"same {KEY_VARIABLE} for the master and the worker, or give `worker` --target."
            )
        return setup


def _needs_secrets(setup: WorkerSetup) -> bool:
    tls = setup.endpoint.tls
    return bool(
        setup.protocol not in PROTOCOLS_WITHOUT_LOGIN
        or setup.endpoint.secret_metadata
        or (tls and (tls.certificate or tls.key))
    )


def _check_same_target(master_endpoint: Endpoint, local_endpoint: Endpoint) -> None:
    master_fields, local_fields = map(_get_portable_fields, (master_endpoint, local_endpoint))
    if different := [name for name in local_fields if local_fields[name] != master_fields[name]]:
        raise SetupError(
            f"The master's target ({master_endpoint.address}) and the worker's --target "
            f"({local_endpoint.address}) differ in: {', '.join(different)}. "
            "Give the worker a copy of the master's target file, or the same address."
        )


def _get_portable_fields(endpoint: Endpoint) -> dict[str, object]:
    """Return the fields without paths and header values, which may differ between machines."""
    tls = endpoint.tls
    return msgspec.structs.asdict(endpoint) | {
        "tls": tls and (bool(tls.ca), bool(tls.certificate), tls.server_name),
        "metadata": sorted(name for name, _ in (*endpoint.metadata, *endpoint.secret_metadata)),
        "secret_metadata": None,
    }
