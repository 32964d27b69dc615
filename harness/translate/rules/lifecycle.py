"""Rules about how calls end, isolation between streams, and the stream limit."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from harness.audio.text_metrics import format_quoted, get_base_language
from harness.core.events import Closed, PeerStreamStatus, WaitFinished
from harness.core.rules import (
    LATE_CLOSE,
    UNEXPECTED_CLOSE,
    AdmissionRule,
    AggregateViolation,
    Counts,
    on,
)
from harness.translate.alignment import Arrival
from harness.translate.chunker import BYTES_PER_MS
from harness.translate.messages import LiveDetails, Partial
from harness.translate.rules.base import (
    MISALIGNMENT_EFFECTS,
    StreamSucceedsRule,
    TranslateRule,
    detect_language,
    find_foreign_clip,
    get_close_symptom,
    is_foreign_clip_translation,
)
from harness.translate.state import LiveChange, TranslateStreamState

NEAR_ORIGIN_MS = 60_000  # the PTS origins of a scenario's streams differ by more than this
DEFAULT_LIMIT_KIB = 1024  # nginx's default limit on a request body
MIN_LIMIT_KIB = 512  # below this, streams fail at the same size because their scripts are alike
SIZE_TOLERANCE_KIB = 96  # 1.5 s of audio: the longest chunk, plus the delay of the reset
MAX_FRAMING_RATIO = 0.03  # of message headers and PTS to audio, in chunks of 20 ms


def _iter_peers(stream: TranslateStreamState, phase: str) -> Iterator[PeerStreamStatus]:
    return (peer for peer in stream.peers if peer.phase == phase)


class HalfCloseEnds(TranslateRule):
    """If the client half-closes without sending end, the server ends the call within
    bounds.close_s. Pending speech may be delivered or dropped.
    """

    id = "lifecycle.half-close-ends"
    level = "must"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if stream.half_closed_at is not None and stream.end is None and closed.by != "client":
            self.expect(
                closed.by == "server",
                f"a status within {stream.thresholds.close_s:g} s (bounds.close_s) of half-close",
                closed,
                LATE_CLOSE if closed.by == "harness" else get_close_symptom(closed),
            )


class NoSizeLimit(TranslateRule):
    """A stream is not reset for the amount of audio that it has sent.

    A proxy may limit a request body, and a stream's requests are one body.
    """

    id = "lifecycle.no-size-limit"
    level = "must"
    optional = "no stream sent more than 1 MiB of audio"
    explains = (UNEXPECTED_CLOSE,)
    _EXPECTED = "the call to stay open for any amount of audio"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        sent_kib = stream.sent_bytes // 1024
        if not stream.is_closed_unexpectedly:
            if sent_kib > DEFAULT_LIMIT_KIB and stream.is_closed_after_end:
                self.record_pass()
                self.count("served")
        elif sent_kib >= MIN_LIMIT_KIB and closed.by != "harness":
            self.record_pass()
            self.count(f"kib:{sent_kib}")
            self.count(f"second:{closed.at:.0f}")
            self.record_suspected_violation(self._EXPECTED, stream.describe_close())

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        return "served" in counts

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        sizes_kib, times_s = (
            [int(key.removeprefix(prefix)) for key in counts if key.startswith(prefix)]
            for prefix in ("kib:", "second:")
        )
        if not sizes_kib:
            return None
        min_kib, max_kib = min(sizes_kib), max(sizes_kib)
        tolerance_kib = SIZE_TOLERANCE_KIB + max_kib * MAX_FRAMING_RATIO
        is_exceeded = "served" in counts and max_kib <= DEFAULT_LIMIT_KIB + tolerance_kib
        if is_exceeded or max_kib - min_kib > tolerance_kib:
            return None
        # Streams that open together and then fail together, as in a crash, also have equal sizes.
        if max(times_s) - min(times_s) <= 1 and abs(min_kib - DEFAULT_LIMIT_KIB) > tolerance_kib:
            return None
        reset_count = sum(counts[f"kib:{size_kib}"] for size_kib in sizes_kib)
        size = f"{min_kib:,} to " * (min_kib < max_kib) + f"{max_kib:,} KiB"
        return AggregateViolation(
            cls._EXPECTED,
            f"every reset came at the same byte count ({reset_count:.0f} in total, at {size} of "
            "audio). Look for a request-size limit, such as nginx's client_max_body_size, or a "
            f"time limit of {max_kib * 1024 / BYTES_PER_MS / 1000:.0f} s",
        )


class _ConcurrentStreamRule(StreamSucceedsRule):
    unusual_only = True


class OtherStreamsContinue(_ConcurrentStreamRule):
    """When one stream is cancelled or loses its connection, the other streams continue."""

    id = "lifecycle.bystander-goes-on"
    level = "must"
    feature_name = "cancelled peer"
    condition = "after another stream was cancelled or disconnected"

    def is_condition_met(self) -> bool:
        return any(peer.by == "client" for peer in _iter_peers(self.stream, "left"))


class NewStreamWorks(_ConcurrentStreamRule):
    """A new stream is served after another was cancelled or lost its connection."""

    id = "lifecycle.new-stream-works"
    level = "must"
    feature_name = "cancelled peer"
    condition = "on a stream opened after another was cancelled or disconnected"

    def is_condition_met(self) -> bool:
        return any(peer.by == "client" for peer in _iter_peers(self.stream, "earlier"))


class ReplayIsTranslated(_ConcurrentStreamRule):
    """Audio that is sent again on a new stream, with the same PTS, is translated again."""

    id = "lifecycle.replay-is-translated"
    level = "must"
    feature_name = "replay"
    condition = "when an earlier stream sent the same audio with the same PTS"

    def is_condition_met(self) -> bool:
        stream = self.stream
        return any(
            self._may_replay_from(peer.about.get("origin_ms"))
            and stream.speech.clips.intersection(peer.about.get("clips", ()))
            for peer in _iter_peers(stream, "earlier")
        )

    def _may_replay_from(self, origin_ms: int | None) -> bool:
        """`origin_ms` is the earlier stream's first PTS, or None if it sent no PTS."""
        if origin_ms is None:
            return not self.stream.has_pts
        # After a disconnect, a client replays only the last seconds of the earlier stream.
        return 0 <= self.stream.sent_from_ms - origin_ms <= NEAR_ORIGIN_MS


