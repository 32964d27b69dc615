"""The load engine's aggregation and one stream's execution, on a fake clock."""

import heapq
import itertools
from array import array
from functools import cache

from harness.audio.dataset import prepare_dataset
from harness.core.settings import EvaluationSettings
from harness.load.aggregator import LoadStageState
from harness.load.ipc import WorkerSetup
from harness.load.result_builder import build_load_result
from harness.load.send_batching import BatchingScriptExecutor
from harness.load.stream_evaluator import StreamEvaluator, TraceSampler
from harness.protocol.metrics import MetricsBuffer, MetricsRecorder, ResourceUsage
from harness.protocol.registry import load_protocol
from harness.results.common import TargetInfo
from harness.results.profile import Profile
from harness.support.addresses import Endpoint
from harness.translate.codec import load_reference_schema
from hibiki_assets import protos

COMMIT, LAG = "commit_latency_ms", "speech_lag_ms"
pb = protos.messages(protos.bundled("translation.proto"))
get_dataset = cache(prepare_dataset)
load_schema = cache(load_reference_schema)


def create_stage_state(output_directory, **profile):
    profile = Profile(**{"name": "test", "warmup_s": 0, "rise_s": 0, **profile})
    setup = WorkerSetup(
        version="",
        protocol="translate",
        target=TargetInfo(name="fake"),
        ours=False,
        schema=b"",
        renames={},
        endpoint=Endpoint("127.0.0.1", 1),
        settings=EvaluationSettings(),
        skipped_rules={},
        audio=get_dataset().manifest,
        profile=profile,
    )
    return LoadStageState(setup, profile, output_directory)


def build_result(state):
    return build_load_result(state, "", state.aggregator.until_s)


def create_buffer(state):
    return MetricsBuffer(state.slos, COMMIT, 0.0, state.profile.warmup_s)


def add_report(state, worker, from_s, until_s, latencies, lateness_s=0.001, backend="a:1"):
    """A report of one stream for each (due, latency) pair. A latency of None is a failed stream."""
    buffer = create_buffer(state)
    for due, latency in latencies:
        recorder = MetricsRecorder(buffer, from_s)
        recorder.record_connection(from_s, backend)
        if latency is None:
            recorder.record_failure("dropped")
        else:
            recorder.record_samples(COMMIT, [latency], due)
            recorder.record_samples(LAG, [latency], due)
            recorder.record_rate("unanswered_speech", 0, 1)
        recorder.close(due, "OK", cancelled=False)
    buffer.lateness.extend(array("f", [lateness_s] * 10))
    report = buffer.take_report()
    report.from_s, report.until_s = from_s, until_s
    report.unevaluated_s = 4
    report.usage = ResourceUsage(stream_s=len(latencies) * (until_s - from_s))
    state.add_report(worker, report)


class FakeCall:
    """Runs a stream against a fake server that commits the true words at each flush and at end.

    `respond(index, sentence)` may change a sentence. It returns the delay, or None to drop it.
    """

    backlog_bytes = 0

    def __init__(self, state, parameters, respond=lambda index, sentence: 0.2, audio=None):
        protocol, setup = load_protocol("translate"), state.setup
        client = protocol.create_client(load_schema(), setup.endpoint, setup.settings)
        workload = protocol.get_workload_type()(client, audio or get_dataset())
        self.requests, self.now = [], 0.0
        self._state, self._respond = state, respond
        self.buffer = create_buffer(state)
        self.recorder = MetricsRecorder(self.buffer, 0.0)
        call_spec, observer = workload.create_stream(state.profile, parameters, self.recorder)
        rules = [rule for rule in protocol.rules if rule.id not in setup.skipped_rules]
        sampler = TraceSampler(setup, "test", self.buffer, 1)
        self.executor = BatchingScriptExecutor(
            call_spec, self.buffer.record_lateness, lambda task, deadline: task()
        )
        self.evaluator = StreamEvaluator(
            parameters.name, self.executor, self.recorder, observer, rules, sampler
        )
        self.pending_actions, self._action_counter, self._sentence_counter = (
            [],
            itertools.count(),
            itertools.count(),
        )
        self._answered_until_ms = -1

    def schedule(self, time_s, action):
        heapq.heappush(self.pending_actions, (time_s, next(self._action_counter), action))

    def schedule_reply(self, time_s, **payload):
        message = pb.TranslateStreamResponse(**payload).SerializeToString()
        self.schedule(time_s, lambda: self.executor.on_message(self.now, message))

    def run(self):
        self.run_stream()
        return build_result(self._state)

    def run_stream(self):
        executor = self.executor
        executor.start(self, 0.0)
        while (due := executor.advance(self.now)) is not None:
            if self.pending_actions and self.pending_actions[0][0] <= due:
                self.now, _, action = heapq.heappop(self.pending_actions)
                action()
            else:
                self.now = due
        executor.dispatch_deferred_close()
        self.evaluator.finish(executor.closed)
        self.pending_actions.clear()
        report = self.buffer.take_report()
        report.until_s = self.now
        self._state.add_report("worker", report)

    def send(self, message):
        request = pb.TranslateStreamRequest.FromString(message)
        if request.HasField("audio_chunk"):
            request.audio_chunk.ClearField("pcm")
        self.requests.append((self.now, request))
        if request.control.flush or request.control.end:
            self._commit()
        if request.control.end:
            time_s = max([self.now, *(action[0] for action in self.pending_actions)])
            self.schedule(time_s, lambda: self.executor.on_close(self.now, "OK", "", "server"))

    def _commit(self):
        self.executor.dispatch_buffered_events()  # the stream state holds the words
        for utterance_state in self.executor.call_spec.state.speech.recent:
            if utterance_state.start_ms > self._answered_until_ms:
                self._answered_until_ms = utterance_state.start_ms
                sentence = pb.TranslatedSentence(
                    source_text=utterance_state.utterance.text,
                    translated_text=utterance_state.utterance.reference or "訳",
                    translation_status="primary",
                    src_pts_start_ms=utterance_state.start_ms,
                    src_pts_end_ms=utterance_state.end_ms,
                )
                if (delay := self._respond(next(self._sentence_counter), sentence)) is not None:
                    self.schedule_reply(self.now + delay, sentence=sentence)

    def half_close(self):
        pass

    def cancel(self):
        pass
