"""Feeds both sides of a TranslateStream call to the rules, on a fake clock."""

from msgspec.structs import replace

from harness.core.evaluation import EvaluationTotals, RuleEvaluator, Violation
from harness.core.events import (
    AnnotationAdded,
    Closed,
    HalfClosed,
    Opened,
    PeerStreamStatus,
    Received,
    Sent,
)
from harness.core.settings import EvaluationSettings
from harness.translate.chunker import make_clip_utterance
from harness.translate.messages import Audio, Config, Control, Live, Partial, Sentence
from harness.translate.rules import RULES
from harness.translate.state import TranslateStreamState
from hibiki_assets.fixtures import clips


class FakeStream:
    """Time passes only as audio is sent, or with `wait`."""

    def __init__(
        self, *, speech=True, peer=(), target="ja", diarization=False, timestamp_mode="next"
    ):
        self.stream = TranslateStreamState(EvaluationSettings(speech=speech))
        self.evaluator = RuleEvaluator(self.stream, RULES)
        self.target, self.timestamp_mode = target, timestamp_mode
        self.now, self.ms = 100.0, 0
        self.stream.observe(Opened(self.now, "/TranslateStream"))
        if peer:
            about = {"target": target, "clips": list(peer), "origin_ms": 9_000_000}
            self.stream.observe(AnnotationAdded(self.now, PeerStreamStatus("other", "open", about)))
        self._send(Config("en", target, "session", diarization))

    def annotate_clip(self, clip):
        """Annotate the clip without sending it. The caller sends its audio with `send_audio`."""
        utterance = make_clip_utterance(clips()[clip], self.target)
        utterance = replace(
            utterance, start_ms=utterance.start_ms + self.ms, end_ms=utterance.end_ms + self.ms
        )
        self.stream.observe(AnnotationAdded(self.now, utterance))
        return utterance

    def send_clip(self, clip, pause_ms=300):
        utterance = self.annotate_clip(clip)
        self.send_audio(clips()[clip].duration_ms + pause_ms)
        return utterance

    def send_audio(self, ms):
        for _ in range(-(-ms // 100)):
            self.now += 0.1
            self.ms += 100
            self._send(Audio(self.ms - 100, self.ms, self.timestamp_mode))

    def flush(self):
        self._send(Control(flush=True))

    def end(self, flush=False):
        self._send(Control(flush=flush, end=True))

    def half_close(self):
        self.stream.observe(HalfClosed(self.now))

    def wait(self, seconds):
        self.now += seconds

    def receive_sentence(self, utterance, **changes):
        """Receive the correct sentence for `utterance`, with `changes` applied."""
        sentence = Sentence(
            utterance.reference,
            utterance.start_ms,
            utterance.end_ms,
            "primary",
            "primary",
            utterance.text,
        )
        self._receive(replace(sentence, **changes))

    def receive_live(self, *rows, buffer=""):
        self._receive(Live(0, rows, buffer))

    def receive_repeated_live(self):
        self._receive(Live(repeat=True))

    def receive_partial(self, text):
        self._receive(Partial(text))

    def close(self, closed=None):
        """Close the call, with end and OK by default, and return the rules' totals."""
        if closed is None:
            self.end()
        self.stream.observe(closed or Closed(self.now + 0.1, "OK", "", "server"))
        totals = EvaluationTotals()
        totals.add(
            self.evaluator.finish(),
            lambda violation: Violation(expected=violation.expected, observed=violation.observed),
        )
        return totals

    def get_violated_rules(self, closed=None):
        """Close the call and return the violated must- and should-rules."""
        totals = self.close(closed)
        return {rule.id for rule in RULES if totals.build_result(rule).outcome in ("fail", "warn")}

    def _send(self, message):
        self.stream.observe(Sent(self.now, self.now, message))

    def _receive(self, message):
        self.now += 0.01
        self.stream.observe(Received(self.now, message))
