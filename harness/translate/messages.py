"""TranslateStream's requests and responses, and the annotations that describe a script's audio.

Positions are milliseconds on the client's clock. If a stream sends PTS, they equal its positions.
"""

from typing import ClassVar, Literal

import msgspec

from harness.audio.text_metrics import format_quoted
from harness.core.events import Message
from harness.protocol.grpc import SchemaDescription
from harness.translate.translator_mock.control_api import TierCall, TierName, TranslatorExchange

# next: pts_end_ms is the time of the next sample. last: it is the time of the chunk's last sample.
# zero: both PTS are 0. legacy: the audio is in the deprecated `audio` field, which has no PTS.
TimestampMode = Literal["next", "last", "zero", "legacy"]
AudioDefect = Literal["partial-sample", "nan", "infinity", "empty"]
Tier = Literal["primary", "secondary", "tertiary", "failed"]
DelaySource = Literal["declared", "measured", "unknown"]
# changed: the profile of the stream's pair was updated. restarted: it was updated, and then the
# server was restarted. beside: the profile of another pair was updated.
ProfileState = Literal["changed", "restarted", "beside"]


class Config(Message, frozen=True):
    source: str
    target: str
    session_id: str
    diarization: bool = False
    whisper_model: str = ""
    # Whether the target's options list this language pair and this model.
    languages_served: bool = True
    model_known: bool = True

    def __str__(self) -> str:
        options = " diarization" * self.diarization
        options += f" whisper_model={self.whisper_model}" * bool(self.whisper_model)
        return f"config {self.source}:{self.target}{options}"


class Audio(Message, frozen=True, omit_defaults=True):
    is_routine: ClassVar[bool] = True
    from_ms: int
    until_ms: int
    timestamp_mode: TimestampMode = msgspec.field(default="next", name="stamping")
    defect: AudioDefect | None = None

    def __str__(self) -> str:
        tags = [tag for tag in (self.timestamp_mode, self.defect) if tag not in ("next", None)]
        return f"audio {self.from_ms}-{self.until_ms} ms" + "".join(f" ({tag})" for tag in tags)


class Control(Message, frozen=True):
    flush: bool = False
    end: bool = False

    def __str__(self) -> str:
        return " and ".join(["flush"] * self.flush + ["end"] * self.end) or "an empty control"


class Sentence(Message, frozen=True):
    """A field is None if the target's schema lacks it."""

    translation: str
    start_ms: int
    end_ms: int
    status: str = ""  # translation_status, as the target sent it
    tier: Tier | None = None  # the meaning of `status`, if known
    source: str | None = None
    speaker: str | None = None
    emotion: str = ""

    @property
    def failed(self) -> bool:
        return self.tier == "failed" or not self.translation.strip()

    def __str__(self) -> str:
        source = f"{format_quoted(self.source, 60)} -> " if self.source else ""
        translation, status = format_quoted(self.translation, 60), format_quoted(self.status, 30)
        return f"sentence {source}{translation}, {self.start_ms}-{self.end_ms} ms, {status}"


class Partial(Message, frozen=True):
    is_routine: ClassVar[bool] = True
    text: str

    def __str__(self) -> str:
        return f"partial {format_quoted(self.text, 60)}"


class LiveDetails(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The fields of a snapshot other than its source text. A load run only samples them."""

    translations: tuple[str, ...] = ()  # of the newest rows
    buffer_translation: str = ""
    # Describes the first invalid row time. Empty if all are valid; None if no row has times.
    time_error: str | None = None


class Live(Message, frozen=True, omit_defaults=True):
    """A snapshot as a delta: the first `kept` rows of the previous one, followed by `rows`."""

    is_routine: ClassVar[bool] = True
    kept: int = 0
    rows: tuple[str, ...] = ()
    buffer: str = ""  # buffer_transcription
    repeat: bool = False  # byte-identical to the previous snapshot; the other fields are unset
    details: LiveDetails | None = None

    def __str__(self) -> str:
        if self.repeat:
            return "live update, unchanged"
        rows = " | ".join(format_quoted(row, 50) for row in self.rows[-3:])
        count = self.kept + len(self.rows)
        return f"live update, {count} {'row' if count == 1 else 'rows'}, ending {rows}"


class OtherReply(Message, frozen=True):
    """A response that is not a sentence, a partial or a live update."""

    def __str__(self) -> str:
        return "a response with an unknown payload"


class Utterance(Message, frozen=True):
    """An annotation for speech that is about to be sent."""

    start_ms: int
    end_ms: int
    text: str = ""  # empty if unknown
    clip: str = ""  # its name, if it is a bundled clip
    voice: str = ""
    reference: str = ""  # a translation into the stream's target language
    keywords: tuple[str, ...] = ()
    # False for speech that a VAD or subtitles located, which may be wrong or incomplete.
    certain: bool = True
    # Sent with a gain or an offset. It requires a sentence, but a VAD may miss parts of it.
    is_altered: bool = False
    gap_ms: int = 0  # of a PTS gap between `start_ms` and `end_ms`

    def __str__(self) -> str:
        return f"speech at {self.start_ms}-{self.end_ms} ms {format_quoted(self.text, 60)}"


class NonSpeechAudio(Message, frozen=True, tag="Sound"):
    """An annotation for a tone or noise that is about to be sent."""

    kind: Literal["tone", "noise"]

    def __str__(self) -> str:
        return self.kind


class HedgeCallLog(Message, frozen=True, tag="RaceRun"):
    """The calls that the translator mock received for the latest utterance."""

    calls: tuple[TierCall, ...]
    watched_s: float
    delay_s: float  # the hedge delay on which the mock's response times are based
    delay_source: DelaySource = "declared"
    winnable: bool = True  # at least one tier was configured to answer
    profile: ProfileState | None = None
    changed_delay_s: float = 0.0  # the hedge delay that the profile update sets
    started_at: float | None = None  # of the first call, on the events' clock
    is_evidence: bool = True  # False until the server is known to accept the tiers' answers
    rejected_tier: TierName | None = None  # it alone answered, and the server did not use that

    def __str__(self) -> str:
        calls = "; ".join(map(str, self.calls[:6]))
        return f"hedge test: {calls or 'no translator call contained the words of the utterance'}"


MESSAGE_TYPES = (
    *(Config, Audio, Control, Sentence, Partial, Live, OtherReply),
    *(Utterance, NonSpeechAudio, SchemaDescription, HedgeCallLog, TranslatorExchange),
)
