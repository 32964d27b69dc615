"""The dataset manifest: a host-independent description of a run's audio."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import msgspec

from hibiki_assets.fixtures import Clip, clips

# Increment it when the cache layout, the decoding or the speech detection changes.
FORMAT = 1
PAUSE_MS = 300  # a shorter gap lies within an utterance
MAX_SPAN_MS = 15_000

SpeechLocator = Literal["manifest", "subtitles", "vad"]


class SpeechSpan(msgspec.Struct, frozen=True, array_like=True):
    """A range of speech, in milliseconds from the start of its recording."""

    start_ms: int
    end_ms: int
    text: str = ""  # empty if unknown
    clip_name: str = ""
    continues: bool = False  # more speech follows with no pause

    @property
    def clip(self) -> Clip | None:
        return clips()[self.clip_name] if self.clip_name else None


class Recording(msgspec.Struct, kw_only=True):
    name: str  # for messages only
    sha256: str  # of the file, since decoded samples differ in their last bit between hosts
    duration_ms: int
    located_by: SpeechLocator = "vad"
    cues_sha256: str = ""  # of the subtitle cues or the clip's words
    spans: list[SpeechSpan] = []

    @property
    def pause_before_ms(self) -> int:
        return 700 + int(self.sha256[:4], 16) % 600


class AudioInfo(msgspec.Struct, kw_only=True):
    digest: str  # equal for runs that had the same audio and subtitles
    synthetic: bool  # the bundled clips
    files: int
    seconds: float
    speech_seconds: float
    located_by: list[SpeechLocator]

    def compute_reuse(self, sent_seconds: float) -> float:
        """The ratio of sent to distinct audio. Above 1, server caches may improve the results."""
        return sent_seconds / min(sent_seconds, self.seconds) if sent_seconds else 0.0

    def __str__(self) -> str:
        if self.synthetic:
            return f"the bundled clips, {self.seconds:.0f} s of synthetic speech"
        files = f"{self.files} file{'s' * (self.files > 1)}"
        locators = " and ".join(self.located_by).replace("vad", "VAD")
        return f"{files}, {self.seconds:.0f} s, speech located by {locators}"


class DatasetManifest(msgspec.Struct, kw_only=True):
    """Workers take the speech spans from the manifest, so all of them use the same positions."""

    format: int
    recordings: list[Recording]  # in the order of their hashes, each after a pause

    @property
    def synthetic(self) -> bool:
        return self.recordings[0].located_by == "manifest"

    @property
    def duration_ms(self) -> int:
        return sum(r.pause_before_ms + r.duration_ms for r in self.recordings)

    @property
    def samples_digest(self) -> str:
        return compute_digest((r.sha256, r.duration_ms) for r in self.recordings)

    def summarise(self) -> AudioInfo:
        spans = (span for recording in self.recordings for span in recording.spans)
        return AudioInfo(
            digest=compute_digest((r.sha256, r.cues_sha256) for r in self.recordings),
            synthetic=self.synthetic,
            files=len(self.recordings),
            seconds=self.duration_ms / 1000,
            speech_seconds=sum(span.end_ms - span.start_ms for span in spans) / 1000,
            located_by=sorted({recording.located_by for recording in self.recordings}),
        )


def compute_digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(msgspec.json.encode([FORMAT, *parts])).hexdigest()
