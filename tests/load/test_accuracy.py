"""Compares load's percentiles and miss counts with a server's own log."""

import itertools
import json
import math
import random

import msgspec
import pytest

from harness.audio.dataset import prepare_dataset
from harness.core.settings import EvaluationSettings
from harness.protocol.workload import StreamParameters
from harness.results.common import SkipCause
from tests.support.cli import run_harness
from tests.support.load_fakes import (
    COMMIT,
    FakeCall,
    build_result,
    create_stage_state,
    get_dataset,
    pb,
)
from tests.support.logging_server import (
    PTS_STYLES,
    LoggingCall,
    ServerConfig,
    serve_with_log,
    write_recording,
)

TOLERANCE_MS = 20
ACCURATE_PTS_STYLES = ("tight", "chunk-edges", "padded")
GRID = list(
    itertools.product(
        ("clips", "clips-without-words", "recording"),
        PTS_STYLES,
        (40, 100, 1000),  # chunk_ms
        (0, 1 / 7),  # drop_rate
        (0, 0.5, 1),  # flush_share
        (0.2, 3.3),  # delay_s
    )
)
QUICK_CASES = random.Random(1).sample(GRID, 40)


class LoggedFakeCall(FakeCall):
    def __init__(self, state, parameters, dataset, config):
        super().__init__(state, parameters, audio=dataset)
        self._server = LoggingCall(config, 0.0)

    def send(self, message):
        request = pb.TranslateStreamRequest.FromString(message)
        for send_time, make_response in self._server.receive(request, self.now):
            self.schedule(
                send_time, lambda make=make_response: self._deliver_response(make(self.now))
            )
        if request.control.end:
            close_time = max([self.now, *(action[0] for action in self.pending_actions)])
            self.schedule(close_time, lambda: self.executor.on_close(self.now, "OK", "", "server"))

    def _deliver_response(self, response):
        if response is not None:
            self.executor.on_message(self.now, response.SerializeToString())


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("audio") / "talk.wav")


def run_streams(output_directory, dataset, config, use_words=False, stream_count=12, **profile):
    state = create_stage_state(output_directory, **profile)
    state.setup.settings = EvaluationSettings(speech=use_words)
    state.setup.skipped_rules = {
        rule.id: SkipCause.SKIP for rule in state.protocol.rules if rule.get_group() == "speech"
    }
    for index in range(stream_count):
        parameters = StreamParameters(f"{index}-0", f"seed/{index}", 45)
        LoggedFakeCall(state, parameters, dataset, config).run_stream()
    return build_result(state)


def assert_matches_log(summary, latencies_ms):
    latencies_ms = sorted(latencies_ms)
    assert summary["count"] == len(latencies_ms)
    assert summary["missed"] == latencies_ms.count(math.inf)
    for percentile in (50, 95, 99):
        logged = latencies_ms[math.ceil(len(latencies_ms) * percentile / 100) - 1]
        expected = None if logged == math.inf else pytest.approx(logged, abs=TOLERANCE_MS)
        assert summary[f"p{percentile}"] == expected


@pytest.mark.parametrize(
    ("audio", "pts_style", "chunk_ms", "drop_rate", "flush_share", "delay_s"),
    [pytest.param(*case, marks=[] if case in QUICK_CASES else pytest.mark.slow) for case in GRID],
)
def test_metrics_match_the_log_or_are_withheld(
    tmp_path, recording, audio, pts_style, chunk_ms, drop_rate, flush_share, delay_s
):
    config = ServerConfig(pts_style, delay_s, drop_rate)
    dataset = prepare_dataset([recording]) if audio == "recording" else get_dataset()
    result = run_streams(
        tmp_path, dataset, config, audio == "clips", chunk_ms=chunk_ms, flush_share=flush_share
    )
    failed_rule_ids = [rule.id for rule in result.rules if rule.outcome == "fail"]
    if COMMIT in result.metrics:
        assert_matches_log(msgspec.to_builtins(result.metrics[COMMIT]), config.latencies_ms)
        assert result.verdict != "pass" or not (drop_rate or delay_s > 3)
    else:
        assert pts_style not in ACCURATE_PTS_STYLES
        assert "cannot be measured" in result.problems[0]
        assert not any(COMMIT in window.metrics for window in result.windows)
        assert result.verdict == ("fail" if failed_rule_ids else "none")
    if pts_style in ACCURATE_PTS_STYLES and not drop_rate and delay_s < 3:
        assert (result.verdict, failed_rule_ids) == ("pass", [])


