"""The MLLP workload and its metrics. A token follows each utterance, and marks its end."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from harness.audio.cache import AudioDataset
from harness.audio.text_metrics import MIN_SUBSTANTIAL_WORDS, split_words
from harness.core.events import Closed
from harness.core.executor import CallSpec
from harness.core.rules import Observer, on
from harness.core.script import Cancel, HalfClose, PrecomputableStep, PrecomputedSteps, Script, Send
from harness.mllp.alignment import AlignedSegment, InjectedToken
from harness.mllp.client import MllpClient
from harness.mllp.messages import BYTES_PER_MS, CallInfo, SpeechAnnotation, SystemId, Text, Token
from harness.mllp.script_builder import Packetiser
from harness.mllp.state import MllpCallState
from harness.protocol.metrics import (
    COMMIT,
    CONFLICTS,
    END,
    FIRST_TEXT,
    LAG_SLOPE_METRIC,
    LOCATED_BY,
    UNANSWERED,
    WORD_ERRORS,
    MetricsRecorder,
    MissRun,
    SpeechLoss,
)
from harness.protocol.workload import (
    AudioCursor,
    BlockingCallRunner,
    StreamParameters,
    Workload,
)
from harness.results.profile import Profile
from harness.support.errors import SetupError

TOKENS_PRECEDE_WORDS = "the token came back before the words that preceded it in the audio"


class MllpWorkload(Workload):
    metrics = (COMMIT, FIRST_TEXT, END)
    rates = (WORD_ERRORS, UNANSWERED)
    located_metrics = (COMMIT, LAG_SLOPE_METRIC)
    location_remedy = "Make the server return each token after the words that precede it."
    default_slos = (f"{COMMIT}.p95<=3000",)

    def __init__(self, client: MllpClient, dataset: AudioDataset) -> None:
        super().__init__(client, dataset)
        self._settings = client.settings
        self._call_factory = client.call_factory
        dataset.get_pcm("int16")  # converted now, not while streams run

    def refresh_credentials(self, execute: BlockingCallRunner) -> float:
        credential_store = self._call_factory.credential_store
        previous_token = credential_store.tokens.get("main")
        closed = execute(self._call_factory.build_login_call(CallInfo("login"))).closed
        if credential_store.tokens.get("main") is previous_token:
            raise SetupError(f"A login as MLLP_USER gave no token, and {closed}.")
        return credential_store.get_renewal_time("main") - time.monotonic()

    def create_stream(
        self, profile: Profile, parameters: StreamParameters, recorder: MetricsRecorder
    ) -> tuple[CallSpec, Observer[Any]]:
        call, cursor = MllpCallState(self._settings), AudioCursor(self.dataset, parameters, "int16")
        packetiser = Packetiser((profile.chunk_ms * BYTES_PER_MS,))
        packetiser.skip_time(-cursor.replayed_ms)  # replayed audio is due immediately
        script = self._build_script(cursor, packetiser, call)
        call_spec = self._call_factory.build_call(
            CallInfo(), call, script, validate_wire_types=False
        )
        return call_spec, MetricsObserver(call, recorder, cursor.replayed_ms, cursor.span_ids)

    @classmethod
    def get_notes(cls, counts: Mapping[str, Mapping[str, int]]) -> list[str]:
        return [
            f"{COMMIT} is the time that a token, injected as an utterance ends, takes to return "
            "with the utterance's words."
        ]

    def _build_script(
        self, cursor: AudioCursor, packetiser: Packetiser, call: MllpCallState
    ) -> Script:
        yield Send(0, SystemId(int(self._call_factory.options.system or 0)))
        yield PrecomputedSteps(0, _generate_speech_steps(cursor, packetiser))
        if cursor.parameters.cancels:
            yield Cancel(packetiser.due)
            return
        transcript = call.transcript
        yield from packetiser.send_silence_until(
            call, lambda: not transcript.pending, call.thresholds.commit_s
        )
        yield HalfClose(packetiser.due)


def _generate_speech_steps(
    cursor: AudioCursor, packetiser: Packetiser
) -> Iterator[PrecomputableStep]:
    for number, segment in enumerate(cursor):
        if (speech := segment.speech) is not None:
            yield packetiser.annotate_speech(segment.ms, speech.text, speech.clip_name)
        yield from packetiser.send_audio(segment.pcm)
        if speech is not None:
            yield from packetiser.send_token(f"<probe-{number}>")


@dataclass(slots=True)
class PendingUtterance:
    speech: SpeechAnnotation
    span_id: int | None
    token: InjectedToken
    previous_token: InjectedToken | None


class MetricsObserver(Observer[MllpCallState]):
    """Records one stream's metrics. `span_ids` is the list of the stream's AudioCursor."""

    def __init__(
        self,
        stream: MllpCallState,
        recorder: MetricsRecorder,
        replayed_ms: int,
        span_ids: list[int | None],
    ) -> None:
        super().__init__(stream)
        self._recorder = recorder
        self._replayed_ms = replayed_ms
        self._queued_span_ids = span_ids
        self._speech: SpeechAnnotation | None = None  # the latest
        self._first_token: InjectedToken | None = None
        self._last_token: InjectedToken | None = None
        self._pending: list[PendingUtterance] = []
        self._answered_count = 0
        self._first_speech_time: float | None = None
        self._has_text = False

    @on(SpeechAnnotation)
    def on_speech(self, speech: SpeechAnnotation) -> None:
        self._speech = speech
        # An earlier span whose token was returned without text may have been music.
        is_first = self._last_token is None or self._last_token.returned_at is not None
        if is_first and not self._has_text:
            since_open_ms = max(speech.start_ms - self._replayed_ms, 0)
            self._first_speech_time = self.stream.opened_at + since_open_ms / 1000

    @on(Token)
    def on_token(self, message: Token) -> None:
        assert self._speech is not None
        self._recorder.record_audio(self.stream.sent_ms)
        deadline = self.stream.now - self.stream.thresholds.commit_s
        while self._pending and self._pending[0].token.due < deadline:
            self._record_timeout(self._pending.pop(0))
        token, span_id = self.stream.transcript.pending[message.text], self._queued_span_ids.pop(0)
        self._pending.append(PendingUtterance(self._speech, span_id, token, self._last_token))
        self._first_token, self._last_token = self._first_token or token, token

    @on(Text)
    def on_text(self, text: Text) -> None:
        recorder, now, transcript = self._recorder, self.stream.now, self.stream.transcript
        if text.code != "OK":
            recorder.count("status_codes", text.code)
            recorder.record_failure(str(text))
            return
        start_time = self._first_speech_time
        has_words = transcript.word_count or transcript.is_ongoing
        if not self._has_text and start_time is not None and has_words:
            self._has_text = True
            recorder.record_samples(FIRST_TEXT, (max(now - start_time, 0) * 1000,), start_time)
        for utterance in [pending for pending in self._pending if self._is_answered(pending)]:
            self._pending.remove(utterance)
            self._answered_count += 1
            speech, end_time = utterance.speech, utterance.token.due
            recorder.record_samples(COMMIT, ((now - end_time) * 1000,), end_time)
            recorder.record_rate(UNANSWERED, 0, (speech.end_ms - speech.start_ms) / 1000)
            recorder.count(LOCATED_BY, "token")
            recorder.record_answered_span(utterance.span_id)

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if self.stream.settings.speech and segment.is_aligned and segment.reference:
            self._recorder.record_word_errors(segment.reference_words, segment.recognised_words)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        recorder = self._recorder
        self._recorder.record_audio(self.stream.sent_ms)
        if closed.by == "client":
            for utterance in self._pending:
                if utterance.token.returned_at is None or self._is_known_speech(utterance):
                    end_time = utterance.token.due
                    recorder.record_unfinished(COMMIT, [(closed.at - end_time) * 1000], end_time)
            return
        if self._are_tokens_early():
            recorder.count(CONFLICTS, TOKENS_PRECEDE_WORDS, self._answered_count)
        for utterance in self._pending:
            self._record_timeout(utterance)
        if not self._has_text and self._first_speech_time is not None:
            recorder.record_miss(FIRST_TEXT, self._first_speech_time)
        if self.stream.half_closed_at is not None:
            recorder.record_end_latency(self.stream.half_closed_at, closed)
        elif closed.ok:
            recorder.record_failure("closed with OK before the client half-closed")

    def _is_answered(self, utterance: PendingUtterance) -> bool:
        """Its token has been returned, and so have words that belong to no other utterance."""
        token, previous = utterance.token, utterance.previous_token
        if token.returned_at is None:
            return False
        start_position = previous.word_position if previous else 0
        if token.word_position > start_position:
            return True
        is_latest = utterance.speech is self._speech
        return is_latest and self.stream.transcript.word_count > start_position

    def _are_tokens_early(self) -> bool:
        """No word preceded the first token, and over half an utterance followed the last."""
        first, last = self._first_token, self._last_token
        if first is None or last is None or not (first.consolidated and last.consolidated):
            return False
        word_count = self.stream.transcript.word_count
        has_trailing_words = 2 * (word_count - last.word_position) * last.number > word_count
        return first is not last and not first.word_position and has_trailing_words

    def _is_known_speech(self, utterance: PendingUtterance) -> bool:
        has_transcript = len(split_words(utterance.speech.text)) >= MIN_SUBSTANTIAL_WORDS
        return has_transcript or self._recorder.is_answered_span(utterance.span_id)

    def _record_timeout(self, utterance: PendingUtterance) -> None:
        speech, token = utterance.speech, utterance.token
        is_token_lost = token.returned_at is None  # even on music, the token must be returned
        if is_token_lost or utterance.span_id is not None:
            duration_s = (speech.end_ms - speech.start_ms) / 1000
            loss = SpeechLoss(utterance.span_id or 0, duration_s, [MissRun(COMMIT, token.due)])
            self._recorder.record_loss(loss, is_token_lost or self._is_known_speech(utterance))
