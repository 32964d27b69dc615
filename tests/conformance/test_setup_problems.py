"""A target that cannot be evaluated gets one clear message and exit 3, never a rule's failure."""

import asyncio
import contextlib
import socket
import threading
import xml.etree.ElementTree as ElementTree

import grpc
import pytest
import trustme

from tests.support.cli import run_harness
from tests.support.vendor import PROTO, respond_with_placeholder, run_vendor_server

QUICK = ("--only=config-then-end", "--skip=speech")


def assert_no_verdict(run, *phrases):
    assert run.code == 3, run.text
    assert run.result["verdict"] == "none"
    assert not run.with_outcome("pass", "fail", "warn")
    [problem] = run.result["problems"]
    for phrase in phrases:
        assert phrase in problem
    assert problem in run.stdout
    assert not run.stderr
    assert ElementTree.parse(run.out / "junit.xml").find("testsuite").get("errors") == "1"


@contextlib.contextmanager
def run_raw_server(preface):
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as connections:

        def serve():
            with contextlib.suppress(OSError):
                while True:
                    connections.enter_context(listener.accept()[0]).sendall(preface)

        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def test_nothing_listening(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = run_harness("check", f"127.0.0.1:{unused.getsockname()[1]}", out=tmp_path)
    assert_no_verdict(run, "connection refused")


@pytest.mark.parametrize(
    ("preface", "phrase"),
    [
        (b"", "sent no HTTP/2 settings"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "HTTP/1"),
        (bytes(range(200, 256)), "is not HTTP/2"),
    ],
)
def test_a_port_that_is_not_grpc(preface, phrase, tmp_path):
    options = () if preface else ("--timeout-scale=0.4",)  # only this case reaches the timeout
    with run_raw_server(preface) as address:
        assert_no_verdict(run_harness("check", address, *options, out=tmp_path), phrase)


def test_no_schema_is_never_guessed(tmp_path):
    with run_vendor_server(respond_with_placeholder, reflect=None) as address:
        assert_no_verdict(run_harness("check", address, out=tmp_path), "--proto FILE")


def test_the_bundled_proto_against_another_package(tmp_path):
    with run_vendor_server(respond_with_placeholder, reflect=None) as address:
        run = run_harness("check", address, "--proto=bundled", out=tmp_path)
    assert_no_verdict(run, "UNIMPLEMENTED", "/hibiki.translate.TranslationService/TranslateStream")


def test_the_bundled_proto_against_a_server_that_reflects_another(tmp_path):
    with run_vendor_server(respond_with_placeholder) as address:
        run = run_harness("check", address, "--proto=bundled", out=tmp_path)
    assert_no_verdict(run, "not built on the bundled proto")


def test_a_wire_type_conflict(tmp_path):
    wrong = tmp_path / "wrong.proto"
    wrong.write_text(
        PROTO.read_text().replace("Winner translation_status", "string translation_status")
    )
    with run_vendor_server(respond_with_placeholder, reflect=None) as address:
        run = run_harness("check", address, "--proto", wrong, out=tmp_path)
    assert_no_verdict(run, "translation_status", "wire type")


def test_an_unserved_pair(reference_address, tmp_path):
    run = run_harness("check", reference_address, "--pair=en:zz", out=tmp_path)
    assert_no_verdict(run, "INVALID_ARGUMENT", "--pair")


def test_a_server_that_hangs(tmp_path):
    async def hang(requests, context):
        await asyncio.Event().wait()
        yield

    with run_vendor_server(hang) as address:
        target = tmp_path / "target.toml"
        target.write_text(f'address = "{address}"\n[bounds]\nsentence_s = 2\nclose_s = 3\n')
        run = run_harness("check", target, "--proto", PROTO, out=tmp_path)
    assert_no_verdict(run, "no status within", "--timeout-scale")


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [
        ({"partial": {"text": "again"}}, "flood"),
        ({"partial": {"text": "x" * 5_000_000}}, "larger than max (5000"),
        (b"\xff\xff\xff\xff", "do not parse"),
    ],
    ids=["endless", "huge", "garbage"],
)
def test_invalid_responses(reply, phrase, tmp_path):
    async def respond_forever(requests, context):
        while True:
            yield reply

    with run_vendor_server(respond_forever) as address:
        assert_no_verdict(run_harness("check", address, out=tmp_path), phrase)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    trustme.CA().cert_pem.write_to_path(directory / "other-ca.pem")
    client = authority.issue_cert("client.test")
    client.cert_chain_pems[0].write_to_path(directory / "client.pem")
    client.private_key_pem.write_to_path(directory / "client.key")
    server = authority.issue_cert("translate.test")
    pair = (server.private_key_pem.bytes(), server.cert_chain_pems[0].bytes())
    return directory, grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)


IDENTITY = 'certificate = "client.pem"\nkey = "client.key"\n'
TRUST = '[tls]\nca = "ca.pem"\nserver_name = "translate.test"\n'


def check_over_tls(
    certificates, out, table, handler=respond_with_placeholder, arguments=QUICK, env=None
):
    directory, credentials = certificates
    with run_vendor_server(handler, credentials=credentials) as address:
        target = directory / f"{out.name}.toml"
        target.write_text(f'address = "{address}"\n{table}')
        return run_harness("check", target, *arguments, out=out, env=env)


@pytest.mark.parametrize(
    ("table", "phrase"),
    [
        ("", "TLS"),
        (TRUST, "certificate"),
        (TRUST.replace("ca.pem", "other-ca.pem") + IDENTITY, "not trusted"),
        (TRUST.replace("translate.test", "other.test") + IDENTITY, "other.test"),
    ],
    ids=["plaintext", "no-client-certificate", "wrong-authority", "wrong-name"],
)
def test_tls_failures(certificates, table, phrase, tmp_path):
    assert_no_verdict(check_over_tls(certificates, tmp_path, table), phrase)


SECRET = "Bearer s3cr3t-t0ken-value"
METADATA = '[metadata]\nX-Tenant = "blue"\nauthorization = { env = "TEST_TOKEN" }\n'


def assert_secret_is_redacted(run):
    assert "s3cr3t" not in run.text
    files = [path for path in run.out.rglob("*") if path.is_file()]
    assert len(files) > 3
    assert not [path for path in files if b"s3cr3t" in path.read_bytes()]


def test_mtls_and_metadata_reach_the_server_and_an_echoed_secret_is_masked(certificates, tmp_path):
    async def require_metadata(requests, context):
        headers = dict(context.invocation_metadata())
        if (headers.get("authorization"), headers.get("x-tenant")) != (SECRET, "blue"):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")
        async for reply in respond_with_placeholder(requests, context):
            reply["sentence"]["translated_text"] = f"for {SECRET.split()[1]}"
            yield reply

    arguments = ("--only=dropped-connection", "--skip=speech")
    table = TRUST + IDENTITY + METADATA
    run = check_over_tls(
        certificates, tmp_path, table, require_metadata, arguments, {"TEST_TOKEN": SECRET}
    )
    assert run.code == 0, run.text
    assert run.result["target"]["tls"]
    assert_secret_is_redacted(run)


def test_a_secret_in_a_refusal_is_masked(certificates, tmp_path):
    async def echo_token(requests, context):
        token = dict(context.invocation_metadata())["authorization"]
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"bad token {token}")
        yield

    table = TRUST + IDENTITY + METADATA
    run = check_over_tls(certificates, tmp_path, table, echo_token, env={"TEST_TOKEN": SECRET})
    assert_no_verdict(run, "bad token ***", "[metadata]")
    assert_secret_is_redacted(run)
