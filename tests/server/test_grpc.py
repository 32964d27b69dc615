"""The server as a process, through gRPC."""

import dataclasses
import itertools
import signal
import subprocess
import sys

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from hibiki_assets import FIXTURES, PROTOS
from hibiki_assets.fixtures import clips
from tests.support.server import (
    CHANNEL_OPTIONS,
    END,
    FLUSH,
    make_audio,
    make_chunks,
    make_config,
    make_control,
    make_server_environment,
    make_speech,
    pb,
    read_to_end,
    run_server,
)
from tests.support.waiting import wait_until

SHORT = clips()["short-1"]


@pytest.fixture(scope="module")
def server():
    with run_server() as server:
        yield server


def make_legacy(pcm):
    return pb.TranslateStreamRequest(audio=pcm)


def make_floats(*values):
    return make_legacy(np.array(values, "<f4").tobytes())


GENERATED_CLIENT = """
import asyncio, sys, grpc, soundfile, translation_pb2 as pb, translation_pb2_grpc

async def requests():
    yield pb.TranslateStreamRequest(config=pb.StreamConfig(src_lang="en", tgt_lang="ja"))
    audio = soundfile.read(sys.argv[2], dtype="float32")[0]
    for at in range(0, len(audio), 1600):
        chunk = pb.AudioChunk(pcm=audio[at:at + 1600].tobytes())
        yield pb.TranslateStreamRequest(audio_chunk=chunk)
    yield pb.TranslateStreamRequest(control=pb.StreamControl(end=True))

async def main():
    stub = translation_pb2_grpc.TranslationServiceStub(grpc.aio.insecure_channel(sys.argv[1]))
    async for response in stub.TranslateStream(requests()):
        if response.WhichOneof("payload") == "sentence":
            print(response.sentence.translated_text)

asyncio.run(main())
"""


def test_client_with_generated_stubs_receives_translation(server, tmp_path):
    protoc = ["-m", "grpc_tools.protoc", f"-I{PROTOS}", "--python_out=.", "--grpc_python_out=."]
    subprocess.run([sys.executable, *protoc, "translation.proto"], cwd=tmp_path, check=True)
    client = [sys.executable, "-Xutf8", "-c", GENERATED_CLIENT, server.address]
    output = subprocess.check_output(
        [*client, FIXTURES / "short-1.flac"],
        cwd=tmp_path,
        env=make_server_environment(),
        timeout=60,
    )
    assert output.decode().strip() == SHORT.translations["ja"]


def test_sentence_fields_and_engine_header(server):
    initial = make_config("EN_us", "de-DE", session_id="a\nb", whisper_model="no/such-model")
    with server.open_stream(initial) as client:
        assert ("x-hibiki-engine", "simulated") in client.call.initial_metadata()
        client.send(*make_chunks(make_audio(500, "short-1", 300), 2**41), FLUSH)
        sentence = client.read_next("sentence")
        client.send(END)  # without a half-close
        assert read_to_end(client.call)[1] == StatusCode.OK
    assert (sentence.source_text, sentence.detected_language) == (SHORT.text, "en")
    assert sentence.translated_text == SHORT.translations["de"]
    assert sentence.translation_status == "primary"
    assert sentence.src_pts_start_ms == 2**41 + 500 + SHORT.words[0].start_ms
    assert sentence.src_pts_end_ms == 2**41 + 500 + SHORT.words[-1].end_ms
    assert "session_id='a\\nb' closed: OK" in server.read_log()
    assert "SIMULATED" in server.read_log()


def test_legacy_audio_is_accepted_and_audio_after_end_is_ignored(server):
    first, second = (make_legacy(make_audio(name).tobytes()) for name in ("short-1", "short-2"))
    flush_and_end = make_control(flush=True, end=True)
    (sentence,) = server.get_sentences(
        [make_config(), make_legacy(b""), first, flush_and_end, second, END]
    )
    assert (sentence.source_text, sentence.src_pts_end_ms) == (SHORT.text, 0)


@pytest.mark.parametrize(
    ("requests", "code", "message"),
    [
        ([], "OK", ""),
        ([make_config(), END], "OK", ""),
        ([make_config()], "OK", ""),
        ([make_floats(0)], "FAILED_PRECONDITION", "not audio"),
        (make_speech(100), "FAILED_PRECONDITION", "not audio_chunk"),
        ([END], "FAILED_PRECONDITION", "not control"),
        ([make_config(), make_config()], "FAILED_PRECONDITION", "one config"),
        ([make_config(src_lang="")], "INVALID_ARGUMENT", "src_lang is missing; supported: af"),
        (
            [make_config(tgt_lang="xx")],
            "INVALID_ARGUMENT",
            "tgt_lang 'xx' is not supported; supported: af",
        ),
        ([make_config(), make_legacy(b"12345")], "INVALID_ARGUMENT", "5 bytes"),
        ([make_config(), make_floats(0, np.nan)], "INVALID_ARGUMENT", "NaN"),
        ([make_config(), make_floats(-np.inf)], "INVALID_ARGUMENT", "infinite"),
        ([make_config(), make_legacy(bytes(5 * 2**20))], "RESOURCE_EXHAUSTED", "4194304"),
    ],
)
def test_status_code_and_details(server, requests, code, message):
    call = server.stream(requests)
    responses, status = read_to_end(call)
    assert (responses, status.name) == ([], code)
    assert message in (call.details() or "")


