"""The schema of a stream in a TranslateStream scenario."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from harness.audio.pcm import SAMPLES_PER_MS, read_duration_ms
from harness.protocol.steps import (
    MAX_STEPS,
    BaseStep,
    Duration,
    StreamSpec,
    find_step_errors,
    get_clip_duration_ms,
)
from harness.support.config_files import KeyPath, StrictStruct
from harness.support.errors import UsageError
from harness.translate.messages import AudioDefect, ProfileState, TimestampMode
from harness.translate.translator_mock.control_api import TIER_NAMES, MockBehaviour

Position = Annotated[int, msgspec.Meta(ge=0, le=1 << 52)]
Origin = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
ChunkSize = Annotated[int, msgspec.Meta(ge=1, le=60_000)]
SampleCount = Annotated[int, msgspec.Meta(ge=1, le=60_000 * SAMPLES_PER_MS)]
Background = Literal["zeros", "negative-zeros", "denormals", "noise", "offset"]
SessionIdForm = Literal["unique", "empty", "shared", "long", "non-ascii", "punctuation"]
NAMED_PAIRS = ("first", "second", "last")


class ConfigStep(StrictStruct):
    # One of NAMED_PAIRS, of the target's pairs. Any other value, such as "en:zz", is unserved.
    pair: str = "first"
    # shared: the same id for all streams of the scenario.
    session_id: SessionIdForm = "unique"
    diarization: bool = False
    whisper_model: Literal["none", "known", "unknown"] = "none"


class Recording(StrictStruct):
    """An audio file that contains one utterance, without leading or trailing silence."""

    file: str
    text: str = ""


class InterruptedSpeech(StrictStruct):
    """A clip with a `gap` step, an `idle` step and a `stall` step at its midpoint."""

    say: str
    gap: Position = 0
    idle: Duration = 0
    stall: Duration = 0


class ControlStep(StrictStruct):
    flush: bool = False
    end: bool = False


class TierStep(StrictStruct):
    """A tier's behaviour, which takes effect `delays` hedge delays plus `ms` after the call."""

    does: MockBehaviour = "answer"
    delays: Annotated[float, msgspec.Meta(ge=0, le=10)] = 0
    ms: Annotated[int, msgspec.Meta(ge=0, le=60_000)] = 50


class HedgeTestStep(StrictStruct):
    """Configures each tier on the translator mock, sends a clip, flushes, awaits the sentence."""

    say: str
    primary: TierStep = msgspec.field(default_factory=TierStep)
    secondary: TierStep = msgspec.field(default_factory=TierStep)
    tertiary: TierStep = msgspec.field(default_factory=TierStep)
    profile: ProfileState | None = None

    @property
    def winnable(self) -> bool:
        return any(getattr(self, tier).does == "answer" for tier in TIER_NAMES)


class Step(BaseStep):
    """Exactly one key is set."""

    config: ConfigStep | None = None
    say: str | Recording | None = None
    begin_saying: str | None = None  # the first half of a clip, for a stream that is then aborted
    interrupt: InterruptedSpeech | None = None
    silence: Duration | None = None
    tone: Duration | None = None
    noise: Duration | None = None
    bad_audio: AudioDefect | None = None
    gap: Position | None = None  # the PTS advance, but no time passes
    idle: Duration | None = None  # nothing is sent
    stall: Duration | None = None  # sending pauses, and the backlog is then sent in a burst
    backlog: Duration | None = None  # this much of the next audio is sent in a burst
    pts: TimestampMode | None = None  # replaces the stream's `pts` for later audio
    control: ControlStep | None = None
    race: HedgeTestStep | None = None
    wait: Literal["sentence", "refusal", "close", "neighbour"] | None = None

    @property
    def speech_source(self) -> str | Recording | None:
        if self.race is not None:
            return self.race.say
        if self.interrupt is not None:
            return self.interrupt.say
        return self.say if self.begin_saying is None else self.begin_saying

    def get_duration_ms(self, directory: Path) -> int:
        source = self.speech_source
        if source is None:
            return self.silence or self.tone or self.noise or self.idle or 0
        if isinstance(source, Recording):
            return read_duration_ms(directory / source.file)
        if "." in source:
            raise UsageError(f"no clip is named '{source}'. For a file, write {{file: {source}}}.")
        duration_ms = get_clip_duration_ms(source) // (2 if self.begin_saying else 1)
        return duration_ms + (self.interrupt.idle if self.interrupt else 0)


