"""Complete runs against common server configurations."""

import datetime
import tempfile
from pathlib import Path

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2

from hibiki_assets.protos import compile_proto
from tests.support.cli import run_harness
from tests.support.vendor import PROTO, SERVICE, respond_with_placeholder, run_vendor_server
from tests.support.vendor_reflection import convert_to_grpc_js, create_reflection_methods

QUICK = ("--only=config-then-end", "--skip=speech")


def write_target_file(directory, address, settings):
    path = directory / "target.toml"
    path.write_text(f'address = "{address}"\n{settings}')
    return path


def test_grpc_js_reflection_binds_and_agrees_with_the_proto(tmp_path):
    methods = create_reflection_methods(convert_to_grpc_js(compile_proto(PROTO)), SERVICE)
    with run_vendor_server(respond_with_placeholder, extra_methods=methods) as address:
        reflected = run_harness("check", address, *QUICK, out=tmp_path / "reflected")
        given = run_harness(
            "check", address, "--proto", PROTO, "--only=schema", out=tmp_path / "given"
        )
    assert reflected.code == 0, reflected.text
    assert (given.code, given.rules["schema.sources-agree"]) == (0, "pass"), given.text


def test_absent_fields_in_a_target_file(tmp_path):
    proto = tmp_path / "vendor.proto"
    proto.write_text(PROTO.read_text().replace("string emotion_instruction = 6;", ""))
    settings = '[translate]\nabsent_fields = ["TranslatedSentence.emotion_instruction"]'
    with run_vendor_server(respond_with_placeholder, proto=proto) as address:
        target = write_target_file(tmp_path, address, settings)
        run = run_harness("check", target, "--only=schema", out=tmp_path / "out")
    assert (run.code, run.rules["schema.fixed-fields"]) == (0, "pass"), run.text
    assert run_harness("replay", run.out, out=tmp_path / "replay").code == 0


@pytest.mark.parametrize("scheme", ["unix", "unix-abstract"])
def test_a_unix_socket(scheme, tmp_path):
    # pytest's own temporary paths can exceed the length limit of a socket path.
    with tempfile.TemporaryDirectory() as directory:
        socket_address = f"{scheme}:{Path(directory, 'server.sock')}"
        with run_vendor_server(respond_with_placeholder, socket_address=socket_address) as address:
            run = run_harness(
                "check", address, "--only=dropped-connection", "--skip=speech", out=tmp_path
            )
    assert run.code == 0, run.text
    assert run.result["target"]["address"] == address


def create_certificate(subject, key, issuer, issuer_key, extension):
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={issuer}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=1),
    )
    certificate = builder.add_extension(extension, critical=True).sign(issuer_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)


def serialize_key(key, encryption):
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    )


@pytest.fixture
def server_credentials(tmp_path):
    """Writes a CA with no keyUsage extension, as `openssl req -x509` does."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca = create_certificate("ca", ca_key, "ca", ca_key, x509.BasicConstraints(True, None))
    names = x509.SubjectAlternativeName([x509.DNSName("translate.test")])
    certificate = create_certificate("translate.test", key, "ca", ca_key, names)
    (tmp_path / "ca.pem").write_bytes(ca)
    (tmp_path / "client.pem").write_bytes(certificate)
    (tmp_path / "client.key").write_bytes(
        serialize_key(key, serialization.BestAvailableEncryption(b"passphrase"))
    )
    return grpc.ssl_server_credentials(
        [(serialize_key(key, serialization.NoEncryption()), certificate)]
    )


TLS_SETTINGS = 'authority = "translate.test:443"\n[tls]\nca = "ca.pem"\n'


def test_a_ca_without_key_usage_and_an_authority(server_credentials, tmp_path):
    with run_vendor_server(respond_with_placeholder, credentials=server_credentials) as address:
        target = write_target_file(tmp_path, address, TLS_SETTINGS)
        run = run_harness("check", target, *QUICK, out=tmp_path / "out")
    assert run.code == 0, run.text


def test_an_encrypted_key_is_reported_without_waiting(server_credentials, tmp_path):
    settings = TLS_SETTINGS + 'certificate = "client.pem"\nkey = "client.key"\n'
    with run_vendor_server(respond_with_placeholder, credentials=server_credentials) as address:
        target = write_target_file(tmp_path, address, settings)
        run = run_harness("check", target, "--wait=10m", out=tmp_path / "out", timeout=60)
    assert run.code == 3
    assert "client.key is encrypted" in run.result["problems"][0]


class StartingServer:
    """Reports NOT_SERVING for `service_name` until its third health check."""

    def __init__(self, service_name):
        self.service_name = service_name
        self.check_count = 0
        self.early_call_count = 0
        handler = grpc.unary_unary_rpc_method_handler(
            self.check_health,
            health_pb2.HealthCheckRequest.FromString,
            health_pb2.HealthCheckResponse.SerializeToString,
        )
        self.methods = {("grpc.health.v1.Health", "Check"): handler}

    async def check_health(self, request, context):
        if request.service != self.service_name:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        self.check_count += 1
        return health_pb2.HealthCheckResponse(
            status="SERVING" if self.check_count >= 3 else "NOT_SERVING"
        )

    async def translate(self, requests, context):
        self.early_call_count += self.check_count < 3
        async for response in respond_with_placeholder(requests, context):
            yield response


@pytest.mark.parametrize("service_name", ["", SERVICE])
def test_wait_lasts_until_the_server_is_serving(service_name, tmp_path):
    server = StartingServer(service_name)
    with run_vendor_server(server.translate, extra_methods=server.methods) as address:
        run = run_harness("check", address, "--wait=1m", *QUICK, out=tmp_path)
    assert (run.code, server.early_call_count) == (0, 0), run.text


def test_not_serving_without_wait_gives_no_verdict(tmp_path):
    server = StartingServer("")
    with run_vendor_server(server.translate, extra_methods=server.methods) as address:
        run = run_harness("check", address, *QUICK, out=tmp_path)
    assert (run.code, server.early_call_count) == (3, 0)
    assert "NOT_SERVING" in run.result["problems"][0]


def test_a_secret_in_the_engine_header_is_redacted_before_truncation(tmp_path):
    secret = "s3cr3t-" + "x" * 100

    async def echo_secret(requests, context):
        await context.send_initial_metadata([("x-hibiki-engine", f"whisper {secret}")])
        async for response in respond_with_placeholder(requests, context):
            yield response

    with run_vendor_server(echo_secret) as address:
        target = write_target_file(tmp_path, address, '[metadata]\nx-key = { env = "TEST_KEY" }')
        run = run_harness("check", target, *QUICK, out=tmp_path / "out", env={"TEST_KEY": secret})
    assert run.result["target"]["engine"] == "whisper ***"
    assert "s3cr3t" not in run.text