def test_a_stream_that_gets_no_sentence_has_misses(tmp_path, recording):
    config = ServerConfig(mute_every=8)
    result = run_streams(tmp_path, prepare_dataset([recording]), config, stream_count=16)
    assert_matches_log(msgspec.to_builtins(result.metrics[COMMIT]), config.latencies_ms)
    assert (result.verdict, result.rates["streams_within_slo"].value) == ("fail", 14 / 16)


def test_music_that_gets_no_sentence_in_any_stream_is_not_a_miss(tmp_path):
    dataset = prepare_dataset([write_recording(tmp_path / "talk.wav", music_indices=(0, 2, 4, 6))])
    result = run_streams(tmp_path, dataset, ServerConfig(), stream_count=20)
    assert (result.verdict, result.rates["unanswered_speech"].value) == ("pass", 0)
    assert result.metrics["first_text_ms"].max < 5000
    assert any("music" in note for note in result.notes)


def test_audio_that_is_mostly_unanswered_has_no_verdict(tmp_path):
    dataset = prepare_dataset([write_recording(tmp_path / "talk.wav", music_indices=range(1, 8))])
    result = run_streams(tmp_path, dataset, ServerConfig(), slos=(f"{COMMIT}.p50<=3000",))
    assert (result.verdict, "Subtitles" in result.problems[0]) == ("none", True)


def test_subtitled_speech_needs_a_sentence_though_no_stream_gets_one(tmp_path):
    recording = write_recording(tmp_path / "talk.wav")
    spans = prepare_dataset([recording]).manifest.recordings[0].spans
    cues = (
        f"00:{span.start_ms / 1000:06.3f} --> 00:{span.end_ms / 1000:06.3f}\nCue number {index}\n"
        for index, span in enumerate(spans)
    )
    (tmp_path / "talk.vtt").write_text("\n".join(["WEBVTT\n", *cues]))
    result = run_streams(tmp_path, prepare_dataset([recording]), ServerConfig())
    assert result.metrics[COMMIT].missed == pytest.approx(result.metrics[COMMIT].count / 4, rel=0.2)
    assert result.verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "chunk_ms", "exit_code"),
    [
        (ServerConfig("chunk-edges"), 1000, 0),
        (ServerConfig("padded", drop_rate=1 / 7), 100, 1),
        (ServerConfig("latest-end", delay_s=3.3), 100, 3),
    ],
)
def test_the_command_matches_the_log_over_sockets(tmp_path, recording, config, chunk_ms, exit_code):
    profile = tmp_path / "profile.yaml"
    settings = {"streams": 40, "duration_s": 18, "rise_s": 1, "warmup_s": 0, "chunk_ms": chunk_ms}
    profile.write_text(json.dumps(settings))
    with serve_with_log(config) as address:
        target = [address, "--proto", "bundled", "--skip", "speech"]
        options = ["--profile", profile, "--audio", recording, "--workers", 2]
        run = run_harness("load", *target, *options, out=tmp_path / "out")
    assert run.code == exit_code, run.text
    if exit_code == 3:
        assert COMMIT not in run.result["metrics"]
        assert "cannot be measured" in run.result["problems"][0]
    else:
        assert_matches_log(run.result["metrics"][COMMIT], config.latencies_ms)
