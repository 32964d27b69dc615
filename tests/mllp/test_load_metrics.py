"""MLLP's load metrics, on a fake clock."""

import msgspec
import pytest

from harness.core.evaluation import RuleEvaluator
from harness.core.events import AnnotationAdded, Closed, HalfClosed, Opened, Received, Sent
from harness.core.settings import EvaluationSettings
from harness.load.aggregator import LoadStageState
from harness.mllp.load import COMMIT, MetricsObserver
from harness.mllp.messages import SpeechAnnotation, SystemId, Text, Token
from harness.mllp.state import MllpCallState
from harness.protocol.metrics import MetricsRecorder
from tests.support.load_fakes import build_result, create_buffer, create_stage_state

UTTERANCE_COUNT, PERIOD_S, SPEECH_S = 20, 4, 3


def run_streams(output_directory, respond, transcript="", stream_count=8):
    """`respond(stream_index, utterance_index, token)` returns (delay_s, final text) pairs."""
    template = create_stage_state(output_directory)
    setup = msgspec.structs.replace(template.setup, protocol="mllp")
    stage_state = LoadStageState(setup, template.profile, output_directory)
    end_time = UTTERANCE_COUNT * PERIOD_S + 10
    for stream_index in range(stream_count):
        events = [Opened(0, ""), Sent(0, 0, SystemId(0))]
        for index in range(UTTERANCE_COUNT):
            start_s, token = index * PERIOD_S, f"<probe-{index}>"
            end_s = start_s + SPEECH_S
            speech = SpeechAnnotation(start_s * 1000, end_s * 1000, transcript, "")
            events.append(AnnotationAdded(start_s, speech))
            events.append(Sent(end_s, end_s, Token(token)))
            for delay_s, text in respond(stream_index, index, token):
                events.append(Received(end_s + delay_s, Text(final=text)))
        events += [HalfClosed(end_time), Closed(end_time, "OK", "", "server")]
        call, buffer = MllpCallState(EvaluationSettings(speech=False)), create_buffer(stage_state)
        recorder = MetricsRecorder(buffer, 0.0)
        RuleEvaluator(call, (), [MetricsObserver(call, recorder, 0, list(range(UTTERANCE_COUNT)))])
        for event in sorted(events, key=lambda event: event.at):
            call.observe(event)
        recorder.close(end_time, "OK", cancelled=False)
        report = buffer.take_report()
        report.until_s = end_time
        stage_state.add_report("worker", report)
    return build_result(stage_state)


def test_tokens_without_words_are_misses_where_subtitles_show_speech(tmp_path):
    result = run_streams(tmp_path, lambda *call: [(0.2, call[-1])], "some spoken words")
    assert (result.verdict, result.metrics[COMMIT].missed) == ("fail", 160)


def test_tokens_without_words_never_pass(tmp_path):
    assert run_streams(tmp_path, lambda *call: [(0.2, call[-1])]).verdict == "none"


def test_speech_that_other_streams_transcribed_is_a_miss(tmp_path):
    def mute_first_stream(stream_index, index, token):
        return [(0.2, f"some words {token}" if stream_index else token)]

    result = run_streams(tmp_path, mute_first_stream)
    assert (result.verdict, result.metrics[COMMIT].missed) == ("fail", UTTERANCE_COUNT)


def test_music_that_no_stream_transcribed_is_not_a_miss(tmp_path):
    def skip_music(stream_index, index, token):
        return [(0.2, f"some words {token}" if index % 3 else token)]

    result = run_streams(tmp_path, skip_music)
    assert (result.verdict, result.metrics[COMMIT].missed) == ("pass", 0)
    assert result.metrics["first_text_ms"].max == pytest.approx(3200)


def test_a_token_that_precedes_its_words_does_not_lower_the_latency(tmp_path):
    result = run_streams(tmp_path, lambda *call: [(0, call[-1]), (3.3, "some words")])
    assert (result.verdict, COMMIT in result.metrics) == ("none", False)
    assert "the token came back before the words" in result.problems[0]
