import base64

import msgspec
import pytest

from harness.core.transport import build_request_metadata
from harness.protocol.base import ProtocolConfig
from harness.protocol.registry import load_protocol
from harness.support.addresses import Endpoint, Tls
from harness.support.errors import UsageError
from harness.support.redaction import enter_redaction_scope, redact
from harness.targets.config import find_target
from tests.support.cli import run_harness


@pytest.mark.parametrize(
    ("address", "endpoint"),
    [
        ("localhost:7", Endpoint("localhost", 7)),
        (" localhost ", Endpoint("localhost", 50053)),
        ("grpc://127.0.0.1:7/", Endpoint("127.0.0.1", 7)),
        ("dns:///localhost:7", Endpoint("localhost", 7)),
        ("[::1]:50053", Endpoint("::1", 50053)),
        ("[::1]", Endpoint("::1", 50053)),
        ("grpcs://localhost:7", Endpoint("localhost", 7, Tls())),
        ("https://localhost", Endpoint("localhost", 443, Tls())),
    ],
)
def test_address_forms(address, endpoint):
    assert find_target(address).endpoint == endpoint


@pytest.mark.parametrize(
    "address", ["::1:50053", "50053", ":50053", "a:b", "a:0", "a:70000", "ftp://a", "a/b", "a b"]
)
def test_invalid_address_is_rejected(address):
    with pytest.raises(UsageError, match="host:port"):
        find_target(address)


def test_credentials_in_an_address_are_rejected_and_not_echoed():
    with pytest.raises(UsageError) as raised:
        find_target("grpc://me:hunter2@localhost")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "address",
    [
        "localhost:7?token=hunter2",
        "grpcs://localhost/?token=hunter2",
        "localhost:7#hunter2",
        "https://localhost:7/hunter2/stream",
        "localhost:7 -H authorization:hunter2",
        "localhost:7?token=hunter2&file=a.toml",
        "unix:/run/a.sock?token=hunter2",
    ],
)
def test_an_invalid_address_is_reported_without_its_path_or_query(address):
    with pytest.raises(UsageError, match="is not an address") as raised:
        find_target(address)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("address", "socket_path"),
    [
        ("unix:/run/a.sock", "/run/a.sock"),
        ("unix:///run/a.sock", "/run/a.sock"),
        ("unix:a@1.sock", "/a@1.sock"),
        ("unix-abstract:name", "\0name"),
    ],
)
def test_unix_addresses(address, socket_path, monkeypatch):
    monkeypatch.chdir("/")
    endpoint = find_target(address).endpoint
    assert (endpoint.socket_path, endpoint.request_authority) == (socket_path, "localhost")


def test_a_relative_socket_path_is_relative_to_the_target_file(tmp_path):
    assert read_target(tmp_path, 'address = "unix:s"').endpoint.socket_path == str(tmp_path / "s")


def test_an_endpoint_without_the_optional_keys_decodes():
    text = '{"host":"a","port":7,"tls":null,"secret_metadata":[],"metadata":[["b","c"]]}'
    assert msgspec.json.decode(text, type=Endpoint) == Endpoint("a", 7, metadata=(("b", "c"),))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("+/8=", b"\xfb\xff"),
        ("+/8", b"\xfb\xff"),
        ("-_8", b"\xfb\xff"),
        ("not base64 é", "not base64 é".encode()),
    ],
)
def test_binary_metadata_is_decoded_from_base64(value, expected):
    endpoint = Endpoint("localhost", 7, metadata=(("x-bin", value),))
    assert build_request_metadata(endpoint) == [("x-bin", expected)]


def test_a_binary_secret_is_redacted_in_its_decoded_form(monkeypatch):
    monkeypatch.setenv("TEST_KEY", base64.b64encode(b"s3cr3t-t0ken-value").decode())
    with enter_redaction_scope():
        build_request_metadata(Endpoint("localhost", 7, secret_metadata=(("x-bin", "TEST_KEY"),)))
        assert redact("rejected s3cr3t-t0ken-value") == "rejected ***"


def test_the_environment_names_the_target_only_when_none_is_given(monkeypatch):
    monkeypatch.setenv("HIBIKI_TRANSLATE_GRPC", "localhost:9")
    assert find_target(None).endpoint.port == 9
    assert find_target("localhost:8").endpoint.port == 8
    with pytest.raises(UsageError, match="Name a target"):
        find_target("")


