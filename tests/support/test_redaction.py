"""No secret reaches a file or the terminal, and no server text becomes a CI command."""

import base64
import html
import json
import shlex
import socket
import sys
from urllib.parse import quote, quote_plus
from xml.etree import ElementTree

import grpc
import pytest
from google.protobuf import text_format
from google.protobuf.wrappers_pb2 import BytesValue, StringValue

from harness.audio import text_metrics
from harness.support.redaction import SecretRedactor, escape_control_characters
from tests.support.cli import run_harness
from tests.support.vendor import respond_with_placeholder, run_vendor_server

SECRET = "Qz7/Kw9+\"Jx4\" 'Vb2'\\Hm8&<Ty6>=Rn3"
FRAGMENTS = ("Qz7", "Kw9", "Jx4", "Vb2", "Hm8", "Ty6", "Rn3")
ENCODERS = {
    "literal": str,
    "percent": lambda value: quote(value, safe=""),
    "partly percent": lambda value: quote(value, safe="/'"),
    "double percent": lambda value: quote(quote(value)),
    "form": quote_plus,
    "json": json.dumps,
    "nested json": lambda value: json.dumps(json.dumps(value)),
    "html-safe json": lambda value: json.dumps(value).replace("<", r"\u003c").replace("/", r"\/"),
    "repr": repr,
    "bytes repr": lambda value: repr(value.encode()),
    "protobuf string": lambda value: text_format.MessageToString(StringValue(value=value)),
    "protobuf bytes": lambda value: text_format.MessageToString(BytesValue(value=value.encode())),
    "html": html.escape,
    "hex": lambda value: value.encode().hex(),
    "base64": lambda value: base64.b64encode(value.encode()).decode(),
}


def write_target(directory, address, metadata):
    (path := directory / "target.toml").write_text(f'address = "{address}"\n[metadata]\n{metadata}')
    return path


def read_all_output(run):
    return run.text + "".join(path.read_text() for path in run.out.rglob("*") if path.is_file())


def check_with_secret(handler, secret, directory, *arguments):
    with run_vendor_server(handler) as address:
        target = write_target(directory, address, 'x-api-key = { env = "KEY" }')
        options = ("--skip=speech", *arguments)
        return run_harness("check", target, *options, out=directory / "out", env={"KEY": secret})


@pytest.mark.parametrize("secret", [SECRET, "Qz7é😀Kw9-Rn3", 'Qz7/"K'])
@pytest.mark.parametrize("encoding", ENCODERS)
def test_an_encoded_secret_is_redacted(encoding, secret):
    encoded = ENCODERS[encoding](secret)
    redacted = SecretRedactor([secret]).redact_text(f"before {encoded} after")
    assert redacted.startswith("before ")
    assert redacted.endswith(" after")
    assert "***" in redacted
    assert not any(fragment in redacted for fragment in FRAGMENTS)


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_password_inside_basic_credentials_is_redacted(user):
    credentials = base64.b64encode(f"{user}:{SECRET}".encode()).decode()
    assert len(SecretRedactor([SECRET]).redact_text(credentials)) < 16


