"""Builds the script of a Transcribe call: splits int16 audio into packets and injects tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from harness.audio.chunker import Chunker
from harness.audio.pcm import generate_tone, read_blocks, to_int16
from harness.core.events import Event, Received
from harness.core.script import Annotate, HalfClose, PeriodicSend, Script, Send, Wait
from harness.mllp.messages import (
    BYTES_PER_MS,
    DEFAULT_PACKET_BYTES,
    Audio,
    SpeechAnnotation,
    SystemId,
    Text,
    Token,
)
from harness.mllp.state import MllpCallState
from harness.mllp.steps import MllpSpec, Step
from harness.protocol.steps import TERMINAL_STEPS
from harness.support.errors import SetupError
from hibiki_assets import fixtures

EOS = "eos"  # the `reason` of a wait for a response with eos
_SILENCE = memoryview(bytes(10_000 * BYTES_PER_MS))


class PeriodicPackets(PeriodicSend, frozen=True):
    start_offset: int  # the bytes sent before the first packet

    def iter_messages(self) -> Iterator[Audio]:
        size = len(self.pcm) // self.count
        for offset in range(size, len(self.pcm) + 1, size):
            yield Audio(size, (self.start_offset + offset) // BYTES_PER_MS)


class Packetiser(Chunker):
    __slots__ = ("_scheduled_tokens", "_sent_bytes")
    bytes_per_ms = BYTES_PER_MS
    buffers_remainder = False  # a packet may have any size, and may end inside a sample

    def __init__(
        self, sizes: Sequence[int] = (DEFAULT_PACKET_BYTES,), *, paced: bool = True
    ) -> None:
        super().__init__(sizes, paced=paced)
        self._sent_bytes = 0
        self._scheduled_tokens: list[tuple[int, str]] = []  # (byte offset, text), in offset order

    def annotate_speech(self, ms: int, text: str = "", clip: str = "") -> Annotate:
        """Mark the next `ms` of audio as speech."""
        start_ms = self._sent_bytes // BYTES_PER_MS
        return Annotate(self.due, SpeechAnnotation(start_ms, start_ms + ms, text, clip))

    def send_audio(self, pcm: memoryview) -> Iterator[Send | PeriodicSend]:
        return self._send_with_tokens(pcm) if self._scheduled_tokens else super().send_audio(pcm)

    def send_silence(self, ms: int) -> Script:
        for start in range(0, ms * BYTES_PER_MS, len(_SILENCE)):
            yield from self.send_audio(_SILENCE[: ms * BYTES_PER_MS - start])

    def make_packet(self, pcm: bytes | memoryview) -> Send:
        """Return a packet that is due immediately, whatever the configured sizes."""
        return Send(self.due, self._make_message(len(pcm)), pcm)

    def send_token(self, text: str, after_ms: int = 0) -> Iterator[Send]:
        if after_ms:
            self._scheduled_tokens.append((self._sent_bytes + after_ms * BYTES_PER_MS, text))
            self._scheduled_tokens.sort(key=lambda token: token[0])
        else:
            yield Send(self.due, Token(text))

    def send_silence_until(
        self, call: MllpCallState, condition: Callable[[], bool], timeout_s: float
    ) -> Script:
        """MLLP audio is continuous, so a client waits by sending silence in real time."""
        deadline = self.due + timeout_s
        while not (condition() or call.error) and self.due < deadline:
            size = self._limit_to_next_token(DEFAULT_PACKET_BYTES)
            self._captured_s += size / BYTES_PER_MS / 1000
            yield self.make_packet(_SILENCE[:size])
            yield from self._send_due_tokens()

    def finish(self, call: MllpCallState) -> Script:
        """Wait for the text and the tokens first: a half-close is not specified to flush them."""
        while self._scheduled_tokens:
            yield Send(self.due, Token(self._scheduled_tokens.pop(0)[1]))
        thresholds, transcript = call.thresholds, call.transcript
        yield from self.send_silence_until(call, call.is_transcript_complete, thresholds.commit_s)
        yield from self.send_silence_until(
            call, lambda: not transcript.pending, thresholds.sentence_s
        )
        yield HalfClose(self.due)

    def _send_with_tokens(self, pcm: memoryview) -> Iterator[Send | PeriodicSend]:
        while pcm:
            size = self._limit_to_next_token(len(pcm))
            yield from super().send_audio(pcm[:size])
            yield from self._send_due_tokens()
            pcm = pcm[size:]

    def _limit_to_next_token(self, size: int) -> int:
        tokens = self._scheduled_tokens
        return min(size, max(tokens[0][0] - self._sent_bytes, 1)) if tokens else size

    def _send_due_tokens(self) -> Iterator[Send]:
        while self._scheduled_tokens and self._scheduled_tokens[0][0] <= self._sent_bytes:
            yield Send(self.due, Token(self._scheduled_tokens.pop(0)[1]))

    def _make_message(self, size: int) -> Audio:
        self._sent_bytes += size
        return Audio(size, self._sent_bytes // BYTES_PER_MS)

    def _make_periodic_send(
        self, due: float, count: int, period_s: float, pcm: memoryview
    ) -> PeriodicPackets:
        start_offset, self._sent_bytes = self._sent_bytes, self._sent_bytes + len(pcm)
        return PeriodicPackets(due, count, period_s, pcm, start_offset)


def build_scenario_script(
    spec: MllpSpec, call: MllpCallState, system_id: int, unknown_system_id: int
) -> Script:
    packetiser = Packetiser(spec.packet_sizes, paced=spec.paced)
    for step in spec.steps:
        if isinstance(step, Step):
            yield from _expand_scenario_step(step, packetiser, call)
        elif step == "system":
            yield Send(packetiser.due, SystemId(system_id))
        elif step == "unknown_system":
            yield Send(packetiser.due, SystemId(unknown_system_id, listed=False))
        elif step in ("empty", "half_sample"):
            yield packetiser.make_packet(b"" if step == "empty" else b"\0")
        else:
            yield TERMINAL_STEPS[step](packetiser.due)
            return
    yield from packetiser.finish(call)


@cache
def _load_clip_pcm(name: str) -> memoryview:
    return to_int16(fixtures.samples(name))


def _expand_scenario_step(step: Step, packetiser: Packetiser, call: MllpCallState) -> Script:
    thresholds = call.thresholds
    if name := step.speech_source:
        words, pcm = fixtures.clips()[name].words, _load_clip_pcm(name)
        if step.begin_saying:
            words = words[: (len(words) + 1) // 2]
            pcm = pcm[: words[-1].end_ms * BYTES_PER_MS]
        text = " ".join(word.text for word in words)
        yield packetiser.annotate_speech(len(pcm) // BYTES_PER_MS, text, name)
        yield from packetiser.send_audio(pcm)
    elif step.silence is not None:
        yield from packetiser.send_silence(step.silence)
    elif step.idle is not None:
        packetiser.skip_time(step.idle)
    elif (token := step.injected_token) is not None:
        yield from packetiser.send_token(token.text, token.after_ms)
    elif step.wait == "consolidated":
        yield from packetiser.send_silence_until(
            call, call.is_transcript_complete, thresholds.commit_s
        )
    elif step.wait == "eos":
        eos_count = call.segments
        yield Wait(packetiser.due, EOS, lambda: call.segments > eos_count, thresholds.sentence_s)
    else:
        timeout_s = thresholds.commit_s + thresholds.close_s
        yield from packetiser.send_silence_until(
            call, lambda: step.hold_until in call.closed_peers, timeout_s
        )


def build_file_script(call: MllpCallState, system_id: int, path: Path | None) -> Script:
    """The script of the `stream` command. Without `path`, it sends a tone."""
    packetiser = Packetiser()
    yield Send(0, SystemId(system_id))
    for block in read_blocks(path) if path else (generate_tone(3000),):
        yield from packetiser.send_audio(to_int16(block))
    # Wait for the last words, which a half-close is not specified to flush.
    yield from packetiser.send_silence(1000)
    yield from packetiser.send_silence_until(
        call, lambda: not call.transcript.is_ongoing, call.thresholds.commit_s
    )
    yield HalfClose(packetiser.due)


def format_caption(event: Event) -> tuple[str, bool] | None:
    """Return the text to display and whether it is final. Raises SetupError on an error status."""
    if not (isinstance(event, Received) and isinstance(text := event.message, Text)):
        return None
    if text.code != "OK":
        raise SetupError(f"The stream did not finish: {text}.")
    return (text.final, True) if text.final.strip() else (text.ongoing, False)
