"""The TranslateStream workload and its metrics. Positions are on the client's clock."""

import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from random import Random
from typing import Any

from harness.audio.cache import AudioDataset
from harness.audio.manifest import SpeechSpan
from harness.audio.text_metrics import (
    MAX_EVALUATED_CHARACTERS,
    MIN_SUBSTANTIAL_WORDS,
    split_words,
)
from harness.core.events import Closed, PeerStreamStatus
from harness.core.executor import CallSpec
from harness.core.rules import Observer, on
from harness.core.script import Annotate, Cancel, PrecomputableStep, PrecomputedSteps, Script, Send
from harness.core.settings import EvaluationSettings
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
    StreamParameters,
    Workload,
    slice_segment,
)
from harness.results.profile import Profile
from harness.results.statistics import MISS
from harness.translate.alignment import SPEECH_END_PAUSE_MS, AlignedSegment, Arrival, UtteranceState
from harness.translate.chunker import BYTES_PER_MS, AudioChunker, make_clip_utterance
from harness.translate.client import TranslateClient
from harness.translate.messages import Config, Control, Live, Partial, Utterance
from harness.translate.options import split_pair
from harness.translate.script_builder import finish_stream
from harness.translate.sentence_locator import (
    CONTRADICTS_END_LATENCY,
    SentenceLocation,
    SentenceLocator,
    StreamClock,
)
from harness.translate.state import LiveChange, TranslateStreamState

# Each stream has a random PTS origin, so that another stream's PTS are out of bounds.
MAX_ORIGIN_MS = 10_000_000
# Only the wait for the status follows end. Many streams end together, so evaluation is deferred.
IDLE_AFTER_END_MS = 500
_FLUSH, _END = Control(flush=True), Control(end=True)

BUFFER_WORDS_COMPARED = 100

LAG, FLUSH, LIVE_GAP = "speech_lag_ms", "flush_latency_ms", "live_gap_ms"
ERASURE, FAILED_TRANSLATIONS = "erasure", "failed_translations"
METRICS = COMMIT, LAG, FIRST_TEXT, FLUSH, END, LIVE_GAP
RATES = WORD_ERRORS, ERASURE, FAILED_TRANSLATIONS, UNANSWERED
LAG_STEP_MS = 100


class TranslateWorkload(Workload):
    metrics = METRICS
    rates = RATES
    located_metrics = (COMMIT, LAG, FLUSH, LAG_SLOPE_METRIC)
    location_remedy = (
        "Make the server's PTS the start and end of each sentence's speech, or let words locate "
        "it: use the bundled clips or subtitles, without --skip speech."
    )
    # The lag allows for a server that commits a ten-second utterance only at its end.
    default_slos = (f"{COMMIT}.p95<=3000", f"{LAG}.p95<=12000", f"{UNANSWERED}<=0.2")

    def __init__(self, client: TranslateClient, dataset: AudioDataset) -> None:
        super().__init__(client, dataset)
        self._client = client

    def create_stream(
        self, profile: Profile, parameters: StreamParameters, recorder: MetricsRecorder
    ) -> tuple[CallSpec, Observer[Any]]:
        random_generator = Random(f"{parameters.seed}/stream")
        pairs = profile.languages or {self._client.options.pairs[0]: 1}
        (pair,) = random_generator.choices(list(pairs), list(pairs.values()))
        config = Config(*split_pair(pair), session_id=str(uuid.uuid4()))
        cursor = AudioCursor(self.dataset, parameters)
        origin_ms = random_generator.randrange(MAX_ORIGIN_MS) + cursor.skipped_ms
        clock = StreamClock(origin_ms, profile.chunk_ms, cursor.replayed_ms)
        stream = MeasuredStreamState(self._client.settings)
        script = _build_script(profile, cursor, config, clock, stream, random_generator.random())
        observer = MetricsObserver(stream, recorder, clock, cursor.span_ids)
        return self._client.wrap_script(stream, script), observer

    @classmethod
    def get_notes(cls, counts: Mapping[str, Mapping[str, int]]) -> list[str]:
        location_counts = counts.get(LOCATED_BY, {})
        if not (pts_count := location_counts.get("pts")):
            return []
        total = sum(location_counts.values())
        return [
            f"For {pts_count} of {total} sentences, the server's PTS located the "
            "speech, cross-checked against the flushes, the send position and the end latency."
        ]


