"""The dimensions on which a legal TranslateStream client can vary, with their boundary values.

A value's settings replace the defaults of `ClientPlan`, so those describe each default class.
After a change, regenerate the covering arrays with scenarios/make_arrays.py.
"""

from typing import Any

from harness.protocol.input_model import DEFAULT_CLASS, Constraint, Value


def _define(name: str, description: str, **settings: Any) -> Value:
    return Value(name, description, settings)


def _define_origin(name: str, description: str, origin_ms: int) -> Value:
    return _define(name, f"PTS {description}", pts_origin_ms=origin_ms)


def _define_chunks(*counts: int) -> Value:
    return _define(
        f"{counts[0]}-sample-chunks", f"chunks of {counts[0]} samples", chunk_samples=counts
    )


# fmt: off
DIMENSIONS: dict[str, dict[str, list[Value]]] = {
    "session_id": {
        "empty": [_define("no-session-id", "an empty session_id", session_id="empty")],
        "text": [
            _define("long-session-id", "a session_id of over 1 KiB", session_id="long"),
            _define("non-ascii-session-id", "a non-ASCII session_id", session_id="non-ascii"),
            _define("punctuated-session-id", "a session_id with spaces and punctuation",
                    session_id="punctuation"),
        ],
    },
    "enable_diarization": {"set": [_define("diarization", "enable_diarization", diarization=True)]},
    "whisper_model": {"set": [_define("whisper-model", "a whisper_model", whisper_model="known")]},
    "language pair": {
        "other": [
            _define("second-pair", "the second language pair", pair="second"),
            _define("last-pair", "the last language pair", pair="last"),
        ],
    },
    "speech level": {
        "quiet": [_define("quiet-speech", "speech at -20 dB", gain=0.1)],
        "clipped": [_define("clipped-speech", "samples of exactly 1.0 and -1.0", gain=4)],
        "offset": [
            _define("positive-dc-offset", "a DC offset of 0.25", dc_offset=0.25),
            _define("negative-dc-offset", "a DC offset of -0.25", dc_offset=-0.25),
        ],
    },
    "samples in pauses": {
        "special": [
            _define("negative-zeros", "pauses of -0.0", background="negative-zeros"),
            _define("denormals", "pauses of subnormal samples", background="denormals"),
        ],
        "non-zero": [
            _define("noise-floor", "pauses with noise at -60 dBFS", background="noise"),
            _define("offset-floor", "pauses of a constant 0.001", background="offset"),
        ],
    },
    "clips": {
        "second": [_define("second-clips", "other clips", clips=("short-8", "short-15"))],
        "third": [_define("third-clips", "other clips", clips=("short-16", "short-1"))],
    },
    "chunk size": {
        "small": [_define_chunks(320), _define_chunks(512)],
        "large": [_define_chunks(16_000), _define_chunks(4096), _define_chunks(15_999)],
        "fractional": [_define_chunks(321), _define_chunks(1601), _define_chunks(1365)],
        "uneven": [
            _define("growing-chunks", "chunks that grow from 20 ms to 1 s",
                    chunk_samples=(320, 743, 1600, 5461, 16_000)),
            _define("shrinking-chunks", "chunks that shrink from 1 s to 20 ms",
                    chunk_samples=(16_000, 4800, 1601, 480, 320)),
        ],
    },
    "audio field": {
        "last": [_define("inclusive-pts-end", "the last sample's time in pts_end_ms", pts="last")],
        "zero": [_define("no-pts", "both PTS at 0", pts="zero")],
        "legacy": [_define("legacy-audio", "the deprecated audio field", pts="legacy")],
        "mixed": [
            _define("legacy-then-chunks", "the deprecated audio field and then audio_chunk",
                    pts="legacy", later_pts=("legacy", "next")),
            _define("chunks-then-legacy", "audio_chunk and then the deprecated audio field",
                    pts="zero", later_pts=("next", "legacy")),
            _define("intermittent-pts", "PTS for only some of the audio",
                    pts="zero", later_pts=("next", "zero")),
        ],
    },
    "PTS origin": {
        "negative": [
            _define_origin("pts-crosses-zero", "that cross 0", -1000),
            _define_origin("negative-pts", "that stay negative", -(10**10) - 7),
        ],
        "32-bit": [
            _define_origin("pts-crosses-2e24", "that cross 2^24", (1 << 24) - 1001),
            _define_origin("pts-crosses-2e31", "that cross 2^31", (1 << 31) - 1000),
            _define_origin("pts-crosses-2e32", "that cross 2^32", (1 << 32) - 1003),
        ],
        "64-bit": [
            _define_origin("epoch-pts", "in milliseconds since 1970", 1_800_000_012_345),
            _define_origin("pts-crosses-2e53", "that cross 2^53", (1 << 53) - 1000),
        ],
    },
    "PTS gap": {
        "before speech": [
            _define("short-gap", "a PTS gap of 400 ms between utterances", gap_between_ms=400),
            _define("hour-gap", "a PTS gap of an hour between utterances",
                    gap_between_ms=3_600_000),
            _define("33-bit-gap", "a PTS gap of 2^32 ms between utterances",
                    gap_between_ms=1 << 32),
        ],
        "in speech": [
            _define("gap-in-speech", "a PTS gap of 1.5 s in an utterance", gap_in_speech_ms=1500),
            _define("long-gap-in-speech", "a PTS gap of 90 s in an utterance",
                    gap_in_speech_ms=90_000),
        ],
        "after speech": [
            _define("gap-after-speech", "a PTS gap of 20 s while speech is pending",
                    gap_after_speech_ms=20_000),
        ],
    },
    "pace": {
        "stall": [
            _define("stall-in-speech", "a stall of 2 s in an utterance, and then a burst",
                    stall_in_speech_ms=2000),
            _define("stall-before-end", "a last utterance and end that arrive in one burst",
                    stall_before_end_ms=2000),
        ],
        "burst": [_define("initial-burst", "the first 2 s of audio in a burst", backlog_ms=2000)],
        "drift": [
            _define("fast-sender", "audio at 1.2 times real time", speed=1.2),
            _define("slow-sender", "audio at 0.8 times real time", speed=0.8),
        ],
    },
    "idle time": {
        "at the start": [
            _define("late-config", "a config 2 s after the call opens", idle_before_config_ms=2000),
            _define("late-audio", "no request for 6 s after the config", idle_after_config_ms=6000),
        ],
        "in speech": [
            _define("idle-in-speech", "no request for 1.5 s in an utterance",
                    idle_in_speech_ms=1500),
        ],
        "later": [
            _define("idle-between", "no request for 6 s between utterances", idle_between_ms=6000),
            _define("idle-before-end", "no request for 3 s before the final controls",
                    idle_before_end_ms=3000),
        ],
    },
    "before the first speech": {
        "silence": [
            _define("leading-silence", "500 ms of leading silence", leading_silence_ms=500),
            _define("long-leading-silence", "3 s of leading silence", leading_silence_ms=3000),
        ],
        "control": [
            _define("flush-first", "a flush before any audio", opening="flush"),
            _define("empty-control-first", "an empty control before any audio", opening="empty"),
            _define("flushed-silence", "a flush after silence alone", opening="flushed-silence"),
        ],
    },
    "utterances": {
        "repeated": [_define("repeated-utterance", "the same utterance twice", speech="repeated")],
        "fragment": [
            _define("word-first", "a flushed single word", speech="word-first"),
            _define("flush-in-speech", "a flush in the middle of a word", speech="fragment-first"),
        ],
        "long": [
            _define("many-utterances", "nine utterances", speech="many"),
            _define("many-flushed-words", "15 flushed words", speech="many-words"),
            _define("unbroken-utterance", "13 s of unbroken speech", speech="unbroken"),
            _define("long-silence", "11 s of silence between utterances", speech="long-silence"),
        ],
    },
    "between utterances": {
        "pause": [
            _define("pause-only", "a pause of 700 ms and no flush", pause_ms=700, flushes=False),
            _define("long-pause-only", "a pause of 2.1 s and no flush",
                    pause_ms=2100, flushes=False),
        ],
        "no wait": [_define("speech-after-flush", "speech immediately after a flush", waits=False)],
        "no pause": [
            _define("flush-at-last-word", "a flush with speech immediately before and after it",
                    pause_ms=0, waits=False),
        ],
    },
    "flush repeats": {
        "repeated": [
            _define("double-flush", "each flush sent twice", flush_count=2),
            _define("flush-burst", "each flush sent 10 times", flush_count=10),
        ],
        "empty": [
            _define("empty-controls", "an empty control before each flush", empty_control=True),
        ],
    },
    "final pause": {
        "none": [_define("no-final-pause", "no pause after the last word", final_pause_ms=0)],
        "long": [_define("long-final-pause", "a final pause of 900 ms", final_pause_ms=900)],
    },
    "final controls": {
        "flush, end": [_define("end-after-flush", "end immediately after a flush", ending="flush")],
        "combined": [_define("flush-with-end", "flush and end in one control", ending="combined")],
        "flush, wait": [
            _define("end-after-sentence", "end after the last sentence", ending="flush-and-wait"),
        ],
    },
    "after end": {
        "half-close": [_define("half-close", "a half-close with end", after_end="half-close")],
        "requests": [
            _define("speech-after-end", "speech immediately after end", after_end="speech"),
            _define("second-end", "a second end", after_end="end"),
            _define("flush-after-end", "a flush after end", after_end="flush"),
        ],
    },
    "reading": {
        "late": [_define("late-reader", "no response read for 3 s", read_delay_ms=3000)],
    },
    "previous stream": {
        "closed": [
            _define("after-finished-stream", "an earlier stream that ended", previous="finished"),
            _define("after-empty-streams", "five earlier streams without speech", previous="empty"),
            _define("after-refused-stream", "an earlier stream that was refused",
                    previous="refused"),
        ],
        "aborted": [
            _define("after-cancel", "an earlier stream cancelled in speech", previous="cancelled"),
            _define("after-half-close", "an earlier stream half-closed in speech",
                    previous="half-closed"),
            _define("after-cancel-at-end", "an earlier stream cancelled after its end",
                    previous="cancelled-at-end"),
        ],
        "replayed": [
            _define("replay-after-drop", "a replay, with the same PTS, after a dropped connection",
                    previous="dropped", replays=True),
            _define("replay-after-cancel", "a replay, with the same PTS, after a cancel",
                    previous="cancelled", replays=True),
            _define("replay-after-sentence",
                    "a replay of translated speech, with the same PTS, after a dropped connection",
                    previous="dropped-after-sentence", replays=True),
        ],
    },
    "concurrent streams": {
        "speaking": [
            _define("beside-speech", "a concurrent stream that ends first", peer="finished"),
            _define("beside-same-speech", "a concurrent stream with the same audio and PTS",
                    peer="finished", peer_is_identical=True),
            _define("beside-three-speakers", "three concurrent streams with speech",
                    peer="finished", peer_count=3),
        ],
        "aborted": [
            _define("beside-cancel", "a concurrent stream that is cancelled", peer="cancelled"),
            _define("beside-half-close", "a concurrent stream that is half-closed",
                    peer="half-closed"),
            _define("beside-refusal", "a concurrent stream that is refused", peer="refused"),
        ],
        "idle": [
            _define("beside-idle-streams", "two concurrent idle streams",
                    peer="idle", peer_count=2),
        ],
    },
    "connection": {
        "shared": [_define("shared-connection", "one connection for all", connection="shared")],
    },
}
# fmt: on

# Each excludes combinations in which a value would have no effect.
_SENDS_PTS = {"audio field": (DEFAULT_CLASS, "last")}
CONSTRAINTS = (
    Constraint("PTS origin", _SENDS_PTS),
    Constraint("PTS gap", _SENDS_PTS),
    Constraint("flush repeats", {"between utterances": (DEFAULT_CLASS, "no wait", "no pause")}),
    Constraint(
        "connection",
        {
            "previous stream": ("closed", "aborted"),
            "concurrent streams": tuple(DIMENSIONS["concurrent streams"]),
        },
    ),
)