def test_secret_that_contains_another_is_fully_redacted():
    redactor = SecretRedactor(["password1", "password1-of-the-admin"])
    assert redactor.redact_text("got password1-of-the-admin") == "got ***"
    assert redactor.redact_message(b"password1-of-the-admin") == b"*" * 22


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[2J\u202e\nb") == "a\\x1b[2J\\u202e\nb"


def test_a_redacted_message_still_parses():
    value = quote(SECRET).ljust(ord("\\"), ".")
    message = SecretRedactor([SECRET]).redact_message(StringValue(value=value).SerializeToString())
    assert set(StringValue.FromString(message).value) == {"*", "."}


def test_a_quotation_is_redacted_before_it_is_truncated():
    SecretRedactor(["Zp5-Wd1-Lc0"])
    assert "Zp5" not in text_metrics.format_quoted("x" * 112 + " Zp5-Wd1-Lc0 and more")


def test_an_escaped_secret_in_a_status_reaches_no_output(tmp_path):
    async def reject(requests, context):
        details = " ".join(encode(SECRET) for encode in ENCODERS.values())
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"rejected {details}")
        yield

    run = check_with_secret(reject, SECRET, tmp_path)
    assert (run.code, "rejected ***" in run.stdout) == (3, True)
    assert [fragment for fragment in FRAGMENTS if fragment in read_all_output(run)] == []


def make_echoing_handler(secret):
    async def handle_call(requests, context):
        await context.send_initial_metadata([("x-hibiki-engine", f"for {secret}")])
        async for reply in respond_with_placeholder(requests, context):
            reply["sentence"]["translated_text"] = f"key {secret}"
            yield reply

    return handle_call


@pytest.mark.parametrize("secret", ["Qz7k", "Qz7k-long-enough"])
def test_a_secret_in_a_reply_or_header_reaches_no_output(secret, tmp_path):
    run = check_with_secret(
        make_echoing_handler(secret), secret, tmp_path, "--only=config-then-end"
    )
    output = read_all_output(run)
    assert (run.code, "key ***" in output, "Qz7k" in output) == (0, True, False)


@pytest.mark.parametrize("secret", ["pass", "1", "translate"])
def test_a_secret_that_equals_a_verdict_or_a_key_corrupts_nothing(secret, tmp_path):
    run = check_with_secret(
        make_echoing_handler(secret), secret, tmp_path, "--only=config-then-end"
    )
    assert (run.code, run.result["verdict"], run.result["protocol"]) == (0, "pass", "translate")
    assert run.stdout.splitlines()[-1].startswith("pass, ")
    assert run.result["target"]["engine"] == "for ***"
    assert ElementTree.parse(run.out / "junit.xml").getroot()[0].get("failures") == "0"
    assert run_harness("replay", run.out).code == 0


def test_a_spawn_command_sets_variables_and_its_credentials_reach_no_output(tmp_path):
    script = "import os, sys; print('got', os.environ['KEY'], *sys.argv[1:])"
    command = shlex.join([sys.executable, "-c", script, "--token=Kw9", "--password", "Jx4"])
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        run = run_harness("check", address, "--spawn", f"KEY=Qz7 {command}", out=tmp_path)
    assert [fragment for fragment in FRAGMENTS if fragment in read_all_output(run)] == []
    assert (tmp_path / "server.log").read_text() == "got *** --token=*** --password ***\n"


@pytest.mark.parametrize("is_in_file", [False, True])
def test_the_query_of_an_address_is_not_printed(is_in_file, tmp_path):
    address = "127.0.0.1:1/?token=Qz7"
    run = run_harness("check", write_target(tmp_path, address, "") if is_in_file else address)
    assert (run.code, "Qz7" in run.text) == (2, False)


def test_a_literal_credential_reaches_workers_but_not_the_setup_file(tmp_path):
    received = []

    async def record_header(requests, context):
        received.append(dict(context.invocation_metadata()).get("authorization"))
        async for reply in respond_with_placeholder(requests, context):
            yield reply

    with run_vendor_server(record_header) as address:
        target = write_target(tmp_path, address, 'authorization = "Bearer Qz7"\nx-tenant = "blue"')
        arguments = ("load", target, "--skip=speech", "--streams=2", "--duration=3s")
        prepared = run_harness(*arguments, "--prepare", tmp_path / "setup.json")
        setup = (tmp_path / "setup.json").read_text()
        assert ("Qz7" in setup, "blue" in setup) == (False, True)
        assert "Set HIBIKI_METADATA_AUTHORIZATION" in prepared.stdout
        run = run_harness(*arguments, out=tmp_path / "out")
    assert run.result["streams"]["started"] >= 2, run.text
    assert set(received) == {"Bearer Qz7"}


def test_a_status_message_cannot_run_a_ci_command(tmp_path):
    async def reject(requests, context):
        await context.abort(grpc.StatusCode.INTERNAL, "no\n::error::x\n  ::add-mask::y ##[error]z")
        yield

    with run_vendor_server(reject) as address:
        run = run_harness("check", address, out=tmp_path)
    lines = (run.text + (tmp_path / "summary.md").read_text()).splitlines()
    assert "error::x" in run.text
    assert [line for line in lines if line.lstrip().startswith("::") or "##[" in line] == []