def _build_script(
    profile: Profile,
    cursor: AudioCursor,
    config: Config,
    clock: StreamClock,
    stream: MeasuredStreamState,
    flush_credit: float,
) -> Script:
    chunker = AudioChunker((profile.chunk_ms,), clock.origin_ms)
    chunker.skip_time(-cursor.replayed_ms)  # replayed audio is due immediately
    yield Send(0, config)
    speech_steps = _generate_speech_steps(profile, cursor, config, clock, chunker, flush_credit)
    if cursor.parameters.cancels:
        yield PrecomputedSteps(0, speech_steps)
        yield Cancel(chunker.due)
    else:
        yield PrecomputedSteps(0, speech_steps, IDLE_AFTER_END_MS / 1000)
        chunker.skip_time(IDLE_AFTER_END_MS)
        yield from finish_stream(chunker, stream)


def _generate_speech_steps(
    profile: Profile,
    cursor: AudioCursor,
    config: Config,
    clock: StreamClock,
    chunker: AudioChunker,
    flush_credit: float,
) -> Iterator[PrecomputableStep]:
    flush_at_ms: int | None = None
    is_resuming = bool(cursor.parameters.resumes_ms)
    for segment in cursor:
        if segment.speech is not None:
            utterance = _make_utterance(segment.speech, segment.ms, config.target)
            if is_resuming:
                is_resuming = False
                yield Annotate(chunker.due, _make_predecessor_status(config, clock, utterance))
            yield chunker.annotate_speech(utterance)
            flush_at_ms = None
            flush_credit += 0 if segment.speech.continues else profile.flush_share
            if flush_credit >= 1:
                flush_credit -= 1
                speech_end_ms = chunker.position_ms + segment.ms
                flush_at_ms = clock.get_chunk_end_ms(speech_end_ms + SPEECH_END_PAUSE_MS)
        elif flush_at_ms is not None and flush_at_ms <= chunker.position_ms + segment.ms:
            before_ms = flush_at_ms - chunker.position_ms
            yield from chunker.send_slice(cursor.pcm, segment.offset, before_ms * BYTES_PER_MS)
            yield Send(chunker.due, _FLUSH)
            segment, flush_at_ms = slice_segment(segment, before_ms, segment.ms), None
        yield from chunker.send_slice(cursor.pcm, segment.offset, len(segment.pcm))
    if not cursor.parameters.cancels:
        yield from chunker.drain()
        yield Send(chunker.due, _END)


@lru_cache(256)
def _make_utterance(span: SpeechSpan, ms: int, target_language: str) -> Utterance:
    if span.text and (clip := span.clip) is not None:
        return make_clip_utterance(clip, target_language)
    return Utterance(0, ms, span.text, span.clip_name, certain=False)


def _make_predecessor_status(
    config: Config, clock: StreamClock, replayed: Utterance
) -> PeerStreamStatus:
    clips = [replayed.clip] if replayed.clip else []
    summary = {"origin_ms": clock.origin_ms, "target": config.target, "clips": clips}
    return PeerStreamStatus("cancelled", "earlier", summary, code="CANCELLED", by="client")


class MeasuredStreamState(TranslateStreamState):
    """Stores the time of each live update, including those that emit no LiveChange."""

    __slots__ = ("live_times",)

    def __init__(self, settings: EvaluationSettings) -> None:
        super().__init__(settings)
        self.live_times: list[float] = []

    def _on_live(self, live: Live) -> None:
        self.live_times.append(self.now)
        TranslateStreamState._on_live(self, live)


