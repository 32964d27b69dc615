"""The interface between a protocol and the load engine, and each load stream's audio."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from harness.audio.cache import AudioDataset, AudioSegment, SampleFormat
from harness.audio.manifest import SpeechSpan
from harness.core.executor import CallSpec, ScriptExecutor
from harness.core.rules import Observer
from harness.core.state import StreamState
from harness.protocol.base import ProtocolClient
from harness.protocol.metrics import COMMIT, CONNECT_METRIC, LAG_SLOPE_METRIC, MetricsRecorder
from harness.results.profile import Profile
from harness.results.slo import FAILED_STREAMS, WITHIN_SLO, Slo, merge_slos, parse_slo
from harness.support.errors import UsageError

REPLAY_MS = 2000  # the audio that a reconnect sends again, extended to a segment's start
MAX_REPLAY_S = 4
EARLY_END_MS = 3500  # a stream ends up to this much early to avoid truncating an utterance
MIN_FRAGMENT_MS = 1000  # shorter truncated speech requires no sentence

ENGINE_METRICS = (CONNECT_METRIC, LAG_SLOPE_METRIC)
ENGINE_RATES = (FAILED_STREAMS, WITHIN_SLO)
ENGINE_SLOS = (f"{FAILED_STREAMS}<=0.001",)

# Blocks only the calling greenlet. Raises SetupError.
BlockingCallRunner = Callable[[CallSpec], ScriptExecutor]


@dataclass(slots=True)
class StreamParameters:
    name: str
    seed: str  # of its audio, language and clock; a reconnect reuses the seed of its predecessor
    length_s: float  # may be shortened while the stream runs
    cancels: bool = False  # it ends with a cancel
    resumes_ms: int = 0  # the position in the seed's audio at which its predecessor was cancelled


class AudioCursor:
    """Iterates over one stream's audio segments. Truncated speech has no text.

    A reconnect starts `skipped_ms` into its seed's audio, with `replayed_ms` already captured.
    Each speech segment appends an id to `span_ids`, which is equal for the same speech in every
    stream, or None for a fragment too short to require text.
    """

    def __init__(
        self,
        dataset: AudioDataset,
        parameters: StreamParameters,
        sample_format: SampleFormat = "float32",
    ) -> None:
        self.pcm = dataset.get_pcm(sample_format)
        self.span_ids: list[int | None] = []
        self.parameters = parameters
        self._segments = segments = dataset.iter_segments(parameters.seed, sample_format)
        self.skipped_ms = 0
        if parameters.resumes_ms > REPLAY_MS:
            replay_from_ms = parameters.resumes_ms - REPLAY_MS
            while self.skipped_ms + (segment := next(segments)).ms <= replay_from_ms:
                self.skipped_ms += segment.ms
            if parameters.resumes_ms - self.skipped_ms > MAX_REPLAY_S * 1000:
                segment = slice_segment(segment, replay_from_ms - self.skipped_ms, segment.ms)
                self.skipped_ms = replay_from_ms
            self._segments = itertools.chain([segment], segments)
        self.replayed_ms = parameters.resumes_ms - self.skipped_ms

    def __iter__(self) -> Iterator[AudioSegment]:
        parameters, elapsed_ms, has_speech = self.parameters, -self.replayed_ms, False
        for segment in self._segments:
            remaining_ms = int(parameters.length_s * 1000) - elapsed_ms
            if is_last := segment.ms >= remaining_ms:
                may_end_early = (
                    has_speech and remaining_ms < EARLY_END_MS and not parameters.cancels
                )
                if remaining_ms <= 0 or (segment.speech and may_end_early):
                    return
                segment = slice_segment(segment, 0, remaining_ms)
            if (span := segment.speech) is not None:
                has_speech = True
                is_fragment = segment.ms < min(span.end_ms - span.start_ms, MIN_FRAGMENT_MS)
                self.span_ids.append(None if is_fragment else segment.offset)
            yield segment
            if is_last:
                return
            elapsed_ms += segment.ms


def slice_segment(segment: AudioSegment, from_ms: int, until_ms: int) -> AudioSegment:
    bytes_per_ms, speech = len(segment.pcm) // segment.ms, segment.speech
    if speech is not None:
        speech = SpeechSpan(speech.start_ms, speech.end_ms, "", speech.clip_name, continues=True)
    pcm = segment.pcm[from_ms * bytes_per_ms : until_ms * bytes_per_ms]
    return AudioSegment(pcm, until_ms - from_ms, speech, segment.offset + from_ms * bytes_per_ms)


class Workload(ABC):
    """Each worker has one instance. The coordinator uses only the class."""

    metrics: ClassVar[tuple[str, ...]]  # distributions, in which lower is better
    # The trend of this metric is the lag slope, and a run without samples of it cannot pass.
    primary_metric: ClassVar[str] = COMMIT
    primary_metric_interval_s: ClassVar[float] = 5.0  # the usual time between a stream's samples
    rates: ClassVar[tuple[str, ...]]
    default_slos: ClassVar[tuple[str, ...]]
    # The metrics that depend on locating a response's speech, and the remedy if that fails.
    located_metrics: ClassVar[tuple[str, ...]]
    location_remedy: ClassVar[str]

    def __init__(self, client: ProtocolClient, dataset: AudioDataset) -> None:
        self.dataset = dataset

    @abstractmethod
    def create_stream(
        self, profile: Profile, parameters: StreamParameters, recorder: MetricsRecorder
    ) -> tuple[CallSpec, Observer[StreamState]]:
        """Return the call and the observer that records its metrics. Does no I/O."""

    def refresh_credentials(self, execute: BlockingCallRunner) -> float | None:
        """Renew the credentials, and return the seconds until the next renewal, if any.

        It runs once before the first stream, and then in a separate greenlet.
        """
        return None

    @classmethod
    def get_notes(cls, counts: Mapping[str, Mapping[str, int]]) -> list[str]:
        """Return the report's notes on the metrics, from the `MetricsRecorder.count` totals."""
        return []

    @classmethod
    def parse_slo(cls, text: str) -> Slo:
        return parse_slo(text, (*cls.metrics, *ENGINE_METRICS), (*cls.rates, *ENGINE_RATES))

    @classmethod
    def resolve_slos(cls, profile: Profile, overrides: Iterable[str] = ()) -> list[Slo]:
        """Return the default SLOs, overridden by the profile's and then by `overrides`."""
        profile_slos = []
        for text in profile.slos:
            try:
                profile_slos.append(cls.parse_slo(text))
            except UsageError:
                continue  # a bundled profile may name another protocol's metric
        defaults = map(cls.parse_slo, (*cls.default_slos, *ENGINE_SLOS))
        slos = merge_slos(defaults, profile_slos, map(cls.parse_slo, overrides))
        order = [*cls.metrics, *ENGINE_METRICS, *cls.rates, *ENGINE_RATES]
        return sorted(slos, key=lambda slo: order.index(slo.metric))