def test_unpaced_audio_is_fully_translated(server):
    audio = make_audio(*[part for name in clips() for part in (name, 700)])
    sentences = server.get_sentences([make_config(), *make_chunks(audio, size=500_000), END])
    assert [s.source_text for s in sentences] == [clip.text for clip in clips().values()]


def test_translate_text(server):
    response = server.call_unary("TranslateText", text=SHORT.text, src_lang="en", tgt_lang="ja")
    assert (response.translated_text, response.translation_status) == (
        SHORT.translations["ja"],
        "primary",
    )
    for text in (" ", "é" * 5001):
        with pytest.raises(grpc.RpcError, match="1 to 10000 bytes"):
            server.call_unary("TranslateText", text=text, src_lang="en", tgt_lang="ja")


def test_health(server):
    for service in ("", "hibiki.translate.TranslationService"):
        request = health_pb2.HealthCheckRequest(service=service)
        response = health_pb2_grpc.HealthStub(server.channel).Check(request, timeout=30)
        assert response.status == response.SERVING
    response = server.call_unary("HealthCheck")
    assert (response.serving, response.engine, response.max_streams) == (True, "simulated", 2000)


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_every_service_that_it_lists(server, version):
    def request_info(**fields):
        call = server.channel.stream_stream(
            f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
            reflection_pb2.ServerReflectionRequest.SerializeToString,
            reflection_pb2.ServerReflectionResponse.FromString,
        )
        return next(call(iter([reflection_pb2.ServerReflectionRequest(**fields)]), timeout=30))

    names = [
        service.name for service in request_info(list_services="").list_services_response.service
    ]
    assert "hibiki.translate.TranslationService" in names
    for name in names:
        files = request_info(
            file_containing_symbol=name
        ).file_descriptor_response.file_descriptor_proto
        file = FileDescriptorProto.FromString(files[0])
        assert f"{file.package}.{file.service[0].name}".lstrip(".") == name


def test_metrics_count_streams_audio_and_tiers(server):
    server.get_sentences([make_config(), *make_speech("short-1"), END])
    status, text = server.request_http("/metrics")
    values = dict(line.rsplit(" ", 1) for line in text.splitlines())
    assert status == 200
    assert float(values['hibiki_streams_total{code="OK"}']) >= 1
    assert float(values["hibiki_audio_seconds_total"]) >= SHORT.duration_ms / 1000 - 0.01
    assert float(values['hibiki_tier_calls_total{outcome="answered",tier="primary"}']) >= 1


def test_stream_limit_rejects_immediately_and_cancellation_releases_slots():
    with run_server("--max-streams=2") as server:
        for _ in range(5):
            requests = [make_config(), *make_speech("short-1"), FLUSH]
            with (
                server.open_stream(make_config()) as first,
                server.open_stream(*requests) as second,
            ):
                assert first.call.initial_metadata()
                assert second.call.initial_metadata()
                assert read_to_end(server.stream([make_config()])) == (
                    [],
                    StatusCode.RESOURCE_EXHAUSTED,
                )
            wait_until(lambda: server.call_unary("HealthCheck").active_streams == 0)
        assert "Traceback" not in server.read_log()


def test_idle_timeout_applies_before_and_after_config():
    with run_server("--idle-timeout=0.3") as server:
        for requests in ([], [make_config()]):
            with server.open_stream(*requests) as client:
                assert read_to_end(client.call)[1] == StatusCode.DEADLINE_EXCEEDED
                assert client.call.details() == "no request for 0.3 s (--idle-timeout)"


def test_non_reading_client_gets_backpressure_then_times_out():
    with run_server("--idle-timeout=2", "--tier-delays=0,0,0") as server:
        memory = psutil.Process(server.process.pid).memory_info
        before = memory().rss
        small_window = [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]
        with grpc.insecure_channel(server.address, small_window) as channel:
            word = [make_legacy(make_audio("word-1").tobytes()), FLUSH]
            requests = itertools.chain([make_config()], *itertools.repeat(word, 20_000))
            call = dataclasses.replace(server, channel=channel).stream(requests)
            wait_until(lambda: "read no response for 2 s" in server.read_log())
            assert next(requests, None), "the server read all 650 MB"
            assert memory().rss - before < 30 * 2**20
            assert server.call_unary("HealthCheck").active_streams == 0
            assert read_to_end(call)[1] == StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("trigger", ["SIGTERM", "stdin"])
def test_shutdown_sends_pending_sentences_then_unavailable(trigger):
    initial = [make_config(), *make_speech("short-1", 200)]
    with run_server() as server, server.open_stream(*initial) as client:
        wait_until(
            lambda: [row for row in client.read_next("live").lines if row.text == SHORT.text]
        )
        if trigger == "stdin":
            server.process.stdin.close()
        else:
            server.process.send_signal(signal.SIGTERM)
        assert client.read_next("sentence").source_text == SHORT.text
        assert read_to_end(client.call)[1] == StatusCode.UNAVAILABLE
        assert "shutting down" in client.call.details()
        assert server.process.wait(30) == 0
        assert server.process.stdout.read() == b""
