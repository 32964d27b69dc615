from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from harness.load.ipc import (
    EncryptedSecret,
    SetupAuthorizer,
    WorkerSetup,
    compute_digest,
    encode_message,
)
from harness.support.addresses import Endpoint, Tls
from harness.support.errors import SetupError

KEY = "a-shared-key-for-these-tests"
SETUP_PATH = Path(__file__).parents[1] / "data" / "format-1" / "setup.json"
SETUP = msgspec.json.decode(SETUP_PATH.read_bytes(), type=WorkerSetup)
MUTUAL_TLS = Tls(ca="ca.pem", certificate="client.pem", key="client.key")
ENDPOINT = Endpoint("translate.test", 443, MUTUAL_TLS, (("authorization", "TOKEN"),))


def authorize_endpoint(authorizer, endpoint, digest=b"", protocol="translate"):
    setup = replace(SETUP, endpoint=endpoint, protocol=protocol)
    return authorizer.authorize_setup(setup, encode_message(setup), digest).endpoint


def sign_endpoint(authorizer, endpoint, key=KEY):
    encoded_setup = encode_message(replace(SETUP, endpoint=endpoint))
    return compute_digest(key, authorizer.challenge.nonce, encoded_setup)


def test_a_run_without_secrets_needs_no_authorization():
    endpoint = Endpoint("translate.test", 443, Tls(ca="ca.pem"))
    assert authorize_endpoint(SetupAuthorizer(None, None), endpoint) == endpoint


@pytest.mark.parametrize(
    ("endpoint", "protocol"),
    [
        (replace(ENDPOINT, tls=None), "translate"),
        (replace(ENDPOINT, secret_metadata=()), "translate"),
        (Endpoint("translate.test", 443), "mllp"),
    ],
    ids=["header", "client-key", "password"],
)
def test_each_kind_of_secret_needs_authorization(endpoint, protocol):
    with pytest.raises(SetupError, match=r"secrets to translate\.test:443"):
        authorize_endpoint(SetupAuthorizer(None, None), endpoint, protocol=protocol)


def test_a_proof_is_valid_for_one_key_one_worker_and_one_setup():
    authorizer = SetupAuthorizer(KEY, None)
    digest = sign_endpoint(authorizer, ENDPOINT)
    assert authorize_endpoint(authorizer, ENDPOINT, digest) == ENDPOINT
    for arguments in (
        (SetupAuthorizer(KEY, None), ENDPOINT, digest),
        (authorizer, replace(ENDPOINT, host="other.test"), digest),
        (authorizer, ENDPOINT, sign_endpoint(authorizer, ENDPOINT, "another-key-for-these-tests")),
        (authorizer, ENDPOINT, b""),
    ):
        with pytest.raises(SetupError, match="did not prove"):
            authorize_endpoint(*arguments)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"host": "other.test"}, "host"),
        ({"port": 444}, "port"),
        ({"tls": None}, "tls"),
        ({"tls": replace(MUTUAL_TLS, server_name="other.test")}, "tls"),
        ({"secret_metadata": (("x-other", "HOME"),)}, "metadata"),
    ],
)
def test_a_worker_with_a_target_refuses_any_other(changes, field):
    with pytest.raises(SetupError, match=f"differ in: {field}\\."):
        authorize_endpoint(SetupAuthorizer(None, ENDPOINT), replace(ENDPOINT, **changes))


def test_a_worker_with_a_target_reads_only_its_own_files_and_variables():
    master_endpoint = replace(
        ENDPOINT,
        tls=Tls(ca="other-ca.pem", certificate="other.pem", key="other.key"),
        secret_metadata=(("authorization", "AWS_SECRET_ACCESS_KEY"),),
    )
    assert authorize_endpoint(SetupAuthorizer(None, ENDPOINT), master_endpoint) == ENDPOINT


def test_a_token_is_sent_only_encrypted():
    token = "a-token-that-the-server-issued"
    first, second = (EncryptedSecret.encrypt(KEY, token) for _ in range(2))
    assert token.encode() not in encode_message(first)
    assert first.ciphertext != second.ciphertext
    assert first.decrypt(KEY) == token
    assert first.decrypt("another-key-for-these-tests") is None


def test_a_worker_without_a_key_refuses_a_login_that_a_server_log_could_expose():
    setup = replace(SETUP, endpoint=ENDPOINT, has_server_log=True)
    authorizer = SetupAuthorizer(None, ENDPOINT)
    assert authorizer.authorize_setup(setup, b"", b"") == setup
    with pytest.raises(SetupError, match="HIBIKI_WORKER_KEY"):
        authorizer.authorize_setup(replace(setup, protocol="mllp"), b"", b"")
