"""Builds the streams of a case from its values in `dimensions`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from harness.protocol.input_model import Case, InputModel
from harness.translate.alignment import SPEECH_END_PAUSE_MS
from harness.translate.dimensions import CONSTRAINTS, DIMENSIONS
from harness.translate.messages import TimestampMode
from harness.translate.steps import (
    Background,
    ConfigStep,
    ControlStep,
    InterruptedSpeech,
    SessionIdForm,
    Step,
    StepKeyword,
    TranslateSpec,
)

Steps = Iterator[StepKeyword | Step]
PeerBehaviour = Literal[
    "finished",
    "empty",
    "idle",
    "refused",
    "cancelled",
    "cancelled-at-end",
    "half-closed",
    "dropped",
    "dropped-after-sentence",
]

# The PTS origins of the other streams, relative to the main stream's. No gap leads to either.
PREVIOUS_OFFSET_MS, CONCURRENT_OFFSET_MS = 9_000_000, 7_000_000
MAX_UNANSWERED_WORDS = 5  # bounds the backlog of a server that translates one at a time
_PREVIOUS_CLIP, _CONCURRENT_CLIP, _LATE_CLIP = "short-10", "short-2", "short-5"
_MORE_CLIPS = tuple(f"short-{number}" for number in (10, 2, 5, 16, 8, 14, 9, 15, 1))
_WORDS = ("word-1", "word-4", "word-2") * 5
_EMPTY_CONTROL, _WAIT = Step(control=ControlStep()), Step(wait="sentence")
_PAUSE = Step(silence=SPEECH_END_PAUSE_MS)
_FLUSH_WITH_END = Step(control=ControlStep(flush=True, end=True))
# The steps after the config, in the streams without speech that follow the first.
_EMPTY_ENDINGS: tuple[tuple[StepKeyword | Step, ...], ...] = (
    ("flush", "end"),
    (_FLUSH_WITH_END,),
    (Step(silence=20), "end"),
    ("end", "half_close"),
)


@dataclass(frozen=True, kw_only=True)
class ClientPlan:
    """By default: config, an utterance, a flush, its sentence, a second utterance and end."""

    session_id: SessionIdForm = "unique"
    diarization: bool = False
    whisper_model: Literal["none", "known"] = "none"
    pair: str = "first"

    gain: float = 1
    dc_offset: float = 0
    background: Background = "zeros"
    clips: tuple[str, str] = ("short-9", "short-14")
    speech: Literal[
        "two",
        "repeated",
        "word-first",
        "fragment-first",
        "many",
        "many-words",
        "unbroken",
        "long-silence",
    ] = "two"
    chunk_samples: tuple[int, ...] = ()

    pts: TimestampMode = "next"
    later_pts: tuple[TimestampMode, ...] = ()  # for the utterances, in rotation
    pts_origin_ms: int = 0
    gap_between_ms: int = 0
    gap_in_speech_ms: int = 0
    gap_after_speech_ms: int = 0

    speed: float = 1
    backlog_ms: int = 0
    stall_in_speech_ms: int = 0
    stall_before_end_ms: int = 0
    idle_before_config_ms: int = 0
    idle_after_config_ms: int = 0
    idle_in_speech_ms: int = 0
    idle_between_ms: int = 0
    idle_before_end_ms: int = 0
    read_delay_ms: int = 0

    opening: Literal["none", "flush", "empty", "flushed-silence"] = "none"
    leading_silence_ms: int = 0
    pause_ms: int = SPEECH_END_PAUSE_MS
    flushes: bool = True
    waits: bool = True
    flush_count: int = 1
    empty_control: bool = False
    final_pause_ms: int = SPEECH_END_PAUSE_MS
    ending: Literal["end", "flush", "combined", "flush-and-wait"] = "end"
    after_end: Literal["nothing", "half-close", "speech", "end", "flush"] = "nothing"

    previous: PeerBehaviour | None = None
    replays: bool = False
    peer: PeerBehaviour | None = None
    peer_is_identical: bool = False
    peer_count: int = 1
    connection: str | None = None

    def build_streams(self) -> tuple[TranslateSpec, ...]:
        main = TranslateSpec(
            steps=tuple(self._iter_main_steps()),
            connection=self.connection,
            read_delay_ms=self.read_delay_ms,
            pts=self.pts,
            pts_origin_ms=self.pts_origin_ms,
            chunk_samples=self.chunk_samples,
            speed=self.speed,
            gain=self.gain,
            dc_offset=self.dc_offset,
            background=self.background,
        )
        streams: list[TranslateSpec] = []
        if self.previous:
            clip, offset_ms = (
                (self._list_clips()[0], 0) if self.replays else (_PREVIOUS_CLIP, PREVIOUS_OFFSET_MS)
            )
            streams.append(self._build_peer(main, "previous", self.previous, clip, offset_ms))
            for number, ending in enumerate(_EMPTY_ENDINGS if self.previous == "empty" else (), 2):
                last, steps = streams[-1], (self._make_config_step(), *ending)
                streams.append(
                    replace(last, name=f"previous-{number}", after=last.name, steps=steps)
                )
            main = replace(main, after=streams[-1].name)
        streams.append(main)
        if self.peer:
            clip, offset_ms = (
                (self.clips[0], 0)
                if self.peer_is_identical
                else (_CONCURRENT_CLIP, CONCURRENT_OFFSET_MS)
            )
            peer = self._build_peer(main, "concurrent", self.peer, clip, offset_ms)
            # It starts when the main stream has speech pending.
            start_ms = self.idle_before_config_ms + self.idle_after_config_ms
            start_ms += max(self.leading_silence_ms - self.backlog_ms, 0) + 200
            streams.append(replace(peer, start_ms=start_ms, copies=self.peer_count))
        return tuple(streams)

    def _list_clips(self) -> tuple[str, ...]:
        first, last = self.clips
        if self.speech == "many":
            return first, *(clip for clip in _MORE_CLIPS if clip not in self.clips), last
        return (first, first) if self.speech == "repeated" else self.clips

    def _make_config_step(self) -> StepKeyword | Step:
        config = ConfigStep(self.pair, self.session_id, self.diarization, self.whisper_model)
        return "config" if config == ConfigStep() else Step(config=config)

    def _iter_main_steps(self) -> Steps:
        yield from self._iter_opening_steps()
        clips, modes = self._list_clips(), cycle(self.later_pts)
        for index, clip in enumerate(clips):
            is_last = index == len(clips) - 1
            if self.later_pts:
                yield Step(pts=next(modes))
            if is_last:
                yield from _iter_timed_steps(stall=self.stall_before_end_ms)
            yield from self._iter_utterance_steps(clip, is_first=index == 0)
            if not is_last:
                yield from self._iter_boundary_steps(is_first=index == 0)
        yield from self._iter_final_steps()

    def _iter_opening_steps(self) -> Steps:
        yield from _iter_timed_steps(idle=self.idle_before_config_ms)
        yield self._make_config_step()
        yield from _iter_timed_steps(idle=self.idle_after_config_ms, backlog=self.backlog_ms)
        if self.opening == "empty":
            yield _EMPTY_CONTROL
        elif self.opening != "none":
            yield from _iter_timed_steps(silence=200 * (self.opening == "flushed-silence"))
            yield from self._iter_flush_steps()
        # A stream's first chunk decides whether the rules evaluate its PTS.
        yield from _iter_timed_steps(silence=self.leading_silence_ms or 20 * bool(self.later_pts))
        words = {"word-first": _WORDS[:1], "many-words": _WORDS}.get(self.speech, ())
        for count, word in enumerate(words, 1):
            yield Step(say=word)
            yield from self._iter_flush_steps()
            if count % MAX_UNANSWERED_WORDS == 0:
                yield _WAIT
        if self.speech == "fragment-first":
            yield Step(begin_saying=_LATE_CLIP)
            yield from self._iter_flush_steps()

    def _iter_utterance_steps(self, clip: str, *, is_first: bool) -> Steps:
        speech = InterruptedSpeech(
            clip, self.gap_in_speech_ms, self.idle_in_speech_ms, self.stall_in_speech_ms
        )
        is_interrupted = is_first and speech != InterruptedSpeech(clip)
        yield Step(interrupt=speech) if is_interrupted else Step(say=clip)
        if is_first and self.speech == "unbroken":
            yield from (Step(say="long-2"), Step(say=_LATE_CLIP))

    def _iter_boundary_steps(self, *, is_first: bool) -> Steps:
        pause_ms = (
            min(self.pause_ms, SPEECH_END_PAUSE_MS) if self.speech == "many" else self.pause_ms
        )
        yield from _iter_timed_steps(silence=pause_ms)
        if is_first and self.gap_after_speech_ms:
            yield from _iter_timed_steps(gap=self.gap_after_speech_ms, silence=100)
        if self.flushes:
            yield from self._iter_flush_steps()
            if self.waits:
                yield _WAIT
        if is_first:
            # After the silence, a span that ignores the gap starts inside it.
            yield from _iter_timed_steps(idle=self.idle_between_ms, gap=self.gap_between_ms)
            silence_ms = (
                11_000 if self.speech == "long-silence" else 200 * bool(self.gap_between_ms)
            )
            yield from _iter_timed_steps(silence=silence_ms)

    def _iter_flush_steps(self) -> Steps:
        if self.empty_control:
            yield _EMPTY_CONTROL
        for _ in range(self.flush_count):
            yield "flush"

    def _iter_final_steps(self) -> Steps:
        yield from _iter_timed_steps(silence=self.final_pause_ms, idle=self.idle_before_end_ms)
        if self.ending in ("flush", "flush-and-wait"):
            yield from self._iter_flush_steps()
        if self.ending == "flush-and-wait":
            yield _WAIT
        yield _FLUSH_WITH_END if self.ending == "combined" else "end"
        if self.after_end == "half-close":
            yield "half_close"
        elif self.after_end == "speech":
            yield from (Step(silence=500), Step(say="question-1"))
        elif self.after_end != "nothing":
            # With audio after end, the server may answer either request with an error.
            yield from (self.after_end, Step(silence=100))

    def _build_peer(
        self, main: TranslateSpec, name: str, behaviour: PeerBehaviour, clip: str, offset_ms: int
    ) -> TranslateSpec:
        """It has the settings of `main`, so that it can collide with it on any of them."""
        config = self._make_config_step()
        whole, half = Step(say=clip), Step(begin_saying=clip)
        steps: dict[PeerBehaviour, tuple[StepKeyword | Step, ...]] = {
            "finished": (config, whole, _PAUSE, "end"),
            "empty": (config, "end"),
            "idle": (config, Step(idle=2500), "end"),
            "refused": (Step(silence=100), Step(wait="refusal")),
            "cancelled": (config, half, "cancel"),
            "cancelled-at-end": (config, half, "end", Step(idle=5), "cancel"),
            "half-closed": (config, half, "half_close"),
            "dropped": (config, half, Step(idle=50), "drop"),
            "dropped-after-sentence": (config, whole, _PAUSE, "flush", _WAIT, "drop"),
        }
        return replace(
            main,
            name=name,
            steps=steps[behaviour],
            connection=None if "drop" in steps[behaviour] else main.connection,
            read_delay_ms=0,
            pts_origin_ms=main.pts_origin_ms + offset_ms,
        )


def _iter_timed_steps(**durations_ms: int) -> Steps:
    """Yield a step for each key whose duration is not 0."""
    return (Step(**{key: ms}) for key, ms in durations_ms.items() if ms)  # type: ignore[arg-type]


class TranslateInputModel(InputModel):
    exercised_rules = ("audio.speech-gets-sentence", "end.closes-ok")
    essential = (*exercised_rules, "pts.follows-client-clock")

    def build_streams(self, source: Case) -> tuple[TranslateSpec, ...]:
        settings = {k: v for name in source for k, v in self.values[name].settings.items()}
        return ClientPlan(**settings).build_streams()

    def get_duration_s(self, source: Case) -> float:
        closed_at_ms: dict[str | None, float] = {None: 0}
        for stream in self.build_streams(source):
            captured_ms = delayed_until_ms = 0.0
            for step in (step for step in stream.steps if isinstance(step, Step)):
                delayed_until_ms = max(delayed_until_ms, captured_ms + (step.stall or 0))
                captured_ms += step.get_duration_ms(Path()) / stream.speed - (step.backlog or 0)
            opened_at_ms = closed_at_ms[stream.after] + stream.start_ms
            send_ms = max(captured_ms, delayed_until_ms)
            closed_at_ms[stream.name] = opened_at_ms + send_ms + stream.read_delay_ms
        return max(closed_at_ms.values()) / 1000


INPUT_MODEL = TranslateInputModel(DIMENSIONS, CONSTRAINTS)
