"""The translator mock over cleartext HTTP/2, on the port that also serves HTTP/1.1."""

import json
import socket
from urllib.parse import urlsplit

import h2.connection
import h2.events
import httpx2
import pytest

from tests.support.hedge import run_hedge_test
from tests.support.waiting import wait_until

PATH = "/model/us.claude-sonnet%3A0/converse"


def build_chat(text="The baby is sleeping.", system="Translate into German."):
    return {
        "system": [{"text": system}],
        "messages": [{"role": "user", "content": [{"text": text}]}],
    }


@pytest.fixture
def client(mock_url):
    with httpx2.Client(base_url=mock_url, http1=False, http2=True, trust_env=False) as client:
        yield client


class RawConnection:
    def __init__(self, url):
        address = urlsplit(url)
        self.socket = socket.create_connection((address.hostname, address.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.state = h2.connection.H2Connection()
        self.state.initiate_connection()
        self.socket.sendall(self.state.data_to_send(2))  # a preface may arrive in pieces

    def send_request(self, stream_id):
        headers = {":method": "POST", ":scheme": "http", ":authority": "mock", ":path": PATH}
        self.state.send_headers(stream_id, list(headers.items()))
        self.state.send_data(stream_id, json.dumps(build_chat()).encode(), end_stream=True)
        self.flush()

    def flush(self):
        self.socket.sendall(self.state.data_to_send())

    def read_body(self):
        body = b""
        while data := self.socket.recv(65536):
            for event in self.state.receive_data(data):
                if isinstance(event, h2.events.StreamEnded):
                    return body
                body += event.data if isinstance(event, h2.events.DataReceived) else b""
        raise ConnectionError


def test_answer_is_the_same_over_both_versions(client, mock_url):
    for path in (PATH, f"{PATH}-stream"):
        response = client.post(path, json=build_chat())
        assert (response.http_version, response.status_code) == ("HTTP/2", 200)
        assert b"Das Baby" in response.content
        expected = httpx2.post(mock_url + path, json=build_chat(), trust_env=False)
        assert (expected.http_version, expected.content) == ("HTTP/1.1", response.content)


def test_bodies_larger_than_a_frame_or_the_window_are_transferred(client):
    text = "語" * 30_000
    response = client.post(PATH, json=build_chat(text, "Join the fragments."))
    assert response.json()["output"]["message"]["content"] == [{"text": text}]


def test_invalid_requests_are_rejected(client):
    assert client.post(PATH, content=b" " * (2 << 20)).status_code == 413
    assert client.post(PATH, content=b"{").status_code == 400
    assert client.post("/other").status_code == 404
    assert client.post(PATH, json=build_chat(), headers={"origin": "null"}).status_code == 403


def test_drop_resets_the_stream_and_throttling_has_its_error_type(client, mock_url):
    with run_hedge_test(mock_url, "drop") as get_calls:
        with pytest.raises(httpx2.RemoteProtocolError, match="StreamReset"):
            client.post(PATH, json=build_chat())
        assert get_calls() == [("primary", "cut")]
    with run_hedge_test(mock_url, "throttle"):
        response = client.post(PATH, json=build_chat())
    assert response.headers["x-amzn-errortype"] == "ThrottlingException"


def test_reset_stream_and_closed_connection_are_recorded(mock_url):
    connection = RawConnection(mock_url)
    with run_hedge_test(mock_url, "hang", after_s=60) as get_calls, connection.socket:
        connection.send_request(1)
        connection.send_request(3)
        wait_until(lambda: len(get_calls()) == 2)
        connection.state.reset_stream(3)
        connection.flush()
        wait_until(lambda: get_calls() == [("primary", "open"), ("primary", "abandoned")])
        connection.socket.close()
        wait_until(lambda: get_calls() == [("primary", "abandoned")] * 2)


def test_open_request_is_answered_after_the_clients_goaway(mock_url):
    connection = RawConnection(mock_url)
    with run_hedge_test(mock_url, "answer", after_s=0.2), connection.socket:
        connection.send_request(1)
        connection.socket.sendall(bytes.fromhex("000008 07 00 00000000") + bytes(8))  # GOAWAY
        assert b"T1 Das Baby" in connection.read_body()