@pytest.mark.parametrize("env", [{}, {"HIBIKI_TRANSLATE_GRPC": ""}])
def test_no_target_is_a_usage_error(env, tmp_path):
    run = run_harness("check", env=env, cwd=tmp_path)
    assert (run.code, run.stdout) == (2, "")
    assert "Name a target" in run.stderr
    assert not list(tmp_path.iterdir())


def read_target(tmp_path, text):
    path = tmp_path / "target.toml"
    path.write_bytes(text.encode())
    return find_target(str(path))


ADDRESS = 'address = "localhost:7"\n'


def test_a_target_file_saved_on_windows(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-value")
    (tmp_path / "vendor é.proto").touch()
    text = (
        f'\ufeff{ADDRESS}proto = "vendor é.proto"\ntls = true\n[bounds]\nclose_s = 30\n'
        '[metadata]\nAuthorization = {env = "TOKEN"}\n[translate]\npairs = ["en:no"]\n'
    )
    target = read_target(tmp_path, text.replace("\n", "\r\n"))
    assert target.endpoint == Endpoint("localhost", 7, Tls(), (("authorization", "TOKEN"),))
    assert target.proto == str(tmp_path / "vendor é.proto")
    assert target.bounds.close_s == 30
    assert target.options == {"translate": {"pairs": ("en:no",)}}
    assert "secret-value" not in repr(target)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('adress = "a"', "adress: unknown key 'adress'. Did you mean 'address'?"),
        ("", "add the key 'address'"),
        ('address = "a:b"', "address: 'a:b' is not an address"),
        ("address = a", "line 1"),
        (ADDRESS + "[bounds]\nclose = 3", "bounds.close: unknown key 'close'. Did you mean"),
        (ADDRESS + "[translate]\npair = 3", "translate.pair: unknown key 'pair'. Did you mean"),
        (ADDRESS + '[translate]\npairs = ["en-ja"]', "translate.pairs[0]: write a pair such as"),
        (ADDRESS + '[tls]\nca = "gone.pem"', "tls.ca: no such file"),
        (ADDRESS + '[tls]\nserver = "a"', "tls.server: unknown key 'server'. Did you mean"),
        (ADDRESS + '[tls]\nkey = "target.toml"', "both 'certificate' and 'key'"),
        (ADDRESS + 'authority = "a/b"', "authority: write a host or host:port"),
        (ADDRESS + 'authority = "a"\n[tls]\nserver_name = "b"', "Remove 'tls.server_name'"),
        (ADDRESS + '[metadata]\n":authority" = "a"', "the top-level key 'authority'"),
        (f'address = "unix:/{"a" * 107}"', "108 bytes (limit: 107)"),
        (ADDRESS + '[metadata]\n"a b" = "c"', "metadata.a b: a header's name"),
    ],
)
def test_validation_error_names_the_file_the_key_and_the_remedy(text, message, tmp_path):
    with pytest.raises(UsageError) as raised:
        read_target(tmp_path, text)
    assert str(raised.value).startswith(str(tmp_path / "target.toml"))
    assert message in str(raised.value)


def test_a_missing_secret_is_named(tmp_path):
    with pytest.raises(UsageError, match="NOT_SET_ANYWHERE"):
        read_target(tmp_path, ADDRESS + '[metadata]\na = {env = "NOT_SET_ANYWHERE"}')


def test_a_quoted_number_is_a_number(tmp_path):
    path = tmp_path / "target.toml"
    path.write_text('address = "localhost:7"\n[translate]\nmax_streams = "32"\n')
    assert find_target(str(path)).options == {"translate": {"max_streams": 32}}


def test_a_key_pasted_instead_of_its_path_is_not_echoed(tmp_path):
    with pytest.raises(UsageError, match="no such file") as raised:
        read_target(tmp_path, f'{ADDRESS}[tls]\nca = "{"MIIEvQ" * 100}"\n')
    assert "MIIEvQ" not in str(raised.value)


@pytest.mark.parametrize(
    ("protocol", "table", "pairs", "language"),
    [
        ("translate", {}, [], "en"),
        ("translate", {"pairs": ["de-AT:en"]}, [], "de"),
        ("translate", {"pairs": ["de:en"]}, ["fr:en"], "fr"),
        ("mllp", {"language": "es"}, [], "es"),
        ("mllp", {"language": "es"}, ["en-US:ja"], "en"),
    ],
)
def test_source_language(protocol, table, pairs, language):
    config = ProtocolConfig(server_kind="running", table=table, pairs=pairs)
    assert load_protocol(protocol).get_source_language(config) == language