StepKeyword = Literal["config", "flush", "end", "half_close", "cancel", "drop", "stop_server"]


class TranslateSpec(StreamSpec, kw_only=True):
    steps: Annotated[
        tuple[StepKeyword | Step, ...], msgspec.Meta(min_length=1, max_length=MAX_STEPS)
    ]
    # The sizes in a list are used in rotation.
    chunk_ms: ChunkSize | Annotated[tuple[ChunkSize, ...], msgspec.Meta(min_length=1)] = 100
    pts: TimestampMode = "next"
    pts_origin_ms: Origin = 0
    chunk_samples: tuple[SampleCount, ...] = ()  # if set, replaces `chunk_ms`
    speed: Annotated[float, msgspec.Meta(ge=0.1, le=10)] = 1  # relative to real time
    # Each sample of a clip is multiplied by `gain`, increased by `dc_offset` and clipped to ±1.
    gain: Annotated[float, msgspec.Meta(gt=0, le=100)] = 1
    dc_offset: Annotated[float, msgspec.Meta(ge=-1, le=1)] = 0
    background: Background = "zeros"  # the samples of a `silence` step

    @property
    def alters_speech(self) -> bool:
        return self.gain != 1 or self.dc_offset != 0

    @property
    def has_reliable_words(self) -> bool:
        """Whether a sentence's words show which utterance it stands for.

        A recogniser may mishear altered speech. Without PTS, the words of a repeated clip or of a
        fragment can be attributed to the wrong utterance.
        """
        steps = [step for step in self.steps if isinstance(step, Step) and step.speech_source]
        clips = {str(step.speech_source) for step in steps if not step.begin_saying}
        is_ambiguous = self.pts in ("zero", "legacy") and 0 < len(clips) < len(steps)
        return not (self.alters_speech or is_ambiguous)

    def get_chunk_samples(self) -> tuple[int, ...]:
        sizes_ms = (self.chunk_ms,) if isinstance(self.chunk_ms, int) else self.chunk_ms
        return self.chunk_samples or tuple(ms * SAMPLES_PER_MS for ms in sizes_ms)

    def list_hedge_tests(self) -> list[HedgeTestStep]:
        return [step.race for step in self.steps if isinstance(step, Step) and step.race]

    def get_implied_needs(self) -> Iterator[str]:
        for hedge_test in self.list_hedge_tests():
            yield "stand-in"
            if hedge_test.profile:
                yield from ("profile-requests", "second-pair")
            if hedge_test.profile == "restarted":
                yield "server-process"
        if self.copies == "limit":
            yield "stream-limit"
        if self.pts == "legacy":
            yield "legacy-field"
        for step in self.steps:
            if step == "stop_server":
                yield "server-process"
            elif isinstance(step, Step) and step.pts == "legacy":
                yield "legacy-field"
            elif isinstance(step, Step) and step.config:
                if step.config.pair in ("second", "last"):
                    yield "second-pair"
                if step.config.diarization:
                    yield "diarization"
                if step.config.whisper_model == "known":
                    yield "whisper-model"

    def find_validation_errors(self, directory: Path) -> Iterator[tuple[KeyPath, str]]:
        yield from find_step_errors(self.steps, directory)
        for index, step in enumerate(self.steps):
            pair = step.config.pair if isinstance(step, Step) and step.config else "first"
            if pair not in NAMED_PAIRS and ":" not in pair:
                message = f"pair '{pair}' must be first, second, last, or a pair such as 'en:zz'."
                yield ("steps", index), message
            # The rules evaluate the PTS of a whole stream, or of none of it.
            if isinstance(step, Step) and step.pts and self.pts not in ("zero", "legacy"):
                yield ("steps", index), "a `pts` step requires a stream with pts: zero or legacy."