def _has_words_of(stream: TranslateStreamState, peer: PeerStreamStatus, text: str | None) -> bool:
    """Whether `text` has the words of a clip that `peer` sent, or their translation."""
    peer_clips = peer.about.get("clips", ())
    if not text:
        return False
    return find_foreign_clip(stream, text) in peer_clips or any(
        is_foreign_clip_translation(stream, clip, peer.about["target"], text) for clip in peer_clips
    )


class _IsolationRule(TranslateRule):
    """Requires that no text, language or PTS in a stream's responses comes from another stream."""

    unusual_only = True

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        if peers := self.stream.peers:
            leaks = (self._find_leak(arrival, peer) for peer in peers)
            leak = next(filter(None, leaks), None)
            self.expect(
                not leak,
                "a sentence whose text, language and PTS come from this stream's audio and config",
                lambda: f"{arrival.sentence} has {leak}",
            )

    @on(LiveChange, LiveDetails, Partial)
    def on_interim_text(self, event: LiveChange | LiveDetails | Partial) -> None:
        if not self.stream.peers:
            return
        stream = self.stream
        if isinstance(event, LiveDetails):
            texts = [*event.translations, event.buffer_translation]
        else:
            texts = [event.text] if isinstance(event, Partial) else [*event.after, stream.buffer]
        for peer in stream.peers if stream.settings.speech else ():
            for text in texts:
                if _has_words_of(stream, peer, text):
                    self.fail(
                        "partials and live updates with text from this stream's audio only",
                        f"{format_quoted(text)} has the words of stream '{peer.name}'",
                    )

    def _find_leak(self, arrival: Arrival, peer: PeerStreamStatus) -> str | None:
        stream, sentence = self.stream, arrival.sentence
        origin = peer.about.get("origin_ms")
        if stream.has_pts and origin is not None:
            has_distinct_origin = abs(origin - stream.sent_from_ms) > NEAR_ORIGIN_MS
            if has_distinct_origin and any(
                0 <= pts - origin <= NEAR_ORIGIN_MS
                and not stream.sent_from_ms <= pts <= stream.sent_until_ms
                for pts in (sentence.start_ms, sentence.end_ms)
            ):
                return f"the PTS of stream '{peer.name}'"
        if not stream.settings.speech or stream.config is None:
            return None
        texts = (sentence.source, sentence.translation)
        if any(_has_words_of(stream, peer, text) for text in texts):
            return f"the words of stream '{peer.name}'"
        language = get_base_language(peer.about["target"])
        is_other_language = language != get_base_language(stream.config.target)
        if is_other_language and language == detect_language(arrival):
            return f"the tgt_lang of stream '{peer.name}'"
        return None


