"""The state of one MLLP call, of any of the six RPCs, which its rules share."""

from typing import Literal

from harness.core.events import (
    AnnotationAdded,
    Event,
    Message,
    PeerStreamStatus,
    Received,
    Sent,
)
from harness.core.settings import EvaluationSettings
from harness.mllp.alignment import Transcript
from harness.mllp.messages import (
    BYTES_PER_MS,
    LIMITED_ROLES,
    Audio,
    CallInfo,
    SpeechAnnotation,
    SystemId,
    Text,
    Token,
)
from harness.protocol.grpc import CallState

MAX_RESPONSES = 10_000
SEGMENT_PAUSE_MS = 600
NO_DECODER = "ERR_NO_RECO_AVAILABLE"

InputAnomaly = Literal["unknown-system", "wrong-format"]


class MllpCallState(CallState):
    """Emits the events, the messages in them, and the derived events of its Transcript."""

    def __init__(self, settings: EvaluationSettings) -> None:
        super().__init__(settings)
        self.call_info = CallInfo()
        self.transcript = Transcript(self.emit)
        self.responses: list[Message] = []  # of any RPC but Transcribe
        self.error: Text | None = None  # the first response whose status is not OK
        self.anomaly: InputAnomaly | None = None
        self.sent_bytes = 0
        self.segments = 0  # responses with eos
        self.closed_peers: set[str] = set()
        self.has_peer_closed = False  # another call of the scenario closed during this one
        self._has_system = False
        self._eos_at_ms = -1

    @property
    def sent_ms(self) -> int:
        return self.sent_bytes // BYTES_PER_MS

    @property
    def half_closed(self) -> bool:
        return self.half_closed_at is not None

    def is_closed_with(self, code: str) -> bool:
        return self.closed is not None and self.closed.by == "server" and self.closed.code == code

    @property
    def outcome(self) -> str:
        return f"{self.error}, and {self.closed}" if self.error else str(self.closed)

    @property
    def is_rejected_for_capacity(self) -> bool:
        call_info = self.call_info
        if call_info.credential != "valid":
            return False
        if self.error is not None and self.error.code == NO_DECODER:
            return call_info.expect != "no-decoder" and self.anomaly != "unknown-system"
        if self.closed is None:
            return False
        if self.is_closed_with("PERMISSION_DENIED") and call_info.rpc == "transcribe":
            # A server may end a stream whose token has expired.
            return 0 < call_info.valid_for_s < self.closed.at - self.opened_at
        return self.is_closed_with("RESOURCE_EXHAUSTED") and call_info.account not in LIMITED_ROLES

    @property
    def was_served(self) -> bool:
        call_info = self.call_info
        is_main_stream = call_info.rpc == "transcribe" and call_info.account == "main"
        return is_main_stream and not (self.error or self.anomaly) and self.is_closed_with("OK")

    @property
    def holds_decoder(self) -> bool:
        return self._has_system and self.closed is None and self.error is None

    @property
    def is_fully_awaited(self) -> bool:
        """The script waited for all its text, and no error or cancel ended the call early."""
        closed = self.closed
        has_waited = self.half_closed and not self.call_info.abrupt and self.error is None
        return has_waited and closed is not None and (closed.ok or closed.by == "harness")

    def is_transcript_complete(self) -> bool:
        """Estimate whether the text of all the speech sent so far is consolidated."""
        transcript = self.transcript
        if not transcript.speech_end_ms or (self.settings.speech and transcript.has_last_word):
            return True
        pause_ms = self.sent_ms - transcript.speech_end_ms
        if not transcript.word_count_since_speech or pause_ms < SEGMENT_PAUSE_MS:
            return False
        if self._eos_at_ms >= transcript.speech_end_ms and not self.settings.speech:
            return True
        return (
            not transcript.is_ongoing
            and self.now - transcript.changed_at > self.thresholds.prompt_s
        )

    def observe(self, event: Event) -> None:
        self.now = event.at
        if type(event) is Sent:
            self._on_sent(event.message, event.due)
        elif type(event) is Received:
            self._on_received(event.message)
        elif type(event) is AnnotationAdded:
            self._on_annotation(event.message)
        else:
            self._on_call_event(event)

    def _on_half_closed(self) -> None:
        if self.sent_bytes % 2:
            self.anomaly = self.anomaly or "wrong-format"

    def _on_closed(self) -> None:
        if self.call_info.rpc == "transcribe" and self.is_fully_awaited:
            self.transcript.finish()

    def _on_sent(self, message: Message, due: float) -> None:
        if type(message) is Audio:
            self.sent_bytes += message.size
        elif type(message) is Token:
            self.transcript.add_token(message.text, self.sent_ms, due)
        elif type(message) is SystemId:
            if self._has_system:
                self.anomaly = self.anomaly or "wrong-format"
            elif not message.listed:
                self.anomaly = self.anomaly or "unknown-system"
            self._has_system = True
        if not self._has_system and self.call_info.rpc == "transcribe":
            self.anomaly = "wrong-format"
        self.emit(message)

    def _on_received(self, message: Message) -> None:
        self.response_count += 1
        if type(message) is Text:
            if message.code != "OK":
                self.error = self.error or message
            if message.eos:
                self.segments += 1
                self._eos_at_ms = self.sent_ms
            self.transcript.add_text(message, self.now)
        elif len(self.responses) < MAX_RESPONSES:
            self.responses.append(message)
        self.emit(message)

    def _on_annotation(self, message: Message) -> None:
        if type(message) is SpeechAnnotation:
            self.transcript.add_speech(message)
        elif type(message) is CallInfo:
            self.call_info = message
        elif type(message) is PeerStreamStatus and message.phase != "open":
            self.closed_peers.add(message.name)
            self.has_peer_closed |= message.phase == "left"
        self.emit(message)