def compute_gaps_ms(times: Sequence[float], start: float, end: float) -> list[float]:
    """Return the gaps between `start` and `end` of speech; silence requires no update."""
    times_in_span = times[bisect_left(times, start) : bisect_right(times, end)]
    gaps = [(later - earlier) * 1000 for earlier, later in pairwise(times_in_span)]
    # The intervals at the edges are partial gaps, and count only if longer than every other gap.
    edge_s = (
        max(times_in_span[0] - start, end - times_in_span[-1]) if times_in_span else end - start
    )
    if edge_s * 1000 > max(gaps, default=0):
        gaps.append(edge_s * 1000)
    return gaps


def count_erased_words(buffer: str, next_text: str) -> int:
    """Count the words of `buffer` after its longest prefix that `next_text` still contains."""
    words = split_words(buffer)[-BUFFER_WORDS_COMPARED:]
    normalised_text = f" {' '.join(split_words(next_text))} "
    prefix_length = len(words)
    while prefix_length and f" {' '.join(words[:prefix_length])} " not in normalised_text:
        prefix_length -= 1
    return len(words) - prefix_length


class MetricsObserver(Observer[MeasuredStreamState]):
    """Records one stream's metrics. `span_ids` is the list of the stream's AudioCursor."""

    def __init__(
        self,
        stream: MeasuredStreamState,
        recorder: MetricsRecorder,
        clock: StreamClock,
        span_ids: list[int | None],
    ) -> None:
        super().__init__(stream)
        self._recorder = recorder
        self._clock = clock
        self._locator = SentenceLocator(stream, clock)
        self._queued_span_ids = span_ids
        self._pending: dict[UtteranceState, int] = {}  # the position that sentences have reached
        self._span_ids: dict[UtteranceState, int | None] = {}  # of those without any sentence
        self._previous: UtteranceState | None = None
        self._first_utterance: UtteranceState | None = None  # until first_text_ms is recorded
        self._first_text_at: float | None = None
        self._last_sentence_at = 0.0
        self._buffer = self._committed = ""
        self._erased_word_count = 0

    @on(UtteranceState)
    def on_speech(self, utterance: UtteranceState) -> None:
        if self._previous is None:
            self._first_utterance = utterance
        self._record_audio_and_live_gaps()
        deadline = self.stream.now - self.stream.thresholds.commit_s
        for earlier in list(self._pending):
            if self._get_capture_time(earlier.end_ms) < deadline:
                self._record_timeout(earlier, has_stream_failed=False)
        self._pending[utterance], self._previous = utterance.start_ms, utterance
        self._span_ids[utterance] = self._queued_span_ids.pop(0)

    @on(Arrival)
    def on_sentence(self, arrival: Arrival) -> None:
        sentence, recorder, stream = arrival.sentence, self._recorder, self.stream
        self._last_sentence_at = arrival.at
        self._on_text()
        recorder.count("tiers", sentence.tier or sentence.status or "unnamed")
        recorder.record_rate(FAILED_TRANSLATIONS, sentence.failed, 1)
        self._committed = sentence.source or self._committed
        if stream.live_updates and sentence.source:
            word_count = len(arrival.words or split_words(sentence.source))
            recorder.record_rate(ERASURE, self._erased_word_count, word_count)
            self._erased_word_count = 0
        location = self._locator.locate_sentence(arrival, self._pending, self._is_known_speech)
        if location.conflict:
            recorder.count(CONFLICTS, location.conflict)
        if location.utterances or location.conflict:
            recorder.count(LOCATED_BY, location.method)
        if location.utterances:
            self._record_sentence(location, MISS if sentence.failed else arrival.at)

    @on(Partial)
    def on_partial(self, partial: Partial) -> None:
        if self._first_utterance is not None and partial.text.strip():
            self._on_text()

    @on(LiveChange)
    def on_live(self, change: LiveChange) -> None:
        previous, self._buffer = self._buffer, self.stream.buffer
        if previous and not self._buffer.startswith(previous):
            displayed = " ".join([*change.after[-2:], self._buffer])[-MAX_EVALUATED_CHARACTERS:]
            if previous not in displayed:
                self._erased_word_count += min(
                    count_erased_words(previous, displayed),
                    count_erased_words(previous, self._committed),
                )
        if self._first_utterance is not None and (self._buffer or "".join(change.after).strip()):
            self._on_text()

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        # If the target sends source text, every word of speech without a sentence is an error.
        words = [] if self._committed and not segment.sentences else segment.recognised_words
        has_reference = all(utterance.words for utterance in segment.utterances)
        if self.stream.settings.speech and words is not None and has_reference:
            self._recorder.record_word_errors(segment.reference_words, words)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream, recorder = self.stream, self._recorder
        self._record_audio_and_live_gaps()
        if closed.by == "client":
            self._record_cancelled_waits(closed.at)
            return
        if closed.ok and not stream.is_closed_after_end:
            recorder.record_failure("closed with OK before end was sent")
        if (end := stream.end) is not None:
            recorder.record_end_latency(end.at, closed)
            delay_ms = (self._last_sentence_at - end.at) * 1000
            if conflict_count := self._locator.count_contradicted_sentences(delay_ms):
                recorder.count(CONFLICTS, CONTRADICTS_END_LATENCY, conflict_count)
        for utterance in list(self._pending):
            self._record_timeout(utterance, has_stream_failed=not stream.is_closed_after_end)

    def _is_known_speech(self, utterance: UtteranceState) -> bool:
        """It has a transcript of several words, or any stream has received a sentence for it."""
        if len(utterance.words) >= MIN_SUBSTANTIAL_WORDS or utterance not in self._span_ids:
            return True
        return self._recorder.is_answered_span(self._span_ids[utterance])

    def _get_capture_time(self, position_ms: int) -> float:
        return self.stream.opened_at + self._clock.get_capture_ms(position_ms) / 1000

    def _get_send_time(self, position_ms: int) -> float:
        return self.stream.opened_at + self._clock.get_send_ms(position_ms) / 1000

    def _compute_lags_ms(self, from_ms: int, until_ms: int, arrival_time: float) -> list[float]:
        """Return one lag for each LAG_STEP_MS of speech, counted back from `until_ms`."""
        clock, since_open_ms = self._clock, (arrival_time - self.stream.opened_at) * 1000
        positions = range(until_ms, from_ms, -LAG_STEP_MS)[::-1]
        if clock.replayed_ms:
            return [since_open_ms - clock.get_capture_ms(position) for position in positions]
        arrival_position = since_open_ms + clock.origin_ms
        return [arrival_position - position for position in positions]

    def _record_sentence(self, location: SentenceLocation, arrival_time: float) -> None:
        recorder, utterances = self._recorder, location.utterances
        last, capture_time = utterances[-1], self._get_capture_time(location.end_ms)
        # Speech that timed out is already recorded as a miss.
        if (
            last in self._pending
            or last.answered_at - capture_time <= self.stream.thresholds.commit_s
        ):
            recorder.record_samples(COMMIT, ((arrival_time - capture_time) * 1000,), capture_time)
        if self._first_utterance is not None:
            self._record_first_text(utterances[0])
        is_evidence = len(utterances) == 1 or location.is_complete
        if is_evidence and not (last.requires_sentence or location.conflict):
            recorder.record_answered_span(self._span_ids.get(last))
        for utterance in location.excluded:
            if utterance in self._span_ids:
                self._span_ids[utterance] = None
        for utterance in utterances:
            self._span_ids.pop(utterance, None)
            if utterance in self._pending:
                is_complete = utterance is not last or location.is_complete
                until_ms = utterance.end_ms if is_complete else location.end_ms
                self._record_lags(utterance, until_ms, arrival_time)
                if is_complete and utterance.followed_by == "flush":
                    latency_ms = (arrival_time - utterance.followed_at) * 1000
                    recorder.record_samples(FLUSH, (latency_ms,), utterance.followed_at)

    def _record_lags(self, utterance: UtteranceState, until_ms: int, arrival_time: float) -> None:
        from_ms = self._pending[utterance]
        if until_ms == utterance.end_ms:
            del self._pending[utterance]
        else:
            self._pending[utterance] = max(from_ms, until_ms)
        until_ms = min(until_ms, self.stream.sent_until_ms)
        if lags := self._compute_lags_ms(from_ms, until_ms, arrival_time):
            start_time = self._get_capture_time(from_ms + 1)
            self._recorder.record_samples(LAG, lags, start_time, LAG_STEP_MS / 1000)
            self._recorder.record_rate(UNANSWERED, 0, len(lags) * LAG_STEP_MS / 1000)

    def _record_timeout(self, utterance: UtteranceState, has_stream_failed: bool) -> None:
        """No further sentence is expected for `utterance`."""
        is_certain = has_stream_failed or self._is_known_speech(utterance)
        is_partly_answered = utterance not in self._span_ids
        from_ms, span_id = self._pending.pop(utterance), self._span_ids.pop(utterance, None)
        until_ms = min(utterance.end_ms, self.stream.sent_until_ms)
        if (duration_s := (until_ms - from_ms) / 1000) <= 0:
            return
        if not has_stream_failed and span_id is None:
            if is_partly_answered:
                self._recorder.record_rate(UNANSWERED, duration_s, duration_s)
            return
        lag_count = len(range(from_ms, until_ms, LAG_STEP_MS))
        misses = [
            MissRun(COMMIT, self._get_capture_time(until_ms)),
            MissRun(LAG, self._get_capture_time(from_ms + 1), lag_count, LAG_STEP_MS / 1000),
        ]
        if utterance.followed_by == "flush":
            misses.append(MissRun(FLUSH, utterance.followed_at))
        if utterance is self._first_utterance and is_certain:
            self._record_first_text(utterance)
        self._recorder.record_loss(SpeechLoss(span_id or 0, duration_s, misses), is_certain)

    def _record_cancelled_waits(self, now: float) -> None:
        for utterance, span_id in self._span_ids.items():
            is_sent = utterance.end_ms <= self.stream.sent_until_ms
            if is_sent and span_id is not None and self._is_known_speech(utterance):
                capture_time = self._get_capture_time(utterance.end_ms)
                lags = self._compute_lags_ms(utterance.start_ms, utterance.end_ms, now)
                wait_ms = (now - capture_time) * 1000
                self._recorder.record_unfinished(COMMIT, [wait_ms], capture_time)
                self._recorder.record_unfinished(LAG, lags, capture_time)

    def _on_text(self) -> None:
        first, now = self._first_utterance, self.stream.now
        if first is not None and now >= self._get_send_time(first.start_ms + 1):
            self._first_text_at = self._first_text_at or now
            if self._is_known_speech(first):
                self._record_first_text(first)

    def _record_first_text(self, utterance: UtteranceState) -> None:
        """Measure from `utterance` unless text preceded it, since an earlier one may be music."""
        assert self._first_utterance is not None
        text_time = self._first_text_at or MISS
        if text_time < (start_time := self._get_capture_time(utterance.start_ms)):
            start_time = self._get_capture_time(self._first_utterance.start_ms)
        self._recorder.record_samples(FIRST_TEXT, ((text_time - start_time) * 1000,), start_time)
        self._first_utterance = None

    def _record_audio_and_live_gaps(self) -> None:
        """Record the audio and the live update gaps since the previous utterance began."""
        stream, previous = self.stream, self._previous
        self._recorder.record_audio(stream.sent_until_ms - self._clock.origin_ms)
        if previous is not None and stream.live_updates:
            start = self._get_send_time(previous.start_ms + 1)
            end = min(self._get_send_time(previous.end_ms), stream.now)
            if gaps := compute_gaps_ms(stream.live_times, start, end):
                self._recorder.record_samples(LIVE_GAP, gaps, start, (end - start) / len(gaps))
        stream.live_times.clear()