class StreamsAreIsolated(_IsolationRule):
    """A stream's responses contain no text, target language or PTS from a concurrent or earlier
    stream.
    """

    id = "lifecycle.streams-are-isolated"
    level = "must"
    explains = ("pts", "speech", "live", *MISALIGNMENT_EFFECTS)


class ReusedSession(_IsolationRule, StreamSucceedsRule):
    """A stream that reuses an earlier stream's session_id is served, and inherits no state."""

    id = "lifecycle.reused-session"
    level = "should"
    feature_name = "reused session_id"
    anomalies = ("reused-session",)
    condition = "with a session_id that an earlier stream used"


class SlotsAreFreed(TranslateRule):
    """Cancelled streams release their slots: the server accepts max_streams streams again."""

    id = "lifecycle.slots-are-freed"
    level = "should"

    @property
    def is_applicable(self) -> bool:
        limit = self.stream.options.max_streams or 0
        earlier = _iter_peers(self.stream, "earlier")
        return self.stream.anomaly == "refilling" and any(peer.copies >= limit for peer in earlier)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if closed.by != "client":
            limit = self.stream.options.max_streams
            self.expect(
                closed.ok,
                f"all streams up to max_streams ({limit}) to be served after cancels",
                closed,
            )


class _TranslateAdmissionRule(AdmissionRule[TranslateStreamState]):
    probe_stream: ClassVar[Mapping[str, Any]] = {"steps": ["config", {"silence": 100}, "end"]}

    @property
    def is_unavailable(self) -> bool:
        closed = self.stream.closed
        return closed is not None and (closed.by, closed.code) == ("server", "UNAVAILABLE")


class NoSpuriousUnavailable(_TranslateAdmissionRule):
    """A new call is not rejected with UNAVAILABLE at a concurrency that the server has already
    served.
    """

    id = "lifecycle.no-spurious-unavailable"
    level = "must"

    def describe_refusal(self) -> str | None:
        return str(self.stream.closed) if self.is_unavailable else None


class LimitIsStable(_TranslateAdmissionRule):
    """A new call is not rejected with RESOURCE_EXHAUSTED, or disconnected, at a concurrency that
    the server has already served.

    Other clients or the network may be the cause, so this is a warning.
    """

    id = "lifecycle.limit-is-stable"
    level = "should"

    def describe_refusal(self) -> str | None:
        return None if self.is_unavailable else str(self.stream.closed)


class _OverLimitRule(TranslateRule):
    @property
    def is_applicable(self) -> bool:
        # A stream that got a sentence was accepted, so the real limit is above max_streams.
        return self.stream.anomaly == "over-limit" and not self.stream.sentences


class LimitRefusesPromptly(_OverLimitRule):
    """A stream over the server's stream limit is rejected within bounds.refusal_s, not queued."""

    id = "lifecycle.limit-refuses-promptly"
    level = "should"

    @on(WaitFinished)
    def on_wait_finished(self, waited: WaitFinished) -> None:
        if not waited.satisfied and not self.stream.response_count:
            self._evaluate_rejection("no status and no response")

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if closed.by == "server" and not closed.ok:
            self._evaluate_rejection(str(closed))

    def _evaluate_rejection(self, outcome: str) -> None:
        stream = self.stream
        timeout_s, elapsed_s = stream.thresholds.refusal_s, stream.now - stream.opened_at
        self.expect(
            stream.closed is not None and elapsed_s <= timeout_s,
            f"a stream over the limit to be rejected within {timeout_s:g} s (bounds.refusal_s)",
            f"{outcome} after {elapsed_s:.2f} s",
        )


class LimitStatus(_OverLimitRule):
    """A stream over the server's stream limit is rejected with RESOURCE_EXHAUSTED."""

    id = "lifecycle.limit-status"
    level = "ours"

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if closed.by == "server" and not closed.ok:
            self.expect(
                closed.code == "RESOURCE_EXHAUSTED",
                "status RESOURCE_EXHAUSTED for a stream over the limit",
                closed,
            )


class ShutdownStatus(TranslateRule):
    """A stream that is open when the server shuts down ends with UNAVAILABLE."""

    id = "lifecycle.shutdown-status"
    level = "ours"
    anomalies = ("shutdown",)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if closed.by != "client" and self.stream.end is None:
            self.expect(closed.code == "UNAVAILABLE", "status UNAVAILABLE at shutdown", closed)
