"""The benchmark's sink serves all three generators."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import baselines
from hibiki_assets import fixtures, protos
from tests.support.http2_client import RecordingListener, create_pool, finish_call

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def port():
    command = [sys.executable, "-m", "benchmarks.sink", "--history"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as sink:
        try:
            yield int(sink.stdout.readline())
        finally:
            sink.kill()


def test_sink_sends_one_sentence_and_five_full_snapshots_per_second(port):
    pb = protos.messages(protos.bundled("translation.proto"))
    audio = bytes(64_000) + fixtures.samples("medium-1")[:48_000].tobytes() + bytes(64_000)
    requests = [{"config": {}}]
    for ms in range(0, 5000, 100):
        pcm = audio[ms * 64 : (ms + 100) * 64]
        requests.append({"audio_chunk": {"pcm": pcm, "pts_start_ms": ms, "pts_end_ms": ms + 100}})
    listener = RecordingListener()
    method = "/hibiki.translate.TranslationService/TranslateStream"
    listener.call = create_pool(port).open(method, (), listener)
    for request in [*requests, {"control": {"end": True}}]:
        listener.call.send(pb.TranslateStreamRequest(**request).SerializeToString())
    assert finish_call(listener).code == "OK"
    responses = [pb.TranslateStreamResponse.FromString(message) for message in listener.messages]
    [sentence] = [response.sentence for response in responses if response.HasField("sentence")]
    assert sentence.src_pts_start_ms == pytest.approx(1000, abs=100)
    assert sentence.src_pts_end_ms == pytest.approx(4000, abs=100)
    sizes = [response.ByteSize() for response in responses if response.HasField("live")]
    assert sizes == pytest.approx([20_000] * 25, rel=0.05)


@pytest.mark.parametrize("run", [baselines.run_grpc_aio, baselines.run_k6])
def test_a_baseline_sends_all_its_audio(port, run):
    if run is baselines.run_k6 and not shutil.which("k6"):
        pytest.skip("k6 is not installed")
    assert run(port, streams=4, seconds=2, ramp_s=0.1).audio_seconds == 8
