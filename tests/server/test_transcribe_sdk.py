"""The server with the official Transcribe SDK, against a loopback mock."""

import grpc
import numpy as np
import pytest

from hibiki_assets.fixtures import clips
from tests.support.server import (
    END,
    FLUSH,
    make_audio,
    make_chunks,
    make_config,
    make_speech,
    run_server,
)
from tests.support.transcribe_mock import run_transcribe_mock

pytest.importorskip("aws_sdk_transcribe_streaming", reason="needs the transcribe extra")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mock_and_server():
    with (
        run_transcribe_mock() as mock,
        run_server("--recogniser=transcribe", env=mock.env) as server,
    ):
        yield mock, server


@pytest.fixture
def mock(mock_and_server):
    mock_and_server[0].fault, mock_and_server[0].calls = "", []
    return mock_and_server[0]


@pytest.fixture
def server(mock_and_server):
    return mock_and_server[1]


def test_sentences_have_client_pts(mock, server):
    audio = make_audio(500, "short-1", 1000, "long-2")
    config_request = make_config(enable_diarization=True, whisper_model="small")
    sentences = server.get_sentences([config_request, *make_chunks(audio, 7000, 48_000), END])
    texts = [clips()[name].text for name in ("short-1", "long-2")]
    assert " ".join(sentence.source_text for sentence in sentences) == " ".join(texts)
    assert sentences[0].src_pts_start_ms == pytest.approx(7500, abs=2)
    assert sentences[-1].src_pts_end_ms == pytest.approx(7000 + len(audio) / 16, abs=2)
    assert {sentence.speaker_id for sentence in sentences} == {0}
    (call,) = mock.calls
    assert call.headers["x-amzn-transcribe-language-code"] == "en-US"
    assert np.array_equal(np.frombuffer(call.pcm, "<i2"), audio * 32768)
    assert call.closed.wait(10)


def test_flush_ends_one_call_and_the_next_audio_opens_another(mock, server):
    with server.open_stream(make_config(), *make_speech("word-1"), FLUSH) as client:
        assert client.read_next("sentence").source_text == clips()["word-1"].text
        client.send(*make_chunks(make_audio("short-2"), 5000), FLUSH)
        second = client.read_next("sentence")
    assert (second.source_text, second.src_pts_start_ms) == (clips()["short-2"].text, 5000)
    assert len(mock.calls) == 2


def test_cancel_closes_the_connection(mock, server):
    with server.open_stream(make_config(), *make_speech("short-1", 1000)) as client:
        client.read_next("sentence")
    assert mock.calls[0].closed.wait(10)


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("refuse", "RESOURCE_EXHAUSTED"),
        ("fail", "UNAVAILABLE"),
        ("drop", "UNAVAILABLE"),
        ("drop-at-end", "UNAVAILABLE"),
    ],
)
def test_service_failure_aborts_only_that_stream(mock, server, fault, code):
    requests = [make_config(), *make_speech("short-1"), END]
    mock.fault = fault
    with pytest.raises(grpc.RpcError) as caught:
        server.get_sentences(requests)
    assert caught.value.code().name == code
    assert "Amazon Transcribe failed" in caught.value.details()
    assert "123456789012" not in caught.value.details()
    mock.fault = ""
    assert [s.source_text for s in server.get_sentences(requests)] == [clips()["short-1"].text]


def test_untrusted_certificate_fails_in_bounded_time(mock):
    env = {name: value for name, value in mock.env.items() if name != "SSL_CERT_FILE"}
    with (
        run_server("--recogniser=transcribe", env=env) as server,
        pytest.raises(grpc.RpcError) as caught,
    ):
        server.get_sentences([make_config(), *make_speech("short-1"), END])
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert not mock.calls
