"""HOST:PORT parsing. tests/targets/test_config.py covers target addresses."""

import pytest

from harness.support.addresses import (
    LOOPBACK,
    format_address,
    is_loopback_host,
    parse_host_and_port,
    parse_listen_address,
)


@pytest.mark.parametrize(
    ("text", "expected"), [("node-1.test:0", ("node-1.test", 0)), ("[::1]:65535", ("::1", 65535))]
)
def test_host_and_port_round_trip(text, expected):
    assert parse_host_and_port(text) == parse_listen_address(text) == expected
    assert format_address(*expected) == text


@pytest.mark.parametrize("text", ["8054", ":8054", "localhost:8054"])
def test_listen_address_defaults_to_loopback(text):
    assert parse_listen_address(text) == (LOOPBACK, 8054)


@pytest.mark.parametrize(
    "text",
    ["8054", "node-1.test", "127.0.0.1:65536", "user:hunter2@node-1.test:1", "a:1?key=hunter2"],
)
def test_invalid_host_and_port_is_rejected_without_credentials(text):
    with pytest.raises(ValueError, match="is not HOST:PORT with a port of 0 to 65535") as raised:
        parse_host_and_port(text)
    assert "hunter2" not in str(raised.value)


def test_loopback_hosts():
    assert all(map(is_loopback_host, ("localhost", "127.0.0.2", "::1")))
    assert not any(map(is_loopback_host, ("translate.test", "192.0.2.1")))
